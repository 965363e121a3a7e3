"""Runs a DDL statement again after its lock budget ran out, where that provably did nothing.

While it backs off it waits for no lock, so the traffic that had queued behind it gets through.
"""

import re
from typing import Final

from pgdeadline.session import requests, wording
from pgdeadline.session.run import Purpose, Run
from pgdeadline.session.state import Retry, State
from pgdeadline.sql.statement import Command, Kind, Statement
from pgdeadline.wire import errors
from pgdeadline.wire.errors import Fields
from pgdeadline.wire.framing import BIND, HEADER, PARSE, length_at

MAX_BACKOFF: Final = 30.0
MAX_NOTICES: Final = 100  # a statement that sends more is not retried

# CREATE TABLE AS and materialized views run a query, which can draw from a sequence and then wait.
_STORES: Final = re.compile(rb"\b(?:table|materialized)\b", re.I)
_QUERY: Final = re.compile(rb"\b(?:select|refresh|as\W++(?:values|table))\b", re.I)


def may_retry(s: State, run: Run) -> bool:
    """One DDL command that is all there is of its transaction so far."""
    return (
        is_undone_whole(run.statement, run.text)
        and run.ready
        and not run.streams
        and (s.begin_text != b"" if s.in_block else not s.unit_worked)
        # A pooler may hand the next attempt a connection that lacks the prepared statement.
        and (run.simple or run.parses == b"" or s.in_block or not s.pooled)
        and (run.simple or run.binds is not None)
    )


def is_undone_whole(statement: Statement, text: bytes) -> bool:
    return (
        statement.kind is Kind.UTILITY
        and statement.commands == (Command.OTHER,)
        and not (statement.commits_midway or statement.executes)
        and not (_STORES.search(text) and _QUERY.search(text))
    )


def resume(run: Run, retry: Retry) -> None:
    """Makes a run that has just been sent the next attempt."""
    run.attempt, run.repeated = retry.attempts, retry.repeated
    run.notices = run.notices_due = retry.notices
    run.hidden += retry.repeated
    run.replies -= retry.repeated


def is_repeat(run: Run, notice: bytes) -> bool:
    """Whether the client has had this notice from an earlier attempt."""
    due = run.notices_due
    if notice in due:
        at = due.index(notice)
        run.notices_due = due[:at] + due[at + 1 :]
        return True
    if len(run.notices) >= MAX_NOTICES:
        run.retries = False
    else:
        run.notices += (notice,)
    return False


def on_lock_timeout(s: State, run: Run, fields: Fields, now: float) -> bytes | None:
    """The NOTICE that the client gets in place of the error, or None if there is no retry."""
    budget = run.budget
    # A CONTEXT means that it had got as far as rows or functions, which can draw from a sequence.
    if budget is None or run.replay is None or not run.retries or errors.CONTEXT in fields:
        return None
    if not (run.simple or run.replies):
        return None  # its Execute has been answered, so it was the commit that waited
    attempts, backoff = budget.rule.lock_attempts, budget.rule.lock_backoff
    attempt = run.attempt + 1
    pause = min(backoff * 2 ** min(attempt - 1, 20), MAX_BACKOFF) * (0.5 + s.context.random())
    if attempt >= attempts or run.stopping or run.client_cancelled or s.client_gone:
        return None
    if budget.left(run.started, now + pause) < budget.rule.floor:
        return None
    hidden = 0
    if not run.simple:
        run.replay, hidden = _unanswered(run.replay, run.replies)
    s.retry = Retry(attempt, now + pause, hidden, run.begin_text, run.notices)
    run.purpose = Purpose.REPLAY
    requests.undo(s, run)
    s.context.tally.lock_retries += 1
    return errors.notice(
        f"pgdeadline: no lock within {wording.duration(run.limits[1] / 1000)}; "
        f"attempt {attempt + 1} of {attempts} in {wording.duration(pause)}"
    )


def _unanswered(message: bytes, owed: int) -> tuple[bytes, int]:
    """The messages to send again, and how many of them the client has had its answer to."""
    parts = []
    position = 0
    while position < len(message):
        stop = position + 1 + length_at(message, position + 1)
        parts.append(message[position:stop])
        position = stop
    answered = len(parts) - 1 - owed  # the last is the Sync
    # A named statement is still there; a portal is not.
    repeated = [
        part
        for part in parts[:answered]
        if part[0] == BIND or (part[0] == PARSE and part[HEADER] == 0)
    ]
    return b"".join(repeated + parts[answered:]), len(repeated)
