"""The two restraints on a single query.

A query whose copies all stall or overrun is confined: a few run, and the rest are refused. One
whose later copies overtake those that are stuck has a stuck row, and gets a short timeout instead,
since a limit would keep out the innocent copies too.

In both, one copy at a time is a trial, so that a recovery shows at once.
"""

from itertools import islice
from math import inf, sqrt
from typing import Final

from pgdeadline.durations import show_duration
from pgdeadline.protect.capacity import NOT_SLOWED
from pgdeadline.protect.pauses import Pauses
from pgdeadline.protect.restraint import Action, Kind, Restraint, Restraints
from pgdeadline.protect.work import SLACK, Query, Run, Trouble

MIN_COPIES: Final = 4  # fewer do no harm that their budgets will not end
_STALLED_AFTER: Final = 0.25
_STUCK_AFTER: Final = 0.1
_MIN_SHORT_TIMEOUT: Final = 0.05
_MIN_IF_POOL_FILLS: Final = 0.01  # of that timeout
_MAX_SHORT_TIMEOUT: Final = 2.0
_OVERRUNS: Final = 3
_FLOOD: Final = 15  # copies a second
_FREE_AFTER: Final = 1.0  # seconds in which it had no need to act


class Troubles:
    def __init__(self, restraints: Restraints, pauses: Pauses, woken: list[Run]) -> None:
        self._restraints = restraints
        self._pauses = pauses
        self._woken = woken
        self._crowded: dict[Query, None] = {}  # with MIN_COPIES, or with a restraint
        self._slowdown = 1.0  # of the whole server

    def refuses(self, query: Query, has_asked: bool) -> Restraint | None:
        trouble = query.trouble
        if trouble is None or not _is_full(query, has_asked):
            return None
        may_be_trial = trouble.trial is None and (has_asked or not query.share.waiting)
        return None if may_be_trial else trouble.restraint

    def short_timeout(self, query: Query, has_asked: bool) -> float:
        """For a copy that starts now."""
        trouble = query.trouble
        if trouble is None:
            return inf
        if trouble.restraint.kind is Kind.ROW:
            return inf if trouble.trial is None else trouble.restraint.timeout
        may_stop = trouble.is_proven or query.writes
        return _short_timeout(query) if may_stop and _is_full(query, has_asked) else inf

    def note_refused(self, query: Query, now: float) -> None:
        if query.trouble is not None:
            query.trouble.acted_at = now
            self._restraints.count(query.trouble.restraint, Action.REFUSED)

    def note_begun(self, run: Run, now: float) -> None:
        query = run.query
        if run.budget == inf or query.waits_by_design or query.stands_for_any:
            return
        trouble = query.trouble
        if trouble is not None:
            if not run.enforced and self.refuses(query, True) is not None:
                self.note_refused(query, now)
                return  # it would not have run, so it shows nothing
            is_row = trouble.restraint.kind is Kind.ROW
            if trouble.trial is None and (
                run.short_timeout == inf if is_row else _is_full(query, True)
            ):
                trouble.trial = run
        query.copies[run] = None
        if len(query.copies) + query.share.waiting >= MIN_COPIES:
            self._crowded[query] = None

    def note_ended(self, run: Run, ok: bool, now: float) -> None:
        query = run.query
        if run not in query.copies:
            return
        if not ok:
            self._check_time(run, now + SLACK)
        self._forget(run)
        if ok:
            query.newest_success = max(query.newest_success, run.began)
            query.succeeded_at, query.overruns = now, 0
            if now - run.began >= _STUCK_AFTER or _has_outlasted_many(run):
                query.moves_until = now + max(_STUCK_AFTER, now - run.began)
            if query.trouble is not None:
                self._note_success(run, query.trouble, now)

    def note_overrun(self, run: Run, is_one_of_many: bool, now: float) -> None:
        """It has used up a budget that should have been enough."""
        query = run.query
        if run not in query.copies:
            return
        self._forget(run)
        if now - query.overran_at > 2 * run.budget:
            query.overruns = 0
        query.overruns += query.newest_success < run.began
        query.overran_at, trouble = now, query.trouble
        if trouble is None and query.overruns >= _OVERRUNS and query.copies and not is_one_of_many:
            evidence = (
                f"{query.overruns} copies in a row used up their budget of "
                f"{show_duration(run.budget)}, and {len(query.copies)} more were running"
            )
            trouble = self._restrain(query, Kind.QUERY, run.enforced, evidence, now)
        if trouble is not None and trouble.restraint.kind is Kind.QUERY:
            trouble.is_proven, trouble.acted_at = True, now
            trouble.restraint.limit = max(1, trouble.restraint.limit // 4)

    def tick(self, slowdown: float, now: float) -> None:
        self._slowdown = slowdown
        since = self._pauses.running_since(now)
        for query in list(self._crowded):
            trouble = query.trouble
            if trouble is not None:
                self._review(query, trouble, since, now)
            elif len(query.copies) + query.share.waiting < MIN_COPIES:
                del self._crowded[query]
            elif query.copies:
                self._look_for_trouble(query, since, now)

    def _look_for_trouble(self, query: Query, since: float, now: float) -> None:
        copies, history = list(query.copies), query.history
        oldest, count = copies[0], len(copies) + query.share.waiting
        age = now - max(oldest.began, since)
        if age < _STUCK_AFTER:
            return
        if query.locks_rows and not _has_overrun(query, now):
            return  # it may mean to wait
        stuck = _overtaken(query, since, now)
        pools = [pool for pool in {run.pool: None for run in copies} if pool.busy <= 4 * count]
        runs_out = any(pool.is_running_out(now) for pool in pools)
        harm = "the app's pool was running out" if runs_out else "the app's pool kept growing"
        usually = f"it usually takes {show_duration(history.usual)}"
        # A replica that has just started knows no pool, but sees one that is all in use.
        is_full = any(pool.busy == pool.connections for pool in pools) and not query.locks_rows
        if is_full and _has_overrun(query, now) and query.writes:
            runs_out, harm = True, "the app's pool was used up"
        spreads = _others_served(copies) >= MIN_COPIES or _has_overrun(query, now)
        if stuck >= MIN_COPIES and spreads and (runs_out or any(p.is_swollen() for p in pools)):
            evidence = (
                f"{stuck} copies were stuck for up to {show_duration(age)} while later ones "
                f"succeeded; {usually}, and {harm}"
            )
            self._stop_stuck(query, oldest.enforced, evidence, now)
        elif (
            age >= max(_STALLED_AFTER, 10 * history.usual, 2 * history.peak)
            and age >= 2 * max(history.usual * self._slowdown, history.recent)
            and (history.is_known() or count >= 2 * MIN_COPIES)
            and _crowds_others_out(copies, count, age, now)
            and not self._pauses.is_catching_up(now)
            and query.newest_success < oldest.began
            and query.succeeded_at < copies[len(copies) // 2].began
            and self._pauses.has_served_since(copies[len(copies) // 2].began, oldest.commits)
            and (runs_out or (history.is_known() and any(pool.is_swollen() for pool in pools)))
        ):
            evidence = (
                f"{count} copies ran for up to {show_duration(age)} and none succeeded, while "
                f"other queries did; {usually if history.count else 'it is new'}, and {harm}"
            )
            self._restrain(query, Kind.QUERY, oldest.enforced, evidence, now)

    def _review(self, query: Query, trouble: Trouble, since: float, now: float) -> None:
        for run in list(query.copies):
            self._check_time(run, now)
        restraint = trouble.restraint
        count = len(query.copies) + query.share.waiting
        if restraint.kind is Kind.ROW:
            trouble.fills_pool |= now - restraint.since >= _STUCK_AFTER and _fills_pool(query)
            least = _MIN_IF_POOL_FILLS if trouble.fills_pool else _MIN_SHORT_TIMEOUT
            restraint.timeout = _short_timeout(query, least)
            if now - trouble.acted_at >= _FREE_AFTER:
                self._free(query, "no more copies got stuck", now)
            elif now - query.succeeded_at >= _FREE_AFTER:
                self._free(query, "no copy gets through, so it is not one row", now)
        elif now - query.succeeded_at < _STUCK_AFTER and _overtaken(query, since, now):
            self._free(query, "new copies succeed", now)
            evidence = "older copies were stuck while later ones succeeded"
            self._stop_stuck(query, restraint.enforced, evidence, now)
        elif now - trouble.acted_at >= _FREE_AFTER and count < restraint.limit:
            self._free(query, "it no longer reaches its limit", now)
        elif not trouble.is_proven and _is_beyond_doubt(query, restraint, since, now):
            trouble.is_proven, restraint.limit = True, max(1, restraint.limit // 4)
            for run in list(query.copies)[restraint.limit :]:
                self._shorten(run, _MAX_SHORT_TIMEOUT)

    def _note_success(self, run: Run, trouble: Trouble, now: float) -> None:
        query, restraint, took = run.query, trouble.restraint, now - run.began
        if restraint.kind is Kind.ROW:
            if took >= _stuck_after(query):
                self._free(query, "a copy that was stuck got through", now)
        elif trouble.is_proven:
            if took > run.budget / 2 and self._slowdown >= NOT_SLOWED:
                return  # on a server that is still busy, more copies would overrun again
            # Where some copies still overrun, a large step would only make more of them do so.
            trouble.successes += 1
            if not _has_overrun(query, now):
                restraint.limit += 2
            elif trouble.successes % restraint.limit == 0:
                restraint.limit += 1
        elif took >= _STALLED_AFTER:
            query.history.allow(took)
            self._free(query, f"a copy succeeded after {show_duration(took)}", now)

    def _check_time(self, run: Run, now: float) -> None:
        """One that is past its short timeout is over for us, even if it is only observed."""
        query = run.query
        if now - run.began >= run.short_timeout and run in query.copies:
            self._forget(run)
            if query.trouble is not None:
                query.trouble.acted_at = now
            if query.last_restraint is not None:
                self._restraints.count(query.last_restraint, Action.STOPPED)

    def _stop_stuck(self, query: Query, enforced: bool, evidence: str, now: float) -> None:
        trouble = self._restrain(query, Kind.ROW, enforced, evidence, now)
        timeout = trouble.restraint.timeout
        for run in query.copies:
            if trouble.trial is None and run.short_timeout == inf:
                trouble.trial = run
            else:
                self._shorten(run, timeout)

    def _shorten(self, run: Run, timeout: float) -> None:
        if timeout < run.short_timeout and not run.commits_midway:
            run.short_timeout = timeout
            self._woken.append(run)

    def _restrain(
        self, query: Query, kind: Kind, enforced: bool, evidence: str, now: float
    ) -> Trouble:
        restraint = query.last_restraint = query.restraint(kind, enforced, evidence, now)
        if kind is Kind.ROW:
            restraint.timeout = _short_timeout(query)
        else:  # so a fixed number of workers, who are all here, are refused nothing
            restraint.limit = len(query.copies) + query.share.waiting
        trouble = query.trouble = Trouble(restraint, now)
        self._crowded[query] = None
        self._restraints.begin(restraint)
        return trouble

    def _free(self, query: Query, why: str, now: float) -> None:
        if query.trouble is not None:
            self._restraints.end(query.trouble.restraint, why, now)
            query.trouble = None

    def _forget(self, run: Run) -> None:
        query = run.query
        query.copies.pop(run, None)
        if query.trouble is not None and query.trouble.trial is run:
            query.trouble.trial = None


def _is_full(query: Query, has_asked: bool) -> bool:
    trouble = query.trouble
    if trouble is None or trouble.restraint.kind is not Kind.QUERY:
        return False
    others = len(query.copies) - (trouble.trial is not None)
    return others + (0 if has_asked else query.share.waiting) >= trouble.restraint.limit


def _is_known(query: Query) -> bool:
    """Once a write has overrun, any quick success shows that it was stuck."""
    history = query.history
    return history.is_known() or (query.writes and history.count > 0 and query.overran_at > -inf)


def _has_overrun(query: Query, now: float) -> bool:
    return now - query.overran_at <= _FREE_AFTER


def _others_served(copies: list[Run]) -> int:
    """By their pools, while they ran. Workers often have a pool of their own."""
    first = {run.pool: run for run in reversed(copies)}
    return sum(pool.served - run.served_before for pool, run in first.items())


def _crowds_others_out(copies: list[Run], count: int, age: float, now: float) -> bool:
    """A batch or a few workers arrive together or slowly, though by chance some come closer."""
    keeps_coming = count > len(copies) or now - copies[-2].began < age / 2
    is_flood = keeps_coming and count - sqrt(count) >= _FLOOD * age
    return 4 * _others_served(copies) >= count and (is_flood or age >= _MAX_SHORT_TIMEOUT)


def _fills_pool(query: Query) -> bool:
    pools = [run.pool for run in query.copies]
    return any(pool.is_empty() and 2 * pools.count(pool) > pool.connections for pool in set(pools))


def _is_beyond_doubt(query: Query, restraint: Restraint, since: float, now: float) -> bool:
    """Under a long budget, the first overrun would come too late."""
    oldest = next(iter(query.copies), None)
    if oldest is None or now - max(oldest.began, since) < _MAX_SHORT_TIMEOUT:
        return False
    keeps_coming = restraint.actions[Action.REFUSED] >= restraint.limit
    return keeps_coming or (query.history.is_known() and oldest.pool.is_empty())


def _short_timeout(query: Query, least: float = _MIN_SHORT_TIMEOUT) -> float:
    history = query.history
    if not _is_known(query):
        return _MAX_SHORT_TIMEOUT
    return max(least, 10 * history.usual, 2 * history.peak, 5 * history.recent)


def _stuck_after(query: Query) -> float:
    return max(_STUCK_AFTER, _short_timeout(query))


def _has_outlasted_many(run: Run) -> bool:
    """Then it was one of the pile. Those that wait for a row do not get it in order."""
    copies = run.query.copies
    if len(copies) < 2 * MIN_COPIES:
        return False
    return run.began <= next(islice(reversed(copies), len(copies) // 2, None)).began


def _overtaken(query: Query, since: float, now: float) -> int:
    """How many copies are stuck, though one that began after them has succeeded."""
    before = min(now - _stuck_after(query), query.newest_success)
    if since >= before or not _is_known(query):
        return 0
    if not (query.writes or _has_overrun(query, now)):
        return 0  # a read waits for no row, so its slow copies may just have more to do
    if now < query.moves_until:
        return 0  # they are slow, or in a line that moves
    return sum(run.began < before for run in query.copies)
