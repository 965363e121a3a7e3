"""A session's side of DDL under `protect`: a short lock budget, and retries where they are safe."""

from dataclasses import replace
from typing import Final

from pgdeadline.policy.budget import Budget, Denial, GivingWayBudget, Transaction
from pgdeadline.policy.rule import NO_END, Rule
from pgdeadline.protect.ddl import (
    FIRST_PAUSE,
    LOCK_WAIT,
    LONG_ATTEMPTS,
    LONG_LOCK_WAIT,
    LONGEST_PAUSE,
    Ddl,
)
from pgdeadline.protect.protector import Connection, Protector
from pgdeadline.protect.traffic import MAX_NAMED
from pgdeadline.protect.work import Query
from pgdeadline.protocol.server_state import ServerState
from pgdeadline.session import retries
from pgdeadline.session.blocker import Blocker
from pgdeadline.session.context import Backend
from pgdeadline.session.execution import Execution, Retry
from pgdeadline.session.injector import TimeoutInjector
from pgdeadline.session.job import Job
from pgdeadline.session.outcomes import LOCK_TIMEOUT, OK
from pgdeadline.session.reporter import Reporter
from pgdeadline.session.waiting import Waiting
from pgdeadline.sql.statement import SetLocal

_SOURCE: Final = "protect, which has DDL give way to other traffic,"


class DdlGuard:
    def __init__(
        self,
        protector: Protector,
        connection: Connection,
        backend: Backend,
        state: ServerState,
        injector: TimeoutInjector,
        waiting: Waiting,
        reporter: Reporter,
    ) -> None:
        self._giving_way = protector.giving_way
        self._enforces = protector.enforces
        self._connection = connection
        self._backend = backend
        self._state = state
        self._injector = injector
        self._waiting = waiting
        self._reporter = reporter
        self._ddl: Ddl | None = None
        self._attempt: Execution | None = None
        self._blocker: Blocker | None = None
        self._locked: dict[str, None] = {}  # the tables of the open transaction's DDL

    def adjust(self, job: Job, query: Query, rule: Rule, enforced: bool, now: float) -> None:
        statement, state, budget = job.statement, self._state, job.budget or job.observed_budget
        job.ddl = query
        if statement.set_local is SetLocal.NEVER or statement.stores_query:
            return  # a function that it calls could swallow the error
        if state.has_work() and (statement.commits or not state.in_block()):
            return  # so could a deferred trigger, since the commit would have its lock_timeout
        if budget is not None and (budget.has_lock_budget() or isinstance(budget, Denial)):
            return  # somebody has chosen how long it may wait
        can_retry = not state.has_work() and retries.may_try_lock_again(
            job, self._backend.is_pooled(), state.in_block()
        )
        tables, connection = [*query.tables, *self._locked], self._connection
        is_in_use = connection.traffic.has_others(tables, connection.number, now)
        if not (can_retry or is_in_use):
            return
        job.gives_way = True
        if enforced:
            new = job.budget = _giving_way(job.budget, rule, job.transaction or Transaction(now))
            own, retry = self._injector.own_timeout(), self._waiting.retry()
            if retry is not None and not is_in_use and self._may_wait_long(job, retry, now):
                new.lock = LONG_LOCK_WAIT
            # The server would start the session's own timeout again at each attempt.
            if retry is not None and retry.lock_attempts and own < new.timeout:
                new.timeout, new.timeout_source = own, "the session's statement_timeout"

    def update(self, execution: Execution | None, now: float) -> None:
        """`execution` is what the server is working on."""
        attempt = self._attempt
        if attempt is not None and attempt is execution:
            self._blocker = self._reporter.blocker_of(attempt.job) or self._blocker
            return
        if attempt is not None:
            self._end_attempt(attempt, now)
        query = None if execution is None or execution.own_purpose else execution.job.ddl
        if query is not None and len(self._locked) < MAX_NAMED:
            self._locked.update(dict.fromkeys(query.tables))
        elif self._locked and execution is None and not self._state.in_transaction():
            self._locked.clear()
        if execution and query and execution.job.gives_way and execution.refusal is None:
            enforced = self._enforces and not execution.job.observe_only
            self._ddl = self._ddl or self._giving_way.begin(query, enforced, now)
            self._attempt = execution
        elif self._ddl is not None and self._waiting.retry() is None:
            self.close(now)

    def close(self, now: float, ok: bool = False) -> None:
        if self._ddl is not None:
            self._giving_way.end(self._ddl, ok, now)
        self._ddl, self._attempt, self._blocker = None, None, None

    def _may_wait_long(self, job: Job, retry: Retry, now: float) -> bool:
        may_be_vacuum = self._blocker is None or self._blocker.is_background
        has_time = now - job.start_time + LONG_LOCK_WAIT < self._injector.strictest_own()
        return retry.lock_attempts in LONG_ATTEMPTS and may_be_vacuum and has_time

    def _end_attempt(self, attempt: Execution, now: float) -> None:
        self._attempt = None
        ddl, is_retried = self._ddl, attempt.retry is not None
        is_ours = now - attempt.sent_at >= LOCK_WAIT - 0.002  # the session's limit may be shorter
        if ddl is not None and ddl.enforced and attempt.outcome == LOCK_TIMEOUT and is_ours:
            behind = "" if self._blocker is None else f", behind process {self._blocker.pid}"
            self._giving_way.note_no_lock(ddl, behind, is_retried, now)
        if not is_retried:
            self.close(now, attempt.outcome == OK)


def _giving_way(budget: Budget | None, rule: Rule, transaction: Transaction) -> Budget:
    if "lock_attempts" not in rule.origins:  # it has no [lock_retry] of its own
        rule = replace(
            rule, lock_attempts=NO_END, lock_backoff=FIRST_PAUSE, lock_backoff_limit=LONGEST_PAUSE
        )
    new = GivingWayBudget(rule, transaction if budget is None else budget.transaction)
    if budget is not None:
        new.timeout, new.timeout_source = budget.timeout, budget.timeout_source
    new.lock, new.lock_source = LOCK_WAIT, _SOURCE
    return new
