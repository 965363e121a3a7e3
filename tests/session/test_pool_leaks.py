"""A leak that the search has missed, behind a pooler that takes the backend away at the commit."""

import pytest

from pgdeadline.session.limit_sql import STATEMENT
from pgdeadline.session.pool_leaks import MAX_GIVEN, MAX_LEAKED, PoolLeaks
from tests.session.model import LOCK, TIMER
from tests.session.rig import Rig
from tests.support.wire import SYNC, extended

WRITE = "/*timeout='{}',lock_timeout='40ms'*/ INSERT INTO t SELECT work(1, {})"


def rig_with(**options):
    rig = Rig(pid=7, **options)  # a pooler that numbers its clients
    rig.wait(1)
    for sql in ("BEGIN", WRITE.format("9s", 0), "ROLLBACK"):
        rig.query(sql)
    rig.server.texts.clear()
    return rig


def checks(rig):
    return sum("reset_val" in text for text in rig.server.texts)


@pytest.mark.parametrize("own", [0, 60_000])
@pytest.mark.parametrize("script", [["{}"], ["BEGIN", "{}", "COMMIT"]], ids=len)
def test_it_is_taken_out_once_it_has_been_seen(script, own):
    rig = rig_with(saves=True, own=own)
    for timeout, takes in [("100ms", 0), ("5s", 0), ("5s", 2000), ("1s", 3000)]:
        for sql in script:
            rig.query(sql.format(WRITE.format(timeout, takes)))
    assert rig.replies.sqlstates == ["57014"] and 3 < rig.now < 4.2
    rig.query("SELECT work(1, 0)")
    assert rig.server.history[-1].limits == {TIMER: own, LOCK: 0}


def test_checks_become_rare_and_the_limits_come_back_when_nothing_leaks_any_more():
    rig = rig_with(saves=True)
    for _ in range(3):
        rig.query(WRITE.format("1s", 0))
    rig.server.saves = False
    for _ in range(2):
        rig.query(WRITE.format("1s", 0))
    assert rig.server.history[-1].limits[TIMER] == 0
    rig.wait(3601)
    rig.server.texts.clear()
    for _ in range(30):
        rig.query(WRITE.format("1s", 0))
        rig.wait(1)
    assert checks(rig) == 3 and rig.server.history[-1].limits[TIMER] == 1001


def test_without_a_leak_checks_are_ten_seconds_apart():
    rig = rig_with()
    for _ in range(25):
        rig.query(WRITE.format("1s", 0))
        rig.wait(1)
    assert checks(rig) == 3


def test_behind_pgbouncer_only_a_mending_that_has_failed_is_checked():
    rig = Rig(pooled=True, pid=7)
    for _ in range(3):
        rig.query(WRITE.format("1s", 0))
        rig.wait(11)
    assert checks(rig) == 0
    rig.server.cancels_mending = True
    assert not rig.ask(extended(WRITE.format("1s", 0)) + SYNC).errors
    rig.wait(1)
    assert not rig.query(WRITE.format("1s", 0)).errors and checks(rig) == 1


def test_a_local_limit_that_looks_like_ours_costs_few_checks_and_no_limits():
    rig = rig_with()
    rig.query(WRITE.format("1s", 0))
    for _ in range(20):
        rig.query("BEGIN; SET LOCAL statement_timeout=1001")
        for sql in (WRITE.format("500ms", 0), "COMMIT"):
            rig.query(sql)
    assert checks(rig) == 1 and rig.server.history[-1].limits[TIMER] == 501


def test_a_client_keeps_a_limit_that_looks_like_ours():
    rig = rig_with()
    for sql in [WRITE.format("1s", 0), "SET statement_timeout=1001", *[WRITE.format("5s", 0)] * 3]:
        rig.query(sql)
    assert rig.server.session[TIMER] == 1001


def test_so_does_one_that_sets_it_before_its_connection_is_known_to_be_pooled():
    rig = Rig(pid=7)
    rig.traits.account("app", "app").pool_leaks.note_given({(STATEMENT, 1001): 0})
    rig.query("SET statement_timeout=1001")
    for _ in range(3):
        rig.wait(1)
        rig.query(WRITE.format("5s", 0))
    assert rig.server.session[TIMER] == 1001


def test_a_default_that_looks_like_ours_is_no_leak():
    rig = rig_with()
    rig.query(WRITE.format("1s", 0))
    rig.server.defaults[TIMER] = 1001
    rig.server.become(rig.server.defaults)
    for _ in range(3):
        rig.wait(1)
        rig.query(WRITE.format("5s", 0))
    rig.query(WRITE.format("500ms", 0))
    assert (rig.server.session[TIMER], rig.server.history[-1].limits[TIMER]) == (1001, 501)


@pytest.mark.parametrize("is_seen", [True, False])
def test_a_leak_is_not_reset_where_it_has_replaced_more_than_the_default(is_seen):
    rig = rig_with(saves=True)
    for _ in range(3):
        rig.query(WRITE.format("1s", 0))
    rig.query("SELECT work(1, 0)")
    assert rig.server.session[LOCK] == 0
    if is_seen:
        rig.query("SET lock_timeout=5000")
    else:
        rig.server.become({TIMER: 0, LOCK: 5000})
    for _ in range(3):
        rig.query(WRITE.format("1s", 0))
        rig.wait(1)
    assert 0 < rig.server.session[LOCK] <= 5000


def test_a_leak_that_has_replaced_another_is_reset():
    rig = rig_with(saves=True)
    for sql in ["BEGIN", WRITE.format("5s", 0), WRITE.format("300ms", 0), "COMMIT"]:
        rig.query(sql)
    for _ in range(2):
        rig.wait(1)
        rig.query(WRITE.format("9s", 0))
    assert rig.server.session[TIMER] == 0


def test_a_request_waits_for_two_checks_at_most():
    leaks = [{TIMER: limit, LOCK: 0} for limit in range(1001, 2001, 10)]
    rig = Rig(pooled=True, pid=7, unequal=leaks)
    rig.query(WRITE.format("1s", 0))
    rig.wait(1)
    rig.traits.account("app", "app").pool_leaks.note_given(
        {(STATEMENT, each[TIMER]): 0 for each in leaks}
    )
    assert not rig.query("SELECT work(1, 0)").errors and checks(rig) == 2


def test_only_so_many_are_remembered():
    leaks, limits = PoolLeaks(), range(1, 10 * (MAX_GIVEN + 1), 10)
    for limit in limits:
        leaks.note_given({(STATEMENT, limit): 0})
    found = [leaks.read_check({(STATEMENT, limit): 0}, 1.0) for limit in limits]
    assert found[-1] and not found[0] and len(leaks.leaked()) == MAX_LEAKED
