"""Takes each message from the server, and passes it on, hides it, withholds it or replaces it.

It is the only one to record how far an execution's answer has come. Once the last reply is in,
`Finisher` takes over.
"""

from typing import Final

from pgdeadline.policy.budget import GivingWayBudget
from pgdeadline.protocol import extended_query
from pgdeadline.protocol.client_reader import ClientReader
from pgdeadline.protocol.parameters import Parameters
from pgdeadline.protocol.prepared import PreparedNames
from pgdeadline.protocol.reply_queue import Exchange
from pgdeadline.protocol.reply_stream import NO_MORE, ReplyStream
from pgdeadline.protocol.server_state import ServerState
from pgdeadline.session import outcomes, retries, wording
from pgdeadline.session.blame import Blame
from pgdeadline.session.budgets import Budgets
from pgdeadline.session.context import Backend, Context
from pgdeadline.session.ending import Ending
from pgdeadline.session.execution import Execution, Failure, Purpose, Queue, Retry
from pgdeadline.session.finisher import Finisher, is_close_to_limit
from pgdeadline.session.injector import TimeoutInjector
from pgdeadline.session.job import NO_JOB
from pgdeadline.session.limit_sql import LOCK
from pgdeadline.session.outcomes import LOCK_TIMEOUT, OK, TIMEOUT
from pgdeadline.session.retries import Cause
from pgdeadline.session.watchdog import Watchdog
from pgdeadline.sql.classify import MAX_COMMANDS
from pgdeadline.sql.statement import Command
from pgdeadline.wire import errors, quick
from pgdeadline.wire.errors import Fields
from pgdeadline.wire.framing import (
    CLOSE_COMPLETE,
    COMMAND_COMPLETE,
    COPY_IN,
    DATA_ROW,
    ERROR,
    IDLE,
    IN_BLOCK,
    NOTICE,
    NOTIFICATION,
    PARAMETER_STATUS,
    PARSE_COMPLETE,
    READY,
    ProtocolError,
    frame,
)

_STANDBY_WAIT: Final = b"SyncRepWaitForLSN"
_NO_BLOCKS: Final = b"transaction blocks not allowed"  # PgBouncer with pool_mode = statement
_MAX_OWN_ROWS: Final = 8
_SEND_BUFFER: Final = 8192  # Postgres keeps so many bytes of replies until a Flush or a commit


class Responder:
    def __init__(
        self,
        context: Context,
        backend: Backend,
        reader: ClientReader,
        queue: Queue,
        stream: ReplyStream,
        state: ServerState,
        names: PreparedNames,
        parameters: Parameters,
        budgets: Budgets,
        injector: TimeoutInjector,
        watchdog: Watchdog,
        blame: Blame,
        finisher: Finisher,
        ending: Ending,
    ) -> None:
        self._context = context
        self._backend = backend
        self._reader = reader
        self._queue = queue
        self._stream = stream
        self._state = state
        self._names = names
        self._parameters = parameters
        self._budgets = budgets
        self._injector = injector
        self._watchdog = watchdog
        self._blame = blame
        self._finisher = finisher
        self._ending = ending
        self._read_since_ready = 0

    def read(self, data: bytes, now: float) -> None:
        stream, queue = self._stream, self._queue
        first = queue.first()
        may_defer = len(data) <= _SEND_BUFFER and stream.large() is None
        self._read_since_ready += len(data)
        stream.feed(data)
        try:
            while self._ending.end() is None:
                kind = stream.next(queue.expects_rows())
                if kind == NO_MORE:
                    if may_defer and first is not None and self._has_reached_commit(first):
                        stream.defer_output()
                    return
                if kind == ERROR:
                    self._backend.upstream.note_report(now)
                    self._on_error(now)
                elif kind == NOTICE:
                    self._backend.upstream.note_report(now)
                    self._on_notice(now)
                    may_defer = False  # Postgres sends these at once
                elif kind == PARAMETER_STATUS:
                    self._on_parameter()
                elif kind == NOTIFICATION:
                    self._on_notification()
                    may_defer = False
                else:
                    self._on_reply(kind, now)
        except ProtocolError as error:
            self._ending.refuse_server(str(error), now)
        stream.drop()

    def _has_reached_commit(self, since: Exchange[Execution, Purpose]) -> bool:
        """Whether the next reply is now that to our COMMIT, which releases the rest."""
        first = self._queue.first()
        if first is None or first is since or first.subject is not since.subject:
            return False
        return first.purpose is Purpose.END_WRAPPER and bool(first.subject.withheld_success)

    def _on_reply(self, kind: int, now: float) -> None:
        stream, queue = self._stream, self._queue
        exchange = queue.match(kind)
        if exchange is None:
            stream.drop()
            return
        execution, purpose = exchange.subject, exchange.purpose
        if kind != READY and exchange.is_answered() and self._was_flushed(kind, purpose):
            self._backend.upstream.note_flush_honoured(now)
        if kind == READY:
            self._read_since_ready = 0
            execution.status = quick.ready_status(stream.data, stream.start, stream.stop)
            self._on_ready(execution, purpose)
        elif purpose is None:
            self._on_clients_reply(execution, kind, exchange.is_synced(), now)
        else:
            self._on_own_reply(execution, purpose, kind)
        if exchange.is_answered() and self._is_over(execution):
            self._finisher.finish(execution, kind == READY, now)
        elif kind == READY:
            stream.drop()
        early = queue.take_early_reply()
        if early:
            stream.read_next(frame(bytes([early]), b""))

    def _was_flushed(self, kind: int, purpose: Purpose | None) -> bool:
        """An error or a notice sends replies too, but would not end just here."""
        if self._queue.owes_ready() or not self._stream.is_last():
            return False
        by_pooler = purpose is None and (kind == PARSE_COMPLETE or kind == CLOSE_COMPLETE)
        may_have_overflowed = self._read_since_ready >= _SEND_BUFFER and not self._queue.is_empty()
        return not (by_pooler or may_have_overflowed)

    def _is_over(self, execution: Execution) -> bool:
        first = self._queue.first()
        return first is None or first.subject is not execution

    def _on_ready(self, execution: Execution, purpose: Purpose | None) -> None:
        if execution.status == IN_BLOCK:
            self._backend.account.note_block(True)
        if purpose is None or purpose is Purpose.FAIL or purpose is Purpose.RECOUNT_SYNCS:
            execution.readies += 1
        elif execution.status == IDLE and _went_ahead_of_query(execution, purpose):
            # A stray cancel hit our BEGIN. The Query runs all the same, so its answer holds.
            execution.wrapper_failed, execution.retry = True, None
            execution.outcome, execution.withheld_error = OK, b""

    def _on_clients_reply(self, execution: Execution, kind: int, synced: bool, now: float) -> None:
        stream = self._stream
        if execution.withheld_error or (
            execution.injection.extends and extended_query.is_extra(kind)
        ):
            stream.drop()
            return
        self._release_success(execution)
        execution.replies += 1
        if execution.attempt is not None and execution.replies <= execution.attempt.replies_had:
            stream.drop()
        if kind == COMMAND_COMPLETE:
            self._note_command(execution)
            late = self._watchdog.is_stopping() or is_close_to_limit(execution, now)
            synced = synced or not self._is_over(execution)  # by a Sync of ours
            may_prove_untrue = late and synced and execution.job.budget is not None
            if may_prove_untrue or execution.commits_after_tag():
                execution.withheld_success = stream.message()
                stream.drop()
        elif kind == PARSE_COMPLETE or kind == CLOSE_COMPLETE:
            if execution.name_change is not None:
                self._names.confirm(execution.name_change)
        elif kind == COPY_IN:
            if not execution.job.request.simple:
                self._state.note_ignored_sync()
            self._watchdog.note_copy()

    def _release_success(self, execution: Execution) -> None:
        if execution.withheld_success:
            self._stream.write(execution.withheld_success)
            execution.withheld_success = b""

    def _note_command(self, execution: Execution) -> None:
        stream, statement = self._stream, execution.job.statement
        if statement.ends_transaction:
            tag = quick.command_tag(stream.data, stream.start, stream.stop)
            command = statement.commands[execution.commands_done : execution.commands_done + 1]
            # ROLLBACK TO has the tag of a ROLLBACK.
            if (tag == b"COMMIT" or tag == b"ROLLBACK") and Command.ROLLBACK_TO not in command:
                execution.ended_transaction = True
        execution.commands_done += 1

    def _on_own_reply(self, execution: Execution, purpose: Purpose, kind: int) -> None:
        stream = self._stream
        if kind == DATA_ROW:
            if purpose is Purpose.SET_LIMITS:
                self._injector.read_limits(execution, execution.injection, stream.message())
            elif purpose is Purpose.CATCH_LATE_TIMER:
                self._injector.read_limits(execution, execution.restore, stream.message())
            elif len(execution.own_rows) < _MAX_OWN_ROWS:
                execution.own_rows += (stream.message(),)
        elif kind == COMMAND_COMPLETE and purpose is Purpose.END_WRAPPER:
            execution.wrapper_ended = True
            self._release_success(execution)
        elif kind == CLOSE_COMPLETE and purpose is Purpose.RECOUNT_SYNCS:
            execution.readies -= 2  # those of our own two Syncs
        stream.drop()

    def _on_parameter(self) -> None:
        first, parameters = self._queue.first(), self._parameters
        early = first is not None and (first.purpose is not None or first.subject.is_wrapped())
        dialect, application = parameters.dialect(), parameters.application()
        withheld = first is not None and bool(first.subject.withheld_success)
        if not parameters.note(self._stream.message(), early or withheld):
            self._stream.drop()
        if parameters.dialect() is not dialect:
            self._reader.read_again()
        if parameters.application() != application:
            self._budgets.adopt_application_name()

    def _on_notification(self) -> None:
        """It comes between transactions, so what ran before it has committed."""
        first = self._queue.first()
        if first is not None and not first.subject.is_wrapped():
            self._release_success(first.subject)

    def _on_notice(self, now: float) -> None:
        stream, exchange = self._stream, self._queue.first()
        if exchange is None:
            return
        execution, purpose = exchange.subject, exchange.purpose
        commits = purpose is Purpose.END_WRAPPER and execution.is_wrapped()
        if not (purpose is None or commits) or execution.withheld_error:
            stream.drop()
            return
        notice = stream.message()
        if (
            _STANDBY_WAIT in notice
            and errors.read_fields(notice).get(errors.ROUTINE) == _STANDBY_WAIT
        ):
            cancelled = self._watchdog.cancelled_job() is not None
            timed = execution.job.budget is not None
            if cancelled or (timed and self._blame.has_timer_fired(execution, now)):
                self._ending.lose_commit(now)
                return
        if retries.is_repeated_notice(execution, notice):
            stream.drop()
        if execution.data is not None and len(execution.notices) <= retries.MAX_NOTICES:
            execution.notices += (notice,)
        # The notices of an autocommit's commit come ahead of its last CommandComplete.
        commands = len(execution.job.statement.commands)
        more_commands = execution.commands_done < commands or commands == MAX_COMMANDS
        if not execution.commits_after_tag() or (more_commands and not commits):
            self._release_success(execution)

    def _on_error(self, now: float) -> None:
        stream, queue = self._stream, self._queue
        message, exchange = stream.message(), queue.first()
        fields = errors.read_fields(message)
        stream.drop()
        if errors.is_fatal(fields):
            if exchange is not None and not exchange.subject.commits_after_tag():
                self._release_success(exchange.subject)
            if _NO_BLOCKS in message:
                self._backend.account.note_block(False)
            self._ending.lose_server(message, now)
            return
        if exchange is not None:
            execution, purpose = exchange.subject, exchange.purpose
        elif self._state.is_batch_open():  # a timer fired as its last statement ended
            execution, purpose = Execution(NO_JOB, self._state, now), None
        else:
            stream.write(message)
            return
        failure = execution.refusal or self._blame.explain(execution, fields, message, now)
        self._injector.note_undone()
        sets_limits = purpose is Purpose.SET_LIMITS or purpose is Purpose.CATCH_LATE_TIMER
        if sets_limits and _is_denial(fields):
            self._injector.note_revoked()
        elif _has_found_rule(purpose, failure):
            self._backend.account.note_failed_rule_check()
        elif purpose is Purpose.MEND_POOLED or execution.wrapper_ended:
            self._injector.mender.note_failed_pooled_mend()
        others = [each.subject for each in queue.fail() if each.subject is not execution]
        self._undo_names(execution, others)
        for skipped in others:
            skipped.wrapper_failed = True  # a ROLLBACK of ours may follow, and find no block
        late = self._came_after_last_command(execution, failure)
        if late and execution.job.is_commit() and execution.job.statement.in_block_after:
            # It has committed, and yet the chained block has failed. No reply can say both.
            self._release_success(execution)
            self._ending.lose_server(wording.unknown_outcome("a cancel came after its commit"), now)
            return
        if self._is_news(execution, purpose) and not (late and _commits_before_last_tag(execution)):
            if not others:
                execution.retry = self._retry_for(execution, purpose, failure, fields, now)
            self._record(execution, purpose, failure)
        if execution.has_failed():
            self._watchdog.note_failure(now)
        if queue.recount_after_copy(execution, Purpose.RECOUNT_SYNCS):
            self._state.note_sync()
        elif self._is_over(execution):
            self._finisher.finish(execution, False, now)

    def _is_news(self, execution: Execution, purpose: Purpose | None) -> bool:
        """Whether an error says anything about what became of the client's request."""
        if execution.outcome != OK:
            return False
        if purpose is Purpose.END_WRAPPER:
            return execution.is_wrapped() and not execution.wrapper_ended
        return purpose is not Purpose.CATCH_LATE_TIMER or execution.status != IDLE

    def _came_after_last_command(self, execution: Execution, failure: Failure) -> bool:
        """A cancel that a commit put off is raised by the next thing to check, such as logging."""
        job = execution.job
        return (
            failure.outcome == TIMEOUT
            and self._watchdog.cancelled_job() is job
            and 0 < execution.commands_done == len(job.statement.commands) < MAX_COMMANDS
        )

    def _record(self, execution: Execution, purpose: Purpose | None, failure: Failure) -> None:
        request = execution.job.request
        execution.outcome = failure.outcome
        if execution.own_purpose is not None or _went_ahead_of_query(execution, purpose):
            # The client's Query follows, and meets a failed transaction. This is its answer.
            execution.withheld_error = failure.error
            return
        # A withheld success is untrue if our COMMIT failed, or if the statement's timer fired late.
        # Otherwise it is that of an earlier command, or of an Execute whose commit has failed.
        late_timer = not (request.simple or execution.job.is_commit())
        if (
            purpose is not None
            or execution.injection.extends
            or (late_timer and failure.outcome == TIMEOUT)
        ):
            execution.withheld_success = b""
        self._release_success(execution)
        if execution.retry is None:
            self._stream.write(failure.error)

    def _undo_names(self, failed: Execution, skipped: list[Execution]) -> None:
        if failed.name_change is not None:
            self._names.undo(failed.name_change, True)
        for execution in skipped:
            if execution.name_change is not None:
                self._names.undo(execution.name_change, False)

    def _retry_for(
        self,
        execution: Execution,
        purpose: Purpose | None,
        failure: Failure,
        fields: Fields,
        now: float,
    ) -> Retry | None:
        data, first = execution.data, self._queue.first()
        if data is None or not self._ending.takes_requests():
            return None
        synced = execution.job.request.synced or (first is not None and first.purpose is None)
        was_denied = purpose is Purpose.SET_LIMITS and _is_denial(fields)
        if (was_denied and not execution.was_in_block) or _has_found_rule(purpose, failure):
            return retries.next_attempt(execution, data, synced, now, Cause.OUR_SQL_FAILED)
        if purpose is not None or not self._did_nothing(execution, fields):
            return None
        if retries.refuses_our_transaction(execution, fields):
            return retries.next_attempt(execution, data, synced, now, Cause.REFUSES_TRANSACTION)
        if failure.outcome == LOCK_TIMEOUT and self._injector.is_ours(LOCK, execution.limits()):
            return self._lock_retry(execution, data, synced, now)
        return None

    def _did_nothing(self, execution: Execution, fields: Fields) -> bool:
        # A CONTEXT means that it got as far as rows or functions, which can draw from a sequence.
        return not (
            errors.CONTEXT in fields
            or execution.commands_done
            or self._stream.rows_passed() != execution.rows_before
            or len(execution.notices) > retries.MAX_NOTICES
            or self._watchdog.has_client_cancelled()
        )

    def _lock_retry(
        self, execution: Execution, data: bytes, synced: bool, now: float
    ) -> Retry | None:
        budget = execution.job.budget
        pause = retries.lock_pause(execution, self._backend.is_pooled(), self._context.random())
        if budget is None or pause is None or self._watchdog.is_stopping():
            return None
        if budget.left(self._watchdog.started(), now + pause) < budget.rule.floor:
            return None
        waited = now + pause + budget.lock - self._watchdog.started()
        if isinstance(budget, GivingWayBudget) and waited > self._injector.strictest_own():
            return None
        retry = retries.next_attempt(execution, data, synced, now + pause, Cause.NO_LOCK)
        self._context.tally.lock_retries += 1
        limit = execution.limits()[LOCK]
        self._stream.write(wording.lock_retry(budget, limit, retry.lock_attempts + 1, pause))
        return retry


def _went_ahead_of_query(execution: Execution, purpose: Purpose | None) -> bool:
    """Whether it is SQL of ours that the client's Query or FunctionCall follows, come what may."""
    ahead = purpose is Purpose.SET_LIMITS or purpose is Purpose.BEGIN_AGAIN
    return ahead and execution.own_purpose is None and execution.job.request.simple


def _commits_before_last_tag(execution: Execution) -> bool:
    job, in_block_after = execution.job, execution.job.statement.in_block_after
    if in_block_after or execution.commits_after_tag():
        return False
    # Behind an unsynced Execute, Postgres 18 does not commit a Query.
    autocommit = not (execution.was_in_block or execution.was_in_batch)
    return job.is_commit() or (job.request.simple and (autocommit or in_block_after is False))


def _is_denial(fields: Fields) -> bool:
    return fields.get(errors.CODE) == errors.INSUFFICIENT_PRIVILEGE


def _has_found_rule(purpose: Purpose | None, failure: Failure) -> bool:
    """Or could not tell, and was not stopped."""
    return purpose is Purpose.FIND_RULE and failure.outcome == outcomes.ERROR
