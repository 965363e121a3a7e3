"""The SQL that takes a leaked limit out of a session, and puts back the one that it replaced."""

from typing import Final

from pgdeadline.protocol.own_sql import NO_PLAIN_READ, Sql
from pgdeadline.session.leaks import Suspects
from pgdeadline.session.limit_sql import NAMES, as_array

_IF_LEAKED: Final = (
    b"CASE WHEN pg_catalog.current_setting('%b')=ANY(%%b)"
    b"THEN pg_catalog.set_config('%b',%%b,false)END"
)


def mend(leaked: Suspects) -> Sql:
    """Sets what the function would have set, had it not found ours."""
    return Sql(tuple([b"SET %b=%d" % (NAMES[each[0]], own) for each, own in leaked.items()]))


def mend_if_leaked(suspects: Suspects) -> Sql | None:
    """For a pooler, which gives no second turn on a backend."""
    columns, values = [], []
    for which, name in enumerate(NAMES):
        ours = {each[1]: own for each, own in suspects.items() if each[0] == which}
        if ours:
            own = min([own for own in ours.values() if own], default=0)
            columns.append(_IF_LEAKED % (name, name))
            values += [as_array(list(ours)), b"%d" % own]
    select = b"SELECT " + b",".join(columns) + NO_PLAIN_READ
    return Sql((select,), tuple(values)) if values else None
