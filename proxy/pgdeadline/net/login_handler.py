"""Takes a new client from its first packet to a session, or passes on its cancel."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor
from typing import Final

from pgdeadline.net.config import Config
from pgdeadline.net.passwordless import is_like_proxy, loopback_source, may_be_ident
from pgdeadline.net.tls import ALPN, Certificate
from pgdeadline.net.upstream import Connector, Destination, UpstreamError
from pgdeadline.observe.incidents import warn
from pgdeadline.protocol.login import MAX_LOGIN_MESSAGE, Login, Startup
from pgdeadline.protocol.password import PasswordLogin
from pgdeadline.wire import errors, messages
from pgdeadline.wire.framing import Inbox, ProtocolError
from pgdeadline.wire.startup import (
    ACCEPT_TLS,
    DECLINE,
    is_direct_tls,
    split_version,
    take_first_packet,
)

# Not the loop's own pool, where many logins would hold up the name lookups of cancels.
_DERIVING: Final = ThreadPoolExecutor(2, "scram")

log = logging.getLogger("pgdeadline")


class Refused(Exception):
    """The client gets this FATAL."""

    def __init__(self, code: bytes, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.reply = errors.fatal(code, message, hint=hint)


class LoginSocket(asyncio.Protocol):
    """A socket before its session starts. It reads no more than a login can need."""

    transport: asyncio.Transport

    def __init__(self, activity: asyncio.Event) -> None:
        self.inbox = Inbox()
        self.closed = False
        self.activity = activity
        self._paused = False
        self._under_tls: asyncio.Transport | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = transport  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        self.inbox.add(data)
        if self.inbox.size > MAX_LOGIN_MESSAGE:
            self._paused = True
            self.transport.pause_reading()
        self.activity.set()

    def eof_received(self) -> bool:
        self.connection_lost(None)
        return self.transport.get_extra_info("ssl_object") is None

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed = True
        self.activity.set()

    def write(self, parts: list[bytes]) -> None:
        if parts and not self.transport.is_closing():
            self.transport.write(b"".join(parts))
        parts.clear()

    async def start_tls(self, certificate: Certificate) -> None:
        """Whatever is in the inbox goes to the handshake."""
        plain, self._paused = self.transport, False
        self.transport = await certificate.accept(plain, self, self.inbox.take_all())
        self._under_tls = plain

    def close(self) -> None:
        """Does not wait for TLS close_notify, which a client could withhold to keep a socket."""
        self.transport.close()
        if self._under_tls is not None:
            self._under_tls.close()

    def resume(self) -> None:
        if self._paused and not self.transport.is_closing():
            self._paused = False
            self.transport.resume_reading()

    async def wait_for_activity(self) -> None:
        """Waits until something happens on either socket of the connection."""
        if self.inbox.size <= MAX_LOGIN_MESSAGE:
            self.resume()
        await self.activity.wait()
        self.activity.clear()


class LoginHandler:
    """Raises Refused, ProtocolError, or ConnectionError if the client has left."""

    def __init__(
        self,
        client: LoginSocket,
        config: Config,
        connector: Connector,
        certificate: Certificate | None,
    ) -> None:
        self.client = client
        self.server: LoginSocket | None = None
        self._config = config
        self._connector = connector
        # As in Postgres, a Unix socket has no TLS and needs none.
        self._local = config.listen.socket_path is not None
        self._certificate = None if self._local else certificate
        self._tls = False
        self._answered = False  # the client has had a message of the login

    async def admit(self, login: Login, server: LoginSocket) -> None:
        """A hook: Postgres has accepted the login, the client is not yet told. May refuse."""

    async def first_packet(self) -> Startup | bytes:
        """The StartupMessage, or a CancelRequest."""
        client = self.client
        while not client.inbox.size and not client.closed:
            await client.wait_for_activity()
        if is_direct_tls(client.inbox):
            await self._start_tls()
            if client.transport.get_extra_info("ssl_object").selected_alpn_protocol() != ALPN:
                raise ProtocolError(f'direct TLS needs the ALPN protocol "{ALPN}"')
        asked = set()
        while True:
            while (first := take_first_packet(client.inbox)) is None:
                if client.closed:
                    raise ConnectionError
                await client.wait_for_activity()
            code, packet = first
            if code == messages.CANCEL_REQUEST_CODE:
                return packet
            if code in (messages.SSL_REQUEST_CODE, messages.GSSENC_REQUEST_CODE):
                if code in asked or self._tls:
                    raise ProtocolError("encryption was asked for twice")
                asked.add(code)
                if code == messages.GSSENC_REQUEST_CODE or self._certificate is None:
                    client.write([DECLINE])
                elif client.inbox.size:
                    # Anyone on the path could have injected these bytes as if from the client.
                    raise ProtocolError("received unencrypted data after SSL request")
                else:
                    client.write([ACCEPT_TLS])
                    await self._start_tls()
            else:
                major, minor = split_version(code)
                if major != 3:
                    raise Refused(
                        errors.FEATURE_NOT_SUPPORTED,
                        f"unsupported frontend protocol {major}.{minor}: pgdeadline supports 3",
                    )
                return Startup.read(packet)

    async def _start_tls(self) -> None:
        if self._certificate is None:
            raise ProtocolError("direct TLS needs a TCP listener with tls_cert and tls_key")
        if self.client.closed or self.client.transport.is_closing():
            raise ConnectionError
        try:
            await self.client.start_tls(self._certificate)
        except ConnectionError as error:
            warn("a client's TLS handshake failed", {"cause": str(error)})
            raise
        self._tls = True

    async def log_in(self, startup: Startup) -> tuple[Login, Destination, LoginSocket]:
        """A login that is refused is returned too, with the client already told."""
        if not self._tls:
            self._allow_plain()
        fallback, source = False, ""
        while True:
            server, destination = await self._connect(fallback, source)
            may_skip = self._config.allow_passwordless or is_like_proxy(
                self.client.transport, server.transport, destination, self._connector.upstream
            )
            login = self._new_login(startup, may_skip, server)
            await self._exchange_messages(login, server)
            if login.ready:
                if not (login.asked or self._config.allow_passwordless):
                    await self._rule_out_ident()
                await self.admit(login, server)
            rejected = login.refused == errors.INVALID_AUTHORIZATION and login.untouched
            if rejected and self._connector.can_fall_back(destination):
                # As libpq does, where pg_hba.conf admits only the other of TLS and plain.
                fallback = True
            elif rejected and source:
                raise _not_trusted(source, "Postgres refuses this login from there")
            elif login.problem and not (may_skip or source) and (own := self._source(destination)):
                # Postgres trusts our address. Let it judge the client's.
                fallback, source = False, own
            else:
                if login.problem:
                    warn("refused a connection", {"cause": login.problem})
                self.client.write(login.to_client)
                return login, destination, server
            server.transport.abort()

    async def _rule_out_ident(self) -> None:
        if await may_be_ident(self.client.transport):
            raise Refused(
                errors.INVALID_AUTHORIZATION,
                "pgdeadline refuses a login that Postgres asked no password for: an ident server "
                "runs here, and an ident rule would take every client for the proxy's OS user",
                "Require a password in pg_hba.conf, or set allow_passwordless.",
            )

    def _source(self, destination: Destination) -> str | None:
        """The client's address, if the login can start again from there."""
        if self._answered:
            return None
        return loopback_source(self.client.transport, destination, self._connector.upstream)

    def _allow_plain(self) -> None:
        if self._config.upstream.channel_binding == "require":
            why = "its upstream has channel_binding=require"
        elif self._config.tls_required and not self._local:
            why = "tls_required is set"
        else:
            return
        problem = f"pgdeadline refuses logins without TLS, since {why}"
        raise Refused(errors.INVALID_AUTHORIZATION, problem, "Connect with sslmode=require.")

    def _new_login(self, startup: Startup, may_skip: bool, server: LoginSocket) -> Login:
        if not self._tls or self._certificate is None:
            return Login(startup, False, may_skip)
        tls = server.transport.get_extra_info("ssl_object")
        theirs = (tls and tls.getpeercert(binary_form=True)) or b""
        if self._config.auth == "password":
            return PasswordLogin(startup, may_skip, theirs, self._config.upstream.channel_binding)
        return Login(startup, True, may_skip, theirs == self._certificate.der)

    async def _connect(self, fallback: bool, source: str) -> tuple[LoginSocket, Destination]:
        server = LoginSocket(self.client.activity)
        try:
            async with asyncio.timeout(or_none(self._config.connect_timeout)):
                _, destination = await self._connector.connect(
                    lambda: server, fallback=fallback, source=source
                )
        except UpstreamError as error:
            if source:
                raise _not_trusted(source, f"from there pgdeadline {error}") from None
            raise Refused(errors.CANNOT_CONNECT_NOW, f"pgdeadline {error}") from None
        except TimeoutError:
            address = self._config.upstream.address
            problem = f"pgdeadline could not connect to Postgres at {address}: timed out"
            raise Refused(errors.CANNOT_CONNECT_NOW, problem) from None
        self.server = server
        return server, destination

    async def _exchange_messages(self, login: Login, server: LoginSocket) -> None:
        client = self.client
        while True:
            login.step(client.inbox, server.inbox)
            server.write(login.to_server)
            if login.ready or login.refused is not None:
                return
            self._answered |= bool(login.to_client)
            client.write(login.to_client)
            if login.deriving:
                await asyncio.get_running_loop().run_in_executor(_DERIVING, login.derive)
                continue
            if client.closed and not client.inbox.size:
                raise ConnectionError
            if server.closed:
                problem = "Postgres closed pgdeadline's connection during the login"
                raise Refused(errors.CANNOT_CONNECT_NOW, problem)
            if server.inbox.size <= MAX_LOGIN_MESSAGE:
                server.resume()
            await client.wait_for_activity()


def or_none(seconds: float) -> float | None:
    return None if seconds == float("inf") else seconds


def _not_trusted(source: str, why: str) -> Refused:
    return Refused(
        errors.INVALID_AUTHORIZATION,
        f"pgdeadline refuses a login that Postgres asked no password for: "
        f"the client is at {source}, and {why}",
        f"Give {source} a rule in pg_hba.conf and an upstream that it can reach (localhost has "
        "both IPv4 and IPv6), require a password, or set allow_passwordless.",
    )
