"""In front of Pgpool, which sends reads to a standby and takes a second a node to cancel."""

import pytest

from tests.e2e.helpers import assert_timed_out, simple, timeout, unnamed
from tests.support.pgpool import Pgpool
from tests.support.postgres import VERSIONS, Postgres, Standby
from tests.support.proxy import Proxy

both_protocols = pytest.mark.parametrize("ask", [simple, unnamed])
# Pgpool sends a call of pg_sleep itself to the primary, since that is volatile.
SCHEMA = """
CREATE TABLE written (n int);
CREATE FUNCTION slow_read() RETURNS void STABLE LANGUAGE plpgsql
    AS 'BEGIN PERFORM pg_sleep(30); END'
"""


@pytest.fixture(scope="module")
def standby():
    with Postgres(VERSIONS[0]) as primary, Standby(primary) as standby:
        primary.sql(SCHEMA)
        standby.catch_up()
        yield standby


@pytest.fixture(scope="module")
def front(standby, tmp_path_factory):
    policies = tmp_path_factory.mktemp("policies")
    (policies / "default.toml").write_text('[budget]\ndefault = "5s"')
    with Pgpool(standby) as pgpool, Proxy(pgpool, "--policies", policies) as proxy:
        yield proxy


@both_protocols
def test_a_timed_read_stays_on_the_standby(front, standby, log_in, ask):
    client = log_in(front)
    for _ in range(3):
        assert ask(client, "SELECT inet_server_port()").value == str(standby.port)


@both_protocols
def test_a_slow_read_is_stopped_there_and_keeps_its_connection(front, standby, log_in, ask):
    client = log_in(front)
    assert_timed_out(ask(client, timeout("100ms") + "SELECT slow_read()"))
    assert not standby.running("slow_read")
    assert ask(client, "SELECT inet_server_port()").value == str(standby.port)


@both_protocols
def test_writes_are_stored_or_stopped(front, standby, log_in, ask):
    client, primary = log_in(front), standby.primary
    primary.sql("TRUNCATE written")
    assert ask(client, "INSERT INTO written VALUES (1)").commands == ["INSERT 0 1"]
    slow = timeout("100ms") + "INSERT INTO written SELECT 2 FROM pg_sleep(30)"
    assert_timed_out(ask(client, slow))
    for sql in ["BEGIN", "LOCK written", "INSERT INTO written VALUES (3)", "COMMIT"]:
        assert not ask(client, timeout("5s") + sql).errors
    ask(client, "BEGIN")
    assert_timed_out(ask(client, timeout("0ms") + "INSERT INTO written VALUES (4)"), "E")
    ask(client, "ROLLBACK")
    assert primary.sql("SELECT n FROM written ORDER BY n") == [(1,), (3,)]


def test_a_copy_gets_its_rows(standby, pgpool, start_proxy, log_in):
    """Pgpool garbles one that comes as extended messages."""
    pooler, sql = pgpool(standby), timeout("5s") + "COPY (SELECT 1) TO STDOUT"
    replies = log_in(start_proxy(pooler)).query(sql)
    assert replies.kinds == "HdcCZ" and replies == log_in(pooler).query(sql)
