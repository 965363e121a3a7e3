"""In front of PgBouncer in statement mode, which disconnects a client that begins a block."""

import pytest

from tests.e2e.differential import record
from tests.e2e.helpers import LIMITS, SLEEP, assert_timed_out, milliseconds, timeout
from tests.e2e.test_same_statements import STATEMENTS
from tests.support.pgbouncer import PgBouncer
from tests.support.proxy import Proxy
from tests.support.wait import wait_until
from tests.support.wire import SYNC, bind, execute, extended, message, query

TWO_COMMANDS = "SELECT 1; "


@pytest.fixture(autouse=True)
def _without_saver(shop):
    """Behind a pooler, it would leave the shop with only the proxy's timer."""
    made = shop.observer.value("SELECT pg_get_functiondef('unhurried'::regproc)")
    shop.observer.run("DROP FUNCTION unhurried")
    yield
    shop.observer.run(made)


@pytest.fixture(scope="module")
def pooler(postgres):
    # The reset lets each conversation start alike.
    with PgBouncer(postgres, "statement", 1, server_reset_query_always=1) as pooler:
        yield pooler


@pytest.fixture(scope="module")
def pooled(pooler):
    with Proxy(pooler) as proxy:
        yield proxy


def test_the_first_timed_query_has_its_limits_and_keeps_its_connection(pooler, start_proxy, log_in):
    client = log_in(start_proxy(pooler))
    limits = client.run("/*timeout='20s',lock_timeout='9s'*/" + LIMITS)[0]
    assert 15_000 < milliseconds(limits[0]) <= 20_001 and limits[1] == "9001ms"
    for sql in (SLEEP, TWO_COMMANDS + SLEEP, SLEEP + " -- $1"):
        assert_timed_out(client.query(timeout("100ms") + sql))
    assert client.run(LIMITS) == [("0", "0")]


def test_a_query_gets_the_replies_that_it_would_without_the_proxy(shop, pooler, pooled):
    def replies(server, sql):
        def conversation(client, tag):
            client.query(tag + (sql.encode() if isinstance(sql, str) else sql))

        return record(shop, server, conversation, timeout("10min").encode())[0][1:]

    for name, sql in (STATEMENTS | {"cursors": "TABLE pg_cursors"}).items():
        assert replies(pooled, sql) == replies(pooler, sql), name


def test_a_write_that_fails_is_described_first(pooler, pooled, log_in):
    """This is the one difference. A client must expect it, as a SELECT that fails does the same."""
    sql = timeout("10min") + "INSERT INTO items VALUES (1, 'again') RETURNING id"
    replies = log_in(pooled).query(sql)
    assert replies.kinds == "TEZ" and replies[1:] == log_in(pooler).query(sql)


@pytest.mark.parametrize("made", ["first", "later", "elsewhere"])
def test_a_write_keeps_the_rows_of_its_rule(postgres, database, servers, start_proxy, log_in, made):
    proxy = start_proxy(servers.enter_context(PgBouncer(postgres, "statement")))
    client, write = log_in(proxy, database=database), timeout("10min") + "INSERT INTO t VALUES (5)"
    client.run("CREATE TABLE t (n int)")
    if made != "first":
        client.run(write)
    maker = log_in(postgres, database=database) if made == "elsewhere" else client
    maker.run("CREATE SEQUENCE runs")
    maker.run("CREATE RULE r AS ON INSERT TO t DO INSTEAD SELECT nextval('runs')")
    assert [client.query(write).kinds for _ in range(2)] == ["TDCZ"] * 2
    assert client.value(write) == "3"


@pytest.mark.parametrize("isolation", ["read committed", "repeatable read"])
def test_so_does_one_that_waits_while_the_rule_is_made(
    postgres, database, servers, start_proxy, log_in, isolation
):
    maker = log_in(postgres, database=database)
    maker.run(f"ALTER DATABASE {database} SET default_transaction_isolation = '{isolation}'")
    maker.run("CREATE TABLE t (n int)")
    proxy = start_proxy(servers.enter_context(PgBouncer(postgres, "statement")))
    client = log_in(proxy, database=database)
    maker.run("BEGIN; CREATE RULE r AS ON INSERT TO t DO ALSO SELECT 43")
    client.send(query(timeout("10min") + "INSERT INTO t VALUES (5)"))
    wait_until(lambda: maker.run("SELECT FROM pg_locks WHERE NOT granted"))
    maker.run("COMMIT")
    assert client.until().rows == [("43",)] and maker.run("TABLE t") == [("5",)]


@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("begin", ["BEGIN", "BEGIN ISOLATION LEVEL SERIALIZABLE"])
def test_a_block_that_a_pipeline_begins_and_ends_is_not_shown_to_the_pooler(
    pooler, start_proxy, log_in, is_first, begin
):
    steps = [begin, "LOCK items", "TABLE items", "UPDATE items SET name = name", "COMMIT"]
    for tags in ([""] + [timeout("10min")] * 3 + [""], [timeout("10min")] * 5):
        client = log_in(start_proxy(pooler))
        if not is_first:
            client.run(timeout("10min") + "SELECT 1")
        pipeline = b"".join(extended(tag + sql) for tag, sql in zip(tags, steps, strict=True))
        replies = client.ask(pipeline + SYNC)
        assert not replies.errors and replies == log_in(pooler).ask(pipeline + SYNC)


def test_only_a_lock_budget_on_several_commands_risks_a_block(pooler, start_proxy, log_in, direct):
    proxy, tag = start_proxy(pooler), "/*timeout='300ms',lock_timeout='20ms'*/"
    direct().run("BEGIN; LOCK items")
    client, update = log_in(proxy), "UPDATE items SET name = ''"
    for sql in (update, "ALTER TABLE items ADD n int"):
        assert client.query(tag + sql).sqlstates == ["55P03"]
    client.send(query(tag + TWO_COMMANDS + update))
    assert "transaction blocks" in client.until_closed().error["M"]
    assert_timed_out(log_in(proxy).query(tag + TWO_COMMANDS + update))


@pytest.mark.parametrize("end", ["\0 WHERE false\0", "\0\0", "2"])
def test_a_query_that_does_not_end_at_its_zero_byte_is_not_run(pooler, pooled, log_in, end):
    malformed = message("Q", (timeout("10min") + "SELECT 1" + end).encode())
    replies = log_in(pooled).ask(malformed)
    assert replies.sqlstates == ["08P01"] and replies == log_in(pooler).ask(malformed)


def test_a_query_leaves_no_unnamed_statement(postgres, servers, start_proxy, log_in):
    client = log_in(start_proxy(servers.enter_context(PgBouncer(postgres))))
    client.run(timeout("10min") + "SELECT 1")
    assert client.ask(bind() + execute() + SYNC).sqlstates == ["26000"]


def test_any_clients_block_shows_that_the_proxy_may_begin_one(
    postgres, servers, start_proxy, log_in
):
    proxy = start_proxy(servers.enter_context(PgBouncer(postgres, "transaction")))
    client, sql = log_in(proxy), timeout("10min") + TWO_COMMANDS + LIMITS
    log_in(proxy, database="postgres").run("BEGIN")  # each database and user has its own mode
    assert client.query(sql).rows[-1] == ("0", "0")
    log_in(proxy).run("BEGIN")
    assert milliseconds(client.query(sql).rows[-1][0]) > 0


def test_a_writes_wait_for_its_table_counts_towards_the_servers_own_limit(
    postgres, database, pgbouncer, start_proxy, log_in
):
    holder = log_in(postgres, database=database)
    holder.run(f"ALTER DATABASE {database} SET statement_timeout = '500ms'; CREATE TABLE t (n int)")
    client = log_in(start_proxy(pgbouncer("statement")), database=database)
    holder.run("BEGIN; LOCK t")
    client.send(query(timeout("10min") + "INSERT INTO t SELECT 1 FROM pg_sleep(0.3)"))
    wait_until(lambda: holder.run("SELECT FROM pg_locks WHERE NOT granted"))
    holder.run("SELECT pg_sleep(0.3); COMMIT")
    assert client.until().sqlstates == ["57014"]
