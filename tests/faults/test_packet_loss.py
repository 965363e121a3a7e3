"""Peers that vanish without a packet, in private network namespaces."""

from types import SimpleNamespace

import pytest

from tests.e2e.helpers import SLEEP, takes, timeout
from tests.faults.helpers import RiggedProxy, assert_unknown, wait_gone, wait_running
from tests.support import wire
from tests.support.link import Link
from tests.support.network import FAR, NEAR, Network
from tests.support.wire import query

# Shortens the one-minute limit to 4 s, the least that the kernel's whole seconds allow.
SHORT_KEEPALIVE = """
from pgdeadline.net import liveness
liveness.KEEPALIVE_IDLE = liveness.KEEPALIVE_INTERVAL = 1
"""
ROWS = "SELECT repeat('x', 100000) FROM generate_series(1, 400)"


class Visitor(wire.Client):
    def __init__(self, sock, address):
        sock.connect(address)
        wire.Peer.__init__(self, sock)
        self.greeting = wire.Replies()


@pytest.fixture
def lab(server, servers):
    """A proxy at the near end, with its upstream at either."""
    network = servers.enter_context(Network())

    def build(upstream_end, address, *flags):
        listener = network.socket(upstream_end)
        listener.bind((address, 0))
        listener.listen()
        link = servers.enter_context(Link(server, listener))
        flags = ("--listen", f"{NEAR}:0", "--metrics", "off", *flags)
        proxy = RiggedProxy(link, *flags, prelude=SHORT_KEEPALIVE, prefix=network.near)
        servers.enter_context(proxy)

        def visit(end):
            client = servers.enter_context(Visitor(network.socket(end), (NEAR, proxy.port)))
            return client.login("postgres", server.password)

        return visit

    return SimpleNamespace(network=network, build=build)


def test_an_upstream_that_loses_every_packet(lab, server):
    near = lab.network.near
    visit = lab.build(lab.network.far, FAR, "--give-up-after", "300ms", "--connect-timeout", "1s")
    timed, committing, waiting, idle = (visit(near) for _ in range(4))
    committing.run("BEGIN")
    waiting.send(query(SLEEP))
    wait_running(server, waiting.pid)
    lab.network.cut()
    with takes(2, 15):
        committing.send(query("COMMIT"))  # unacknowledged, so keepalive does not run
        with takes(0.4, 2.9):
            timed.send(query(timeout("100ms") + SLEEP))
            assert_unknown(timed.until_closed())
        with pytest.raises(wire.Refused, match="57P03"):
            visit(near)
        assert_unknown(committing.until_closed())
        assert_unknown(waiting.until_closed())
        assert idle.until_closed() == []
    server.sql("SELECT pg_terminate_backend(%s)", [waiting.pid])


def test_clients_that_vanish_are_dropped_and_one_that_only_stops_reading_is_not(lab, server):
    visit = lab.build(lab.network.near, "127.0.0.1")
    slow = visit(lab.network.near)
    slow.send(query(ROWS))
    idle, waiting, listening = vanishing = [visit(lab.network.far) for _ in range(3)]
    idle.run("BEGIN")
    listening.run("LISTEN vanished")
    waiting.send(query(SLEEP))
    wait_running(server, waiting.pid)
    lab.network.cut()
    with takes(2, 15):
        server.sql("NOTIFY vanished")  # unacknowledged, so keepalive does not run
        for client in vanishing:
            wait_gone(server, client.pid, 15)
    assert slow.until().commands == ["SELECT 400"]
