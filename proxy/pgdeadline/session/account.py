"""What sessions have found out about one user's database on one host."""

from typing import Final

from pgdeadline.session.savers import Savers


class Account:
    def __init__(self) -> None:
        self._has_had_block = False
        self.savers: Final = Savers()

    def has_had_block(self) -> bool:
        """PgBouncer in statement mode disconnects a client that begins one, so it is not that."""
        return self._has_had_block

    def note_block(self) -> None:
        self._has_had_block = True

    def note_block_refused(self) -> None:
        self._has_had_block = False
