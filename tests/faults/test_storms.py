"""Many cancels at once: at a deadline, as clients leave, at exit and after a worker's death."""

import asyncio
import os
import signal
import time

import pytest

from pgdeadline.net import cancel
from pgdeadline.net.cancel_queue import BURST, DIALS_PER_SECOND, CancelQueue, Turn
from pgdeadline.net.config import Address
from pgdeadline.session.tally import Tally
from tests.e2e.helpers import SLEEP, assert_timed_out, takes, timeout
from tests.faults import crowd
from tests.faults.helpers import RiggedProxy, assert_unknown, frozen, wait_gone, wait_running
from tests.support.link import Link, SlowLink
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import VERSIONS
from tests.support.wait import wait_until
from tests.support.wire import query

HERE, THERE = Address("127.0.0.1", 1), Address("127.0.0.1", 2)  # never dialled
ONE_AT_A_TIME = "from pgdeadline.net import cancel_queue; cancel_queue.MAX_IN_FLIGHT = 1"


@pytest.fixture(scope="module")
def roomy():
    with crowd.roomy_server(VERSIONS[0]) as postgres:
        yield postgres


@pytest.fixture
def distant(roomy, servers):
    return servers.enter_context(SlowLink(roomy, round_trip=0.02)).url(sslmode="require")


def assert_stopped_and_kept(clients):
    for client in clients:
        assert_timed_out(client.until())
    for client in clients:
        client.send(query("SELECT 1"))
    assert all(client.until().value == "1" for client in clients)


def test_a_thousand_calls_reach_one_deadline(roomy, servers, start_proxy):
    clients = crowd.log_in_many(servers, start_proxy(roomy.url(sslmode="disable")), 1000)
    crowd.call(clients, deadline=4)
    assert_stopped_and_kept(clients)


@pytest.mark.parametrize(
    ("leave", "source"),
    [(False, None), (True, crowd.FAR_SIDE)],
    ids=["deadline behind a balancer", "clients leave"],
)
def test_a_storm_does_not_flood_postgres_with_connections(
    roomy, servers, start_proxy, leave, source
):
    link = servers.enter_context(SlowLink(roomy, round_trip=0.02, source=source))
    proxy = start_proxy(link.url(sslmode="disable"))
    bystanders, clients = (crowd.log_in_many(servers, proxy, count) for count in (20, 600))
    crowd.call(bystanders)
    crowd.call(clients, deadline=None if leave else 2)
    if leave:
        crowd.wait_for_sleepers(roomy, 620)
        for client in clients:
            client.close()
    else:
        assert_stopped_and_kept(clients)
    crowd.wait_for_sleepers(roomy, 20)
    assert link.connections - 620 < 400
    assert all(client.is_silent(0) for client in bystanders)
    assert proxy.metrics().total("pgdeadline_give_ups_total") == 0
    for client in bystanders:
        client.close()
    crowd.wait_for_sleepers(roomy, 0)


def test_each_server_behind_one_address_gets_its_own_bulk(roomy, server, servers):
    """A CancelRequest reaches only the server that the balancer has turned to."""
    server.sql(crowd.NAP)
    servers.callback(server.sql, "DROP PROCEDURE nap")
    link = servers.enter_context(SlowLink(roomy, round_trip=0.02))
    upstream = link.url(sslmode="disable")
    proxy = servers.enter_context(
        RiggedProxy(upstream, "--give-up-after", "10s", prelude=ONE_AT_A_TIME)
    )
    first = crowd.log_in_many(servers, proxy, 60)
    link.postgres = server
    second, bystanders = (crowd.log_in_many(servers, proxy, count) for count in (60, 3))
    crowd.call(bystanders, deadline=50)
    crowd.call(first + second, deadline=1)
    assert_stopped_and_kept(second)
    assert all(client.is_silent(0) for client in bystanders)
    for client in bystanders:
        client.close()
    wait_until(lambda: not server.value(crowd.CALLING))
    link.postgres = roomy
    assert_stopped_and_kept(first)
    requests = link.connections - 123
    assert proxy.metrics().total("pgdeadline_cancels_sent_total") - requests > 60  # so in both


def test_a_deadline_on_a_slow_link_as_others_leave(roomy, distant, servers, start_proxy, tmp_path):
    proxy = start_proxy(distant, *crowd.two_tenants(tmp_path))
    staying = crowd.log_in_many(servers, proxy, 300)
    leaving = crowd.log_in_many(servers, proxy, 300, crowd.LEAVING)
    crowd.call(leaving)
    due = crowd.call(staying, deadline=3)
    time.sleep(max(due - time.monotonic() - 0.05, 0))
    for client in leaving:
        client.close()
    assert_stopped_and_kept(staying)
    crowd.wait_for_sleepers(roomy, 0)


def test_a_tenant_does_not_wait_behind_another(roomy, servers, tmp_path):
    link = servers.enter_context(Link(roomy, delay=0.1))
    proxy = RiggedProxy(link, *crowd.two_tenants(tmp_path), prelude=ONE_AT_A_TIME)
    servers.enter_context(proxy)
    few = crowd.log_in_many(servers, proxy, 1, crowd.LEAVING)
    many = crowd.log_in_many(servers, proxy, 30)
    crowd.call(many, deadline=1)
    crowd.call(few, deadline=1.05)
    assert_stopped_and_kept(few)
    assert len(link.cancels) < 15
    assert_stopped_and_kept(many)  # the last has queued for three times give_up_after


def test_a_frozen_server_is_found_out_once_for_the_whole_queue(roomy, servers):
    flags = ("--connect-timeout", "1s", "--give-up-after", "200ms")
    proxy = RiggedProxy(roomy.url(sslmode="require"), *flags, prelude=ONE_AT_A_TIME)
    clients = crowd.log_in_many(servers, servers.enter_context(proxy), 20)
    postmaster = int((roomy.folder / "data/postmaster.pid").read_text().split()[0])
    with frozen(postmaster), takes(1, 10):
        crowd.call(clients, deadline=0.5)
        for client in clients:
            assert_unknown(client.until_closed())
    crowd.wait_for_sleepers(roomy, 0)


@pytest.mark.parametrize("workers", [1, 2])
def test_an_exit_waits_for_its_cancels(roomy, distant, servers, start_proxy, workers):
    flags = ("--workers", workers, "--drain-timeout", "100ms", "--give-up-after", "200ms")
    proxy = start_proxy(distant, *flags)
    crowd.call(crowd.log_in_many(servers, proxy, 300))
    crowd.wait_for_sleepers(roomy, 300)
    proxy.process.send_signal(signal.SIGTERM)
    assert proxy.process.wait(20) == 0
    crowd.wait_for_sleepers(roomy, 0, timeout=5)


def test_a_parent_that_exits_first_cancels_for_killed_workers(roomy, distant, servers, start_proxy):
    proxy = start_proxy(distant, "--workers", 2)
    crowd.call(crowd.log_in_many(servers, proxy, 300))
    crowd.wait_for_sleepers(roomy, 300)
    for pid in proxy.workers():
        os.kill(pid, signal.SIGKILL)
    assert proxy.stop(timeout=20) == 0
    crowd.wait_for_sleepers(roomy, 0, timeout=5)


@pytest.mark.parametrize("kill", [False, True], ids=["exit", "killed worker"])
def test_the_last_cancels_are_repeated(server, servers, start_proxy, log_in, kill):
    proxy = start_proxy(servers.enter_context(Link(server, lose=2)), "--workers", 2)
    client = log_in(proxy)
    client.send(query(SLEEP))
    wait_running(server, client.pid)
    for pid in proxy.workers() if kill else []:
        os.kill(pid, signal.SIGKILL)
    assert proxy.stop() == 0
    wait_gone(server, client.pid)


def test_behind_pgbouncer_the_limit_ends_a_killed_workers_work(roomy, servers, start_proxy, log_in):
    proxy = start_proxy(servers.enter_context(PgBouncer(roomy, "transaction")), "--workers", 2)
    for _ in range(4):
        log_in(proxy).send(query(timeout("2s") + SLEEP))
    crowd.wait_for_sleepers(roomy, 4)
    for pid in proxy.workers():
        os.kill(pid, signal.SIGKILL)
    crowd.wait_for_sleepers(roomy, 0, timeout=10)


def test_an_exit_has_a_bound_although_cancels_get_through(monkeypatch):
    monkeypatch.setattr(cancel, "MAX_WAIT_AT_EXIT", 0.2)
    monkeypatch.setattr(cancel, "_STALLED_AFTER", 60)
    with takes(0.2):
        asyncio.run(cancel.Canceller(None, 1, Tally(), 1).wait_at_exit(lambda: False))


def test_tenants_take_turns_and_first_cancels_go_ahead_of_repeats():
    async def check():
        queue, order = CancelQueue(1), []

        async def send(name):
            address = THERE if "away" in name else HERE
            turn = await queue.wait(address, name[0], "repeat" in name, lambda: "late" not in name)
            if turn is Turn.GRANTED:
                order.append(name)
                queue.release()

        await queue.wait(HERE, "a", False, lambda: True)
        names = ["a repeat", "a away", "a1", "a2", "a late", "a3", "b repeat", "b1", "c away"]
        sending = asyncio.gather(*map(send, names))
        await asyncio.sleep(0)
        queue.turn_away(THERE)
        queue.release()
        await sending
        assert order == ["a1", "b1", "a2", "b repeat", "a3", "a repeat"]

    asyncio.run(check())


def test_a_quick_server_is_not_flooded():
    async def check():
        queue = CancelQueue(1000)
        await asyncio.gather(*(queue.wait(HERE, "a", False, lambda: True) for _ in range(300)))

    with takes((300 - BURST) / DIALS_PER_SECOND):
        asyncio.run(check())
