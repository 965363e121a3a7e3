"""When a query that has always been quick gets less SQL of ours, and when it must not."""

import pytest

from pgdeadline.session.queries import QUICK_RUNS
from tests.session.model import EPOCH, LOCK, TIMER
from tests.session.rig import Rig
from tests.support.wire import FLUSH, extended, query

READ = "/*timeout='1s'*/ SELECT work(1, {})"
WRITE = "/*timeout='1s'*/ INSERT INTO t SELECT work(1, {})"


def seasoned(**options):
    rig = Rig(**{"pid": 4242} | options)
    rig.wait(1)
    rig.query(WRITE.format(0))
    for sql in (READ, WRITE):
        rig.make_quick(sql.format(0))
    return rig


def limit_of(rig, sql):
    """The statement_timeout that the server runs it under, which is never round."""
    rig.query(sql)
    return [work for work in rig.server.history if "work(" in work.sql][-1].limits[TIMER]


def test_a_read_goes_alone_once_it_has_been_quick_often_enough():
    rig = Rig(pid=4242)
    assert [limit_of(rig, READ.format(1)) for _ in range(QUICK_RUNS)] == [1001] * QUICK_RUNS
    rig.to_server.clear()
    assert limit_of(rig, READ.format(1)) == 0
    assert rig.to_server == query(READ.format(1))


def test_it_is_stopped_on_time_and_never_goes_alone_again():
    rig = seasoned()
    began = rig.now
    assert limit_of(rig, READ.format(3000)) == 0
    assert rig.replies.sqlstates == ["57014"]
    assert 1 <= rig.now - began < 1.005
    assert {limit_of(rig, READ.format(1)) for _ in range(3 * QUICK_RUNS)} == {1001}


@pytest.mark.parametrize(("took", "limit"), [(240, 0), (250, 1001)])
def test_one_slow_run_is_enough(took, limit):
    rig = seasoned()
    assert limit_of(rig, READ.format(took)) == 0
    assert limit_of(rig, READ.format(1)) == limit


def test_a_budget_that_it_has_needed_before_is_set_in_the_server():
    rig = seasoned()
    rig.query(READ.format(50))
    assert limit_of(rig, READ.format(1).replace("1s", "60ms")) == 0
    assert limit_of(rig, READ.format(1).replace("1s", "40ms")) == 41


def test_copies_that_are_stuck_count_before_they_end():
    rig = seasoned()
    rig.make_quick(READ.format(0)).note_start(rig.now)
    rig.wait(0.3)
    assert limit_of(rig, READ.format(1)) == 1001


@pytest.mark.parametrize(
    "options",
    [
        {"rule": {"set_local": "always"}},
        {"pooled": True},
        {"pid": 7},  # a pooler that numbers its clients
        {"own_port": 1},  # one that passes on the real key
        {"gives_key": False},
    ],
    ids=str,
)
def test_the_limit_is_set_where_cancels_are_in_doubt_or_not_wanted(options):
    assert limit_of(seasoned(**options), READ.format(1)) > 990


def test_a_write_and_a_lock_budget_are_always_set():
    rig = seasoned()
    assert limit_of(rig, WRITE.format(1)) == 1001
    assert limit_of(rig, "/*lock_timeout='50ms'*/" + READ.format(1)) == 1001
    assert [work.limits[LOCK] for work in rig.server.history if "work(" in work.sql][-1] == 51


def test_a_read_that_its_batch_may_follow_with_writes_has_the_limit():
    rig = seasoned()
    rig.ask(extended(READ.format(1)) + FLUSH, until="C")
    assert rig.server.history[-1].limits[TIMER] == 1001


@pytest.mark.parametrize("fault", ["lost", "slow", "no dial"])
def test_no_read_goes_alone_after_a_cancel_has_failed(fault):
    rig = seasoned()
    if fault == "no dial":
        rig.report(rig.session.cancel_failed)
    else:
        rig.cancels_to_lose, rig.cancel_travel = (5, 0.001) if fault == "lost" else (0, 0.6)
        assert rig.query("/*timeout='50ms'*/ CALL work(1, 3000)").sqlstates == ["57014"]
    assert limit_of(rig, READ.format(1)) == 1001


def test_a_cancel_that_works_changes_nothing():
    rig = seasoned()
    assert rig.query("/*timeout='50ms'*/ CALL work(1, 3000)").sqlstates == ["57014"]
    assert limit_of(rig, READ.format(1)) == 0


@pytest.mark.parametrize(("rule", "limit"), [({}, 1000), ({"set_local": "always"}, 700)])
def test_in_a_transaction_a_looser_limit_stays_and_the_deadline_holds(rule, limit):
    rig = seasoned(rule=rule)
    rig.query("BEGIN")
    due = rig.now + 1
    tag = f"/*deadline='{EPOCH + due:.6f}'*/ "
    assert limit_of(rig, tag + "SELECT work(1, 1)") == pytest.approx(1000, abs=2)
    rig.wait(due - 0.7 - rig.now)
    assert limit_of(rig, "INSERT INTO t SELECT work(2, 3000)") == pytest.approx(limit, abs=2)
    assert rig.replies.sqlstates == ["57014"]
    assert due <= rig.now < due + 0.005


def test_in_a_transaction_a_tighter_limit_does_not_stay():
    rig = seasoned()
    rig.query("BEGIN")
    assert limit_of(rig, READ.format(1).replace("1s", "200ms")) == 201
    assert limit_of(rig, READ.format(500)) == 1001
    assert not rig.replies.errors


def test_a_far_looser_limit_does_not_stay_since_it_is_all_that_is_left_if_cancels_fail():
    rig = seasoned()
    rig.query("BEGIN")
    assert limit_of(rig, READ.format(1).replace("1s", "20s")) == 20_001
    rig.cancels_to_lose, began = 1000, rig.now
    assert rig.query(READ.format(60_000)).sqlstates == ["57014"]
    assert rig.now - began < 1.005
