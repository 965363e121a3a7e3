"""Tags what psycopg 3 sends: sync and async, pools, pipelines, server cursors and COPY.

The hooks sit below the public methods, where sync and async share their code, tracers have
had their turn, and it is known whether a statement is to be prepared.
"""

import copy
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import psycopg
from psycopg import pq
from psycopg.sql import Composable

from pgdeadline.app.chores import chore
from pgdeadline.app.hooks import Method, announced, is_announced, may_begin, patch, reusable_comment
from pgdeadline.app.libraries import fitting, needs, note_hooked
from pgdeadline.app.tags import comment, place, with_tags

with fitting("psycopg"):
    from psycopg import generators
    from psycopg._preparing import Prepare
    from psycopg.client_cursor import ClientCursorMixin


def install() -> None:
    """Tag the SQL of every psycopg 3 connection of this process, open ones too."""
    with fitting("psycopg"):
        cursor = psycopg.Cursor.__base__  # the module that it is in differs between versions
        needs(cursor, "_get_prepared", "_query")
        patch(cursor, "_execute_send", _send_unprepared)
        patch(ClientCursorMixin, "_execute_send", _send_unprepared)
        patch(cursor, "_maybe_prepare_gen", _run)
        patch(psycopg.Transaction, "__enter__", _enter)
        patch(psycopg.AsyncTransaction, "__aenter__", _enter_async)
        patch(psycopg.Connection.__base__, "_exec_command", _run_command)
    if find_spec("psycopg_pool"):
        from pgdeadline.app import psycopg_pool

        psycopg_pool.install()
    note_hooked("psycopg")


def _prefixed(query: Any, prefix: str) -> Any:
    if prefix:
        query = copy.copy(query)  # executemany() uses it again
        query.query = place(prefix, query.query)
    return query


def _send_unprepared(original: Method, cursor: Any, query: Any, **options: Any) -> None:
    prefix = comment()
    original(cursor, _prefixed(query, prefix), **options)
    cursor._query = query
    if prefix:
        announced[cursor.connection] = prefix


def _run(
    original: Method, cursor: Any, query: Any, *, prepare: bool | None = None, **options: Any
) -> Generator[Any, Any, Any]:
    connection = cursor.connection
    prefix = comment()
    if prefix and prepare is not False and cursor._get_prepared(query, True)[0] is not Prepare.NO:
        status = connection.pgconn.transaction_status
        if connection._pipeline:
            # The status lags here, and a timeout would start only when earlier work is done.
            in_transaction = not connection.autocommit or connection._num_transactions
            if not in_transaction or not is_announced(connection, prefix):
                prepare = False
        elif status == pq.TransactionStatus.IDLE:
            reusable = reusable_comment()
            if reusable is None:
                prepare = False
            else:
                query = _prefixed(query, reusable)
        elif (
            status == pq.TransactionStatus.INTRANS
            and not is_announced(connection, prefix)
            and cursor._get_prepared(query, prepare)[0] is not Prepare.NO
        ):
            yield from _announce(connection, prefix)
    try:
        return (yield from original(cursor, query, prepare=prepare, **options))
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


@contextmanager
def _forgetting_refused_begin(connection: Any) -> Iterator[None]:
    """psycopg counts a block before its BEGIN. Older versions go on counting one that failed."""
    depth = connection._num_transactions
    try:
        yield
    except psycopg.Error:
        connection._num_transactions = depth
        raise


def _enter(original: Method, transaction: Any) -> Any:
    with _forgetting_refused_begin(transaction.connection):
        return original(transaction)


async def _enter_async(original: Method, transaction: Any) -> Any:
    with _forgetting_refused_begin(transaction.connection):
        return await original(transaction)


def _run_command(original: Method, connection: Any, command: Any, *args: Any, **kwargs: Any) -> Any:
    """psycopg's own commands. BEGIN is where a transaction waits for a slot."""
    if isinstance(command, Composable):
        command = command.as_bytes(connection)
    if isinstance(command, bytes):
        if command.startswith(b"BEGIN"):
            with chore():
                prefix = comment()
            command = place(prefix, command)
            announced.pop(connection, None)
            if prefix:
                announced[connection] = prefix
        elif command.startswith((b"FETCH", b"MOVE")):
            command = with_tags(command)
    return original(connection, command, *args, **kwargs)
