"""Who it is that waits in one overload.

Users keep coming however slow the server is, so some must be turned away. A job worker sends its
next statement only when the last is answered, so workers merely take longer, and one that is
refused comes straight back.

While workers are still starting, they grow as users do. So any crowd may be workers until it is so
large that it uses up a pool or, all running at once, would miss budgets, or until it grows so fast
that it is about to be that large.
"""

from collections import deque
from collections.abc import Collection
from math import inf
from typing import Final

from pgdeadline.protect.capacity import Capacity
from pgdeadline.protect.line import Line
from pgdeadline.protect.pool import Pool
from pgdeadline.protect.symptoms import SEVERAL
from pgdeadline.protect.work import Query, Run, Stage

_FAMILIAR_AFTER: Final = 2.0
_NEW_FOR: Final = 0.2  # a line that hardly moves is full of those who came while it formed
_REMEMBERED: Final = 0.5
_HELPS_WITHIN: Final = 0.5  # the time that a limit needs to show whether it does
_STARTING_FOR: Final = 1.0
_LEVEL_FOR: Final = 12  # ticks
_LEVEL_WITHIN: Final = 6
_GROWTH_OVER: Final = 6  # ticks
_LOOK_AHEAD: Final = 12  # ticks
# Shares of a budget.
_FITS: Final = 0.9
_MARGIN: Final = 0.1  # which is also how long one waits who may be a user
_WORKERS_WAIT: Final = 0.02


class Crowd:
    def __init__(self, capacity: Capacity, line: Line) -> None:
        self._capacity = capacity
        self._line = line
        self._piled_at = self._limited_at = self._grew_at = 0.0
        self._is_familiar = self._has_outgrown = self._will_outgrow = self._has_lost_some = False
        self._workers_at = -inf
        self._sizes = deque([0], maxlen=_LEVEL_FOR)

    def begin(self, piled_at: float, now: float) -> None:
        self._piled_at, self._limited_at, self._workers_at = piled_at, now, -inf
        self._grew_at = now
        self._is_familiar = self._has_outgrown = self._will_outgrow = self._has_lost_some = False
        self._sizes = deque([0], maxlen=_LEVEL_FOR)

    def is_familiar(self) -> bool:
        """Whether many of them are queries that were in use before the overload."""
        return self._is_familiar

    def is_workers(self, now: float) -> bool:
        """Who may well all get through."""
        return now - self._workers_at < _REMEMBERED and not self._has_lost_some

    def may_be_workers(self, now: float) -> bool:
        is_too_large = self._has_outgrown or self._will_outgrow
        return self.is_workers(now) or not (is_too_large or self._has_lost_some)

    def is_wait_a_risk(self, run: Run, now: float) -> bool:
        """Other replicas may take the time that we leave, and then our workers only run late."""
        line, query, is_workers = self._line, run.query, self.is_workers(now)
        waited = now - run.asked_at
        if not query.history.count:
            return is_workers and waited >= _MARGIN * run.budget
        if waited < (_WORKERS_WAIT if is_workers else _MARGIN) * run.budget:
            return False
        slowed = query.history.usual * max(1.0, self._capacity.slowdown())
        took = max(query.history.recent, min(slowed, self._time_among(query, line.in_use)))
        if took > run.budget:
            return False  # to start would not save it
        # Its recent times lag behind while more are let in.
        if_all_start = max(
            took * (1 + line.waiting / max(1, line.in_use)),
            self._time_among(query, line.in_use + line.waiting),
        )
        room = 3 if now - self._grew_at < _STARTING_FOR else 2  # more may yet be starting
        return run.due - now < room * if_all_start + _MARGIN * run.budget

    def note_refusal(self) -> None:
        self._has_lost_some = True

    def look(self, waiters: list[Run], holders: Collection[Run], now: float) -> None:
        """Call it at each tick."""
        runs = [*waiters, *holders]
        in_use = sum(run.query.in_use_since <= self._piled_at - _FAMILIAR_AFTER for run in runs)
        self._is_familiar = 4 * in_use > len(runs)
        if not self._has_outgrown and self._is_too_large(runs, len(runs), now):
            self._has_outgrown, self._limited_at = True, now
        self._sizes.append(len(runs))
        # Where other replicas cause the slowdown, our line grows only because we hold it back.
        is_ours = self._line.in_use >= 2 * self._capacity.slowdown()
        coming = self._coming() if is_ours and not self._has_outgrown else 0
        self._will_outgrow = coming > 0 and self._is_too_large(runs, len(runs) + coming, now)
        is_level = len(runs) <= self._sizes[0] + _LEVEL_WITHIN
        self._grew_at = self._grew_at if is_level else now
        # Workers that take turns on a pool's connections show only in that they get no more. So do
        # users at the server's capacity, but theirs are known queries, and the limit helps them
        # unless other replicas take what it leaves.
        helps = now - self._limited_at < _HELPS_WITHIN or self._capacity.has_helped()
        take_turns = is_level and not (helps and self._is_familiar)
        new = [run for run in runs if now - run.asked_at < _NEW_FOR]
        workers = sum(
            run.is_like_worker or (take_turns and not self._are_more_waiting(run.pool, now))
            for run in new
        )
        if new and 3 * workers >= 2 * len(new):
            self._workers_at = now

    def _are_more_waiting(self, pool: Pool, now: float) -> bool:
        """For a connection, where we cannot count them."""
        return pool.is_overtaxed(now) or (self._is_familiar and pool.has_no_room_to_wait(now))

    def _coming(self) -> int:
        """How many more there will soon be. It skips the 0 that the sizes begin with."""
        ticks = min(_GROWTH_OVER, len(self._sizes) - 2)
        return (self._sizes[-1] - self._sizes[-1 - ticks]) * _LOOK_AHEAD // ticks if ticks else 0

    def _is_too_large(self, runs: list[Run], size: int, now: float) -> bool:
        """In a crowd the luckiest end first, so it also goes by the age of those that still run."""
        overdue = sum(
            (now - run.began) * size > _FITS * run.budget * self._line.running_beside(run, now)
            for run in runs
            if run.stage is Stage.RUNNING and run.query.history.count
        )
        return overdue >= SEVERAL or not all(self._fits(run, size, now) for run in runs)

    def _fits(self, run: Run, running: int, now: float) -> bool:
        if self._is_familiar and run.pool.has_no_room_to_wait(now):
            return False
        return self._time_among(run.query, running) <= _FITS * run.budget

    def _time_among(self, query: Query, running: int) -> float:
        """Each guess can be too long: a usual time that was learned under load, or a calm pace."""
        by_usual = query.history.usual * self._capacity.slowdown_among(running)
        return min(by_usual, query.pace.among(running))
