"""Typed messages, in order, over a socket pair that only a parent and its worker hold."""

import asyncio
import itertools
import pickle
import struct
from collections.abc import Callable, Iterable
from typing import Any, Final, get_args

from pgdeadline.net.workers.messages import Message, Reply
from pgdeadline.observe.snapshot import paced

MAX_UNSENT: Final = 32 << 20  # a peer this far behind is treated as dead
_HEADER: Final = struct.Struct("=IB")  # the size of the fields, and the kind
_KINDS: Final = get_args(Message)
_NUMBERS: Final = {kind: number for number, kind in enumerate(_KINDS)}


class Channel(asyncio.Protocol):
    """`receive` is called straight from the read, with no task between."""

    _transport: asyncio.Transport

    def __init__(self, receive: Callable[[Message], None]) -> None:
        self.closed = asyncio.Event()
        self._receive = receive
        self._unread = bytearray()
        self._call_ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._has_room = asyncio.Event()
        self._has_room.set()

    def send(self, message: Message) -> None:
        """Never waits. Does nothing once the peer has gone."""
        if self._transport.is_closing():
            return
        fields = pickle.dumps(tuple(message))
        self._transport.write(_HEADER.pack(len(fields), _NUMBERS[type(message)]) + fields)
        if self._transport.get_write_buffer_size() > MAX_UNSENT:
            self.close()

    async def send_all(self, messages: Iterable[Message]) -> None:
        """For bulk: goes at the peer's pace, so other messages never queue behind much of it."""
        async for message in paced(messages):
            await self._has_room.wait()
            self.send(message)

    def new_call_id(self) -> int:
        return next(self._call_ids)

    async def ask(self, call_id: int, message: Message) -> Any:
        """The value of the Reply. Raises ConnectionError."""
        if self.closed.is_set():
            raise ConnectionError
        reply = self._waiting[call_id] = asyncio.get_running_loop().create_future()
        try:
            self.send(message)
            return await reply
        finally:
            del self._waiting[call_id]

    def stop_receiving(self) -> None:
        self._transport.pause_reading()

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _HEADER.size:
            size, number = _HEADER.unpack_from(unread)
            end = _HEADER.size + size
            if len(unread) < end:
                return
            message = _KINDS[number]._make(pickle.loads(unread[_HEADER.size : end]))
            del unread[:end]
            if type(message) is not Reply:
                self._receive(message)
            elif (reply := self._waiting.get(message.call_id)) and not reply.done():
                reply.set_result(message.value)

    def pause_writing(self) -> None:
        self._has_room.clear()

    def resume_writing(self) -> None:
        self._has_room.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        self._has_room.set()
        for reply in self._waiting.values():
            if not reply.done():
                reply.set_exception(ConnectionError())
