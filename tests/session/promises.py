"""Checks a finished conversation against the promises of docs/guarantees.md."""

import re
from collections import Counter
from math import inf

from pgdeadline.policy.rule import Mode
from tests.session.allowances import allowances, rules_between
from tests.session.lateness import Lateness
from tests.session.ledger import Ledger
from tests.session.model import LOCK, TIMER, bare, number_of, strings
from tests.session.replay import compare_with_direct

FLOOR = 0.001 + 1e-6  # a statement with less than this left is refused
ROUNDED_DOWN = 0.5  # what SET LOCAL may leave of a lock budget
OWN_COMMAND = re.compile(
    r"BEGIN( ISOLATION LEVEL [\w ]+)?|COMMIT|ROLLBACK( AND CHAIN)?|SHOW \w+|SET (LOCAL )?\w+=\d+"
    r"|SET LOCAL \w+ TO DEFAULT|SELECT .*pg_catalog\..*|pgdeadline refused a statement"
)
TRANSACTION_COMMANDS = ("BEGIN", "COMMIT", "ROLLBACK", "SAVEPOINT", "RELEASE")


def check(rig, weathers, client_cancels, slot_times):
    ledger = Ledger(rig)
    budgets = allowances(rig, ledger)
    lateness = Lateness(rig, weathers, budgets)
    texts_arrive_as_written(rig)
    first_block_in_a_pooler_is_the_clients(rig, budgets)
    nothing_runs_twice(rig, budgets)
    compare_with_direct(rig, ledger)
    for allowance in budgets:
        limits_fit(allowance, lateness)
        cancels_are_well_aimed(rig, allowance)
        error_was_due(rig, allowance, lateness, client_cancels)
        work_has_a_slot(allowance, slot_times)
    rollbacks_were_due(rig, budgets)
    lateness.check_requests()
    lateness.check_giving_up(ledger.fatal)
    lateness.check_idle_transactions()
    lateness.check_orphans(any(message.kind == "X" for _, message in rig.sent))
    assert rig.replies.sqlstates.count("42501") <= 1, "it goes on calling set_config"
    if rig.session.end() is None:
        assert not rig.partial
    else:
        assert rig.server.exited
        assert rig.left_at < inf or ledger.fatal["C"] == "08007"


def texts_arrive_as_written(rig):
    written = {}
    for _, (kind, body) in rig.sent:
        if kind in "PQ":
            text = strings(body)[kind == "P"]
            written[number_of(text)] = text
    only_observed = all(rule.mode is not Mode.ENFORCE for _, rule in rig.rules)
    only_observed &= not rig.operator_cancels
    for text in rig.server.texts:
        original = written.get(number_of(text))
        if original is None:
            assert not only_observed, f"observe-only, yet sent {text!r}"
            assert all(map(OWN_COMMAND.fullmatch, text.split(";"))), f"not the client's: {text!r}"
        elif text != original:
            blanked = re.sub(r"/\*.*?\*/", lambda comment: " " * len(comment[0]), original)
            is_bare = ";" not in original and bare(original).startswith(TRANSACTION_COMMANDS)
            assert is_bare and text == blanked and not only_observed, f"edited: {text!r}"


def first_block_in_a_pooler_is_the_clients(rig, budgets):
    """A pooler in statement mode hangs up at a block. Only a lock budget is worth that risk."""
    first = next((text for text in rig.server.texts if "BEGIN" in text), None)
    if rig.pooler and first is not None and not number_of(first):
        queries = [each for each in budgets if each.request.kinds == "Q"]
        assert any(each.lock_least < inf for each in queries), f"the proxy sent {first!r}"


def nothing_runs_twice(rig, budgets):
    effects = Counter(work.id for work in rig.server.history if work.id and work.had_effect)
    assert max(effects.values(), default=0) <= 1, f"a statement ran twice: {effects}"
    for allowance in budgets:
        attempts = Counter(work.id for work in allowance.works if work.id)
        most = max(rule.lock_attempts for rule in (*allowance.rules, *allowance.reloads))
        most = inf if allowance.may_give_way else most
        assert max(attempts.values(), default=0) <= most, f"too many attempts: {allowance}"


def limits_fit(allowance, lateness):
    """Never looser than the session's own, and never tighter than this request's budgets."""
    for work in allowance.works:
        for name in (TIMER, LOCK):
            assert not work.own[name] or 0 < work.limits[name] <= work.own[name], f"loose: {work}"
        timer, lock = work.limits[TIMER] / 1000, work.limits[LOCK] / 1000
        if work.id and work.limits[TIMER] != work.own[TIMER]:
            assert work.started + timer >= allowance.earliest - FLOOR, f"too tight: {allowance}"
        if work.limits[LOCK] != work.own[LOCK] and (work.id or allowance.is_clean_up):
            assert lock >= allowance.lock_least * ROUNDED_DOWN, f"lock too tight: {allowance}"
        if lateness.limit_must_apply(allowance):
            assert work.lock_wait <= allowance.lock_most + 0.003, f"waits too long: {allowance}"


def cancels_are_well_aimed(rig, allowance):
    for work in allowance.works:
        if not work.cancelled:
            continue
        if allowance.is_clean_up and work.sql:  # not even a client's leaving cancels it early
            assert allowance.is_commit, f"clean-up was cancelled: {allowance}"
            assert work.ended >= allowance.earliest, f"a COMMIT was cancelled: {allowance}"
        rules = rules_between(rig, allowance.request.sent, work.ended) + allowance.rules
        is_enforced = any(rule.mode is Mode.ENFORCE for rule in rules)
        assert is_enforced or rig.operator_cancels, f"observe-only: {allowance}"
        due = allowance.earliest
        if not work.id:  # the commit of the whole batch
            due = min(each.earliest for each in allowance.batch)
        elif due < inf:
            due = _earliest_in_batch(allowance)
        assert work.ended >= min(due, rig.left_at), f"misaimed: {allowance}"


def _earliest_in_batch(allowance):
    """The error of a statement that ends just as it is stopped can be reported on the next."""
    overdue = [
        each.earliest
        for each in allowance.earlier_in_batch
        if each.request.answered >= each.earliest - FLOOR
    ]
    return min([allowance.earliest, *overdue])


def error_was_due(rig, allowance, lateness, client_cancels):
    request = allowance.request
    code, detail = request.error.get("C"), request.error.get("D", "")
    since = min(each.request.sent for each in (allowance, *allowance.earlier_in_batch))
    if "was not run" in detail:
        ran = [work for work in allowance.works if work.had_effect]
        assert not ran, f"refused, yet run: {allowance}"
    if code == "53000":
        assert not any(work.had_effect for work in allowance.works), f"it was sent: {allowance}"
    if code == "53000" and "protect runs" in detail:
        assert allowance.may_be_restrained, f"protect has no cause: {allowance}"
    elif code == "53000" or "recent runs" in detail:
        rules = (*allowance.rules, *allowance.reloads)
        assert any(rule.slots for rule in rules), f"there is no queue: {allowance}"
    elif "did not answer a Flush" in detail:
        queued = lateness.queued(since, request.answered)
        assert lateness.ignores_flush() or queued > rig.context.give_up_after - 0.05
    elif code == "42501":
        can_retry = request.kinds == "Q" and "COPY" not in request.text
        assert allowance.in_transaction or not can_retry, f"needless: {allowance}"
    elif code in ("57014", "55P03") and not detail:
        causes = rig.server.own_limit_fired + client_cancels
        assert any(since <= at <= request.answered for at in causes), f"no cause: {allowance}"
    elif code == "55P03":
        assert allowance.lock_least < inf, f"there is no lock budget: {allowance}"
    elif code == "57014" and "rolled back" not in detail:
        assert request.answered >= _earliest_in_batch(allowance) - FLOOR, f"early: {allowance}"
    for work in allowance.works[:1]:
        in_time = allowance.latest == inf or allowance.latest > allowance.latest_start
        assert in_time or not work.id or allowance.earlier_in_batch, (
            f"expired, yet run: {allowance}"
        )


def rollbacks_were_due(rig, budgets):
    for at, _ in rig.rollbacks:
        dues = []
        for each in budgets:
            if each.leaves_open is not None and each.request.answered <= at:
                since = each.leaves_open.first_sent
                rules = each.leaves_open.rules + rules_between(rig, since, each.request.answered)
                rules = [rule for rule in rules if rule.mode is Mode.ENFORCE]
                idle = min((rule.idle_in_transaction for rule in rules), default=inf)
                end = each.leaves_open.earliest_end(rules) + rig.context.cancel_grace
                due = min(each.request.answered + idle, end)
                dues = [*dues, due] if each.request.answered == at else [due]
        assert at >= min(dues, default=inf) - 1e-6, f"rolled back early, at {at}"


def work_has_a_slot(allowance, slot_times):
    """`slot_times` has the commands that ran while the session held a slot, and while not."""
    rules = (*allowance.rules, *allowance.reloads)
    for work in allowance.works:
        needs = {bool(rule.slots) and rule.mode is Mode.ENFORCE for rule in rules}
        assert slot_times.get(work.id, set()) <= needs, f"slot: {allowance}"
