"""Sends CancelRequests, each on a connection of its own."""

import asyncio
from collections.abc import Callable
from enum import Enum, auto
from typing import Final

from pgdeadline.net.upstream import Connector, Destination, UpstreamError
from pgdeadline.session.tally import Tally
from pgdeadline.wire import messages

# Each cancel makes Postgres fork, so many disconnects at once must not send them all together.
MAX_IN_FLIGHT: Final = 16
# Pauses before each cancel after a reset. Postgres ignores one that arrives before the statement.
_AFTER_RESET: Final = (0.0, 0.05, 0.25)
_MAX_ANSWER_WAIT: Final = 10.0


class Handled(Enum):
    """The proxy still held the statement. Forwarding the cancel could only hit a later one."""

    HERE = auto()


Target = Destination | Handled | None  # of a client's cancel; None if no session has its key


class _UntilClosed(asyncio.Protocol):
    def __init__(self) -> None:
        self.closed = asyncio.Event()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()


class Canceller:
    def __init__(self, connector: Connector, connect_timeout: float, tally: Tally) -> None:
        self._connector = connector
        self._connect_timeout = connect_timeout
        self._tally = tally
        self._in_flight = asyncio.Semaphore(MAX_IN_FLIGHT)

    async def cancel(
        self,
        destination: Destination,
        key: bytes,
        wanted: Callable[[], bool],
        confirm_send: Callable[[], bool],
    ) -> bool:
        """Sends the proxy's own cancel. False if it went unanswered, and so may still take effect.

        `wanted` is asked before connecting, and `confirm_send` just before the packet is written.
        """
        async with self._in_flight:
            if not wanted():
                return True

            def counted() -> bool:
                sending = confirm_send()
                self._tally.cancels_sent += sending
                return sending

            answered = await self._send(destination, messages.CancelRequest.build(key=key), counted)
            self._tally.cancels_failed += not answered
            return answered is not False

    async def after_reset(self, destination: Destination, key: bytes) -> None:
        """Stops a backend whose connection we have dropped, and so cannot watch."""
        for delay in _AFTER_RESET:
            await asyncio.sleep(delay)
            if not await self.cancel(destination, key, lambda: True, lambda: True):
                return

    async def forward(self, destination: Destination | None, packet: bytes) -> None:
        """Forwards a client's own cancel, which MAX_IN_FLIGHT does not delay."""
        await self._send(destination, packet, lambda: True)

    async def _send(
        self, destination: Destination | None, packet: bytes, confirm_send: Callable[[], bool]
    ) -> bool | None:
        """True if the server closed the socket, as it does after acting. None if unreachable."""
        protocol = _UntilClosed()
        try:
            async with asyncio.timeout(min(self._connect_timeout, _MAX_ANSWER_WAIT)):
                if destination is None:
                    transport, _ = await self._connector.connect(lambda: protocol)
                else:
                    transport = await self._connector.reconnect(destination, lambda: protocol)
        except (UpstreamError, TimeoutError):
            return None
        try:
            if not transport.is_closing() and confirm_send():
                transport.write(packet)
                async with asyncio.timeout(_MAX_ANSWER_WAIT):
                    await protocol.closed.wait()
        except TimeoutError:
            return False
        finally:
            transport.abort()
        return True
