"""Frees large tables of prepared names over several turns of the event loop."""

import asyncio
from typing import Final

from pgdeadline.protocol.prepared import Names

FREED_AT_ONCE: Final = 2000  # names: under 1 ms
MAX_WAITING: Final = 1000  # tables. A further one is freed at once


class Discards:
    def __init__(self) -> None:
        self._tables: list[Names] = []

    def size(self) -> int:
        return sum(map(len, self._tables))

    def add(self, names: Names) -> None:
        if len(self._tables) < MAX_WAITING:
            if not self._tables:
                asyncio.get_running_loop().call_soon(self._free_some)
            self._tables.append(names)

    def _free_some(self) -> None:
        names = self._tables[-1]
        for _ in range(min(len(names), FREED_AT_ONCE)):
            names.popitem()
        if not names:
            self._tables.pop()
        if self._tables:
            asyncio.get_running_loop().call_soon(self._free_some)
