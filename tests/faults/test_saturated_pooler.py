"""A pooler's queue is where deadlines run out first. That costs nobody a connection."""

import os
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.helpers import CANCEL_MESSAGE, SLEEP, assert_timed_out, deadline_in, takes, timeout
from tests.support.pgbouncer import PgBouncer
from tests.support.proxy import Proxy
from tests.support.wait import wait_until
from tests.support.wire import FLUSH, SYNC, bind, execute, extended, parse, query

FLIGHTS = {
    "simple": query,
    "extended": lambda sql: extended(sql) + SYNC,
    "parsed-first": lambda sql: parse(sql) + FLUSH + bind() + execute() + SYNC,
    "begin": lambda sql: query(deadline_in(0.1) + "BEGIN"),
    "call": lambda sql: query(timeout("100ms") + "DO 'BEGIN PERFORM nextval(''draws''); END'"),
}


@pytest.fixture
def draws(server):
    """A sequence shows even the work that was rolled back."""
    server.sql("CREATE SEQUENCE draws")
    yield lambda: server.value("SELECT CASE WHEN is_called THEN last_value ELSE 0 END FROM draws")
    server.sql("DROP SEQUENCE draws")


@pytest.fixture
def pool_of(server, servers):
    def start(size):
        pooler = servers.enter_context(PgBouncer(server, "transaction", size))
        return pooler, servers.enter_context(Proxy(pooler, "--give-up-after", "200ms"))

    return start


@pytest.mark.parametrize("flight", FLIGHTS.values(), ids=FLIGHTS)
@pytest.mark.parametrize("first", [True, False], ids=["first-statement", "later"])
def test_what_expires_in_the_queue_never_starts(pool_of, log_in, draws, flight, first):
    pooler, proxy = pool_of(1)
    holder, client = log_in(pooler), log_in(proxy)
    if not first:
        client.run(timeout("5s") + "SELECT 1")
    holder.run("BEGIN")
    for _ in range(4):  # for longer than give_up_after
        with takes(0.09):
            assert_timed_out(client.ask(flight(timeout("100ms") + "SELECT nextval('draws')")))
    holder.run("COMMIT")
    assert holder.value("SELECT 1") == "1"  # so the backend has been given back
    assert client.value(timeout("5s") + "SELECT 2") == "2"
    assert draws() == 0


def test_a_proxy_that_starts_during_a_stall_is_ready_for_the_next(pool_of, log_in, draws):
    pooler, proxy = pool_of(1)
    holder, clients = log_in(pooler), [log_in(proxy) for _ in range(10)]
    for _ in range(2):
        holder.run("BEGIN")
        for client in clients:
            client.send(query(timeout("150ms") + "SELECT nextval('draws')"))
        for client in clients:
            replies = client.until()
            assert_timed_out(replies)
            assert "was 150ms, and ran out in the pooler's queue" in replies.error["D"]
        time.sleep(0.4)
        holder.run("COMMIT")
        assert [client.value(timeout("5s") + "SELECT 1") for client in clients] == ["1"] * 10
    assert draws() == 0


def test_an_expired_statement_behind_a_bare_begin_never_starts(pool_of, log_in, draws):
    pooler, proxy = pool_of(1)
    holder, client = log_in(pooler), log_in(proxy)
    client.run(timeout("5s") + "SELECT 1")
    holder.run("BEGIN")
    client.send(extended("BEGIN") + extended(deadline_in(0.1) + "SELECT nextval('draws')") + SYNC)
    time.sleep(0.5)
    holder.run("COMMIT")
    assert_timed_out(client.until(), "E")
    assert draws() == 0


def test_a_client_can_cancel_a_timed_statement_that_is_queued(pool_of, log_in, draws):
    pooler, proxy = pool_of(1)
    holder, client = log_in(pooler), log_in(proxy)
    client.run(timeout("5s") + "SELECT 1")
    holder.run("BEGIN")
    client.send(query(timeout("30s") + "SELECT nextval('draws')"))
    assert client.is_silent(0.1)
    client.cancel()
    assert client.until().error["M"] == CANCEL_MESSAGE
    holder.run("COMMIT")
    assert (client.value("SELECT 1"), draws()) == ("1", 0)


def test_a_reload_that_stops_a_queued_statement_keeps_its_connection(
    server, servers, log_in, tmp_path
):
    pooler = servers.enter_context(PgBouncer(server, "transaction", 1))
    policy = tmp_path / "default.toml"
    policy.write_text("")
    proxy = servers.enter_context(Proxy(pooler, "--give-up-after", "200ms", "--policies", tmp_path))
    holder, client = log_in(pooler), log_in(proxy)
    holder.run("BEGIN")
    client.send(query(SLEEP))
    assert client.is_silent(0.05)
    policy.write_text('[budget]\nmax = "10ms"\n')
    os.kill(proxy.pid, signal.SIGHUP)
    wait_until(lambda: proxy.metrics().total("pgdeadline_cancels_sent_total") >= 6)
    holder.run("COMMIT")
    assert_timed_out(client.until())
    assert client.query("").status == "I"


def test_several_times_its_capacity_loses_no_connection(pool_of, server, log_in, table):
    pooler, proxy = pool_of(2)
    clients = [log_in(proxy) for _ in range(40)]
    write = f"INSERT INTO {table} SELECT 1 FROM pg_sleep(0.05)"

    def work(number):
        client, outcomes, until = clients[number], Counter(), time.monotonic() + 2
        ask = client.query if number % 2 else client.extended
        while time.monotonic() < until:
            outcomes[tuple(ask(deadline_in(0.25) + write).sqlstates)] += 1
        return outcomes

    with ThreadPoolExecutor(len(clients)) as pool:
        outcomes = sum(pool.map(work, range(len(clients))), Counter())
    assert set(outcomes) == {(), ("57014",)}
    assert [client.value("SELECT 1") for client in clients] == ["1"] * len(clients)
    assert server.value(f"SELECT count(*) FROM {table}") == outcomes[()]
    assert pooler.log().count("new connection to server") == 2
