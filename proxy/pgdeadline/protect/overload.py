"""Shares out the server while it has more work than it can do.

Only a transaction's first statement ever waits, so no waiter holds a lock, and a transaction that
is idle holds no slot.
"""

from collections import deque
from collections.abc import Collection
from math import inf
from typing import Final

from pgdeadline.durations import show_duration
from pgdeadline.protect.capacity import SLOWED, STEP, Capacity
from pgdeadline.protect.crowd import Crowd
from pgdeadline.protect.line import FAR_LESS, Line
from pgdeadline.protect.pauses import Pauses
from pgdeadline.protect.pool import Pool
from pgdeadline.protect.restraint import Action, Kind, Restraint, Restraints
from pgdeadline.protect.symptoms import SEVERAL, Symptoms
from pgdeadline.protect.work import Query, Run, Stage

MAX_WAITING: Final = 2000
MAX_DELAY: Final = 1.0  # of work without a budget, which then starts all the same
_SLOT_LASTS: Final = 1.0  # what runs for longer than is usual may be waiting for a lock
# A slot is kept this long for a statement that is about to start, or for a transaction's next. Any
# longer, and it might be waiting for one who needs that slot.
_KEPT_FOR: Final = 0.05
_MIN_WAIT: Final = 0.02  # or a client that tries again at once would spin
_TIMEOUTS: Final = 3  # in a second, which show that waiting will not get everyone through
_HAD_TIME: Final = 0.8  # of its budget, so that it was not the wait that made it late
_LONG_LINE: Final = 12  # fewer do little harm if they all start at once
_MAX_IN_TURN: Final = 100  # to let in more in their order would stall the event loop
_STUCK: Final = 200  # times as long as its last successes
_STUCK_IF_OVERTAKEN: Final = 4  # by a copy that began later
_ONSET: Final = 1.0
_LET_UP_AFTER: Final = 0.2  # seconds in which nothing had to wait
_SOON_STALE: Final = 4  # times as fast as usual, for what was measured before that
_OVER_AFTER: Final = 2.0


class Overload:
    def __init__(
        self, restraints: Restraints, pauses: Pauses, woken: list[Run], enforces: bool
    ) -> None:
        self.restraint: Restraint | None = None
        self._restraints = restraints
        self._pauses = pauses
        self._woken = woken
        self._enforces = enforces
        self._capacity = Capacity()
        self._line = Line()
        self._holders: dict[Run, None] = {}  # of slots, the oldest first
        self._symptoms = Symptoms(self._capacity)
        self._crowd = Crowd(self._capacity, self._line)
        self._follows_pause = False
        self._timeouts: deque[float] = deque(maxlen=_TIMEOUTS)
        self._needed_at = self._refused_at = -inf

    def holders(self) -> Collection[Run]:
        return self._holders

    def is_calm(self) -> bool:
        return self.restraint is None and not self._symptoms.is_piled_up(self._line.in_use)

    def slowdown(self) -> float:
        return max(1.0, self._capacity.slowdown())

    def coming_slowdown(self) -> float:
        """Of those that run now, who may be far more than ran beside those that have ended."""
        if self.restraint is None:
            return self.slowdown()
        return max(self.slowdown(), self._capacity.slowdown_among(self._line.in_use))

    def is_one_of_many(self, query: Query) -> bool:
        """Whether it is too small a part of an overload to be blamed on its own."""
        is_overloaded = self.restraint is not None or self._symptoms.have_several_overrun()
        return is_overloaded and len(query.copies) < max(SEVERAL, self._line.in_use / 8)

    def may_hold(self, query: Query, now: float) -> bool:
        if self.restraint is None or _waits_for_locks(query):
            return False
        return not query.is_unaffected or now - query.led_to_load_at < _OVER_AFTER

    def ask(self, run: Run, now: float) -> None:
        line, restraint = self._line, self.restraint
        run.asked_at = now
        line.add(run)
        if restraint is None or (run.query.share.waiting == 1 and self._may_start(run, now)):
            self._admit(run, now)
            return
        self._needed_at = now
        self._restraints.count(restraint, Action.DELAYED)
        run.gives_up_at = now + MAX_DELAY
        if run.budget < inf:
            run.gives_up_at = run.due - self._time_to_keep(run, now)
        if line.waiting > MAX_WAITING:
            self._give_up(run, f"{MAX_WAITING} statements were waiting", now)
        elif run.gives_up_at <= now:
            self._decide_overdue(run, now)  # it has no time to wait for a tick
        elif not run.is_like_worker and self._crowds_pool(run.pool, now):
            other = line.least_deserving(run, now)
            if other is not None and now - other.asked_at >= _MIN_WAIT:
                self._give_up(other, "those that waited were using up the app's pool", now)

    def note_begun(self, run: Run, now: float) -> None:
        query, restraint = run.query, self.restraint
        if restraint is not None and not run.enforced and run.opener is None:
            self._note_observed(run, restraint, now)
        if _waits_for_locks(query) or (query.is_unaffected and not run.has_slot):
            return
        # Only a transaction's first query can be held back, so it pays for the ordinary later ones.
        is_ordinary = query.history.count > 0 and query.trouble is None
        if run.opener is not None and is_ordinary and not run.has_slot:
            run.payer, run.opener.led_to_load_at = run.opener, now
        self._holders[run] = None
        lasts = max(_SLOT_LASTS, 2 * query.history.usual * self.slowdown())
        self._line.take_slot(run, now + lasts, now)

    def note_pace(self, run: Run, now: float) -> None:
        """Of any success, even a query's first."""
        if run.has_slot:
            run.query.pace.note(now - run.began, self._line.running_beside(run, now))

    def note_success(self, run: Run, now: float) -> None:
        """Call it before its query's history takes it in."""
        query, history, took = run.query, run.query.history, now - run.began
        if query.locks_rows:
            return  # its time is mostly others' locks
        may_have_queued = self.restraint is None and self._symptoms.may_be_row_wait(run, now)
        if run.slot_until < inf and not (query.is_unaffected or may_have_queued):
            running = self._line.running_beside(run, now)
            is_limited = self.restraint is not None and running <= self._capacity.limit + 1
            if is_limited and (self._has_let_up(now) or self._symptoms.is_any_at_pace(now)):
                history.check_guess(took)
            self._capacity.note_success(took, history.usual, history.slowdown_of(took), running)
        if took > run.budget / 8 and self.restraint and self.restraint.since <= run.began:
            self._capacity.grow_slowly()
        self._symptoms.note_success(run, self.restraint is not None, now)

    def note_timeout(self, run: Run, now: float) -> None:
        """Refused workers lose far more than a few that are late, or late because they waited."""
        had_time = now - run.began >= _HAD_TIME * run.budget
        if not self._crowd.is_workers(now) or (had_time and self._capacity.wastes_much()):
            self._timeouts.append(now)

    def note_overrun(self, run: Run, now: float) -> None:
        query = run.query
        is_hopeless = query.trouble is not None and now - query.succeeded_at > 1.0
        if not (is_hopeless or _is_stuck(run)):  # those are no sign of load
            self._symptoms.note_overrun(query, now)
            if run.slot_until < inf:
                self._capacity.note_overrun(now - run.began, self._line.running_beside(run, now))

    def note_ended(self, run: Run, now: float) -> None:
        restraint = self.restraint
        if run.stage is Stage.WAITING:
            self._line.remove(run)
        elif restraint is not None and run.stage is Stage.RUNNING and run.slot_until < inf:
            took = now - run.began
            if run.began < restraint.since:  # then most of that was a wait for a core
                took = min(took, SLOWED * run.query.history.usual)
            run.payer.share.charge(took, now)
            run.query.login.share.charge(took, now)
        if now - run.payer.led_to_load_at < _OVER_AFTER:
            run.slot_until = min(run.slot_until, now + _KEPT_FOR)
        else:
            self.release(run, now)

    def release(self, run: Run, now: float) -> None:
        if run.has_slot:
            del self._holders[run]
            self._line.free_slot(run, now)
            self._fill(now)

    def tick(self, seconds: float, queries: Collection[Query], now: float) -> None:
        self._capacity.fade(seconds * (_SOON_STALE if self._has_let_up(now) else 1))
        for run in list(self._holders):
            if run.slot_until <= now or (run.query.trouble and run.payer is not run.query):
                del self._holders[run]
                self._line.free_slot(run, now)
        restraint, running = self.restraint, self._line.in_use
        self._symptoms.tick(running, now)
        since = self._pauses.running_since(now)
        if restraint is None:
            evidence = self._symptoms.evidence(self._holders, since, now)
            if evidence:
                self._begin(evidence, since, now)
            elif self._symptoms.learn(running, seconds):
                _accept_recent_times(queries)
                self._capacity.forget_slowdown()
        elif now - self._needed_at >= _OVER_AFTER and not self._line.waiting:
            self._restraints.end(restraint, "nothing has had to wait", now)
            self.restraint = None
        else:
            is_onset = now - restraint.since < _ONSET
            so_far = self._symptoms.slowdown_so_far(self._holders, since, now) if is_onset else 1.0
            if self._capacity.adjust(running, so_far, now - self._needed_at < STEP, now):
                _accept_recent_times(queries)
            restraint.limit = self._capacity.limit
            self._review_waiters(now)

    def _begin(self, evidence: str, since: float, now: float) -> None:
        capacity, running = self._capacity, self._line.in_use
        capacity.begin(running, self._symptoms.is_blind(self._holders, now))
        so_far = self._symptoms.slowdown_so_far(self._holders, since, now)
        capacity.adjust(running, so_far, False, now)
        self.restraint = Restraint(Kind.OVERLOAD, self._enforces, evidence, now)
        self.restraint.limit, self._needed_at = capacity.limit, now
        self._follows_pause = self._pauses.is_catching_up(now)
        self._crowd.begin(self._symptoms.piled_since(now), now)
        self._restraints.begin(self.restraint)

    def _time_to_keep(self, run: Run, now: float) -> float:
        """Of its budget, to run in. While all may yet get through, the wait is worth a risk."""
        expected, left = (run.query.history.usual or inf) * self.slowdown(), run.due - now
        if self._is_turning_away(now):
            return min(3 * expected + run.budget / 10, 0.8 * left)
        return _time_needed(run, self.slowdown()) if expected < inf else 0.5 * left

    def _review_waiters(self, now: float) -> None:
        waiters = self._line.waiters()
        self._crowd.look(waiters, self._holders, now)
        spares_workers = self._crowd.may_be_workers(now) and not self._is_turning_away(now)
        for run in waiters:
            self._needed_at = now
            trouble = run.query.trouble
            if run.stage is not Stage.WAITING:
                continue
            if spares_workers and self._crowd.is_wait_a_risk(run, now):
                self._admit_up_to(run, now)
            elif run.gives_up_at <= now:
                self._decide_overdue(run, now)
            elif trouble is not None and trouble.is_proven and trouble.trial is not None:
                self._woken.append(run)  # its own restraint may refuse it now
        self._fill(now)

    def _decide_overdue(self, run: Run, now: float) -> None:
        """Until work is being lost it starts past the limit, but in a flood only as a last hope."""
        is_backlog = self._is_catching_up(now) and now - self._refused_at >= 1.0
        line, limit = self._line, self._capacity.limit
        is_long = line.in_use >= 2 * limit and line.waiting >= _LONG_LINE
        is_flood = is_long and self._crowd.is_familiar()
        is_lost, left = self._is_turning_away(now), run.due - now
        if is_flood and run.budget < inf and not (is_lost or is_backlog):
            if left > _time_needed(run, 1.0):
                return  # what is in the server may yet drain
            is_lost = left < run.query.history.usual * self.slowdown()
        if is_lost and not (is_backlog or self._capacity.has_room()):
            self._give_up(run, "it would have had too little of its budget left", now)
        else:
            self._admit(run, now)
            self._woken.append(run)

    def _has_let_up(self, now: float) -> bool:
        return self.restraint is not None and now - self._needed_at >= _LET_UP_AFTER

    def _is_catching_up(self, now: float) -> bool:
        """After a pause. A silence that comes later is only the flood's backlog at work."""
        return self._follows_pause and self._pauses.is_catching_up(now)

    def _may_start(self, run: Run, now: float) -> bool:
        line, limit = self._line, self._capacity.limit
        # Workers run past the limit, and light work must not wait until they are back under it.
        if self._crowd.may_be_workers(now):
            limit = max(limit, line.in_use // FAR_LESS)
        return line.may_start(run, limit, self.slowdown(), now)

    def _note_observed(self, run: Run, restraint: Restraint, now: float) -> None:
        if self.may_hold(run.query, now) and not self._may_start(run, now):
            self._needed_at = now
            if not restraint.enforced:
                self._restraints.count(restraint, Action.DELAYED)

    def _crowds_pool(self, pool: Pool, now: float) -> bool:
        """The workers of a batch only look like a pool that has grown."""
        if 4 * pool.waiting < pool.connections or not pool.has_no_room_to_wait(now):
            return False
        if self._capacity.has_room():
            return False
        is_sure = self._capacity.is_confirmed() and not self._is_catching_up(now)
        is_app = pool.was_often_idle() or self._crowd.is_familiar()
        return is_sure and is_app and not self._crowd.is_workers(now)

    def _is_turning_away(self, now: float) -> bool:
        """A fixed number of workers only has to wait, so until work is lost nothing is refused."""
        timeouts = self._timeouts
        is_losing = len(timeouts) == _TIMEOUTS and now - timeouts[0] < 1.0
        return is_losing or now - self._refused_at < 1.0

    def _fill(self, now: float) -> None:
        while self._line.waiting:
            run = self._line.next(now)
            if run is None or not self._may_start(run, now):
                return
            # Once some must be refused, oldest first would only make all the others late.
            if self._is_turning_away(now) and not self._has_time_for_all(run):
                run = self._line.newest_like(run)
            self._admit(run, now)
            self._woken.append(run)

    def _has_time_for_all(self, like: Run) -> bool:
        """If so, to pass over the oldest would itself cause the refusals that keep it going."""
        expected = (like.query.history.usual or inf) * self.slowdown()
        wait = self._line.waiting * expected / self._capacity.limit
        return wait < 0.8 * (like.gives_up_at - like.asked_at)  # it is only an average

    def _admit_up_to(self, last: Run, now: float) -> None:
        """With those whose turn comes before it, unless nothing shows that they would finish."""
        line, is_workers = self._line, self._crowd.is_workers(now)
        while last.stage is Stage.WAITING:
            run = line.next(now) if line.waiting <= _MAX_IN_TURN else None
            if run is None or not (is_workers or run.query.history.count):
                run = last
            self._admit(run, now)
            self._woken.append(run)

    def _admit(self, run: Run, now: float) -> None:
        self._line.remove(run)
        run.stage = Stage.ADMITTED
        self._holders[run] = None
        self._line.take_slot(run, now + _KEPT_FOR, now)

    def _give_up(self, run: Run, why: str, now: float) -> None:
        restraint = self.restraint
        if run.budget == inf or restraint is None:
            self._admit(run, now)
        else:
            self._line.remove(run)
            run.stage, self._refused_at = Stage.REFUSED, now
            self._crowd.note_refusal()
            run.refusal = (
                f"the server is overloaded, so protect runs {restraint.limit} statements at once. "
                f"This one waited {show_duration(now - run.asked_at)}, and {why}"
            )
            self._restraints.count(restraint, Action.REFUSED)
        self._woken.append(run)


def _is_stuck(run: Run) -> bool:
    """Load would have slowed the copies that ran beside it too."""
    times = _STUCK_IF_OVERTAKEN if run.query.newest_success > run.began else _STUCK
    return 0 < run.query.history.recent < run.budget / times


def _time_needed(run: Run, slowdown: float) -> float:
    return 1.5 * run.query.history.usual * slowdown + run.budget / 20


def _accept_recent_times(queries: Collection[Query]) -> None:
    for query in queries:
        query.history.accept_recent()


def _waits_for_locks(query: Query) -> bool:
    trouble = query.trouble
    return query.waits_by_design or (trouble is not None and trouble.restraint.kind is Kind.ROW)
