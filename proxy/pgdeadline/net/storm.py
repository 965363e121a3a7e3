"""Gathers the cancels that queue for one login, so that a single SELECT can send them all.

session/bulk_cancel.py has that SELECT. Each cancel keeps its place in the queue for a
CancelRequest, and goes whichever way is open first.
"""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Final

from pgdeadline.net.cancel_queue import Turn
from pgdeadline.net.config import Address
from pgdeadline.session.bulk_cancel import Victim

STORM: Final = 32  # fewer than this are soon through the queue
MAX_AT_ONCE: Final = 2000  # their SELECT takes about a second

Login = tuple[Address, int, str]  # the address, `Session.server` and the user


@dataclass(slots=True, eq=False)
class Waiting:
    login: Login
    victim: Victim
    confirm_send: Callable[[], bool]
    turn: asyncio.Future[Turn] = field(default_factory=asyncio.Future)
    signalled: asyncio.Future[bool | None] = field(default_factory=asyncio.Future)  # None: unknown


class Storms:
    def __init__(self) -> None:
        self._waiting: dict[Login, dict[Waiting, None]] = {}  # oldest first

    @contextmanager
    def joined_by(self, waiting: Waiting | None) -> Iterator[None]:
        if waiting is not None:
            self._waiting.setdefault(waiting.login, {})[waiting] = None
        try:
            yield
        finally:
            if waiting is not None:
                self._discard(waiting)

    def is_on(self, login: Login) -> bool:
        return len(self._waiting.get(login, ())) >= STORM

    def take(self, login: Login) -> list[Waiting]:
        """Those that are still wanted. They count as sent, so the caller has to `settle` them."""
        taken = []
        for waiting in list(islice(self._waiting.get(login, ()), MAX_AT_ONCE)):
            self._discard(waiting)
            if waiting.turn.done():
                continue
            sending = waiting.confirm_send()
            waiting.turn.set_result(Turn.IN_BULK if sending else Turn.WITHDRAWN)
            if sending:
                taken.append(waiting)
        return taken

    def _discard(self, waiting: Waiting) -> None:
        others = self._waiting.get(waiting.login, {})
        others.pop(waiting, None)
        if not others:
            self._waiting.pop(waiting.login, None)


def settle(taken: list[Waiting], signalled: list[int] | None) -> None:
    pids = set(signalled or ())
    for waiting in taken:
        if not waiting.signalled.done():
            waiting.signalled.set_result(None if signalled is None else waiting.victim[0] in pids)
