"""Says when a request has to wait for a check for a leak, and what to send to mend one.

It is the only one to change `Leaks`.
"""

import re
from typing import Final

from pgdeadline.protocol.own_sql import Sql
from pgdeadline.protocol.request import NO_STATEMENT
from pgdeadline.protocol.server_state import Batch, Block, ServerState
from pgdeadline.session import limit_sql, mend_sql
from pgdeadline.session.context import Backend
from pgdeadline.session.execution import Injection, Purpose, question
from pgdeadline.session.job import Job
from pgdeadline.session.leaks import Evidence, Leaks, Suspects
from pgdeadline.session.limit_sql import Limits
from pgdeadline.session.placement import Method, Placement
from pgdeadline.sql.statement import Command, SetLocal, Value

_MAX_CHECKS: Final = 2  # one finds a leak, and the next resets it
_BARE: Final = (Command.BEGIN, Command.COMMIT, Command.ROLLBACK)
_COMMENT: Final = re.compile(rb"/\*.*?(?:\*/|\Z)", re.DOTALL)


class Mender:
    def __init__(self, state: ServerState, backend: Backend, placement: Placement) -> None:
        self._state = state
        self._backend = backend
        self._placement = placement
        self.leaks: Final = Leaks()
        self._pool: Final = backend.account.pool_leaks
        self._mended: Suspects = {}  # by the last SQL that we sent behind a commit
        self._checks = 0  # of a pooler's backend, for the request that is waiting
        self._has_found_leak = False

    def may_have_leaked(self) -> bool:
        return self.leaks.has_suspects()

    def check_backend(self, job: Job, now: float) -> Injection | None:
        """Changes nothing."""
        state, statement = self._state, job.statement
        is_due = self._pool.is_check_due(now) if not self._checks else self._has_found_leak
        is_due = is_due and self._checks < _MAX_CHECKS
        if not is_due or job.observe_only or statement is NO_STATEMENT or statement.always_starts():
            return None
        if state.in_block() or state.batch() is not Batch.NONE:
            return None
        if self._placement.method() is not Method.SET_CONFIG:
            return None
        return question(mend_sql.check_backend(self._pool.leaked()), Purpose.CHECK_BACKEND)

    def plan(self, job: Job, left: float, planned: Injection) -> Injection | None:
        """What has to be answered before the `planned` SQL is sent. Changes nothing."""
        evidence = self.leaks.evidence()
        will_do = planned.covers or planned.purpose is not Purpose.SET_LIMITS
        if (will_do and evidence is Evidence.NONE) or not self.leaks.has_unchecked():
            return None
        if self._goes_unchecked(job, left):
            return None
        if self._backend.is_pooled() and not self._state.in_block():
            if not self._placement.may_mend_pooled():
                return None
            return question(mend_sql.mend_if_leaked(self.leaks.suspects()), Purpose.MEND_POOLED)
        if evidence is Evidence.LEAKED:
            return question(mend_sql.mend(self.leaks.unchecked()), Purpose.MEND_LEAK)
        if evidence is Evidence.SHOWN:
            if self._selects_defaults():
                return question(mend_sql.SELECT_DEFAULTS, Purpose.SHOW_DEFAULTS)
            return question(mend_sql.show_defaults(self.leaks.unchecked()), Purpose.SHOW_DEFAULTS)
        return question(limit_sql.show(self._backend.replication), Purpose.FIND_LEAK)

    def mends_before_row(self, job: Job) -> bool:
        """Then a limit may replace only the one that the mending would put back."""
        may_commit = job.statement.ends_transaction or not self._state.in_block()
        return may_commit and self._placement.may_mend_pooled()

    def take_pooled_mend(self) -> Sql | None:
        """To be sent right behind what ends the transaction."""
        if not (self._backend.is_pooled() and self.leaks.has_suspects()):
            return None
        if not self._placement.may_mend_pooled():
            return None
        return mend_sql.mend_if_leaked(self._leave_to_pool())

    def note_sent(self, injection: Injection, own: Limits, now: float) -> None:
        purpose = injection.purpose
        if purpose is Purpose.CHECK_BACKEND:
            self._checks, self._has_found_leak = self._checks + 1, False
            self._pool.note_check(now)
        elif purpose is Purpose.MEND_POOLED:
            self._leave_to_pool()
        elif purpose is Purpose.SET_LIMITS:
            self._checks = 0
            if injection.covers:
                self.leaks.note_covered(True)
            if injection.is_sure:
                self.leaks.note_given(injection.limits, own)
            elif injection.compares:
                self.leaks.note_asked_for(injection.new_limits(), own)
            if injection.variants is not None:
                self.leaks.note_variants(injection.variants)

    def note_statement(self, job: Job) -> bool:
        """It has been sent. Returns whether it may set a limit for the session."""
        statement = job.statement
        if statement.is_only(Command.ROLLBACK):
            self.leaks.note_rollback()
        for which, value in statement.limit_choices:
            # A tag spells out our limit too.
            self.leaks.note_choice(which, _COMMENT.sub(b"", job.text))
            if value is Value.OTHER:  # a reset loosens neither 0 nor the default
                self._pool.note_choice(which)
        return len(statement.limit_choices) > 0

    def note_transaction_end(self, may_have_committed: bool) -> None:
        if not may_have_committed:
            self.leaks.note_rollback()
        self.leaks.note_transaction_end()
        is_gone = self._backend.is_pooled() and not self._state.in_block()
        if is_gone and not self._placement.may_mend_pooled():
            self._leave_to_pool()

    def note_failed_pooled_mend(self) -> None:
        """A cancel that came too late for its statement can hit it."""
        self._pool.note_given(self._mended)

    def note_mended(self) -> None:
        """Also for a check that has failed. Both are checked again after this transaction."""
        self.leaks.note_covered(False)

    def read_row(
        self, injection: Injection, given: Limits, values: Limits, defaults: Limits
    ) -> Limits:
        """Takes what our SELECT has set and found, and gives the session's own limits."""
        own = self._note_own(self.leaks.read_row(values, defaults))
        if not injection.is_sure:
            self.leaks.note_answered(injection.new_limits())
            self.leaks.note_given(given, own)
        elif injection.variants is not None:
            self.leaks.drop_variants(injection.variants, given)
        return own

    def read_shown(self, values: Limits) -> Limits:
        return self._note_own(self.leaks.read_shown(values))

    def read_defaults(self, rows: tuple[bytes, ...], own: Limits) -> Limits:
        defaults = limit_sql.read_shown(rows)
        if defaults is not None:
            return self._note_own(self.leaks.drop_defaults(defaults, own))
        if self._selects_defaults():
            self._placement.note_method(Method.SET_LOCAL)  # set_config has been revoked
        else:
            self.note_mended()
        return own

    def read_check(self, rows: tuple[bytes, ...], now: float) -> bool:
        """Returns whether it is news that a function saves statement_timeout."""
        was_known = self._pool.has_saver(now)
        self._has_found_leak = self._pool.read_check(mend_sql.read_check(rows), now)
        return self._pool.has_saver(now) and not (was_known or self._placement.can_mend())

    def _selects_defaults(self) -> bool:
        return self._placement.method() is Method.SET_CONFIG and not self._state.in_block()

    def _note_own(self, own: Limits) -> Limits:
        self._pool.note_own(own)
        return own

    def _leave_to_pool(self) -> Suspects:
        suspects = self._mended = self.leaks.suspects()
        if not self._placement.can_mend():
            self._pool.note_given(suspects)
        self.leaks.forget()
        return suspects

    def _goes_unchecked(self, job: Job, left: float) -> bool:
        """A leak could not stop it, nor could it hide one. Or there is no room for a check."""
        state, statement = self._state, job.statement
        is_alone = job.request.synced and not state.in_transaction()
        is_plain = is_alone and statement.set_local is SetLocal.ANYWHERE
        if is_plain and self.leaks.evidence() is Evidence.NONE and self.leaks.cannot_stop(left):
            return True
        if statement is NO_STATEMENT or state.block() is Block.FAILED:
            return True
        is_bare = len(statement.commands) == 1 and statement.first_command() in _BARE
        # On Postgres 18 a check within a batch would make a block of it.
        return (is_bare and job.request.executes) or not state.is_sync_harmless()
