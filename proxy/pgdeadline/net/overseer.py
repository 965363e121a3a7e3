"""Brings an operator's cancels and the monitor's findings to the sessions of one process."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from math import inf
from time import monotonic
from typing import Final

from pgdeadline.net.beat import until_next
from pgdeadline.net.config import Address
from pgdeadline.net.relay import Relay
from pgdeadline.observe.locks import TEXT_COMPARED, Blocking, Findings
from pgdeadline.observe.sessions import SessionRow, row_of
from pgdeadline.observe.snapshot import Cancelled, paced
from pgdeadline.policy.bans import Selector
from pgdeadline.session.context import Context
from pgdeadline.session.revision import Revised

_SCAN_EVERY: Final = 0.05
_MAY_WAIT_AFTER: Final = 0.04  # most statements are over sooner, and then nobody is asked
_MIN_BETWEEN: Final = 0.09  # so every other scan may ask
_MAX_BETWEEN: Final = 1.0  # for a statement that has run long without waiting
_BETWEEN_IF_IDLE: Final = 0.5
_BEFORE_DUE: Final = 0.15  # so that its error can name the blocker


class Overseer:
    def __init__(self, context: Context, relays: Collection[Relay]) -> None:
        self._context = context
        self._relays = relays
        self.spoken: set[Relay] = set()  # to the server, so that the others need no look
        self._wanted_at = monotonic() - _MAX_BETWEEN
        self._saw_waits = False
        self._in_vain = 0  # questions in a row that found no wait

    async def cancel(self, selector: Selector, until: float | None) -> Cancelled:
        """With `until` it also refuses new ones, or only lifts that. Raises ValueError."""
        if until is not None:
            self._context.bans.set(selector, until, monotonic())
            if until <= monotonic():
                return Cancelled(stopped=0, pipelined=0)
        results: Counter[Revised] = Counter()

        def cancel(relay: Relay, now: float) -> None:
            results[relay.session.oversight.cancel(selector, now)] += 1
            relay.session.tick(now)

        async for relay in paced(list(self._relays)):
            if relay.session.is_inside() or relay.session.is_holding():
                relay.report(partial(cancel, relay))
        return Cancelled(stopped=results[Revised.DONE], pipelined=results[Revised.NOT_YET])

    async def watch_for_waits(self, want: Callable[[], None]) -> None:
        """Runs until it is cancelled. The proxy cannot tell a wait for a lock from slow work."""
        while True:
            await asyncio.sleep(until_next(_SCAN_EVERY))
            now = monotonic()
            since = now - self._wanted_at
            if since >= _MIN_BETWEEN and since >= self._between_questions(now):
                self._wanted_at = now
                want()

    async def behind(
        self, server: Address, accounts: dict[int, tuple[str, str]]
    ) -> dict[int, SessionRow]:
        found: dict[int, SessionRow] = {}
        for relay in self._relays:
            session, pid = relay.session, relay.session.real_pid()
            if pid in accounts and accounts[pid] == session.account() and _is_on(relay, server):
                where = str(relay.destination.address)
                found[pid] = row_of(session, session.oversight.view(), where, monotonic())
        return found

    def take_findings(self, findings: Findings) -> None:
        self._saw_waits = bool(findings.blocked or findings.blocking or findings.by_sql)
        self._in_vain = 0 if self._saw_waits else self._in_vain + 1
        for relay in self._inside():
            session, oversight = relay.session, relay.session.oversight
            blocked = findings.blocked.get(oversight.origin.id)
            if session.is_pooled() and findings.by_sql:
                sql = oversight.running_sql()[:TEXT_COMPARED]
                if alike := findings.by_sql.get((session.account()[0], sql)):
                    blocked = replace(alike[0], is_certain=False), alike[1]
            blocker, waited = blocked or (None, 0.0)
            oversight.note_blocked(blocker, min(waited, findings.since_last), findings.asked_at)
            if blocking := findings.blocking.get(oversight.origin.id):
                relay.report(partial(_note_blocking, relay, blocking, findings.asked_at))

    def _inside(self) -> list[Relay]:
        inside = []
        for relay in list(self.spoken):
            if relay.session.is_inside():
                inside.append(relay)
            else:
                self.spoken.remove(relay)
        return inside

    def _between_questions(self, now: float) -> float:
        between = inf
        for relay in self._inside():
            oversight = relay.session.oversight
            age = now - oversight.running_since()
            if age >= _MAY_WAIT_AFTER:
                is_urgent = self._saw_waits or oversight.running_due() - now < _BEFORE_DUE
                # On a server that is only busy, each question would take time from its work.
                usually = max(age / 4, min(self._in_vain * _MIN_BETWEEN, _BETWEEN_IF_IDLE))
                between = min(between, _MIN_BETWEEN if is_urgent else usually, _MAX_BETWEEN)
            elif oversight.blocking_due() <= now and not relay.session.is_pooled():
                # Its waiter may not have come through this proxy.
                between = min(between, _BETWEEN_IF_IDLE)
        return between


def _note_blocking(relay: Relay, blocking: Blocking, asked_at: float, now: float) -> None:
    oversight = relay.session.oversight
    oversight.note_blocking(blocking.waiter, blocking.waited, blocking.lately, asked_at, now)
    relay.session.tick(now)


def _is_on(relay: Relay, server: Address) -> bool:
    """The monitor may reach an upstream's only server by another way, such as its socket."""
    return relay.destination.address == server or not relay.destination.upstream.has_choice()
