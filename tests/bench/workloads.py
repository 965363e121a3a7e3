"""What the benchmark runs. Each workload's `run(server, seconds)` gives a `Run`."""

import os
import re
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import quantiles

from tests.support.proxy import Proxy

TAGS = " /*route='bench',timeout='5s'*/"
SELECT = r"""\set aid random(1, 100000)
SELECT abalance FROM pgbench_accounts WHERE aid = :aid{tags};
"""
BY_HAND = f"""BEGIN;
SELECT set_config('statement_timeout', '5000', true), set_config('lock_timeout', '4500', true);
{SELECT.format(tags="")}COMMIT;
"""
BULK_TAGS = " /*route='bench',timeout='60s'*/"
COPY_ROWS = 300_000
MANY_ROWS = 10_000


@dataclass(frozen=True)
class Run:
    per_second: float
    cpu_each: float
    postgres_cpu_each: float = 0.0
    p50: float = 0.0
    p99: float = 0.0


def cpu_seconds(server):
    """User and system time of the server's own process, from Linux's CPU clock for it."""
    return time.clock_gettime(~server.pid << 3 | 2)


def postgres_cpu_seconds(postgres):
    """Of the postmaster and all its children, both those that have ended and those that live."""
    pid = (postgres.folder / "data/postmaster.pid").read_text().split()[0]

    def children():
        return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()

    while True:
        living = children()
        with suppress(FileNotFoundError, ProcessLookupError):
            stats = [Path(f"/proc/{each}/stat").read_text() for each in (pid, *living)]
            if children() == living:  # one that ended meanwhile could count twice, or not at all
                ticks = sum(
                    int(n) for stat in stats for n in stat.rpartition(")")[2].split()[11:15]
                )
                return ticks / os.sysconf("SC_CLK_TCK")


def p50_and_p99(samples):
    cuts = quantiles(samples, n=100, method="inclusive")
    return cuts[49], cuts[98]


@dataclass(frozen=True)
class Pgbench:
    """Counts runs of the script. Without a script, it is the built-in TPC-B."""

    script: str = ""
    mode: str = "simple"
    clients: int = 8
    route: str = "pgbench"  # Where the proxy must count them: without a tag, application_name.
    tls: bool = False
    reconnect: bool = False
    percentiles: bool = False

    def run(self, server, seconds):
        def counted():
            name = "pgdeadline_statements_total"
            return server.metrics().total(name, route=self.route, outcome="ok")

        # Several workers report their counts a little late.
        checked = isinstance(server, Proxy) and not server.workers()
        counted_before = counted() if checked else 0
        ssl = {"PGSSLMODE": "require" if self.tls else "disable", "PGCHANNELBINDING": "disable"}
        with tempfile.TemporaryDirectory() as folder:
            cpu_before, postgres_before = cpu_seconds(server), postgres_cpu_seconds(server.postgres)
            report = server.run(
                "pgbench",
                "--file=-" if self.script else "--builtin=tpcb-like",
                *("--no-vacuum", f"--protocol={self.mode}", f"--time={seconds}"),
                *(f"--client={self.clients}", f"--jobs={min(self.clients, 2)}"),
                f"--define=deadline={round((time.time() + seconds + 5) * 1e6)}",
                *["--connect"] * self.reconnect,
                *["--log", f"--log-prefix={folder}/log"] * self.percentiles,
                input=self.script,
                env=server.env() | ssl,
                timeout=seconds + 60,
            ).stdout
            cpu = cpu_seconds(server) - cpu_before
            postgres_cpu = postgres_cpu_seconds(server.postgres) - postgres_before
            times = [
                int(line.split()[2]) / 1e6
                for log in Path(folder).iterdir()
                for line in log.read_text().splitlines()
            ]
        done = int(re.search(r"actually processed: (\d+)", report)[1])
        if checked and counted() - counted_before < done:
            sys.exit(f"the proxy did not count every query under its route: {self}")
        per_second = float(re.search(r"tps = ([\d.]+)", report)[1])
        percentiles = p50_and_p99(times) if times else ()
        return Run(per_second, cpu / done, postgres_cpu / done, *percentiles)


def select(mode="simple", tagged=False, **options):
    script = SELECT.format(tags=TAGS if tagged else "")
    return Pgbench(script, mode, route="bench" if tagged else "pgbench", **options)


def create_bulk_tables(postgres):
    postgres.sql("CREATE UNLOGGED TABLE sink (id int, body text)")
    postgres.sql(
        "CREATE TABLE source AS SELECT id, repeat(md5(id::text), 3) AS body"
        f" FROM generate_series(1, {COPY_ROWS}) id"
    )
    postgres.sql("VACUUM ANALYZE source")
    postgres.sql(f"COPY source TO '{postgres.folder}/source.tsv'")


def repeat(server, seconds, once):
    """`once` does the work and returns how long the part that counts took."""
    cpu_before, end, times = cpu_seconds(server), time.monotonic() + seconds, []
    while time.monotonic() < end:
        server.postgres.sql("TRUNCATE sink")
        times.append(once())
    return Run(len(times) / sum(times), (cpu_seconds(server) - cpu_before) / len(times))


@dataclass(frozen=True)
class Copy:
    """Counts COPYs by psql, without its start and login."""

    command: str

    def run(self, server, seconds):
        def once():
            with open(server.postgres.folder / "source.tsv") as rows:
                flags = ("-X", "-o", "/dev/null", "-c", r"\timing on")
                done = server.run("psql", *flags, "-c", self.command + BULK_TAGS, stdin=rows)
            return float(re.search(r"Time: ([\d.]+) ms", done.stdout)[1]) / 1000

        return repeat(server, seconds, once)


@dataclass(frozen=True)
class ExecuteMany:
    """Counts calls of psycopg's `executemany`, each in a transaction."""

    def run(self, server, seconds):
        rows = [(number, f"row {number}") for number in range(MANY_ROWS)]

        def once():
            start = time.perf_counter()
            connection.cursor().executemany(f"INSERT INTO sink VALUES (%s, %s){TAGS}", rows)
            connection.commit()
            return time.perf_counter() - start

        with server.connect(autocommit=False) as connection:
            return repeat(server, seconds, once)
