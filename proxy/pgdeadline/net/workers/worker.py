"""A worker process: a Proxy whose parent gives it clients, policies, permits and slots."""

import asyncio
import contextlib
import mmap
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Awaitable, Coroutine
from functools import partial
from typing import Final

import uvloop

from pgdeadline.net.cancel import Target
from pgdeadline.net.collector import Collector
from pgdeadline.net.connections import ConnectionPermit, Connections, TooManyConnections
from pgdeadline.net.reload import index
from pgdeadline.net.server import MAX_STOP_TIME, Proxy
from pgdeadline.net.status import Status
from pgdeadline.net.upstream import Destination
from pgdeadline.net.workers import messages as m
from pgdeadline.net.workers.channel import Channel
from pgdeadline.net.workers.commits import marks_in
from pgdeadline.net.workers.gates import RemoteGates
from pgdeadline.net.workers.shared import Cells
from pgdeadline.observe.logs import set_up_logging
from pgdeadline.policy.tenant import Tenant

_ALIVE_EVERY: Final = 0.25
_MAX_CANCEL_WAIT: Final = 2.0  # then Postgres gets the cancel all the same


class _RemoteConnections(Connections):
    def __init__(self, channel: Channel, committing: mmap.mmap) -> None:
        super().__init__()
        self._committing = committing
        self._channel = channel
        self._permit_ids: dict[ConnectionPermit, int] = {}

    async def admit(self, user: str, database: str) -> ConnectionPermit:
        permit_id = self._channel.new_call_id()
        try:
            reply = await self._channel.ask(permit_id, m.Admit(permit_id, user, database))
            if isinstance(reply, str):
                raise TooManyConnections(reply)
        except BaseException:
            self._channel.send(m.Release(permit_id))
            raise
        permit = ConnectionPermit(user, database, "", partial(self._committing.__setitem__, reply))
        self._permit_ids[permit] = permit_id
        return permit

    def release(self, permit: ConnectionPermit | None) -> None:
        if permit is not None and permit in self._permit_ids:
            self._channel.send(m.Release(self._permit_ids.pop(permit)))

    def opened(self, permit: ConnectionPermit | None, key: bytes, destination: Destination) -> None:
        if permit is not None:
            self._channel.send(m.Opened(self._permit_ids[permit], key, destination))

    def login_ended(self) -> None:
        self._channel.send(m.LoginEnded())

    async def cancel_elsewhere(self, key: bytes) -> Target:
        target: Target = None
        call_id = self._channel.new_call_id()
        with contextlib.suppress(OSError):
            async with asyncio.timeout(_MAX_CANCEL_WAIT):
                target = await self._channel.ask(call_id, m.Cancel(call_id, key))
        return target


class Worker:
    _proxy: Proxy
    _status: Status

    def __init__(self, clients: socket.socket, committing: mmap.mmap, cells: Cells) -> None:
        self._clients = clients
        self._channel = Channel(self._receive)
        self._connections = _RemoteConnections(self._channel, committing)
        self._gates = RemoteGates(self._channel.send, cells)
        self._tenants: list[Tenant] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._started = False
        self._drain, self._hurry = asyncio.Event(), asyncio.Event()

    async def run(self, link: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGTERM, self._drain.set)
        await loop.connect_accepted_socket(lambda: self._channel, link)
        self._spawn(self._follow_parent())
        with Collector(lambda: self._proxy.holdings() if self._started else 0).running():
            await self._drain.wait()
            if self._started:
                self._say_alive()
                while self._take_client():
                    pass
                await self._proxy.drain(self._hurry)
                await self._proxy.stop()
        # The loop runs on while it shuts down, and can finish no work that starts then.
        self._channel.stop_receiving()
        loop.remove_reader(self._clients.fileno())

    async def _follow_parent(self) -> None:
        await self._channel.closed.wait()
        self._drain.set()
        self._hurry.set()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _receive(self, message: m.Message) -> None:
        match message:
            case m.Decided():
                self._gates.receive(message)
                self._proxy.notify_decided()
            case m.Cancel(call_id, key):
                self._channel.send(m.Reply(call_id, self._proxy.client_cancelled(key)))
            case m.Start():
                self._start(message)
            case m.Policy(tenant):
                self._tenants.append(tenant)
            case m.Adopt(call_id):
                self._spawn(self._adopt(call_id, self._tenants))
                self._tenants = []
            case m.AdoptUpstream(upstream):
                self._proxy.adopt_upstream(upstream)
            case m.ReloadCertificates():
                self._proxy.reload_certificates()
            case m.Report(parts):
                self._spawn(self._report(parts))
            case m.Stop(call_id, selector, until):
                self._spawn(self._reply(call_id, self._proxy.overseer.cancel(selector, until)))
            case m.Behind(call_id, server, accounts):
                self._spawn(self._reply(call_id, self._proxy.overseer.behind(server, accounts)))
            case m.Found(findings):
                self._proxy.overseer.take_findings(findings)
            case m.Drain():
                self._drain.set()
            case m.Hurry():
                self._hurry.set()

    def _start(self, start: m.Start) -> None:
        set_up_logging(start.log_format, start.log_level)
        self._proxy = Proxy(start.config, self._connections, self._gates)
        self._proxy.begin()
        self._status = Status(self._proxy.tally, self._proxy.relays)
        if start.config.monitor is not None:
            self._spawn(
                self._proxy.overseer.watch_for_waits(partial(self._channel.send, m.MayWait()))
            )
        self._started = True
        self._clients.setblocking(False)
        asyncio.get_running_loop().add_reader(self._clients.fileno(), self._take_client)
        self._spawn(self._stay_alive())

    def _take_client(self) -> bool:
        try:
            data, fds, _, _ = socket.recv_fds(self._clients, 1, 1)
        except BlockingIOError:
            return False
        if fds:
            self._proxy.take(socket.socket(fileno=fds[0]), data == m.LATE)
        elif data:  # out of descriptors, so the kernel closed it
            self._connections.login_ended()
        else:
            asyncio.get_running_loop().remove_reader(self._clients.fileno())
        return bool(data)

    async def _stay_alive(self) -> None:
        while True:
            self._say_alive()
            self._gates.tick(time.monotonic())
            await asyncio.sleep(_ALIVE_EVERY)

    def _say_alive(self) -> None:
        self._channel.send(m.Alive(self._drain.is_set()))

    async def _adopt(self, call_id: int, tenants: list[Tenant]) -> None:
        await self._proxy.adopt(await asyncio.to_thread(index, tenants, self._proxy.config.timeout))
        self._channel.send(m.Reply(call_id, None))

    async def _reply(self, call_id: int, work: Awaitable[object]) -> None:
        self._channel.send(m.Reply(call_id, await work))

    async def _report(self, parts: frozenset[str]) -> None:
        snapshot = await self._status.snapshot(parts)
        await self._channel.send_all(map(m.Counted, snapshot["routes"]))
        await self._channel.send_all(map(m.CountedQuery, snapshot["queries"]))
        await self._channel.send_all(map(m.ListedSession, snapshot["sessions"]))
        snapshot["routes"], snapshot["queries"], snapshot["sessions"] = [], [], []
        self._channel.send(m.Reported(snapshot))


def _end_with_parent() -> None:
    """Exits even if the event loop is stuck. Standard input closes when the parent ends."""
    os.read(0, 1)
    time.sleep(MAX_STOP_TIME)
    os._exit(1)


def main() -> None:
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    link, clients, marks, loans = map(int, sys.argv[1:])
    with open(loans, "rb") as file:
        worker = Worker(socket.socket(fileno=clients), marks_in(marks), Cells(file))
        uvloop.run(worker.run(socket.socket(fileno=link)))


if __name__ == "__main__":
    main()
