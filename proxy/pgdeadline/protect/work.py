"""The logins, queries and single runs that `protect` keeps track of."""

import re
from collections.abc import Callable
from enum import Enum, auto
from math import exp, inf
from typing import Final

from pgdeadline.policy.rule import Priority
from pgdeadline.protect.history import History
from pgdeadline.protect.pool import Pool
from pgdeadline.protect.restraint import Kind, Restraint
from pgdeadline.protect.traffic import tables_in
from pgdeadline.sql.fingerprint import Fingerprint, stands_for_any

SLACK: Final = 0.005  # a server's timer may fire this early
_PACE_KEPT: Final = 0.75  # at each run
_WRITES: Final = re.compile(r"(?i)\b(?:insert|update|delete|merge|call|nextval)\b")
_LOCKS_ROWS: Final = re.compile(r"(?i)\bfor (?:no key |key )?(?:update|share)\b")
_ADVISORY: Final = re.compile(r"(?i)\bpg_advisory_(?:xact_)?lock")


class Share:
    """What a login or a query takes of the slots."""

    def __init__(self) -> None:
        self.running = 0
        self.waiting = 0
        self._used = 0.0
        self._used_at = 0.0

    def is_active(self) -> bool:
        return self.running > 0 or self.waiting > 0

    def lately(self, now: float) -> float:
        """How many slots it has used over about the last second."""
        return self._used * exp(min(0.0, self._used_at - now))

    def level(self, now: float) -> float:
        return self.running + self.lately(now)

    def charge(self, seconds: float, now: float) -> None:
        self._used, self._used_at = self.lately(now) + seconds, now


class Pace:
    """A query's time for each statement that runs beside it, which needs no usual time."""

    def __init__(self) -> None:
        self._seconds = self._running = 0.0

    def note(self, seconds: float, running: float) -> None:
        self._seconds = _PACE_KEPT * self._seconds + seconds
        self._running = _PACE_KEPT * self._running + max(1.0, running)

    def among(self, running: int) -> float:
        """Too long, if it was measured on a server with room."""
        return running * self._seconds / self._running if self._running else inf


class Login:
    def __init__(self, user: str, database: str) -> None:
        self.user: Final = user
        self.database: Final = database
        self.queries: dict[str, Query] = {}
        self.pools: dict[tuple[str, str], Pool] = {}  # by application name and host
        self.share = Share()
        self.active_queries = 0  # whose share is active


class Query:
    """One fingerprint of one login."""

    def __init__(self, login: Login, fingerprint: Fingerprint) -> None:
        self.login: Final = login
        self.fingerprint: Final = fingerprint
        text = fingerprint.text
        self.writes: Final = _WRITES.search(text) is not None
        self.locks_rows: Final = _LOCKS_ROWS.search(text) is not None
        self.waits_by_design: Final = _ADVISORY.search(text) is not None
        self.stands_for_any: Final = stands_for_any(text)
        self.tables: Final = tables_in(text)
        self.tenant = ""  # of its last run
        self.used_at = self.in_use_since = -inf
        self.tables_noted_at = -inf
        self.history = History()
        self.copies: dict[Run, None] = {}  # those that run and have a budget, the oldest first
        # Troubles owns these.
        self.newest_success = -inf  # when the last to begin of those that succeeded began
        self.succeeded_at = -inf
        self.moves_until = -inf  # a slow copy has succeeded, so the others may too
        self.overruns = 0  # in a row
        self.overran_at = -inf
        self.trouble: Trouble | None = None
        self.last_restraint: Restraint | None = None  # its short timeouts can outlast it
        # Overload owns these.
        self.share = Share()
        self.pace: Final = Pace()
        self.is_unaffected = False  # the overload has not slowed it, so it is no part of it
        self.led_to_load_at = -inf  # when a transaction that it began last ran what is

    def restraint(self, kind: Kind, enforced: bool, evidence: str, now: float) -> Restraint:
        restraint = Restraint(kind, enforced, evidence, now)
        restraint.user, restraint.database = self.login.user, self.login.database
        restraint.query, restraint.text = self.fingerprint.id, self.fingerprint.text
        restraint.tenant = self.tenant
        return restraint


class Trouble:
    """The restraint on one query."""

    def __init__(self, restraint: Restraint, now: float) -> None:
        self.restraint: Final = restraint
        self.acted_at = now  # when it last refused or stopped a copy, or one overran
        self.is_proven = False  # a copy has used up its budget
        self.fills_pool = False  # despite its short timeout
        self.successes = 0
        self.trial: Run | None = None  # the one copy that is treated unlike the others


class Stage(Enum):
    NEW = auto()
    WAITING = auto()
    ADMITTED = auto()
    REFUSED = auto()
    RUNNING = auto()
    OVER = auto()


class Run:
    """One statement, from when it asks to start. The caller fills in the first group of fields."""

    budget: float = inf  # all of it, wherever it is spent
    due: float = inf
    priority: Priority = Priority.NORMAL
    enforced: bool = True
    commits: bool = False  # a write, which waits for the disk
    commits_midway: bool = False  # so it gets no short timeout
    is_like_worker: bool = False  # as its connection was
    opener: Query | None = None  # the first query of its transaction, if this is a later one
    notify: Callable[[], None] | None = None  # for whoever empties `Protector.woken`

    stage: Stage = Stage.NEW
    refusal: str = ""
    asked_at: float = 0.0
    gives_up_at: float = inf
    began: float = 0.0
    short_timeout: float = inf  # that its query's restraint gives it
    served_before: int = 0  # by its pool
    has_overrun: bool = False
    is_quick: bool = False  # its query was known to be when it began
    has_slot: bool = False
    slot_until: float = inf
    slot_seconds_before: float = 0.0

    def __init__(self, query: Query, pool: Pool) -> None:
        self.query = query
        self.pool = pool
        self.payer = query  # whose share its slot comes out of
