"""The only writer to the server, and so the only one to know which replies are due.

Each message that is written either names the reply that ends it, or is one that the server does
not answer. A reply that the oldest unanswered message cannot have is a ProtocolError.
"""

from enum import Enum, auto
from typing import Final, Generic, TypeVar

from pgdeadline.protocol.own_sql import CLOSE_OWN_PORTAL
from pgdeadline.wire import messages
from pgdeadline.wire.framing import (
    BIND,
    CLOSE,
    CLOSE_COMPLETE,
    COPY_BOTH,
    COPY_IN,
    DESCRIBE,
    EXECUTE,
    FUNCTION_CALL,
    PARSE,
    PARSE_COMPLETE,
    QUERY,
    READY,
    SYNC,
    ProtocolError,
)

Subject = TypeVar("Subject")
Purpose = TypeVar("Purpose")

# In place of a type byte: a Close that any number of ReadyForQuery messages may precede.
_MARKER: Final = ord("m")
_TAIL: Final = ord("t")  # all the messages of a tail, of which only the ReadyForQuery is sure

_UNEXPECTED: Final = 0
_MEANWHILE: Final = 1
_ENDS: Final = 2
# For each message: the replies that may come meanwhile, and those that end it.
_REPLIES: Final = {
    PARSE: (b"", b"1"),
    BIND: (b"", b"2"),
    CLOSE: (b"", b"3"),
    DESCRIBE: (b"t", b"Tn"),
    EXECUTE: (b"DGHWcd", b"CIs"),
    SYNC: (b"", b"Z"),
    QUERY: (b"CDGHITWcd", b"Z"),
    FUNCTION_CALL: (b"V", b"Z"),
    _MARKER: (b"Z", b"3"),
    _TAIL: (b"123CDT", b"Z"),
}
_MEANING: Final = bytes(
    _ENDS if reply in ends else _MEANWHILE if reply in meanwhile else _UNEXPECTED
    for meanwhile, ends in [_REPLIES.get(sent, (b"", b"")) for sent in range(128)]
    for reply in range(256)
)


class Copy(Enum):
    NONE = auto()
    IN = auto()  # the server reads CopyData, and ignores Sync
    ENDED = auto()  # a COPY IN has had its CopyDone or CopyFail, or has failed
    BOTH = auto()  # replication


class Exchange(Generic[Subject, Purpose]):
    """Messages that were written together. Only the queue changes one."""

    def __init__(self, kinds: bytes, subject: Subject, purpose: Purpose | None) -> None:
        self.kinds = kinds  # the type byte of each
        self.answered = 0  # how many of them
        self.subject = subject
        self.purpose = purpose  # None for the client's own messages

    def is_synced(self) -> bool:
        """Whether a ReadyForQuery ends it."""
        last = self.kinds[-1]
        return last == SYNC or last == QUERY or last == FUNCTION_CALL or last == _TAIL

    def is_answered(self) -> bool:
        return self.answered == len(self.kinds)


class ReplyQueue(Generic[Subject, Purpose]):
    def __init__(self) -> None:
        self._exchanges: list[Exchange[Subject, Purpose]] = []  # nearly always one to three
        # Its ends, which a session looks at some twenty times for each statement.
        self._first: Exchange[Subject, Purpose] | None = None
        self._last: Exchange[Subject, Purpose] | None = None
        self._tail: Exchange[Subject, Purpose] | None = None
        self._output: list[bytes] = []
        self._behind_message: list[bytes] | None = None  # while a large message streams
        self._readies_owed = 0
        self._unflushed = False
        self._skipping = False  # from an error to the next ReadyForQuery
        self._early: list[int] = []
        self._copy = Copy.NONE
        self._syncs_in_copy = 0

    def is_empty(self) -> bool:
        return self._first is None

    def size(self) -> int:
        return len(self._exchanges)

    def first(self) -> Exchange[Subject, Purpose] | None:
        return self._first

    def last(self) -> Exchange[Subject, Purpose] | None:
        return self._last

    def subjects(self) -> list[Subject]:
        return list(dict.fromkeys([exchange.subject for exchange in self._exchanges]))

    def owes_ready(self) -> bool:
        return self._readies_owed > 0

    def is_unflushed(self) -> bool:
        """Whether the server may be keeping replies back until it gets a Flush or Sync."""
        return self._unflushed

    def is_mid_message(self) -> bool:
        return self._behind_message is not None

    def copy(self) -> Copy:
        return self._copy

    def has_syncs_in_copy(self) -> bool:
        return self._syncs_in_copy > 0

    def has_output(self) -> bool:
        return bool(self._output)

    def take_output(self) -> list[bytes]:
        output, self._output = self._output, []
        return output

    def send(self, data: bytes, kinds: bytes, subject: Subject, purpose: Purpose | None) -> None:
        if self._tail is not None:
            self.expect_tail()
        exchange = Exchange(kinds, subject, purpose)
        self._exchanges.append(exchange)
        self._note_ends()
        self._write(data)
        self._unflushed = not exchange.is_synced()
        if not self._unflushed:
            self._readies_owed += 1

    def send_tail(self, data: bytes, subject: Subject, purpose: Purpose) -> None:
        """Synced messages that stay out of the queue until `expect_tail`, so that nothing ahead
        of them waits for their answer."""
        self._write(data)
        self._tail = Exchange(bytes([_TAIL]), subject, purpose)

    def has_tail(self) -> bool:
        return self._tail is not None

    def expect_tail(self) -> Subject:
        tail, self._tail = self._tail, None
        assert tail is not None
        self._exchanges.append(tail)
        self._note_ends()
        self._readies_owed += 1
        return tail.subject

    def add_sync(self) -> None:
        """Ends the last exchange, which has no Sync yet, with one."""
        self._exchanges[-1].kinds += b"S"
        self._write(messages.SYNC)
        self._readies_owed += 1
        self._unflushed = False

    def flush(self) -> None:
        if self._unflushed:
            self.send_flush()

    def send_flush(self) -> None:
        self._write(messages.FLUSH)
        self._unflushed = False

    def send_unanswered(self, data: bytes) -> None:
        """CopyData, a Terminate, or what the server is known to ignore."""
        self._write(data)

    def send_during_copy(self, data: bytes, synced: bool) -> None:
        """The server ignores Sync and Flush here, and fails the COPY at anything else."""
        self._write(data)
        if synced:
            self._syncs_in_copy += 1

    def end_copy(self, data: bytes) -> None:
        self._write(data)
        if self._copy is Copy.IN:
            self._copy = Copy.ENDED
            self._unflushed = not self._exchanges[0].is_synced()

    def begin_stream(self) -> None:
        """The last message is not yet whole, so whatever else is sent has to wait for its end."""
        self._behind_message = []

    def stream(self, data: bytes, more: bool) -> None:
        self._output.append(data)
        if not more:
            self._output += self._behind_message or []
            self._behind_message = None

    def match(self, reply: int) -> Exchange[Subject, Purpose] | None:
        """The exchange that a reply answers. None for one that is not to be passed on now."""
        exchange = self._first
        if exchange is None:
            self._note_out_of_turn(reply)
            return None
        meaning = _MEANING[exchange.kinds[exchange.answered] << 8 | reply]
        if meaning == _UNEXPECTED:
            self._note_out_of_turn(reply)
            return None
        if meaning == _ENDS:
            exchange.answered += 1
            if reply == READY:
                self._readies_owed -= 1
                self._skipping = False
            if self._copy is not Copy.NONE:
                self._copy, self._syncs_in_copy = Copy.NONE, 0
            if exchange.is_answered():
                self._exchanges.pop(0)
                self._note_ends()
        elif reply == COPY_IN:
            self._begin_copy(exchange)
        elif reply == COPY_BOTH:
            self._copy = Copy.BOTH
        return exchange

    def expects_rows(self) -> bool:
        """Whether a DataRow, CopyData or function result would be the client's own."""
        exchange = self._first
        if exchange is None or exchange.purpose is not None:
            return False
        sent = exchange.kinds[exchange.answered]
        return sent == QUERY or sent == EXECUTE or sent == FUNCTION_CALL

    def take_early_reply(self) -> int:
        """The type of a reply that came ahead of its turn, if it is due now. Otherwise 0."""
        if self._early and self._exchanges:
            exchange = self._exchanges[0]
            for reply in self._early:
                if _MEANING[exchange.kinds[exchange.answered] << 8 | reply] == _ENDS:
                    self._early.remove(reply)
                    return reply
        return 0

    def fail(self) -> list[Exchange[Subject, Purpose]]:
        """Follows an error. Returns the exchanges that the server skips, up to the next Sync.

        That Sync, if one has been sent, now answers for the subject that failed.
        """
        self._skipping = True
        self._early.clear()
        if self._copy is Copy.IN:
            self._copy = Copy.ENDED
        if not self._exchanges:
            return []
        failed = self._exchanges[0]
        sent = failed.kinds[failed.answered]
        if sent in (QUERY, FUNCTION_CALL, SYNC, _MARKER, _TAIL):
            return []
        self._copy = Copy.NONE
        count = 0
        for exchange in self._exchanges:
            count += 1
            if exchange.kinds[-1] == SYNC:
                break
            if exchange.is_synced():
                self._readies_owed -= 1
        skipped, last = self._exchanges[1:count], self._exchanges[count - 1]
        del self._exchanges[:count]
        if last.kinds[-1] == SYNC:
            self._exchanges.insert(0, Exchange(b"S", failed.subject, last.purpose))
        self._note_ends()
        return skipped

    def recount_after_copy(self, subject: Subject, purpose: Purpose) -> bool:
        """Follows `fail`. A COPY that fails answers those of its Syncs that it had not yet read.

        The error does not say how many that is, so we mark the place with a Close between two
        Syncs. Every ReadyForQuery but the last two is then the client's.
        """
        if not self._syncs_in_copy:
            return False
        self._syncs_in_copy = self._readies_owed = 0
        self._exchanges.clear()
        marker = messages.SYNC + CLOSE_OWN_PORTAL + messages.SYNC
        self.send(marker, bytes([_MARKER, SYNC]), subject, purpose)
        return True

    def _note_ends(self) -> None:
        exchanges = self._exchanges
        self._first = exchanges[0] if exchanges else None
        self._last = exchanges[-1] if len(exchanges) > 1 else self._first

    def _begin_copy(self, exchange: Exchange[Subject, Purpose]) -> None:
        self._copy, self._unflushed = Copy.IN, False
        if exchange.kinds[-1] == SYNC:  # it came with the Execute, and will be ignored
            exchange.kinds = exchange.kinds[:-1]
            self._readies_owed -= 1
            self._syncs_in_copy += 1

    def _note_out_of_turn(self, reply: int) -> None:
        """Poolers answer some Parse and Close messages by themselves: early, or past an error."""
        if reply == PARSE_COMPLETE or reply == CLOSE_COMPLETE:
            if self._skipping:
                return
            sent = PARSE if reply == PARSE_COMPLETE else CLOSE
            owed = self._early.count(reply)
            for exchange in self._exchanges:
                owed -= exchange.kinds.count(sent, exchange.answered)
                if owed < 0:
                    self._early.append(reply)
                    return
            if self._tail is not None:
                return
        raise ProtocolError(f"unexpected message of type {chr(reply)!a}")

    def _write(self, data: bytes) -> None:
        (self._output if self._behind_message is None else self._behind_message).append(data)
