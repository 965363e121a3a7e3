"""Decides for each request of the client: send it now, hold it, or refuse it.

Requests without a budget flow as they come. Around one that has a budget there is one Sync unit
in the server at a time. So the transaction status is known when the method of injection is
chosen, the budget is worked out when its turn comes, and a cancel cannot reach a neighbour.
"""

from math import inf
from typing import Final

from pgdeadline.policy.budget import Budget, Transaction, budget_for, inherited_budget
from pgdeadline.policy.rule import Mode
from pgdeadline.session import (
    admission,
    inject,
    kept,
    lock_retry,
    requests,
    retire,
    rolled_back,
    wording,
)
from pgdeadline.session.limits import NONE
from pgdeadline.session.prepared import MAX_NAMES, TEXT_KEPT, with_prepared_tags
from pgdeadline.session.refuse import refuse
from pgdeadline.session.requests import first_command, wait
from pgdeadline.session.run import NOTHING, Carrier, Copy, Purpose, Run
from pgdeadline.session.sparing import sets_timeout
from pgdeadline.session.state import State
from pgdeadline.session.tally import CLIENT_CANCEL, ERROR, EXPIRED, OK, Series
from pgdeadline.sql.statement import Command, Kind, SetLocal, Statement
from pgdeadline.wire import errors

MAX_IN_FLIGHT: Final = 10_000  # further requests wait in the client's socket
# A wait this short is our own overhead. Not charging it keeps a `timeout` the same at each run.
_FREE_WAIT: Final = 0.01
# A Bind this soon after a lone Parse is the same call of the driver, so they share a timeout.
_SAME_CALL: Final = 0.05
_ENDS: Final = (Command.COMMIT, Command.ROLLBACK)
_INSTANT: Final = (Command.BEGIN, Command.SAVEPOINT, Command.RELEASE)
_TOO_MANY_NAMES: Final = errors.error(
    errors.PROGRAM_LIMIT_EXCEEDED,
    f"pgdeadline tracks at most {MAX_NAMES} prepared statements and as many portals a connection",
    hint="Close or DEALLOCATE those that are no longer needed.",
)


def dispatch(s: State, run: Run, message: bytes, now: float) -> bool:
    """False if the request has to wait. It is then read and offered again."""
    if s.slot_used:
        admission.review(s, now)
    done = _dispatch(s, run, message, now)
    if done:
        s.retry = None
        if s.tickets and not s.slot_used:
            admission.note_wait(s, now)
    return done


def _dispatch(s: State, run: Run, message: bytes, now: float) -> bool:
    runs = s.runs
    if s.retry is not None and now < s.retry.at and s.refusal is None:
        s.wake(s.retry.at)
        return wait(s)
    if s.cancel_in_flight or (runs and _runs_alone(s, run)):
        return wait(s)
    changes = s.retire_at <= now or s.policies is not s.context.policies
    if changes and s.between_transactions() and s.turn is None:
        if s.retire_at <= now:
            retire.retire(s)
            return False
        s.adopt_policies(now)
    if s.idle_at <= now:
        rolled_back.observe(s)
    if s.idle_at <= now and s.in_block:
        rolled_back.roll_back(s, now)
        return wait(s)
    gone = s.rolled_back
    if gone is not None:
        if runs:
            return wait(s)
        if not rolled_back.ends_itself(run):
            return rolled_back.answer(s, gone, run, message, now)

    statement = run.statement
    if statement.executes:
        run.statement = statement = with_prepared_tags(s.statements, statement)
    transaction = s.transaction
    if statement is NOTHING:
        run.budget = _commit_budget(s, run, now)
        passive = runs[-1].passive if runs else s.rule.mode is not Mode.ENFORCE
        run.passive = passive and run.budget is None
    elif statement.tags is None and transaction is None and s.rule.plain:
        run.route = s.route
        run.series = s.series or _first_series(s)
    else:
        transaction = _apply_rules(s, run, now)

    budget = run.budget
    careful = budget is not None or s.limits.applied != NONE or run.name != b""
    rule = run.rule
    gated = rule is not None and bool(rule.slots) and admission.needs_slot(s, run)
    if runs and (gated or not _may_follow(s, run, careful)):
        return wait(s)
    if (
        statement.tags is not None
        and statement.tags.problem is not None
        and not (s.warned or run.passive)
    ):
        if runs:
            return wait(s)
        s.warned = True
        s.to_client.append(errors.warning(f"pgdeadline: {statement.tags.problem}"))

    left = inf if budget is None else budget.left(run.started or now, now)
    expired = budget is not None and left < budget.rule.floor
    if gated and rule is not None and not expired and s.refusal is None and run.error is None:
        queued = admission.enqueue(s, run, rule, now)
        if queued:
            return wait(s)
    if expired or _may_be_refused(s, run, now):
        refusal, outcome = _refusal(s, run, left, now)
        if refusal is not None:
            if s.in_block and run.executes and not runs:
                s.transaction = transaction
            return refuse(s, run, refusal, outcome, now)

    if careful:
        requests.flush(s)  # seeing each reply as it happens tells us whose timer runs
    tags = statement.tags
    if tags is not None and tags.deadline is not None and not statement.takes_snapshot:
        message = message if run.passive else inject.without_comments(run, message)
    if budget is not None and budget.rule.lock_attempts > 1 and lock_retry.may_retry(s, run):
        run.retries, run.replay, run.begin_text = True, message, s.begin_text
    ahead = len(s.to_server)
    if s.rolled_back is not None:
        rolled_back.revive(s, s.rolled_back, run)
        s.to_server.append(message)
    elif not careful:
        s.limits.trusted_until = 0.0
        s.to_server.append(message)
    elif not inject.send(s, run, message, left, now):
        return False
    if s.close_unnamed:
        requests.close_unnamed(s, run, ahead)
    if s.kept and not run.plain_select:
        kept.close(s, run, ahead)

    if s.retry is not None:
        lock_retry.resume(run, s.retry)
    s.turn = None
    run.in_block = s.in_block
    run.transaction = s.transaction if first_command(run) in _ENDS else transaction
    requests.mirror(s, run)
    if run.executes or run.binds is not None:
        # A BEGIN adopts what its unit has done so far, which a retry's ROLLBACK would lose.
        first = run.executes and not (s.in_block or s.unit_worked)
        s.begin_text = _lone_begin(run) if first and statement.in_block_after else b""
        s.unit_worked = True
    if s.owes_slot and (gated or not s.in_block):
        s.owes_slot = False
    if run.executes:
        s.transaction = transaction
        if statement.tags is not None and statement.tags.problem is not None:
            s.context.tally.bad_tags += 1
        if statement.in_block_after is not None or first_command(run) is Command.ROLLBACK_TO:
            _steer(s, statement, now)
    requests.push(s, run, now)
    if s.pooled and run.carrier is Carrier.PREFIX:
        inject.absorb_in_pooler(s, run, now)
    return True


def _runs_alone(s: State, run: Run) -> bool:
    """Whether what is in the server must finish first, whatever comes next."""
    last = s.runs[-1]
    statement = last.statement
    if last.purpose is not Purpose.CLIENT or last.error is not None:
        return True
    # Waiting would take a Flush of ours. Whatever is enforced waits for these all the same.
    if last.passive and s.unflushed and (last.copy is Copy.DONE or not statement.copy_in):
        return len(s.runs) >= MAX_IN_FLIGHT
    # If it fails short of its COMMIT or ROLLBACK, the transaction and its limits go on.
    if statement.ends_transaction and last.transaction is not None and last.transaction.enforced():
        return True
    # After these we could read the next statement wrongly, or mistake what a name stands for.
    if last.executes and (
        statement.copy_in
        or statement.changes_dialect
        or statement.prepares
        or statement.deallocates
        or (sets_timeout(statement) and not s.rule.plain and not last.passive)
    ):
        return True
    # A COMMIT is never cancelled, so we must always know whether it is the one that runs.
    commit = run.is_commit() or (last.is_commit() and run.statement is not NOTHING)
    if commit and not last.passive:
        return True
    if run.parses and run.parses in s.statements:
        return True
    return len(s.runs) >= MAX_IN_FLIGHT


def _may_follow(s: State, run: Run, careful: bool) -> bool:
    last = s.runs[-1]
    before = last.budget
    if last.passive != run.passive and run.statement is not NOTHING:
        return False  # a cancel for the one that is enforced must not reach the other
    if run.passive and s.unflushed and before is None and not careful:
        return True
    if s.ready_owed:
        prepared = run.prepared
        if prepared is not None and prepared.pending and run.parses is None:
            return False  # if its Parse is skipped, the name means another statement
        # Behind a pooler a cancel needs our link alive, and then only one unit can be stopped.
        if s.tickets:
            return False  # it may be the end of the transaction that has the slot
        return not (careful or before is not None or (s.pooled and not run.passive))
    if before is None and not careful:
        return True
    if len(s.runs) <= 3 and all(_is_instant(earlier) for earlier in s.runs):
        return before is None or run.budget is not None
    # A cancel meant for the one ahead can land on this one. That is no matter if it fails the
    # same transaction and the server's own timer makes a cancel rare, or if it is the same work.
    return (
        before is not None
        and run.budget is not None
        and run.budget.transaction.due >= before.transaction.due
        and last.executes
        and run.executes
        and last.statement.set_local is run.statement.set_local is SetLocal.ANYWHERE
        and (last.limits[0] != 0 or last.prepared is run.prepared)
    )


def _lone_begin(run: Run) -> bytes:
    whole = len(run.text) < TEXT_KEPT
    return run.text if whole and run.statement.commands == (Command.BEGIN,) else b""


def _is_instant(run: Run) -> bool:
    return run.closes is not None or first_command(run) in _INSTANT


def _apply_rules(s: State, run: Run, now: float) -> Transaction:
    """Gives the run its route and budget. Returns its transaction, with its tags added."""
    statement = run.statement
    turn = run.started = _turn(s, run, now)
    transaction = s.transaction
    begins_anew = first_command(run) in _ENDS and statement.kind is not Kind.CLEANUP
    if transaction is None or begins_anew:
        transaction = Transaction(turn)
    if statement.tags is not None:
        transaction = requests.with_tags(s, transaction, statement.tags, turn)
    run.route = route = transaction.route or s.route
    run.rule = rule = s.policies.rule(s.tenant, route, transaction.tenant)
    run.series = s.context.tally.series(rule.tenant, route, rule.named_route)
    run.passive = rule.mode is not Mode.ENFORCE
    if rule.mode is not Mode.OFF:
        transaction.limit(rule)
        budget = budget_for(statement, transaction, rule, s.sparing.spares(statement))
        if run.passive:
            run.watched = budget
        else:
            run.budget = budget
            if rule.tag_application_name:
                run.name = inject.application_name(s, transaction)
    if run.passive and transaction.enforced():
        run.budget = inherited_budget(statement, transaction)
        run.passive = run.budget is None
    return transaction


def _turn(s: State, run: Run, now: float) -> float:
    turn = now if s.turn is None else s.turn
    parse = s.last_timed
    if (
        parse is not None
        and not parse.executes
        and parse.prepared is run.prepared
        and s.turn is None
        and now - parse.ended < _SAME_CALL
    ):
        turn -= parse.ended - parse.started
    return now if now - turn < _FREE_WAIT and not s.tickets else turn


def _first_series(s: State) -> Series:
    s.series = series = s.context.tally.series(s.rule.tenant, s.route, s.rule.named_route)
    return series


def _commit_budget(s: State, run: Run, now: float) -> Budget | None:
    """A Sync that comes on its own commits the statements before it, so it is timed like them."""
    last = s.last_timed
    if not run.ready or s.in_block or last is None or last.ready or last.budget is None:
        return None
    if not s.unit_executed or s.idle_at <= now:
        return None
    run.route = last.route
    transaction = Transaction(now)
    transaction.due = max(last.budget.transaction.due, now + s.context.cancel_grace)
    transaction.due_source = last.budget.transaction.due_source
    budget = Budget(last.budget.rule, transaction)
    budget.timeout, budget.timeout_source = last.budget.timeout, last.budget.timeout_source
    return budget


def _may_be_refused(s: State, run: Run, now: float) -> bool:
    return (
        s.refusal is not None
        or s.idle_at <= now
        or run.error is not None
        or len(s.statements) >= MAX_NAMES
        or len(s.portals) >= MAX_NAMES
    )


def _refusal(s: State, run: Run, left: float, now: float) -> tuple[bytes | None, int]:
    refusal = s.refusal
    if refusal is not None:
        if refusal[1] != CLIENT_CANCEL or run.statement.kind is not Kind.CLEANUP:
            return refusal
        s.refusal = None
    if run.error is not None:
        return run.error, ERROR
    budget = run.budget
    if budget is not None and left < budget.rule.floor and run.statement is not NOTHING:
        return wording.expired(run, budget, left), EXPIRED
    # A pipeline in autocommit that has sat past its deadline must not commit.
    if s.idle_at <= now and s.transaction is not None and (run.ready or run.closes is None):
        return rolled_back.error_for(s, s.transaction, now), EXPIRED
    new_statement = run.parses or (run.executes and run.statement.prepares)
    if (new_statement and len(s.statements) >= MAX_NAMES) or (
        run.binds and len(s.portals) >= MAX_NAMES
    ):
        return _TOO_MANY_NAMES, ERROR
    return None, OK


def _steer(s: State, statement: Statement, now: float) -> None:
    """Predicts the transaction status. Within a unit that is exact: an error skips the rest."""
    s.unit_steers = True
    after = statement.in_block_after
    if statement.ends_transaction or after is None:
        s.failed = False
        s.tagged_name = b""
        s.limits.forget()
    if statement.ends_transaction:
        s.transaction = requests.next_transaction(s, statement, now) if after else None
    if after is not None:
        s.in_block = after
