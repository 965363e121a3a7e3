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
    assert quick[0][0] not in on_time
    assert {ticket for ticket, _ in quick[12:]} <= set(on_time)
