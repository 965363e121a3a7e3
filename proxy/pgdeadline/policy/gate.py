"""Decides who gets the next concurrency slot of a tenant, a route or a query.

Within a priority the queue is first come, first served, until work starts to miss its deadline in
it. Under such overload that order would start everything just too late. So tickets with little time
left are deferred: they move to a second queue, which is served only while the first is empty.
"""

from abc import abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping
from enum import Enum, auto
from math import inf
from typing import Final

from mypy_extensions import mypyc_attr

from pgdeadline.policy.rule import NO_END, Priority, Slots

MAX_ESTIMATES: Final = 1000  # kinds of work at one gate; past this they start afresh
SAMPLES: Final = 32  # the latest runs, of which an estimate is made
_MIN_SAMPLES: Final = 3
# After this long without a run, or of refusals, one ticket is admitted to renew the estimate.
_STALE_AFTER: Final = 1.0
_OVERLOAD_LASTS: Final = 1.0
_OVERLOAD_GAP: Final = 0.5  # a missed deadline after this long without one starts a new overload
_DEFERRED_PER_SLOT: Final = 2


class Verdict(Enum):
    ASKED = auto()  # the gate is in another process, and has not answered yet
    WAITING = auto()
    ADMITTED = auto()
    QUEUE_FULL = auto()
    CROWDED_OUT = auto()  # refused under overload, in favour of work with more time left
    HOPELESS = (
        auto()
    )  # no slot is spare, and it has less time than the recent runs of its kind took
    LEFT = auto()


class Ticket:
    """One transaction's claim to a slot."""

    def __init__(
        self,
        slots: Slots,
        kind: str,
        since: float,
        due: float,
        priority: Priority = Priority.NORMAL,
    ) -> None:
        self.gate_name = slots.name()
        self.slots = slots  # the gate puts its own limits here
        self.kind = kind  # of work: its time is estimated from others like it
        self.priority = priority
        self.only_counts = False  # in observe mode, where it never waits and takes nobody's slot
        self.since = since
        self.due = due
        self.verdict = Verdict.ASKED
        self.admitted_at = 0.0
        self.ran = False  # it ran to its end and nothing failed, so its time is a sample
        self.notify: Callable[[], None] | None = None  # for whoever empties `Gates.decided`


class _Estimate:
    def __init__(self) -> None:
        self.samples: deque[float] = deque(maxlen=SAMPLES)
        self.last_run = -inf
        self.refusing_since = inf

    def add(self, seconds: float, ended: float) -> None:
        self.samples.append(seconds)
        self.last_run = max(self.last_run, ended)

    def low(self) -> float:
        """One query can be quick or slow, by its values. Only its quickest is grounds to refuse."""
        return min(self.samples) if len(self.samples) >= _MIN_SAMPLES else 0.0

    def high(self) -> float:
        return sorted(self.samples)[len(self.samples) * 9 // 10]


class _Line:
    """The tickets that wait, by priority and then by arrival."""

    def __init__(self) -> None:
        self.size = 0
        self._parts: list[OrderedDict[Ticket, None]] = [OrderedDict() for _ in Priority]

    def tickets(self) -> list[Ticket]:
        return [ticket for part in self._parts for ticket in part]

    def add(self, ticket: Ticket) -> None:
        self._parts[ticket.priority.value][ticket] = None
        self.size += 1

    def discard(self, ticket: Ticket) -> None:
        part = self._parts[ticket.priority.value]
        if ticket in part:
            del part[ticket]
            self.size -= 1

    def take(self, last: bool) -> Ticket:
        self.size -= 1
        parts = [part for part in self._parts if part]
        return parts[-1 if last else 0].popitem(last)[0]

    def has_any_below(self, priority: Priority) -> bool:
        return any(self._parts[priority.value + 1 :])


class Gate:
    """One set of slots and its queue."""

    def __init__(self, slots: Slots | None, decided: list[Ticket]) -> None:
        self.in_use = 0
        self.counted = 0  # tickets that only count
        self._slots = slots  # None lets everything through
        self._decided = decided
        self._waiting = _Line()
        self._deferred: OrderedDict[Ticket, None] = OrderedDict()
        self._estimates: dict[str, _Estimate] = {}
        self._overloaded_since = self._overloaded_until = -inf
        self._last_miss = -inf

    @property
    def concurrency(self) -> int:
        return NO_END if self._slots is None else self._slots.concurrency

    def waiting(self) -> int:
        return self._waiting.size + len(self._deferred)

    def is_full(self) -> bool:
        """Or would be, if those that only count held slots."""
        return self.in_use + self.counted >= self.concurrency

    def set_limits(self, slots: Slots | None, now: float) -> None:
        """Work that has a slot keeps it. The queue comes under the new limits at once."""
        if slots == self._slots:
            return
        self._slots = slots
        if slots is not None:
            for ticket in [*self._waiting.tickets(), *self._deferred]:
                ticket.slots = slots
        self._fill(now)
        while slots is not None and self.waiting() > slots.queue:
            self._turn_one_away()
        # Their sessions keep the timer for `queue_timeout`.
        self._decided.extend([*self._waiting.tickets(), *self._deferred])

    def enter(self, ticket: Ticket, now: float) -> None:
        if self._slots is not None:
            ticket.slots = self._slots
        ticket.verdict = Verdict.WAITING
        if ticket.only_counts:
            self.counted += 1
            ticket.verdict = Verdict.ADMITTED
        elif self.in_use < self.concurrency and now < ticket.due:
            self._admit(ticket, now)
        elif self._is_hopeless(ticket, now):
            ticket.verdict = Verdict.HOPELESS
        elif self.waiting() < ticket.slots.queue:
            self._waiting.add(ticket)
        elif self._deferred or self._waiting.has_any_below(ticket.priority):
            self._turn_one_away()
            self._waiting.add(ticket)
        else:
            ticket.verdict = Verdict.QUEUE_FULL

    def leave(self, ticket: Ticket, now: float) -> None:
        """Gives up the ticket's slot or queue entry, if it has one. Safe to call again."""
        verdict, ticket.verdict = ticket.verdict, Verdict.LEFT
        if ticket.only_counts:
            self.counted -= verdict is Verdict.ADMITTED
            return
        waited = verdict is Verdict.WAITING or ticket.admitted_at > ticket.since
        if waited and verdict is not Verdict.LEFT and ticket.due - now < 0.005:
            self._note_overload(now)
        if verdict is Verdict.WAITING:
            self._waiting.discard(ticket)
            self._deferred.pop(ticket, None)
        elif verdict is Verdict.ADMITTED:
            self.in_use -= 1
            if ticket.ran:
                self.note_run(ticket.kind, now - ticket.admitted_at, now)
            if self.waiting():
                self._fill(now)

    def note_run(self, kind: str, seconds: float, ended: float) -> None:
        estimate = self._estimates.get(kind)
        if estimate is None:
            if len(self._estimates) >= MAX_ESTIMATES:
                self._estimates.clear()
            estimate = self._estimates[kind] = _Estimate()
        estimate.add(seconds, ended)

    def _fill(self, now: float) -> None:
        hopeless: list[Ticket] = []
        while self.in_use < self.concurrency and self.waiting():
            if self._waiting.size:
                ticket = self._waiting.take(last=False)
                overloaded = self._slots is not None and now < self._overloaded_until
                if overloaded and not self._has_time(ticket, now):
                    self._defer(ticket, now)
                    continue
            else:
                ticket = self._deferred.popitem()[0]
            if self._is_hopeless(ticket, now):
                hopeless.append(ticket)
            else:
                self._admit(ticket, now)
                self._decided.append(ticket)
        # An estimate may be wrong, so it only chooses between tickets and never idles a slot.
        for ticket in sorted(hopeless, key=lambda each: -each.due):
            if self.in_use < self.concurrency and now < ticket.due:
                self._admit(ticket, now)
                self._decided.append(ticket)
            else:
                self._note_overload(now)
                self._decide(ticket, Verdict.HOPELESS)

    def _turn_one_away(self) -> None:
        if self._deferred:
            self._decide(self._deferred.popitem(last=False)[0], Verdict.QUEUE_FULL)
        else:
            self._decide(self._waiting.take(last=True), Verdict.QUEUE_FULL)

    def _note_overload(self, now: float) -> None:
        if now - self._last_miss > _OVERLOAD_GAP:
            self._overloaded_since = now
        self._last_miss, self._overloaded_until = now, now + _OVERLOAD_LASTS

    def _defer(self, ticket: Ticket, now: float) -> None:
        """After a short overload all deferred tickets can run. A long one keeps only a few."""
        self._deferred[ticket] = None
        if self._last_miss - self._overloaded_since < _OVERLOAD_LASTS:
            return
        for _ in range(len(self._deferred) - _DEFERRED_PER_SLOT * self.concurrency):
            # Refusing it now, not at its deadline, frees the app's connection sooner.
            self._last_miss, self._overloaded_until = now, now + _OVERLOAD_LASTS
            self._decide(self._deferred.popitem(last=False)[0], Verdict.CROWDED_OUT)

    def _admit(self, ticket: Ticket, now: float) -> None:
        self.in_use += 1
        ticket.verdict, ticket.admitted_at = Verdict.ADMITTED, now
        estimate = self._estimates.get(ticket.kind)
        if estimate is None or estimate.refusing_since == inf:
            return
        if ticket.due - now < estimate.low():
            estimate.refusing_since = inf

    def _decide(self, ticket: Ticket, verdict: Verdict) -> None:
        ticket.verdict = verdict
        self._decided.append(ticket)

    def _is_hopeless(self, ticket: Ticket, now: float) -> bool:
        estimate = self._estimates.get(ticket.kind)
        if estimate is None or not 0 < ticket.due - now < estimate.low():
            return ticket.due <= now
        # Its slow runs must not keep its quick ones from ever being measured.
        estimate.refusing_since = min(estimate.refusing_since, now)
        return now - min(estimate.last_run, estimate.refusing_since) <= _STALE_AFTER

    def _has_time(self, ticket: Ticket, now: float) -> bool:
        """It needs half its budget left, or three slow runs if more, but never over 90% of it."""
        left, whole = ticket.due - now, ticket.due - ticket.since
        estimate = self._estimates.get(ticket.kind)
        slow = 0.0 if estimate is None else estimate.high()
        return left >= min(max(whole / 2, 3 * slow), whole * 0.9)


@mypyc_attr(allow_interpreted_subclasses=True)  # compiled calls to a Protocol go by name
class Gatekeeper:
    """Grants slots: Gates in a single process, or a worker's link to its parent's Gates."""

    def __init__(self) -> None:
        self.decided: list[Ticket] = []  # after waiting; the caller notifies and removes them

    @abstractmethod
    def enter(self, ticket: Ticket, now: float) -> None:
        """Sets the ticket's verdict, now or later."""

    @abstractmethod
    def leave(self, ticket: Ticket, now: float) -> None:
        """Gives up its slot or its place in the queue."""


class Gates(Gatekeeper):
    """Every gate. Nothing is shared between them."""

    def __init__(self) -> None:
        super().__init__()
        self.tenants: dict[str, Gate] = {}  # those of whole tenants that have a limit
        self.would_queue: dict[str, int] = {}  # by tenant
        self._limits: Mapping[str, Slots] = {}
        # Also without a limit: sessions with older policies still come, and the limit may return.
        self._gates: dict[str, Gate] = {}

    def adopt(self, limits: Mapping[str, Slots], now: float) -> None:
        """Takes the limits of newly loaded policies, by name. It may add to `decided`."""
        self._limits = limits
        for name, gate in list(self._gates.items()):
            gate.set_limits(limits.get(name), now)
            if name not in limits:
                self.tenants.pop(name, None)
                if not (gate.in_use or gate.counted):
                    del self._gates[name]
            elif not limits[name].table:
                self.tenants[name] = gate

    def enter(self, ticket: Ticket, now: float) -> None:
        name = ticket.gate_name
        gate = self._gates.get(name)
        if gate is None:
            gate = self._gates[name] = Gate(self._limits.get(name), self.decided)
            if name in self._limits and not ticket.slots.table:
                self.tenants[name] = gate
        if ticket.only_counts and gate.is_full():
            tenant = ticket.slots.tenant
            self.would_queue[tenant] = self.would_queue.get(tenant, 0) + 1
        gate.enter(ticket, now)

    def leave(self, ticket: Ticket, now: float) -> None:
        gate = self._gates.get(ticket.gate_name)
        if gate is None:
            ticket.verdict = Verdict.LEFT
        else:
            gate.leave(ticket, now)

    def is_full(self, name: str) -> bool:
        gate = self._gates.get(name)
        return gate is not None and gate.is_full()

    def note_run(self, name: str, kind: str, seconds: float, ended: float) -> None:
        """For work that ran on a lent slot, and so does not leave the gate."""
        gate = self._gates.get(name)
        if gate is not None:
            gate.note_run(kind, seconds, ended)
