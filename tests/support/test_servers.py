"""The helpers have the traits that other tests count on."""

import functools

import psycopg
import pytest

from tests.support import fake_poolers as fake
from tests.support import wire
from tests.support.postgres import VERSIONS
from tests.support.wire import FLUSH, SYNC, bind, execute, extended, parse, query

READ, WRITE = "SELECT 1", "INSERT INTO t DEFAULT VALUES"
SET_CONFIG = "SELECT set_config('statement_timeout', '9s', true)"
FAKES = [fake.Relay, fake.NoFlush, fake.PgCat, fake.PgDog, fake.Supavisor, fake.RdsProxy]


@pytest.fixture
def log_in(servers):
    def log_in(server):
        client = wire.connect(server.host, server.port, "postgres", server.postgres.password)
        return servers.enter_context(client)

    return log_in


@pytest.fixture
def behind(shared_postgres, servers, log_in):
    def start(kind):
        pooler = servers.enter_context(kind(shared_postgres(VERSIONS[0])))
        client = log_in(pooler)
        client.run("CREATE TEMP TABLE t ()")
        return pooler, client

    return start


def test_pgbouncer_keeps_each_clients_statement(pgbouncer, log_in):
    pooler = pgbouncer("transaction", 1)
    clients = {"1": log_in(pooler), "2": log_in(pooler)}
    for number, client in clients.items():
        assert client.ask(parse(f"SELECT {number}", "s") + SYNC).kinds == "1Z"
    for number, client in clients.items():
        assert client.ask(bind(statement="s") + execute() + SYNC).value == number


def test_pgpool_reads_from_the_standby(database, pgpool):
    pooler = pgpool()
    with pooler.connect(database=database) as client:
        client.execute("CREATE TABLE t AS SELECT inet_server_port() AS port")
        pooler.standby.catch_up()
        ports = client.execute("SELECT port, inet_server_port() FROM t").fetchone()
    assert ports == (pooler.postgres.port, pooler.standby.port)


def test_a_standby_takes_writes_once_promoted(start_postgres, start_standby):
    primary = start_postgres()
    standby = start_standby(primary)
    primary.sql("CREATE TABLE t ()")
    standby.catch_up()
    with pytest.raises(psycopg.errors.ReadOnlySqlTransaction):
        standby.sql(WRITE)
    primary.stop()
    standby.promote()
    standby.sql(WRITE)


@pytest.mark.parametrize("kind", FAKES)
def test_keys_flushes_and_cancels(behind, wait_until, kind):
    pooler, client = behind(kind)
    pid = int(client.value("SELECT pg_backend_pid()"))
    assert (pid == client.pid) == (kind in (fake.Relay, fake.NoFlush))
    client.send(parse(READ) + FLUSH)
    if kind in (fake.NoFlush, fake.PgCat):
        assert client.is_silent(0.2)
    else:
        assert not client.is_silent(wire.PATIENCE)
    assert client.ask(SYNC).kinds == "1Z"
    client.send(query("SELECT pg_sleep(1)"))
    wait_until(lambda: pid in pooler.postgres.running("pg_sleep"))
    client.cancel()
    assert client.until().sqlstates == ([] if kind is fake.RdsProxy else ["57014"])
    assert pooler.harm == []


@pytest.mark.parametrize("kind", FAKES)
def test_ordinary_traffic_does_no_harm(behind, kind):
    pooler, client = behind(kind)
    flight = ["BEGIN", "SHOW statement_timeout", "SET LOCAL statement_timeout = 9000", WRITE, "END"]
    assert not client.ask(b"".join(map(query, flight)), count=5).errors
    client.ask(extended("COPY t FROM STDIN") + SYNC, until="G")
    assert client.ask(wire.COPY_DONE + SYNC).commands == ["COPY 0"]
    with pooler.connect() as driver:
        for _ in range(8):
            assert driver.execute("SELECT %s::text", ["é" * 99999]).fetchone() == ("é" * 99999,)
    assert pooler.harm == []


NAMED = parse(READ, "s") + bind(statement="s", portal="p") + execute("p") + SYNC
PREPARED_WRITE = bind(statement="w") + execute() + SYNC
AGGRESSIVE = functools.partial(fake.PgDog, aggressive=True)


@pytest.mark.parametrize(
    ("kind", "flight", "answers", "harm"),
    [
        (fake.PgCat, parse(READ) + query(READ), 1, "overtook"),
        (fake.PgCat, parse(WRITE, "w") + SYNC + extended(READ) + PREPARED_WRITE, 2, "replica"),
        (fake.PgDog, query(f"/* ; */ {READ}; {WRITE}"), 1, "replica"),
        (fake.PgDog, extended(READ) + extended(WRITE) + SYNC, 1, "replica"),
        (AGGRESSIVE, query("BEGIN") + query(READ) + query(WRITE), 3, "replica"),
        (fake.PgDog, query(f"SET LOCAL lock_timeout = 1; {READ}"), 1, "refuses"),
        (fake.PgDog, wire.close_statement("s") + extended("BEGIN") + SYNC, 1, "Close"),
        (fake.PgDog, extended(SET_CONFIG) + extended(READ) + SYNC, 1, "no backend"),
        (fake.Supavisor, query(READ) + query(WRITE), 2, "INSERT"),
        (fake.Supavisor, SYNC + query(READ), 1, "bare Sync"),
        (fake.Supavisor, NAMED, 1, "portal"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_harm_is_recorded(behind, kind, flight, answers, harm):
    pooler, client = behind(kind)
    client.ask(flight, count=answers)
    (recorded,) = pooler.harm
    assert harm in recorded
