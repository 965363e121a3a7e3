"""Relays in front of Postgres: one that tampers with CancelRequests, and one that is slow."""

import asyncio
import contextlib
import socket
import threading
import time
from collections import deque

import uvloop

from tests.support.postgres import Endpoint
from tests.support.wire import CANCEL_CODE


class Link(Endpoint):
    """`cancels` lists those that came. The first `lose` of them go nowhere, the others arrive
    after `delay` seconds, and with `answer=False` their sockets are left open. No TLS."""

    def __init__(self, postgres, listener=None, delay=0, lose=0, answer=True):
        self.postgres = postgres
        self.cancels = []
        self._delay, self._lose, self._answer = delay, lose, answer
        self._listener = listener or socket.create_server(("127.0.0.1", 0))
        self.host, self.port = self._listener.getsockname()
        self._sockets = [self._listener]
        threading.Thread(target=self._listen, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for sock in self._sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
            sock.close()

    def url(self, *arguments, **options):
        return super().url(*arguments, **options, sslmode="disable")

    def _listen(self):
        with contextlib.suppress(OSError):
            while True:
                near = self._listener.accept()[0]
                near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.append(near)
                threading.Thread(target=self._serve, args=[near], daemon=True).start()

    def _serve(self, near):
        with contextlib.suppress(OSError):
            head = near.recv(8, socket.MSG_WAITALL)
            is_cancel = int.from_bytes(head[4:]) == CANCEL_CODE
            if is_cancel:
                head += near.recv(int.from_bytes(head[:4]) - 8, socket.MSG_WAITALL)
                self.cancels.append(head)
                if len(self.cancels) <= self._lose:
                    if self._answer:
                        near.close()
                    return
                time.sleep(self._delay)
            far = socket.socket(socket.AF_UNIX)
            self._sockets.append(far)
            far.connect(f"{self.postgres.socket_dir}/.s.PGSQL.{self.postgres.port}")
            far.sendall(head)
            if self._answer or not is_cancel:
                threading.Thread(target=_copy, args=[near, far], daemon=True).start()
                _copy(far, near)


class SlowLink(Endpoint):
    """Adds `round_trip` seconds, to connecting as well, and takes `upload` bytes a second from
    each connection. It passes TLS through. With `source`, Postgres sees that loopback address
    and each connection's own port, as over a network; without, it sees the link's, as behind a
    balancer. Set `postgres` to send new connections to another server."""

    def __init__(self, postgres, round_trip=0.0, upload=None, source=None):
        self.postgres, self.source = postgres, source
        self.delay, self.upload = round_trip / 2, upload
        self.ends, self.connections = set(), 0
        self._listener = socket.create_server(("127.0.0.1", 0))
        if upload:  # so that the backlog stays with the sender, as on a real link
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        self.host, self.port = self._listener.getsockname()

    def __enter__(self):
        self._over = threading.Event()
        self._thread = threading.Thread(target=uvloop.run, args=[self._run()], daemon=True)
        self._listener.listen(1024)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._thread.join()

    async def _run(self):
        loop = asyncio.get_running_loop()
        server = await loop.create_server(lambda: _End(self), sock=self._listener, backlog=1024)
        await asyncio.to_thread(self._over.wait)
        server.close()
        for end in list(self.ends):
            end.transport.abort()


class _End(asyncio.Protocol):
    """One socket of a SlowLink. What it reads goes to the other, late."""

    def __init__(self, link, other=None):
        self._link, self._other = link, other
        self._is_near = other is None
        self._loop = asyncio.get_running_loop()
        self._travelling = deque()

    def connection_made(self, transport):
        self.transport = transport
        self._link.ends.add(self)
        if self._is_near:
            self._link.connections += 1
            self._port = transport.get_extra_info("peername")[1]
            self._dialling = self._loop.create_task(self._dial())

    async def _dial(self):
        await asyncio.sleep(2 * self._link.delay)
        postgres = self._link.postgres
        far = socket.socket()
        try:
            far.setblocking(False)
            if self._link.source:
                far.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                far.bind((self._link.source, self._port))
            await self._loop.sock_connect(far, (postgres.host, postgres.port))
            _, self._other = await self._loop.create_connection(
                lambda: _End(self._link, self), sock=far
            )
        except OSError:
            far.close()
            self.transport.abort()
            return
        for _ in self._travelling:
            self._loop.call_later(self._link.delay, self._arrive)

    def data_received(self, data):
        self._send(data)
        if self._is_near and self._link.upload:
            self.transport.pause_reading()
            self._loop.call_later(len(data) / self._link.upload, self.transport.resume_reading)

    def connection_lost(self, exc):
        self._link.ends.discard(self)
        self._send(None)

    def _send(self, data):
        self._travelling.append(data)
        if self._other is not None:
            self._loop.call_later(self._link.delay, self._arrive)

    def _arrive(self):
        data, transport = self._travelling.popleft(), self._other.transport
        if data is None:
            transport.close()
        elif not transport.is_closing():
            transport.write(data)


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
