"""Puts a budget into the server ahead of a statement, by a method that leaves its result alone.

No method is safe for every statement:

- Our SQL ahead of a statement in autocommit makes an implicit block, in which VACUUM fails and
  LOCK wrongly succeeds. `Statement.set_local` says where that is harmless.
- Extended messages ahead of a Query in autocommit leave it uncommitted on Postgres 18, though it
  reports success. So a Query gets a prefix, and extended messages get ours only with their
  Execute in hand.
- In a block SET LOCAL outlasts the statement, so the session's values are put back before
  anything that should not have ours. SAVEPOINT is one of those, which is why ROLLBACK TO always
  returns to the session's values.
"""

import re
from math import inf
from typing import Final

from pgdeadline.policy.budget import Budget, Transaction
from pgdeadline.session import kept, limits, requests
from pgdeadline.session.limits import NONE, Commands, Pair, milliseconds
from pgdeadline.session.prepared import UNSEEN
from pgdeadline.session.run import NOTHING, Carrier, Purpose, Run
from pgdeadline.session.state import State
from pgdeadline.sql.calls import is_plain_select
from pgdeadline.sql.statement import Command, SetLocal
from pgdeadline.wire import messages
from pgdeadline.wire.framing import write_length

_MAX_REPLAY: Final = 1 << 20
_READS_OWN_TEXT: Final = b"current_query"  # it would return our prefix
_MAX_SEARCH: Final = 1 << 16
_COMMENTS: Final = rb"(?:[\s;]|/\*[ -)+-.0-~]*+\*/)*+"  # ASCII only, so positions stay the same
_TRANSACTION_COMMAND: Final = re.compile(_COMMENTS + rb"([\w\s,]++)" + _COMMENTS)
_UNSAFE_IN_NAME: Final = re.compile(r"[^A-Za-z0-9 _.:/#{}<>@=+-]")
_MAX_NAMES: Final = 1000  # a transaction that has had so many keeps its last
_UNDOES_OURS: Final = (Command.ROLLBACK, Command.ROLLBACK_TO)


def send(s: State, run: Run, message: bytes, left: float, now: float) -> bool:
    """Writes the client's message with the limits it should have. False if we must ask first."""
    known = s.limits
    budget = run.budget
    harmless = _is_harmless(s, run)
    wanted = _wanted(run, budget, left) if budget is not None and harmless else NONE
    commands: Commands = ()
    run.plain_select = plain = not s.pooled and _is_plain_select(run)
    if not plain:
        known.trusted_until = 0.0
    if not (s.failed or run.statement is NOTHING or requests.first_command(run) in _UNDOES_OURS):
        # A snapshot taken too early breaks SET TRANSACTION, and changes what a LOCK protects.
        may_select = (
            run.statement.takes_snapshot
            or known.snapshot
            or not (s.in_block or len(run.statement.commands) > 1)
        )
        # An Execute of ours would restart the session's own timer, which spans a suspended portal.
        resumes = budget is not None and run.binds is None and s.unit_suspended and s.unit_executed
        naming = run.name != b"" and harmless and may_select and not resumes
        if naming and known.may_call is None:
            return _ask(s, run, Purpose.ASK_PRIVILEGE, limits.MAY_CALL, now)
        if known.holds(wanted) or (resumes and not run.simple):
            pass
        elif s.runs and known.unread and known.applied != NONE:
            return requests.wait(s)
        elif may_select and known.may_call is None:
            return _ask(s, run, Purpose.ASK_PRIVILEGE, limits.MAY_CALL, now)
        elif may_select and known.may_call:
            if _keeps_prepared(s, run, wanted, now):
                known.applied = run.limits = wanted
                run.replay = message
                kept.send(s, run, wanted[0], wanted[1])
                s.to_server.append(message)
                return True
            commands = known.select(wanted, now)
        # In autocommit an extended SET LOCAL works, but draws a WARNING each time.
        elif known.usable and (s.in_block or (run.simple and not s.unit_executed)):
            if known.shown is None:
                return _ask(s, run, Purpose.SHOW_LIMITS, limits.SHOW, now)
            if budget is not None and left != budget.timeout:
                lock = wanted[1] if budget.lock < inf else limits.step_down(wanted[1])
                wanted = (limits.step_up(wanted[0]), lock)
            commands = known.set_local(wanted, known.shown)
        run.limits = known.applied
        # Not SET LOCAL: each request id would be a row of pg_stat_statements.
        if naming and known.may_call:
            commands += (b"SELECT pg_catalog.set_config('application_name','%b',true)" % run.name,)
            s.tagged_name = run.name
            s.tagged_names.add(run.name)
    if budget is not None and not run.limits[1] and Command.OTHER in run.statement.commands:
        s.context.tally.lock_budgets_skipped += 1
    if not plain:
        known.trusted_until = 0.0
    if commands:
        _carry(s, run, commands, message)
    else:
        s.to_server.append(message)
    return True


def _keeps_prepared(s: State, run: Run, wanted: Pair, now: float) -> bool:
    known = s.limits
    return (
        known.is_trusted(now)
        and run.ready
        and not (run.simple or s.in_block or s.unit_executed or s.runs)
        and run.binds == b"" == run.name
        and known.ours(0, wanted[0])
        and known.ours(1, wanted[1])
    )


def _is_plain_select(run: Run) -> bool:
    prepared = run.prepared
    if len(run.statement.commands) != 1 or run.statement.set_local is SetLocal.NEVER:
        return False
    if prepared is None:
        return is_plain_select(run.text)
    if prepared.plain_select is None:
        whole = prepared.size == len(prepared.text)
        prepared.plain_select = whole and is_plain_select(prepared.text)
    return prepared.plain_select


def _is_harmless(s: State, run: Run) -> bool:
    """Whether SQL of ours ahead of this statement leaves its result as it is."""
    where = run.statement.set_local
    if where is SetLocal.NEVER or not (run.executes or run.streams):
        return False
    if s.replication and not run.simple:
        return False  # a walsender refuses extended messages
    # A Query after an unsynced Execute does not commit on Postgres 18. With a prefix it would.
    if not s.in_block and (where is SetLocal.IN_BLOCK or (run.simple and s.unit_executed)):
        return False
    if run.simple and requests.first_command(run) is Command.COMMIT:
        return False  # it would undo ours at once
    return not run.simple or s.in_block or _READS_OWN_TEXT not in run.text[:_MAX_SEARCH].lower()


def _wanted(run: Run, budget: Budget, left: float) -> Pair:
    if not budget.rule.set_local:
        return NONE
    lock = milliseconds(budget.lock_left(left))
    # The server's timer would run on while the portal is suspended and the client thinks.
    return (0 if run.row_limit and not run.ready else milliseconds(left)), lock


def _ask(s: State, run: Run, purpose: Purpose, commands: Commands, now: float) -> bool:
    """Sends a question of ours, on the clock of the statement that waits for the answer."""
    if not s.runs:
        question = requests.own_run(purpose, run)
        question.simple = run.simple and not run.function_call and not s.unit_executed
        question.budget = run.budget
        s.turn = question.started = run.started
        requests.send_own(s, question, commands, now)
    return requests.wait(s)


def _carry(s: State, run: Run, commands: Commands, message: bytes) -> None:
    statement = run.statement
    alone = not (s.in_block or s.unit_executed or s.runs)
    if alone and run.ready and not run.streams and len(message) <= _MAX_REPLAY:
        run.replay = message
    if not run.simple or run.function_call or s.unit_executed:
        # What the client is about to replace anyway, we can use without a name or a Close.
        run.borrows_unnamed = run.parses == b""
        wire, hidden = requests.as_extended(
            commands, run.borrows_unnamed, run.binds == b"", s.pooled or s.name_in_doubt
        )
        s.name_in_doubt = False
        run.hidden += hidden
        s.to_server += (wire, message)
    # Should a Query of ours fail, the client's still runs: whatever follows its COMMIT would too.
    elif s.in_block and not (statement.ends_transaction and len(statement.commands) > 1):
        run.carrier, run.hidden = Carrier.QUERY, 1
        s.to_server += (requests.as_query(commands), message)
    else:
        prefix = b";".join(commands) + b";"
        for name in statement.executes:
            # An error may point into the prepared text. A longer prefix tells the two apart.
            prefix = prefix.ljust(s.statements.get(name, UNSEEN).size + 1)
        run.carrier, run.hidden, run.shift = Carrier.PREFIX, len(commands), len(prefix)
        length = write_length(len(message) - 1 + len(prefix))
        s.to_server += (b"Q" + length + prefix, run.text, message[-1:])


def application_name(s: State, transaction: Transaction) -> bytes:
    """The route and request id in a safe alphabet, or nothing if the server has them already."""
    if not (transaction.route or transaction.request_id) or len(s.tagged_names) >= _MAX_NAMES:
        return b""
    request = (transaction.request_id or "")[:40]
    route = (transaction.route or s.route)[: 62 - len(request)]
    name = _UNSAFE_IN_NAME.sub("_", f"{route} {request}".strip()).encode()
    return b"" if name == s.tagged_name and (s.in_block or s.unit_executed) else name


def without_comments(run: Run, message: bytes) -> bytes:
    """Before Postgres 16 each text of a BEGIN, with its comment, is a row of pg_stat_statements.

    So the comments around a transaction command become spaces, which the server trims.
    """
    sent_now = run.simple or run.parses is not None
    match = _TRANSACTION_COMMAND.fullmatch(run.text) if sent_now and len(run.text) < 4096 else None
    if match is None or run.statement.commands in ((), (Command.OTHER,)):
        return message
    bare = (b" " * match.start(1) + match[1]).ljust(len(run.text))
    return message.replace(run.text + b"\0", bare + b"\0", 1)


def absorb_in_pooler(s: State, run: Run, now: float) -> None:
    """A timer that fires as a Query ends hits the next one, which in a pool is another client's.

    A Sync in the same write takes that error before the pooler lets go of the connection.
    """
    statement = run.statement
    if not (s.in_block or statement.copy_in):
        s.to_server.append(messages.SYNC)
        absorb = requests.own_run(Purpose.ABSORB)
        absorb.ready = True
        requests.push(s, absorb, now)
