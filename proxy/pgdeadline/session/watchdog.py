"""The proxy's own timer for what the server is working on, and the cancels that stop it.

A cancel names a backend, not a statement, and is lost if the backend has not yet begun. So it is
repeated, and nothing more is sent to the server until the cancel's own socket has closed. Some
poolers close it before they pass the cancel on, so the wait then lasts until its error is seen, or
for _LATE_CANCEL.
"""

from enum import Enum, auto
from math import inf
from typing import Final

from pgdeadline.protocol.reply_queue import Copy
from pgdeadline.session.context import Backend, Context
from pgdeadline.session.execution import Execution, Purpose, Queue
from pgdeadline.session.job import Job
from pgdeadline.session.limit_sql import STATEMENT
from pgdeadline.session.patience import Patience
from pgdeadline.wire import messages

_REPEAT_AFTER: Final = [0.02, 0.04, 0.08, 0.16, 0.25]
_FAILED_AFTER: Final = 0.5  # cancels that take this long cannot be relied on
_LATE_CANCEL: Final = 0.1  # how long after a pooler's answer a cancel may still land
# The server's timer is in whole milliseconds, and may be set up to 2 ms late to save a SET.
_TIMER_SLACK: Final = 0.0035
_LOOK_EVERY: Final = 0.05  # at an upload whose end may still be in the socket's buffers
_LONG_TEXT: Final = 64 << 10  # a shorter one takes no time to upload
_MAY_TAKE_LONG: Final = (Purpose.ROLL_BACK, Purpose.BULK_CANCEL)  # once the server has answered
_COPY_FAIL: Final = messages.CopyFail.build(reason=b"stopped by pgdeadline")


class Phase(Enum):
    """Of the oldest unanswered execution."""

    RUNNING = auto()
    FINISHING = auto()  # only quick SQL of ours is left of it
    OVERDUE = auto()  # the server's own timer is about to stop it
    STOPPING = auto()  # our timer has fired, or its client has left


class Cancel(Enum):
    NONE = auto()
    WANTED = auto()  # it is in the proxy's queue, or dialling
    IN_FLIGHT = auto()


class Watchdog:
    def __init__(self, context: Context, backend: Backend, queue: Queue) -> None:
        self._context = context
        self._backend = backend
        self._queue = queue
        # These begin anew with each execution.
        self._execution: Execution | None = None
        self._phase = Phase.RUNNING
        self._started = 0.0
        self._due = self._cancel_at = self._look_at = inf
        self._limit_fires_at = -inf  # the server's own timer
        self._cancels = 0
        self._client_cancelled = self._uploading = self._dial_failed = False
        # A cancel can outlast the execution that it was meant for, and so can these.
        self._cancel = Cancel.NONE
        self._first_cancel_at = 0.0
        self._lands_by: list[float] = []  # for each of the last _LATE_CANCEL that has had no effect
        self._cancelled_job: Job | None = None  # the last of this batch
        self._patience = Patience(context.give_up_after)
        self._rolling_back = False  # the server is silent until that is done

    def started(self) -> float:
        return self._started

    def due(self) -> float:
        return self._due

    def is_stopping(self) -> bool:
        return self._phase is Phase.STOPPING

    def is_urgent(self) -> bool:
        """Whether a slow client must not hold the server up, as it would not notice a cancel."""
        return self._phase is not Phase.RUNNING

    def cancels_landed(self) -> int:
        """How many it has outlived. 0 while another is on its way."""
        return 0 if self._cancel is Cancel.IN_FLIGHT else self._cancels

    def wants_cancel(self) -> bool:
        return self._cancel is Cancel.WANTED

    def is_cancel_in_flight(self) -> bool:
        """One that is answered holds nothing back from a server that is running out of time.

        The work that it was meant for is still there then, and may need its Sync in order to end.
        """
        may_land = len(self._lands_by) > 0 and not self._patience.is_started()
        return may_land or self._cancel is Cancel.IN_FLIGHT

    def cancelled_job(self) -> Job | None:
        return self._cancelled_job

    def has_client_cancelled(self) -> bool:
        return self._client_cancelled

    def follows_server(self) -> bool:
        """Whether it matters now how the server's socket is doing."""
        return self._patience.is_started() or self._look_at != inf

    def gives_up_at(self, patient: bool) -> float:
        """`patient`: there is a client whose connection is worth saving."""
        if not self._patience.is_started():
            return inf
        at = self._patience.ends_at(
            (self._rolling_back and self._execution is not None) or self._may_be_queued(),
            self._cancel is Cancel.IN_FLIGHT,
        )
        return max(at, self._limit_fires_at + self._context.give_up_after) if patient else at

    def wake_at(self) -> float:
        at = min(self._due, self._look_at) if self._phase is Phase.RUNNING else self._cancel_at
        return min(at, self._lands_by[0]) if self._lands_by else at

    def watch(self, execution: Execution | None, started: float) -> None:
        """The server has answered all that came before this one."""
        self._execution, self._phase = execution, Phase.RUNNING
        self._cancels, self._client_cancelled, self._dial_failed = 0, False, False
        if self._cancel is not Cancel.IN_FLIGHT:
            self._cancel = Cancel.NONE
            self._patience.clear()
        elif execution is None:
            self._patience.note_work_over(started)
        self._start_timer(started)

    def restart_timer(self, not_before: float) -> None:
        """Its job has been given a tighter budget, perhaps that of a statement sent later."""
        if self._phase is Phase.RUNNING or self._phase is Phase.OVERDUE:
            self._phase = Phase.RUNNING
            self._start_timer(max(self._started, not_before))

    def note_heard(self, now: float) -> None:
        """The server has sent something."""
        if self._patience.is_started():
            self._patience.extend(now)
            if self._execution is not None and self._execution.own_purpose in _MAY_TAKE_LONG:
                self._rolling_back = True

    def note_upload(self, now: float) -> None:
        """More of a large message has been sent, or has left the socket's buffers."""
        self._patience.extend(now)
        execution = self._execution
        if self._phase is Phase.RUNNING:
            if self._look_at != inf or (self._uploading and not self._queue.is_mid_message()):
                self._start_timer(now)
        elif (
            execution is not None
            and execution.job.request.text_size > _LONG_TEXT
            and self._limit_fires_at != -inf
            and not self._patience.is_used_up(now)
        ):
            # The server's timer starts only once it has read the whole text.
            self._limit_fires_at = now + execution.limits()[STATEMENT] / 1000

    def expect_quick_answer(self, now: float) -> None:
        """A server that is alive answers what is left at once. It is not to be cancelled."""
        if self._phase is not Phase.STOPPING:
            self._phase = Phase.FINISHING
        self._cancel_at, self._limit_fires_at = inf, -inf
        self._withdraw_cancel(now)
        self._patience.start(now, False)

    def tick(self, now: float) -> None:
        while self._lands_by and self._lands_by[0] <= now:
            self._lands_by.pop(0)
        if self._look_at <= now:
            self._look_at = now + _LOOK_EVERY
        if self._cancel_at <= now:
            self.stop(now)
        elif self._due <= now and self._phase is Phase.RUNNING:
            self._phase = Phase.OVERDUE

    def stop(self, now: float) -> None:
        execution = self._execution
        self._cancel_at = inf
        self._patience.start(now, execution is not None and execution.job.is_commit())
        if execution is None or execution.has_failed():
            self._phase = Phase.FINISHING  # only its ReadyForQuery is to come
            return
        self._phase = Phase.STOPPING
        self.note_copy()
        if self._backend.key and self._cancel is Cancel.NONE:
            self._cancel = Cancel.WANTED
            if not self._dial_failed:
                self._patience.pause(now)

    def note_copy(self) -> None:
        """A backend that waits for CopyData takes no notice of a cancel."""
        if self._phase is Phase.STOPPING and self._queue.copy() is Copy.IN:
            self._queue.end_copy(_COPY_FAIL)

    def note_failure(self, now: float) -> None:
        """Postgres reports an error first, and then undoes the work."""
        self._withdraw_cancel(now)
        self._rolling_back = True

    def note_batch_end(self) -> None:
        self._cancelled_job, self._rolling_back = None, False

    def note_client_cancel(self) -> None:
        self._client_cancelled = True

    def cancel_leaves(self, now: float) -> bool:
        """Whether a cancel whose socket is ready is still wanted. If so it counts as sent."""
        if self._cancel is not Cancel.WANTED or self._execution is None:
            return False
        self._patience.resume(now)
        self._dial_failed = False
        if not self._cancels:
            self._patience.note_first_cancel(now)
            self._first_cancel_at = now
        self._cancel, self._cancelled_job = Cancel.IN_FLIGHT, self._execution.job
        self._cancels += 1
        if not self._backend.is_known_to_be_direct():
            self._lands_by.append(inf)  # until it is answered
        return True

    def note_failed_dial(self) -> None:
        """From here on the wait for a cancel's socket is the server's doing."""
        self._dial_failed = True
        self._backend.upstream.note_failed_cancel()

    def note_missed_cancel(self) -> None:
        """The one in flight is known to have reached nothing, so the next counts in its place."""
        if self._cancel is Cancel.IN_FLIGHT:
            self._cancels = max(0, self._cancels - 1)
            self._take_unanswered()

    def note_cancel_error(self) -> None:
        """A cancel has landed. Nothing says which, so we go on waiting for the later ones."""
        if self._lands_by and not self._client_cancelled:
            self._lands_by.pop(0)

    def cancel_ended(self, now: float) -> None:
        """The server has closed the cancel's socket, or it could not be opened."""
        self._patience.resume(now)
        if self._cancel is Cancel.IN_FLIGHT and now - self._first_cancel_at >= _FAILED_AFTER:
            self._backend.upstream.note_failed_cancel()
        if self._cancel is Cancel.IN_FLIGHT and self._cancels == 1:
            self._patience.extend(now)  # it may have waited behind our others until now
        self._cancel = Cancel.NONE
        if self._take_unanswered():
            self._lands_by.append(now + _LATE_CANCEL)
        if self._phase is Phase.STOPPING:
            pause = _REPEAT_AFTER[min(max(self._cancels, 1), len(_REPEAT_AFTER)) - 1]
            self._cancel_at = now + pause
        elif self._phase is not Phase.FINISHING:
            self._patience.clear()

    def _start_timer(self, started: float) -> None:
        execution = self._execution
        self._started, self._uploading, self._limit_fires_at = started, False, -inf
        self._due = self._cancel_at = self._look_at = inf
        budget = None if execution is None else execution.job.budget
        if execution is None or budget is None:
            return
        if execution.refusal is not None or execution.waits_for_pooler:
            return
        # Like the server's own timer, a `timeout` starts once the message has been uploaded.
        if execution.job.request.streams:
            self._uploading = not self._is_uploaded(execution)
            self._look_at = inf if self._uploading else started + _LOOK_EVERY
        timeout_at = inf if self._uploading else started + budget.timeout
        due = self._due = self._cancel_at = min(timeout_at, budget.transaction.due)
        limit, statement = execution.limits()[STATEMENT], execution.job.statement
        # The server's timer starts again at each command, and does not free a stalled COPY.
        if limit != 0 and len(statement.commands) == 1 and not statement.copy_in:
            self._limit_fires_at = max(started, execution.sent_at) + limit / 1000
            if self._limit_fires_at <= due + _TIMER_SLACK:
                # What outlives a short timeout is committing, and a cancel could cost its outcome.
                job = execution.job
                full = job.full_budget if job.short_timeout < inf else None
                full_due = due if full is None else started + full.left(started, started)
                self._cancel_at = max(due, full_due) + self._context.cancel_grace

    def _may_be_queued(self) -> bool:
        """It went to a pooler with no reservation, and that pooler is alive: it answers cancels.

        One that ignores Flush would be just as silent about work that it has long begun.
        """
        execution = self._execution
        return (
            execution is not None
            and execution.job.was_untimed
            and not execution.was_in_block
            and self._backend.is_pooled()
            and (self._queue.owes_ready() or self._backend.upstream.is_known_to_honour_flush())
            and (self._cancels > 1 or self.cancels_landed() > 0)
        )

    def _is_uploaded(self, execution: Execution) -> bool:
        last = self._queue.last()
        return last is not None and not (self._queue.is_mid_message() and last.subject is execution)

    def _take_unanswered(self) -> bool:
        """Takes the cancel in flight out of `_lands_by`, and says whether it was still there."""
        is_there = len(self._lands_by) > 0 and self._lands_by[-1] == inf
        if is_there:
            self._lands_by.pop()
        return is_there

    def _withdraw_cancel(self, now: float) -> None:
        if self._cancel is Cancel.WANTED:
            self._cancel = Cancel.NONE
            self._patience.resume(now)
