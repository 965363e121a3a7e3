"""One session's part in the search for a function that saves a limit."""

from pgdeadline.protocol.server_state import ServerState
from pgdeadline.session.context import Backend
from pgdeadline.session.execution import Injection, Purpose, question
from pgdeadline.session.job import Job
from pgdeadline.session.placement import Placement
from pgdeadline.wire import quick
from pgdeadline.wire.framing import ProtocolError


class SaverSearch:
    def __init__(self, state: ServerState, backend: Backend, placement: Placement) -> None:
        self._state = state
        self._backend = backend
        self._placement = placement
        self._is_allowed = False
        self._has_searched = False  # for the request that is waiting

    def may_have_saver(self, now: float) -> bool:
        account = self._backend.account
        is_undecided = self._has_searched and not account.savers.has_verdict()
        return account.savers.has_any() or is_undecided or account.pool_leaks.has_saver(now)

    def plan(self, job: Job, wants_limits: bool) -> Injection | None:
        """For a timed request that a SELECT may precede. Changes nothing."""
        stats, state, backend = job.stats, self._state, self._backend
        savers = backend.account.savers
        is_wanted = (
            self._is_allowed
            and not (self._has_searched or self._placement.can_mend())
            and stats is not None
            and savers.is_due(stats.is_new(), job.start_time)
            and (wants_limits or savers.has_any())
            and (state.in_block() or not state.has_work())
            and (state.is_sync_harmless() or backend.upstream.is_known_to_honour_flush())
        )
        return question(savers.search(job.start_time), Purpose.FIND_SAVER) if is_wanted else None

    def note_allowed(self, is_allowed: bool) -> None:
        self._is_allowed = is_allowed

    def note_sent(self, injection: Injection, now: float) -> None:
        if injection.purpose is Purpose.SET_LIMITS:
            self._has_searched = False
        elif injection.purpose is Purpose.FIND_SAVER and injection.sql is not None:
            self._has_searched = True
            self._backend.account.savers.note_asked(injection.sql, now)

    def note_finished(self, job: Job) -> None:
        if job.statement.changes_schema:
            self._backend.account.savers.note_ddl()

    def read(self, rows: tuple[bytes, ...], was_stopped: bool) -> bytes:
        """The name of a function that saves a limit, if that is news. Raises ProtocolError."""
        savers = self._backend.account.savers
        if not rows:
            savers.note_failure()
            self._is_allowed = was_stopped  # any other error would come again
            return b""
        columns = quick.row_values(rows[0], 3)
        name = columns[1] or b""
        is_news = savers.note_page(_oid(columns[0]), name, _oid(columns[2]))
        return name if is_news and not self._placement.can_mend() else b""


def _oid(value: bytes | None) -> int:
    if value is not None and not (value.isdigit() and len(value) <= 10):
        raise ProtocolError("an oid is not a number")
    return int(value or b"0")
