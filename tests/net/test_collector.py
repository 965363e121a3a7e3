"""Collections walk only new objects, and what is frozen is freed all the same."""

import asyncio
import gc
import sys
import weakref
from collections import Counter
from contextlib import asynccontextmanager

import pytest
import uvloop

from pgdeadline.net import collector
from pgdeadline.net.collector import BLOCKS_EACH, Collector
from pgdeadline.net.config import Address, Config, Host, Upstream
from pgdeadline.net.discards import FREED_AT_ONCE, Discards
from pgdeadline.net.flow import Flow
from pgdeadline.net.login_socket import LoginSocket
from pgdeadline.net.server import Proxy, wait_for
from pgdeadline.protocol.prepared import Prepared, PreparedNames
from pgdeadline.session.session import Session
from pgdeadline.sql.statement import Kind, SetLocal, Statement
from tests.support.tls import Pair, TlsClient
from tests.support.wire import SYNC, Client, Refused, parse, query

NAMES = 5000


class Knot:
    def __init__(self):
        self.itself = self


@pytest.fixture(autouse=True)
def _thaw():
    yield
    gc.unfreeze()
    gc.enable()


def count(*kinds):
    """Of the objects that a collection would walk."""
    return Counter(type(each) for each in gc.get_objects() if isinstance(each, kinds))


@asynccontextmanager
async def serving(postgres, sslmode="disable", **settings):
    upstream = Upstream((Host(Address(postgres.host, postgres.port)),), sslmode)
    proxy = Proxy(Config(upstream, Address("127.0.0.1", 0), metrics=None, **settings))
    address = await proxy.start()
    try:
        yield proxy, address
    finally:
        await proxy.stop()


def prepare(client):
    parses = b"".join(parse(f"SELECT 1 /*request_id='{n}'*/", f"s{n}") for n in range(NAMES))
    assert not client.ask(parses + SYNC).errors


def test_what_clients_keep_is_not_walked_again_and_new_cycles_are_freed(postgres):
    async def scenario():
        async with serving(postgres) as (proxy, address):
            with Collector(proxy.holdings).running(), Client(address.host, address.port) as client:
                await asyncio.to_thread(client.login, "postgres", postgres.password)
                idle = proxy.holdings()
                await asyncio.to_thread(prepare, client)
                knot = weakref.ref(Knot())
                while knot() is not None:  # it takes CPU time to draw a collection
                    await asyncio.sleep(0)
                assert not count(Session, Prepared, Statement)
                assert NAMES - idle <= proxy.holdings() - idle <= NAMES

    uvloop.run(scenario())


def say_goodbye(client):
    prepare(client)
    client.send(b"X\0\0\0\4")


def run_out_of_time(client):
    assert client.query("SELECT pg_sleep(20) /*timeout='20ms'*/").sqlstates == ["57014"]


def leave_a_statement(client):
    client.send(query("SELECT pg_sleep(20)"))
    assert client.is_silent(0.05)


def leave_in_a_large_text(client):
    client.send(query(f"SELECT '{'x' * 4_000_000}'")[:2_000_000])
    assert client.is_silent(0.05)


def leave_in_a_large_error(client):
    client.send(query("SELECT repeat('x', 20000000)::int"))
    client.take(1)


def lose_the_server(client):
    client.send(query("SELECT pg_terminate_backend(pg_backend_pid())"))
    client.until_closed()


def break_the_protocol(client):
    client.send(b"?\0\0\0\4")
    client.until_closed()


ENDINGS = [
    say_goodbye,
    run_out_of_time,
    leave_a_statement,
    leave_in_a_large_text,
    leave_in_a_large_error,
    lose_the_server,
    break_the_protocol,
]


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
def test_a_connection_leaves_no_cycle_however_it_ends(postgres, tmp_path, tls):
    pair = Pair(tmp_path)
    settings = {"tls_cert": str(pair.cert), "tls_key": str(pair.key), "auth": "password"}

    def visit(address):
        def connect():
            return TlsClient(address) if tls else Client(address.host, address.port)

        for ending in ENDINGS:
            with connect().login("postgres", postgres.password) as client:
                ending(client)
        with connect() as client, pytest.raises(Refused):
            client.login("postgres", "wrong")
        connect().close()

    async def scenario():
        sslmode = "require" if tls else "disable"
        async with serving(postgres, sslmode, protect="enforce", **settings) as (proxy, address):
            gc.disable()
            gc.freeze()
            await asyncio.to_thread(visit, address)
            parts = (Session, Flow, PreparedNames, LoginSocket)
            await wait_for(lambda: not (proxy.holdings() or count(*parts)), 10)
            assert not count(*parts)

    uvloop.run(scenario())


def test_frozen_cycles_are_freed_once_clients_do_not_explain_the_heap(monkeypatch):
    monkeypatch.setattr(collector, "SPARE_BLOCKS", 0)
    holdings = 0
    auditor = Collector(lambda: holdings)
    knot = Knot()
    gc.freeze()
    knot = weakref.ref(knot)
    auditor.audit()
    assert knot() is not None
    heap = [object() for _ in range(2 * sys.getallocatedblocks())]
    holdings = len(heap) // BLOCKS_EACH
    auditor.audit()
    assert knot() is not None
    holdings = 0
    auditor.audit()
    assert knot() is None


@pytest.mark.parametrize("by_sql", [True, False], ids=["DEALLOCATE ALL", "close"])
def test_many_names_are_freed_a_few_in_each_turn(by_sql):
    async def scenario():
        discards = Discards()
        names = PreparedNames(discards.add)
        many = tuple(b"s%d" % n for n in range(NAMES))
        names.note_sql(Statement(Kind.UTILITY, SetLocal.NEVER, prepares=many), b"", True)
        if by_sql:
            names.note_sql(Statement(Kind.UTILITY, SetLocal.NEVER, deallocates=(b"",)), b"", True)
        else:
            names.forget_all()
        assert names.size() == 0
        for left in range(NAMES, 0, -FREED_AT_ONCE):
            assert discards.size() == left
            await asyncio.sleep(0)
        assert discards.size() == 0

    asyncio.run(scenario())
