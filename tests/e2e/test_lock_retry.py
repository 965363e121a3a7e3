"""DDL that gets no lock is tried again, where that repeats nothing."""

import pytest

from tests.e2e.helpers import CANCEL_MESSAGE
from tests.e2e.tenants import proxy_with_tenants
from tests.support import wire
from tests.support.wire import FLUSH, SYNC, bind, describe_statement, execute, extended, parse

ALTER = "ALTER TABLE busy ADD COLUMN added int"
ADDED = "SELECT count(*) FROM pg_attribute WHERE attrelid = 'busy'::regclass AND attname = 'added'"
POLICY = '[budget]\nlock = "30ms"\n[lock_retry]\nattempts = {}\nbackoff = "{}"\n'
TENANTS = {
    "patient": POLICY.format(12, "10ms") + "[limits]\nconcurrency = 1\n",
    "brief": POLICY.format(3, "1ms"),
    "sleepy": POLICY.format(3, "30s"),
}
SHAPES = {
    "simple": (wire.query, "CZ"),
    "unnamed": (lambda sql: extended(sql) + SYNC, "12nCZ"),
    "named": (lambda sql: parse(sql, "s") + bind(statement="s") + execute() + SYNC, "12CZ"),
    "asyncpg": (
        lambda sql: parse(sql) + describe_statement() + FLUSH + bind() + execute() + SYNC,
        "1tn2CZ",
    ),
}
shapes = pytest.mark.parametrize(("flight", "kinds"), SHAPES.values(), ids=SHAPES)
anywhere = pytest.mark.parametrize("status", "IT")


@pytest.fixture(scope="module")
def proxy(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policies")
    with proxy_with_tenants(postgres, postgres, folder, TENANTS) as proxy:
        yield proxy


@pytest.fixture
def reader(postgres, database):
    """Holds a lock on `busy` until it commits."""
    login = ("postgres", postgres.password)
    with wire.connect(postgres.host, postgres.port, *login, database=database) as reader:
        reader.run("CREATE TABLE busy (id int); CREATE TABLE free (id int); CREATE SEQUENCE ids")
        reader.run("BEGIN; SELECT FROM busy")
        yield reader


@pytest.fixture
def tenant(postgres, proxy, database, reader, servers):
    return lambda name: servers.enter_context(
        wire.connect(proxy.host, proxy.port, f"as_{name}", postgres.password, database=database)
    )


def outlast(client, reader, flight):
    """The reader lets go after the second retry is announced."""
    replies = client.ask(flight, "NZ")
    while sum("attempt" in notice["M"] for notice in replies.notices) < 2:
        assert not replies.of("Z"), replies
        replies += client.until("NZ")
    reader.run("COMMIT")
    replies += client.until()
    return replies


@shapes
@anywhere
def test_it_succeeds_once_the_reader_is_gone(tenant, reader, flight, kinds, status):
    client = tenant("patient")
    if status == "T":
        client.run("BEGIN ISOLATION LEVEL SERIALIZABLE")
    replies = outlast(client, reader, flight(ALTER))
    assert (replies.kinds.replace("N", ""), replies.status) == (kinds, status)
    if status == "T":
        assert client.value("SHOW transaction_isolation") == "serializable"
        assert reader.value(ADDED) == "0"
        client.run("COMMIT")
    assert reader.value(ADDED) == "1"
    assert tenant("patient").value("SELECT 1") == "1"  # the only slot is free


@pytest.mark.parametrize("sql", [ALTER, "LOCK TABLE busy"])
def test_begin_in_the_same_flight(tenant, reader, sql):
    client = tenant("patient")
    begin = parse("BEGIN ISOLATION LEVEL REPEATABLE READ") + bind() + execute()
    replies = outlast(client, reader, begin + extended(sql) + SYNC)
    assert (replies.kinds.replace("N", ""), replies.status) == ("12C12nCZ", "T")
    assert client.value("SHOW transaction_isolation") == "repeatable read"
    assert reader.query("BEGIN; LOCK busy IN ACCESS SHARE MODE NOWAIT").sqlstates == ["55P03"]


@shapes
@anywhere
def test_the_last_attempt_fails(tenant, flight, kinds, status):
    client = tenant("brief")
    if status == "T":
        client.run("BEGIN")
    replies = client.ask(flight(ALTER))
    assert (replies.kinds, replies.sqlstates) == (kinds[:-2] + "NNEZ", ["55P03"])
    assert ["attempt 2 of 3" in notice["M"] for notice in replies.notices] == [True, False]
    assert replies.status == {"I": "I", "T": "E"}[status]


@shapes
def test_the_statements_own_notice_comes_once(tenant, reader, flight, kinds):
    replies = outlast(tenant("patient"), reader, flight("DROP TABLE IF EXISTS absent, busy"))
    assert sum("absent" in notice["M"] for notice in replies.notices) == 1
    assert replies.commands == ["DROP TABLE"]


WRITE = "INSERT INTO free VALUES (1)"
NOT_RETRIED = {
    "second": wire.query("BEGIN") + wire.query(WRITE) + wire.query(ALTER),
    "second in its batch": extended(WRITE) + extended(ALTER) + SYNC,
    "adopted by BEGIN": extended(WRITE) + extended("BEGIN") + extended(ALTER) + SYNC,
    "after a Bind": (
        wire.query("BEGIN") + parse("SELECT 1") + bind(portal="p") + SYNC + wire.query(ALTER)
    ),
    "several commands": wire.query(f"{WRITE}; {ALTER}"),
    "DML": wire.query("SELECT pg_advisory_xact_lock(7)"),
    "a query in DDL": wire.query(
        "CREATE TABLE made AS SELECT nextval('ids'), pg_advisory_xact_lock(7)::text"
    ),
}


@pytest.mark.parametrize("flight", NOT_RETRIED.values(), ids=NOT_RETRIED)
def test_what_may_have_had_an_effect_is_not_retried(tenant, reader, flight):
    reader.run("SELECT pg_advisory_xact_lock(7)")
    replies = tenant("brief").ask(flight, "E")
    assert (replies.sqlstates, replies.notices) == (["55P03"], [])


def test_concurrently_is_not_retried(tenant, reader):
    reader.run("LOCK busy")
    client = tenant("brief")
    client.run("SET lock_timeout = '20ms'")
    replies = client.query("CREATE INDEX CONCURRENTLY ON busy (id)")
    assert (replies.sqlstates, replies.notices) == (["55P03"], [])


@shapes
@anywhere
def test_a_cancel_ends_the_backoff(tenant, reader, flight, kinds, status):
    client = tenant("sleepy")
    if status == "T":
        client.run("BEGIN")
    client.ask(flight(ALTER), "N")
    reader.run("COMMIT")
    client.cancel()
    replies = client.until(timeout=10)
    assert (replies.kinds, replies.error["M"]) == ("EZ", CANCEL_MESSAGE)
    assert replies.status == {"I": "I", "T": "E"}[status]
    assert reader.value(ADDED) == "0"


def test_a_disconnect_ends_the_backoff(tenant, reader, postgres, wait_until):
    client = tenant("sleepy")
    client.ask(wire.query(ALTER), "N")
    reader.run("COMMIT")
    client.close()
    alive = f"SELECT count(*) FROM pg_stat_activity WHERE pid = {client.pid}"
    wait_until(lambda: postgres.value(alive) == 0, timeout=10)
    assert reader.value(ADDED) == "0"


def test_readers_get_through_while_it_tries(tenant):
    migration, other = tenant("patient"), tenant("sleepy")
    migration.send(wire.query(ALTER))
    for _ in range(5):
        while migration.is_silent(0):
            assert other.value("/*lock_timeout='1s'*/ SELECT count(*) FROM busy") == "0"
        assert migration.read().kind == "N"


@pytest.mark.parametrize(("shape", "status"), [("simple", "I"), ("unnamed", "T")])
def test_behind_a_pooler(
    postgres, database, reader, pgbouncer, start_proxy, tmp_path, shape, status
):
    (tmp_path / "default.toml").write_text(TENANTS["patient"])
    proxy = start_proxy(pgbouncer("transaction"), "--policies", tmp_path)
    flight, kinds = SHAPES[shape]
    login = ("postgres", postgres.password)
    with wire.connect(proxy.host, proxy.port, *login, database=database) as client:
        if status == "T":
            client.run("BEGIN")
        replies = outlast(client, reader, flight(ALTER))
        assert (replies.kinds.replace("N", ""), replies.status) == (kinds, status)
        client.run("COMMIT")
    assert reader.value(ADDED) == "1"


def test_a_begin_with_a_url_encoded_comment_is_begun_again(tenant):
    client = tenant("brief")
    client.run("BEGIN /*route='%2Forders'*/")
    replies = client.query(ALTER)
    assert (len(replies.notices), replies.sqlstates) == (2, ["55P03"])


def test_a_query_at_the_end_of_long_prepared_ddl_runs_once(tenant, reader):
    reader.run("SELECT pg_advisory_xact_lock(7)")
    client = tenant("brief")
    sql = "CREATE TABLE made AS SELECT nextval('ids'), pg_advisory_xact_lock(7)::text"
    client.ask(parse(f"/*{'x' * 2000}*/ {sql}", "s") + SYNC)
    assert client.ask(bind(statement="s") + execute() + SYNC).sqlstates == ["55P03"]
    assert reader.value("SELECT last_value FROM ids") == "1"
