"""A malformed packet ends its own connection, and nothing else."""

import contextlib
import struct

import pytest

from tests.e2e.helpers import timeout
from tests.support.wire import (
    SSL_REQUEST,
    SYNC,
    Client,
    execute,
    message,
    parse,
    query,
    startup,
)

OPENINGS = {
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "length-zero": bytes(8),
    "length-negative": b"\xff" * 8,
    "length-huge": struct.pack("!ii", 1 << 30, 0x30000),
    "no-version": message(""),
    "protocol-2": startup(0x20000, user="app"),
    "protocol-9": startup(0x90000, user="app"),
    "no-terminator": message("", struct.pack("!i", 0x30000) + b"user\0app"),
    "no-user": startup(database="app"),
    "short-cancel": message("", struct.pack("!i", 80877102)),
}

FRAMES = {
    "unknown-type": message("!", b"what"),
    "length-too-small": b"Q" + struct.pack("!i", 3),
    "length-negative": b"Q" + struct.pack("!i", -1),
    "length-huge": b"Q" + struct.pack("!i", 0x7FFFFFFF),
    "huge-sync": b"S" + struct.pack("!i", 1 << 29),
    "password-after-login": message("p", b"secret\0"),
}

TAG = timeout("1min").encode()
BODIES = {
    "query-without-terminator": message("Q", TAG + b"SELECT 1"),
    "query-with-inner-zero": message("Q", TAG + b"SELECT 1\0SELECT 2\0"),
    "query-without-body": message("Q"),
    "parse-cut-short": message("P", b"name") + SYNC,
    "bind-cut-short": parse(TAG + b"SELECT 1") + message("B", b"\0") + execute() + SYNC,
    "execute-without-body": message("E") + SYNC,
    "describe-of-nothing": message("D", b"X\0") + SYNC,
    "close-without-body": message("C") + SYNC,
}


@pytest.fixture(autouse=True)
def bystander(proxied):
    client = proxied()
    yield
    assert client.value(timeout("1min") + "SELECT 1") == "1"


@pytest.mark.parametrize("packet", OPENINGS.values(), ids=OPENINGS)
def test_a_malformed_opening_is_turned_away(proxy, packet):
    with Client(proxy.host, proxy.port) as client:
        client.send(packet)
        with pytest.raises(EOFError):  # after an error, at most
            client.take(1000, timeout=5)


def test_asking_for_tls_without_end_is_turned_away(proxy):
    with Client(proxy.host, proxy.port) as client, pytest.raises((EOFError, ConnectionError)):
        for _ in range(1000):
            client.send(SSL_REQUEST)
            client.take(1)


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_a_malformed_frame_ends_the_session_and_its_transaction(client, shop, frame):
    client.run("BEGIN; INSERT INTO items VALUES (10, 'ten')")
    client.send(frame + query("COMMIT"))
    assert client.until_closed(timeout=5).sqlstates in ([], ["08P01"])
    shop.wait_for_exit(client.pid)
    assert shop.added() == []


@pytest.mark.parametrize("flight", BODIES.values(), ids=BODIES)
def test_a_malformed_body_is_a_protocol_violation(client, flight):
    assert client.ask(flight, until="E").sqlstates == ["08P01"]
    with contextlib.suppress(EOFError):  # the session may end, but it may not hang
        assert client.until().kinds == "Z"
        assert client.value("SELECT 1") == "1"
