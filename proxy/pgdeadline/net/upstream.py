"""Reaching Postgres: name resolution, SSLRequest and TLS, by the rules of libpq's `sslmode`."""

import asyncio
import contextlib
import ipaddress
import os
import socket
import ssl
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Final, NoReturn

from pgdeadline.net.config import Address, Upstream
from pgdeadline.net.liveness import tune_socket
from pgdeadline.net.tls import ALPN, pause_exactly
from pgdeadline.wire.framing import ProtocolError
from pgdeadline.wire.messages import SSLRequest
from pgdeadline.wire.startup import accepts_tls

SSLMODES: Final = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")

_SSL_REQUEST: Final = SSLRequest.build()
# An address that drops packets must not use up the time of those after it.
_NEXT_ADDRESS_AFTER: Final = 2.0

ProtocolFactory = Callable[[], asyncio.BaseProtocol]


class UpstreamError(Exception):
    """Postgres could not be reached. The message is worded for the client."""


class _HandshakeError(UpstreamError):
    """The server offered TLS, but the handshake failed."""


@dataclass(frozen=True, slots=True)
class Destination:
    """Where a connection really went: a numeric address or a socket folder."""

    address: Address
    tls: bool
    fallback: bool = False

    @property
    def loopback(self) -> bool:
        """Loopback TCP; a Unix socket does not count."""
        return not self.address.socket_path and is_loopback(self.address.host)


def is_loopback(numeric_host: str) -> bool:
    return ipaddress.ip_address(unmapped(numeric_host)).is_loopback


def unmapped(numeric_host: str) -> str:
    """An IPv4-mapped address travels as IPv4, and Postgres sees it so."""
    ip = ipaddress.ip_address(numeric_host)
    return str(getattr(ip, "ipv4_mapped", None) or ip)


class Connector:
    """Dials one upstream. Raises ValueError if its TLS files cannot be used."""

    def __init__(self, upstream: Upstream) -> None:
        self.upstream = upstream = with_default_files(upstream)
        if upstream.channel_binding == "require" and not may_use_tls(upstream):
            raise ValueError(
                "channel_binding=require needs TLS: remove it, or use TCP and sslmode=require"
            )
        self._context = _tls_context(upstream) if may_use_tls(upstream) else None

    async def connect(
        self, protocol_factory: ProtocolFactory, *, fallback: bool = False, source: str = ""
    ) -> tuple[asyncio.Transport, Destination]:
        """Open a connection that is ready for a startup packet.

        With `fallback`, `allow` asks for TLS and `prefer` does not. The factory is called once,
        when the transport is finished, and not at all on failure. `source` is a loopback address
        to dial from, which reaches only the upstream's loopback addresses of its own family.
        """
        mode = self.upstream.sslmode
        ask = self._context is not None and mode != ("prefer" if fallback else "allow")
        optional = mode in ("allow", "prefer")
        addresses = await self._resolve()
        if source:
            hosts = [unmapped(each.host) for each in addresses if is_loopback(each.host)]
            port = self.upstream.address.port
            addresses = [Address(host, port) for host in hosts if (":" in host) == (":" in source)]
            if not addresses:
                raise self._unreachable(f"it has no address that {source} can reach")
        causes = []
        for address in addresses:
            connect_limit = None if address is addresses[-1] else _NEXT_ADDRESS_AFTER
            try:
                try:
                    transport, tls = await self._open(
                        address, protocol_factory, ask, optional, connect_limit, source
                    )
                except _HandshakeError:
                    if not optional:
                        raise
                    transport, tls = await self._open(
                        address, protocol_factory, False, optional, connect_limit, source
                    )
            except UpstreamError as error:
                causes.append(str(error))
            else:
                return transport, Destination(address, tls, fallback)
        raise self._unreachable("; ".join(dict.fromkeys(causes)))

    def can_fall_back(self, destination: Destination) -> bool:
        """Whether a login that `destination` refused may be tried again with `fallback`."""
        if self._context is None or destination.fallback:
            return False
        return self.upstream.sslmode == ("prefer" if destination.tls else "allow")

    async def reconnect(
        self, destination: Destination, protocol_factory: ProtocolFactory
    ) -> asyncio.Transport:
        """Connect to the same server again, without a name lookup, as a CancelRequest must."""
        try:
            transport, _ = await self._open(
                destination.address, protocol_factory, destination.tls, False, None
            )
        except UpstreamError as error:
            raise self._unreachable(str(error)) from None
        return transport

    def _unreachable(self, cause: str) -> UpstreamError:
        return UpstreamError(f"could not connect to Postgres at {self.upstream.address}: {cause}")

    async def _resolve(self) -> list[Address]:
        address = self.upstream.address
        if address.socket_path:
            return [address]
        try:
            found = await asyncio.get_running_loop().getaddrinfo(
                address.host, address.port, type=socket.SOCK_STREAM
            )
        except (OSError, UnicodeError) as error:
            raise self._unreachable(f"could not resolve the name ({_cause(error)})") from None
        hosts = dict.fromkeys(str(entry[4][0]) for entry in found)
        return [Address(host, address.port) for host in hosts]

    async def _open(
        self,
        address: Address,
        protocol_factory: ProtocolFactory,
        ask_for_tls: bool,
        tls_optional: bool,
        connect_limit: float | None,
        source: str = "",
    ) -> tuple[asyncio.Transport, bool]:
        loop = asyncio.get_running_loop()
        path = address.socket_path
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        try:
            with contextlib.ExitStack() as on_failure:
                sock = on_failure.enter_context(socket.socket(socket.AF_UNIX if path else family))
                sock.setblocking(False)
                tune_socket(sock)
                if source:
                    sock.bind((source, 0))
                async with asyncio.timeout(connect_limit):
                    await loop.sock_connect(sock, path or (address.host, address.port))
                tls = ask_for_tls and await _request_tls(sock)
                if tls:
                    transport = await self._handshake(sock, protocol_factory)
                elif ask_for_tls and not tls_optional:
                    raise UpstreamError(
                        f"the server does not support TLS (sslmode={self.upstream.sslmode})"
                    )
                elif path:
                    transport, _ = await loop.create_unix_connection(protocol_factory, sock=sock)
                else:
                    transport, _ = await loop.create_connection(protocol_factory, sock=sock)
                on_failure.pop_all()
        except OSError as error:
            raise UpstreamError(_cause(error)) from None
        return transport, tls

    async def _handshake(
        self, sock: socket.socket, protocol_factory: ProtocolFactory
    ) -> asyncio.Transport:
        try:
            # The ssl module sends no SNI for a numeric host, and checks it against IP names.
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: _HandshakeProtocol(protocol_factory),
                sock=sock,
                ssl=self._context,
                server_hostname=self.upstream.address.host,
            )
        except OSError as error:
            raise _HandshakeError(f"TLS handshake failed: {_cause(error)}") from None
        return transport


class _HandshakeProtocol(asyncio.Protocol):
    """Shields the real protocol from the `connection_lost` that a failed TLS handshake calls."""

    def __init__(self, protocol_factory: ProtocolFactory) -> None:
        self._protocol_factory = protocol_factory

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        pause_exactly(transport)
        protocol = self._protocol_factory()
        transport.set_protocol(protocol)
        protocol.connection_made(transport)


async def _request_tls(sock: socket.socket) -> bool:
    loop = asyncio.get_running_loop()
    await loop.sock_sendall(sock, _SSL_REQUEST)
    # Bytes that come later than this read go to the handshake, which fails on them.
    answer = await loop.sock_recv(sock, 2)
    if not answer:
        raise UpstreamError("the server closed the connection")
    try:
        return accepts_tls(answer)
    except ProtocolError as error:
        raise UpstreamError(str(error)) from None


def _cause(error: Exception) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"certificate not accepted: {error.verify_message}"
    if isinstance(error, ssl.SSLError):
        return (error.reason or "not in PEM format").lower().replace("_", " ")
    if isinstance(error, socket.gaierror):
        return str(error.strerror)
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno)
    return str(error) or ("timed out" if isinstance(error, TimeoutError) else "connection closed")


def may_use_tls(upstream: Upstream) -> bool:
    return upstream.sslmode != "disable" and not upstream.address.socket_path


def with_default_files(upstream: Upstream) -> Upstream:
    """Fill in the files of ~/.postgresql that libpq would use."""
    if not may_use_tls(upstream):
        return upstream

    def default(name: str) -> str | None:
        path = os.path.expanduser(f"~/.postgresql/{name}")
        return path if os.path.exists(path) else None

    sslcert = upstream.sslcert or default("postgresql.crt")
    return replace(
        upstream,
        sslrootcert=upstream.sslrootcert or default("root.crt"),
        sslcrl=upstream.sslcrl or default("root.crl"),
        sslcert=sslcert,
        sslkey=upstream.sslkey or (default("postgresql.key") if sslcert else None),
    )


def _tls_context(upstream: Upstream) -> ssl.SSLContext:
    mode, root = upstream.sslmode, upstream.sslrootcert
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols([ALPN])
    context.check_hostname = mode == "verify-full"
    if root == "system":
        if mode != "verify-full":
            # Anyone can get a certificate from a public authority, for a name of their own.
            raise ValueError(f"sslrootcert=system needs sslmode=verify-full, not {mode}")
        context.load_default_certs()
    elif root:
        _load("sslrootcert", root, context.load_verify_locations)
        if upstream.sslcrl:
            _load("sslcrl", upstream.sslcrl, context.load_verify_locations)
            context.verify_flags |= ssl.VERIFY_CRL_CHECK_CHAIN
    elif mode.startswith("verify-"):
        raise ValueError(
            f"sslmode={mode} needs a root certificate: add sslrootcert=FILE, "
            "or sslrootcert=system with sslmode=verify-full"
        )
    else:
        context.verify_mode = ssl.CERT_NONE
    if upstream.sslcert:
        _load_client_certificate(context, upstream.sslcert, upstream.sslkey)
    return context


def _load_client_certificate(context: ssl.SSLContext, cert: str, key: str | None) -> None:
    def no_prompt() -> NoReturn:
        raise ValueError(f"sslkey {key or cert} is encrypted: give a key without a passphrase")

    _load("sslcert", cert, os.stat)
    if key:
        _load("sslkey", key, os.stat)
    try:
        context.load_cert_chain(cert, key, password=no_prompt)
    except OSError as error:
        if key is None and isinstance(error, ssl.SSLError):
            raise ValueError(
                f"sslcert {cert} has no key: add sslkey=FILE, "
                "or call it sslrootcert if it is the certificate of the server's authority"
            ) from None
        raise ValueError(
            f"cannot use sslcert {cert} with sslkey {key or cert} ({_cause(error)}): "
            "give a readable PEM certificate and its key"
        ) from None


def _load(name: str, path: str, load: Callable[[str], object]) -> None:
    try:
        load(path)
    except OSError as error:
        raise ValueError(
            f"cannot use {name} {path} ({_cause(error)}): give the path of a PEM file"
        ) from None
