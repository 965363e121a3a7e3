"""The SQL that puts statement_timeout and lock_timeout into the server, and takes them out.

The server does not report these settings, and anything can change them: a function, a reload, a
pooler's next connection. So the usual form is one SELECT that compares and sets in the server,
and returns the session's own values for putting back later. It needs EXECUTE on set_config and
takes a snapshot. Where either will not do, the values are read with SHOW first and then set with
SET LOCAL, which costs a round trip.

Comparing costs the server as much as a small query. So in a burst of plain SELECTs, which change
no setting, the values that it returned are trusted for a moment.

Values are milliseconds in pairs (statement, lock), and 0 is no limit, as in Postgres.
"""

import re
from bisect import bisect_left, bisect_right
from functools import lru_cache
from math import ceil, inf
from typing import Final

from pgdeadline.wire.framing import ProtocolError
from pgdeadline.wire.messages import DataRow

Pair = tuple[int, int]
NONE: Final[Pair] = (0, 0)

MAX_MS: Final = 2147483647
NAMES: Final = (b"statement_timeout", b"lock_timeout")
Commands = tuple[bytes, ...]
SHOW: Final = tuple(b"SHOW " + name for name in NAMES)
# Asked of PUBLIC, so that the answer outlasts a SET ROLE.
MAY_CALL: Final = (
    b"SELECT pg_catalog.has_function_privilege("
    b"'public','pg_catalog.set_config(text,text,boolean)','execute') AND "
    b"pg_catalog.has_function_privilege('public','pg_catalog.current_setting(text)','execute'),"
    b"pg_catalog.pg_backend_pid()",
)

_UNITS: Final = {b"d": 86_400_000, b"h": 3_600_000, b"min": 60_000, b"s": 1000, b"ms": 1}
_SHOWN: Final = re.compile(rb"(\d{1,10})(d|h|min|s|ms)?")
# Before Postgres 16 each distinct SET is a row of pg_stat_statements. These make at most 250.
_MANTISSAS: Final = (10, 12, 15, 18, 20, 25, 30, 40, 45, 50, 60, 70, 80, 90)
_STEPS: Final = sorted({m * 10**e // 10 for m in _MANTISSAS for e in range(9)} | {MAX_MS})
_ROUND: Final = frozenset(_STEPS)


class Limits:
    """What the proxy knows of the two settings in one session."""

    __slots__ = (
        "applied",
        "may_call",
        "own",
        "shown",
        "snapshot",
        "trusted_until",
        "unread",
        "usable",
    )

    def __init__(self) -> None:
        self.usable = True  # False for a server that cannot SHOW them
        self.may_call: bool | None = None  # whether set_config is ours to call; None until asked
        self.own = NONE  # the session's values, as last read
        self.applied = NONE  # what we asked for in this transaction; it holds where it is tighter
        self.unread = False  # `own` is still on its way
        self.trusted_until = 0.0
        self.shown: Pair | None = None  # what SHOW gave, if nothing has run since
        self.snapshot = False  # our SELECT has run in this transaction

    def forget(self) -> None:
        """The transaction is over, or rolled back to before our SET LOCAL."""
        self.applied = NONE
        self.snapshot = False

    def holds(self, wanted: Pair) -> bool:
        """Whether what is in force is as good: never earlier, and at most 2 ms later."""
        return _near(self.applied[0], wanted[0]) and _near(self.applied[1], wanted[1])

    def ours(self, which: int, value: int) -> bool:
        """Whether asking for `value` made it the limit, the session having no stricter one."""
        return value != 0 and not 0 < self.own[which] <= value

    def tighter(self, wanted: Pair) -> Pair:
        """Those of the wanted values that the session has no stricter one for."""
        statement, lock = wanted
        return statement if self.ours(0, statement) else 0, lock if self.ours(1, lock) else 0

    def is_trusted(self, now: float) -> bool:
        return self.applied == NONE and now < self.trusted_until and not self.unread

    def select(self, wanted: Pair, now: float) -> Commands:
        trusted, applied = self.is_trusted(now), self.applied
        self.applied = wanted
        if trusted:
            commands = setting(*self.tighter(wanted))
            self.snapshot |= bool(commands)
            return commands
        self.unread = self.snapshot = True
        return _compare_and_set(wanted, self.tighter(applied), self.own)

    def read_own(self, row: bytes) -> None:
        """Takes the row that `select` returns."""
        if self.unread:
            self.own = _own_values(row)
            self.unread = False

    def set_local(self, wanted: Pair, shown: Pair) -> Commands:
        own, commands = list(shown), []
        for which in (0, 1):
            if shown[which] == self.applied[which] and self.ours(which, shown[which]):
                own[which] = self.own[which]
        self.own = (own[0], own[1])
        for which, name in enumerate(NAMES):
            value = wanted[which] if self.ours(which, wanted[which]) else own[which]
            if value != shown[which]:
                commands.append(b"SET LOCAL %b=%d" % (name, value))
        self.applied = wanted
        return tuple(commands)


def milliseconds(seconds: float) -> int:
    """Rounded up, since 0 would switch it off. Past the server's range only our timer runs."""
    if seconds == inf or seconds * 1000 > MAX_MS:
        return 0
    return max(1, ceil(seconds * 1000 - 1e-6))


def prefix(statement: int, lock: int) -> tuple[bytes, int]:
    """For a Query, when both are known to be tighter: the text, and how many commands it is."""
    # SET is cheaper, but only round values keep pg_stat_statements small.
    if statement in _ROUND and lock in _ROUND:
        return b"SET LOCAL statement_timeout=%d;SET LOCAL lock_timeout=%d;" % (statement, lock), 2
    return (
        b"SELECT pg_catalog.set_config('statement_timeout','%d',true),"
        b"pg_catalog.set_config('lock_timeout','%d',true);" % (statement, lock)
    ), 1


def step_up(value: int) -> int:
    return _STEPS[bisect_left(_STEPS, value)] if value else 0


def step_down(value: int) -> int:
    return _STEPS[bisect_right(_STEPS, value) - 1] if value else 0


def columns_of(row: bytes, at_least: int) -> list[bytes]:
    columns = DataRow.parse(row).columns
    if len(columns) < at_least:
        raise ProtocolError("a row has too few columns")
    return [column.value or b"" for column in columns]


def read_setting(shown: bytes) -> int:
    match = _SHOWN.fullmatch(shown)
    if match is None:
        raise ProtocolError("a timeout is not a duration")
    return int(match[1]) * _UNITS[match[2] or b"ms"]


@lru_cache(maxsize=1024)
def setting(statement_timeout: int, lock_timeout: int) -> Commands:
    values = (statement_timeout, lock_timeout)
    calls = [_set_config(name, value) for name, value in zip(NAMES, values, strict=True) if value]
    return (b"SELECT " + b",".join(calls),) if calls else ()


@lru_cache(maxsize=1024)
def _compare_and_set(wanted: Pair, in_force: Pair, own: Pair) -> Commands:
    """Its first two columns put back and return the session's own values."""
    columns = []
    for name, ours, theirs in zip(NAMES, in_force, own, strict=True):
        column = current = b"pg_catalog.current_setting('%b')" % name
        if ours:
            # Only if ours is still there: the statement may have set a value of its own.
            restore = _set_config(name, theirs)
            column = b"CASE %b WHEN '%b' THEN %b ELSE %b END" % (
                current, _show(ours), restore, current,
            )  # fmt: skip
        columns.append(column)
    for name, value in zip(NAMES, wanted, strict=True):
        if value:
            columns.append(
                b"CASE WHEN nullif(pg_catalog.current_setting('%b'),'0')::interval<='%dms' "
                b"THEN NULL ELSE %b IS NULL END" % (name, value, _set_config(name, value))
            )
    return (b"SELECT " + b",".join(columns),)


@lru_cache(maxsize=256)
def _own_values(row: bytes) -> Pair:
    columns = columns_of(row, 2)
    return read_setting(columns[0]), read_setting(columns[1])


def _near(applied: int, wanted: int) -> bool:
    return applied == wanted or 0 < wanted < applied <= wanted + 2


def _set_config(name: bytes, value: int) -> bytes:
    return b"pg_catalog.set_config('%b','%d',true)" % (name, value)


def _show(value: int) -> bytes:
    """As Postgres shows it: in the largest unit that divides it."""
    return next(b"%d%b" % (value // ms, unit) for unit, ms in _UNITS.items() if value % ms == 0)
