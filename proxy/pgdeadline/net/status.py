"""Takes the snapshot of this process, and measures its event loop's lag."""

import asyncio
import heapq
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Final

from prometheus_client import ProcessCollector

from pgdeadline.net.beat import until_next
from pgdeadline.net.relay import Relay
from pgdeadline.observe.queries import add_running, counts_of
from pgdeadline.observe.sessions import SessionRow, row_of
from pgdeadline.observe.snapshot import MAX_RUNNING, STATES, Running, Snapshot, paced, snapshot_of
from pgdeadline.session.tally import Tally

_LAG_EVERY: Final = 0.05


class Status:
    """Make it on the event loop, and close it. `relays` gives a list that will not change."""

    def __init__(self, tally: Tally, relays: Callable[[], Iterable[Relay]]) -> None:
        self._tally = tally
        self._relays = relays
        self._process = ProcessCollector(registry=None)
        self._time_the_loop()

    def close(self) -> None:
        self._timer.cancel()

    async def snapshot(self, parts: frozenset[str]) -> Snapshot:
        snapshot, table = await snapshot_of(self._tally), self._tally.queries
        # It lists every open file, which is slow but leaves the GIL free.
        families = await asyncio.to_thread(self._process.collect)
        snapshot["process"] = {s.name: s.value for family in families for s in family.samples}
        queries = {
            stats: counts_of(stats, stats.fingerprint.id in table.named)
            async for stats in paced(table.entries() if "queries" in parts else [])
        }
        connections = snapshot["connections"]
        async for tenant in paced(list(self._tally.tenants)):
            connections[tenant] = dict.fromkeys(STATES, 0)
        running: list[SessionRow] = []
        async for relay in paced(self._relays()):
            session = relay.session
            view = session.oversight.view()
            connections.setdefault(session.tenant(), dict.fromkeys(STATES, 0))[view.state] += 1
            snapshot["pooled"] += session.is_pooled()
            is_running = view.state == "active" and view.query is not None and not view.waits_for
            if not (is_running or "sessions" in parts):
                continue
            row = row_of(session, view, str(relay.destination.address), monotonic())
            if "sessions" in parts:
                snapshot["sessions"].append(row)
            if is_running:
                running.append(row)
                if view.query in queries:
                    add_running(queries[view.query], row["elapsed"], view.sender, view.route)
        longest = heapq.nlargest(MAX_RUNNING, running, key=lambda row: row["elapsed"])
        snapshot["running"] = list(map(_running, longest))
        snapshot["queries"] = list(queries.values())
        return snapshot

    def _time_the_loop(self, due: float | None = None) -> None:
        now = monotonic()
        if due is not None:
            self._tally.loop_lag.observe(max(0.0, now - due))
        loop, delay = asyncio.get_running_loop(), until_next(_LAG_EVERY)
        self._timer = loop.call_later(delay, self._time_the_loop, now + delay)


def _running(row: SessionRow) -> Running:
    return Running(
        tenant=row["tenant"],
        route=row["route"],
        query=row["query"] or "",
        backend_pid=row["backend_pid"],
        elapsed=row["elapsed"],
        left=row["left"],
        enforced=row["enforced"],
        statement=row["text"],
    )
