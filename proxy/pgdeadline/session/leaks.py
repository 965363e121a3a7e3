"""The limits of ours that may have become the session's, and what each of them replaced.

A function that saves a limit and later sets it again for the session saves ours, and the commit
makes that permanent. The server reports nothing. So every limit is a suspect from when it is given
until the session's value has been read in a later transaction. Ours are never round, so a value
that equals a suspect was not chosen by anyone, unless it is the default: a reload can bring any.

The session's own limit can change within a transaction, unseen. So each value of ours replaces only
one own limit, and another gets a value that is a little higher. If a value has still replaced
several, it stands for the tightest of them.

    asked for --the row of our SELECT--> running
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
MAX_RAISE: Final = 32  # ms, in the search for a free value. Past it none is given
_NO_OWN: Final = -1  # no suspect stands for it

Suspect = tuple[int, int]  # STATEMENT or LOCK, and our limit
Suspects = dict[Suspect, int]  # each with the session's own limit


class Evidence(Enum):
    """What is known of all that are unchecked."""

    NONE = auto()
    SHOWN = auto()  # they are the session's values
    LEAKED = auto()  # and not its defaults


class Leaks:
    def __init__(self) -> None:
        self._asked_for: Suspects = {}  # with a guess, since no row has said what they replaced
        self._running: Suspects = {}
        self._unchecked: Suspects = {}
        self._covered: Suspects = {}
        self._awaits_row = False  # which will show whether a covered one has leaked
        self._evidence = Evidence.NONE

    def has_suspects(self) -> bool:
        return bool(self._asked_for or self._running or self._unchecked or self._covered)

    def has_unchecked(self) -> bool:
        return len(self._unchecked) > 0

    def is_full(self) -> bool:
        return len(self._asked_for) + len(self._running) >= MAX_RUNNING

    def suspects(self) -> Suspects:
        suspects = self._unchecked | self._covered
        for suspect, own in self._running.items():
            _add(suspects, suspect, own)
        return self._asked_for | suspects if self._asked_for else suspects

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

    def free_for(self, limits: Limits, own: Limits) -> Limits:
        """Raises them past those that stand for other own limits. 0 if that is too far."""
        if not (self._asked_for or self._running or self._covered):
            return limits
        statement = self._free(STATEMENT, limits[STATEMENT], own[STATEMENT], 0)
        return statement, self._free(LOCK, limits[LOCK], own[LOCK], 0)

    def unused(self, limits: Limits, in_force: Limits) -> Limits:
        """Raises them past all that the transaction has had, except `in_force`. Or gives 0."""
        if not (self._asked_for or self._running or self._covered):
            return limits
        statement = self._free(STATEMENT, limits[STATEMENT], _NO_OWN, in_force[STATEMENT])
        return statement, self._free(LOCK, limits[LOCK], _NO_OWN, in_force[LOCK])

    def between(self, low: Limits, high: Limits) -> Suspects:
        """Those that are running, short of `high`."""
        return {
            (which, limit): self._running[which, limit]
            for which in range(2)
            for limit in range(pick(which, low), pick(which, high))
            if (which, limit) in self._running
        }

    def note_asked_for(self, limits: Limits, guess: Limits) -> None:
        for which in range(2):
            if pick(which, limits):
                self._asked_for[which, pick(which, limits)] = pick(which, guess)

    def note_answered(self, limits: Limits) -> None:
        self._asked_for.pop((STATEMENT, limits[STATEMENT]), 0)
        self._asked_for.pop((LOCK, limits[LOCK]), 0)

    def note_given(self, limits: Limits, own: Limits) -> None:
        """They replace `own` where they are tighter."""
        for which in range(2):
            if is_tighter(which, limits, own):
                _add(self._running, (which, pick(which, limits)), pick(which, own))

    def note_variants(self, variants: Suspects) -> None:
        self._running.update(variants)

    def drop_variants(self, variants: Suspects, given: Limits) -> None:
        for suspect in variants:
            if suspect[1] != pick(suspect[0], given):
                self._running.pop(suspect, 0)

    def note_covered(self, awaits_row: bool) -> None:
        self._covered.update(self._unchecked)
        self._unchecked.clear()
        self._awaits_row, self._evidence = awaits_row, Evidence.NONE

    def note_choice(self, which: int, text: bytes) -> None:
        """The client sets a limit for the session, which stays even if it spells out ours."""
        for suspect in list(self._running):
            if suspect[0] == which and b"%d" % suspect[1] in text:
                del self._running[suspect]

    def note_rollback(self) -> None:
        self._asked_for.clear()
        self._running.clear()

    def note_transaction_end(self) -> None:
        self._asked_for.clear()  # the server has skipped them, or a later transaction has asked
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
        return _keep_found(self._covered, values)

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
        self.note_rollback()
        self._unchecked.clear()
        self._covered.clear()
        self._awaits_row, self._evidence = False, Evidence.NONE

    def _free(self, which: int, limit: int, own: int, in_force: int) -> int:
        last = min(limit + MAX_RAISE, MAX_MS)
        while limit != in_force and self._is_taken((which, limit), own):
            limit = recognisable(limit + 1)
            if limit > last:
                return 0
        return limit

    def _is_taken(self, suspect: Suspect, own: int) -> bool:
        stands_for = self._running.get(suspect, self._asked_for.get(suspect, own))
        return stands_for != own or suspect in self._covered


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
