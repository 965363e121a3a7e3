"""Django, SQLAlchemy, psycopg and asyncpg, each with its own transaction blocks."""

import asyncio
import contextlib
import functools

import asyncpg
import django
import pytest
import sqlalchemy
from django.conf import settings
from django.db import connections, models, transaction
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from tests.e2e.helpers import SLEEP, deadline_in, timeout

TABLE = "CREATE TEMP TABLE items (id int PRIMARY KEY, name text)"
NAME = "é /*timeout='0ms'*/"

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.postgresql"}})
django.setup()


class DjangoItem(models.Model):
    id = models.IntegerField(primary_key=True)
    name = models.TextField()

    class Meta:
        app_label = "shop"
        db_table = "items"


class Base(orm.DeclarativeBase):
    pass


class Item(Base):
    __tablename__ = "items"
    id: orm.Mapped[int] = orm.mapped_column(primary_key=True)
    name: orm.Mapped[str]


class Driver:
    """One connection. `atomic` nests, `add` and `items` use the ORM if there is one, and `tag`
    goes in front of their SQL."""

    tag = ""

    def add(self, key):
        name = NAME.replace("'", "''")
        self.sql(f"{self.tag}INSERT INTO items VALUES ({key}, '{name}')")

    def items(self):
        return self.sql(self.tag + "SELECT * FROM items ORDER BY id")


class Blocking:
    """Drives an asyncio library from a plain test."""

    def start_loop(self, stack):
        self.wait = stack.enter_context(asyncio.Runner()).run

    def call(self, awaitable):
        async def wrapped():
            return await awaitable

        return self.wait(wrapped())

    @contextlib.contextmanager
    def within(self, manager):
        self.call(manager.__aenter__())
        try:
            yield
        except Exception as error:
            if not self.call(manager.__aexit__(type(error), error, error.__traceback__)):
                raise
        else:
            self.call(manager.__aexit__(None, None, None))


class Psycopg(Driver):
    def __init__(self, stack, server, database):
        self.connection = stack.enter_context(server.connect(database=database))
        self.atomic = self.connection.transaction

    def sql(self, text):
        cursor = self.connection.execute(text)
        return cursor.fetchall() if cursor.description else []


class Asyncpg(Driver, Blocking):
    def __init__(self, stack, server, database):
        self.start_loop(stack)
        self.connection = self.call(asyncpg.connect(server.url(database=database)))
        stack.callback(lambda: self.call(self.connection.close()))

    def atomic(self):
        return self.within(self.connection.transaction())

    def sql(self, text):
        return [tuple(row) for row in self.call(self.connection.fetch(text))]


class Django(Driver):
    atomic = staticmethod(transaction.atomic)

    def __init__(self, stack, server, database):
        self.connection = connections["default"]
        login = {"USER": "postgres", "PASSWORD": server.postgres.password, "NAME": database}
        self.connection.settings_dict.update(login, HOST=server.host, PORT=server.port)
        stack.callback(self.connection.close)
        stack.enter_context(
            self.connection.execute_wrapper(lambda run, sql, *rest: run(self.tag + sql, *rest))
        )

    def sql(self, text):
        with self.connection.cursor() as cursor:
            cursor.execute(text)
            return cursor.fetchall() if cursor.description else []

    def add(self, key):
        DjangoItem.objects.create(id=key, name=NAME)

    def items(self):
        return list(DjangoItem.objects.order_by("id").values_list().iterator(chunk_size=2))


class Alchemy(Driver):
    def __init__(self, dialect, stack, server, database):
        url = server.url(database=database).replace("://", f"+{dialect}://", 1)
        self.session = self.open(stack, url)

        @sqlalchemy.event.listens_for(self.session.get_bind(), "before_cursor_execute", retval=True)
        def tag(connection, cursor, sql, parameters, *_):
            return self.tag + sql, parameters

    def open(self, stack, url):
        engine = sqlalchemy.create_engine(url, pool_size=1)
        stack.callback(engine.dispose)
        return stack.enter_context(orm.Session(engine))

    def block(self):
        session = self.session
        return session.begin_nested() if session.in_transaction() else session.begin()

    @contextlib.contextmanager
    def atomic(self):
        with self.block():
            self.run(orm.Session.connection)  # or the savepoint waits for the first statement
            yield

    def run(self, work):
        return work(self.session)

    def execute(self, statement):
        def work(session):
            result = session.connection().execute(statement)
            return [tuple(row) for row in result] if result.returns_rows else []

        with contextlib.nullcontext() if self.session.in_transaction() else self.atomic():
            return self.run(work)

    def sql(self, text):
        return self.execute(sqlalchemy.text(text))

    def add(self, key):
        self.session.add(Item(id=key, name=NAME))
        self.run(orm.Session.flush)

    def items(self):
        return self.execute(sqlalchemy.select(Item).order_by(Item.id))


class AsyncAlchemy(Alchemy, Blocking):
    def open(self, stack, url):
        self.start_loop(stack)
        engine = create_async_engine(url, pool_size=1)
        stack.callback(lambda: self.call(engine.dispose()))
        session = AsyncSession(engine)
        stack.enter_context(self.within(session))
        return session

    def block(self):
        return self.within(super().block())

    def run(self, work):
        return self.call(self.session.run_sync(work))


DRIVERS = {
    "django": Django,
    "psycopg": Psycopg,
    "asyncpg": Asyncpg,
    "sqlalchemy-psycopg": functools.partial(Alchemy, "psycopg"),
    "sqlalchemy-psycopg2": functools.partial(Alchemy, "psycopg2"),
    "sqlalchemy-asyncpg": functools.partial(AsyncAlchemy, "asyncpg"),
}


@pytest.fixture(params=DRIVERS)
def connect(request, scratch):
    @contextlib.contextmanager
    def connect(server):
        with contextlib.ExitStack() as stack:
            app = DRIVERS[request.param](stack, server, scratch)
            app.sql(TABLE)
            yield app

    return connect


@pytest.fixture
def app(connect, proxy):
    with connect(proxy) as app:
        yield app


@pytest.fixture
def expire(app, postgres, wait_until):
    """Sleeps past a deadline, which a SET brings because a busy machine cannot make that fail."""
    ((pid,),) = app.sql("SELECT pg_backend_pid()")

    def expire():
        app.sql(deadline_in(0.01) + "SET LOCAL work_mem = '9MB'")
        state = "SELECT state FROM pg_stat_activity WHERE pid = %s"
        wait_until(lambda: postgres.value(state, [pid]) == "idle")

    return expire


def sqlstate(error):
    """Of the driver's own exception, however the ORM has wrapped it."""
    code = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
    return code or (error.__cause__ and sqlstate(error.__cause__))


def raises(code):
    return pytest.raises(Exception, check=lambda error: sqlstate(error) == code)


def assert_next_transaction_works(app):
    # The table is temporary, so this is still the same backend.
    with app.atomic():
        app.add(2)
    assert app.items() == [(2, NAME)]


def test_ordinary_work_is_as_on_a_direct_connection(connect, postgres, proxy):
    def work(server, tag):
        with connect(server) as app:
            app.tag = tag
            with app.atomic():
                for key in range(8):
                    app.add(key)
                with raises("23505") as duplicate, app.atomic():
                    app.add(8)
                    app.add(1)
                inside = app.items()
            with contextlib.suppress(KeyError), app.atomic():
                app.add(9)
                raise KeyError
            return inside, app.items(), str(duplicate.value)

    for tag in ["", timeout("10min"), deadline_in(600)]:
        assert work(proxy, tag) == work(postgres, tag)


def test_a_budget_stops_the_statement_and_keeps_the_connection(app):
    with raises("57014"):
        app.sql(timeout("50ms") + SLEEP)
    with raises("57014"), app.atomic():
        app.add(1)
        app.sql(timeout("50ms") + SLEEP)
    assert_next_transaction_works(app)


def test_leaving_an_expired_block_raises(app, expire):
    with raises("57014"), app.atomic():
        app.add(1)
        expire()
    assert_next_transaction_works(app)


def test_leaving_an_expired_block_raises_though_an_inner_error_was_caught(app, expire):
    reached_the_end = False
    with raises("57014"), app.atomic():
        app.add(1)
        with raises("57014"), app.atomic(), app.atomic():
            expire()
            app.sql("SELECT 1")
        reached_the_end = True
    assert reached_the_end
    assert_next_transaction_works(app)
