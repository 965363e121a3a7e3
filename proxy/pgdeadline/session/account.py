"""What sessions have found out about one user's database on one host."""

from math import inf
from typing import Final

_STALE_AFTER: Final = 10.0
_STALE_FOR_NEW_QUERY: Final = 0.1  # which is how a new function usually gets its first call


class Account:
    def __init__(self) -> None:
        self._has_had_block = False
        self._saver: bytes | None = None
        self._asked_at = -inf

    def has_had_block(self) -> bool:
        """PgBouncer in statement mode disconnects a client that begins one, so it is not that."""
        return self._has_had_block

    def note_block(self) -> None:
        self._has_had_block = True

    def note_block_refused(self) -> None:
        self._has_had_block = False

    def has_saver(self) -> bool:
        """Whether a function could save our statement_timeout, and restore it for the session."""
        return bool(self._saver)

    def wants_search(self, is_new_query: bool, now: float) -> bool:
        age = now - self._asked_at
        return self._saver is None or age > (_STALE_FOR_NEW_QUERY if is_new_query else _STALE_AFTER)

    def note_search(self, now: float) -> None:
        self._asked_at = now

    def note_saver(self, name: bytes) -> bool:
        """Empty if there is none. Returns whether it is news."""
        is_news = bool(name) and name != self._saver
        self._saver = name
        return is_news
