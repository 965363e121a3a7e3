"""psycopg 3, psycopg2 and asyncpg, used as apps use them."""

import asyncio
import io
from contextlib import closing

import asyncpg
import psycopg
import psycopg2
import pytest

from tests.e2e.helpers import SLEEP, takes, timeout

AMPLE, SOON = timeout("20s"), timeout("100ms")


@pytest.fixture
def url(proxy, shop):
    return shop.url(proxy)


def test_psycopg_keeps_budgets_once_it_prepares_a_statement(url, shop):
    nap = timeout("300ms") + "SELECT pg_sleep(%s)"
    with psycopg.connect(url) as connection:
        for _ in range(2):  # a rollback makes psycopg deallocate everything
            for _ in range(8):
                connection.execute(nap, [0.0])
            assert connection.execute("TABLE pg_prepared_statements").rowcount == 1
            with pytest.raises(psycopg.errors.QueryCanceled) as caught, takes(0.29):
                connection.execute(nap, [30.0])
            assert caught.value.diag.message_detail.startswith("pgdeadline:")
            connection.rollback()
        connection.execute(AMPLE + "INSERT INTO items VALUES (%s, %s)", [10, "ten"])
    assert shop.added() == [10]


def test_psycopg_pipelines(url, shop):
    insert = AMPLE + "INSERT INTO items VALUES (%s, 'x')"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.cursor().executemany(insert, [[key] for key in range(10, 500)])
        with connection.pipeline():
            counts = [connection.execute(AMPLE + "SELECT count(*) FROM items") for _ in range(3)]
            assert [cursor.fetchone() for cursor in counts] == [(493,)] * 3
        with pytest.raises(psycopg.errors.QueryCanceled), connection.pipeline():
            connection.execute(insert, [500])
            connection.execute(SOON + SLEEP)
        connection.execute(insert, [501])
    assert shop.added() == [*range(10, 500), 501]


def test_psycopg_copy(url, shop):
    with psycopg.connect(url, autocommit=True) as connection, connection.cursor() as cursor:
        with cursor.copy(AMPLE + "COPY items FROM STDIN") as copy:
            for key in range(10, 1000):
                copy.write_row((key, "x"))
        with pytest.raises(KeyError), cursor.copy(AMPLE + "COPY items FROM STDIN") as copy:
            copy.write_row((1000, "abandoned"))
            raise KeyError
        with cursor.copy(AMPLE + "COPY items TO STDOUT") as copy:
            assert len(list(copy.rows())) == 993
        slow = f"{SOON} COPY ({SLEEP}) TO STDOUT"
        with pytest.raises(psycopg.errors.QueryCanceled), cursor.copy(slow) as copy:
            list(copy)
    assert shop.added() == list(range(10, 1000))


def test_psycopg_server_cursors_and_nested_transactions(url, shop):
    with psycopg.connect(url, autocommit=True) as connection, connection.transaction():
        connection.execute(AMPLE + "INSERT INTO items VALUES (10, 'ten')")
        with connection.cursor("big") as cursor:
            cursor.execute(AMPLE + "SELECT generate_series(1, %s::int)", [250])
            with pytest.raises(psycopg.errors.QueryCanceled), connection.transaction():
                connection.execute(SOON + SLEEP)
            assert [n for (n,) in cursor] == list(range(1, 251))
    assert shop.added() == [10]


def test_psycopg_cancels_its_own_query(url, shop):
    with psycopg.connect(url, autocommit=True, max_protocol_version="latest") as connection:
        connection.pgconn.send_query(SLEEP.encode())
        shop.wait_for_sleep(connection.info.backend_pid)
        connection.cancel_safe()
        assert b"user request" in connection.pgconn.get_result().error_message
        assert connection.pgconn.get_result() is None


def test_psycopg2_transactions_and_timeouts(url, shop):
    with closing(psycopg2.connect(url)) as connection, connection.cursor() as cursor:
        with pytest.raises(psycopg2.errors.QueryCanceled), connection, takes(0.09):
            cursor.execute("INSERT INTO items VALUES (%s, 'undone')" + AMPLE, [10])
            cursor.execute(SLEEP + SOON)
        with connection:
            cursor.execute("INSERT INTO items VALUES (%s, 'kept')" + AMPLE, [11])
    assert shop.added() == [11]


def test_psycopg2_inlined_values_are_never_tags(url):
    with closing(psycopg2.connect(url)) as connection, connection.cursor() as cursor:
        for value in ["/*timeout='0ms'*/", "\\' /*timeout=0ms*/", "$$ */ /*timeout=0ms*/ --\n"]:
            cursor.execute("SELECT %s", [value])
            assert cursor.fetchone() == (value,)


def test_psycopg2_named_cursors_copy_and_large_objects(url):
    with closing(psycopg2.connect(url)) as connection, connection.cursor() as cursor:
        cursor.copy_expert(AMPLE + "COPY items FROM STDIN", io.StringIO("10\tten\n"))
        with connection.cursor("rows") as named:
            named.execute(AMPLE + "SELECT id FROM items ORDER BY id")
            assert list(named) == [(1,), (2,), (3,), (10,)]
        blob = connection.lobject(mode="rwb")
        blob.write(b"\0\xff" * 100_000)
        blob.seek(0)
        assert blob.read() == b"\0\xff" * 100_000


def test_asyncpg_pool_survives_timeouts(url, shop):
    async def request(pool, key):
        await pool.execute(AMPLE + "INSERT INTO items VALUES ($1, 'x')", key)
        with pytest.raises(asyncpg.QueryCanceledError) as caught:
            await pool.fetchval(SOON + "SELECT pg_sleep($1)", 30)
        assert caught.value.detail.startswith("pgdeadline:")
        return await pool.fetchval(AMPLE + "SELECT pg_backend_pid() FROM items")

    async def main():
        async with asyncpg.create_pool(url, min_size=2, max_size=2) as pool:
            return await asyncio.gather(*(request(pool, key) for key in range(10, 14)))

    assert len(set(asyncio.run(main()))) <= 2
    assert shop.added() == [10, 11, 12, 13]


def with_asyncpg(url, work):
    async def main():
        connection = await asyncpg.connect(url)
        try:
            await work(connection)
        finally:
            await connection.close()

    asyncio.run(main())


def test_asyncpg_cursors_batches_and_copy(url, shop):
    async def work(connection):
        insert = AMPLE + "INSERT INTO items VALUES ($1, 'x')"
        await connection.executemany(insert, [[key] for key in range(10, 300)])
        await connection.copy_records_to_table("items", records=[(300, "copied")])
        async with connection.transaction(isolation="serializable"):
            rows = connection.cursor(AMPLE + "SELECT id FROM items ORDER BY id", prefetch=40)
            assert [row["id"] async for row in rows] == [1, 2, 3, *range(10, 301)]
        output = io.BytesIO()
        await connection.copy_from_query(AMPLE + "SELECT max(id) FROM items", output=output)
        assert output.getvalue() == b"300\n"

    with_asyncpg(url, work)
    assert shop.added() == list(range(10, 301))


def test_asyncpg_cancels_on_its_own_timeout(url):
    async def work(connection):
        with pytest.raises(TimeoutError):
            await connection.fetchval(AMPLE + SLEEP, timeout=0.2)
        assert await connection.fetchval("SELECT 1") == 1

    with takes(0.2):
        with_asyncpg(url, work)


def test_asyncpg_terminate_stops_the_running_query(url, shop):
    async def work(connection):
        pid = connection.get_server_pid()
        running = asyncio.create_task(connection.execute(SLEEP))
        await asyncio.to_thread(shop.wait_for_sleep, pid)
        connection.terminate()
        await asyncio.gather(running, return_exceptions=True)
        await asyncio.to_thread(shop.wait_for_exit, pid)

    with_asyncpg(url, work)
