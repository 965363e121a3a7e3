"""Disconnects, backpressure and large messages again, with TLS on both legs."""

import contextlib
import ssl
import time

import pytest

from tests.e2e.helpers import SLEEP
from tests.e2e.test_backpressure import (  # noqa: F401
    test_a_budget_frees_a_backend_that_is_blocked_writing,
    test_a_client_that_stops_reading_stalls_the_server,
    test_a_server_that_stops_reading_stalls_copy,
    test_a_stalled_pipeline_is_bounded_and_its_clients_close_is_noticed,
)
from tests.e2e.test_disconnects import (  # noqa: F401
    test_a_client_learns_that_its_idle_backend_was_ended,
    test_a_client_may_vanish_before_the_server_has_read_its_query,
    test_a_vanished_clients_backend_ends,
    test_half_a_copy_is_undone,
    test_work_sent_ahead_of_terminate_is_stopped_after_the_grace,
)
from tests.support.postgres import VERSIONS
from tests.support.proxy import Proxy
from tests.support.tls import Pair, TlsClient
from tests.support.wire import TERMINATE, query


@pytest.fixture(scope="module")
def postgres(shared_postgres):
    return shared_postgres(VERSIONS[-1])


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def proxy(postgres, pair):
    with Proxy(postgres.url(sslmode="require"), *pair.flags, postgres=postgres) as proxy:
        yield proxy


@pytest.fixture
def proxied(proxy, shop, servers):
    return lambda proxy=proxy: servers.enter_context(TlsClient(proxy)).login(**shop.credentials)


def send_close_notify(client):
    with contextlib.suppress(ssl.SSLWantReadError):
        client.socket.unwrap()


def test_close_notify_alone_frees_the_backend(client, shop):
    client.send(query(SLEEP))
    shop.wait_for_sleep(client.pid)
    send_close_notify(client)
    shop.wait_for_exit(client.pid)


@pytest.mark.parametrize("leave", [TlsClient.close, send_close_notify])
def test_work_sent_ahead_of_terminate_commits(proxied, start_proxy, postgres, pair, shop, leave):
    client = proxied(start_proxy(postgres, *pair.flags, "--goodbye-grace", "1min"))
    client.send(query("INSERT INTO items SELECT 11, pg_sleep(0.1)::text") + TERMINATE)
    leave(client)
    shop.wait_for_exit(client.pid)
    assert shop.added() == [11]


def test_a_large_statement_and_its_result_arrive_whole(client):
    text = "0123456789abcdef" * 500_000
    assert client.extended("SELECT $1::text", text).value == text


def test_a_slow_reader_gets_all_that_the_server_sent_before_it_closed(client):
    rows = "SELECT repeat('x', 10000) FROM generate_series(1, 2000)"
    client.send(query(f"{rows}; SELECT pg_terminate_backend(pg_backend_pid())"))
    for _ in range(40):
        time.sleep(0.01)
        client.until("D", count=50)
    assert client.until_closed().sqlstates == ["57P01"]
