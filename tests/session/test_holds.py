"""Each reason to hold a request, forced on a fake clock. Every hold ends, and without an error."""

import pytest

from pgdeadline.policy.tenant import LockRetry, TenantLimits
from pgdeadline.session.scheduler import MAX_IN_FLIGHT
from pgdeadline.session.waiting import Reason
from tests.session.ledger import Ledger
from tests.session.rig import Rig
from tests.support.wire import COPY_DONE, SYNC, TERMINATE, copy_data, extended, query

TIMED = "/*timeout='500ms'*/ "
WORK = "INSERT INTO t SELECT work(1, 80)"
DDL = "/*lock_timeout='20ms'*/ ALTER TABLE t ADD locked(1, 0)"


def own_request(rig):
    rig.query("/*timeout='50ms'*/ BEGIN")
    rig.wait(1)
    rig.send(query("ROLLBACK AND CHAIN") + query(WORK))


def copy(rig):
    rig.send(query("COPY t FROM STDIN") + copy_data("1\n") + COPY_DONE)


def meaning(rig):
    rig.query(TIMED + "BEGIN")
    rig.send(query("ROLLBACK") + query(WORK))


def commit(rig):
    rig.send(query("BEGIN; " + WORK) + query("COMMIT"))


def budget(rig):
    rig.send(query(WORK) + query(TIMED + WORK))


def may_be_retried(rig):
    for sql in (TIMED + WORK, WORK):  # so that no question is left to ask
        rig.query(sql)
    rig.send(extended(DDL) + extended(WORK) + SYNC)


def own_limits(rig):
    rig.send(extended("BEGIN") + extended(TIMED + WORK) + SYNC)


def slot_in_use(rig):
    rig.reload(limits=TenantLimits(concurrency=1))
    rig.send(query(WORK) + query(WORK))


def one_batch_in_pooler(rig):
    rig.send(query(WORK) + query(WORK))


def answer_in_order(rig):
    rig.send(query(WORK) + TERMINATE)


def pipeline_full(rig):
    rig.send(SYNC * (MAX_IN_FLIGHT + 1))
    rig.wait(0)


def cancel(rig):
    rig.reload({"set_local": False})
    rig.cancel_travel = 0.3
    rig.query("/*timeout='50ms'*/ " + WORK)
    rig.send(query(WORK))


def slot(rig):
    rig.reload(limits=TenantLimits(concurrency=1))
    rig.rival(holds=0.1)
    rig.send(query(WORK))


def overload(rig):
    rig.incidents.overload(0.1)
    rig.send(query(WORK))


def question(rig):
    rig.send(query(TIMED + WORK))


def pooler(rig):
    rig.query(TIMED + WORK)
    rig.queue_delay = 0.1
    rig.send(query(TIMED + WORK))


def backoff(rig):
    rig.reload(lock_retry=LockRetry())
    rig.server.locked_until = rig.now + 0.05
    rig.send(query(DDL))
    rig.wait(0.03)


FORCED_BY = {
    Reason.OWN_REQUEST: own_request,
    Reason.COPY: copy,
    Reason.MEANING: meaning,
    Reason.COMMIT: commit,
    Reason.BUDGET: budget,
    Reason.MAY_BE_RETRIED: may_be_retried,
    Reason.OWN_LIMITS: own_limits,
    Reason.SLOT_IN_USE: slot_in_use,
    Reason.ONE_BATCH_IN_POOLER: one_batch_in_pooler,
    Reason.ANSWER_IN_ORDER: answer_in_order,
    Reason.PIPELINE_FULL: pipeline_full,
    Reason.CANCEL: cancel,
    Reason.SLOT: slot,
    Reason.OVERLOAD: overload,
    Reason.QUESTION: question,
    Reason.POOLER: pooler,
    Reason.BACKOFF: backoff,
}


@pytest.mark.parametrize("reason", Reason, ids=lambda reason: reason.name)
def test_a_request_is_held_for_its_reason(reason):
    rig = Rig(
        pooled="POOLER" in reason.name, protect="enforce" if reason is Reason.OVERLOAD else None
    )
    rig.wait(1)  # a real clock never reads 0
    assert rig.session.hold_reason() is None
    FORCED_BY[reason](rig)
    assert rig.session.hold_reason() is reason
    assert not rig.wait(2).errors
    assert rig.session.end() or not rig.session.is_holding()
    assert not Ledger(rig).owed
