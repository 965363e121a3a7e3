"""The gate alone, under seeded traffic on a fake clock."""

import heapq
from itertools import count
from math import inf
from random import Random

import pytest

from pgdeadline.policy.gate import Gates, Ticket, Verdict
from pgdeadline.policy.rule import Slots

TAKES = 0.014
seeds = pytest.mark.parametrize("seed", range(5))


def traffic(seed, load, tenant="a", budget=0.25, queue=inf, seconds=10):
    """Poisson arrivals at `load` times what two slots can do, each with its run time."""
    random, now, slots = Random(seed), 0.0, Slots(tenant, 2, queue, inf)
    while (now := now + random.expovariate(load * 2 / TAKES)) < seconds:
        yield Ticket(slots, "", now, now + budget), TAKES * random.uniform(0.8, 1.2)


def play(arrivals):
    """Returns the tickets in order of admission, and those that finished on time."""
    gates, takes, order = Gates(), dict(arrivals), count()
    gates.adopt({ticket.slots.tenant: ticket.slots for ticket in takes}, 0)
    events = [(ticket.since, next(order), "enter", ticket) for ticket in takes]
    events += [(t.due, next(order), "expire", t) for t in takes if t.due < inf]
    heapq.heapify(events)
    admitted, on_time, running = [], [], set()
    while events:
        now, _, event, ticket = heapq.heappop(events)
        if event == "enter":
            gates.enter(ticket, now)
            gates.decided.append(ticket)
        else:
            if event == "finish" and ticket in running:
                on_time.append(ticket)
            running.discard(ticket)
            gates.leave(ticket, now)
        while gates.decided:
            if (decided := gates.decided.pop(0)).verdict is Verdict.ADMITTED:
                decided.ran = True
                admitted.append(decided)
                running.add(decided)
                heapq.heappush(events, (now + takes[decided], next(order), "finish", decided))
        slots = ticket.slots
        gate = gates.tenants[slots.tenant]
        assert gate.in_use == sum(each.slots is slots for each in running) <= slots.concurrency
        assert gate.waiting() <= slots.queue
        assert not gate.waiting() or gate.in_use == slots.concurrency, "a slot sits idle"
    assert not any(gate.in_use or gate.waiting() for gate in gates.tenants.values())
    return admitted, on_time


@seeds
@pytest.mark.parametrize(("load", "budget"), [(0.5, 0.25), (2, inf)])
def test_while_nothing_is_late_all_are_served_in_order(seed, load, budget):
    arrivals = list(traffic(seed, load, budget=budget))
    admitted, on_time = play(arrivals)
    assert admitted == [ticket for ticket, _ in arrivals]
    assert len(on_time) == len(arrivals)


@seeds
@pytest.mark.parametrize("queue", [5, 60, inf])
def test_under_overload_it_serves_what_can_finish(seed, queue):
    _, on_time = play(traffic(seed, 3, queue=queue))
    assert len(on_time) >= 0.95 * 10 * 2 / TAKES


@seeds
def test_a_flood_changes_nothing_for_another_tenant(seed):
    alone, _ = play(traffic(seed, 0.9, "quiet"))
    both, _ = play([*traffic(seed, 0.9, "quiet"), *traffic(seed + 9, 5, "loud", seconds=3)])
    quiet = [each for each in both if each.slots.tenant == "quiet"]
    assert [(t.since, t.admitted_at) for t in quiet] == [(t.since, t.admitted_at) for t in alone]


@pytest.mark.parametrize("slow_until", [2, 10])
def test_slow_runs_do_not_starve_the_quick_ones_of_their_route(slow_until):
    slots = Slots("a", 2, inf, inf)
    slow = [(Ticket(slots, "", n / 2, inf), 0.4) for n in range(slow_until * 2)]
    quick = [(Ticket(slots, "", n / 10, n / 10 + 0.05), 0.001) for n in range(20, 100)]
    _, on_time = play(slow + quick)
    assert {ticket for ticket, _ in quick} <= set(on_time)


def limits(concurrency, queue=inf, queue_timeout=inf):
    return {"a": Slots("a", concurrency, queue, queue_timeout)}


def gates_with(concurrency):
    gates = Gates()
    gates.adopt(limits(concurrency), 0)
    return gates


def enter(gates, now=0.0, budget=inf):
    """Its session's policies say 50 slots, whatever the gate has."""
    ticket = Ticket(Slots("a", 50, inf, inf), "", now, now + budget)
    gates.enter(ticket, now)
    return ticket


def slow_gates():
    """One slot, and a route whose runs took a second each, up to the time 3."""
    gates = gates_with(1)
    for now in range(3):
        ticket = enter(gates, now)
        ticket.ran = True
        gates.leave(ticket, now + 1)
    return gates


def test_an_estimate_refuses_only_while_every_slot_is_taken():
    gates = slow_gates()
    assert enter(gates, 3, 0.1).verdict is Verdict.ADMITTED
    assert enter(gates, 3, 0.1).verdict is Verdict.HOPELESS
    assert enter(gates, 4.1, 0.1).verdict is Verdict.WAITING  # the estimate is stale


@pytest.mark.parametrize(("rival", "verdict"), [(1.1, Verdict.ADMITTED), (9, Verdict.HOPELESS)])
def test_a_freed_slot_goes_to_hopeless_work_if_nothing_better_waits(rival, verdict):
    gates = slow_gates()
    holder, waiter, other = enter(gates, 3), enter(gates, 3, 1.2), enter(gates, 3, rival)
    gates.leave(holder, 3.5)
    assert waiter.verdict is verdict
    assert {waiter.verdict, other.verdict} == {Verdict.ADMITTED, Verdict.HOPELESS}


def test_a_reload_reaches_the_queue_and_no_ticket_undoes_it():
    gates = gates_with(1)
    tickets = [enter(gates) for _ in range(5)]
    gates.adopt(limits(2, queue=2, queue_timeout=7), 1)
    verdicts = [each.verdict.name for each in tickets]
    assert verdicts == ["ADMITTED", "ADMITTED", "WAITING", "WAITING", "QUEUE_FULL"]
    assert set(gates.decided) == set(tickets[1:]) and tickets[2].slots.queue_timeout == 7
    gates.adopt(limits(1, queue=2), 1)
    gates.leave(tickets[0], 1)
    assert (tickets[2].verdict, enter(gates, 1).verdict) == (Verdict.WAITING, Verdict.QUEUE_FULL)


def test_a_limit_that_is_removed_lets_all_through_and_counts_them_if_it_returns():
    gates = gates_with(1)
    tickets = [enter(gates) for _ in range(60)]
    gates.adopt({}, 1)
    tickets.append(enter(gates, 1))
    assert {each.verdict for each in tickets} == {Verdict.ADMITTED} and not gates.tenants
    gates.adopt(limits(61), 1)
    assert enter(gates, 1).verdict is Verdict.WAITING
