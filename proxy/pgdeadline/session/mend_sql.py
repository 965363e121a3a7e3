"""The SQL that takes a leaked limit out of a session, and puts back the one that it replaced."""

from functools import lru_cache
from typing import Final

from pgdeadline.protocol.own_sql import NO_PLAIN_READ, Sql
from pgdeadline.session.leaks import Suspects
from pgdeadline.session.limit_sql import MAX_MS, NAMES, as_array

_SET: Final = b"pg_catalog.set_config('%b',%b,false)"


def mend(leaked: Suspects) -> Sql:
    """Sets what the function would have set, had it not found ours."""
    return Sql(tuple([b"SET %b=%d" % (NAMES[each[0]], own) for each, own in leaked.items()]))


def mend_if_leaked(suspects: Suspects, is_chosen: bool) -> Sql | None:
    """For a pooler, which gives no second turn on a backend.

    The own limits may have been read on another backend, or before a reload. So the backend's
    default is taken where that is as tight, unless `is_chosen`: the client has set its own.
    """
    values: list[bytes] = []
    names: tuple[bytes, ...] = ()
    for which in range(2):
        ours = {each[1]: own for each, own in suspects.items() if each[0] == which}
        ours = {limit: own for limit, own in ours.items() if limit != own}
        if ours:
            own = min([own for own in ours.values() if own], default=0)
            good_enough = 0 if is_chosen else own or MAX_MS
            values += [as_array(list(ours)), b"%dms" % good_enough, b"%dms" % own]
            names += (NAMES[which],)
    return Sql(_select(names), tuple(values)) if values else None


@lru_cache(maxsize=4)
def _select(names: tuple[bytes, ...]) -> tuple[bytes, ...]:
    columns = [
        b"CASE WHEN pg_catalog.current_setting('%b')<>ALL(%%b)THEN NULL"
        b" WHEN nullif(%b,'0')::interval<=%%b THEN '' ELSE %b END"
        % (name, _SET % (name, b"NULL"), _SET % (name, b"%b"))
        for name in names
    ]
    return (b"SELECT " + b",".join(columns) + NO_PLAIN_READ,)
