"""pgbench directly, through PgBouncer in session mode and through the proxy, without TLS.

The legs take turns within each round, and a ratio compares runs of one round, so that a machine
whose speed drifts favours none of them.
"""

import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

from tests.bench.common import SETTINGS, machine, positive
from tests.bench.workloads import WORKLOADS
from tests.support import pgbouncer
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy

WARM_UP_SECONDS = 1


@dataclass(frozen=True)
class Run:
    per_second: float
    cpu_per_query: float


def cpu_seconds(server):
    """User and system time of the server's own process, from Linux's /proc."""
    fields = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def measure(server, workload, seconds):
    def counted():
        name = "pgdeadline_statements_total"
        return server.metrics().total(name, route=workload.route, outcome="ok")

    counted_before = counted() if isinstance(server, Proxy) else None
    cpu_before = cpu_seconds(server)
    report = server.run(
        "pgbench",
        *("--no-vacuum", "--file=-", f"--protocol={workload.mode}", f"--time={seconds}"),
        *(f"--client={workload.clients}", f"--jobs={min(workload.clients, 2)}"),
        input=workload.script,
        timeout=seconds + 60,
    ).stdout
    cpu = cpu_seconds(server) - cpu_before
    queries = int(re.search(r"actually processed: (\d+)", report)[1]) * workload.queries
    if counted_before is not None and counted() - counted_before < queries:
        sys.exit(f"{workload.name}: the proxy did not count every query under its route")
    return Run(float(re.search(r"tps = ([\d.]+)", report)[1]) * workload.queries, cpu / queries)


def play_rounds(legs, workloads, rounds, seconds):
    """Workload -> leg -> its run in each round."""
    runs = {workload: {leg: [] for leg in legs} for workload in workloads}
    names = list(legs)
    for server in legs.values():
        measure(server, workloads[0], WARM_UP_SECONDS)
    for number in range(rounds):
        print(f"round {number + 1} of {rounds}", file=sys.stderr)
        first = number % len(names)
        for workload in workloads:
            for leg in names[first:] + names[:first]:
                runs[workload][leg].append(measure(legs[leg], workload, seconds))
    return runs


def report(runs):
    table = Table(box=box.MARKDOWN)
    table.add_column("Workload", no_wrap=True)
    for heading in (
        "PgBouncer q/s",
        "Direct",
        "Proxy",
        "Proxy range",
        "Proxy CPU",
        "PgBouncer CPU",
    ):
        table.add_column(heading, justify="right")
    for workload, legs in runs.items():
        base = legs["pgbouncer"]
        direct, proxy = (
            [run.per_second / other.per_second for run, other in zip(legs[leg], base, strict=True)]
            for leg in ("direct", "proxy")
        )
        table.add_row(
            workload.name,
            f"{median(run.per_second for run in base):,.0f}",
            f"{median(direct):.2f}",
            f"{median(proxy):.2f}",
            f"{min(proxy):.2f}-{max(proxy):.2f}",
            *(
                f"{median(run.cpu_per_query for run in legs[leg]) * 1e6:.1f} us"
                for leg in ("proxy", "pgbouncer")
            ),
        )
    Console(width=120).print(table)


def add_options(parser):
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--seconds", type=positive, default=3, help="of each run")
    parser.add_argument("--only", default="", help="workloads whose name has all of these words")


def main(options):
    words = set(options.only.lower().split())
    workloads = [workload for workload in WORKLOADS if words <= set(workload.name.split())]
    if not workloads:
        sys.exit(f"--only fits none of: {', '.join(each.name for each in WORKLOADS)}")

    with (
        Postgres(options.postgres, SETTINGS) as postgres,
        pgbouncer.PgBouncer(postgres, "session") as pooler,
        Proxy(postgres.url(sslmode="disable"), postgres=postgres) as proxy,
    ):
        postgres.run("pgbench", "--initialize")
        legs = {"direct": postgres, "pgbouncer": pooler, "proxy": proxy}
        runs = play_rounds(legs, workloads, options.rounds, options.seconds)
    print(
        f"{machine(postgres)}"
        f"\nMedians of {options.rounds} rounds of {options.seconds} s. Direct and Proxy are"
        " throughput as a ratio to PgBouncer's. CPU is for one query."
    )
    report(runs)
