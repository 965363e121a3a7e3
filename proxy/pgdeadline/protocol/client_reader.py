"""Turns the client's bytes into requests."""

from typing import Final

from pgdeadline.protocol.large_statement import LargeStatement
from pgdeadline.protocol.request import Request, RequestType
from pgdeadline.sql.fingerprint import Fingerprint
from pgdeadline.sql.known import MAX_KNOWN_TEXT, known_texts
from pgdeadline.sql.reader import COMMENT_BYTE_COST, SLICE, Dialect
from pgdeadline.sql.statement import Kind, SetLocal, Statement
from pgdeadline.sql.text_reader import TextReader
from pgdeadline.wire import messages, quick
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
    Inbox,
    length_at,
    part,
)
from pgdeadline.wire.large import TEXT_START

MAX_TEXT: Final = 128 << 20  # a Query or Parse, which is held whole to find its tags
MAX_HELD: Final = 1 << 20  # larger parameters and CopyData stream, and a larger text goes alone
# Work is counted as the lexer counts it, where a SLICE takes about a millisecond.
_KNOWN_BYTE_COST: Final = 16
_NEW_ROUTE_COST: Final = SLICE // 4  # it has to be matched against the policy
_COPY_DATA_COST: Final = 32
_MAX_SCANNED: Final = 2048  # messages, in one look ahead
_SMALL: Final = 10_000  # Postgres's limit for messages that carry no data
_MAX_LENGTH: Final = [
    MAX_MESSAGE if kind in b"QFBPd" else _SMALL if kind in b"XCDEHScf" else 0 for kind in range(256)
]
_UNREAD: Final = Statement(Kind.DATA, SetLocal.IN_BLOCK)  # a FunctionCall, or a text too long
_WITHOUT_FIELDS: Final = {
    SYNC: RequestType.SYNC,
    FLUSH: RequestType.FLUSH,
    TERMINATE: RequestType.TERMINATE,
    COPY_DONE: RequestType.COPY_END,
    COPY_FAIL: RequestType.COPY_END,
}
_INCOMPLETE: Final = -1  # in place of a position


class ClientReader:
    """`peek` gives the next request, again and again, until `take` removes it."""

    def __init__(self) -> None:
        self._inbox = Inbox()
        self._request: Request | None = None
        self._data = b""  # of `_request`
        # What is left of a message that is too big to hold, and what it is read as, if anything.
        self._rest = 0
        self._rest_as: RequestType | None = None
        # The next request's text, so that it is read only once however it arrives.
        self._text = b""
        self._statement: Statement | None = None
        self._fingerprint: Fingerprint | None = None  # it counts only while `_statement` is set
        self._lexer: TextReader | None = None
        self._large: LargeStatement | None = None  # it comes ahead of the inbox
        self._work = 0
        self._route: str | None = None

    def add(self, data: bytes) -> None:
        if self._large is not None and not self._large.is_complete():
            data = self._large.add(data)
        self._inbox.add(data)

    def backlog(self) -> int:
        """Bytes that have been received and not taken."""
        return self._inbox.size + len(self._data)

    def large(self) -> LargeStatement | None:
        return self._large

    def take_work(self) -> int:
        """What reading has cost since the last call."""
        work, self._work = self._work, 0
        return work

    def is_between_messages(self) -> bool:
        return not (self._inbox.size or self._rest) and (self._request or self._large) is None

    def is_lexing(self) -> bool:
        """A long text is read a slice at each `peek`, so that other clients are served between."""
        if self._large is not None:
            return self._request is None and self._large.is_complete()
        return self._lexer is not None

    def peek(self, dialect: Dialect, one_message: bool) -> Request | None:
        inbox = self._inbox
        while self._request is None:
            if self._large is not None:
                self._read_large(self._large, dialect)
                break
            if not inbox.size or inbox.size < inbox.need:
                break
            if self._lexer is not None and not self._lex_a_slice(self._lexer):
                break
            inbox.need = 0
            buffer = inbox.gather()
            if self._rest:
                self._read_rest(buffer, inbox.position)
            elif not self._read(buffer, inbox.position, dialect, one_message):
                break
        return self._request

    def data(self) -> bytes:
        """The bytes of the request that `peek` gave."""
        return self._data

    def take(self) -> None:
        self._request = self._large = None
        self._data = b""

    def clear(self) -> None:
        """The session is over."""
        if self._large is not None:
            self._large.drop()
        self.take()
        self._forget_text()
        self._inbox = Inbox()

    def read_again(self) -> None:
        """Forgets what was read ahead, since the arguments of `peek` have changed."""
        request = self._request
        if self._large is not None:
            self._large.read_again()
            self._request, self._data = None, b""
        elif request is not None and (
            request.type is RequestType.QUERY or request.type is RequestType.EXTENDED
        ):
            self._inbox.put_back(self._data)
            self._rest = 0
            self.take()
        self._forget_text()

    def holds_terminate(self) -> bool:
        """Whether the input that is still to be taken ends in an orderly way."""
        if self._request is not None and self._request.type is RequestType.TERMINATE:
            return True
        buffer = self._inbox.gather()
        position = self._inbox.position + self._rest
        for _ in range(_MAX_SCANNED):
            if len(buffer) - position < HEADER:
                return False
            if buffer[position] == TERMINATE:
                return True
            position += 1 + max(4, length_at(buffer, position + 1))
        # Should this be the end of another message, the work only gets goodbye_grace.
        return buffer.endswith(messages.TERMINATE)

    def _forget_text(self) -> None:
        if self._lexer is not None:
            self._lexer.close()
        self._text, self._statement, self._lexer = b"", None, None

    def _read_large(self, large: LargeStatement, dialect: Dialect) -> None:
        if not large.is_complete():
            return
        if large.dropped:
            request = _too_long(large.head, 0)
            request.no_room = True
        else:
            self._work += SLICE
            statement = large.step(dialect)
            if statement is None:
                return
            request = _text_alone(large.head, 0)
            request.statement = statement
            request.text, request.text_size = large.text_start(), large.text_size()
            request.fingerprint = large.fingerprint()
        self._request, self._data = request, large.data()

    def _read(self, buffer: bytes, start: int, dialect: Dialect, one_message: bool) -> bool:
        end = len(buffer)
        if end - start < HEADER:
            return False
        kind = buffer[start]
        length = length_at(buffer, start + 1)
        stop = start + 1 + length
        if not 4 <= length <= _MAX_LENGTH[kind]:
            request, stop = Request(RequestType.MALFORMED), start + HEADER
        elif length > MAX_TEXT and (kind == QUERY or kind == PARSE):
            if end - start == HEADER:
                return False
            request = _too_long(buffer, start)
        elif length > MAX_HELD and (kind == QUERY or kind == PARSE):
            self._large = LargeStatement(stop - start)
            self._large.add(part(buffer, start, stop))
            self._inbox.advance(stop)
            return True
        elif stop > end and length <= MAX_HELD:
            return self._wait_for(stop)
        elif kind == QUERY:
            request = _simple(RequestType.QUERY, b"Q")
            if not self._read_text(request, buffer, start, stop, dialect):
                return False
            request.is_only_text = length == len(request.text) + 5 and buffer[stop - 1] == 0
        elif kind == FUNCTION_CALL:
            request = _simple(RequestType.FUNCTION_CALL, b"F")
            request.statement = _UNREAD
        elif kind == COPY_DATA:
            request, stop = Request(RequestType.COPY_DATA), self._end_of_copy_data(buffer, stop)
        elif kind in _WITHOUT_FIELDS:
            request = Request(_WITHOUT_FIELDS[kind])
            if kind == SYNC:
                request.kinds, request.synced = b"S", True
        else:
            request = Request(RequestType.EXTENDED)
            stop = self._read_extended(request, buffer, start, dialect, one_message)
            if stop == _INCOMPLETE:
                return False
        self._request, self._data = request, part(buffer, start, stop)
        self._text, self._statement = b"", None
        if stop > end:
            self._rest, self._rest_as = stop - end, None
            if kind == COPY_DATA:
                self._rest_as = RequestType.COPY_DATA
                self._data = quick.copy_data(buffer[start + HEADER :])
            elif not request.too_long:
                self._rest_as = RequestType.CONTINUATION
                request.streams = True
        self._inbox.advance(stop)
        return True

    def _read_rest(self, buffer: bytes, start: int) -> None:
        stop = min(len(buffer), start + self._rest)
        self._rest -= stop - start
        if self._rest_as is RequestType.COPY_DATA:
            # As whole messages, so that a CopyFail can follow at any time.
            self._request = Request(RequestType.COPY_DATA)
            self._data = quick.copy_data(part(buffer, start, stop))
        elif self._rest_as is RequestType.CONTINUATION:
            request = Request(RequestType.CONTINUATION)
            request.streams = self._rest > 0
            self._request, self._data = request, part(buffer, start, stop)
        self._inbox.advance(stop)

    def _read_extended(
        self, request: Request, buffer: bytes, start: int, dialect: Dialect, one_message: bool
    ) -> int:
        """Reads messages as far as they are about one statement, and returns where they end.

        It waits for an Execute, Flush or Sync, as the client must send one to be sure of an answer.
        """
        end = len(buffer)
        while True:
            if end - start < HEADER:
                self._wait_for(start + HEADER)
                return _INCOMPLETE
            kind = buffer[start]
            length = length_at(buffer, start + 1)
            stop = start + 1 + length
            if not 4 <= length <= _MAX_LENGTH[kind] or not _may_go_on(request, kind):
                break
            streams = kind == BIND and length > MAX_HELD
            if streams and request.kinds:
                break  # the Parse is timed on its own, since an upload is not
            needed = start + _SMALL if streams else stop
            if needed > end:
                self._wait_for(needed)
                return _INCOMPLETE
            if kind == PARSE and not self._read_text(request, buffer, start, stop, dialect):
                return _INCOMPLETE
            if not _note_names(request, kind, buffer, start, stop):
                break
            request.kinds += buffer[start : start + 1]
            if stop > end or one_message:
                return stop
            start = stop
            if request.executes or (request.parses is None and request.binds is None):
                break
        if not buffer.startswith(messages.SYNC, start):
            return start
        request.kinds += b"S"
        request.synced = True
        return start + HEADER

    def _read_text(
        self, request: Request, buffer: bytes, start: int, stop: int, dialect: Dialect
    ) -> bool:
        statement = self._statement
        if statement is None:
            if buffer[start] == QUERY:
                self._text = quick.query_text(buffer, start, stop)
            else:
                self._text = quick.parse_text(buffer, start, stop)
            known, comments = known_texts.find(self._text, dialect)
            self._work += min(len(self._text), MAX_KNOWN_TEXT) * _KNOWN_BYTE_COST
            if known is not None:
                self._work += len(comments) * COMMENT_BYTE_COST
                statement = known.statement(comments, dialect)
            self._statement = statement
            self._fingerprint = None if known is None else known.fingerprint
            if statement is None:
                lexer = self._lexer = TextReader(self._text, dialect)
                lexer.fingerprint = self._fingerprint
                self._lex_a_slice(lexer)
                statement = self._statement
                if statement is None:
                    return False
        if statement.tags is not None and statement.tags.route != self._route:
            self._route = statement.tags.route
            self._work += _NEW_ROUTE_COST
        request.statement, request.text_size = statement, len(self._text)
        request.text = self._text if len(self._text) <= TEXT_START else self._text[:TEXT_START]
        if statement.commands:
            request.fingerprint = self._fingerprint
        return True

    def _end_of_copy_data(self, buffer: bytes, stop: int) -> int:
        """Past the whole CopyData messages that follow."""
        count, end = 0, len(buffer)
        while count < _MAX_SCANNED and end - stop >= HEADER and buffer[stop] == COPY_DATA:
            length = length_at(buffer, stop + 1)
            if length < 4 or stop + 1 + length > end:
                break
            stop += 1 + length
            count += 1
        self._work += count * _COPY_DATA_COST
        return stop

    def _lex_a_slice(self, lexer: TextReader) -> bool:
        self._statement = lexer.step()
        self._work += lexer.last_work
        if self._statement is not None:
            self._fingerprint, self._lexer = lexer.fingerprint, None
        return self._lexer is None

    def _wait_for(self, position: int) -> bool:
        self._inbox.need = position - self._inbox.position
        return False


def describe_fault(header: bytes) -> str:
    """What is wrong with a MALFORMED request, in Postgres's words."""
    kind = header[0]
    return (
        "invalid message length" if _MAX_LENGTH[kind] else f"invalid frontend message type {kind}"
    )


def _simple(type: RequestType, kinds: bytes) -> Request:
    request = Request(type)
    request.kinds = kinds
    request.simple = request.executes = request.synced = True
    return request


def _text_alone(buffer: bytes, start: int) -> Request:
    if buffer[start] == QUERY:
        return _simple(RequestType.QUERY, b"Q")
    request = Request(RequestType.EXTENDED)
    request.kinds, request.parses = b"P", quick.parse_name(buffer, start, len(buffer))
    return request


def _too_long(buffer: bytes, start: int) -> Request:
    request = _text_alone(buffer, start)
    request.statement, request.too_long = _UNREAD, True
    return request


def _may_go_on(request: Request, kind: int) -> bool:
    if not request.kinds:
        return True
    if kind == BIND:
        return request.binds is None
    return kind == EXECUTE or (kind == DESCRIBE and len(request.kinds) < 4)


def _note_names(request: Request, kind: int, buffer: bytes, start: int, stop: int) -> bool:
    """False if the message is about another statement than those before it."""
    first = not request.kinds
    if kind == PARSE:
        request.parses = quick.parse_name(buffer, start, stop)
    elif kind == BIND:
        portal, statement = quick.bind_names(buffer, start, stop)
        if first:
            request.uses_statement = statement
        elif statement != request.parses:
            return False
        request.binds = portal
    elif kind == EXECUTE:
        portal = quick.execute_portal(buffer, start, stop)
        if first:
            request.uses_portal = portal
        elif portal != request.binds:
            return False
        request.executes = True
        request.row_limit = quick.has_row_limit(buffer, start, stop)
    else:
        is_statement, name = quick.target(buffer, start, stop)
        if not first:
            return name == (request.parses if is_statement else request.binds)
        if kind == CLOSE and is_statement:
            request.closes_statement = name
        elif kind == CLOSE:
            request.closes_portal = name
        elif is_statement:
            request.uses_statement = name
        else:
            request.uses_portal = name
    return True
