"""Messages that must be held whole, and are too large to join, copy or search in one go."""

from abc import ABC, abstractmethod
from io import BytesIO
from typing import Final

from pgdeadline.wire.framing import HEADER, PARSE, frame, part

TEXT_START: Final = 8 << 10  # what a request keeps of its text
_FIELD_START: Final = 4 << 10
_MAX_FIELDS: Final = 32  # Postgres has 18


class Large(ABC):
    """The caller finds room for `size` bytes before it reads on, or else calls `drop`."""

    def __init__(self, size: int) -> None:
        self.size: Final = size
        self.received = 0
        self.dropped = False

    def is_complete(self) -> bool:
        return self.received == self.size

    def add(self, data: bytes) -> bytes:
        """Returns what lies past the end of the message."""
        count = min(len(data), self.size - self.received)
        self._keep(part(data, 0, count))
        self.received += count
        return data[count:]

    def drop(self) -> None:
        self.dropped = True

    @abstractmethod
    def _keep(self, piece: bytes) -> None:
        """Takes the next piece, which `received` does not count yet."""


class LargeText(Large):
    """A Query or Parse. There is only ever one copy of it."""

    def __init__(self, size: int) -> None:
        super().__init__(size)
        self.head = b""  # enough for the name of a Parse
        self._buffer = BytesIO()  # which grows in place, and gives its bytes without a copy
        self._start = self._end = -1  # of the text

    def data(self) -> bytes:
        return self._buffer.getvalue()

    def text_size(self) -> int:
        start, end = self.bounds()
        return end - start

    def text_start(self) -> bytes:
        start, end = self.bounds()
        return self.data()[start : min(end, start + TEXT_START)]

    def drop(self) -> None:
        super().drop()
        self._buffer = BytesIO()

    def bounds(self) -> tuple[int, int]:
        """Of the text. A string without a NUL ends where the message does."""
        return (
            self.size if self._start < 0 else self._start,
            self.size if self._end < 0 else self._end,
        )

    def _keep(self, piece: bytes) -> None:
        if len(self.head) < 128:
            self.head += piece[:128]
        if self.dropped:
            return
        self._buffer.write(piece)
        if self._start < 0 and self.head[0] != PARSE:
            self._start = HEADER
        if self._start < 0:
            name_end = self._find_nul(piece, HEADER)
            self._start = -1 if name_end < 0 else name_end + 1
        if self._start >= 0 and self._end < 0:
            self._end = self._find_nul(piece, self._start)

    def _find_nul(self, piece: bytes, start: int) -> int:
        at = piece.find(0, max(0, start - self.received))
        return -1 if at < 0 else self.received + at


class LargeReport(Large):
    """An error or notice, which can quote a whole statement. It stays in its pieces."""

    def __init__(self, kind: bytes, size: int) -> None:
        super().__init__(size)
        self.pieces: list[bytes] = []
        self._kind = kind
        self._fields = [b""]

    def shortened(self) -> bytes:
        """The same message with only the start of each field."""
        return frame(self._kind, b"".join([each + b"\0" for each in self._fields if each]) + b"\0")

    def hand_over(self) -> None:
        """Its pieces are on their way out, and each can be freed as it is written."""
        self.pieces = []

    def drop(self) -> None:
        super().drop()
        self.pieces = []

    def _keep(self, piece: bytes) -> None:
        if not self.dropped:
            self.pieces.append(piece)
        fields, at = self._fields, max(0, HEADER - self.received)
        while len(fields) <= _MAX_FIELDS:
            end = piece.find(0, at)
            room = _FIELD_START - len(fields[-1])
            if room > 0:
                fields[-1] += piece[at : min(at + room, len(piece) if end < 0 else end)]
                if len(fields[-1]) == _FIELD_START:
                    fields[-1] = _cut(fields[-1])
            if end < 0:
                return
            fields.append(b"")
            at = end + 1


def _cut(field: bytes) -> bytes:
    """Of the same length, and ends between two characters in any encoding."""
    end = len(field) - 3
    while end > 1 and field[end - 1] >= 0x80:
        end -= 1
    return field[:end].ljust(len(field), b".")
