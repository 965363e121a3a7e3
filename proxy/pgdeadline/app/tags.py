"""Writes the current scope as a SQL comment."""

import re
import sys
import zlib
from typing import TYPE_CHECKING, Final, overload

from pgdeadline.app.context import current_scope

if TYPE_CHECKING:
    from psycopg.sql import Composable

_MAX_VALUE: Final = 200  # the proxy cuts names there
_UNSAFE: Final = re.compile(r"[^A-Za-z0-9_./{}<>()\[\]^|# :-]|(?<=-)-")


def _escape(match: re.Match[str]) -> str:
    return "".join(f"~{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))


def safe(value: str) -> str:
    """`value` with nothing that a driver or Postgres reads. Different values stay different."""
    text = _UNSAFE.sub(_escape, value[: _MAX_VALUE + 1]).replace(":", "=")
    if len(text) > _MAX_VALUE:
        checksum = zlib.crc32(value.encode(errors="surrogatepass"))
        return f"{text[: _MAX_VALUE - 10]}~~{checksum:08X}"
    return text


def write(**tags: object) -> str:
    """A comment and a space, or nothing if no tag has a value."""
    pairs = ",".join(f"{key}='{safe(str(value))}'" for key, value in tags.items() if value)
    return f"/*{pairs}*/ " if pairs else ""


def comment() -> str:
    """The current tags, ready to go in front of SQL."""
    scope = current_scope()
    if scope is None:
        return ""
    return write(
        deadline=scope.deadline and int(scope.deadline * 1000),
        route=scope.route(),
        request_id=scope.request_id,
        traceparent=scope.traceparent,
    )


@overload
def tag(sql: str) -> str: ...
@overload
def tag(sql: bytes) -> bytes: ...
@overload
def tag(sql: "Composable") -> "Composable": ...
def tag(sql: object) -> object:
    """`sql` with the current tags in front, or unchanged if there are none."""
    prefix = comment()
    if not prefix:
        return sql
    if isinstance(sql, str):
        return prefix + sql
    if isinstance(sql, bytes):
        return prefix.encode() + sql
    for name in ("psycopg.sql", "psycopg2.sql"):
        module = sys.modules.get(name)
        if module and isinstance(sql, module.Composable):
            return module.SQL(prefix) + sql
    raise TypeError(f"tag() takes str, bytes or psycopg's composed SQL, not {type(sql).__name__}")
