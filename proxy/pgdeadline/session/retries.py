"""When a statement that failed is sent again. That is only where it provably did nothing:

- DDL whose lock budget ran out. While it backs off it waits for no lock, so the traffic that had
  queued behind it gets through.
- A statement that refused the transaction that our own SQL had put it in.
- A statement that never ran, because our own SQL ahead of it was not allowed, or found a rule.
"""

from enum import Enum, auto
from typing import Final

from pgdeadline.session.execution import Execution, Retry
from pgdeadline.session.job import Job
from pgdeadline.sql.statement import Command, Kind, Statement
from pgdeadline.wire import errors, messages
from pgdeadline.wire.errors import Fields
from pgdeadline.wire.framing import without_first_message

MAX_NOTICES: Final = 100  # a statement that sends more is not retried
MAX_KEPT: Final = 1 << 20  # a larger request is let go once it is written


class Cause(Enum):
    NO_LOCK = auto()
    REFUSES_TRANSACTION = auto()
    OUR_SQL_FAILED = auto()


def is_worth_keeping(execution: Execution, size: int) -> bool:
    """Whether to keep the request's bytes, if its transaction has done nothing before it."""
    job = execution.job
    # In an open batch, a question of ours may have gone ahead of it without a Sync.
    may_have_asked = execution.was_in_batch and job.budget is not None
    behind_our_sql = execution.injection.sql is not None or may_have_asked
    return behind_our_sql and size <= MAX_KEPT and is_whole(job)


def is_whole(job: Job) -> bool:
    """Whether its bytes are all that it would take to run it again."""
    request = job.request
    uploads = request.streams or job.statement.copy_in
    return request.executes and (request.simple or request.binds is not None) and not uploads


def is_undone_whole(statement: Statement) -> bool:
    return (
        statement.kind is Kind.UTILITY
        and statement.commands == (Command.OTHER,)
        and not (statement.commits_midway or statement.executes or statement.stores_query)
    )


def refuses_our_transaction(execution: Execution, fields: Fields) -> bool:
    """Extensions have commands that will not run in a transaction, so no list of ours is whole."""
    statement = execution.job.statement
    return (
        fields.get(errors.CODE) == errors.ACTIVE_TRANSACTION
        and not execution.was_in_block
        and len(statement.commands) == 1
        and (
            statement.kind is Kind.UTILITY
            or fields.get(errors.ROUTINE) == b"PreventInTransactionBlock"
        )
    )


def may_try_lock_again(job: Job, pooled: bool, in_block: bool) -> bool:
    """Provided that it is the first of its transaction."""
    request = job.request
    # A pooler may hand the next attempt a connection that lacks the prepared statement.
    finds_it = not pooled or request.simple or request.parses == b"" or in_block
    return finds_it and is_whole(job) and is_undone_whole(job.statement)


def lock_pause(execution: Execution, pooled: bool, random: float) -> float | None:
    """How long to back off after a lock timeout. None if there is no further attempt."""
    job, budget = execution.job, execution.job.budget
    if budget is None or not may_try_lock_again(job, pooled, execution.was_in_block):
        return None
    made, rule = lock_attempts(execution) + 1, budget.rule
    if made >= rule.lock_attempts:
        return None
    pause = rule.lock_backoff * 2.0 ** min(made - 1, 20)
    return min(pause, rule.lock_backoff_limit) * (0.5 + random)


def lock_attempts(execution: Execution) -> int:
    """How many before this one got no lock."""
    return 0 if execution.attempt is None else execution.attempt.lock_attempts


def next_attempt(execution: Execution, data: bytes, synced: bool, at: float, cause: Cause) -> Retry:
    """`synced`: the client's Sync has been sent, with the request or after it."""
    request, earlier = execution.job.request, execution.attempt
    # A named statement is still there after the error. The unnamed one, and portals, may not be.
    parsed = bool(request.parses) and execution.replies > 0
    with_sync = synced and not request.synced
    data = without_first_message(data) if parsed else data
    retry = Retry(request.again(parsed, with_sync), data + messages.SYNC if with_sync else data)
    retry.at, retry.begin = at, execution.lone_begin if execution.was_in_block else b""
    retry.lock_attempts = lock_attempts(execution) + int(cause is Cause.NO_LOCK)
    retry.without_limits = cause is Cause.REFUSES_TRANSACTION
    retry.replies_had = execution.replies - int(parsed)
    retry.notices_had = execution.notices
    if earlier is not None:
        retry.replies_had = max(retry.replies_had, earlier.replies_had)
        retry.notices_had = max(execution.notices, earlier.notices_had, key=len)
    return retry


def is_repeated_notice(execution: Execution, notice: bytes) -> bool:
    """Whether the client has had it from an earlier attempt. It is not yet in `notices`."""
    earlier = execution.attempt
    return earlier is not None and earlier.notices_had.count(notice) > execution.notices.count(
        notice
    )
