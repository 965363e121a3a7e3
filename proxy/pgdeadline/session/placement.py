"""Says where SQL of ours leaves a statement's result as it is, and what the server lets us send.

The client's text is never edited, so ours goes ahead of it in the same write:

- In a block, as a request of its own.
- In autocommit, a Query is wrapped: BEGIN and our SQL, the Query, COMMIT. Behind a pooler that
  may refuse a block, it goes as extended messages instead.
- In autocommit, extended messages get ours in the same batch, and only with their Execute in hand.

The last two make a transaction in which VACUUM fails and LOCK wrongly succeeds.
`Statement.set_local` says where that is harmless.
"""

from enum import Enum, auto

from pgdeadline.protocol import extended_query
from pgdeadline.protocol.request import RequestType
from pgdeadline.protocol.server_state import ServerState
from pgdeadline.session.context import Backend
from pgdeadline.session.job import Job
from pgdeadline.sql.statement import Command, Kind, SetLocal


class Method(Enum):
    UNKNOWN = auto()
    SET_CONFIG = auto()
    SET_LOCAL = auto()  # set_config is revoked
    NONE = auto()  # it cannot even SHOW the limits, like a pooler's console


class Placement:
    def __init__(self, state: ServerState, backend: Backend) -> None:
        self._state = state
        self._backend = backend
        self._method = Method.UNKNOWN

    def method(self) -> Method:
        return self._method

    def can_mend(self) -> bool:
        """Whether a limit of ours that a function has saved is sure to be taken out in time."""
        if not self._backend.is_pooled():
            return True
        upstream = self._backend.upstream
        flushes = upstream.answers_reservations() or upstream.is_known_to_honour_flush()
        return flushes and self.may_mend_pooled() and self._method is Method.SET_CONFIG

    def may_mend_pooled(self) -> bool:
        """PgBouncer keeps the backend until all that was sent is answered. PgCat would pass what
        follows a commit on to another backend, and Supavisor its answer to another client."""
        may_call = self._method is Method.SET_CONFIG or self._method is Method.UNKNOWN
        return may_call and self._backend.upstream.may_be_pgbouncer()

    def note_method(self, method: Method) -> None:
        self._method = method

    def is_harmless(self, job: Job) -> bool:
        request, statement, state = job.request, job.statement, self._state
        if statement.set_local is SetLocal.NEVER or not request.executes:
            return False
        if self._backend.replication and request.type is not RequestType.QUERY:
            return False
        if request.uses_portal == b"" and self._backend.is_pooled():
            return False  # ours would need a named portal, which Supavisor garbles
        if state.in_block():
            return not job.starts_by_ending_transaction()
        if statement.set_local is SetLocal.IN_BLOCK:
            return False
        if request.simple:
            # After an unsynced Execute, Postgres 18 does not commit a Query. We would.
            plain = not state.has_executed() and statement.in_block_after is None
            return plain and (self.may_wrap(job) or self._may_extend(job))
        if statement.copies and self.may_mend_pooled():
            return False  # nothing can follow it in the same write
        # An extension's DDL may refuse our transaction, and then we must be able to send it again.
        whole = request.binds is not None
        return (
            statement.kind is Kind.DATA or state.has_executed() or (whole and not state.has_work())
        )

    def may_wrap(self, job: Job) -> bool:
        """Where our BEGIN may cost the connection, only a lock budget is worth it: no timer can
        stand in for that."""
        backend, budget = self._backend, job.budget
        if not backend.is_pooled() or backend.replication:
            return True
        allowed = backend.account.allows_blocks()
        if allowed is not None:
            return allowed
        return budget is not None and budget.has_lock_budget() and not self._may_extend(job)

    def may_identify(self, job: Job) -> bool:
        """Only a cancel can stop it, and one in bulk needs to know the backend."""
        backend, budget = self._backend, job.budget
        return (
            budget is not None
            and budget.rule.set_local
            and job.request.executes
            and Command.OTHER in job.statement.commands
            and not (backend.is_pooled() or backend.replication)
            and not (self._state.in_block() or self._state.has_work())
        )

    def _may_extend(self, job: Job) -> bool:
        """What is still unknown here will be asked before the Query is sent."""
        if self._state.is_batch_open() or not extended_query.is_possible(job.request):
            return False
        if self._method is not Method.SET_CONFIG:
            return self._method is Method.UNKNOWN
        return not (self._backend.account.may_have_rules() and extended_query.is_write(job.request))
