"""Work that is deferred to COMMIT stays within `max` and `transaction`."""

import os
import signal

import pytest

from tests.e2e.helpers import assert_timed_out, takes, timeout
from tests.e2e.tenants import proxy_with_tenants
from tests.support.wait import wait_until
from tests.support.wire import SYNC, connect, extended, query

TENANTS = {
    "max": '[budget]\nmax = "300ms"',
    "transaction": '[budget]\ntransaction = "300ms"',
    "default_only": '[budget]\ndefault = "100ms"',
}
INSERT = "INSERT INTO items VALUES (10, 'ten')"
HOLD = "DECLARE c CURSOR WITH HOLD FOR SELECT pg_sleep(30)"
TRIGGER = "INSERT INTO slow_to_commit VALUES (30)"
flights = pytest.mark.parametrize(
    "commit", [query("COMMIT"), extended("COMMIT") + SYNC], ids=["simple", "extended"]
)


@pytest.fixture(scope="module")
def proxy(postgres, tmp_path_factory):
    with proxy_with_tenants(postgres, postgres, tmp_path_factory.mktemp("t"), TENANTS) as proxy:
        yield proxy


@pytest.mark.parametrize("limit", ["max", "transaction"])
@pytest.mark.parametrize("deferred", [HOLD, TRIGGER], ids=["cursor", "trigger"])
def test_deferred_work_is_stopped_and_undone(proxied, send, shop, limit, deferred):
    client = proxied(user=f"as_{limit}")
    with takes(0.29):
        client.run(f"BEGIN; {INSERT}; {deferred}")
        replies = send(client, "COMMIT")
    assert_timed_out(replies)
    assert f"the policy's {limit}" in replies.error["D"]
    assert shop.added() == []
    assert send(client, "SELECT pg_sleep(0.03)").errors == []


@pytest.mark.parametrize("last", ["SET work_mem = '9MB'", "SELECT pg_cancel_backend(0)"])
def test_clean_up_at_the_end_of_a_batch_does_not_free_its_commit(proxied, shop, last):
    client = proxied(user="as_transaction")
    replies = client.ask(extended(INSERT) + extended(TRIGGER) + extended(last) + SYNC)
    assert_timed_out(replies)
    assert shop.added() == []


def test_default_and_tags_leave_it_alone(proxied, send):
    client = proxied(user="as_default_only")
    client.run(timeout("5s") + "BEGIN; INSERT INTO slow_to_commit VALUES (0.25)")
    assert send(client, timeout("1ms") + "COMMIT").commands == ["COMMIT"]


@flights
@pytest.mark.parametrize(
    ("tenant", "seconds", "added"),
    [("max", 30, []), ("max", 0.1, [10]), ("default_only", 0.5, [10])],
)
def test_it_keeps_its_limit_when_the_client_leaves(proxied, shop, commit, tenant, seconds, added):
    client = proxied(user=f"as_{tenant}")
    client.run(f"BEGIN; {INSERT}; INSERT INTO slow_to_commit VALUES ({seconds})")
    client.send(commit)
    shop.wait_for_sleep(client.pid)
    client.close()
    shop.wait_for_exit(client.pid)
    assert shop.added() == added


@flights
def test_a_commit_that_ignores_cancels_outlasts_give_up_after(proxied, shop, commit):
    client = proxied(user="as_max")
    client.run(f"BEGIN; {INSERT}")
    os.kill(client.pid, signal.SIGSTOP)
    try:
        client.send(commit)
        assert client.is_silent(1.8)
    finally:
        os.kill(client.pid, signal.SIGCONT)
    replies = client.until()
    assert shop.added() == ([] if replies.errors else [10])
    assert client.value("SELECT 1") == "1"


@pytest.fixture
def own_server(start_postgres, start_proxy, servers, tmp_path):
    """A server with these settings, and a client whose COMMIT has only cancel_grace."""

    def start(grace="20ms", **settings):
        postgres = start_postgres(settings)
        postgres.sql("CREATE TABLE t (n int)")
        (tmp_path / "default.toml").write_text('[routes.short]\nmax = "1ms"')
        proxy = start_proxy(postgres, "--policies", tmp_path, "--cancel-grace", grace)
        client = connect(proxy.host, proxy.port, "postgres", postgres.password)
        return postgres, servers.enter_context(client)

    return start


def test_a_cancel_that_comes_too_late_changes_nothing(own_server, send):
    """The cancel arrives during commit_delay, and logging the duration raises it afterwards."""
    postgres, client = own_server(fsync="on", synchronous_commit="on", commit_siblings="0")
    client.run("SET commit_delay = 100000; SET log_min_duration_statement = 0")
    for _ in range(3):
        client.run("BEGIN; INSERT INTO t VALUES (1)")
        replies = send(client, "/*route='short'*/ COMMIT")
        assert (replies.commands, replies.errors, replies.status) == (["COMMIT"], [], "I")
        assert send(client, "SELECT pg_sleep(0.03)").errors == []
    assert postgres.value("SELECT count(*) FROM t") == 3
    assert "canceling statement due to user request" in postgres.log()


def test_a_commit_and_chain_is_never_called_undone_by_such_a_cancel(own_server):
    postgres, client = own_server(fsync="on", synchronous_commit="on", commit_siblings="0")
    client.run("SET commit_delay = 100000; SET log_min_duration_statement = 0")
    client.run("BEGIN; INSERT INTO t VALUES (1)")
    client.send(query("/*route='short'*/ COMMIT AND CHAIN"))
    assert client.until_closed().sqlstates == ["08007"]
    assert postgres.value("SELECT count(*) FROM t") == 1


@pytest.mark.parametrize(
    "sql",
    ["DO 'BEGIN INSERT INTO t VALUES (1); END'", "BEGIN; INSERT INTO t VALUES (1); COMMIT"],
    ids=["autocommit", "own-block"],
)
def test_nor_does_one_for_a_query_that_commits_by_itself(own_server, sql):
    postgres, client = own_server(fsync="on", synchronous_commit="on", commit_siblings="0")
    client.run("SET commit_delay = 100000; SET log_min_duration_statement = 0")
    assert_truthful(client.query(timeout("50ms") + sql), postgres)


def test_nor_does_one_for_the_commit_that_the_proxy_adds(own_server):
    """The trigger outlasts the server's own alarm, which would cut commit_delay short."""
    postgres, client = own_server("100ms", fsync="on", synchronous_commit="on", commit_siblings="0")
    client.run(
        "CREATE FUNCTION nap() RETURNS trigger LANGUAGE plpgsql"
        " AS 'BEGIN PERFORM pg_sleep(0.1); RETURN NULL; END';"
        "CREATE CONSTRAINT TRIGGER nap AFTER INSERT ON t INITIALLY DEFERRED"
        " FOR EACH ROW EXECUTE FUNCTION nap();"
        "SET commit_delay = 100000; SET log_min_duration_statement = 0"
    )
    assert_truthful(client.query(timeout("50ms") + "INSERT INTO t VALUES (1)"), postgres)


def assert_truthful(replies, postgres):
    """On a busy machine the cancel may come in time after all."""
    stored = postgres.value("SELECT count(*) FROM t")
    assert (replies.sqlstates, stored) in [([], 1), (["57014"], 0)]


@pytest.mark.parametrize("encode", [query, lambda sql: extended(sql) + SYNC])
def test_a_wait_for_a_standby_that_is_cut_short_is_no_success(own_server, encode):
    postgres, client = own_server(synchronous_commit="local", synchronous_standby_names="absent")
    client.run("BEGIN; SET LOCAL synchronous_commit = on; INSERT INTO t VALUES (1)")
    client.send(encode("/*route='short'*/ COMMIT"))
    replies = client.until_closed()
    assert (replies.commands, replies.sqlstates) == ([], ["08007"])
    wait_until(lambda: postgres.value("SELECT count(*) FROM t") == 1)
