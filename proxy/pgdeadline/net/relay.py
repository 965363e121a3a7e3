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
from pgdeadline.net.memory import Memory
from pgdeadline.net.outbox import Outbox
from pgdeadline.net.room import Room
from pgdeadline.net.upstream import Destination
from pgdeadline.observe.incidents import log_entries
from pgdeadline.observe.tracing import SessionTrace, trace_session
from pgdeadline.session.ending import Client, End
from pgdeadline.session.session import Session

MAX_HELD_INPUT: Final = 256 << 10  # past this, a client whose statements wait is not read
MAX_DRAINED: Final = 32 << 20  # held for a slow client, to free a backend that is out of time
_OWN_DRAINED: Final = 1 << 20  # of that, this much does not count against the process's total
_LARGE_WRITE: Final = 1 << 20
_LARGE_READ: Final = 128 << 10  # uvloop would follow it with up to 31 more in the same turn
_UPLOAD_STEP: Final = 1024  # less is SQL of ours, which even a frozen backend's kernel takes
_PROBE_EVERY: Final = 0.4
_LINGER: Final = 60.0  # for a slow client to take the last replies of a session that has ended
_RESET_ON_CLOSE: Final = struct.pack("ii", 1, 0)

log = logging.getLogger("pgdeadline")


class Host(Protocol):
    """What a relay needs of the proxy that it belongs to."""

    canceller: Canceller
    memory: Memory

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
        self._resting = False  # neither side is read until the next turn of the loop
        # Only a session that has met a large message has these.
        self._to_client: Outbox | None = None
        self._to_server: Outbox | None = None
        self._text_room: Room | None = None
        self._reply_room: Room | None = None
        self._drained = 0
        self._watchful = False  # something is paused or claimed, so each event needs a look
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
            if len(data) >= _LARGE_READ:
                self._rest()
            self._act()
        except Exception:
            self._crash()

    def server_data(self, data: bytes) -> None:
        try:
            if self._trace is not None:
                self._trace.from_server(data)
            self.session.server_data(data, monotonic())
            if len(data) >= _LARGE_READ:
                self._rest()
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
        self._note_client_full(False)
        self.report(self.session.client_closed)
        self._apply_backpressure()

    def pause_writing(self) -> None:
        self._note_client_full(True)
        self._apply_backpressure()

    def resume_writing(self) -> None:
        self._note_client_full(False)
        self._apply_backpressure()

    def server_full(self, full: bool) -> None:
        self._server_full = full
        if self._to_server is not None:
            self._to_server.note_full(full)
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
            self._release_memory()
            self._host.ended(self)

    def _note_client_full(self, full: bool) -> None:
        self._client_full = full
        if self._to_client is not None:
            self._to_client.note_full(full)
        if not full:
            self._note_drained(0)

    def _rest(self) -> None:
        if not self._resting:
            self._resting = self._watchful = True
            self._loop.call_soon(self._end_rest)

    def _end_rest(self) -> None:
        self._resting = False
        self._apply_backpressure()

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
                if self._to_server is None and _is_small(out):
                    self._server_write(out[0] if len(out) == 1 else b"".join(out))
                else:
                    self._to_server = self._queue(self._to_server, self._server, out)
        out = session.take_for_client()
        if out is not None:
            if self._trace is not None:
                self._trace.to_client(out)
            self._write_to_client(out)
        if self._watchful or session.needs_attention():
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

    def _write_to_client(self, out: list[bytes]) -> None:
        if self._client_closing():
            return
        if self._to_client is None and _is_small(out):
            self._client_write(out[0] if len(out) == 1 else b"".join(out))
        else:
            self._to_client = self._queue(self._to_client, self._client, out)

    def _queue(self, box: Outbox | None, to: asyncio.Transport, out: list[bytes]) -> Outbox:
        box = box or Outbox(to, self._emptied)
        box.note_full(self._client_full if to is self._client else self._server_full)
        box.add(out)
        self._watchful = True
        return box

    def _emptied(self) -> None:
        if self._to_client is not None and not self._to_client.size:
            self._to_client = None
        if self._to_server is not None and not self._to_server.size:
            self._to_server = None
        self._wake()

    def _follow_large_messages(self) -> None:
        text, reply = self.session.large_text(), self.session.large_reply()
        if self._text_room is None and text is not None:
            self._text_room = Room(self._host.memory, True, lambda: None, self._wake)
        if self._reply_room is None and reply is not None:
            self._reply_room = Room(self._host.memory, False, self._client_progress, self._wake)
        if self._text_room is not None:
            self._text_room.follow(text, self._to_server is not None)
            if self._text_room.is_unused():
                self._text_room = None
        if self._reply_room is not None:
            self._reply_room.follow(reply, self._to_client is not None)
            if self._reply_room.is_stalled():
                self._client.abort()
            if self._reply_room.is_unused():
                self._reply_room = None

    def _client_progress(self) -> int | None:
        return None if self._to_client is None else self._to_client.written

    def _note_drained(self, size: int) -> bool:
        """Whether that much may be held for this client."""
        shared = max(0, size - _OWN_DRAINED)
        fits = self._host.memory.note_drained(shared - self._drained)
        self._drained = shared
        return size <= MAX_DRAINED and (fits or not shared)

    def _has_drained_too_much(self) -> bool:
        session = self.session
        if not (self._client_full and session.must_read_server()):
            return False
        size = self._client.get_write_buffer_size()
        size += 0 if self._to_client is None else self._to_client.size
        return session.client() is not Client.GONE and not self._note_drained(size)

    def _release_memory(self) -> None:
        """Of each side that has nothing left to send."""
        if self._text_room is not None and self._server not in self.lingering:
            self._text_room.release()
        if self._client not in self.lingering:
            self._note_drained(0)
            if self._reply_room is not None:
                self._reply_room.release()

    def _attend(self) -> None:
        session = self.session
        self._look_at_server()
        self._follow_large_messages()
        if self._has_drained_too_much():
            session.give_up(monotonic())
            self._client.abort()
        if self._trace is not None:
            self._trace.note_hold(session.hold_reason())
        log_entries(session.take_log())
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
        client_slow = self._client_full or self._to_client is not None
        pause = (
            self._resting
            or session.is_behind_server()
            or (client_slow and not session.must_read_server())
            or (self._reply_room is not None and not self._reply_room.may_read())
        )
        self._watchful = pause or client_slow or (self._text_room or self._reply_room) is not None
        if pause != self._server_paused and not self._server.is_closing():
            self._server_paused = pause
            (self._server.pause_reading if pause else self._server.resume_reading)()
        pause = (
            self._resting
            or self._server_full
            or self._to_server is not None
            or (self._text_room is not None and not self._text_room.may_read())
            or (session.is_holding() and session.backlog() > MAX_HELD_INPUT)
            or (client_slow and not session.is_active())  # our own answers pile up too
        )
        self._watchful = self._watchful or pause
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
        for box in (self._to_server, self._to_client):
            if box is not None:
                box.flush()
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
        self.session.forget_input()
        self._release_memory()
        self._host.ended(self)

    def _crash(self) -> None:
        log.exception("internal error; closing this connection only")
        session = self.session
        session.crash(monotonic())
        final_replies = session.take_for_client()
        if final_replies is not None:
            self._write_to_client(final_replies)
        self._close(session.end() or End.RESET)
        self._host.notify_decided()


def _is_small(parts: list[bytes]) -> bool:
    size = 0
    for part in parts:
        size += len(part)
    return size <= _LARGE_WRITE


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
