"""Errors and notices from the server: whose they are, what caused them, and what they skip."""

from typing import Final

from pgdeadline.session import lock_retry, outcomes, requests, watchdog, wording
from pgdeadline.session.run import Carrier, Copy, Purpose, Run
from pgdeadline.session.state import Retry, State
from pgdeadline.session.tally import CLIENT_CANCEL, ERROR, LOCK_TIMEOUT, TIMEOUT
from pgdeadline.wire import errors, messages
from pgdeadline.wire.errors import CODE, MESSAGE, POSITION, ROUTINE, Fields

# Messages are translated, routine names are not.
_INTERRUPT: Final = b"ProcessInterrupts"
_STANDBY_WAIT: Final = b"RSyncRepWaitForLSN\0"


def on_notice(s: State, message: bytes, now: float) -> bytes | None:
    run = s.runs[0] if s.runs else None
    if run is not None:
        if run.purpose is not Purpose.CLIENT or (run.hidden and run.carrier is not Carrier.PREFIX):
            return b""
        if message.endswith(_STANDBY_WAIT, 0, -1) and (s.stopped or _timer_fired(s, run, now)):
            # The server goes on to report success, for a commit that no standby has.
            run.outcome = TIMEOUT
            outcomes.count(s, run, now, "08007")
            s.log("a cancel cut short the wait for a synchronous standby", route=run.route)
            watchdog.server_lost(s, now)
            return wording.unknown_outcome(
                "the budget ran out while the commit waited for a synchronous standby"
            )
        if run.shift:
            message = _unshifted(message, run.shift)
        if run.retries and lock_retry.is_repeat(run, message):
            return b""
        if run.shift:
            return s.release(message)
    return s.release(message) if s.held_reply else None


def on_error(s: State, message: bytes, now: float) -> bytes:
    fields = errors.read_fields(message)
    if errors.is_fatal(fields):
        watchdog.server_lost(s, now)
        return s.release(message)
    # It may have skipped our SQL, or our Close.
    s.limits.unread, s.limits.trusted_until, s.name_in_doubt = False, 0.0, True
    s.kept_usable = False
    if not s.runs:
        # A timer that fired as the last statement of an open unit ended.
        s.skipping = s.unit_open
        return explain(s, Run(), fields, message, now)
    run = s.runs[0]
    if run.purpose is not Purpose.CLIENT:
        return _on_own_error(s, run, fields, message, now)

    s.close_unnamed |= run.borrows_unnamed and run.hidden != 0
    ours = run.hidden > run.repeated
    if ours and fields.get(CODE) == errors.INSUFFICIENT_PRIVILEGE:
        s.limits.may_call = False
        if run.replay is not None and not run.in_block:
            run.purpose = Purpose.REPLAY
            if run.attempt:
                s.retry = Retry(run.attempt, now, run.repeated, b"", run.notices)
            requests.undo(s, run)
            return b""
    if run.error is not None:
        run.outcome = run.outcome or ERROR
        reply = b"" if run.simple else run.error
        run.error = run.error if run.simple else None
    else:
        if run.shift:
            message = _unshifted(message, run.shift)
            fields = errors.read_fields(message)
        reply = explain(s, run, fields, message, now)
    if run.outcome == LOCK_TIMEOUT and not ours and s.limits.ours(1, run.limits[1]):
        notice = lock_retry.on_lock_timeout(s, run, fields, now)
        if notice is not None:
            return notice
    if run.hidden and run.carrier is Carrier.QUERY:
        # The client's Query follows and meets a failed transaction. This error is its answer.
        run.error = reply
        return b""
    if run.hidden and run.simple and run.carrier is Carrier.EXTENDED:
        s.to_server.append(messages.SYNC)  # the server skips the Query, and its ReadyForQuery
    run.hidden = 0
    if not run.simple and run.outcome == TIMEOUT:
        s.held_reply = b""  # the timer fired between the Execute and its Sync
    s.cancel_wanted = False
    if run.copy is Copy.IN:
        run.copy = Copy.DONE
    if run.loose_syncs:
        _fence(s, run, now)
    elif not run.ready:
        _skip_unit(s, run, now)
    elif not run.simple:
        requests.undo(s, run)
    return s.release(reply)


def explain(s: State, run: Run, fields: Fields, message: bytes, now: float) -> bytes:
    """Sets the run's outcome, and returns its error with our DETAIL if our budget caused it."""
    code, text = fields.get(CODE), fields.get(MESSAGE, b"")
    interrupted = fields.get(ROUTINE) == _INTERRUPT
    run.outcome = ERROR
    if code == errors.LOCK_NOT_AVAILABLE and interrupted:
        run.outcome = LOCK_TIMEOUT
        if run.budget is not None and s.limits.ours(1, run.limits[1]):
            return wording.lock_timed_out(fields, run, run.budget)
    elif code == errors.QUERY_CANCELED:
        by_request = b"user request" in text
        culprit = run if run.stopping else s.stopped
        if culprit is None and interrupted and not by_request:
            culprit = _timer_owner(s, run, text, now)
        elif culprit is None and not run.client_cancelled and _timer_fired(s, run, now):
            culprit = run if interrupted else None  # the server can misname its own late timer
        if s.stopped is not None and interrupted and b"statement timeout" not in text:
            s.context.tally.cancels_effective += 1
        if culprit is not None and culprit.budget is not None:
            run.outcome = TIMEOUT
            return wording.timed_out(fields, culprit, culprit.budget)
        if by_request or run.client_cancelled:
            run.outcome = CLIENT_CANCEL
        elif interrupted:
            run.outcome = TIMEOUT  # by a limit of the session's own
    return message


def _timer_owner(s: State, run: Run, text: bytes, now: float) -> Run | None:
    """The statement whose limit fired in the server, if that limit was ours."""
    # In a pipeline the error of a statement that ended late lands on the next one.
    earlier = s.last_timed
    if _timer_fired(s, run, now):
        return run
    if earlier is not None and not earlier.ready and _timer_fired(s, earlier, earlier.ended):
        return earlier
    return run if b"statement timeout" in text and s.limits.ours(0, run.limits[0]) else None


def _timer_fired(s: State, run: Run, now: float) -> bool:
    limit = run.limits[0]
    return s.limits.ours(0, limit) and now - run.sent >= limit / 1000 - 0.001


def _unshifted(message: bytes, shift: int) -> bytes:
    """With its position counted from the start of the client's text."""
    at = message.find(b"\0" + POSITION, 5) + 2
    after = message.find(b"\0", at)
    if at < 2 or not message[at:after].isdigit() or int(message[at:after]) <= shift:
        return message  # a position within the prefix is one in a prepared statement's text
    body = b"%b%d%b" % (message[5:at], int(message[at:after]) - shift, message[after:])
    return message[:1] + (len(body) + 4).to_bytes(4) + body


def _on_own_error(s: State, run: Run, fields: Fields, message: bytes, now: float) -> bytes:
    subject = run.subject
    if subject is not None and run.error is None:
        subject.stopping |= run.stopping
        run.error = explain(s, subject, fields, message, now)
    run.outcome = ERROR
    run.error = run.error or message
    if not run.ready:
        run.ready = run.in_block = True  # it took the client's open unit down with it
        s.to_server.append(messages.SYNC)
        requests.end_unit(s)
    return b""


def _skip_unit(s: State, failed: Run, now: float) -> None:
    """After an error in an extended message, the server discards everything up to a Sync."""
    runs = s.runs
    skipped = [runs[0]]
    for run in runs[1:]:
        skipped.append(run)
        s.ready_owed -= run.ready
        if run.ready and not run.simple:
            # That Sync now ends the run that failed.
            failed.ready = True
            s.ready_owed += 1
            break
    del runs[1 : len(skipped)]
    first: dict[bytes, Run] = {}
    for run in reversed(skipped):
        s.kept |= run.closes_kept  # that Close is skipped too
        if run.undo is not None:
            first[run.undo[0]] = run
    for run in first.values():
        requests.undo(s, run)
    if not failed.ready:
        outcomes.count(s, requests.pop(s, now), now)
        s.skipping = s.unit_open = True
        # A COMMIT that fails ends the block all the same.
        s.in_block = s.failed = failed.in_block and not (failed.is_commit() and failed.replies == 1)
        s.transaction = failed.transaction if s.in_block else None
        s.last_timed = None
        s.limits.forget()
        requests.rest(s, now)


def _fence(s: State, run: Run, now: float) -> None:
    """A COPY has failed with Syncs sent meanwhile. Those that it had not yet read are answered.

    The error does not say how many that is, so we mark the place with a Sync and a Close of ours.
    """
    outcomes.count(s, requests.pop(s, now), now)
    fence = requests.own_run(Purpose.FENCE)
    fence.ready, fence.replies = True, 1
    fence.outcome, fence.transaction = ERROR, run.transaction
    s.to_server += (messages.SYNC, requests.CLOSE_OURS, messages.SYNC)
    requests.push(s, fence, now)
