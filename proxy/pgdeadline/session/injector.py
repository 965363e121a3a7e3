"""Chooses the SQL that puts a budget into the server, and reads its answers.

In a block ours outlasts the statement, so the session's values are put back before anything that
should not have ours. SAVEPOINT is one of those, which is why ROLLBACK TO always returns to the
session's values.

Our timer covers every statement as well. So a query that has always been quick needs less: in a
transaction a slightly looser limit that is in force stays, and a read in autocommit gets none.
"""

from math import inf
from typing import Final

from pgdeadline.policy.budget import Budget
from pgdeadline.protocol.request import NO_STATEMENT
from pgdeadline.protocol.server_state import Batch, Block, ServerState
from pgdeadline.session import limit_sql
from pgdeadline.session.context import Backend
from pgdeadline.session.execution import NO_INJECTION, Execution, Injection, Purpose, question
from pgdeadline.session.in_force import InForce
from pgdeadline.session.job import Job
from pgdeadline.session.limit_select import LimitSelect
from pgdeadline.session.limit_sql import (
    LOCK,
    NO_LIMITS,
    STATEMENT,
    Limits,
    milliseconds,
    recognisable,
)
from pgdeadline.session.mender import Mender
from pgdeadline.session.placement import Method, Placement
from pgdeadline.session.saver_search import SaverSearch
from pgdeadline.sql.statement import Command
from pgdeadline.wire import quick

_CLOSE_ENOUGH: Final = 2  # ms by which a limit in force may be too long, to save setting it again
_CLOSE_IF_QUICK: Final = 1000  # the same for a quick statement. It is this late if cancels fail


class TimeoutInjector:
    def __init__(self, state: ServerState, backend: Backend) -> None:
        self._state = state
        self._backend = backend
        self._placement = Placement(state, backend)
        self._in_force: Final = InForce()
        self._shown: Limits | None = None  # what SHOW gave, if nothing has run since
        self.search: Final = SaverSearch(state, backend, self._placement)
        self.mender: Final = Mender(state, backend, self._placement)
        self._leaks: Final = self.mender.leaks
        self._select: Final = LimitSelect(backend, self._placement, self._in_force, self._leaks)
        self._is_own_stale = False  # between transactions they may be others
        # Of the current transaction.
        self._has_snapshot = False  # our SELECT has run
        self._application_name = b""

    def has_limits_in_force(self) -> bool:
        return self._in_force.applied != NO_LIMITS

    def is_ours(self, which: int, limits: Limits) -> bool:
        """Whether the STATEMENT or LOCK limit that we asked for is stricter than the session's."""
        return self._in_force.is_ours(which, limits)

    def own_timeout(self) -> float:
        """The session's statement_timeout, in seconds."""
        return self._in_force.own[STATEMENT] / 1000 or inf

    def strictest_own(self) -> float:
        """Of the session's two limits, in seconds."""
        return min([limit / 1000 for limit in self._in_force.own if limit], default=inf)

    def needs_unread_row(self, injection: Injection) -> bool:
        return self._in_force.needs_unread_row(injection)

    def plan(self, job: Job, left: float, set_limits: bool, now: float) -> Injection:
        """Changes nothing. Without `set_limits` it only takes out those that are in force."""
        check = self.mender.check_backend(job, now) if self._backend.is_pooled() else None
        injection = check or self._plan_limits(job, left, set_limits)
        return self.mender.plan(job, left, injection) or injection

    def _plan_limits(self, job: Job, left: float, set_limits: bool) -> Injection:
        state, statement, budget = self._state, job.statement, job.budget
        first, placement = statement.first_command(), self._placement
        applied = self._in_force.applied
        if (
            (budget is None and applied == NO_LIMITS and not job.application_name)
            or state.block() is Block.FAILED
            or statement is NO_STATEMENT
            or first is Command.ROLLBACK
            or first is Command.ROLLBACK_TO
        ):
            return NO_INJECTION
        method, harmless = placement.method(), set_limits and placement.is_harmless(job)
        wanted = self._wanted(job, budget, left) if budget is not None and harmless else NO_LIMITS
        if job.is_commit() and len(statement.commands) == 1:
            wanted = (applied[STATEMENT], 0)  # the server's timer is off while it commits
        elif budget is not None and self._timer_will_do(job, budget, wanted, left):
            wanted = applied
        name = job.application_name if harmless and self._is_new_name(job) else b""
        # An Execute of ours would restart the session's own timer, which spans a suspended portal.
        resumes = state.batch() is Batch.SUSPENDED and job.request.uses_portal is not None
        timed = budget is not None and not statement.always_starts()
        if harmless and timed and not resumes and (search := self._search(job, wanted)):
            return search
        if (self._is_in_force(wanted) and not name) or (resumes and timed):
            if method is Method.UNKNOWN and timed and set_limits and placement.may_identify(job):
                return question(limit_sql.MAY_CALL, Purpose.ASK_PRIVILEGE)
            return self._leave_as_is()
        is_lone_query = not state.in_transaction() and job.request.simple
        # Ahead of any BEGIN of ours, since the answer also shows a pooler whose key looks real.
        if method is Method.UNKNOWN and (is_lone_query or self._may_select(job)):
            return question(limit_sql.MAY_CALL, Purpose.ASK_PRIVILEGE)
        wraps = is_lone_query and placement.may_wrap(job)
        begin = limit_sql.begin_wrapper(job.request.text_size) if wraps else ()
        if self._may_select(job) and method is Method.SET_CONFIG:
            is_sure = self.mender.mends_before_row(job)
            if self._is_own_stale and is_sure and not state.in_transaction():
                return question(limit_sql.show(self._backend.replication), Purpose.SHOW_LIMITS)
            injection = self._select.plan(wanted, name, begin, job.request.synced, is_sure)
            injection.extends = is_lone_query and not wraps
        # In autocommit an extended SET LOCAL works, but draws a WARNING each time.
        elif method is Method.NONE or not (state.in_block() or wraps):
            return self._leave_as_is()
        elif self._shown is None:
            return question(limit_sql.show(self._backend.replication), Purpose.SHOW_LIMITS)
        else:
            few = self._leaks.free_for(limit_sql.rounded(wanted), self._in_force.own)
            injection = self._set_local(few, self._shown, begin)
        # Should ours fail, the server would skip the Query, or run what follows its COMMIT.
        goes_on = len(statement.commands) > 1 or statement.in_block_after is True
        injection.goes_alone = (
            job.request.simple
            and injection.sql is not None
            and not (injection.wraps or injection.extends)
            and (not state.in_block() or (first is Command.COMMIT and goes_on))
        )
        return injection

    def plan_restore(self) -> Injection:
        """Takes our limits out at once, where that needs no question first."""
        may_select = self._placement.method() is Method.SET_CONFIG and self._has_snapshot
        if may_select and self.has_limits_in_force():
            return self._select.plan(NO_LIMITS, b"", (), True, False)
        return NO_INJECTION

    def note_sent(self, injection: Injection, now: float) -> None:
        self._shown = None
        self.search.note_sent(injection, now)
        self.mender.note_sent(injection, self._in_force.own, now)
        if injection is not NO_INJECTION and injection.purpose is Purpose.SET_LIMITS:
            self._in_force.note_sent(injection)
            self._application_name = injection.application_name or self._application_name
            self._has_snapshot |= injection.compares

    def note_statement(self, job: Job) -> None:
        """It has been sent."""
        statement = job.statement
        if statement.ends_transaction or statement.first_command() is Command.ROLLBACK_TO:
            self.note_undone()
        self._is_own_stale |= self.mender.note_statement(job)

    def note_undone(self) -> None:
        """The transaction is over, has failed, or is back at a savepoint. So ours are gone."""
        self._in_force.note_undone()
        self._application_name, self._has_snapshot = b"", False

    def note_revoked(self) -> None:
        self._placement.note_method(Method.SET_LOCAL)

    def read_limits(self, execution: Execution, injection: Injection, row: bytes) -> None:
        """Takes the row of our SELECT. Raises ProtocolError."""
        columns, in_force = quick.row_values(row, 2), self._in_force
        found = limit_sql.found_in_row(columns, injection.untouched, in_force.own)
        found = in_force.own_values(found, injection.kept)
        given, defaults = injection.new_limits(), NO_LIMITS
        if injection.covers:
            defaults = limit_sql.results_in_row(columns, given, found)
        elif injection.varies:
            given = limit_sql.results_in_row(columns, given, limit_sql.needless(given, found))
        own = self.mender.read_row(injection, given, found, defaults)
        if own != in_force.own and injection.is_sure and not execution.was_in_block:
            self._backend.account.pool_limits.note_found(own, in_force.own)
        in_force.note_answered(injection, given)
        self._note_own(own)

    def read_answer(self, purpose: Purpose, rows: tuple[bytes, ...]) -> None:
        """There are no rows if the server could not answer. Raises ProtocolError."""
        if purpose is Purpose.ASK_PRIVILEGE:
            columns = quick.row_values(rows[0], 1) if rows else []
            may_call, identity = columns[:1] == [b"t"], columns[1:]
            self._placement.note_method(Method.SET_CONFIG if may_call else Method.SET_LOCAL)
            if identity:
                self._backend.note_identity(identity)
            self.search.note_allowed(identity[4:] == [b"t"])
            self._read_shown(rows[1:])
        elif purpose is Purpose.SHOW_LIMITS:
            if not self._read_shown(rows):
                self._placement.note_method(Method.NONE)
        elif purpose is Purpose.SHOW_DEFAULTS:
            self._note_own(self.mender.read_defaults(rows, self._in_force.own))
        elif purpose is Purpose.MEND_LEAK or not self._read_shown(rows):
            self.mender.note_mended()

    def _read_shown(self, rows: tuple[bytes, ...]) -> bool:
        """False if they are not the two limits."""
        shown = self._shown = limit_sql.read_shown(rows)
        if shown is None:
            return False
        found = self._in_force.own_values(shown, self._in_force.applied)
        self._note_own(self.mender.read_shown(found))
        self._is_own_stale &= self._state.in_transaction()
        return True

    def _note_own(self, own: Limits) -> None:
        """A new value may end with its transaction, as that of SET LOCAL does."""
        self._is_own_stale |= own != self._in_force.own and self._state.in_transaction()
        self._in_force.note_own(own)

    def _wanted(self, job: Job, budget: Budget, left: float) -> Limits:
        if not budget.rule.set_local:
            return NO_LIMITS
        # The server's timer would run on while the portal is suspended and the client thinks.
        suspends = job.request.row_limit and not job.request.synced
        may_leak = self.search.may_have_saver(job.start_time)
        # Only a session that wants a limit asks about set_config, and learns that it can mend.
        will_ask = self._placement.method() is Method.UNKNOWN and self._may_select(job)
        is_unsafe = suspends or (may_leak and not (will_ask or self._placement.can_mend()))
        limit = 0 if is_unsafe else milliseconds(left)
        wanted = recognisable(limit), recognisable(milliseconds(budget.lock_left(left)))
        wanted = limit_sql.rounded(wanted) if self._leaks.is_full() else wanted
        return self._backend.account.pool_limits.unlike_known(wanted)

    def _search(self, job: Job, wanted: Limits) -> Injection | None:
        budget = job.budget
        if budget is None or not budget.rule.set_local or self._in_force.applied != NO_LIMITS:
            return None
        return self.search.plan(job, wanted != NO_LIMITS) if self._may_select(job) else None

    def _timer_will_do(self, job: Job, budget: Budget, wanted: Limits, left: float) -> bool:
        """Whether a quick statement can do with the limit that is in force, or a read with none."""
        stats, applied = job.stats, self._in_force.applied
        if stats is None or not job.request.synced or not _is_close(applied[LOCK], wanted[LOCK]):
            return False
        if self._state.in_transaction():
            limit = wanted[STATEMENT]
            is_covered = 0 < limit <= applied[STATEMENT] <= limit + _CLOSE_IF_QUICK
        else:
            # Its functions may write, and unlike a limit a cancel would cut their commit short.
            is_short = job.short_timeout < inf and budget is not job.full_budget  # or only observed
            is_covered = stats.fingerprint.is_read and applied == NO_LIMITS and not is_short
            is_covered = is_covered and self._leaks.cannot_stop(left)
        return (
            is_covered
            and stats.is_quick(left, job.start_time)
            and self._backend.takes_cancels()
            and budget.rule.set_local is True
        )

    def _may_select(self, job: Job) -> bool:
        """A snapshot taken too early breaks SET TRANSACTION, and changes what a LOCK protects."""
        alone = not self._state.in_block() and len(job.statement.commands) <= 1
        return job.statement.takes_snapshot or self._has_snapshot or alone

    def _is_new_name(self, job: Job) -> bool:
        method = self._placement.method()
        usable = method is Method.UNKNOWN or method is Method.SET_CONFIG
        return job.application_name != self._application_name and usable and self._may_select(job)

    def _is_in_force(self, wanted: Limits) -> bool:
        applied = self._in_force.applied
        return _is_close(applied[STATEMENT], wanted[STATEMENT]) and _is_close(
            applied[LOCK], wanted[LOCK]
        )

    def _leave_as_is(self) -> Injection:
        if self._in_force.applied == NO_LIMITS:
            return NO_INJECTION
        injection = Injection()
        injection.limits = self._in_force.applied
        return injection

    def _set_local(self, wanted: Limits, shown: Limits, begin: tuple[bytes, ...]) -> Injection:
        own = self._in_force.own
        values = (
            wanted[STATEMENT] if self.is_ours(STATEMENT, wanted) else own[STATEMENT],
            wanted[LOCK] if self.is_ours(LOCK, wanted) else own[LOCK],
        )
        injection = Injection()
        injection.sql = limit_sql.set_local(values, shown, begin)
        injection.limits, injection.is_sure = wanted, True
        injection.wraps = bool(begin) and injection.sql is not None
        return injection


def _is_close(applied: int, wanted: int) -> bool:
    return applied == wanted or 0 < wanted < applied <= wanted + _CLOSE_ENOUGH
