"""Throughput through the proxy against PgBouncer in session mode, without TLS."""

import sys
from statistics import median
from typing import NamedTuple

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

MODES = ("simple", "prepared")
TPCB = Pgbench()
DEADLINES, TIMEOUTS = (
    Pgbench(work.NEXT_DEADLINE + work.SELECT.format(tags=tags), route="bench")
    for tags in (work.DEADLINE_TAGS, work.TAGS)
)
ROWS = Pgbench(f"SELECT * FROM source LIMIT 50000{work.BULK_TAGS};", clients=1, route="bench")


class Row(NamedTuple):
    name: str
    at_least: float
    aim: float
    workload: object
    base: object = None  # Without one, the base gets the same text, tags included.
    server: str = "proxy"
    base_server: str = "pgbouncer"


TABLE = [
    *(Row(f"select {mode} untagged", 0.8, 1.0, select(mode)) for mode in MODES),
    *(Row(f"select {mode} tagged", 0.65, 0.9, select(mode, True)) for mode in MODES),
    *(
        Row(f"{mode} tags against by-hand", 2, 3, select(mode, True), Pgbench(work.BY_HAND, mode))
        for mode in MODES
    ),
    Row("deadline against timeout", 0.9, 1.0, DEADLINES, TIMEOUTS, base_server="proxy"),
    Row("tpc-b under a default", 0.65, 0.9, TPCB, server="policy"),
    Row("50,000-row results", 0.95, 1.1, ROWS),
    Row("copy in", 0.95, 1.1, Copy("COPY sink FROM STDIN")),
    Row("copy out", 0.95, 1.1, Copy("COPY source TO STDOUT")),
    Row("executemany of 10,000 rows", 0.6, 0.9, ExecuteMany()),
]


def check_budgets(proxy, policy):
    """A ratio means nothing unless the limits reach Postgres."""
    for server, tags in ((proxy, work.TAGS), (policy, "")):
        with raw_client(server) as client:
            if client.value(f"SELECT in_force('statement_timeout'){tags}") == "0":
                sys.exit("SET LOCAL is not in force")


def check_deadlines(postgres, proxy):
    """Has Postgres record each statement's deadline, and when its timer would fire."""
    postgres.sql("CREATE UNLOGGED TABLE seen (deadline bigint, fires float8)")
    script = (
        f"{work.NEXT_DEADLINE}INSERT INTO seen SELECT :own, extract(epoch FROM"
        " clock_timestamp() + CAST(in_force('statement_timeout') AS interval))"
        f"{work.DEADLINE_TAGS};"
    )
    Pgbench(script, route="bench").run(proxy, 1)
    seen = postgres.sql("SELECT * FROM seen")
    if len(dict(seen)) < len(seen):
        sys.exit("two statements had the same deadline")
    if (error := max(abs(fires - deadline / 1e6) for deadline, fires in seen)) > 0.25:
        sys.exit(f"a statement's limit was {error:.3f} s from its deadline")


def cells(row, ours, base, direct=None):
    each = ratios(ours, base)
    return [
        row.name,
        f"{median(each):.2f}",
        spread(each),
        *(f"{row.at_least:.2f}", f"{row.aim:.1f}", verdict(median(each) >= row.at_least)),
        *(f"{middle(runs, 'per_second'):,.1f}" for runs in (ours, base)),
        *(duration(middle(runs, "cpu_each")) for runs in (ours, base)),
        *([f"{median(ratios(direct, base)):.2f}"] if direct else []),
    ]


def add_options(parser):
    add_round_options(parser)
    parser.add_argument("--only", default="", help="rows whose name has all of these words")
    parser.add_argument("--direct", action="store_true", help="also run straight to Postgres")


def main(options):
    words = set(options.only.lower().split())
    rows = [row for row in TABLE if words <= set(row.name.split())]
    if not rows:
        sys.exit(f"--only fits none of: {'; '.join(row.name for row in TABLE)}")
    workloads = {row.workload for row in rows}

    with (
        Postgres(options.postgres, SETTINGS) as postgres,
        PgBouncer(postgres, "session") as pooler,
        proxy_for(postgres) as proxy,
        proxy_for(postgres, budget='default = "5s"') as policy,
    ):
        postgres.run(
            "pgbench", "--initialize", f"--scale={TPCB.clients if TPCB in workloads else 1}"
        )
        work.create_bulk_tables(postgres)
        check_budgets(proxy, policy)
        if DEADLINES in workloads:
            check_deadlines(postgres, proxy)
        servers = {"pgbouncer": pooler, "proxy": proxy, "policy": policy}
        legs = {
            row: [
                (servers[row.server], row.workload),
                (servers[row.base_server], row.base or row.workload),
                *[(postgres, row.workload)] * options.direct,
            ]
            for row in rows
        }
        # Rows that share a leg run next to each other, and run it once.
        order = sorted(rows, key=lambda row: [r.workload for r in rows].index(row.workload))
        runs = play_rounds([leg for row in order for leg in legs[row]], options)
    print(
        f"{machine(postgres)}\nMedians of {options.rounds} rounds of {options.seconds} s."
        " The base is PgBouncer, except that deadline and timeout both go through the proxy."
        f"\nRates and CPU are for one transaction, result, COPY of {work.COPY_ROWS:,} rows or call."
    )
    headings = ["Work", "Ratio", "Range", "At least", "Aim", "Result", "Proxy /s", "Base /s"]
    print_table(
        [*headings, "Proxy CPU", "Base CPU", *["Direct"] * options.direct],
        [cells(row, *(runs[leg] for leg in legs[row])) for row in rows],
    )
