"""Tags the SQL of SQLAlchemy's PostgreSQL engines, sync or async."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any, Final
from weakref import WeakSet

from pgdeadline.app.chores import chore, patience, pool_wait, shows_life
from pgdeadline.app.hooks import Method, patch, reusable_comment
from pgdeadline.app.libraries import fitting, logging_misfit, needs, note_hooked
from pgdeadline.app.tags import comment, place, with_tags

with fitting("sqlalchemy"):
    from sqlalchemy import Connection, Engine, exc
    from sqlalchemy.pool import QueuePool
    from sqlalchemy.util.queue import AsyncAdaptedQueue, Queue

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

_met: Final[WeakSet[Any]] = WeakSet()  # dialects, of which each engine has its own


def install(engine: "Engine | AsyncEngine | None" = None) -> None:
    """Hook every PostgreSQL engine of this process. `engine` and its driver are checked now."""
    with fitting("sqlalchemy"):
        patch(Engine, "raw_connection", _connect)
        patch(Connection, "_execute_context", _execute_context)
        patch(QueuePool, "_do_get", _take_from_pool)
        for queue in (Queue, AsyncAdaptedQueue):
            patch(queue, "get", _wait_for_connection)
    note_hooked("sqlalchemy")
    if engine is not None:
        if (name := engine.dialect.name) != "postgresql":
            raise ValueError(f"pgdeadline needs a PostgreSQL engine, not one for {name}")
        _hook(engine.dialect)


def _hook(dialect: Any) -> None:
    patch(dialect, "do_ping", _ping)
    if dialect.driver == "psycopg":
        from pgdeadline.app import psycopg

        psycopg.install()
    elif dialect.driver == "asyncpg":
        from pgdeadline.app import asyncpg

        asyncpg.install()
        with fitting("sqlalchemy"):
            from sqlalchemy.dialects.postgresql.asyncpg import AsyncAdapt_asyncpg_connection

            needs(AsyncAdapt_asyncpg_connection, "_connection", "_prepared_statement_cache")
            patch(AsyncAdapt_asyncpg_connection, "_prepare", _prepare)
    else:
        # These run after before_cursor_execute, where tracers add their comments.
        for name in ("do_execute", "do_executemany", "do_execute_no_params"):
            patch(dialect, name, _execute)
        if dialect.driver == "psycopg2":  # pool_pre_ping runs this on the driver's own cursor
            type(dialect)._dialect_specific_select_one = property(lambda _: with_tags("SELECT 1"))


def _meet(dialect: Any) -> None:
    """Engines are hooked as they are used, since nothing lists them."""
    if dialect.name == "postgresql" and dialect not in _met:
        with logging_misfit("sqlalchemy"):
            _hook(dialect)
        _met.add(dialect)


def _connect(original: Method, engine: Any, *args: Any, **kwargs: Any) -> Any:
    _meet(engine.dialect)
    with chore() if engine.dialect.name == "postgresql" else nullcontext():
        return original(engine, *args, **kwargs)


def _execute_context(original: Method, connection: Any, *args: Any, **kwargs: Any) -> Any:
    _meet(connection.dialect)  # this connection may be older than the hook
    return original(connection, *args, **kwargs)


def _take_from_pool(original: Method, pool: Any) -> Any:
    with pool_wait(pool.timeout(), exc.TimeoutError):
        return original(pool)


def _wait_for_connection(
    original: Method, queue: Any, block: bool = True, timeout: float | None = None
) -> Any:
    return original(queue, block, patience(timeout))


def _ping(original: Method, *args: Any) -> Any:
    try:
        return original(*args)
    except Exception as error:
        if shows_life(error):
            return True
        raise


def _execute(original: Method, cursor: Any, statement: str, *args: Any, **kwargs: Any) -> Any:
    return original(cursor, with_tags(statement), *args, **kwargs)


async def _prepare(original: Method, adapter: Any, statement: str, *args: Any) -> Any:
    """SQLAlchemy keeps a cache of its own on top of asyncpg's prepare()."""
    if adapter._connection.is_in_transaction():
        return await original(adapter, statement, *args)
    cache = adapter._prepared_statement_cache
    if cache is not None and (reusable := reusable_comment()) is not None:
        return await original(adapter, place(reusable, statement), *args)
    adapter._prepared_statement_cache = None  # safe: the caller holds the adapter's mutex
    try:
        return await original(adapter, place(comment(), statement), *args)
    finally:
        adapter._prepared_statement_cache = cache
