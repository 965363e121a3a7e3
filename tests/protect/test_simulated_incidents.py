"""The incidents of the benchmark, with other numbers, on a simulated server."""

from math import inf
from random import Random
from statistics import mean

import pytest

from pgdeadline.policy.rule import Priority
from pgdeadline.protect import protector as protectors
from pgdeadline.protect.protector import Protector
from pgdeadline.protect.restraint import Action, Kind
from pgdeadline.sql.fingerprint import Fingerprint
from tests.protect import scenes
from tests.protect.scenes import AFTER, END, START, innocents
from tests.protect.simulator import Sql, World

SEEDS = pytest.mark.parametrize("seed", range(4))
POOLS = ("fixed", "grows", "per request")


def on_time(world):
    return world.run(AFTER).on_time("innocent", START, END)


def kinds(world):
    return {restraint.kind for _, restraint, _ in world.log}


def varied(seed):
    """A world, and an app with innocent traffic."""
    choose = Random(seed)
    world = World(seed, cores=choose.choice([2, 4, 64]), replicas=choose.choice([1, 2, 3]))
    app = world.app(choose.choice([50, 80, 200]), POOLS[seed % 3])
    return world, innocents(world, app), choose


@pytest.mark.parametrize("seed", range(9))
@pytest.mark.parametrize("incident", [scenes.turns_slow, scenes.late_runaway, scenes.runaway])
def test_a_runaway_query_is_confined(seed, incident):
    world, app, choose = varied(seed)
    incident(world, app, choose.uniform(20, 80))
    # In a pool of unknown size, a new query shows only when it overruns.
    unseen = app.kind != "fixed" and incident is not scenes.turns_slow
    assert on_time(world) >= (0.94 if unseen else 0.99), world.story()
    assert Kind.QUERY in kinds(world)


@pytest.mark.parametrize("seed", range(9))
def test_a_stuck_row_does_not_spread(seed):
    world, app, choose = varied(seed)
    scenes.hot_row(world, app, choose.uniform(100, 300))
    assert on_time(world) >= 0.99, world.story()
    assert Kind.ROW in kinds(world) or app.size == 200  # which has room for them all


@SEEDS
def test_nor_does_one_whose_flood_leaves_others_no_time_to_be_served(seed):
    world = World(seed, budget=2.0)
    scenes.hot_row(world, innocents(world, world.app(100)), 1000)
    assert world.run(START + 3).on_time("innocent", START, START + 2) >= 0.95, world.story()


@SEEDS
@pytest.mark.parametrize(("size", "rate"), [(10, 300), (20, 500), (30, 1000)])
def test_nor_does_one_whose_stopped_copies_would_still_fill_the_pool(seed, size, rate):
    world = World(seed, budget=2.0)
    scenes.hot_row(world, innocents(world, world.app(size)), rate)
    assert world.run(START + 5).on_time("innocent", START + 3, START + 4) >= 0.95, world.story()


@pytest.mark.parametrize("seed", range(9))
def test_a_neighbour_gets_its_share_and_no_more(seed):
    choose = Random(seed)
    world = World(seed, cores=choose.choice([2, 4]), replicas=choose.choice([1, 3]))
    innocents(world, world.app(100, POOLS[seed % 3]))
    cpu, queries = choose.choice([0.05, 0.2, 2.0]), choose.choice([1, 20, 5000])
    scenes.neighbour(world, 100, choose.uniform(100, 200), cpu, queries)
    assert on_time(world) >= 0.99, world.story()
    assert cpu > 1 or world.work_done("guilty", START + 2, END) >= 0.6  # what is left is used


@pytest.mark.parametrize("seed", [10, 11, 19])
def test_a_confined_query_that_only_just_gets_through_is_given_no_more_room(seed):
    world = World(seed, cores=2 + seed % 2 * 2, replicas=3)
    innocents(world, world.app(100))
    scenes.neighbour(world, rate=100 + 3 * seed, queries=1)
    assert world.run(AFTER).work_done("guilty", START + 2, END) >= 0.7, world.story()


@pytest.mark.parametrize("seed", range(9))
def test_a_spike_keeps_the_server_at_useful_work(seed):
    choose = Random(seed)
    world = World(seed, replicas=choose.choice([1, 3]))
    app = world.app(choose.choice([50, 250]), POOLS[seed % 3])
    scenes.spike(world, app, choose.uniform(1.5, 3.5), late=seed % 4 == 3)
    assert world.run(AFTER).work_done("spike", START, END) >= 0.9, world.story()


@SEEDS
def test_a_spike_in_which_no_query_repeats_is_not_taken_for_a_batch(seed):
    world = World(seed)
    app = innocents(world, world.app(200))
    world.offer(app, "spike", 250, lambda: Sql(f"SELECT {world.random.random()}", 0.02), START, END)
    while not world.log:
        world.run(world.now + 0.01)
    pile = world.server.running()
    assert max(world.run(world.now + 0.05).server.running() for _ in range(60)) <= pile + 5


def benchmark_spike(replicas=1, kind="fixed", is_joined=False, luck=0.0, **shape):
    """The mean score of the benchmark's spike over a few seeds."""
    scores = []
    for seed in range(3):
        world = scenes.small_machine(seed, replicas)
        app, world.server.luck = world.app(250, kind), luck
        scenes.spike(world, app, **shape)
        if is_joined:
            scenes.late_replica(world, app)
        scores.append(world.run(END).work_ended("spike", START, END))
    return mean(scores)


def test_three_replicas_get_through_a_spike_as_well_as_one():
    one = benchmark_spike()
    assert one >= 0.9
    assert benchmark_spike(replicas=3) >= one - 0.03


@pytest.mark.parametrize(
    ("least", "variation"),
    [
        (0.89, {"queries": 5, "scale": 5, "least": 0.006}),
        (0.86, {"replicas": 3, "kind": "grows"}),
        (0.75, {"replicas": 3, "times": 6}),
        (0.76, {"is_joined": True}),
        (0.89, {"luck": 0.2}),
    ],
    ids=["costly", "growing pool", "steep", "new replica", "the lucky end first"],
)
def test_other_spikes_on_a_small_machine(least, variation):
    assert benchmark_spike(**variation) >= least


@pytest.mark.parametrize("seed", range(8))
def test_a_crowd_that_grows_fast_is_not_let_in_because_its_luckiest_were_quick(seed):
    world = scenes.small_machine(seed)
    world.server.luck = 0.15
    scenes.spike(world, world.app(250))
    crowds = [world.run(START + step / 50).server.running() for step in range(50)]
    # With more, its costliest query would miss the budget.
    assert max(crowds) <= world.budget * world.server.cores / 0.03


@SEEDS
def test_replicas_let_no_crowd_past_their_limits(seed):
    """Each of many queries has less than its share, which must not let them all start at once."""
    world, crowds = scenes.small_machine(seed, replicas=3), []
    scenes.spike(world, world.app(250))
    for step in range(200):
        world.run(START + 1.2 + step / 50)
        crowds.append(world.server.running())
    assert max(crowds) <= 20


@SEEDS
def test_a_pile_that_grows_slowly_is_found_before_much_is_lost(seed):
    world = World(seed, budget=0.25, noise=0.5)
    app, page = world.app(250), Sql("SELECT page", 0.014)
    world.offer(app, "page", 70, lambda: page, end=START)
    world.offer(app, "page", 135, lambda: page, START)
    assert world.run(END).outcomes()["page", "timed out"] <= 25, world.story()


@SEEDS
@pytest.mark.parametrize("size", [10, 20, 30])
@pytest.mark.parametrize("within", [0, 8], ids=["step", "slope"])
def test_an_overload_that_fills_a_small_pool_and_misses_no_budget(seed, size, within):
    world = World(seed, cores=1, budget=2.0, favours_short=True)
    app, page = world.app(size), Sql("SELECT page", 0.025)
    world.offer(app, "innocent", 55, lambda: Sql("SELECT by key"))
    world.offer(app, "page", 15, lambda: page)
    for step in range(8):
        world.offer(app, "page", 5, lambda: page, START + within * step / 8)
    start = START + within + 3  # for two seconds, it could be a burst
    assert world.run(start + 6).on_time("innocent", start, start + 4) >= 0.95, world.story()


@SEEDS
def test_new_work_that_only_sleeps_soon_gets_past_a_limit(seed):
    world = scenes.small_machine(seed)
    world.server.head_start = 0.001
    app = innocents(world, world.app(150))
    scenes.runaway(world, app)
    world.offer(app, "slow", 120, lambda: Sql("SELECT remote", sleep=0.25), START)
    assert world.run(AFTER).on_time("slow", START + 3, END, within=1.0) >= 0.99, world.story()


def test_the_limit_suits_64_cores():
    world = World(0, cores=64)
    scenes.spike(world, world.app(1500), scale=8)
    world.run(START + 4)
    (restraint,) = [r for r in world.protectors[0].restraints.active if r.kind is Kind.OVERLOAD]
    assert 64 < restraint.limit < 2 * 64
    assert world.work_done("spike", START + 2, START + 3) >= 0.9


@SEEDS
def test_one_query_with_short_deadlines_at_three_times_capacity(seed):
    world = World(seed, replicas=1 + seed // 2 * 2, budget=0.25)
    scenes.spike(world, world.app(250), queries=1, scale=7)
    assert world.run(AFTER).work_done("spike", START + 0.5, END, within=0.25) >= 0.95


@SEEDS
@pytest.mark.parametrize("incident", [scenes.runaway, scenes.hot_row, scenes.neighbour])
def test_a_replica_that_starts_in_an_incident(seed, incident):
    world = World(seed)
    app = innocents(world, world.app(100 if incident is scenes.neighbour else 50))
    guilty = incident(world) if incident is scenes.neighbour else incident(world, app)

    def start():
        replica = world.add_replica()
        for each in filter(None, [app, guilty]):
            each.move_to(replica, 0.4)

    world.at(START + 2, start)
    assert on_time(world) >= 0.97, world.story()


@SEEDS
@pytest.mark.parametrize("other", [scenes.runaway, lambda world, _: scenes.neighbour(world)])
def test_a_stuck_row_during_another_incident(seed, other):
    world = World(seed)
    app = innocents(world, world.app(80))
    scenes.hot_row(world, app)
    other(world, app)
    assert on_time(world) >= 0.98, world.story()


@SEEDS
def test_work_that_a_spike_does_not_slow_is_left_out_of_it(seed):
    world = World(seed)
    world.offer(world.app(150), "slow", 300, lambda: Sql("SELECT remote", sleep=0.1))
    scenes.spike(world, world.app(250))
    assert world.run(AFTER).on_time("slow", START, END, within=1.0) >= 0.99, world.story()


@SEEDS
def test_a_long_budget_does_not_keep_the_first_copies_running(seed):
    world = World(seed, budget=30)
    scenes.runaway(world, innocents(world, world.app(50)))
    assert on_time(world) >= 0.99, world.story()
    assert sum(not each.outcome for each in world.of("guilty")) <= 12


@SEEDS
def test_a_pool_that_fills_before_there_is_evidence_is_lost_for_one_budget(seed):
    world = World(seed)
    scenes.runaway(world, innocents(world, world.app(10)), rate=200)
    assert world.run(AFTER).on_time("innocent", START + 1.25, END) >= 0.99, world.story()


@SEEDS
@pytest.mark.parametrize("budget", [1, 30])
@pytest.mark.parametrize("then", [0.002, 0.4])
def test_a_query_is_free_within_five_seconds_of_recovering(seed, budget, then):
    world = World(seed, budget=budget)
    app = innocents(world, world.app(80))

    def make():
        return Sql("SELECT search", sleep=100 if world.now < START + 4 else then)

    world.offer(app, "guilty", 80, make, START)
    world.run(START + 11)
    assert Kind.QUERY in kinds(world)
    assert {each.outcome for each in world.of("guilty", START + 9, START + 10)} == {"ok"}


@SEEDS
def test_priority_comes_first_and_logins_share_the_rest_equally(seed):
    world = World(seed)
    for user, rate, priority in [
        ("high", 50, Priority.HIGH),
        ("small", 200, Priority.NORMAL),
        ("large", 600, Priority.NORMAL),
        ("low", 100, Priority.LOW),
    ]:
        app, sql = world.app(100, user=user), Sql("SELECT page", 0.01)
        world.offer(app, user, 10, lambda sql=sql: sql, priority=priority)
        world.offer(app, user, rate, lambda sql=sql: sql, START, END, priority=priority)
    world.run(AFTER)
    done = {user: world.work_done(user, START + 1, END - 1) for user in ("small", "large", "low")}
    assert world.on_time("high", START + 2, END) == 1
    assert done["small"] == pytest.approx(done["large"], rel=0.25)
    assert done["low"] < 0.05


@SEEDS
def test_work_without_a_budget_is_only_delayed(seed):
    world = World(seed)
    app = world.app(250)
    scenes.spike(world, app)
    world.offer(app, "untimed", 5, lambda: Sql("SELECT spike 29", 0.03), START, END, budget=inf)
    world.run(AFTER + 1)
    assert {each.outcome for each in world.of("untimed")} == {"ok"}
    assert world.delayed["untimed"] > 0


@pytest.mark.parametrize(
    ("incident", "kind", "action"),
    [
        (scenes.runaway, Kind.QUERY, Action.REFUSED),
        (scenes.hot_row, Kind.ROW, Action.STOPPED),
        (lambda world, _: scenes.neighbour(world), Kind.OVERLOAD, Action.DELAYED),
    ],
)
def test_observing_reports_the_same_and_holds_nothing_back(incident, kind, action):
    world = World(0, enforces=False)
    incident(world, innocents(world, world.app(50)))
    world.run(AFTER)
    assert not world.held_back() and not world.delayed
    assert world.protectors[0].restraints.actions[kind, False, action] > 10


@SEEDS
def test_every_restraint_ends_with_its_incident(seed):
    world = World(seed, replicas=2)
    app = innocents(world, world.app(80))
    scenes.hot_row(world, app)
    scenes.runaway(world, app)
    scenes.neighbour(world)
    world.run(END + 5)
    assert kinds(world) == {Kind.QUERY, Kind.ROW, Kind.OVERLOAD}
    assert not any(protector.restraints.active for protector in world.protectors)
    begun = [restraint for _, restraint, begins in world.log if begins]
    assert len(world.log) == 2 * len(begun) and all(each.evidence for each in begun)


def test_the_tables_are_bounded_and_keep_what_is_in_use():
    protector = Protector(True)
    link = protector.connect("app", "shop", "", "", 0.0)
    steady = protector.query(link.login, Fingerprint("steady", ""), "", 0.0)
    for number in range(20_000):
        protector.query(link.login, Fingerprint(str(number), ""), "", number)
        assert protector.query(link.login, Fingerprint("steady", ""), "", number) is steady
        protector.connect("app", "shop", str(number), "", number).pool.close()
        if number % 500 == 0:
            protector.tick(number)
    assert len(link.login.queries) <= protectors.MAX_QUERIES
    assert len(link.login.pools) <= 2 * protectors.MAX_UNUSED_POOLS
    assert link.login.pools["", ""] is link.pool
