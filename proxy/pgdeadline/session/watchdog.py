"""The proxy's own clock: cancels for overdue work and for clients that left, and giving up.

A cancel names a backend, not a statement, and is lost if the backend has not yet begun. So it is
repeated, and nothing more is sent to the server until the cancel's own socket has closed.
"""

from math import inf
from typing import Final

from pgdeadline.policy.rule import Mode
from pgdeadline.session import outcomes, requests, rolled_back, wording
from pgdeadline.session.run import Copy, Purpose, Run
from pgdeadline.session.state import End, Passing, State
from pgdeadline.session.tally import CLIENT_CANCEL, DISCONNECT, ERROR, OK, TIMEOUT
from pgdeadline.wire import messages

_REPEAT_AFTER: Final = (0.02, 0.04, 0.08, 0.16, 0.25)
_FOREVER: Final = 86_400.0  # what is only observed runs to its end, as it would without us
_POOLER_CANCELS: Final = 3
_COPY_FAIL: Final = messages.CopyFail.build(reason=b"stopped by pgdeadline")
_MUST_BE_QUICK: Final = (Purpose.SETTLE, Purpose.ROLL_BACK)


def tick(s: State, now: float) -> None:
    if s.give_up_at <= now:
        give_up(s, now)
        return
    if s.goodbye_at <= now and not s.client_gone:
        abandon(s, now)
    if s.end is not None:
        return
    if s.runs:
        run = s.runs[0]
        if run.due <= now and not s.draining:
            # A backend that is blocked writing to a slow client notices neither timer nor cancel.
            s.draining = s.attention = True
        if run.cancel_at <= now:
            _stop(s, run, now)
        s.wake(run.cancel_at if run.due <= now else run.due)
    elif not s.cancel_in_flight:
        if s.idle_at <= now:
            rolled_back.observe(s)
        if s.idle_at <= now:
            rolled_back.expire(s, now)
        s.wake(s.idle_at)
    bound_own_request(s)
    s.wake(s.give_up_at)
    if not s.client_gone:
        s.wake(s.goodbye_at)


def bound_own_request(s: State) -> None:
    """Our rollback takes no time on a server that is alive."""
    if s.runs and s.runs[-1].purpose in _MUST_BE_QUICK:
        s.give_up_at = min(s.give_up_at, s.runs[-1].sent + s.context.give_up_after)
        s.wake(s.give_up_at)


def _stop(s: State, run: Run, now: float) -> None:
    run.cancel_at = inf
    s.give_up_at = min(s.give_up_at, now + s.context.give_up_after)
    s.wake(s.give_up_at)
    if run.outcome != OK:
        return  # it has failed, and only its ReadyForQuery is to come
    run.stopping = True
    if run.copy is Copy.IN:
        end_copy(s, run)
    if s.key and not s.cancel_in_flight:
        s.cancel_wanted = s.attention = True


def end_copy(s: State, run: Run) -> None:
    """A backend that waits for CopyData takes no notice of a cancel."""
    run.copy = Copy.DONE
    s.to_server.append(_COPY_FAIL)


def cancel_leaves(s: State) -> bool:
    """Whether a cancel whose socket is ready is still wanted. If so it counts as sent."""
    if not (s.cancel_wanted and s.runs):
        return False
    s.cancel_wanted, s.cancel_in_flight = False, True
    s.stopped = s.runs[0]
    s.stopped.cancels += 1
    return True


def cancel_ended(s: State, now: float) -> None:
    """The server has closed the cancel's socket, or it could not be opened."""
    s.cancel_wanted = s.cancel_in_flight = False
    run = s.runs[0] if s.runs else None
    if run is not None and run.stopping:
        if s.client_gone and s.pooled and run.cancels >= _POOLER_CANCELS:
            s.close(End.RESET)  # it is in the pooler's queue, where only this can reach it
        run.cancel_at = now + _REPEAT_AFTER[min(max(run.cancels, 1), len(_REPEAT_AFTER)) - 1]
    elif not s.client_gone:
        s.give_up_at = inf
    s.wake(now)


def client_cancelled(s: State) -> None:
    """The client's own CancelRequest is passing through this process."""
    run = s.runs[0] if s.runs else None
    if run is not None and run.purpose is Purpose.CLIENT:
        run.client_cancelled = True
    elif s.retry is not None or (
        s.held and (run is None or run.purpose is not Purpose.SETTLE) and _holds_statement(s)
    ):
        s.refusal = (wording.USER_CANCEL, CLIENT_CANCEL)


def _holds_statement(s: State) -> bool:
    return s.inbox.size > 0 and s.inbox.gather()[s.inbox.position] in b"QFPBE"


def goodbye(s: State, now: float) -> None:
    """A Terminate. Postgres would finish what came before it, so that gets a moment."""
    if not s.runs:
        s.to_server.append(messages.TERMINATE)
        s.close(End.CLOSE)
    elif s.runs[-1].copy in (Copy.IN, Copy.BOTH):
        abandon(s, now)
    else:
        start_grace(s, now)
        requests.wait(s)


def start_grace(s: State, now: float) -> None:
    grace = _FOREVER if s.runs and s.runs[0].passive else s.context.goodbye_grace
    s.goodbye_at = min(s.goodbye_at, now + grace)
    s.wake(s.goodbye_at)


def shut_down(s: State, now: float) -> None:
    if s.runs:
        last_words = wording.unknown_outcome("the proxy was shut down while it was running")
    else:
        last_words = wording.SHUT_DOWN
    if not s.reply_left:
        s.to_client.append(last_words)
    abandon(s, now)


def abandon(s: State, now: float) -> None:
    s.client_gone = s.draining = s.attention = True
    if s.runs and s.runs[0].passive and s.rule.mode is Mode.OBSERVE and not s.runs[0].is_commit():
        s.runs[0].watched_until = now
    outcomes.count_unfinished(s, DISCONNECT, now)
    chase(s, now)


def chase(s: State, now: float) -> None:
    """Stops what a client that has left is running now."""
    run = s.runs[0] if s.runs else None
    alone = len(s.runs) == 1
    if run is None or run.copy is Copy.BOTH or run.is_commit() or (alone and run.outcome != OK):
        s.close(End.CLOSE)
    elif run.passive or s.runs[-1].passive:
        s.close(End.CLOSE)  # which is all that the server would have seen without us
    elif not s.key or (s.passing_left and s.passing is Passing.FORWARD) or not (alone or s.pooled):
        # One cancel ends one unit. Those buffered behind it would run and commit.
        s.close(End.RESET_AND_CANCEL)
    elif not run.stopping:
        requests.flush(s)
        _stop(s, run, now)


def give_up(s: State, now: float) -> None:
    s.context.tally.give_ups += 1
    run = s.runs[0] if s.runs else None
    if run is None:
        why = "a cancel was never answered, and could still hit the next statement"
        s.log("gave up on a cancel that the server never answered")
    else:
        why = "the server did not stop when its budget ran out, or did not answer"
        s.log("gave up on a statement; its backend may still be running", route=run.route)
    outcomes.count_unfinished(s, TIMEOUT, now, "08007")
    cancel = run is not None and not run.is_commit()
    s.close(End.RESET_AND_CANCEL if cancel else End.RESET, wording.unknown_outcome(why))


def server_lost(s: State, now: float, last_words: bytes = b"") -> None:
    outcomes.count_unfinished(s, ERROR, now)
    s.close(End.CLOSE, last_words)
