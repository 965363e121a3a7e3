"""The slots of an overloaded server, and the line for them.

A free slot goes to the highest priority, then to the login that has used least, then to its query
that has used least. Order alone would leave short work waiting for long work to end, so whoever has
less than an equal share starts at once, even past the limit.
"""

from itertools import islice
from math import inf
from typing import Final

from pgdeadline.policy.rule import Priority
from pgdeadline.protect.work import Login, Query, Run, Stage

_UNKNOWN_TIME: Final = 1.0
FAR_LESS: Final = 3  # than the average. Were just less enough, a pile would never shrink
_COMPARED: Final = 64  # of one login's lanes at a time. The others come up in turn

Lanes = dict[Query, dict[Run, None]]  # each with its oldest first


class Line:
    def __init__(self) -> None:
        self.in_use = 0
        self.waiting = 0
        self._by_priority = [0] * len(Priority)  # slots in use
        self._active_logins = 0
        self._lanes: dict[int, dict[Login, Lanes]] = {}  # by rank. Nothing in it is empty
        self._slot_seconds = self._counted_at = 0.0

    def waiters(self) -> list[Run]:
        return [
            run
            for logins in self._lanes.values()
            for lanes in logins.values()
            for lane in lanes.values()
            for run in lane
        ]

    def take_slot(self, run: Run, until: float, now: float) -> None:
        run.slot_until, run.slot_seconds_before = until, self._count_seconds(now)
        if not run.has_slot:
            run.has_slot = True
            self._change(run, 1, 0)

    def free_slot(self, run: Run, now: float) -> None:
        if run.has_slot:
            self._count_seconds(now)
            run.has_slot = False
            self._change(run, -1, 0)

    def running_beside(self, run: Run, now: float) -> float:
        """How many slots were in use on average while it ran."""
        seconds = self._count_seconds(now) - run.slot_seconds_before
        return seconds / (now - run.began) if now > run.began else 1.0

    def add(self, run: Run) -> None:
        run.stage = Stage.WAITING
        lanes = self._lanes.setdefault(_rank(run), {}).setdefault(run.query.login, {})
        lanes.setdefault(run.query, {})[run] = None
        self._change(run, 0, 1)

    def remove(self, run: Run) -> None:
        logins, query = self._lanes[_rank(run)], run.query
        lanes = logins[query.login]
        lane = lanes.pop(query)
        del lane[run]
        if lane:
            lanes[query] = lane  # behind the others
        elif not lanes:
            del logins[query.login]
            if not logins:
                del self._lanes[_rank(run)]
        self._change(run, 0, -1)

    def next(self, now: float) -> Run | None:
        """The oldest of the query whose turn it is."""
        if not self._lanes:
            return None
        logins = self._lanes[min(self._lanes)]
        lanes = logins[min(logins, key=lambda each: each.share.level(now))]
        best, least = None, inf
        for query in islice(lanes, _COMPARED):  # compiled, this is far quicker than `min`
            level = query.share.level(now)
            if level < least:
                best, least = lanes[query], level
        return None if best is None else next(iter(best))

    def newest_like(self, run: Run) -> Run:
        return next(reversed(self._lanes[_rank(run)][run.query.login][run.query]))

    def least_deserving(self, like: Run, now: float) -> Run | None:
        """The waiter that should leave, to make room in this one's pool."""
        worst: Run | None = None
        worst_level = -inf
        for rank in sorted(self._lanes, reverse=True):
            for query, lane in self._lanes[rank].get(like.query.login, {}).items():
                level = query.share.level(now) + len(lane)
                if level > worst_level:
                    for run in lane:
                        if run.pool is like.pool and run.budget < inf:
                            worst, worst_level = run, level
                            break
            if worst is not None:
                break
        return worst

    def may_start(self, run: Run, limit: int, slowdown: float, now: float) -> bool:
        """For one that waits, or only would have."""
        priority, query, login = _rank(run), run.query, run.query.login
        if self.in_use < limit:
            return True
        if any(rank < priority for rank in self._lanes):
            return False
        if sum(self._by_priority[: priority + 1]) < limit:
            return True
        # Each that starts past the limit slows the next, or all rare queries would start together.
        expected = query.history.usual * slowdown * self.in_use / limit or _UNKNOWN_TIME
        logins = self._active_logins + (not login.share.is_active())
        allowed, running = limit / logins, login.share.running
        if logins > 1 and (
            running + 1 <= max(limit, self.in_use / FAR_LESS) / logins
            or (running <= limit and login.share.lately(now) + expected < allowed)
        ):
            return True
        queries = login.active_queries + (not query.share.is_active())
        return queries > 1 and (
            query.share.running + 1 <= running / FAR_LESS / queries
            or query.share.level(now) + expected * max(1.0, running / limit) < allowed / queries
        )

    def _count_seconds(self, now: float) -> float:
        self._slot_seconds += self.in_use * (now - self._counted_at)
        self._counted_at = now
        return self._slot_seconds

    def _change(self, run: Run, running: int, waiting: int) -> None:
        query, login = run.payer, run.query.login
        self.in_use += running
        self.waiting += waiting
        run.pool.waiting += waiting
        self._by_priority[_rank(run)] += running
        self._active_logins -= login.share.is_active()
        login.active_queries -= query.share.is_active()
        login.share.running += running
        login.share.waiting += waiting
        query.share.running += running
        query.share.waiting += waiting
        self._active_logins += login.share.is_active()
        login.active_queries += query.share.is_active()


def _rank(run: Run) -> int:
    """An enum's `value` would be a call into Python for each statement."""
    return 1 if run.priority is Priority.NORMAL else 0 if run.priority is Priority.HIGH else 2
