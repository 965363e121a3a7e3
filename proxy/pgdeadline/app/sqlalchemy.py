"""Tags the SQL of a SQLAlchemy engine, sync or async."""

from typing import TYPE_CHECKING, Any

from sqlalchemy import Engine

from pgdeadline.app.hooks import Method, patch, reusable_comment, untagged
from pgdeadline.app.tags import comment, tag

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine


def install(engine: "Engine | AsyncEngine") -> None:
    """Hook `engine`. With psycopg 3 or asyncpg, this hooks the driver for the whole process."""
    dialect = engine.dialect
    if dialect.name != "postgresql":
        raise ValueError(f"pgdeadline needs a PostgreSQL engine, not one for {dialect.name}")
    patch(dialect, "do_ping", untagged)
    patch(dialect, "initialize", untagged)
    if dialect.driver == "psycopg":
        from pgdeadline.app import psycopg

        psycopg.install()
    elif dialect.driver == "asyncpg":
        from sqlalchemy.dialects.postgresql.asyncpg import AsyncAdapt_asyncpg_connection

        from pgdeadline.app import asyncpg

        asyncpg.install()
        patch(AsyncAdapt_asyncpg_connection, "_prepare", _prepare)
    else:
        # These run after before_cursor_execute, where tracers add their comments.
        for name in ("do_execute", "do_executemany", "do_execute_no_params"):
            patch(dialect, name, _execute)


def _execute(original: Method, cursor: Any, statement: str, *args: Any, **kwargs: Any) -> Any:
    return original(cursor, tag(statement), *args, **kwargs)


async def _prepare(original: Method, adapter: Any, statement: str, *args: Any) -> Any:
    """SQLAlchemy keeps a cache of its own on top of asyncpg's prepare()."""
    if adapter._connection.is_in_transaction():
        return await original(adapter, statement, *args)
    cache = adapter._prepared_statement_cache
    if cache is not None and (reusable := reusable_comment()) is not None:
        return await original(adapter, reusable + statement, *args)
    adapter._prepared_statement_cache = None  # safe: the caller holds the adapter's mutex
    try:
        return await original(adapter, comment() + statement, *args)
    finally:
        adapter._prepared_statement_cache = cache
