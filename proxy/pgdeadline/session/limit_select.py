"""Plans the SELECT that sets our limits, such that each value stands for one of the session's.

A function may have changed the session's limit since we read it. So a value that the transaction
has had may replace only the limit that it replaced before, and any other takes an unused value.
"""

from pgdeadline.session import limit_sql
from pgdeadline.session.context import Backend
from pgdeadline.session.execution import Injection
from pgdeadline.session.in_force import InForce
from pgdeadline.session.leaks import MAX_RAISE, Leaks, Suspects
from pgdeadline.session.limit_sql import LOCK, NO_LIMITS, STATEMENT, Limits, pick, without
from pgdeadline.session.placement import Placement


class LimitSelect:
    """Makes an Injection, and changes no state."""

    def __init__(
        self, backend: Backend, placement: Placement, in_force: InForce, leaks: Leaks
    ) -> None:
        self._backend = backend
        self._placement = placement
        self._in_force = in_force
        self._leaks = leaks

    def plan(
        self, wanted: Limits, name: bytes, begin: tuple[bytes, ...], synced: bool, is_sure: bool
    ) -> Injection:
        """It `is_sure` where the mending goes out before the row of this SELECT is in."""
        injection = Injection()
        injection.application_name, injection.wraps, injection.compares = name, bool(begin), True
        # The next statement may have to be sent before the row of this SELECT has come.
        injection.saves = not (synced or self._backend.upstream.is_known_to_honour_flush())
        if is_sure:
            self._replace_known(injection, self._leaks.free_for(wanted, self._in_force.own), begin)
        else:
            self._replace_any(injection, wanted, begin, not synced or self._in_force.awaits_row())
        return injection

    def _replace_known(
        self, injection: Injection, limits: Limits, begin: tuple[bytes, ...]
    ) -> None:
        """It sets nothing where the session's own limit is not one that we expect."""
        self._fill_limits(injection, limits)
        injection.is_sure = True
        injection.variants = None if injection.saves else self._variants(limits)
        injection.varies = injection.variants is not None
        replaced = self._replaced(injection, injection.variants)
        self._fill_sql(injection, begin, [], replaced, NO_LIMITS)

    def _replace_any(
        self, injection: Injection, wanted: Limits, begin: tuple[bytes, ...], is_pipelined: bool
    ) -> None:
        leaks, in_force = self._leaks, self._in_force
        # To set the same limit again, every statement of a pipeline would have to wait for a row.
        may_stay = in_force.applied if is_pipelined else NO_LIMITS
        unused = leaks.unused(wanted, may_stay)
        untouched = injection.untouched = _equal(unused, may_stay)
        wanted, unused = without(wanted, untouched), without(unused, untouched)
        lowest = leaks.free_for(wanted, in_force.own)
        has_plenty = _has_plenty(STATEMENT, wanted, unused) and _has_plenty(LOCK, wanted, unused)
        may_cover = leaks.has_unchecked() and has_plenty and not injection.saves
        # The server can choose only where rows come in time, and are not needed for defaults.
        may_choose = not (injection.saves or in_force.may_get_no_row() or may_cover)
        # Rather than use a value again that the mending will go by, we count on Flush.
        if unused != lowest and (may_choose or (not has_plenty and self._placement.can_mend())):
            injection.saves, injection.varies = False, True
            self._fill_limits(injection, lowest)
            replaced = self._replaced(injection, leaks.between(lowest, unused))
            self._fill_sql(injection, begin, [], replaced, unused)
        else:
            self._fill_limits(injection, unused if has_plenty else lowest)
            overridden = leaks.to_override(unused) if may_cover else None
            injection.covers = overridden is not None
            self._fill_sql(injection, begin, overridden or [], None, NO_LIMITS)

    def _fill_limits(self, injection: Injection, new: Limits) -> None:
        # Where it saves, ours have to go, or they would be saved as the session's.
        kept = NO_LIMITS if injection.saves else _no_tighter(self._in_force.applied, new)
        injection.limits = _either(injection.untouched, new)
        injection.kept = _either(injection.untouched, kept)

    def _fill_sql(
        self,
        injection: Injection,
        begin: tuple[bytes, ...],
        overridden: list[tuple[int, int]],
        replaced: list[dict[int, int]] | None,
        spares: Limits,
    ) -> None:
        injection.sql = limit_sql.compare_and_set(
            injection.new_limits(),
            without(self._in_force.applied, injection.kept),
            self._in_force.to_put_back(),
            injection.application_name,
            begin,
            injection.saves,
            overridden,
            replaced,
            spares,
        )

    def _variants(self, limits: Limits) -> Suspects | None:
        """Only of a setting that the transaction has had no limit for, so may not have read."""
        known, applied = self._backend.account.pool_limits, self._in_force.applied
        if known.is_empty():
            return None
        used = {which for which, _ in self._leaks.suspects()}
        statement = 0 if applied[STATEMENT] or STATEMENT in used else limits[STATEMENT]
        lock = 0 if applied[LOCK] or LOCK in used else limits[LOCK]
        return known.variants((statement, lock), self._in_force.own) or None

    def _replaced(self, injection: Injection, others: Suspects | None) -> list[dict[int, int]]:
        """For each setting, the limits that it may find and replace, with their replacements."""
        limits, both = injection.new_limits(), []
        for which in range(2):
            replaced = {own: each[1] for each, own in (others or {}).items() if each[0] == which}
            if self._in_force.is_ours(which, limits):
                replaced[pick(which, self._in_force.own)] = pick(which, limits)
            if pick(which, injection.kept):
                replaced[pick(which, injection.kept)] = pick(which, limits)
            both.append(replaced)
        return both


def _has_plenty(which: int, wanted: Limits, unused: Limits) -> bool:
    """Half of the values are kept for when the session's own limit really changes."""
    limit = pick(which, wanted)
    return limit <= pick(which, unused) <= limit + MAX_RAISE // 2


def _either(first: Limits, second: Limits) -> Limits:
    return first[STATEMENT] or second[STATEMENT], first[LOCK] or second[LOCK]


def _equal(one: Limits, other: Limits) -> Limits:
    return (
        one[STATEMENT] if one[STATEMENT] == other[STATEMENT] else 0,
        one[LOCK] if one[LOCK] == other[LOCK] else 0,
    )


def _no_tighter(applied: Limits, new: Limits) -> Limits:
    """Those can simply be replaced. Before a looser limit, ours has to go."""
    return (
        applied[STATEMENT] if 0 < new[STATEMENT] <= applied[STATEMENT] else 0,
        applied[LOCK] if 0 < new[LOCK] <= applied[LOCK] else 0,
    )
