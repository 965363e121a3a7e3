"""The short path: one ordinary statement, whole in one read, on a session with nothing pending.

It does what `frontend`, `dispatch`, `inject` and `backend` would do, and leaves the same state, so
either half can be left to them. Each half changes nothing until it knows that it applies.
"""

from math import inf
from typing import Final

from pgdeadline.policy.budget import Transaction, budget_for
from pgdeadline.policy.rule import Mode
from pgdeadline.session import kept, limits, outcomes, requests
from pgdeadline.session.backend import TIGHT
from pgdeadline.session.prepared import Prepared
from pgdeadline.session.run import Carrier, Run
from pgdeadline.session.state import State
from pgdeadline.sql.shapes import find_shape
from pgdeadline.sql.statement import Tags
from pgdeadline.wire import messages
from pgdeadline.wire.framing import (
    BIND,
    BIND_COMPLETE,
    CLOSE_COMPLETE,
    COMMAND_COMPLETE,
    DATA_ROW,
    HEADER,
    NO_DATA,
    PARSE_COMPLETE,
    QUERY,
    READY,
    ROW_DESCRIPTION,
    frame,
    length_at,
    part,
    write_length,
)

_RUN: Final = messages.Execute.build(portal=b"") + messages.SYNC
_DESCRIBE_AND_RUN: Final = frame(b"D", b"P\0") + _RUN
_READY_SIZE: Final = 6


def send(s: State, data: bytes, now: float) -> bool:
    size = len(data)
    if size < 2 * HEADER or not _is_calm(s, now):
        return False
    stop = 1 + length_at(data, 1)
    deadline = 0.0
    if data[0] == QUERY and stop == size and not (s.statements and b"" in s.statements):
        text = data[HEADER : size - 1]
        shape = find_shape(text, s.dialect)
        if shape is None:
            return False
        run = Run()
        run.statement, run.text, run.plain_select = shape.statement, text, shape.plain_select
        run.simple = True
        if shape.has_deadline():
            deadline = shape.deadline(text)
            if not deadline:
                return False
    elif data[0] == BIND and stop < size and data[HEADER] == 0:
        prepared = _bound(s, data, stop)
        if prepared is None:
            return False
        run = Run()
        run.statement, run.text, run.prepared = prepared.statement, prepared.text, prepared
        run.plain_select = prepared.plain_select is True
        run.binds, run.replies = b"", 2 if size - stop == len(_RUN) else 3
    else:
        return False
    run.executes = run.ready = run.short = True
    run.in_block = s.in_block

    tags = run.statement.tags
    if tags is None and s.transaction is None and s.rule.plain:
        series = s.series
        if series is None or s.kept or s.limits.applied != limits.NONE:
            return False
        run.route, run.series = s.route, series
        s.limits.trusted_until = 0.0
        s.to_server.append(data)
    elif not _send_timed(s, run, tags, deadline, data, now):
        return False
    if s.in_block:
        s.begin_text = b""
        requests.mirror(s, run)
    requests.push(s, run, now)
    return True


def _is_calm(s: State, now: float) -> bool:
    return not (
        s.runs
        or s.held
        or s.inbox.size
        or s.passing_left
        or s.reply_left
        or s.skipping
        or s.unit_open
        or s.failed
        or s.cancel_in_flight
        or s.close_unnamed
        or s.owes_slot
        or s.replication
        or s.rolled_back is not None
        or s.refusal is not None
        or s.idle_at <= now
        or s.retire_at <= now
        or s.policies is not s.context.policies
    )


def _bound(s: State, data: bytes, stop: int) -> Prepared | None:
    """The ordinary statement that a Bind of the unnamed portal names, if it is run and synced."""
    rest = len(data) - stop
    tail = _RUN if rest == len(_RUN) else _DESCRIBE_AND_RUN
    if rest != len(tail) or not data.endswith(tail):
        return None
    after = HEADER + 1
    while after < stop and data[after] != 0:
        after += 1
    prepared = s.statements.get(data[HEADER + 1 : after])
    return prepared if prepared is not None and prepared.ordinary else None


def _send_timed(
    s: State, run: Run, tags: Tags | None, deadline: float, data: bytes, now: float
) -> bool:
    """In a burst of plain SELECTs, or in a block that has the same limits in force already."""
    known, transaction = s.limits, s.transaction
    if s.in_block:
        if transaction is None or tags is not None or s.kept:
            return False
    elif run.plain_select and known.is_trusted(now) and not s.pooled:
        transaction = Transaction(now)
    else:
        return False
    if tags is not None:
        if tags.problem is not None or tags.tenant is not None:
            return False
        if tags.deadline is not None:
            transaction.deadline = (deadline or tags.deadline) - s.context.epoch
        transaction.route = tags.route
        transaction.request_id, transaction.traceparent = tags.request_id, tags.traceparent
    route = transaction.route or s.route
    if transaction.tenant is not None:
        return False
    rule, series = s.route_rule, s.route_series
    if series is None or route != s.last_route:
        s.last_route = route
        s.route_rule = rule = s.policies.rule(s.tenant, route)
        s.route_series = series = s.context.tally.series(rule.tenant, route, rule.named_route)
    if rule.mode is not Mode.ENFORCE or rule.slots or rule.tag_application_name:
        return False
    transaction.limit(rule)
    budget = budget_for(run.statement, transaction, rule, s.sparing.spared)
    if budget is None or not rule.set_local:
        return False
    left = budget.left(now, now)
    if left < rule.floor or left == inf:
        return False
    wanted = (limits.milliseconds(left), limits.milliseconds(budget.lock_left(left)))
    if not (known.ours(0, wanted[0]) and known.ours(1, wanted[1])):
        return False

    if s.in_block:
        if not known.holds(wanted):
            return False
        run.limits = known.applied
        known.trusted_until = 0.0
        s.to_server.append(data)
    else:
        run.limits, run.replay = wanted, data
        if run.simple:
            prefix, run.hidden = limits.prefix(wanted[0], wanted[1])
            run.carrier, run.shift = Carrier.PREFIX, len(prefix)
            length = write_length(len(data) - 1 + len(prefix))
            s.to_server.append(b"".join([b"Q", length, prefix, run.text, data[-1:]]))
        else:
            kept.send(s, run, wanted[0], wanted[1])
            s.to_server.append(data)
    run.rule, run.route, run.series = rule, route, series
    run.budget, run.transaction = budget, transaction
    return True


def answer(s: State, run: Run, data: bytes, now: float) -> bool:
    """Takes the replies if they are all here, say that it succeeded, and came in good time."""
    run.short = False
    last = len(data) - _READY_SIZE
    if last < 0 or data[last] != READY or data[last + HEADER] != s.status:
        return False
    if len(s.runs) != 1 or s.held or s.unit_open or s.draining or s.replies.size or s.reply_left:
        return False
    if run.stopping or (run.limits[0] and run.limits[0] / 1000 - (now - run.sent) < TIGHT):
        return False
    hidden, start, position = run.hidden, 0, 0
    while position < last:
        kind = data[position]
        position += 1 + length_at(data, position + 1)
        if hidden:
            if kind == COMMAND_COMPLETE or PARSE_COMPLETE <= kind <= CLOSE_COMPLETE:
                hidden -= 1
            elif kind != DATA_ROW and kind != ROW_DESCRIPTION:
                return False
            start = position
        elif kind not in (DATA_ROW, ROW_DESCRIPTION, COMMAND_COMPLETE, BIND_COMPLETE, NO_DATA):
            return False
    if position != last or hidden or length_at(data, last + 1) != HEADER:
        return False
    s.to_client.append(part(data, start, len(data)))
    s.runs.pop()
    s.ready_owed = 0
    s.last_timed = None
    s.note_activity(now)
    outcomes.count(s, run, now)
    requests.rest(s, now)
    return True
