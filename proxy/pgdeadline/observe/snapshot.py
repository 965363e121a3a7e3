"""What one process has counted and is doing, as plain JSON data that adds up across processes."""

import asyncio
import json
import time
from bisect import bisect_left
from collections.abc import AsyncIterator, Iterable, Sequence
from itertools import accumulate
from typing import Any, Final, TypedDict, TypeVar, cast

from pgdeadline.observe.locks import BackendRow
from pgdeadline.observe.queries import QueryCounts, added
from pgdeadline.observe.restraints import (
    EndedRow,
    ProtectCounts,
    RestraintRow,
    ended_once,
    ended_rows,
    no_counts,
    protect_counts,
    restraint_rows,
)
from pgdeadline.observe.sessions import SessionRow
from pgdeadline.session.histogram import Histogram
from pgdeadline.session.tally import Load, Series, Tally

# These fields of Tally only grow.
COUNTERS: Final = {
    "bad_tags": "Tags that were dropped because their value could not be read.",
    "lock_budgets_skipped": "Statements whose lock budget could not be set in the server.",
    "lock_retries": "Attempts of DDL that got no lock, and were followed by another.",
    "transactions_rolled_back": "Idle transactions that the proxy rolled back.",
    "cancels_sent": "Cancels that the proxy sent. A timeout that Postgres enforces needs none.",
    "cancels_effective": "Statements that ended because of a cancel request from the proxy.",
    "cancels_failed": "Cancel requests that were not delivered or never answered.",
    "give_ups": "Connections that were dropped because work did not stop within give_up_after.",
    "policy_loads": "Times that the policy folder was loaded.",
    "policy_load_failures": "Times that the policy folder could not be loaded.",
}
STATES: Final = ("active", "idle", "idle_in_transaction", "queued")
PARTS: Final = ("queries", "sessions", "blockers")  # these are empty unless they are asked for
MAX_RUNNING: Final = 100  # the longest-running statements are listed; the rest are only counted
_SLICE: Final = 0.001  # seconds of work between two turns of the event loop

T = TypeVar("T")


class Buckets(TypedDict):
    counts: list[int]  # as in Histogram
    total: float


class RouteCounts(TypedDict):
    tenant: str
    route: str
    outcomes: list[int]  # in the order of OUTCOMES
    data: Buckets
    others: Buckets
    budget_used: Buckets
    tagged: int
    would_stop: int


class GateCounts(TypedDict):
    concurrency: int
    in_use: int
    waiting: int


class Running(TypedDict):
    tenant: str
    route: str
    query: str
    backend_pid: int | None  # None behind a pooler, which makes one up
    elapsed: float
    left: float | None  # None without a budget
    enforced: bool
    statement: str  # without its literals


class Concurrency(TypedDict):
    """How many were inside Postgres as one came in. Added up over processes, so at least that."""

    p99: int
    peak: int


class Ban(TypedDict):
    """What `pgdeadline cancel --for` keeps out."""

    query: str | None
    route: str | None
    tenant: str | None
    session: str | None
    left: float


class Cancelled(TypedDict):
    """The answer to `pgdeadline cancel`, in sessions."""

    stopped: int
    pipelined: int  # left, since a cancel could end another statement that is behind it


class Snapshot(TypedDict):
    time: float  # Unix time
    counters: dict[str, int]
    logins: dict[str, int]  # by outcome
    unreachable: str  # why the last login reached no server, or empty if it did
    last_login: float  # Unix time
    policies_stale: int
    overrun: Buckets
    loop_lag: Buckets
    process: dict[str, float]  # by metric name
    connections: dict[str, dict[str, int]]  # by tenant, then state
    gates: dict[str, GateCounts]  # by tenant
    queue_waits: dict[str, Buckets]  # by tenant
    routes: list[RouteCounts]
    running: list[Running]
    concurrency: dict[str, Concurrency]  # by tenant
    would_queue: dict[str, int]  # by tenant
    blocked: dict[str, float]  # by tenant: the seconds of its waits for locks
    stuck_workers: int  # they did not answer, so their last figures stand in
    pooled: int  # sessions behind a pooler, whose backends the monitor cannot tell
    protect: ProtectCounts
    restraints: list[RestraintRow]  # those of each process
    ended_restraints: list[EndedRow]  # the last few, the newest first
    bans: list[Ban]
    queries: list[QueryCounts]
    unlisted_seconds: float  # the `recent_seconds` of queries that have left the table
    sessions: list[SessionRow]
    blockers: list[BackendRow]
    monitor_problem: str  # why `blockers` may not be all there are


_LISTS: Final = (
    "routes",
    "running",
    "restraints",
    "ended_restraints",
    "bans",
    "queries",
    "sessions",
    "blockers",
)


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """Iterates with pauses for the event loop. A thread would hold the GIL for 5 ms at a time."""
    until = time.monotonic() + _SLICE
    for item in items:
        yield item
        if time.monotonic() > until:
            await asyncio.sleep(0)
            until = time.monotonic() + _SLICE


async def snapshot_of(tally: Tally) -> Snapshot:
    """The counts alone. The caller adds the process, its connections and what they run."""
    every = (series for routes in list(tally.tenants.values()) for series in list(routes.values()))
    protector = tally.protector
    return Snapshot(
        time=time.time(),
        counters={name: getattr(tally, name) for name in COUNTERS},
        logins=tally.logins.copy(),
        unreachable=tally.unreachable,
        last_login=tally.last_login,
        policies_stale=tally.policies_stale,
        overrun=_buckets(tally.overrun),
        loop_lag=_buckets(tally.loop_lag),
        process={},
        connections={},
        gates={
            name: GateCounts(
                concurrency=gate.concurrency, in_use=gate.in_use, waiting=gate.waiting()
            )
            async for name, gate in paced(list(tally.gates.items()))
        },
        queue_waits={
            name: _buckets(waits) async for name, waits in paced(list(tally.queue_waits.items()))
        },
        routes=[_route_counts(series) async for series in paced(every)],
        running=[],
        concurrency={
            name: _concurrency(load) async for name, load in paced(list(tally.loads.items()))
        },
        would_queue=tally.would_queue.copy(),
        blocked=tally.blocked.copy(),
        stuck_workers=0,
        pooled=0,
        protect=no_counts() if protector is None else protect_counts(protector),
        restraints=[] if protector is None else restraint_rows(protector, time.monotonic()),
        ended_restraints=(
            [] if protector is None else ended_rows(protector, time.monotonic(), time.time())
        ),
        bans=[],
        queries=[],
        unlisted_seconds=tally.queries.recent_of_dropped,
        sessions=[],
        blockers=[],
        monitor_problem="",
    )


async def merge(snapshots: Sequence[Snapshot]) -> Snapshot:
    """Adds up the snapshots of processes, without changing them. It drops bans and blockers."""
    routes: dict[tuple[str, str], RouteCounts] = {}
    async for counts in paced(counts for each in snapshots for counts in each["routes"]):
        key = (counts["tenant"], counts["route"])
        routes[key] = _add(routes[key], counts) if key in routes else counts
    queries: dict[tuple[str, str], QueryCounts] = {}
    async for query in paced(query for each in snapshots for query in each["queries"]):
        key = (query["tenant"], query["query"])
        queries[key] = added(queries[key], query) if key in queries else query
    merged: dict[str, Any] = {}
    for each in snapshots:
        merged = _add(merged, {**each, **{name: [] for name in _LISTS}})
    running = (statement for each in snapshots for statement in each["running"])
    merged.update(
        time=max(each["time"] for each in snapshots),
        policies_stale=max(each["policies_stale"] for each in snapshots),
        unreachable=max(snapshots, key=lambda each: each["last_login"])["unreachable"],
        last_login=max(each["last_login"] for each in snapshots),
        routes=list(routes.values()),
        queries=list(queries.values()),
        restraints=[row for each in snapshots for row in each["restraints"]],
        ended_restraints=ended_once(row for each in snapshots for row in each["ended_restraints"]),
        sessions=[row for each in snapshots for row in each["sessions"]],
        running=sorted(running, key=lambda statement: -statement["elapsed"])[:MAX_RUNNING],
    )
    start = "process_start_time_seconds"
    if starts := [each["process"][start] for each in snapshots if start in each["process"]]:
        merged["process"] = {**merged["process"], start: min(starts)}
    return cast(Snapshot, merged)


async def to_json(snapshot: Snapshot) -> bytes:
    values = cast(dict[str, Any], snapshot)
    text = json.dumps({key: value for key, value in values.items() if key not in _LISTS})[:-1]
    for name in _LISTS:
        items = [json.dumps(each, separators=(",", ":")) async for each in paced(values[name])]
        text += f', "{name}": [{",".join(items)}]'
    return f"{text}}}\n".encode()


def _concurrency(load: Load) -> Concurrency:
    below = list(accumulate(load.arrivals))
    return Concurrency(p99=bisect_left(below, below[-1] * 0.99), peak=len(below) - 1)


def _add(a: Any, b: Any) -> Any:
    if isinstance(a, dict):
        return a | {key: _add(a[key], value) if key in a else value for key, value in b.items()}
    if isinstance(a, list):
        return [x + y for x, y in zip(a, b, strict=True)]
    return a if isinstance(a, str) else a + b


def _buckets(histogram: Histogram) -> Buckets:
    return Buckets(counts=histogram.counts.copy(), total=histogram.total)


def _route_counts(series: Series) -> RouteCounts:
    return RouteCounts(
        tenant=series.tenant,
        route=series.route,
        outcomes=series.outcomes.copy(),
        data=_buckets(series.data),
        others=_buckets(series.others),
        budget_used=_buckets(series.budget_used),
        tagged=series.tagged,
        would_stop=series.would_stop,
    )
