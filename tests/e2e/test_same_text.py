"""Postgres gets the client's SQL as it was written, and the proxy's own as messages apart."""

import pytest

from tests.e2e.helpers import LIMITS, SLEEP, milliseconds, timeout
from tests.e2e.tenants import proxy_with_tenants
from tests.support import wire
from tests.support.fake_poolers import Relay
from tests.support.wire import FLUSH, SYNC, bind, describe_statement, execute, extended, parse

TENANTS = {"timed": '[budget]\ndefault = "30s"', "locks": '[budget]\nlock = "5s"'}
HINTED = "/*+ SeqScan(items) */ EXPLAIN SELECT * FROM items WHERE id = 1"
LONG = f"{SLEEP}, '{'x' * 640}' /*controller='orders',action='show'*/"
# As TimescaleDB's continuous aggregates do. Only a statement that is on its own can tell.
PICKY_DDL = """
CREATE FUNCTION picky() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
    IF in_force('lock_timeout') <> '0' THEN
        RAISE 'cannot run inside a transaction block' USING ERRCODE = '25001';
    END IF;
END $$;
CREATE EVENT TRIGGER picky ON ddl_command_start WHEN TAG IN ('CREATE TABLE')
    EXECUTE FUNCTION picky()
"""


class WithoutContext(Relay):
    """An extension's C code raises its error without a CONTEXT."""

    def _see(self, session, kind, body):
        if kind == "E":
            body = b"\0".join(field for field in body.split(b"\0") if field[:1] != b"W")
        return super()._see(session, kind, body)


@pytest.fixture(scope="module")
def relay(postgres):
    with WithoutContext(postgres) as relay:
        yield relay


@pytest.fixture(scope="module")
def proxy(postgres, relay, tmp_path_factory):
    with proxy_with_tenants(postgres, relay, tmp_path_factory.mktemp("tenants"), TENANTS) as proxy:
        yield proxy


@pytest.mark.parametrize("begin", ["", "BEGIN"], ids=["autocommit", "block"])
def test_a_planner_hint_stays_first(proxied, relay, send, begin):
    client = proxied(user="as_timed")
    client.run(begin)
    assert 0 < milliseconds(send(client, LIMITS).rows[0][0]) <= 30_001
    relay.requests.clear()
    send(client, HINTED)
    texts = [
        body.split(b"\0")[kind == "P"].decode()
        for request in relay.requests
        for kind, body in request
        if kind in "PQ"
    ]
    assert [text for text in texts if "items" in text] == [HINTED]
    assert send(client, "SELECT current_query()").value == "SELECT current_query()"


@pytest.mark.parametrize("flight", [wire.query(LONG), extended(LONG) + SYNC], ids="QE")
def test_pg_stat_activity_shows_a_long_query_with_its_last_comment(proxied, shop, flight):
    client = proxied(user="as_timed")
    client.send(flight)
    shop.wait_for_sleep(client.pid)
    assert shop.observer.value(f"SELECT query FROM pg_stat_get_activity({client.pid})") == LONG


CREATE = "CREATE TABLE scratch (id int)"
DDL_FLIGHTS = {
    "simple": wire.query(CREATE),
    "unnamed": extended(CREATE) + SYNC,
    "named": parse(CREATE, "s") + bind(statement="s") + execute() + SYNC,
    "described-first": parse(CREATE) + describe_statement() + FLUSH + bind() + execute() + SYNC,
    "first-of-a-batch": extended(CREATE) + extended("SELECT 1") + SYNC,
    "flushed": extended(CREATE) + FLUSH + SYNC,
}


@pytest.mark.parametrize("flight", DDL_FLIGHTS.values(), ids=DDL_FLIGHTS)
def test_ddl_that_refuses_a_transaction_block_works(proxied, direct, shop, flight):
    shop.observer.run(PICKY_DDL)
    try:
        expected = direct().ask(flight)
        shop.restore()
        client = proxied(user="as_locks")
        assert client.ask(flight) == expected
        assert shop.observer.value("SELECT count(*) FROM scratch") == "0"
        assert client.value("SELECT in_force('lock_timeout')") == "5001ms"
    finally:
        shop.observer.run("DROP FUNCTION picky CASCADE; DROP TABLE IF EXISTS scratch")


def test_a_deferred_constraint_fails_its_statement_in_place_of_the_success(client, shop):
    replies = client.query(timeout("20s") + "INSERT INTO orders VALUES (404) RETURNING item")
    assert (replies.kinds, replies.sqlstates, replies.status) == ("TDEZ", ["23503"], "I")
