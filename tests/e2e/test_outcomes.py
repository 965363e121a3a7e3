"""/metrics counts each statement once, under what became of it."""

import itertools

import pytest

from tests.e2e.helpers import SLEEP
from tests.support.wait import wait_until
from tests.support.wire import SYNC, extended, query

ROUTES = (f"outcomes-{number}" for number in itertools.count())


@pytest.fixture
def route():
    return next(ROUTES)


def outcomes(proxy, route):
    return {
        sample.labels["outcome"]: sample.value
        for sample in proxy.metrics()
        if sample.name == "pgdeadline_statements_total"
        and (sample.labels["tenant"], sample.labels["route"]) == ("default", route)
        and sample.value
    }


def test_each_outcome_is_counted(client, proxy, direct, shop, route):
    direct().run("BEGIN; LOCK items")
    for encode in [query, lambda sql: extended(sql) + SYNC]:
        for tags, sql in [
            ("", "SELECT 1; SELECT 2" if encode is query else "SELECT 1"),
            ("timeout='20s'", "SELECT 1"),
            ("timeout='20s'", "SELECT 1 / 0"),
            ("timeout='30ms'", SLEEP),
            ("timeout='30ms'", "CALL nap()"),
            ("lock_timeout='10ms'", "TABLE items"),
            ("timeout='0ms'", "SELECT 1"),
        ]:
            client.ask(encode(f"/*route='{route}' {tags}*/ {sql}"))
        client.send(encode(f"/*route='{route}'*/ {SLEEP}"))
        shop.wait_for_sleep(client.pid)
        client.cancel()
        client.until()
    client.send(query(f"/*route='{route}'*/ {SLEEP}"))
    shop.wait_for_sleep(client.pid)
    client.close()
    wait_until(lambda: "disconnect" in outcomes(proxy, route))
    assert outcomes(proxy, route) == {
        "ok": 4,
        "error": 2,
        "timeout": 4,
        "lock_timeout": 2,
        "expired": 2,
        "client_cancel": 2,
        "disconnect": 1,
    }


def test_each_execute_of_a_batch_counts_and_skipped_ones_do_not(client, proxy, route):
    texts = ["SELECT 1", "SELECT 2", "SELECT 1 / 0", "SELECT 3"]
    client.ask(b"".join(extended(f"/*route='{route}'*/ {sql}") for sql in texts) + SYNC)
    assert outcomes(proxy, route) == {"ok": 2, "error": 1}


def test_durations_fill_the_histogram(client, proxy, route):
    client.run(f"/*route='{route}'*/ SELECT pg_sleep(0.11)")
    metrics, name = proxy.metrics(), "pgdeadline_statement_duration_seconds"
    assert metrics.total(f"{name}_count", route=route) == 1
    assert metrics.total(f"{name}_bucket", route=route, le="0.1") == 0
    assert 0.1 < metrics.total(f"{name}_sum", route=route) < 5


def test_the_route_falls_back_to_the_action_and_then_the_application(proxied, proxy, route):
    client = proxied(application_name=route)
    client.run("SELECT 1")
    client.run(f"SELECT 1 /*controller='{route}',action='show'*/")
    client.run(f"SELECT 1 /*controller='{route}',action='show',route='{route}%22%0A'*/")
    assert outcomes(proxy, route) == outcomes(proxy, f"{route}#show") == {"ok": 1}
