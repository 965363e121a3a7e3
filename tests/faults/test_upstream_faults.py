"""An upstream that refuses, stays silent, freezes, restarts or waits for a standby."""

import signal
import socket

import pytest

from pgdeadline.cli.scratch.system import free_port
from tests.e2e.helpers import SLEEP, takes, timeout
from tests.faults.helpers import assert_unknown, frozen, refusal, wait_gone, wait_running
from tests.support import wire
from tests.support.proxy import Proxy
from tests.support.wait import wait_until
from tests.support.wire import SYNC, extended, query

WAITING = "SELECT wait_event = 'SyncRep' FROM pg_stat_activity WHERE pid = %s"


@pytest.fixture(scope="module")
def hasty(server):
    with Proxy(server, "--give-up-after", "300ms", "--connect-timeout", "2s") as proxy:
        yield proxy


@pytest.fixture(scope="module")
def own_front(own_server):
    own_server.sql("CREATE TABLE IF NOT EXISTS written (n int)")
    with Proxy(own_server) as proxy:
        yield proxy


def test_an_upstream_that_refuses(start_proxy):
    proxy = start_proxy(f"postgresql://127.0.0.1:{free_port()}")
    with takes(0, 3):
        error = refusal(proxy)
    assert error["C"] == "57P03" and "Connection refused" in error["M"]


def test_an_upstream_that_stalls_at_each_step_of_the_handshake(start_proxy, servers):
    listener = servers.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.settimeout(wire.PATIENCE)
    url = f"postgresql://127.0.0.1:{listener.getsockname()[1]}"
    proxy = start_proxy(url, "--connect-timeout", "300ms", "--login-timeout", "700ms")
    for answer, wait, cause in [
        (b"", 0.3, "timed out"),
        (b"S", 0.3, "timed out"),
        (b"N", 0.7, "login_timeout"),
    ]:
        with takes(wait - 0.01), wire.Client(proxy.host, proxy.port) as client:
            client.send(wire.startup(user="app"))
            with wire.Peer(listener.accept()[0]) as upstream:
                assert upstream.take(8) == wire.SSL_REQUEST
                upstream.send(answer)
                error = client.until_closed().error
                assert error["C"] == "57P03" and cause in error["M"]
                with pytest.raises(EOFError):  # its socket is not left open
                    upstream.take(1 << 20)
    with takes(0.69), wire.Client(proxy.host, proxy.port) as silent:
        assert silent.until_closed().sqlstates == ["57P03"]


@pytest.mark.parametrize("flight", [query, lambda sql: extended(sql) + SYNC], ids=["Q", "PBE"])
def test_a_backend_that_freezes(hasty, server, log_in, flight):
    client, neighbour = log_in(hasty), log_in(hasty)
    with takes(0.6):
        client.send(flight(timeout("300ms") + SLEEP))
        with frozen(client.pid):
            assert neighbour.value("SELECT 1") == "1"
            assert_unknown(client.until_closed())
    wait_gone(server, client.pid)


def test_a_whole_server_that_freezes(own_server, start_proxy, log_in):
    proxy = start_proxy(own_server, "--give-up-after", "300ms", "--connect-timeout", "1s")
    client = log_in(proxy)
    postmaster = int((own_server.folder / "data/postmaster.pid").read_text().split()[0])
    with frozen(postmaster, client.pid):
        with takes(0.4):
            client.send(query(timeout("100ms") + SLEEP))
            assert_unknown(client.until_closed())
        assert refusal(proxy)["C"] == "57P03"
    wait_gone(own_server, client.pid)
    assert log_in(proxy).value("SELECT 1") == "1"


def test_a_backend_that_freezes_before_the_proxys_rollback(hasty, log_in):
    client = log_in(hasty)
    client.run(timeout("300ms") + "BEGIN")
    with frozen(client.pid), takes(0.3):
        assert_unknown(client.until_closed())


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGQUIT], ids=["fast", "immediate"])
def test_a_restart(own_server, own_front, log_in, how):
    busy, idle = log_in(own_front), log_in(own_front)
    busy.send(query(timeout("20s") + SLEEP))
    wait_running(own_server, busy.pid)
    own_server.stop(how)
    try:
        # A fast shutdown says what became of the statement; an immediate one does not.
        assert busy.until_closed().sqlstates == ["57P01" if how == signal.SIGINT else "08007"]
        assert idle.until_closed().sqlstates == (["57P01"] if how == signal.SIGINT else [])
        assert refusal(own_front)["C"] == "57P03"
    finally:
        own_server.start()
    assert log_in(own_front).value("SELECT 1") == "1"


@pytest.mark.parametrize("flight", [query, lambda sql: extended(sql) + SYNC], ids=["Q", "PBE"])
def test_a_write_that_waits_for_a_standby_has_an_unknown_outcome(own_front, log_in, flight):
    client = log_in(own_front, synchronous_commit="on")
    with takes(0.2):
        client.send(flight(timeout("200ms") + "INSERT INTO written VALUES (1)"))
        assert_unknown(client.until_closed())


def test_a_commit_that_waits_for_a_standby_is_never_cancelled(own_server, own_front, log_in):
    client = log_in(own_front, synchronous_commit="on")
    cancels = own_front.metrics().total("pgdeadline_cancels_sent_total")
    client.run(timeout("500ms") + "BEGIN")
    client.run("INSERT INTO written VALUES (2)")
    client.send(query(timeout("10ms") + "COMMIT"))
    wait_until(lambda: own_server.value(WAITING, [client.pid]))
    assert client.is_silent(0.7)
    client.close()
    assert log_in(own_front).run("SELECT pg_sleep(0.2)")
    assert own_server.value(WAITING, [client.pid])
    assert own_front.metrics().total("pgdeadline_cancels_sent_total") == cancels
    own_server.sql("SELECT pg_terminate_backend(%s)", [client.pid])
