"""Work whose budget is already gone never runs; clean-up and unreadable tags never fail."""

import time

import pytest

from tests.e2e.helpers import LIMITS, assert_timed_out, deadline_in, timeout
from tests.support.wire import (
    COPY_DONE,
    FLUSH,
    SYNC,
    bind,
    copy_data,
    execute,
    extended,
    parse,
    query,
)

PAST = "/*deadline='2020-01-01T00:00:00Z'*/ "
DRAW = "SELECT nextval('tickets')"  # leaves a trace even when it is rolled back
INSERT = "INSERT INTO items VALUES (10, 'ten')"


@pytest.fixture
def draws(observer):
    """How often DRAW has run in this test."""
    observer.run("SELECT setval('tickets', 1)")
    return lambda: int(observer.value("SELECT last_value FROM tickets")) - 1


def test_expired_work_never_runs(client, send, draws):
    for tag in [PAST, deadline_in(-0.001), timeout("0ms"), timeout("-5s"), timeout("400us")]:
        for sql in [DRAW, f"DO $$ BEGIN PERFORM nextval('tickets'); END $$ {tag}", "VACUUM orders"]:
            assert_timed_out(send(client, tag + sql))
    assert draws() == 0
    assert send(client, DRAW).errors == []
    assert draws() == 1


@pytest.mark.parametrize("tag", [PAST, timeout("0ms")], ids=["deadline", "timeout"])
def test_a_refusal_fails_its_transaction(client, send, shop, tag):
    client.run("BEGIN; " + INSERT)
    assert_timed_out(send(client, tag + "SELECT 1"), status="E")
    # A deadline holds for the rest of its transaction, so it may refuse this one too.
    assert client.query("SELECT 1").error["C"] in ["25P02", *["57014"] * (tag == PAST)]
    assert "COMMIT" not in send(client, "COMMIT").commands
    assert shop.added() == []


def test_a_savepoint_recovers_from_a_refusal(client, send, shop):
    client.run(f"BEGIN; {INSERT}; SAVEPOINT a")
    assert_timed_out(send(client, timeout("0ms") + "SELECT 1"), status="E")
    assert send(client, "ROLLBACK TO a").status == "T"
    assert send(client, "COMMIT").commands == ["COMMIT"]
    assert shop.added() == [10]


def test_a_refused_batch_gets_one_error_and_the_next_batch_runs(client, draws):
    client.send(extended(PAST + DRAW) + extended(DRAW) + SYNC + extended("SELECT 1") + SYNC)
    replies = client.until()
    assert_timed_out(replies)
    assert replies.kinds.lstrip("12T") == "EZ"
    assert client.until().kinds == "12TDCZ"
    assert draws() == 0


@pytest.mark.parametrize("begin", ["", "BEGIN"], ids=["autocommit", "block"])
def test_a_refusal_is_sent_at_once_and_ready_only_at_the_sync(client, draws, begin):
    client.run(begin)
    assert client.ask(extended(PAST + DRAW) + FLUSH, until="E").sqlstates == ["57014"]
    client.send(extended(DRAW) + query(DRAW) + FLUSH)
    assert client.is_silent(0.05)
    assert client.ask(SYNC) == [("Z", b"E" if begin else b"I")]
    assert draws() == 0


@pytest.mark.parametrize("last", [extended(PAST + DRAW) + SYNC, query(PAST + DRAW)], ids="EQ")
def test_a_refusal_undoes_the_earlier_work_of_its_batch(client, shop, last):
    replies = client.ask(extended(INSERT) + last)
    assert_timed_out(replies)
    assert replies.commands == ["INSERT 0 1"]
    assert shop.added() == []


def test_an_earlier_error_of_the_batch_is_the_only_one(client):
    replies = client.ask(extended("SELECT 1 / 0") + extended(PAST + DRAW) + SYNC)
    assert replies.sqlstates == ["22012"]


@pytest.mark.parametrize(
    "refused", [extended(PAST + "SELECT 1") + SYNC, query(PAST + "SELECT 1")], ids="EQ"
)
def test_a_refusal_does_not_leave_the_old_unnamed_statement_to_run(client, draws, refused):
    client.ask(parse(DRAW) + SYNC)
    assert_timed_out(client.ask(refused))
    assert client.ask(bind() + execute() + SYNC).sqlstates in (["26000"], ["57014"])
    assert draws() == 0


def test_data_sent_ahead_of_a_refused_copy_is_dropped(client, shop):
    flight = query(PAST + "COPY items FROM STDIN") + copy_data("10\tten\n") + COPY_DONE
    assert_timed_out(client.ask(flight))
    assert client.query("SELECT 1").kinds == "TDCZ"
    assert shop.added() == []


def test_a_deadline_may_pass_while_the_clients_earlier_work_runs(client, draws):
    client.send(query("SELECT pg_sleep(0.15)") + query(deadline_in(0.1) + DRAW))
    assert client.until().errors == []
    assert_timed_out(client.until())
    assert draws() == 0


def test_a_prepared_deadline_expires_with_a_hint(client):
    end = time.time() + 0.5
    run = bind(statement="s") + execute() + SYNC
    assert client.ask(parse(f"/*deadline={end}*/ SELECT 1", "s") + run).value == "1"
    time.sleep(max(0, end - time.time()))
    replies = client.ask(run)
    assert_timed_out(replies)
    assert "timeout" in replies.error["H"]


def test_clean_up_goes_through_with_an_expired_tag(client, send):
    for setup, sql in [
        ("BEGIN", "ROLLBACK"),
        ("BEGIN; SELECT 1 / 0", "ABORT"),
        ("BEGIN; SAVEPOINT a; SELECT 1 / 0", "ROLLBACK TO a"),
        ("BEGIN; SAVEPOINT a", "RELEASE a"),
        ("", "SET work_mem = '9MB'"),
        ("", "RESET ALL"),
        ("", "DISCARD ALL"),
        ("DECLARE c CURSOR WITH HOLD FOR SELECT 1", "CLOSE c"),
        ("PREPARE p AS SELECT 1", "DEALLOCATE p"),
        ("", "UNLISTEN *"),
        ("", ""),
        ("SELECT pg_advisory_lock(7)", "SELECT pg_advisory_unlock(7)"),
    ]:
        client.query(setup)
        assert send(client, PAST + sql).errors == [], sql
        client.run("ROLLBACK")
    assert client.extended(PAST + "SELECT pg_advisory_unlock($1)", "7").value == "f"
    client.run(PAST + "SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL;")


def test_commit_goes_through_with_an_expired_tag(client, send, shop):
    client.run("BEGIN; " + INSERT)
    assert send(client, PAST + "COMMIT").commands == ["COMMIT"]
    assert shop.added() == [10]


def test_a_slow_commit_is_not_cancelled(client, send):
    client.run("BEGIN")
    client.run(timeout("20s") + "INSERT INTO slow_to_commit VALUES (0.2)")
    assert send(client, timeout("20ms") + "COMMIT").commands == ["COMMIT"]


@pytest.mark.parametrize(
    "sql",
    [
        "SET CONSTRAINTS ALL IMMEDIATE",
        f"RESET ALL; {DRAW}",
        f"SELECT pg_advisory_unlock(1), ({DRAW})",
    ],
)
def test_what_only_resembles_clean_up_is_refused(client, draws, sql):
    assert_timed_out(client.query(PAST + sql))
    assert draws() == 0


@pytest.mark.parametrize(
    ("tag", "cause"),
    [
        ("timeout='30'", "unit"),
        ("deadline='Friday'", "deadline"),
        ("deadline='123456.7'", "2001"),
        ("deadline='2099-01-01T00:00:00'", "offset"),
    ],
)
def test_an_unreadable_tag_is_dropped_with_one_warning(client, send, tag, cause):
    heard, read = [], client.read
    client.read = lambda *timeout: heard.append(read(*timeout)) or heard[-1]
    for sql in [f"/*{tag}*/ {LIMITS}"] * 2 + [f"/*lock_timeout='soon'*/ {LIMITS}"]:
        assert send(client, sql).rows == [("0", "0")]
    (warning,) = (each.fields for each in heard if each.kind == "N")
    assert warning["V"] == "WARNING"
    assert cause in " ".join(warning.values())


def test_an_unreadable_tag_leaves_its_neighbours_in_force(client):
    assert client.query("/*deadline='Friday',timeout='0ms'*/ SELECT 1").sqlstates == ["57014"]
