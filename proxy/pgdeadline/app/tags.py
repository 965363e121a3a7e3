"""Writes the current scope as a SQL comment."""

import re
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, AnyStr, Final, overload

from pgdeadline.alphabet import safe
from pgdeadline.app.context import current_scope

if TYPE_CHECKING:
    from psycopg.sql import Composable

# Comments that lose their effect behind ours. Before Postgres 17, pg_hint_plan reads a hint only
# if nothing but these characters precede it. Pgpool reads its own only at the start.
_HINT: Final = r"[\w\s,()\[\]]*+/\*\+(?:[^*/]++|\*(?!/)|/(?!\*))*+\*/"
_PGPOOL: Final = r"(?i:/\*(?:NO LOAD BALANCE|(?:NO |FORCE )QUERY CACHE|(?:NO )?INSERT LOCK)\*/)"
_FIRST: Final = f"{_HINT}|{_PGPOOL}"
_FIRST_IN_TEXT: Final = re.compile(_FIRST, re.ASCII)
_FIRST_IN_BYTES: Final = re.compile(_FIRST.encode())

tagged_by_hand: Final = threading.Event()  # set once the app has called tag()


def write(**tags: object) -> str:
    """A comment and a space, or nothing if no tag has a value."""
    pairs = ",".join(f"{key}='{safe(str(value))}'" for key, value in tags.items() if value)
    return f"/*{pairs}*/ " if pairs else ""


def comment() -> str:
    """The current tags, ready for `place`."""
    scope = current_scope()
    if scope is None:
        return ""
    due = scope.due()
    return write(
        deadline=due and int(due * 1000),
        route=scope.route(),
        request_id=scope.request_id,
        traceparent=scope.trace(),
    )


def _position(sql: str | bytes) -> int:
    first = _FIRST_IN_TEXT.match(sql) if isinstance(sql, str) else _FIRST_IN_BYTES.match(sql)
    return first.end() if first else 0


def place(tags: str, sql: AnyStr) -> AnyStr:
    """`sql` with the comment `tags` in front, or just behind a comment that must be the first."""
    at = _position(sql)
    return sql[:at] + (tags if isinstance(sql, str) else tags.encode()) + sql[at:]


def _parts(module: Any, sql: Any) -> Iterator[Any]:
    if isinstance(sql, module.Composed):
        for part in sql:
            yield from _parts(module, part)
    else:
        yield sql


def _place_in_composed(module: Any, tags: str, sql: Any) -> Any:
    parts = list(_parts(module, sql))
    # Names and values cannot be rendered without a connection, and cannot end a comment.
    texts = [part.as_string(None) if isinstance(part, module.SQL) else "x" for part in parts]
    if at := _position("".join(texts)):
        for index, text in enumerate(texts):
            if at <= len(text):
                parts[index] = module.SQL(text[:at] + tags + text[at:])
                return module.Composed(parts)
            at -= len(text)
    return module.SQL(tags) + sql


@overload
def tag(sql: str) -> str: ...
@overload
def tag(sql: bytes) -> bytes: ...
@overload
def tag(sql: "Composable") -> "Composable": ...
def tag(sql: object) -> object:
    """`sql` with the current tags, or unchanged if there are none."""
    tagged_by_hand.set()
    return with_tags(sql)


def with_tags(sql: object) -> Any:
    """The hooks' `tag`, which does not count as the app's own."""
    prefix = comment()
    if not prefix:
        return sql
    if isinstance(sql, str):
        return place(prefix, sql)
    if isinstance(sql, bytes):
        return place(prefix, sql)
    for name in ("psycopg.sql", "psycopg2.sql"):
        module = sys.modules.get(name)
        if module and isinstance(sql, module.Composable):
            return _place_in_composed(module, prefix, sql)
    raise TypeError(f"tag() takes str, bytes or psycopg's composed SQL, not {type(sql).__name__}")
