"""Who blocks whom, by a monitor whose role has no privileges."""

import time

import pytest

from tests.e2e.helpers import takes, timeout
from tests.operate.helpers import query_of
from tests.support.pgbouncer import PgBouncer
from tests.support.wait import wait_until
from tests.support.wire import query

MONITOR = "FROM pg_stat_activity WHERE application_name = 'pgdeadline'"
IDLE_BLOCKING = '[budget]\nidle_blocking = "300ms"'
OTHER_TENANT = '[match]\nuser = "md5_user"'


@pytest.fixture
def server(postgres):
    return postgres


@pytest.fixture
def watched(server, operated):
    def start(policy="# none", *flags, role="scram_user", **options):
        proxy = operated(policy, "--monitor", server.url(role), *flags, **options)
        wait_until(lambda: server.value(f"SELECT count(*) {MONITOR}"))
        return proxy

    return start


def blocked(server, client, sql):
    client.send(query(sql))
    wait_until(lambda: server.value("SELECT pg_blocking_pids(%s) <> '{}'", [client.pid]))
    return client


def test_an_error_names_its_blocker_and_only_its_own_tenants_query(watched, log_in, table):
    proxy, write = (
        watched("# none", "--workers", 2, other=OTHER_TENANT),
        f"UPDATE {table} SET v = 7",
    )
    holder, same, other = log_in(proxy), log_in(proxy), log_in(proxy, "md5_user")
    holder.run("/*route='checkout'*/ BEGIN")
    holder.run(write)
    details = [c.query(timeout("600ms") + f"DELETE FROM {table}").error["D"] for c in (same, other)]
    for detail in details:
        assert f"blocked by process {holder.pid} (idle in transaction, transaction age " in detail
    assert f'route "checkout", query {query_of(write)}' in details[0]
    assert "checkout" not in details[1] and query_of(write) not in details[1]
    for line in wait_until(lambda: proxy.logged("stopped a statement")[1:]):
        assert (line["blocker_pid"], line["blocker_route"]) == (holder.pid, "checkout")
    assert 0.3 < proxy.metrics().total("pgdeadline_blocked_seconds_total", tenant="other") < 5


@pytest.mark.parametrize("role", ["scram_user", "postgres"])
def test_the_root_of_a_pile_up_did_not_come_through_the_proxy(server, watched, log_in, table, role):
    proxy, outsider = watched(role=role), log_in(server)
    outsider.run("BEGIN")
    outsider.run(f"SELECT 'secret' FROM {table}")
    migration = blocked(server, log_in(proxy), f"ALTER TABLE {table} ADD w int DEFAULT 4711")
    error = log_in(proxy).query(f"/*lock_timeout='600ms'*/ SELECT * FROM {table}").error
    assert error["C"] == "55P03" and f"blocked by process {outsider.pid}" in error["D"]
    assert f"behind process {migration.pid}" in error["D"]
    assert ("idle in transaction" in error["D"]) == (role == "postgres")

    status = proxy.status("blockers", "sessions")
    rows = {row["pid"]: row for row in status["blockers"]}
    assert rows[migration.pid]["blocked_by"] == [outsider.pid] and not status["monitor_problem"]
    assert rows[migration.pid]["lock"] == f"AccessExclusiveLock on public.{table}"
    assert rows[outsider.pid]["text"] == (f"SELECT ? FROM {table}" if role == "postgres" else "")
    assert proxy.session_of(migration)["blocked_by"] == outsider.pid
    assert "secret" not in str(status) and "DEFAULT 4711" not in str(status)


def test_an_idle_database_is_asked_nothing(server, watched, log_in):
    proxy, last_question = watched(), f"SELECT query_start {MONITOR}"
    client = log_in(proxy)
    client.run("BEGIN")
    time.sleep(0.5)
    assert server.value(last_question) is None
    assert proxy.status("blockers")["blockers"] == []
    asked = server.value(last_question)
    time.sleep(0.5)
    assert asked is not None and server.value(last_question) == asked


def test_a_replication_stream_is_no_reason_to_ask(server, watched, log_in):
    proxy, last_question = watched(), f"SELECT query_start {MONITOR}"
    standby = log_in(proxy, replication="true")
    [(_, _, position, _)] = standby.run("IDENTIFY_SYSTEM")
    standby.send(query(f"START_REPLICATION {position}"))
    standby.until("W")
    time.sleep(0.2)
    asked = server.value(last_question)
    time.sleep(0.5)
    assert server.value(last_question) == asked


def test_a_waiter_with_a_long_text_does_not_break_the_monitor(start_postgres, operated, log_in):
    server = start_postgres({"track_activity_query_size": 100_000})
    proxy = operated("# none", "--monitor", server.url(), upstream=server)
    log_in(server).run("SELECT pg_advisory_lock(1)")
    blocked(server, log_in(proxy), f"SELECT pg_advisory_lock(1), '{'x' * 90_000}'")
    wait_until(lambda: len(proxy.status("blockers")["blockers"]) == 2)


@pytest.mark.parametrize("waiter_is_ours", [True, False])
def test_idle_blocking_rolls_back_only_while_it_blocks(
    server, watched, log_in, table, waiter_is_ours
):
    proxy = watched(IDLE_BLOCKING, "--workers", 2)
    holder, harmless = log_in(proxy), log_in(proxy)
    waiter = log_in(proxy if waiter_is_ours else server)
    holder.run(f"BEGIN; UPDATE {table} SET v = 1 WHERE n = 1")
    harmless.run(f"BEGIN; UPDATE {table} SET v = 10 WHERE n = 2")
    time.sleep(0.6)
    with takes(0.3):
        assert waiter.run(f"UPDATE {table} SET v = v + 100 WHERE n = 1 RETURNING v") == [("100",)]
    replies = holder.query("COMMIT")
    assert (replies.sqlstates, replies.status) == (["57014"], "I")
    assert f"idle_blocking while it blocked process {waiter.pid}" in replies.error["D"]
    assert harmless.query("COMMIT").commands == ["COMMIT"]
    assert holder.value(f"SELECT sum(v) FROM {table}") == "110"


def test_waiters_that_each_give_up_early_add_up(watched, log_in, table):
    proxy = watched('[budget]\nidle_blocking = "1s"')
    holder, waiter = log_in(proxy), log_in(proxy)
    holder.run(f"BEGIN; LOCK {table}")
    with takes(1, 15):
        wait_until(lambda: not waiter.query(timeout("400ms") + f"SELECT * FROM {table}").errors)


@pytest.mark.parametrize(
    ("policy", "holds", "wants"),
    [
        (IDLE_BLOCKING, "SET LOCAL idle_in_transaction_session_timeout = 0; LOCK {}", "TABLE {}"),
        (IDLE_BLOCKING, "SELECT pg_advisory_xact_lock(5)", "SELECT pg_advisory_xact_lock(5)"),
        (IDLE_BLOCKING, "LOCK {}; SELECT pg_sleep(1)", "TABLE {}"),
        ('mode = "observe"\n' + IDLE_BLOCKING, "LOCK {}", "TABLE {}"),
    ],
    ids=["opted out", "advisory", "at work", "observed"],
)
def test_idle_blocking_spares(server, watched, log_in, table, policy, holds, wants):
    proxy = watched(policy)
    holder = log_in(proxy)
    holder.run("BEGIN")
    holder.send(query(holds.format(table)))
    held = "SELECT count(*) FROM pg_locks WHERE pid = %s AND (objid = 5 OR relation = %s::regclass)"
    wait_until(lambda: server.value(held, [holder.pid, table]))
    waiter = blocked(server, log_in(proxy), wants.format(table))
    assert waiter.is_silent(0.8) and not holder.until().errors
    assert holder.query("COMMIT").commands == ["COMMIT"] and not waiter.until().errors
    if "observe" in policy:
        assert len(proxy.logged("would have rolled back an idle transaction")) == 1


def test_behind_pgbouncer_it_says_what_it_can(server, servers, watched, log_in, table):
    proxy = watched(
        role="postgres", upstream=servers.enter_context(PgBouncer(server, "transaction"))
    )
    waiter, holder = log_in(proxy), log_in(proxy)  # one key in 1,000 looks real, until it is timed
    holder.run(f"BEGIN; LOCK {table}")
    real = holder.value("SELECT pg_backend_pid()")
    error = waiter.query(timeout("600ms") + f"SELECT * FROM {table}").error
    assert f"probably blocked by process {real} (idle in transaction" in error["D"]
    status = proxy.status("sessions")
    assert (
        status["pooled"] == 2 and [row["backend_pid"] for row in status["sessions"]] == [None] * 2
    )
    assert [
        line["backend_pid"] for line in wait_until(lambda: proxy.logged("stopped a statement"))
    ] == [None]


def test_a_monitor_that_fails_harms_no_traffic(server, operated, log_in):
    proxy = operated("# none", "--monitor", server.url("scram_user", password="not-the-password"))
    assert log_in(proxy).run("SELECT pg_sleep(0.1)")
    assert "password authentication failed" in proxy.status("blockers")["monitor_problem"]
    assert "not-the-password" not in proxy.log()


def test_a_monitor_that_is_ended_comes_back(server, watched, log_in, table):
    proxy = watched()
    server.sql(f"SELECT pg_terminate_backend(pid) {MONITOR}")
    log_in(server).run(f"BEGIN; LOCK {table}")
    blocked(server, log_in(proxy), f"TABLE {table}")
    wait_until(lambda: len(proxy.status("blockers")["blockers"]) == 2)


def test_idle_blocking_without_a_monitor_is_pointed_out(operated):
    proxy = operated(IDLE_BLOCKING)
    assert "does nothing without a monitor" in proxy.log()
    assert "no monitor" in proxy.status("blockers")["monitor_problem"]
