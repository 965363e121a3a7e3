"""Clients' own cancel requests, under each protocol version and size of key."""

import pytest

from tests.e2e.helpers import CANCEL_MESSAGE, SLEEP, assert_timed_out, timeout
from tests.support.wire import (
    GSSENC_REQUEST,
    SSL_REQUEST,
    SYNC,
    V3_0,
    V3_2,
    Client,
    cancel_request,
    error_response,
    extended,
    query,
    ready,
    startup,
)

NAP = "DO $$ BEGIN PERFORM pg_sleep(30); END $$"  # only a cancel from the proxy can time this


def assert_cancelled(replies):
    error = replies.error
    assert (error["C"], error["M"], error.get("D")) == ("57014", CANCEL_MESSAGE, None)


@pytest.mark.parametrize("sql", [SLEEP, timeout("1min") + SLEEP, timeout("1min") + NAP])
def test_a_clients_cancel_gives_the_servers_own_error(client, shop, sql):
    for flight in [query(sql), extended(sql) + SYNC]:
        client.send(flight)
        shop.wait_for_sleep(client.pid)
        client.cancel()
        assert_cancelled(client.until())
        assert client.query("SELECT pg_sleep(0.02)").errors == []


@pytest.mark.parametrize("preamble", [SSL_REQUEST, GSSENC_REQUEST], ids=["ssl", "gssenc"])
def test_a_cancel_may_first_ask_for_encryption(client, shop, preamble):
    client.send(query(SLEEP))
    shop.wait_for_sleep(client.pid)
    client.cancel(preamble=preamble)
    assert_cancelled(client.until())


def test_the_client_knows_its_real_backend(client, shop):
    assert client.value("SELECT pg_backend_pid()") == str(client.pid)
    client.send(query(timeout("1min") + SLEEP))
    shop.wait_for_sleep(client.pid)
    shop.observer.run(f"SELECT pg_cancel_backend({client.pid})")
    assert_cancelled(client.until())


def test_a_cancel_while_idle_does_not_hit_the_next_statement(client):
    for _ in range(5):
        client.cancel()
        assert client.query("SELECT pg_sleep(0.02)").errors == []


def test_a_cancel_with_the_wrong_key_does_nothing(client, shop):
    client.send(query("SELECT pg_sleep(0.3)"))
    shop.wait_for_sleep(client.pid)
    with Client(client.host, client.port) as side:
        side.send(cancel_request(client.pid, bytes(byte ^ 1 for byte in client.key)))
        assert side.until_closed() == []
    assert client.until().errors == []


def test_a_cancel_may_land_on_another_proxy(client, shop, start_proxy, postgres):
    other = start_proxy(postgres)
    client.send(query(timeout("1min") + SLEEP))
    shop.wait_for_sleep(client.pid)
    client.cancel(other.host, other.port)
    assert_cancelled(client.until())


@pytest.mark.parametrize("version", [V3_0, V3_2], ids=["3.0", "3.2"])
def test_cancels_work_under_each_protocol_version(proxied, direct, shop, version):
    client, expected = proxied(version=version), direct(version=version)
    assert client.greeting.of("v") == expected.greeting.of("v")
    assert len(client.key) == len(expected.key)
    client.send(query(SLEEP))
    shop.wait_for_sleep(client.pid)
    client.cancel()
    assert_cancelled(client.until())
    assert_timed_out(client.query(timeout("50ms") + NAP))


def scripted_login(server, proxy, key):
    client = Client(proxy.host, proxy.port)
    client.send(startup(V3_2, user="app"))
    backend = server.accept()
    backend.welcome(pid=77, key=key)
    return client.authenticate("app", None), backend


def test_a_256_byte_key_is_used_whole(fake_server, fake_proxy):
    key = bytes(range(256))
    client, backend = scripted_login(fake_server, fake_proxy, key)
    with client:
        assert (client.pid, client.key) == (77, key)
        client.cancel()
        assert fake_server.next_cancel() == (77, key)

        client.send(query(timeout("20ms") + NAP))
        backend.until("Q")
        assert fake_server.next_cancel() == (77, key)
        backend.send(error_response("57014", CANCEL_MESSAGE) + ready())
        assert client.until("E").sqlstates == ["57014"]


def test_a_server_may_send_no_key(fake_server, fake_proxy):
    client, backend = scripted_login(fake_server, fake_proxy, None)
    with client:
        assert client.key is None
        client.send(query("SELECT 1"))
        assert backend.read() == ("Q", b"SELECT 1\0")
        backend.send(error_response("42000", "as scripted") + ready())
        assert client.until().error["M"] == "as scripted"

        # Nothing can cancel this one, so the proxy has to give up on it.
        client.send(query(timeout("20ms") + NAP))
        assert client.until_closed().sqlstates == ["08007"]
