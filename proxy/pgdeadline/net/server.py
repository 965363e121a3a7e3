"""The listener, and everything that the connections of one process share."""

import asyncio
import contextlib
import errno
import logging
import os
import socket
import time
from collections.abc import Coroutine
from math import inf
from typing import Final

from pgdeadline.net.cancel import Canceller
from pgdeadline.net.capacity import Capacity
from pgdeadline.net.config import Address, Config
from pgdeadline.net.connections import Connections, Seat, TooManyConnections
from pgdeadline.net.greeter import Greeter, Leg, Refused, or_none
from pgdeadline.net.liveness import tune_socket
from pgdeadline.net.relay import Relay
from pgdeadline.net.reload import Reloader
from pgdeadline.net.tls import Certificate
from pgdeadline.net.upstream import Connector
from pgdeadline.observe.incidents import warn
from pgdeadline.policy.policies import Policies
from pgdeadline.session.login import Login, Startup
from pgdeadline.session.session import Session
from pgdeadline.session.state import Context
from pgdeadline.wire import errors, framing, messages
from pgdeadline.wire.framing import ProtocolError

_BACKLOG: Final = 4096
_CLOCK_EVERY: Final = 0.25
_SWEPT_AT_ONCE: Final = 200  # connections at each reading of the clock: about a millisecond
_TICKED_AT_ONCE: Final = 50  # after a reload: about a millisecond too
_MAX_WAIT_AT_EXIT: Final = 5.0  # for goodbyes, and again for cancels, whatever the settings

log = logging.getLogger("pgdeadline")


class Proxy:
    def __init__(self, config: Config) -> None:
        self.config = config
        self._context = Context(config.cancel_grace, config.give_up_after, config.goodbye_grace)
        self.tally = self._context.tally
        self._connector = Connector(config.upstream)
        self._certificate: Certificate | None = None
        if config.tls_cert is not None:
            self._certificate = Certificate.load(config.tls_cert, config.tls_key)
        self.canceller = Canceller(self._connector, config.connect_timeout, self.tally)
        self._relays: set[Relay] = set()
        self._lingering: set[Relay] = set()
        self._unswept: list[Relay] = []
        self.capacity = Capacity(lambda: len(self._relays) + len(self._lingering))
        self._by_key: dict[bytes, Relay] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener: asyncio.Server | None = None
        self._clock: asyncio.Handle | None = None
        self._connections = Connections()
        self._seats: dict[Relay, Seat | None] = {}
        self._reloader: Reloader | None = None

    async def load_policies(self) -> None:
        """Call before `start`. Raises BadPolicies."""
        if self.config.policies is not None:
            self._reloader = Reloader(self.config.policies, self.tally, self._adopt)
            await self._reloader.load()

    async def watch_policies(self, asked: asyncio.Event) -> None:
        """Reloads when the files change or `asked` is set, until cancelled."""
        if self._reloader is not None:
            await self._reloader.watch(asked)

    async def _adopt(self, policies: Policies) -> None:
        self._context.policies = policies
        await self._connections.recount(policies)
        # An idle session would not look until its next statement.
        for number, relay in enumerate(list(self._relays), 1):
            relay.report(relay.session.tick)
            if number % _TICKED_AT_ONCE == 0:
                await asyncio.sleep(0)

    async def start(self) -> Address:
        """Listens, and returns where. Raises OSError."""
        loop = asyncio.get_running_loop()
        address = self.config.listen
        if path := address.socket_path:
            _refuse_if_served(path)
            self._listener = await loop.create_unix_server(self._accept, path, backlog=_BACKLOG)
            os.chmod(path, 0o777)  # as Postgres does: the folder decides who may connect
        else:
            self._listener = await self._listen(address.host, address.port)
            address = Address(address.host, self._listener.sockets[0].getsockname()[1])
        self._keep_house()
        return address

    async def _listen(self, host: str, port: int) -> asyncio.Server:
        loop = asyncio.get_running_loop()
        listener = await loop.create_server(self._accept, host, port, backlog=_BACKLOG)
        ports = {sock.getsockname()[1] for sock in listener.sockets}
        if len(ports) == 1:
            return listener
        # Port 0 gives each address of a name a port of its own.
        listener.close()
        return await self._listen(host, min(ports))

    async def stop(self) -> None:
        """Closes every connection, and stops what its backend was running."""
        if self._listener is not None:
            self._listener.close()
            if path := self.config.listen.socket_path:
                with contextlib.suppress(OSError):
                    os.unlink(path)
        if self._clock is not None:
            self._clock.cancel()
        await self._let_goodbyes_finish()
        for relay in list(self._relays):
            relay.report(relay.session.shut_down)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(self.config.give_up_after, _MAX_WAIT_AT_EXIT) + 0.1):
                while self._relays or any(task.get_name() != "login" for task in self._tasks):
                    await asyncio.sleep(0.01)
        for task in self._tasks:
            task.cancel()

    async def _let_goodbyes_finish(self) -> None:
        """Work sent ahead of a Terminate keeps its grace. Other sessions end at once."""
        until = time.monotonic() + min(self.config.goodbye_grace, _MAX_WAIT_AT_EXIT)
        while self._relays:
            await asyncio.sleep(0.01)  # first of all, for a Terminate that is still unread
            for relay in list(self._relays):
                if relay.session.goodbye_at == inf:
                    relay.report(relay.session.shut_down)
            if time.monotonic() >= until or all(r.session.client_gone for r in self._relays):
                return

    def reload_certificates(self) -> None:
        """For new connections. A pair that cannot be used keeps the old one."""
        if self.config.tls_cert is None:
            return
        try:
            self._certificate = Certificate.load(self.config.tls_cert, self.config.tls_key)
        except ValueError as error:
            log.error("kept the old certificate", extra={"fields": {"cause": str(error)}})
        else:
            log.info("reloaded the certificate")

    def sessions(self) -> list[Session]:
        return [relay.session for relay in self._relays]

    def spawn(self, work: Coroutine[None, None, None], name: str = "cancel") -> None:
        task = asyncio.get_running_loop().create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def ended(self, relay: Relay) -> None:
        """Its session is over. Called again as each socket that lingers closes."""
        self._relays.discard(relay)
        self._connections.release(self._seats.pop(relay, None))
        (self._lingering.add if relay.lingering else self._lingering.discard)(relay)
        if self._by_key.get(relay.session.key) is relay:
            del self._by_key[relay.session.key]

    def _keep_house(self) -> None:
        self._clock = asyncio.get_running_loop().call_later(_CLOCK_EVERY, self._keep_house)
        # Deadlines are in Unix time, which can be stepped; timers run on the monotonic clock.
        self._context.epoch = time.time() - time.monotonic()
        self._unswept = self._unswept or list(self._relays)
        for _ in range(min(len(self._unswept), _SWEPT_AT_ONCE)):
            self._unswept.pop().drop_vanished_peers()

    def _accept(self) -> Leg:
        return _Client(self)

    async def greet(self, client: Leg) -> None:
        greeter = _CountingGreeter(
            client, self.config, self._connector, self._certificate, self._connections
        )
        handed_over = False
        try:
            async with asyncio.timeout(or_none(self.config.login_timeout)):
                first = await greeter.first_packet()
                if isinstance(first, Startup):
                    self.capacity.admit_login(client)
                    handed_over = await self._log_in(greeter, first)
                else:
                    self.capacity.admit_cancel(client)
                    await self._forward_cancel(first)
        except ConnectionError:
            pass
        except Refused as refusal:
            warn("refused a connection", {"cause": str(refusal)})
            client.write([refusal.reply])
        except ProtocolError as error:
            warn("refused a connection", {"cause": str(error)})
            client.write([errors.fatal(errors.PROTOCOL_VIOLATION, str(error))])
        except TimeoutError:
            problem = "the login did not finish within pgdeadline's login_timeout"
            client.write([errors.fatal(errors.CANNOT_CONNECT_NOW, problem)])
        except Exception:
            log.exception("internal error; closing this connection only")
        finally:
            self.capacity.release(client)
            if not handed_over:
                self._connections.release(greeter.seat)
                client.close()
                if greeter.server is not None:
                    greeter.server.transport.abort()

    async def _log_in(self, greeter: "_CountingGreeter", startup: Startup) -> bool:
        login, route, server = await greeter.log_in(startup)
        if not login.ready:
            return False
        client = greeter.client
        session = Session(self._context, login, time.monotonic())
        relay = Relay(self, session, route, client.transport, server.transport)
        self._relays.add(relay)
        self._seats[relay] = greeter.seat
        if session.key:
            self._by_key[session.key] = relay
        client.resume()
        server.resume()
        relay.report(session.tick)
        if server.inbox.size:
            relay.server_data(server.inbox.take_all())
        if client.inbox.size:
            relay.data_received(client.inbox.take_all())
        if server.closed:
            relay.report(session.server_closed)
        if client.closed:
            relay.report(session.client_closed)
        return True

    async def _forward_cancel(self, packet: bytes) -> None:
        """Clients hold the server's real key, so any proxy can pass on any client's cancel."""
        relay = self._by_key.get(packet[8:])
        if relay is not None:
            relay.report(relay.session.client_cancelled)
        await self.canceller.forward(None if relay is None else relay.route, packet)


class _CountingGreeter(Greeter):
    """Takes a seat once Postgres has accepted the login, and before the client hears of that."""

    def __init__(
        self,
        client: Leg,
        config: Config,
        connector: Connector,
        certificate: Certificate | None,
        connections: Connections,
    ) -> None:
        super().__init__(client, config, connector, certificate)
        self._connections = connections
        self.seat: Seat | None = None

    async def admit(self, login: Login, server: Leg) -> None:
        try:
            self.seat = await self._connections.admit(login.startup.user, login.startup.database)
        except TooManyConnections as error:
            server.write([messages.TERMINATE])
            self.client.write([m for m in login.to_client if m[0] == framing.AUTHENTICATION])
            raise Refused(errors.TOO_MANY_CONNECTIONS, str(error)) from None


class _Client(Leg):
    def __init__(self, proxy: Proxy) -> None:
        super().__init__(asyncio.Event())
        self._proxy = proxy

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        tune_socket(self.transport.get_extra_info("socket"))
        self._proxy.capacity.accept(self)
        self._proxy.spawn(self._proxy.greet(self), "login")


def _refuse_if_served(path: str) -> None:
    """Binding replaces a socket file, even one that a live server is listening on."""
    with socket.socket(socket.AF_UNIX) as probe:
        if probe.connect_ex(path) == 0:
            raise OSError(errno.EADDRINUSE, os.strerror(errno.EADDRINUSE))
