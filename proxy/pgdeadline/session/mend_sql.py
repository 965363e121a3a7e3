"""The SQL that takes a leaked limit out of a session, and puts back the one that it replaced."""

from functools import lru_cache
from typing import Final

from pgdeadline.protocol.own_sql import NO_PLAIN_READ, Sql
from pgdeadline.session import limit_sql
from pgdeadline.session.leaks import Suspects
from pgdeadline.session.limit_sql import LOCK, NAMES, STATEMENT
from pgdeadline.wire import quick

# FOR SHARE of the view pg_settings would count as a write, and fail on a standby.
_CHECK: Final = (
    b"SELECT name,setting,reset_val,"
    b"CASE WHEN pg_catalog.concat_ws(':',name,setting,reset_val)=ANY(%b)"
    b"THEN pg_catalog.set_config(name,NULL,false)END FROM pg_catalog.pg_show_all_settings()"
    b" WHERE source='session' AND name IN('statement_timeout','lock_timeout')" + NO_PLAIN_READ,
)
# A value that turns out to be the default was no leak, so the mending is taken back.
_UNLESS_DEFAULT: Final = (
    b"CASE pg_catalog.current_setting('%b')WHEN CASE WHEN %b IS NOT NULL "
    b"THEN pg_catalog.set_config('%b',NULL,true)END THEN pg_catalog.set_config('%b',NULL,false)END"
)
# Outside a block, an extended SET LOCAL would put a WARNING into the server's log.
SELECT_DEFAULTS: Final = Sql(
    tuple(b"SELECT pg_catalog.set_config('%b',NULL,true)" % name + NO_PLAIN_READ for name in NAMES)
)


def show_defaults(suspects: Suspects) -> Sql:
    """Takes no snapshot. A block is left with the defaults, so `mend` has to come next."""
    resets = [b"SET LOCAL %b TO DEFAULT" % NAMES[each[0]] for each in suspects]
    return Sql((*resets, *limit_sql.show(False).commands))


def mend(leaked: Suspects) -> Sql:
    """Sets what the function would have set, had it not found ours."""
    return Sql(tuple([b"SET %b=%d" % (NAMES[each[0]], own) for each, own in leaked.items()]))


def mend_if_leaked(suspects: Suspects) -> Sql:
    """For a pooler, which gives no second turn on a backend."""
    statement = _replacements(STATEMENT, suspects)
    lock = _replacements(LOCK, suspects)
    return Sql(_select(len(statement), len(lock)), tuple(statement + lock))


def check_backend(leaked: Suspects) -> Sql:
    """Has a row for each limit that is set for the session, and resets it if it is one of these."""
    known = [b"%b:%d:%d" % (NAMES[each[0]], each[1], own) for each, own in leaked.items()]
    return Sql(_CHECK, (b"{%b}" % b",".join(known),))


def read_check(rows: tuple[bytes, ...]) -> Suspects:
    """Each limit with its default. Raises ProtocolError."""
    found: Suspects = {}
    for row in rows:
        name, limit, default = quick.row_values(row, 3)[:3]
        which = STATEMENT if name == NAMES[STATEMENT] else LOCK
        found[which, limit_sql.read_setting(limit)] = limit_sql.read_setting(default)
    return found


def _replacements(which: int, suspects: Suspects) -> list[bytes]:
    ours = {each[1]: own for each, own in suspects.items() if each[0] == which}
    return limit_sql.replacements(ours) if ours else []


@lru_cache(maxsize=16)
def _select(statement: int, lock: int) -> tuple[bytes, ...]:
    """Takes the number of values for each."""
    columns = [
        _UNLESS_DEFAULT % (name, limit_sql.replace(name, values > 2, False), name, name)
        for name, values in zip(NAMES, (statement, lock), strict=True)
        if values
    ]
    return (b"SELECT " + b",".join(columns) + NO_PLAIN_READ,)
