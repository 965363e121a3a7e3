"""Carries out decisions: sends a request with our SQL, refuses it, or sends SQL of ours alone.

It tells each owner of state what has been sent.
"""

import re
from typing import Final

from pgdeadline.protocol import extended_query, own_sql
from pgdeadline.protocol.own_sql import Sql
from pgdeadline.protocol.parameters import Parameters
from pgdeadline.protocol.prepared import Prepared, PreparedNames
from pgdeadline.protocol.reply_stream import ReplyStream
from pgdeadline.protocol.request import NO_STATEMENT, Request, RequestType
from pgdeadline.protocol.server_state import Block, ServerState
from pgdeadline.session import bulk_cancel, retries
from pgdeadline.session.aborted import AbortedTransaction
from pgdeadline.session.budgets import Budgets
from pgdeadline.session.context import Backend, Context
from pgdeadline.session.execution import (
    NO_INJECTION,
    Execution,
    Failure,
    Injection,
    Purpose,
    Queue,
    Retry,
)
from pgdeadline.session.idle import IdleTimers
from pgdeadline.session.injector import TimeoutInjector
from pgdeadline.session.job import NO_JOB, Job
from pgdeadline.session.limit_sql import LOCK
from pgdeadline.session.reporter import Reporter
from pgdeadline.session.reservation import Reservation
from pgdeadline.session.tail import Tail
from pgdeadline.session.watchdog import Watchdog
from pgdeadline.sql.statement import Command
from pgdeadline.wire import messages, quick
from pgdeadline.wire.framing import length_at

_COMMIT: Final = quick.query(b"COMMIT")  # which rolls a failed block back, without complaint
_ROLLBACK: Final = quick.query(b"ROLLBACK")
_COMMENTS: Final = rb"(?:[\s;]|/\*[ -)+-.0-~]*+\*/)*+"  # ASCII only, so positions stay the same
_TRANSACTION_COMMAND: Final = re.compile(_COMMENTS + rb"([\w\s,]++)" + _COMMENTS)


class Sender:
    def __init__(
        self,
        context: Context,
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
        aborted: AbortedTransaction,
        idle: IdleTimers,
        reporter: Reporter,
    ) -> None:
        self._context = context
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
        self._aborted = aborted
        self._idle = idle
        self._reporter = reporter
        self.tail: Final = Tail(backend, queue, state, names, injector.mender, watchdog)
        self._commit_in_flight = False
        # Behind a pooler, the last unnamed statement that came without its Bind, and its Parse.
        self._unnamed: Prepared | None = None
        self._unnamed_parse = b""

    def may_be_committing(self) -> bool:
        """An explicit COMMIT counts until all that was pipelined with it has been answered."""
        return self._commit_in_flight and not self._queue.is_empty()

    def send(
        self, job: Job, data: bytes, injection: Injection, attempt: Retry | None, now: float
    ) -> None:
        queue, state, request = self._queue, self._state, job.request
        self._reservation.end()
        self._commit_in_flight = job.is_commit() or self.may_be_committing()
        self.tail.note_request(job)
        execution = self._execution(job, injection, now)
        has_own = request.executes and not job.starts_by_ending_transaction()
        execution.transaction = job.transaction if has_own else self._budgets.transaction()
        if retries.is_worth_keeping(execution, len(data)) and not state.has_work():
            execution.data, execution.lone_begin = data, state.lone_begin()
            execution.rows_before = self._stream.rows_passed()
        execution.attempt = attempt
        self._watch_if_first(execution)

        if self._aborted.is_open() and request.executes and not injection.wraps:
            # Its ROLLBACK needs something to roll back. If the Query fails, we roll back again.
            execution.transaction = self._aborted.transaction()
            queue.send(quick.query(self._aborted.begin()), b"Q", execution, Purpose.BEGIN_AGAIN)
            self._aborted.close()
        if self._backend.is_pooled():
            self._carry_unnamed(execution, data)
        if attempt is not None and request.parses and self._backend.is_pooled():
            # The pooler remembers the name from the Parse that was skipped.
            close = messages.Close.build(kind=b"S", name=request.parses)
            queue.send(close, b"C", execution, Purpose.FORGET_NAME)
        if injection.sql is not None:
            self._send_ahead(execution, injection.sql, request)
        if self._names.must_close_unnamed(request) and not self._backend.replication:
            queue.send(own_sql.CLOSE_UNNAMED, b"C", execution, Purpose.CLOSE_UNNAMED)
        if injection.extends:
            self._send_extended(execution, request)
        else:
            queue.send(_without_deadline_comment(job, data), request.kinds, execution, None)
        if request.streams:
            queue.begin_stream()
        self._note_injection(injection, now)
        if injection.wraps and not (job.statement.copy_in or self._aborted.is_open()):
            self.end_wrapper(execution, True)

        execution.name_change = self._names.note_request(request, job.prepared)
        if injection.extends:
            self._names.borrow_unnamed(None)  # a Query would have left none
        self._budgets.note_sent(job, now)
        state.note_request(request, job.statement, job.text)
        if request.executes:
            self._note_statement(job, injection)

    def undo_wrapper(self) -> None:
        """Rolls back the block around the last request, which a refused COMMIT must not keep."""
        last = self._queue.last()
        assert last is not None
        if not last.is_synced():
            self.sync(last.subject, Purpose.SYNC)  # an error would skip our ROLLBACK
        self._send_alone(last.subject, Sql((b"ROLLBACK",)), Purpose.END_WRAPPER, True)

    def note_finished(self, job: Job) -> None:
        if job.prepared is self._unnamed and job.request.executes and self._queue.is_empty():
            self._unnamed_parse = b""

    def add_sync(self) -> None:
        """The client's Sync joins the statement before it, which is still unanswered."""
        self._queue.add_sync()
        self._state.note_sync()
        self._budgets.note_sync()

    def refuse(self, job: Job, failure: Failure, attempt: Retry | None, now: float) -> None:
        """Fails a request without running it, just as an error from the server would have."""
        state, request = self._state, job.request
        self._injector.note_sent(NO_INJECTION, now)
        self.release_backend(now)
        # One that starts with COMMIT has the limits of the next transaction, which never begins.
        joins = request.executes and not job.starts_by_ending_transaction()
        if state.in_block() and joins and self._queue.is_empty():
            self._budgets.keep_transaction(job.transaction)
        # The client has seen the Parse of an earlier attempt succeed.
        replaces = request.replaces_unnamed() and not (attempt is not None and attempt.replies_had)
        if not (state.is_batch_open() or state.block() is Block.OPEN):
            if replaces:
                self._names.forget_unnamed()
            self._reporter.count_refusal(job, failure, now)
            self._idle.note_activity(now)
            self._stream.write(failure.error)
            if request.synced:
                self.answer_sync(now)
            else:
                state.note_refused_batch()
            return
        execution = self._execution(job, NO_INJECTION, now)
        execution.refusal = failure
        self._watch_if_first(execution)
        if request.type is RequestType.QUERY:
            data, kinds = own_sql.FAILING_QUERY, b"Q"
        else:
            data, kinds = own_sql.failing_parse(self._names)
            if request.synced:
                data, kinds = data + messages.SYNC, kinds + b"S"
        self._queue.send(data, kinds, execution, Purpose.FAIL)
        if replaces:
            execution.name_change = self._names.note_refused_unnamed()
        if request.synced:
            state.note_sync()
        else:
            state.note_failed_batch(state.in_block())

    def answer_sync(self, now: float) -> None:
        """With the server's help only if it has a batch to end."""
        if self._state.is_batch_open():
            execution = self._execution(NO_JOB, NO_INJECTION, now)
            self._watch_if_first(execution)
            self._queue.send(messages.SYNC, b"S", execution, None)
        else:
            status = self._aborted.status_for_client(self._state.status())
            self._stream.write(self._parameters.catch_up(False) + messages.READY[status])
            self._idle.note_activity(now)
        self._state.note_sync()
        self._budgets.note_sync()

    def ask(self, job: Job, injection: Injection, now: float) -> None:
        """Sends SQL whose answer the request needs, on that request's clock."""
        state, backend, sql = self._state, self._backend, injection.sql
        assert sql is not None
        execution = self._execution(job, injection, now)
        execution.own_purpose = injection.purpose
        between_transactions = not (execution.was_in_block or execution.was_in_batch)
        execution.waits_for_pooler = between_transactions and backend.is_pooled()
        self._reservation.end()
        self._watch_if_first(execution)
        self._note_injection(injection, now)
        as_query = job.request.type is RequestType.QUERY
        if as_query and (state.in_block() or not state.has_executed()):
            self._send_query(execution, sql, injection.purpose)
        else:
            hides_block = state.in_block() and backend.may_refuse_blocks()
            will_flush = hides_block and backend.upstream.is_known_to_honour_flush()
            sync = state.is_sync_harmless() and not will_flush
            self._send_alone(execution, sql, injection.purpose, sync)

    def reserve_backend(self, job: Job, now: float) -> bool:
        """Starts or goes on with the wait for a pooler's backend. False if it sent nothing."""
        last = self._queue.last()
        if last is None and job.budget is not None:
            self._send_to_pooler(own_sql.CLOSE_OWN_PORTAL, b"C", Purpose.RESERVE, now)
            self._queue.flush()
            self._reservation.note_queued(job, job.budget.left(job.start_time, now), now)
        elif last is not None and self._reservation.sync_at() <= now:
            self._queue.send(messages.SYNC, b"S", last.subject, Purpose.SYNC)
            self._reservation.note_synced(now)
        else:
            return False
        return True

    def release_backend(self, now: float) -> None:
        """Gives back one that was reserved for a request that is not going to be sent."""
        if self._reservation.end():
            self._send_to_pooler(messages.SYNC, b"S", Purpose.SYNC, now)

    def send_own(self, sql: Sql, purpose: Purpose, now: float) -> None:
        """Transaction control that no request is waiting for. It ends the client's open batch."""
        execution = self._begin_own(purpose, False, now)
        if self._state.is_batch_open() or purpose is Purpose.ROLL_BACK:  # for a sign of life
            self.sync(execution, Purpose.SYNC)
        if self._state.block() is Block.FAILED and not self._backend.replication:
            # If it was our SQL that failed, its Close was skipped and its portal is still there.
            self._queue.send(own_sql.CLOSE_OWN_PORTAL, b"C", execution, purpose)
        self._send_alone(execution, sql, purpose, True)
        self._injector.note_undone()
        self._injector.mender.note_transaction_end(False)
        # Between transactions it may wait in a pooler's queue, for as long as that takes.
        if execution.was_in_block or not self._backend.is_pooled():
            self._watchdog.expect_quick_answer(now)

    def cancel_in_bulk(self, victims: list[bulk_cancel.Victim], now: float) -> None:
        """Only a client that has left can still have a block open here."""
        purpose = Purpose.BULK_CANCEL
        execution = self._begin_own(purpose, False, now)
        if self._state.in_block():
            self.roll_back_bulk(execution)
        self._send_alone(execution, bulk_cancel.BEGIN, purpose, False)
        select = bulk_cancel.select(victims, self._backend.pid, self._backend.server())
        self._send_alone(execution, select, purpose, False)
        self._send_alone(execution, bulk_cancel.ROLLBACK, purpose, True)
        self._watchdog.expect_quick_answer(now)
        self._watchdog.note_heard(now)  # it has only just answered, and a storm makes it slow

    def roll_back_bulk(self, execution: Execution) -> None:
        self._queue.send(own_sql.CLOSE_OWN_PORTAL, b"C", execution, Purpose.BULK_CANCEL)
        self._send_alone(execution, bulk_cancel.ROLLBACK, Purpose.BULK_CANCEL, True)

    def fail_batch(self, now: float) -> None:
        """Undoes what the client's open batch has done outside a block, and ends that batch."""
        execution = self._begin_own(Purpose.ROLL_BACK, False, now)
        data, kinds = own_sql.failing_parse(self._names)
        self._queue.send(data + messages.SYNC, kinds + b"S", execution, Purpose.ROLL_BACK)
        self._state.note_sync()
        self._budgets.note_sync()
        self._injector.note_undone()
        self._watchdog.expect_quick_answer(now)

    def sync(self, execution: Execution, purpose: Purpose) -> None:
        self._queue.send(messages.SYNC, b"S", execution, purpose)
        self._state.note_sync()

    def end_wrapper(self, execution: Execution, commit: bool) -> None:
        mend = self._injector.mender.take_pooled_mend() if commit else None
        if mend is None:
            data = _COMMIT if commit else _ROLLBACK
        else:
            data = own_sql.as_query(Sql((b"COMMIT", *mend.commands), mend.values))
        self._queue.send(data, b"Q", execution, Purpose.END_WRAPPER)

    def catch_late_timer(self, execution: Execution, in_block: bool, now: float) -> None:
        """In a block it also takes the limit out, which is too tight to leave to our next SQL."""
        injection = execution.restore = self._injector.plan_restore() if in_block else NO_INJECTION
        sql = injection.sql
        if sql is None:
            self.sync(execution, Purpose.CATCH_LATE_TIMER)
        else:
            self._note_injection(injection, now)
            self._send_alone(execution, sql, Purpose.CATCH_LATE_TIMER, True)

    def _execution(self, job: Job, injection: Injection, now: float) -> Execution:
        execution = Execution(job, self._state, now)
        execution.injection = injection
        last = self._queue.last()
        if last is not None and job.statement is NO_STATEMENT:
            execution.last_statement = last.subject.last_statement or last.subject
        execution.in_timed_batch = (
            job.budget is not None
            or injection.sql is not None
            or (last is not None and last.subject.in_timed_batch)
        )
        return execution

    def _send_to_pooler(self, data: bytes, kinds: bytes, purpose: Purpose, now: float) -> None:
        """The client's batch is left as it is, since it may be answered meanwhile."""
        self._queue.send(data, kinds, self._begin_own(purpose, True, now), purpose)

    def _begin_own(self, purpose: Purpose, waits_for_pooler: bool, now: float) -> Execution:
        execution = self._execution(NO_JOB, NO_INJECTION, now)
        execution.own_purpose, execution.waits_for_pooler = purpose, waits_for_pooler
        self._watch_if_first(execution)
        return execution

    def _watch_if_first(self, execution: Execution) -> None:
        if self._queue.is_empty():
            self._watchdog.watch(execution, execution.job.start_time or execution.sent_at)

    def _carry_unnamed(self, execution: Execution, data: bytes) -> None:
        """The Sync that ends a failed attempt gives back the backend that has the statement."""
        job, request = execution.job, execution.job.request
        if request.parses == b"" and request.binds is None:
            parse = data[: 1 + length_at(data, 1)] if len(data) <= retries.MAX_KEPT else b""
            self._unnamed, self._unnamed_parse = job.prepared, parse
        elif request.replaces_unnamed():
            self._unnamed, self._unnamed_parse = None, b""
        elif job.prepared is not None and job.prepared is self._unnamed:
            if not self._unnamed_parse:
                execution.data = None  # without its Parse it cannot be sent again
            elif execution.attempt is not None:
                self._queue.send(self._unnamed_parse, b"P", execution, Purpose.PARSE_AGAIN)

    def _send_ahead(self, execution: Execution, sql: Sql, request: Request) -> None:
        if request.type is RequestType.QUERY and not execution.injection.extends:
            self._queue.send(own_sql.as_query(sql), b"Q", execution, Purpose.SET_LIMITS)
        elif request.type is RequestType.FUNCTION_CALL:
            self._send_alone(execution, sql, Purpose.SET_LIMITS, True)
        else:
            data, kinds = own_sql.as_extended(sql, self._names, request)
            self._queue.send(data, kinds, execution, Purpose.SET_LIMITS)
            if not request.synced and not execution.was_in_block:
                self._queue.send_flush()  # the next of the batch may need our row

    def _send_extended(self, execution: Execution, request: Request) -> None:
        parse = quick.parse(b"", request.text)
        self._queue.send(parse, b"P", execution, None)
        if extended_query.is_write(request):
            data, kinds = extended_query.FAIL_ON_RULE
            self._queue.send(data, kinds, execution, Purpose.FIND_RULE)
            self._queue.send(parse, b"P", execution, Purpose.PARSE_AGAIN)
        self._queue.send(extended_query.RUN, extended_query.RUN_KINDS, execution, None)

    def _send_alone(self, execution: Execution, sql: Sql, purpose: Purpose, sync: bool) -> None:
        if self._backend.replication:
            self._send_query(execution, sql, purpose)
            return
        waiting = None if execution.own_purpose is None else execution.job.request
        data, kinds = own_sql.as_extended(sql, self._names, waiting)
        if sync:
            self._queue.send(data + messages.SYNC, kinds + b"S", execution, purpose)
            self._state.note_sync()
        else:
            self._queue.send(data, kinds, execution, purpose)
            self._queue.flush()

    def _send_query(self, execution: Execution, sql: Sql, purpose: Purpose) -> None:
        self._queue.send(own_sql.as_query(sql), b"Q", execution, purpose)
        self._state.note_sync()

    def _note_injection(self, injection: Injection, now: float) -> None:
        self._injector.note_sent(injection, now)
        if injection.application_name:
            self._parameters.hide_application_name(injection.application_name)

    def _note_statement(self, job: Job, injection: Injection) -> None:
        statement, budget, tally = job.statement, job.budget, self._context.tally
        self._injector.note_statement(job)
        if statement.tags is not None and statement.tags.problem is not None:
            tally.bad_tags += 1
        if budget is not None and not injection.limits[LOCK] and budget.has_lock_budget():
            tally.lock_budgets_skipped += Command.OTHER in statement.commands


def _without_deadline_comment(job: Job, data: bytes) -> bytes:
    """Before Postgres 16 each text of a BEGIN, with its comment, is a row of pg_stat_statements.

    So the comments around a bare transaction command become spaces, which the server trims.
    """
    statement, text = job.statement, job.request.text
    if statement.takes_snapshot or statement.tags is None or statement.tags.deadline is None:
        return data
    match = _TRANSACTION_COMMAND.fullmatch(text) if len(text) < 4096 else None
    if match is None or job.observe_only or statement.commands in ((), (Command.OTHER,)):
        return data
    bare = (b" " * match.start(1) + match[1]).ljust(len(text))
    return data.replace(text + b"\0", bare + b"\0", 1)
