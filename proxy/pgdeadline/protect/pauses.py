"""Notices when the whole server, or its disk, stands still. That is no query's fault."""

from math import exp, inf
from typing import Final

_WAITERS: Final = 3
_SILENCE: Final = 0.15
_LONGEST: Final = 5.0  # after this it is taken to be some of the work that is stuck
_FLOOD: Final = 4
_MEMORY: Final = 10.0
_CATCH_UP: Final = 4  # times its length, for the work that has piled up in the apps


class _Silence:
    """Several statements that should be quick wait, and nothing like them is answered."""

    def __init__(self) -> None:
        self.waiting = 0
        self._since = inf
        self._added = self._seconds = 0.0  # these fade

    def fade(self, seconds: float) -> None:
        factor = exp(-seconds / _MEMORY)
        self._added, self._seconds = self._added * factor, self._seconds * factor + seconds

    def add(self, now: float) -> None:
        self.waiting += 1
        self._added += 1
        if self.waiting == _WAITERS:
            self._since = now

    def length(self, now: float) -> float:
        length = now - self._since
        if not _SILENCE <= length < _LONGEST:
            return 0.0
        # A flood silences a server too, but then far more wait than usually come in that time.
        usual = (self._added - self.waiting) * (length + _SILENCE) / max(self._seconds, _SILENCE)
        return 0.0 if self.waiting > _FLOOD + 2 * usual else length

    def end(self, was_waiting: bool, now: float) -> float:
        length = self.length(now)
        self.waiting -= was_waiting
        self._since = now if self.waiting >= _WAITERS else inf
        return length


class Pauses:
    def __init__(self) -> None:
        self._answers, self._commits = _Silence(), _Silence()
        self._ended_at = self._caught_up_at = -inf
        # When the last to begin of those that succeeded began.
        self._newest_answer = self._newest_commit = -inf

    def tick(self, seconds: float) -> None:
        self._answers.fade(seconds)
        self._commits.fade(seconds)

    def note_begun(self, is_quick: bool, commits: bool, now: float) -> None:
        if is_quick:
            self._answers.add(now)
            if commits:
                self._commits.add(now)

    def note_ended(self, is_quick: bool, commits: bool, began: float, ok: bool, now: float) -> None:
        length = self._answers.end(is_quick, now)
        if commits:
            length = max(length, self._commits.end(is_quick, now))
        if length:
            self._ended_at = now
            self._caught_up_at = max(self._caught_up_at, now + _CATCH_UP * length)
        if ok:
            self._newest_answer = max(self._newest_answer, began)
            if commits:
                self._newest_commit = max(self._newest_commit, began)

    def running_since(self, now: float) -> float:
        """No statement is blamed for the time before this."""
        is_paused = self._answers.length(now) > 0 or self._commits.length(now) > 0
        return now if is_paused else self._ended_at

    def is_catching_up(self, now: float) -> bool:
        return now < self._caught_up_at or self.running_since(now) == now

    def has_served_since(self, began: float, commits: bool) -> bool:
        """Whether something that began later has succeeded, and has committed if need be."""
        return (self._newest_commit if commits else self._newest_answer) > began
