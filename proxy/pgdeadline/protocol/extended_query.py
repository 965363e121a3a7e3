"""A Query as extended messages, with which other SQL can share its transaction without a BEGIN."""

import re
from typing import Final

from pgdeadline.protocol.request import Request
from pgdeadline.wire import messages, quick
from pgdeadline.wire.framing import BIND_COMPLETE, NO_DATA, PARSE_COMPLETE

KINDS: Final = b"PBDES"
_RUN: Final = (
    quick.bind(b"", b"", ())
    + messages.Describe.build(kind=b"P", name=b"")
    + messages.Execute.build(portal=b"")
    + messages.SYNC
)
# A Query and a Bind without values fail differently, and only a Bind's portal is a visible cursor.
_DIFFERS: Final = re.compile(rb"\$\d|pg_cursor", re.IGNORECASE)


def is_possible(request: Request) -> bool:
    statement = request.statement
    return (
        request.is_only_text  # Postgres refuses one with a zero byte in it, but would run our Parse
        and len(statement.commands) == 1
        and statement.takes_snapshot  # unlike FETCH, whose rows a Query may get in binary
        and not statement.copy_in
        and _DIFFERS.search(request.text) is None
    )


def may_fire_rule(request: Request) -> bool:
    """Only a Query gets the rows of a SELECT that a rule adds to a write."""
    is_read = request.fingerprint is not None and request.fingerprint.is_read
    return not (is_read or request.statement.changes_schema)


def build(request: Request) -> bytes:
    return quick.parse(b"", request.text) + _RUN


def is_extra(reply: int) -> bool:
    """Whether the Query would not have had it."""
    return reply == PARSE_COMPLETE or reply == BIND_COMPLETE or reply == NO_DATA
