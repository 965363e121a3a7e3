"""In front of a PgBouncer that tracks prepared statements, and keeps each text that it has seen."""

import asyncio

import asyncpg
import pytest

from tests.e2e.helpers import deadline_in
from tests.support.pgbouncer import PgBouncer, knows_pgbouncer
from tests.support.proxy import Proxy
from tests.support.wire import SYNC, bind, execute, extended, parse


@pytest.fixture
def pooler(server):
    with PgBouncer(server, "transaction", 1) as pooler:
        yield pooler


@pytest.fixture
def pooled(pooler):
    with Proxy(pooler) as proxy:
        yield knows_pgbouncer(proxy)


@pytest.mark.parametrize("cache_size", [100, 0], ids=["named", "unnamed"])
def test_asyncpg_is_refused_again_and_again_and_keeps_its_connection(pooled, cache_size):
    async def main():
        connection = await asyncpg.connect(pooled.url(), statement_cache_size=cache_size)
        for _ in range(3):
            with pytest.raises(asyncpg.QueryCanceledError):
                async with connection.transaction():
                    await connection.fetchval("SELECT 1")
                    await connection.fetchval(deadline_in(-1) + "SELECT 2")
        assert await connection.fetchval("SELECT 3") == 3
        await connection.close()

    asyncio.run(main())


def test_a_refusal_that_spares_the_unnamed_statement_can_be_repeated(pooled, log_in):
    client = log_in(pooled)
    for _ in range(3):
        client.run("BEGIN")
        client.ask(parse("SELECT 1") + SYNC)
        replies = client.ask(parse(deadline_in(-1) + "SELECT 2", "s") + SYNC)
        assert (replies.sqlstates, replies.status) == (["57014"], "E")
        client.run("ROLLBACK")


@pytest.mark.parametrize("unnamed_in_use", [False, True])
def test_a_thousand_deadlines_leave_few_texts_of_ours(pooled, pooler, log_in, unnamed_in_use):
    client = log_in(pooled)
    client.ask(parse("SELECT in_force('statement_timeout')", "s") + SYNC)
    limits = set()
    for number in range(1000):
        begin = deadline_in(10 + number) + "BEGIN"
        client.ask(extended(begin) + SYNC) if unnamed_in_use else client.run(begin)
        limits.add(client.ask(bind(statement="s") + execute() + SYNC).value)
        client.run("COMMIT")
    assert len(limits) == 1000
    texts = [text for (text,) in log_in(pooler).run("SELECT statement FROM pg_prepared_statements")]
    shows = {"SHOW statement_timeout", "SHOW lock_timeout"}
    assert len({text for text in texts if "in_force" not in text} - shows) <= 2


def test_a_batch_of_several_transactions_keeps_its_backend(server, servers, log_in, table):
    pooler = servers.enter_context(PgBouncer(server, "transaction", server_round_robin=1))
    others = [log_in(pooler), log_in(pooler)]
    for sql in ("BEGIN", "COMMIT"):
        for other in others:
            other.run(sql)
    client = log_in(servers.enter_context(Proxy(pooler)))
    client.ask(parse("BEGIN", "begin") + parse("COMMIT", "commit") + SYNC)
    one = b"".join(bind(statement=name) + execute() for name in ("begin", "", "commit"))
    assert not client.ask(parse(f"INSERT INTO {table} VALUES (1)") + one * 2 + SYNC).errors
