"""Traffic and incidents for the simulator. An incident lasts from START to END."""

from tests.protect.simulator import Sql, World

START, END = 3.0, 9.0
AFTER = END + 1.5
RUNAWAY = Sql("SELECT runaway", 3.0)


def small_machine(seed, replicas=1):
    """Like the benchmark's, where the app and the proxies share two cores with the server."""
    world = World(seed, replicas=replicas, noise=0.15, favours_short=False)
    world.overhead, world.server.crowding, world.server.head_start = 0.0003, 0.002, 0.003
    return world


def late_replica(world, *apps):
    def start():
        replica = world.add_replica()
        for app in apps:
            app.move_to(replica, 1 / len(world.protectors))

    world.at((START + END) / 2, start)


def update(world, row=None, think=0.0):
    return [Sql("UPDATE stock", 0.0004, row=row or world.random.randrange(10**6), think=think)]


def innocents(world, app, times=1.0):
    world.offer(app, "innocent", 150 * times, lambda: Sql("SELECT by key"))
    world.offer(app, "innocent", 50 * times, lambda: update(world))
    world.offer(app, "innocent", 20 * times, lambda: Sql("SELECT sum", 0.005))
    return app


def runaway(world, app, rate=80, sql=RUNAWAY, end=END):
    world.offer(app, "guilty", rate, lambda: sql, START, end)


def turns_slow(world, app, rate=80):
    def make():
        return Sql("SELECT search", 3.0 if START <= world.now < END else 0.002)

    world.offer(app, "guilty", rate, make)


def late_runaway(world, app, rate=80):
    world.offer(app, "guilty", rate, lambda: [*update(world), Sql("SELECT late", 3.0)], START, END)


def hot_row(world, app, rate=150):
    world.at(START, world.server.lock, "holder", "hot", lambda: None)
    world.at(END, world.server.unlock, "hot")
    world.offer(app, "guilty", rate, lambda: update(world, "hot"), START, END)


def neighbour(world, size=100, rate=100, cpu=0.2, queries=20, **pool):
    app = world.app(size, user="neighbour", **pool)

    def make():
        return Sql(f"SELECT report {world.random.randrange(queries)}", cpu)

    world.offer(app, "guilty", rate, make, START, END)
    return app


def slow_but_healthy(world, app, start=0.0, sleep=0.1):
    world.offer(app, "slow", 30 / sleep, lambda: Sql("SELECT remote", sleep=sleep), start)
    world.offer(app, "slow", 200, lambda: update(world, think=0.1), start)


def spike(
    world, app, times=3.0, scale=1.0, queries=30, late=False, label="spike", least=0.002, **options
):
    """From a third of the capacity to so many times it."""
    costs = [scale * (least + (0.03 - least) * n / max(1, queries - 1)) for n in range(queries)]
    capacity = world.server.cores * queries / sum(costs)

    def make():
        number = world.random.randrange(queries)
        sql = Sql(f"SELECT {label} {number}", costs[number])
        return [Sql("SELECT session"), sql] if late else sql

    world.offer(app, label, capacity / 3, make, **options)
    world.offer(app, label, capacity * (times - 1 / 3), make, START, END, **options)
