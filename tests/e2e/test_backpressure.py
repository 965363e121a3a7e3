"""A slow end slows the other, and the proxy does not buffer the difference."""

import time

import pytest

from tests.e2e.helpers import SLEEP, timeout
from tests.support.wait import wait_until
from tests.support.wire import COPY_DONE, SYNC, copy_data, extended, query

MB = 1 << 20
BOUND = 64 * MB  # above what four socket buffers can hold
TAGS = pytest.mark.parametrize("tag", ["", timeout("1min")], ids=["untagged", "tagged"])


@TAGS
def test_a_client_that_stops_reading_stalls_the_server(client, shop, tag):
    shop.observer.run("SELECT setval('tickets', 1)")
    sql = "SELECT nextval('tickets'), repeat('x', 100000) FROM generate_series(1, 10000)"
    client.send(query(tag + sql))
    shop.wait_for(client.pid, "wait_event = 'ClientWrite'")
    before, drawn = None, 0
    while drawn != before:
        time.sleep(0.15)
        before, drawn = drawn, int(shop.observer.value("SELECT last_value FROM tickets"))
    assert drawn * 100_000 < BOUND
    client.until("D", count=drawn + 10)  # reading sets it going again
    client.close()
    shop.wait_for_exit(client.pid)


@TAGS
def test_a_server_that_stops_reading_stalls_copy(client, direct, shop, tag):
    holder = direct()
    holder.run("BEGIN; LOCK sink")
    client.send(query(tag + "COPY sink FROM STDIN"))
    row = copy_data("x" * 65_000 + "\n")
    sent = client.flood(row, BOUND)
    assert sent < BOUND
    holder.run("COMMIT")
    replies = client.ask(row[sent % len(row) :] + COPY_DONE)
    assert replies.commands == [f"COPY {sent // len(row) + 1}"]


@TAGS
def test_a_stalled_pipeline_is_bounded_and_its_clients_close_is_noticed(client, shop, tag):
    client.send(query(tag + SLEEP))
    shop.wait_for_sleep(client.pid)
    assert client.flood((extended(tag + "SELECT $1", "x" * 4000) + SYNC) * 16, BOUND) < BOUND
    client.close()
    shop.wait_for_exit(client.pid)


def test_a_stalled_client_does_not_hold_up_others(client, proxied, shop):
    client.send(query("SELECT repeat('x', 100000) FROM generate_series(1, 10000)"))
    shop.wait_for(client.pid, "wait_event = 'ClientWrite'")
    assert proxied().value("SELECT 1") == "1"


def test_a_budget_frees_a_backend_that_is_blocked_writing(client, shop):
    sql = "SELECT repeat('x', 8000000) FROM generate_series(1, 100)"
    client.send(query(timeout("500ms") + sql))
    shop.wait_for(client.pid, "state = 'active'")
    active = f"SELECT FROM pg_stat_activity WHERE pid = {client.pid} AND state = 'active'"
    wait_until(lambda: not shop.observer.run(active), 5)


def test_so_it_does_when_large_notices_wait_for_the_client(client, shop):
    sql = "DO 'BEGIN LOOP RAISE NOTICE ''%'', repeat(''x'', 12000000); END LOOP; END'"
    client.send(query(timeout("1500ms") + sql))
    shop.wait_for(client.pid, "state = 'active'")
    active = f"SELECT FROM pg_stat_activity WHERE pid = {client.pid} AND state = 'active'"
    wait_until(lambda: not shop.observer.run(active), 10)
    assert client.until().sqlstates == ["57014"]
