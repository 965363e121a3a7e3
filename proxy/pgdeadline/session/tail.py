"""Sends the SQL that mends a leak right behind what ends a transaction.

PgBouncer keeps the backend for what follows in the same write. The client's answer does not wait
for it.
"""

from pgdeadline.protocol import own_sql
from pgdeadline.protocol.prepared import PreparedNames
from pgdeadline.protocol.server_state import Batch, ServerState
from pgdeadline.session.context import Backend
from pgdeadline.session.execution import Execution, Purpose, Queue
from pgdeadline.session.job import NO_JOB, Job
from pgdeadline.session.mender import Mender
from pgdeadline.session.watchdog import Watchdog
from pgdeadline.wire import messages


class Tail:
    def __init__(
        self,
        backend: Backend,
        queue: Queue,
        state: ServerState,
        names: PreparedNames,
        mender: Mender,
        watchdog: Watchdog,
    ) -> None:
        self._backend = backend
        self._queue = queue
        self._state = state
        self._names = names
        self._mender = mender
        self._watchdog = watchdog
        self._copy_in_flight = False

    def note_request(self, job: Job) -> None:
        """It is about to be sent."""
        is_behind_copy = self._copy_in_flight and not self._queue.is_empty()
        self._copy_in_flight = job.statement.copies or is_behind_copy

    def send(self, now: float) -> None:
        """Call it before each write to a pooler."""
        if not (self._mender.may_have_leaked() and self._may_send()):
            return
        sql = self._mender.take_pooled_mend()
        if sql is None:
            return
        if self._backend.replication or self._names.borrow_unnamed(None):
            data = own_sql.as_query(sql)
        else:
            data = own_sql.as_extended(sql, self._names, None)[0] + messages.SYNC
        execution = Execution(NO_JOB, self._state, now)
        execution.own_purpose, execution.waits_for_pooler = Purpose.MEND_POOLED, True
        self._queue.send_tail(data, execution, Purpose.MEND_POOLED)
        self.follow(now)

    def follow(self, now: float) -> None:
        """Its replies are the next to come once all that is ahead has been answered."""
        if self._queue.has_tail() and self._queue.is_empty():
            self._watchdog.watch(self._queue.expect_tail(), now)

    def _may_send(self) -> bool:
        """Whether it would be read between transactions, whatever becomes of what is ahead."""
        queue, state, last = self._queue, self._state, self._queue.last()
        if state.in_block() or state.batch() is not Batch.NONE or queue.has_tail():
            return False
        if self._watchdog.is_cancel_in_flight():
            return False
        if last is None:
            return True
        # Within a batch a Query may be skipped, and Postgres 18 does not commit it.
        ends_batch = last.kinds.endswith(b"S") or not last.subject.was_in_batch
        # After a COPY, PgBouncer before 1.22.1 forgets how many answers are still to come.
        return last.is_synced() and ends_batch and not self._copy_in_flight
