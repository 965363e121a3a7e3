"""Says when a request has to wait for a check for a leak, and what to send to mend one."""

import re
from typing import Final

from pgdeadline.protocol.own_sql import Sql
from pgdeadline.protocol.request import NO_STATEMENT
from pgdeadline.protocol.server_state import Block, ServerState
from pgdeadline.session import limit_sql, mend_sql
from pgdeadline.session.context import Backend
from pgdeadline.session.execution import Injection, Purpose, question
from pgdeadline.session.job import Job
from pgdeadline.session.leaks import Leaks
from pgdeadline.session.placement import Placement
from pgdeadline.sql.statement import Command, SetLocal

_BARE: Final = (Command.BEGIN, Command.COMMIT, Command.ROLLBACK)
_COMMENT: Final = re.compile(rb"/\*.*?(?:\*/|\Z)", re.DOTALL)


class Mender:
    def __init__(
        self, state: ServerState, backend: Backend, placement: Placement, leaks: Leaks
    ) -> None:
        self._state = state
        self._backend = backend
        self._placement = placement
        self._leaks = leaks

    def may_have_leaked(self) -> bool:
        return self._leaks.has_suspects()

    def plan(self, job: Job, left: float) -> Injection | None:
        """What has to be answered before this request is sent. Changes nothing."""
        if not self._leaks.has_unchecked() or self._goes_unchecked(job, left):
            return None
        if self._backend.is_pooled() and not self._state.in_block():
            sql = self._pooled_mend()
            return None if sql is None else question(sql, Purpose.MEND_POOLED)
        leaked = self._leaks.confirmed()
        if leaked is not None:
            return question(mend_sql.mend(leaked), Purpose.MEND_LEAK)
        return question(limit_sql.show(self._backend.replication), Purpose.FIND_LEAK)

    def mends_before_row(self, job: Job) -> bool:
        """Then a limit may replace only the one that the mending would put back."""
        may_commit = job.statement.ends_transaction or not self._state.in_block()
        return may_commit and self._placement.may_mend_pooled()

    def take_pooled_mend(self) -> Sql | None:
        """To be sent right behind what ends the transaction."""
        if not (self._backend.is_pooled() and self._leaks.has_suspects()):
            return None
        sql = self._pooled_mend()
        self._leaks.forget()
        return sql

    def note_choice(self, job: Job) -> None:
        """The client has sent what may set a limit for the session."""
        text = _COMMENT.sub(b"", job.text)  # a tag spells out our limit too
        self._leaks.note_choice(text, job.statement.timeout_set is not None)

    def note_transaction_end(self, may_have_committed: bool) -> None:
        if not may_have_committed:
            self._leaks.note_rollback()
        self._leaks.note_transaction_end()

    def _pooled_mend(self) -> Sql | None:
        if not self._placement.may_mend_pooled():
            return None
        return mend_sql.mend_if_leaked(self._leaks.suspects())

    def _goes_unchecked(self, job: Job, left: float) -> bool:
        """A leak could not stop it, nor could it hide one. Or there is no room for a check."""
        state, statement = self._state, job.statement
        is_alone = job.request.synced and not state.in_transaction()
        is_plain = is_alone and statement.set_local is SetLocal.ANYWHERE
        if is_plain and self._leaks.cannot_stop(left):
            return True
        if statement is NO_STATEMENT or state.block() is Block.FAILED:
            return True
        is_bare = len(statement.commands) == 1 and statement.first_command() in _BARE
        # On Postgres 18 a check within a batch would make a block of it.
        return (is_bare and job.request.executes) or not state.is_sync_harmless()
