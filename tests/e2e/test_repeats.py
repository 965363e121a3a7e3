"""A statement that is run many times keeps its limits, and changes nothing for later ones."""

import pytest

from tests.e2e.differential import assert_same
from tests.e2e.helpers import assert_timed_out, deadline_in, takes, timeout
from tests.support.wire import COPY_DONE, SYNC, bind, copy_data, execute, extended, parse, query

SELECT = "SELECT name FROM items WHERE 10 / $1 > 0 ORDER BY id"
NAMES = "SELECT name FROM pg_prepared_statements ORDER BY 1"


@pytest.fixture(params=["simple", "prepared", "unnamed"])
def way(request):
    return request.param


@pytest.fixture(params=["timeout", "deadline"])
def budget(request):
    """Tags SQL: always with the same text, or with a new one each time."""
    if request.param == "timeout":
        return lambda sql: timeout("10min") + sql
    return lambda sql: deadline_in(600) + sql


def runner(client, way, text):
    """Returns what runs `text()` with one parameter."""
    if way == "simple":
        return lambda value: client.query(text().replace("$1", str(value)))
    if way == "unnamed":
        return lambda value: client.extended(text(), str(value))
    client.ask(parse(text(), "s") + SYNC)
    return lambda value: client.ask(bind(str(value), statement="s") + execute() + SYNC)


def repeat(run):
    for value in range(1, 7):
        assert run(value).status == "I"


def test_what_follows_repeats_gets_the_replies_of_a_direct_connection(shop, proxy, way, budget):
    def conversation(client, tag):
        run = runner(client, way, lambda: tag(SELECT))
        failing = extended(tag(SELECT), "0") + extended(tag("SELECT abs(1)")) + SYNC
        for flights in [
            [query(NAMES)],
            [extended(tag(NAMES)) + SYNC],
            [failing, query(NAMES)],
            [query(tag("SELECT 1, nope"))] * 3,
            [extended(tag("SELECT 1, nope")) + SYNC, query(NAMES)],
            [query("VACUUM orders")],
            [extended(tag("VACUUM orders")) + SYNC],
            [query("INSERT INTO items VALUES (70, 'a')")],
            [query(tag("COPY items FROM STDIN")) + copy_data("71\tb\n") + COPY_DONE],
            [query("BEGIN"), query(tag(NAMES)), query("SELECT 1/0"), query("ROLLBACK")],
            [SYNC, query("SHOW statement_timeout")],
            [query("DISCARD ALL"), query(NAMES)],
        ]:
            repeat(run)
            assert run(0).sqlstates == ["22012"]
            repeat(run)
            for flight in flights:
                client.ask(flight)
            client.look_from_outside()

    assert_same(shop, proxy, conversation, budget)


def sleeper(client, way, tag):
    """A plain SELECT that sleeps for ever when given 0."""
    client.run("CREATE TEMP VIEW nap AS SELECT pg_sleep(30)::text AS slept")
    sql = "SELECT CASE WHEN $1 = 0 THEN (SELECT slept FROM nap) END"
    return runner(client, way, lambda: tag(sql))


def test_a_repeated_statement_still_times_out(client, way):
    run = sleeper(client, way, lambda sql: timeout("300ms") + sql)
    repeat(run)
    with takes(0.29):
        replies = run(0)
    assert_timed_out(replies)
    assert "the timeout tag" in replies.error["D"]
    repeat(run)


def test_each_repeat_has_its_own_deadline(client):
    seconds = 600
    run = sleeper(client, "simple", lambda sql: deadline_in(seconds) + sql)
    repeat(run)
    seconds = 0.2
    replies = run(0)
    assert_timed_out(replies)
    assert "the deadline tag" in replies.error["D"]


def test_a_repeated_statement_keeps_its_lock_timeout(client, direct, way):
    holder, tag = direct(), "/*timeout='10s',lock_timeout='50ms'*/ "
    holder.run("BEGIN")
    run = runner(client, way, lambda: tag + SELECT)
    repeat(run)
    holder.run("LOCK items")
    error = run(1).error
    # A prepared statement waits in its Bind, where no text is being read.
    position = None if way == "prepared" else str((tag + SELECT).index("items") + 1)
    assert error.get("P") == position
    assert error["C"] == "55P03"
    assert "the lock_timeout tag" in error["D"]


def test_repeats_leave_no_limit_behind_and_loosen_none(client, way):
    run = sleeper(client, way, lambda sql: timeout("200ms") + sql)
    repeat(run)
    assert not client.query("SELECT pg_sleep(0.25)").errors
    repeat(run)
    client.run("SET statement_timeout = 100")
    repeat(run)
    error = run(0).error
    assert (error["C"], error.get("D")) == ("57014", None)
