"""Decides whether a request is sent now, held, or refused. It changes nothing.

Requests without a budget flow as they come. Around one that has a budget there is one batch in
the server at a time. So the transaction status is known when our SQL is chosen, the budget is
worked out when its turn comes, and a cancel cannot reach a neighbour.
"""

from math import inf
from typing import Final

from pgdeadline.policy.budget import Denial
from pgdeadline.protocol.prepared import PreparedNames
from pgdeadline.protocol.reply_queue import Copy
from pgdeadline.protocol.request import NO_STATEMENT
from pgdeadline.session import wording
from pgdeadline.session.admission import Admission
from pgdeadline.session.budgets import Budgets
from pgdeadline.session.context import Backend, Context
from pgdeadline.session.execution import (
    NO_INJECTION,
    Execution,
    Failure,
    Injection,
    Purpose,
    Queue,
    are_all_instant,
    is_in_pooler,
)
from pgdeadline.session.guard import Guard
from pgdeadline.session.injector import TimeoutInjector
from pgdeadline.session.job import Job
from pgdeadline.session.limit_sql import STATEMENT
from pgdeadline.session.opt_out import sets_timeout
from pgdeadline.session.outcomes import CLIENT_CANCEL, DENIED, ERROR, EXPIRED
from pgdeadline.session.reservation import Reservation
from pgdeadline.session.waiting import Hold, Reason, Waiting
from pgdeadline.session.watchdog import Watchdog
from pgdeadline.sql.statement import Kind, SetLocal

MAX_IN_FLIGHT: Final = 10_000  # further requests wait in the client's socket
_JUST_AFTER: Final = 1e-6  # at the floor itself it has not yet expired

Decision = Injection | Hold | Failure  # send it with this SQL of ours, hold it, or refuse it


class Scheduler:
    def __init__(
        self,
        context: Context,
        backend: Backend,
        queue: Queue,
        names: PreparedNames,
        budgets: Budgets,
        injector: TimeoutInjector,
        admission: Admission,
        reservation: Reservation,
        watchdog: Watchdog,
        waiting: Waiting,
        guard: Guard | None,
    ) -> None:
        self._context = context
        self._backend = backend
        self._queue = queue
        self._names = names
        self._budgets = budgets
        self._injector = injector
        self._admission = admission
        self._reservation = reservation
        self._watchdog = watchdog
        self._waiting = waiting
        self._guard = guard

    def decide(self, job: Job, now: float) -> Decision:
        queue, retry, budget = self._queue, self._waiting.retry(), job.budget
        left = inf if budget is None else budget.left(job.start_time, now)
        if self._may_refuse_now():
            refusal = self._refusal(job, left, now)
            if refusal is not None:
                return self._hold_for_retry(now) or refusal
        if self._watchdog.is_cancel_in_flight():
            return Hold(Reason.CANCEL, _deadline_expiry(job) if queue.is_empty() else inf)
        if retry is not None and now < retry.at and queue.is_empty():
            return Hold(Reason.BACKOFF, retry.at)
        needs_slot = self._admission.is_needed_by(job)
        needs_turn = self._guard is not None and self._guard.needs_turn(job, now)
        in_pooler = is_in_pooler(queue)
        reason = None if in_pooler else self._reason_to_wait(job, needs_slot or needs_turn, now)
        if reason is not None and now < self._stops_waiting_at(job, now):
            return self._hold_for_replies(reason, job, now)
        if needs_slot and not self._admission.has_slots_for(job):
            return Hold(Reason.SLOT, min(self._admission.gives_up_at(), _expiry(job)))
        if needs_turn:
            return Hold(Reason.OVERLOAD, _expiry(job))
        if in_pooler:
            return Hold(Reason.POOLER, min(self._reservation.sync_at(), _expiry(job)))

        # One that goes before its turn has only our timer, as its limits would be out of date.
        set_limits = reason is None and (retry is None or not retry.without_limits)
        injection = self._injector.plan(job, left, set_limits, now)
        if queue.is_empty():
            # A question gives the backend back, so it goes first. But we must learn whether Flush
            # is answered while the pooler's queue is still short.
            asks_first = injection.goes_alone and self._backend.upstream.answers_reservations()
            if not asks_first and self._reservation.is_needed_by(job, now):
                return Hold(Reason.POOLER)
            return Hold(Reason.QUESTION, inf, injection) if injection.goes_alone else injection
        needs_answer = injection.goes_alone or self._injector.needs_unread_row(injection)
        if needs_answer and now < self._stops_waiting_at(job, now):
            return self._hold_for_replies(Reason.OWN_LIMITS, job, now)
        if needs_answer and self._injector.has_limits_in_force():
            return Failure(wording.NO_ANSWER_TO_FLUSH, ERROR)  # it would run under those limits
        return NO_INJECTION if injection.goes_alone else injection

    def hold_for_backend(self, job: Job, now: float) -> Hold | None:
        """For a transaction that we have rolled back, whose backend a pooler has taken away."""
        if is_in_pooler(self._queue):
            # A backend is kept only for Reason.POOLER, and we may answer an untimed one ourselves.
            reason = Reason.ANSWER_IN_ORDER if job.budget is None else Reason.POOLER
            return Hold(reason, self._reservation.sync_at())
        needs_one = self._queue.is_empty() and self._reservation.is_needed_by(job, now)
        return Hold(Reason.POOLER) if needs_one else None

    def _may_refuse_now(self) -> bool:
        """An earlier batch may yet end the transaction, and a COPY takes no failing statement."""
        last = self._queue.last()
        return (
            last is None
            or last.subject.waits_for_pooler
            or not (
                self._queue.owes_ready()
                or self._is_behind_own_request()
                or last.subject.job.statement.copy_in
            )
        )

    def _refusal(self, job: Job, left: float, now: float) -> Failure | None:
        request, statement, budget = job.request, job.statement, job.budget
        earlier = self._waiting.refusal()
        if earlier is not None and not (
            earlier.outcome == CLIENT_CANCEL and statement.kind is Kind.CLEANUP
        ):
            return earlier
        if request.too_long:
            return Failure(wording.NO_ROOM if request.no_room else wording.TOO_LONG, ERROR)
        if isinstance(budget, Denial):
            return Failure(wording.denied(job, budget), DENIED)
        if budget is not None and left < budget.rule.floor and statement is not NO_STATEMENT:
            return Failure(wording.expired(job, budget, left, self._waiting.reason()), EXPIRED)
        if not self._names.has_room(request, statement):
            return Failure(wording.TOO_MANY_NAMES, ERROR)
        if self._is_stuck_behind_overdue_work() and not statement.always_starts():
            return Failure(wording.BEHIND_OVERDUE_WORK, EXPIRED)
        refusal = None if self._guard is None else self._guard.refusal(job)
        return refusal or self._admission.refusal(job, now)

    def _hold_for_retry(self, now: float) -> Hold | None:
        """Even a refusal waits, since with anything sent behind it DDL cannot be sent again."""
        last = self._queue.last()
        until = self._waiting.held_since(now) + self._context.give_up_after
        if last is None or until <= now or self._is_stuck_behind_overdue_work():
            return None
        return Hold(Reason.MAY_BE_RETRIED, until) if _may_be_retried(last.subject) else None

    def _is_stuck_behind_overdue_work(self) -> bool:
        """Some poolers run nothing until the batch's Sync, and that is behind this request."""
        first = self._queue.first()
        return (
            first is not None
            and self._watchdog.cancels_landed() >= 2
            and first.subject.job.statement.set_local is SetLocal.ANYWHERE
        )

    def _hold_for_replies(self, reason: Reason, job: Job, now: float) -> Hold:
        refused_at = _deadline_expiry(job) if self._may_refuse_now() else inf
        return Hold(reason, min(refused_at, self._stops_waiting_at(job, now)))

    def _stops_waiting_at(self, job: Job, now: float) -> float:
        """When a request that waits within its batch is sent all the same.

        Some poolers ignore Flush, so the replies would never come. Where the statement ahead has a
        timer or this one a deadline, those end the wait. Otherwise give_up_after does.
        """
        if (
            self._backend.upstream.is_known_to_honour_flush()
            or not self._may_refuse_now()
            or self._queue.size() >= MAX_IN_FLIGHT
            or self._watchdog.due() < inf
            or (_deadline_expiry(job) < inf and not self._is_yet_to_start(job))
        ):
            return inf
        return self._waiting.held_since(now) + self._context.give_up_after

    def _is_yet_to_start(self, job: Job) -> bool:
        """Whether its transaction's time runs only from its turn, and so never while it is held."""
        earlier, transaction = self._budgets.transaction(), job.transaction
        return (
            transaction is not None
            and transaction.deadline == inf
            and (earlier is None or earlier.due == inf or job.starts_by_ending_transaction())
        )

    def _is_behind_own_request(self) -> bool:
        last = self._queue.last()
        return last is not None and (
            last.subject.own_purpose is not None
            or (last.purpose is not None and last.purpose is not Purpose.END_WRAPPER)
        )

    def _reason_to_wait(self, job: Job, needs_slot: bool, now: float) -> Reason | None:
        queue = self._queue
        exchange = queue.last()
        if exchange is None:
            return None
        last = exchange.subject.last_statement or exchange.subject
        if self._is_behind_own_request() or queue.has_tail():
            return Reason.OWN_REQUEST
        if queue.size() >= MAX_IN_FLIGHT:
            return Reason.PIPELINE_FULL
        if last.job.request.executes and last.job.statement.copy_in:
            ended = queue.copy() is Copy.ENDED and not queue.has_syncs_in_copy()
            if not (ended and last.job.observe_only and queue.is_unflushed()):
                return Reason.COPY
        if job.statement is not NO_STATEMENT and last.job.observe_only != job.observe_only:
            return Reason.BUDGET
        # Waiting would take a Flush of ours, and where we only observe we add nothing.
        if last.job.observe_only and queue.is_unflushed() and not self._has_limits(job):
            return None
        if self._may_change_meaning(last, job):
            return Reason.MEANING
        if not last.job.observe_only and (
            job.is_commit() or (last.job.is_commit() and job.statement is not NO_STATEMENT)
        ):
            return Reason.COMMIT
        if needs_slot:
            return Reason.SLOT_IN_USE
        if job.request.too_long:
            return Reason.ANSWER_IN_ORDER
        if queue.owes_ready():
            return self._reason_behind_batch(job)
        if job.budget is not None and self._is_batch_in_pooler(now):
            return None if job.statement is NO_STATEMENT else Reason.BUDGET
        return self._reason_within_batch(last, job)

    def _is_batch_in_pooler(self, now: float) -> bool:
        """Whether it began without a reservation, and has had no answer to show a backend."""
        first = self._queue.first()
        if first is None or first.subject.was_in_block or first.subject.job.budget is not None:
            return False
        return not first.subject.was_in_batch and self._reservation.would_queue(now)

    def _may_change_meaning(self, last: Execution, job: Job) -> bool:
        earlier, between_batches = last.job.statement, self._queue.owes_ready()
        if between_batches and self._names.is_unsettled(job.request):
            return True
        # If it fails short of its COMMIT or ROLLBACK, the transaction and its limits go on.
        enforced = last.transaction is not None and last.transaction.enforced()
        if enforced and last.has_failed():
            return True
        if not last.job.request.executes:
            return False
        if job.statement is NO_STATEMENT:
            return earlier.ends_transaction and enforced and between_batches
        if earlier.ends_transaction and (enforced or self._injector.mender.may_have_leaked()):
            return True
        opts_out = sets_timeout(earlier) and not self._budgets.rule().plain
        return (
            (earlier.changes_dialect and between_batches)
            or bool(earlier.prepares or earlier.deallocates)
            or (opts_out and not last.job.observe_only)
        )

    def _reason_behind_batch(self, job: Job) -> Reason | None:
        exchange = self._queue.last()
        if self._has_limits(job) or (exchange is not None and exchange.subject.in_timed_batch):
            return Reason.BUDGET
        if self._admission.has_tickets() or self._admission.applies_to(job):
            return Reason.SLOT_IN_USE
        transaction = job.transaction
        limited = transaction is not None and min(transaction.due, transaction.idle_limit) < inf
        if limited and not (job.request.synced or job.observe_only):
            return Reason.MEANING  # should it fail, nothing says whether a block is left to time
        pooled = self._backend.is_pooled() and not job.observe_only
        return Reason.ONE_BATCH_IN_POOLER if pooled else None

    def _reason_within_batch(self, last: Execution, job: Job) -> Reason | None:
        earlier, budget = last.job, job.budget
        if _may_be_retried(last) and job.request.kinds != b"S":
            return Reason.MAY_BE_RETRIED
        if job.statement is NO_STATEMENT:
            return None
        if are_all_instant(self._queue):
            # Our SQL for a FunctionCall ends in a Sync, after which an error would not skip it.
            follows = budget is not None or not last.in_timed_batch
            return None if follows and job.request.kinds != b"F" else Reason.BUDGET
        if (
            job.request.streams
            and earlier.prepared is job.prepared
            and not earlier.request.executes
        ):
            return None  # the Bind for the Parse ahead
        if earlier.budget is None:
            timed = self._has_limits(job) or last.in_timed_batch
            return Reason.BUDGET if timed else None
        # A cancel meant for the one ahead can land on this one. That is no matter if it fails the
        # same transaction and the server's own timer makes it rare, or if it is the same work.
        shares_fate = (
            budget is not None
            and budget.transaction.due >= earlier.budget.transaction.due
            and earlier.request.executes
            and job.request.executes
            and earlier.statement.set_local is SetLocal.ANYWHERE
            and job.statement.set_local is SetLocal.ANYWHERE
            and (last.limits()[STATEMENT] != 0 or earlier.prepared is job.prepared)
        )
        return None if shares_fate else Reason.BUDGET

    def _has_limits(self, job: Job) -> bool:
        """Whether it has a budget, or needs SQL of ours."""
        return (
            job.budget is not None
            or job.application_name != b""
            or self._injector.has_limits_in_force()
        )


def _expiry(job: Job) -> float:
    """When it will have too little left to start, if its timeout is running."""
    budget = job.budget
    if budget is None or job.statement is NO_STATEMENT:
        return inf
    timeout_at = job.start_time + budget.timeout - budget.rule.floor + _JUST_AFTER
    return min(timeout_at, _deadline_expiry(job))


def _deadline_expiry(job: Job) -> float:
    """The same while it waits for earlier statements, when only its transaction's time runs."""
    budget = job.budget
    if budget is None or job.statement is NO_STATEMENT:
        return inf
    return budget.transaction.due - budget.rule.floor + _JUST_AFTER


def _may_be_retried(execution: Execution) -> bool:
    first_ddl = execution.job.statement.kind is Kind.UTILITY and not execution.was_in_block
    return first_ddl and execution.data is not None
