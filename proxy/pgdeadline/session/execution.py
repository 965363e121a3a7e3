"""One trip to the server: what was sent for it, and how far its answer has come."""

from enum import Enum, auto
from typing import Final

from pgdeadline.policy.budget import Transaction
from pgdeadline.protocol.own_sql import Sql
from pgdeadline.protocol.prepared import NameChange
from pgdeadline.protocol.reply_queue import ReplyQueue
from pgdeadline.protocol.request import NO_STATEMENT, Request
from pgdeadline.protocol.server_state import ServerState
from pgdeadline.session.job import Job
from pgdeadline.session.leaks import Suspects
from pgdeadline.session.limit_sql import NO_LIMITS, Limits, without
from pgdeadline.session.outcomes import OK
from pgdeadline.sql.statement import Command

_INSTANT: Final = (Command.BEGIN, Command.SAVEPOINT, Command.RELEASE)
_FEW: Final = 8


class Purpose(Enum):
    """Why the proxy sent messages of its own. The client sees none of their replies."""

    ASK_PRIVILEGE = auto()  # may we call set_config?
    SHOW_LIMITS = auto()
    SET_LIMITS = auto()  # also puts the session's own back
    FIND_SAVER = auto()  # could a function of this database make a limit of ours the session's?
    FIND_LEAK = auto()  # has one done so in this session?
    SHOW_DEFAULTS = auto()  # or has a reload brought the same value?
    MEND_LEAK = auto()
    MEND_POOLED = auto()  # all three at once, before a pooler takes the backend away
    CHECK_BACKEND = auto()  # the same for a leak that has stayed on one
    FIND_RULE = auto()  # could a write lose rows by going as extended messages?
    END_WRAPPER = auto()  # ends the block that we put around a Query in autocommit
    FAIL = auto()  # in place of a refused statement, so that its transaction really fails
    SYNC = auto()  # has the server send the replies that we are waiting for
    RESERVE = auto()  # waits in a pooler's queue in place of a timed statement
    CATCH_LATE_TIMER = auto()  # which fired as a statement ended, and would fail the next
    RECOUNT_SYNCS = auto()  # after a failed COPY
    CLOSE_UNNAMED = auto()
    PARSE_AGAIN = auto()  # the client's unnamed statement, on a pooler's next backend or after ours
    FORGET_NAME = auto()  # so that a pooler takes a retry's named Parse
    ROLL_BACK = auto()  # an idle transaction
    BEGIN_AGAIN = auto()  # for a lock retry, or for a client whose transaction we rolled back
    BULK_CANCEL = auto()  # of other sessions' statements, when many are due at once


class Injection:
    """SQL of ours for one statement. TimeoutInjector makes it, and nothing changes it."""

    sql: Sql | None = None
    purpose: Purpose = Purpose.SET_LIMITS
    goes_alone: bool = False  # the statement has to wait for its answer
    wraps: bool = False  # it begins a block, which we must end
    extends: bool = False  # instead, the Query goes behind it as extended messages
    compares: bool = False  # it returns a row with the limits that it found
    saves: bool = False  # that row may come too late, so the server keeps what it replaces
    covers: bool = False  # its limits hold even if an earlier one of ours has leaked
    limits: Limits = NO_LIMITS  # asked for, by this SQL or by earlier SQL of the transaction
    varies: bool = False  # the server may choose slightly higher ones, and its row says which
    is_sure: bool = False  # of the session's own limits that they replace
    variants: Suspects | None = None  # what it sets instead, on a backend with other own limits
    kept: Limits = NO_LIMITS  # earlier ones that it does not take out first, so its row shows them
    untouched: Limits = NO_LIMITS  # those among them that it does not replace either
    application_name: bytes = b""

    def new_limits(self) -> Limits:
        return without(self.limits, self.untouched)


NO_INJECTION: Final = Injection()


def question(sql: Sql, purpose: Purpose) -> Injection:
    injection = Injection()
    injection.sql, injection.purpose, injection.goes_alone = sql, purpose, True
    return injection


class Retry:
    """A request that did nothing, and is to be sent again. Nothing changes one."""

    at: float = 0.0
    lock_attempts: int = 0  # that got no lock
    replies_had: int = 0  # the client must not get these twice
    notices_had: tuple[bytes, ...] = ()
    begin: bytes = b""  # of its transaction, which has to be begun again
    without_limits: bool = False

    def __init__(self, request: Request, data: bytes) -> None:
        self.request = request
        self.data = data


class Execution:
    """The defaults live on the class, so that making one costs next to nothing."""

    # Sender fills these in. After that, only a revision changes `job` and `in_timed_batch`.
    own_purpose: Purpose | None = None  # set if none of the client's messages is part of it
    waits_for_pooler: bool = False  # it is ours alone, and no transaction depends on it
    injection: Injection = NO_INJECTION
    restore: Injection = NO_INJECTION  # sent after the statement, if its limit fired as it ended
    last_statement: "Execution | None" = None  # for a Close or Sync: the one that it follows
    in_timed_batch: bool = False  # it, or an unanswered one before it, has a budget or our SQL
    transaction: Transaction | None = None  # which goes on if it fails short of its COMMIT
    name_change: NameChange | None = None
    data: bytes | None = None  # the client's bytes, if it could be sent again
    lone_begin: bytes = b""
    rows_before: int = 0
    attempt: Retry | None = None  # what this is a retry of
    refusal: "Failure | None" = None

    # Only Responder changes these.
    outcome: int = OK
    withheld_error: bytes = b""  # of our own SQL, to be shown in place of the client's replies
    withheld_success: bytes = b""  # a CommandComplete that may yet prove untrue
    wrapper_failed: bool = False  # our BEGIN did not run, so there is no block of ours
    wrapper_ended: bool = False  # the server has confirmed our COMMIT or ROLLBACK
    status: int = 0  # of its last ReadyForQuery
    readies: int = 0  # how many the client is owed
    replies: int = 0  # to the client's messages, rows aside
    commands_done: int = 0
    ended_transaction: bool = False
    own_rows: tuple[bytes, ...] = ()
    notices: tuple[bytes, ...] = ()
    retry: Retry | None = None

    def __init__(self, job: Job, state: ServerState, sent_at: float) -> None:
        self.job = job
        self.was_in_block = state.in_block()
        self.was_in_batch = state.is_batch_open()
        self.sent_at = sent_at

    def is_wrapped(self) -> bool:
        return self.injection.wraps and not self.wrapper_failed

    def commits_after_tag(self) -> bool:
        """Whether it is a Query in autocommit that we keep from committing before it reports."""
        return self.is_wrapped() or self.injection.extends

    def limits(self) -> Limits:
        return NO_LIMITS if self.wrapper_failed else self.injection.limits

    def has_failed(self) -> bool:
        """Whether the statement is certain to be over, and not to have taken effect."""
        return self.outcome != OK and not (self.withheld_error and self.injection.wraps)


class Failure:
    """An ErrorResponse for the client, and the outcome that it is counted as."""

    def __init__(self, error: bytes, outcome: int) -> None:
        self.error: Final = error
        self.outcome: Final = outcome


Queue = ReplyQueue[Execution, Purpose]


def is_in_pooler(queue: Queue) -> bool:
    """Whether all that is unanswered is a wait of ours for a backend."""
    last = queue.last()
    return last is not None and last.subject.waits_for_pooler


def has_work(queue: Queue) -> bool:
    """Such a wait is none, as it can outlast the request that it was for."""
    last = queue.last()
    return last is not None and not last.subject.waits_for_pooler


def is_instant(execution: Execution) -> bool:
    statement = execution.job.statement
    return statement is NO_STATEMENT or statement.first_command() in _INSTANT


def are_all_instant(queue: Queue) -> bool:
    return queue.size() <= _FEW and all(map(is_instant, queue.subjects()))


def is_only_in_the_way(execution: Execution) -> bool:
    """It is over at once, but its reply can wait in the server for that of the next statement."""
    return is_instant(execution) and not execution.job.request.synced


def at_work(queue: Queue) -> Execution | None:
    """What the server is working on."""
    first, last = queue.first(), queue.last()
    if first is None or last is None or first.subject.waits_for_pooler:
        return None
    if first.subject is not last.subject and queue.size() <= _FEW:
        for execution in queue.subjects():
            if not is_only_in_the_way(execution):
                return execution
    return first.subject
