"""How long one query takes when all is well."""

from math import exp, log
from typing import Final

KNOWN_AFTER: Final = 8  # successes
_SHORTEST: Final = 0.0002  # below this, a time is mostly noise
_MEMORY: Final = 60.0  # seconds that a lasting change takes to become usual
_RECENT_WEIGHT: Final = 0.25
_PEAK_UP: Final = 1.2
_PEAK_DOWN: Final = _PEAK_UP ** (-1 / 99)  # so that it settles at the 99th percentile
_SETTLED_AFTER: Final = 1.0
_YOUNG: Final = 32


class History:
    """Its means are geometric, so that a few very slow runs do not move them."""

    def __init__(self) -> None:
        self.count = 0
        self.usual = 0.0  # 0 until it has succeeded once
        self.peak = 0.0  # few runs take longer
        self.recent = 0.0  # of its last few successes
        self.began_at = self._calm_until = 0.0
        self._calm_runs = 0
        self._first = 0.0  # how long its first successes took, while its usual time is a guess
        self._learned_at = 0.0

    def is_known(self) -> bool:
        return self.count >= KNOWN_AFTER

    def is_settled(self) -> bool:
        """Whether its usual time comes from more than a moment, which may have been a bad one."""
        return self.is_known() and self._calm_until - self.began_at >= _SETTLED_AFTER

    def slowdown(self) -> float:
        return self.recent / self.usual if self.usual else 1.0

    def slowdown_of(self, seconds: float) -> float:
        return max(seconds, _SHORTEST) / self.usual

    def begin(self, seconds: float, slowdown: float, now: float) -> None:
        """Its first success, on a server that was this many times slower than usual."""
        self.recent = self.peak = max(seconds, _SHORTEST)
        self.usual = max(seconds / slowdown, _SHORTEST)
        self._first = self.recent if slowdown > 1 else 0.0
        self.count, self._calm_runs, self._learned_at, self.began_at = 1, 1, now, now

    def check_guess(self, seconds: float) -> None:
        """Of a run on a server with room. One that sleeps was not as slowed as `begin` assumed."""
        self.usual = max(self.usual, min(seconds, self._first))
        self._first = 0.0

    def note(self, seconds: float, is_calm: bool, is_limited: bool, now: float) -> None:
        """Trouble must not become usual, so unless it `is_calm` the usual time can only fall."""
        seconds = max(seconds, _SHORTEST)
        self.recent = _between(self.recent, seconds, _RECENT_WEIGHT)
        if is_calm:
            self._calm_runs, self._calm_until = self._calm_runs + 1, now
            if self._first:  # a guess counts as one run, so it takes several to outweigh it
                self._first = max(self._first, seconds) if self._calm_runs < KNOWN_AFTER else 0.0
            by_time = min((now - self._learned_at) / _MEMORY, 1 / 16)
            self.usual = _between(self.usual, seconds, max(1 / self._calm_runs, by_time))
        # Chance alone would pull it down, so a small fall counts only while fewer are let run.
        if self.recent < self.usual / (1.2 if is_limited and not self.is_settled() else 2):
            self.usual = _between(self.usual, self.recent, 0.5)  # it was learned in trouble
            self._first = 0.0
            self.peak = max(min(self.peak, 4 * self.usual), seconds)
        self._learned_at = now

    def note_healthy(self, seconds: float) -> None:
        self.count += 1
        if seconds <= self.peak:
            self.peak *= _PEAK_DOWN
        elif self.count <= _YOUNG:
            self.peak = seconds
        else:
            self.peak = min(seconds, self.peak * _PEAK_UP)

    def allow(self, seconds: float) -> None:
        """A run that was taken to be stuck has succeeded."""
        self.peak = max(self.peak, seconds)

    def accept_recent(self) -> None:
        """It is slower than it was, and not because of the load."""
        self.usual = max(self.usual, self.recent)
        self.peak = max(self.peak, self.usual)


def _between(old: float, new: float, weight: float) -> float:
    return old * exp(weight * log(new / old))
