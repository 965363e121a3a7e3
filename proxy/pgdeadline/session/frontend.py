"""Reads the client's messages, and gathers those of one statement into a request."""

from typing import Final

from pgdeadline.policy.rule import Mode
from pgdeadline.session import requests, watchdog
from pgdeadline.session.dispatch import dispatch
from pgdeadline.session.prepared import NAME_BYTES, UNSEEN, Prepared
from pgdeadline.session.refuse import sync
from pgdeadline.session.requests import wait
from pgdeadline.session.run import Copy, Purpose, Run
from pgdeadline.session.state import End, Passing, State
from pgdeadline.sql.reader import StatementReader, read_statement
from pgdeadline.sql.statement import Kind, SetLocal, Statement
from pgdeadline.wire import errors, messages
from pgdeadline.wire.framing import (
    BIND,
    CLOSE,
    COPY_DATA,
    COPY_DONE,
    COPY_FAIL,
    DESCRIBE,
    EXECUTE,
    FLUSH,
    FUNCTION_CALL,
    HEADER,
    MAX_MESSAGE,
    PARSE,
    QUERY,
    SYNC,
    TERMINATE,
    frame,
    length_at,
    part,
)

MAX_TEXT: Final = 128 << 20  # a Query or Parse, which is held whole to find its tags
MAX_HELD: Final = 1 << 20  # larger parameters and CopyData stream
_LEX_AT_ONCE: Final = 8 << 10
_SMALL: Final = 10_000  # Postgres's limit for messages that carry no data
_MAX_LENGTH: Final = tuple(
    MAX_MESSAGE if kind in b"QFBPd" else _SMALL if kind in b"XCDEHScf" else 0 for kind in range(256)
)
_CALL: Final = Statement(Kind.DATA, SetLocal.IN_BLOCK)
_TOO_LONG: Final = errors.error(
    errors.PROGRAM_LIMIT_EXCEEDED,
    f"pgdeadline takes statements of at most {MAX_TEXT >> 20} MB",
    hint="Send the data as parameters or with COPY, which have no such limit.",
)
_NO_ROW_LIMIT: Final = bytes(4)
_STOP: Final = -1  # in place of a position: nothing more can be done for now


def pump(s: State, now: float) -> None:
    """Deals with as much of the client's input as can be dealt with."""
    inbox = s.inbox
    if s.held:
        s.held = False
        s.attention = True
    if inbox.size < inbox.need or s.client_gone:
        return
    if s.reader is not None and not _read_on(s, s.reader, now):
        return
    inbox.need = 0
    buffer = inbox.gather()
    position, end = inbox.position, len(buffer)
    while position < end and s.end is None:
        if s.passing_left:
            position = _pass_on(s, buffer, position, end)
            continue
        if end - position < HEADER:
            break
        stop = _message(s, buffer, position, end, now)
        if stop == _STOP:
            if inbox.need:
                inbox.need -= position
            break
        s.read_ahead, s.text_ahead = None, b""
        if stop > end:
            s.passing_left, stop = stop - end, end
        position = stop
    inbox.advance(position)
    # A timer can be trusted only if the end of its statement will show.
    if (
        s.unflushed
        and s.runs
        and (s.runs[-1].budget is not None or (s.transaction is not None and not _only_observes(s)))
    ):
        requests.flush(s)


def holds_terminate(s: State) -> bool:
    """Whether the input that is still to be dealt with ends in an orderly way."""
    buffer = s.inbox.gather()
    position = s.inbox.position + s.passing_left
    while len(buffer) - position >= HEADER:
        if buffer[position] == TERMINATE:
            return True
        position += 1 + max(4, length_at(buffer, position + 1))
    return False


def _message(s: State, buffer: bytes, start: int, end: int, now: float) -> int:
    """Deals with the message at `start`. Returns where it stopped, past `end` if it streams."""
    kind = buffer[start]
    length = length_at(buffer, start + 1)
    stop = start + 1 + length
    if not 4 <= length <= _MAX_LENGTH[kind]:
        return _malformed(s, kind)
    if stop > end and length <= MAX_HELD:
        return _need(s, stop)
    if kind == TERMINATE:
        watchdog.goodbye(s, now)
        return _STOP
    if kind >= COPY_DONE:
        return _copy(s, buffer, start, stop, end)
    if s.runs and s.runs[-1].copy is Copy.IN:
        # The server ignores a Sync here. Anything but that and Flush is its to object to.
        s.runs[-1].loose_syncs += kind == SYNC
        return _forward(s, buffer, start, stop)
    if kind == SYNC and (s.skipping or s.runs) and (done := _sync(s, now)) is not None:
        return stop if done else _STOP
    if s.skipping:
        return _discard(s, buffer, start, stop)
    if kind == FLUSH:
        s.unflushed = False
        return _forward(s, buffer, start, stop)

    run = Run()
    if (kind == QUERY or kind == PARSE) and length > MAX_TEXT:
        if end - start == HEADER:
            return _need(s, end + 1)
        run.simple = run.ready = run.executes = kind == QUERY
        run.parses = None if kind == QUERY else buffer[start + HEADER : start + 6].strip(b"\0")
        run.statement, run.error = UNSEEN.statement, _TOO_LONG
    elif kind == QUERY:
        if stop > end:
            return _need(s, stop)
        run.simple = run.ready = run.executes = True
        if not _read_text(s, run, buffer, start + HEADER, stop - 1, now):
            return _STOP
    elif kind == FUNCTION_CALL:
        run.simple = run.ready = run.executes = run.function_call = True
        run.statement = _CALL
    elif kind == SYNC:
        run.ready = True
    else:
        stop = _extended(s, run, buffer, start, end, now)
        if stop == _STOP:
            return _STOP
    run.streams = stop > end
    if not dispatch(s, run, part(buffer, start, stop), now):
        return _STOP
    if run.streams:
        s.passing = Passing.FORWARD if s.runs and s.runs[-1] is run else Passing.DROP
        s.unflushed = False
    return stop


def _extended(s: State, run: Run, buffer: bytes, position: int, end: int, now: float) -> int:
    """Reads Parse, Bind, Describe and Execute as far as they are about one statement.

    It waits for an Execute, Flush or Sync, as the client must send one to be sure of an answer.
    """
    while True:
        if end - position < HEADER:
            return _need(s, position + HEADER)
        kind = buffer[position]
        length = length_at(buffer, position + 1)
        body, stop = position + HEADER, position + 1 + length
        if kind == SYNC and length == 4:
            run.ready = True
            return stop
        if not 4 <= length <= _MAX_LENGTH[kind] or (run.replies and not _belongs(run, kind)):
            return position
        if stop > end and (kind != BIND or length <= MAX_HELD or end - body < _SMALL):
            return _need(s, stop if kind != BIND or length <= MAX_HELD else body + _SMALL)
        if kind in (CLOSE, DESCRIBE):
            body += 1
        after = _string_end(buffer, body, stop)
        name = buffer[body:after][:NAME_BYTES]
        if kind == PARSE:
            if not _read_text(s, run, buffer, after + 1, _string_end(buffer, after + 1, stop), now):
                return _STOP
            run.parses, run.prepared = name, Prepared(run.statement, run.text)
        elif kind == BIND:
            source = buffer[after + 1 : _string_end(buffer, after + 1, stop)][:NAME_BYTES]
            parsed = run.parses
            if parsed is None:
                _use(run, s.statements.get(source, UNSEEN))
            elif source != parsed:
                return position
            run.binds = name
        elif kind == EXECUTE:
            if not run.replies:
                _use(run, s.portals.get(name, UNSEEN))
            elif name != run.binds:
                return position
            run.executes = True
            run.row_limit = buffer[stop - 4 : stop] != _NO_ROW_LIMIT
        elif kind == CLOSE:
            run.closes = buffer[body - 1 : body] + name
        elif not run.replies:
            names = s.statements if buffer[body - 1 : body] == b"S" else s.portals
            _use(run, names.get(name, UNSEEN))
        run.replies += 1
        if stop > end or s.rolled_back is not None:
            return stop
        if run.executes or (run.parses is None and run.binds is None):
            run.ready = buffer.startswith(messages.SYNC, stop)
            return stop + HEADER if run.ready else stop
        position = stop


def _belongs(run: Run, kind: int) -> bool:
    if kind == BIND:
        return run.binds is None
    return kind == EXECUTE or (kind == DESCRIBE and run.replies < 4)


def _string_end(buffer: bytes, start: int, stop: int) -> int:
    """A message without its NUL goes through, for the server to object to."""
    found = buffer.find(0, start, stop)
    return found if found >= 0 else stop


def _use(run: Run, prepared: Prepared) -> None:
    run.prepared, run.statement, run.text = prepared, prepared.statement, prepared.text


def _read_text(s: State, run: Run, buffer: bytes, start: int, stop: int, now: float) -> bool:
    """False while a long text is read in slices, between which other clients are served."""
    if s.read_ahead is not None:
        run.text = s.text_ahead  # not cut out again: a copy of megabytes holds up everyone
    else:
        run.text = s.text_ahead = buffer[start:stop]
        if len(run.text) > _LEX_AT_ONCE:
            s.reader = StatementReader(run.text, s.dialect)
            s.wake(now)
            return requests.hold(s)
        s.read_ahead = read_statement(run.text, s.dialect)
    run.statement = s.read_ahead
    return True


def _read_on(s: State, reader: StatementReader, now: float) -> bool:
    s.read_ahead = reader.step()
    if s.read_ahead is None:
        s.wake(now)
        return requests.hold(s)
    s.reader = None
    return True


def _sync(s: State, now: float) -> bool | None:
    """Whether the Sync was dealt with or has to wait. None if it is a request of its own."""
    if s.cancel_in_flight or (s.runs and s.runs[-1].purpose is not Purpose.CLIENT):
        return wait(s)
    if s.skipping:
        s.skipping = False
        sync(s, now)
        return True
    last = s.runs[-1]
    if last.ready:
        return None
    last.ready = True
    s.to_server.append(messages.SYNC)
    requests.end_unit(s)
    return True


def _copy(s: State, buffer: bytes, start: int, stop: int, end: int) -> int:
    last = s.runs[-1] if s.runs else None
    if last is None or s.skipping or last.purpose is not Purpose.CLIENT:
        return _discard(s, buffer, start, stop)  # the rest of a COPY that has failed
    if last.statement.copy_in and last.copy is not Copy.IN:
        # For CopyInResponse, which needs no Flush, so that we know which Syncs the server ignores.
        (requests.hold if last.executes and last.passive and last.copy is Copy.NONE else wait)(s)
        return _STOP
    if buffer[start] in (COPY_DONE, COPY_FAIL):
        if last.copy is Copy.IN:
            last.copy = Copy.DONE
            s.unflushed = not last.simple
    elif stop > end:
        s.to_server.append(frame(b"d", buffer[start + HEADER : end]))
        s.passing = Passing.REFRAME
        return stop
    else:
        while end - stop >= HEADER and buffer[stop] == COPY_DATA:
            length = length_at(buffer, stop + 1)
            if length < 4 or stop + 1 + length > end:
                break
            stop += 1 + length
    return _forward(s, buffer, start, stop)


def _forward(s: State, buffer: bytes, start: int, stop: int) -> int:
    s.to_server.append(part(buffer, start, stop))
    s.passing = Passing.FORWARD
    return stop


def _discard(s: State, buffer: bytes, start: int, stop: int) -> int:
    """The server would ignore it. Where we only observe, that is left to the server."""
    if _only_observes(s) and not s.runs and (s.unit_open or not s.skipping):
        return _forward(s, buffer, start, stop)
    s.passing = Passing.DROP
    return stop


def _only_observes(s: State) -> bool:
    rule = s.rule if s.transaction is None else s.transaction.rule or s.rule
    return rule.mode is not Mode.ENFORCE and s.rolled_back is None


def _pass_on(s: State, buffer: bytes, start: int, end: int) -> int:
    stop = min(end, start + s.passing_left)
    s.passing_left -= stop - start
    if s.passing is Passing.FORWARD:
        s.to_server.append(part(buffer, start, stop))
        s.unflushed = s.unit_open and not s.passing_left
    elif s.passing is Passing.REFRAME and s.runs:
        s.to_server.append(frame(b"d", part(buffer, start, stop)))
    return stop


def _need(s: State, position: int) -> int:
    s.inbox.need = position  # `pump` makes it relative
    return _STOP


def _malformed(s: State, kind: int) -> int:
    """Ends the session, once what came before has been answered."""
    if s.runs and s.runs[-1].copy is Copy.NONE:
        wait(s)
        return _STOP
    known = _MAX_LENGTH[kind]
    problem = "invalid message length" if known else f"invalid frontend message type {kind}"
    s.log("closed a session that broke the protocol", problem=problem)
    s.close(End.CLOSE, errors.fatal(errors.PROTOCOL_VIOLATION, problem))
    return _STOP
