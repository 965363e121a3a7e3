"""Counts each statement as it ends, and reports those that were stopped."""

from math import inf
from typing import Final

from pgdeadline.session.run import Run
from pgdeadline.session.state import State, Stopped
from pgdeadline.session.tally import CLIENT_CANCEL, ERROR, EXPIRED, OK, OUTCOMES, SHED, TIMEOUT
from pgdeadline.sql.statement import Kind
from pgdeadline.wire import errors

MAX_LOGGED_TEXT: Final = 2048
_SQLSTATES: Final = {"timeout": "57014", "expired": "57014", "lock_timeout": "55P03"}


def count(s: State, run: Run, now: float, sqlstate: str = "") -> None:
    series, outcome = run.series, run.outcome
    if series is None or (outcome == OK and not run.executes):
        return
    run.series = None
    statement = run.statement
    elapsed = now - run.started
    series.outcomes[outcome] += 1
    ran = outcome != EXPIRED and outcome != SHED
    (series.data if ran and statement.kind is Kind.DATA else series.others).observe(elapsed)
    if statement.tags is not None:
        series.tagged += 1
    if run.watched_until <= now:
        series.would_stop += 1
    elif outcome == OK:
        due = min(run.due, run.watched_until)
        if run.started < due < inf:
            series.budget_used.observe(elapsed / (due - run.started))
    if outcome == OK or outcome == ERROR or outcome == CLIENT_CANCEL:
        return
    if run.budget is not None and outcome == TIMEOUT and run.due <= now:
        s.context.tally.overrun.observe(now - run.due)
    # In observe mode the proxy has stopped nothing.
    if not run.passive:
        s.stops.append(_stopped(s, run, series.tenant, elapsed, sqlstate))
        s.attention = True


def count_unfinished(s: State, outcome: int, now: float, sqlstate: str = "") -> None:
    """The session is ending under these."""
    for run in s.runs if s.queued is None else [s.queued]:
        counted = run.subject or run
        counted.started = counted.started or now
        so_far = counted.outcome
        counted.outcome = so_far or outcome
        count(s, counted, now, sqlstate)
        counted.outcome = so_far  # the server has still to say how it ends


def _stopped(s: State, run: Run, tenant: str, elapsed: float, sqlstate: str) -> Stopped:
    budget = run.budget
    transaction = run.transaction if budget is None else budget.transaction
    cause = OUTCOMES[run.outcome]
    if run.outcome == SHED and s.refusal is not None:
        sqlstate = errors.read_fields(s.refusal[0])[errors.CODE].decode()
    return Stopped(
        tenant=tenant,
        route=run.route,
        request_id=None if transaction is None else transaction.request_id,
        traceparent=None if transaction is None else transaction.traceparent,
        cause=cause,
        sqlstate=sqlstate or _SQLSTATES.get(cause),
        budget=inf if budget is None else budget.whole(run.started),
        source=None if budget is None else budget.source(run.started),
        elapsed=elapsed,
        backend_pid=s.pid,
        text=run.text[:MAX_LOGGED_TEXT],
        dialect=s.dialect,
    )
