"""The parent: hands clients to workers, replaces those that die, and keeps what they share."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Coroutine
from dataclasses import replace
from time import monotonic
from typing import Final

from pgdeadline.net.cancel import Canceller, Target
from pgdeadline.net.capacity import cancel_window
from pgdeadline.net.config import Config, Upstream
from pgdeadline.net.connections import Connections, TooManyConnections
from pgdeadline.net.server import MAX_STOP_TIME, wait_for
from pgdeadline.net.upstream import Connectors
from pgdeadline.net.workers import messages as m
from pgdeadline.net.workers.channel import Channel
from pgdeadline.net.workers.child import Child, WorkerSession
from pgdeadline.net.workers.commits import MAX_MARKS
from pgdeadline.net.workers.gates import tell_decided
from pgdeadline.net.workers.loans import Lender
from pgdeadline.net.workers.overseer import WorkersOverseer
from pgdeadline.observe.snapshot import Snapshot, paced
from pgdeadline.observe.totals import Totals
from pgdeadline.policy.bans import Bans
from pgdeadline.policy.gate import Gates
from pgdeadline.policy.policies import Policies
from pgdeadline.policy.rule import Mode
from pgdeadline.session.tally import Tally

_FIRST_BACKOFF: Final = 0.1
_MAX_BACKOFF: Final = 5.0
_STEADY_AFTER: Final = 10.0  # a worker that lived this long is replaced without backoff
_MAX_ANSWER_WAIT: Final = 1.0
_COLLECT_EVERY: Final = 5.0  # a worker that dies loses what it counted since the last collection
_FULL: Final = "too many connections for one pgdeadline worker"

log = logging.getLogger("pgdeadline")


class WorkerFailed(Exception):
    """A worker ended before the proxy had started."""


class Parent:
    def __init__(self, config: Config, log_format: str, log_level: str) -> None:
        self.config = config
        self.tally = Tally()
        self._start = m.Start(config, log_format, log_level)
        self._canceller = Canceller(
            Connectors(), config.connect_timeout, self.tally, cancel_window()
        )
        self._policies = Policies(timeout=config.timeout)
        self._connections = Connections()
        self._gates = Gates()
        self._lender = Lender(self._gates)
        self.tally.gates, self.tally.would_queue = self._gates.tenants, self._gates.would_queue
        self._totals = Totals()
        self._children: set[Child] = set()
        self.bans = Bans()
        self.overseer = WorkersOverseer(self._children, self.bans)
        self._collecting = asyncio.Lock()
        self._owners: dict[bytes, Child] = {}  # by cancel key
        self._supervisors: list[asyncio.Task[None]] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._cancels: set[asyncio.Task[None]] = set()
        self._ending = asyncio.Event()
        self._deaths = 0

    async def start(self) -> None:
        """Returns once every worker takes clients. Raises WorkerFailed."""
        self._supervisors = [
            asyncio.create_task(self._keep_one_worker_running()) for _ in range(self.config.workers)
        ]
        while sum(child.ready for child in self._children) < self.config.workers:
            if self._deaths:
                raise WorkerFailed
            await asyncio.sleep(0.01)
        if self.config.metrics:
            self._spawn(self._keep_collecting())

    def has_workers(self) -> bool:
        return any(child.responsive and not child.draining for child in self._children)

    def holdings(self) -> int:
        """What clients keep here, for the `Collector`."""
        return sum(len(child.sessions) for child in self._children)

    def take(self, client: socket.socket) -> bool:
        ending = self._ending.is_set()
        able = (c for c in self._children if c.responsive and (ending or not c.draining))
        return any(child.hand(client, ending) for child in sorted(able, key=Child.load))

    async def adopt(self, policies: Policies) -> None:
        """Only the parent reads the files, so a new worker too gets the last good set."""
        self._policies = policies
        self._lender.recall_all(monotonic())
        self._gates.adopt(policies.slots, monotonic())
        tell_decided(self._gates)
        self._totals.named = {n for t in policies.tenants.values() for n in t.route_index.names}
        await self._connections.recount(policies)
        for child in self._children:
            child.outdated.set()

    def adopt_upstream(self, upstream: Upstream) -> None:
        self._start = self._start._replace(config=replace(self.config, upstream=upstream))
        self._tell_all(m.AdoptUpstream(upstream))

    def reload_certificates(self) -> None:
        self._tell_all(m.ReloadCertificates())

    async def snapshot(self, own: Snapshot, parts: frozenset[str]) -> Snapshot:
        async for tenant, counts in paced(own["gates"].items()):
            counts["in_use"] = self._lender.in_use(tenant)
        async with self._collecting:
            await self._collect(parts)
            snapshot = await self._totals.add_up(own)
        if "queries" not in parts:
            snapshot["queries"] = []
        return snapshot

    async def drain(self, hurry: asyncio.Event) -> None:
        self._ending.set()
        self._tell_all(m.Drain())
        await wait_for(lambda: hurry.is_set() or self._all_gone(), self.config.drain_timeout)

    async def stop(self) -> None:
        self._ending.set()
        self._tell_all(m.Drain())
        self._tell_all(m.Hurry())
        await wait_for(lambda: not any(c.responsive for c in self._children), MAX_STOP_TIME)
        for child in self._children:
            child.kill()
        await asyncio.gather(*self._supervisors)
        await self._canceller.wait_at_exit(lambda: not self._cancels)
        for task in (*self._tasks, *self._cancels):
            task.cancel()

    def _all_gone(self) -> bool:
        return all(supervisor.done() for supervisor in self._supervisors)

    def _tell_all(self, message: m.Message) -> None:
        for child in self._children:
            child.channel.send(message)

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _keep_one_worker_running(self) -> None:
        backoff = 0.0
        while not self._ending.is_set():
            began = monotonic()
            fields: dict[str, object]
            try:
                child = Child(self._receive, self._lender)
            except OSError as error:
                fields = {"cause": error.strerror}
            else:
                fields = {"pid": child.process.pid, "status": await self._run(child)}
            if self._ending.is_set():
                return
            self._deaths += 1
            steady = monotonic() - began > _STEADY_AFTER
            backoff = 0.0 if steady else min(max(backoff * 2, _FIRST_BACKOFF), _MAX_BACKOFF)
            fields["after_ms"] = round(backoff * 1000)
            log.error("a worker ended; starting another", extra={"fields": fields})
            await wait_for(self._ending.is_set, backoff)

    async def _run(self, child: Child) -> int:
        await child.connect()
        if self._ending.is_set():
            child.kill()
        child.channel.send(self._start)
        self.overseer.welcome(child)
        self._children.add(child)
        self._totals.join(child.share)
        updating = self._spawn(self._keep_updated(child))
        await child.channel.closed.wait()
        updating.cancel()
        self._children.remove(child)
        self._totals.leave(child.share)
        child.reported.set()
        child.tickets.leave_all(monotonic())
        child.cells.close()
        sessions = dict(child.sessions)
        for permit_id in sessions:
            self._release(child, permit_id)
        status = await child.reap()  # only now is it sure to send no more COMMITs
        with child.committing:
            for session in sessions.values():
                if session.key and not child.committing[session.mark_index]:
                    self._stop_backend(session)
        return status

    async def _keep_updated(self, child: Child) -> None:
        with contextlib.suppress(ConnectionError):
            while True:
                child.outdated.clear()
                await child.channel.send_all(map(m.Policy, self._policies.tenants.values()))
                call_id = child.channel.new_call_id()
                await child.channel.ask(call_id, m.Adopt(call_id))
                child.ready = True
                await child.outdated.wait()

    def _stop_backend(self, session: WorkerSession) -> None:
        """Postgres does not notice a closed socket while it works."""
        if session.permit is None or session.destination is None:
            return
        tenant = self._policies.for_login(session.permit.user, session.permit.database)
        if tenant.mode is Mode.ENFORCE:
            cancel = self._canceller.after_reset(session.destination, session.key, tenant.name)
            task = asyncio.create_task(cancel)
            self._cancels.add(task)
            task.add_done_callback(self._cancels.discard)

    def _receive(self, child: Child, message: m.Message) -> None:
        match message:
            case m.Enter() | m.Leave() | m.Return() | m.Runs():
                child.tickets.receive(message, monotonic())
            case m.LoginEnded():
                child.pending_logins -= 1
            case m.Admit():
                child.add_session(message.call_id)
                self._spawn(self._admit(child, message))
            case m.Opened(permit_id, key, destination):
                child.sessions[permit_id].key, child.sessions[permit_id].destination = (
                    key,
                    destination,
                )
                self._owners[key] = child
            case m.Release(permit_id):
                self._release(child, permit_id)
            case m.Cancel():
                self._spawn(self._pass_cancel(child.channel, message))
            case m.Alive(draining):
                child.heard_at, child.draining = monotonic(), draining
            case m.Counted(counts):
                self._totals.count(child.share, counts)
            case m.CountedQuery(query):
                child.share.queries.append(query)
            case m.ListedSession(row):
                child.share.sessions.append(row)
            case m.MayWait():
                self.overseer.note_wait()
            case m.Reported(snapshot):
                child.share.complete(snapshot)
                child.reported.set()

    async def _admit(self, child: Child, asked: m.Admit) -> None:
        try:
            permit = await self._connections.admit(asked.user, asked.database)
        except TooManyConnections as refusal:
            child.channel.send(m.Reply(asked.call_id, str(refusal)))
            return
        if session := child.sessions.get(asked.call_id):
            session.permit = permit
            child.channel.send(
                m.Reply(
                    asked.call_id, session.mark_index if session.mark_index < MAX_MARKS else _FULL
                )
            )
        else:  # the login or the worker ended meanwhile
            self._connections.release(permit)

    def _release(self, child: Child, permit_id: int) -> None:
        session = child.sessions.pop(permit_id)
        child.free_mark_indexes.append(session.mark_index)
        self._connections.release(session.permit)
        if self._owners.get(session.key) is child:
            del self._owners[session.key]

    async def _pass_cancel(self, asker: Channel, asked: m.Cancel) -> None:
        target: Target = None
        if owner := self._owners.get(asked.key):
            call_id = owner.channel.new_call_id()
            with contextlib.suppress(OSError):
                async with asyncio.timeout(_MAX_ANSWER_WAIT):
                    target = await owner.channel.ask(call_id, m.Cancel(call_id, asked.key))
        asker.send(m.Reply(asked.call_id, target))

    async def _keep_collecting(self) -> None:
        while True:
            await asyncio.sleep(_COLLECT_EVERY)
            async with self._collecting:
                await self._collect(frozenset())
            await self._totals.compact()

    async def _collect(self, parts: frozenset[str]) -> None:
        parts |= {"queries"}  # the last report is what counts of a worker that dies
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_MAX_ANSWER_WAIT * 2):
                await asyncio.gather(*(_report(c, parts) for c in self._children if c.responsive))


async def _report(child: Child, parts: frozenset[str]) -> None:
    await child.reported.wait()  # a report already under way could miss recent events
    if child.channel.closed.is_set():
        return
    child.reported.clear()
    child.channel.send(m.Report(parts))
    await child.reported.wait()
