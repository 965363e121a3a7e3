"""Where messages start and end. Everything on the data path decides from the header."""

from struct import Struct
from typing import Final

HEADER: Final = 5
MAX_MESSAGE: Final = 0x3FFFFFFF  # Postgres's own limit

# From the client.
BIND: Final = 66  # B
CLOSE: Final = 67  # C
DESCRIBE: Final = 68  # D
EXECUTE: Final = 69  # E
FUNCTION_CALL: Final = 70  # F
FLUSH: Final = 72  # H
PARSE: Final = 80  # P
QUERY: Final = 81  # Q
SYNC: Final = 83  # S
TERMINATE: Final = 88  # X
COPY_FAIL: Final = 102  # f
PASSWORD: Final = 112  # p
# Both ways.
COPY_DONE: Final = 99  # c
COPY_DATA: Final = 100  # d
# From the server.
PARSE_COMPLETE: Final = 49  # 1
BIND_COMPLETE: Final = 50  # 2
CLOSE_COMPLETE: Final = 51  # 3
NOTIFICATION: Final = 65  # A
COMMAND_COMPLETE: Final = 67  # C
DATA_ROW: Final = 68  # D
ERROR: Final = 69  # E
COPY_IN: Final = 71  # G
BACKEND_KEY: Final = 75  # K
NOTICE: Final = 78  # N
AUTHENTICATION: Final = 82  # R
PARAMETER_STATUS: Final = 83  # S
FUNCTION_RESULT: Final = 86  # V
COPY_BOTH: Final = 87  # W
READY: Final = 90  # Z
NO_DATA: Final = 110  # n
# The status in ReadyForQuery.
FAILED: Final = 69  # E
IDLE: Final = 73  # I
IN_BLOCK: Final = 84  # T

_TINY: Final = 1024  # a million pieces of one byte would be slow to join
_LENGTH: Final = Struct("!I")
write_length: Final = _LENGTH.pack


def length_at(data: bytes, at: int) -> int:
    """Compiled, this is ten times as quick as `struct`."""
    return data[at] << 24 | data[at + 1] << 16 | data[at + 2] << 8 | data[at + 3]


def part(data: bytes, start: int, stop: int) -> bytes:
    """A slice. Compiled code would copy even the whole."""
    return data if start == 0 and stop >= len(data) else data[start:stop]


class ProtocolError(Exception):
    """The peer sent something that is not the Postgres protocol."""


class Inbox:
    """Bytes received and not yet dealt with. A message that arrives in pieces is joined once."""

    __slots__ = ("buffer", "later", "need", "position", "size")

    def __init__(self) -> None:
        self.buffer = b""
        self.position = 0
        self.later: list[bytes] = []
        self.size = 0
        self.need = 0  # the size at which the next message is worth another look

    def add(self, data: bytes) -> None:
        if not self.size:
            self.buffer = data
        elif self.later and len(self.later[-1]) + len(data) < _TINY:
            self.later[-1] += data
        else:
            self.later.append(data)
        self.size += len(data)

    def gather(self) -> bytes:
        """A buffer that holds everything, from `position` on."""
        if self.later:
            self.buffer = b"".join([self.buffer[self.position :], *self.later])
            self.position = 0
            self.later.clear()
        return self.buffer

    def advance(self, position: int) -> None:
        """Drops the gathered bytes before `position`."""
        self.size = len(self.buffer) - position
        if self.size > 0:
            self.position = position
        else:
            self.buffer = b""
            self.size = self.position = 0

    def put_back(self, data: bytes) -> None:
        self.buffer = data + self.gather()[self.position :]
        self.size = len(self.buffer)
        self.position = self.need = 0

    def take_message(self, limit: int) -> bytes | None:
        """The next message if it is all here, for use off the data path."""
        if self.size < max(HEADER, self.need):
            return None
        buffer, start = self.gather(), self.position
        size = 1 + length_at(buffer, start + 1)
        if not HEADER <= size <= limit:
            raise ProtocolError(f"invalid message length {size - 1}; the limit here is {limit}")
        if size > self.size:
            self.need = size
            return None
        self.need = 0
        self.advance(start + size)
        return buffer[start : start + size]

    def take_all(self) -> bytes:
        rest = self.gather()[self.position :]
        self.advance(len(self.buffer))
        self.need = 0
        return rest


def without_first_message(data: bytes) -> bytes:
    return data[1 + length_at(data, 1) :]


def frame(kind: bytes, body: bytes) -> bytes:
    return kind + write_length(len(body) + 4) + body
