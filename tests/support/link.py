"""A relay in front of Postgres that can delay, lose or sit on CancelRequests."""

import contextlib
import socket
import threading
import time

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


def _copy(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(1 << 16):
            target.sendall(data)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_RDWR)
