"""What is counted for each query, and that the table stays small."""

import time

import pytest

from pgdeadline.session import queries
from pgdeadline.session.outcomes import OK
from pgdeadline.session.queries import MAX_QUERIES, MAX_SENDERS, QueryTable
from pgdeadline.sql.fingerprint import Fingerprint
from tests.e2e.helpers import SLEEP
from tests.faults.helpers import wait_running
from tests.operate.helpers import query_of
from tests.support.wire import SYNC, extended, query


def run(table, name, seconds):
    stats = table.find("shop", Fingerprint(name, ""), True)
    stats.note_run(seconds)
    return stats


def test_a_million_queries_leave_the_costliest_the_running_and_the_named():
    table = QueryTable()
    table.named = {"named"}
    run(table, "costly long ago", 1000)
    table.fade(100 * queries.HALF_LIFE)
    run(table, "named", 0)
    run(table, "running", 0).running = 1
    for number in range(1_000_000):
        table.find("shop", Fingerprint(str(number), ""), True).recent = 0.001
        if number > 500_000 and number % 100 == 0:
            run(table, "frequent", 0.001)
    kept = {stats.fingerprint.id: stats for stats in table.entries()}
    assert len(kept) <= MAX_QUERIES + 2 and {"costly long ago", "named", "running"} <= kept.keys()
    assert kept["frequent"].durations.total == pytest.approx(4.999)
    assert sum(s.recent for s in kept.values()) + table.recent_of_dropped == pytest.approx(1004.999)


def test_the_busiest_senders_stay():
    stats = run(QueryTable(), "a", 0)
    for number in range(1000):
        stats.note_call(OK, ("app", "shop", "", "busy" if number % 2 else str(number)), str(number))
    assert len(stats.senders.counts()) == len(stats.routes.counts()) == MAX_SENDERS
    assert stats.senders.counts()["app", "shop", "", "busy"] == 500


@pytest.mark.parametrize("workers", [1, 2])
def test_one_that_has_never_ended_is_the_costliest(server, operated, log_in, workers):
    proxy = operated("# none", "--workers", workers)
    began = time.monotonic()
    for number in range(4):
        log_in(proxy).run(f"SELECT {number} + 4711")
    others_took = time.monotonic() - began
    stuck = log_in(proxy, application_name="reports")
    stuck.send(query(SLEEP))
    wait_running(server, stuck.pid)
    time.sleep(others_took)  # so that it has run for longer than they did
    status = proxy.status("queries")
    worst, other = sorted(status["queries"], key=lambda each: -each["recent_seconds"])
    assert (worst["query"], worst["running"]) == (query_of(SLEEP), 1)
    assert (worst["senders"][0]["application"], worst["senders"][0]["client"]) == (
        "reports",
        "127.0.0.1",
    )
    assert sum(other["outcomes"]) == 4 and "4711" not in other["text"]
    assert status["concurrency"]["default"]["peak"] >= 1


def test_a_begin_in_the_same_flight_is_not_charged_with_the_time(operated, log_in):
    proxy, sleep = operated(), "SELECT pg_sleep(0.2)"
    log_in(proxy).ask(extended("BEGIN") + extended(sleep) + SYNC)
    seconds = {each["query"]: each["seconds"] for each in proxy.status("queries")["queries"]}
    assert seconds[query_of("BEGIN")] == 0 and seconds[query_of(sleep)] >= 0.2


def test_metrics_label_only_the_costliest_and_the_named(operated, log_in):
    named, costly = "SELECT 1 AS named", "SELECT pg_sleep(0.2)"
    proxy = operated(f'[queries."{query_of(named)}"]\nmax = "1min"')
    client = log_in(proxy)
    for sql in (named, costly, *(f"SELECT pg_sleep(0.002) AS c{n}" for n in range(50))):
        client.run(sql)
    samples = [each for each in proxy.metrics() if each.name == "pgdeadline_query_seconds_total"]
    labelled = {sample.labels["query"] for sample in samples}
    assert {query_of(named), query_of(costly)} <= labelled and len(labelled) <= 21
