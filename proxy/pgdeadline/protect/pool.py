"""An app's pool of connections as the proxy sees it: those of one user, database, name and host.

Workers that are always busy have none to spare even on a good day, so they never seem to run out.
"""

from math import inf
from typing import Final

_MEMORY: Final = 20.0  # seconds
_KNOWN_AFTER: Final = 1.0  # seconds of traffic
_LONGEST_LULL: Final = 2.0
_STEADY_AFTER: Final = 0.5
_MIN_SPARE: Final = 3
_LOW: Final = 0.25  # of the connections that are usually idle
_GROWS_WITHIN: Final = 0.2
_SWOLLEN_BY: Final = 10
_EMPTY_FOR: Final = 0.05
_EMPTY_IF_SWOLLEN: Final = 0.25  # one that grows on demand is often empty for a moment
_SHORT_FOR: Final = 2.0
_NO_REST_FOR: Final = 0.1


class Pool:
    def __init__(self, now: float) -> None:
        self.connections = 0
        self.busy = 0  # in a statement or a transaction, or waiting in the proxy
        self.served = 0  # statements that have succeeded
        self.waiting = 0  # for their turn in an overload
        self.used_at = now
        self._opened_at = now
        self._most = 0  # connections, since all was last well
        self._usual_size = self._usual_idle = self._idle_share = 0.0
        self._watched_for = self._steady_for = 0.0
        self._served_before = self._most_busy = 0
        self._served_at = self._busiest_at = -inf
        self._empty_since = inf
        self._looked_at = self._short_until = self._rested_at = -inf

    def open(self, now: float) -> None:
        self.connections += 1
        self._opened_at = self.used_at = now
        if self.connections > self._most:
            self._most, self._empty_since = self.connections, inf

    def close(self) -> None:
        self.connections -= 1

    def enter(self, has_rested: bool, now: float) -> None:
        self.busy += 1
        self.used_at = now
        if self.busy > self._most_busy:
            self._most_busy, self._busiest_at = self.busy, now
        if has_rested:
            self._rested_at, self._empty_since = now, inf

    def leave(self) -> None:
        self.busy -= 1

    def learn(self, now: float) -> None:
        """Idle connections that serve no traffic say nothing of what the app needs."""
        self._most = self.connections
        if self.served == self._served_before:
            return
        seconds = now - self._served_at
        if seconds < _LONGEST_LULL:
            self._watched_for = min(self._watched_for + seconds, _MEMORY)
            weight, share = seconds / self._watched_for, self._idle() / max(1, self.connections)
            self._usual_size += weight * (self.connections - self._usual_size)
            self._usual_idle += weight * (self._idle() - self._usual_idle)
            self._idle_share += weight * (share - self._idle_share)
            self._steady_for += seconds if now - self._busiest_at > _STEADY_AFTER else 0.0
        self._served_before, self._served_at = self.served, now

    def is_running_out(self, now: float) -> bool:
        """It used to have connections to spare, has few left, and opens no more."""
        grows = now - self._opened_at < _GROWS_WITHIN
        return self.has_spares() and self._is_low() and not grows

    def is_empty(self) -> bool:
        return self.has_spares() and not self._idle()

    def is_swollen(self) -> bool:
        """For one that opens connections as it needs them. Its own limit is unknown."""
        large = max(2 * self._usual_size, self._usual_size + _SWOLLEN_BY)
        return self._watched_for >= _KNOWN_AFTER and self._is_low() and self.connections >= large

    def look(self, now: float) -> None:
        """Call it often while statements pile up. One that can still grow is not empty."""
        is_at_limit = self.has_spares() or (self.is_swollen() and self.busy >= self._most)
        if self._idle() or not is_at_limit:
            self._empty_since = inf
        elif now - self._looked_at > _EMPTY_FOR * 2:
            self._empty_since = now
        elif now - self._empty_since >= (_EMPTY_IF_SWOLLEN if self.is_swollen() else _EMPTY_FOR):
            self._short_until = now + _SHORT_FOR
        else:
            self._empty_since = min(self._empty_since, now)
        self._looked_at = now

    def has_no_room_to_wait(self, now: float) -> bool:
        """It has lately had no idle connection at all, which workers beside an app never cause."""
        has_shrunk = not self.has_spares() and 4 * self.busy < 3 * self._most
        return now < self._short_until and self._is_low() and not has_shrunk

    def _idle(self) -> int:
        return self.connections - self.busy

    def has_spares(self) -> bool:
        return self._watched_for >= _KNOWN_AFTER and self._usual_idle >= _MIN_SPARE

    def was_often_idle(self) -> bool:
        """As an app's is. So is that of workers who start one by one, but never steadily."""
        return self._steady_for >= _STEADY_AFTER and self._idle_share >= 0.5

    def is_overtaxed(self, now: float) -> bool:
        """Then its connections are as busy as workers, but because requests wait for them."""
        has_no_rest = now - self._rested_at > _NO_REST_FOR
        return self.was_often_idle() and (has_no_rest or self.is_running_out(now))

    def _is_low(self) -> bool:
        return self._idle() <= max(1.0, _LOW * self._usual_idle)
