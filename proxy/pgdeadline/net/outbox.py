"""Writes large output a piece at a time, since a transport would copy or encrypt it all at once."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Final

PIECE: Final = 512 << 10  # for one turn of the event loop


class Outbox:
    """`emptied` is called when the transport has been given the last piece."""

    def __init__(self, transport: asyncio.Transport, emptied: Callable[[], None]) -> None:
        self._transport = transport
        self._emptied = emptied
        self._parts: deque[memoryview] = deque()
        self._full = self._scheduled = False
        self.size = 0
        self.written = 0

    def add(self, parts: list[bytes]) -> None:
        self._parts.extend(map(memoryview, parts))
        self.size += sum(map(len, parts))
        self._schedule()

    def note_full(self, full: bool) -> None:
        self._full = full
        self._schedule()

    def flush(self) -> None:
        """Ahead of a close."""
        self._write(self.size)

    def _schedule(self) -> None:
        if not (self._scheduled or self._full):
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._go_on)

    def _go_on(self) -> None:
        self._scheduled = False
        if self.size and not self._full:
            self._write(PIECE)
            if self.size:
                self._schedule()
            else:
                self._emptied()

    def _write(self, most: int) -> None:
        parts = self._parts
        while parts and most > 0 and not self._transport.is_closing():
            piece = parts.popleft()
            if len(piece) > most:
                parts.appendleft(piece[most:])
                piece = piece[:most]
            most -= len(piece)
            self.size -= len(piece)
            self.written += len(piece)
            # A view in the transport's buffer would keep the whole message alive.
            self._transport.write(bytes(piece) if len(piece) <= PIECE else piece)
        if self._transport.is_closing():
            parts.clear()
            self.size = 0
