"""Batches, retries and refusals that meet at an awkward moment, on a fake clock."""

from pgdeadline.policy.tenant import LockRetry, TenantLimits
from tests.session.model import LOCK
from tests.session.rig import Rig
from tests.support import wire
from tests.support.wire import FLUSH, SYNC, extended, query

TIMED = "/*timeout='50ms'*/ "
WRITE = "INSERT INTO t SELECT work(1, 0)"
SOLITARY = TIMED + "ALTER EXTENSION solitary(2, 0)"


def test_a_timed_parse_is_seen_to_end_though_a_close_follows():
    rig = Rig()
    rig.send(wire.parse(TIMED + WRITE, "a") + wire.close_statement("a"))
    rig.wait(3)
    assert (rig.replies.kinds, rig.cancels) == ("13", [])


def test_a_copy_is_not_sent_again_without_its_data():
    rig = Rig()
    rig.query(TIMED + WRITE)
    rig.server.may_call = False
    data = query(TIMED + "COPY t FROM STDIN") + wire.copy_data("1\n") + wire.COPY_DONE
    assert rig.ask(data).sqlstates == ["42501"]
    assert rig.ask(data).kinds == "GCZ"


def test_a_refused_query_that_starts_with_commit_keeps_the_deadline():
    rig = Rig()
    rig.query(TIMED + "BEGIN")
    assert rig.query(f"/*timeout='0ms'*/ COMMIT; {WRITE}").status == "E"
    rig.wait(0.11)
    assert rig.server.status == "I"


def test_a_sync_behind_a_query_that_fails_short_of_its_commit_keeps_the_deadline():
    rig = Rig()
    rig.query(TIMED + "BEGIN")
    rig.send(query("RELEASE s; COMMIT") + SYNC)
    rig.wait(0.11)
    assert rig.server.status == "I"


def test_a_block_in_which_our_own_sql_failed_can_be_rolled_back():
    rig = Rig()
    rig.query(TIMED + WRITE)
    rig.query(TIMED + "BEGIN")
    rig.server.may_call = False
    rig.ask(wire.parse(WRITE) + wire.bind() + FLUSH, until="2")
    assert rig.ask(wire.execute() + SYNC).sqlstates == ["42501"]
    assert rig.wait(1) == []
    assert rig.server.status == "I"


def test_a_late_timer_that_our_sync_takes_fails_its_own_statement():
    rig = Rig()
    rig.query("BEGIN")
    rig.query(TIMED + WRITE)
    rig.send(extended(TIMED + "INSERT INTO t SELECT work(2, 51)") + query("COMMIT"))
    assert rig.wait(1).kinds == "12nE"


def test_a_statement_behind_a_chain_that_fails_waits_for_its_slot():
    rig = Rig(limits=TenantLimits(concurrency=1))
    rig.rival(holds=1)
    rig.send(query("ROLLBACK AND CHAIN") + query(WRITE))
    rig.wait(2)
    assert rig.server.history[0].started >= 1


def test_a_revoked_set_config_fails_only_one_pipeline():
    rig = Rig()
    rig.query(TIMED + WRITE)
    rig.server.may_call = False
    batch = extended(TIMED + WRITE) * 2 + SYNC
    assert [rig.ask(batch).sqlstates for _ in range(2)] == [["42501"], []]


def test_a_refusal_after_an_idle_rollback_leaves_the_block_failed():
    rig = Rig()
    rig.query(TIMED + "BEGIN")
    rig.wait(1)
    assert rig.query(f"/*timeout='0ms'*/ ROLLBACK; {WRITE}").status == "E"


def test_a_transaction_is_idle_from_its_last_sync():
    rig = Rig({"idle_in_transaction": 0.3})
    rig.query("BEGIN")
    rig.ask(extended("SELECT fail(1, 0)") + query("COMMIT"), until="E")
    rig.wait(0.2)
    rig.ask(SYNC)
    rig.wait(0.2)
    assert rig.rollbacks == []


def test_ddl_that_refuses_the_transaction_of_our_question_is_sent_again():
    rig = Rig(may_call=False)
    rig.ask(wire.parse(SOLITARY) + FLUSH, until="1")
    assert rig.ask(wire.bind() + wire.execute() + SYNC).kinds == "2CZ"


def test_a_refusal_waits_for_ddl_that_may_be_sent_again():
    rig = Rig()
    rig.query(TIMED + WRITE)
    replies = rig.ask(extended(SOLITARY) + extended("/*timeout='0ms'*/" + WRITE) + SYNC)
    assert (replies.commands, replies.sqlstates) == (["ALTER 0 2"], ["57014"])


def test_a_lock_budget_does_not_outlive_a_slow_statement():
    rig = Rig()
    rig.send(extended("/*lock_timeout='20ms'*/ SELECT work(2, 3000)") + query(WRITE))
    assert not rig.wait(4).errors
    assert [work.limits[LOCK] for work in rig.server.history] == [21, 0]


def test_nor_where_flush_is_ignored():
    rig = Rig(pooled=True, ignores_flush=True)
    replies = rig.ask(extended("/*lock_timeout='20ms'*/ SELECT work(2, 0)") + query(WRITE))
    assert (replies.sqlstates, len(rig.server.history)) == (["57014"], 1)


def test_pipelined_ddl_with_a_long_lock_budget_is_tried_again():
    rig = Rig({"lock": 2.0}, lock_retry=LockRetry())
    rig.server.locked_until = 3
    replies = rig.ask(extended("ALTER TABLE t ADD locked(2, 0)") + extended(WRITE) + SYNC)
    assert (replies.sqlstates, rig.server.committed) == ([], [2, 1])


def test_where_flush_is_ignored_an_execute_takes_the_lock_budget_out_itself():
    rig = Rig(pooled=True, ignores_flush=True)
    batch = extended("/*lock_timeout='20ms'*/ SELECT work(2, 0)") + extended(WRITE) + SYNC
    assert not rig.ask(batch).errors
    assert [work.limits[LOCK] for work in rig.server.history] == [21, 0]


def test_set_config_revoked_during_a_near_miss_fails_only_that_block():
    rig = Rig()
    rig.query("BEGIN")
    rig.send(query(TIMED + "INSERT INTO t SELECT work(2, 40)"))
    rig.wait(0.02)
    rig.server.may_call = False
    assert rig.wait(0.1).sqlstates == ["42501"]
    rig.query("ROLLBACK; BEGIN")
    assert not rig.query(TIMED + WRITE).errors


def test_no_sync_of_ours_commits_a_batch_whose_block_never_began():
    rig = Rig()
    batch = extended(WRITE) + extended(TIMED + "SELECT fail(3, 0)") + SYNC
    rig.send(query("SELECT fail(2, 0); BEGIN") + batch)
    assert rig.wait(1).sqlstates == ["22012", "22012"]
    assert rig.server.committed == []


def test_a_block_that_never_began_is_not_rolled_back():
    rig = Rig({"idle_in_transaction": 0.3})
    rig.send(query("SELECT fail(2, 0); BEGIN") + extended("ROLLBACK TO s"))
    rig.wait(1)
    assert (rig.ask(SYNC).status, rig.rollbacks) == ("I", [])


def test_a_block_that_got_no_slot_needs_one_after_a_chain():
    rig = Rig(limits=TenantLimits(concurrency=1, queue=0))
    rig.query(TIMED + "BEGIN")
    rig.wait(1)
    rig.rival(holds=5)
    for _ in range(2):
        rig.query("ROLLBACK AND CHAIN")
        assert rig.query(WRITE).sqlstates == ["53000"]


def test_a_block_whose_rollback_is_skipped_keeps_its_limits():
    for failing in (extended("ROLLBACK TO s"), wire.parse("pgdeadline", "a")):
        rig = Rig({"idle_in_transaction": 0.3})
        rig.query("BEGIN")
        rig.send(failing + extended("ROLLBACK") + SYNC + SYNC)
        assert rig.wait(0.1).status == "E"
        rig.wait(0.3)
        assert rig.server.status == "I"


def test_no_block_is_chained_to_a_commit_that_our_sql_has_failed():
    rig = Rig({"lock": 0.04})
    rig.query("BEGIN")
    rig.query(WRITE)
    rig.server.may_call = False
    replies = rig.query("COMMIT AND CHAIN")
    assert (replies.sqlstates, replies.status) == (["42501"], "E")
