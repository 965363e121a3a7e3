"""The limits of ours that may have become the session's, and what each of them replaced.

A function that saves a limit and later sets it again for the session saves ours, and the commit
makes that permanent. The server reports nothing. So every limit is a suspect from when it is given
until the session's value has been read in a later transaction. Ours are never round, so a value
that equals a suspect was not chosen by anyone, unless it is the default: a reload can bring any.
A suspect that has replaced two own limits stands for the tighter, so that mending loosens nothing.

    running --a commit--> unchecked --a reading that differs, or is the default--> forgotten
    unchecked --overridden or mended in a transaction--> covered --its end--> unchecked
"""

from enum import Enum, auto
from typing import Final

from pgdeadline.session.limit_sql import (
    LOCK,
    MAX_MS,
    NO_LIMITS,
    STATEMENT,
    Limits,
    is_tighter,
    milliseconds,
    pick,
    recognisable,
    tighter_of,
)

MAX_RUNNING: Final = 1000  # past it a transaction's limits are rounded, so that they repeat
_MAX_RAISE: Final = 16  # ms. Past it an outdated limit is reused

Suspect = tuple[int, int]  # STATEMENT or LOCK, and our limit
Suspects = dict[Suspect, int]  # each with the session's own limit


class Evidence(Enum):
    """What is known of all that are unchecked."""

    NONE = auto()
    SHOWN = auto()  # they are the session's values
    LEAKED = auto()  # and not its defaults


class Leaks:
    def __init__(self) -> None:
        self._running: Suspects = {}
        self._unchecked: Suspects = {}
        self._covered: Suspects = {}
        self._outdated: set[Suspect] = set()  # they may stand for another than the own limit of now
        self._has_own_changed = False  # in this transaction
        self._awaits_row = False  # which will show whether a covered one has leaked
        self._evidence = Evidence.NONE

    def has_suspects(self) -> bool:
        return len(self._running) + len(self._unchecked) + len(self._covered) > 0

    def has_unchecked(self) -> bool:
        return len(self._unchecked) > 0

    def is_full(self) -> bool:
        return len(self._running) >= MAX_RUNNING

    def suspects(self) -> Suspects:
        suspects = self._unchecked | self._covered
        for suspect, own in self._running.items():
            _add(suspects, suspect, own)
        return suspects

    def unchecked(self) -> Suspects:
        return self._unchecked

    def evidence(self) -> Evidence:
        return self._evidence

    def cannot_stop(self, left: float) -> bool:
        """Whether a leak would leave a statement all the seconds that its own limit would."""
        for which, leaked in self._unchecked:
            if which == LOCK or not 0 < recognisable(milliseconds(left)) <= leaked:
                return False
        return True

    def to_override(self, wanted: Limits) -> list[Suspect] | None:
        """Those that are tighter than `wanted`. None if it cannot simply take a leak's place."""
        tighter = []
        for suspect, own in self._unchecked.items():
            limit = pick(suspect[0], wanted)
            if limit == 0 or 0 < own < limit:
                return None
            if suspect[1] < limit:
                tighter.append(suspect)
        return tighter

    def new_among(self, limits: Limits) -> Limits:
        """Without those that this transaction has had, and whose own limits are known."""
        if not self._running:
            return limits
        return (
            0 if (STATEMENT, limits[STATEMENT]) in self._running else limits[STATEMENT],
            0 if (LOCK, limits[LOCK]) in self._running else limits[LOCK],
        )

    def unlike_outdated(self, limits: Limits, own: Limits) -> Limits:
        """Raises them a little, so that a leak tells which of two own limits it has replaced."""
        if not (self._outdated or self._running):
            return limits
        statement = self._raised(STATEMENT, limits[STATEMENT], own[STATEMENT])
        return statement, self._raised(LOCK, limits[LOCK], own[LOCK])

    def note_own_may_change(self) -> None:
        self._outdated, self._has_own_changed = set(self.suspects()), True

    def note_rollback_to(self) -> None:
        if self._has_own_changed:
            self.note_own_may_change()

    def note_given(self, limits: Limits, new: Limits, own: Limits, is_sure: bool) -> None:
        """`is_sure`: they can replace nothing but `own`. Otherwise a row will say what they did."""
        for which in range(2):
            is_given = is_tighter(which, limits, own) if is_sure else pick(which, new) != 0
            if is_given:
                _add(self._running, (which, pick(which, limits)), pick(which, own))

    def note_variants(self, variants: Suspects) -> None:
        self._running.update(variants)

    def read_variants(self, variants: Suspects, own: Limits) -> Limits:
        """Gives those that were set, or 0."""
        chosen = [0, 0]
        for suspect, theirs in variants.items():
            if theirs == pick(suspect[0], own):
                chosen[suspect[0]] = suspect[1]
            else:
                self._running.pop(suspect, 0)
        return chosen[STATEMENT], chosen[LOCK]

    def note_replaced(self, limits: Limits, new: Limits, own: Limits) -> None:
        """What `own` really was when they were given."""
        for which in range(2):
            suspect = (which, pick(which, limits))
            if suspect not in self._running:
                continue
            if pick(which, new):
                del self._running[suspect]  # it stood for a guess
            if is_tighter(which, limits, own):
                _add(self._running, suspect, pick(which, own))

    def note_covered(self, awaits_row: bool) -> None:
        self._covered.update(self._unchecked)
        self._unchecked.clear()
        self._awaits_row, self._evidence = awaits_row, Evidence.NONE
        if not awaits_row:
            self._outdated.update(self._covered)

    def note_choice(self, which: int, text: bytes) -> None:
        """The client sets a limit for the session, which stays even if it spells out ours."""
        for suspect in list(self._running):
            if suspect[0] == which and b"%d" % suspect[1] in text:
                del self._running[suspect]

    def note_rollback(self) -> None:
        self._running.clear()

    def note_transaction_end(self) -> None:
        self._outdated.clear()
        self._has_own_changed = False
        if self._running or self._covered:
            self._unchecked = self.suspects()
            self._covered.clear()
            self._running.clear()
            self._awaits_row, self._evidence = False, Evidence.NONE

    def read_row(self, values: Limits, defaults: Limits) -> Limits:
        """Takes what our SELECT has found, and gives the session's own limits."""
        if not self._awaits_row:
            return values
        self._awaits_row = False
        _drop(self._covered, defaults)
        own = _keep_found(self._covered, values)
        if self._covered:
            self._outdated.update(self._covered)
        return own

    def read_shown(self, values: Limits) -> Limits:
        """The same for SHOW, which does not give the defaults."""
        own = _keep_found(self._unchecked, values)
        self._evidence = Evidence.SHOWN if self._unchecked else Evidence.NONE
        return own

    def drop_defaults(self, defaults: Limits, own: Limits) -> Limits:
        """Corrects what `read_shown` has given."""
        statement = defaults if (STATEMENT, defaults[STATEMENT]) in self._unchecked else own
        lock = defaults if (LOCK, defaults[LOCK]) in self._unchecked else own
        _drop(self._unchecked, defaults)
        self._evidence = Evidence.LEAKED if self._unchecked else Evidence.NONE
        return statement[STATEMENT], lock[LOCK]

    def forget(self) -> None:
        """A pooler is taking the backend away."""
        self._running.clear()
        self._unchecked.clear()
        self._covered.clear()
        self._awaits_row, self._evidence = False, Evidence.NONE

    def _raised(self, which: int, limit: int, own: int) -> int:
        last = min(limit + _MAX_RAISE, MAX_MS)
        while limit < last and self._is_outdated((which, limit), own):
            limit = recognisable(limit + 1)
        return limit

    def _is_outdated(self, suspect: Suspect, own: int) -> bool:
        return suspect in self._outdated or self._running.get(suspect, own) != own


def _add(suspects: Suspects, suspect: Suspect, own: int) -> None:
    suspects[suspect] = tighter_of(own, suspects.get(suspect, 0))


def _drop(suspects: Suspects, defaults: Limits) -> None:
    if defaults != NO_LIMITS:
        suspects.pop((STATEMENT, defaults[STATEMENT]), 0)
        suspects.pop((LOCK, defaults[LOCK]), 0)


def _keep_found(suspects: Suspects, values: Limits) -> Limits:
    statement = suspects.get((STATEMENT, values[STATEMENT]), -1)
    lock = suspects.get((LOCK, values[LOCK]), -1)
    suspects.clear()
    if statement >= 0:
        suspects[STATEMENT, values[STATEMENT]] = statement
    if lock >= 0:
        suspects[LOCK, values[LOCK]] = lock
    return (
        values[STATEMENT] if statement < 0 else statement,
        values[LOCK] if lock < 0 else lock,
    )
