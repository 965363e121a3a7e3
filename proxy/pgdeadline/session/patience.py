"""How long a server may take over work that should have ended, before the proxy gives up on it."""

from math import inf
from typing import Final

# However alive it seems, a server gets this many times give_up_after in all.
MAX_PATIENCE: Final = 60
# A cancel that is being worked on gets this many times give_up_after. Pgpool takes 1 s a node.
_CANCEL_PATIENCE: Final = 4
# The same for a COMMIT, which takes no notice of cancels while it writes to disk.
_COMMIT_PATIENCE: Final = 10


class Patience:
    """A countdown that stands still while the delay is the proxy's own."""

    def __init__(self, give_up_after: float) -> None:
        self._give_up_after = give_up_after
        self._silence_ends = inf
        self._all_ends = inf
        self._cancel_ends = 0.0
        self._paused_at = inf

    def is_started(self) -> bool:
        return self._all_ends != inf

    def is_used_up(self, now: float) -> bool:
        return min(now, self._paused_at) >= self._all_ends

    def ends_at(self, is_busy: bool, cancel_in_flight: bool) -> float:
        """`is_busy`: the server has a good reason for its silence."""
        if self._paused_at != inf:
            return inf
        at = self._all_ends if is_busy else self._silence_ends
        return max(at, self._cancel_ends) if cancel_in_flight else at

    def start(self, now: float, commits: bool) -> None:
        if not self.is_started():
            self._silence_ends = now + (_COMMIT_PATIENCE if commits else 1) * self._give_up_after
            self._all_ends = now + MAX_PATIENCE * self._give_up_after

    def clear(self) -> None:
        self._silence_ends = self._all_ends = self._paused_at = inf

    def extend(self, now: float) -> None:
        """The server has shown that it is alive."""
        if self.is_started():
            ends = min(now, self._paused_at) + self._give_up_after
            self._silence_ends = min(max(ends, self._silence_ends), self._all_ends)

    def note_work_over(self, now: float) -> None:
        """Only a cancel's answer is still to come, and that gets none of a COMMIT's extra time."""
        self._silence_ends = min(self._silence_ends, now + self._give_up_after)

    def note_first_cancel(self, now: float) -> None:
        self._cancel_ends = now + _CANCEL_PATIENCE * self._give_up_after

    def pause(self, now: float) -> None:
        self._paused_at = min(self._paused_at, now)

    def resume(self, now: float) -> None:
        if self._paused_at != inf:
            paused = now - self._paused_at
            self._silence_ends += paused
            self._all_ends += paused
            self._cancel_ends += paused
            self._paused_at = inf
