"""Tags what asyncpg sends, pools included, and keeps deadlines out of its statement cache."""

import re
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Final

from asyncpg.connection import Connection
from asyncpg.cursor import BaseCursor
from asyncpg.pool import PoolConnectionHolder
from asyncpg.prepared_stmt import PreparedStatement

from pgdeadline.app.hooks import (
    Method,
    announced,
    may_begin,
    patch,
    reusable_comment,
    untagged_async,
)
from pgdeadline.app.tags import comment, tag

_OWN_BEGIN: Final = re.compile(r"BEGIN[A-Z ]*;")
_in_batch: Final = ContextVar("pgdeadline_in_batch", default=False)


def install() -> None:
    """Tag the SQL of every asyncpg connection of this process, open ones too."""
    patch(Connection, "execute", _execute)
    patch(Connection, "_executemany", _execute_many)
    patch(Connection, "_get_statement", _get_statement)
    patch(Connection, "_copy_in", _copy)
    patch(Connection, "_copy_out", _copy)
    patch(PreparedStatement, "_PreparedStatement__do_execute", _run_prepared)
    for name in ("_bind", "_bind_exec", "_exec"):
        patch(BaseCursor, name, _run_cursor)
    for name in ("connect", "acquire", "release"):  # these run init=, setup= and reset=
        patch(PoolConnectionHolder, name, untagged_async)


async def _announce(connection: Any, query: str, limit: float | None = None) -> None:
    """Give an open transaction the current tags, unless it has them, before `query` runs."""
    prefix = comment()
    if prefix and connection.is_in_transaction() and announced.get(connection) != prefix:
        # A comment alone takes no snapshot and runs even in a failed transaction.
        # asyncpg stumbles over its reply, which has no command tag.
        with suppress(AttributeError):
            await connection._protocol.query(prefix, limit)
        announced[connection] = prefix
    _forget_if_new_transaction(connection, query)


def _forget_if_new_transaction(connection: Any, query: str) -> None:
    if connection in announced and may_begin(query):
        del announced[connection]


async def _execute(original: Method, connection: Any, query: str, *args: Any, **kwargs: Any) -> Any:
    if not args:  # a simple Query, which is never cached
        _forget_if_new_transaction(connection, query)
        # After a refused BEGIN, asyncpg would take the next transaction for a nested one.
        if not _OWN_BEGIN.fullmatch(query):
            query = tag(query)
    return await original(connection, query, *args, **kwargs)


async def _execute_many(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    token = _in_batch.set(True)  # a timeout would start afresh for each row
    try:
        return await original(*args, **kwargs)
    finally:
        _in_batch.reset(token)


async def _get_statement(
    original: Method, connection: Any, query: str, limit: float | None, **options: Any
) -> Any:
    if options.get("ignore_custom_codec"):  # asyncpg is looking up types
        return await original(connection, query, limit, **options)
    await _announce(connection, query, limit)
    kept_by_caller = options.get("named", False) is not False or not options.get("use_cache", True)
    if not kept_by_caller and not connection.is_in_transaction() and (exact := comment()):
        cacheable = connection._stmt_cache_enabled and not _in_batch.get()
        if cacheable and (reusable := reusable_comment()) is not None:
            query = reusable + query
        else:
            query = exact + query
            options["use_cache"] = False
    return await original(connection, query, limit, **options)


async def _copy(original: Method, connection: Any, query: str, *args: Any) -> Any:
    return await original(connection, tag(query), *args)


async def _run_prepared(original: Method, statement: Any, *args: Any) -> Any:
    await _announce(statement._connection, statement._query)
    return await original(statement, *args)


async def _run_cursor(original: Method, cursor: Any, *args: Any) -> Any:
    cursor._check_ready()
    await _announce(cursor._connection, "")
    return await original(cursor, *args)
