"""A server that a test plays step by step."""

import contextlib
import queue
import socket
import struct
import threading

from tests.support.wire import (
    AUTHENTICATION_OK,
    CANCEL_CODE,
    GSSENC_CODE,
    PATIENCE,
    SSL_CODE,
    Peer,
    message,
    ready,
)


class Backend(Peer):
    """The server's end of one session. `startup` is the body of its startup packet."""

    startup = b""

    def welcome(self, pid=4242, key=b"1234"):
        """Asks for no password. With `key=None` there is no BackendKeyData."""
        settings = {"client_encoding": "UTF8", "standard_conforming_strings": "on"}
        reports = b"".join(message("S", f"{k}\0{v}\0".encode()) for k, v in settings.items())
        key_data = b"" if key is None else message("K", struct.pack("!i", pid) + key)
        self.send(AUTHENTICATION_OK + reports + key_data + ready())


class FakeServer:
    """Listens on loopback, declines TLS, and lets the test play the server, step by step:

        client.send(startup(user="app"))
        backend = server.accept()
        backend.welcome()

    A cancel's socket is closed at once, unless `hold_cancels` is set.
    """

    def __init__(self, hold_cancels=False):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.host, self.port = self._listener.getsockname()
        self.hold_cancels = hold_cancels
        self._sessions, self._cancels, self._peers = queue.Queue(), queue.Queue(), []
        threading.Thread(target=self._listen, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for peer in self._peers:
            peer.close()

    def accept(self):
        """The next session that has sent its startup packet."""
        return self._sessions.get(timeout=PATIENCE)

    def next_cancel(self):
        """The process id and key of the next CancelRequest."""
        return self._cancels.get(timeout=PATIENCE)

    def _listen(self):
        with contextlib.suppress(OSError):
            while True:
                peer = Backend(self._listener.accept()[0])
                self._peers.append(peer)
                threading.Thread(target=self._open, args=[peer], daemon=True).start()

    def _open(self, peer):
        with contextlib.suppress(OSError, EOFError, ValueError):  # either end may close meanwhile
            while True:
                body = peer.take(int.from_bytes(peer.take(4)) - 4)
                code = int.from_bytes(body[:4])
                if code not in (SSL_CODE, GSSENC_CODE):
                    break
                peer.send(b"N")
            if code == CANCEL_CODE:
                self._cancels.put((int.from_bytes(body[4:8]), body[8:]))
                if not self.hold_cancels:
                    peer.close()
            else:
                peer.startup = body
                self._sessions.put(peer)
