"""The driver hooks, through the proxy. Hooks stay installed, but act only inside a deadline."""

import asyncio
import contextlib
import io
import json
import math
import time

import asyncpg
import psycopg
import psycopg_pool
import pytest
from opentelemetry.sdk.trace import TracerProvider
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine

from pgdeadline.app import asyncpg as asyncpg_hook
from pgdeadline.app import deadline_after
from pgdeadline.app import psycopg as psycopg_hook
from pgdeadline.app import sqlalchemy as sqlalchemy_hook
from pgdeadline.app.hooks import announced
from pgdeadline.app.misses import warn_once
from tests.app.helpers import accepted, run_script, sqlalchemy_url

SLOW = "SELECT pg_sleep(20)"
PREPARED = "SELECT statement, generic_plans + custom_plans FROM pg_prepared_statements"


@pytest.fixture(autouse=True)
def _hooks():
    psycopg_hook.install()
    asyncpg_hook.install()


@contextlib.contextmanager
def stopped(seconds=0.03):
    start = time.monotonic()
    with pytest.raises(Exception, match="statement timeout"), deadline_after(seconds):
        yield
    assert time.monotonic() - start < 10


class Driver:
    """One face for the drivers that cache: `run(sql, number)` and `transaction()`."""

    def __init__(self, run, transaction):
        self.run, self.transaction = run, transaction


@contextlib.asynccontextmanager
async def connect(name, server, autocommit):
    if name == "asyncpg":
        connection = await asyncpg.connect(server.url())
        begin = contextlib.nullcontext if autocommit else connection.transaction
        try:
            yield Driver(lambda sql, *n: connection.fetch(sql.replace("?", "$1"), *n), begin)
        finally:
            await connection.close()
    elif name == "psycopg":
        connection = await psycopg.AsyncConnection.connect(server.url(), autocommit=True)

        async def run(sql, *n):
            cursor = await connection.execute(sql.replace("?", "%s"), n, prepare=True)
            return await cursor.fetchall() if cursor.description else None

        async with connection:
            yield Driver(run, contextlib.nullcontext if autocommit else connection.transaction)
    else:
        options = {"isolation_level": "AUTOCOMMIT"} if autocommit else {}
        engine = create_async_engine(sqlalchemy_url(server, name.partition("+")[2]), **options)
        sqlalchemy_hook.install(engine)

        async def run(sql, n=None):
            result = await connection.execute(text(sql.replace("?", ":n")), {"n": n})
            return result.all() if result.returns_rows else None

        async with engine.connect() as connection:
            yield Driver(run, connection.begin)
        await engine.dispose()


drivers = pytest.mark.parametrize("name", ["psycopg", "asyncpg", "sa+asyncpg", "sa+psycopg"])
modes = pytest.mark.parametrize("autocommit", [False, True], ids=["transaction", "autocommit"])


@drivers
@modes
def test_a_cached_statement_gets_each_requests_own_deadline(proxy, name, autocommit):
    async def main():
        async with connect(name, proxy, autocommit) as driver:

            async def sleep(seconds):
                async with driver.transaction():
                    return await driver.run("SELECT 1 FROM pg_sleep(?)", seconds)

            for _ in range(7):
                await sleep(0.0)
            for seconds in (0.1, 0.03, -1):  # a round timeout, an odd one, and none left
                with stopped(seconds):
                    await sleep(20.0)
            with deadline_after(30):
                assert len(await sleep(0.0)) == 1
            with stopped(0.1):  # the second transaction of a request
                with contextlib.suppress(Exception):
                    await sleep(0.0)
                await sleep(20.0)
            assert len(await sleep(0.0)) == 1

    asyncio.run(main())


@drivers
@modes
def test_requests_leave_a_constant_number_of_prepared_statements(proxy, postgres, name, autocommit):
    # One full-size run shows it; any growth would show in the shorter ones too.
    requests = 10_000 if (name, autocommit, postgres.major) == ("asyncpg", True, 18) else 60

    async def main():
        async with connect(name, proxy, autocommit) as driver:
            for n in range(requests):
                with deadline_after(17.3 if n % 50 == 0 else 30, route="r", request_id=f"r{n}"):
                    async with driver.transaction():
                        assert (await driver.run("SELECT 7 + CAST(? AS int8)", 1000))[0][0] == 1007
            return await driver.run(PREPARED)

    prepared = [tuple(row) for row in asyncio.run(main())]
    assert not [sql for sql, _ in prepared if "deadline=" in sql and "pg_prepared" not in sql]
    (runs,) = [runs for sql, runs in prepared if "7 +" in sql]
    assert runs > requests * 0.8


@drivers
def test_a_deadline_first_seen_in_a_savepoint_outlives_its_rollback(proxy, name):
    async def main():
        async with connect(name, proxy, autocommit=False) as driver:
            with pytest.raises(Exception, match="statement timeout"):
                async with driver.transaction():
                    await driver.run("SAVEPOINT s")
                    with deadline_after(0.06):
                        await driver.run("SELECT 1")
                        await driver.run("ROLLBACK TO s")
                        await driver.run(SLOW)

    asyncio.run(main())


@drivers
@pytest.mark.parametrize("through", ["proxy", "postgres"])
def test_results_do_not_change(request, proxy, name, through):
    server = request.getfixturevalue(through)

    async def main():
        async with connect(name, server, autocommit=False) as driver:
            with deadline_after(30, route="%s :a ? */"):
                async with driver.transaction():
                    await driver.run("SET TRANSACTION ISOLATION LEVEL SERIALIZABLE")
                    assert (await driver.run("SHOW transaction_isolation"))[0][0] == "serializable"
                    await driver.run("SAVEPOINT s")
                    with pytest.raises(Exception, match="division by zero"):
                        await driver.run("SELECT 1 / 0")
                    with deadline_after(29):
                        await driver.run("ROLLBACK TO s")
        async with connect(name, server, autocommit=True) as driver:
            with deadline_after(30):
                await driver.run("VACUUM pg_am")

    asyncio.run(main())


@drivers
@modes
def test_a_planner_hint_stays_first(proxy, name, autocommit):
    hint = "/*+ SeqScan(t) */"

    async def main():
        async with connect(name, proxy, autocommit) as driver:
            for seconds in (30, 17.3):  # a round timeout, and an odd one
                with deadline_after(seconds):
                    async with driver.transaction():
                        rows = await driver.run(f"{hint} SELECT current_query()")
                assert rows[0][0].startswith(hint)
            with stopped():
                async with driver.transaction():
                    await driver.run(f"{hint} {SLOW}")

    asyncio.run(main())


@drivers
@modes
def test_the_proxy_logs_the_trace_that_the_service_started(proxy, wait_until, name, autocommit):
    async def main():
        async with connect(name, proxy, autocommit) as driver:
            # The span starts inside the block, and the timeout is one that could be cached.
            with stopped(0.1), TracerProvider().get_tracer("t").start_as_current_span("s") as span:
                async with driver.transaction():
                    await driver.run(SLOW)
        return f"{span.get_span_context().trace_id:032x}"

    trace = asyncio.run(main())
    (line, *_) = wait_until(lambda: [line for line in proxy.log().splitlines() if trace in line])
    assert json.loads(line)["trace_id"] == trace


@pytest.mark.parametrize("flags", ["00", "01"])
def test_a_callers_sampled_trace_bypasses_the_cache_too(proxy, flags):
    traceparent = f"00-{'a' * 32}-{'b' * 16}-{flags}"
    with proxy.connect() as connection, deadline_after(math.inf, traceparent=traceparent):
        (query,) = connection.execute("SELECT current_query()", prepare=True).fetchone()
    assert (traceparent in query) == (flags == "01")


@pytest.mark.parametrize("autocommit", [False, True])
def test_psycopg_pipelines_cursors_and_copy(proxy, autocommit):
    def pipeline():
        with connection.pipeline():
            connection.execute(SLOW, prepare=True)

    def copy():
        with connection.cursor().copy(f"COPY ({SLOW}) TO STDOUT") as rows:
            list(rows)

    def server_cursor():
        with connection.transaction(), connection.cursor("c") as cursor:
            cursor.execute(SLOW).fetchall()

    with proxy.connect(autocommit=autocommit) as connection:
        for work in (
            pipeline,
            copy,
            server_cursor,
            lambda: list(connection.cursor().stream(SLOW)),
            lambda: psycopg.ClientCursor(connection).execute(SLOW),
            lambda: connection.cursor().executemany("SELECT pg_sleep(%s)", [[0.02]] * 200),
        ):
            with stopped():
                work()
            connection.rollback()
        with connection.transaction(force_rollback=True), connection.cursor("early") as cursor:
            cursor.execute(SLOW)
            with stopped():
                cursor.fetchone()


def test_asyncpg_prepare_cursors_batches_and_copy(proxy):
    async def main():
        connection = await asyncpg.connect(proxy.url())
        with deadline_after(30):
            statement = await connection.prepare(SLOW)
        assert statement.get_query() == SLOW
        with stopped():
            async with connection.transaction():
                await statement.fetch()
        with stopped():
            async with connection.transaction():
                await (await connection.cursor(SLOW)).fetch(1)
        with stopped(0.1):
            await connection.executemany("SELECT pg_sleep($1)", [[0.02]] * 200)
        with stopped():
            await connection.copy_from_query(SLOW, output=lambda _: asyncio.sleep(0))
        await connection.close()

    asyncio.run(main())


def test_asyncpg_copies_into_a_table_in_autocommit(proxy, postgres, database):
    postgres.sql("CREATE TABLE t (n float8 CHECK (pg_sleep(n) IS NOT NULL))", database=database)

    async def main():
        connection = await asyncpg.connect(proxy.url(database=database))
        with stopped(0.1):
            await connection.copy_records_to_table("t", records=[[20]], where="true -- all")
        with stopped():
            await connection.copy_to_table("t", source=io.BytesIO(b"20"))
        with postgres.connect(database=database) as holder, holder.transaction():
            holder.execute("LOCK t")
            with stopped():  # as asyncpg asks for the columns
                await connection.copy_records_to_table(
                    "t", records=[[0]], columns=["n"], timeout=20
                )
        for _ in range(5):
            with deadline_after(17.3):
                status = await connection.copy_records_to_table(
                    "t", records=[[0], [-1]], where="n = 0"
                )
        assert status == "COPY 1"
        assert await connection.fetchval("SELECT count(*) FROM t") == 5
        assert len(await connection.fetch(PREPARED)) <= 3
        await connection.close()

    asyncio.run(main())


def test_asyncpg_warns_of_a_prepared_statement_that_no_deadline_reaches(proxy, caplog):
    async def main():
        warn_once.cache_clear()
        async with connect("sa+asyncpg", proxy, autocommit=True) as driver:
            for seconds in (30, 17.3):
                with deadline_after(seconds):
                    await driver.run("SELECT 1")
        connection = await asyncpg.connect(proxy.url())
        statement = await connection.prepare("SELECT 1")
        await statement.fetch()
        with deadline_after(30):
            async with connection.transaction():
                await statement.fetch()
            assert not caplog.messages
            assert [await statement.fetchval() for _ in range(2)] == [1, 1]
        await connection.close()

    asyncio.run(main())
    (warning,) = caplog.messages
    assert "asyncpg's prepare()" in warning


def test_pools_connect_check_and_reset_after_the_deadline(proxy):
    async def chore(connection):
        await connection.execute("SELECT 1")

    async def main():
        chores = accepted(asyncpg.create_pool, init=chore, setup=chore, reset=chore)
        with deadline_after(-1):
            pool = await asyncpg.create_pool(proxy.url(), min_size=1, max_size=1, **chores)
        pid = await pool.fetchval("SELECT pg_backend_pid()")
        with stopped():
            await pool.execute(SLOW)
        assert await pool.fetchval("SELECT pg_backend_pid()") == pid
        await pool.close()

        chores = accepted(
            psycopg_pool.AsyncConnectionPool, configure=chore, check=chore, reset=chore
        )
        pool = psycopg_pool.AsyncConnectionPool(
            proxy.url(), min_size=1, open=False, kwargs={"autocommit": True}, **chores
        )
        with deadline_after(-1):
            await pool.open(wait=True, timeout=10)
        with stopped(-1):
            async with pool.connection() as first:
                await first.execute(SLOW)
        async with pool.connection() as second:
            assert second is first
        await pool.close()

    asyncio.run(main())


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sync_sqlalchemy(proxy, driver):
    engine = create_engine(sqlalchemy_url(proxy, driver), pool_pre_ping=True)
    sqlalchemy_hook.install(engine)
    sqlalchemy_hook.install(engine)
    with deadline_after(-1):
        engine.connect().close()
        engine.connect().close()
    with engine.connect() as connection, stopped():
        connection.execute(text(SLOW))
    with engine.connect() as connection, deadline_after(30):
        assert connection.scalar(text("SELECT current_query()")).count("deadline=") == 1
    engine.dispose()


@pytest.mark.parametrize("name", ["psycopg", "asyncpg"])
def test_new_spans_of_one_trace_are_not_announced(proxy, name):
    tracer = TracerProvider().get_tracer("t")

    async def main():
        async with connect(name, proxy, autocommit=False) as driver:
            with deadline_after(30), tracer.start_as_current_span("request"):
                async with driver.transaction():
                    seen = set(announced.values())
                    with tracer.start_as_current_span("statement"):
                        await driver.run("SELECT 1")
                    assert seen and set(announced.values()) <= seen

    asyncio.run(main())


def test_sqlalchemy_refuses_another_database():
    with pytest.raises(ValueError, match="not one for sqlite"):
        sqlalchemy_hook.install(create_engine("sqlite://"))


DJANGO = """
import sys, threading
_, host, port, password, absent = sys.argv
sys.modules[absent] = None
from django.conf import settings
from django.db import connections
from pgdeadline.app import deadline_after
from pgdeadline.app.django import db

pg = dict(ENGINE="django.db.backends.postgresql", NAME="postgres", USER="postgres",
          HOST=host, PORT=port, PASSWORD=password, TIME_ZONE="Asia/Tokyo")
settings.configure(DATABASES={"default": pg, "other": dict(pg)}, USE_TZ=True)
connections["default"].ensure_connection()
db.install()
db.install()

def request(alias):
    with deadline_after(-1):
        cursor = connections[alias].cursor()
    with deadline_after(30):
        cursor.execute("SELECT current_query(), current_setting('timezone')")
        query, zone = cursor.fetchone()
    for run, what in (cursor.execute, "SELECT pg_sleep(%s)"), (cursor.callproc, "pg_sleep"):
        try:
            with deadline_after(0.03):
                run(what, [20])
        except Exception as error:
            print(query.count("deadline="), zone, type(error.__cause__).__name__)

request("default")
threading.Thread(target=request, args=["other"]).start()
"""


@pytest.mark.parametrize("absent", ["psycopg", "psycopg2"])
def test_django_hooks_every_alias_and_thread(proxy, postgres, absent):
    lines = run_script(DJANGO, proxy.host, proxy.port, postgres.password, absent)
    assert lines == ["1 Asia/Tokyo QueryCanceled"] * 4


DJANGO_COPY = r"""
import io, sys
sys.modules["psycopg"] = None
from django.conf import settings
from django.db import connection
from pgdeadline.app import deadline_after, no_deadline

_, host, port, password = sys.argv
settings.configure(DATABASES={"default": dict(ENGINE="django.db.backends.postgresql",
    NAME="postgres", USER="postgres", HOST=host, PORT=port, PASSWORD=password)})
connection.cursor().execute('''CREATE TEMP TABLE "T.""%s" (a text, "B é" text);
    CREATE TEMP TABLE slow (n float8 CHECK (pg_sleep(n) IS NOT NULL))''')
ODD = 'T."%s'

def round_trips(cursor):
    cursor.execute('TRUNCATE "T.""%s"')
    out, sent = io.StringIO(), []
    for copy in (
        lambda: cursor.copy_from(io.StringIO("1\t\\N\n"), ODD),
        lambda: cursor.copy_from(io.StringIO("é'%\n"), ODD, "'", "%", 2, iter(["B é", b"a"])),
        lambda: cursor.copy_to(out, ODD),
        lambda: cursor.copy_to(file=out, table=ODD, sep=",", null="", columns=["B é"]),
        lambda: cursor.copy_expert(sql="COPY (SELECT '%') TO STDOUT", file=out),
    ):
        sent.append((copy(), cursor.rowcount))
    return out.getvalue(), sent

for connection.force_debug_cursor in (False, True):
    cursor = connection.cursor()
    with no_deadline():
        expected = round_trips(cursor)
    with deadline_after(30):
        assert round_trips(cursor) == expected
    for seconds, copy in (
        (0.03, lambda: cursor.copy_expert("COPY (SELECT pg_sleep(20)) TO STDOUT", io.StringIO())),
        (0.03, lambda: cursor.copy_from(io.StringIO("20"), "slow")),
        (-1, lambda: cursor.copy_to(io.StringIO(), "slow")),
    ):
        try:
            with deadline_after(seconds):
                copy()
        except Exception as error:
            print(type(error).__name__)
"""


def test_django_copies_with_psycopg2(proxy, postgres):
    lines = run_script(DJANGO_COPY, proxy.host, proxy.port, postgres.password)
    assert lines == ["QueryCanceled"] * 6


TRACED = """
import sys, psycopg, sqlalchemy
from opentelemetry import trace
from opentelemetry.instrumentation.psycopg import PsycopgInstrumentor
from opentelemetry.instrumentation.sqlalchemy import SQLAlchemyInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from pgdeadline.app import deadline_after, psycopg as psycopg_hook, sqlalchemy as sqlalchemy_hook

trace.set_tracer_provider(TracerProvider())
engine = sqlalchemy.create_engine(sys.argv[2])
sqlalchemy_hook.install(engine)
psycopg_hook.install()
options = dict(enable_commenter=True, skip_dep_check=True)
SQLAlchemyInstrumentor().instrument(engine=engine, **options)
PsycopgInstrumentor().instrument(**options)
for run in psycopg.connect(sys.argv[1]).cursor().execute, engine.connect().exec_driver_sql:
    with deadline_after(30):
        print(run("SELECT current_query()").fetchone()[0])
    try:
        with deadline_after(0.03):
            run("SELECT pg_sleep(20)")
    except Exception as error:
        print("statement timeout" in str(error))
"""


def test_beside_opentelemetry(proxy):
    lines = run_script(TRACED, proxy.url(), sqlalchemy_url(proxy, "psycopg2"))
    assert lines[1::2] == ["True", "True"]
    for query in lines[::2]:
        assert query.startswith("/*deadline=") and "traceparent='00-" in query
