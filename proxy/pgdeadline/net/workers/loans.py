"""While a gate has room, the parent lends its slots, and a worker uses each again without asking.

The parent takes back a slot that is not in use by itself, so it never waits for a worker. Before a
ticket waits or is refused, every loan of its gate has ended. So no slot is lent while anyone waits.
"""

from dataclasses import dataclass
from math import inf
from typing import Final

from pgdeadline.net.workers.shared import Cells
from pgdeadline.policy.gate import Gates, Ticket, Verdict

_PAUSE: Final = 0.1  # in lending, once a gate was full: loans that end at once only add messages
_KEEP_UNUSED: Final = 10.0  # so that quiet gates do not use up a worker's cells


@dataclass(slots=True, eq=False)
class Loan:
    ticket: Ticket  # the one that got the slot, and stands in the gate for all that use it later
    cells: Cells
    cell: int
    first_use: bool = True  # which takes no lock, and ends with a Leave

    def is_spare(self) -> bool:
        if self.first_use or not self.cells.lock(self.cell):
            return False
        self.cells.unlock(self.cell)
        return True


class Lender:
    """The parent's side. Its calls may add to `gates.decided`."""

    def __init__(self, gates: Gates) -> None:
        self.gates: Final = gates
        self._standing: dict[str, dict[Loan, None]] = {}  # by gate
        self._full_at: dict[str, float] = {}

    def may_lend(self, ticket: Ticket, now: float) -> bool:
        """For a ticket that has just entered."""
        if ticket.only_counts or ticket.verdict is not Verdict.ADMITTED:
            return False
        return now - self._full_at.get(ticket.gate_name, -inf) > _PAUSE

    def lend(self, loan: Loan) -> None:
        loan.cells.marks[loan.cell] = 1
        self._standing.setdefault(loan.ticket.gate_name, {})[loan] = None

    def make_room(self, name: str, now: float) -> None:
        """Call it before a ticket enters. If the gate is still full then, it really is."""
        if not self.gates.is_full(name):
            return
        loans = list(self._standing.get(name, ()))
        for loan in loans:
            if loan.is_spare():
                self._recall(loan, now)
                if not self.gates.is_full(name):
                    return
        self._full_at[name] = now
        for loan in loans:
            self._recall(loan, now)

    def recall_all(self, now: float) -> None:
        for loan in [loan for loans in self._standing.values() for loan in loans]:
            self._recall(loan, now)
        self._standing.clear()
        self._full_at.clear()

    def end_first_use(self, loan: Loan, ran: bool, now: float) -> None:
        ticket, loan.first_use = loan.ticket, False
        if ran:
            self.gates.note_run(ticket.gate_name, ticket.kind, now - ticket.admitted_at, now)
        if not loan.cells.marks[loan.cell]:
            self._recall(loan, now)

    def end(self, loan: Loan) -> None:
        """No more tickets start on its slot. The caller frees that, once it is not in use."""
        loan.cells.marks[loan.cell] = 0
        self._standing.get(loan.ticket.gate_name, {}).pop(loan, None)

    def in_use(self, tenant: str) -> int:
        """Without the spares."""
        gate = self.gates.tenants.get(tenant)
        spares = sum(loan.is_spare() for loan in self._standing.get(tenant, ()))
        return 0 if gate is None else gate.in_use - spares

    def _recall(self, loan: Loan, now: float) -> None:
        """If the slot is in use, its worker returns it afterwards."""
        self.end(loan)
        if loan.is_spare():
            self.gates.leave(loan.ticket, now)


class Spares:
    """A worker's side: the slots that it has on loan and does not use now, by their cells."""

    def __init__(self, cells: Cells) -> None:
        self.to_return: list[int] = []  # the caller tells the parent, and empties it
        self._cells = cells
        self._spares: dict[str, list[tuple[int, float]]] = {}  # by gate, with each one's last use

    def add(self, name: str, cell: int, now: float) -> None:
        if self._cells.marks[cell]:
            self._spares.setdefault(name, []).append((cell, now))
        else:
            self.to_return.append(cell)

    def take(self, name: str) -> int | None:
        spares = self._spares.get(name)
        while spares:
            cell = spares.pop()[0]
            if self._cells.lock(cell):
                if self._cells.marks[cell]:
                    return cell
                self._cells.unlock(cell)
            self.to_return.append(cell)
        return None

    def put_back(self, name: str, cell: int, now: float) -> None:
        """For what `take` gave."""
        self._cells.unlock(cell)
        self.add(name, cell, now)

    def drop_unused(self, now: float) -> None:
        before, self._spares = self._spares, {}
        for name, spares in before.items():
            for cell, used_at in spares:
                if now - used_at < _KEEP_UNUSED:
                    self.add(name, cell, used_at)
                else:
                    self.to_return.append(cell)
