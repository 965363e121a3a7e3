"""The proxy's own timer for what the server is working on, and the cancels that stop it.

A cancel names a backend, not a statement, and is lost if the backend has not yet begun. So it is
repeated, and nothing more is sent to the server until the cancel's own socket has closed.
"""

from enum import Enum, auto
from math import inf
from typing import Final

from pgdeadline.protocol.reply_queue import Copy
from pgdeadline.session.context import Backend, Context
from pgdeadline.session.execution import Execution, Queue
from pgdeadline.session.job import Job
from pgdeadline.session.limit_sql import STATEMENT
from pgdeadline.wire import messages

_REPEAT_AFTER: Final = [0.02, 0.04, 0.08, 0.16, 0.25]
# The server's timer is in whole milliseconds, and may be set up to 2 ms late to save a SET.
_TIMER_SLACK: Final = 0.0035
# A cancel that is being worked on gets this many times give_up_after. Pgpool takes 1 s a node.
_CANCEL_PATIENCE: Final = 4
# The same for a COMMIT, which takes no notice of cancels while it writes to disk.
_COMMIT_PATIENCE: Final = 10
_COPY_FAIL: Final = messages.CopyFail.build(reason=b"stopped by pgdeadline")


class Phase(Enum):
    """Of the oldest unanswered execution."""

    RUNNING = auto()
    FINISHING = auto()  # only quick SQL of ours is left of it
    OVERDUE = auto()  # the server's own timer is about to stop it
    STOPPING = auto()  # our timer has fired, or its client has left


class Cancel(Enum):
    NONE = auto()
    WANTED = auto()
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
        self._due = self._cancel_at = inf
        self._cancels = 0
        self._client_cancelled = self._uploading = False
        # A cancel can outlast the execution that it was meant for, and so can these.
        self._cancel = Cancel.NONE
        self._cancelled_job: Job | None = None  # the last of this batch
        self._give_up_at = inf
        self._cancel_patience_ends = inf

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
        return self._cancel is Cancel.IN_FLIGHT

    def cancelled_job(self) -> Job | None:
        return self._cancelled_job

    def has_client_cancelled(self) -> bool:
        return self._client_cancelled

    def gives_up_at(self, patient: bool) -> float:
        if patient and self._cancel is Cancel.IN_FLIGHT:
            return max(self._give_up_at, self._cancel_patience_ends)
        return self._give_up_at

    def wake_at(self) -> float:
        return self._due if self._phase is Phase.RUNNING else self._cancel_at

    def watch(self, execution: Execution | None, started: float) -> None:
        """The server has answered all that came before this one."""
        self._execution, self._phase, self._started = execution, Phase.RUNNING, started
        self._due = self._cancel_at = inf
        self._cancels, self._client_cancelled, self._uploading = 0, False, False
        if self._cancel is not Cancel.IN_FLIGHT:
            self._cancel, self._give_up_at = Cancel.NONE, inf
        budget = None if execution is None else execution.job.budget
        if execution is None or budget is None or execution.refusal is not None:
            return
        # Like the server's own timer, a `timeout` starts once the message has been uploaded.
        self._uploading = execution.job.request.streams and not self._is_uploaded(execution)
        timeout_at = inf if self._uploading else started + budget.timeout
        due = self._due = self._cancel_at = min(timeout_at, budget.transaction.due)
        limit, statement = execution.limits()[STATEMENT], execution.job.statement
        # The server's timer starts again at each command, and does not free a stalled COPY.
        timed = limit != 0 and len(statement.commands) == 1 and not statement.copy_in
        if timed and max(started, execution.sent_at) + limit / 1000 <= due + _TIMER_SLACK:
            self._cancel_at = due + self._context.cancel_grace

    def note_upload(self, now: float) -> None:
        """More of a large message has been sent."""
        if self._uploading and self._phase is Phase.RUNNING and not self._queue.is_mid_message():
            self.watch(self._execution, now)

    def expect_quick_answer(self, now: float) -> None:
        """What is left takes no time on a server that is alive, and is not to be cancelled."""
        if self._phase is not Phase.STOPPING:
            self._phase = Phase.FINISHING
        self._cancel_at = inf
        self._withdraw_cancel()
        self._give_up_at = min(self._give_up_at, now + self._context.give_up_after)

    def tick(self, now: float) -> None:
        if self._cancel_at <= now:
            self.stop(now)
        elif self._due <= now and self._phase is Phase.RUNNING:
            self._phase = Phase.OVERDUE

    def stop(self, now: float) -> None:
        execution = self._execution
        self._cancel_at = inf
        patience = _COMMIT_PATIENCE if execution is not None and execution.job.is_commit() else 1
        self._give_up_at = min(self._give_up_at, now + patience * self._context.give_up_after)
        if execution is None or execution.has_failed():
            self._phase = Phase.FINISHING  # only its ReadyForQuery is to come
            return
        self._phase = Phase.STOPPING
        self.note_copy()
        if self._backend.key and self._cancel is Cancel.NONE:
            self._cancel = Cancel.WANTED

    def note_copy(self) -> None:
        """A backend that waits for CopyData takes no notice of a cancel."""
        if self._phase is Phase.STOPPING and self._queue.copy() is Copy.IN:
            self._queue.end_copy(_COPY_FAIL)

    def note_failure(self) -> None:
        self._withdraw_cancel()

    def note_batch_end(self) -> None:
        self._cancelled_job = None

    def note_client_cancel(self) -> None:
        self._client_cancelled = True

    def cancel_leaves(self, now: float) -> bool:
        """Whether a cancel whose socket is ready is still wanted. If so it counts as sent."""
        if self._cancel is not Cancel.WANTED or self._execution is None:
            return False
        if not self._cancels:
            self._cancel_patience_ends = now + _CANCEL_PATIENCE * self._context.give_up_after
        self._cancel, self._cancelled_job = Cancel.IN_FLIGHT, self._execution.job
        self._cancels += 1
        return True

    def cancel_ended(self, now: float) -> None:
        """The server has closed the cancel's socket, or it could not be opened."""
        self._cancel = Cancel.NONE
        if self._phase is Phase.STOPPING:
            pause = _REPEAT_AFTER[min(max(self._cancels, 1), len(_REPEAT_AFTER)) - 1]
            self._cancel_at = now + pause
        elif self._phase is not Phase.FINISHING:
            self._give_up_at = inf

    def _is_uploaded(self, execution: Execution) -> bool:
        last = self._queue.last()
        return last is not None and not (self._queue.is_mid_message() and last.subject is execution)

    def _withdraw_cancel(self) -> None:
        if self._cancel is Cancel.WANTED:
            self._cancel = Cancel.NONE
