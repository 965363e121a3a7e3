"""An operator's cancel, or a reload, meets a running statement. On a fake clock."""

import pytest

from pgdeadline.session.patience import MAX_PATIENCE
from tests.session.allowances import query_of
from tests.session.rig import Rig
from tests.support import wire
from tests.support.wire import FLUSH, SYNC, extended, query

SLOW = "SELECT work(2, 3000)"


def test_a_cancel_spares_the_commit_of_the_batch_ahead():
    rig = Rig(commit_time=0.3)
    rig.ask(extended("INSERT INTO t SELECT work(1, 0)") + FLUSH, until="C")
    rig.send(wire.close_portal())
    rig.send(SYNC + query(SLOW))
    rig.wait(0.05)
    rig.operator_cancel(query_of(SLOW))
    assert rig.wait(1).kinds == "3ZEZ"
    assert rig.server.committed == [1]


def test_the_sessions_own_timeout_is_not_put_down_to_a_cancel_that_was_lost():
    rig = Rig({"set_local": False}, own=70)
    rig.wait(1)
    rig.cancels_to_lose = 9
    rig.ask(extended("/*timeout='10ms'*/ SELECT work(1, 50)") + FLUSH, until="C")
    assert rig.cancels
    assert "D" not in rig.ask(extended(SLOW) + SYNC).error


def test_a_new_budget_does_not_count_from_a_begin_that_was_sent_long_before():
    rig = Rig()
    rig.send(extended("BEGIN"))
    rig.wait(1)
    rig.send(extended(SLOW) + SYNC)
    rig.wait(0.1)
    rig.reload({"max": 0.3})
    assert rig.wait(0.19) == []
    assert rig.wait(0.03).sqlstates == ["57014"]


def queued_for(seconds, flight=query):
    rig = Rig(pooled=True)
    rig.wait(1)
    rig.queue_delay = seconds
    rig.send(flight(SLOW))
    rig.wait(0.1)
    return rig


@pytest.mark.parametrize("flight", [query, lambda sql: extended(sql) + SYNC])
@pytest.mark.parametrize(
    "stop", [lambda rig: rig.operator_cancel(query_of(SLOW)), lambda rig: rig.reload({"max": 0.2})]
)
def test_what_is_stopped_in_a_poolers_queue_keeps_its_connection(stop, flight):
    rig = queued_for(20, flight)
    stop(rig)
    assert rig.wait(20.3).sqlstates == ["57014"]
    assert rig.session.end() is None


@pytest.mark.parametrize(("answers", "patience"), [(True, MAX_PATIENCE), (False, 4)])
def test_only_a_pooler_that_answers_cancels_gets_long_and_none_for_ever(answers, patience):
    rig = queued_for(1000)
    rig.cancels_answered = answers
    rig.operator_cancel(query_of(SLOW))
    assert rig.wait(patience - 0.1) == []
    assert rig.wait(1).sqlstates == ["08007"]
