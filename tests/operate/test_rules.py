"""Rules for one query or route, the `timeout` setting, and reloads that reach running work."""

import pytest

from tests.e2e.helpers import (
    LIMITS,
    SLEEP,
    assert_timed_out,
    prepared,
    seconds,
    simple,
    takes,
    unnamed,
)
from tests.faults.helpers import wait_running
from tests.operate.helpers import query_of
from tests.support.wait import wait_until
from tests.support.wire import SYNC, bind, execute, extended, parse, query

SLEEPS = f'[queries."{query_of(SLEEP)}"]\n'
JDBC = extended("BEGIN") + extended(SLEEP) + SYNC


def waiting(proxy):
    return proxy.metrics().total("pgdeadline_connections", state="queued")


@pytest.mark.parametrize("workers", [1, 2])
def test_the_timeout_setting_needs_no_files(server, start_proxy, log_in, workers):
    replies = log_in(start_proxy(server, "--timeout", "50ms", "--workers", workers)).query(SLEEP)
    assert_timed_out(replies)
    assert "from the timeout setting" in replies.error["D"]
    assert f"query {query_of(SLEEP)}" in replies.error["D"]


def test_a_policys_own_default_beats_the_timeout_setting(operated, log_in):
    tenants = {
        "own": '[match]\nuser = "md5_user"\n[budget]\ndefault = "9s"',
        "off": '[match]\nuser = "scram_user"\n[budget]\ndefault = "off"',
    }
    proxy = operated("# none", "--timeout", "7s", "--workers", 2, **tenants)
    users = ("postgres", "md5_user", "scram_user")
    clients = [log_in(proxy, user) for user in users]
    for client in clients:
        client.run("SELECT 1")  # its first budget also pays for a question of the proxy's
    assert [seconds(client.run(LIMITS)[0][0]) for client in clients] == [7, 9, 0]


def test_a_query_is_tightened_whatever_its_values_and_nothing_else_is(operated, log_in):
    client = log_in(operated(SLEEPS + 'max = "50ms"'))
    assert_timed_out(client.query("/*timeout='1min'*/ select  PG_SLEEP(29.5);"))
    assert_timed_out(client.extended("SELECT pg_sleep($1)", "30"))
    assert client.run("SELECT pg_sleep(0.1), 1")


@pytest.mark.parametrize("ask", [simple, unnamed, prepared])
def test_a_denied_query_is_never_sent(server, operated, log_in, table, ask):
    write = f"UPDATE {table} SET v = 1"
    proxy = operated(f'[queries."{query_of(write)}"]\ndeny = "ask the data team"')
    client = log_in(proxy)
    error = ask(client, write).error
    assert error["C"] == "53000" and "ask the data team" in error["M"]
    client.run("BEGIN")
    assert ask(client, write).status == "E"
    assert client.query("ROLLBACK").status == "I"
    assert server.value(f"SELECT sum(v) FROM {table}") == 0
    assert proxy.metrics().total("pgdeadline_statements_total", outcome="denied") == 2


@pytest.mark.parametrize("rule", ["deny = true", "concurrency = 1\n[limits]\nqueue = 0"])
def test_a_statement_that_has_begun_is_never_called_unsent(operated, log_in, rule):
    sql, proxy = "SELECT pg_sleep($1) FROM generate_series(1, 3)", operated()
    client, rival = log_in(proxy), log_in(proxy)
    client.run("BEGIN")
    client.send(parse(sql) + bind("0", portal="p") + execute("p", 1) + SYNC)
    assert client.until().kinds == "12DsZ"
    proxy.reload(f'[queries."{query_of(sql)}"]\n{rule}')
    rival.send(extended(sql, "0.2") + SYNC)
    wait_until(lambda: "deny" in rule or proxy.status()["running"])
    client.send(execute("p", 1) + SYNC)
    replies = client.until()
    assert (replies.sqlstates, replies.status) == (["57014"], "E")
    assert "The rest of the statement was not run" in replies.error["D"]


def test_a_denied_route_may_still_clean_up(operated, log_in):
    client = log_in(operated('[routes."export/*"]\ndeny = true'))
    client.run("BEGIN; SELECT pg_advisory_lock(1)")
    assert client.query("/*route='export/csv'*/ SELECT 1").sqlstates == ["53000"]
    client.run("/*route='export/csv'*/ ROLLBACK")
    assert client.value("/*route='export/csv'*/ SELECT pg_advisory_unlock(1)") == "t"


def test_a_denial_behind_untimed_work_is_not_sent_either(server, operated, log_in, table):
    write = f"UPDATE {table} SET v = 1"
    client = log_in(operated(f'[queries."{query_of(write)}"]\ndeny = true'))
    replies = client.ask(query("SELECT pg_sleep(0.05)") + query(write) + query("SELECT 1"), count=3)
    assert (replies.kinds, replies.sqlstates) == ("TDCZEZTDCZ", ["53000"])
    assert server.value(f"SELECT sum(v) FROM {table}") == 0


@pytest.mark.parametrize("workers", [1, 2])
def test_a_querys_concurrency_holds_up_nothing_else(server, operated, log_in, workers):
    proxy = operated(f"[limits]\nconcurrency = 2\n{SLEEPS}concurrency = 1", "--workers", workers)
    first, second, third, other = (log_in(proxy) for _ in range(4))
    first.send(query(SLEEP))
    wait_running(server, first.pid)
    second.send(query("SELECT pg_sleep(0)"))
    third.send(query("SELECT pg_sleep(0)"))
    wait_until(lambda: waiting(proxy) == 2)
    assert other.value("SELECT 1") == "1"
    first.cancel()
    assert not (second.until().errors or third.until().errors)


def test_a_querys_slot_ends_with_it_and_a_routes_with_its_transaction(operated, log_in):
    proxy = operated(f"{SLEEPS}concurrency = 1\n[routes.export]\nconcurrency = 1")
    holder, other = log_in(proxy), log_in(proxy)
    holder.run("BEGIN")
    for _ in range(2):
        holder.run("/*route='export'*/ SELECT pg_sleep(0)")
    assert other.run("SELECT pg_sleep(0)")
    other.send(query("/*route='export'*/ SELECT 1"))
    wait_until(lambda: waiting(proxy) == 1)
    holder.run("COMMIT")
    assert other.until().value == "1"


def test_a_lock_holder_does_not_queue_for_good_behind_its_waiter(server, operated, log_in, table):
    write = f"UPDATE {table} SET v = 1 WHERE n = 1"
    proxy = operated(f'[queries."{query_of(write)}"]\nconcurrency = 1')
    holder, waiter = log_in(proxy), log_in(proxy)
    holder.run("BEGIN")
    holder.run(write)
    waiter.send(query(write))
    wait_running(server, waiter.pid)
    with takes(0.99):
        assert holder.query(write).sqlstates == ["53000"]
    assert waiter.until().commands == ["UPDATE 1"]


def test_priority_orders_the_queue(operated, log_in, table):
    proxy = operated(
        '[limits]\nconcurrency = 1\n[routes.a]\npriority = "low"\n[routes.c]\npriority = "high"'
    )
    holder, clients = log_in(proxy), {route: log_in(proxy) for route in "abc"}
    holder.run("BEGIN")
    for count, (route, client) in enumerate(clients.items(), 1):
        client.send(query(f"/*route='{route}'*/ SELECT clock_timestamp()"))
        wait_until(lambda count=count: waiting(proxy) == count)
    holder.run("COMMIT")
    times = {route: client.until().value for route, client in clients.items()}
    assert sorted(times, key=times.get) == ["c", "b", "a"]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("# none", SLEEPS + "deny = true"),
        ("# none", '[routes.app]\nmax = "50ms"'),
        ('[budget]\ndefault = "1min"', '[budget]\ndefault = "50ms"'),
        ('[budget]\nmax = "1min"', '[budget]\ntransaction = "50ms"'),
        ('mode = "observe"\n[budget]\nmax = "50ms"', '[budget]\nmax = "50ms"'),
    ],
)
def test_a_reload_reaches_what_is_running(server, operated, log_in, before, after):
    proxy = operated(before)
    clients = [log_in(proxy, application_name="app") for _ in range(3)]
    clients[1].run("BEGIN")
    for client, flight in zip(clients, (query(SLEEP), query(SLEEP), JDBC), strict=True):
        client.send(flight)
        wait_running(server, client.pid)
    proxy.reload(after)
    for client, status in zip(clients, "IEE", strict=True):
        replies = client.until()
        assert (replies.sqlstates, replies.status) == (["57014"], status)
        assert query_of(SLEEP) in replies.error["D"]
        assert client.query("ROLLBACK").status == "I"


def test_a_reload_denies_within_an_open_transaction_and_loosens_nothing(server, operated, log_in):
    proxy = operated('[budget]\nmax = "5s"')
    client, running = log_in(proxy), log_in(proxy)
    client.run("BEGIN")
    running.send(query("SELECT pg_sleep(0.5), 1"))
    proxy.reload(f'[budget]\nmax = "1min"\n{SLEEPS}deny = true')
    assert seconds(client.run(LIMITS)[0][0]) == 5
    assert client.query(SLEEP).sqlstates == ["53000"]
    assert not running.until().errors


def test_observe_mode_logs_a_sample_and_counts_what_would_queue(operated, log_in):
    policy = f'mode = "observe"\n[limits]\nconcurrency = 1\n{SLEEPS}deny = true\n'
    proxy = operated(policy + '[budget]\nmax = "20ms"', "--workers", 2)
    holder, client = log_in(proxy), log_in(proxy)
    holder.run("BEGIN")
    wait_until(lambda: proxy.status()["gates"])
    for _ in range(3):
        client.run("SELECT pg_sleep(0)")
        client.run("SELECT pg_sleep(0.03), 'secret'")
    wait_until(lambda: proxy.metrics().total("pgdeadline_would_queue_total") == 6)
    assert proxy.metrics().total("pgdeadline_would_stop_total") == 6
    lines = proxy.logged("would have stopped a statement")
    assert [line["cause"] for line in lines] == ["denied", "timeout"]
    assert "secret" not in proxy.log() and not proxy.logged("stopped a statement")
