"""Takes a statement_timeout of ours out of a pooler's backends, once a function has saved it there.

No session can go back to the backend that it had. So from when such a function is known, each
transaction is preceded by a question that reads the limit of whichever backend it gets. If that
one has been found to leak, it puts back the limit that ours had replaced.
"""

import re
from math import inf
from typing import Final

from pgdeadline.protocol.own_sql import NO_PLAIN_READ, Sql
from pgdeadline.protocol.prepared import TEXT_KEPT
from pgdeadline.session.limit_sql import as_shown

MAX_LIMITS: Final = 10_000  # that are remembered. Past it the oldest is forgotten
MAX_LEAKED: Final = 64  # the same
_BACKEND_LIVES: Final = 3600.0  # PgBouncer's default
_SETS_ROUND: Final = re.compile(
    rb"(?i)statement_timeout[\s'\",=]+(?:to[\s']+)?"
    rb"(?:\d*0 ?(?:ms)?|\d+ ?(?:s|min|h|d))(?=[';]|\s*$)"
)
_CURRENT: Final = b"pg_catalog.current_setting('statement_timeout')"
_SET: Final = b"pg_catalog.set_config('statement_timeout',%b,false)"
# It is reset first, since the server's configuration may since have become the tighter one.
_MEND: Final = (
    b"SELECT %b,(SELECT CASE WHEN nullif(%b,'0')::interval<=own::interval THEN NULL"
    b" WHEN own<>'0ms' THEN %b END"
    b" FROM ROWS FROM(pg_catalog.unnest(%%b::text[]),pg_catalog.unnest(%%b::text[]))"
    b"AS mended(leaked,own) WHERE leaked=%b LIMIT 1)"
    % (_CURRENT, _SET % b"NULL", _SET % b"own", _CURRENT)
    + NO_PLAIN_READ,
)


def recognisable(limit: int) -> int:
    """People choose round limits, so behind a pooler ours is never one."""
    return limit + 1 if limit and limit % 10 == 0 else limit


class PooledLeaks:
    def __init__(self) -> None:
        # Each that we have set, in milliseconds, with the tightest that it has replaced.
        self._limits: dict[int, int] = {}
        self._leaked: dict[int, int] = {}
        self._set_at = -inf
        # Whether a client may have chosen a limit that ours could be mistaken for.
        self._has_any_choice = self._has_lasting_choice = False

    def may_remain(self, now: float) -> bool:
        return now - self._set_at < _BACKEND_LIVES and not self._has_lasting_choice

    def proves_saver(self, own: int) -> bool:
        """Whether a backend's own limit can only have come from us."""
        return own in self._limits and not self._has_any_choice

    def mend(self) -> Sql:
        """Its row has the limit as it was."""
        leaked = b",".join([as_shown(each) for each in self._leaked])
        own = b",".join([b"%dms" % each for each in self._leaked.values()])
        return Sql(_MEND, (b"{%b}" % leaked, b"{%b}" % own))

    def note_limit(self, limit: int, own: int, now: float) -> None:
        self._set_at = now
        own = self._limits.get(own, own)  # which may itself be a leak
        earlier = self._limits.get(limit, 0)
        _put(self._limits, limit, min(own, earlier) or max(own, earlier), MAX_LIMITS)

    def note_choice(self, text: bytes, is_local: bool) -> None:
        """Of a statement that may set the limit."""
        named = text.lower().count(b"statement_timeout") if len(text) < TEXT_KEPT else 0
        if named and named == len(_SETS_ROUND.findall(text)):
            return
        self._has_any_choice = True
        self._has_lasting_choice |= not is_local

    def note_shown(self, shown: int) -> bool:
        """Returns whether it is a leak that `mend` did not know of."""
        is_news = shown in self._limits and shown not in self._leaked
        if is_news:
            _put(self._leaked, shown, self._limits[shown], MAX_LEAKED)
        return is_news


def _put(limits: dict[int, int], limit: int, own: int, most: int) -> None:
    if len(limits) >= most and limit not in limits:
        del limits[next(iter(limits))]
    limits[limit] = own
