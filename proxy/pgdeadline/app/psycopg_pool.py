"""Ends the wait for one of psycopg's pools at the deadline, and keeps its upkeep free of any."""

from typing import Any

import psycopg_pool

from pgdeadline.app.chores import chore, pool_wait, untagged, untagged_async
from pgdeadline.app.hooks import Method, patch
from pgdeadline.app.libraries import fitting


def install() -> None:
    with fitting("psycopg_pool"):
        patch(psycopg_pool.ConnectionPool, "getconn", _get)
        patch(psycopg_pool.AsyncConnectionPool, "getconn", _get_async)
        # Workers inherit the context of whichever request happened to open the pool.
        for name in ("_add_connection", "_reset_connection", "check"):
            patch(psycopg_pool.ConnectionPool, name, untagged)
            patch(psycopg_pool.AsyncConnectionPool, name, untagged_async)


def _get(original: Method, pool: Any, timeout: float | None = None) -> Any:
    limit = pool.timeout if timeout is None else timeout
    with chore(), pool_wait(limit, psycopg_pool.PoolTimeout) as seconds:
        return original(pool, seconds)


async def _get_async(original: Method, pool: Any, timeout: float | None = None) -> Any:  # noqa: ASYNC109
    limit = pool.timeout if timeout is None else timeout
    with chore(), pool_wait(limit, psycopg_pool.PoolTimeout) as seconds:
        return await original(pool, seconds)
