"""A request ends at its deadline wherever it waits: in the proxy's queue, or for a pool."""

import asyncio
import contextlib
import time

import asyncpg
import psycopg
import psycopg_pool
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.util import greenlet_spawn

from pgdeadline.app import current_deadline, deadline_after
from pgdeadline.app.errors import TIMED_OUT, answer_for
from tests.app.helpers import on_one_version, proxy_with, run_script, sqlalchemy_url

pytestmark = on_one_version

PID = "SELECT pg_backend_pid()"


@pytest.fixture(scope="module")
def proxy(postgres, tmp_path_factory):
    policy = '[limits]\nconcurrency = 1\nqueue_timeout = "20s"'
    with proxy_with(policy, postgres, tmp_path_factory) as proxy:
        yield proxy


@contextlib.contextmanager
def gives_up():
    start = time.monotonic()
    with pytest.raises(Exception) as raised, deadline_after(0.05):
        yield
    assert answer_for(raised.value) is TIMED_OUT, raised.value
    assert time.monotonic() - start < 10


@contextlib.contextmanager
def no_slot(proxy):
    with proxy.connect() as holder, holder.transaction():
        holder.execute("SELECT 1")
        with gives_up():
            yield


def test_psycopg_begin(proxy):
    with proxy.connect(autocommit=False) as connection:
        for block in (contextlib.nullcontext, connection.pipeline):
            with no_slot(proxy), block(), connection.transaction():
                connection.execute("SELECT 1")
        with no_slot(proxy):
            connection.execute("SELECT 1")
        with deadline_after(-1), connection.transaction():  # where there is room, BEGIN works
            pass
        with connection.transaction():
            connection.execute("SELECT 1")
        assert connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE


def test_psycopg_pools(proxy):
    with psycopg_pool.ConnectionPool(proxy.url(), min_size=1, open=True) as pool, pool.connection():
        with gives_up():
            pool.getconn()
        with deadline_after(30), pytest.raises(psycopg_pool.PoolTimeout) as raised:
            pool.getconn(timeout=0.01)
        assert answer_for(raised.value) is None  # that was not the deadline's doing

    async def main():
        pool = psycopg_pool.AsyncConnectionPool(proxy.url(), min_size=1, open=False)
        async with pool, pool.connection():
            with gives_up():
                await pool.getconn()

    asyncio.run(main())


def test_asyncpg(proxy):
    async def init(connection):
        await connection.execute("SELECT 1")

    async def main():
        async with asyncpg.create_pool(proxy.url(), min_size=0, max_size=1, init=init) as pool:
            with no_slot(proxy):
                await pool.acquire()
            async with pool.acquire() as connection:
                with gives_up():
                    await pool.acquire()
                with no_slot(proxy):
                    async with connection.transaction():
                        pass
                async with connection.transaction():
                    assert connection.is_in_transaction()
            assert await pool.fetchval("SELECT 1") == 1

    asyncio.run(main())


def test_a_listener_does_not_keep_the_deadline_of_the_request_that_connected(proxy):
    async def main():
        heard = asyncio.Queue()
        with deadline_after(30):
            connection = await asyncpg.connect(proxy.url())
        await connection.add_listener("news", lambda *_: heard.put_nowait(current_deadline()))
        await connection.execute("NOTIFY news")
        assert await heard.get() is None
        await connection.close()

    asyncio.run(main())


def test_sqlalchemy(proxy):
    options = {"pool_size": 1, "max_overflow": 0, "pool_pre_ping": True}

    def use(engine):
        with no_slot(proxy):
            engine.connect()
        with engine.connect() as connection:
            pid = connection.scalar(text(PID))
            with gives_up():
                engine.connect()
        with no_slot(proxy), engine.connect() as connection:
            connection.execute(text(PID))
        with engine.connect() as connection:
            assert connection.scalar(text(PID)) == pid
        engine.dispose()

    use(create_engine(sqlalchemy_url(proxy, "psycopg"), **options))
    engine = create_async_engine(sqlalchemy_url(proxy, "asyncpg"), **options)
    asyncio.run(greenlet_spawn(use, engine.sync_engine))


def test_sqlalchemy_pings_with_psycopg2(proxy):
    url = sqlalchemy_url(proxy, "psycopg2")
    engine = create_engine(url, pool_pre_ping=True, isolation_level="AUTOCOMMIT")
    with engine.connect() as connection:
        pid = connection.scalar(text(PID))
    with no_slot(proxy), engine.connect() as connection:
        connection.execute(text(PID))
    with engine.connect() as connection:
        assert connection.scalar(text(PID)) == pid
    engine.dispose()


DJANGO = """
import sys, time
_, host, port, password, absent = sys.argv
sys.modules[absent] = None
import django
from django.conf import settings
from django.db import connections, transaction
from django.http import HttpResponse
from django.test import Client
from django.urls import path

pg = dict(ENGINE="django.db.backends.postgresql", NAME="postgres", USER="postgres", HOST=host,
          PORT=port, PASSWORD=password, TIME_ZONE="Asia/Tokyo", CONN_MAX_AGE=None,
          CONN_HEALTH_CHECKS=True)
settings.configure(
    DATABASES={"default": pg, "holder": dict(pg)}, ROOT_URLCONF="__main__", ALLOWED_HOSTS=["*"],
    MIDDLEWARE=["pgdeadline.app.django.middleware.DeadlineMiddleware"], USE_TZ=True,
    PGDEADLINE={"timeout": 30}, SECRET_KEY="test",
)
django.setup()

def view(request):
    with connections["default"].cursor() as cursor:
        cursor.execute("SELECT current_setting('timezone') || ' ' || pg_backend_pid()")
        return HttpResponse(cursor.fetchone()[0])

urlpatterns = [path("", view)]

def get(timeout):
    start = time.monotonic()
    response = Client().get("/", headers={"grpc-timeout": timeout})
    connections["default"].close_if_unusable_or_obsolete()  # the test client leaves it out
    assert time.monotonic() - start < 10
    print(response.content.decode() if response.status_code == 200 else response.status_code)

for _ in ("connecting", "connected"):
    with transaction.atomic("holder"):
        connections["holder"].cursor().execute("SELECT 1")
        get("50m")
    get("30S")
"""


@pytest.mark.parametrize("absent", ["psycopg", "psycopg2"])
def test_django_connects_and_checks(proxy, postgres, absent):
    lines = run_script(DJANGO, proxy.host, proxy.port, postgres.password, absent)
    assert lines[::2] == ["504", "504"]
    assert lines[1].startswith("Asia/Tokyo") and lines[1] == lines[3]
