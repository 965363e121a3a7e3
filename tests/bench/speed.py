"""Throughput through the proxy against PgBouncer in session mode, without TLS."""

import sys
from contextlib import ExitStack
from statistics import median
from typing import NamedTuple

from tests.bench import app_sql as app
from tests.bench import workloads as work
from tests.bench.common import SETTINGS, machine, print_table
from tests.bench.rounds import (
    add_round_options,
    duration,
    middle,
    play_rounds,
    proxy_for,
    ratios,
    raw_client,
    spread,
    verdict,
)
from tests.bench.workloads import Copy, ExecuteMany, Pgbench, select
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres

TPCB = Pgbench()
ROWS = Pgbench(f"SELECT * FROM source LIMIT 50000{work.BULK_TAGS};", clients=1, route="bench")
DEFAULT = 'default = "5s"'
# What each proxy is started with: its flags, and its policy's [budget].
PROXIES = {
    "proxy": ((), None),
    "default": ((), DEFAULT),
    "always": ((), 'set_local = "always"'),
    "protect": (("--protect", "--timeout", "2s"), None),
    "limit, two workers": (("--workers", 2), f"{DEFAULT}\n[limits]\nconcurrency = 50"),
    "default, two workers": (("--workers", 2), DEFAULT),
    "in front": ((), None),  # of PgBouncer
}


class Row(NamedTuple):
    name: str
    workload: object
    server: str = "proxy"
    at_least: float = 0
    aim: float = 0
    base: object = None  # Without one, the base gets the same text, tags included.
    base_server: str = "pgbouncer"


APP_SELECT, APP_TRANSACTION = app.select(tagged=True), app.transaction(tagged=True)
TABLE = [
    Row("app select tagged", APP_SELECT, "proxy", 0.75, 0.9),
    Row("app select extended under a default", app.select("extended"), "default", 0.75, 0.9),
    Row("app transaction tagged", APP_TRANSACTION, "proxy", 0.7, 0.85),
    Row(
        "app transaction prepared under a default",
        app.transaction("prepared"),
        "default",
        0.7,
        0.85,
    ),
    Row("app transaction under protect", app.transaction(), "protect", 0.65, 0.8),
    Row("app select set_local always", APP_SELECT, "always", 0.55, 0.65),
    Row("app select tagged of 2,000 distinct", app.select(tagged=True, distinct=True)),
    Row("app select tagged in front of pgbouncer", APP_SELECT, "in front"),
    Row("app transaction tagged in front of pgbouncer", APP_TRANSACTION, "in front"),
    Row(
        "app transaction with a limit against none, two workers",
        app.transaction(),
        "limit, two workers",
        base_server="default, two workers",
    ),
    Row("pgbench select untagged", select(), "proxy", 0.85, 0.95),
    Row("pgbench select tagged", select(tagged=True), "proxy", 0.75, 0.9),
    Row(
        "pgbench select tagged against by-hand",
        select(tagged=True),
        "proxy",
        2.4,
        3,
        Pgbench(work.BY_HAND),
    ),
    Row("tpc-b under a default", TPCB, "default"),
    Row("50,000-row results", ROWS, "proxy", 0.95, 1.05),
    Row("copy in", Copy("COPY sink FROM STDIN"), "proxy", 0.95, 1.05),
    Row("copy out", Copy("COPY source TO STDOUT"), "proxy", 0.95, 1.05),
    Row("executemany of 10,000 rows", ExecuteMany()),
]


def check_budgets(servers):
    """A ratio means nothing unless a statement that overruns is stopped."""
    for name in servers.keys() & {"proxy", "always", "in front"}:
        with raw_client(servers[name]) as client:
            if client.query("/*timeout='50ms'*/ SELECT pg_sleep(5)").sqlstates != ["57014"]:
                sys.exit(f"budgets are not in force: {name}")


def check_deadlines(postgres, proxy):
    """Has Postgres record each statement's deadline, and when its timer would fire."""
    postgres.sql("CREATE UNLOGGED TABLE seen (deadline bigint, fires float8)")
    script = (
        f"{app.NEXT_REQUEST}{app.TAGS}INSERT INTO seen SELECT :own, extract(epoch FROM"
        " clock_timestamp() + CAST(in_force('statement_timeout') AS interval));"
    )
    Pgbench(script, route="bench").run(proxy, 1)
    seen = postgres.sql("SELECT * FROM seen")
    if len(dict(seen)) < len(seen):
        sys.exit("two statements had the same deadline")
    if (error := max(abs(fires - deadline / 1e6) for deadline, fires in seen)) > 0.25:
        sys.exit(f"a statement's limit was {error:.3f} s from its deadline")


def cells(row, ours, base):
    each = ratios(ours, base)
    target = [f"{row.at_least:.2f}", f"{row.aim:.2f}", verdict(median(each) >= row.at_least)]
    return [
        row.name,
        f"{median(each):.2f}",
        spread(each),
        *(target if row.at_least else [""] * 3),
        *(f"{middle(runs, 'per_second'):,.1f}" for runs in (ours, base)),
        *(
            duration(cpu) if (cpu := middle(runs, field)) else ""
            for field in ("cpu_each", "postgres_cpu_each")
            for runs in (ours, base)
        ),
    ]


def add_options(parser):
    add_round_options(parser)
    parser.add_argument("--only", default="", help="rows with all of these words; | means or")


def main(options):
    wanted = [set(each.split()) for each in options.only.lower().split("|")]
    rows = [row for row in TABLE if any(words <= set(row.name.split()) for words in wanted)]
    if not rows:
        sys.exit(f"--only fits none of: {'; '.join(row.name for row in TABLE)}")
    workloads = [row.workload for row in rows]

    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres(options.postgres, SETTINGS))
        pooler = stack.enter_context(PgBouncer(postgres, "session"))
        servers = {"pgbouncer": pooler}
        for name, (flags, budget) in PROXIES.items():
            if any(name in (row.server, row.base_server) for row in rows):
                upstream = pooler if name == "in front" else postgres
                servers[name] = stack.enter_context(proxy_for(upstream, *flags, budget=budget))
        postgres.run(
            "pgbench", "--initialize", f"--scale={TPCB.clients if TPCB in workloads else 1}"
        )
        app.create_orders(postgres)
        work.create_bulk_tables(postgres)
        postgres.sql("CHECKPOINT")
        check_budgets(servers)
        if "proxy" in servers:
            check_deadlines(postgres, servers["proxy"])
        legs = {
            row: [
                (servers[row.server], row.workload),
                (servers[row.base_server], row.base or row.workload),
            ]
            for row in rows
        }
        # Rows that share a leg run next to each other, and run it once.
        order = sorted(rows, key=lambda row: workloads.index(row.workload))
        runs = play_rounds([leg for row in order for leg in legs[row]], options)
    print(
        f"{machine(postgres)}\nMedians of {options.rounds} rounds of {options.seconds} s."
        " The base is PgBouncer, unless a row names another."
        f"\nRates and CPU are for one transaction, result, COPY of {work.COPY_ROWS:,} rows or call."
    )
    headings = ["Work", "Ratio", "Range", "At least", "Aim", "Result", "Proxy /s", "Base /s"]
    print_table(
        [*headings, "Proxy CPU", "Base CPU", "Postgres CPU", "Postgres CPU, base"],
        [cells(row, *(runs[leg] for leg in legs[row])) for row in rows],
    )
