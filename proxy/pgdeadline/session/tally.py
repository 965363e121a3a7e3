"""Counts in plain integers, which cost a tenth of a metric object. They are exported at scrape."""

from bisect import bisect_left
from typing import Final

OUTCOMES: Final = (
    "ok", "error", "timeout", "lock_timeout", "expired", "shed", "client_cancel", "disconnect",
)  # fmt: skip
OK, ERROR, TIMEOUT, LOCK_TIMEOUT, EXPIRED, SHED, CLIENT_CANCEL, DISCONNECT = range(len(OUTCOMES))

DURATION_BUCKETS: Final = (
    0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0,
    60.0, 300.0,
)  # fmt: skip
MAX_ROUTES: Final = 200


class Series:
    """The statements of one route of one tenant."""

    __slots__ = ("durations", "outcomes", "seconds")

    def __init__(self) -> None:
        self.outcomes = [0] * len(OUTCOMES)
        self.durations = [0] * (len(DURATION_BUCKETS) + 1)  # not cumulative; the last is +Inf
        self.seconds = 0.0

    def record(self, outcome: int, elapsed: float) -> None:
        self.outcomes[outcome] += 1
        self.durations[bisect_left(DURATION_BUCKETS, elapsed)] += 1
        self.seconds += elapsed


class Tally:
    """Everything that one process has counted."""

    def __init__(self) -> None:
        self.tenants: dict[str, dict[str, Series]] = {}
        self.bad_tags = 0
        self.lock_budgets_skipped = 0
        self.transactions_rolled_back = 0
        self.cancels_sent = 0
        self.cancels_failed = 0  # not delivered, or never answered
        self.give_ups = 0

    def series(self, tenant: str, route: str) -> Series:
        routes = self.tenants.setdefault(tenant, {})
        if route not in routes:
            if route and len(routes) - ("" in routes) >= MAX_ROUTES:
                route = "other"
            routes.setdefault(route, Series())
        return routes[route]
