"""Takes the client's requests in order, and has each decided on and carried out."""

from math import inf
from typing import Final

from pgdeadline.protocol.client_reader import ClientReader, describe_fault
from pgdeadline.protocol.parameters import Parameters
from pgdeadline.protocol.prepared import PreparedNames
from pgdeadline.protocol.reply_queue import Copy
from pgdeadline.protocol.reply_stream import ReplyStream
from pgdeadline.protocol.request import Request, RequestType
from pgdeadline.protocol.server_state import Batch, ServerState
from pgdeadline.session.aborted import AbortedTransaction
from pgdeadline.session.admission import Admission
from pgdeadline.session.budgets import Budgets
from pgdeadline.session.context import Backend
from pgdeadline.session.ending import Ending
from pgdeadline.session.execution import Failure, Injection, Purpose, Queue, has_work
from pgdeadline.session.guard import Guard
from pgdeadline.session.idle import IdleTimers
from pgdeadline.session.job import Job
from pgdeadline.session.reservation import FLUSH_PATIENCE
from pgdeadline.session.rollback import IdleRollback
from pgdeadline.session.scheduler import Scheduler
from pgdeadline.session.sender import Sender
from pgdeadline.session.waiting import Hold, Reason, Waiting
from pgdeadline.session.watchdog import Watchdog
from pgdeadline.sql.reader import SLICE
from pgdeadline.wire import errors, messages
from pgdeadline.wire.framing import FAILED

MAX_REQUESTS: Final = 32  # in one call, and fewer if their texts take work
_WORK: Final = 2 * SLICE
_REQUEST_COST: Final = _WORK // MAX_REQUESTS


class Dispatcher:
    """Each method that returns a bool says whether the request is dealt with, or else held."""

    def __init__(
        self,
        backend: Backend,
        reader: ClientReader,
        queue: Queue,
        stream: ReplyStream,
        state: ServerState,
        names: PreparedNames,
        parameters: Parameters,
        budgets: Budgets,
        admission: Admission,
        watchdog: Watchdog,
        aborted: AbortedTransaction,
        idle: IdleTimers,
        waiting: Waiting,
        scheduler: Scheduler,
        sender: Sender,
        rollback: IdleRollback,
        ending: Ending,
        guard: Guard | None,
    ) -> None:
        self._backend = backend
        self._reader = reader
        self._queue = queue
        self._stream = stream
        self._state = state
        self._names = names
        self._parameters = parameters
        self._budgets = budgets
        self._admission = admission
        self._watchdog = watchdog
        self._aborted = aborted
        self._idle = idle
        self._waiting = waiting
        self._scheduler = scheduler
        self._sender = sender
        self._rollback = rollback
        self._ending = ending
        self._guard = guard
        self._warned_of_tag = False
        self._behind = False

    def is_behind(self) -> bool:
        """Whether `advance` stopped only so that other sessions get their turn."""
        return self._behind

    def advance(self, now: float) -> None:
        """Deals with as much of the client's input as it can, within a budget of work."""
        reader, waiting = self._reader, self._waiting
        work, self._behind = 0, False
        while self._ending.takes_requests():
            if work >= _WORK:
                self._behind = reader.backlog() > 0
                break
            retry = waiting.retry()
            if retry is not None:
                if not self._schedule(retry.request, retry.data, now):
                    return
            else:
                request = reader.peek(self._parameters.dialect(), self._aborted.is_open())
                if request is None:
                    reader.take_work()
                    break
                if not self._dispatch(request, reader.data(), now):
                    return
                reader.take()
            work += _REQUEST_COST + reader.take_work()
            waiting.clear()
            self._admission.note_dispatched(has_work(self._queue), now)
            if self._guard is not None:
                self._guard.note_dispatched(now)
        # A timer can be trusted only if the end of its statement will show.
        last = self._queue.last()
        if last is not None and self._queue.is_unflushed():
            timed = last.subject.in_timed_batch
            if timed or not (self._budgets.transaction() is None or self._budgets.only_observes()):
                self._queue.flush()

    def adopt_reload(self) -> None:
        if self._budgets.is_reloaded() and self._idle.is_between_transactions():
            self._budgets.adopt_policies()
            self._idle.read_policy()

    def _dispatch(self, request: Request, data: bytes, now: float) -> bool:
        queue, type = self._queue, request.type
        if type is RequestType.CONTINUATION:
            if queue.is_mid_message():
                queue.stream(data, request.streams)
                self._watchdog.note_upload(now)
        elif type is RequestType.COPY_DATA or type is RequestType.COPY_END:
            return self._copy(request, data, now)
        elif type is RequestType.TERMINATE:
            return self._terminate(now)
        elif type is RequestType.MALFORMED:
            if not queue.is_empty() and queue.copy() is Copy.NONE:
                return self._hold(Hold(Reason.ANSWER_IN_ORDER), None, now)
            self._ending.refuse_client(describe_fault(data))
        elif queue.copy() is Copy.IN:
            queue.send_during_copy(data, type is RequestType.SYNC)
            if request.streams:
                queue.begin_stream()
        elif self._state.is_skipping():
            return self._skip(request, data, now)
        elif type is RequestType.FLUSH:
            # Outside a batch it does nothing, yet an older PgBouncer ties up a backend for it.
            if self._state.is_batch_open() or not self._backend.is_pooled():
                queue.send_flush()
        elif type is RequestType.SYNC and self._may_add_sync():
            self._sender.add_sync()
        else:
            return self._schedule(request, data, now)
        return True

    def _schedule(self, request: Request, data: bytes, now: float) -> bool:
        waiting, admission = self._waiting, self._admission
        admission.review(has_work(self._queue), now)
        self.adopt_reload()
        if self._idle.session_due(has_input=True) <= now:
            self._ending.terminate(self._idle.farewell(now))
            return False
        overdue = None
        if self._idle.transaction_due() <= now and not self._watchdog.is_cancel_in_flight():
            overdue = self._rollback.expire(now, has_request=True)
            if self._aborted.is_open():
                return self._hold(Hold(Reason.OWN_REQUEST), None, now)
        if self._aborted.is_open():
            if has_work(self._queue) and not self._rollback.continues_release(request):
                return self._hold(Hold(Reason.ANSWER_IN_ORDER), None, now)
            if self._watchdog.is_cancel_in_flight():
                return self._hold(Hold(Reason.CANCEL), None, now)
            if self._rollback.answers(request):
                return self._answer_in_aborted(request, data, now)

        has_queued = admission.has_tickets() or (
            self._guard is not None and self._guard.has_asked()
        )
        job = self._budgets.plan(request, waiting.on_proxy_since(now), has_queued, now)
        decision = overdue or self._scheduler.decide(job, now)
        while isinstance(decision, Hold):
            if not self._start_waiting(decision, job, now):
                return self._hold(decision, job, now)
            decision = self._scheduler.decide(job, now)
        self._warn_of_tag(job)
        if isinstance(decision, Failure):
            if self._aborted.is_open():
                self._aborted.set_status(FAILED)
            if self._guard is not None:
                self._guard.note_refused(decision, now)
            self._sender.refuse(job, decision, waiting.retry(), now)
        else:
            self._send(job, data, decision, now)
        return True

    def _answer_in_aborted(self, request: Request, data: bytes, now: float) -> bool:
        job, refusal = self._rollback.plan(request, now), self._waiting.refusal()
        if refusal is not None and job.budget is not None:
            self._aborted.set_status(FAILED)
            self._sender.refuse(job, refusal, None, now)
            return True
        while (hold := self._scheduler.hold_for_backend(job, now)) is not None:
            if not self._sender.reserve_backend(job, now):
                return self._hold(hold, job, now)
        self._rollback.answer(job, data, now)
        return True

    def _send(self, job: Job, data: bytes, injection: Injection, now: float) -> None:
        if job.budget is not None or injection.sql is not None:
            self._queue.flush()  # seeing each reply as it happens tells us whose timer runs
        elif job.observe_only:
            self._admission.note_observed(job, now)
        if job.statement.in_block_after and job.statement.always_starts():
            self._admission.owe()  # clean-up takes no slot, even where it chains a transaction
        self._sender.send(job, data, injection, self._waiting.retry(), now)

    def _start_waiting(self, hold: Hold, job: Job, now: float) -> bool:
        """Asks for what the request lacks. If that was not yet asked for, it is decided anew."""
        if hold.reason is Reason.SLOT and self._admission.must_ask_for(job):
            self._admission.ask(job, now)
            return True
        if hold.reason is Reason.OVERLOAD:
            return self._guard is not None and self._guard.ask(job, now)
        question = hold.question
        if question is not None:
            self._waiting.hold(hold, job, now)
            self._sender.ask(job, question, now)
            return self._backend.is_pooled()
        return hold.reason is Reason.POOLER and self._sender.reserve_backend(job, now)

    def _hold(self, hold: Hold, job: Job | None, now: float) -> bool:
        """Also has the server send the replies that the request is waiting for."""
        queue, last = self._queue, self._queue.last()
        if last is not None and last.purpose is None and not last.is_synced():
            # Some poolers ignore Flush, and none ignores Sync. The server does, during a COPY.
            earlier = last.subject.job
            plain = not (earlier.statement.copy_in or earlier.observe_only)
            if self._aborted.is_open():
                self._sender.sync(last.subject, Purpose.SYNC)
            elif plain and job is not None and self._may_sync(hold, job):
                sync_at = self._sync_at(hold, now)
                if sync_at <= now:
                    self._sender.sync(last.subject, Purpose.SYNC)
                else:
                    hold = Hold(hold.reason, min(hold.until, sync_at), hold.question)
        self._waiting.hold(hold, job, now)
        queue.flush()
        return False

    def _sync_at(self, hold: Hold, now: float) -> float:
        """A pooler that refuses blocks lets one through that begins and ends between two Syncs."""
        if not (self._state.in_block() and self._backend.may_refuse_blocks()):
            return now
        if self._backend.upstream.is_known_to_honour_flush():
            return inf
        # Should it ignore Flush, most of the budget must be left.
        since, due = self._waiting.held_since(now), min(hold.until, self._watchdog.due())
        return since + min(FLUSH_PATIENCE, (due - since) / 4)

    def _may_sync(self, hold: Hold, job: Job) -> bool:
        if hold.reason is Reason.CANCEL or self._queue.owes_ready():
            return False  # an unanswered batch may yet fail short of its BEGIN
        # Between transactions a pooler takes the backend away, and the unnamed statement with it.
        keeps_unnamed = self._state.in_block() or self._names.is_unnamed_free(job.request)
        return self._state.is_sync_harmless() and keeps_unnamed

    def _may_add_sync(self) -> bool:
        last = self._queue.last()
        return (
            last is not None
            and last.purpose is None
            and not last.is_synced()
            and last.subject.job.prepared is not None
            and not self._watchdog.is_cancel_in_flight()
        )

    def _skip(self, request: Request, data: bytes, now: float) -> bool:
        """After an error, everything is ignored up to a Sync."""
        syncs = request.synced and not request.simple
        if syncs and self._watchdog.is_cancel_in_flight():
            return self._hold(Hold(Reason.CANCEL), None, now)
        if self._state.batch() is Batch.FAILED:
            self._ignore(request, data.removesuffix(messages.SYNC) if syncs else data)
        if syncs:
            self._sender.answer_sync(now)
        return True

    def _ignore(self, request: Request, data: bytes) -> None:
        """The server would ignore it. Where we only observe, that is left to the server."""
        observes = self._budgets.only_observes() and not self._aborted.is_open()
        if data and observes and self._queue.is_empty() and not request.too_long:
            self._queue.send_unanswered(data)
            if request.streams:
                self._queue.begin_stream()

    def _copy(self, request: Request, data: bytes, now: float) -> bool:
        queue, last = self._queue, self._queue.last()
        if last is None or last.purpose is not None or self._state.is_skipping():
            self._ignore(request, data)  # the rest of a COPY that has failed
        elif last.subject.job.statement.copy_in and queue.copy() is not Copy.IN:
            # For CopyInResponse, so that we know which Syncs the server ignores. It needs no Flush.
            if queue.copy() is not Copy.NONE or not last.subject.job.request.executes:
                queue.flush()
            self._waiting.hold(Hold(Reason.COPY), None, now)
            return False
        elif request.type is RequestType.COPY_END:
            queue.end_copy(data)
        else:
            queue.send_unanswered(data)
        return True

    def _terminate(self, now: float) -> bool:
        copy, last = self._queue.copy(), self._queue.last()
        if last is None:
            self._ending.terminate()
        elif copy is Copy.IN or copy is Copy.BOTH or self._may_never_answer(last.subject.job):
            self._ending.abandon(now)
        else:
            self._ending.start_grace(now)
            self._hold(Hold(Reason.ANSWER_IN_ORDER), None, now)
        return False

    def _may_never_answer(self, job: Job) -> bool:
        """Some poolers ignore Flush, and no timer ends the wait for what we only observe."""
        unsure = self._backend.is_pooled() and not self._backend.upstream.is_known_to_honour_flush()
        return job.observe_only and unsure and not self._queue.owes_ready()

    def _warn_of_tag(self, job: Job) -> None:
        """Once a session, since an app would repeat its mistake in every statement."""
        tags = job.statement.tags
        if tags is None or tags.problem is None or self._warned_of_tag or job.observe_only:
            return
        if not self._stream.is_mid_row():
            self._warned_of_tag = True
            self._stream.write(errors.warning(f"pgdeadline: {tags.problem}"))
