"""How a session ends: its client leaves, its server is lost, or the proxy gives up or exits."""

from enum import Enum, auto
from math import inf
from typing import Final

from pgdeadline.policy.rule import Mode
from pgdeadline.protocol.reply_queue import Copy
from pgdeadline.protocol.reply_stream import ReplyStream
from pgdeadline.session import wording
from pgdeadline.session.bulk_cancel import BulkCancel
from pgdeadline.session.context import Backend, Context
from pgdeadline.session.execution import Queue, has_work
from pgdeadline.session.job import NO_JOB, Job
from pgdeadline.session.outcomes import DISCONNECT, ERROR, TIMEOUT
from pgdeadline.session.reporter import Reporter, due_time
from pgdeadline.session.waiting import Waiting
from pgdeadline.session.watchdog import Watchdog
from pgdeadline.wire import errors, messages

_POOLER_CANCELS: Final = 3
_FOREVER: Final = 86_400.0  # what is only observed runs to its end, as it would without us


class End(Enum):
    """How to end the server's side. The client's side gets what was written, then closes."""

    CLOSE = auto()
    RESET = auto()  # the backend's next write fails, so nothing buffered behind it runs
    RESET_AND_CANCEL = auto()


class Client(Enum):
    CONNECTED = auto()
    LEAVING = auto()  # it has sent Terminate, and the work ahead of that has goodbye_grace
    GONE = auto()


class Ending:
    def __init__(
        self,
        context: Context,
        backend: Backend,
        queue: Queue,
        stream: ReplyStream,
        watchdog: Watchdog,
        waiting: Waiting,
        bulk: BulkCancel,
        reporter: Reporter,
    ) -> None:
        self._context = context
        self._backend = backend
        self._queue = queue
        self._stream = stream
        self._watchdog = watchdog
        self._waiting = waiting
        self._bulk = bulk
        self._reporter = reporter
        self._client = Client.CONNECTED
        self._grace_ends = inf
        self._end: End | None = None

    def end(self) -> End | None:
        return self._end

    def client(self) -> Client:
        return self._client

    def takes_requests(self) -> bool:
        return self._end is None and self._client is not Client.GONE

    def wake_at(self) -> float:
        return min(self._grace_ends, self._watchdog.gives_up_at(self._client is not Client.GONE))

    def tick(self, now: float) -> None:
        if self._watchdog.gives_up_at(self._client is not Client.GONE) <= now:
            self.give_up(now)
        elif self._grace_ends <= now:
            self.abandon(now)

    def close(self, end: End, last_words: bytes = b"") -> None:
        if self._end is None:
            self._say(last_words)
            self._end = end

    def terminate(self, last_words: bytes = b"") -> None:
        """Only while nothing is running."""
        self._queue.send_unanswered(messages.TERMINATE)
        self.close(End.CLOSE, last_words)

    def start_grace(self, now: float) -> None:
        """Postgres would finish what came ahead of a Terminate, so that gets a moment."""
        grace = _FOREVER if self._running().observe_only else self._context.goodbye_grace
        self._client, self._grace_ends = Client.LEAVING, min(self._grace_ends, now + grace)

    def abandon(self, now: float) -> None:
        """Nobody is waiting for the client's work any more."""
        self._client, self._grace_ends = Client.GONE, inf
        job = self._running()
        # Enforcing would stop it here. Past its budget, it is counted for that.
        observed = job.rule is not None and job.rule.mode is Mode.OBSERVE and not job.is_commit()
        if observed and now < due_time(job, self._watchdog.started()) and job.series is not None:
            job.series.would_stop += 1
        self._count_unfinished(DISCONNECT, now)
        self.stop_orphan(now)

    def stop_orphan(self, now: float) -> None:
        """Stops what a client that has left is running now. Call it after each event."""
        queue, watchdog, pooled = self._queue, self._watchdog, self._backend.is_pooled()
        first, last = queue.first(), queue.last()
        stopped = last is None or (last.subject.has_failed() and queue.owes_ready())
        if self._bulk.is_running() or (self._bulk.is_offered() and stopped):
            return  # other sessions' cancels depend on this connection
        if first is None or last is None or queue.copy() is Copy.BOTH:
            self.close(End.CLOSE)
            return
        job, alone = first.subject.job, first.subject is last.subject
        unbounded_commit = job.is_commit() and job.budget is None
        if alone and (job is NO_JOB or unbounded_commit or first.subject.has_failed()):
            self.close(End.CLOSE)
        elif job.observe_only or last.subject.job.observe_only:
            self.close(End.CLOSE)  # which is all that the server would have seen without us
        elif job.is_commit():
            queue.flush()  # it keeps its budget, and what follows it is stopped once it is over
        elif not self._backend.key or queue.is_mid_message() or not (alone or pooled):
            # One cancel ends one batch. Those buffered behind it would run and commit.
            self.close(End.RESET_AND_CANCEL)
        elif not watchdog.is_stopping():
            queue.flush()
            watchdog.stop(now)
        elif pooled and watchdog.cancels_landed() >= _POOLER_CANCELS:
            self.close(End.RESET)  # it is in the pooler's queue, where only this can reach it

    def shut_down(self, now: float) -> None:
        """The proxy is exiting, and cannot wait."""
        why = "the proxy was shut down while it was running"
        idle = not has_work(self._queue) or self._bulk.is_running()
        self._say(wording.SHUT_DOWN if idle else wording.unknown_outcome(why))
        self.abandon(now)
        if self._running().is_commit() and self._running().budget is not None:
            self.close(End.CLOSE)

    def give_up(self, now: float) -> None:
        self._context.tally.give_ups += 1
        self._backend.upstream.note_failed_cancel()
        if self._queue.is_empty():
            why = "a cancel was never answered, and could still hit the next statement"
            self._reporter.log("gave up on a cancel that the server never answered")
        else:
            why = "the server did not stop when its budget ran out, or did not answer"
            message = "gave up on a statement; its backend may still be running"
            self._reporter.log(message, route=self._running().route)
        self._count_unfinished(TIMEOUT, now, "08007")
        self.close(self._forced_end(), wording.unknown_outcome(why))

    def lose_server(self, last_words: bytes, now: float) -> None:
        self._count_unfinished(ERROR, now)
        self.close(End.CLOSE, last_words)

    def lose_commit(self, now: float) -> None:
        """The server is about to report success for a commit that no standby has."""
        message = "a cancel cut short the wait for a synchronous standby"
        self._reporter.log(message, route=self._running().route)
        self._count_unfinished(TIMEOUT, now, "08007")
        why = "the budget ran out while the commit waited for a synchronous standby"
        self.close(End.CLOSE, wording.unknown_outcome(why))

    def refuse_server(self, problem: str, now: float) -> None:
        self._reporter.log("closed a session whose server broke the protocol", problem=problem)
        self._count_unfinished(ERROR, now)
        problem = f"pgdeadline cannot read what the server sent: {problem}"
        self.close(self._forced_end(), errors.fatal(errors.PROTOCOL_VIOLATION, problem))

    def refuse_client(self, problem: str) -> None:
        self._reporter.log("closed a session that broke the protocol", problem=problem)
        self.close(End.CLOSE, errors.fatal(errors.PROTOCOL_VIOLATION, problem))

    def crash(self) -> None:
        """After a bug. Nothing that is waiting to be written can be trusted."""
        self._queue.take_output()
        if self._end is None:
            self._stream.take_output()
            self._say(wording.INTERNAL_ERROR)
        self._end = self._forced_end()

    def _forced_end(self) -> End:
        job = self._running()
        spared = self._queue.is_empty() or job.is_commit() or job.observe_only
        return End.RESET if spared else End.RESET_AND_CANCEL

    def _running(self) -> Job:
        first = self._queue.first()
        return NO_JOB if first is None else first.subject.job

    def _say(self, last_words: bytes) -> None:
        if last_words and self._client is not Client.GONE and not self._stream.is_mid_row():
            self._stream.write(last_words)

    def _count_unfinished(self, outcome: int, now: float, sqlstate: str = "") -> None:
        started, held = self._watchdog.started(), self._waiting.job()
        for execution in self._queue.subjects():
            self._reporter.count(
                execution.job, execution.outcome or outcome, started, now, sqlstate
            )
            started = now
        if held is not None and self._running() is NO_JOB and self._waiting.is_on_proxy():
            self._reporter.count(held, outcome, held.start_time, now, sqlstate)
        self._reporter.stop_counting()
