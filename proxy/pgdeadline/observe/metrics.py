"""A snapshot as prometheus-client's metric families, and their exposition.

The library writes all that a collector gives it in one call, which for thousands of routes would
hold up traffic. So `render` gives it a few routes at a time, and pauses in between.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
from operator import add
from typing import Final, NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from pgdeadline.observe.queries import QueryCounts, costliest
from pgdeadline.observe.restraints import ProtectCounts
from pgdeadline.observe.snapshot import COUNTERS, STATES, Buckets, RouteCounts, Snapshot, paced
from pgdeadline.session.histogram import DURATIONS
from pgdeadline.session.outcomes import OUTCOMES, STOPS
from pgdeadline.session.tally import OVERRUNS, SHARES, WAITS

# Each name follows `pgdeadline_`. Labels: tenant and route, and outcome on the first.
BY_ROUTE: Final = {
    "statements_total": (
        "counter",
        "Statements by how they ended. Expired and shed ones never ran. "
        "The route is empty if there is none, and other if the tenant has too many.",
    ),
    "would_stop_total": (
        "counter",
        "In observe mode, statements and idle transactions that enforcing would have ended, "
        "also for a deny or a client that left. They keep their real outcome.",
    ),
    "tagged_statements_total": ("counter", "Statements that carried a tag."),
    "untagged_statements_total": ("counter", "Statements that carried no tag."),
    "statement_duration_seconds": ("histogram", "How long statements took."),
    "budget_used_ratio": (
        "histogram",
        "The share of its budget that each successful statement used, also in observe mode.",
    ),
}
BY_TENANT: Final = {
    "slots": (
        "gauge",
        "The tenant's concurrency, as its latest transaction found it. "
        "There is no series until one has asked for a slot.",
    ),
    "slots_in_use": ("gauge", "Statements and open transactions that hold a slot."),
    "queue_waiting": ("gauge", "Statements that wait for a slot."),
    "queue_wait_seconds": ("histogram", "How long statements waited for a slot or a refusal."),
    "would_queue_total": (
        "counter",
        "In observe mode, work that found every slot of its tenant, route or query taken.",
    ),
    "blocked_seconds_total": (
        "counter",
        "Time that the tenant's statements were seen to wait for locks. "
        "It needs the monitor setting, and misses waits under about 100 ms.",
    ),
}
# Labels: tenant and query.
BY_QUERY: Final = {
    "query_calls_total": (
        "counter",
        "Statements by fingerprint, for the ten queries that took the most time lately, the ten "
        "that took the most since the start, and those that a policy names. "
        "A cheap query may be forgotten, and then starts again from zero.",
    ),
    "query_stopped_total": (
        "counter",
        "Statements of a query with any outcome but ok, error and client_cancel.",
    ),
    "query_seconds_total": ("counter", "Time that a query ran for, added as each run ends."),
}
COSTLIEST: Final = 10
# Each of COUNTERS is added as <name>_total.
OVERALL: Final = {
    "connections": (
        "gauge",
        "Logged-in sessions that are active, idle, idle_in_transaction or queued.",
    ),
    "logins_total": (
        "counter",
        "Logins that were ok, failed (the upstream turned them down), were refused (the proxy did) "
        "or found the upstream unreachable, starting or stopping. Clients that leave when asked "
        "for a password, or within a second, are not counted.",
    ),
    "overrun_seconds": ("histogram", "How far past its deadline work stopped."),
    "event_loop_lag_seconds": (
        "histogram",
        "How late the proxy's timers fire, sampled every 50 ms.",
    ),
    "policies_stale": ("gauge", "1 while a failed load keeps older policies in force."),
}
_OVERALL_LABELS: Final = {"connections": ("tenant", "state"), "logins_total": ("outcome",)}
# They have series only with `protect`.
PROTECT: Final = {
    "protect_restraints_active": (
        "gauge",
        "What protect holds back now, counted in each worker. The kind is query, row, ddl or "
        "overload. The mode is enforce, or observe for what it would have done.",
    ),
    "protect_restraints_total": (
        "counter",
        "Times that protect began to hold something back, even if it ended between two scrapes.",
    ),
    "protect_actions_total": ("counter", "Statements that protect refused, stopped or delayed."),
    "protect_overload_limit": ("gauge", "How many may run at once in an overload, or else 0."),
}
_PROTECT_LABELS: Final = {
    "protect_actions_total": ("mode", "kind", "action"),
    "protect_overload_limit": ("mode",),
}
PROCESS: Final = {
    "process_cpu_seconds_total": ("counter", "User and system CPU time."),
    "process_resident_memory_bytes": ("gauge", "Resident memory."),
    "process_open_fds": ("gauge", "Open file descriptors."),
    "process_max_fds": ("gauge", "The limit on open file descriptors."),
    "process_start_time_seconds": ("gauge", "When the proxy started, in Unix time."),
}
# A subset of DURATIONS: each bound costs Prometheus one series for every route.
EXPORTED_DURATIONS: Final = (
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 300.0,
)  # fmt: skip

_SERIES_IN_A_SLICE: Final = 32

_Bounds = list[tuple[str, int]]  # the `le` label, and its index among the counts


def _bounds(counted: list[float], exported: tuple[float, ...] = ()) -> _Bounds:
    finite = [(str(bound), counted.index(bound)) for bound in exported or counted]
    return [*finite, ("+Inf", len(counted))]


_DURATIONS: Final = _bounds(DURATIONS, EXPORTED_DURATIONS)
_SHARES: Final = _bounds(SHARES)
_OVERRUNS: Final = _bounds(OVERRUNS)
_WAITS: Final = _bounds(WAITS)


class _Histogram(NamedTuple):
    buckets: Buckets
    bounds: _Bounds


_Row = tuple[tuple[str, ...], float | _Histogram]  # the values of the labels, and what they have


class _Family(NamedTuple):
    name: str
    kind: str
    meaning: str
    labels: tuple[str, ...]
    rows: Iterable[_Row]


class _Slice(Collector):
    """Collects some of the rows of one family."""

    def __init__(self, family: _Family, rows: list[_Row]) -> None:
        self._family = family
        self._rows = rows

    def collect(self) -> Iterator[Metric]:
        name, kind, meaning, labels, _ = self._family
        if kind == "histogram":
            histogram = HistogramMetricFamily(name, meaning, labels=labels)
            for values, row in self._rows:
                assert isinstance(row, _Histogram)
                below = list(accumulate(row.buckets["counts"]))
                buckets = [(le, below[index]) for le, index in row.bounds]
                histogram.add_metric(_encodable(values), buckets, row.buckets["total"])
            yield histogram
        else:
            make = CounterMetricFamily if kind == "counter" else GaugeMetricFamily
            metric = make(name, meaning, labels=labels)
            for values, row in self._rows:
                assert not isinstance(row, _Histogram)
                metric.add_metric(_encodable(values), row)
            yield metric


async def render(snapshot: Snapshot) -> bytes:
    texts = (text for family in _families(snapshot) for text in _exposition(family))
    return b"".join([text async for text in paced(texts)])


def _exposition(family: _Family) -> Iterator[bytes]:
    # The library starts each slice with the HELP and TYPE lines, and Prometheus takes them once.
    head = generate_latest(_Slice(family, []))
    yield head
    rows = iter(family.rows)
    size = 1 if family.kind == "histogram" else _SERIES_IN_A_SLICE
    while some := list(islice(rows, size)):
        yield generate_latest(_Slice(family, some)).removeprefix(head)


def _families(snapshot: Snapshot) -> Iterator[_Family]:
    labels: tuple[str, ...]
    for name, about in BY_ROUTE.items():
        labels = ("tenant", "route", *(["outcome"] if name == "statements_total" else []))
        yield _Family(f"pgdeadline_{name}", *about, labels, _route_rows(name, snapshot["routes"]))
    for name, about in BY_TENANT.items():
        yield _Family(f"pgdeadline_{name}", *about, ("tenant",), _tenant_rows(name, snapshot))
    queries = costliest(snapshot["queries"], COSTLIEST)
    for name, about in BY_QUERY.items():
        yield _Family(f"pgdeadline_{name}", *about, ("tenant", "query"), _query_rows(name, queries))
    for name, about in OVERALL.items():
        labels = _OVERALL_LABELS.get(name, ())
        yield _Family(f"pgdeadline_{name}", *about, labels, _overall_rows(name, snapshot))
    for name, about in PROTECT.items():
        labels = _PROTECT_LABELS.get(name, ("mode", "kind"))
        yield _Family(
            f"pgdeadline_{name}", *about, labels, _protect_rows(name, snapshot["protect"])
        )
    for name, meaning in COUNTERS.items():
        count = snapshot["counters"][name]
        yield _Family(f"pgdeadline_{name}_total", "counter", meaning, (), [((), count)])
    for name, about in PROCESS.items():
        if name in snapshot["process"]:
            yield _Family(name, *about, (), [((), snapshot["process"][name])])


def _route_rows(name: str, routes: list[RouteCounts]) -> Iterator[_Row]:
    for counts in routes:
        labels = (counts["tenant"], counts["route"])
        match name:
            case "statements_total":
                # Zeros too: rate() misses the first timeout of a series that starts at 1.
                for outcome, count in zip(OUTCOMES, counts["outcomes"], strict=True):
                    yield (*labels, outcome), count
            case "statement_duration_seconds":
                data, others = counts["data"], counts["others"]
                both = list(map(add, data["counts"], others["counts"]))
                buckets = Buckets(counts=both, total=data["total"] + others["total"])
                yield labels, _Histogram(buckets, _DURATIONS)
            case "budget_used_ratio":
                yield labels, _Histogram(counts["budget_used"], _SHARES)
            case "would_stop_total":
                yield labels, counts["would_stop"]
            case "tagged_statements_total":
                yield labels, counts["tagged"]
            case _:
                yield labels, sum(counts["outcomes"]) - counts["tagged"]


def _query_rows(name: str, queries: list[QueryCounts]) -> Iterator[_Row]:
    for counts in queries:
        labels, outcomes = (counts["tenant"], counts["query"]), counts["outcomes"]
        if name == "query_calls_total":
            yield labels, sum(outcomes)
        elif name == "query_stopped_total":
            yield labels, sum(outcomes[outcome] for outcome in STOPS)
        else:
            yield labels, counts["seconds"]


def _tenant_rows(name: str, snapshot: Snapshot) -> Iterator[_Row]:
    gates = snapshot["gates"]
    if name == "queue_wait_seconds":
        for tenant, buckets in snapshot["queue_waits"].items():
            yield (tenant,), _Histogram(buckets, _WAITS)
    elif name.endswith("_total"):
        totals = snapshot["would_queue"] if name == "would_queue_total" else snapshot["blocked"]
        for tenant in dict.fromkeys([*snapshot["connections"], *totals]):
            yield (tenant,), totals.get(tenant, 0)
    elif name == "queue_waiting":
        for tenant in snapshot["connections"] | gates:
            yield (tenant,), gates[tenant]["waiting"] if tenant in gates else 0
    else:
        for tenant, gate in gates.items():
            yield (tenant,), gate["concurrency"] if name == "slots" else gate["in_use"]


def _overall_rows(name: str, snapshot: Snapshot) -> Iterator[_Row]:
    if name == "connections":
        for tenant, states in snapshot["connections"].items():
            for state in STATES:
                yield (tenant, state), states[state]
    elif name == "logins_total":
        for outcome, count in snapshot["logins"].items():
            yield (outcome,), count
    elif name == "policies_stale":
        yield (), snapshot["policies_stale"]
    else:
        buckets = snapshot["overrun"] if name == "overrun_seconds" else snapshot["loop_lag"]
        yield (), _Histogram(buckets, _OVERRUNS)


def _protect_rows(name: str, counts: ProtectCounts) -> Iterator[_Row]:
    if name == "protect_overload_limit":
        for mode, limit in counts["overload_limit"].items():
            yield (mode,), limit
    elif name == "protect_actions_total":
        for mode, kinds in counts["actions"].items():
            for kind, actions in kinds.items():
                for action, count in actions.items():
                    yield (mode, kind, action), count
    else:
        modes = counts["begun"] if name == "protect_restraints_total" else counts["active"]
        for mode, by_kind in modes.items():
            for kind, count in by_kind.items():
                yield (mode, kind), count


def _encodable(labels: tuple[str, ...]) -> list[str]:
    # One name with a lone surrogate would otherwise fail every scrape from then on.
    return [label.encode(errors="backslashreplace").decode() for label in labels]
