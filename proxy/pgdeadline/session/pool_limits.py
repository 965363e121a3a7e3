"""The limits of their own that a pooler's backends have, where those differ.

Behind PgBouncer the SQL that mends a leak leaves before we know which backend we have got. So each
own limit is replaced by a slightly different one of ours, and a leak tells what to put back.
"""

from typing import Final

from pgdeadline.session.leaks import Suspects
from pgdeadline.session.limit_sql import LOCK, MAX_MS, STATEMENT, Limits, pick, recognisable

MAX_KNOWN: Final = 8  # of each setting. Past it the oldest is forgotten


class PoolLimits:
    def __init__(self) -> None:
        self._known: Final[list[list[int]]] = [[], []]

    def is_empty(self) -> bool:
        return not (self._known[STATEMENT] or self._known[LOCK])

    def note_found(self, found: Limits, expected: Limits) -> None:
        for which, known in enumerate(self._known):
            pair = (pick(which, expected), pick(which, found))
            if pair[0] != pair[1]:
                known += [own for own in pair if own not in known]
                del known[:-MAX_KNOWN]

    def unlike_known(self, limits: Limits) -> Limits:
        """Raises them a little, so that the mending takes no backend's own limit for a leak."""
        if self.is_empty():
            return limits
        return self._unlike(STATEMENT, limits[STATEMENT]), self._unlike(LOCK, limits[LOCK])

    def variants(self, wanted: Limits, expected: Limits) -> Suspects:
        """What takes the place of `wanted` on a backend that has not the `expected` limits."""
        variants: Suspects = {}
        for which, known in enumerate(self._known):
            limit = pick(which, wanted)
            for own in known if limit else []:
                if own != pick(which, expected):
                    limit = self._unlike(which, limit + 1, pick(which, expected))
                    if limit < (own or MAX_MS):
                        variants[which, limit] = own
        return variants

    def _unlike(self, which: int, limit: int, other: int = 0) -> int:
        limit = recognisable(limit)
        while 0 < limit < MAX_MS and (limit in self._known[which] or limit == other):
            limit = recognisable(limit + 1)
        return limit
