"""Requests finished on time against offered load, for Postgres, PgBouncer and pgdeadline.

The contenders get the same arrivals. Each has the machine to itself, since the idle backends of
another's pool cost some virtual machines several points.
"""

import asyncio
import re
import sys
import tempfile
import time
from contextlib import AsyncExitStack, contextmanager, nullcontext
from pathlib import Path

import uvloop

from tests.bench.app import DEADLINE, POOL, USER, App
from tests.bench.common import CORES, SETTINGS, machine, positive, print_table
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy

CONTENDERS = ("postgres", "pgbouncer", "pgdeadline", "protect")
OURS = ("pgdeadline", "protect")  # With a hand-set limit, and with none.
PROTECT = ("--protect",)
QUERY = "SELECT count(*) FROM (SELECT generate_series(1, {})) AS numbers"
QUERY_SECONDS = 0.014
TRIAL_SECONDS = 2
OVERLOAD = 3
TARGET = 0.92  # Of capacity, at that load.
# Pool size and query_wait_timeout.
POOLER_SETTINGS = [(CORES, 0.001), (CORES, 0.05), (CORES + 1, 0.001), (2 * CORES, 0.001)]
LEVEL = 0.02  # Of capacity: a smaller gap to PgBouncer counts as level.
DRIFT = 0.05
TENANTS = {"flood": 10, "quiet": 0.5}  # Load, in multiples of the tenant's half of capacity.


def progress(text):
    print(text, file=sys.stderr)


def calibrate(postgres):
    """The query, and the seconds that it takes on an idle server."""
    with postgres.connect() as connection:

        def quickest(rows):
            times = []
            for _ in range(10):
                start = time.perf_counter()
                connection.execute(QUERY.format(rows), prepare=False)
                times.append(time.perf_counter() - start)
            return min(times)

        rows = 100_000
        for _ in range(2):
            rows = round(rows * QUERY_SECONDS / quickest(rows))
        return QUERY.format(rows), quickest(rows)


def measure_capacity(postgres, query):
    """Queries a second from clients that never pause, at the better of two client counts."""
    flags = ("--no-vacuum", "--file=-", f"--time={TRIAL_SECONDS}")
    reports = (
        postgres.run("pgbench", *flags, f"--client={clients}", input=query).stdout
        for clients in (CORES, 2 * CORES)
    )
    return max(float(re.search(r"tps = ([\d.]+)", report)[1]) for report in reports)


def pooler(postgres, size, wait):
    quiet = {"log_connections": 0, "log_disconnections": 0, "log_pooler_errors": 0}
    return PgBouncer(
        postgres, "transaction", size, auth_type="trust", query_wait_timeout=wait, **quiet
    )


@contextmanager
def proxy(postgres, policies):
    with tempfile.TemporaryDirectory() as folder:
        for tenant, text in policies.items():
            Path(folder, f"{tenant}.toml").write_text(text)
        with Proxy(postgres.url(sslmode="disable"), "--policies", folder) as server:
            yield server


class Trial:
    def __init__(self, postgres, options):
        self.postgres, self.options = postgres, options
        self.query, self.query_seconds = calibrate(postgres)
        self.capacity = measure_capacity(postgres, self.query)
        self.tuning = {}

    def with_timeout(self, due, now):
        """The time that is left, in the same round trip: the best that an app can do alone."""
        return f"SET LOCAL statement_timeout = {max(1, int((due - now) * 1000))}; {self.query}"

    def with_tag(self, due, _):
        return f"/*deadline='{int(due * 1000)}'*/ {self.query}"

    def share(self, tally):
        return tally.on_time / self.options.seconds / self.capacity

    async def tune_pooler(self):
        seconds = min(TRIAL_SECONDS, self.options.seconds)
        for setting in POOLER_SETTINGS:
            with pooler(self.postgres, *setting) as server:
                async with App(server, self.with_timeout) as app:
                    tally = await app.offer(OVERLOAD * self.capacity, seconds, self.options.seed)
            self.tuning[setting] = tally.on_time / seconds / self.capacity
        return max(self.tuning, key=self.tuning.get)

    async def contender(self, name):
        """Its server, as a context manager, and how the app words a request for it."""
        if name == "postgres":
            return nullcontext(self.postgres), self.with_timeout
        if name == "pgbouncer":
            progress("tuning PgBouncer")
            return pooler(self.postgres, *await self.tune_pooler()), self.with_timeout
        if name == "pgdeadline":
            policy = f"[limits]\nconcurrency = {self.options.concurrency}\n"
            return proxy(self.postgres, {"default": policy}), self.with_tag
        return Proxy(self.postgres.url(USER, sslmode="disable"), *PROTECT), self.with_tag

    async def sweep(self, names):
        """Contender -> load -> tally."""
        tallies, options = {name: {} for name in names}, self.options
        for name in names:
            starting, statement = await self.contender(name)
            with starting as server:
                async with App(server, statement) as app:
                    for load in options.loads:
                        tallies[name][load] = tally = await app.offer(
                            load * self.capacity, options.seconds, f"{options.seed} {load}"
                        )
                        progress(f"{load:g}x {name}: {self.share(tally):.0%}")
        return tallies

    async def two_tenants(self):
        """Tenant -> tally. Each has its own database, app pool and half of the slots."""
        progress("two tenants")
        slots = max(1, self.options.concurrency // 2)
        databases = {tenant: self.postgres.create_database() for tenant in TENANTS}
        policies = {
            tenant: f'[match]\nuser = "{USER}"\ndatabase = "{database}"\n'
            f"[limits]\nconcurrency = {slots}\n"
            for tenant, database in databases.items()
        }
        async with AsyncExitStack() as stack:
            server = stack.enter_context(proxy(self.postgres, policies))
            apps = {
                tenant: await stack.enter_async_context(App(server, self.with_tag, database))
                for tenant, database in databases.items()
            }
            # Longer, so that the quiet tenant sends enough to tell 99% from 100%.
            seconds, seed = 2 * self.options.seconds, self.options.seed
            offers = (
                apps[tenant].offer(load * self.capacity / 2, seconds, f"{seed} {tenant}")
                for tenant, load in TENANTS.items()
            )
            return dict(zip(TENANTS, await asyncio.gather(*offers), strict=True))


def targets(trial, tallies, tenants):
    """(Target, measured, whether it is met), for those that this run covers."""
    for name in OURS:
        ours = tallies.get(name, {})
        if tally := ours.get(OVERLOAD):
            share, at = trial.share(tally), f"{name} at {OVERLOAD}x"
            yield f"{at}, {TARGET:.0%} of capacity or more", f"{share:.1%}", share >= TARGET
            if "pgbouncer" in tallies:
                other = trial.share(tallies["pgbouncer"][OVERLOAD])
                text = f"{at}, level with PgBouncer (at most {LEVEL * 100:g} points below)"
                yield text, f"{share:.1%} to {other:.1%}", share >= other - LEVEL
            yield f"{at}, no connection dropped", tally.dropped, not tally.dropped
        if tally := ours.get(0.5):
            missed = f"{tally.shed} shed, {tally.late} late"
            yield f"{name} at 0.5x, nothing shed or late", missed, tally.on_time == tally.offered
    if tally := tenants.get("quiet"):
        share = tally.on_time / tally.offered
        yield "The quiet tenant, 99% on time or more", f"{share:.1%}", share >= 0.99


def report(trial, tallies, tenants):
    def counts(tally):
        return [f"{n:,}" for n in (tally.offered, tally.shed, tally.late, tally.dropped)]

    options, headings = trial.options, ["Requests", "Shed", "Late", "Connections dropped"]
    print(
        f"{machine(trial.postgres)}\nQueries of {trial.query_seconds * 1000:.1f} ms, capacity"
        f" {trial.capacity:.0f} a second, deadlines of {DEADLINE * 1000:.0f} ms, an app pool of"
        f" {POOL}, {options.seconds} s a point, concurrency = {options.concurrency}.\nShed is"
        " refused with 53000 or lost with its connection. Late is timed out, even in a queue,"
        " or answered too late."
    )
    if trial.tuning:
        best = max(trial.tuning, key=trial.tuning.get)
        print_table(
            ["PgBouncer's pool", "query_wait_timeout", f"On time at {OVERLOAD}x, of capacity"],
            [
                [*setting, f"{share:.0%}" + (" (kept)" if setting == best else "")]
                for setting, share in trial.tuning.items()
            ],
        )
    if tallies:
        print_table(
            ["Load", "Contender", "On time, of capacity", *headings],
            [
                [f"{load:g}x", name, f"{trial.share(own[load]):.0%}", *counts(own[load])]
                for load in options.loads
                for name, own in tallies.items()
            ],
        )
    if tenants:
        print_table(
            ["Tenant", "Load, of its share", "On time, of its requests", *headings],
            [
                [name, f"{TENANTS[name]:g}x", f"{own.on_time / own.offered:.1%}", *counts(own)]
                for name, own in tenants.items()
            ],
        )
    if checked := list(targets(trial, tallies, tenants)):
        rows = [[*row, "met" if met else "MISSED"] for *row, met in checked]
        print_table(["Target", "Measured", "Result"], rows)


def multiple(text):
    if not 0 < float(text) <= 100:
        raise ValueError
    return float(text)


def add_options(parser):
    runs = [*CONTENDERS, "tenants"]
    parser.add_argument("--seconds", type=positive, default=5, help="of each point")
    parser.add_argument(
        "--loads",
        type=multiple,
        nargs="+",
        default=[0.5, 1, 1.5, 2, 3, 5],
        help="in multiples of capacity",
    )
    parser.add_argument("--only", nargs="+", choices=runs, default=runs)
    parser.add_argument(
        "--concurrency", type=positive, default=CORES + 1, help="pgdeadline's slots"
    )
    parser.add_argument("--seed", type=int, default=1, help="of the arrivals")
    parser.add_argument(
        "--plot", nargs="?", const="docs/overload.svg", metavar="FILE", help="default: %(const)s"
    )


def main(options):
    options.loads = sorted(set(options.loads))
    names = [name for name in CONTENDERS if name in options.only]
    if options.plot:
        if not names:
            sys.exit(f"--plot needs one of these in --only: {', '.join(CONTENDERS)}")
        from tests.bench.plot import draw  # Only this needs matplotlib.

    # Logging each timeout would cost the server time.
    settings = SETTINGS | {"max_connections": 6 * POOL, "jit": "off", "log_min_messages": "fatal"}
    with Postgres(options.postgres, settings) as postgres:
        trial = Trial(postgres, options)
        tallies = uvloop.run(trial.sweep(names))
        tenants = uvloop.run(trial.two_tenants()) if "tenants" in options.only else {}
        after = measure_capacity(postgres, trial.query) / trial.capacity
    report(trial, tallies, tenants)
    advice = "" if abs(after - 1) <= DRIFT else " The machine's speed changed: run this again."
    print(f"Capacity afterwards was {after:.0%} of that before.{advice}")
    if options.plot:
        shares = {name: list(map(trial.share, own.values())) for name, own in tallies.items()}
        dropped = {name: sum(t.dropped for t in own.values()) for name, own in tallies.items()}
        draw(options.plot, options.loads, shares, dropped)
