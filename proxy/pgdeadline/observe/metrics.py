"""A snapshot in Prometheus's text format.

The lines are made one route at a time, so that a large scrape can pause for traffic.
"""

from collections.abc import Iterator
from itertools import accumulate
from operator import add
from typing import Final

from pgdeadline.observe.snapshot import COUNTERS, STATES, Buckets, RouteCounts, Snapshot, paced
from pgdeadline.session.tally import DURATIONS, OUTCOMES, OVERRUNS, SHARES, WAITS

# Each name follows `pgdeadline_`. Labels: tenant and route, and outcome on the first.
BY_ROUTE: Final = {
    "statements_total": ("counter", "Statements by how they ended."),
    "would_stop_total": ("counter", "Statements and transactions that enforcing would have ended."),
    "tagged_statements_total": ("counter", "Statements that carried a tag."),
    "untagged_statements_total": ("counter", "Statements that carried no tag."),
    "statement_duration_seconds": ("histogram", "How long statements took."),
    "budget_used_ratio": ("histogram", "The share of their budget that successes used."),
}
BY_TENANT: Final = {
    "slots": ("gauge", "The tenant's concurrency."),
    "slots_in_use": ("gauge", "Statements and open transactions that hold a slot."),
    "queue_waiting": ("gauge", "Statements that wait for a slot."),
    "queue_wait_seconds": ("histogram", "How long statements waited for a slot or a refusal."),
}
# Labels: tenant and state on the first, none on the rest. So too each of COUNTERS, as <name>_total.
OVERALL: Final = {
    "connections": ("gauge", "Logged-in sessions."),
    "overrun_seconds": ("histogram", "How far past its deadline work stopped."),
    "event_loop_lag_seconds": ("histogram", "How late the proxy's timers fire."),
    "policies_stale": ("gauge", "1 while a failed load keeps older policies in force."),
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

_Bounds = list[tuple[str, int]]  # the `le` label, and its place among the counts


def _bounds(counted: list[float], exported: tuple[float, ...] = ()) -> _Bounds:
    finite = [(f'le="{bound}"', counted.index(bound)) for bound in exported or counted]
    return [*finite, ('le="+Inf"', len(counted))]


_DURATIONS: Final = _bounds(DURATIONS, EXPORTED_DURATIONS)
_SHARES: Final = _bounds(SHARES)
_OVERRUNS: Final = _bounds(OVERRUNS)
_WAITS: Final = _bounds(WAITS)


async def render(snapshot: Snapshot) -> bytes:
    return b"".join([text.encode() async for text in paced(_families(snapshot))])


def _families(snapshot: Snapshot) -> Iterator[str]:
    for family, about in BY_ROUTE.items():
        yield _head(f"pgdeadline_{family}", *about)
        for counts in snapshot["routes"]:
            yield _route_lines(family, counts)
    for family, about in BY_TENANT.items():
        yield _head(f"pgdeadline_{family}", *about)
        yield from _tenant_lines(family, snapshot)
    for family, about in OVERALL.items():
        name = f"pgdeadline_{family}"
        yield _head(name, *about)
        if family == "connections":
            for tenant, states in snapshot["connections"].items():
                for state in STATES:
                    yield f'{name}{{tenant={_quote(tenant)},state="{state}"}} {states[state]}\n'
        elif family == "policies_stale":
            yield f"{name} {snapshot['policies_stale']}\n"
        else:
            buckets = snapshot["overrun"] if family == "overrun_seconds" else snapshot["loop_lag"]
            yield _histogram(name, "", buckets, _OVERRUNS)
    for field, meaning in COUNTERS.items():
        name = f"pgdeadline_{field}_total"
        yield f"{_head(name, 'counter', meaning)}{name} {snapshot['counters'][field]}\n"
    for name, about in PROCESS.items():
        if name in snapshot["process"]:
            yield f"{_head(name, *about)}{name} {snapshot['process'][name]}\n"


def _tenant_lines(family: str, snapshot: Snapshot) -> Iterator[str]:
    name, gates = f"pgdeadline_{family}", snapshot["gates"]
    if family == "queue_wait_seconds":
        for tenant, buckets in snapshot["queue_waits"].items():
            yield _histogram(name, f"tenant={_quote(tenant)}", buckets, _WAITS)
    elif family == "queue_waiting":
        for tenant in snapshot["connections"] | gates:
            waiting = gates[tenant]["waiting"] if tenant in gates else 0
            yield f"{name}{{tenant={_quote(tenant)}}} {waiting}\n"
    else:
        for tenant, gate in gates.items():
            slots = gate["concurrency"] if family == "slots" else gate["in_use"]
            yield f"{name}{{tenant={_quote(tenant)}}} {slots}\n"


def _route_lines(family: str, counts: RouteCounts) -> str:
    name = f"pgdeadline_{family}"
    labels = f"tenant={_quote(counts['tenant'])},route={_quote(counts['route'])}"
    match family:
        case "statements_total":
            # Zeros too: rate() misses the first timeout of a series that starts at 1.
            pairs = zip(OUTCOMES, counts["outcomes"], strict=True)
            return "".join(f'{name}{{{labels},outcome="{how}"}} {n}\n' for how, n in pairs)
        case "statement_duration_seconds":
            data, others = counts["data"], counts["others"]
            both = list(map(add, data["counts"], others["counts"]))
            buckets = Buckets(counts=both, total=data["total"] + others["total"])
            return _histogram(name, labels, buckets, _DURATIONS)
        case "budget_used_ratio":
            return _histogram(name, labels, counts["budget_used"], _SHARES)
        case "would_stop_total":
            value = counts["would_stop"]
        case "tagged_statements_total":
            value = counts["tagged"]
        case _:
            value = sum(counts["outcomes"]) - counts["tagged"]
    return f"{name}{{{labels}}} {value}\n"


def _histogram(name: str, labels: str, buckets: Buckets, bounds: _Bounds) -> str:
    below = list(accumulate(buckets["counts"]))
    ahead, alone = (f"{labels},", f"{{{labels}}}") if labels else ("", "")
    lines = "".join([f"{name}_bucket{{{ahead}{le}}} {below[place]}\n" for le, place in bounds])
    return f"{lines}{name}_sum{alone} {buckets['total']}\n{name}_count{alone} {below[-1]}\n"


def _head(name: str, kind: str, meaning: str) -> str:
    return f"# HELP {name} {meaning}\n# TYPE {name} {kind}\n"


def _quote(label: str) -> str:
    # One name with a lone surrogate would otherwise fail every scrape from then on.
    label = label.encode(errors="backslashreplace").decode()
    return '"' + label.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n") + '"'
