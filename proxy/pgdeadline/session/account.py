"""What sessions have found out about one user's database on one host."""

from typing import Final

from pgdeadline.session.savers import Savers


class Account:
    def __init__(self, database: str) -> None:
        self.database: Final = database
        self.savers: Final = Savers()
        self._allows_blocks: bool | None = None

    def allows_blocks(self) -> bool | None:
        """None until one has been begun. PgBouncer in statement mode then disconnects."""
        return self._allows_blocks

    def note_block(self, was_allowed: bool) -> None:
        self._allows_blocks = was_allowed
