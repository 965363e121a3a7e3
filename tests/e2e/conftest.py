"""Raw connections to the `shop` database, which is as new at the start of each test.

direct(**login), proxied(proxy, **login)   open a connection; `client` is one through the proxy
send(client, sql)                          runs a test once for each way to send a statement
same(conversation), same_anywhere(...)     compare the proxy with a direct connection
"""

import functools
import time

import pytest

from tests.e2e import helpers
from tests.e2e.differential import assert_same
from tests.e2e.shop import Shop
from tests.support.fake_server import FakeServer
from tests.support.wire import connect


@pytest.fixture(scope="session")
def shops(shared_postgres):
    return functools.cache(Shop)


@pytest.fixture
def shop(shops, postgres):
    shop = shops(postgres)
    shop.restore()
    yield shop
    shop.end_sessions()


@pytest.fixture
def observer(shop):
    return shop.observer


@pytest.fixture
def log_in(shop, servers):
    def log_in(server, **login):
        return servers.enter_context(connect(server.host, server.port, **shop.credentials | login))

    return log_in


@pytest.fixture
def direct(log_in, postgres):
    return functools.partial(log_in, postgres)


@pytest.fixture
def proxied(log_in, proxy):
    return lambda proxy=proxy, **login: log_in(proxy, **login)


@pytest.fixture
def client(proxied):
    return proxied()


@pytest.fixture(params=helpers.SENDS)
def send(request):
    return request.param


@pytest.fixture(params=["untagged", "timeout", "deadline"])
def tag(request):
    """Gives SQL a budget that never runs out: a timeout in front, or a deadline behind."""
    before, after = {
        "untagged": (b"", b""),
        "timeout": (b"/* timeout=10min */ ", b""),
        "deadline": (b"", b"\n/*deadline='%d',route='caf%%C3%%A9'*/" % (time.time() + 600)),
    }[request.param]
    return lambda sql: before + (sql.encode() if isinstance(sql, str) else sql) + after


@pytest.fixture
def same(shop, proxy, tag):
    return lambda conversation, **login: assert_same(shop, proxy, conversation, tag, **login)


@pytest.fixture
def same_anywhere(same):
    """Holds the conversation in autocommit, and again in a transaction block."""

    def compare(conversation):
        def in_block(client, tag):
            client.run(tag("BEGIN"))
            conversation(client, tag)
            client.query(tag("COMMIT"))

        same(conversation)
        same(in_block)

    return compare


@pytest.fixture
def fake_server(servers):
    return servers.enter_context(FakeServer())


@pytest.fixture
def fake_proxy(fake_server, start_proxy):
    """A proxy in front of `fake_server`."""
    return start_proxy(f"postgresql://{fake_server.host}:{fake_server.port}")
