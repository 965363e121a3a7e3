"""Observe and off change no byte and cancel nothing; a route can be enforced on its own."""

import contextlib
import socket
import threading

import pytest

from tests.e2e.helpers import SLEEP, assert_timed_out, deadline_in, timeout
from tests.e2e.tenants import proxy_with_tenants, rehearse
from tests.e2e.test_same_random import MARKER, flights, play
from tests.session.model import take_messages
from tests.support import wire
from tests.support.link import Link
from tests.support.wait import wait_until
from tests.support.wire import FLUSH, SYNC, TERMINATE

STRICT = """
    [budget]
    default = "10ms"
    max = "20ms"
    transaction = "30ms"
    idle_in_transaction = "10ms"
    tag_application_name = true
    [limits]
    idle_session = "10ms"
    max_lifetime = "10ms"
"""
TENANTS = {
    "observe": 'mode = "observe"' + STRICT,
    "off": 'mode = "off"' + STRICT,
    "rollout": """
        mode = "observe"
        [budget]
        default = "50ms"
        [routes.live]
        mode = "enforce"
    """,
}
NAP = "SELECT pg_sleep(0.1)"
ROWS = wire.copy_data("line\n") + wire.COPY_DONE
non_enforcing_modes = pytest.mark.parametrize("mode", ["observe", "off"])


class Tap(Link):
    """Also keeps in `received` what the latest session has sent to the server."""

    def _serve(self, near):
        inner, outer = socket.socketpair()
        self._sockets += (inner, outer)
        self.received = received = bytearray()
        threading.Thread(target=_record, args=[near, outer, received], daemon=True).start()
        threading.Thread(target=_record, args=[outer, near, bytearray()], daemon=True).start()
        super()._serve(inner)


def _record(source, target, record):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            record += data
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)


@pytest.fixture(scope="module")
def tap(postgres):
    with Tap(postgres) as tap:
        yield tap


@pytest.fixture(scope="module")
def proxy(postgres, tap, tmp_path_factory):
    with proxy_with_tenants(postgres, tap, tmp_path_factory.mktemp("policies"), TENANTS) as proxy:
        yield proxy


@pytest.fixture
def tenant(proxied, tap):
    def log_in(name):
        client = proxied(user=f"as_{name}")
        tap.received.clear()
        tap.cancels.clear()
        return client

    return log_in


@non_enforcing_modes
def test_nothing_is_stopped_or_changed(tenant, tap, shop, mode):
    client = tenant(mode)
    script = [
        wire.query(NAP),
        wire.extended(timeout("0ms") + NAP) + SYNC,
        wire.query("/*timeout='30',route='cart'*/ SELECT 1"),
        wire.query(deadline_in(-1) + "BEGIN"),
        wire.extended("INSERT INTO items VALUES (4, 'four')") + wire.extended("SELECT 1") + SYNC,
        wire.extended("PREPARE p AS SELECT 1") + wire.extended("DEALLOCATE p") + SYNC,
        wire.extended("SELECT 1") + wire.extended("SELECT 1" + " " * 20_000) + SYNC,
        wire.extended("COPY sink FROM STDIN") + ROWS + wire.extended("SELECT 1") + SYNC,
        wire.extended("SELECT 1") + wire.extended("COMMIT") + SYNC,
    ]
    for flight in script:
        replies = client.ask(flight)
        assert (replies.errors, replies.notices, replies.of("S")) == ([], [], [])
        assert client.is_silent(0.03)
    client.send(TERMINATE)
    assert client.until_closed() == []
    shop.wait_for_exit(client.pid)
    assert tap.received == b"".join(script) + TERMINATE
    assert (tap.cancels, shop.added()) == ([], [4])


@non_enforcing_modes
@pytest.mark.parametrize("seed", range(2))
def test_a_random_conversation_arrives_as_it_was_sent(tenant, tap, shop, direct, mode, seed):
    # Should a COPY fail, the proxy drops its data, and has to ask how far the server has read.
    script = rehearse(direct, (each for each in flights(seed, 100) if b"FROM STDIN" not in each))
    shop.restore()
    client = tenant(mode)
    for flight in script:
        play(client, flight)
        assert take_messages(tap.received) == take_messages(bytearray(flight + MARKER))
    assert len(script) > 10


@non_enforcing_modes
@pytest.mark.parametrize("last_message", [b"", TERMINATE])
def test_a_client_that_leaves_is_not_cancelled(tenant, tap, shop, mode, last_message):
    client = tenant(mode)
    client.send(wire.query("INSERT INTO items SELECT 4, pg_sleep(0.35)") + last_message)
    client.close()
    shop.wait_for_exit(client.pid)
    assert (tap.cancels, shop.added()) == ([], [4])


@pytest.mark.parametrize(("mode", "counted"), [("observe", 2), ("off", 0)])
def test_observing_counts_what_would_have_been_stopped(tenant, proxy, mode, counted):
    client = tenant(mode)
    client.run("/*route='slow'*/" + NAP)
    client.run("/*route='slow',timeout='0ms'*/ SELECT 1")
    client.run("/*route='slow'*/ RESET ALL")
    metrics, labels = proxy.metrics(), {"tenant": mode, "route": "slow"}
    assert metrics.total("pgdeadline_would_stop_total", **labels) == counted
    assert metrics.total("pgdeadline_statements_total", outcome="timeout", **labels) == 0


def test_an_enforcing_route_leaves_its_neighbours_alone(tenant, send):
    client = tenant("rollout")
    assert_timed_out(send(client, "/*route='live'*/" + SLEEP))
    assert not send(client, NAP).errors
    flight = b"".join(wire.extended(sql) + SYNC for sql in (NAP, "/*route='live'*/" + SLEEP, NAP))
    assert client.ask(flight, count=3).kinds == "12TDCZ12TEZ12TDCZ"


def test_another_route_does_not_lift_an_enforced_deadline(tenant, send):
    client = tenant("rollout")
    client.run("/*route='live',timeout='500ms'*/ BEGIN")
    assert not send(client, "/*route='watched'*/" + NAP).errors
    assert_timed_out(send(client, SLEEP), "E")


def test_an_enforcing_route_is_cancelled_when_its_client_leaves(tenant, shop):
    client = tenant("rollout")
    client.send(wire.extended("/*route='live',timeout='1min'*/" + SLEEP) + FLUSH)
    shop.wait_for_sleep(client.pid)
    client.close()
    shop.wait_for_exit(client.pid)
    assert wait_until(lambda: not shop.postgres.running(SLEEP))
