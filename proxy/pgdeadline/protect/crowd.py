"""Who it is that waits in one overload.

Users keep coming however slow the server is, so some must be turned away. A job worker sends its
next statement only when the last is answered, so workers merely take longer, and one that is
refused comes straight back.
"""

from collections import deque
from collections.abc import Collection
from math import inf
from typing import Final

from pgdeadline.protect.work import Run

_FAMILIAR_AFTER: Final = 2.0
_STRANGE_WITHIN: Final = 1.0  # seconds between a query's first use and the pile
_NEW_FOR: Final = 0.2  # a line that hardly moves is full of those who came while it formed
_REMEMBERED: Final = 0.5
_LEVEL_FOR: Final = 12  # ticks
_LEVEL_WITHIN: Final = 6


class Crowd:
    def __init__(self, since: float) -> None:
        self._since = since
        self._is_familiar = self._is_strange = self._is_too_large = False
        self._workers_at = -inf
        self._sizes = deque([0], maxlen=_LEVEL_FOR)

    def is_familiar(self) -> bool:
        """Whether many of them are queries that were in use before the overload."""
        return self._is_familiar

    def is_workers(self, now: float) -> bool:
        """Who may well all get through."""
        return now - self._workers_at < _REMEMBERED and not self._is_too_large

    def may_be_workers(self, now: float) -> bool:
        """While they are still starting they grow as users do, but their queries came with them."""
        return self.is_workers(now) or (self._is_strange and not self._is_too_large)

    def note_refusal(self) -> None:
        self._is_too_large = True

    def look(self, waiters: list[Run], holders: Collection[Run], helps: bool, now: float) -> None:
        """Call it at each tick. The limit `helps` unless other replicas take what it leaves."""
        runs = [*waiters, *holders]
        self._is_familiar = _were_many_in_use(runs, self._since - _FAMILIAR_AFTER)
        self._is_strange = not _were_many_in_use(runs, self._since - _STRANGE_WITHIN)
        self._sizes.append(len(runs))
        # Workers that take turns on a pool's connections show only in that they get no more. So do
        # users at the server's capacity, but theirs are known queries, and the limit helps them.
        is_level = len(runs) <= self._sizes[0] + _LEVEL_WITHIN
        take_turns = is_level and not (helps and self._is_familiar)
        new = [run for run in runs if now - run.asked_at < _NEW_FOR]
        workers = sum(
            run.is_like_worker or (take_turns and not run.pool.is_overtaxed(now)) for run in new
        )
        if new and 3 * workers >= 2 * len(new):
            self._workers_at = now


def _were_many_in_use(runs: list[Run], before: float) -> bool:
    return 4 * sum(run.query.in_use_since <= before for run in runs) > len(runs)
