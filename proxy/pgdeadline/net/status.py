"""Takes the snapshot of this process, and measures its event loop's lag."""

import asyncio
import heapq
from collections.abc import Callable, Iterable
from math import inf
from time import monotonic
from typing import Final

from prometheus_client import ProcessCollector

from pgdeadline.observe.snapshot import MAX_RUNNING, STATES, Running, Snapshot, paced, snapshot_of
from pgdeadline.session.session import RunningStatement, Session
from pgdeadline.session.tally import Tally
from pgdeadline.session.waiting import Reason
from pgdeadline.sql.redact import redact

_LAG_EVERY: Final = 0.05
_MAX_SHOWN_TEXT: Final = 512


class Status:
    """Make it on the event loop, and close it. `sessions` gives a list that will not change."""

    def __init__(self, tally: Tally, sessions: Callable[[], Iterable[Session]]) -> None:
        self._tally = tally
        self._sessions = sessions
        self._process = ProcessCollector(registry=None)
        self._time_the_loop()

    def close(self) -> None:
        self._timer.cancel()

    async def snapshot(self) -> Snapshot:
        snapshot = await snapshot_of(self._tally)
        # It lists every open file, which is slow but leaves the GIL free.
        families = await asyncio.to_thread(self._process.collect)
        snapshot["process"] = {s.name: s.value for family in families for s in family.samples}
        connections = snapshot["connections"]
        async for tenant in paced(list(self._tally.tenants)):
            connections[tenant] = dict.fromkeys(STATES, 0)
        busy: list[tuple[float, Session]] = []
        async for session in paced(self._sessions()):
            if session.tenant() not in connections:
                connections[session.tenant()] = dict.fromkeys(STATES, 0)
            connections[session.tenant()][_state(session)] += 1
            if running := session.running():
                busy.append((running.started, session))
        # A statement may have ended while this yielded, so each session is read again.
        async for _, session in paced(heapq.nsmallest(MAX_RUNNING, busy, key=lambda b: b[0])):
            if running := session.running():
                snapshot["running"].append(_describe(session, running))
        return snapshot

    def _time_the_loop(self, due: float | None = None) -> None:
        now = monotonic()
        if due is not None:
            self._tally.loop_lag.observe(max(0.0, now - due))
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_LAG_EVERY, self._time_the_loop, now + _LAG_EVERY)


def _state(session: Session) -> str:
    if session.hold_reason() is Reason.SLOT:
        return "queued"
    if session.is_active() or session.hold_reason() is Reason.POOLER:
        return "active"
    return "idle_in_transaction" if session.is_in_transaction() else "idle"


def _describe(session: Session, running: RunningStatement) -> Running:
    now = monotonic()
    return Running(
        tenant=running.tenant,
        route=running.route,
        backend_pid=session.backend_pid(),
        elapsed=now - running.started,
        left=None if running.due == inf else running.due - now,
        enforced=running.enforced,
        statement=redact(running.text[:_MAX_SHOWN_TEXT], running.dialect),
    )
