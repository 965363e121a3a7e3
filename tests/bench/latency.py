"""Added latency, new connections, TLS, a second worker, and how late work stops."""

import time
from statistics import median

from tests.bench.common import SETTINGS, machine, positive, print_table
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
from tests.bench.workloads import p50_and_p99, select
from tests.e2e.helpers import SLEEP, assert_timed_out, timeout
from tests.support import wire
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres

BUDGET_MS = 20
LINKS = {"plain": False, "TLS": True}


def lateness(proxy, samples):
    """From the end of the budget, counted from the client's send, to the client's error."""
    with raw_client(proxy) as client:
        for _ in range(samples):
            start = time.perf_counter()
            replies = client.query(timeout(f"{BUDGET_MS}ms") + SLEEP)
            yield time.perf_counter() - start - BUDGET_MS / 1000
            assert_timed_out(replies)


def time_to_free(proxy, samples):
    """From a close until another session gets a lock that the backend holds until it exits."""
    with raw_client(proxy.postgres) as watcher:
        for _ in range(samples):
            with raw_client(proxy) as client:
                pid = client.value("SELECT pg_backend_pid() FROM pg_advisory_lock(1)")
                client.send(wire.query(SLEEP))
                waits = f"SELECT wait_event FROM pg_stat_activity WHERE pid = {pid}"
                while watcher.value(waits) != "PgSleep":
                    time.sleep(0.001)
                watcher.send(wire.query("SELECT pg_advisory_xact_lock(1)"))
                start = time.perf_counter()
            replies = watcher.until()
            yield time.perf_counter() - start
            assert not replies.errors, replies


def report_added(postgres, pooler, proxy, options):
    rows = []
    for link, tls in LINKS.items():
        untagged, tagged = (
            select(tagged=tagged, clients=1, tls=tls, percentiles=True) for tagged in (False, True)
        )
        direct = (postgres, untagged)
        rows += [
            (f"PgBouncer, {link}", (pooler, untagged), direct),
            (f"Proxy, {link}", (proxy, untagged), direct),
            (f"Proxy, {link}, tagged", (proxy, tagged), direct),
        ]
    runs = play_rounds([leg for _, ours, base in rows for leg in (base, ours)], options)

    def added(leg, base, field):
        pairs = zip(runs[leg], runs[base], strict=True)
        return duration(median(getattr(a, field) - getattr(b, field) for a, b in pairs))

    print_table(
        ["One client", "Added p50", "Added p99", "CPU a query", "Direct p50", "Direct p99"],
        [
            [
                name,
                *(added(leg, base, field) for field in ("p50", "p99")),
                duration(middle(runs[leg], "cpu_each")),
                *(duration(middle(runs[base], field)) for field in ("p50", "p99")),
            ]
            for name, leg, base in rows
        ],
    )


def report_rates(pooler, proxy, two_workers, options):
    rows = {}
    for link, tls in LINKS.items():
        workload = select(clients=4, tls=tls, reconnect=True)
        rows[f"New connections, {link}, against PgBouncer"] = (proxy, workload), (pooler, workload)
    tagged = select(tagged=True)
    rows["Tagged select, two workers against one"] = (two_workers, tagged), (proxy, tagged)
    runs = play_rounds([leg for legs in rows.values() for leg in legs], options)
    table = []
    for name, legs in rows.items():
        each = ratios(*(runs[leg] for leg in legs))
        rates = (f"{middle(runs[leg], 'per_second'):,.0f}" for leg in legs)
        table.append([name, *rates, f"{median(each):.2f}", spread(each)])
    print("A new connection logs in by SCRAM and runs one select. PgBouncer reuses its backends.")
    print_table(["Work", "Proxy /s", "Base /s", "Ratio", "Range"], table)


def report_stops(proxy, timer_only, samples):
    table = []
    for name, target_ms, times in (
        ("Deadline to error, SET LOCAL", 5, list(lateness(proxy, samples))),
        ("Deadline to error, timer only", 10, list(lateness(timer_only, samples))),
        ("Disconnect to free backend", 20, list(time_to_free(proxy, samples))),
    ):
        p50, p99 = p50_and_p99(times)
        figures = (f"{each * 1000:.1f} ms" for each in (p50, p99, max(times)))
        table.append([name, *figures, f"{target_ms} ms", verdict(p99 * 1000 <= target_ms)])
    print_table([f"{samples} samples", "p50", "p99", "Longest", "p99 at most", "Result"], table)


def add_options(parser):
    add_round_options(parser, seconds=1)
    parser.add_argument("--samples", type=positive, default=200, help="of each way to stop")


def main(options):
    with Postgres(options.postgres, SETTINGS | {"ssl": "on"}) as postgres:
        cert, key = postgres.folder / "server.crt", postgres.folder / "server.key"
        tls = {"client_tls_cert_file": cert, "client_tls_key_file": key}
        with (
            PgBouncer(postgres, "session", client_tls_sslmode="allow", **tls) as pooler,
            proxy_for(postgres, "--tls-cert", cert, "--tls-key", key) as proxy,
            proxy_for(postgres, "--workers", 2) as two_workers,
            proxy_for(postgres, budget="set_local = false") as timer_only,
        ):
            postgres.run("pgbench", "--initialize")
            print(
                f"{machine(postgres)}\nMedians of {options.rounds} rounds of {options.seconds} s."
                " TLS is on the client's leg only."
            )
            report_added(postgres, pooler, proxy, options)
            report_rates(pooler, proxy, two_workers, options)
            report_stops(proxy, timer_only, max(options.samples, 2))
