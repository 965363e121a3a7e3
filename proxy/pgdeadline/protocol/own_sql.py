"""The proxy's own SQL as messages that leave the client's statements and portals as they are."""

from functools import lru_cache
from typing import Final

from pgdeadline.protocol.prepared import PreparedNames
from pgdeadline.protocol.request import Request
from pgdeadline.wire import messages, quick

NAME: Final = b"pgdeadline"  # for a statement or portal, where the unnamed one is the client's
# This locks nothing. A pooler that routes by our SELECT must not take it for a plain read, or the
# client's write would follow it to a replica.
NO_PLAIN_READ: Final[bytes] = b" FOR SHARE"

_CLOSE_STATEMENT: Final = messages.Close.build(kind=b"S", name=NAME)
CLOSE_UNNAMED: Final = messages.Close.build(kind=b"S", name=b"")
_EXECUTE: Final = {name: messages.Execute.build(portal=name) for name in (b"", NAME)}
_CLOSE_PORTAL: Final = {name: messages.Close.build(kind=b"P", name=name) for name in (b"", NAME)}
CLOSE_OWN_PORTAL: Final = _CLOSE_PORTAL[NAME]
# Only a real error fails the server's transaction. This text is what its log shows.
_INVALID: Final = b"pgdeadline refused a statement"
FAILING_QUERY: Final = quick.query(_INVALID)

Messages = tuple[bytes, bytes]  # their bytes, and the type byte of each


class Sql:
    """Commands, and values for the `%b` in them, which hold no quote or backslash."""

    def __init__(self, commands: tuple[bytes, ...], values: tuple[bytes, ...] = ()) -> None:
        self.commands = commands
        self.values = values


def as_query(sql: Sql) -> bytes:
    """A Query destroys the unnamed statement and portal, so it can only go ahead of another."""
    return quick.query(
        _quoted(sql.commands) % sql.values if sql.values else b";".join(sql.commands)
    )


def as_extended(sql: Sql, names: PreparedNames, ahead_of: Request | None) -> Messages:
    """Without a Sync. Values go as parameters, since a pooler may cache each distinct text."""
    statement = b"" if names.borrow_unnamed(ahead_of) else NAME
    portal = b"" if names.is_unnamed_portal_free(ahead_of) else NAME
    replaced = ahead_of is not None and ahead_of.binds == b""
    parts, kinds = [], b""
    for command in sql.commands:
        before, after, each = _around_bind(command, len(sql.values), statement, portal, replaced)
        parts.append(before)
        parts.append(quick.bind(portal, statement, sql.values))
        parts.append(after)
        kinds += each
    return b"".join(parts), kinds


def keeping_timer(command: bytes) -> Messages:
    """As the unnamed statement. `command` must return a row, at which its portal is suspended: to
    run it to its end would restart the server's timer."""
    run = quick.bind(b"", b"", ()) + messages.Execute.build(portal=b"", max_rows=1)
    return quick.parse(b"", command) + run + _CLOSE_PORTAL[b""], b"PBEC"


def failing_parse(names: PreparedNames) -> Messages:
    return _parse(b"" if names.borrow_unnamed(None) else NAME, _INVALID)


@lru_cache(maxsize=1024)
def _quoted(commands: tuple[bytes, ...]) -> bytes:
    return b";".join(commands).replace(b"%b", b"'%b'")


@lru_cache(maxsize=1024)
def _around_bind(
    command: bytes, values: int, statement: bytes, portal: bytes, replaced: bool
) -> tuple[bytes, bytes, bytes]:
    if values:
        command %= tuple([b"$%d" % (n + 1) for n in range(values)])
    before, kinds = _parse(statement, command)
    after = _EXECUTE[portal]
    kinds += b"BE"
    if not replaced:
        after, kinds = after + _CLOSE_PORTAL[portal], kinds + b"C"
    if statement:
        after, kinds = after + _CLOSE_STATEMENT, kinds + b"C"
    return before, after, kinds


def _parse(name: bytes, text: bytes) -> Messages:
    # An error may have skipped our last Close, and PgBouncer keeps even a name that failed.
    if name:
        return _CLOSE_STATEMENT + quick.parse(name, text), b"CP"
    return quick.parse(name, text), b"P"
