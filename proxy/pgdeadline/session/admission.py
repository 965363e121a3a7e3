"""A session's side of the concurrency limit: it takes a slot for each transaction.

A tagged tenant's limit holds as well as the login's. Its slot is taken first, so that one
customer's flood waits in its own queue and not in everyone's.
"""

from math import inf
from typing import Final

from pgdeadline.policy.gate import Ticket, Verdict
from pgdeadline.policy.rule import Rule, Slots
from pgdeadline.session import wording
from pgdeadline.session.run import Run
from pgdeadline.session.state import State
from pgdeadline.session.tally import SHED
from pgdeadline.sql.statement import Kind

_JUST_AFTER: Final = 1e-6  # at the floor itself it has not yet expired


def needs_slot(s: State, run: Run) -> bool:
    """Not for a Parse alone: a client that prepares while its others hold slots would deadlock."""
    kind = run.statement.kind
    # Most drivers send a bare BEGIN, so a tenant's tag can come only with the statement after it.
    first = not s.in_block or s.owes_slot or s.begin_text != b""
    return (
        (run.executes or run.streams)
        and first
        and not (s.slot_used or run.passive)
        and kind is not Kind.CLEANUP
        and kind is not Kind.REPLICATION
    )


def enqueue(s: State, run: Run, rule: Rule, now: float) -> bool:
    """Whether it has to wait for its slots. If it will never get them, `s.refusal` is set."""
    for position, slots in enumerate(rule.slots):
        if position == len(s.tickets):
            s.tickets.append(_ticket(s, run, slots, now))
            s.context.gates.enter(s.tickets[-1], now)
            s.attention |= bool(s.context.gates.decided)
        ticket = s.tickets[position]
        give_up_at = ticket.since + slots.queue_timeout
        if ticket.verdict is Verdict.ADMITTED:
            continue
        if ticket.verdict is Verdict.WAITING and now < give_up_at:
            s.turn, s.queued = run.started, run
            s.wake(give_up_at)
            if run.budget is not None:
                s.wake(now + run.budget.left(run.started, now) - rule.floor + _JUST_AFTER)
            return True
        s.refusal = (wording.shed(run, ticket, now), SHED)
        break
    return False


def is_waiting(s: State) -> bool:
    return bool(s.tickets) and s.tickets[-1].verdict is not Verdict.ADMITTED


def note_wait(s: State, now: float) -> None:
    """The statement that asked for the slots has been sent or refused."""
    s.slot_used, s.queued = True, None
    for ticket in s.tickets:
        ticket.ran = bool(s.runs)
        left_queue = ticket.admitted_at or now
        s.context.tally.queue_wait(ticket.slots.tenant).observe(max(0.0, left_queue - ticket.since))


def review(s: State, now: float) -> None:
    """Gives the slots back once nothing of the session's is in Postgres. Follows every event."""
    busy = s.in_block or (s.unit_executed and not s.skipping) or bool(s.runs)
    done = (not busy or is_waiting(s)) if s.slot_used else not s.held
    if done or s.end is not None:
        for ticket in s.tickets:
            s.context.gates.leave(ticket, now)
        s.tickets.clear()
        s.slot_used, s.queued = False, None
        s.attention |= bool(s.context.gates.decided)


def _ticket(s: State, run: Run, slots: Slots, now: float) -> Ticket:
    budget, route, due = run.budget, run.route, inf
    if run.statement.in_block_after or s.in_block:
        # The slot is for the whole transaction, so its time is judged against others like it.
        route += "\0block"
        due = inf if budget is None else budget.transaction.due
    elif budget is not None:
        due = now + budget.left(run.started, now)
    ticket = Ticket(slots, route, now, due)
    ticket.notify = s.notify
    return ticket
