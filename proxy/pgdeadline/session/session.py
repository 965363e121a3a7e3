"""One logged-in connection, as a state machine that does no I/O and reads no clock.

The caller reports bytes, closes and timers, each with the time. After each report it writes the
output for both sides and makes sure that it will call `tick` by `wake_at`. If `needs_attention`,
it also looks at `end`, `wants_cancel`, `is_holding`, `must_read_server` and `take_log`.

Each call does a bounded amount of work. If more is left, `wake_at` is in the past.

docs/internals.md follows a query through the parts. `Request`, `Job` and `Injection` never change
once made, and only `Responder` records progress in an `Execution`.
"""

from collections.abc import Callable
from math import inf
from typing import Final

from pgdeadline.protocol.client_reader import ClientReader
from pgdeadline.protocol.login import Login
from pgdeadline.protocol.parameters import Parameters
from pgdeadline.protocol.prepared import Names, PreparedNames
from pgdeadline.protocol.reply_queue import ReplyQueue
from pgdeadline.protocol.reply_stream import ReplyStream
from pgdeadline.protocol.server_state import Batch, ServerState
from pgdeadline.session import wording
from pgdeadline.session.aborted import AbortedTransaction
from pgdeadline.session.admission import Admission
from pgdeadline.session.blame import Blame
from pgdeadline.session.budgets import Budgets
from pgdeadline.session.bulk_cancel import BulkCancel, Victim
from pgdeadline.session.context import Backend, Context, UpstreamTraits
from pgdeadline.session.dispatcher import Dispatcher
from pgdeadline.session.ending import Client, End, Ending
from pgdeadline.session.execution import Failure, Queue, has_work
from pgdeadline.session.finisher import Finisher
from pgdeadline.session.giving_way import DdlGuard
from pgdeadline.session.guard import Guard
from pgdeadline.session.idle import IdleTimers
from pgdeadline.session.injector import TimeoutInjector
from pgdeadline.session.outcomes import CLIENT_CANCEL
from pgdeadline.session.oversight import Oversight
from pgdeadline.session.presence import Presence
from pgdeadline.session.reporter import Event, Reporter, Stopped
from pgdeadline.session.reservation import Reservation
from pgdeadline.session.responder import Responder
from pgdeadline.session.rollback import IdleRollback
from pgdeadline.session.scheduler import Scheduler
from pgdeadline.session.sender import Sender
from pgdeadline.session.view import Origin
from pgdeadline.session.waiting import Reason, Waiting
from pgdeadline.session.watchdog import Watchdog
from pgdeadline.wire.framing import IDLE
from pgdeadline.wire.large import Large

_UNKNOWN: Final = Origin()


class Session:
    def __init__(
        self,
        context: Context,
        login: Login,
        upstream: UpstreamTraits,
        now: float = 0.0,
        origin: Origin = _UNKNOWN,
        own_port: int = 0,
        discard: Callable[[Names], None] | None = None,
    ) -> None:
        startup = login.startup
        self._context = context
        backend = self._backend = Backend(login, upstream, own_port)
        self._account = (startup.user, startup.database)
        self._server_closed = False
        # The protocol.
        reader = self._reader = ClientReader()
        queue: Queue = ReplyQueue()
        self._queue = queue
        stream = self._stream = ReplyStream()
        state = self._state = ServerState()
        names = self._names = PreparedNames(discard)
        parameters = self._parameters = Parameters(login.parameters)
        # The owners of what budgets add to it.
        waiting = self._waiting = Waiting()
        reporter = self._reporter = Reporter(context.tally, origin.id, backend, parameters)
        injector = TimeoutInjector(state, backend)
        guard: Guard | None = None
        if (protector := context.protector) is not None and not startup.replication:
            connection = protector.connect(
                startup.user, startup.database, parameters.application(), origin.host, now
            )
            ddl = DdlGuard(protector, connection, backend, state, injector, waiting, reporter)
            guard = Guard(protector, connection, queue, state, waiting, ddl)
        self._guard = guard
        budgets = self._budgets = Budgets(context, startup, origin, state, names, parameters, guard)
        reservation = Reservation(backend, state)
        watchdog = self._watchdog = Watchdog(context, backend, queue)
        aborted = AbortedTransaction()
        bulk = self._bulk = BulkCancel()
        idle = self._idle = IdleTimers(context, queue, state, budgets, aborted, waiting, now)
        blame = Blame(context.tally, injector, watchdog, reporter)
        presence = self._presence = Presence(context.tally, queue, state)
        admission = self._admission = Admission(context, state, reporter)
        ending = self._ending = Ending(
            context, backend, queue, stream, watchdog, waiting, bulk, reporter
        )
        # The steps of a request, which work through those.
        scheduler = Scheduler(
            context, backend, queue, names, budgets, injector, admission, reservation, watchdog,
            waiting, guard,
        )  # fmt: skip
        sender = self._sender = Sender(
            context, backend, queue, stream, state, names, parameters, budgets, injector,
            reservation, watchdog, aborted, idle, reporter,
        )  # fmt: skip
        rollback = self._rollback = IdleRollback(
            context, reader, queue, stream, state, names, budgets, admission, aborted, idle,
            sender, reporter,
        )  # fmt: skip
        self._dispatcher = Dispatcher(
            backend, reader, queue, stream, state, names, parameters, budgets, admission, watchdog,
            aborted, idle, waiting, scheduler, sender, rollback, ending, guard,
        )  # fmt: skip
        finisher = Finisher(
            backend, queue, stream, state, names, parameters, budgets, injector, reservation,
            watchdog, blame, aborted, idle, waiting, bulk, sender, reporter, ending,
        )  # fmt: skip
        self._responder = Responder(
            context, backend, reader, queue, stream, state, names, parameters, budgets, injector,
            watchdog, blame, finisher, ending,
        )  # fmt: skip
        self.oversight = Oversight(
            context, origin, queue, budgets, watchdog, waiting, aborted, idle, presence, reporter,
            rollback, ending, guard,
        )  # fmt: skip

    # What the caller reports.

    def client_data(self, data: bytes, now: float) -> None:
        if self._ending.takes_requests():
            self._reader.add(data)
            if not (self.is_holding() or self._server_closed):
                self._dispatcher.advance(now)
                self._review(now)

    def server_data(self, data: bytes, now: float) -> None:
        if self._ending.end() is None:
            self._watchdog.note_heard(now)
            self._read_server(data, now)
            self._go_on(now)

    def tick(self, now: float) -> None:
        """Call it at `wake_at`, when a slot is decided, and after a reload."""
        if self._stream.is_behind() and self._ending.end() is None:
            self._read_server(b"", now)
            if self._server_closed:
                self.server_closed(now)
        if self._ending.end() is None:
            self._watchdog.tick(now)
            self._ending.tick(now)
        self._go_on(now)
        if self._ending.takes_requests():
            if self._transaction_due() <= now:
                self._rollback.expire(now, has_request=False)
            elif self._session_due() <= now:
                self._ending.terminate(self._idle.farewell(now))
            self._review(now)

    def client_closed(self, now: float) -> None:
        """Nothing more will come from the client."""
        if self._ending.takes_requests():
            if self._waiting.retry() is None and self._reader.holds_terminate():
                self._ending.start_grace(now)
            else:
                self._ending.abandon(now)
            self._review(now)

    def server_closed(self, now: float) -> None:
        self._server_closed = True
        if self._ending.end() is None and not self._stream.is_behind():  # its last words come first
            why = "the connection to the server was lost while it was running"
            idle = not has_work(self._queue) or self._bulk.is_running()
            self._ending.lose_server(b"" if idle else wording.unknown_outcome(why), now)
            self._review(now)

    def cancel_leaves(self, now: float) -> bool:
        """Call with the cancel's socket open. Send the request only if this returns True."""
        return self._ending.end() is None and self._watchdog.cancel_leaves(now)

    def cancel_ended(self, now: float) -> None:
        """The server has closed the cancel's socket, or nothing was sent on it."""
        self._watchdog.cancel_ended(now)
        self.tick(now)

    def cancel_failed(self, now: float) -> None:
        """The cancel's socket could not be opened."""
        self._watchdog.note_failed_dial()
        self.cancel_ended(now)

    def cancel_missed(self, now: float) -> None:
        """It was sent in bulk, and reached nothing."""
        self._watchdog.note_missed_cancel()
        self._watchdog.note_heard(now)  # the server did answer, however long that took
        self.cancel_ended(now)

    def offer_for_bulk(self) -> None:
        """Call `send_bulk` once it `is_free_for_bulk`. Until then even an orphan is kept."""
        self._bulk.offer()

    def send_bulk(self, victims: list[Victim], now: float) -> None:
        """Cancels these backends, if there are any. `take_signalled` will have the answer."""
        if victims:
            self._bulk.note_sent()
            self._sender.cancel_in_bulk(victims, now)
        else:
            self._bulk.withdraw()
            self._go_on(now)

    def server_took_data(self, now: float) -> None:
        """More of what was written has reached it. Report this while `follows_server`."""
        self._watchdog.note_upload(now)

    def server_has_data(self, now: float) -> None:
        """It has sent what the caller has yet to read. Report this while `follows_server`."""
        self._watchdog.note_heard(now)

    def client_cancelled(self, now: float) -> None:
        """The client's own CancelRequest is passing through this process."""
        first = self._queue.first()
        if first is not None and first.subject.own_purpose is None:
            self._watchdog.note_client_cancel()
        elif self._waiting.job() is not None:
            self._waiting.note_refusal(Failure(wording.USER_CANCEL, CLIENT_CANCEL))
            self.tick(now)

    def drain(self, now: float) -> None:
        """The proxy is exiting. The session ends as soon as it is between transactions."""
        self._idle.close_when_idle("pgdeadline is shutting down")
        self.tick(now)

    def evict(self, why: str, now: float) -> None:
        """The same, since its server is no longer the primary that it wanted."""
        self._idle.close_when_idle(f"the server is no longer the primary: {why}")
        self.tick(now)

    def shut_down(self, now: float) -> None:
        """The proxy is exiting, and cannot wait."""
        if self._ending.takes_requests():
            self._ending.shut_down(now)
            self._review(now)

    def give_up(self, now: float) -> None:
        """A cancel was never answered, or the caller can hold no more for a slow client."""
        if self._ending.end() is None:
            self._ending.give_up(now)
            self._review(now)

    def crash(self, now: float) -> None:
        """A call has raised an exception."""
        self._ending.crash()
        self._leave(now)

    def probe_client(self, now: float) -> None:
        """A close hides behind input that we are not reading, but a write to it draws a reset."""
        if self._ending.end() is None and not self._stream.is_mid_row():
            self._stream.write(self._parameters.unchanged_report())

    def forget_input(self) -> None:
        """After the end, so that a large text or many names do not wait for the last reference."""
        self._names.forget_all()
        self._reader.clear()
        report = self._stream.large()
        if report is not None:
            report.drop()

    def on_slot_decided(self, notify: Callable[[], None] | None) -> None:
        """`notify` has to call `tick`."""
        self._admission.on_decided(notify)
        if self._guard is not None:
            self._guard.on_woken(notify)

    # What the caller has to do.

    def take_for_server(self) -> list[bytes] | None:
        return self._queue.take_output() if self._queue.has_output() else None

    def take_for_client(self) -> list[bytes] | None:
        return self._stream.take_output() if self._stream.has_output_to_send() else None

    def wake_at(self) -> float:
        if self._stream.is_behind():
            return 0.0
        if not self._ending.takes_requests():
            return min(self._watchdog.wake_at(), self._ending.wake_at())
        if self._dispatcher.is_behind() or (
            self._reader.is_lexing() and self._waiting.retry() is None
        ):
            return 0.0
        at = min(self._watchdog.wake_at(), self._ending.wake_at())
        at = min(at, self._waiting.until())
        return min(at, min(self._transaction_due(), self._session_due()))

    def needs_attention(self) -> bool:
        return (
            not self._ending.takes_requests()
            or self._watchdog.is_urgent()
            or self.is_holding()
            or self._stream.is_behind()
            or self._reader.large() is not None
            or self._stream.large() is not None
            or self._reporter.has_entries()
            or self._bulk.needs_attention()
            or bool(self._context.gates.decided)
            or (self._guard is not None and self._guard.has_woken_any())
        )

    def end(self) -> End | None:
        return self._ending.end()

    def wants_cancel(self) -> bool:
        return self._ending.end() is None and self._watchdog.wants_cancel()

    def has_cancelled(self) -> bool:
        """Whether the cancel that it wants is a repeat."""
        return self._watchdog.cancels_landed() > 0

    def is_free_for_bulk(self) -> bool:
        stopped = self._queue.is_empty() and not self._watchdog.is_cancel_in_flight()
        return self._bulk.is_offered() and stopped and self._ending.end() is None

    def can_send_bulk(self) -> bool:
        """Whether SQL of ours would disturb no transaction and no request of the client's."""
        backend = self._backend
        if backend.is_pooled() or backend.replication or self._state.batch() is not Batch.NONE:
            return False
        if self._ending.client() is Client.GONE:
            return True
        return self._idle.is_between_transactions() and self._reader.is_between_messages()

    def take_signalled(self) -> list[int] | None:
        return self._bulk.take_signalled()

    def has_lost_link(self) -> bool:
        return self._server_closed

    def follows_server(self) -> bool:
        return self._watchdog.follows_server()

    def is_holding(self) -> bool:
        """Whether more input from the client would only pile up."""
        return (
            self._waiting.reason() is not None
            or self._dispatcher.is_behind()
            or self._reader.is_lexing()
        )

    def is_behind_server(self) -> bool:
        """The same for the server."""
        return self._stream.is_behind()

    def large_text(self) -> Large | None:
        """The caller finds room for it before it reads more from the client."""
        return self._reader.large()

    def large_reply(self) -> Large | None:
        return self._stream.large()

    def backlog(self) -> int:
        return self._reader.backlog()

    def holdings(self) -> int:
        """How many names and unanswered requests it keeps."""
        return self._names.size() + self._queue.size()

    def must_read_server(self) -> bool:
        """Even if the client is slow: a backend that is blocked writing notices no cancel."""
        return self._watchdog.is_urgent() or self._ending.client() is Client.GONE

    def take_log(self) -> list[Event | Stopped]:
        return self._reporter.take_entries()

    # What the caller may ask.

    def key(self) -> bytes:
        return self._backend.key

    def server(self) -> int:
        """Only sessions that agree in this can cancel for each other."""
        return self._backend.server()

    def as_victim(self) -> Victim:
        backend = self._backend
        return backend.pid, backend.asked_at() if backend.server() else backend.own_port

    def real_pid(self) -> int | None:
        return self._backend.real_pid()

    def is_inside(self) -> bool:
        """Whether it has a statement or a transaction in Postgres."""
        return self._presence.is_inside()

    def application(self) -> str:
        return self._parameters.application()

    def is_pooled(self) -> bool:
        return self._backend.is_pooled()

    def account(self) -> tuple[str, str]:
        """The user and the database."""
        return self._account

    def tenant(self) -> str:
        return self._budgets.tenant().name

    def client(self) -> Client:
        return self._ending.client()

    def hold_reason(self) -> Reason | None:
        return self._waiting.reason()

    def is_active(self) -> bool:
        """Whether the client's next replies depend on the server."""
        return has_work(self._queue)

    def is_in_transaction(self) -> bool:
        return self._state.status() != IDLE

    def may_be_committing(self) -> bool:
        return self._sender.may_be_committing()

    def has_only_unsent_work(self) -> bool:
        """Then a client's cancel ends here. In Postgres it could only hit a later statement."""
        first = self._queue.first()
        unsent = first is None or first.subject.waits_for_pooler
        if self._bulk.is_running():
            return True
        return self._waiting.retry() is not None or (unsent and self._waiting.job() is not None)

    def _read_server(self, data: bytes, now: float) -> None:
        gone = self._ending.client() is Client.GONE
        self._responder.read(data, now)
        if gone:
            self._stream.take_output()

    def _go_on(self, now: float) -> None:
        """Something has happened that a held request, or an orphan, may have been waiting for."""
        if self._ending.takes_requests():
            if self.is_holding() and not self._server_closed:
                if self._guard is not None:
                    self._guard.note_replies(now)
                self._dispatcher.advance(now)
            self._dispatcher.adopt_reload()
            self.oversight.follow_policies(now)
        elif self._ending.end() is None:
            self._ending.stop_orphan(now)
        self._review(now)

    def _review(self, now: float) -> None:
        ending, admission = self._ending, self._admission
        # Work ahead of a Terminate runs if a slot is free, but does not queue for one.
        if ending.takes_requests() and ending.client() is Client.LEAVING and admission.is_queued():
            ending.abandon(now)
        if self._backend.is_pooled() and ending.takes_requests():
            self._sender.tail.send(now)
        if ending.end() is None:
            admission.review(has_work(self._queue), now)
            self._presence.update(now)
            if self._guard is not None:
                self._guard.update(self._presence.is_inside(), now)
        else:
            self._leave(now)

    def _leave(self, now: float) -> None:
        self._presence.leave(now)
        self._admission.release(now)
        if self._guard is not None:
            self._guard.close(now)

    def _transaction_due(self) -> float:
        return inf if self._watchdog.is_cancel_in_flight() else self._idle.transaction_due()

    def _session_due(self) -> float:
        return (
            self._idle.session_due(has_input=False) if self._reader.is_between_messages() else inf
        )
