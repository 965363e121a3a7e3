"""The replies to the proxy's own requests, none of which reaches the client as it is."""

from pgdeadline.session import limits, outcomes, requests, rolled_back, watchdog, wording
from pgdeadline.session.run import Purpose, Run
from pgdeadline.session.state import State
from pgdeadline.session.tally import ERROR, OK
from pgdeadline.wire import framing, messages
from pgdeadline.wire.framing import IDLE


def on_reply(s: State, run: Run, kind: int, message: bytes, now: float) -> bytes:
    if run.purpose is Purpose.FENCE and run.replies:
        return _before_fence(s, run, kind, message)
    if kind == framing.DATA_ROW:
        run.rows += (message,)
    elif kind == framing.READY:
        requests.pop(s, now)
        requests.note_status(s, run, message[-1], now)
        return _answered(s, run, now)
    elif kind in b"123C" and not run.simple:
        run.replies -= 1
        if not run.replies and not run.ready:
            return _answered(s, requests.pop(s, now), now)
    return b""


def _before_fence(s: State, fence: Run, kind: int, message: bytes) -> bytes:
    """Every ReadyForQuery before our Close is the client's, except the last."""
    if kind == framing.READY:
        earlier, fence.replay = fence.replay, message
        fence.loose_syncs += 1
        return earlier or b""
    if kind == framing.CLOSE_COMPLETE:
        fence.replies = 0
        s.skipping = fence.loose_syncs == 1  # none of the client's Syncs has counted yet
    return b""


def _answered(s: State, run: Run, now: float) -> bytes:
    purpose, subject, reply = run.purpose, run.subject, b""
    if purpose is Purpose.REPLAY:
        s.inbox.put_back(run.replay or b"")
        s.read_ahead = s.reader = None
        s.turn, s.held = run.started, True
        if s.retry is not None and s.status != IDLE:
            s.begin_text, s.tagged_name = s.retry.begin, b""
            anew = requests.own_run(Purpose.CHAIN)
            requests.send_own(s, anew, (b"ROLLBACK", s.retry.begin), now)
    elif purpose is Purpose.SETTLE and subject is not None:
        if run.rows:
            s.limits.read_own(run.rows[0])
        outcomes.count(s, subject, now)
        reply = run.error + messages.READY[s.status] if run.error else run.replay or b""
    elif subject is not None:
        _learn(s, run, subject)
    elif purpose in (Purpose.ROLL_BACK, Purpose.CHAIN) and run.outcome != OK:
        if s.status != IDLE or purpose is Purpose.CHAIN:
            watchdog.server_lost(s, now)
            return wording.unknown_outcome("the transaction could not be rolled back")
    elif purpose is Purpose.ROLL_BACK and s.rolled_back is not None:
        if len(run.rows) != 3:
            raise framing.ProtocolError("SHOW returned no row")
        rolled_back.note_characteristics(s.rolled_back, _values(run))
    if s.turn is None:
        requests.rest(s, now)
    return reply


def _learn(s: State, question: Run, subject: Run) -> None:
    """Takes the answer that a statement was waiting for."""
    known = s.limits
    if question.error is not None:
        # If it was cancelled, or has failed the client's transaction, the statement must say so.
        if subject.outcome != ERROR or s.status != IDLE or question.in_block:
            s.refusal = (question.error, subject.outcome)
        if subject.outcome != ERROR:
            return
    values = [] if question.error is not None else _values(question)
    if question.purpose is Purpose.ASK_PRIVILEGE:
        known.may_call = values == [b"t"]
        if values and limits.columns_of(question.rows[0], 1)[1:] not in ([], [b"%d" % s.pid]):
            s.pooled = True  # the key that we were given is not this backend's
        return
    try:
        statement_timeout, lock_timeout = map(limits.read_setting, values)
        known.shown = (statement_timeout, lock_timeout)
    except (ValueError, framing.ProtocolError):
        known.usable = False


def _values(run: Run) -> list[bytes]:
    return [limits.columns_of(row, 1)[0] for row in run.rows]
