"""Counts logged-in sessions by tenant, for `[limits] connections`.

A worker has a subclass that leaves this to its parent, which knows the sessions of all workers.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from pgdeadline.net.cancel import Target
from pgdeadline.net.upstream import Destination
from pgdeadline.policy.policies import Policies
from pgdeadline.policy.rule import Mode

_MATCHED_AT_ONCE: Final = 50


class TooManyConnections(Exception):
    pass


@dataclass(slots=True, eq=False)
class ConnectionPermit:
    """One session's share of its tenant's `[limits] connections`."""

    user: str
    database: str
    tenant: str
    mark_commit: Callable[[bool], None] | None = None  # lets the parent see a COMMIT after a crash


class Connections:
    """Sessions count in every mode, so that a reload that starts to enforce finds them."""

    def __init__(self) -> None:
        self._policies = Policies()
        self._permits: set[ConnectionPermit] = set()
        self._taken: Counter[str] = Counter()
        self._counting = asyncio.Lock()

    async def admit(self, user: str, database: str) -> ConnectionPermit:
        """Raises TooManyConnections."""
        async with self._counting:
            tenant = self._policies.for_login(user, database)
            limit = tenant.limits.connections
            if limit and tenant.mode is Mode.ENFORCE and self._taken[tenant.name] >= limit:
                raise TooManyConnections(
                    f'too many connections for tenant "{tenant.name}": '
                    f"its pgdeadline policy allows {limit}"
                )
            permit = ConnectionPermit(user, database, tenant.name)
            self._permits.add(permit)
            self._taken[permit.tenant] += 1
            return permit

    def release(self, permit: ConnectionPermit | None) -> None:
        """Releasing a permit again does nothing."""
        if permit is not None and permit in self._permits:
            self._permits.remove(permit)
            self._leave(permit.tenant)

    def opened(self, permit: ConnectionPermit | None, key: bytes, destination: Destination) -> None:
        """A hook for workers: the session that holds this permit has begun."""

    def login_ended(self) -> None:
        """A hook for workers: a new connection has become a session, or has been closed."""

    async def cancel_elsewhere(self, key: bytes) -> Target:
        """A hook for workers: passes a client's cancel to the worker that has its session."""
        return None

    async def recount(self, policies: Policies) -> None:
        """A session moves to its new tenant at once, even in the middle of a transaction."""
        async with self._counting:
            self._policies = policies
            for number, permit in enumerate(list(self._permits), 1):
                if permit in self._permits:
                    self._leave(permit.tenant)
                    permit.tenant = policies.for_login(permit.user, permit.database).name
                    self._taken[permit.tenant] += 1
                if number % _MATCHED_AT_ONCE == 0:
                    await asyncio.sleep(0)

    def _leave(self, tenant: str) -> None:
        self._taken[tenant] -= 1
        if not self._taken[tenant]:
            del self._taken[tenant]
