"""Finds a limit of ours that has become the session's, and says what to put back.

A function that saves a limit and later sets it again for the session saves ours, and the commit
makes that permanent. The server reports nothing. So after a transaction with a query that has yet
to prove harmless, the limits are read ahead of the client's next request. One that does it only
now and then is found out by the row of the next SELECT that sets limits.

A value that was set within a transaction may end with it, and the one that comes back may equal
ours. So nothing that ran after such a change is evidence.
"""

import re
from typing import Final

from pgdeadline.protocol.prepared import TEXT_KEPT
from pgdeadline.protocol.request import RequestType
from pgdeadline.session.job import Job
from pgdeadline.session.limit_sql import LOCK, NAMES, NO_LIMITS, STATEMENT, Limits, is_tighter
from pgdeadline.session.queries import QueryStats
from pgdeadline.sql.statement import Command, SetLocal

MAX_RUNS: Final = 256  # that are remembered of one transaction
_MAX_TRUSTED_RUNS: Final = 64
CHECKS_AFTER_LEAK: Final = 100  # then a query is trusted again: it may have been a bystander
_SETS_ANY: Final = re.compile(rb"set_config|pg_settings|execute|\breset\s+all\b")
_SETS: Final = re.compile(rb"\b(?:re)?set\b")
_BOTH: Final[tuple[int, ...]] = (STATEMENT, LOCK)
_NEITHER: Final[tuple[int, ...]] = ()

Run = tuple[Limits, Limits, QueryStats]  # our limits, the session's, and what ran under them


def limits_set_by(job: Job) -> tuple[int, ...]:
    """Those for which the client may be choosing a value of its own, by its text."""
    statement, text = job.statement, job.text
    if job.request.type is RequestType.FUNCTION_CALL:
        return _BOTH
    if statement.set_local is not SetLocal.NEVER or Command.OTHER not in statement.commands:
        return _NEITHER
    if not 0 < len(text) < TEXT_KEPT:
        return _BOTH
    text = text.lower()
    if _SETS_ANY.search(text) is not None:
        return _BOTH
    if _SETS.search(text) is None:
        return _NEITHER
    return tuple([which for which in _BOTH if NAMES[which] in text])


class Leaks:
    def __init__(self) -> None:
        self._running: list[Run] = []  # of the open transaction
        self._has_suspect = False  # among those
        self._changed = _NEITHER  # the limits that were set in it, other than by us
        self._last: list[Run] = []  # of the last that had limits, if it was not checked
        self._to_check: list[Run] = []

    def has_suspects(self) -> bool:
        return len(self._to_check) > 0

    def has_unchecked(self) -> bool:
        return len(self._last) > 0

    def has_changed(self, which: int) -> bool:
        """In this transaction, so that what is read now may not be the session's value."""
        return which in self._changed

    def note_run(self, limits: Limits, own: Limits, stats: QueryStats) -> None:
        for which in self._changed:
            limits = _without(which, limits)
            if limits == NO_LIMITS:
                return
        is_suspect = stats.leak_checks_owed > 0 and (
            is_tighter(STATEMENT, limits, own) or is_tighter(LOCK, limits, own)
        )
        if len(self._running) < (MAX_RUNS if is_suspect else _MAX_TRUSTED_RUNS):
            self._running.append((limits, own, stats))
            self._has_suspect |= is_suspect

    def note_transaction_end(self, committed: bool) -> None:
        self._changed = _NEITHER
        if self._running:
            spent = self._last
            spent.clear()
            self._last = self._running
            self._running = spent
            if committed and self._has_suspect:
                self._doubt_last()
        self._has_suspect = False

    def note_set(self, which: int) -> None:
        """By the client, whose value stays even if it equals ours."""
        self._note_change(which)
        for runs in (self._running, self._last, self._to_check):
            runs[:] = [
                (_without(which, limits), own, stats)
                for limits, own, stats in runs
                if _without(which, limits) != NO_LIMITS
            ]

    def note_changed(self, before: Limits, own: Limits) -> None:
        """The session's values are no longer what they were."""
        for which in _BOTH:
            if self._running and is_tighter(which, before, own):
                self._note_change(which)  # a function has lifted it
        if _without_ours(own, self._last) != own:
            self._doubt_last()

    def forget(self) -> None:
        self._running, self._last, self._to_check, self._has_suspect = [], [], [], False

    def check(self, shown: Limits) -> Limits:
        """Takes the session's values between transactions, and gives what they should be."""
        self._doubt_last()
        own = _without_ours(shown, self._to_check)
        for stats in {run[2] for run in self._to_check}:
            owed = max(0, stats.leak_checks_owed - 1)
            stats.leak_checks_owed = owed if own == shown else CHECKS_AFTER_LEAK
        self.forget()
        return own

    def _note_change(self, which: int) -> None:
        if which not in self._changed:
            self._changed += (which,)

    def _doubt_last(self) -> None:
        self._to_check = (self._to_check + self._last)[: 2 * MAX_RUNS]
        self._last = []


def _without(which: int, limits: Limits) -> Limits:
    return (0, limits[LOCK]) if which == STATEMENT else (limits[STATEMENT], 0)


def _without_ours(values: Limits, runs: list[Run]) -> Limits:
    """What a function would have saved, had it not found ours."""
    found = [values[STATEMENT], values[LOCK]]
    for limits, own, _ in reversed(runs):
        for which in range(2):
            if found[which] == limits[which] and is_tighter(which, limits, own):
                found[which] = own[which]
    return found[STATEMENT], found[LOCK]
