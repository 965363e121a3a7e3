"""When a client's socket closes, its work stops."""

import pytest

from tests.e2e.helpers import SLEEP, takes, timeout
from tests.support.wire import (
    FLUSH,
    SYNC,
    TERMINATE,
    Client,
    close_portal,
    copy_data,
    extended,
    query,
)

INSERT = "INSERT INTO items VALUES (10, 'ten')"
LEAVE = pytest.mark.parametrize("leave", [Client.close, Client.reset], ids=["fin", "rst"])
RUNNING = {
    "query": query(SLEEP),
    "tagged-query": query(timeout("1min") + SLEEP),
    "execute": extended(SLEEP) + SYNC,
    "unsynced-execute": extended(timeout("1min") + SLEEP),
    "half-a-message": query(SLEEP) + query("SELECT 1")[:7],
    "catches-a-cancel": query("SELECT stubborn()"),
}


@LEAVE
@pytest.mark.parametrize("flight", RUNNING.values(), ids=RUNNING)
def test_a_vanished_clients_backend_ends(client, shop, leave, flight):
    client.send(flight)
    shop.wait_for_sleep(client.pid)
    leave(client)
    shop.wait_for_exit(client.pid)


@LEAVE
def test_a_client_may_vanish_before_the_server_has_read_its_query(proxied, shop, leave):
    clients = [proxied() for _ in range(5)]
    for client in clients:
        client.send(query(SLEEP))
        leave(client)
    for client in clients:
        shop.wait_for_exit(client.pid)


@pytest.mark.parametrize("last", [query(SLEEP), b""], ids=["running", "idle"])
def test_a_vanished_clients_locks_go_and_its_update_is_undone(client, direct, shop, last):
    client.run("BEGIN; UPDATE items SET name = 'lost' WHERE id = 1")
    client.send(last)
    waiter = direct()
    waiter.send(query("UPDATE items SET name = name || '!' WHERE id = 1 RETURNING name"))
    shop.wait_for(waiter.pid, "wait_event_type = 'Lock'")
    with takes(0):
        client.close()
        assert waiter.until().value == "one!"


@LEAVE
@pytest.mark.parametrize("tag", ["", timeout("1min")], ids=["untagged", "tagged"])
def test_work_queued_behind_a_vanished_clients_statement_never_commits(client, shop, leave, tag):
    client.send(extended(tag + SLEEP) + SYNC + extended(INSERT) + SYNC + query(INSERT))
    shop.wait_for_sleep(client.pid)
    leave(client)
    shop.wait_for_exit(client.pid)
    assert shop.added() == []


def test_half_a_copy_is_undone(client, shop):
    client.ask(query("COPY items FROM STDIN") + copy_data("10\tten\n"), until="G")
    client.close()
    shop.wait_for_exit(client.pid)
    assert shop.added() == []


@pytest.mark.parametrize("commit", [query("COMMIT"), extended("COMMIT") + SYNC], ids="QE")
def test_a_commit_is_not_cancelled_when_its_client_vanishes(client, shop, commit):
    client.run(f"BEGIN; {INSERT}; INSERT INTO slow_to_commit VALUES (0.3)")
    client.send(commit)
    shop.wait_for_sleep(client.pid)
    client.reset()
    shop.wait_for_exit(client.pid)
    assert shop.added() == [10]


@pytest.fixture
def patient_proxy(start_proxy, postgres):
    return start_proxy(postgres, "--goodbye-grace", "1min")


@pytest.mark.parametrize("tag", ["", timeout("1min")], ids=["untagged", "tagged"])
def test_work_sent_ahead_of_terminate_commits(proxied, patient_proxy, shop, tag):
    client = proxied(patient_proxy)
    slow = query(tag + "INSERT INTO items SELECT 11, pg_sleep(0.1)::text")
    client.send(slow + extended(tag + INSERT) + SYNC + TERMINATE)
    client.close()
    shop.wait_for_exit(client.pid)
    assert shop.added() == [10, 11]

    client = proxied(patient_proxy)  # without Terminate there is no grace
    client.send(query(tag + SLEEP))
    shop.wait_for_sleep(client.pid)
    client.close()
    shop.wait_for_exit(client.pid)


def test_work_sent_ahead_of_terminate_is_stopped_after_the_grace(client, shop):
    with takes(0.24):
        client.send(query(SLEEP) + TERMINATE)
        client.close()
        shop.wait_for_exit(client.pid)


def test_a_client_learns_that_its_idle_backend_was_ended(client, observer):
    observer.run(f"SELECT pg_terminate_backend({client.pid})")
    assert client.until_closed().sqlstates == ["57P01"]


SLOW_INSERT = "INSERT INTO items SELECT 11, pg_sleep(30)::text"


def test_work_behind_the_sync_of_a_failed_batch_stops(client, shop):
    client.ask(extended("SELECT 1 / 0") + FLUSH, "E")
    client.send(SYNC + query(SLOW_INSERT))
    client.close()
    shop.wait_for_exit(client.pid)


@pytest.mark.parametrize("between", [close_portal(), close_portal() + SYNC])
def test_work_behind_a_commit_stops_and_the_commit_does_not(client, shop, between):
    client.run(f"BEGIN; {INSERT}; INSERT INTO slow_to_commit VALUES (0.2)")
    client.send(extended("COMMIT") + between + extended(SLOW_INSERT) + SYNC)
    shop.wait_for_sleep(client.pid)
    client.close()
    shop.wait_for_exit(client.pid)
    assert shop.added() == [10]
