"""What the proxy itself tells clients."""

from typing import Final

from pgdeadline.durations import show_duration
from pgdeadline.policy.budget import Budget, Denial, GivingWayBudget, Transaction
from pgdeadline.policy.gate import Ticket, Verdict
from pgdeadline.policy.rule import NO_END
from pgdeadline.protect.restraint import Restraint
from pgdeadline.protocol.client_reader import MAX_TEXT
from pgdeadline.protocol.prepared import MAX_NAMES
from pgdeadline.session.blocker import Blocker
from pgdeadline.session.job import Job
from pgdeadline.session.limit_sql import as_budget
from pgdeadline.session.waiting import Reason
from pgdeadline.wire import errors
from pgdeadline.wire.errors import Fields

STATEMENT_TIMEOUT: Final = "canceling statement due to statement timeout"
BY_OPERATOR: Final = "an operator ran pgdeadline cancel"
_DENIED: Final = "canceling statement due to administrator command"
_GAVE_WAY: Final = b"Run it again, or give it a longer wait with a policy's lock."
_TOO_BUSY: Final = "the database is too busy"
USER_CANCEL: Final = errors.error(errors.QUERY_CANCELED, "canceling statement due to user request")
SHUT_DOWN: Final = errors.fatal(
    errors.ADMIN_SHUTDOWN, "terminating connection because pgdeadline is shutting down"
)
INTERNAL_ERROR: Final = errors.fatal(
    errors.TRANSACTION_RESOLUTION_UNKNOWN, "internal error in pgdeadline"
)
TOO_LONG: Final = errors.error(
    errors.PROGRAM_LIMIT_EXCEEDED,
    f"pgdeadline takes statements of at most {MAX_TEXT >> 20} MB",
    hint="Send the data as parameters or with COPY, which have no such limit.",
)
NO_ROOM: Final = errors.error(
    errors.INSUFFICIENT_RESOURCES,
    "pgdeadline had no room for the text of this statement",
    "pgdeadline: it waited too long for room, or its upload stalled while others waited.",
    "Send it again, or raise text_memory.",
)
TOO_MANY_NAMES: Final = errors.error(
    errors.PROGRAM_LIMIT_EXCEEDED,
    f"pgdeadline tracks at most {MAX_NAMES} prepared statements and as many portals a connection",
    hint="Close or DEALLOCATE those that are no longer needed.",
)
BEHIND_OVERDUE_WORK: Final = errors.error(
    errors.QUERY_CANCELED,
    STATEMENT_TIMEOUT,
    "pgdeadline: the budget of an earlier statement of the same batch ran out. "
    "The statement was not run.",
)
NO_ANSWER_TO_FLUSH: Final = errors.error(
    errors.QUERY_CANCELED,
    STATEMENT_TIMEOUT,
    "pgdeadline: the server did not answer a Flush, so the limits of an earlier statement of the "
    "same batch could not be taken out. The statement was not run.",
)


def whose(tenant: str, route: str, query: str = "") -> str:
    return f'tenant "{tenant}", route "{route}"' + (f", query {query}" if query else "")


def banned(left: float) -> str:
    return f"an operator keeps it out with pgdeadline cancel, for {show_duration(left)} more"


def denied(job: Job, denial: Denial) -> bytes:
    where = whose(denial.rule.tenant, job.route, job.query)
    detail = f"pgdeadline: {denial.why} ({where}). {_not_run(job)}"
    message = "the statement is denied" + (f": {denial.rule.deny}" if denial.rule.deny else "")
    return errors.error(_refusal_code(job), message, detail)


def cancelled_while_held(job: Job, tenant: str) -> bytes:
    where = whose(tenant, job.route, job.query)
    detail = f"pgdeadline: {BY_OPERATOR} ({where}). {_not_run(job)}"
    return errors.error(errors.QUERY_CANCELED, _DENIED, detail)


def blocked_by(blocker: Blocker | None, tenant: str) -> str:
    """A client learns the route and query only of its own tenant."""
    if blocker is None:
        return ""
    facts = [blocker.state] if blocker.state else []
    if blocker.age is not None:
        facts.append(f"transaction age {show_duration(blocker.age)}")
    if blocker.tenant == tenant:
        facts += [f'route "{blocker.route}"'] if blocker.route else []
        facts += [f"query {blocker.query}"] if blocker.query else []
    root = f"process {blocker.pid}" if blocker.pid else "a prepared transaction"
    via = f", behind process {blocker.behind}" if blocker.behind else ""
    about = f" ({', '.join(facts)})" if facts else ""
    return f" It was {'' if blocker.is_certain else 'probably '}blocked by {root}{about}{via}."


def expired(job: Job, budget: Budget, left: float, held_for: Reason | None) -> bytes:
    """For a statement that is refused."""
    source = budget.source(job.start_time)
    if held_for is Reason.SLOT or held_for is Reason.OVERLOAD or held_for is Reason.POOLER:
        queue = "the pooler's queue" if held_for is Reason.POOLER else "the queue for a slot"
        state = f"was {show_duration(budget.whole(job.start_time))}, and ran out in {queue}"
    elif left > 0:
        state = f"was {show_duration(left)}, below the floor of {show_duration(budget.rule.floor)}"
    else:
        state = f"was 0ms: it ran out {show_duration(abs(left))} before the start"
    hint = ""
    tags = job.statement.tags
    prepared_earlier = not job.request.simple and job.request.parses is None
    if prepared_earlier and tags is not None and tags.deadline is not None:
        hint = (
            "A prepared statement keeps its deadline. Put timeout on the statement, "
            "and the deadline on BEGIN or on a statement that is not prepared."
        )
    detail = (
        f"pgdeadline: the budget from {source} {state} "
        f"({whose(budget.rule.tenant, job.route, job.query)}). {_not_run(job)}"
    )
    return errors.error(errors.QUERY_CANCELED, STATEMENT_TIMEOUT, detail, hint)


def shed(job: Job, ticket: Ticket, now: float) -> bytes:
    """For a statement that gets no slot."""
    slots = ticket.slots
    where = f"({whose(slots.tenant, job.route, job.query)}). {_not_run(job)}"
    if ticket.verdict is Verdict.HOPELESS and job.budget is not None:
        detail = (
            f"pgdeadline: the {show_duration(max(0.0, ticket.due - now))} left of the budget from "
            f"{job.budget.source(job.start_time)} is less than its recent runs took {where}"
        )
        return errors.error(errors.QUERY_CANCELED, STATEMENT_TIMEOUT, detail)
    if ticket.verdict is Verdict.WAITING or ticket.verdict is Verdict.ASKED:
        why = f"no slot came free within the queue_timeout of {show_duration(slots.queue_timeout)}"
        if now - ticket.since < slots.queue_timeout - 0.001:
            why = "no slot came free, and a transaction that holds others cannot wait long"
    elif ticket.verdict is Verdict.CROWDED_OUT:
        why = "the queue is overloaded, and its slots go to work with more time left"
    else:
        why = f"the queue of {slots.queue:g} is full"
    whose_limit = f" for {slots.table}" if slots.table else ""
    detail = f"pgdeadline: {why}, at a concurrency of {slots.concurrency}{whose_limit} {where}"
    return errors.error(_refusal_code(job), _TOO_BUSY, detail)


def too_busy(job: Job, why: str, tenant: str, message: str = _TOO_BUSY) -> bytes:
    detail = f"pgdeadline: {why} ({whose(tenant, job.route, job.query)}). {_not_run(job)}"
    return errors.error(_refusal_code(job), message, detail)


def confined(job: Job, restraint: Restraint) -> bytes:
    why = f"protect runs only a few copies of this query at once, since {restraint.evidence}"
    return too_busy(job, why, restraint.tenant, "too many copies of this query are running")


def timed_out(
    fields: Fields, job: Job, budget: Budget, started: float, blocker: Blocker | None
) -> bytes:
    """The server's error, whether its own timer, our cancel or our CopyFail caused it."""
    if isinstance(budget, Denial):
        fields[errors.MESSAGE] = _DENIED.encode()
        return _with_detail(fields, job, budget, budget.why, blocker)
    fields[errors.MESSAGE] = STATEMENT_TIMEOUT.encode()
    spent = f"the budget of {show_duration(budget.whole(started))} from {budget.source(started)}"
    return _with_detail(fields, job, budget, f"{spent} ran out", blocker)


def lock_timed_out(
    fields: Fields, job: Job, budget: Budget, started: float, limit: int, blocker: Blocker | None
) -> bytes:
    source = budget.lock_source
    if budget.lock == float("inf"):
        source = f"{budget.rule.lock_share:.0%} of {budget.source(started)}"
    if isinstance(budget, GivingWayBudget):
        fields[errors.HINT] = _GAVE_WAY
    spent = f"the lock budget of {_show_lock(budget, limit)} from {source}"
    return _with_detail(fields, job, budget, f"{spent} ran out", blocker)


def _show_lock(budget: Budget, limit: int) -> str:
    """The server's limit can be a few milliseconds longer than was asked for."""
    return show_duration(min(budget.lock, as_budget(limit)))


def lock_retry(budget: Budget, limit: int, attempt: int, pause: float) -> bytes:
    attempts = budget.rule.lock_attempts
    total = "" if attempts == NO_END else f" of {attempts}"
    return errors.notice(
        f"pgdeadline: no lock within {_show_lock(budget, limit)}; "
        f"attempt {attempt}{total} in {show_duration(pause)}"
    )


def why_overdue(transaction: Transaction, now: float) -> str:
    """For a transaction that sat idle for too long."""
    if transaction.due <= now:
        budget = show_duration(max(0.0, transaction.due - transaction.began))
        return f"its budget of {budget} from {transaction.due_source} ran out"
    limit = show_duration(transaction.idle_limit)
    return f"it sat idle for the {limit} of the policy's idle_in_transaction"


def why_blocking(transaction: Transaction, waiter: int) -> str:
    limit = f"the {show_duration(transaction.blocking_limit)} of the policy's idle_blocking"
    return f"it sat idle for {limit} while it blocked process {waiter}"


def rolled_back(why: str, tenant: str, route: str) -> bytes:
    detail = f"pgdeadline: the transaction was rolled back because {why} ({whose(tenant, route)})."
    message = _DENIED if why == BY_OPERATOR else STATEMENT_TIMEOUT
    return errors.error(errors.QUERY_CANCELED, message, detail)


def closed_between_transactions(why: str, tenant: str) -> bytes:
    detail = f'pgdeadline: no transaction was open (tenant "{tenant}").'
    return errors.fatal(errors.ADMIN_SHUTDOWN, f"terminating connection because {why}", detail)


def unknown_outcome(why: str) -> bytes:
    return errors.fatal(
        errors.TRANSACTION_RESOLUTION_UNKNOWN,
        "the outcome of the statement is unknown",
        f"pgdeadline: {why}.",
        "It may have taken effect. Check before you run it again.",
    )


def _refusal_code(job: Job) -> bytes:
    """53000 says that it was never sent."""
    return errors.QUERY_CANCELED if job.resumes else errors.INSUFFICIENT_RESOURCES


def _not_run(job: Job) -> str:
    return f"The {'rest of the ' if job.resumes else ''}statement was not run."


def _with_detail(
    fields: Fields, job: Job, budget: Budget, why: str, blocker: Blocker | None
) -> bytes:
    tenant = budget.rule.tenant
    detail = f"pgdeadline: {why} ({whose(tenant, job.route, job.query)})."
    detail += blocked_by(blocker, tenant)
    if job.statement.commits_midway:
        detail += " Whatever the statement had already committed stays."
    theirs = fields.get(errors.DETAIL)
    fields[errors.DETAIL] = errors.as_ascii(detail) + (b"\n" + theirs if theirs else b"")
    return errors.write_fields(fields)
