"""The limits that a session has in the server: its own, and those of ours that lie over them."""

from typing import Final

from pgdeadline.session import limit_sql
from pgdeadline.session.execution import NO_INJECTION, Injection
from pgdeadline.session.limit_sql import LOCK, NO_LIMITS, SAVED, STATEMENT, Limits, pick


class InForce:
    def __init__(self) -> None:
        self.own = NO_LIMITS  # the session's values, as last read
        self.applied = NO_LIMITS  # what we asked for; it holds where it is tighter than `own`
        # For each setting, the last SELECT that dealt with it, until its row has come.
        self._unanswered: Final = [NO_INJECTION, NO_INJECTION]

    def is_ours(self, which: int, limits: Limits) -> bool:
        return limit_sql.is_tighter(which, limits, self.own)

    def own_values(self, found: Limits, ours: Limits) -> Limits:
        """What lies under those of `found` that are ours."""
        return self._own_value(STATEMENT, found, ours), self._own_value(LOCK, found, ours)

    def to_put_back(self) -> Limits:
        return (
            SAVED if self._unanswered[STATEMENT].saves else self.own[STATEMENT],
            SAVED if self._unanswered[LOCK].saves else self.own[LOCK],
        )

    def awaits_row(self) -> bool:
        statement, lock = self._unanswered[STATEMENT], self._unanswered[LOCK]
        return statement is not NO_INJECTION or lock is not NO_INJECTION

    def may_get_no_row(self) -> bool:
        """Not before the batch ends."""
        return self._unanswered[STATEMENT].saves or self._unanswered[LOCK].saves

    def needs_unread_row(self, injection: Injection) -> bool:
        """Whether it depends on a value of the session's that is still on its way to us."""
        return injection.compares and (
            self._needs_row(STATEMENT, injection) or self._needs_row(LOCK, injection)
        )

    def note_sent(self, injection: Injection) -> None:
        self.applied = injection.limits
        for which in range(2):
            if injection.compares and not pick(which, injection.untouched):
                self._unanswered[which] = injection

    def note_answered(self, injection: Injection, given: Limits) -> None:
        statement, lock = self.applied
        if self._unanswered[STATEMENT] is injection:
            self._unanswered[STATEMENT], statement = NO_INJECTION, given[STATEMENT]
        if self._unanswered[LOCK] is injection:
            self._unanswered[LOCK], lock = NO_INJECTION, given[LOCK]
        self.applied = statement, lock

    def note_own(self, own: Limits) -> None:
        self.own = own

    def note_undone(self) -> None:
        self.applied = NO_LIMITS
        self._unanswered[STATEMENT] = self._unanswered[LOCK] = NO_INJECTION

    def _own_value(self, which: int, found: Limits, ours: Limits) -> int:
        is_ours = pick(which, found) == pick(which, ours) and self.is_ours(which, ours)
        return pick(which, self.own if is_ours else found)

    def _needs_row(self, which: int, injection: Injection) -> bool:
        earlier = self._unanswered[which]
        if earlier is NO_INJECTION:
            return False
        if earlier.saves:
            return injection.varies and not injection.is_sure
        puts_back = pick(which, injection.kept) != pick(which, self.applied)
        return puts_back or earlier.varies or injection.varies
