"""Counts each statement as it ends, and keeps what the caller is to log."""

from dataclasses import dataclass
from math import inf
from typing import Final

from pgdeadline.protocol.parameters import Parameters
from pgdeadline.session.execution import Failure
from pgdeadline.session.job import Job
from pgdeadline.session.tally import (
    CLIENT_CANCEL,
    ERROR,
    EXPIRED,
    LOCK_TIMEOUT,
    OK,
    OUTCOMES,
    SHED,
    TIMEOUT,
    Series,
    Tally,
)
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


@dataclass(frozen=True, slots=True)
class Stopped:
    """A statement that was stopped. Its text still holds literals: never log it as it is."""

    tenant: str
    route: str
    request_id: str | None
    traceparent: str | None
    cause: str
    sqlstate: str | None
    budget: float
    source: str | None
    elapsed: float
    backend_pid: int
    text: bytes
    dialect: Dialect


class Reporter:
    def __init__(self, tally: Tally, backend_pid: int, parameters: Parameters) -> None:
        self._tally = tally
        self._backend_pid = backend_pid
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
        self._entries.append(Event(message, {"backend_pid": self._backend_pid, **fields}))

    def failures(self) -> int:
        """How many of the session's requests have failed, been stopped or been refused."""
        return self._failures

    def stop_counting(self) -> None:
        """All that is unfinished has been counted, and must not be again when it ends."""
        self._counting = False

    def count(self, job: Job, outcome: int, started: float, now: float, sqlstate: str = "") -> None:
        if outcome != OK:
            self._failures += 1
        series = job.series
        if series is None or not self._counting or (outcome == OK and not job.request.executes):
            return
        statement, elapsed, due = job.statement, now - started, due_time(job, started)
        series.outcomes[outcome] += 1
        ran = outcome != EXPIRED and outcome != SHED
        (series.data if ran and statement.kind is Kind.DATA else series.others).observe(elapsed)
        if statement.tags is not None:
            series.tagged += 1
        if due <= now and job.budget is None:
            series.would_stop += 1
        elif outcome == OK and started < due < inf:
            series.budget_used.observe(elapsed / (due - started))
        if outcome == OK or outcome == ERROR or outcome == CLIENT_CANCEL:
            return
        if job.budget is not None and outcome == TIMEOUT and due <= now:
            self._tally.overrun.observe(now - due)
        if not job.observe_only:
            code = sqlstate or _SQLSTATES.get(outcome)
            self._entries.append(self._stopped(job, series, outcome, code, started, elapsed))

    def count_refusal(self, job: Job, failure: Failure, now: float) -> None:
        code = errors.read_fields(failure.error)[errors.CODE].decode()
        self.count(job, failure.outcome, job.start_time, now, code)

    def _stopped(
        self, job: Job, series: Series, outcome: int, code: str | None, started: float, took: float
    ) -> Stopped:
        budget, transaction = job.budget, job.transaction
        return Stopped(
            tenant=series.tenant,
            route=job.route,
            request_id=None if transaction is None else transaction.request_id,
            traceparent=None if transaction is None else transaction.traceparent,
            cause=OUTCOMES[outcome],
            sqlstate=code,
            budget=inf if budget is None else budget.whole(started),
            source=None if budget is None else budget.source(started),
            elapsed=took,
            backend_pid=self._backend_pid,
            text=job.text[:MAX_LOGGED_TEXT],
            dialect=self._parameters.dialect(),
        )


def due_time(job: Job, started: float) -> float:
    """When its budget runs out, or would have if it were enforced."""
    budget = job.budget or job.observed_budget
    if budget is None:
        return inf
    left = budget.left(started, started)
    return started if job.budget is None and left < budget.rule.floor else started + left
