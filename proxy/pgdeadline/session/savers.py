"""The search for a function that could save our statement_timeout and restore it for the session.

A statement waits for it, on its own budget, and a database can have any number of functions. So
they are read a page at a time, oldest first. The search rests on the page that has such a function,
or else on the last, where new ones appear.
"""

from math import inf
from typing import Final

FIRST_OID: Final = 16384  # the functions of Postgres itself come before it
_ROUND_EVERY: Final = 10.0
_PAGE_EVERY: Final = 0.1


class Savers:
    def __init__(self) -> None:
        self._name = b""
        self._page = FIRST_OID  # where it starts
        self._has_more = False  # this round has yet to read that page
        self._has_verdict = False
        self._asked_at = self._round_began_at = -inf

    def has_any(self) -> bool:
        return len(self._name) > 0

    def has_verdict(self) -> bool:
        return self._has_verdict

    def is_due(self, is_new_query: bool, now: float) -> bool:
        """A new query is how a new function usually gets its first call."""
        if not self._has_verdict:
            return True
        is_wanted = is_new_query or self._has_more or self._is_round_due(now)
        return is_wanted and now - self._asked_at > _PAGE_EVERY

    def page(self, now: float) -> int:
        starts_again = self._is_round_due(now) and not (self._has_more or self._name)
        return FIRST_OID if starts_again else self._page

    def note_asked(self, page: int, now: float) -> None:
        self._page, self._asked_at = page, now
        if page == FIRST_OID or self._name:
            self._round_began_at = now

    def note_page(self, page: int, name: bytes, next_page: int) -> bool:
        """`name` and `next_page` are empty or 0 if there is none. Returns whether it is news."""
        if page != self._page:
            return False  # another session was quicker
        had, self._name = self._name, name
        self._has_more = next_page > 0 and not name
        self._has_verdict = not self._has_more or (self._has_verdict and not had)
        if self._has_more:
            self._page = next_page
        return len(name) > 0 and name != had

    def note_failure(self) -> None:
        """It may have cost a statement its budget, which must not happen to each one."""
        self._has_verdict, self._has_more = True, False

    def _is_round_due(self, now: float) -> bool:
        return now - self._round_began_at > _ROUND_EVERY
