"""Runs the writers, then compares what they were told with what Postgres holds."""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass

from tests.soak.memory import megabytes
from tests.soak.writer import ACKNOWLEDGED, FAILED, SCHEMA, USER, Writer
from tests.support.postgres import Postgres
from tests.support.proxy import Proxy
from tests.support.wait import wait_until

SETTINGS = {"ssl": "off", "shared_preload_libraries": ""}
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


def soak(version, writes, clients, seed):
    with (
        Postgres(version, SETTINGS) as postgres,
        # A busy machine must not pass for a silent server: here any lost connection is a fault.
        Proxy(postgres.url(sslmode="disable"), "--give-up-after", "10s") as proxy,
    ):
        postgres.sql(SCHEMA)
        writers = [Writer(proxy, f"{seed}/{n}", n * 10**9) for n in range(clients + BYSTANDERS)]
        started = time.monotonic()
        memory = _run(proxy, writers[:clients], writers[clients:], writes)
        seconds = time.monotonic() - started
        violations = [violation for writer in writers for violation in writer.violations]
        violations += _left_behind(postgres)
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


def _left_behind(postgres):
    def backends():
        sql = "SELECT pid, state, query FROM pg_stat_activity WHERE usename = %s"
        return postgres.sql(sql, [USER])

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
