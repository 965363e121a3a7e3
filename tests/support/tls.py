"""A certificate for the proxy, and the raw client over TLS."""

import ssl

import trustme

from tests.support.wire import PATIENCE, SSL_REQUEST, Client


class Pair:
    """A certificate and key in `folder`, from an authority of their own."""

    def __init__(self, folder):
        self.cert, self.key, self.ca = (folder / name for name in ("tls.crt", "tls.key", "ca.crt"))
        authority = trustme.CA()
        issued = authority.issue_cert("localhost", "127.0.0.1", "::1")
        authority.cert_pem.write_to_path(self.ca)
        issued.cert_chain_pems[0].write_to_path(self.cert)
        issued.private_key_pem.write_to_path(self.key)
        self.flags = ("--tls-cert", self.cert, "--tls-key", self.key)


class _Socket(ssl.SSLSocket):
    def send(self, data):
        try:
            return super().send(data)
        except ssl.SSLWantWriteError:
            return 0


class TlsClient(Client):
    """Has shaken hands. `close` and `reset` send no close_notify, as when a process dies."""

    def __init__(self, server, direct=False, alpn=("postgresql",)):
        super().__init__(server.host, server.port)
        if not direct:
            self.send(SSL_REQUEST)
            assert self.take(1) == b"S"
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        context.sslsocket_class = _Socket
        if alpn:
            context.set_alpn_protocols(alpn)
        self.socket.settimeout(PATIENCE)
        self.socket = context.wrap_socket(self.socket)
        self.socket.setblocking(False)

    def _receive(self):
        try:
            super()._receive()
        except ssl.SSLWantReadError:
            return
