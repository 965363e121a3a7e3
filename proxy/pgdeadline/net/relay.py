"""Runs one session between its two sockets: no task and no await on the data path."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from math import inf
from time import monotonic
from typing import Final, Protocol, cast

from pgdeadline.net.beat import BEAT
from pgdeadline.net.cancel import Canceller
from pgdeadline.net.flow import Flow, reset
from pgdeadline.net.liveness import bytes_taken, has_unread_data, has_vanished
from pgdeadline.net.memory import Memory
from pgdeadline.net.session_cancels import SessionCancels
from pgdeadline.net.upstream import Destination
from pgdeadline.observe.incidents import log_entries
from pgdeadline.observe.tracing import SessionTrace, trace_session
from pgdeadline.session.ending import End
from pgdeadline.session.session import Session

_UPLOAD_STEP: Final = 1024  # less is SQL of ours, which even a frozen backend's kernel takes
_TIMER_STEP: Final = 0.001  # uvloop rounds to this, and would spin on a shorter delay
_now: Final = monotonic  # compiled code would look an imported name up at each call

log = logging.getLogger("pgdeadline")


class Host(Protocol):
    """What a relay needs of the proxy that it belongs to."""

    canceller: Canceller
    memory: Memory
    spoken: "set[Relay]"

    def spawn(self, work: Coroutine[None, None, None]) -> None: ...

    def ended(self, relay: "Relay") -> None: ...

    def notify_decided(self) -> None: ...


class Relay:
    """Also the protocol of the client's socket. It has no base class, so that it compiles well."""

    def __init__(
        self,
        host: Host,
        session: Session,
        destination: Destination,
        client: asyncio.Transport,
        server: asyncio.Transport,
    ) -> None:
        self.session = session
        self.destination = destination
        self.mark_commit: Callable[[bool], None] | None = None
        self._trace: SessionTrace | None = trace_session(
            session.oversight.origin.id, session.real_pid()
        )
        self._host = host
        self._spoken = host.spoken
        self._loop = asyncio.get_running_loop()
        self._client = client
        self._server = server
        self.flow = Flow(session, host.memory, client, server, self.report)
        self._cancels: SessionCancels | None = None  # most sessions never need one
        self._taken = 0  # by the server, at the last look
        self._closed = False
        self._armed = inf
        self._timer: asyncio.Handle | None = None
        session.on_slot_decided(self._wake)
        client.set_protocol(cast(asyncio.Protocol, self))
        server.set_protocol(cast(asyncio.Protocol, _ServerProtocol(self)))

    def data_received(self, data: bytes) -> None:
        try:
            if self._trace is not None:
                self._trace.from_client(data)
            self.session.client_data(data, _now())
            self.flow.note_read(len(data))
            self._act()
        except Exception:
            self._crash()

    def server_data(self, data: bytes) -> None:
        try:
            if self._trace is not None:
                self._trace.from_server(data)
            self.session.server_data(data, _now())
            self.flow.note_read(len(data))
            self._act()
        except Exception:
            self._crash()

    def report(self, event: Callable[[float], None]) -> None:
        """Calls a session's handler for an event other than data, and acts on the result."""
        if self._closed:
            return
        try:
            self._look_at_server()
            event(_now())
            self._act()
        except Exception:
            self._crash()

    def eof_received(self) -> bool:
        self.report(self.session.client_closed)
        # It may still be reading the replies to what it sent ahead of a Terminate.
        return self._client.get_extra_info("ssl_object") is None

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost(self._client)
        self.flow.note_client_full(False)
        self.report(self.session.client_closed)
        self.flow.apply_backpressure()

    def pause_writing(self) -> None:
        self.flow.note_client_full(True)
        self.flow.apply_backpressure()

    def resume_writing(self) -> None:
        self.flow.note_client_full(False)
        self.flow.apply_backpressure()

    def server_full(self, full: bool) -> None:
        self.flow.note_server_full(full)
        self.flow.apply_backpressure()

    def server_lost(self) -> None:
        self._lost(self._server)
        self.report(self.session.server_closed)

    def drop_vanished_peers(self) -> None:
        for transport in (self._client, self._server):
            if not transport.is_closing() and has_vanished(transport.get_extra_info("socket")):
                reset(transport)

    def _lost(self, transport: asyncio.Transport) -> None:
        if self.flow.note_lost(transport):
            self._host.ended(self)

    def _act(self) -> None:
        session = self.session
        if self._closed:
            return
        out = session.take_for_server()
        if out is not None:
            self._spoken.add(self)
            if self.mark_commit is not None:
                self.mark_commit(session.may_be_committing())
            if self._trace is not None:
                self._trace.to_server(out)
            self.flow.write_to_server(out)
        out = session.take_for_client()
        if out is not None:
            if self._trace is not None:
                self._trace.to_client(out)
            self.flow.write_to_client(out)
        if self.flow.needs_attention() or session.needs_attention():
            self._attend()
        self._follow_timer()

    def _follow_timer(self) -> None:
        wake_at = self.session.wake_at()
        if wake_at < self._armed:
            self._arm(wake_at)

    def _look_at_server(self) -> None:
        """Finds the signs of life that no event reports, or that a busy loop has yet to."""
        session = self.session
        if not session.follows_server() or self._server.is_closing():
            return
        before, self._taken = self._taken, bytes_taken(self._server)
        if self._taken - before >= _UPLOAD_STEP:
            session.server_took_data(_now())
        if has_unread_data(self._server):
            session.server_has_data(_now())

    def _attend(self) -> None:
        session = self.session
        self._look_at_server()
        self.flow.follow_large_messages()
        if self.flow.has_drained_too_much():
            session.give_up(_now())
            self._client.abort()
        if self._trace is not None:
            self._trace.note_hold(session.hold_reason())
        log_entries(session.take_log())
        if self._cancels is None and session.wants_cancel():
            self._cancels = SessionCancels(
                self._host.canceller, session, self.destination, self.report,
                self._host.spawn, self._follow_timer,
            )  # fmt: skip
        if self._cancels is not None:
            self._cancels.attend()
        end = session.end()
        if end is not None:
            self._close(end)
        self.flow.apply_backpressure()
        self._host.notify_decided()  # at once, so that Postgres is never left idle

    def _arm(self, at: float) -> None:
        """The one timer is reset only to fire earlier, so most statements never touch it."""
        if self._timer is not None:
            self._timer.cancel()
        delay = at - _now()
        if delay > 2 * BEAT:  # most are no longer needed by then, and the rest are set again
            early = (self._loop.time() + delay) % BEAT  # the loop's clock may have another origin
            at, delay = at - early, delay - early
        self._armed = at
        self._timer = self._loop.call_later(max(delay, _TIMER_STEP) if delay > 0 else 0, self._tick)

    def _wake(self) -> None:
        self.report(self.session.tick)

    def _tick(self) -> None:
        self._armed, self._timer = inf, None
        if self.session.wake_at() > _now() + _TIMER_STEP:  # what it was set for has ended
            self._follow_timer()
        else:
            self.report(self.session.tick)

    def _close(self, end: End) -> None:
        if self._closed:
            return
        self._closed, self._armed = True, -inf
        if self._timer is not None:
            self._timer.cancel()
        if end is not End.CLOSE:
            reset(self._server)
        self.session.forget_input()
        self.flow.close()
        if end is End.RESET_AND_CANCEL and self.session.key():
            key, tenant = self.session.key(), self.session.tenant()
            self._host.spawn(self._host.canceller.after_reset(self.destination, key, tenant))
        if self._cancels is not None:
            self._cancels.close(end)
            self._cancels = None  # it would form a cycle
        self.session.on_slot_decided(None)
        self._host.ended(self)

    def _crash(self) -> None:
        log.exception("internal error; closing this connection only")
        session = self.session
        session.crash(_now())
        final_replies = session.take_for_client()
        if final_replies is not None:
            self.flow.write_to_client(final_replies)
        self._close(session.end() or End.RESET)
        self._host.notify_decided()


class _ServerProtocol:
    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self.data_received = relay.server_data

    def eof_received(self) -> bool:
        return False

    def connection_lost(self, exc: Exception | None) -> None:
        self._relay.server_lost()

    def pause_writing(self) -> None:
        self._relay.server_full(True)

    def resume_writing(self) -> None:
        self._relay.server_full(False)
