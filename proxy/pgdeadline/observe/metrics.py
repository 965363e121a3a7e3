"""The tally in Prometheus's terms."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Final

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from pgdeadline.session.tally import DURATIONS, OUTCOMES, Tally

# Each of these fields of Tally is exported as pgdeadline_<field>_total.
COUNTERS: Final = {
    "bad_tags": "Tags that were dropped because their value could not be read.",
    "lock_budgets_skipped": "Statements whose lock budget could not be set in the server.",
    "transactions_rolled_back": "Idle transactions that the proxy rolled back.",
    "cancels_sent": "Cancel requests that the proxy sent to the server.",
    "cancels_failed": "Cancel requests that were not delivered or never answered.",
    "give_ups": "Connections that were dropped because the server did not stop in time.",
}

_BOUNDS: Final = (*map(floatToGoString, DURATIONS), "+Inf")


def build_registry(tally: Tally) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(TallyCollector(tally))
    ProcessCollector(registry=registry)
    return registry


class TallyCollector(Collector):
    """Copies each container before it reads it, so it may run beside the event loop."""

    def __init__(self, tally: Tally) -> None:
        self._tally = tally

    def collect(self) -> Iterator[Metric]:
        statements = CounterMetricFamily(
            "pgdeadline_statements",
            "Statements by how they ended.",
            labels=("tenant", "route", "outcome"),
        )
        durations = HistogramMetricFamily(
            "pgdeadline_statement_duration_seconds",
            "How long statements took.",
            labels=("tenant", "route"),
        )
        for tenant, routes in self._tally.tenants.copy().items():
            for route, series in routes.copy().items():
                labels = (_label(tenant), _label(route))
                # Zeros too: rate() misses the first timeout of a series that starts at 1.
                for outcome, count in zip(OUTCOMES, series.outcomes.copy(), strict=True):
                    statements.add_metric((*labels, outcome), count)
                counts = map(sum, zip(series.data.counts, series.others.counts, strict=True))
                buckets = list(zip(_BOUNDS, accumulate(counts), strict=True))
                durations.add_metric(labels, buckets, series.data.total + series.others.total)
        yield statements
        yield durations
        for field, meaning in COUNTERS.items():
            yield CounterMetricFamily(f"pgdeadline_{field}", meaning, getattr(self._tally, field))


def _label(name: str) -> str:
    # One name with a lone surrogate would otherwise fail every scrape from then on.
    return name.encode(errors="backslashreplace").decode()
