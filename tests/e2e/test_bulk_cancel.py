"""One session cancels for many. The test carries each byte itself, so it decides their order."""

import asyncio
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from pgdeadline.net.session_cancels import SessionCancels
from pgdeadline.net.storm import STORM, Storms, Waiting
from pgdeadline.protocol.login import Login, Startup
from pgdeadline.session.context import UNIX_SOCKET, Context, UpstreamTraits
from pgdeadline.session.ending import End
from pgdeadline.session.session import Session
from tests.e2e.helpers import SLEEP, timeout
from tests.faults.helpers import wait_running
from tests.session.model import take_messages
from tests.support import wire

USER = "scram_user"


class Lender:
    """A Session on a real connection, whose clock stands still."""

    def __init__(self, server, pid=None, upstream=None):
        self.server = server
        login = Login(Startup.read(wire.startup(user=USER)), False, True)
        login.key = (pid or server.pid).to_bytes(4) + server.key
        self.session = Session(Context(), login, upstream or UpstreamTraits())

    def carry(self):
        """Until the server owes nothing. Returns what the client got."""
        session = self.session
        while True:
            self.server.send(b"".join(session.take_for_server() or []))
            if session.end() is not None or not session.is_active():
                replies = bytearray(b"".join(session.take_for_client() or []))
                return wire.Replies(take_messages(replies))
            reply = self.server.read()
            session.server_data(wire.message(reply.kind, reply.body), 0)

    def ask(self, data):
        self.session.client_data(data, 0)
        return self.carry()

    def send_bulk(self, *victims):
        self.session.offer_for_bulk()
        assert self.session.is_free_for_bulk() and self.session.can_send_bulk()
        self.session.send_bulk(list(victims), 0)


@pytest.fixture
def connect(postgres, servers):
    def connect(user=USER, host=postgres.host, database="postgres", **more):
        client = wire.connect(
            host, postgres.port, user, postgres.password, database=database, **more
        )
        return servers.enter_context(client)

    return connect


@pytest.fixture
def sleeper(postgres, connect):
    started = []

    def start(**how):
        started.append(connect(**how))
        started[-1].send(wire.query(SLEEP))
        wait_running(postgres, started[-1].pid)
        return started[-1]

    yield start
    for client in started:
        postgres.sql("SELECT pg_terminate_backend(%s)", [client.pid])


def victim(client):
    address = client.socket.getsockname()
    return client.pid, address[1] if isinstance(address, tuple) else UNIX_SOCKET


@pytest.mark.parametrize("unix", [False, True], ids=["tcp", "socket"])
def test_only_the_named_backends_are_cancelled(postgres, connect, sleeper, unix):
    host = str(postgres.socket_dir) if unix else postgres.host
    named, bystander, same_pid = (sleeper(host=host) for _ in range(3))
    other_role, idle = sleeper(user="md5_user", host=host), connect(host=host)
    lender = Lender(connect(host=host))
    lender.send_bulk(victim(named), (same_pid.pid, 1), victim(other_role), victim(idle))
    assert lender.carry() == []
    assert lender.session.take_signalled() == [named.pid]
    assert named.until().sqlstates == ["57014"]
    assert all(each.is_silent(0.03) for each in (bystander, same_pid, other_role))


def identified(server, **how):
    """It has had a statement that only a cancel could have stopped."""
    lender = Lender(server, **how)
    assert not lender.ask(wire.query(timeout("5s") + "DO 'BEGIN END'")).errors
    return lender


def asleep(postgres, lender, servers):
    lender.server.send(wire.query(SLEEP))
    wait_running(postgres, lender.server.pid)
    servers.callback(postgres.sql, "SELECT pg_terminate_backend(%s)", [lender.server.pid])
    return lender.session.as_victim()  # it knows no port, as behind a balancer


def test_a_backend_that_has_been_asked_is_known_by_its_age(postgres, connect, servers):
    lender = identified(connect(TimeZone="America/Lima"))
    named = identified(connect(DateStyle="German", TimeZone="Asia/Tokyo", extra_float_digits="-9"))
    younger, bystander = identified(connect()), identified(connect())
    pid, asked_at = asleep(postgres, named, servers)
    reused_pid = asleep(postgres, younger, servers)[0]
    asleep(postgres, bystander, servers)
    assert lender.session.server() == named.session.server() != 0
    lender.send_bulk((pid, asked_at), (reused_pid, asked_at))
    lender.carry()
    assert lender.session.take_signalled() == [pid]
    assert named.server.until().sqlstates == ["57014"]
    assert younger.server.is_silent(0.03) and bystander.server.is_silent(0)


def test_one_key_that_is_not_its_backends_discredits_the_others(connect):
    upstream, server = UpstreamTraits(), connect()
    by_chance = identified(connect(), upstream=upstream)
    identified(server, pid=server.pid + 1, upstream=upstream)
    assert by_chance.session.server() == 0


def test_a_made_up_key_cancels_nothing(connect, sleeper):
    named, server = sleeper(), connect()
    lender = Lender(server, pid=server.pid + 1)
    lender.send_bulk(victim(named))
    lender.carry()
    assert lender.session.take_signalled() == []
    assert named.is_silent(0.05)


@pytest.mark.parametrize("revoked", [False, True], ids=["allowed", "revoked"])
def test_its_own_client_notices_nothing(postgres, database, connect, sleeper, revoked):
    if revoked:
        postgres.sql("REVOKE ALL ON FUNCTION pg_cancel_backend FROM PUBLIC", database=database)
    named, lender = sleeper(), Lender(connect(database=database))
    lender.ask(wire.parse("SELECT 'unnamed'") + wire.SYNC)
    lender.send_bulk(victim(named))
    replies = lender.ask(wire.bind() + wire.execute() + wire.SYNC)  # while ours is unanswered
    assert (replies.kinds, replies.value, replies.status) == ("2DCZ", "unnamed", "I")
    assert lender.session.take_signalled() == ([] if revoked else [named.pid])


def test_it_does_not_wait_for_a_safe_snapshot(connect, sleeper):
    writer = connect()
    writer.run("BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT 1")
    defaults = {"isolation": "serializable", "read_only": "on", "deferrable": "on"}
    server = connect(**{f"default_transaction_{name}": on for name, on in defaults.items()})
    named, lender = sleeper(), Lender(server)
    lender.send_bulk(victim(named))
    lender.carry()
    assert lender.session.take_signalled() == [named.pid]


@pytest.mark.parametrize("leaves_first", [False, True])
def test_an_orphan_is_kept_for_the_answer_and_commits_nothing(connect, sleeper, leaves_first):
    named, lender = sleeper(), Lender(connect())
    session, listener = lender.session, connect()
    listener.run("LISTEN committed")
    if leaves_first:
        lender.ask(wire.query("BEGIN; NOTIFY committed"))
        session.offer_for_bulk()
        session.client_closed(0)
    lender.send_bulk(victim(named))
    session.client_closed(0)
    assert session.end() is None
    lender.carry()
    assert (session.take_signalled(), session.end()) == ([named.pid], End.CLOSE)
    time.sleep(0.02)
    assert listener.query("SELECT 1").kinds == "TDCZ"


@pytest.mark.parametrize(
    "sent",
    [wire.query("BEGIN"), wire.extended("SELECT 1") + wire.FLUSH, wire.query("SELECT 1")[:-1]],
    ids=["block", "batch", "half a request"],
)
def test_a_client_at_work_is_not_disturbed(connect, sent):
    lender = Lender(connect())
    lender.ask(sent)
    assert not lender.session.can_send_bulk()


def test_an_orphan_that_is_not_needed_is_closed(connect):
    session = Lender(connect()).session
    session.offer_for_bulk()
    session.client_closed(0)
    session.send_bulk([], 0)
    assert session.end() is End.CLOSE


def test_it_does_not_wait_for_a_lock(database, connect, sleeper):
    named, lender = sleeper(), Lender(connect(database=database))
    with connect(user="postgres", database=database) as holder:
        holder.run("BEGIN; ALTER VIEW pg_stat_activity OWNER TO postgres")
        lender.send_bulk(victim(named))
        assert lender.carry() == []
    assert lender.session.take_signalled() == []
    assert lender.ask(wire.query("SHOW lock_timeout")).value == "0"


def test_a_slow_miss_does_not_cost_the_connection(connect):
    session = Lender(connect()).session
    session.client_data(wire.query(timeout("1s") + "CALL nap()"), 0)
    session.tick(1)
    assert session.cancel_leaves(1)
    session.cancel_missed(1 + 2 * Context().give_up_after)
    assert session.end() is None
    session.tick(session.wake_at())
    assert session.wants_cancel()


def test_its_clients_cancel_is_not_forwarded(connect, sleeper):
    named, lender = sleeper(), Lender(connect())
    lender.send_bulk(victim(named))
    lender.session.client_data(wire.query("SELECT 1"), 0)
    assert lender.session.has_only_unsent_work()
    lender.session.client_cancelled(0)
    assert lender.carry().sqlstates == ["57014"]
    assert lender.session.take_signalled() == [named.pid]


@pytest.mark.parametrize(("event", "told"), [("shut_down", ["57P01"]), ("server_closed", [])])
def test_its_idle_client_is_told_of_no_unknown_outcome(connect, event, told):
    lender = Lender(connect())
    lender.send_bulk((1, 1))
    getattr(lender.session, event)(0)
    said = bytearray(b"".join(lender.session.take_for_client() or []))
    assert wire.Replies(take_messages(said)).sqlstates == told


@pytest.mark.parametrize("fatal", [False, True], ids=["link cut", "backend ended"])
def test_only_a_backend_that_has_ended_is_known_to_signal_no_more(connect, fatal):
    """Otherwise the others would go on, and the SELECT could hit their next statements."""
    session, storms = Lender(connect()).session, Storms()

    async def outcomes():
        waiting = [Waiting(("here", 0, USER), (pid, 1), lambda: True) for pid in range(STORM)]
        cancels = SessionCancels(
            SimpleNamespace(storms=storms), session, SimpleNamespace(address="here"),
            lambda event: event(0), None, None,
        )  # fmt: skip
        with ExitStack() as stack:
            for each in waiting:
                stack.enter_context(storms.joined_by(each))
            session.offer_for_bulk()
            cancels.attend()
            await asyncio.sleep(0)
        if fatal:
            session.server_data(wire.error_response("57P01", "terminating", "FATAL"), 0)
        else:
            session.server_closed(0)
        cancels.close(session.end())
        return {each.signalled.result() for each in waiting}

    assert asyncio.run(outcomes()) == {False if fatal else None}
