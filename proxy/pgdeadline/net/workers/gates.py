"""Slots for all workers are kept in the parent, which has a numbered copy of each ticket.

A ticket that finds a spare slot in its own worker needs no copy and no message: see `loans`.
"""

import itertools
from collections import deque
from collections.abc import Callable
from functools import partial

from pgdeadline.net.workers import messages as m
from pgdeadline.net.workers.loans import Lender, Loan, Spares
from pgdeadline.net.workers.shared import MAX_LOANS, Cells
from pgdeadline.policy.gate import MAX_ESTIMATES, SAMPLES, Gatekeeper, Gates, Ticket, Verdict

Send = Callable[[m.Message], None]


class RemoteGates(Gatekeeper):
    """A worker's. A ticket that finds no spare waits, at least for the parent's answer."""

    def __init__(self, send: Send, cells: Cells) -> None:
        super().__init__()
        self._send = send
        self._counter = itertools.count()
        self._numbers: dict[Ticket, int] = {}
        self._tickets: dict[int, Ticket] = {}
        self._spares = Spares(cells)
        self._cells: dict[Ticket, int] = {}  # of the tickets whose slots are lent
        self._runs: m.RunTimes = {}  # on spares, since the last report

    def enter(self, ticket: Ticket, now: float) -> None:
        if not ticket.only_counts and now < ticket.due:
            cell = self._spares.take(ticket.gate_name)
            if cell is not None:
                self._cells[ticket] = cell
                ticket.verdict, ticket.admitted_at = Verdict.ADMITTED, now
                self._return_slots()
                return
        self._report()
        number = self._numbers[ticket] = next(self._counter)
        self._tickets[number] = ticket
        self._send(
            m.Enter(
                number, ticket.slots, ticket.kind, ticket.since, ticket.due, ticket.priority,
                ticket.only_counts,
            )
        )  # fmt: skip

    def leave(self, ticket: Ticket, now: float) -> None:
        ticket.verdict = Verdict.LEFT
        cell = self._cells.pop(ticket, None)
        if (number := self._numbers.pop(ticket, None)) is not None:
            del self._tickets[number]
            self._send(m.Leave(number, ticket.ran))
            if cell is not None:
                self._spares.add(ticket.gate_name, cell, now)
        elif cell is not None:
            self._spares.put_back(ticket.gate_name, cell, now)
            if ticket.ran:
                self._note_run(ticket, now)
        self._return_slots()

    def receive(self, message: m.Decided) -> None:
        if ticket := self._tickets.get(message.number):
            ticket.verdict, ticket.admitted_at = message.verdict, message.admitted_at
            ticket.slots = message.slots or ticket.slots
            if message.cell is not None:
                self._cells[ticket] = message.cell
            self.decided.append(ticket)
        elif message.cell is not None:  # the ticket has left, and its Leave frees no lent slot
            self._send(m.Return([message.cell]))

    def tick(self, now: float) -> None:
        """Call it a few times a second, to keep the parent's estimates fresh."""
        self._spares.drop_unused(now)
        self._report()

    def _note_run(self, ticket: Ticket, now: float) -> None:
        key = ticket.gate_name, ticket.kind
        if key not in self._runs:
            if len(self._runs) >= MAX_ESTIMATES:
                self._report()
            self._runs[key] = deque(maxlen=SAMPLES)
        self._runs[key].append((now - ticket.admitted_at, now))

    def _report(self) -> None:
        if self._runs:
            self._send(m.Runs(self._runs))
            self._runs = {}
        self._return_slots()

    def _return_slots(self) -> None:
        if self._spares.to_return:
            self._send(m.Return(self._spares.to_return))
            self._spares.to_return = []


class WorkerTickets:
    """The parent's copies of one worker's tickets, and its loans to that worker."""

    def __init__(self, lender: Lender, send: Send, cells: Cells) -> None:
        self._lender = lender
        self._gates = lender.gates
        self._send = send
        self._tickets: dict[int, Ticket] = {}
        self._cells = cells
        self._free_cells = list(range(MAX_LOANS))
        self._loans: dict[int, Loan] = {}  # by cell, until the worker returns it
        self._first_uses: dict[int, Loan] = {}  # by the number of the ticket

    def receive(self, message: m.Enter | m.Leave | m.Return | m.Runs, now: float) -> None:
        match message:
            case m.Enter():
                self._enter(message)
            case m.Leave(number, ran) if number in self._first_uses:
                self._lender.end_first_use(self._first_uses.pop(number), ran, now)
            case m.Leave(number, ran):
                ticket = self._tickets.pop(number)
                ticket.ran = ran
                self._gates.leave(ticket, now)
            case m.Return(cells):
                for cell in cells:
                    self._end_loan(cell, now)
            case m.Runs(times):
                for (name, kind), runs in times.items():
                    for seconds, ended in runs:
                        self._gates.note_run(name, kind, seconds, ended)
        tell_decided(self._gates)

    def leave_all(self, now: float) -> None:
        """The worker has ended. Waiting tickets go first, so freed slots go to other workers."""
        tickets, self._tickets = self._tickets.values(), {}
        for ticket in sorted(tickets, key=lambda each: each.verdict is Verdict.ADMITTED):
            self._gates.leave(ticket, now)
        for cell in list(self._loans):
            self._end_loan(cell, now)
        tell_decided(self._gates)

    def _enter(self, asked: m.Enter) -> None:
        ticket = Ticket(asked.slots, asked.kind, asked.since, asked.due, asked.priority)
        ticket.only_counts = asked.only_counts
        # Use the worker's timestamp, or the message's delay would count as time in the queue.
        now = asked.since
        self._lender.make_room(ticket.gate_name, now)
        self._gates.enter(ticket, now)
        if self._free_cells and self._lender.may_lend(ticket, now):
            cell = self._free_cells.pop()
            loan = Loan(ticket, self._cells, cell)
            self._loans[cell] = self._first_uses[asked.number] = loan
            self._lender.lend(loan)
            self._send(m.Decided(asked.number, ticket.verdict, ticket.admitted_at, None, cell))
            return
        self._tickets[asked.number] = ticket
        ticket.notify = partial(self._tell, asked.number)
        if not ticket.only_counts:
            self._tell(asked.number)

    def _end_loan(self, cell: int, now: float) -> None:
        loan = self._loans.pop(cell)
        self._lender.end(loan)
        self._gates.leave(loan.ticket, now)
        self._free_cells.append(cell)

    def _tell(self, number: int) -> None:
        if ticket := self._tickets.get(number):
            slots = None if ticket.verdict is Verdict.ADMITTED else ticket.slots
            self._send(m.Decided(number, ticket.verdict, ticket.admitted_at, slots, None))


def tell_decided(gates: Gates) -> None:
    """Sends the parent's new verdicts to the workers that wait for them."""
    for ticket in gates.decided:
        if ticket.notify is not None:
            ticket.notify()
    gates.decided.clear()
