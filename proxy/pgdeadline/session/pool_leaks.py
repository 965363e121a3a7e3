"""Finds a leak that has stayed on a pooler's backend, so that it can be reset.

Most poolers take the backend away at the commit, and no session can go back to it. So a check goes
between transactions now and then, and soon if our SQL has found a limit that we once gave. After a
check has found a leak, one goes ahead of every transaction, and then ever more rarely.

It is better to leave a leak than to loosen a limit. So one counts only if it was set for the
session, all that we replaced with it was the backend's default, and no client sets that setting.
"""

from math import inf
from typing import Final

from pgdeadline.session.leaks import Suspect, Suspects
from pgdeadline.session.limit_sql import LOCK, STATEMENT, Limits, tighter_of

MAX_GIVEN: Final = 10_000  # past it the older half is forgotten
MAX_LEAKED: Final = 64  # past it the oldest is
_EVERY: Final = 10.0
_ON_SUSPICION_EVERY: Final = 0.1
_PAUSE: Final = 0.01  # between checks, as a share of the time since one found a leak
_SAVER_LASTS: Final = 3600.0


class PoolLeaks:
    def __init__(self) -> None:
        self._given: Suspects = {}  # each with the tightest that it has replaced
        self._leaked: list[Suspect] = []
        self._chosen: set[int] = set()  # the settings that clients set for their sessions
        self._has_given = self._is_suspected = False  # since the last check
        self._checked_at = self._found_at = self._saver_until = -inf

    def leaked(self) -> Suspects:
        return {each: self._given[each] for each in self._leaked if each in self._given}

    def has_saver(self, now: float) -> bool:
        """Whether a statement_timeout has lately leaked."""
        return now < self._saver_until

    def is_check_due(self, now: float) -> bool:
        since = now - self._checked_at
        return (
            (self._has_given and since >= _EVERY)
            or (self._is_suspected and since >= _ON_SUSPICION_EVERY)
            or (len(self._leaked) > 0 and since >= _PAUSE * (now - self._found_at))
        )

    def note_given(self, suspects: Suspects) -> None:
        for suspect, replaced in suspects.items():
            own = self._given.get((suspect[0], replaced), replaced)  # it may be a leak itself
            if suspect[0] not in self._chosen:
                self._given[suspect] = tighter_of(own, self._given.get(suspect, 0))
                self._has_given = True
        if len(self._given) > MAX_GIVEN:
            self._given = dict(list(self._given.items())[-MAX_GIVEN // 2 :])

    def note_choice(self, which: int) -> None:
        if which not in self._chosen:
            self._chosen.add(which)
            self._given = {each: own for each, own in self._given.items() if each[0] != which}

    def note_own(self, own: Limits) -> None:
        given = self._given
        if given and ((STATEMENT, own[STATEMENT]) in given or (LOCK, own[LOCK]) in given):
            self._is_suspected = True

    def note_check(self, now: float) -> None:
        self._checked_at, self._has_given, self._is_suspected = now, False, False

    def read_check(self, found: Suspects, now: float) -> bool:
        """Takes the limits that are set for the session, each with its default.

        Returns whether one is a leak that the check did not know of, and so has not reset.
        """
        leaks = [each for each, default in found.items() if self._given.get(each, -1) == default]
        new = [each for each in leaks if each not in self._leaked]
        self._leaked = (self._leaked + new)[-MAX_LEAKED:]
        for which, _ in leaks:
            self._found_at = now
            if which == STATEMENT:
                self._saver_until = now + _SAVER_LASTS
        return len(new) > 0
