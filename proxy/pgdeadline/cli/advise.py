"""`pgdeadline advise`: budgets for a tenant's queries and routes, from what proxies have seen."""

import glob
import sys
from collections.abc import Iterable, Iterator
from math import inf
from typing import Final

from pgdeadline.cli import sizing
from pgdeadline.cli.errors import CommandError, closest
from pgdeadline.cli.status_client import Bounds, Replicas, duration_at, stuck_workers
from pgdeadline.observe.logs import printable
from pgdeadline.observe.queries import QueryCounts
from pgdeadline.observe.snapshot import RouteCounts, Snapshot
from pgdeadline.policy.reading import MAX_FILE_BYTES
from pgdeadline.session import outcomes, tally
from pgdeadline.session.histogram import DURATIONS
from pgdeadline.sql.fingerprint import stands_for_any
from pgdeadline.sql.shorten import shorten

# A quarter of the largest tenant file is left for the comments, and for what it holds already.
_QUERY_BYTES: Final = MAX_FILE_BYTES // 2
_ROUTE_BYTES: Final = MAX_FILE_BYTES // 4
_MAX_LISTED: Final = 10  # of the queries that get no budget, and as many routes
_SQL_WIDTH: Final = 160
_UNBOUNDED: Final = Bounds()


def advise(replicas: Replicas, tenant: str, percentile: float) -> int:
    gathered = replicas.gather("queries")
    for address, why in gathered.silent.items():
        print(printable(f"pgdeadline: the advice leaves out {address}: {why}"), file=sys.stderr)
    for who in stuck_workers(gathered.each):
        print(printable(f"pgdeadline: {who}, so the advice uses older figures"), file=sys.stderr)
    bounds = replicas.bounds(tenant)
    text = advice(gathered.total, tenant, percentile, map(str, gathered.silent), bounds)
    sys.stdout.buffer.write(text.encode())  # TOML is UTF-8, whatever the locale
    return 0


def advice(
    snapshot: Snapshot,
    tenant: str,
    percentile: float,
    silent: Iterable[str] = (),
    bounds: Bounds = _UNBOUNDED,
) -> str:
    """TOML to append to the tenant's file. `silent` names the replicas that did not answer."""
    routes = [each for each in snapshot["routes"] if each["tenant"] == tenant]
    if not routes:
        raise _unknown_tenant(snapshot, tenant)
    queries = [each for each in snapshot["queries"] if each["tenant"] == tenant and each["is_data"]]
    ordinary = sizing.ordinary(routes, queries, percentile)
    head = _comment(
        f"Budgets for tenant {_quote(tenant)}, from its data statements since the proxy started.",
        f"Each is {sizing.HEADROOM} times the p{percentile:g}, rounded up, "
        f"and at least {_duration(sizing.MIN_BUDGET)}.",
        "Add them to the tenant's file, which keeps its own mode and [match].",
        *(f"{address} did not answer, so its traffic is left out." for address in silent),
    )
    paragraphs = [
        head,
        *_for_queries(queries, percentile, bounds),
        *_for_routes(routes, ordinary, percentile, bounds),
        _for_tenant(ordinary, bounds),
        _concurrency(snapshot, tenant),
    ]
    # The first newline ends the last line of a file that lacks its own.
    return "".join(f"\n{paragraph}" for paragraph in paragraphs if paragraph)


def _unknown_tenant(snapshot: Snapshot, tenant: str) -> CommandError:
    seen = sorted({counts["tenant"] for counts in snapshot["routes"]})
    fix = "send it some traffic first"
    if meant := closest(tenant, seen):
        fix = f"did you mean {meant}?"
    elif seen:
        fix = f"it has seen {', '.join(seen[:10])}{' and more' if seen[10:] else ''}"
    return CommandError(f'the proxy has seen no statement of tenant "{tenant}": {fix}', status=1)


def _for_queries(queries: list[QueryCounts], percentile: float, bounds: Bounds) -> Iterator[str]:
    tables, left_out = [], []
    for query in sorted(queries, key=lambda each: -each["seconds"]):
        durations, ends = query["durations"], query["outcomes"]
        sql = shorten(query["text"], _SQL_WIDTH)
        budget = _above_floor(sizing.query_budget(query, percentile), bounds)
        if budget < bounds.ceiling:
            about = _comment(sql, *_grounds(durations, ends, percentile, budget))
            if query["named"]:
                about += _comment("A policy has a table for this query already: merge the two.")
            tables.append(f'[queries."{query["query"]}"]\n{about}max = "{_duration(budget)}"\n')
        elif any(durations):
            why = _no_grounds(durations, ends, percentile)
            if stands_for_any(query["text"]):
                why = "Different work shares this fingerprint."
            elif budget < inf:
                why = _over_ceiling(budget, bounds)
            left_out.append((sizing.slowest(durations), f"{query['query']}  {sql}", why))
    yield from _fitting(tables, _QUERY_BYTES, "queries")
    yield _without_budget(left_out, "Queries")


def _for_routes(
    routes: list[RouteCounts], ordinary: list[int], percentile: float, bounds: Bounds
) -> Iterator[str]:
    tables, left_out = [], []
    for route in sorted(routes, key=lambda each: -each["data"]["total"]):
        name, durations, ends = route["route"], route["data"]["counts"], route["outcomes"]
        if not name or not any(durations):
            continue
        needed = sizing.route_default(route, ordinary, percentile)
        default = _above_floor(needed, bounds)
        why = _unfit(route) or (_no_grounds(durations, ends, percentile) if default == inf else "")
        if why:
            left_out.append((sizing.slowest(durations), _quote(name), why))
            continue
        ceiling = sizing.route_max(route, default)
        about = list(_grounds(durations, ends, percentile, default))
        if needed > sizing.usual_budget(sizing.samples(durations, ends), percentile):
            about.append("It is raised to leave room for the route's slower queries.")
        if default > bounds.ceiling:
            about.append(f"{_over_ceiling(default, bounds)} That may stop more of them.")
            default = bounds.ceiling
        if default < ceiling < bounds.ceiling:
            about.append("A max also limits DDL and COMMIT, which took longer here.")
        tables.append(
            f"[routes.{_quote(glob.escape(name))}]\n{_comment(*about)}"
            f'default = "{_duration(default)}"\n'
            + (f'max = "{_duration(ceiling)}"\n' if ceiling < bounds.ceiling else "")
        )
    yield from _fitting(tables, _ROUTE_BYTES, "routes")
    yield _without_budget(left_out, "Routes")


def _above_floor(budget: float, bounds: Bounds) -> float:
    """With only its floor left, a statement would never run."""
    return max(budget, sizing.with_headroom(bounds.floor))


def _over_ceiling(budget: float, bounds: Bounds) -> str:
    limit = _duration(bounds.ceiling)
    return f"It would get {_duration(budget)}, but the tenant's [budget] allows only {limit}."


def _unfit(route: RouteCounts) -> str:
    """Why no amount of data would earn it a table."""
    if route["route"] == tally.OTHER_ROUTES:
        return f"It counts every route past the first {tally.MAX_ROUTES} that no policy names."
    if not route["tagged"]:
        return "It is only an application_name, so it stands for all that the app may run."
    if any("\ud800" <= char <= "\udfff" for char in route["route"]):
        return "Its name is not UTF-8, so TOML cannot hold it."
    return ""


def _for_tenant(ordinary: list[int], bounds: Bounds) -> str:
    default = _above_floor(sizing.with_headroom(sizing.slowest(ordinary)), bounds)
    if default >= bounds.ceiling or not any(ordinary):
        return ""
    return _comment(
        "A default in the tenant's [budget] would also hold for queries that have not run yet.",
        "A deadline, such as the middleware's, replaces it: to cap those too, set a max there.",
        "This default leaves room for the queries that have run:",
        f'default = "{_duration(default)}"',
    )


def _concurrency(snapshot: Snapshot, tenant: str) -> str:
    if (seen := snapshot["concurrency"].get(tenant)) is None:
        return ""
    lines = [
        "Concurrency: the statements and open transactions inside Postgres at once.",
        f"The p99 was {seen['p99']:,} and the peak {seen['peak']:,}, "
        "each added up over workers and replicas.",
    ]
    if queued := snapshot["would_queue"].get(tenant):
        lines.append(f"Under the limits that are observed, {queued:,} would have queued.")
    return _comment(*lines)


def _grounds(
    durations: list[int], ends: list[int], percentile: float, budget: float
) -> Iterator[str]:
    samples = sizing.samples(durations, ends)
    count, over = sum(samples), sizing.above(samples, budget)
    usual = _duration(duration_at(samples, percentile))
    yield f"{_statements(count, ends)}; p{percentile:g} is at most {usual}."
    stopped = f"This budget would have stopped {over:,} of them ({100 * over / count:.3g}%)."
    yield f"{stopped} {_slowest(sizing.slowest(samples))}" if over else stopped
    if cut := ends[outcomes.TIMEOUT] + ends[outcomes.LOCK_TIMEOUT]:
        yield f"{cut:,} were cut short by a budget or timeout in force, so real times are longer."


def _no_grounds(durations: list[int], ends: list[int], percentile: float) -> str:
    count, needed = sum(sizing.samples(durations, ends)), sizing.samples_needed(percentile)
    if count < needed:
        return f"Too little data: {_statements(count, ends)}, and p{percentile:g} needs {needed:,}."
    return f"It would need more than {_duration(DURATIONS[-1])}, the longest time that is measured."


def _without_budget(entries: list[tuple[float, str, str]], what: str) -> str:
    """Each entry is a longest time, a name and a reason."""
    if not entries:
        return ""
    lines = [f"{what} that get no budget: {len(entries):,}. The slowest come first."]
    for slowest, name, why in sorted(entries, key=lambda entry: -entry[0])[:_MAX_LISTED]:
        lines += [name, f"  {why} {_slowest(slowest)}"]
    return _comment(*lines)


def _fitting(tables: list[str], room: int, what: str) -> Iterator[str]:
    for index, table in enumerate(tables):
        room -= len(table.encode()) + 1
        if room < 0:
            yield _comment(f"{len(tables) - index:,} cheaper {what} do not fit in a tenant's file.")
            return
        yield table


def _statements(count: int, ends: list[int]) -> str:
    noun = "statement" if count == 1 else "statements"
    return f"{count:,} {noun}{' that did not fail' if ends[outcomes.ERROR] else ''}"


def _slowest(seconds: float) -> str:
    if seconds == inf:
        return f"The slowest took over {_duration(DURATIONS[-1])}."
    return f"The slowest took at most {_duration(seconds)}."


def _duration(seconds: float) -> str:
    return f"{seconds:.12g}s" if seconds >= 1 else f"{seconds * 1000:.12g}ms"


def _comment(*lines: str) -> str:
    return "".join(f"# {printable(line)}\n" for line in lines)


def _quote(name: str) -> str:
    """As a TOML string."""
    return '"' + "".join(map(_escape, name)) + '"'


def _escape(char: str) -> str:
    if char in '"\\':
        return f"\\{char}"
    return char if char.isprintable() else f"\\U{ord(char):08X}"
