"""A batch whose statements fit their budgets is neither refused nor made late."""

from random import Random

import pytest

from tests.protect.scenes import END, START, innocents
from tests.protect.simulator import Sql, World


def threads(world, pool, number, make, stagger):
    """Each takes a connection from the pool for one request after another."""

    def loop():
        request = world.request("batch", make())
        request.then = loop
        pool.submit(request)

    for each in range(number):
        world.at(START + each * stagger, loop)


def varied_batch(seed, has_own_connections):
    choose = Random(seed).choice
    world = World(seed, cores=choose([2, 4]), replicas=choose([1, 2, 3]))
    app = innocents(world, world.app(150, choose(["fixed", "grows", "per request"])))
    number, queries, in_block = choose([16, 24, 48, 64]), choose([1, 4]), choose([False, True])
    cpu = choose([0.3, 0.45, 0.6]) * world.budget * world.server.cores / number
    stagger, name, think = choose([0, 0.5, 2.4]) / number, choose(["", "batch"]), choose([0, 0.03])

    def make():
        sql = Sql(f"SELECT batch {world.random.randrange(queries)}", cpu, think=think)
        return [Sql("SELECT next job"), sql] if in_block else sql

    if choose([False, True]):
        world.offer(app, "batch", 3, make, end=START)
    if has_own_connections:
        world.workers("batch", number, make, START, stagger, name)
    else:
        pool = world.app(number + choose([0, 5]), name=name) if name else app
        threads(world, pool, number, make, stagger)
    return world.run(END)


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("has_own_connections", [True, False])
def test_no_batch_is_refused_or_stopped(seed, has_own_connections):
    world = varied_batch(seed, has_own_connections)
    assert {outcome for _, outcome in world.outcomes()} == {"ok"}, world.story()
    assert world.work_done("batch", START + 3, END - 1, within=2 * world.budget) >= 0.8


@pytest.mark.parametrize("seed", range(10))
def test_workers_that_take_seconds_to_start_are_not_made_late(seed):
    """Their number grows as that of users would, while another replica takes what they leave."""
    world = World(seed, replicas=2)
    app = innocents(world, world.app(150, "per request"))
    threads(world, app, 64, lambda: Sql(f"SELECT batch {world.random.randrange(4)}", 0.017), 0.0375)
    assert {outcome for _, outcome in world.run(END).outcomes()} == {"ok"}, world.story()


@pytest.mark.parametrize("replicas", [1, 2, 3])
@pytest.mark.parametrize("kind", ["fixed", "grows", "per request"])
@pytest.mark.parametrize(("seconds", "known_rate"), [(0.5, 3), (1.2, 30), (2.4, 3)])
def test_workers_that_run_the_apps_own_queries_through_its_pool(
    replicas, kind, seconds, known_rate
):
    """While they start, nothing tells them from a spike but that they would all get through."""
    world = World(replicas, replicas=replicas)
    app = innocents(world, world.app(150, kind))

    def make():
        return Sql(f"SELECT batch {world.random.randrange(4)}", 0.016)

    world.offer(app, "batch", known_rate, make, end=START)
    threads(world, app, 64, make, seconds / 64)
    assert {outcome for _, outcome in world.run(END).outcomes()} == {"ok"}, world.story()


@pytest.mark.parametrize("late", [0.1, 0.2])
def test_a_few_jobs_that_come_close_together_by_chance_are_no_flood(late):
    """Twelve take the app's whole pool within a second, and a stall holds up the first."""
    world, job = World(0, budget=30), Sql("SELECT job", sleep=1.5)
    app = world.app(12)
    world.offer(app, "innocent", 20, lambda: Sql("SELECT by key"))
    for number in range(12):
        world.at(START + max(late, 0.08 * number), lambda: app.submit(world.request("batch", job)))
    assert world.run(END).outcomes()["batch", "ok"] == 12, world.story()
    assert world.log == []


def test_a_batch_with_time_to_spare_still_makes_way_for_another_login():
    world = World(0, budget=5.0, favours_short=False)
    world.offer(world.app(50), "page", 20, lambda: Sql("SELECT page", 0.02))
    report = Sql("SELECT report", 0.05)
    threads(world, world.app(40, user="reports"), 40, lambda: report, 0.05)
    assert world.run(END + 1).on_time("page", START + 3, END) >= 0.99, world.story()
    assert world.held_back() == {}


@pytest.mark.parametrize("seed", range(6))
def test_light_work_does_not_wait_behind_workers_that_run_past_the_limit(seed):
    """They start together, so for long stretches none of them asks for a turn."""
    world = World(seed, cores=4, favours_short=False)
    app = innocents(world, world.app(150, "grows"))

    def make():
        return Sql(f"SELECT batch {world.random.randrange(20)}", 0.046, think=0.03)

    world.offer(app, "batch", 3, make, end=START)
    world.workers("batch", 48, make, START, name="batch")
    assert world.run(END).on_time("innocent", START, END - 1) >= 0.95, world.story()
    assert world.held_back() == {}


def test_workers_that_are_far_too_many_are_refused_so_that_some_get_through():
    world = World(0)
    innocents(world, world.app(50))
    world.workers(
        "batch", 80, lambda: Sql(f"SELECT {world.random.randrange(20)}", 0.1), START, 0.02
    )
    assert world.run(END).work_done("batch", START + 3, END - 1) >= 0.8, world.story()
