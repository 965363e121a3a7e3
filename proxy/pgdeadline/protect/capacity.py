"""Finds how many statements the server can run at once before it only gets slower.

If 12 run at once and each takes 3 times its usual time, the server does the work of 4. Every
success gives such a figure, so the limit needs no search and suits any number of cores. While
nothing is slowed the figure is simply how many run, and the headroom makes the limit grow.
"""

from math import exp, inf, log
from typing import Final

MIN_LIMIT: Final = 2
SLOWED: Final = 2.0  # times the usual time
NOT_SLOWED: Final = 1.3
SEVERE: Final = 8.0
_HEADROOM: Final = 1.5
_MEMORY: Final = 0.3  # seconds
MAX_WEIGHT: Final = 0.02  # of a run, in seconds of usual time, so that no report outvotes the rest
_MIN_SAMPLES: Final = 2.0
STEP: Final = 0.1
_QUICK_GROWTH: Final = 1.25  # of the ceiling, at each step
_SLOW_GROWTH: Final = 1.05


class Capacity:
    def __init__(self) -> None:
        self.limit = MIN_LIMIT
        # These sums fade.
        self._samples = self._weight = self._log_slowdown = self._log_running = 0.0
        self._seconds = self._overrun_seconds = 0.0
        # Of this overload.
        self._worst_slowdown = self._most_running = 0.0
        self._ceiling = inf  # from overruns, which need no usual time to compare with
        self._growth = _SLOW_GROWTH
        self._overran_among = inf
        self._running_before, self._slowdown_before = inf, 1.0
        self._adjusted_at = -inf

    def slowdown(self) -> float:
        return exp(self._log_slowdown / self._weight) if self._samples >= _MIN_SAMPLES else 1.0

    def slowdown_among(self, running: int) -> float:
        """What it would be if so many ran, on a server that is already busy."""
        if self._samples < _MIN_SAMPLES:
            return 1.0
        return running * exp((self._log_slowdown - self._log_running) / self._weight)

    def slowdown_with(self, log_slowdown: float, weight: float) -> float:
        """With those that still run. Alone they would always seem slow, as the quick have left."""
        return exp((self._log_slowdown + log_slowdown) / (self._weight + weight))

    def wasted(self) -> float:
        """The share of the server's time that went to statements that overran."""
        return self._overrun_seconds / self._seconds if self._overrun_seconds > 0.01 else 0.0

    def wastes_much(self) -> bool:
        return self.wasted() > 0.25

    def has_room(self) -> bool:
        """Whether the server is at its usual pace, so that only the limit makes anyone wait."""
        is_quick = self._samples >= _MIN_SAMPLES and self.slowdown() < NOT_SLOWED
        return is_quick and not self.wasted() and self.limit + 1 <= self._ceiling

    def has_helped(self) -> bool:
        """The limit. So few cannot slow the server by much more than their number."""
        return self.slowdown() < max(SLOWED, min(0.75 * self._worst_slowdown, 2 * self.limit))

    def is_confirmed(self) -> bool:
        """Whether the slowdown is known to come from the load."""
        worst = self._worst_slowdown
        return worst >= SEVERE or self.slowdown() < 0.75 * worst or self.wasted() > 0

    def note_success(self, seconds: float, usual: float, slowdown: float, running: float) -> None:
        """`running`: how many ran beside it on average, itself included."""
        weight = min(usual, MAX_WEIGHT)
        self._seconds += seconds
        if slowdown > SEVERE * running:
            return  # so few cannot have slowed it so much: it slept, or had more to do
        self._samples += 1
        self._weight += weight
        self._log_slowdown += weight * log(slowdown)
        self._log_running += weight * log(max(1.0, running))

    def note_overrun(self, seconds: float, running: float) -> None:
        self._seconds += seconds
        self._overrun_seconds += seconds
        self._overran_among = min(self._overran_among, running)

    def grow_slowly(self) -> None:
        """Statements take much of their budgets, so overruns are near."""
        self._growth = _SLOW_GROWTH

    def fade(self, seconds: float) -> None:
        # Few samples last longer, or a server with slow queries would never have enough.
        factor = exp(-seconds / (_MEMORY if self._samples > 2 * _MIN_SAMPLES else 5 * _MEMORY))
        self._samples *= factor
        self._weight *= factor
        self._log_slowdown *= factor
        self._log_running *= factor
        factor = exp(-seconds / _MEMORY)
        self._seconds *= factor
        self._overrun_seconds *= factor

    def forget_slowdown(self) -> None:
        """The usual times that it was measured against have changed."""
        self._samples = self._weight = self._log_slowdown = self._log_running = 0.0
        self._worst_slowdown = self._most_running = 0.0

    def begin(self, running: int, is_blind: bool) -> None:
        """`is_blind`: only overruns show it, so the usual times may be those under load."""
        self._worst_slowdown = self._most_running = 0.0
        self.limit, self._adjusted_at, self._overran_among = running, -inf, inf
        self._ceiling, self._growth = (float(MIN_LIMIT) if is_blind else inf), _QUICK_GROWTH
        self._running_before = inf

    def adjust(self, in_use: int, so_far: float, binds: bool, now: float) -> bool:
        """`so_far` is the slowdown of those that still run. It `binds` if some have had to wait.

        Returns True if far fewer run and they are no quicker: then it was not the load.
        """
        if now - self._adjusted_at < STEP:
            return False
        self._adjusted_at = now
        if self._overran_among / 2 < self._ceiling and self.wastes_much():
            self._ceiling, self._growth = self._overran_among / 2, _SLOW_GROWTH
            self._running_before = inf
        elif in_use <= 2 * self.limit:
            self._ceiling = self._growth * self._ceiling + 0.1
        self._overran_among = inf
        limit, is_futile = float(self.limit), False
        if self._samples >= _MIN_SAMPLES:
            slowdown, running = self.slowdown(), exp(self._log_running / self._weight)
            self._worst_slowdown = max(self._worst_slowdown, slowdown)
            self._most_running = max(self._most_running, running)
            self._raise_ceiling(running, slowdown)
            # To be wrong about a mild slowdown costs little, so there a small cut is proof enough.
            is_mild = self._worst_slowdown < min(SEVERE, self._most_running / 4)
            cut, kept = (1.4, 0.9) if is_mild else (3, 0.7)
            is_no_quicker = slowdown > max(_HEADROOM, kept * self._worst_slowdown)
            is_futile = running < self._most_running / cut and is_no_quicker and not self.wasted()
            wanted = _HEADROOM * running / max(1.0, slowdown) + 1
            limit = wanted if slowdown > _HEADROOM else max(limit, wanted)
        if binds and self.has_room():  # the average above leaves no room for bursts
            limit = max(limit, _QUICK_GROWTH * self.limit + 1)
        if so_far >= SLOWED:
            limit = min(limit, in_use / so_far + 1)
        if is_futile:
            limit = _HEADROOM * self._most_running
            self.forget_slowdown()
        self.limit = max(MIN_LIMIT, round(min(limit, self._ceiling)))
        return is_futile

    def _raise_ceiling(self, running: float, slowdown: float) -> None:
        """If more run than before and are no slower, there is room, whatever their usual times."""
        has_grown = running >= NOT_SLOWED * self._running_before
        if has_grown and slowdown <= 1.1 * self._slowdown_before:
            self._ceiling = max(self._ceiling, 2 * running)
        if has_grown or running < self._running_before:
            self._running_before, self._slowdown_before = running, slowdown
