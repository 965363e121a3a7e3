"""The work that one process repeats beside its sessions."""

import asyncio
import time
from collections.abc import Callable, Collection
from typing import Final

from pgdeadline.net.beat import until_next
from pgdeadline.net.memory import Memory, return_free_pages
from pgdeadline.net.relay import Relay
from pgdeadline.observe.restraints import log_restraints
from pgdeadline.protect.protector import TICK, Protector
from pgdeadline.session.context import Context

_EVERY: Final = 0.25
_FADE_EVERY: Final = 5.0
_CHECK_EVERY: Final = 3.0  # each connection, for a peer that has been gone for a minute
_CHECKED_AT_ONCE: Final = 200  # about 1 ms
_TRIM_AFTER: Final = 8  # sessions that have ended


class Chores:
    def __init__(
        self, context: Context, relays: Collection[Relay], memory: Memory, wake: Callable[[], None]
    ) -> None:
        self._context = context
        self._relays = relays
        self._memory = memory
        self._wake = wake
        self._timer: asyncio.Handle | None = None
        self._protect_timer: asyncio.Handle | None = None
        self._unchecked: list[Relay] = []
        self._checked_at = self._faded_at = time.monotonic()
        self._ended_since_trim = 0

    def start(self) -> None:
        self._run()
        if self._context.protector is not None:
            self._protect(self._context.protector)

    def stop(self) -> None:
        for timer in (self._timer, self._protect_timer):
            if timer is not None:
                timer.cancel()

    def note_session_end(self) -> None:
        self._ended_since_trim += 1

    def _protect(self, protector: Protector) -> None:
        loop = asyncio.get_running_loop()
        self._protect_timer = loop.call_later(until_next(TICK), self._protect, protector)
        protector.tick(time.monotonic())
        log_restraints(protector.restraints)
        self._wake()

    def _run(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(until_next(_EVERY), self._run)
        context, now = self._context, time.monotonic()
        # Deadlines are in Unix time, which can be stepped; timers run on the monotonic clock.
        context.epoch = time.time() - time.monotonic()
        if not self._unchecked and now - self._checked_at >= _CHECK_EVERY:
            self._unchecked, self._checked_at = list(self._relays), now
        for _ in range(min(len(self._unchecked), _CHECKED_AT_ONCE)):
            self._unchecked.pop().drop_vanished_peers()
        context.bans.forget_past(now)
        if now - self._faded_at >= _FADE_EVERY:
            context.tally.queries.fade(now - self._faded_at)
            self._faded_at = now
        if self._memory.take_released() or self._ended_since_trim >= _TRIM_AFTER:
            self._ended_since_trim = 0
            return_free_pages()
