"""A session's side of `protect`: reports what it runs, and applies the restraints to its jobs."""

from collections.abc import Callable
from math import inf
from typing import Final

from pgdeadline.policy.budget import Budget, Denial
from pgdeadline.policy.rule import Mode, Rule
from pgdeadline.protect.protector import Connection, Protector
from pgdeadline.protect.work import Query, Run, Stage
from pgdeadline.protocol.server_state import ServerState
from pgdeadline.session import wording
from pgdeadline.session.execution import Execution, Failure, Queue, at_work
from pgdeadline.session.giving_way import DdlGuard
from pgdeadline.session.job import Job
from pgdeadline.session.outcomes import OK, SHED
from pgdeadline.session.waiting import Waiting
from pgdeadline.sql.statement import Kind

_SHORT_SOURCE: Final = "protect, which stops the slow copies of this query early,"
_ABOVE_FLOOR: Final = 1.1  # below it, the copies that are not stuck would be refused


class Confined(Failure):
    def __init__(self, error: bytes, query: Query) -> None:
        super().__init__(error, SHED)
        self.query: Final = query


class Guard:
    def __init__(
        self,
        protector: Protector,
        connection: Connection,
        queue: Queue,
        state: ServerState,
        waiting: Waiting,
        ddl: DdlGuard,
    ) -> None:
        self._protector = protector
        self._connection = connection
        self._queue = queue
        self._state = state
        self._waiting = waiting
        self._ddl = ddl
        self._notify: Callable[[], None] | None = None
        self._is_busy = self._is_closed = False
        self._asked: Run | None = None  # for the request that is held
        self._dispatched: Run | None = None  # the same, until it shows whether it was sent
        self._execution: Execution | None = None
        self._run: Run | None = None
        self._last_run: Run | None = None  # it may still have its slot
        self._commit_began = inf
        # Of the open transaction.
        self._opener: Query | None = None
        self._has_written = False

    def on_woken(self, notify: Callable[[], None] | None) -> None:
        self._notify = notify

    def enforces(self) -> bool:
        return self._protector.enforces

    def has_asked(self) -> bool:
        return self._asked is not None

    def has_woken_any(self) -> bool:
        return bool(self._protector.woken)

    def adjust(self, job: Job, rule: Rule, now: float) -> None:
        """Budgets' last step in making a job."""
        stats, statement = job.stats, job.statement
        if stats is None or rule.mode is Mode.OFF or not job.request.executes or job.resumes:
            return
        if statement.kind is not Kind.DATA and not statement.changes_schema:
            return
        protector = self._protector
        query = protector.query(self._connection.login, stats.fingerprint, stats.tenant, now)
        if statement.kind is not Kind.DATA:
            self._ddl.adjust(job, query, rule, self._is_enforced(job), now)
            return
        job.protected, job.priority = query, rule.priority
        budget = job.budget or job.observed_budget
        if budget is None or isinstance(budget, Denial) or budget.left(now, now) == inf:
            return
        job.full_budget = budget
        if query.trouble is not None and not statement.commits_midway:
            job.short_timeout = protector.short_timeout(query, self._asked is not None)
            if self._is_enforced(job):
                job.budget = _shortened(
                    budget,
                    job.short_timeout,
                    now - job.start_time,
                    budget.left(job.start_time, now),
                )

    def refusal(self, job: Job) -> Failure | None:
        query, asked = job.protected, self._asked
        if asked is not None and asked.stage is Stage.REFUSED:
            return Failure(wording.too_busy(job, asked.refusal, asked.query.tenant), SHED)
        if query is None or job.full_budget is None or not self._is_enforced(job):
            return None
        restraint = self._protector.refuses(query, asked is not None)
        return None if restraint is None else Confined(wording.confined(job, restraint), query)

    def note_refused(self, failure: Failure, now: float) -> None:
        if isinstance(failure, Confined):
            self._protector.note_refused(failure.query, now)

    def needs_turn(self, job: Job, now: float) -> bool:
        """Whether it has to wait its turn at an overloaded server, or to ask if it does."""
        if self._asked is not None:
            return self._asked.stage is not Stage.ADMITTED
        query = job.protected
        if query is None or not self._protector.may_hold(query, now):
            return False
        return self._is_enforced(job) and not self._state.has_work()

    def ask(self, job: Job, now: float) -> bool:
        """False if it has asked before."""
        if self._asked is not None or job.protected is None:
            return False
        self._release(now)
        run = self._asked = self._run_of(job, job.protected)
        if job.full_budget is not None:
            run.due = now + job.full_budget.left(job.start_time, now)
        self._set_busy(True, now)
        run.is_like_worker = self._connection.is_like_worker
        self._protector.ask(run, now)
        return True

    def note_dispatched(self, now: float) -> None:
        """The next request has been sent, refused or skipped."""
        asked = self._asked
        if asked is not None:
            self._drop_dispatched(now)
            self._asked, self._dispatched = None, asked

    def must_shorten(self) -> bool:
        """Whether what runs has been given a short timeout since it began."""
        run, execution = self._run, self._execution
        if run is None or execution is None or not run.enforced:
            return False
        return run.short_timeout < execution.job.short_timeout

    def shortened(self, job: Job) -> Job | None:
        run, execution = self._run, self._execution
        if run is None or execution is None or job is not execution.job or job.budget is None:
            return None
        new = job.revised(_shortened(job.budget, run.short_timeout, 0.0, inf))
        new.short_timeout = run.short_timeout
        return new

    def note_replies(self, now: float) -> None:
        """What has been answered is no rival of the request behind it."""
        execution = self._execution
        if execution is not None and execution is not at_work(self._queue):
            self._end(execution.outcome == OK, now)

    def update(self, is_inside: bool, now: float) -> None:
        """Call it after each event."""
        execution = at_work(self._queue)
        if execution is not self._execution:
            if self._execution is not None:
                self._end(self._execution.outcome == OK, now)
            self._execution = execution
            if execution is not None and execution.own_purpose is None:
                self._begin(execution, now)
        self._drop_dispatched(now)
        self._ddl.update(execution, now)
        if execution is not None or not is_inside:
            self._release(now)
        if not is_inside:
            self._opener, self._has_written = None, False
        self._set_busy(is_inside or self._waiting.is_on_proxy(), now)

    def close(self, now: float) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self.note_dispatched(now)
        self._drop_dispatched(now)
        self._end(False, now)
        self._release(now)
        self._ddl.close(now)
        self._set_busy(False, now)
        self._connection.pool.close()

    def _begin(self, execution: Execution, now: float) -> None:
        job, query = execution.job, execution.job.protected
        if execution.refusal is not None:
            return
        if not (execution.was_in_block or execution.was_in_batch):
            self._opener, self._has_written = None, False
        if query is not None:
            run = self._dispatched
            if run is not None and run.query is query and run.stage is Stage.ADMITTED:
                self._dispatched = None
            else:
                run = self._run_of(job, query)
            if job.full_budget is not None:  # in a pipeline, its timeout starts only now
                run.due = now + job.full_budget.left(job.start_time + now - execution.sent_at, now)
            self._run = run
            run.opener, run.short_timeout = self._opener, job.short_timeout
            run.commits_midway = job.statement.commits_midway
            run.commits = query.writes and not execution.was_in_block
            self._opener = self._opener or query
            self._has_written |= query.writes
            self._protector.begin(run, now)
            if not job.statement.copy_in:
                self._connection.note_tables(query, now)
        elif self._has_written and job.is_commit():
            self._commit_began = now
            self._protector.begin_commit(now)
        if job.request.executes and job.statement.ends_transaction:
            self._opener, self._has_written = None, False

    def _end(self, ok: bool, now: float) -> None:
        run = self._run
        if run is not None:
            self._release(now)
            self._protector.end(run, ok, now)
            self._last_run = run
        elif self._commit_began < inf:
            self._protector.end_commit(self._commit_began, ok, now)
        self._execution, self._run, self._commit_began = None, None, inf

    def _release(self, now: float) -> None:
        if self._last_run is not None:
            self._protector.release(self._last_run, now)
            self._last_run = None

    def _run_of(self, job: Job, query: Query) -> Run:
        run, budget = Run(query, self._connection.pool), job.full_budget
        run.priority, run.enforced, run.notify = job.priority, self._is_enforced(job), self._notify
        if budget is not None:
            run.budget = budget.whole(job.start_time)
        return run

    def _drop_dispatched(self, now: float) -> None:
        if self._dispatched is not None:
            self._protector.end(self._dispatched, False, now)
            self._protector.release(self._dispatched, now)
            self._dispatched = None

    def _is_enforced(self, job: Job) -> bool:
        return self._protector.enforces and not job.observe_only

    def _set_busy(self, is_busy: bool, now: float) -> None:
        if is_busy and not self._is_busy:
            self._connection.enter(now)
        elif self._is_busy and not is_busy:
            self._connection.leave(now)
        self._is_busy = is_busy


def _shortened(budget: Budget, timeout: float, waited: float, left: float) -> Budget:
    """A share for locks stays one of all that was `left`, as user code can swallow 55P03."""
    timeout = waited + max(timeout, _ABOVE_FLOOR * budget.rule.floor)
    if budget.timeout <= timeout:
        return budget
    short = Budget(budget.rule, budget.transaction)
    short.timeout, short.timeout_source = timeout, _SHORT_SOURCE
    short.lock, short.lock_source = budget.lock_left(left), budget.lock_source
    return short
