"""A session's side of the concurrency limit: it takes a slot for each transaction.

A tagged tenant's limit holds as well as the login's. Its slot is taken first, so that one
customer's flood waits in its own queue and not in everyone's.
"""

from collections.abc import Callable
from enum import Enum, auto
from math import inf

from pgdeadline.policy.gate import Ticket, Verdict
from pgdeadline.policy.rule import Slots
from pgdeadline.protocol.server_state import ServerState
from pgdeadline.session import wording
from pgdeadline.session.context import Context
from pgdeadline.session.execution import Failure
from pgdeadline.session.job import Job
from pgdeadline.session.reporter import Reporter
from pgdeadline.session.tally import SHED
from pgdeadline.sql.statement import Kind


class Claim(Enum):
    NONE = auto()
    OWED = auto()  # the proxy began this block, so its first statement has to take the slots
    ASKED = auto()  # for the request that is held
    USED = auto()  # that request has been sent or refused


class Admission:
    def __init__(self, context: Context, state: ServerState, reporter: Reporter) -> None:
        self._context = context
        self._state = state
        self._reporter = reporter
        self._failures = 0  # the reporter's count when the slots were asked for
        self._measurable = False
        self._claim = Claim.NONE
        self._tickets: list[Ticket] = []
        self._notify: Callable[[], None] | None = None

    def on_decided(self, notify: Callable[[], None] | None) -> None:
        self._notify = notify

    def has_tickets(self) -> bool:
        return bool(self._tickets)

    def is_queued(self) -> bool:
        """Whether it is known to wait for a slot, and not just for another process to answer."""
        return self._claim is Claim.ASKED and self._tickets[-1].verdict is Verdict.WAITING

    def applies_to(self, job: Job) -> bool:
        """Not to a Parse: a client that prepares while its others hold slots would deadlock."""
        if job.rule is None or not job.rule.slots or job.observe_only:
            return False
        statement = job.statement
        runs = job.request.executes or job.request.streams
        return runs and not statement.always_starts() and statement.kind is not Kind.REPLICATION

    def is_needed_by(self, job: Job) -> bool:
        if self._claim is Claim.USED or not self.applies_to(job):
            return False
        # Most drivers send a bare BEGIN, so a tenant's tag can come only with the next statement.
        first = not (self._state.in_block() and self._state.has_work())
        return first or self._claim is not Claim.NONE

    def has_slots_for(self, job: Job) -> bool:
        return not self.must_ask_for(job) and self._tickets[-1].verdict is Verdict.ADMITTED

    def must_ask_for(self, job: Job) -> bool:
        """Whether it has got all the slots that it has asked for, and needs another."""
        tickets = self._tickets
        if job.rule is None or len(tickets) >= len(job.rule.slots):
            return False
        return not tickets or tickets[-1].verdict is Verdict.ADMITTED

    def gives_up_at(self) -> float:
        if self._claim is not Claim.ASKED:
            return inf
        return self._tickets[-1].since + self._tickets[-1].slots.queue_timeout

    def refusal(self, job: Job, now: float) -> Failure | None:
        """For a request that will never get its slots."""
        if self._claim is not Claim.ASKED:
            return None
        ticket = self._tickets[-1]
        pending = ticket.verdict is Verdict.ASKED or ticket.verdict is Verdict.WAITING
        if ticket.verdict is Verdict.ADMITTED or (pending and now < self.gives_up_at()):
            return None
        return Failure(wording.shed(job, ticket, now), SHED)

    def ask(self, job: Job, now: float) -> None:
        """For the next of its slots."""
        assert job.rule is not None
        ticket = self._ticket(job, job.rule.slots[len(self._tickets)], now)
        self._claim = Claim.ASKED
        self._failures = self._reporter.failures()
        self._tickets.append(ticket)
        self._context.gates.enter(ticket, now)

    def owe(self) -> None:
        if self._claim is Claim.NONE:
            self._claim = Claim.OWED

    def note_dispatched(self, sent: bool, now: float) -> None:
        """The next request has been sent, refused or skipped."""
        if self._claim is not Claim.ASKED:
            return
        self._claim = Claim.USED
        self._measurable = sent
        for ticket in self._tickets:
            waited = max(0.0, (ticket.admitted_at or now) - ticket.since)
            self._context.tally.queue_wait(ticket.slots.tenant).observe(waited)
        if self._tickets[-1].verdict is not Verdict.ADMITTED:
            self.release(now)
            if self._state.in_block():
                self.owe()  # ROLLBACK AND CHAIN would carry it on

    def note_rolled_back(self) -> None:
        self._measurable = False

    def review(self, in_flight: bool, now: float) -> None:
        """Gives the slots back once nothing of the session's is in Postgres."""
        of_transaction = self._claim is Claim.USED or self._claim is Claim.OWED
        if of_transaction and not (in_flight or self._state.in_transaction()):
            # A run that was cut short says nothing of how long its route takes.
            for ticket in self._tickets:
                ticket.ran = self._measurable and self._failures == self._reporter.failures()
            self.release(now)

    def release(self, now: float) -> None:
        for ticket in self._tickets:
            self._context.gates.leave(ticket, now)
        self._tickets.clear()
        self._claim = Claim.NONE

    def _ticket(self, job: Job, slots: Slots, now: float) -> Ticket:
        budget, route, due = job.budget, job.route, inf
        if job.statement.in_block_after or self._state.in_block():
            # The slot is for the whole transaction, so its time is judged against others like it.
            route += "\0block"
            due = inf if budget is None else budget.transaction.due
        elif budget is not None:
            due = now + budget.left(job.start_time, now)
        ticket = Ticket(slots, route, now, due)
        ticket.notify = self._notify
        return ticket
