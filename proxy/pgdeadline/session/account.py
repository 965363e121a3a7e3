"""What sessions have found out about one user's database on one host."""

from typing import Final

from pgdeadline.session.pool_leaks import PoolLeaks
from pgdeadline.session.pool_limits import PoolLimits
from pgdeadline.session.savers import Savers


class AccountTraits:
    def __init__(self, database: str) -> None:
        self.database: Final = database
        self.savers: Final = Savers()
        self.pool_leaks: Final = PoolLeaks()
        self.pool_limits: Final = PoolLimits()
        self._allows_blocks: bool | None = None
        self._may_have_rules = False

    def allows_blocks(self) -> bool | None:
        """None until one has been begun. PgBouncer in statement mode then disconnects."""
        return self._allows_blocks

    def may_have_rules(self) -> bool:
        """Whether a check for one has failed."""
        return self._may_have_rules

    def note_block(self, was_allowed: bool) -> None:
        self._allows_blocks = was_allowed

    def note_failed_rule_check(self) -> None:
        self._may_have_rules = True
