"""What idle connections, a huge result and huge statements cost the proxy."""

import re
import resource
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tests.bench.common import SETTINGS, machine, positive, print_table
from tests.bench.rounds import (
    add_round_options,
    duration,
    play_rounds,
    proxy_for,
    ratios,
    raw_client,
    spread,
    verdict,
)
from tests.bench.workloads import BULK_TAGS, TAGS, cpu_seconds, select
from tests.support import wire
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres

MEGABYTES = (1, 2, 5, 10)
ROW_BYTES = 4000
NO_LOSS = 0.95  # Two like proxies differ by this much.
LINEAR = 1.5  # Time for each MB of the largest statement, over that of the smallest.
VALUES_ROW = "(1234567, 'a name', 'some words that stand for a column of text'),"


def resident(proxy, field="VmRSS"):
    status = Path(f"/proc/{proxy.pid}/status").read_text()
    return int(re.search(rf"{field}:\s*(\d+) kB", status)[1]) * 1024


def idle_rows(postgres, options):
    """A transaction pooler is the upstream, so that the crowd needs no backends of its own."""
    count = options.connections
    with (
        PgBouncer(postgres, "transaction", auth_type="trust", max_client_conn=count + 99) as pooler,
        proxy_for(pooler) as crowded,
        proxy_for(pooler) as empty,
        ExitStack() as clients,
    ):
        before = resident(crowded)
        for _ in range(count):
            clients.enter_context(raw_client(crowded)).run(f"SELECT 1{TAGS}")
        size = (resident(crowded) - before) / count / 1000
        legs = [(proxy, select(tagged=True)) for proxy in (crowded, empty)]
        each = ratios(*play_rounds(legs, options).values())
    return [
        [
            f"An idle connection, of {count:,}",
            f"{size:.1f} kB",
            "at most 15 kB",
            verdict(size <= 15),
        ],
        [
            "Throughput with them, against without",
            f"{median(each):.2f} ({spread(each)})",
            f"at least {NO_LOSS}",
            verdict(median(each) >= NO_LOSS),
        ],
    ]


def result_row(postgres, megabytes):
    rows = megabytes * 10**6 // ROW_BYTES
    sql = f"SELECT repeat('x', {ROW_BYTES}) FROM generate_series(1, {rows}){BULK_TAGS}"
    with proxy_for(postgres) as proxy, raw_client(proxy) as client:
        before = resident(proxy)
        client.send(wire.query(sql))
        while (kind := client.read().kind) != "Z":
            rows -= kind == "D"
        assert rows == 0, f"{rows} rows never came"
        added = (resident(proxy, "VmHWM") - before) / 1e6
    name = f"Peak added by a result of {megabytes:,} MB"
    return [name, f"{added:.1f} MB", "at most 10 MB", verdict(added <= 10)]


def literal(size):
    return f"SELECT length('{'x' * size}')"


def values(size):
    return f"SELECT count(*) FROM (VALUES {(VALUES_ROW * (size // len(VALUES_ROW)))[:-1]}) v"


def send_beside_another(server, sql):
    """The statement's time, the server's CPU, and another client's longest round trip."""
    message, done = wire.query(sql + BULK_TAGS), threading.Event()

    def ping():
        longest = 0
        while not done.wait(0.001):
            start = time.perf_counter()
            other.run("SELECT 1")
            longest = max(longest, time.perf_counter() - start)
        return longest

    with raw_client(server) as client, raw_client(server) as other, ThreadPoolExecutor() as pool:
        longest = pool.submit(ping)
        cpu, start = cpu_seconds(server), time.perf_counter()
        try:
            replies = client.ask(message)
        finally:
            done.set()
        assert not replies.errors, replies
        return time.perf_counter() - start, cpu_seconds(server) - cpu, longest.result()


def report_statements(postgres, rounds):
    """Prints each size, and returns the rows for the targets."""
    table, targets = [], []
    with proxy_for(postgres) as proxy:
        for name, build in (("one literal", literal), ("a VALUES list", values)):
            costs, delays = [], []
            for size in MEGABYTES:
                sql = build(size * 10**6)
                direct, _, direct_delay = send_beside_another(postgres, sql)
                runs = [send_beside_another(proxy, sql) for _ in range(rounds)]
                times, cpus, waits = zip(*runs, strict=True)
                costs.append(median(times) / size)
                delays.append(max(waits))
                figures = (median(times), direct, median(cpus), max(waits), direct_delay)
                table.append([f"{size} MB, {name}", *map(duration, figures)])
            growth, delay = costs[-1] / costs[0], max(delays)
            targets += [
                [
                    f"Time for each MB, 10 MB over 1 MB, {name}",
                    f"{growth:.2f}",
                    f"at most {LINEAR}",
                    verdict(growth <= LINEAR),
                ],
                [
                    f"Longest delay to another client, {name}",
                    duration(delay),
                    "at most 20 ms",
                    verdict(delay <= 0.02),
                ],
            ]
    print_table(
        ["Tagged SQL", "Time", "Direct", "Proxy CPU", "Another's longest wait", "Direct"], table
    )
    return targets


def add_options(parser):
    add_round_options(parser)
    parser.add_argument("--connections", type=positive, default=5000, help="that sit idle")
    parser.add_argument("--result", type=positive, default=1000, help="its size in MB")


def main(options):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with Postgres(options.postgres, SETTINGS) as postgres:
        postgres.run("pgbench", "--initialize")
        print(f"{machine(postgres)}\nMedians of {options.rounds} rounds.")
        rows = [*idle_rows(postgres, options), result_row(postgres, options.result)]
        rows += report_statements(postgres, options.rounds)
    print_table(["Measure", "Figure", "Target", "Result"], rows)
