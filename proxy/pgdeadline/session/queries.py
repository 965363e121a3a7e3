"""What each query has cost. The table is bounded, and keeps the costliest."""

from functools import lru_cache
from math import inf
from typing import Final, Generic, NamedTuple, TypeVar

from pgdeadline.session.histogram import DURATIONS, Histogram
from pgdeadline.session.outcomes import OK, OUTCOMES, TIMEOUT
from pgdeadline.sql.fingerprint import Fingerprint

MAX_QUERIES: Final = 2000  # besides those that run, or that a policy names
HALF_LIFE: Final = 60.0  # of `recent`, so that today's trouble outranks last week's work
MAX_SENDERS: Final = 8  # and as many routes
QUICK: Final = 0.25  # a query that has taken this long once is no longer a quick one
QUICK_RUNS: Final = 20  # and it has to succeed so often to become one
_KEPT: Final = MAX_QUERIES * 3 // 8  # by recent time, and as many by all time

Key = TypeVar("Key")


class Sender(NamedTuple):
    user: str
    database: str
    application: str
    host: str  # the client's


shared_sender: Final = lru_cache(maxsize=256)(Sender)  # the same object is quicker to compare


class _Calls(Generic[Key]):
    """The calls of the busiest few, which fade like `recent`."""

    def __init__(self) -> None:
        self._counts: dict[Key, float] = {}
        # Most calls are from the same as the last, and those need no look-up.
        self._last: Key | None = None
        self._repeats = 0

    def counts(self) -> dict[Key, float]:
        self._settle()
        return self._counts.copy()

    def add(self, key: Key) -> None:
        if key is not self._last and key != self._last:
            self._settle()
            self._last = key
        self._repeats += 1

    def fade(self, factor: float) -> None:
        self._settle()
        for key in self._counts:
            self._counts[key] *= factor

    def _settle(self) -> None:
        key, counts = self._last, self._counts
        if key is None or not self._repeats:
            return
        if key not in counts and len(counts) >= MAX_SENDERS:
            del counts[min(counts, key=counts.__getitem__)]
        counts[key] = counts.get(key, 0.0) + self._repeats
        self._repeats = 0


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
        self.senders: _Calls[Sender] = _Calls()
        self.routes: _Calls[str] = _Calls()
        self._successes = 0
        self._slowest = 0.0
        self._silent_since = 0.0  # no copy has ended, or begun alone, since then

    def is_new(self) -> bool:
        return not any(self.outcomes)

    def is_quick(self, left: float, now: float) -> bool:
        """Whether it has always been, and has always needed less than is left."""
        if self.running and now - self._silent_since >= QUICK:
            return False  # those that run will show that when they end
        return self._successes >= QUICK_RUNS and self._slowest < min(QUICK, left)

    def note_start(self, now: float) -> None:
        if not self.running:
            self._silent_since = now
        self.running += 1
        self.most_running = max(self.most_running, self.running)

    def note_end(self, now: float) -> None:
        self.running -= 1
        self._silent_since = now

    def note_run(self, seconds: float) -> None:
        self.durations.observe(seconds)
        self.recent += seconds
        self._slowest = max(self._slowest, seconds)

    def note_call(self, outcome: int, sender: Sender, route: str) -> None:
        self.outcomes[outcome] += 1
        if outcome == OK:
            self._successes += 1
        elif outcome == TIMEOUT:
            self._slowest = inf
        self.senders.add(sender)
        if route:
            self.routes.add(route)

    def fade(self, factor: float) -> None:
        self.recent *= factor
        self.senders.fade(factor)
        self.routes.fade(factor)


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
