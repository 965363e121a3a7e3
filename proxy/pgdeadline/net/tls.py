"""TLS towards clients: the certificate, and the handshake on a socket that is already open."""

import asyncio
import re
import ssl
from dataclasses import dataclass
from typing import Any, Final, NoReturn, Self

ALPN: Final = "postgresql"
MAX_PEM_BYTES: Final = 1 << 20

_CERTIFICATE: Final = re.compile(rb"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.S)


@dataclass(frozen=True, slots=True)
class Certificate:
    """A reload makes a new one, so a connection keeps the one that it was shown."""

    context: ssl.SSLContext
    der: bytes

    @classmethod
    def load(cls, cert: str, key: str | None) -> Self:
        """Raises ValueError with the setting and the fix."""

        def no_prompt() -> NoReturn:
            raise ValueError(f"tls_key {key or cert} is encrypted: give a key without a passphrase")

        leaf = _CERTIFICATE.search(_read("tls_cert", cert))
        if leaf is None:
            raise ValueError(f"tls_cert {cert} holds no certificate: give one in PEM format")
        if b"PRIVATE KEY-----" not in _read("tls_key", key or cert):
            raise ValueError(f"{key or cert} holds no private key: set tls_key to a PEM key")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols([ALPN])
        # As in Postgres. A resumed session would outlive a reload of the certificate.
        context.options |= ssl.OP_NO_TICKET | ssl.OP_NO_RENEGOTIATION
        context.num_tickets = 0
        try:
            context.load_cert_chain(cert, key, password=no_prompt)
        except OSError as error:
            raise ValueError(
                f"cannot use tls_cert {cert} with tls_key {key or cert} ({_cause(error)}): "
                "give a PEM certificate and its own key"
            ) from None
        return cls(context, ssl.PEM_cert_to_DER_cert(leaf[0].decode("ascii")))

    async def accept(
        self, transport: asyncio.Transport, protocol: asyncio.Protocol, hello: bytes
    ) -> asyncio.Transport:
        """`hello` is what was read of the handshake already. Raises ConnectionError."""
        context = _ContextWithHello(self.context, hello) if hello else self.context
        try:
            secured = await asyncio.get_running_loop().start_tls(
                transport, protocol, context, server_side=True
            )
        except OSError as error:
            raise ConnectionError(_cause(error)) from None
        if secured is None or secured.get_extra_info("ssl_object") is None:
            raise ConnectionError("connection closed")
        pause_exactly(secured)
        return secured


def pause_exactly(transport: Any) -> None:
    """Stops a paused TLS transport from reading ahead: on a close it would drop what it holds."""
    transport.set_read_buffer_limits(high=1, low=0)


class _ContextWithHello(ssl.SSLContext):
    """`start_tls` has no way to take bytes that were read before it, so they go in here."""

    def __new__(cls, context: ssl.SSLContext, hello: bytes) -> Self:
        return super().__new__(cls, ssl.PROTOCOL_TLS_SERVER)

    def __init__(self, context: ssl.SSLContext, hello: bytes) -> None:
        self._context = context
        self._hello = hello

    def wrap_bio(self, incoming: ssl.MemoryBIO, *args: Any, **kwargs: Any) -> ssl.SSLObject:
        incoming.write(self._hello)
        return self._context.wrap_bio(incoming, *args, **kwargs)


def _read(name: str, path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(MAX_PEM_BYTES)
    except OSError as error:
        raise ValueError(f"cannot read {name} {path} ({error.strerror}): give a PEM file") from None


def _cause(error: OSError) -> str:
    if isinstance(error, ssl.SSLError):
        return (error.reason or "not in PEM format").lower().replace("_", " ")
    return error.strerror or str(error) or "connection closed"
