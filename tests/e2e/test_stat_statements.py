"""Budgets that are all different must not push the app's statements out of pg_stat_statements.

Before Postgres 16 a utility statement, such as SET or BEGIN, has a row for each distinct text.
"""

import random

import pytest

from tests.e2e.helpers import LIMITS, deadline_in, milliseconds, simple, unnamed
from tests.support.proxy import Proxy
from tests.support.wire import connect

BUDGETS = 350
MAX_ROWS = 300


@pytest.fixture(scope="module")
def postgres(shared_postgres):
    """The oldest at hand."""
    return shared_postgres("system")


@pytest.fixture(scope="module")
def proxy(postgres):
    with Proxy(postgres) as proxy:
        yield proxy


@pytest.fixture
def rows_added(postgres, proxy, database):
    """Holds a conversation once without tags, then with ever different deadlines."""

    def recorded():
        sql = """SELECT count(*) FROM pg_stat_statements(false)
                 WHERE dbid = (SELECT oid FROM pg_database WHERE datname = %s)"""
        return postgres.value(sql, [database])

    def measure(converse):
        rng = random.Random(1)
        with connect(proxy.host, proxy.port, "trust_user", database=database) as client:
            assert not any(converse(client, simple, ""))
            before = recorded()
            for _ in range(BUDGETS):
                # From 3 s, which a busy machine keeps, to about the longest that Postgres takes.
                tag = deadline_in(10 ** rng.uniform(0.5, 6.3))
                assert all(converse(client, rng.choice([simple, unnamed]), tag))
        return recorded() - before

    return measure


def limits_in_force(client, send, *statements):
    """The statement_timeout that each LIMITS among the statements saw."""
    return [milliseconds(row[0]) for sql in statements for row in send(client, sql).rows]


@pytest.mark.parametrize("revoked", [False, True], ids=["set_config", "revoked"])
def test_deadlines_add_few_rows(postgres, database, rows_added, revoked):
    def converse(client, send, tag):
        block = ["BEGIN", tag, "LOCK TABLE jobs", LIMITS, "COMMIT"]
        alone = limits_in_force(client, simple, tag + LIMITS)
        return alone + limits_in_force(client, send, tag + "SELECT * FROM jobs", *block)

    postgres.sql("CREATE TABLE jobs (); GRANT ALL ON jobs TO PUBLIC", database=database)
    if revoked:
        postgres.sql("REVOKE EXECUTE ON FUNCTION set_config FROM PUBLIC", database=database)
    added = rows_added(converse)
    assert 0 < added <= MAX_ROWS


def test_deadlines_on_begin_add_few_rows(rows_added):
    def converse(client, send, tag):
        return limits_in_force(client, send, tag + "BEGIN", LIMITS, "COMMIT")

    assert 0 < rows_added(converse) <= MAX_ROWS
