"""Listening sockets that give each new connection to a callback, and can stop without closing."""

import asyncio
import contextlib
import errno
import os
import socket
import stat
from collections.abc import Callable
from typing import Final

from pgdeadline.net.config import Address

_BACKLOG: Final = 4096
_RETRY_AFTER: Final = 0.01

# False if it cannot take the connection yet. Later ones wait in the kernel's backlog.
Taker = Callable[[socket.socket], bool]


class Listener:
    def __init__(self, address: Address, sockets: list[socket.socket]) -> None:
        self.address = address
        self.sockets = sockets
        self._loop = asyncio.get_running_loop()
        self._take: Taker | None = None

    @classmethod
    async def bind(cls, address: Address) -> "Listener":
        """Raises OSError."""
        if path := address.socket_path:
            return cls(address, [_bind_file(path)])
        found = await asyncio.get_running_loop().getaddrinfo(
            address.host, address.port, type=socket.SOCK_STREAM
        )
        port, sockets = address.port, []
        with contextlib.ExitStack() as on_failure:
            for family, where in dict.fromkeys((entry[0], entry[4]) for entry in found):
                try:
                    sock = socket.create_server(
                        (where[0], port, *where[2:]), family=family, backlog=_BACKLOG
                    )
                except OSError as error:
                    # `localhost` names ::1 even where IPv6 is switched off.
                    if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                        raise
                    failure = error
                else:
                    sockets.append(on_failure.enter_context(sock))
                    port = sock.getsockname()[1]  # port 0 would give each address its own
            if not sockets:
                raise failure
            on_failure.pop_all()
        return cls(Address(address.host, port), sockets)

    def accept(self, take: Taker) -> None:
        self._take = take
        for sock in self.sockets:
            sock.setblocking(False)
            self._loop.add_reader(sock.fileno(), self._readable, sock, take)

    def pause(self) -> None:
        self._take = None
        self._stop_reading()

    def close(self, unlink: bool = True) -> None:
        self.pause()
        if unlink and self.sockets and (path := self.address.socket_path):
            with contextlib.suppress(OSError):
                os.unlink(path)
        while self.sockets:
            self.sockets.pop().close()

    def _stop_reading(self) -> None:
        for sock in self.sockets:
            self._loop.remove_reader(sock.fileno())

    def _readable(self, sock: socket.socket, take: Taker) -> None:
        try:
            client, _ = sock.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors or memory
            client = None
        if client is None or not take(client):
            self._stop_reading()
            self._loop.call_later(_RETRY_AFTER, self._retry, client, take)

    def _retry(self, client: socket.socket | None, take: Taker) -> None:
        if client is not None and not take(client):
            self._loop.call_later(_RETRY_AFTER, self._retry, client, take)
        elif self._take is not None:
            self.accept(self._take)


def _bind_file(path: str) -> socket.socket:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        if probe.connect_ex(path) == errno.ECONNREFUSED and _is_socket(path):
            os.unlink(path)  # left by a process that was killed
    with contextlib.ExitStack() as on_failure:
        sock = on_failure.enter_context(socket.socket(socket.AF_UNIX))
        sock.bind(path)
        os.chmod(path, 0o777)  # as Postgres does: the folder decides who may connect
        sock.listen(_BACKLOG)
        on_failure.pop_all()
    return sock


def _is_socket(path: str) -> bool:
    return stat.S_ISSOCK(os.stat(path).st_mode)
