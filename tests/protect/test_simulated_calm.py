"""Nothing is refused or stopped on a day that is only unusual."""

from math import inf

import pytest

from tests.protect import scenes
from tests.protect.scenes import END, START, innocents
from tests.protect.simulator import Sql, World


def cold_start(world, app):
    """Caches are empty, so all begins 20 times slower."""

    def make():
        number = world.random.randrange(40)
        return Sql(f"SELECT page {number}", sleep=0.01 * max(1, 20 - 10 * world.now))

    world.offer(app, "cold", 150, make)


def deploy(world, app):
    def make():
        number = world.random.randrange(40)
        return Sql(f"SELECT new {number}", 0.003, sleep=0.015 * number)

    world.offer(app, "new", 100, make, START)


def slow_but_healthy(world, app):
    scenes.slow_but_healthy(world, app, START)


def slower_but_healthy(world, app):
    scenes.slow_but_healthy(world, app, START, sleep=0.6)


def nightly_batch(world, _):
    world.workers("batch", 8 * world.server.cores, lambda: Sql("SELECT batch", 0.09), START)


def batch_that_starts_slowly(world, _):
    world.workers("batch", 24, lambda: Sql("SELECT batch", 0.05), START, stagger=0.1)


def long_reports(world, _):
    world.workers("report", 32, lambda: Sql("SELECT report", 1.0), START, budget=inf)


def frozen_server(world, app):
    world.offer(app, "busy", 70, lambda: Sql("SELECT page", 0.015))
    world.at(START, setattr, world.server, "frozen_until", START + 0.5)


def checkpoint(world, app):
    world.offer(app, "log", 200, lambda: Sql("INSERT INTO log"))
    world.at(START, setattr, world.server, "disk_until", START + 0.7)


def slower_storage(world, app):
    world.offer(app, "reads", 200, lambda: Sql("SELECT cold rows", sleep=0.1))
    world.at(START, setattr, world.server, "slowness", 3.5)


def varied_times(world, app, rate=250, start=START):
    """Each of these new queries takes anything from a tenth of its median to ten times it."""

    def make():
        sleep = 0.05 * world.random.lognormvariate(0, 1)
        return Sql(f"SELECT varied {world.random.randrange(30)}", sleep=sleep)

    world.offer(app, "varied", rate, make, start)


def more_varied_times(world, app):
    varied_times(world, app, 40, 0.0)
    varied_times(world, app, 300)


def burst(world, app):
    def make():
        return Sql(f"SELECT page {world.random.randrange(10)}", 0.015)

    world.offer(app, "page", 30, make)
    world.offer(app, "page", 600, make, START, START + 0.1)


def long_polls(world, _):
    world.workers("poll", 40, lambda: Sql("SELECT wait_for_job()", sleep=0.6), START, 0.01)


def row_locks(world, _):
    def make():
        row = world.random.choice(["queue", world.random.random()])
        return [Sql("SELECT job FOR UPDATE", row=row, think=0.04)]

    world.workers("job", 20, make, START, 0.01)


def advisory_locks(world, _):
    def make():
        return [Sql("SELECT pg_advisory_xact_lock(?)", row="leader", think=3.0)]

    world.workers("leader", 20, make, START, 0.05)


def day_with(day, seed):
    world = World(seed, replicas=1 + seed // 3 % 3)
    day(world, innocents(world, world.app(150, ("fixed", "grows", "per request")[seed % 3])))
    return world.run(START + 3)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "day",
    [
        cold_start, deploy, slow_but_healthy, slower_but_healthy, nightly_batch,
        batch_that_starts_slowly, long_reports, frozen_server, checkpoint, slower_storage,
        long_polls, row_locks, advisory_locks,
    ],
)  # fmt: skip
def test_nothing_is_refused_or_stopped(day, seed):
    world = World(seed, replicas=1 + seed % 2)
    day(world, innocents(world, world.app(150, ("fixed", "grows", "per request")[seed])))
    assert world.run(END).held_back() == {}, world.story()


@pytest.mark.parametrize("day", [cold_start, deploy, slow_but_healthy, long_polls])
def test_healthy_work_does_not_even_wait(day):
    world = World(0)
    day(world, innocents(world, world.app(150)))
    assert world.run(END).log == []
    assert not world.delayed


@pytest.mark.parametrize("day", [varied_times, more_varied_times])
@pytest.mark.parametrize("seed", [11, 18, 20, 23])
def test_times_that_vary_widely_are_no_overload(day, seed):
    world = day_with(day, seed)
    assert world.log == [], world.story()


@pytest.mark.parametrize(
    ("day", "seed"),
    [(burst, 11), (burst, 14), (nightly_batch, 12), (nightly_batch, 16), (slower_storage, 11)],
)
def test_a_load_that_waiting_gets_through_loses_nothing(day, seed):
    world = day_with(day, seed)
    assert {outcome for _, outcome in world.outcomes()} == {"ok"}, world.story()


@pytest.mark.parametrize("seed", [8, 26, 52])
def test_a_batch_at_the_edge_of_its_budget_loses_nothing_by_waiting(seed):
    """Now and then one of its statements overruns by itself, with or without a restraint."""
    world = day_with(nightly_batch, seed)
    lost = [each for each in world.requests if each.outcome not in ("ok", "")]
    assert world.log and len(lost) <= 1, world.story()
    assert all(each.outcome == "timed out" and not each.waited for each in lost)


@pytest.mark.parametrize("seed", [35, 40, 43, 44, 113, 116, 175])
def test_a_batch_that_needs_much_of_its_budget_is_not_starved_by_one_of_its_replicas(seed):
    world = day_with(batch_that_starts_slowly, seed).run(END)
    assert world.held_back() == {}, world.story()


@pytest.mark.parametrize(("workers", "cpu"), [(40, 0.01), (24, 0.03)])
def test_a_few_timeouts_of_others_do_not_get_a_batch_refused(workers, cpu):
    world, batch = World(0), Sql("SELECT batch", cpu)
    app = innocents(world, world.app(150))
    world.offer(app, "batch", 2, lambda: batch, end=START)
    world.workers("batch", workers, lambda: batch, START, name="batch")
    for number in range(3):
        stuck = Sql(f"SELECT stuck {number}", sleep=9)
        world.at(START + 2, lambda sql=stuck: app.submit(world.request("stuck", sql)))
    assert world.run(END).held_back() == {}, world.story()
    assert world.log and world.outcomes()["stuck", "timed out"] == 3


@pytest.mark.parametrize("day", [slow_but_healthy, long_polls, nightly_batch])
def test_a_query_that_is_stuck_for_some_values_gets_no_other_refused(day):
    def make():
        return Sql("SELECT search", sleep=9 if world.random.random() < 0.1 else 0.02)

    world = World(1)
    app = innocents(world, world.app(150))
    world.offer(app, "search", 60, make, budget=0.2)
    day(world, app)
    assert world.run(END).held_back() == {}, world.story()
