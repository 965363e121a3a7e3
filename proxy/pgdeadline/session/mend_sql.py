"""The SQL that takes a leaked limit out of a session, and puts back the one that it replaced."""

from functools import lru_cache
from typing import Final

from pgdeadline.protocol.own_sql import NO_PLAIN_READ, Sql
from pgdeadline.session import limit_sql
from pgdeadline.session.leaks import Suspects
from pgdeadline.session.limit_sql import LOCK, NAMES, STATEMENT

_IF_SHOWN: Final = b"SHOW %b INTO shown;IF shown='%b' THEN SET %b=%d;END IF;"


def mend(leaked: Suspects) -> Sql:
    """Sets what the function would have set, had it not found ours."""
    return Sql(tuple([b"SET %b=%d" % (NAMES[each[0]], own) for each, own in leaked.items()]))


def mend_if_leaked(suspects: Suspects) -> Sql:
    """For a pooler, which gives no second turn on a backend."""
    statement = _replacements(STATEMENT, suspects)
    lock = _replacements(LOCK, suspects)
    return Sql(_select(len(statement), len(lock)), tuple(statement + lock))


def check_backend(leaked: Suspects, replication: bool) -> Sql:
    """Shows both limits, and then mends them. A DO needs no right to call set_config."""
    show = limit_sql.show(replication)
    mends = [
        _IF_SHOWN % (NAMES[which], limit_sql.as_shown(limit), NAMES[which], own)
        for (which, limit), own in leaked.items()
    ]
    do = b"DO $$DECLARE shown pg_catalog.text;BEGIN %bEND$$" % b"".join(mends)
    return Sql((*show.commands, do)) if mends else show


def _replacements(which: int, suspects: Suspects) -> list[bytes]:
    ours = {each[1]: own for each, own in suspects.items() if each[0] == which}
    return limit_sql.replacements(ours) if ours else []


@lru_cache(maxsize=16)
def _select(statement: int, lock: int) -> tuple[bytes, ...]:
    """Takes the number of values for each."""
    columns = [
        limit_sql.replace(name, values > 2, False)
        for name, values in zip(NAMES, (statement, lock), strict=True)
        if values
    ]
    return (b"SELECT " + b",".join(columns) + NO_PLAIN_READ,)
