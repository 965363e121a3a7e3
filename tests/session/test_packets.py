"""A short answer wakes its client once, though our COMMIT ends later than its Query."""

import pytest

from tests.session.model import take_messages
from tests.session.rig import Rig
from tests.support.wire import Replies, message, query

SQL = "/*timeout='1s'*/ SELECT work(1, 5)"
NOTICE = message("N", b"SNOTICE\0C00000\0Mn\0\0")


def row(*values):
    columns = [len(value).to_bytes(4) + value for value in values]
    return message("D", len(values).to_bytes(2) + b"".join(columns))


def done(tag, status):
    return message("C", tag + b"\0") + message("Z", status)


def kinds(session):
    return Replies(take_messages(bytearray(b"".join(session.take_for_client() or [])))).kinds


def committing(value, ahead=b""):
    """A session whose Query has returned this value."""
    rig = Rig(pid=4242)
    rig.query(SQL)
    session = rig.session
    session.client_data(query(SQL), rig.now)
    assert b"".join(session.take_for_server()).endswith(query("COMMIT"))
    ours = message("C", b"BEGIN\0") + message("T", bytes(2)) + row(b"0", b"0", b"0")
    session.server_data(ours + done(b"SELECT 1", b"T"), rig.now)
    answer = ahead + message("T", bytes(2)) + row(value) + done(b"SELECT 1", b"T")
    session.server_data(answer, rig.now)
    return session, rig.now


@pytest.mark.parametrize(("reply", "seen"), [(done(b"COMMIT", b"I"), "TDCZ"), (NOTICE, "TDN")])
def test_its_rows_leave_with_the_servers_next_reply(reply, seen):
    session, now = committing(b"1")
    assert kinds(session) == ""
    session.server_data(reply, now)
    assert kinds(session) == seen


@pytest.mark.parametrize("event", ["server_closed", "give_up"])
def test_its_rows_come_ahead_of_our_own_error(event):
    session, now = committing(b"1")
    getattr(session, event)(now)
    assert kinds(session) == "TDE"


def test_a_long_answer_does_not_wait():
    assert kinds(committing(b"1" * 10_000)[0]) == "TD"


def test_a_notice_does_not_wait():
    assert kinds(committing(b"1", NOTICE)[0]) == "NTD"
