"""Behind a transaction pooler, on a fake clock."""

import pytest

from pgdeadline.policy.rule import Mode
from pgdeadline.policy.tenant import TenantLimits
from tests.session.allowances import LATE_CANCEL
from tests.session.model import EPOCH, LOCK
from tests.session.rig import Rig
from tests.support import wire
from tests.support.wire import FLUSH, SYNC, extended, query

TIMED = "/*timeout='50ms'*/ "
WRITE = "INSERT INTO t SELECT work(1, 0)"
UNLOCK = "SELECT pg_advisory_unlock(work(3, 0))"
SOLITARY = TIMED + "ALTER EXTENSION solitary(2, 0)"


def test_ddl_that_runs_out_in_the_queue_is_not_told_of_our_transaction():
    rig = Rig(pooled=True)
    rig.query(TIMED + WRITE)
    rig.queue_delay = 0.2
    assert rig.query(SOLITARY).sqlstates == ["57014"]


def test_a_retry_takes_its_unnamed_statement_to_the_next_backend():
    rig = Rig(pooled=True)
    rig.ask(wire.parse(SOLITARY) + FLUSH, until="1")
    assert rig.ask(wire.bind() + wire.execute() + SYNC).kinds == "2CZ"


def test_a_retry_may_use_the_name_of_its_skipped_parse():
    rig = Rig(pooled=True)
    rig.query(TIMED + WRITE)
    rig.server.may_call = False
    batch = wire.parse(TIMED + WRITE, "a") + wire.bind(statement="a") + wire.execute() + SYNC
    assert rig.ask(batch).kinds == "12CZ"


def test_a_chain_after_an_idle_rollback_may_wait_for_its_backend():
    rig = Rig(pooled=True)
    rig.query(TIMED + "BEGIN")
    rig.wait(1)
    rig.queue_delay = 2
    rig.query("ROLLBACK AND CHAIN")
    assert rig.query(WRITE).kinds == "CZ"


def test_a_rolled_back_transaction_can_be_ended_without_flush():
    rig = Rig(pooled=True, ignores_flush=True)
    rig.query(TIMED + "BEGIN")
    rig.wait(1)
    assert rig.ask(extended("ROLLBACK") + SYNC).kinds == "12nCZ"


def test_a_timed_begin_does_not_wait_for_ever_for_a_flush():
    rig = Rig(pooled=True, ignores_flush=True)
    assert rig.ask(extended(WRITE) + query(TIMED + "BEGIN")).kinds == "12nCCZ"


def test_an_observe_only_session_ends_at_terminate_without_flush():
    rig = Rig({"mode": Mode.OBSERVE}, pooled=True, ignores_flush=True)
    rig.send(extended(WRITE) + wire.TERMINATE)
    rig.wait(1)
    assert rig.server.exited


def test_what_expires_in_the_queue_gives_its_slot_back_at_once():
    rig = Rig(pooled=True, limits=TenantLimits(concurrency=1))
    rig.query(TIMED + WRITE)
    rig.queue_delay = 1
    assert rig.query(TIMED + WRITE).sqlstates == ["57014"]
    assert rig.slots_held() == 0


def test_no_backend_is_kept_during_the_wait_for_a_slot():
    """Whoever has the slot may be waiting for that backend."""
    rig = Rig(pooled=True, limits=TenantLimits(concurrency=1))
    rig.query(TIMED + WRITE)
    rig.queue_delay = 1
    rig.query(TIMED + WRITE)
    rig.rival(holds=3)
    rig.send(query(WRITE))
    assert rig.wait(2) == []
    assert not rig.pooler.has_backend()
    assert rig.wait(5).kinds == "CZ"


def test_a_wait_that_outlasts_its_statement_is_not_activity():
    """The relay reads on from a slow client of an active session, so refusals would pile up."""
    rig = Rig(pooled=True)
    rig.query(TIMED + WRITE)
    rig.queue_delay = 10
    rig.query(TIMED + WRITE)
    assert rig.query("/*deadline='1000000000000'*/ " + WRITE).sqlstates == ["57014"]
    assert rig.now < 1
    assert not rig.session.is_active()


def rolled_back_in_a_busy_pooler(**pooler):
    rig = Rig({"max": 0.2}, pooled=True, **pooler)
    rig.query(WRITE)
    rig.query(TIMED + "BEGIN")
    rig.wait(1)
    rig.queue_delay = 5
    return rig


@pytest.mark.parametrize("flight", [query(UNLOCK), extended(UNLOCK) + SYNC], ids=["Q", "E"])
def test_an_unlock_after_an_idle_rollback_may_wait_for_its_backend(flight):
    rig = rolled_back_in_a_busy_pooler()
    replies = rig.ask(flight)
    assert (replies.sqlstates, len(replies.commands), replies.status) == ([], 1, "T")
    assert not rig.pooler.has_backend()


def test_such_an_unlock_can_be_cancelled_and_leaves_no_backend_taken():
    rig = rolled_back_in_a_busy_pooler()
    rig.send(query(UNLOCK))
    rig.wait(0.1)
    rig.report(rig.session.client_cancelled)
    replies = rig.wait(0.1)
    assert (replies.sqlstates, replies.status) == (["57014"], "E")
    assert rig.query("ROLLBACK").status == "I"
    assert not rig.pooler.has_backend()


def test_bounded_clean_up_gets_through_a_long_queue_that_ignores_flush():
    rig = Rig({"max": 0.4}, pooled=True, ignores_flush=True)
    rig.queue_delay = 1.5
    rig.send(query("COMMIT"))
    assert rig.wait(4).commands == ["COMMIT"]


def test_replies_that_an_error_pushes_out_do_not_show_that_flush_works():
    rig = Rig(pooled=True, ignores_flush=True)
    rig.chunk = 1
    rig.send(extended(WRITE) + extended("SELECT fail(1, 0)") + wire.FLUSH)
    assert rig.wait(1).kinds.endswith("E")
    assert not rig.traits.is_known_to_honour_flush()


def test_replies_that_a_full_buffer_pushes_out_do_not_show_that_flush_works():
    rig = Rig(pooled=True, ignores_flush=True)
    rig.send(extended(WRITE) * 2)
    row = wire.message("D", b"\0\1" + (8192).to_bytes(4) + bytes(8192))
    start, end = b"".join(map(wire.message, "12n")), wire.message("C", b"INSERT 0 1\0")
    rig.report(rig.session.server_data, start + row + end)
    assert rig.replies.commands == ["INSERT 0 1"]
    assert not rig.traits.is_known_to_honour_flush()


@pytest.mark.parametrize("lock", ["", ",lock_timeout='50ms'"])
def test_a_batch_with_one_deadline_needs_no_flush(lock):
    rig = Rig(pooled=True, ignores_flush=True)
    rig.query(TIMED + WRITE)
    write = extended(f"/*deadline='{EPOCH + 2}'{lock}*/ {WRITE}")
    rig.send(write * 2)
    rig.wait(0.5)
    assert rig.to_server.count(b"deadline=") == 2
    rig.context.epoch += 1e-6  # no two readings of the clocks agree
    replies = rig.ask(write + SYNC)
    assert (replies.sqlstates, len(replies.commands)) == ([], 3)


def test_a_wait_that_outlasts_its_statement_does_not_put_off_a_reload():
    rig = Rig(pooled=True)
    rig.query(TIMED + WRITE)
    rig.queue_delay = 10
    rig.query(TIMED + WRITE)
    rig.reload({"default": 0.1})
    assert rig.query(WRITE).sqlstates == ["57014"]


def insert(id, takes):
    return f"INSERT INTO t SELECT work({id}, {takes})"


@pytest.fixture(params=[True, False], ids=["random-key", "numbered-key"])
def hasty(request):
    """It answers a cancel before Postgres has it. Every stop is a cancel."""
    rig = Rig({"set_local": False}, pooled=request.param, give_up_after=0.05)
    rig.cancel_lag = 0.015
    return rig


def test_a_cancel_that_was_answered_early_spares_the_next_statement(hasty):
    hasty.cancel_lag = 0.09
    assert hasty.query(TIMED + insert(1, 60)).kinds == "CZ"
    assert hasty.now < 0.065
    assert hasty.query(insert(2, 500)).kinds == "CZ"
    waited = hasty.server.history[-1].started - hasty.cancels[-1].answered
    assert waited == pytest.approx(LATE_CANCEL, abs=0.001)


def test_a_cancel_that_is_seen_to_land_delays_nothing(hasty):
    assert hasty.query(TIMED + insert(1, 500)).sqlstates == ["57014"]
    assert hasty.query(insert(2, 0)).kinds == "CZ"
    assert hasty.now < hasty.cancels[0].landed + 0.001


def test_the_error_of_one_cancel_does_not_account_for_its_repeat(hasty):
    hasty.cancel_lag = 0.03
    assert hasty.query(TIMED + insert(1, 500)).sqlstates == ["57014"]
    assert hasty.now < hasty.cancels[0].landed + 0.001
    assert hasty.query(insert(2, 500)).kinds == "CZ"
    assert [each.fate for each in hasty.cancels] == ["hit", "idle"]


def test_nor_does_the_error_of_the_sessions_own_timer():
    rig = Rig({"set_local": False}, pooled=True, own=60)
    rig.cancel_lag = 0.03
    assert rig.query(TIMED + insert(1, 500)).sqlstates == ["57014"]
    assert rig.query(insert(2, 50)).kinds == "CZ"


def test_a_cancel_that_is_known_to_have_reached_nothing_delays_nothing(hasty):
    hasty.cancels_to_lose, hasty.cancels_answered = 1, False
    assert hasty.query(TIMED + insert(1, 60)).kinds == "CZ"
    hasty.session._watchdog.note_missed_cancel()
    hasty.report(hasty.session.cancel_ended)
    assert hasty.query(insert(2, 0)).kinds == "CZ"
    assert hasty.now < 0.065


@pytest.mark.parametrize(("pid", "waits"), [(4242, False), (7, True)])
def test_only_postgres_itself_is_trusted_to_answer_a_cancel_last(pid, waits):
    rig = Rig(pid=pid)
    rig.query(TIMED + WRITE)
    rig.cancels_to_lose = 1
    assert rig.query(TIMED + "CALL work(2, 60)").kinds == "CZ"
    assert rig.query(insert(3, 0)).kinds == "CZ"
    assert (rig.now > rig.cancels[0].answered + LATE_CANCEL) == waits


@pytest.mark.parametrize("own", [0, 30, 5000])
@pytest.mark.parametrize("budgets", [[80], [80, 20], [20, 80]])
def test_without_flush_the_sessions_lock_timeout_comes_back_in_a_batch(own, budgets):
    rig = Rig(pooled=True, ignores_flush=True, own_lock=9000)
    rig.query("/*lock_timeout='80ms'*/ " + WRITE)
    rig.query(f"SET lock_timeout={own}")
    tags = [f"/*lock_timeout='{each}ms'*/ " for each in budgets]
    replies = rig.ask(b"".join(extended(tag + WRITE) for tag in [*tags, ""]) + SYNC)
    assert replies.sqlstates == []
    first, *_, last = [work.limits[LOCK] for work in rig.server.history[1:]]
    assert (first, last) == (min(own or 9000, budgets[0] + 1), own)


@pytest.mark.parametrize("sql", [WRITE, f"SHOW search_path; {WRITE}"])
def test_a_pooler_whose_key_looks_real_gets_no_block_of_ours(sql):
    rig = Rig(pid=7)
    assert not rig.query(TIMED + sql).errors
    assert b"BEGIN" not in rig.to_server


@pytest.mark.parametrize("is_first", [False, True])
def test_without_flush_a_first_block_does_not_spend_its_budget_waiting_for_our_sync(is_first):
    rig = Rig(pooled=True, ignores_flush=True)
    if not is_first:
        rig.query(TIMED + WRITE)
    steps = [extended(TIMED + sql) for sql in ("BEGIN", WRITE, "COMMIT")]
    assert rig.ask(b"".join(steps) + SYNC).commands == ["BEGIN", "INSERT 0 1", "COMMIT"]


def test_a_flush_behind_a_sync_does_not_reach_the_pooler():
    """As psycopg ends a pipeline. No ReadyForQuery would follow to give the backend back."""
    rig = Rig(pooled=True)
    rig.ask(extended(TIMED + WRITE) + SYNC)
    rig.wait(1)
    rig.to_server.clear()
    assert rig.ask(SYNC + FLUSH).kinds == "Z"
    assert rig.to_server == SYNC
