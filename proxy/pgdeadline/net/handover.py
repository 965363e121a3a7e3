"""Passes listening sockets from a running proxy to the one that replaces it.

The sockets themselves are passed, so no connection in their backlog is lost. For each address, a
proxy also listens on a control socket in Linux's abstract namespace, named after the address. A
process that finds the address in use connects there, gets the sockets, and says when it accepts.

A proxy's `purpose` identifies what it serves, so that an unrelated proxy cannot take its address.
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

_ANYONE: Final = bytes(32)  # a draining proxy sends this as its purpose: any proxy may take over
_ACCEPTING: Final = b"A"  # the successor accepts now, so pause until it exits
_PASSED_ON: Final = b"P"  # the successor has been replaced too, so never accept again
_MAX_SOCKETS: Final = 64
_MAX_SUCCESSORS: Final = 8
_REQUEST_TIMEOUT: Final = 5.0
_ATTEMPTS: Final = 5  # a proxy that is starting or exiting has the address but no control socket
_CREDENTIALS: Final = struct.Struct("3i")

log = logging.getLogger("pgdeadline")


class OtherProxy(OSError):
    """A proxy with another purpose has the address, and is not draining."""


class Port:
    """An address that this process listens on, until a successor takes it."""

    def __init__(
        self,
        listener: Listener,
        control: socket.socket | None,
        purpose: bytes,
        predecessor: socket.socket | None = None,
    ) -> None:
        self.address = listener.address
        self._listener = listener
        self._control = None if control is None else Listener(Address("", 0), [control])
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
                return cls(listener, _open_control_socket(listener.address), digest)
            if offer := await asyncio.to_thread(_request_sockets, address, digest):
                predecessor, control, *sockets = offer
                return cls(Listener(address, sockets), control, digest, predecessor)
            await asyncio.sleep(0.05)
        raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))

    def accept(self, take: Taker) -> None:
        self._take = take
        self._resume()
        self._tell_predecessor(_ACCEPTING)

    def drain(self) -> None:
        """Goes on accepting, for cancels and refusals, only until there is a successor."""
        for link in list(self._successors):  # its message may have arrived with the signal
            if link in self._successors:
                self._read_successor(link)
        self._purpose = _ANYONE
        if self._control is None or any(self._successors.values()):
            self.close()

    def close(self) -> None:
        shared = bool(self._successors) or _is_open(self._predecessor)
        if self._control is not None:
            self._control.close()
        self._listener.close(unlink=not shared)
        for link in list(self._successors):
            self._forget(link)
        if self._predecessor is not None:
            self._predecessor.close()
            self._predecessor = None

    def _resume(self) -> None:
        self._listener.accept(self._take)
        if self._control is not None:
            self._control.accept(self._offer)

    def _tell_predecessor(self, message: bytes) -> None:
        if self._predecessor is not None:
            with contextlib.suppress(OSError):
                self._predecessor.send(message)

    def _offer(self, link: socket.socket) -> bool:
        assert self._control is not None
        link.setblocking(False)
        sockets = self._control.sockets + self._listener.sockets
        with contextlib.suppress(OSError):
            if _is_own_user(link) and len(self._successors) < _MAX_SUCCESSORS:
                socket.send_fds(link, [self._purpose], [sock.fileno() for sock in sockets])
                self._successors[link] = False
                self._loop.add_reader(link.fileno(), self._read_successor, link)
                return True
        link.close()
        return True

    def _read_successor(self, link: socket.socket) -> None:
        assert self._control is not None
        try:
            message = link.recv(1)
        except BlockingIOError:
            return
        except OSError:
            message = b""
        fields = {"fields": {"address": str(self.address)}}
        if message == _ACCEPTING:
            self._successors[link] = True
            self._listener.pause()
            self._control.pause()
            self._tell_predecessor(_PASSED_ON)
            log.info("a newer proxy takes the new connections", extra=fields)
        elif not message and self._forget(link) and not any(self._successors.values()):
            self._resume()
            log.warning("the newer proxy has gone; taking connections again", extra=fields)
        if message == _PASSED_ON or (message == _ACCEPTING and self._purpose == _ANYONE):
            self.close()

    def _forget(self, link: socket.socket) -> bool:
        self._loop.remove_reader(link.fileno())
        link.close()
        return self._successors.pop(link)


def _control_socket_name(address: Address) -> str:
    where = os.path.realpath(str(address)) if address.socket_path else str(address)
    return f"\0pgdeadline-{hashlib.sha256(os.fsencode(where)).hexdigest()}"


def _open_control_socket(address: Address) -> socket.socket | None:
    if sys.platform != "linux":
        return None
    control = socket.socket(socket.AF_UNIX)
    try:
        control.bind(_control_socket_name(address))
        control.listen()
    except OSError:
        control.close()
        return None
    return control


def _request_sockets(address: Address, purpose: bytes) -> list[socket.socket] | None:
    """Returns a link to the proxy that has the address, then its control and listening sockets."""
    with contextlib.ExitStack() as on_failure:
        link = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        link.settimeout(_REQUEST_TIMEOUT)
        try:
            link.connect(_control_socket_name(address))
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
