"""The server's bytes on their way to the client, and the only writer to the client.

A message passes unless it is dropped, so rows and ordinary replies leave as one slice of what
was read.
"""

from typing import Final

from pgdeadline.wire.framing import (
    COPY_DATA,
    DATA_ROW,
    ERROR,
    FUNCTION_RESULT,
    HEADER,
    NOTICE,
    Inbox,
    ProtocolError,
    length_at,
    part,
)
from pgdeadline.wire.large import LargeReport

MAX_REPLY: Final = 256 << 20  # for what is held whole: anything but rows, CopyData and results
NO_MORE: Final = -1
_LARGE: Final = 1 << 20
# The work for one `feed`, counted in rows: about two milliseconds.
WORK: Final = 4096
_MESSAGE_COST: Final = 32


class ReplyStream:
    """Call `feed`, then `next` until NO_MORE. The current message is data[start:stop]."""

    def __init__(self) -> None:
        self.data = b""
        self.start = self.stop = 0
        self._passed = 0  # the bytes before this are written or dropped
        self._partial = Inbox()
        self._row_left = 0  # of a row that streams
        self._rows = 0
        self._output: list[bytes] = []
        self._is_deferred = False
        self._work_left = 0
        self._behind = False
        self._large: LargeReport | None = None
        self._stand_in = b""  # what the caller sees of `_large`, once that is complete

    def is_behind(self) -> bool:
        """Whether the last `feed` ran out of work. The next goes on, even with no data."""
        return self._behind

    def large(self) -> LargeReport | None:
        return self._large

    def rows_passed(self) -> int:
        return self._rows

    def has_output_to_send(self) -> bool:
        return bool(self._output) and not self._is_deferred

    def defer_output(self) -> None:
        """Until the next `feed` or `write`, so that both leave in one packet."""
        self._is_deferred = True

    def take_output(self) -> list[bytes]:
        output, self._output = self._output, []
        return output

    def is_mid_row(self) -> bool:
        """Nothing may be written now, since the client has had only part of a message."""
        return self._row_left > 0

    def feed(self, data: bytes) -> None:
        partial, large = self._partial, self._large
        self._work_left, self._behind, self._is_deferred = WORK, False, False
        if large is not None:
            partial.add(large.add(data))
            data = b""
            if large.is_complete():
                data = self._stand_in = large.shortened()
        elif partial.size:
            if data:
                partial.add(data)
            data = partial.take_all() if partial.size >= partial.need else b""
        self.data = data
        self.start = self.stop = self._row_left
        self._row_left = 0

    def next(self, pass_rows: bool) -> int:
        """The type of the next message. With `pass_rows`, rows of any size go by unseen."""
        data, position = self.data, self.stop
        end = len(data)
        work_left = self._work_left
        while position + HEADER <= end:
            if work_left <= 0:
                self._behind = True
                break
            kind = data[position]
            stop = position + 1 + length_at(data, position + 1)
            is_row = pass_rows and (
                kind == DATA_ROW or kind == COPY_DATA or kind == FUNCTION_RESULT
            )
            if stop - position < HEADER or (not is_row and stop - position > MAX_REPLY):
                self.start = self.stop = position
                raise ProtocolError("invalid message length")
            if is_row:
                self._rows += 1
                work_left -= 1
                position = stop
            elif stop <= end:
                self.start, self.stop = position, stop
                self._work_left = work_left - _MESSAGE_COST
                return kind
            elif stop - position > _LARGE and (kind == ERROR or kind == NOTICE):
                self._large = LargeReport(data[position : position + 1], stop - position)
                self._large.add(data[position:])
                end = position
            else:
                self._partial.need = stop - position
                break
        if position > end:
            self._row_left = position - end
        elif position < end:
            self._partial.add(data[position:])
        self._pass_until(min(position, end))
        self.data = b""
        self.start = self.stop = self._passed = 0
        if self._stand_in:
            self._large, self._stand_in = None, b""
            self._behind = self._partial.size > 0
        return NO_MORE

    def is_last(self) -> bool:
        """Whether what was read ends with the current message."""
        return self.stop == len(self.data)

    def message(self) -> bytes:
        return part(self.data, self.start, self.stop)

    def drop(self) -> None:
        """The client does not get the current message."""
        self._pass_until(self.start)
        self._passed = self.stop

    def write(self, message: bytes) -> None:
        """Ahead of the current message, if there is one."""
        self._is_deferred = False
        self._pass_until(self.start)
        self._put(message)

    def read_next(self, message: bytes) -> None:
        """As if the server had sent this right after the current message."""
        self._pass_until(self.stop)
        self.data = message + self.data[self.stop :]
        self.start = self.stop = self._passed = 0

    def _pass_until(self, position: int) -> None:
        if self._passed < position:
            self._put(part(self.data, self._passed, position))
            self._passed = position

    def _put(self, data: bytes) -> None:
        large = self._large
        if large is not None and not large.dropped and data and data == self._stand_in:
            self._output += large.pieces
            large.hand_over()
        else:
            self._output.append(data)
