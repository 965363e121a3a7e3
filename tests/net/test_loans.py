"""A parent and its workers share one gate, on a fake clock and with messages that take a while."""

import itertools
from collections import deque
from functools import partial
from math import inf
from random import Random

import pytest
from greenlet import getcurrent, greenlet

from pgdeadline.net.workers.gates import RemoteGates, WorkerTickets, tell_decided
from pgdeadline.net.workers.loans import Lender
from pgdeadline.net.workers.shared import MAX_LOANS
from pgdeadline.policy.gate import Gates, Ticket, Verdict
from pgdeadline.policy.rule import NO_END, Priority, Slots

SLOTS = Slots("a", 50, inf, inf)  # as a session's policy has it; the parent's limits count


def give_way():
    if getcurrent().parent is not None:
        getcurrent().parent.switch()


class Marks(bytearray):
    def __getitem__(self, cell):
        give_way()
        return super().__getitem__(cell)

    def __setitem__(self, cell, value):
        give_way()
        super().__setitem__(cell, value)


class Cells:
    """One process's view. In a greenlet, the others can run before each access."""

    def __init__(self, marks, locks):
        self.marks, self.locks = marks, locks

    def lock(self, cell):
        give_way()
        return self.locks.setdefault(cell, self) is self

    def unlock(self, cell):
        give_way()
        assert self.locks.pop(cell) is self


class Worker:
    def __init__(self, lender):
        shared = Marks(MAX_LOANS), {}
        self.inbox, self.outbox, self.tickets = deque(), deque(), []
        self.gates = RemoteGates(self.outbox.append, Cells(*shared))
        self.copies = WorkerTickets(lender, self.inbox.append, Cells(*shared))

    def read(self):
        self.gates.receive(self.inbox.popleft())
        self.gates.decided.clear()


class World:
    def __init__(self, concurrency, queue=inf):
        self.now, self.gates = 1.0, Gates()
        self.lender = Lender(self.gates)
        self.workers = [Worker(self.lender) for _ in range(3)]
        self.reload(concurrency, queue)

    def reload(self, concurrency, queue=inf):
        self.lender.recall_all(self.now)
        self.limits = {"a": Slots("a", concurrency, queue, inf)} if concurrency else {}
        self.limit = concurrency or NO_END
        self.gates.adopt(self.limits, self.now)
        tell_decided(self.gates)

    def enter(self, worker, budget=inf, priority=Priority.NORMAL, only_counts=False, slots=SLOTS):
        ticket = Ticket(slots, "", self.now, self.now + budget, priority)
        ticket.only_counts = only_counts
        worker.tickets.append(ticket)
        worker.gates.enter(ticket, self.now)
        return ticket

    def leave(self, worker, ticket, ran=False):
        worker.tickets.remove(ticket)
        ticket.ran = ran
        worker.gates.leave(ticket, self.now)

    def settle(self, *workers):
        """Delivers the messages of these workers, or of all. Returns how many the parent got."""
        workers, count = workers or self.workers, 0
        while any(each.inbox or each.outbox for each in workers):
            for worker in workers:
                while worker.outbox:
                    worker.copies.receive(worker.outbox.popleft(), self.now)
                    count += 1
                while worker.inbox:
                    worker.read()
        return count

    def transact(self, worker, seconds=0.001):
        ticket = self.enter(worker)
        count = self.settle()
        assert ticket.verdict is Verdict.ADMITTED
        self.now += seconds
        self.leave(worker, ticket, ran=True)
        return count + self.settle()

    def count(self, verdict):
        return sum(t.verdict is verdict for worker in self.workers for t in worker.tickets)


@pytest.mark.parametrize("seed", range(12))
def test_races_neither_exceed_the_limit_nor_lose_a_slot(seed):
    random = Random(seed)
    world = World(random.randint(1, 3), random.choice([0, 2, inf]))
    reloads = seed % 2
    on_spares = 0

    def parent_step():
        worker, roll = random.choice(world.workers), random.random()
        if roll < 0.02:
            world.lender.in_use("a")
        elif roll < 0.03 and reloads:
            world.reload(random.randint(0, 5), random.choice([0, 2, inf]))
        elif worker.outbox:
            worker.copies.receive(worker.outbox.popleft(), world.now)

    def worker_step(worker):
        nonlocal on_spares
        roll, gate, limits = random.random(), world.gates.tenants.get("a"), world.limits
        if roll < 0.02:
            worker.gates.tick(world.now)
        elif worker.inbox and roll < 0.7:
            worker.read()
        elif len(worker.tickets) < random.choice([0, 1, 1, 1, 2]):
            others_wait = gate is not None and gate.waiting()
            if world.enter(worker).verdict is Verdict.ADMITTED:
                on_spares += 1
                assert not others_wait, "it passed the queue"
                assert limits is not world.limits or world.count(Verdict.ADMITTED) <= world.limit
        elif worker.tickets:
            ticket = random.choice(worker.tickets)
            if ticket.verdict not in (Verdict.ASKED, Verdict.WAITING) or roll > 0.97:
                world.leave(worker, ticket, ran=True)

    def process(step, *arguments):
        for _ in range(random.randint(2, 12) * (1 if arguments else 6)):
            step(*arguments)
            give_way()

    for _ in range(100):
        processes = [greenlet(lambda: process(parent_step))]
        processes += [greenlet(lambda w=each: process(worker_step, w)) for each in world.workers]
        current = processes[0]
        while processes := [each for each in processes if not each.dead]:
            world.now += random.expovariate(30)
            if current.dead or random.random() < 0.3:
                current = random.choice(processes + processes[:1] * 3)
            current.switch()
            gate = world.gates.tenants.get("a")
            if gate is not None:
                assert world.count(Verdict.ADMITTED) <= gate.in_use
            assert reloads or gate is None or gate.in_use <= world.limit

        if random.random() < 0.05:  # one dies, and the parent reads what it had sent
            dead = world.workers.pop(0)
            while dead.outbox:
                dead.copies.receive(dead.outbox.popleft(), world.now)
            dead.copies.leave_all(world.now)
            world.workers.append(Worker(world.lender))
        world.settle()
        running = world.count(Verdict.ADMITTED)
        assert not world.count(Verdict.ASKED)
        assert not world.count(Verdict.WAITING) or running >= world.limit
        assert world.lender.in_use("a") == (running if world.limits else 0)
        if random.random() < 0.5:  # one gets every free slot, while the others are silent
            asker, free = random.choice(world.workers), min(max(world.limit - running, 0), 6)
            tickets = [world.enter(asker) for _ in range(free + bool(world.limits))]
            world.settle(asker)
            assert sum(each.verdict is Verdict.ADMITTED for each in tickets) == free
            for ticket in tickets:
                world.leave(asker, ticket)

    assert on_spares
    for worker in world.workers:
        while worker.tickets:
            world.leave(worker, worker.tickets[0])
        worker.gates.tick(world.now + 60)
    world.settle()
    assert not any(gate.in_use for gate in world.gates.tenants.values())


@pytest.mark.parametrize("race", ["begin", "end"])
def test_a_recall_races_with_a_transaction_on_the_slot(race):
    for turns in itertools.product([0, 1], repeat=8):
        world = World(1)
        first, second, _ = world.workers
        world.transact(first)
        asked = world.enter(second)
        if race == "begin":
            step = partial(world.enter, first)
        else:
            step = partial(world.leave, first, world.enter(first))
        processes = greenlet(step), greenlet(partial(world.settle, second))
        for turn in (*turns, *[0, 1] * 10):
            if not processes[turn].dead:
                processes[turn].switch()
        world.settle()
        assert world.count(Verdict.ADMITTED) == world.lender.in_use("a") == 1, turns
        assert race == "begin" or asked.verdict is Verdict.ADMITTED, turns


def test_a_slot_that_is_lent_to_a_ticket_that_has_left_comes_back():
    world = World(1)
    world.leave(world.workers[0], world.enter(world.workers[0]))
    world.settle()
    assert world.gates.tenants["a"].in_use == 0


@pytest.mark.parametrize("seed", range(8))
def test_verdicts_are_those_of_one_process(seed):
    random, world, alone = Random(seed), World(3, queue=seed % 4), Gates()
    alone.adopt(world.limits, world.now)
    pairs, on_spares = [], 0
    for _ in range(400):
        world.now += random.expovariate(10)
        if random.random() < 0.02:
            world.reload(random.randint(1, 4), seed % 4)
            alone.adopt(world.limits, world.now)
        elif len(pairs) < random.choice([1, 2, 3, 8]):
            worker, priority = random.choice(world.workers), random.choice(list(Priority))
            budget, observes = random.choice([0, 0.5, inf, inf]), random.random() < 0.15
            ticket = world.enter(worker, budget, priority, observes)
            on_spares += ticket.verdict is Verdict.ADMITTED
            twin = Ticket(SLOTS, "", ticket.since, ticket.due, priority)
            twin.only_counts = observes
            alone.enter(twin, world.now)
            pairs.append((worker, ticket, twin))
        else:
            worker, ticket, twin = pairs.pop(random.randrange(len(pairs)))
            world.leave(worker, ticket)
            alone.leave(twin, world.now)
        world.settle()
        assert all(t.verdict is twin.verdict or t.only_counts for _, t, twin in pairs)
        assert world.gates.would_queue == alone.would_queue
        assert world.lender.in_use("a") == sum(gate.in_use for gate in alone.tenants.values())
    assert on_spares and alone.would_queue


def test_while_there_is_room_only_a_workers_first_transaction_sends_anything():
    world = World(3)
    counts = [world.transact(worker) for worker in world.workers * 20]
    assert counts[:3] == [2, 2, 2] and not any(counts[3:])


def test_lending_resumes_after_the_gate_was_full():
    world = World(1, queue=0)
    first, second, _ = world.workers
    holder, refused = world.enter(first), world.enter(second)
    world.settle()
    assert refused.verdict is Verdict.QUEUE_FULL
    world.leave(first, holder)
    world.settle()
    assert [world.transact(first, 0.06) for _ in range(5)] == [2, 2, 2, 0, 0]


def test_runs_on_spares_show_what_is_hopeless_in_another_worker():
    world = World(1)
    first, second, _ = world.workers
    for _ in range(3):
        world.transact(first, 0.2)
    first.gates.tick(world.now)
    world.enter(first)
    world.settle()
    hurried, patient = world.enter(second, 0.19), world.enter(second, 0.21)
    world.settle()
    assert (hurried.verdict, patient.verdict) == (Verdict.HOPELESS, Verdict.WAITING)


def test_quiet_gates_do_not_use_up_a_workers_loans():
    world = World(1)
    worker = world.workers[0]
    for number in range(MAX_LOANS):
        ticket = world.enter(worker, slots=Slots(str(number), 1, inf, inf))
        world.settle()
        world.leave(worker, ticket)
    world.settle()
    assert [world.transact(worker) for _ in range(2)] == [2, 2]
    world.now += 11
    worker.gates.tick(world.now)
    world.settle()
    assert [world.transact(worker) for _ in range(2)] == [2, 0]
