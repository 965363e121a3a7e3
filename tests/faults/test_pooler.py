"""In front of PgBouncer in transaction mode, with one server connection for all clients."""

import pytest

from tests.e2e.helpers import LIMITS, SLEEP, assert_timed_out, simple, takes, timeout, unnamed
from tests.support.pgbouncer import PgBouncer
from tests.support.proxy import Proxy
from tests.support.wait import wait_until
from tests.support.wire import SYNC, extended, query

both_protocols = pytest.mark.parametrize("ask", [simple, unnamed])
both_flights = pytest.mark.parametrize(
    "flight", [query, lambda sql: extended(sql) + SYNC], ids=["Q", "PBE"]
)


@pytest.fixture(scope="module")
def pooler(server):
    with PgBouncer(server, "transaction", 1) as pooler:
        yield pooler


@pytest.fixture(scope="module")
def pooled(pooler):
    with Proxy(pooler, "--give-up-after", "700ms") as proxy:
        yield proxy


@both_protocols
def test_nothing_leaks_to_the_next_client(pooled, pooler, log_in, ask):
    client, other, neighbour = log_in(pooled), log_in(pooled), log_in(pooler)
    for script in (
        [timeout("5s") + "SELECT 1"],
        [timeout("5s") + "SELECT 1/0"],
        [timeout("50ms") + SLEEP],
        [timeout("5s") + "BEGIN", "SELECT 1", "COMMIT"],
        ["BEGIN", timeout("50ms") + SLEEP, "ROLLBACK"],
    ):
        for sql in script:
            expected = ["57014"] if SLEEP in sql else ["22012"] if "1/0" in sql else []
            assert ask(client, sql).sqlstates == expected
        assert neighbour.run(LIMITS) == ask(other, LIMITS).rows == [("0", "0")]
        # PgBouncer keeps the text that mends a leak in its own cache, under a name of its own.
        prepared = neighbour.run("SELECT name, statement FROM pg_prepared_statements")
        assert len(prepared) <= 1
        assert all(name.startswith("PGBOUNCER") and "=ANY(" in text for name, text in prepared)
        assert ask(other, timeout("5s") + LIMITS).rows != [("0", "0")]


@both_protocols
def test_budgets_survive_a_change_of_backend(pooled, pooler, server, log_in, ask):
    client = log_in(pooled)
    pid = ask(client, timeout("5s") + "SELECT pg_backend_pid()").value
    ended = pooler.log().count("closing because")
    server.sql("SELECT pg_terminate_backend(%s)", [int(pid)])
    wait_until(lambda: pooler.log().count("closing because") > ended)
    assert ask(client, timeout("5s") + "SELECT pg_backend_pid()").value != pid


@both_flights
def test_time_in_the_queue_counts(pooled, server, log_in, table, flight):
    holder, client = log_in(pooled), log_in(pooled)
    holder.run("BEGIN")
    with takes(0.099):  # with less than the floor left, it is refused
        client.send(flight(timeout("100ms") + f"INSERT INTO {table} VALUES (1)"))
        assert_timed_out(client.until())
    assert holder.query("COMMIT").commands == ["COMMIT"]
    assert client.value(f"SELECT count(*) FROM {table}") == "0"


@both_flights
def test_a_statement_gets_only_what_the_queue_left(pooler, start_proxy, log_in, flight):
    proxy = start_proxy(pooler, "--give-up-after", "5s")
    holder, client = log_in(pooler), log_in(proxy)
    holder.run("BEGIN")
    client.send(flight(timeout("700ms") + "SELECT pg_sleep(0.65)"))
    assert client.is_silent(0.55)
    holder.run("COMMIT")
    assert_timed_out(client.until())
    assert client.value("SELECT 1") == "1"


@both_protocols
def test_an_expired_transaction_gives_its_server_connection_back(pooled, log_in, table, ask):
    client, other = log_in(pooled), log_in(pooled)
    assert not ask(client, timeout("300ms") + "BEGIN").errors
    assert not ask(client, f"INSERT INTO {table} VALUES (1)").errors
    assert other.value(f"SELECT count(*) FROM {table}") == "0"
    assert_timed_out(ask(client, "COMMIT"))
    assert client.value("SELECT 1") == "1"


@both_flights
@pytest.mark.parametrize("leave", ["close", "reset"])
@pytest.mark.parametrize("tag", ["", timeout("30s")], ids=["untimed", "timed"])
@pytest.mark.parametrize("behind", [False, True], ids=["alone", "pipelined"])
def test_a_disconnect_cancels(pooled, server, log_in, table, flight, leave, tag, behind):
    client, other = log_in(pooled), log_in(pooled)
    write = flight(f"INSERT INTO {table} VALUES (1)")
    client.send(flight(f"{tag}{SLEEP} AS {table}") + write * behind)
    wait_until(lambda: server.running(f"AS {table}"))
    getattr(client, leave)()
    wait_until(lambda: not server.running(f"AS {table}"), 5)
    assert other.value(f"SELECT count(*) FROM {table}") == "0"


@both_flights
def test_a_client_that_leaves_the_queue_writes_nothing(pooled, pooler, log_in, table, flight):
    holder, client = log_in(pooled), log_in(pooled)
    admin = log_in(pooler, database="pgbouncer")

    def cancels():
        return pooled.metrics().total("pgdeadline_cancels_sent_total")

    def waiting():
        return any("waiting" in row for row in admin.run("SHOW CLIENTS"))

    holder.run("BEGIN")
    client.send(flight(f"INSERT INTO {table} VALUES (1)"))
    wait_until(waiting)
    before = cancels()
    client.close()
    # Cancels do nothing there, so a reset follows, which PgBouncer sees once it has a server.
    wait_until(lambda: cancels() >= before + 3)
    holder.run("SELECT pg_sleep(0.2)")
    holder.run("COMMIT")
    assert holder.value(f"SELECT count(*) FROM {table}") == "0"
