"""Runs one session between its two sockets: no task and no await on the data path."""

import asyncio
import contextlib
import logging
import socket
import struct
from collections.abc import Callable, Coroutine
from math import inf
from time import monotonic
from typing import Final, Protocol, cast

from pgdeadline.net.cancel import Canceller, Outcome
from pgdeadline.net.liveness import bytes_taken, has_unread_data, has_vanished
from pgdeadline.net.upstream import Destination
from pgdeadline.observe.incidents import log_entry
from pgdeadline.observe.tracing import SessionTrace, trace_session
from pgdeadline.session.ending import Client, End
from pgdeadline.session.session import Session

MAX_HELD_INPUT: Final = 256 << 10  # past this, a client whose statements wait is not read
MAX_DRAINED: Final = 32 << 20  # held for a slow client, to free a backend that is out of time
_WORTH_A_WRITE: Final = 64 << 10
_UPLOAD_STEP: Final = 1024  # less is SQL of ours, which even a frozen backend's kernel takes
_PROBE_EVERY: Final = 0.4
_LINGER: Final = 60.0  # for a slow client to take the last replies of a session that has ended
_RESET_ON_CLOSE: Final = struct.pack("ii", 1, 0)

log = logging.getLogger("pgdeadline")


class Host(Protocol):
    """What a relay needs of the proxy that it belongs to."""

    canceller: Canceller

    def spawn(self, work: Coroutine[None, None, None]) -> None: ...

    def ended(self, relay: "Relay") -> None: ...

    def notify_decided(self) -> None: ...


class Relay:
    """Also the protocol of the client's socket. It has no base class, so that it compiles well."""

    def __init__(
        self,
        host: Host,
        session: Session,
        destination: Destination,
        client: asyncio.Transport,
        server: asyncio.Transport,
    ) -> None:
        self.session = session
        self.destination = destination
        self.mark_commit: Callable[[bool], None] | None = None
        self._trace: SessionTrace | None = trace_session(session.backend_pid())
        self._host = host
        self._loop = asyncio.get_running_loop()
        self._client = client
        self._server = server
        # Looked up once, not for each query.
        self._client_write: Callable[[bytes], None] = client.write
        self._server_write: Callable[[bytes], None] = server.write
        self._client_closing: Callable[[], bool] = client.is_closing
        self._server_closing: Callable[[], bool] = server.is_closing
        self._client_full = self._server_full = False  # its write buffer is over the limit
        self._client_paused = self._server_paused = False
        self.lingering: set[asyncio.Transport] = set()  # closed, but with bytes still to send
        self._cancelling = False
        self._taken = 0  # by the server, at the last look
        self._closed = False
        self._armed = inf
        self._timer: asyncio.Handle | None = None
        self._probe: asyncio.Handle | None = None
        session.on_slot_decided(self._wake)
        client.set_protocol(cast(asyncio.Protocol, self))
        server.set_protocol(cast(asyncio.Protocol, _ServerProtocol(self)))

    def data_received(self, data: bytes) -> None:
        try:
            if self._trace is not None:
                self._trace.from_client(data)
            self.session.client_data(data, monotonic())
            self._act()
        except Exception:
            self._crash()

    def server_data(self, data: bytes) -> None:
        try:
            if self._trace is not None:
                self._trace.from_server(data)
            self.session.server_data(data, monotonic())
            self._act()
        except Exception:
            self._crash()

    def report(self, event: Callable[[float], None]) -> None:
        """Calls a session's handler for an event other than data, and acts on the result."""
        if self._closed:
            return
        try:
            self._look_at_server()
            event(monotonic())
            self._act()
        except Exception:
            self._crash()

    def eof_received(self) -> bool:
        self.report(self.session.client_closed)
        # It may still be reading the replies to what it sent ahead of a Terminate.
        return self._client.get_extra_info("ssl_object") is None

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost(self._client)
        self._client_full = False
        self.report(self.session.client_closed)
        self._apply_backpressure()

    def pause_writing(self) -> None:
        self._client_full = True
        self._apply_backpressure()

    def resume_writing(self) -> None:
        self._client_full = False
        self._apply_backpressure()

    def server_full(self, full: bool) -> None:
        self._server_full = full
        self._apply_backpressure()

    def server_lost(self) -> None:
        self._lost(self._server)
        self.report(self.session.server_closed)

    def drop_vanished_peers(self) -> None:
        for transport in (self._client, self._server):
            if not transport.is_closing() and has_vanished(transport.get_extra_info("socket")):
                _reset(transport)

    def _lost(self, transport: asyncio.Transport) -> None:
        if transport in self.lingering:
            self.lingering.remove(transport)
            self._host.ended(self)

    def _act(self) -> None:
        session = self.session
        if self._closed:
            return
        out = session.take_for_server()
        if out is not None:
            if self.mark_commit is not None:
                self.mark_commit(session.may_be_committing())
            if self._trace is not None:
                self._trace.to_server(out)
            if not self._server_closing():
                _write(self._server_write, out)
        out = session.take_for_client()
        if out is not None:
            if self._trace is not None:
                self._trace.to_client(out)
            if not self._client_closing():
                _write(self._client_write, out)
        if session.needs_attention() or self._client_full or self._client_paused:
            self._attend()
        wake_at = session.wake_at()
        if wake_at < self._armed:
            self._arm(wake_at)

    def _look_at_server(self) -> None:
        """Finds the signs of life that no event reports, or that a busy loop has yet to."""
        session = self.session
        if not session.follows_server() or self._server_closing():
            return
        before, self._taken = self._taken, bytes_taken(self._server)
        if self._taken - before >= _UPLOAD_STEP:
            session.server_took_data(monotonic())
        if has_unread_data(self._server):
            session.server_has_data(monotonic())

    def _attend(self) -> None:
        session = self.session
        self._look_at_server()
        overflow = self._client_full and self._client.get_write_buffer_size() > MAX_DRAINED
        if overflow and session.must_read_server() and session.client() is not Client.GONE:
            session.give_up(monotonic())
            self._client.abort()
        if self._trace is not None:
            self._trace.note_hold(session.hold_reason())
        for entry in session.take_log():
            log_entry(entry)
        end = session.end()
        if end is not None:
            self._close(end)
        elif session.wants_cancel() and not self._cancelling:
            self._cancelling = True
            self._host.spawn(self._cancel())
        self._apply_backpressure()
        self._host.notify_decided()  # at once, so that Postgres is never left idle

    def _apply_backpressure(self) -> None:
        """Backpressure: a side is not read while the other cannot take what it sends."""
        session = self.session
        if self._closed:
            return
        pause = self._client_full and not session.must_read_server()
        if pause != self._server_paused and not self._server.is_closing():
            self._server_paused = pause
            (self._server.pause_reading if pause else self._server.resume_reading)()
        pause = (
            self._server_full
            or (session.is_holding() and session.backlog() > MAX_HELD_INPUT)
            or (self._client_full and not session.is_active())  # our own answers pile up too
        )
        if pause != self._client_paused and not self._client.is_closing():
            self._client_paused = pause
            (self._client.pause_reading if pause else self._client.resume_reading)()
            if self._probe is not None:
                self._probe.cancel()
            self._probe = self._loop.call_later(_PROBE_EVERY, self._probe_client) if pause else None

    def _probe_client(self) -> None:
        if not self._client_full:
            self.report(self.session.probe_client)
        if not (self._closed or self._client.is_closing()):
            self._probe = self._loop.call_later(_PROBE_EVERY, self._probe_client)

    def _arm(self, at: float) -> None:
        """The one timer is reset only to fire earlier, so most statements never touch it."""
        if self._timer is not None:
            self._timer.cancel()
        self._armed = at
        delay = at - monotonic()
        # uvloop rounds to milliseconds, and would spin on a shorter delay.
        self._timer = self._loop.call_later(max(delay, 0.001) if delay > 0 else 0, self._tick)

    def _wake(self) -> None:
        self.report(self.session.tick)

    def _tick(self) -> None:
        self._armed, self._timer = inf, None
        self.report(self.session.tick)

    async def _cancel(self) -> None:
        session = self.session
        outcome = await self._host.canceller.cancel(
            self.destination,
            session.key(),
            session.tenant(),
            session.has_cancelled(),
            session.wants_cancel,
            self._cancel_leaves,
        )
        self._cancelling = False
        if outcome is Outcome.UNANSWERED:
            self.report(session.give_up)
        elif outcome is Outcome.UNREACHABLE:
            self.report(session.cancel_failed)
        else:
            self.report(session.cancel_ended)

    def _cancel_leaves(self) -> bool:
        leaves = self.session.cancel_leaves(monotonic())
        wake_at = self.session.wake_at()  # the wait for the server begins, and needs its timer
        if wake_at < self._armed:
            self._arm(wake_at)
        return leaves

    def _close(self, end: End) -> None:
        if self._closed:
            return
        self._closed, self._armed = True, -inf
        for handle in (self._timer, self._probe):
            if handle is not None:
                handle.cancel()
        if end is not End.CLOSE:
            _reset(self._server)
        for transport in (self._server, self._client):
            if not transport.is_closing():
                if transport.get_write_buffer_size():
                    self.lingering.add(transport)
                    self._loop.call_later(_LINGER, transport.abort)
                transport.close()
        if end is End.RESET_AND_CANCEL and self.session.key():
            key, tenant = self.session.key(), self.session.tenant()
            self._host.spawn(self._host.canceller.after_reset(self.destination, key, tenant))
        self.session.on_slot_decided(None)
        self._host.ended(self)

    def _crash(self) -> None:
        log.exception("internal error; closing this connection only")
        session = self.session
        session.crash(monotonic())
        final_replies = session.take_for_client()
        if final_replies is not None and not self._client.is_closing():
            _write(self._client_write, final_replies)
        self._close(session.end() or End.RESET)
        self._host.notify_decided()


def _write(write: Callable[[bytes], None], parts: list[bytes]) -> None:
    """Joins the parts into one write, except large ones, which would be costly to copy."""
    if len(parts) == 1:
        write(parts[0])
        return
    first = 0
    for at in range(len(parts)):
        if len(parts[at]) > _WORTH_A_WRITE:
            write(b"".join(parts[first:at]))
            write(parts[at])
            first = at + 1
    write(b"".join(parts[first:] if first else parts))


def _reset(transport: asyncio.Transport) -> None:
    with contextlib.suppress(OSError, AttributeError):
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    transport.abort()


class _ServerProtocol:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self.data_received = relay.server_data

    def eof_received(self) -> bool:
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self._relay.server_lost()

    def pause_writing(self) -> None:
        self._relay.server_full(True)

    def resume_writing(self) -> None:
        self._relay.server_full(False)
