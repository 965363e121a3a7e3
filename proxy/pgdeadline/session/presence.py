"""What a session has inside Postgres, and since when. It keeps the counts of what runs at once."""

from math import inf

from pgdeadline.protocol.server_state import ServerState
from pgdeadline.session.execution import Execution, Queue, at_work
from pgdeadline.session.job import NO_JOB, Job
from pgdeadline.session.queries import QueryStats
from pgdeadline.session.tally import Load, Tally
from pgdeadline.wire.framing import IDLE


class Presence:
    def __init__(self, tally: Tally, queue: Queue, state: ServerState) -> None:
        self._tally = tally
        self._queue = queue
        self._state = state
        self._execution: Execution | None = None
        self._running: QueryStats | None = None
        self._load: Load | None = None
        self._began = inf
        self._last_query: QueryStats | None = None

    def is_inside(self) -> bool:
        return self._load is not None

    def transaction_began(self) -> float:
        """A statement in autocommit is a transaction too."""
        return self._began

    def last_query(self) -> QueryStats | None:
        """Of the open transaction."""
        return self._last_query

    def update(self, now: float) -> None:
        """Call it after each event."""
        execution = at_work(self._queue)
        job = NO_JOB if execution is None else execution.job
        if execution is not self._execution:
            self._execution = execution
            self._follow(job, now)
            if job.series is not None and self._load is None:
                self._load = self._tally.load(job.series.tenant)
                self._load.enter()
            if job.series is not None and (self._state.status() == IDLE or self._began == inf):
                self._began = now
        if self._load is not None and execution is None and not self._state.in_transaction():
            self.leave(now)

    def leave(self, now: float) -> None:
        self._follow(NO_JOB, now)
        if self._load is not None:
            self._load.leave()
        self._execution, self._load, self._began, self._last_query = None, None, inf, None

    def _follow(self, job: Job, now: float) -> None:
        if self._running is not None:
            self._running.note_end(now)
        stats = self._running = job.stats
        if stats is not None:
            self._last_query = stats
            stats.note_start(now)
