"""One request to the server, with what is needed to recognise its replies."""

from enum import Enum, auto
from math import inf
from typing import Final

from pgdeadline.policy.budget import Budget, Transaction
from pgdeadline.policy.rule import Rule
from pgdeadline.session.limits import NONE, Pair
from pgdeadline.session.prepared import Prepared
from pgdeadline.session.tally import OK, Series
from pgdeadline.sql.statement import Kind, SetLocal, Statement

# For messages that run no SQL: Close, Sync, and the proxy's own requests.
NOTHING: Final = Statement(Kind.CLEANUP, SetLocal.NEVER, commands=())


class Purpose(Enum):
    """Whose request it is. The client sees no reply to any but its own."""

    CLIENT = auto()
    ASK_PRIVILEGE = auto()  # may we call set_config?
    SHOW_LIMITS = auto()
    SETTLE = auto()  # takes a timer that fired late, while the statement's success is held back
    ABSORB = auto()  # the same, sent with the statement so that a pooler keeps the two together
    FENCE = auto()  # finds out which Syncs a failed COPY has ignored
    ROLL_BACK = auto()
    CHAIN = auto()  # begins the client's transaction anew: for ROLLBACK AND CHAIN, or a retry
    REPLAY = auto()  # the client's, but it did nothing and is to be sent again


class Carrier(Enum):
    """How the proxy's SQL travels ahead of the client's."""

    EXTENDED = auto()  # Parse, Bind and Execute under our own name, without Sync
    PREFIX = auto()  # in front of the text of the client's Query
    QUERY = auto()  # a Query of its own


class Copy(Enum):
    NONE = auto()
    IN = auto()  # the server reads CopyData, and ignores Sync
    DONE = auto()  # CopyDone or CopyFail is sent
    BOTH = auto()  # replication


_CLIENT: Final = Purpose.CLIENT
_EXTENDED: Final = Carrier.EXTENDED
_NO_COPY: Final = Copy.NONE
_NO_ROWS: Final[tuple[bytes, ...]] = ()


class Run:
    """A Query, a FunctionCall, or the Parse, Bind, Describe and Execute of one statement.

    The defaults live on the class, so that making one costs next to nothing.
    """

    # What the client sent.
    statement: Statement = NOTHING
    text: bytes = b""
    simple: bool = False  # Query or FunctionCall
    function_call: bool = False
    executes: bool = False
    row_limit: bool = False
    streams: bool = False  # its last message is too big to wait for
    parses: bytes | None = None  # the name that it prepares
    binds: bytes | None = None  # the portal that it makes
    closes: bytes | None = None  # S or P, and a name
    prepared: Prepared | None = None
    name: bytes = b""  # for application_name, if it is to be tagged
    # What the server owes.
    replies: int = 0  # one for each extended message
    ready: bool = False  # then a ReadyForQuery
    purpose: Purpose = _CLIENT
    hidden: int = 0  # replies to our SQL, which come first
    carrier: Carrier = _EXTENDED
    borrows_unnamed: bool = False  # our SQL is the unnamed statement until its Parse
    short: bool = False  # sent by the short path, and no reply has come yet
    plain_select: bool = False
    closes_kept: bool = False  # one more reply of ours, ahead of those
    shift: int = 0  # the length of a prefix
    copy: Copy = _NO_COPY
    loose_syncs: int = 0  # sent during COPY
    # To take back what it did to our mirror of the server, should it fail or be skipped.
    undo: tuple[bytes, Prepared | None] | None = None
    transaction: Transaction | None = None
    in_block: bool = False
    completed: int = 0  # commands, counted only if one of them ends the transaction
    replay: bytes | None = None
    retries: bool = False  # after a lock timeout
    attempt: int = 0  # how many came before this one
    begin_text: bytes = b""
    repeated: int = 0  # of the hidden replies, the last so many are the client's from before
    notices: tuple[bytes, ...] = _NO_ROWS  # that the client has had, from any attempt
    notices_due: tuple[bytes, ...] = _NO_ROWS  # those that this attempt has yet to repeat
    # Its clock.
    rule: Rule | None = None  # None where it is plain
    budget: Budget | None = None
    passive: bool = False  # its policy only observes, or is off
    watched: Budget | None = None  # the budget that it would have had
    watched_until: float = inf
    limits: Pair = NONE  # asked of the server
    sent: float = 0.0
    started: float = 0.0
    ended: float = 0.0
    due: float = inf
    cancel_at: float = inf
    stopping: bool = False  # our timer has fired, or its client has left
    cancels: int = 0  # sent by us
    client_cancelled: bool = False
    # How it ends.
    series: Series | None = None
    route: str = ""
    outcome: int = OK
    error: bytes | None = None  # to be shown in place of the server's answer
    rows: tuple[bytes, ...] = _NO_ROWS  # of our own request
    subject: "Run | None" = None  # the client's run that ours is about

    def is_commit(self) -> bool:
        return self.executes and self.statement.commits and self.statement.kind is Kind.CLEANUP
