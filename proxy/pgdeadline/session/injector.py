"""Chooses the SQL that puts a budget into the server, and knows which limits are in force there.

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
from pgdeadline.session.job import Job
from pgdeadline.session.leaks import Suspects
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
        self._own = NO_LIMITS  # the session's values, as last read
        self._shown: Limits | None = None  # what SHOW gave, if nothing has run since
        self.search: Final = SaverSearch(state, backend, self._placement)
        self.mender: Final = Mender(state, backend, self._placement)
        self._leaks: Final = self.mender.leaks
        self._is_own_stale = False  # between transactions they may be others
        # Of the current transaction.
        self._applied = NO_LIMITS  # what we asked for; it holds where it is tighter than `_own`
        self._unanswered: Injection | None = None  # our last SELECT, until its row has come
        self._is_saved = False  # the server has the session's values too
        self._has_snapshot = False  # our SELECT has run
        self._application_name = b""

    def has_limits_in_force(self) -> bool:
        return self._applied != NO_LIMITS

    def is_ours(self, which: int, limits: Limits) -> bool:
        """Whether the STATEMENT or LOCK limit that we asked for is stricter than the session's."""
        return limit_sql.is_tighter(which, limits, self._own)

    def own_timeout(self) -> float:
        """The session's statement_timeout, in seconds."""
        return self._own[STATEMENT] / 1000 or inf

    def strictest_own(self) -> float:
        """Of the session's two limits, in seconds."""
        return min([limit / 1000 for limit in self._own if limit], default=inf)

    def needs_unread_row(self, injection: Injection) -> bool:
        """Whether it depends on a value of the session's that is still on its way to us."""
        earlier = self._unanswered
        if earlier is None or self._is_saved or not injection.compares:
            return False
        return injection.kept != self._applied or earlier.varies or injection.varies

    def plan(self, job: Job, left: float, set_limits: bool, now: float) -> Injection:
        """Changes nothing. Without `set_limits` it only takes out those that are in force."""
        check = self.mender.check_backend(job, now) if self._backend.is_pooled() else None
        injection = check or self._plan_limits(job, left, set_limits)
        return self.mender.plan(job, left, injection) or injection

    def _plan_limits(self, job: Job, left: float, set_limits: bool) -> Injection:
        state, statement, budget = self._state, job.statement, job.budget
        first, placement = statement.first_command(), self._placement
        if (
            (budget is None and self._applied == NO_LIMITS and not job.application_name)
            or state.block() is Block.FAILED
            or statement is NO_STATEMENT
            or first is Command.ROLLBACK
            or first is Command.ROLLBACK_TO
        ):
            return NO_INJECTION
        method, harmless = placement.method(), set_limits and placement.is_harmless(job)
        wanted = self._wanted(job, budget, left) if budget is not None and harmless else NO_LIMITS
        if job.is_commit() and len(statement.commands) == 1:
            wanted = (self._applied[STATEMENT], 0)  # the server's timer is off while it commits
        elif budget is not None and self._timer_will_do(job, budget, wanted, left):
            wanted = self._applied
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
            injection = self._compare_and_set(wanted, name, begin, job.request.synced, is_sure)
            injection.extends = is_lone_query and not wraps
        # In autocommit an extended SET LOCAL works, but draws a WARNING each time.
        elif method is Method.NONE or not (state.in_block() or wraps):
            return self._leave_as_is()
        elif self._shown is None:
            return question(limit_sql.show(self._backend.replication), Purpose.SHOW_LIMITS)
        else:
            few = self._leaks.free_for(limit_sql.rounded(wanted), self._own)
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
            return self._compare_and_set(NO_LIMITS, b"", (), True, False)
        return NO_INJECTION

    def note_sent(self, injection: Injection, now: float) -> None:
        self._shown = None
        self.search.note_sent(injection, now)
        self.mender.note_sent(injection, self._own, now)
        if injection is not NO_INJECTION and injection.purpose is Purpose.SET_LIMITS:
            self._applied = injection.limits
            self._is_saved = injection.saves
            self._application_name = injection.application_name or self._application_name
            if injection.compares:
                self._unanswered, self._has_snapshot = injection, True

    def note_statement(self, job: Job) -> None:
        """It has been sent."""
        statement = job.statement
        if statement.ends_transaction or statement.first_command() is Command.ROLLBACK_TO:
            self.note_undone()
        self._is_own_stale |= self.mender.note_statement(job)

    def note_undone(self) -> None:
        """The transaction is over, has failed, or is back at a savepoint. So ours are gone."""
        self._applied, self._application_name = NO_LIMITS, b""
        self._unanswered, self._has_snapshot, self._is_saved = None, False, False

    def note_revoked(self) -> None:
        self._placement.note_method(Method.SET_LOCAL)

    def read_limits(self, execution: Execution, injection: Injection, row: bytes) -> None:
        """Takes the row of our SELECT. Raises ProtocolError."""
        columns, kept = quick.row_values(row, 2), injection.kept
        found = (
            self._own_value(STATEMENT, columns[0], kept),
            self._own_value(LOCK, columns[1], kept),
        )
        given, defaults = injection.limits, NO_LIMITS
        if injection.covers:
            defaults = limit_sql.results_in_row(columns, injection.limits, found)
        elif injection.varies:
            given = limit_sql.results_in_row(columns, injection.limits, injection.limits)
        own = self.mender.read_row(injection, given, found, defaults)
        if own != self._own and injection.is_sure and not execution.was_in_block:
            self._backend.account.pool_limits.note_found(own, self._own)
        if injection is self._unanswered:
            self._unanswered, self._applied = None, given
        elif injection is NO_INJECTION:  # what `plan_restore` gave, which goes alone
            self._unanswered = None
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
            self._note_own(self.mender.read_defaults(rows, self._own))
        elif purpose is Purpose.MEND_LEAK or not self._read_shown(rows):
            self.mender.note_mended()

    def _read_shown(self, rows: tuple[bytes, ...]) -> bool:
        """False if they are not the two limits."""
        shown = self._shown = limit_sql.read_shown(rows)
        if shown is None:
            return False
        found = (
            self._unless_ours(STATEMENT, shown[STATEMENT], self._applied),
            self._unless_ours(LOCK, shown[LOCK], self._applied),
        )
        self._note_own(self.mender.read_shown(found))
        self._is_own_stale &= self._state.in_transaction()
        return True

    def _note_own(self, own: Limits) -> None:
        """A new value may end with its transaction, as that of SET LOCAL does."""
        self._is_own_stale |= own != self._own and self._state.in_transaction()
        self._own = own

    def _own_value(self, which: int, shown: bytes | None, applied: Limits) -> int:
        if shown is None:
            return limit_sql.pick(which, self._own)
        return self._unless_ours(which, limit_sql.read_setting(shown), applied)

    def _unless_ours(self, which: int, value: int, applied: Limits) -> int:
        is_ours = value == limit_sql.pick(which, applied) and self.is_ours(which, applied)
        return limit_sql.pick(which, self._own) if is_ours else value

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
        if budget is None or not budget.rule.set_local or self._applied != NO_LIMITS:
            return None
        return self.search.plan(job, wanted != NO_LIMITS) if self._may_select(job) else None

    def _timer_will_do(self, job: Job, budget: Budget, wanted: Limits, left: float) -> bool:
        """Whether a quick statement can do with the limit that is in force, or a read with none."""
        stats, applied = job.stats, self._applied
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
        applied = self._applied
        return _is_close(applied[STATEMENT], wanted[STATEMENT]) and _is_close(
            applied[LOCK], wanted[LOCK]
        )

    def _leave_as_is(self) -> Injection:
        if self._applied == NO_LIMITS:
            return NO_INJECTION
        injection = Injection()
        injection.limits, injection.saves = self._applied, self._is_saved
        return injection

    def _compare_and_set(
        self, wanted: Limits, name: bytes, begin: tuple[bytes, ...], synced: bool, is_sure: bool
    ) -> Injection:
        applied, injection = self._applied, Injection()
        # The next statement may have to be sent before the row of this SELECT has come.
        save = not (synced or self._backend.upstream.is_known_to_honour_flush())
        own = None if self._is_saved and self._unanswered is not None else self._own
        # With `save` a leak would be saved as the session's.
        may_cover = self._leaks.has_unchecked() and not (save or is_sure)
        wanted = spares = self._leaks.free_for(wanted, self._own)
        if not is_sure:
            # What is in force stays in a pipeline, or every statement would wait for a row.
            is_pipelined = not synced or self._unanswered is not None
            spares = self._leaks.unused(wanted, applied if is_pipelined else NO_LIMITS)
        # The server can choose only where rows come in time, and are not needed for defaults.
        if save or own is None or may_cover:
            wanted = spares
        # With `save` ours have to go, or they would be saved as the session's.
        kept = NO_LIMITS if save else _kept(applied, wanted)
        restored = (applied[STATEMENT] - kept[STATEMENT], applied[LOCK] - kept[LOCK])
        leaks = self._leaks.to_override(wanted) if may_cover else None
        injection.covers, injection.is_sure = leaks is not None, is_sure
        others = None
        if is_sure:
            others = injection.variants = None if save else self._variants(wanted)
        elif spares != wanted:
            others = self._leaks.between(wanted, spares)
        injection.varies, replaced = others is not None, None
        if is_sure or injection.varies:
            replaced = [self._replaced(each, wanted, kept, others) for each in range(2)]
        spares = NO_LIMITS if is_sure else spares
        injection.sql = limit_sql.compare_and_set(
            wanted, restored, own, name, begin, save, leaks or [], replaced, spares
        )
        injection.limits, injection.kept, injection.application_name = wanted, kept, name
        injection.wraps, injection.compares = bool(begin), True
        injection.saves = save and wanted != NO_LIMITS
        return injection

    def _variants(self, wanted: Limits) -> Suspects | None:
        """Only of a setting that the transaction has had no limit for, so may not have read."""
        known = self._backend.account.pool_limits
        if known.is_empty():
            return None
        used = {which for which, _ in self._leaks.suspects()}
        statement = 0 if self._applied[STATEMENT] or STATEMENT in used else wanted[STATEMENT]
        lock = 0 if self._applied[LOCK] or LOCK in used else wanted[LOCK]
        return known.variants((statement, lock), self._own) or None

    def _replaced(
        self, which: int, wanted: Limits, kept: Limits, others: Suspects | None
    ) -> dict[int, int]:
        """The limits that it may find and replace, each with its replacement."""
        replaced = {own: each[1] for each, own in (others or {}).items() if each[0] == which}
        if self.is_ours(which, wanted):
            replaced[limit_sql.pick(which, self._own)] = limit_sql.pick(which, wanted)
        if limit_sql.pick(which, kept):
            replaced[limit_sql.pick(which, kept)] = limit_sql.pick(which, wanted)
        return replaced

    def _set_local(self, wanted: Limits, shown: Limits, begin: tuple[bytes, ...]) -> Injection:
        values = (
            wanted[STATEMENT] if self.is_ours(STATEMENT, wanted) else self._own[STATEMENT],
            wanted[LOCK] if self.is_ours(LOCK, wanted) else self._own[LOCK],
        )
        injection = Injection()
        injection.sql = limit_sql.set_local(values, shown, begin)
        injection.limits, injection.is_sure = wanted, True
        injection.wraps = bool(begin) and injection.sql is not None
        return injection


def _kept(applied: Limits, wanted: Limits) -> Limits:
    """A tighter limit simply replaces ours. Before a looser one, ours has to go."""
    return (
        applied[STATEMENT] if 0 < wanted[STATEMENT] <= applied[STATEMENT] else 0,
        applied[LOCK] if 0 < wanted[LOCK] <= applied[LOCK] else 0,
    )


def _is_close(applied: int, wanted: int) -> bool:
    return applied == wanted or 0 < wanted < applied <= wanted + _CLOSE_ENOUGH
