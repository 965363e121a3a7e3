"""Clients that stall, stop reading, stop in the middle of a message or half-close."""

import socket

import pytest

from tests.e2e.helpers import SLEEP, assert_timed_out, takes, timeout
from tests.faults.helpers import resident_megabytes, wait_gone, wait_running
from tests.support.proxy import Proxy
from tests.support.wait import wait_until
from tests.support.wire import (
    COPY_DONE,
    FLUSH,
    SYNC,
    bind,
    copy_data,
    execute,
    extended,
    parse,
    query,
)

GIGABYTE = "SELECT repeat('x', 1000000) FROM generate_series(1, 1000)"
BLOCKED = "SELECT wait_event = 'ClientWrite' FROM pg_stat_activity WHERE pid = %s"
LOCKS = "SELECT count(*) FROM pg_locks WHERE pid = %s AND locktype = 'relation'"


@pytest.fixture(scope="module")
def hasty(server):
    with Proxy(server, "--give-up-after", "300ms") as proxy:
        yield proxy


@pytest.mark.parametrize("rows", [b"", copy_data("1\n")], ids=["nothing", "one row"])
@pytest.mark.parametrize("simple", [True, False], ids=["Q", "PBE"])
def test_a_stalled_copy_ends_at_its_deadline(front, log_in, table, simple, rows):
    client = log_in(front)
    sql = timeout("200ms") + f"COPY {table} FROM STDIN"
    with takes(0.2):
        client.ask(query(sql) if simple else extended(sql) + SYNC, "G")
        replies = client.ask(rows, "E")
    replies += client.ask(b"" if simple else SYNC)
    assert_timed_out(replies)
    assert client.value(f"SELECT count(*) FROM {table}") == "0"


@pytest.mark.parametrize("rows", [1000, 1_000_000], ids=["held", "streamed"])
def test_a_copy_that_stalls_inside_a_message(front, log_in, table, rows):
    client = log_in(front)
    data = copy_data("1\n" * rows)
    with takes(0.2):
        client.ask(query(timeout("200ms") + f"COPY {table} FROM STDIN"), "G")
        assert_timed_out(client.ask(data[:1000]))
    client.send(data[1000:] + COPY_DONE)
    assert client.value(f"SELECT count(*) FROM {table}") == "0"


@pytest.mark.parametrize(
    "part",
    [
        query("SELECT 1")[:3],
        query("SELECT 1")[:9],
        parse("SELECT length($1)") + bind("x" * 2_000_000)[:1_500_000],
        parse("SELECT 1") + bind(),
        parse("SELECT 1") + bind() + execute() + FLUSH,
    ],
    ids=["header", "query", "large bind", "no execute", "no sync"],
)
def test_stopping_midway_does_not_keep_a_transactions_locks(hasty, server, log_in, table, part):
    client = log_in(hasty)
    client.run(timeout("300ms") + "BEGIN")
    client.run(f"INSERT INTO {table} VALUES (1)")
    client.send(part)
    wait_until(lambda: server.value(LOCKS, [client.pid]) == 0, 5)
    assert server.value(f"SELECT count(*) FROM {table}") == 0


def test_closing_inside_a_message_runs_none_of_it(front, server, log_in, table):
    client = log_in(front)
    client.send(query(f"INSERT INTO {table} VALUES (1); -- and more")[:-4])
    client.close()
    wait_gone(server, client.pid)
    assert server.value(f"SELECT count(*) FROM {table}") == 0


def test_a_half_close_stops_the_work(front, server, log_in):
    client = log_in(front)
    client.send(query(SLEEP))
    wait_running(server, client.pid)
    client.socket.shutdown(socket.SHUT_WR)
    assert "C" not in client.until_closed().kinds
    wait_gone(server, client.pid)


@pytest.mark.parametrize("tag", ["", timeout("30s")], ids=["untimed", "timed"])
@pytest.mark.parametrize("pipelined", [False, True], ids=["one result", "pipeline"])
def test_a_client_stops_reading_and_then_closes(front, server, log_in, tag, pipelined):
    client = log_in(front)
    before = resident_megabytes(front)
    if pipelined:
        batch = extended(tag + "SELECT repeat($1, 100)", "x" * 1000) + SYNC
        assert client.flood(batch * 100, 200 << 20, stall=0.2) < 200 << 20
    else:
        client.send(query(tag + GIGABYTE))
        wait_until(lambda: server.value(BLOCKED, [client.pid]))
    assert resident_megabytes(front) - before < 30
    client.close()
    wait_gone(server, client.pid, 5)


def test_a_client_that_never_reads_cannot_hold_a_backend_past_its_budget(hasty, server, log_in):
    client = log_in(hasty)
    client.send(query(timeout("200ms") + GIGABYTE))
    wait_running(server, client.pid)
    wait_until(lambda: client.pid not in server.running("generate_series(1, 1000)"), 5)
    assert client.until("E").sqlstates in (["57014"], ["08007"])
