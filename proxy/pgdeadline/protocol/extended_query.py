"""A Query as extended messages, with which other SQL can share its transaction without a BEGIN."""

import re
from typing import Final

from pgdeadline.protocol import own_sql
from pgdeadline.protocol.request import Request
from pgdeadline.wire import messages, quick
from pgdeadline.wire.framing import BIND_COMPLETE, NO_DATA, PARSE_COMPLETE

RUN_KINDS: Final = b"BDES"
RUN: Final = (
    quick.bind(b"", b"", ())
    + messages.Describe.build(kind=b"P", name=b"")
    + messages.Execute.build(portal=b"")
    + messages.SYNC
)
# Only a Query gets the rows of a SELECT that a rule adds to a write. So this goes behind a write's
# Parse, whose locks keep new rules out, and fails if there is one or its snapshot could hide one.
# A cast is the only way for a SELECT to raise an error. The server's log shows its text.
FAIL_ON_RULE: Final = own_sql.keeping_timer(
    b"SELECT (SELECT ('pgdeadline will send this again, as it may have a rule: process '"
    b"||pg_catalog.pg_backend_pid()::text)::int"
    b" WHERE pg_catalog.current_setting('transaction_isolation')<>'read committed'"
    b" OR EXISTS(SELECT FROM pg_catalog.pg_rewrite WHERE oid>=16384 AND ev_type<>'1'))"
    + own_sql.NO_PLAIN_READ
)
# A Query and a Bind without values fail differently, and only a Bind's portal is a visible cursor.
_DIFFERS: Final = re.compile(rb"\$\d|pg_cursor", re.IGNORECASE)


def is_possible(request: Request) -> bool:
    statement = request.statement
    return (
        request.is_only_text  # Postgres refuses one with a zero byte in it, but would run our Parse
        and len(statement.commands) == 1
        and statement.takes_snapshot  # unlike FETCH, whose rows a Query may get in binary
        and not statement.copies  # Pgpool garbles even a COPY TO
        and _DIFFERS.search(request.text) is None
    )


def is_write(request: Request) -> bool:
    is_read = request.fingerprint is not None and request.fingerprint.is_read
    return not (is_read or request.statement.changes_schema)


def is_extra(reply: int) -> bool:
    """Whether the Query would not have had it."""
    return reply == PARSE_COMPLETE or reply == BIND_COMPLETE or reply == NO_DATA
