"""Everything that the parts of a session share. `session.py` explains how they fit together."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto
from math import inf
from random import Random

from pgdeadline.policy.budget import Transaction
from pgdeadline.policy.gate import Gatekeeper, Gates, Ticket
from pgdeadline.policy.policies import Policies
from pgdeadline.session.limits import Limits
from pgdeadline.session.login import Login
from pgdeadline.session.prepared import Prepared
from pgdeadline.session.run import Run
from pgdeadline.session.sparing import Sparing
from pgdeadline.session.tally import Series, Tally
from pgdeadline.sql.reader import Dialect, StatementReader, dialect
from pgdeadline.sql.statement import Statement
from pgdeadline.wire.framing import IDLE, Inbox

MAX_PID = 2**22  # Linux's PID_MAX_LIMIT; other systems stay far below it


@dataclass(slots=True)
class Context:
    """What all sessions of a process share."""

    cancel_grace: float = 0.05
    give_up_after: float = 1.0
    goodbye_grace: float = 0.25
    epoch: float = 0.0  # Unix time minus `now`, which the caller keeps fresh
    pooled: bool = False  # one made-up key in a thousand looks real, so we remember the others
    gates: Gatekeeper = field(default_factory=Gates)
    random: Callable[[], float] = field(default_factory=lambda: Random().random)  # for jitter
    tally: Tally = field(default_factory=Tally)
    policies: Policies = field(default_factory=Policies)  # replaced by a reload


class End(Enum):
    """How to end the server's side. The client's side gets what was written, then closes."""

    CLOSE = auto()
    RESET = auto()  # the backend's next write fails, so nothing buffered behind it runs
    RESET_AND_CANCEL = auto()


class Passing(Enum):
    """What becomes of the rest of a client's message that is too big to hold."""

    FORWARD = auto()
    DROP = auto()
    REFRAME = auto()  # as whole CopyData messages, so that a CopyFail can follow at any time


@dataclass(slots=True)
class RolledBack:
    """A transaction that the proxy has rolled back and the client has yet to end."""

    transaction: Transaction
    error: bytes
    status: int  # as the client sees it
    begin: bytes = b"BEGIN"  # starts one like it, for ROLLBACK AND CHAIN


@dataclass(frozen=True, slots=True)
class Retry:
    """The next statement in the inbox has had attempts that got no lock."""

    attempts: int
    at: float
    repeated: int  # replies that the client has had already
    begin: bytes  # the BEGIN of its transaction, if it has one
    notices: tuple[bytes, ...]  # that the client has had already


@dataclass(frozen=True, slots=True)
class Event:
    """Something for the log."""

    message: str
    fields: dict[str, object]


@dataclass(frozen=True, slots=True)
class Stopped:
    """A statement that was stopped. Its text still holds literals: never log it as it is."""

    tenant: str
    route: str
    request_id: str | None
    traceparent: str | None
    cause: str
    sqlstate: str | None
    budget: float
    source: str | None
    elapsed: float
    backend_pid: int
    text: bytes
    dialect: Dialect


class State:
    def __init__(self, context: Context, login: Login, now: float = 0.0) -> None:
        self.context = context
        self.user, self.database = login.startup.user, login.startup.database
        self.policies = context.policies
        self.tenant = self.policies.for_login(self.user, self.database)
        self.logged_in = self.idle_since = now
        self.retire_at = inf  # from then on it ends between transactions
        self.proxy_stops = False
        self.key = login.key
        self.pid = int.from_bytes(login.key[:4])
        # Poolers make up their keys. A wrong guess costs a little speed or tidiness, no more.
        self.pooled = context.pooled = context.pooled or self.pid > MAX_PID
        self.replication = login.startup.replication
        self.parameters = login.parameters
        self.sparing = Sparing(login.startup.parameters)
        self.tagged_name = b""  # what we have put into application_name for this transaction
        self.tagged_names: set[bytes] = set()  # and before that, which ROLLBACK TO can bring back
        self.name_hidden = False  # the server has reported that, and will report its end
        self.read_parameters()

        # For the caller to act on.
        self.to_client: list[bytes] = []
        self.to_server: list[bytes] = []
        self.wake_at = now  # may be earlier than needed, never later
        self.attention = False  # one of the six below has changed
        self.held = False  # the client's next message has to wait
        self.draining = False  # read the server even if the client is slow
        self.cancel_wanted = False
        self.events: list[Event] = []
        self.stops: list[Stopped] = []
        self.end: End | None = None

        # From the client.
        self.inbox = Inbox()
        self.passing = Passing.FORWARD
        self.passing_left = 0
        self.reader: StatementReader | None = None  # part way through a long text
        self.read_ahead: Statement | None = None  # the next message's, so it is read only once
        self.text_ahead = b""
        self.turn: float | None = None  # since when the next statement has waited on us alone
        self.refusal: tuple[bytes, int] | None = None  # the next statement's error and outcome
        self.client_gone = False
        self.warned = False

        # From the server.
        self.replies = Inbox()
        self.reply_left = 0  # of a row that streams
        self.held_reply = b""
        self.status = IDLE

        # The server as it will be once it has done all that was sent.
        self.runs: list[Run] = []  # nearly always one, and compiled code is quick with lists
        self.ready_owed = 0
        self.in_block = False
        self.failed = False
        self.skipping = False  # after an error, up to the client's Sync
        self.unit_open = False  # extended messages since the last Sync or Query
        self.unit_executed = False
        self.unit_worked = False  # with a Bind or Execute of the client's own
        self.unit_steers = False  # with a command that begins, ends or recovers a transaction
        self.unit_suspended = False  # with a portal that is bound and not run to its end
        self.unflushed = False
        self.close_unnamed = False  # a refusal has destroyed it for the client, not in the server
        self.name_in_doubt = False  # an error may have left our statement prepared
        self.kept = False  # see kept.py
        self.kept_usable = False
        self.statements: dict[bytes, Prepared] = {}
        self.portals: dict[bytes, Prepared] = {}
        self.limits = Limits()
        self.transaction: Transaction | None = None
        self.rolled_back: RolledBack | None = None
        self.last_timed: Run | None = None

        self.tickets: list[Ticket] = []
        self.slot_used = False  # the statement that took them has been sent or refused
        self.owes_slot = False  # clean-up began this block, so its first statement takes the slot
        self.queued: Run | None = None
        self.notify: Callable[[], None] | None = None  # the caller's way to have `tick` called
        self.begin_text = b""  # a BEGIN that nothing has followed yet
        self.retry: Retry | None = None

        self.cancel_in_flight = False
        self.stopped: Run | None = None  # what we last cancelled in this unit
        self.give_up_at = inf
        self.goodbye_at = inf
        self.idle_at = inf

    def read_parameters(self) -> None:
        encoding = self.parameters.get(b"client_encoding", b"UTF8").decode("ascii", "replace")
        standard = self.parameters.get(b"standard_conforming_strings") != b"off"
        self.dialect = dialect(encoding, standard)
        self.route = self.parameters.get(b"application_name", b"").decode("utf-8", "replace")
        self.rule = self.policies.rule(self.tenant, self.route)
        self.series: Series | None = None  # made on first use
        self.last_route, self.route_rule = self.route, self.rule  # the short path's last lookup
        self.route_series: Series | None = None

    def between_transactions(self) -> bool:
        return not (self.runs or self.in_block or self.unit_open or self.rolled_back is not None)

    def note_activity(self, now: float) -> None:
        self.idle_since = now
        if self.retire_at <= now:
            self.wake(now)

    def adopt_policies(self, now: float) -> None:
        """Takes up a reload. Only between transactions."""
        self.policies = self.context.policies
        self.tenant = self.policies.for_login(self.user, self.database)
        self.read_parameters()
        self.attention = True  # the caller counts connections by tenant
        self.wake(now)

    def release(self, reply: bytes) -> bytes:
        """The reply, behind the CommandComplete that was held back, if any."""
        held, self.held_reply = self.held_reply, b""
        return held + reply

    def wake(self, at: float) -> None:
        if at < self.wake_at:
            self.wake_at = at

    def log(self, message: str, **fields: object) -> None:
        self.events.append(Event(message, {"backend_pid": self.pid, **fields}))
        self.attention = True

    def close(self, end: End, last_words: bytes = b"") -> None:
        if last_words and not (self.reply_left or self.client_gone):
            self.to_client.append(last_words)
        self.end = end
        self.attention = True
