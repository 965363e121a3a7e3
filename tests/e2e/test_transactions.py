"""One deadline spans a transaction, a multi-statement Query and a pipeline."""

import time

import pytest

from tests.e2e.helpers import (
    LIMITS,
    SLEEP,
    assert_timed_out,
    deadline_in,
    milliseconds,
    takes,
    timeout,
)
from tests.support.wire import SYNC, extended

INSERT = "INSERT INTO items VALUES (10, 'ten')"
NAP = "SELECT pg_sleep(0.05)"  # far inside each budget here, so only their sum can run out
NAPS = 100


def budget(client, send, tag=""):
    """The statement_timeout that a statement runs under, in ms."""
    return milliseconds(send(client, tag + LIMITS).rows[0][0])


OPENINGS = {
    "timeout on BEGIN": lambda seconds: [timeout(f"{seconds}s") + "BEGIN"],
    "deadline on START": lambda seconds: [deadline_in(seconds) + "START TRANSACTION"],
    "deadline on a statement": lambda seconds: ["BEGIN", deadline_in(seconds) + "SET work_mem=999"],
    "deadline on its own": lambda seconds: ["BEGIN", deadline_in(seconds)],
}


@pytest.fixture(params=OPENINGS)
def begin(request, client, send):
    def begin(seconds):
        for sql in OPENINGS[request.param](seconds):
            assert send(client, sql).errors == []

    return begin


def test_short_statements_use_up_their_transactions_budget(client, send, shop):
    with takes(0.19):
        client.run(f"BEGIN; {INSERT}")
        send(client, deadline_in(0.2))
        for _ in range(NAPS):
            if (replies := send(client, NAP)).errors:
                break
    assert_timed_out(replies, status="E")
    assert "COMMIT" not in send(client, "COMMIT").commands
    assert shop.added() == []
    assert budget(client, send) == 0


def test_each_statement_gets_what_is_left(client, send, begin):
    start = time.monotonic()
    begin(20)
    first = budget(client, send)
    time.sleep(0.05)
    second = budget(client, send)
    spent = (time.monotonic() - start) * 1000
    assert 20_000 - spent - 2 <= second <= first - 45
    assert first <= 20_001
    assert send(client, "COMMIT").commands == ["COMMIT"]
    assert budget(client, send) == 0


def test_a_later_deadline_never_extends(client, send, begin):
    begin(20)
    for tag in [deadline_in(600), "", timeout("10min"), ""]:
        assert 0 < budget(client, send, tag) <= 20_001


def test_an_earlier_deadline_stays_and_a_shorter_timeout_does_not(client, send):
    send(client, timeout("10min") + "BEGIN")
    assert budget(client, send, timeout("20s")) <= 20_001
    assert budget(client, send) > 500_000
    assert budget(client, send, deadline_in(20)) <= 20_001
    assert 0 < budget(client, send) <= 20_001


def test_rolling_back_to_a_savepoint_does_not_undo_a_deadline(client, send):
    client.run("BEGIN; SAVEPOINT a")
    send(client, deadline_in(20) + "SELECT 1")
    send(client, "ROLLBACK TO a")
    assert 0 < budget(client, send) <= 20_001


@pytest.mark.parametrize("end", ["COMMIT", "ROLLBACK", "COMMIT AND CHAIN", "ROLLBACK AND CHAIN"])
def test_a_deadline_ends_with_its_transaction(client, send, end):
    send(client, deadline_in(20) + "BEGIN")
    assert budget(client, send) > 0
    assert send(client, end).status == ("T" if "CHAIN" in end else "I")
    assert budget(client, send) == 0


def test_a_deadline_on_its_own_outside_a_transaction_binds_nothing(client, send):
    assert send(client, deadline_in(-1)).kinds.endswith("IZ")
    assert budget(client, send) == 0


@pytest.mark.parametrize("tag", [lambda: timeout("200ms"), lambda: deadline_in(0.2)], ids="td")
def test_a_query_of_many_statements_has_one_budget(client, shop, tag):
    with takes(0.19):
        replies = client.query(tag() + "; ".join([INSERT, *[NAP] * NAPS]))
    assert_timed_out(replies)
    assert shop.added() == []
    assert client.value("SELECT 1") == "1"


def test_what_a_query_had_committed_stays_and_the_error_says_so(client, shop):
    replies = client.query(f"{timeout('500ms')} BEGIN; {INSERT}; COMMIT; {SLEEP}")
    assert_timed_out(replies)
    assert "commit" in replies.error["D"].lower()
    assert shop.added() == [10]


@pytest.mark.parametrize("in_block", [False, True], ids=["autocommit", "block"])
def test_a_pipeline_has_one_deadline(client, shop, in_block):
    with takes(0.19):
        work = extended(deadline_in(0.2) + INSERT) + extended(NAP) * NAPS
        if in_block:
            work = extended("BEGIN") + work + extended("COMMIT")
        replies = client.ask(work + SYNC)
    assert_timed_out(replies, status="E" if in_block else "I")
    assert "COMMIT" not in replies.commands
    if in_block:
        assert "COMMIT" not in client.query("COMMIT").commands
    assert shop.added() == []


def test_each_execute_of_a_pipeline_gets_what_is_left(client):
    work = extended(deadline_in(20) + LIMITS) + extended(NAP) + extended(LIMITS) + SYNC
    first, _, second = (row[0] for row in client.ask(work).rows)
    assert 0 < milliseconds(second) <= milliseconds(first) <= 20_001
    assert client.ask(extended(LIMITS) + SYNC).rows == [("0", "0")]


def test_each_execute_of_a_pipeline_has_its_own_timeout(client):
    replies = client.ask(extended(timeout("500ms") + NAP) * 12 + SYNC)
    assert (replies.errors, len(replies.commands)) == ([], 12)


def test_a_deadline_spans_the_syncs_of_a_pipelined_transaction(client):
    client.run("BEGIN")
    with takes(0.19):
        work = extended(deadline_in(0.2)) + SYNC + (extended(NAP) + SYNC) * NAPS
        replies = client.ask(work, count=NAPS + 1)
    assert replies.sqlstates[0] == "57014"
    assert len(replies.commands) <= 4
    assert len(replies.commands) + len(replies.errors) == NAPS
    assert client.query("ROLLBACK").status == "I"


def test_locks_from_before_a_savepoint_go_when_a_statement_meets_the_deadline(
    client, send, observer
):
    client.run("BEGIN; UPDATE items SET name = 'lost' WHERE id = 1; SAVEPOINT a")
    assert_timed_out(send(client, deadline_in(0.1) + SLEEP), status="E")
    assert observer.value("SELECT name FROM items WHERE id = 1 FOR UPDATE") == "one"
    send(client, "ROLLBACK TO a")
    assert_timed_out(send(client, "COMMIT"))
