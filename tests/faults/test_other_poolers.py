"""What the proxy sends does no harm in poolers that we can only imitate."""

import pytest

from tests.e2e.helpers import (
    LIMITS,
    SLEEP,
    assert_timed_out,
    deadline_in,
    milliseconds,
    prepared,
    simple,
    takes,
    timeout,
    unnamed,
)
from tests.session.allowances import LATE_CANCEL
from tests.support.fake_poolers import NoFlush, PgCat, PgDog, RdsProxy, Supavisor
from tests.support.proxy import Proxy
from tests.support.wait import wait_until
from tests.support.wire import SYNC, close_statement, extended, parse, query

LONG = timeout("20s")
POOLERS = {
    "pgcat": PgCat,
    "pgdog": PgDog,
    "pgdog-aggressive": lambda server: PgDog(server, aggressive=True),
    "supavisor": Supavisor,
    "rds-proxy": RdsProxy,
}


@pytest.fixture(scope="module", params=POOLERS.values(), ids=POOLERS)
def pooled(request, server):
    with request.param(server) as pooler, Proxy(pooler) as proxy:
        yield pooler, proxy


@pytest.mark.parametrize("ask", [simple, unnamed, prepared])
def test_reads_writes_transactions_and_timeouts(pooled, server, log_in, table, ask):
    pooler, proxy = pooled
    client = log_in(proxy)
    pooler.harm.clear()
    assert ask(client, f"{LONG}INSERT INTO {table} VALUES (1)").commands == ["INSERT 0 1"]
    assert 0 < milliseconds(ask(client, LONG + LIMITS).rows[0][0]) <= 20_001  # never round
    for script in (
        ["BEGIN", f"INSERT INTO {table} VALUES (2)", "SAVEPOINT a", "SELECT 1", "COMMIT"],
        ["BEGIN", f"LOCK {table}", f"INSERT INTO {table} VALUES (3)", "COMMIT"],
    ):
        for sql in script:
            assert not ask(client, deadline_in(20) + sql).errors
    with takes(0.099):
        assert_timed_out(ask(client, timeout("100ms") + SLEEP))
    client.run("BEGIN")
    assert_timed_out(ask(client, deadline_in(-1) + "SELECT 1"), "E")
    client.run("ROLLBACK")
    assert server.sql(f"SELECT n FROM {table} ORDER BY n") == [(1,), (2,), (3,)]
    assert pooler.harm == []


@pytest.fixture(scope="module", params=[NoFlush, PgCat])
def deaf(request, server):
    """In front of a server that ignores Flush."""
    with request.param(server) as pooler, Proxy(pooler) as proxy:
        yield proxy


def batch(*statements):
    return b"".join(map(extended, statements)) + SYNC


def test_without_flush_begin_and_a_timed_statement_share_a_batch(deaf, log_in):
    replies = log_in(deaf).ask(batch("BEGIN", LONG + LIMITS))
    assert 0 < milliseconds(replies.rows[0][0]) <= 20_001
    with takes(0.099, 0.9):
        assert_timed_out(log_in(deaf).ask(batch("BEGIN", timeout("100ms") + SLEEP)), "E")


def test_without_flush_whole_transactions_share_a_batch(deaf, server, log_in, table):
    write = f"INSERT INTO {table} VALUES (1)"
    one = ["BEGIN", timeout("1s") + write, LONG + write, write, "COMMIT"]
    replies = log_in(deaf).ask(close_statement("s") + batch(*one, *one))
    assert (replies.errors, replies.status) == ([], "I")
    assert server.value(f"SELECT count(*) FROM {table}") == 6


@pytest.mark.parametrize(
    "flight",
    [
        batch("SELECT 1", LONG + "SELECT 2"),
        batch("SELECT 1", "COMMIT"),
        batch("PREPARE p AS SELECT 1", "EXECUTE p"),
        batch("/*lock_timeout='1s'*/ SELECT 1", "SELECT 2"),
        parse("SELECT 1", "s") + batch(LONG + "SELECT 2"),
    ],
    ids=["timed-second", "commit", "prepare", "lock-budget", "parse-first"],
)
def test_without_flush_a_batch_in_autocommit_is_answered(deaf, log_in, flight):
    assert log_in(deaf).ask(flight).errors == []


@pytest.mark.parametrize(
    "statements",
    [
        lambda: ["SELECT 1", deadline_in(0.2) + SLEEP],
        lambda: [timeout("200ms") + SLEEP, "SELECT 1"],
    ],
    ids=["deadline-second", "timeout-first"],
)
def test_without_flush_a_batch_in_autocommit_fails_on_time(deaf, log_in, statements):
    client = log_in(deaf)
    with takes(0.19):
        assert_timed_out(client.ask(batch(*statements())))
    assert client.value("SELECT 1") == "1"


def test_without_flush_the_sessions_lock_timeout_comes_back_in_a_batch(deaf, log_in):
    client = log_in(deaf)
    client.run("SET lock_timeout = '7s'")
    replies = client.ask(batch("/*lock_timeout='1s'*/ " + LIMITS, LIMITS))
    assert [row[1] for row in replies.rows] == ["1001ms", "7s"]
    assert client.value("SHOW lock_timeout") == "7s"


@pytest.mark.parametrize("kind", [PgCat, PgDog, Supavisor])
def test_a_cancel_that_is_passed_on_late_spares_the_next_statement(kind, server, log_in):
    """A DO has only the proxy's timer. This one ends as soon as the pooler has the cancel."""
    with kind(server, cancel_delay=0.04) as pooler, Proxy(pooler) as proxy:
        client, holder = log_in(proxy), log_in(server)

        def errors_of_the_next():
            """None if a busy machine made the pooler itself later than the proxy allows for."""
            pooler.answered_cancel.clear()
            pooler.cancel_lags.clear()
            holder.run("SELECT pg_advisory_lock(7431)")
            wait = "DO 'BEGIN PERFORM pg_advisory_xact_lock(7431); END'"
            client.send(query(timeout("50ms") + wait))
            assert pooler.answered_cancel.wait(10)
            holder.run("SELECT pg_advisory_unlock(7431)")
            assert client.ask(b"").sqlstates in ([], ["57014"])
            errors = simple(client, "SELECT pg_sleep(0.15)").errors
            return [errors] if max(wait_until(lambda: pooler.cancel_lags)) < LATE_CANCEL else None

        assert wait_until(errors_of_the_next) == [[]]
