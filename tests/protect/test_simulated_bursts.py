"""A moment's trouble in a small app costs no request, then or afterwards."""

import pytest

from pgdeadline.protect.restraint import Action, Kind
from tests.protect.scenes import START, update
from tests.protect.simulator import Sql, World

SEEDS = pytest.mark.parametrize("seed", range(4))
REPORT = Sql("SELECT report", 0.02)


def small_app(seed):
    world = World(seed, budget=2.0, noise=0.2)
    world.server.is_fair = seed % 3 == 0
    app = world.app(40)
    world.offer(app, "usual", 50, lambda: Sql("SELECT by key"))
    world.offer(app, "usual", 25, lambda: update(world, think=0.003))
    world.offer(app, "usual", 25, lambda: Sql("SELECT count", 0.003))
    return world, app


def burst(world, app, number, made):
    for _ in range(number):
        world.at(START, lambda: app.submit(world.request("burst", made)))


def mostly_quick(world, app, start):
    def make():
        return Sql("SELECT remote", sleep=0.4 if world.random.random() < 0.1 else 0.001)

    world.offer(app, "remote", 70, make, start)


@SEEDS
@pytest.mark.parametrize("think", [0.003, 0.006])
def test_a_line_for_a_row_that_moves_is_left_alone(seed, think):
    world, app = small_app(seed)
    burst(world, app, 80, update(world, "hot", think))
    assert world.run(START + 1.5).log == [], world.story()


@SEEDS
@pytest.mark.parametrize("then", [[], [Sql("SELECT done", think=0.1)]], ids=["alone", "with more"])
def test_workers_with_a_pool_of_their_own_may_take_turns_on_a_row(seed, then):
    world, _ = small_app(seed)
    workers = world.app(8, name="worker")
    world.offer(workers, "poll", 20, lambda: Sql("SELECT job"), end=START - 0.1)
    burst(world, workers, 8, update(world, "hot", 0.2 / (1 + len(then))) + then)
    assert world.run(START + 2).log == [], world.story()


@SEEDS
@pytest.mark.parametrize("start", [0.0, START + 0.4], ids=["known", "new"])
def test_an_overload_ends_though_sleepers_fill_its_slots(seed, start):
    world, app = small_app(seed)
    world.offer(app, "report", 10, lambda: REPORT)
    world.offer(app, "report", 250, lambda: REPORT, START, START + 0.8)
    mostly_quick(world, app, start)
    world.run(START + 6)
    assert [(each.kind, begins) for _, each, begins in world.log] == [
        (Kind.OVERLOAD, True),
        (Kind.OVERLOAD, False),
    ], world.story()
    later = world.of("usual", START + 1.5) + world.of("remote", START + 1.5)
    assert {each.outcome for each in later if each.outcome} == {"ok"}


@SEEDS
def test_a_stop_that_lands_after_its_restraint_has_ended_is_counted(seed):
    world, app = small_app(seed)
    world.server.is_fair = True
    world.at(START, world.server.lock, "holder", "hot", lambda: None)
    world.at(START + 0.7, world.server.unlock, "hot")
    world.offer(app, "hot", 150, lambda: update(world, "hot", 0.02), START, START + 0.7)
    world.run(START + 1.5)
    counted = world.protectors[0].restraints.actions[Kind.ROW, True, Action.STOPPED]
    assert counted == world.outcomes()["hot", "stopped"]


@SEEDS
@pytest.mark.parametrize("size", [10, 20])
def test_a_small_pool_that_slow_storage_fills_for_a_moment_loses_nothing(seed, size):
    world = World(seed, budget=2.0, noise=0.5)
    app = world.app(size)
    world.offer(app, "usual", 40, lambda: Sql("SELECT by key"))
    world.offer(app, "usual", 4.5 * size, lambda: Sql("SELECT cold", sleep=0.03))
    world.at(START, setattr, world.server, "slowness", 6.0)
    world.at(START + 0.6, setattr, world.server, "slowness", 1.0)
    burst(world, app, size, Sql("SELECT cold", sleep=0.03))
    assert world.run(START + 3).held_back() == {}, world.story()
