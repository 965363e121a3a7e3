"""Passes listening sockets from a running proxy to the one that replaces it.

The very same sockets move, so no connection in their backlog is lost. Beside each address, a
proxy listens on a door: a socket in Linux's abstract namespace, named after the address. A
process that finds the address taken knocks there, gets the sockets, and says when it accepts.
"""

import asyncio
import contextlib
import errno
import hashlib
import logging
import os
import socket
import struct
import sys
from typing import Final

from pgdeadline.net.config import Address
from pgdeadline.net.listener import Listener, Taker

_ANYONE: Final = bytes(32)  # offered in place of its purpose by a proxy that is draining
_ACCEPTING: Final = b"A"  # from a successor: stop accepting, for as long as I live
_PASSED_ON: Final = b"P"  # from a successor: I have one of my own, so never accept again
_MAX_SOCKETS: Final = 64
_MAX_SUCCESSORS: Final = 8
_PATIENCE: Final = 5.0
_ATTEMPTS: Final = 5  # a proxy that is just starting or exiting has an address but no door
_CREDENTIALS: Final = struct.Struct("3i")

log = logging.getLogger("pgdeadline")


class OtherProxy(OSError):
    """A proxy with another purpose has the address, and is not draining."""


class Port:
    """An address that this process listens on, until a successor takes it."""

    def __init__(
        self,
        listener: Listener,
        door: socket.socket | None,
        purpose: bytes,
        predecessor: socket.socket | None = None,
    ) -> None:
        self.address = listener.address
        self._listener = listener
        self._door = None if door is None else Listener(Address("", 0), [door])
        self._purpose = purpose
        self._predecessor = predecessor
        self._successors: dict[socket.socket, bool] = {}  # whether each accepts yet
        self._loop = asyncio.get_running_loop()

    @classmethod
    async def open(cls, address: Address, purpose: str) -> "Port":
        """Binds, or gets the sockets of a proxy that drains or has the same `purpose`.

        Raises OSError. Until `accept`, that proxy goes on as before.
        """
        digest = hashlib.sha256(os.fsencode(purpose)).digest()
        for _ in range(_ATTEMPTS):
            try:
                listener = await Listener.bind(address)
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            else:
                return cls(listener, _open_door(listener.address), digest)
            if offer := await asyncio.to_thread(_knock, address, digest):
                predecessor, door, *sockets = offer
                return cls(Listener(address, sockets), door, digest, predecessor)
            await asyncio.sleep(0.05)
        raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))

    def accept(self, take: Taker) -> None:
        self._take = take
        self._resume()
        self._tell_predecessor(_ACCEPTING)

    def drain(self) -> None:
        """Goes on accepting, for cancels and refusals, only until there is a successor."""
        for link in list(self._successors):  # its word may have come together with the signal
            if link in self._successors:
                self._hear(link)
        self._purpose = _ANYONE
        if self._door is None or any(self._successors.values()):
            self.close()

    def close(self) -> None:
        shared = bool(self._successors) or _is_open(self._predecessor)
        if self._door is not None:
            self._door.close()
        self._listener.close(unlink=not shared)
        for link in list(self._successors):
            self._forget(link)
        if self._predecessor is not None:
            self._predecessor.close()
            self._predecessor = None

    def _resume(self) -> None:
        self._listener.accept(self._take)
        if self._door is not None:
            self._door.accept(self._offer)

    def _tell_predecessor(self, word: bytes) -> None:
        if self._predecessor is not None:
            with contextlib.suppress(OSError):
                self._predecessor.send(word)

    def _offer(self, link: socket.socket) -> bool:
        assert self._door is not None
        link.setblocking(False)
        sockets = self._door.sockets + self._listener.sockets
        with contextlib.suppress(OSError):
            if _is_own_user(link) and len(self._successors) < _MAX_SUCCESSORS:
                socket.send_fds(link, [self._purpose], [sock.fileno() for sock in sockets])
                self._successors[link] = False
                self._loop.add_reader(link.fileno(), self._hear, link)
                return True
        link.close()
        return True

    def _hear(self, link: socket.socket) -> None:
        assert self._door is not None
        try:
            word = link.recv(1)
        except BlockingIOError:
            return
        except OSError:
            word = b""
        fields = {"fields": {"address": str(self.address)}}
        if word == _ACCEPTING:
            self._successors[link] = True
            self._listener.pause()
            self._door.pause()
            self._tell_predecessor(_PASSED_ON)
            log.info("a newer proxy takes the new connections", extra=fields)
        elif not word and self._forget(link) and not any(self._successors.values()):
            self._resume()
            log.warning("the newer proxy has gone; taking connections again", extra=fields)
        if word == _PASSED_ON or (word == _ACCEPTING and self._purpose == _ANYONE):
            self.close()

    def _forget(self, link: socket.socket) -> bool:
        self._loop.remove_reader(link.fileno())
        link.close()
        return self._successors.pop(link)


def _door_name(address: Address) -> str:
    where = os.path.realpath(str(address)) if address.socket_path else str(address)
    return f"\0pgdeadline-{hashlib.sha256(os.fsencode(where)).hexdigest()}"


def _open_door(address: Address) -> socket.socket | None:
    if sys.platform != "linux":
        return None
    door = socket.socket(socket.AF_UNIX)
    try:
        door.bind(_door_name(address))
        door.listen()
    except OSError:
        door.close()
        return None
    return door


def _knock(address: Address, purpose: bytes) -> list[socket.socket] | None:
    """The link to the proxy that has the address, its door, and its listening sockets."""
    with contextlib.ExitStack() as on_failure:
        link = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        link.settimeout(_PATIENCE)
        try:
            link.connect(_door_name(address))
            if not _is_own_user(link):
                return None
            theirs, fds, _, _ = socket.recv_fds(link, len(purpose), _MAX_SOCKETS)
        except TimeoutError:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE)) from None
        except OSError:
            return None
        sockets = [on_failure.enter_context(socket.socket(fileno=fd)) for fd in fds]
        if not sockets:
            return None
        if theirs not in (purpose, _ANYONE):
            raise OtherProxy(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
        for sock in sockets:
            sock.set_inheritable(False)
        link.setblocking(False)
        on_failure.pop_all()
        return [link, *sockets]


def _is_own_user(link: socket.socket) -> bool:
    """An abstract socket has no permissions, so both ends check."""
    found = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(found)[1] == os.geteuid())


def _is_open(link: socket.socket | None) -> bool:
    """A predecessor writes nothing after its offer, so anything to read is its close."""
    try:
        if link is not None:
            link.recv(1)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
