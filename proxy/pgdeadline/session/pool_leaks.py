"""Finds a leak that has stayed on a pooler's backend, and takes it out.

Most poolers take the backend away at the commit, and no session can go back to it. But each SQL of
ours reads the limits of whichever backend it gets. If one of those is a limit that we have given, a
check goes between transactions, where no SET LOCAL can be mistaken for a leak. Once it has found
one, checks go ahead of every transaction, and then ever more rarely.
"""

import re
from math import inf
from typing import Final

from pgdeadline.session.leaks import Suspect, Suspects
from pgdeadline.session.limit_sql import LOCK, STATEMENT, Limits, pick

MAX_GIVEN: Final = 10_000  # past it the older half is forgotten
MAX_LEAKED: Final = 64  # past it the oldest is
_ON_SUSPICION_EVERY: Final = 0.1
_PAUSE: Final = 0.01  # between checks, as a share of the time since one found a leak
_SAVER_LASTS: Final = 3600.0
_NOT_ROUND: Final = re.compile(rb"[1-9](?:ms)?\b")  # which matches a parameter too


class PoolLeaks:
    def __init__(self) -> None:
        self._given: Suspects = {}
        self._leaked: Suspects = {}
        self._is_suspected = self._is_ambiguous = False
        self._checked_at = self._found_at = self._saver_until = -inf

    def leaked(self) -> Suspects:
        return self._leaked

    def has_saver(self, now: float) -> bool:
        """Whether a statement_timeout has lately leaked."""
        return now < self._saver_until

    def is_check_due(self, now: float) -> bool:
        if self._is_suspected and now - self._checked_at >= _ON_SUSPICION_EVERY:
            return True
        return len(self._leaked) > 0 and now - self._checked_at >= _PAUSE * (now - self._found_at)

    def note_given(self, suspects: Suspects) -> None:
        """Where one has replaced several limits, only the tightest is sure to loosen none."""
        if self._is_ambiguous:
            return
        for suspect, own in suspects.items():
            earlier = self._given.get(suspect, -1)
            if earlier <= 0 or 0 < own < earlier:
                self._given[suspect] = own
        if len(self._given) > MAX_GIVEN:
            self._given = dict(list(self._given.items())[-MAX_GIVEN // 2 :])

    def note_choice(self, text: bytes) -> None:
        """A client that may choose a limit like ours has to keep it, so we mend no more."""
        if _NOT_ROUND.search(text):
            self._given, self._leaked, self._is_ambiguous = {}, {}, True

    def note_own(self, own: Limits) -> None:
        if own[STATEMENT] % 10 or own[LOCK] % 10:
            self._is_suspected |= len(self._among_given(own)) > 0

    def note_check(self, now: float) -> None:
        self._checked_at, self._is_suspected = now, False

    def read_check(self, shown: Limits, now: float) -> bool:
        """Returns whether it has found a leak that it did not mend."""
        is_news = False
        for suspect in self._among_given(shown):
            is_news |= suspect not in self._leaked
            self._leaked[suspect], self._found_at = self._given[suspect], now
            if suspect[0] == STATEMENT:
                self._saver_until = now + _SAVER_LASTS
            if len(self._leaked) > MAX_LEAKED:
                del self._leaked[next(iter(self._leaked))]
        return is_news

    def _among_given(self, limits: Limits) -> list[Suspect]:
        found = [(which, pick(which, limits)) for which in range(2)]
        return [suspect for suspect in found if suspect in self._given]
