"""Runs the writers, then compares what they were told with what Postgres holds."""

import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.soak.memory import megabytes
from tests.soak.writer import ACKNOWLEDGED, FAILED, SCHEMA, USER, Writer
from tests.support.link import SlowLink
from tests.support.pgbouncer import PgBouncer
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.tls import Pair
from tests.support.wait import wait_until

SETUPS = ("direct", "tls", "slow-link", "pgbouncer")
SETTINGS = {"shared_preload_libraries": ""}
ROUND_TRIP = 0.02
BYSTANDERS = 2
MAX_GROWTH = 4  # MB, from a quarter of the way to the end


@dataclass
class Result:
    major: int
    seconds: float
    timed_writes: int
    writes: Counter  # by shape and what the client was told
    events: Counter
    memory: list  # MB at each quarter of the way, the start included
    violations: list


@contextmanager
def _proxy(setup, postgres, clients):
    """With default settings: the server is healthy, so any lost connection is a fault."""
    with ExitStack() as stack:
        upstream, flags = postgres.url(sslmode="disable"), ()
        if setup == "tls":
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            upstream, flags = postgres.url(sslmode="require"), Pair(folder).flags
        elif setup == "slow-link":
            upstream = stack.enter_context(SlowLink(postgres, ROUND_TRIP)).url(sslmode="require")
        elif setup == "pgbouncer":
            pooler = PgBouncer(postgres, "transaction", clients // 2, auth_type="trust")
            upstream = stack.enter_context(pooler).url(sslmode="disable")
        yield stack.enter_context(Proxy(upstream, *flags))


def soak(version, writes, clients, seed, setup="direct"):
    with Postgres(version, SETTINGS) as postgres, _proxy(setup, postgres, clients) as proxy:
        postgres.sql(SCHEMA)
        writers = [
            Writer(proxy, f"{seed}/{n}", n * 10**9, tls=setup == "tls")
            for n in range(clients + BYSTANDERS)
        ]
        started = time.monotonic()
        memory = _run(proxy, writers[:clients], writers[clients:], writes)
        seconds = time.monotonic() - started
        violations = [violation for writer in writers for violation in writer.violations]
        violations += _left_behind(postgres, pooled=setup == "pgbouncer")
        stored = Counter(number for (number,) in postgres.sql("SELECT number FROM writes"))
    transactions = [transaction for writer in writers for transaction in writer.transactions]
    violations += untruths(transactions, stored)
    if memory[-1] - memory[1] > MAX_GROWTH:
        violations.append(f"the proxy grew from {memory[1]:.1f} MB to {memory[-1]:.1f} MB")
    counts = Counter((each.shape, each.told) for each in transactions for _ in each.numbers)
    events = sum((writer.events for writer in writers), Counter())
    timed = sum(writer.written for writer in writers)
    return Result(postgres.major, seconds, timed, counts, events, memory, violations)


def _run(proxy, writers, bystanders, writes):
    memory, done = [megabytes(proxy)], threading.Event()
    with ThreadPoolExecutor(len(writers) + len(bystanders)) as pool:
        standing = [pool.submit(bystander.stand_by, done) for bystander in bystanders]
        try:
            for quarter in (1, 2, 3, 4):
                share = writes * quarter / 4 / len(writers)
                for job in wait([pool.submit(writer.write, share) for writer in writers]).done:
                    job.result()
                memory.append(megabytes(proxy))
        finally:
            done.set()
        for job in standing:
            job.result()
    for writer in writers + bystanders:
        writer.close()
    return memory


def _left_behind(postgres, pooled):
    def backends():
        sql = "SELECT pid, state, query FROM pg_stat_activity WHERE usename = %s"
        return [row for row in postgres.sql(sql, [USER]) if not (pooled and row[1] == "idle")]

    try:
        wait_until(lambda: not backends(), 5)
    except AssertionError:
        return [f"a backend outlived its client: {backend}" for backend in backends()]
    return []


def untruths(transactions, stored):
    """`stored` counts the rows of each number."""
    for transaction in transactions:
        rows = {stored[number] for number in transaction.numbers}
        allowed = {ACKNOWLEDGED: [{1}], FAILED: [{0}]}.get(transaction.told, [{0}, {1}])
        if rows and rows not in allowed:
            yield f"{transaction} has {[stored[number] for number in transaction.numbers]} rows"
