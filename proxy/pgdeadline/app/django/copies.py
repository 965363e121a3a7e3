"""Tags psycopg2's copy methods on Django's cursors.

psycopg2 writes the SQL of copy_from and copy_to in C. So inside a deadline, the same statement is
written here and sent with copy_expert.
"""

from collections.abc import Iterable
from functools import partial
from typing import Any, Final

from pgdeadline.app.context import current_scope
from pgdeadline.app.hooks import Method, patch
from pgdeadline.app.tags import with_tags


def install() -> None:
    from django.db.backends.utils import CursorDebugWrapper, CursorWrapper

    patch(CursorWrapper, "__getattr__", _get_attribute)
    patch(CursorDebugWrapper, "__init__", _hook_debug_cursor)


def _get_attribute(original: Method, cursor: Any, name: str) -> Any:
    found = original(cursor, name)
    if name in _HOOKS and cursor.db.vendor == "postgresql":
        return partial(_HOOKS[name], lambda _, *args, **kwargs: found(*args, **kwargs), cursor)
    return found


def _hook_debug_cursor(original: Method, cursor: Any, *args: Any, **kwargs: Any) -> None:
    """Its class has copy methods of its own. To import it earlier would register Django's types."""
    original(cursor, *args, **kwargs)
    if cursor.db.vendor == "postgresql":
        for name, hook in _HOOKS.items():
            if hasattr(type(cursor), name):
                patch(type(cursor), name, hook)


def _copy_expert(original: Method, cursor: Any, sql: Any, *args: Any, **kwargs: Any) -> Any:
    return original(cursor, with_tags(sql), *args, **kwargs)


def _rewritten(copy: Method, original: Method, cursor: Any, *args: Any, **kwargs: Any) -> Any:
    return (original if current_scope() is None else copy)(cursor, *args, **kwargs)


def _copy_from(
    cursor: Any,
    file: Any,
    table: str,
    sep: str = "\t",
    null: str = "\\N",
    size: int = 8192,
    columns: Iterable[str | bytes] | None = None,
) -> None:
    cursor.copy_expert(_statement(cursor, table, columns, "FROM stdin", sep, null), file, size)


def _copy_to(
    cursor: Any,
    file: Any,
    table: str,
    sep: str = "\t",
    null: str = "\\N",
    columns: Iterable[str | bytes] | None = None,
) -> None:
    cursor.copy_expert(_statement(cursor, table, columns, "TO stdout", sep, null), file)


def _statement(
    cursor: Any, table: str, columns: Iterable[Any] | None, direction: str, sep: str, null: str
) -> str:
    names = "" if columns is None else f"({','.join(map(_quoted, columns))})"
    options = cursor.mogrify("DELIMITER AS %s NULL AS %s", [sep, null]).decode()
    return f"COPY {_quoted(table)}{names} {direction} WITH {options}"


def _quoted(name: str | bytes) -> str:
    text = name.decode() if isinstance(name, bytes) else name
    return '"' + text.replace('"', '""') + '"'


_HOOKS: Final[dict[str, Method]] = {
    "copy_expert": _copy_expert,
    "copy_from": partial(_rewritten, _copy_from),
    "copy_to": partial(_rewritten, _copy_to),
}
