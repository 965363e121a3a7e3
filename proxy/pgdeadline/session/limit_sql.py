"""The two forms of SQL that put statement_timeout and lock_timeout into the server.

The server does not report these settings, and anything can change them: a function, a reload, a
pooler's next connection. So the usual form is one SELECT that compares and sets in the server,
and returns the session's own values for putting back later. It needs EXECUTE on set_config and
takes a snapshot. Where either will not do, SHOW reads the values and SET LOCAL follows, which
costs a round trip.

Where that row may not come before the batch ends, the SELECT also saves the session's values in
settings of our own, for the transaction, and the next one puts them back from there.
"""

import re
from bisect import bisect_left, bisect_right
from functools import lru_cache
from math import ceil, inf
from typing import Final

from pgdeadline.protocol.own_sql import NO_PLAIN_READ, Sql
from pgdeadline.wire import quick
from pgdeadline.wire.framing import ProtocolError

Limits = tuple[int, int]  # statement_timeout and lock_timeout in milliseconds; 0 is no limit
STATEMENT: Final = 0
LOCK: Final = 1
NO_LIMITS: Final[Limits] = (0, 0)
MAX_MS: Final = 2147483647
SAVED: Final = -1  # in place of a limit of the session's that only the server knows yet

NAMES: Final = (b"statement_timeout", b"lock_timeout")
_BEGIN: Final = (b"BEGIN",)
# Our block is idle while the server reads the Query, which autocommit would not have been.
_BEGIN_FOR_LONG: Final = (b"BEGIN", b"SET LOCAL idle_in_transaction_session_timeout=0")
_LONG_QUERY: Final = 64 << 10
_SHOW: Final = Sql((b"SHOW statement_timeout", b"SHOW lock_timeout"))
# A walsender takes a Query that starts with SHOW for its own command, which allows no second one.
_SHOW_IN_WALSENDER: Final = Sql((b"", *_SHOW.commands))


def recognisable(limit: int) -> int:
    """People choose round limits, so ours is never one. That tells a leak from their choice."""
    return limit + 1 if limit and limit % 5 == 0 else limit


def microseconds(timestamp: bytes) -> bytes:
    """SQL for a number that no DateStyle or TimeZone changes."""
    return b"(pg_catalog.date_part('epoch',%b)*1000000)::int8" % timestamp


SERVER: Final = microseconds(b"pg_catalog.pg_postmaster_start_time()")
_IDENTITY: Final = (
    b"pg_catalog.pg_backend_pid(),%b,%b,coalesce(pg_catalog.inet_client_port(),-1)"
    % (
        SERVER,
        microseconds(b"pg_catalog.now()"),
    )
)
# Asked of PUBLIC, so that the answer outlasts a SET ROLE.
MAY_CALL: Final = Sql(
    (
        b"SELECT pg_catalog.has_function_privilege("
        b"'public','pg_catalog.set_config(text,text,boolean)','execute') AND "
        b"pg_catalog.has_function_privilege('public','pg_catalog.current_setting(text)','execute'),"
        + _IDENTITY
        + b",pg_catalog.has_table_privilege('public','pg_catalog.pg_proc','select')"
        + NO_PLAIN_READ,
        *_SHOW.commands,
    )
)

_UNITS: Final = {b"d": 86_400_000, b"h": 3_600_000, b"min": 60_000, b"s": 1000, b"ms": 1}
_SHOWN: Final = re.compile(rb"(\d{1,10})(d|h|min|s|ms)?")
# Before Postgres 18 each distinct SET is a row of pg_stat_statements. These make at most 250.
_MANTISSAS: Final = (10, 12, 15, 18, 20, 25, 30, 40, 45, 50, 60, 70, 80, 90)
_FEW_VALUES: Final = sorted(
    {recognisable(m * 10**e // 10) for m in _MANTISSAS for e in range(9)} | {MAX_MS}
)

# What the SELECT does with one setting, as bits.
_RESTORE: Final = 1
_SET: Final = 2
_SAVE: Final = 4
_RECALL: Final = 8  # it restores the value that was saved
_OVERRIDE: Final = 16  # it also replaces a tighter limit, if that is a leak
_REPLACE: Final = 32  # it sets nothing unless it finds one of the limits in a list
_CHOOSE: Final = 64  # and each of those has its own replacement
_OTHERWISE: Final = 128  # it does replace a looser limit that is not in the list, by a spare one
_SAVES: Final = b"pg_catalog.set_config('pgdeadline."


def show(replication: bool) -> Sql:
    return _SHOW_IN_WALSENDER if replication else _SHOW


def begin_wrapper(query_size: int) -> tuple[bytes, ...]:
    return _BEGIN_FOR_LONG if query_size > _LONG_QUERY else _BEGIN


def compare_and_set(
    wanted: Limits,
    restored: Limits,
    own: Limits,
    application_name: bytes,
    begin: tuple[bytes, ...],
    save: bool,
    leaks: list[tuple[int, int]],
    replaced: list[dict[int, int]] | None,
    spares: Limits,
) -> Sql:
    """Takes `restored`, which we set earlier, back to `own`. Then sets what is tighter, or what
    would give way only to one of `leaks`. With `replaced`, it sets what that gives for the
    limit that it finds, and otherwise only what is tighter among `spares`.

    Its row starts with the value in between of each setting that it needs to know. With
    `save` the server keeps those values too, and goes back to them where `own` is SAVED.
    The rest of the row is for `results_in_row`.
    """
    actions = [
        _action(wanted[STATEMENT], restored[STATEMENT], own[STATEMENT] == SAVED, save),
        _action(wanted[LOCK], restored[LOCK], own[LOCK] == SAVED, save),
    ]
    values: list[bytes] = []
    for which in range(2):
        if pick(which, restored):
            values.append(_as_shown(pick(which, restored)))
            if pick(which, own) != SAVED:
                values.append(b"%d" % pick(which, own))
    for which in range(2):
        if pick(which, wanted) and replaced is not None:
            own_values = replacements(replaced[which])
            actions[which] |= _REPLACE | _CHOOSE if len(own_values) > 2 else _REPLACE
            values += own_values
            if pick(which, spares):
                actions[which] |= _OTHERWISE
                values += [b"%dms" % pick(which, spares)] * 2
        elif pick(which, wanted):
            value = b"%dms" % pick(which, wanted)
            values.append(value)
            if leaks and (ours := [each[1] for each in leaks if each[0] == which]):
                actions[which] |= _OVERRIDE
                values.append(as_array(ours))
            values.append(value)
    if application_name:
        values.append(application_name)
    select = _select(actions[STATEMENT], actions[LOCK], len(application_name) > 0)
    return Sql(begin + select, tuple(values))


def set_local(values: Limits, shown: Limits, begin: tuple[bytes, ...]) -> Sql | None:
    """None if nothing would change."""
    commands = [
        b"SET LOCAL %b=%d" % (NAMES[which], values[which])
        for which in range(2)
        if values[which] != shown[which]
    ]
    return Sql(begin + tuple(commands)) if commands else None


def is_tighter(which: int, limits: Limits, own: Limits) -> bool:
    ours, theirs = pick(which, limits), pick(which, own)
    return ours != 0 and not 0 < theirs <= ours


def needless(limits: Limits, own: Limits) -> Limits:
    """Those that count as in force without being set, since `own` is as tight."""
    return (
        0 if is_tighter(STATEMENT, limits, own) else limits[STATEMENT],
        0 if is_tighter(LOCK, limits, own) else limits[LOCK],
    )


def tighter_of(one: int, other: int) -> int:
    return min(one, other) or max(one, other)


def without(limits: Limits, others: Limits) -> Limits:
    """Leaves out each setting that `others` has a limit for."""
    return 0 if others[STATEMENT] else limits[STATEMENT], 0 if others[LOCK] else limits[LOCK]


def pick(which: int, limits: Limits) -> int:
    """Compiled, `limits[which]` would first build a tuple."""
    return limits[STATEMENT] if which == STATEMENT else limits[LOCK]


def milliseconds(seconds: float) -> int:
    """Rounded up, since 0 would switch it off. Past the server's range only our timer runs."""
    if seconds == inf or seconds * 1000 > MAX_MS:
        return 0
    return max(1, ceil(seconds * 1000 - 1e-6))


def rounded(limits: Limits) -> Limits:
    """For SET LOCAL. Our own timer makes up for a statement limit that is rounded up."""
    statement, lock = limits
    return (
        _FEW_VALUES[bisect_left(_FEW_VALUES, statement)] if statement else 0,
        _FEW_VALUES[bisect_right(_FEW_VALUES, lock) - 1] if lock else 0,
    )


def as_budget(limit: int) -> float:
    """In seconds, and round again."""
    return (limit - 1 if limit > 1 and limit % 5 == 1 else limit) / 1000


def read_setting(shown: bytes | None) -> int:
    """Raises ProtocolError."""
    return 0 if shown == b"0" else _read_duration(shown)


def read_shown(rows: tuple[bytes, ...]) -> Limits | None:
    """Takes the rows of `show`. None if they are not the two limits. Raises ProtocolError."""
    values = [quick.row_values(row, 1)[0] for row in rows]
    try:
        statement, lock = [read_setting(value) for value in values]
    except (ValueError, ProtocolError):
        return None
    return statement, lock


def found_in_row(columns: list[bytes | None], untouched: Limits, own: Limits) -> Limits:
    """Takes the row of `compare_and_set`. A setting that it has not read, or has left untouched,
    comes from `own`. Raises ProtocolError."""
    statement = None if untouched[STATEMENT] else columns[0]
    lock = None if untouched[LOCK] else columns[1]
    return (
        own[STATEMENT] if statement is None else read_setting(statement),
        own[LOCK] if lock is None else read_setting(lock),
    )


def results_in_row(columns: list[bytes | None], wanted: Limits, unset: Limits) -> Limits:
    """Takes the row of `compare_and_set`. For each limit that was set, that has the new value with
    `replaced`, and the default without. The others come from `unset`. Raises ProtocolError."""
    at = 3 if wanted[STATEMENT] else 2
    statement = columns[2] if wanted[STATEMENT] and len(columns) > 2 else None
    lock = columns[at] if wanted[LOCK] and len(columns) > at else None
    return (
        unset[STATEMENT] if statement is None else read_setting(statement),
        unset[LOCK] if lock is None else read_setting(lock),
    )


@lru_cache(maxsize=256)
def _read_duration(shown: bytes | None) -> int:
    match = _SHOWN.fullmatch(shown or b"")
    if match is None:
        raise ProtocolError("a timeout is not a duration")
    return int(match[1]) * _UNITS[match[2] or b"ms"]


def _action(wanted: int, restored: int, recalls: bool, saves: bool) -> int:
    first = 0 if not restored else _RECALL if recalls else _RESTORE
    return first | (0 if not wanted else _SET | _SAVE if saves else _SET)


@lru_cache(maxsize=256)
def _select(statement: int, lock: int, names: bool) -> tuple[bytes, ...]:
    reads, sets = [], []
    for name, action in zip(NAMES, (statement, lock), strict=True):
        current = b"pg_catalog.current_setting('%b')" % name
        set_config = b"pg_catalog.set_config('%b',%%b,true)" % name
        if action & (_RESTORE | _RECALL):
            saved = b"pg_catalog.current_setting('pgdeadline.%b')" % name
            restore = set_config % saved if action & _RECALL else set_config
            # Only if ours is still there: the statement may have set a value of its own.
            read = b"CASE %b WHEN %%b THEN %b ELSE %b END" % (current, restore, current)
        else:
            # A retry after a lock timeout has to know the session's statement_timeout.
            read = current if action or lock & _SET else b"NULL"
        reads.append(b"%b%b',%b,true)" % (_SAVES, name, read) if action & _SAVE else read)
        is_tight = b"nullif(%b,'0')::interval<%%b" % current
        if action & _REPLACE:
            spare = b"WHEN %b THEN NULL ELSE %b" % (is_tight, set_config)
            otherwise = spare if action & _OTHERWISE else b""
            sets.append(replace(name, action & _CHOOSE > 0, True, otherwise))
        elif action & _SET:
            # A reset returns the default. An array's items are evaluated in order, so ours stays.
            reset = set_config % b"NULL"
            no_leak = b" AND(%b<>ALL(%%b)OR %b=%b)" % (current, current, reset)
            sets.append(
                b"CASE WHEN %b%b THEN NULL ELSE(ARRAY[%b,%b])[1]END"
                % (is_tight, no_leak if action & _OVERRIDE else b"", reset, set_config)
            )
    if names:
        sets.append(b"pg_catalog.set_config('application_name',%b,true)")
    return (b"SELECT " + b",".join(reads + sets) + NO_PLAIN_READ,)


def replace(name: bytes, chooses: bool, is_local: bool, otherwise: bytes = b"") -> bytes:
    """A column that takes the values of `replacements`. It `chooses` if those are over two."""
    current = b"pg_catalog.current_setting('%b')" % name
    chosen = b"(%%b::text[])[pg_catalog.array_position(%%b::text[],%b)]" % current
    return b"CASE WHEN %b=ANY(%%b)THEN pg_catalog.set_config('%b',%b,%b)%bEND" % (
        current,
        name,
        chosen if chooses else b"%b",
        b"true" if is_local else b"false",
        otherwise,
    )


def replacements(limits: dict[int, int]) -> list[bytes]:
    """Takes each limit that may be found, with the one to set in its place."""
    found, new = as_array(list(limits)), list(limits.values()) or [0]
    if new.count(new[0]) == len(new):
        return [found, _as_shown(new[0])]
    return [found, as_array(new), found]


def as_array(limits: list[int]) -> bytes:
    return b"{%b}" % b",".join([_as_shown(limit) for limit in limits])


def _as_shown(limit: int) -> bytes:
    """In the largest unit that divides it, as Postgres shows it."""
    if limit % 1000:
        return b"%dms" % limit
    shown = (b"%d%b" % (limit // ms, unit) for unit, ms in _UNITS.items() if limit % ms == 0)
    return next(shown) if limit else b"0"
