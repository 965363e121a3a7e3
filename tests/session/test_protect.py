"""Conversations under `protect`, on a fake clock."""

import pytest

from pgdeadline.policy.rule import Mode
from pgdeadline.policy.tenant import TenantLimits
from pgdeadline.protect.restraint import Action
from pgdeadline.session.waiting import Reason
from tests.session.allowances import query_of
from tests.session.model import LOCK, TIMER, report
from tests.session.rig import Rig
from tests.support import wire
from tests.support.wire import FLUSH, SYNC, extended, query

WRITE = "INSERT INTO t SELECT work(1, 10)"
SLOW = "INSERT INTO t SELECT work(2, 500)"
DDL = "ALTER TABLE t ADD locked(3, 0)"
TIMED = {"default": 1.0}
UPSTREAMS = pytest.mark.parametrize("pooled", [False, True])
SHAPES = pytest.mark.parametrize("shape", [query, lambda sql: extended(sql) + SYNC], ids="QE")


@pytest.fixture
def protected():
    """Makes rigs, and checks in the end that their protectors hold nothing."""
    rigs = []

    def make(*arguments, protect="enforce", **keywords):
        rigs.append(Rig(*arguments, protect=protect, **keywords))
        rigs[-1].wait(1)
        return rigs[-1]

    yield make
    for rig in rigs:
        rig.wait(10)
        rig.incidents.check_all_is_given_back()


def hold(rig, data):
    rig.incidents.overload(0.9)
    rig.send(data)
    assert rig.wait(0.05) == []
    assert rig.session.hold_reason() is Reason.OVERLOAD


def actions(rig, action):
    return sum(each.actions[action] for each in rig.incidents.restraints)


# Overload.


@UPSTREAMS
@SHAPES
def test_an_overload_refuses_what_has_a_budget_without_sending_it(protected, pooled, shape):
    rig = protected({"default": 0.3}, pooled)
    rig.incidents.overload(0.9, is_losing=True)
    error = rig.ask(shape(WRITE)).error
    assert error["C"] == "53000" and "overloaded" in error["D"]
    assert not rig.to_server


@UPSTREAMS
def test_an_overload_only_delays_what_has_no_budget(protected, pooled):
    rig = protected({}, pooled)
    rig.incidents.overload(5, is_losing=True)
    rig.send(query(WRITE) + extended(SLOW) + SYNC)
    assert rig.wait(0.9) == []
    assert rig.wait(2).sqlstates == []
    assert rig.server.committed == [1, 2]


@pytest.mark.parametrize("sql", ["COMMIT", "ROLLBACK", "SET lock_timeout=30", WRITE])
def test_an_overload_does_not_hold_a_transaction_that_has_begun_its_work(protected, sql):
    rig = protected({"max": 0.3})
    rig.query("BEGIN")
    rig.query(WRITE)
    rig.incidents.overload(0.9, is_losing=True)
    assert rig.ask(query(sql), patience=0.02).kinds == "CZ"


def test_even_a_short_wait_for_a_turn_counts_against_the_timeout(protected):
    rig = protected({"default": 0.1})
    rig.query(WRITE)
    rig.incidents.overload(0.008)
    assert rig.ask(query(SLOW), patience=0.103).sqlstates == ["57014"]


@SHAPES
@pytest.mark.parametrize("who", ["client", "operator"])
def test_a_cancel_ends_the_wait_for_a_turn(protected, shape, who):
    rig = protected()
    hold(rig, shape(WRITE))
    if who == "client":
        rig.report(rig.session.client_cancelled)
    else:
        rig.operator_cancel(query_of(WRITE))
    assert rig.wait(0.001).sqlstates == ["57014"]
    assert not rig.to_server


@pytest.mark.parametrize("end", ["client_closed", "server_closed", "crash", "shut_down"])
@pytest.mark.parametrize("is_held", [False, True])
def test_a_session_that_ends_gives_everything_back(protected, end, is_held):
    rig = protected(TIMED)
    if is_held:
        hold(rig, query(SLOW))
    else:
        rig.send(query(SLOW))
        rig.wait(0.05)
    rig.report(getattr(rig.session, end))
    rig.wait(2)
    assert rig.session.end() is not None
    assert not (is_held and rig.to_server)


def test_so_does_one_whose_fatal_error_comes_behind_many_replies(protected):
    rig = protected(TIMED)
    rig.send(query(SLOW))
    rig.wait(0.05)
    notices = report("N", "NOTICE", "00000") * 5000
    rig.report(rig.session.server_data, notices + report("E", "FATAL", "57P01"))
    assert rig.session.is_behind_server()
    assert rig.wait(0.001).sqlstates == ["57P01"]


def test_work_ahead_of_a_terminate_waits_no_longer_than_its_grace(protected):
    rig = protected()
    hold(rig, query(WRITE) + wire.TERMINATE)
    rig.close()
    rig.wait(0.3)
    assert rig.session.end() is not None


def test_a_drain_lets_a_held_statement_run(protected):
    rig = protected()
    hold(rig, query(WRITE))
    rig.report(rig.session.drain)
    assert rig.wait(2).kinds == "CZE"
    assert rig.server.committed == [1]


def test_a_transaction_that_waits_for_its_turn_is_not_idle(protected):
    rig = protected({"idle_in_transaction": 0.1})
    rig.query("BEGIN")
    hold(rig, query(WRITE) + query("COMMIT"))
    assert rig.wait(2).kinds == "CZCZ"
    assert rig.server.committed == [1]


def test_a_refusal_gives_back_the_tenants_slot(protected):
    rig = protected({"default": 0.3}, limits=TenantLimits(concurrency=1))
    rig.incidents.overload(0.9, is_losing=True)
    assert rig.query(WRITE).sqlstates == ["53000"]
    assert not rig.slots_held()


def test_a_process_that_was_frozen_does_not_forget_who_waits(protected):
    rig = protected()
    rig.incidents.overload(60)
    rig.send(query(WRITE))
    rig.wait(0.05)
    rig.now += 3
    assert rig.wait(0.1).kinds == "CZ"
    rig.wait(60)


# A confined query.


@UPSTREAMS
@SHAPES
def test_a_confined_query_is_refused_at_once_and_others_are_not(protected, pooled, shape):
    rig = protected(TIMED, pooled)
    rig.incidents.confine(WRITE, 0.9)
    error = rig.ask(shape(WRITE), patience=0).error
    assert error["C"] == "53000" and "only a few copies" in error["D"]
    assert not rig.to_server
    assert rig.ask(shape("SELECT work(1, 10)")).sqlstates == []


def test_a_refused_copy_fails_its_transaction(protected):
    rig = protected(TIMED)
    rig.query("BEGIN")
    rig.query("INSERT INTO t SELECT locked(9, 0)")
    rig.incidents.confine(WRITE, 0.9)
    assert rig.query(WRITE).sqlstates == ["53000"]
    assert rig.query("COMMIT").commands == ["ROLLBACK"]


@pytest.mark.parametrize("restraint", ["confine", "stick"])
@pytest.mark.parametrize("rule", [{}, {"lock": 0.1}, {"mode": Mode.OBSERVE, "max": 1.0}])
def test_a_copy_without_a_budget_is_left_alone(protected, restraint, rule):
    rig = protected(rule)
    getattr(rig.incidents, restraint)(SLOW, 0.9)
    assert rig.query(SLOW).kinds == "CZ"


def test_a_call_that_cannot_be_cut_short_is_still_the_one_trial(protected):
    rig, sql = protected(TIMED), "CALL work(1, 500)"
    rig.incidents.confine(sql, 0.9, has_trial=False)
    rig.send(query(sql))
    rig.wait(0.2)
    protector = rig.context.protector
    assert protector.refuses(rig.incidents.rivals.login.queries[query_of(sql)], False)
    assert rig.wait(1).kinds == "CZ"


def test_a_pipelined_copy_is_not_refused_for_the_one_ahead_that_is_over(protected):
    rig = protected(TIMED)
    rig.incidents.confine(WRITE, 0.9, has_trial=False)
    assert rig.ask(query(WRITE) * 3, until="", patience=0.1).kinds == "CZ" * 3


# A stuck row.


@UPSTREAMS
@SHAPES
@pytest.mark.parametrize("is_running", [False, True])
def test_a_stuck_copy_is_stopped_and_the_next_statement_is_not(
    protected, pooled, shape, is_running
):
    rig = protected(TIMED, pooled)
    if not is_running:
        rig.incidents.stick(SLOW, 0.9)
    rig.send(shape(SLOW) + shape("SELECT work(4, 500)"))
    rig.wait(0.02)
    rig.incidents.stick(SLOW, 0.9)
    error = rig.wait(0.04).error
    assert error["C"] == "57014" and "protect" in error["D"]
    assert rig.wait(1).sqlstates == []
    assert not rig.server.committed


def test_a_short_timeout_does_not_outlive_its_statement(protected):
    rig = protected(TIMED, own=700)
    rig.incidents.stick(WRITE, 0.9)
    for sql in ("BEGIN", WRITE, "SELECT work(4, 500)", "COMMIT"):
        assert rig.query(sql).sqlstates == []
    assert [work.limits[TIMER] for work in rig.server.history] == [51, 700]


def test_a_short_timeout_loosens_nothing(protected):
    rig = protected(TIMED, own=20)
    rig.incidents.stick(SLOW, 0.9)
    assert rig.ask(query(SLOW), patience=0.025).sqlstates == ["57014"]


def test_a_short_timeout_does_not_shorten_the_lock_budget(protected):
    """A trigger can swallow 55P03, so it must come no sooner than was asked for."""
    rig, sql = protected({"default": 1.0, "lock_share": 0.9}), "INSERT INTO t SELECT locked(1, 0)"
    rig.server.locked_until = 9
    rig.incidents.stick(sql, 0.9)
    assert rig.query(sql).sqlstates == ["57014"]


def test_a_short_timeout_is_never_below_the_floor(protected):
    rig = protected({"default": 1.0, "floor": 0.1})
    rig.incidents.stick(WRITE, 0.9)
    assert rig.query(WRITE).kinds == "CZ"


def test_a_short_timeout_does_not_reach_the_commit_at_a_later_sync(protected):
    rig = protected(TIMED, commit_time=0.3)
    rig.incidents.stick(WRITE, 0.9)
    rig.ask(extended(WRITE) + FLUSH, until="C")
    assert rig.ask(SYNC).kinds == "Z"
    assert rig.server.committed == [1]


@SHAPES
def test_a_short_timeout_sends_no_cancel_after_a_slow_commit(protected, shape):
    rig = protected(TIMED, commit_time=0.3)
    rig.incidents.stick(WRITE, 0.9)
    assert rig.ask(shape(WRITE)).sqlstates == []
    assert rig.server.committed == [1] and not rig.cancels


@SHAPES
def test_nor_does_it_for_a_quick_select_that_writes(protected, shape):
    rig, sql = protected(TIMED, commit_time=0.3, pid=4242), "SELECT stores(1, 1)"
    rig.query("SELECT work(2, 1)")
    rig.make_quick(sql)
    rig.incidents.stick(sql, 0.9)
    assert rig.ask(shape(sql)).sqlstates == []
    assert rig.server.committed == [1] and not rig.cancels


def test_observing_a_stuck_quick_read_sets_no_limit(protected):
    rig, sql = protected(TIMED, protect="observe", pid=4242), "SELECT work(1, 1)"
    rig.query("SELECT stores(2, 1)")
    rig.make_quick(sql)
    rig.incidents.stick(sql, 0.9)
    rig.query(sql)
    assert rig.server.history[-1].limits[TIMER] == 0


def test_a_stuck_call_is_neither_stopped_nor_counted_as_stopped(protected):
    rig, sql = protected(TIMED), "CALL work(1, 500)"
    rig.send(query(sql))
    rig.wait(0.1)
    rig.incidents.stick(sql, 0.9)
    assert rig.wait(1).kinds == "CZ"
    assert not actions(rig, Action.STOPPED)


# DDL.


@UPSTREAMS
@SHAPES
@pytest.mark.parametrize("in_block", [False, True])
def test_ddl_gives_way_until_it_gets_its_lock_and_takes_effect_once(
    protected, pooled, shape, in_block
):
    rig = protected({}, pooled)
    rig.server.locked_until = 6
    rig.incidents.traffic(8)
    if in_block:
        rig.query("BEGIN")
    assert rig.ask(shape(DDL)).sqlstates == []
    rig.query("COMMIT")
    assert rig.server.committed == [3]
    assert max(work.lock_wait for work in rig.server.history) <= 0.2
    assert len(rig.incidents.restraints) == 1


def test_ddl_on_a_quiet_table_now_and_then_waits_long_enough_to_end_an_autovacuum(protected):
    rig = protected()
    rig.server.locked_until = 9
    assert rig.query(DDL).sqlstates == []
    waits = [round(work.lock_wait, 2) for work in rig.server.history]
    assert waits[:4] == [0.16, 0.16, 1.2, 0.16]


def test_ddl_that_got_as_far_as_rows_is_not_tried_again(protected):
    rig = protected()
    rig.server.locked_until = 6
    assert rig.query("ALTER TABLE t ADD drawn(3, 0)").sqlstates == ["55P03"]
    assert len(rig.server.history) == 1


@pytest.mark.parametrize("is_busy", [False, True])
def test_ddl_late_in_a_transaction_fails_only_if_there_is_traffic(protected, is_busy):
    rig = protected()
    rig.server.locked_until = 2
    rig.query("BEGIN")
    rig.query(WRITE)
    if is_busy:
        rig.incidents.traffic()
    assert rig.query(DDL).sqlstates == ["55P03"] * is_busy


@pytest.mark.parametrize(
    "data",
    [
        query("CREATE TABLE u AS SELECT drawn(3, 0)"),
        query(f"{DDL}; {WRITE}"),
        query("BEGIN") + query(WRITE) + query(f"{DDL}; COMMIT"),
        query("BEGIN") + query(WRITE) + query(DDL) + query(WRITE) + query("COMMIT"),
        extended(WRITE) + extended(DDL) + SYNC,
        extended(DDL) + extended(WRITE) + SYNC,
    ],
    ids=range(6),
)
def test_its_lock_timeout_reaches_no_write_and_no_deferred_trigger(protected, data):
    rig = protected(commit_time=0.01)
    rig.incidents.traffic()
    rig.send(data)
    assert rig.wait(1).sqlstates == []
    assert not any(work.limits[LOCK] for work in rig.server.history if work.sql != DDL)


@pytest.mark.parametrize("limit", ["own", "own_lock"])
def test_ddl_waits_no_longer_than_the_session_allows(protected, limit):
    rig = protected(**{limit: 3000})
    rig.server.locked_until = 60
    assert rig.ask(query(DDL), patience=3.01).sqlstates == ["55P03"]


@SHAPES
def test_a_retry_does_not_start_the_sessions_statement_timeout_again(protected, shape):
    rig = protected(own=3000)
    rig.server.locked_until = 2
    replies = rig.ask(shape("ALTER TABLE t ADD locked(3, 2500)"), patience=3.01)
    assert replies.sqlstates == ["57014"]


@pytest.mark.parametrize("event", ["client_cancelled", "client_closed", "server_closed", "crash"])
def test_ddl_that_backs_off_can_be_ended(protected, event):
    rig = protected()
    rig.server.locked_until = 2
    rig.ask(query(DDL), until="N")
    rig.wait(0.01)
    assert rig.session.hold_reason() is Reason.BACKOFF
    rig.report(getattr(rig.session, event))
    rig.wait(5)
    assert len(rig.server.history) == 1


# Observing.


@UPSTREAMS
@pytest.mark.parametrize("rule", [{}, TIMED])
def test_observing_changes_no_byte(protected, pooled, rule):
    rigs = protected(rule, pooled, protect="observe"), Rig(rule, pooled)
    rigs[1].wait(1)
    rigs[0].incidents.overload(0.9, is_losing=True)
    rigs[0].incidents.confine(WRITE, 0.9)
    rigs[0].incidents.stick("SELECT work(4, 100)", 0.9)
    for rig in rigs:
        rig.server.locked_until = 1.5
        for data in (query(WRITE), query("SELECT work(4, 100)"), extended(DDL), SYNC):
            rig.send(data)
            rig.wait(0.3)
    assert rigs[0].to_server == rigs[1].to_server
    assert rigs[0].replies == rigs[1].replies
    assert rigs[0].server.committed == [1, 3]
