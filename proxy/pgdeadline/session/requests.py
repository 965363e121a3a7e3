"""The queue of requests that the server has yet to answer, and the clock of the one it is on."""

from functools import cache, lru_cache
from math import inf
from typing import Final

from pgdeadline.policy.budget import Transaction
from pgdeadline.policy.rule import Mode
from pgdeadline.session.limits import Commands
from pgdeadline.session.run import Purpose, Run
from pgdeadline.session.state import State
from pgdeadline.session.tally import OK
from pgdeadline.sql.statement import Command, Statement, Tags
from pgdeadline.wire import messages
from pgdeadline.wire.framing import FAILED, IDLE, IN_BLOCK, frame

# Named, since the unnamed statement and portal are the client's: its Bind would run our SQL.
NAME: Final = b"pgdeadline"
CLOSE_OURS: Final = messages.Close.build(kind=b"S", name=NAME)
_CLOSE_UNNAMED: Final = messages.Close.build(kind=b"S", name=b"")
# The server's timer is in whole milliseconds, and may be set up to 2 ms late to save a SET.
_TIMER_SLACK: Final = 0.0035


def push(s: State, run: Run, now: float) -> None:
    """Notes a request whose bytes are in `to_server`."""
    run.sent = now
    runs = s.runs
    runs.append(run)
    s.idle_at = inf
    s.limits.shown = None
    if len(runs) == 1:
        start(s, run, run.started or now)
    if run.ready:
        end_unit(s)
    else:
        s.unit_open = s.unflushed = True
        if run.executes or run.hidden:
            s.unit_executed = True
        if run.executes or run.binds is not None:
            s.unit_suspended = run.row_limit or not run.executes


def end_unit(s: State) -> None:
    """A Sync or a Query has been sent."""
    s.ready_owed += 1
    s.unit_open = s.unflushed = s.unit_executed = s.unit_steers = s.unit_suspended = False
    s.unit_worked = False
    if s.transaction is not None and not s.in_block:
        s.transaction = None
        s.limits.forget()


def start(s: State, run: Run, turn: float) -> None:
    """The client's earlier statements are done."""
    run.started = turn
    if run.purpose is not Purpose.CLIENT:
        s.draining = s.attention = True  # a slow client must not hold up the answer to ours
    budget = run.budget
    if budget is None:
        watched = run.watched
        if watched is not None:
            left = watched.left(turn, turn)
            run.watched_until = turn + left if left >= watched.rule.floor else turn
        return
    run.cancel_at = run.due = due = min(turn + budget.timeout, budget.transaction.due)
    limit = run.limits[0]
    statement = run.statement
    # The server's timer starts again at each command, and does not free a stalled COPY.
    if (
        limit
        and len(statement.commands) == 1
        and not statement.copy_in
        and max(turn, run.sent) + limit / 1000 <= due + _TIMER_SLACK
    ):
        run.cancel_at = due + s.context.cancel_grace
    if due < s.wake_at:
        s.wake_at = due


def pop(s: State, now: float) -> Run:
    """The oldest request is answered."""
    runs = s.runs
    run = runs.pop(0)
    if run.ready:
        s.ready_owed -= 1
    if (s.draining or s.give_up_at < inf) and not s.client_gone:
        s.draining = s.cancel_wanted = False
        s.attention = True
        if not s.cancel_in_flight:
            s.give_up_at = inf
    if runs:
        start(s, runs[0], now)
    return run


def note_status(s: State, run: Run, status: int, now: float) -> None:
    """Corrects our prediction by the ReadyForQuery that ended `run`."""
    s.status = status
    s.note_activity(now)
    s.stopped = None
    # A Sync of ours that trails the run changes nothing, and knows nothing of its transaction.
    trailing = len(s.runs) == 1 and s.runs[0].purpose is Purpose.ABSORB
    if s.ready_owed > int(trailing) or s.unit_steers:
        return
    s.in_block, s.failed = status != IDLE, status == FAILED
    if s.unit_open:
        return
    if status == IDLE:
        s.transaction = None
        if s.tagged_names:
            s.tagged_name = b""
            s.tagged_names.clear()
        if s.portals:
            s.portals.clear()
    elif (
        run.outcome != OK
        and run.transaction is not None
        and (s.transaction is None or run.statement.ends_transaction)
    ):
        s.transaction = run.transaction  # it failed short of its COMMIT
    if status != IN_BLOCK:
        s.limits.forget()


def with_tags(s: State, transaction: Transaction, tags: Tags, now: float) -> Transaction:
    """A tenant that the login may not name is ignored, so it displaces no earlier one."""
    new = transaction.tagged(tags, now, s.context.epoch)
    if s.policies.tagged(s.tenant, tags.tenant) is None:
        new.tenant = transaction.tenant
    return new


def next_transaction(s: State, statement: Statement, now: float) -> Transaction | None:
    """The one that a statement begins as it ends another. None if nothing limits it."""
    if statement.tags is None and s.rule.plain:
        return None
    transaction = Transaction(now)
    if statement.tags is not None:
        transaction = with_tags(s, transaction, statement.tags, now)
    rule = s.policies.rule(s.tenant, transaction.route or s.route, transaction.tenant)
    if rule.mode is not Mode.OFF:
        transaction.limit(rule)
    return transaction


def rest(s: State, now: float) -> None:
    """Nothing is running, so an open transaction is idle from now."""
    transaction = s.transaction
    if transaction is not None and not s.runs and (s.in_block or s.unit_executed):
        due = transaction.due + s.context.cancel_grace
        s.idle_at = min(due, now + transaction.idle_limit)
        s.wake(s.idle_at)


def flush(s: State) -> None:
    """The server keeps its replies until it is asked, so without this we could wait forever."""
    if s.unflushed:
        s.to_server.append(messages.FLUSH)
        s.unflushed = False


def wait(s: State) -> bool:
    """Holds the client's next message until the server has caught up. Always False: not sent."""
    flush(s)
    return hold(s)


def hold(s: State) -> bool:
    """The same, for something that comes without a Flush."""
    s.held = s.attention = True
    return False


@lru_cache(maxsize=1024)
def as_extended(
    commands: Commands, unnamed: bool, unnamed_portal: bool, close_first: bool
) -> tuple[bytes, int]:
    """Our SQL as extended messages, and how many replies end them. Nothing stays prepared."""
    name = b"" if unnamed else NAME
    parts = [CLOSE_OURS] if close_first else []
    for sql in commands:
        parts.append(frame(b"P", name + b"\0" + sql + b"\0\0\0"))
        parts += _run_and_close(name, b"" if unnamed_portal else NAME)
    return b"".join(parts), len(parts)


@cache
def _run_and_close(name: bytes, portal: bytes) -> list[bytes]:
    parts = [messages.Bind.build(portal=portal, statement=name)]
    parts.append(messages.Execute.build(portal=portal))
    if portal:
        parts.append(messages.Close.build(kind=b"P", name=portal))
    if name:
        parts.append(CLOSE_OURS)
    return parts


def as_query(commands: Commands) -> bytes:
    return frame(b"Q", b";".join(commands) + b"\0")


def send_own(s: State, run: Run, commands: Commands, now: float) -> None:
    """Sends a request of the proxy's. It ends the client's open unit only if `run.simple`."""
    # A walsender takes no extended messages. Elsewhere a Query would destroy the unnamed statement.
    if commands and (run.simple or s.replication):
        run.simple = run.ready = True
        s.to_server.append(as_query(commands))
    else:
        if commands:
            wire, run.replies = as_extended(commands, False, False, True)
            s.to_server.append(wire)
        run.ready = not (commands and s.unit_open)
        if run.ready:
            s.to_server.append(messages.SYNC)
        else:
            s.unit_executed = True
    push(s, run, now)
    flush(s)


def own_run(purpose: Purpose, subject: Run | None = None) -> Run:
    run = Run()
    run.purpose = purpose
    run.subject = subject
    return run


def first_command(run: Run) -> Command | None:
    commands = run.statement.commands
    return commands[0] if commands else None


def mirror(s: State, run: Run) -> None:
    """Notes the names that a request makes or closes, as if it had succeeded."""
    prepared = run.prepared
    if run.simple:
        if b"" in s.statements and not run.function_call:
            run.undo = (b"", s.statements.pop(b""))
    elif prepared is not None:
        if run.parses is not None:
            run.undo = (run.parses, s.statements.get(run.parses))
            s.statements[run.parses] = prepared
            prepared.pending = True
        if run.binds is not None:
            s.portals[run.binds] = prepared
    elif run.closes is not None:
        name = run.closes[1:]
        if run.closes.startswith(b"S"):
            run.undo = (name, s.statements.pop(name, None))
        else:
            s.portals.pop(name, None)


def close_unnamed(s: State, run: Run, at: int) -> None:
    """Catches up, at this place in `to_server`, on a refusal that destroyed the statement."""
    if not (run.simple or s.replication):
        s.to_server.insert(at, _CLOSE_UNNAMED)
        run.hidden += 1
    s.close_unnamed = run.function_call  # a Query destroys it anyway


def undo(s: State, run: Run) -> None:
    """Takes back what `mirror` noted, for a request that failed or was skipped."""
    if run.undo is None:
        return
    name, before = undone = run.undo
    run.undo = None
    for later in s.runs:
        if later.undo is not None and later.undo[0] == name:
            later.undo = undone  # the name is that request's now
            return
    if before is None:
        s.statements.pop(name, None)
    else:
        s.statements[name] = before
