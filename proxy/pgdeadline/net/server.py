"""Everything that the connections of one process share."""

import asyncio
import logging
import secrets
import socket
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Final

from pgdeadline.net.cancel import MAX_WAIT_AT_EXIT, Canceller, Handled, Target
from pgdeadline.net.capacity import Capacity, cancel_window
from pgdeadline.net.chores import Chores
from pgdeadline.net.config import Address, Config, Upstream, or_none
from pgdeadline.net.connections import ConnectionPermit, Connections, TooManyConnections
from pgdeadline.net.discards import Discards
from pgdeadline.net.hosts import Account, Hosts
from pgdeadline.net.listener import Listener
from pgdeadline.net.liveness import tune_socket
from pgdeadline.net.login_handler import LoginHandler, Refused, Unreachable
from pgdeadline.net.login_socket import LoginSocket
from pgdeadline.net.memory import Memory, return_large_blocks
from pgdeadline.net.overseer import Overseer
from pgdeadline.net.relay import Relay
from pgdeadline.net.tls import Certificate
from pgdeadline.net.upstream import unmapped
from pgdeadline.net.upstreams import Upstreams
from pgdeadline.net.workers.gates import RemoteGates
from pgdeadline.observe.incidents import warn
from pgdeadline.policy.gate import Gates
from pgdeadline.policy.policies import Policies
from pgdeadline.protect.protector import Protector
from pgdeadline.protocol.login import Login, Startup
from pgdeadline.protocol.target import wants_primary
from pgdeadline.session.context import UNIX_SOCKET, Context
from pgdeadline.session.ending import Client
from pgdeadline.session.session import Session
from pgdeadline.session.view import Origin
from pgdeadline.wire import errors, framing, messages
from pgdeadline.wire.framing import ProtocolError

_TICKED_AT_ONCE: Final = 50  # sessions told of a reload or drain between pauses: about 1 ms
_OWN_HOLDINGS: Final = 30  # a session itself takes less memory than so many prepared names
_NOTIFY_FOR: Final = 0.002  # then other sessions get a turn
_MAX_GOODBYE_WAIT: Final = 5.0  # caps an exit's wait for work sent before a Terminate
MAX_STOP_TIME: Final = _MAX_GOODBYE_WAIT + MAX_WAIT_AT_EXIT + 1
_FAIR_WAIT: Final = 1.0  # a client that leaves its login sooner says nothing of the server
_LAST_LOGINS: Final = 2.0  # how long a drain with no sessions waits for logins under way
_FIRST_TRANSACTION_WAIT: Final = 0.5  # for a login during a drain to begin its transaction

log = logging.getLogger("pgdeadline")


class Proxy:
    def __init__(
        self,
        config: Config,
        connections: Connections | None = None,
        gates: RemoteGates | None = None,
    ) -> None:
        self.config = config
        self._context = Context(config.cancel_grace, config.give_up_after, config.goodbye_grace)
        self._context.policies = Policies(timeout=config.timeout)
        protector = self._context.protector = (
            None if config.protect == "off" else Protector(config.protect == "enforce")
        )
        self._context.tally.protector = protector
        self._woken = [] if protector is None else protector.woken
        self.tally, self.bans = self._context.tally, self._context.bans
        own_gates = self._own_gates = Gates()
        self.tally.gates, self.tally.would_queue = own_gates.tenants, own_gates.would_queue
        self._context.gates = gates or own_gates
        self._upstreams = Upstreams(config.upstream, config.connect_timeout, self._evict)
        self._certificate: Certificate | None = None
        if config.tls_cert is not None:
            self._certificate = Certificate.load(config.tls_cert, config.tls_key)
        self.canceller = Canceller(
            self._upstreams.connectors, config.connect_timeout, self.tally, cancel_window()
        )
        self.memory = Memory(config.text_memory)
        return_large_blocks()
        self._discards = Discards()
        self._relays: set[Relay] = set()
        self._chores = Chores(self._context, self._relays, self.memory, self.notify_decided)
        self.overseer = Overseer(self._context, self._relays)
        self.spoken = self.overseer.spoken
        self._lingering: set[Relay] = set()
        self.capacity = Capacity(lambda: len(self._relays) + len(self._lingering))
        self._by_key: dict[bytes, Relay] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._listener: Listener | None = None
        self._connections = connections or Connections()
        self._permits: dict[Relay, ConnectionPermit | None] = {}
        self._draining = False
        self._notifying = False

    async def adopt(self, policies: Policies) -> None:
        self._context.policies, self.tally.queries.named = policies, policies.queries
        self._own_gates.adopt(policies.slots, time.monotonic())
        self.notify_decided()
        await self._connections.recount(policies)
        # Otherwise an idle session would keep the old policy until its next statement.
        await _tell(list(self._relays), Session.tick)

    def adopt_upstream(self, upstream: Upstream) -> None:
        self._upstreams.adopt(upstream)

    def _evict(self, address: Address, account: Account | None, why: str) -> None:
        relays = [
            relay
            for relay in self._relays
            if relay.destination.address == address
            and wants_primary(relay.destination.upstream.target_session_attrs)
            and account in (None, relay.session.account())
        ]
        if relays:
            fields = {"address": str(address), "cause": why, "sessions": len(relays)}
            warn("closing the sessions of a host that is no longer the primary", fields)
            self.spawn(_tell(relays, lambda session, now: session.evict(why, now)))

    def notify_decided(self) -> None:
        """Wakes the sessions whose wait for a slot is over. Each may free another slot."""
        if (self._context.gates.decided or self._woken) and not self._notifying:
            self._notify_some()

    def _notify_some(self) -> None:
        self._notifying = True
        decided, until = self._context.gates.decided, time.monotonic() + _NOTIFY_FOR
        try:
            while (decided or self._woken) and time.monotonic() < until:
                if notify := (decided.pop(0) if decided else self._woken.pop(0)).notify:
                    notify()
        finally:
            self._notifying = bool(decided or self._woken)
            if self._notifying:
                asyncio.get_running_loop().call_soon(self._notify_some)

    async def start(self) -> Address:
        """Opens its own listener, and returns the address. Raises OSError."""
        self._listener = await Listener.bind(self.config.listen)
        self._listener.accept(self.take)
        self.begin()
        return self._listener.address

    def take(self, client: socket.socket, late: bool | None = None) -> bool:
        """Serves a connection that was accepted elsewhere; `late` if that was during a drain.

        Call `begin` once before.
        """
        self.spawn(self._wrap(client, self._draining if late is None else late), "login")
        return True

    async def _wrap(self, client: socket.socket, late: bool) -> None:
        loop = asyncio.get_running_loop()
        try:
            await loop.connect_accepted_socket(lambda: _Client(self, late), client)
        except OSError:
            client.close()
            self._connections.login_ended()

    async def drain(self, hurry: asyncio.Event) -> None:
        """Refuses logins and lets transactions end, until `drain_timeout` or `hurry`."""
        self._draining = True
        await _tell(list(self._relays), Session.drain)
        last_logins = time.monotonic() + _LAST_LOGINS

        def over() -> bool:
            busy = self._relays or self._lingering
            return hurry.is_set() or not (busy or (self._tasks and time.monotonic() < last_logins))

        await wait_for(over, self.config.drain_timeout)

    async def stop(self) -> None:
        """Closes every connection, and stops what its backend was running."""
        self._draining = True
        if self._listener is not None:
            self._listener.close()
        self._upstreams.stop()
        await self._wait_for_work_before_terminate()
        self._chores.stop()
        for relay in list(self._relays):
            relay.report(relay.session.shut_down)
        await self.canceller.wait_at_exit(self._has_stopped_all_work)
        for task in self._tasks:
            task.cancel()

    def _has_stopped_all_work(self) -> bool:
        return not self._relays and all(task.get_name() == "login" for task in self._tasks)

    async def _wait_for_work_before_terminate(self) -> None:
        """Work sent before a Terminate gets `goodbye_grace`. Other sessions end at once."""
        until = time.monotonic() + min(self.config.goodbye_grace, _MAX_GOODBYE_WAIT)
        while self._relays:
            await asyncio.sleep(0.01)  # sleep first, so that a pending Terminate is read
            for relay in list(self._relays):
                if relay.session.client() is Client.CONNECTED:
                    relay.report(relay.session.shut_down)
            gone = all(relay.session.client() is Client.GONE for relay in self._relays)
            if gone or time.monotonic() >= until:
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

    def relays(self) -> list[Relay]:
        return list(self._relays)

    def holdings(self) -> int:
        """What clients keep here, for the `Collector`."""
        sessions = len(self._relays) + len(self._lingering) + len(self._tasks)
        held = sum(relay.session.holdings() for relay in self._relays)
        return _OWN_HOLDINGS * sessions + held + self._discards.size()

    def spawn(self, work: Coroutine[None, None, None], name: str = "cancel") -> None:
        task = asyncio.get_running_loop().create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def ended(self, relay: Relay) -> None:
        """Its session is over. Called again as each socket that lingers closes."""
        self._relays.discard(relay)
        self.spoken.discard(relay)
        self._chores.note_session_end()
        self._connections.release(self._permits.pop(relay, None))
        (self._lingering.add if relay.flow.lingering else self._lingering.discard)(relay)
        if self._by_key.get(relay.session.key()) is relay:
            del self._by_key[relay.session.key()]

    def begin(self) -> None:
        """Starts the work that goes on beside the sessions."""
        self._upstreams.start()
        self._chores.start()

    async def handle_new_client(self, client: LoginSocket, late: bool) -> None:
        handler = _PermitLoginHandler(
            client, self.config, self._upstreams.hosts, self._certificate, self._connections
        )
        began = time.monotonic()
        handed_over, problem = False, "Postgres did not answer, or is starting or stopping"
        try:
            async with asyncio.timeout(or_none(self.config.login_timeout)):
                first = await handler.first_packet()
                if isinstance(first, Startup):
                    if late:
                        raise Refused(errors.CANNOT_CONNECT_NOW, "pgdeadline is shutting down")
                    self.capacity.admit_login(client)
                    handed_over = await self._log_in(handler, first)
                else:
                    self.capacity.admit_cancel(client)
                    await self._forward_cancel(first)
        except ConnectionError:
            if time.monotonic() - began < _FAIR_WAIT:
                handler.outcome = None
        except Refused as refusal:
            handler.outcome = "unreachable" if isinstance(refusal, Unreachable) else "refused"
            problem = str(refusal)
            warn("refused a connection", {"cause": str(refusal)})
            client.write([refusal.reply])
        except ProtocolError as error:
            handler.outcome = "refused"
            warn("refused a connection", {"cause": str(error)})
            client.write([errors.fatal(errors.PROTOCOL_VIOLATION, str(error))])
        except TimeoutError:
            problem = "the login did not finish within pgdeadline's login_timeout"
            client.write([errors.fatal(errors.CANNOT_CONNECT_NOW, problem)])
        except Exception:
            log.exception("internal error; closing this connection only")
        finally:
            self._count_login(handler.outcome, problem)
            self.capacity.release(client)
            self._connections.login_ended()
            if not handed_over:
                self._connections.release(handler.permit)
                client.close()
                if handler.server is not None:
                    handler.server.transport.abort()

    def _count_login(self, outcome: str | None, problem: str) -> None:
        if outcome is not None:
            self.tally.logins[outcome] += 1
        if outcome is not None and outcome != "refused":
            self.tally.unreachable = problem if outcome == "unreachable" else ""
            self.tally.last_login = time.time()

    async def _log_in(self, handler: "_PermitLoginHandler", startup: Startup) -> bool:
        arrival = await handler.log_in(startup)
        if arrival is None:
            return False
        client, server, destination = handler.client, arrival.link, arrival.destination
        own_end, now = server.transport.get_extra_info("sockname"), time.monotonic()
        own_port = own_end[1] if isinstance(own_end, tuple) else UNIX_SOCKET
        session = Session(
            self._context, arrival.login, arrival.server.traits, now, _origin(client), own_port,
            self._discards.add,
        )  # fmt: skip
        relay = Relay(self, session, destination, client.transport, server.transport)
        if handler.permit is not None:
            relay.mark_commit = handler.permit.mark_commit
        self._relays.add(relay)
        self._permits[relay] = handler.permit
        if session.key():
            self._by_key[session.key()] = relay
        self._connections.opened(handler.permit, session.key(), destination)
        client.resume()
        server.resume()
        relay.report(session.tick)
        if arrival.server.evictions != arrival.evictions:
            relay.report(partial(session.evict, "it changed during the login"))
        if server.inbox.size:
            relay.server_data(server.inbox.take_all())
        if client.inbox.size:
            relay.data_received(client.inbox.take_all())
        if server.closed:
            relay.report(session.server_closed)
        if client.closed:
            relay.report(session.client_closed)
        if self._draining:
            asyncio.get_running_loop().call_later(
                _FIRST_TRANSACTION_WAIT, relay.report, session.drain
            )
        return True

    async def _forward_cancel(self, packet: bytes) -> None:
        """Clients hold the server's real key, so any proxy can pass on any client's cancel."""
        key = messages.CancelRequest.parse(packet).key
        target = self.client_cancelled(key) or await self._connections.cancel_elsewhere(key)
        if target is None:
            hosts, former = self._upstreams.hosts, self._upstreams.former
            async with asyncio.TaskGroup() as group:
                group.create_task(self.canceller.forward_to_all(hosts, packet, False))
                if former is not None:
                    group.create_task(self.canceller.forward_to_all(former, packet, True))
        elif not isinstance(target, Handled):
            await self.canceller.forward(target, packet)

    def client_cancelled(self, key: bytes) -> Target:
        """Tells the session with this key, if it is here. Returns where to send the cancel."""
        relay = self._by_key.get(key)
        if relay is None:
            return None
        session = relay.session
        unsent = session.has_only_unsent_work()
        relay.report(session.client_cancelled)
        return Handled.HERE if unsent else relay.destination


class _PermitLoginHandler(LoginHandler):
    """Gets a connection permit after Postgres accepts the login, before the client is told."""

    def __init__(
        self,
        client: LoginSocket,
        config: Config,
        hosts: Hosts,
        certificate: Certificate | None,
        connections: Connections,
    ) -> None:
        super().__init__(client, config, hosts, certificate)
        self._connections = connections
        self.permit: ConnectionPermit | None = None

    async def admit(self, login: Login, server: LoginSocket) -> None:
        try:
            self.permit = await self._connections.admit(login.startup.user, login.startup.database)
        except TooManyConnections as error:
            server.write([messages.TERMINATE])
            self.client.write([m for m in login.to_client if m[0] == framing.AUTHENTICATION])
            raise Refused(errors.TOO_MANY_CONNECTIONS, str(error)) from None


class _Client(LoginSocket):
    def __init__(self, proxy: Proxy, late: bool) -> None:
        super().__init__(asyncio.Event())
        self._proxy = proxy
        self._late = late

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        tune_socket(self.transport.get_extra_info("socket"))
        self._proxy.capacity.accept(self)
        self._proxy.spawn(self._proxy.handle_new_client(self, self._late), "login")


def _origin(client: LoginSocket) -> Origin:
    peer = client.transport.get_extra_info("peername")
    # Random, so that it also tells the sessions of replicas apart.
    name = secrets.token_hex(5)
    return (
        Origin(name, unmapped(peer[0]), peer[1])
        if isinstance(peer, tuple)
        else Origin(name, "local")
    )


async def _tell(relays: list[Relay], event: Callable[[Session, float], None]) -> None:
    for number, relay in enumerate(relays, 1):
        relay.report(partial(event, relay.session))
        if number % _TICKED_AT_ONCE == 0:
            await asyncio.sleep(0)


async def wait_for(condition: Callable[[], bool], seconds: float) -> None:
    until = time.monotonic() + seconds
    while not condition() and time.monotonic() < until:
        await asyncio.sleep(0.01)
