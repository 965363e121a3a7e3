"""The server's bytes on their way to the client, and the only writer to the client.

A message passes unless it is dropped, so rows and ordinary replies leave as one slice of what
was read.
"""

from typing import Final

from pgdeadline.wire.framing import (
    COPY_DATA,
    DATA_ROW,
    FUNCTION_RESULT,
    HEADER,
    Inbox,
    ProtocolError,
    length_at,
    part,
)

MAX_REPLY: Final = 256 << 20  # for what is held whole: anything but rows, CopyData and results
NO_MORE: Final = -1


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

    def rows_passed(self) -> int:
        return self._rows

    def has_output(self) -> bool:
        return bool(self._output)

    def take_output(self) -> list[bytes]:
        output, self._output = self._output, []
        return output

    def is_mid_row(self) -> bool:
        """Nothing may be written now, since the client has had only part of a message."""
        return self._row_left > 0

    def feed(self, data: bytes) -> None:
        partial = self._partial
        if partial.size:
            partial.add(data)
            data = partial.take_all() if partial.size >= partial.need else b""
        self.data = data
        self.start = self.stop = self._row_left
        self._row_left = 0

    def next(self, pass_rows: bool) -> int:
        """The type of the next message. With `pass_rows`, rows of any size go by unseen."""
        data, position = self.data, self.stop
        end = len(data)
        while position + HEADER <= end:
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
                position = stop
            elif stop <= end:
                self.start, self.stop = position, stop
                return kind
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
        return NO_MORE

    def is_last(self) -> bool:
        """Whether what was read ends with the current message."""
        return self.stop == len(self.data)

    def message(self) -> bytes:
        return self.data[self.start : self.stop]

    def drop(self) -> None:
        """The client does not get the current message."""
        self._pass_until(self.start)
        self._passed = self.stop

    def write(self, message: bytes) -> None:
        """Ahead of the current message, if there is one."""
        self._pass_until(self.start)
        self._output.append(message)

    def read_next(self, message: bytes) -> None:
        """As if the server had sent this right after the current message."""
        self._pass_until(self.stop)
        self.data = message + self.data[self.stop :]
        self.start = self.stop = self._passed = 0

    def _pass_until(self, position: int) -> None:
        if self._passed < position:
            self._output.append(part(self.data, self._passed, position))
            self._passed = position
