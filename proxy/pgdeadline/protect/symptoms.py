"""Tells an overloaded server from one that is only busy, slow or waiting for a lock."""

from collections import deque
from collections.abc import Collection
from math import inf, log, sqrt
from typing import Final

from pgdeadline.durations import show_duration
from pgdeadline.protect.capacity import MAX_WEIGHT, NOT_SLOWED, SEVERE, SLOWED, Capacity
from pgdeadline.protect.work import Query, Run, Stage

MIN_RUNNING: Final = 6
SEVERAL: Final = 4
_LATE_AFTER: Final = 0.25  # seconds, or that share of a shorter budget
_LATE_IF_URGENT: Final = 0.1
_NOTICEABLE: Final = 0.01  # seconds. Anything may take this long now and then
_GROWTH_OVER: Final = 6  # ticks
_LEARNED_AFTER: Final = 40  # ticks
_KNOWN_FOR: Final = 0.5  # seconds
_LATELY: Final = 1.0
_LONGEST_BURST: Final = 2.0
_MEMORY: Final = 10.0  # seconds, of how many usually run


class Symptoms:
    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self._usual_running = self._watched_for = self._slower_for = 0.0
        self._were_running = deque([0] * _LEARNED_AFTER, maxlen=_LEARNED_AFTER)
        self._overruns: deque[float] = deque(maxlen=SEVERAL)
        self._slow_successes: deque[float] = deque(maxlen=2)
        self._piled_at = inf  # when the present pile began
        self._at_pace_at = -inf
        # When each last did, if that was lately.
        self._overran: dict[Query, float] = {}
        self._slowed: dict[Query, float] = {}

    def is_piled_up(self, running: int) -> bool:
        return running >= max(MIN_RUNNING, 2 * self._usual_running)

    def piled_since(self, now: float) -> float:
        return min(self._piled_at, now)

    def have_several_overrun(self) -> bool:
        return len(self._overran) >= SEVERAL

    def is_any_at_pace(self, now: float) -> bool:
        """Whether a query that is well known has just run in its usual time."""
        return now - self._at_pace_at < _LATELY / 10

    def may_be_row_wait(self, run: Run, now: float) -> bool:
        """A line for a row is a pile of much the same write, which after a burst soon drains."""
        is_much_of_pile = run.payer.share.running >= max(2, self._were_running[-1] / SEVERAL)
        return run.query.writes and is_much_of_pile and now - self._piled_at < _LATELY

    def is_wasting_time(self, now: float) -> bool:
        return self._overruns_often(now) and self._capacity.wasted() > 0.5

    def note_overrun(self, query: Query, now: float) -> None:
        self._overruns.append(now)
        self._overran[query] = now
        query.is_unaffected = False

    def note_success(self, run: Run, is_overloaded: bool, now: float) -> None:
        """Also finds the queries that others' slowness does not touch."""
        query, history, took = run.query, run.query.history, now - run.began
        if took >= _NOTICEABLE and history.slowdown_of(took) >= 2 * SLOWED:
            self._slow_successes.append(now)
            self._slowed[query] = now
        if history.is_settled() and max(history.slowdown(), took / history.usual) < NOT_SLOWED:
            self._at_pace_at = now
        # Before an overload, to leave out the quick ones would make the rest look like one.
        if not is_overloaded or history.slowdown() >= SLOWED:
            query.is_unaffected = False
        elif (self._slowed or self._overran) and (
            max(history.slowdown(), history.slowdown_of(took)) < NOT_SLOWED
        ):
            # Under load too a few runs are lucky, and those end first.
            oldest = next(iter(query.copies), run)
            is_lucky = now - oldest.began > SLOWED * max(history.usual, min(history.peak, 0.1))
            is_hit = query in self._slowed or query in self._overran
            query.is_unaffected |= history.is_settled() and not (is_lucky or is_hit)

    def tick(self, running: int, now: float) -> None:
        self._overran = {query: at for query, at in self._overran.items() if now - at < _LATELY}
        self._slowed = {query: at for query, at in self._slowed.items() if now - at < _LATELY}
        self._were_running.append(running)
        self._piled_at = min(self._piled_at, now) if self.is_piled_up(running) else inf

    def slowdown_so_far(self, runs: Collection[Run], since: float, now: float) -> float:
        """Of those that still run, which in a flood are all but a few lucky ones.

        A wait for a lock looks the same, but then nothing ends slowly and no more work arrives.
        """
        total = weights = 0.0
        due = 0
        for run in _known_reads(runs):
            usual, age = run.query.history.usual, now - max(run.began, since)
            if age >= usual:  # a younger one shows nothing yet
                weight = min(usual, MAX_WEIGHT)
                total += weight * log(age / usual)
                weights += weight
                due += usual >= _NOTICEABLE / 2
        slow = self._slow_successes
        ends_slowly = len(slow) == 2 and now - slow[0] < _LATELY / 2
        if due < SEVERAL or not (ends_slowly or self._has_more_work(runs, now)):
            return 1.0
        return self._capacity.slowdown_with(total, weights)

    def evidence(self, runs: Collection[Run], since: float, now: float) -> str:
        """Empty if the server is not overloaded. No run is blamed for the time before `since`."""
        running, earlier = len(runs), self._were_running[-_GROWTH_OVER]
        if running < MIN_RUNNING:
            return ""
        usually = f"{self._usual_running:.1f} are" if self._usual_running >= 1 else "hardly any are"
        counts = f"{running} were running, and usually {usually}"
        if self.is_wasting_time(now):
            return f"most of the time went to statements that used up their budgets; {counts}"
        if not self.is_piled_up(running):
            return ""
        slowdown = max(self._capacity.slowdown(), self.slowdown_so_far(runs, since, now))
        if slowdown < SLOWED:
            return ""
        is_flood = self._has_more_work(runs, now)
        # A burst of known queries fills a small pool too, but soon drains.
        is_serious = now - self._piled_at >= _LONGEST_BURST or self.is_blind(runs, now)
        is_short = is_serious and any(run.pool.has_no_room_to_wait(now) for run in runs)
        harms = is_short or self._overruns_often(now)
        after = _LATE_IF_URGENT if is_flood or is_short else inf
        late = [run for run in runs if _is_late(run, now - max(run.began, since), after, harms)]
        late = [run for run in late if not self.may_be_row_wait(run, now)]
        # If the pile has stopped growing, the server keeps up, and is only slower than it was.
        grows = is_flood or running > earlier + 3 * sqrt(earlier)
        if len(late) < SEVERAL or not (grows or harms or slowdown >= SEVERE):
            return ""
        longest = f"some up to {show_duration(now - late[0].began)}"
        return f"queries took {slowdown:.1f} times their usual time, and {longest}; {counts}"

    def is_blind(self, runs: Collection[Run], now: float) -> bool:
        """Whether the usual times may be those under load, as in a new replica."""
        known = sum(_was_known(run) for run in runs if run.stage is Stage.RUNNING)
        return 4 * known < len(runs) or self.is_wasting_time(now)

    def _overruns_often(self, now: float) -> bool:
        return len(self._overruns) == SEVERAL and now - self._overruns[0] < _LATELY

    def _has_more_work(self, runs: Collection[Run], now: float) -> bool:
        """Whether more has lately piled up than would if the server had only stood still.

        It is a ratio, so a replica that sees a part of the traffic finds the same.
        """
        reads = _known_reads(runs)
        if not reads:
            return False
        # Only the later half of the pile's time counts, as a burst that is over will drain.
        seconds = min(_LATE_AFTER, (now - reads[0].began) / 2)
        new = [run.query.history.usual for run in reads if now - run.began < seconds]
        return len(new) >= 3 and sum(new) - max(new) >= SLOWED * self._usual_running * seconds

    def learn(self, running: int, seconds: float) -> bool:
        """Returns True once a mild slowdown has lasted and done no harm. It is the new pace."""
        slowdown = self._capacity.slowdown()
        # At the start of a flood nothing has ended slowly yet, so it learns only from the past.
        earlier = self._were_running[0]
        has_had_work = earlier > 0 or self._watched_for > 0
        if has_had_work and (earlier < self._usual_running or slowdown < NOT_SLOWED):
            self._watched_for = min(self._watched_for + seconds, _MEMORY)
            weight = min(1.0, seconds / self._watched_for)
            self._usual_running += weight * (earlier - self._usual_running)
        is_slower = SLOWED <= slowdown < SEVERE and running >= SEVERAL * slowdown
        self._slower_for = self._slower_for + seconds if is_slower else 0.0
        if self._slower_for < _LATELY:
            return False
        self._usual_running, self._slower_for = float(running), 0.0
        return True


def _was_known(run: Run) -> bool:
    """The quickest runs of a new query end first, so at first it always seems to slow down."""
    history = run.query.history
    return history.count > 0 and run.began - history.began_at >= _KNOWN_FOR


def _known_reads(runs: Collection[Run]) -> list[Run]:
    return [
        run
        for run in runs
        if run.stage is Stage.RUNNING and not run.query.writes and _was_known(run)
    ]


def _is_late(run: Run, age: float, after: float, does_harm: bool) -> bool:
    after = min(after, _LATE_AFTER * min(1.0, run.budget))
    history = run.query.history
    peak = 0.0 if does_harm else history.peak  # a pile that grows slowly takes the peak with it
    return run.stage is Stage.RUNNING and age >= max(after, SLOWED * history.usual, peak)
