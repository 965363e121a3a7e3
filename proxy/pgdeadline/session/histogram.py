"""Counts of values below each bound."""

from typing import Final

# Upper bounds in seconds, ten to a decade from 0.1 ms to 800 s: fine enough to advise a budget.
DURATIONS: Final = [
    float(f"{step}e{power}")
    for power in range(-4, 3)
    for step in (1, 1.25, 1.5, 2, 2.5, 3, 4, 5, 6, 8)
]


class Histogram:
    __slots__ = ("bounds", "counts", "total")

    def __init__(self, bounds: list[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last is +Inf
        self.total = 0.0

    def observe(self, value: float) -> None:
        # From the bottom, where nearly everything lies: compiled, that beats a call to bisect.
        bounds, place = self.bounds, 0
        while place < len(bounds) and bounds[place] < value:
            place += 1
        self.counts[place] = self.counts[place] + 1  # compiled, `+=` would call into Python
        self.total += value
