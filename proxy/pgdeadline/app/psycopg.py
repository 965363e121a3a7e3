"""Tags what psycopg 3 sends: sync and async, pools, pipelines, server cursors and COPY.

The hooks sit below the public methods, where sync and async share their code, tracers have
had their turn, and it is known whether a statement is to be prepared.
"""

import copy
from collections.abc import Generator
from importlib.util import find_spec
from typing import Any

import psycopg
from psycopg import generators, pq
from psycopg._connection_base import BaseConnection
from psycopg._cursor_base import BaseCursor
from psycopg._preparing import Prepare
from psycopg.client_cursor import ClientCursorMixin
from psycopg.sql import Composable

from pgdeadline.app.hooks import (
    Method,
    announced,
    may_begin,
    patch,
    reusable_comment,
    untagged,
    untagged_async,
)
from pgdeadline.app.tags import comment, tag


def install() -> None:
    """Tag the SQL of every psycopg 3 connection of this process, open ones too."""
    patch(BaseCursor, "_execute_send", _send_unprepared)
    patch(ClientCursorMixin, "_execute_send", _send_unprepared)
    patch(BaseCursor, "_maybe_prepare_gen", _run)
    patch(BaseConnection, "_exec_command", _run_command)
    if find_spec("psycopg_pool"):
        from psycopg_pool import AsyncConnectionPool, ConnectionPool

        # Workers inherit the context of whichever request happened to open the pool.
        for name in ("_connect", "_reset_connection", "_check_connection", "check"):
            patch(ConnectionPool, name, untagged)
            patch(AsyncConnectionPool, name, untagged_async)


def _prefixed(query: Any, prefix: str) -> Any:
    if prefix:
        query = copy.copy(query)  # executemany() uses it again
        query.query = prefix.encode() + query.query
    return query


def _send_unprepared(original: Method, cursor: Any, query: Any, **options: Any) -> None:
    prefix = comment()
    original(cursor, _prefixed(query, prefix), **options)
    cursor._query = query
    if prefix:
        announced[cursor.connection] = prefix


def _run(
    original: Method, cursor: Any, query: Any, *, prepare: bool | None = None, **options: Any
) -> Generator[Any, Any, None]:
    connection = cursor.connection
    prefix = comment()
    if prefix and prepare is not False and cursor._get_prepared(query, True)[0] is not Prepare.NO:
        status = connection.pgconn.transaction_status
        if connection._pipeline:
            # The status lags here, and a timeout would start only when earlier work is done.
            in_transaction = not connection.autocommit or connection._num_transactions
            if not in_transaction or announced.get(connection) != prefix:
                prepare = False
        elif status == pq.TransactionStatus.IDLE:
            reusable = reusable_comment()
            if reusable is None:
                prepare = False
            else:
                query = _prefixed(query, reusable)
        elif (
            status == pq.TransactionStatus.INTRANS
            and announced.get(connection) != prefix
            and cursor._get_prepared(query, prepare)[0] is not Prepare.NO
        ):
            yield from _announce(connection, prefix)
    try:
        yield from original(cursor, query, prepare=prepare, **options)
    finally:
        if connection in announced and may_begin(query.query.decode("latin-1")):
            del announced[connection]


def _announce(connection: Any, prefix: str) -> Generator[Any, Any, None]:
    # A comment alone takes no snapshot, so SET TRANSACTION may still follow.
    connection.pgconn.send_query(prefix.encode())
    for result in (yield from generators.execute(connection.pgconn)):
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result, encoding=connection.info.encoding)
    announced[connection] = prefix


def _run_command(original: Method, connection: Any, command: Any, *args: Any, **kwargs: Any) -> Any:
    """psycopg's own commands. BEGIN gets no tag: `transaction()` does not survive its refusal."""
    if isinstance(command, Composable):
        command = command.as_bytes(connection)
    if isinstance(command, bytes):
        if command.startswith(b"BEGIN"):
            announced.pop(connection, None)
        elif command.startswith((b"FETCH", b"MOVE")):
            command = tag(command)
    return original(connection, command, *args, **kwargs)
