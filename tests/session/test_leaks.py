"""What it costs to be sure that no function has kept a limit of ours, on a fake clock."""

import pytest

from pgdeadline.session import limit_sql
from pgdeadline.session.leaks import MAX_RAISE, MAX_RUNNING
from pgdeadline.session.pool_limits import PoolLimits
from pgdeadline.session.savers import FIRST_OID
from tests.session.model import EPOCH, LOCK, TIMER
from tests.session.rig import Rig
from tests.support.wire import SYNC, extended, query

WRITE = "/*timeout='{}'*/ INSERT INTO t SELECT work(1, {})"
READ = "/*timeout='{}'*/ SELECT work(1, {})"


def direct(**options):
    rig = Rig(pid=4242, **options)
    rig.wait(1)
    rig.make_quick(READ.format("1s", 0))
    rig.query(WRITE.format("1s", 0))
    rig.server.texts.clear()
    return rig


def checks(rig):
    return sum(text.startswith("SHOW") for text in rig.server.texts)


@pytest.mark.parametrize("saves", [False, True])
def test_a_statement_with_a_limit_needs_no_round_trip_to_get_all_of_it(saves):
    rig = direct(saves=saves)
    for timeout, takes in [("50ms", 0), ("5s", 2000)]:
        assert not rig.query(WRITE.format(timeout, takes)).errors
    assert checks(rig) == 0


def test_statements_without_a_limit_are_checked_once_after_each_commit():
    rig = direct()
    for _ in range(3):
        rig.query("SELECT work(1, 0)")
    assert checks(rig) == 1
    for sql in ("BEGIN", WRITE.format("1s", 0), "ROLLBACK", "SELECT work(1, 0)"):
        rig.query(sql)
    assert checks(rig) == 1


def test_a_quick_read_goes_alone_only_if_a_leak_would_leave_it_its_budget():
    rig = direct(saves=True)
    rig.query(READ.format("1s", 0))
    assert rig.server.texts == [READ.format("1s", 0)]
    assert not rig.query(READ.format("2s", 1500)).errors


def test_a_leak_is_mended_though_a_budget_runs_out_during_its_check():
    rig = direct(saves=True)
    rig.latency = 0.05
    assert rig.query("/*timeout='30ms'*/ CALL work(1, 0)").sqlstates == ["57014"]
    assert not rig.query("SELECT work(1, 1500)").errors
    assert checks(rig) and rig.server.session[TIMER] == 0


def test_a_leak_is_mended_though_set_config_has_been_revoked_since():
    rig = direct(saves=True)
    rig.server.may_call = False
    assert not rig.query("SELECT work(1, 1500)").errors
    assert rig.server.session[TIMER] == 0


def test_a_leak_does_not_loosen_the_sessions_own_limit():
    rig = direct(saves=True, own=2000)
    assert rig.query(WRITE.format("5s", 3000)).sqlstates == ["57014"]
    assert rig.server.history[-1].limits[TIMER] == 2000


LOCKER = "/*timeout='{}ms',lock_timeout='{}ms'*/ INSERT INTO t SELECT work(1, 0)"
AFTER_A_RELOAD = {
    "untimed": ["SELECT work(2, 0)"],
    "untimed in a block": ["BEGIN", "SELECT work(2, 0)", "COMMIT"],
    "the same": [LOCKER.format(901, 18)],
    "looser": [LOCKER.format(5000, 400)],
    "tighter": [LOCKER.format(300, 9)],
    "no lock budget": [WRITE.format("5s", 0)],
    "the same, then untimed": ["BEGIN", LOCKER.format(901, 18), "SELECT work(2, 0)", "COMMIT"],
    "tighter, then untimed": ["BEGIN", LOCKER.format(300, 9), "SELECT work(2, 0)", "COMMIT"],
}


@pytest.mark.parametrize("script", AFTER_A_RELOAD.values(), ids=AFTER_A_RELOAD)
@pytest.mark.parametrize("simple", [True, False])
@pytest.mark.parametrize("may_call", [True, False])
@pytest.mark.parametrize("reloaded", [[TIMER], [LOCK], [TIMER, LOCK]], ids=str)
def test_a_reload_that_brings_a_budgets_very_value_is_no_leak(reloaded, may_call, simple, script):
    rig, budget = direct(may_call=may_call), {TIMER: 901, LOCK: 18}
    rig.query(LOCKER.format(901, 18))
    assert rig.server.history[-1].limits == budget
    for name in reloaded:
        rig.server.reload(name, budget[name])
    rig.server.history.clear()
    for sql in [*script, *script, "SELECT work(2, 0)"]:
        assert not rig.ask(query(sql) if simple else extended(sql) + SYNC).errors
    for work in rig.server.history:
        assert all(0 < work.limits[name] <= budget[name] for name in reloaded)
        assert work.id == 1 or work.limits == rig.server.defaults
    assert not any(text.startswith(("SET s", "SET l")) for text in rig.server.texts)
    rig.server.texts.clear()
    rig.query("SELECT work(2, 0)")
    assert checks(rig) == 0


@pytest.mark.parametrize("script", AFTER_A_RELOAD.values(), ids=AFTER_A_RELOAD)
@pytest.mark.parametrize("may_call", [True, False])
def test_a_reload_of_one_limit_hides_no_leak_of_the_other(may_call, script):
    rig = direct(may_call=may_call, saves=True)
    rig.query(LOCKER.format(901, 18))
    rig.server.reload(LOCK, 18)
    rig.server.saves = False
    for sql in [*script, "SELECT work(2, 0)"]:
        assert not rig.query(sql).errors
    untimed = [work.limits for work in rig.server.history if work.id == 2]
    assert untimed == [{TIMER: 0, LOCK: 18}] * len(untimed)


@pytest.mark.parametrize("has_seen_flush", [False, True])
def test_a_pipeline_keeps_its_lock_budget_and_waits_for_no_row(has_seen_flush):
    rig = direct() if has_seen_flush else Rig(pooled=True, ignores_flush=True)
    rig.query(WRITE.format("1s", 0))
    rig.query("BEGIN")
    if has_seen_flush:
        rig.traits.note_flush_honoured(rig.now)
    rig.latency = 0.1
    sql = f"/*deadline='{EPOCH + 600}',lock_timeout='7ms'*/ INSERT INTO t SELECT work(2, 0)"
    for count in range(1, 21):
        rig.send(extended(sql))
        assert rig.to_server.count(sql.encode()) == count
        rig.wait(0.005)
    assert not rig.ask(SYNC).errors
    assert [work.limits[LOCK] for work in rig.server.history if work.id == 2] == [7] * 20


@pytest.mark.parametrize("way", [{"pid": 4242}, {"pooled": True, "ignores_flush": True}], ids=str)
def test_a_pipeline_keeps_a_lock_budget_that_comes_and_goes(way):
    rig = Rig(**way)
    for sql in [WRITE.format("1s", 0), "BEGIN", "SET lock_timeout=5000"]:
        rig.query(sql)
    sql = f"/*deadline='{EPOCH + 600}'{{}}*/ INSERT INTO t SELECT work({{}}, 0)"
    pair = extended(sql.format(",lock_timeout='7ms'", 2)) + extended(sql.format("", 3))
    assert not rig.ask(pair * 30 + SYNC).errors
    history = rig.server.history[-60:]
    assert all(7 <= work.limits[LOCK] <= 7 + 16 for work in history[::2])
    assert [work.limits[LOCK] for work in history[1::2]] == [5000] * 30
    rig.query("SET LOCAL lock_timeout=9000")
    rig.query(sql.format(",lock_timeout='7ms'", 2))
    assert 7 <= rig.server.history[-1].limits[LOCK] <= 7 + MAX_RAISE


def test_a_budget_that_repeats_under_a_tighter_limit_needs_no_more_sql():
    rig, sql = direct(own=500), LOCKER.format(20_000, 9000)
    for each in ["BEGIN", sql, "SAVEPOINT a", sql]:
        rig.query(each)
    rig.server.texts.clear()
    rig.query(sql)
    assert rig.server.texts == [sql]
    assert rig.server.history[-1].limits == {TIMER: 500, LOCK: 9001}


def test_a_long_transaction_has_a_bounded_number_of_suspects():
    rig = direct(saves=True, rule={"set_local": "always"})
    rig.query(f"/*deadline='{EPOCH + 600}'*/ BEGIN")
    for _ in range(MAX_RUNNING + 100):
        rig.query("CREATE TABLE u AS SELECT work(1, 5)")
    assert MAX_RUNNING <= len({work.limits[TIMER] for work in rig.server.history}) < MAX_RUNNING + 5
    for sql in ("COMMIT", "SELECT work(1, 0)"):
        rig.query(sql)
    assert rig.server.history[-1].limits[TIMER] == 0 and not rig.replies.errors


def test_behind_pgbouncer_the_mending_takes_no_second_turn_in_the_queue():
    rig = Rig(pooled=True, pid=7, saves=True)
    rig.query(WRITE.format("1s", 0))
    rig.wait(1)
    rig.queue_delay, turns = 0.2, len(rig.pooler.waits)
    assert rig.ask(extended(WRITE.format("1s", 0)) + SYNC).kinds == "12nCZ"
    assert rig.wait(1) == []
    assert len(rig.pooler.waits) == turns + 1
    assert rig.server.history[-1].limits[TIMER] > 0 == rig.server.session[TIMER]
    assert not rig.server.searches


@pytest.mark.parametrize("own", [0, 5000, 60_000])
def test_a_poolers_backend_keeps_a_limit_that_has_changed_since_it_was_read(own):
    rig = Rig(pooled=True, pid=7, saves=True, own=9000)
    rig.query(WRITE.format("1s", 0))
    rig.wait(1)
    rig.server.session[TIMER] = own
    for _ in range(2):
        rig.query(WRITE.format("1s", 0))
        rig.wait(1)
        assert rig.server.session[TIMER] == own
    assert rig.server.history[-1].limits[TIMER] < 1002


UNEQUAL = [{TIMER: 0, LOCK: 5000}, {TIMER: 60_000, LOCK: 0}, {TIMER: 700, LOCK: 50}]


@pytest.mark.parametrize("timeouts", [None, ["1s"], ["1s", "800ms", "2s"]], ids=str)
def test_unequal_backends_all_get_both_budgets_and_keep_their_own_limits(timeouts):
    """The pooler itself checks each backend that it takes back."""
    rig = Rig({"lock": 0.1}, pooled=True, pid=7, saves=True, unequal=UNEQUAL)
    batch = b"".join(extended(WRITE.format(each, 0)) for each in timeouts or [])
    for _ in range(12):
        assert not rig.ask(batch + SYNC if batch else query(WRITE.format("1s", 0))).errors
        rig.wait(1)
    budgets = [{"1s": 1000, "800ms": 800, "2s": 2000}[each] for each in timeouts or ["1s"]] * 6
    history = rig.server.history[-len(budgets) :]
    assert {work.own[TIMER] for work in history} == {0, 60_000, 700}
    for work, budget in zip(history, budgets, strict=True):
        for name, wanted in [(TIMER, budget), (LOCK, 100)]:
            expected = min(work.own[name] or wanted, wanted)
            assert expected - 2 <= work.limits[name] <= min(expected + 4, work.own[name] or 10**6)


def test_unequal_backends_get_a_lock_budget_that_comes_late_in_a_pipeline():
    rig = Rig(pooled=True, pid=7, saves=True, unequal=UNEQUAL)
    locker = WRITE.format("1s',lock_timeout='10ms", 0)
    for _ in range(9):
        assert not rig.ask(extended(WRITE.format("1s", 0)) + extended(locker) + SYNC).errors
        rig.wait(1)
    lockers = rig.server.history[-7::2]
    assert {work.own[LOCK] for work in lockers} == {0, 50, 5000}
    assert all(10 <= work.limits[LOCK] <= 13 for work in lockers)


def test_a_backends_own_limit_is_not_taken_for_a_variant_of_ours():
    limits = PoolLimits()
    limits.note_found((0, 0), (0, 102))
    limits.note_found((0, 103), (0, 0))
    assert limits.variants((0, 101), (0, 102)) == {(limit_sql.LOCK, 104): 0}


@pytest.mark.parametrize(("event", "sqlstates"), [("shut_down", ["57P01"]), ("server_closed", [])])
def test_an_unanswered_mending_leaves_no_outcome_unknown(event, sqlstates):
    rig = Rig(pooled=True, pid=7)
    rig.query(WRITE.format("1s", 0))
    rig.chunk = 1
    assert rig.ask(extended(WRITE.format("1s", 0)) + SYNC).kinds == "12nCZ"
    assert rig.session.holdings() == 2  # the unnamed statement, and the mending
    rig.report(getattr(rig.session, event))
    assert rig.wait(1).sqlstates == sqlstates and rig.session.end() is not None


def test_a_saver_that_was_found_before_pgbouncer_was_known_costs_no_later_session_its_limits():
    rig = Rig(pooled=True, pid=7, saves=True)
    rig.traits.account("app", "app").savers.note_page(FIRST_OID, b"patient", 0)
    rig.query(WRITE.format("1s", 0))
    rig.wait(1)
    assert rig.server.history[-1].limits[TIMER] > 0 == rig.server.session[TIMER]
