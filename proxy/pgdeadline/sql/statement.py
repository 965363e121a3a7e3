"""What the proxy knows about the text of one Query or Parse message."""

from dataclasses import dataclass
from enum import Enum, auto


class Command(Enum):
    """One `;`-separated command, as far as transaction control cares."""

    BEGIN = auto()  # also START TRANSACTION
    COMMIT = auto()  # also END and PREPARE TRANSACTION, but not COMMIT PREPARED
    ROLLBACK = auto()  # also ABORT, but not ROLLBACK PREPARED
    SAVEPOINT = auto()
    RELEASE = auto()
    ROLLBACK_TO = auto()
    OTHER = auto()


class Kind(Enum):
    """Which budgets apply. A text of several commands takes the last kind listed that it holds."""

    REPLICATION = auto()  # never timed
    CLEANUP = auto()  # always goes through
    RELEASING = auto()  # an unlock or signal that may run any code: always starts, within `max`
    UTILITY = auto()  # BEGIN, SAVEPOINT, SHOW, LISTEN, DDL, maintenance: `default` spares it
    DATA = auto()


class SetLocal(Enum):
    """Where a SET LOCAL ahead of the statement leaves its result as it is."""

    NEVER = auto()
    IN_BLOCK = auto()  # LOCK, DECLARE, CALL, DO: they act otherwise in an implicit block
    ANYWHERE = auto()


class Value(Enum):
    """What a statement sets a timeout to."""

    ZERO = auto()
    DEFAULT = auto()  # the value that the session started with
    OTHER = auto()  # also one that the text does not show


@dataclass(slots=True, init=False)  # the __init__ that it writes would not be compiled
class Tags:
    deadline: float | None  # Unix time in seconds
    timeout: float | None  # seconds; zero or less has expired
    lock_timeout: float | None
    transaction_timeout: float | None  # a `timeout` that sits on BEGIN
    transaction_lock_timeout: float | None  # a `lock_timeout` that sits on BEGIN
    route: str | None  # the `route` tag, else `controller#action`
    tenant: str | None
    request_id: str | None
    traceparent: str | None
    problem: str | None  # why a value was dropped, worded for the client's WARNING

    def __init__(
        self,
        deadline: float | None = None,
        timeout: float | None = None,
        lock_timeout: float | None = None,
        transaction_timeout: float | None = None,
        transaction_lock_timeout: float | None = None,
        route: str | None = None,
        tenant: str | None = None,
        request_id: str | None = None,
        traceparent: str | None = None,
        problem: str | None = None,
    ) -> None:
        self.deadline = deadline
        self.timeout = timeout
        self.lock_timeout = lock_timeout
        self.transaction_timeout = transaction_timeout
        self.transaction_lock_timeout = transaction_lock_timeout
        self.route = route
        self.tenant = tenant
        self.request_id = request_id
        self.traceparent = traceparent
        self.problem = problem


@dataclass(slots=True, init=False)  # the __init__ that it writes would not be compiled
class Statement:
    """Shared between sessions and never changed. It holds none of the text."""

    kind: Kind
    set_local: SetLocal
    tags: Tags | None
    # The first 16 commands; empty commands are left out.
    commands: tuple[Command, ...]
    # Whether a transaction block is open after it succeeds; None if that does not change.
    in_block_after: bool | None
    # It holds a COMMIT or ROLLBACK, with AND CHAIN or without.
    ends_transaction: bool
    # It holds a COMMIT or COMMIT PREPARED.
    commits: bool
    # An error can leave work committed: CALL, DO, CONCURRENTLY, a COMMIT among other commands.
    commits_midway: bool
    # Its first act is to take a snapshot, so one taken just ahead of it changes nothing.
    takes_snapshot: bool
    # CREATE TABLE AS or a materialized view, whose query can draw from a sequence and then wait.
    stores_query: bool
    changes_schema: bool  # it holds DDL that may need a strong lock
    copies: bool  # it holds a COPY
    copy_in: bool  # it holds a COPY FROM STDIN
    # It sets or resets client_encoding or standard_conforming_strings.
    changes_dialect: bool
    timeout_set: Value | None  # statement_timeout, for the session
    # The same for SET LOCAL and set_config(.., true). It comes after `timeout_set`, which
    # overrides any earlier local value.
    timeout_set_locally: Value | None
    idle_set: Value | None  # idle_in_transaction_session_timeout
    idle_set_locally: Value | None
    set_at: int  # the index of the last command that sets either
    # Names of SQL-level prepared statements, folded and cut as Postgres does.
    prepares: tuple[bytes, ...]
    executes: tuple[bytes, ...]
    deallocates: tuple[bytes, ...]  # b"" stands for DEALLOCATE ALL and DISCARD ALL
    # All it does is give up what outlives a rollback, so it may run even after an idle rollback.
    only_releases: bool
    # Each limit that it may set for the session: 0 is statement_timeout, and 1 is lock_timeout.
    limit_choices: tuple[tuple[int, Value], ...]

    def __init__(
        self,
        kind: Kind,
        set_local: SetLocal,
        tags: Tags | None = None,
        commands: tuple[Command, ...] = (Command.OTHER,),
        in_block_after: bool | None = None,
        ends_transaction: bool = False,
        commits: bool = False,
        commits_midway: bool = False,
        takes_snapshot: bool = True,
        stores_query: bool = False,
        changes_schema: bool = False,
        copies: bool = False,
        copy_in: bool = False,
        changes_dialect: bool = False,
        timeout_set: Value | None = None,
        timeout_set_locally: Value | None = None,
        idle_set: Value | None = None,
        idle_set_locally: Value | None = None,
        set_at: int = -1,
        prepares: tuple[bytes, ...] = (),
        executes: tuple[bytes, ...] = (),
        deallocates: tuple[bytes, ...] = (),
        only_releases: bool = False,
        limit_choices: tuple[tuple[int, Value], ...] = (),
    ) -> None:
        self.kind = kind
        self.set_local = set_local
        self.tags = tags
        self.commands = commands
        self.in_block_after = in_block_after
        self.ends_transaction = ends_transaction
        self.commits = commits
        self.commits_midway = commits_midway
        self.takes_snapshot = takes_snapshot
        self.stores_query = stores_query
        self.changes_schema = changes_schema
        self.copies = copies
        self.copy_in = copy_in
        self.changes_dialect = changes_dialect
        self.timeout_set = timeout_set
        self.timeout_set_locally = timeout_set_locally
        self.idle_set = idle_set
        self.idle_set_locally = idle_set_locally
        self.set_at = set_at
        self.prepares = prepares
        self.executes = executes
        self.deallocates = deallocates
        self.only_releases = only_releases
        self.limit_choices = limit_choices

    def with_tags(self, tags: Tags | None) -> "Statement":
        """Copied by hand, as dataclasses.replace would take longer than a whole statement."""
        return Statement(
            self.kind, self.set_local, tags, self.commands, self.in_block_after,
            self.ends_transaction, self.commits, self.commits_midway, self.takes_snapshot,
            self.stores_query, self.changes_schema, self.copies, self.copy_in, self.changes_dialect,
            self.timeout_set, self.timeout_set_locally, self.idle_set, self.idle_set_locally,
            self.set_at, self.prepares, self.executes, self.deallocates, self.only_releases,
            self.limit_choices,
        )  # fmt: skip

    def always_starts(self) -> bool:
        return self.kind is Kind.CLEANUP or self.kind is Kind.RELEASING

    def first_command(self) -> Command | None:
        return self.commands[0] if self.commands else None

    def is_only(self, command: Command) -> bool:
        return len(self.commands) == 1 and self.commands[0] is command

    def controls_transaction(self) -> bool:
        """Whether it begins or ends a transaction block, or may recover one that has failed."""
        return self.in_block_after is not None or self.first_command() is Command.ROLLBACK_TO
