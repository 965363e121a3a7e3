"""What each query has cost. The table is bounded, and keeps the costliest."""

from typing import Final

from pgdeadline.session.histogram import DURATIONS, Histogram
from pgdeadline.session.outcomes import OUTCOMES
from pgdeadline.sql.fingerprint import Fingerprint

MAX_QUERIES: Final = 2000  # besides those that run, or that a policy names
HALF_LIFE: Final = 60.0  # of `recent`, so that today's trouble outranks last week's work
MAX_SENDERS: Final = 8  # and as many routes
_KEPT: Final = MAX_QUERIES * 3 // 8  # by recent time, and as many by all time

Sender = tuple[str, str, str, str]  # user, database, application and the client's host


class QueryStats:
    """The statements of one fingerprint of one tenant."""

    def __init__(self, tenant: str, fingerprint: Fingerprint, is_data: bool) -> None:
        self.tenant: Final = tenant
        self.fingerprint = fingerprint
        self.is_data: Final = is_data
        self.outcomes = [0] * len(OUTCOMES)
        self.durations = Histogram(DURATIONS)  # of those that ran
        self.recent = 0.0  # seconds, each halved for every HALF_LIFE since
        self.would_stop = 0
        self.running = 0
        self.most_running = 0
        self.leak_checks_owed = 1  # see leaks.py
        # Calls, which fade like `recent`.
        self.senders: dict[Sender, float] = {}
        self.routes: dict[str, float] = {}

    def note_run(self, seconds: float) -> None:
        self.durations.observe(seconds)
        self.recent += seconds

    def note_call(self, outcome: int, sender: Sender, route: str) -> None:
        self.outcomes[outcome] += 1
        senders, routes = self.senders, self.routes
        calls = senders.get(sender, 0.0)
        if not calls and len(senders) >= MAX_SENDERS:
            del senders[min(senders, key=senders.__getitem__)]
        senders[sender] = calls + 1
        if route:
            calls = routes.get(route, 0.0)
            if not calls and len(routes) >= MAX_SENDERS:
                del routes[min(routes, key=routes.__getitem__)]
            routes[route] = calls + 1

    def fade(self, factor: float) -> None:
        self.recent *= factor
        for sender in self.senders:
            self.senders[sender] *= factor
        for route in self.routes:
            self.routes[route] *= factor


class QueryTable:
    def __init__(self) -> None:
        self.named: set[str] = set()  # the fingerprints that policies name
        self.dropped = 0  # entries that have made room for others
        self.recent_of_dropped = 0.0
        self._tenants: dict[str, dict[str, QueryStats]] = {}
        self._room = MAX_QUERIES

    def entries(self) -> list[QueryStats]:
        return [stats for queries in self._tenants.values() for stats in queries.values()]

    def find(self, tenant: str, fingerprint: Fingerprint, is_data: bool) -> QueryStats:
        queries = self._tenants.get(tenant)
        stats = None if queries is None else queries.get(fingerprint.id)
        if stats is None:
            if not self._room:
                self._drop_cheapest()
            self._room -= 1
            stats = QueryStats(tenant, fingerprint, is_data)
            self._tenants.setdefault(tenant, {})[fingerprint.id] = stats
        elif not stats.fingerprint.text:
            stats.fingerprint = fingerprint
        return stats

    def fade(self, seconds: float) -> None:
        factor = 0.5 ** (seconds / HALF_LIFE)
        self.recent_of_dropped *= factor
        for stats in self.entries():
            stats.fade(factor)

    def _drop_cheapest(self) -> None:
        """Many at once, so that the sorting is rare."""
        entries = [
            stats
            for stats in self.entries()
            if not (stats.running or stats.fingerprint.id in self.named)
        ]
        kept = set(sorted(entries, key=lambda stats: -stats.recent)[:_KEPT])
        kept.update(sorted(entries, key=lambda stats: -stats.durations.total)[:_KEPT])
        for stats in entries:
            if stats not in kept:
                queries = self._tenants[stats.tenant]
                del queries[stats.fingerprint.id]
                if not queries:
                    del self._tenants[stats.tenant]
                self.dropped += 1
                self.recent_of_dropped += stats.recent
        self._room = MAX_QUERIES - len(kept)
