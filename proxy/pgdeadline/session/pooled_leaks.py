"""Takes a statement_timeout of ours out of a pooler's backends, once a function has saved it there.

No session can go back to the backend that it had. So from when such a function is known, each
transaction is preceded by a question that reads the limit of whichever backend it gets, and resets
it if it is one that has been found to leak.
"""

from math import inf
from typing import Final

from pgdeadline.protocol.own_sql import NO_PLAIN_READ, Sql
from pgdeadline.session.limit_sql import as_shown

MAX_LIMITS: Final = 10_000  # that are remembered. Past it the oldest is forgotten
MAX_LEAKED: Final = 64  # the same
_BACKEND_LIVES: Final = 3600.0  # PgBouncer's default
_CURRENT: Final = b"pg_catalog.current_setting('statement_timeout')"
_MEND: Final = (
    b"SELECT %b,CASE WHEN %b=ANY(%%b::text[])"
    b" THEN pg_catalog.set_config('statement_timeout',NULL,false) END"
    % (_CURRENT, _CURRENT)
    + NO_PLAIN_READ,
)


class PooledLeaks:
    def __init__(self) -> None:
        self._limits: dict[int, None] = {}  # that we have set, in milliseconds
        self._leaked: dict[int, None] = {}
        self._set_at = -inf
        # Whether a client has chosen a limit, which ours could be mistaken for.
        self._has_any_choice = self._has_lasting_choice = False

    def may_remain(self, now: float) -> bool:
        return now - self._set_at < _BACKEND_LIVES and not self._has_lasting_choice

    def proves_saver(self, own: int) -> bool:
        """Whether a backend's own limit can only have come from us. People choose round ones."""
        return own % 10 != 0 and own in self._limits and not self._has_any_choice

    def mend(self) -> Sql:
        """Its row has the limit as it was."""
        return Sql(_MEND, (b"{%b}" % b",".join([as_shown(each) for each in self._leaked]),))

    def note_limit(self, limit: int, now: float) -> None:
        self._set_at = now
        _add(self._limits, limit, MAX_LIMITS)

    def note_choice(self, is_local: bool) -> None:
        self._has_any_choice = True
        self._has_lasting_choice |= not is_local

    def note_shown(self, own: int) -> bool:
        """Returns whether it is a leak that `mend` did not know of."""
        return own in self._limits and _add(self._leaked, own, MAX_LEAKED)


def _add(limits: dict[int, None], limit: int, most: int) -> bool:
    if limit in limits:
        return False
    if len(limits) >= most:
        del limits[next(iter(limits))]
    limits[limit] = None
    return True
