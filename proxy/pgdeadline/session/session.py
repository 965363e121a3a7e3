"""One logged-in connection, as a state machine that does no I/O and reads no clock.

The caller reports bytes, closes and timers, each with the time. After each call it writes
`to_server` and `to_client`, makes sure that it will call `tick` by `wake_at`, and, if `attention`
is set, looks at `end`, `cancel_wanted`, `held`, `draining`, `events` and `stops`.

Every reply belongs to a request, and every request to the client or to the proxy. `runs` is that
queue. The client's bytes become requests in `frontend`; `dispatch` sends, holds or refuses each;
`inject` puts its budget into the server; `backend` matches the replies, and `failure` follows the
server through errors; `watchdog` steps in when time runs out or the client leaves.
"""

from math import inf

from pgdeadline.session import admission, backend, frontend, retire, watchdog, wording
from pgdeadline.session.state import State
from pgdeadline.wire import messages
from pgdeadline.wire.framing import ProtocolError


class Session(State):
    def client_data(self, data: bytes, now: float) -> None:
        if self.end is None and not self.client_gone:
            self.inbox.add(data)
            if self.held:
                self.attention = True  # the caller bounds the inbox
            else:
                frontend.pump(self, now)
                self.review_slots(now)

    def server_data(self, data: bytes, now: float) -> None:
        if self.end is None:
            try:
                backend.read(self, data, now)
            except ProtocolError as error:
                backend.refuse_server(self, str(error), now)
            if self.client_gone:
                self.to_client.clear()
            if self.held or self.client_gone:
                self._go_on(now)
            self.review_slots(now)

    def tick(self, now: float) -> None:
        self.wake_at = inf
        if self.held:
            self._go_on(now)
        if self.end is None:
            watchdog.tick(self, now)
        if self.end is None and not self.client_gone:
            reloaded = self.policies is not self.context.policies
            if reloaded and self.between_transactions() and self.turn is None:
                self.adopt_policies(now)
            retire.tick(self, now)
        self.review_slots(now)

    def review_slots(self, now: float) -> None:
        """Call this too once `end` is set, by whatever way."""
        if self.tickets:
            admission.review(self, now)

    def client_closed(self, now: float) -> None:
        """Nothing more will come from the client."""
        if self.end is None and not self.client_gone:
            if self.queued is None and self.retry is None and frontend.holds_terminate(self):
                watchdog.start_grace(self, now)
            else:
                watchdog.abandon(self, now)

    def server_closed(self, now: float) -> None:
        if self.end is None:
            why = "the connection to the server was lost while it was running"
            watchdog.server_lost(self, now, wording.unknown_outcome(why) if self.runs else b"")

    def cancel_leaves(self) -> bool:
        """Call with the cancel's socket open. Send the request only if this returns True."""
        return self.end is None and watchdog.cancel_leaves(self)

    def cancel_ended(self, now: float) -> None:
        """The server has closed the cancel's socket, or nothing was sent on it."""
        if self.end is None:
            watchdog.cancel_ended(self, now)

    def client_cancelled(self, now: float) -> None:
        watchdog.client_cancelled(self)
        self.wake(now)

    def drain(self, now: float) -> None:
        """The proxy is exiting. The session ends as soon as it is between transactions."""
        self.proxy_stops = True
        self.tick(now)

    def shut_down(self, now: float) -> None:
        """The proxy is exiting, and cannot wait."""
        if self.end is None and not self.client_gone:
            watchdog.shut_down(self, now)

    def give_up(self, now: float) -> None:
        """The caller can hold no more for a client whose budget has run out."""
        if self.end is None:
            watchdog.give_up(self, now)

    def probe_client(self) -> None:
        """A close hides behind input that we are not reading, but a write to it draws a reset."""
        name = b"standard_conforming_strings"
        if self.end is None and not self.reply_left and name in self.parameters:
            status = messages.ParameterStatus.build(name=name, value=self.parameters[name])
            self.to_client.append(status)

    def _go_on(self, now: float) -> None:
        if self.end is not None:
            return
        if self.client_gone:
            watchdog.chase(self, now)
        # What we answer ourselves must not land inside a row.
        elif not self.reply_left:
            frontend.pump(self, now)
            watchdog.bound_own_request(self)
