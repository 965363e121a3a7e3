"""Reads the server's replies, and matches each to its request.

A handler returns what the client gets in place of the message, or None to let it through. So
rows and ordinary replies leave as one slice of what was read.
"""

from typing import Final

from pgdeadline.session import failure, outcomes, own_replies, requests, watchdog
from pgdeadline.session.limits import NONE
from pgdeadline.session.login import note_parameter
from pgdeadline.session.prepared import apply_sql
from pgdeadline.session.run import Carrier, Copy, Purpose, Run
from pgdeadline.session.sparing import sets_timeout
from pgdeadline.session.state import End, State
from pgdeadline.session.tally import OK
from pgdeadline.sql.statement import Command
from pgdeadline.wire import errors, messages
from pgdeadline.wire.framing import (
    CLOSE_COMPLETE,
    COMMAND_COMPLETE,
    COPY_BOTH,
    COPY_DATA,
    COPY_IN,
    DATA_ROW,
    EMPTY_QUERY,
    ERROR,
    FAILED,
    FUNCTION_RESULT,
    HEADER,
    IDLE,
    IN_BLOCK,
    NO_DATA,
    NOTICE,
    NOTIFICATION,
    PARAMETER_STATUS,
    PARSE_COMPLETE,
    PORTAL_SUSPENDED,
    READY,
    ROW_DESCRIPTION,
    ProtocolError,
    length_at,
    part,
)

MAX_REPLY: Final = 256 << 20  # for what is held whole: anything but rows, CopyData and results
_ENDED: Final = (b"COMMIT\0", b"ROLLBACK\0")
_NAME: Final = b"application_name\0"
# A limit with less than this to spare could catch our next SET on a busy server.
TIGHT: Final = 0.025


def read(s: State, data: bytes, now: float) -> None:
    inbox = s.replies
    if inbox.size:
        inbox.add(data)
        if inbox.size < inbox.need:
            return
        data = inbox.take_all()
    end = len(data)
    start, position = 0, s.reply_left
    last_header = end - HEADER
    runs = s.runs
    s.reply_left = 0
    while position <= last_header:
        kind = data[position]
        stop = position + 1 + length_at(data, position + 1)
        if (kind == DATA_ROW or kind == COPY_DATA or kind == FUNCTION_RESULT) and (
            not runs or (not runs[0].hidden and runs[0].purpose is Purpose.CLIENT)
        ):
            position = _skip_rows(data, stop, last_header)
            continue
        if not HEADER <= stop - position <= MAX_REPLY:
            raise ProtocolError("invalid message length")
        if stop > end:
            inbox.need = stop - position
            break
        instead = _reply(s, kind, data, position, stop, now)
        if instead is not None:
            if start < position:
                s.to_client.append(data[start:position])
            if instead:
                s.to_client.append(instead)
            start = stop
            if s.end is not None:
                return
        position = stop
    if position > end:
        s.reply_left = position - end
    elif position < end:
        inbox.add(data[position:])
    if start < position and start < end:
        s.to_client.append(part(data, start, position))


def refuse_server(s: State, problem: str, now: float) -> None:
    s.log("closed a session whose server broke the protocol", problem=problem)
    watchdog.server_lost(s, now)
    problem = f"pgdeadline cannot read what the server sent: {problem}"
    end = End.RESET if s.runs and s.runs[0].passive else End.RESET_AND_CANCEL
    s.close(end, errors.fatal(errors.PROTOCOL_VIOLATION, problem))


def _skip_rows(data: bytes, position: int, last_header: int) -> int:
    while position <= last_header and (data[position] == DATA_ROW or data[position] == COPY_DATA):
        position += 1 + length_at(data, position + 1)
    return position


def _reply(s: State, kind: int, data: bytes, start: int, stop: int, now: float) -> bytes | None:
    if kind == ERROR:
        return failure.on_error(s, data[start:stop], now)
    if kind == NOTICE:
        return failure.on_notice(s, data[start:stop], now)
    if kind == PARAMETER_STATUS:
        if _reports_our_name(s, data[start:stop]):
            return b""
        note_parameter(s.parameters, data[start:stop])
        s.read_parameters()
        s.read_ahead = s.reader = None
    if kind == PARAMETER_STATUS or kind == NOTIFICATION or not s.runs:
        return s.release(data[start:stop]) if s.held_reply else None
    if kind == READY and data[stop - 1] not in (IDLE, IN_BLOCK, FAILED):
        raise ProtocolError("invalid transaction status")
    run = s.runs[0]
    if run.purpose is not Purpose.CLIENT:
        return own_replies.on_reply(s, run, kind, data[start:stop], now)
    if run.closes_kept and kind == CLOSE_COMPLETE:
        run.closes_kept = False
        return b""
    if run.hidden:
        if kind == DATA_ROW and s.limits.unread:
            s.limits.read_own(data[start:stop])
        elif _ends_ours(run.carrier, kind):
            run.hidden -= 1
        return b""
    if kind == READY:
        return _ready(s, run, data[stop - 1], now)
    if run.error is not None:
        return b""
    if kind == COMMAND_COMPLETE and run.statement.ends_transaction:
        command = run.statement.commands[run.completed : run.completed + 1]
        run.completed += 1
        # ROLLBACK TO has the tag of a ROLLBACK.
        if data.startswith(_ENDED, start + HEADER) and Command.ROLLBACK_TO not in command:
            run.transaction = None  # it is over, even if the rest of the Query fails
    if kind == COMMAND_COMPLETE and run.budget is not None and run.ready and _is_late(run, now):
        # It may yet turn out to have failed, or to have an unknown outcome.
        earlier, s.held_reply = s.held_reply, data[start:stop]
        return earlier
    if kind == COPY_IN:
        _copy_in(s, run)
    elif kind == COPY_BOTH:
        run.copy = Copy.BOTH
    elif not run.simple and _ends_extended(kind):
        if kind == PARSE_COMPLETE or kind == CLOSE_COMPLETE:
            run.undo = None
            if run.prepared is not None:
                run.prepared.pending = False
        run.replies -= 1
        if not run.replies and not run.ready:
            _finish(s, requests.pop(s, now), now)
            if kind == COMMAND_COMPLETE and not s.runs:
                s.unit_suspended = False
            requests.rest(s, now)
    return s.release(data[start:stop]) if s.held_reply else None


def _ends_extended(kind: int) -> bool:
    """Each extended message is answered by exactly one of these, unless it fails."""
    return (
        PARSE_COMPLETE <= kind <= CLOSE_COMPLETE
        or kind == COMMAND_COMPLETE
        or kind == ROW_DESCRIPTION
        or kind == NO_DATA
        or kind == EMPTY_QUERY
        or kind == PORTAL_SUSPENDED
    )


def _ends_ours(carrier: Carrier, kind: int) -> bool:
    if carrier is Carrier.QUERY:
        return kind == READY
    return kind == COMMAND_COMPLETE or PARSE_COMPLETE <= kind <= CLOSE_COMPLETE


def _reports_our_name(s: State, message: bytes) -> bool:
    """Whether a ParameterStatus only shows our application_name coming or going."""
    if not (s.tagged_names or s.name_hidden) or not message.startswith(_NAME, HEADER):
        return False
    name, was_hidden = message[HEADER + len(_NAME) : -1], s.name_hidden
    s.name_hidden = name in s.tagged_names
    return s.name_hidden or (was_hidden and name == s.parameters.get(b"application_name"))


def _is_late(run: Run, now: float) -> bool:
    return run.stopping or (run.limits[0] != 0 and run.limits[0] / 1000 - (now - run.sent) < TIGHT)


def _copy_in(s: State, run: Run) -> None:
    run.copy = Copy.IN
    if run.ready and not run.simple:
        # The server ignores the Sync that came with the Execute, so the unit is open after all.
        run.ready = False
        run.loose_syncs += 1
        s.ready_owed -= 1
        s.unit_open = s.unit_executed = True
        s.transaction, s.limits.applied = run.transaction, run.limits
    s.unflushed = False
    if run.stopping:
        watchdog.end_copy(s, run)


def _ready(s: State, run: Run, status: int, now: float) -> bytes | None:
    requests.pop(s, now)
    was_failed = s.status == FAILED
    requests.note_status(s, run, status, now)
    instead = None
    if run.error is not None:
        instead = run.error + messages.READY[status]
    elif s.rolled_back is not None:
        instead = messages.READY[s.rolled_back.status]
    elif s.held_reply:
        instead = s.release(messages.READY[status])
    if run.limits[0] and run.outcome == OK and not s.runs and not s.client_gone:
        # A timer that fires as a statement ends lets it succeed, and fails the next one.
        spare = run.limits[0] / 1000 - (now - run.sent)
        if status == IN_BLOCK and spare < TIGHT:
            _settle(s, run, instead or messages.READY[status], now)
            return b""
        if status == IDLE and spare < 0.001 and not s.pooled:
            requests.send_own(s, requests.own_run(Purpose.ABSORB), (), now)
    _finish(s, run, now)
    if s.sparing.changed and status == IDLE:
        undone = was_failed and requests.first_command(run) is not Command.ROLLBACK
        s.sparing.end_transaction(run.outcome == OK and not undone)
    if s.transaction is not None:
        requests.rest(s, now)
    return instead


def _settle(s: State, run: Run, replies: bytes, now: float) -> None:
    """Holds back a success until the limit is gone from the block, to blame a failure on it."""
    limits = s.limits
    settle = requests.own_run(Purpose.SETTLE, run)
    settle.replay = replies
    may_restore = limits.may_call and limits.snapshot and limits.applied != NONE
    requests.send_own(s, settle, limits.select(NONE, now) if may_restore else (), now)
    limits.trusted_until = 0.0
    watchdog.bound_own_request(s)
    _follow(s, run)


def _finish(s: State, run: Run, now: float) -> None:
    """Its last reply has come, which for one that failed is the ReadyForQuery."""
    outcomes.count(s, run, now)
    if run.budget is not None:
        run.ended = now
        s.last_timed = run
    elif run.ready:
        s.last_timed = None
    _follow(s, run)


def _follow(s: State, run: Run) -> None:
    statement = run.statement
    if (s.sparing.changed or sets_timeout(statement)) and run.executes and run.outcome == OK:
        s.sparing.follow(statement)
    if (statement.prepares or statement.deallocates) and run.executes:
        apply_sql(s.statements, statement, run.text, run.outcome == OK)
