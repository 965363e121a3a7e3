"""Races and limits, each forced on a fake clock."""

import pytest

from pgdeadline.policy.tenant import LockRetry
from pgdeadline.protocol.client_reader import MAX_TEXT
from pgdeadline.protocol.prepared import MAX_NAMES
from pgdeadline.session.scheduler import MAX_IN_FLIGHT
from pgdeadline.session.waiting import Reason
from tests.session.rig import Rig
from tests.support import wire
from tests.support.wire import SYNC


def insert(id, takes, timeout=None, function="work"):
    tag = f"/*timeout='{timeout}ms'*/ " if timeout else ""
    return f"{tag}INSERT INTO t SELECT {function}({id}, {takes})"


@pytest.fixture
def rig():
    """Only the proxy's own timer runs, so every stop is a cancel."""
    return Rig({"set_local": False})


@pytest.mark.parametrize(("pooled", "has_had_block"), [(False, False), (True, False), (True, True)])
def test_a_timer_that_fires_as_a_query_ends_spares_the_next(pooled, has_had_block):
    rig = Rig(pooled=pooled, pid=4242)
    for sql in ("BEGIN", "COMMIT") if has_had_block else ():
        rig.query(sql)
    replies = rig.query(insert(1, takes=51, timeout=51))
    assert (replies.kinds, replies.sqlstates, replies.status) == ("EZ", ["57014"], "I")
    assert rig.query(insert(2, takes=0)).kinds == "CZ"
    assert rig.server.committed == [2]


def test_a_timer_that_fires_as_an_execute_ends_leaves_one_answer():
    rig = Rig()
    replies = rig.ask(wire.extended(insert(1, takes=51, timeout=51), "1") + SYNC)
    assert (replies.kinds, replies.sqlstates, rig.server.committed) == ("12nEZ", ["57014"], [])


def test_in_a_block_that_timer_fails_its_own_statement_and_not_the_commit():
    rig = Rig()
    rig.query("BEGIN")
    replies = rig.query(insert(1, takes=51, timeout=51))
    assert (replies.kinds, replies.sqlstates, replies.status) == ("EZ", ["57014"], "E")
    assert rig.query("COMMIT").commands == ["ROLLBACK"]


def test_the_next_statement_waits_for_a_late_cancel(rig):
    rig.cancel_travel = 0.3
    assert rig.query(insert(1, takes=80, timeout=50)).kinds == "CZ"
    assert rig.query(insert(2, takes=1000)).kinds == "CZ"
    assert (len(rig.cancels), rig.server.committed) == (1, [1, 2])


def test_a_lost_cancel_is_repeated(rig):
    rig.cancels_to_lose = 2
    assert rig.query(insert(1, takes=5000, timeout=50)).sqlstates == ["57014"]
    assert len(rig.cancels) == 3
    assert rig.now < 0.15


def test_an_unanswered_cancel_ends_the_session_before_the_next_statement(rig):
    rig.cancels_answered = False
    assert rig.query(insert(1, takes=5000, timeout=50)).sqlstates == ["57014"]
    assert rig.query(insert(2, takes=0)).sqlstates == ["08007"]
    assert rig.ended_at == pytest.approx(4.051)
    assert [work.id for work in rig.server.history] == [1]


def test_a_cancel_is_withdrawn_if_the_statement_ends_while_it_connects(rig):
    rig.cancel_connect = 0.1
    assert rig.query(insert(1, takes=80, timeout=50)).kinds == "CZ"
    assert rig.query(insert(2, takes=2000)).kinds == "CZ"
    assert rig.cancels == []


def test_a_statement_that_catches_cancels_is_given_up(rig):
    assert rig.query(insert(1, 60_000, timeout=50, function="stubborn")).sqlstates == ["08007"]
    assert len(rig.cancels) > 3
    dialling = len(rig.cancels) * rig.cancel_connect
    assert rig.ended_at == pytest.approx(1.05 + dialling + rig.cancel_travel + rig.latency)


def test_a_cancelled_wait_for_a_standby_is_an_unknown_outcome():
    rig = Rig(standby_absent=True)
    replies = rig.query(insert(1, takes=0, timeout=200))
    assert (replies.kinds, replies.sqlstates) == ("E", ["08007"])


def test_a_commit_that_waits_for_a_standby_is_never_cancelled():
    rig = Rig(standby_absent=True)
    rig.query("/*timeout='100ms'*/ BEGIN")
    rig.query(insert(1, takes=0))
    assert rig.query("COMMIT") == []
    rig.close()
    rig.wait(5)
    assert not rig.server.running.cancelled


def test_set_config_revoked_in_a_block_fails_that_block_only():
    rig = Rig()
    rig.query(insert(1, takes=0, timeout=500))
    rig.query("BEGIN")
    rig.server.may_call = False
    replies = rig.query(insert(2, takes=0, timeout=500))
    assert (replies.kinds, replies.sqlstates, replies.status) == ("EZ", ["42501"], "E")
    rig.query("ROLLBACK")
    assert rig.query(insert(3, takes=900, timeout=500)).sqlstates == ["57014"]
    assert (rig.cancels, rig.server.committed) == ([], [1])


def test_set_config_revoked_in_autocommit_goes_unnoticed():
    rig = Rig()
    rig.query(insert(1, takes=0, timeout=500))
    rig.server.may_call = False
    assert rig.query(insert(2, takes=0, timeout=500)).kinds == "CZ"
    assert rig.server.committed == [1, 2]


def test_a_transaction_chained_to_one_that_was_rolled_back_has_its_own_limits():
    rig = Rig({"idle_in_transaction": 0.3})
    rig.query("BEGIN")
    rig.wait(1)
    assert rig.query("ROLLBACK AND CHAIN").status == "T"
    rig.wait(0.2)
    assert rig.server.status == "T"
    rig.wait(0.2)
    assert rig.server.status == "I"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT fail(1, 0); COMMIT",
        "/*timeout='9000ms'*/ SELECT fail(1, 0); COMMIT AND CHAIN",
        "/*route='next'*/ SELECT fail(1, 0); COMMIT; BEGIN",
        "SAVEPOINT s; ROLLBACK TO s; SELECT fail(1, 0); COMMIT",
    ],
)
@pytest.mark.parametrize("pooled", [False, True])
def test_a_query_that_fails_short_of_its_commit_keeps_the_deadline(pooled, sql):
    rig = Rig(pooled=pooled)
    rig.query("/*timeout='100ms'*/ BEGIN")
    assert rig.query(sql).status == "E"
    rig.wait(0.2)
    assert rig.server.status == "I"


def test_a_text_past_the_limit_is_refused_from_its_header(rig):
    megabyte = b" " * (1 << 20)
    header = b"Q" + (MAX_TEXT + len(megabyte) + 4).to_bytes(4)
    assert rig.ask(header + megabyte).sqlstates == ["54000"]
    for _ in range(MAX_TEXT >> 20):
        rig.send(megabyte)
        assert rig.session.backlog() == 0
    assert rig.query(insert(1, takes=0)).kinds == "CZ"


def test_a_name_past_the_limit_is_refused_until_one_is_closed(rig):
    sql = insert(1, takes=0)
    rig.ask(b"".join(wire.parse(sql, f"s{n}") for n in range(MAX_NAMES - 1)) + SYNC)
    rig.ask(wire.parse(sql, "first") + SYNC)
    assert rig.ask(wire.parse(sql, "more") + SYNC).sqlstates == ["54000"]
    assert rig.ask(wire.close_statement("first") + wire.parse(sql, "more") + SYNC).kinds == "31Z"


def test_requests_past_the_limit_wait_their_turn(rig):
    rig.send(SYNC * (MAX_IN_FLIGHT + 5))
    rig.wait(0)
    assert (rig.session.hold_reason(), rig.session.backlog()) == (
        Reason.PIPELINE_FULL,
        5 * len(SYNC),
    )
    assert rig.wait(1).kinds == "Z" * (MAX_IN_FLIGHT + 5)


def test_a_cancel_between_a_lock_error_and_its_ready_ends_the_backoff():
    rig = Rig({"lock": 0.02}, lock_retry=LockRetry(attempts=3, backoff=5))
    rig.server.locked_until, rig.chunk = 1, 1
    rig.ask(wire.query("ALTER TABLE t ADD locked(1, 0)"), until="N")
    rig.report(rig.session.client_cancelled)
    assert rig.wait(1).sqlstates == ["57014"]
