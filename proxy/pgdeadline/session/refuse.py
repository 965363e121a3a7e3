"""Fails a statement without running it, just as an error from the server would have."""

from typing import Final

from pgdeadline.session import outcomes, requests
from pgdeadline.session.run import Run
from pgdeadline.session.state import State
from pgdeadline.wire import messages

# Only a real error fails the server's transaction. This text is what its log shows.
_BAD_SQL: Final = b"pgdeadline refused a statement"
_BAD_QUERY: Final = messages.Query.build(sql=_BAD_SQL)
_BAD_UNNAMED: Final = messages.Parse.build(name=b"", sql=_BAD_SQL)
_BAD_NAMED: Final = messages.Parse.build(name=requests.NAME, sql=_BAD_SQL)


def refuse(s: State, run: Run, error: bytes, outcome: int, now: float) -> bool:
    """False if it has to wait for earlier requests."""
    if s.runs:
        return requests.wait(s)
    run.outcome = outcome
    run.started = run.started or now
    outcomes.count(s, run, now)
    s.turn = s.refusal = None
    s.note_activity(now)
    # A Query or an unnamed Parse destroys the unnamed statement even when it fails.
    destroys_unnamed = run.parses == b"" or (run.simple and not run.function_call)
    if s.retry is not None and s.retry.repeated:
        destroys_unnamed = False  # the client has seen its Parse succeed
    if s.rolled_back is not None or not (s.unit_open or (s.in_block and not s.failed)):
        s.close_unnamed |= destroys_unnamed
        s.to_client.append(error)
        if run.simple or (run.ready and not s.unit_open):
            s.to_client.append(ready(s))
        elif run.ready:
            sync(s, now)
        else:
            s.skipping = True
        requests.rest(s, now)
        return True
    bad = Run()
    bad.error, bad.simple, bad.ready = error, run.simple, run.ready
    bad.transaction, bad.in_block = s.transaction, s.in_block
    if run.simple:
        s.to_server.append(_BAD_QUERY)
    else:
        bad.replies = 1
        s.to_server.append(_BAD_UNNAMED if destroys_unnamed else _BAD_NAMED)
        if run.ready:
            s.to_server.append(messages.SYNC)
    requests.push(s, bad, now)
    return True


def ready(s: State) -> bytes:
    """A ReadyForQuery with the status that the client should see."""
    return messages.READY[s.status if s.rolled_back is None else s.rolled_back.status]


def sync(s: State, now: float) -> None:
    """Answers a client's Sync, with the server's help only if it has a unit to end."""
    if not s.unit_open:
        s.to_client.append(ready(s))
        return
    run = Run()
    run.ready = True
    s.to_server.append(messages.SYNC)
    requests.push(s, run, now)
