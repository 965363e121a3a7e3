"""Counts each statement as it ends, and keeps what the caller is to log."""

from dataclasses import dataclass
from math import inf
from typing import Final, NamedTuple

from pgdeadline.policy.budget import Denial
from pgdeadline.protocol.parameters import Parameters
from pgdeadline.protocol.request import Request
from pgdeadline.session.blocker import Blocker
from pgdeadline.session.context import Backend
from pgdeadline.session.execution import Failure
from pgdeadline.session.job import Job
from pgdeadline.session.outcomes import (
    CLIENT_CANCEL,
    DENIED,
    ERROR,
    EXPIRED,
    LOCK_TIMEOUT,
    OK,
    OUTCOMES,
    SHED,
    TIMEOUT,
)
from pgdeadline.session.tally import Series, Tally
from pgdeadline.sql.reader import Dialect
from pgdeadline.sql.statement import Kind
from pgdeadline.wire import errors

MAX_LOGGED_TEXT: Final = 2048
_SQLSTATES: Final = {TIMEOUT: "57014", EXPIRED: "57014", LOCK_TIMEOUT: "55P03"}


@dataclass(frozen=True, slots=True)
class Event:
    """Something for the log."""

    message: str
    fields: dict[str, object]


class Stopped(NamedTuple):
    """A statement that was stopped. Its text still holds literals: never log it as it is."""

    observed: bool  # it only would have been
    tenant: str
    route: str
    query: str
    request_id: str | None
    traceparent: str | None
    cause: str
    sqlstate: str | None
    budget: float
    source: str | None
    elapsed: float
    session: str
    backend_pid: int | None
    blocker: Blocker | None
    text: bytes
    dialect: Dialect


class Reporter:
    def __init__(
        self, tally: Tally, session: str, backend: Backend, parameters: Parameters
    ) -> None:
        self._tally = tally
        self._session = session
        self._backend = backend
        self._blocked: Request | None = None
        self._blocker: Blocker | None = None
        self._parameters = parameters
        self._entries: list[Event | Stopped] = []
        self._counting = True
        self._failures = 0

    def has_entries(self) -> bool:
        return bool(self._entries)

    def take_entries(self) -> list[Event | Stopped]:
        entries, self._entries = self._entries, []
        return entries

    def log(self, message: str, **fields: object) -> None:
        whose: dict[str, object] = {
            "session": self._session,
            "backend_pid": self._backend.real_pid(),
        }
        self._entries.append(Event(message, whose | fields))

    def failures(self) -> int:
        """How many of the session's requests have failed, been stopped or been refused."""
        return self._failures

    def stop_counting(self) -> None:
        """All that is unfinished has been counted, and must not be again when it ends."""
        self._counting = False

    def note_blocker(self, job: Job, blocker: Blocker | None) -> None:
        self._blocked, self._blocker = None if blocker is None else job.request, blocker

    def blocker_of(self, job: Job) -> Blocker | None:
        return self._blocker if job.request is self._blocked else None

    def count(self, job: Job, outcome: int, started: float, now: float, sqlstate: str = "") -> None:
        self._count(job, outcome, outcome != EXPIRED and outcome != SHED, started, now, sqlstate)

    def count_refusal(self, job: Job, failure: Failure, now: float) -> None:
        code = errors.read_fields(failure.error)[errors.CODE].decode()
        self._count(job, failure.outcome, False, job.start_time, now, code)

    def _count(
        self, job: Job, outcome: int, ran: bool, started: float, now: float, sqlstate: str
    ) -> None:
        if outcome != OK:
            self._failures += 1
        blocker, series, stats = self.blocker_of(job), job.series, job.stats
        self._blocked = None
        if series is None or not self._counting:
            return
        statement, elapsed, due = job.statement, now - started, due_time(job, started)
        if outcome == OK and not job.request.executes:
            if stats is not None:
                stats.recent += elapsed  # a Parse can wait for a lock
            return
        code = None if outcome == OK else sqlstate or _SQLSTATES.get(outcome)
        if outcome == TIMEOUT and isinstance(job.budget, Denial):
            outcome = DENIED
        series.outcomes[outcome] += 1
        (series.data if ran and statement.kind is Kind.DATA else series.others).observe(elapsed)
        if statement.tags is not None:
            series.tagged += 1
        would_stop = due <= now and job.budget is None
        if stats is not None:
            stats.note_call(outcome, job.sender, job.route)
            stats.would_stop += would_stop
            if ran:
                stats.note_run(elapsed)
        if would_stop:
            series.would_stop += 1
            if self._tally.takes_sample(job.query, now):
                cause = DENIED if isinstance(job.observed_budget, Denial) else TIMEOUT
                self._add_stopped(job, series, cause, None, started, elapsed, blocker)
        elif outcome == OK and started < due < inf:
            series.budget_used.observe(elapsed / (due - started))
        if outcome == OK or outcome == ERROR or outcome == CLIENT_CANCEL:
            return
        if job.budget is not None and outcome == TIMEOUT and due <= now and not job.is_revised:
            self._tally.overrun.observe(now - due)
        # The restraint's own lines count the refusals, and these would crowd out other warnings.
        is_one_of_many = outcome == SHED and job.protected is not None
        if not job.observe_only and (
            not is_one_of_many or self._tally.takes_sample(job.query, now)
        ):
            self._add_stopped(job, series, outcome, code, started, elapsed, blocker)

    def _add_stopped(
        self,
        job: Job,
        series: Series,
        outcome: int,
        code: str | None,
        started: float,
        took: float,
        blocker: Blocker | None,
    ) -> None:
        budget, transaction = job.budget or job.observed_budget, job.transaction
        limit, source = inf, None
        if isinstance(budget, Denial):
            source = budget.why
        elif budget is not None:
            limit, source = budget.whole(started), budget.source(started)
        stopped = Stopped(
            observed=job.observe_only,
            tenant=series.tenant,
            route=job.route,
            query=job.query,
            request_id=None if transaction is None else transaction.request_id,
            traceparent=None if transaction is None else transaction.traceparent,
            cause=OUTCOMES[outcome],
            sqlstate=code,
            budget=limit,
            source=source,
            elapsed=took,
            session=self._session,
            backend_pid=self._backend.real_pid(),
            blocker=blocker,
            text=job.text[:MAX_LOGGED_TEXT],
            dialect=self._parameters.dialect(),
        )
        self._entries.append(stopped)


def due_time(job: Job, started: float) -> float:
    """When its budget runs out, or would have if it were enforced."""
    budget = job.budget or job.observed_budget
    if budget is None:
        return inf
    left = budget.left(started, started)
    return started if job.budget is None and left < budget.rule.floor else started + left
