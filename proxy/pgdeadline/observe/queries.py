"""The table of queries as plain JSON data that adds up across processes."""

import heapq
from collections import Counter
from collections.abc import Iterable
from operator import add
from typing import TypedDict

from pgdeadline.session.queries import MAX_SENDERS, QueryStats, Sender


class SenderCounts(TypedDict):
    user: str
    database: str
    application: str
    client: str  # its host
    calls: float  # recent ones


class QueryCounts(TypedDict):
    tenant: str
    query: str  # the fingerprint
    text: str  # without its values
    is_data: bool  # so `default` applies to it
    named: bool  # by a policy
    outcomes: list[int]  # in the order of OUTCOMES
    durations: list[int]  # of those that ran, by the bounds of DURATIONS
    seconds: float  # their sum
    recent_seconds: float  # which fade, and take in those that still run
    would_stop: int
    running: int
    most_running: int  # added up over processes, so at least the true figure
    senders: list[SenderCounts]  # the busiest first
    routes: dict[str, float]  # their recent calls


def counts_of(stats: QueryStats, named: bool) -> QueryCounts:
    return QueryCounts(
        tenant=stats.tenant,
        query=stats.fingerprint.id,
        text=stats.fingerprint.text,
        is_data=stats.is_data,
        named=named,
        outcomes=stats.outcomes.copy(),
        durations=stats.durations.counts.copy(),
        seconds=stats.durations.total,
        recent_seconds=stats.recent,
        would_stop=stats.would_stop,
        running=stats.running,
        most_running=stats.most_running,
        senders=_busiest(stats.senders.counts().items()),
        routes=stats.routes.counts(),
    )


def add_running(counts: QueryCounts, seconds: float, sender: Sender, route: str) -> None:
    """A query that has gone bad may have no finished run to show for it."""
    counts["recent_seconds"] += seconds
    counts["senders"] = _busiest([*_pairs(counts), (sender, 1.0)])
    if route and len(counts["routes"]) < 2 * MAX_SENDERS:
        counts["routes"][route] = counts["routes"].get(route, 0.0) + 1


def added(a: QueryCounts, b: QueryCounts) -> QueryCounts:
    """It has the tenant and fingerprint of the first."""
    routes = Counter(a["routes"]) + Counter(b["routes"])
    return QueryCounts(
        tenant=a["tenant"],
        query=a["query"],
        text=a["text"] or b["text"],
        is_data=a["is_data"],
        named=a["named"] or b["named"],
        outcomes=list(map(add, a["outcomes"], b["outcomes"])),
        durations=list(map(add, a["durations"], b["durations"])),
        seconds=a["seconds"] + b["seconds"],
        recent_seconds=a["recent_seconds"] + b["recent_seconds"],
        would_stop=a["would_stop"] + b["would_stop"],
        running=a["running"] + b["running"],
        most_running=a["most_running"] + b["most_running"],
        senders=_busiest([*_pairs(a), *_pairs(b)]),
        routes=dict(routes.most_common(MAX_SENDERS)),
    )


def costliest(queries: list[QueryCounts], count: int) -> list[QueryCounts]:
    """So many by recent time, as many by all time, and those that a policy names."""
    chosen = [
        *heapq.nlargest(count, queries, key=lambda each: each["recent_seconds"]),
        *heapq.nlargest(count, queries, key=lambda each: each["seconds"]),
        *(each for each in queries if each["named"]),
    ]
    return list({id(each): each for each in chosen}.values())


def _pairs(counts: QueryCounts) -> list[tuple[Sender, float]]:
    return [
        (Sender(each["user"], each["database"], each["application"], each["client"]), each["calls"])
        for each in counts["senders"]
    ]


def _busiest(pairs: Iterable[tuple[Sender, float]]) -> list[SenderCounts]:
    calls: dict[Sender, float] = {}
    for sender, count in pairs:
        calls[sender] = calls.get(sender, 0.0) + count
    return [
        SenderCounts(user=user, database=database, application=name, client=host, calls=count)
        for (user, database, name, host), count in heapq.nlargest(
            MAX_SENDERS, calls.items(), key=lambda pair: pair[1]
        )
    ]
