"""Writes to a session's two sockets, and reads neither faster than the other takes it."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable
from typing import Final

from pgdeadline.net.memory import Memory
from pgdeadline.net.outbox import Outbox
from pgdeadline.net.room import Room
from pgdeadline.session.ending import Client
from pgdeadline.session.session import Session

MAX_HELD_INPUT: Final = 256 << 10  # past this, a client whose statements wait is not read
MAX_DRAINED: Final = 32 << 20  # held for a slow client, to free a backend that is out of time
_OWN_DRAINED: Final = 1 << 20  # of that, this much does not count against the process's total
_LARGE_WRITE: Final = 1 << 20
_LARGE_READ: Final = 128 << 10  # uvloop would follow it with up to 31 more in the same turn
_PROBE_EVERY: Final = 0.4
_LINGER: Final = 60.0  # for a slow client to take the last replies of a session that has ended
_RESET_ON_CLOSE: Final = struct.pack("ii", 1, 0)


class Flow:
    def __init__(
        self,
        session: Session,
        memory: Memory,
        client: asyncio.Transport,
        server: asyncio.Transport,
        report: Callable[[Callable[[float], None]], None],
    ) -> None:
        self._session = session
        self._memory = memory
        self._client = client
        self._server = server
        self._report = report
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
        self._watchful = False
        self._probe: asyncio.Handle | None = None
        self._closed = False
        self.lingering: list[asyncio.Transport] = []  # closed, but with bytes still to send

    def needs_attention(self) -> bool:
        """Whether something is paused or claimed, so that each event needs a look."""
        return self._watchful

    def note_read(self, size: int) -> None:
        if size >= _LARGE_READ and not self._resting:
            self._resting = self._watchful = True
            asyncio.get_running_loop().call_soon(self._end_rest)

    def write_to_server(self, out: list[bytes]) -> None:
        if self._server_closing():
            return
        if self._to_server is None and _is_small(out):
            self._server_write(out[0] if len(out) == 1 else b"".join(out))
        else:
            self._to_server = self._queue(self._to_server, self._server, out)

    def write_to_client(self, out: list[bytes]) -> None:
        if self._client_closing():
            return
        if self._to_client is None and _is_small(out):
            self._client_write(out[0] if len(out) == 1 else b"".join(out))
        else:
            self._to_client = self._queue(self._to_client, self._client, out)

    def note_client_full(self, full: bool) -> None:
        self._client_full = full
        if self._to_client is not None:
            self._to_client.note_full(full)
        if not full:
            self._note_drained(0)

    def note_server_full(self, full: bool) -> None:
        self._server_full = full
        if self._to_server is not None:
            self._to_server.note_full(full)

    def note_lost(self, transport: asyncio.Transport) -> bool:
        """Whether it was lingering."""
        if transport not in self.lingering:
            return False
        self.lingering.remove(transport)
        self._release_memory()
        return True

    def follow_large_messages(self) -> None:
        text, reply = self._session.large_text(), self._session.large_reply()
        if self._text_room is None and text is not None:
            self._text_room = Room(self._memory, True, lambda: None, self._wake)
        if self._reply_room is None and reply is not None:
            self._reply_room = Room(self._memory, False, self._client_progress, self._wake)
        if self._text_room is not None:
            self._text_room.follow(text, self._to_server is not None)
            if self._text_room.is_unused():
                self._text_room = None
        if self._reply_room is not None:
            if (
                reply is not None
                and not self._reply_room.may_read()
                and self._session.must_read_server()
            ):
                reply.drop()  # it would wait for the client to take the last one
            self._reply_room.follow(reply, self._to_client is not None)
            if self._reply_room.is_stalled():
                self._client.abort()
            if self._reply_room.is_unused():
                self._reply_room = None

    def has_drained_too_much(self) -> bool:
        session = self._session
        if not (self._client_full and session.must_read_server()):
            return False
        size = self._client.get_write_buffer_size()
        size += 0 if self._to_client is None else self._to_client.size
        return session.client() is not Client.GONE and not self._note_drained(size)

    def apply_backpressure(self) -> None:
        """A side is not read while the other cannot take what it sends."""
        session = self._session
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
            if pause:
                self._probe_later()

    def close(self) -> None:
        self._closed = True
        if self._probe is not None:
            self._probe.cancel()
        for box in (self._to_server, self._to_client):
            if box is not None:
                box.flush()
        self._to_server = None
        self._to_client = None
        for transport in (self._server, self._client):
            if not transport.is_closing():
                if transport.get_write_buffer_size():
                    self.lingering.append(transport)
                    asyncio.get_running_loop().call_later(_LINGER, transport.abort)
                transport.close()
        self._release_memory()
        self._report = _ignore  # this, each outbox and each room would form a cycle

    def _end_rest(self) -> None:
        self._resting = False
        self.apply_backpressure()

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

    def _wake(self) -> None:
        self._report(self._session.tick)

    def _client_progress(self) -> int | None:
        return None if self._to_client is None else self._to_client.written

    def _note_drained(self, size: int) -> bool:
        """Whether that much may be held for this client."""
        shared = max(0, size - _OWN_DRAINED)
        fits = self._memory.note_drained(shared - self._drained)
        self._drained = shared
        return size <= MAX_DRAINED and (fits or not shared)

    def _release_memory(self) -> None:
        """Of each side that has nothing left to send."""
        if self._text_room is not None and self._server not in self.lingering:
            self._text_room.release()
            self._text_room = None
        if self._client not in self.lingering:
            self._note_drained(0)
            if self._reply_room is not None:
                self._reply_room.release()
                self._reply_room = None

    def _probe_later(self) -> None:
        self._probe = asyncio.get_running_loop().call_later(_PROBE_EVERY, self._probe_client)

    def _probe_client(self) -> None:
        if not self._client_full:
            self._report(self._session.probe_client)
        if self._client_paused and not (self._closed or self._client.is_closing()):
            self._probe_later()


def reset(transport: asyncio.Transport) -> None:
    with contextlib.suppress(OSError, AttributeError):
        sock = transport.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
    transport.abort()


def _ignore(event: Callable[[float], None]) -> None:
    pass


def _is_small(parts: list[bytes]) -> bool:
    size = 0
    for part in parts:
        size += len(part)
    return size <= _LARGE_WRITE
