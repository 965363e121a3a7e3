"""Gets a pooler to assign a backend before a timed statement is sent to it.

A statement in a pooler's queue can be neither cancelled nor taken back. So a Close and a Flush wait
there in its place. They begin no transaction, and the pooler keeps the backend until the next
ReadyForQuery. If the budget runs out first, the statement is refused and has never left the proxy.
"""

from enum import Enum, auto
from math import inf
from typing import Final

from pgdeadline.protocol.server_state import Batch, ServerState
from pgdeadline.session.context import Backend
from pgdeadline.session.job import Job

FLUSH_PATIENCE: Final = 0.1  # for a pooler that has never answered a Flush, and may ignore it
_PROMPT: Final = 0.05  # an answer this soon after our Sync was caused by it


class Stage(Enum):
    NONE = auto()
    QUEUED = auto()
    SYNCED = auto()  # we have stopped waiting for the Flush, so the backend will not be kept
    READY = auto()  # the next request may go
    HELD = auto()  # the same, and the backend stays ours until we send something


class Reservation:
    def __init__(self, backend: Backend, state: ServerState) -> None:
        self._backend = backend
        self._state = state
        self._stage = Stage.NONE
        self._patience = FLUSH_PATIENCE
        self._queued_at = self._synced_at = 0.0
        self._expires = True  # clean-up does not, so nothing would end its tries
        self._sync_at = inf

    def would_queue(self, now: float) -> bool:
        """Whether a request that is sent between transactions may wait in the pooler."""
        return self._backend.upstream.takes_reservations(now) and not self._backend.replication

    def is_needed_by(self, job: Job, now: float) -> bool:
        return (
            job.budget is not None
            and self._stage is Stage.NONE
            and self.would_queue(now)
            and self._state.batch() is Batch.NONE
            and not self._state.in_block()
        )

    def sync_at(self) -> float:
        """When to stop waiting for an answer to the Flush."""
        return inf if self._backend.upstream.answers_reservations() else self._sync_at

    def note_queued(self, job: Job, left: float, now: float) -> None:
        self._stage, self._queued_at = Stage.QUEUED, now
        self._expires = not job.statement.always_starts()
        self._sync_at = now + min(self._patience, left / 4)

    def note_synced(self, now: float) -> None:
        self._stage, self._synced_at, self._sync_at = Stage.SYNCED, now, inf

    def note_answered(self, now: float) -> None:
        upstream, self._sync_at = self._backend.upstream, inf
        if self._stage is Stage.QUEUED:
            self._stage = Stage.HELD
            upstream.note_reservation_answered()
        elif now - self._synced_at < max(_PROMPT, (self._synced_at - self._queued_at) / 4):
            self._stage, self._patience = Stage.READY, FLUSH_PATIENCE
            upstream.note_flush_ignored(self._queued_at, now)
        else:  # it was the queue that was long, so we join it again and wait longer
            self._stage = Stage.NONE if self._expires else Stage.READY
            self._patience = 2 * (now - self._queued_at)

    def end(self) -> bool:
        """A request has been sent, or none will be. Returns whether we still had the backend."""
        held = self._stage is Stage.HELD
        if held or self._stage is Stage.READY:
            self._stage = Stage.NONE
        return held
