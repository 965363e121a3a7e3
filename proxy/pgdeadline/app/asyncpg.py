"""Tags what asyncpg sends, pools included, and keeps deadlines out of its statement cache."""

import asyncio
import re
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Final

from pgdeadline.app.chores import chore, in_chore, pool_wait, untagged, untagged_async
from pgdeadline.app.context import current_deadline
from pgdeadline.app.hooks import Method, announced, is_announced, may_begin, patch, reusable_comment
from pgdeadline.app.libraries import fitting, needs, note_hooked
from pgdeadline.app.misses import warn_once
from pgdeadline.app.tags import comment, place, with_tags

_OWN_BEGIN: Final = re.compile(r"BEGIN[A-Z ]*;")
_HAS_LIMIT: Final = re.compile(r"\b(?:deadline|timeout)\s*=", re.IGNORECASE)
_in_batch: Final = ContextVar("pgdeadline_in_batch", default=False)


def install() -> None:
    """Tag the SQL of every asyncpg connection of this process, open ones too."""
    with fitting("asyncpg"):
        from asyncpg import connect_utils
        from asyncpg.connection import Connection
        from asyncpg.cursor import BaseCursor
        from asyncpg.pool import Pool, PoolConnectionHolder
        from asyncpg.prepared_stmt import PreparedStatement
        from asyncpg.transaction import Transaction

        needs(Connection, "_protocol", "_stmt_cache_enabled", "_top_xact")
        needs(PreparedStatement, "_connection", "_query")
        needs(BaseCursor, "_check_ready")
        needs(Pool, "_queue")
        patch(Transaction, "start", _start_transaction)
        patch(Connection, "execute", _execute)
        patch(Connection, "_executemany", _execute_many)
        patch(Connection, "_get_statement", _get_statement)
        patch(Connection, "_format_copy_where", _end_copy_in)
        patch(Connection, "_copy_out", _copy_out)
        patch(PreparedStatement, "_PreparedStatement__do_execute", _run_prepared)
        for name in ("_bind", "_bind_exec", "_exec"):
            patch(BaseCursor, name, _run_cursor)
        patch(Pool, "_acquire", _acquire)
        patch(PoolConnectionHolder, "acquire", _set_up)
        patch(PoolConnectionHolder, "connect", _fill_pool)
        patch(PoolConnectionHolder, "release", untagged_async)
        # A socket's listeners and a pool's timers would keep their first request's context.
        patch(connect_utils, "_connect", untagged_async)
        patch(PoolConnectionHolder, "_setup_inactive_callback", untagged)
    note_hooked("asyncpg")


async def _acquire(original: Method, pool: Any, *args: Any, **kwargs: Any) -> Any:
    """Only the wait is timed here. A pool whose logins were cancelled might never grow."""
    if pool._queue is not None:
        patch(pool._queue, "get", _wait_for_connection)
    return await original(pool, *args, **kwargs)


async def _set_up(original: Method, holder: Any) -> Any:
    with chore():
        return await original(holder)


async def _wait_for_connection(original: Method) -> Any:
    with chore(), pool_wait(None, TimeoutError) as seconds:
        async with asyncio.timeout(seconds):
            return await original()


async def _fill_pool(original: Method, holder: Any) -> Any:
    """The pool's `init` gets the deadline of a request that waits, not of one that made it."""
    return await (original(holder) if in_chore() else untagged_async(original, holder))


async def _start_transaction(original: Method, transaction: Any) -> None:
    try:
        await original(transaction)
    except Exception:
        # After a refused BEGIN, asyncpg would take the next transaction for a nested one.
        connection = transaction._connection
        if connection._top_xact is transaction:
            connection._top_xact = None
        raise


async def _announce(connection: Any, query: str, limit: float | None = None) -> None:
    """Give an open transaction the current tags, unless it has them, before `query` runs."""
    prefix = comment()
    if prefix and connection.is_in_transaction() and not is_announced(connection, prefix):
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
    if args:
        return await original(connection, query, *args, **kwargs)
    # A simple Query, which is never cached.
    _forget_if_new_transaction(connection, query)
    if not _OWN_BEGIN.fullmatch(query):
        return await original(connection, with_tags(query), **kwargs)
    with chore():  # BEGIN is where a transaction waits for a slot
        prefix = comment()
    status = await original(connection, prefix + query, **kwargs)
    if prefix:
        announced[connection] = prefix
    return status


async def _execute_many(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    token = _in_batch.set(True)  # a timeout would start afresh for each row
    try:
        return await original(*args, **kwargs)
    finally:
        _in_batch.reset(token)


async def _get_statement(
    original: Method, connection: Any, query: str, limit: float | None, **options: Any
) -> Any:
    # asyncpg is looking up types. Stopped halfway, it would leave `jit` off on a connection that
    # stays in use; one that fails its set-up is dropped.
    if options.get("ignore_custom_codec") and not in_chore():
        return await original(connection, query, limit, **options)
    await _announce(connection, query, limit)
    kept_by_caller = not options.get("use_cache", True)  # as by prepare()
    if not kept_by_caller and not connection.is_in_transaction() and (exact := comment()):
        cacheable = connection._stmt_cache_enabled and not _in_batch.get()
        if cacheable and (reusable := reusable_comment()) is not None:
            query = place(reusable, query)
        else:
            query = place(exact, query)
            options["use_cache"] = False
    return await original(connection, query, limit, **options)


def _end_copy_in(original: Method, connection: Any, where: str | None) -> str:
    """The last part of each COPY FROM, and all that a hook can reach of copy_records_to_table()."""
    return f"{comment()}{original(connection, where)}"


async def _copy_out(original: Method, connection: Any, query: str, *args: Any) -> Any:
    return await original(connection, with_tags(query), *args)


async def _run_prepared(original: Method, statement: Any, *args: Any) -> Any:
    connection = statement._connection
    await _announce(connection, statement._query)
    # A tagged copy would not do: it gets today's codecs and types, and so may give other results.
    if (
        current_deadline() is not None
        and not connection.is_in_transaction()
        and not _HAS_LIMIT.search(statement._query)
    ):
        warn_once(
            "In autocommit, a deadline does not reach a statement from asyncpg's prepare(). "
            "Run it in a transaction, or pass its SQL to the connection's own methods."
        )
    return await original(statement, *args)


async def _run_cursor(original: Method, cursor: Any, *args: Any) -> Any:
    cursor._check_ready()
    await _announce(cursor._connection, "")
    return await original(cursor, *args)
