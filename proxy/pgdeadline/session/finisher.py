"""Ends an execution whose last reply has come: answers the client, and tells each owner of state.

Some need one more trip to the server first, and their client hears nothing until that is over.
"""

from typing import Final

from pgdeadline.protocol.own_sql import Sql
from pgdeadline.protocol.parameters import Parameters
from pgdeadline.protocol.prepared import PreparedNames
from pgdeadline.protocol.reply_stream import ReplyStream
from pgdeadline.protocol.server_state import ServerState
from pgdeadline.session import wording
from pgdeadline.session.aborted import AbortedTransaction
from pgdeadline.session.blame import Blame
from pgdeadline.session.budgets import Budgets
from pgdeadline.session.bulk_cancel import BulkCancel
from pgdeadline.session.context import Backend
from pgdeadline.session.ending import Ending
from pgdeadline.session.execution import Execution, Failure, Purpose, Queue, Retry, is_instant
from pgdeadline.session.idle import IdleTimers
from pgdeadline.session.injector import TimeoutInjector
from pgdeadline.session.job import NO_JOB
from pgdeadline.session.limit_sql import STATEMENT
from pgdeadline.session.outcomes import CLIENT_CANCEL, ERROR, OK
from pgdeadline.session.reporter import Reporter
from pgdeadline.session.reservation import Reservation
from pgdeadline.session.sender import Sender
from pgdeadline.session.waiting import Reason, Waiting
from pgdeadline.session.watchdog import Watchdog
from pgdeadline.sql.statement import Command
from pgdeadline.wire import messages, quick
from pgdeadline.wire.framing import FAILED, IDLE, IN_BLOCK, ProtocolError

# A limit with less than this to spare could catch our next SQL on a busy server.
_TIGHT: Final = 0.025


def is_close_to_limit(execution: Execution, now: float, margin: float = _TIGHT) -> bool:
    limit = execution.limits()[STATEMENT]
    return limit != 0 and limit / 1000 - (now - execution.sent_at) < margin


class Finisher:
    def __init__(
        self,
        backend: Backend,
        queue: Queue,
        stream: ReplyStream,
        state: ServerState,
        names: PreparedNames,
        parameters: Parameters,
        budgets: Budgets,
        injector: TimeoutInjector,
        reservation: Reservation,
        watchdog: Watchdog,
        blame: Blame,
        aborted: AbortedTransaction,
        idle: IdleTimers,
        waiting: Waiting,
        bulk: BulkCancel,
        sender: Sender,
        reporter: Reporter,
        ending: Ending,
    ) -> None:
        self._backend = backend
        self._queue = queue
        self._stream = stream
        self._state = state
        self._names = names
        self._parameters = parameters
        self._budgets = budgets
        self._injector = injector
        self._reservation = reservation
        self._watchdog = watchdog
        self._blame = blame
        self._aborted = aborted
        self._idle = idle
        self._waiting = waiting
        self._bulk = bulk
        self._sender = sender
        self._reporter = reporter
        self._ending = ending
        self._caught_timer_of: Execution | None = None

    def finish(self, execution: Execution, at_ready: bool, now: float) -> None:
        """`at_ready`: the current message is a ReadyForQuery, which is passed on if it will do."""
        if self._queue.is_empty() and self._follow_up(execution, now):
            if at_ready:
                self._stream.drop()
            return
        started, was_failed = self._watchdog.started(), self._state.status() == FAILED
        # A cancel that came after the attempt's error has found nothing in the server.
        cancelled = execution.retry is not None and self._watchdog.has_client_cancelled()
        self._caught_timer_of = None
        self._note_state(execution)
        self._idle.note_activity(now)
        self._blame.note_finished(execution, now)
        following = self._queue.first()
        if following is None:
            self._watchdog.watch(None, now)
        elif at_ready or following.subject.in_timed_batch or not is_instant(execution):
            self._watchdog.watch(following.subject, now)
        else:  # without a Flush its reply has waited for the next, whose time that was
            self._watchdog.watch(following.subject, max(started, following.subject.sent_at))
            started = now
        if execution.own_purpose is not None or execution.retry is not None:
            if at_ready:
                self._stream.drop()
            if execution.retry is not None:
                self._retry(execution, execution.retry, started, now)
                if cancelled:
                    self._waiting.note_refusal(Failure(wording.USER_CANCEL, CLIENT_CANCEL))
            elif execution.own_purpose is not None:
                self._finish_own(execution, execution.own_purpose, now)
        else:
            self._note_outcome(execution, started, was_failed, now)
            self._answer(execution, at_ready)
        self._sender.tail.follow(now)

    def _follow_up(self, execution: Execution, now: float) -> bool:
        """Whether there was something more to send."""
        status, succeeded = execution.status, execution.outcome == OK
        if not self._ending.takes_requests():
            return False
        if not status:
            # After an error the server ignores everything up to a Sync, and none is coming.
            if succeeded or (execution.own_purpose is None and execution.retry is None):
                return False
            self._sender.sync(execution, Purpose.SYNC)
        elif execution.is_wrapped() and status != IDLE:
            # Our COMMIT could not go with a COPY, or a late timer or cancel kept it from running.
            self._sender.end_wrapper(execution, succeeded)
            if succeeded:
                return True
        elif execution.own_purpose is Purpose.BULK_CANCEL and status != IDLE:
            self._sender.roll_back_bulk(execution)
        elif succeeded and self._may_hit_next_statement(execution, now):
            self._caught_timer_of = execution
            self._sender.catch_late_timer(execution, status == IN_BLOCK, now)
        else:
            return False
        self._watchdog.expect_quick_answer(now)
        return True

    def _may_hit_next_statement(self, execution: Execution, now: float) -> bool:
        """A timer that fires as a statement ends lets it succeed, and fails the next one."""
        if execution is self._caught_timer_of or execution.own_purpose is not None:
            return False
        if execution.status == IN_BLOCK:
            ends = execution.job.statement.ends_transaction
            return not ends and is_close_to_limit(execution, now)
        # In autocommit, an Execute's own Sync catches it. Behind a pooler the backend is gone.
        at_risk = execution.job.request.simple and not self._backend.is_pooled()
        return at_risk and is_close_to_limit(execution, now, 0.001)

    def _note_state(self, execution: Execution) -> None:
        state, job, failed = self._state, execution.job, execution.outcome != OK
        if execution.status:
            state.note_ready(execution.status, not self._queue.owes_ready())
            self._watchdog.note_batch_end()
            if execution.status != IN_BLOCK:
                self._injector.note_undone()
            if execution.status == IDLE and self._queue.is_empty() and not state.is_batch_open():
                self._names.forget_portals()
        elif failed:
            # A COMMIT ends the block even if it fails, provided that it got as far as its Execute.
            ended = job.is_commit() and execution.replies >= len(job.request.kinds) - 1
            state.note_failed_batch(execution.was_in_block and not ended)
        elif execution.commands_done and self._queue.is_empty():
            state.note_portal_done()
        if (
            execution.status == IDLE
            or execution.ended_transaction
            or (failed and not state.in_block())
        ):
            self._injector.mender.note_transaction_end(not failed or job.statement.commits_midway)
        if failed and execution.own_purpose is None:
            if not execution.readies and execution.retry is None:
                state.note_refused_batch()
            if self._queue.is_empty() and not execution.ended_transaction:
                self._budgets.keep_transaction(execution.transaction)
        elif execution.name_change is not None:
            self._names.confirm(execution.name_change)

    def _note_outcome(
        self, execution: Execution, started: float, was_failed: bool, now: float
    ) -> None:
        job, succeeded = execution.job, execution.outcome == OK
        statement = job.statement
        if execution.refusal is not None:
            self._reporter.count_refusal(job, execution.refusal, now)
        else:
            self._reporter.count(job, execution.outcome, started, now)
        self._sender.note_finished(job)
        self._injector.search.note_finished(job)
        if self._aborted.is_open() and not succeeded:
            self._aborted.set_status(FAILED)
        self._budgets.note_finished(job, started, succeeded, was_failed, now)
        if execution.status == IDLE or not (
            succeeded or execution.status or self._state.in_block()
        ):
            undone = was_failed and statement.first_command() is not Command.ROLLBACK
            kept = succeeded and not (undone or self._aborted.is_open())
            self._budgets.note_transaction_end(kept)
        if job.request.executes and (statement.prepares or statement.deallocates):
            self._names.note_sql(statement, job.text, succeeded)

    def _answer(self, execution: Execution, at_ready: bool) -> None:
        stream = self._stream
        last_words = execution.withheld_error or execution.withheld_success
        if last_words:
            stream.write(last_words)
        readies = execution.readies
        if readies:
            reports = self._parameters.catch_up(execution.status == IDLE)
            if reports:
                stream.write(reports)
        status = self._aborted.status_for_client(execution.status)
        if at_ready and readies == 1 and status == execution.status:
            return
        if at_ready:
            stream.drop()
        if readies:
            stream.write(messages.READY[status] * readies)

    def _retry(self, execution: Execution, retry: Retry, started: float, now: float) -> None:
        self._waiting.send_again(retry, execution.job, started)
        if retry.begin and self._ending.takes_requests():
            self._sender.send_own(Sql((b"ROLLBACK", retry.begin)), Purpose.BEGIN_AGAIN, now)
            self._state.note_own_begin(retry.begin)

    def _finish_own(self, execution: Execution, purpose: Purpose, now: float) -> None:
        """Raises ProtocolError."""
        failed = execution.outcome != OK
        if purpose is Purpose.SYNC or (purpose is Purpose.MEND_POOLED and execution.job is NO_JOB):
            return
        if purpose is Purpose.BULK_CANCEL:
            self._bulk.note_finished(execution)
            return
        if purpose is Purpose.RESERVE:
            self._reservation.note_answered(now)
            if self._waiting.reason() is not Reason.POOLER:
                self._sender.release_backend(now)
            return
        if purpose is Purpose.ROLL_BACK or purpose is Purpose.BEGIN_AGAIN:
            if execution.status != (IDLE if purpose is Purpose.ROLL_BACK else IN_BLOCK):
                why = "the transaction could not be rolled back"
                self._ending.lose_server(wording.unknown_outcome(why), now)
            elif purpose is Purpose.ROLL_BACK and len(execution.own_rows) == 3:
                isolation, read_only, deferrable = map(_first_value, execution.own_rows)
                self._aborted.note_characteristics(isolation, read_only, deferrable)
            elif purpose is Purpose.ROLL_BACK and not failed:
                raise ProtocolError("SHOW returned no row")
            return
        # If it was cancelled, or has taken the client's work down with it, the request must say so.
        stopped = failed and execution.outcome != ERROR
        has_cost_work = execution.status != IDLE or execution.was_in_batch
        # What fails a mere SHOW would have failed the request.
        if stopped or (failed and (has_cost_work or purpose is Purpose.FIND_LEAK)):
            self._waiting.note_refusal(Failure(execution.withheld_error, execution.outcome))
        rows = () if failed else execution.own_rows
        if purpose is Purpose.FIND_SAVER:
            name = self._injector.search.read(rows, stopped)
            if name:
                self._log_saver(name.decode(errors="replace"))
        elif purpose is Purpose.CHECK_BACKEND:
            if self._injector.mender.read_check(rows, now):
                self._log_saver(None)
        elif not stopped and purpose not in (Purpose.SET_LIMITS, Purpose.MEND_POOLED):
            self._injector.read_answer(purpose, rows)

    def _log_saver(self, name: str | None) -> None:
        self._reporter.log(
            "only cancels stop work in this database: a function saves statement_timeout",
            database=self._backend.account.database,
            function=name,
            fix="replace the function's save and restore with a SET clause",
        )


def _first_value(row: bytes) -> bytes:
    values = quick.row_values(row)
    return (values[0] if values else None) or b""
