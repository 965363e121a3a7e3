"""A transaction that sat idle past its deadline: rolling it back, and standing in for it after.

The server is idle from then on, so anything that we let through would commit by itself. Until
the client ends the transaction we answer for the server, in a way that no driver or ORM can take
for a commit.
"""

from math import inf
from typing import Final

from pgdeadline.policy.budget import Transaction
from pgdeadline.policy.rule import Mode
from pgdeadline.session import outcomes, requests, wording
from pgdeadline.session.refuse import ready, refuse, sync
from pgdeadline.session.run import NOTHING, Carrier, Purpose, Run
from pgdeadline.session.state import End, Passing, RolledBack, State
from pgdeadline.session.tally import EXPIRED, Series
from pgdeadline.sql.statement import Command
from pgdeadline.wire import errors, framing, messages
from pgdeadline.wire.framing import FAILED, HEADER, IN_BLOCK

# The chain keeps the transaction's characteristics readable, even if it had failed.
_ROLL_BACK: Final = (
    b"ROLLBACK AND CHAIN",
    b"SHOW transaction_isolation",
    b"SHOW transaction_read_only",
    b"SHOW transaction_deferrable",
    b"ROLLBACK",
)
_TAGS: Final = {
    Command.ROLLBACK: messages.CommandComplete.build(tag=b"ROLLBACK"),
    Command.ROLLBACK_TO: messages.CommandComplete.build(tag=b"ROLLBACK"),
    Command.RELEASE: messages.CommandComplete.build(tag=b"RELEASE"),
}
_ANSWERED: Final = frozenset([Command.COMMIT, *_TAGS])
_SAVEPOINT_COMMANDS: Final = (Command.ROLLBACK_TO, Command.RELEASE)


def observe(s: State) -> None:
    """Where the policy only observes, counts the rollback instead, once, and calls it off."""
    transaction = s.transaction
    if transaction is None or transaction.rule is None or transaction.rule.mode is Mode.ENFORCE:
        return
    s.idle_at = inf
    if not transaction.observed:
        transaction.observed = True
        _series(s, transaction).would_stop += 1


def _series(s: State, transaction: Transaction) -> Series:
    rule = transaction.rule or s.rule
    return s.context.tally.series(rule.tenant, transaction.route or s.route, rule.named_route)


def expire(s: State, now: float) -> None:
    """The client has said nothing more, and the transaction's time is up."""
    mid_message = s.passing_left and s.passing is Passing.FORWARD
    if s.in_block and not mid_message and (s.skipping or not s.unit_suspended):
        roll_back(s, now)
        return
    s.context.tally.transactions_rolled_back += 1
    s.log("closed a session whose unsynced transaction sat idle past its deadline")
    last_words = errors.fatal(
        errors.IDLE_IN_TRANSACTION_TIMEOUT,
        "terminating connection due to idle-in-transaction timeout",
        _detail(s, s.transaction or Transaction(now), now),
    )
    s.close(End.CLOSE, last_words)


def roll_back(s: State, now: float) -> None:
    transaction = s.transaction or Transaction(now)
    status = FAILED if s.failed or s.skipping else IN_BLOCK
    s.rolled_back = RolledBack(transaction, error_for(s, transaction, now), status)
    s.context.tally.transactions_rolled_back += 1
    s.sparing.end_transaction(False)
    s.log(
        "rolled back an idle transaction",
        tenant=(transaction.rule or s.rule).tenant,
        route=transaction.route or s.route,
        request_id=transaction.request_id,
    )
    if s.unit_open:
        requests.send_own(s, requests.own_run(Purpose.ABSORB), (), now)
    requests.send_own(s, requests.own_run(Purpose.ROLL_BACK), _ROLL_BACK, now)


def note_characteristics(state: RolledBack, shown: list[bytes]) -> None:
    isolation, read_only, deferrable = shown
    state.begin = b"BEGIN ISOLATION LEVEL %b READ %b %b" % (
        isolation,
        b"ONLY" if read_only == b"on" else b"WRITE",
        b"DEFERRABLE" if deferrable == b"on" else b"NOT DEFERRABLE",
    )


def error_for(s: State, transaction: Transaction, now: float) -> bytes:
    return errors.error(
        errors.QUERY_CANCELED, wording.STATEMENT_TIMEOUT, _detail(s, transaction, now)
    )


def _detail(s: State, transaction: Transaction, now: float) -> str:
    if transaction.due <= now:
        budget = wording.duration(max(0.0, transaction.due - transaction.began))
        cause = f"its budget of {budget} from {transaction.due_source} ran out"
    else:
        budget = wording.duration(transaction.idle_limit)
        cause = f"it sat idle for the {budget} of the policy's idle_in_transaction"
    whose = wording.whose((transaction.rule or s.rule).tenant, transaction.route or s.route)
    return f"pgdeadline: the transaction was rolled back because {cause} ({whose})."


def ends_itself(run: Run) -> bool:
    """A Query that starts with ROLLBACK and goes on. The server can take that from here."""
    commands = run.statement.commands
    return run.simple and len(commands) > 1 and commands[0] is Command.ROLLBACK


def revive(s: State, state: RolledBack, run: Run) -> None:
    """Gives the client's ROLLBACK something to roll back. If it fails, we roll back again."""
    s.to_server.append(requests.as_query((state.begin,)))
    run.carrier, run.hidden = Carrier.QUERY, 1
    s.rolled_back, s.transaction, s.in_block = None, state.transaction, True


def answer(s: State, state: RolledBack, run: Run, message: bytes, now: float) -> bool:
    """Takes one message of the client's, with nothing else in flight."""
    statement, kind = run.statement, message[0]
    if kind == framing.SYNC:
        sync(s, now)
        return True
    if statement is not NOTHING:
        run.series = _series(s, state.transaction)
        run.route, run.transaction = state.transaction.route or s.route, state.transaction
        run.started = now
        if run.executes:
            return _execute(s, state, run, now)
        if requests.first_command(run) not in _ANSWERED or run.error is not None:
            state.status = FAILED
            return refuse(s, run, state.error, EXPIRED, now)
    requests.mirror(s, run)
    if kind == framing.BIND:
        s.to_client.append(messages.BIND_COMPLETE)
    elif kind == framing.DESCRIBE and message[HEADER : HEADER + 1] == b"P":
        s.to_client.append(messages.NO_DATA)
    else:
        # Close, and the Parse or Describe of a command above. Their names outlive the transaction.
        s.to_server.append(message)
        if s.close_unnamed:
            requests.close_unnamed(s, run, len(s.to_server) - 1)
        requests.push(s, run, now)
    return True


def _execute(s: State, state: RolledBack, run: Run, now: float) -> bool:
    commands = run.statement.commands
    done = 0
    # Django leaves its outer block without an exception if one of these fails.
    while done < len(commands) and commands[done] in _SAVEPOINT_COMMANDS:
        s.to_client.append(_TAGS[commands[done]])
        state.status = IN_BLOCK
        done += 1
    rest = commands[done:]
    if rest == (Command.ROLLBACK,):
        s.to_client.append(_TAGS[Command.ROLLBACK])
        s.rolled_back = None
        s.portals.clear()
    # `commands` is cut short after 16, so with that many we cannot vouch for them all.
    elif rest or not 0 < done < 16:
        state.status = FAILED
        refused_commit = bool(rest) and rest[0] is Command.COMMIT
        if refused_commit:
            state.status = framing.IDLE
        refuse(s, run, state.error, EXPIRED, now)
        if refused_commit:
            s.rolled_back = None
        return True
    outcomes.count(s, run, now)
    s.note_activity(now)
    s.close_unnamed |= run.simple
    if s.rolled_back is None and run.statement.in_block_after:
        chain = requests.own_run(Purpose.CHAIN)
        s.in_block = s.owes_slot = True
        s.transaction = requests.next_transaction(s, run.statement, now)
        requests.send_own(s, chain, (state.begin,), now)
        s.status = IN_BLOCK
    if run.simple:
        s.to_client.append(ready(s))
    return True
