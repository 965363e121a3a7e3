"""What clients are told when a budget runs out."""

from typing import Final

from pgdeadline.policy.budget import Budget
from pgdeadline.policy.gate import Ticket, Verdict
from pgdeadline.session.run import Run
from pgdeadline.wire import errors
from pgdeadline.wire.errors import Fields

STATEMENT_TIMEOUT: Final = "canceling statement due to statement timeout"
USER_CANCEL: Final = errors.error(errors.QUERY_CANCELED, "canceling statement due to user request")
SHUT_DOWN: Final = errors.fatal(
    errors.ADMIN_SHUTDOWN, "terminating connection because pgdeadline is shutting down"
)


def duration(seconds: float) -> str:
    if abs(seconds) >= 10:
        return f"{round(seconds, 1):.10g}s"
    return f"{round(seconds * 1000, 1 if abs(seconds) < 0.01 else None):g}ms"


def whose(tenant: str, route: str) -> str:
    return f'tenant "{tenant}", route "{route}"'


def expired(run: Run, budget: Budget, left: float) -> bytes:
    """For a statement that is refused."""
    source = budget.source(run.started)
    if left > 0:
        state = f"was {duration(left)}, below the floor of {duration(budget.rule.floor)}"
    else:
        state = f"was 0ms: it ran out {duration(-left)} before the start"
    hint = ""
    tags = run.statement.tags
    if not run.simple and run.parses is None and tags is not None and tags.deadline is not None:
        hint = (
            "A prepared statement keeps its deadline. Put timeout on the statement, "
            "and the deadline on BEGIN or on a statement that is not prepared."
        )
    detail = (
        f"pgdeadline: the budget from {source} {state} ({whose(budget.rule.tenant, run.route)}). "
        "The statement was not run."
    )
    return errors.error(errors.QUERY_CANCELED, STATEMENT_TIMEOUT, detail, hint)


def shed(run: Run, ticket: Ticket, now: float) -> bytes:
    """For a statement that gets no slot."""
    slots = ticket.slots
    where = f"({whose(slots.tenant, run.route)}). The statement was not run."
    if ticket.verdict is Verdict.HOPELESS and run.budget is not None:
        detail = (
            f"pgdeadline: the {duration(max(0.0, ticket.due - now))} left of the budget from "
            f"{run.budget.source(run.started)} is less than the route's recent runs took {where}"
        )
        return errors.error(errors.QUERY_CANCELED, STATEMENT_TIMEOUT, detail)
    if ticket.verdict is Verdict.WAITING:
        why = f"no slot came free within the queue_timeout of {duration(slots.queue_timeout)}"
    elif ticket.verdict is Verdict.CROWDED_OUT:
        why = "the queue is overloaded, and its slots go to work with more time left"
    else:
        why = f"the queue of {slots.queue:g} is full"
    detail = f"pgdeadline: {why}, at a concurrency of {slots.concurrency} {where}"
    return errors.error(errors.INSUFFICIENT_RESOURCES, "the database is too busy", detail)


def timed_out(fields: Fields, run: Run, budget: Budget) -> bytes:
    """The server's error, whether its own timer, our cancel or our CopyFail caused it."""
    fields[errors.MESSAGE] = STATEMENT_TIMEOUT.encode()
    spent = f"the budget of {duration(budget.whole(run.started))} from {budget.source(run.started)}"
    return _with_detail(fields, run, budget, spent)


def lock_timed_out(fields: Fields, run: Run, budget: Budget) -> bytes:
    source = budget.lock_source
    if budget.lock == float("inf"):
        source = f"{budget.rule.lock_share:.0%} of {budget.source(run.started)}"
    spent = f"the lock budget of {duration(run.limits[1] / 1000)} from {source}"
    return _with_detail(fields, run, budget, spent)


def unknown_outcome(why: str) -> bytes:
    return errors.fatal(
        errors.TRANSACTION_RESOLUTION_UNKNOWN,
        "the outcome of the statement is unknown",
        f"pgdeadline: {why}.",
        "It may have taken effect. Check before you run it again.",
    )


def _with_detail(fields: Fields, run: Run, budget: Budget, spent: str) -> bytes:
    detail = f"pgdeadline: {spent} ran out ({whose(budget.rule.tenant, run.route)})."
    if run.statement.commits_midway:
        detail += " Whatever the statement had already committed stays."
    theirs = fields.get(errors.DETAIL)
    fields[errors.DETAIL] = errors.as_ascii(detail) + (b"\n" + theirs if theirs else b"")
    return errors.write_fields(fields)
