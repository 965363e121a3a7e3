"""The six incidents, and variations on them."""

from dataclasses import replace

from tests.bench.incidents.workload import (
    AFTER,
    BEGIN,
    CALM,
    COMMIT,
    HOT_ROW,
    INCIDENT,
    NEIGHBOUR,
    Once,
    Scenario,
    Statement,
    Stream,
    any_row,
    burn,
    select,
    update,
)

LEAD = 0.3  # By which the reader is ahead of the migration.


def usual(times=1):
    return (
        Stream("select", 150 * times, lambda rng: [select(any_row(rng))]),
        Stream("update", 50 * times, lambda rng: [BEGIN, update(any_row(rng)), COMMIT]),
        Stream("summary", 20 * times, lambda _: [burn("summary", 0.005)]),
    )


def guilty(name, rate, steps, **more):
    return Stream(name, rate, steps, innocent=False, during=(INCIDENT,), **more)


def runaway(rate=80, cost=3, times=1, pool=50):
    bad = guilty("runaway", rate, lambda _: [burn("search", cost)])
    return Scenario((*usual(times), bad), pool=pool)


def turns_slow():
    """As when a plan changes."""
    before = Stream("search", 80, lambda _: [burn("search", 0.002)], during=(CALM, AFTER))
    return Scenario((*runaway().streams, before))


def runaway_late():
    def steps(rng):
        return [BEGIN, select(any_row(rng)), update(any_row(rng)), burn("search", 3), COMMIT]

    return Scenario((*usual(), guilty("runaway", 80, steps)))


def hot_row(rate=150, pool=50, first=lambda _: []):
    bad = guilty("hot update", rate, lambda rng: [BEGIN, *first(rng), update(HOT_ROW), COMMIT])
    stall = Once("stall", lambda phases: [BEGIN, update(HOT_ROW), phases.incident, COMMIT])
    return Scenario((*usual(), bad), (stall,), pool)


def migration(times=1, pool=50):
    def read(phases):
        sleep = Statement("SELECT pg_sleep($1)", round(LEAD + phases.incident * 2 / 3, 3))
        return [BEGIN, Statement("SET LOCAL statement_timeout = 0"), select(1), sleep, COMMIT]

    alter = Statement("ALTER TABLE accounts ADD COLUMN note text")
    once = (
        Once("reader", read, lead=LEAD, way="direct"),
        Once("migration", lambda _: [alter], way="own", must_complete=True),
    )
    return Scenario(usual(times), once, pool)


def neighbour(rate=100, queries=20, cost=0.2, pool=100):
    reports = [burn(f"report{n}", cost) for n in range(queries)]
    bad = guilty("neighbour", rate, lambda rng: [rng.choice(reports)], login=NEIGHBOUR)
    return Scenario((*usual(), bad), pool=pool)


def slow_but_healthy(sleeps=300, thinkers=200, seconds=0.1, pool=150):
    def think(rng):
        return [BEGIN, update(any_row(rng)), seconds, COMMIT]

    slow = {"during": (INCIDENT,), "allowed": 1}
    streams = (
        Stream("sleep", sleeps, lambda _: [Statement("SELECT pg_sleep($1)", seconds)], **slow),
        Stream("think", thinkers, think, **slow),
    )
    return Scenario((*usual(), *streams), pool=pool)


def spike(load=3, queries=30, least=0.002, most=0.03, pool=250):
    step = (most - least) / (queries - 1)
    mix = tuple(burn(f"page{n}", least + n * step) for n in range(queries))
    calm = Stream("page", 1 / 3, lambda rng: [rng.choice(mix)], allowed=1, mix=mix)
    streams = (
        replace(calm, during=(CALM, AFTER)),
        replace(calm, name="spike", rate=load, during=(INCIDENT,)),
    )
    return Scenario(streams, pool=pool)


def both(one, other):
    streams = {stream.name: stream for stream in (*one.streams, *other.streams)}
    return Scenario(tuple(streams.values()), one.once + other.once, max(one.pool, other.pool))


SIX = {
    "runaway": runaway(),
    "hot-row": hot_row(),
    "migration": migration(),
    "neighbour": neighbour(),
    "healthy": slow_but_healthy(),
    "spike": spike(),
}
# Each of these goes with each of the six, as in "hot-row-extended".
APPS = {
    "extended": {"protocol": "extended"},
    "prepared": {"protocol": "prepared"},
    "on-demand": {"pooling": "on demand"},
    "per-request": {"pooling": "per request"},
    "late-replica": {"late_replica": True},
}
OTHERS = {
    "runaway-trickle": runaway(rate=15),
    "runaway-flood": runaway(rate=300),
    "runaway-cheap": runaway(cost=0.4),
    "runaway-busy": runaway(times=3),
    "runaway-small-pool": runaway(pool=15),
    "runaway-large-pool": runaway(pool=200),
    "runaway-known": turns_slow(),
    "runaway-late": runaway_late(),
    "hot-row-trickle": hot_row(rate=30),
    "hot-row-flood": hot_row(rate=400),
    "hot-row-small-pool": hot_row(pool=15),
    "hot-row-late": hot_row(first=lambda rng: [select(any_row(rng)), update(any_row(rng))]),
    "migration-busy": migration(times=3),
    "migration-small-pool": migration(pool=15),
    "neighbour-cheap": neighbour(rate=300, queries=100, cost=0.03),
    "neighbour-costly": neighbour(rate=30, queries=5, cost=0.7),
    "neighbour-small-pool": neighbour(pool=25),
    "healthy-slower": slow_but_healthy(sleeps=80, thinkers=40, seconds=0.6),
    "spike-mild": spike(load=1.5),
    "spike-steep": spike(load=6),
    "spike-costly": spike(queries=5, least=0.03, most=0.15),
    "spike-small-pool": spike(pool=50),
    "spike-mixed": both(spike(), Scenario(usual())),
    "runaway+hot-row": both(runaway(), hot_row()),
    "runaway+migration": both(runaway(), migration()),
    "runaway+healthy": both(runaway(), slow_but_healthy()),
    "hot-row+neighbour": both(hot_row(), neighbour()),
}


def varied(scenario, **changes):
    """With a login for each request, the usual rates alone would overload two cores."""
    share = 1 / 5 if changes.get("pooling") == "per request" else 1
    streams = tuple(
        each if each.mix else replace(each, rate=each.rate * share) for each in scenario.streams
    )
    return replace(scenario, streams=streams, **changes)


VARIATIONS = OTHERS | {
    f"{name}-{app}": varied(scenario, **changes)
    for app, changes in APPS.items()
    for name, scenario in SIX.items()
}
SCENARIOS = SIX | VARIATIONS
