"""Sends the cancels that one session wants, and lends its connection to a storm of others."""

import asyncio
from collections.abc import Callable, Coroutine
from time import monotonic

from pgdeadline.net.cancel import Canceller, Outcome
from pgdeadline.net.storm import Login, Waiting, settle
from pgdeadline.net.upstream import Destination
from pgdeadline.session.ending import End
from pgdeadline.session.session import Session


class SessionCancels:
    def __init__(
        self,
        canceller: Canceller,
        session: Session,
        destination: Destination,
        report: Callable[[Callable[[float], None]], None],
        spawn: Callable[[Coroutine[None, None, None]], None],
        follow_timer: Callable[[], None],
    ) -> None:
        self._canceller = canceller
        self._session = session
        self._destination = destination
        self._report = report
        self._spawn = spawn
        self._follow_timer = follow_timer
        self._cancelling = False
        self._missed = False  # so the next one goes as a CancelRequest, which finds any backend
        self._taken: list[Waiting] = []  # the others' cancels that this connection is sending

    def attend(self) -> None:
        session = self._session
        signalled = session.take_signalled()
        if signalled is not None:
            self._settle(signalled)
        if session.is_free_for_bulk():
            asyncio.get_running_loop().call_soon(self._report, self._send_bulk)
        elif session.wants_cancel() and not self._cancelling:
            self._cancelling = True
            self._spawn(self._cancel())

    def close(self, end: End) -> None:
        """A backend that has said FATAL sends no more signals. One that is only cut off may."""
        ended = end is End.CLOSE and not self._session.has_lost_link()
        self._settle([] if ended else None)

    def _login(self) -> Login:
        return self._destination.address, self._session.server(), self._session.account()[0]

    def _settle(self, signalled: list[int] | None) -> None:
        settle(self._taken, signalled)
        self._taken = []

    def _send_bulk(self, now: float) -> None:
        session = self._session
        if session.is_free_for_bulk():
            if session.can_send_bulk() and self._canceller.storms.is_on(self._login()):
                self._taken = self._canceller.storms.take(self._login())
            session.send_bulk([waiting.victim for waiting in self._taken], now)

    async def _cancel(self) -> None:
        session, in_bulk = self._session, None
        if not (self._missed or session.is_pooled()):
            in_bulk = Waiting(self._login(), session.as_victim(), self._cancel_leaves)
        outcome = await self._canceller.cancel(
            self._destination,
            session.key(),
            session.tenant(),
            session.has_cancelled(),
            session.wants_cancel,
            self._cancel_leaves,
            in_bulk,
        )
        self._cancelling, self._missed = False, outcome is Outcome.MISSED
        if outcome is Outcome.UNANSWERED:
            self._report(session.give_up)
        elif outcome is Outcome.UNREACHABLE:
            self._report(session.cancel_failed)
        elif outcome is Outcome.MISSED:
            self._report(session.cancel_missed)
        else:
            self._report(session.cancel_ended)

    def _cancel_leaves(self) -> bool:
        leaves = self._session.cancel_leaves(monotonic())
        if leaves and self._canceller.storms.is_on(self._login()):
            self._session.offer_for_bulk()
        self._follow_timer()  # the wait for the server begins
        return leaves
