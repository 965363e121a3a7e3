"""A login gives the same result whether its bytes come whole or one by one."""

import pytest

from pgdeadline.session.login import (
    MAX_LOGIN_MESSAGE,
    MAX_STARTUP,
    Login,
    Startup,
    take_first_packet,
)
from pgdeadline.wire.framing import Inbox, ProtocolError
from tests.support import wire

STARTUP = wire.startup(user="app")
ASK, PASSWORD = wire.message("R", (3).to_bytes(4)), wire.message("p", b"secret\0")
WELCOME = wire.AUTHENTICATION_OK + wire.message("K", b"pid.key.") + wire.ready()


@pytest.fixture(params=[1, 1 << 20], ids=["byte by byte", "whole"])
def pieces(request):
    return lambda data: [data[at : at + request.param] for at in range(0, len(data), request.param)]


def converse(pieces, *turns):
    login = Login(Startup.read(STARTUP), client_tls=False, may_skip_password=False)
    inboxes = {"client": Inbox(), "server": Inbox()}
    for speaker, data in turns:
        for piece in pieces(data):
            inboxes[speaker].add(piece)
            login.step(inboxes["client"], inboxes["server"])
    return login, inboxes["client"].take_all()


def test_the_first_packet_is_taken_once_it_is_whole(pieces):
    inbox, taken = Inbox(), []
    for piece in pieces(STARTUP + b"Q"):
        inbox.add(piece)
        taken.append(take_first_packet(inbox))
    assert list(filter(None, taken)) == [(wire.V3_0, STARTUP)]
    assert inbox.take_all() == b"Q"


def test_a_long_first_packet_is_refused_from_its_length():
    inbox = Inbox()
    inbox.add((MAX_STARTUP + 5).to_bytes(4))
    with pytest.raises(ProtocolError, match=str(MAX_STARTUP)):
        take_first_packet(inbox)


def test_a_password_goes_through_and_a_query_sent_ahead_waits(pieces):
    query = wire.query("SELECT 1")
    login, left = converse(
        pieces, ("server", ASK), ("client", PASSWORD + query), ("server", WELCOME)
    )
    assert (login.ready, login.key, left) == (True, b"pid.key.", query)
    assert (login.to_server, b"".join(login.to_client)) == ([STARTUP, PASSWORD], ASK + WELCOME)


def test_a_login_without_a_password_is_refused(pieces):
    login, _ = converse(pieces, ("server", WELCOME))
    assert (login.ready, login.refused, len(login.to_client)) == (False, b"28000", 1)


def test_a_long_password_is_refused_from_its_header(pieces):
    with pytest.raises(ProtocolError, match="limit"):
        converse(pieces, ("server", ASK), ("client", b"p" + MAX_LOGIN_MESSAGE.to_bytes(4)))
