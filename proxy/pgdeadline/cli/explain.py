"""`pgdeadline explain`: what a statement would get, and which rule gave each value."""

import os
import time
from collections.abc import Iterator
from dataclasses import asdict
from math import inf

from pgdeadline.alphabet import safe
from pgdeadline.observe.logs import printable
from pgdeadline.policy.budget import Budget, Denial, Transaction, budget_for, cleanup_budget
from pgdeadline.policy.keys import ROUTE, show
from pgdeadline.policy.policies import Policies
from pgdeadline.policy.rule import Mode, Rule
from pgdeadline.policy.tenant import Tenant
from pgdeadline.protect.ddl import LOCK_WAIT
from pgdeadline.session.opt_out import OptOuts
from pgdeadline.session.retries import is_undone_whole
from pgdeadline.sql.fingerprint import fingerprint_of, shorten
from pgdeadline.sql.reader import dialect, read_in_full
from pgdeadline.sql.statement import Kind, SetLocal, Statement, Tags
from pgdeadline.wire.quick import NAME_BYTES

Row = tuple[str, str, str]  # a name, its value, and where that came from


def explain(
    policies: Policies, user: str, database: str, application: str, sql: str, protect: str
) -> int:
    login = policies.for_login(_cut(user), _cut(database))
    statement = read_in_full(os.fsencode(sql), dialect("UTF8", True))
    tags = statement.tags or Tags()
    transaction = Transaction(0.0).tagged(tags, 0.0, time.time())
    route = tags.route or _cut(application)
    fingerprint = fingerprint_of(os.fsencode(sql), dialect("UTF8", True))
    rule = policies.rule(login, route, tags.tenant, fingerprint.id)
    budget = None
    if rule.mode is not Mode.OFF:
        transaction.limit(rule)
        budget = budget_for(statement, transaction, rule, OptOuts({}).spares_default(statement))
        if statement.kind is Kind.RELEASING or (statement.always_starts() and statement.commits):
            budget = cleanup_budget(statement.commits, transaction, 0.0, 0.0)

    who = [("tenant", login.name, _why_tenant(policies, login, _cut(user), _cut(database)))]
    if tagged := policies.tagged(login, tags.tenant):
        who.append(("tagged tenant", tagged.name, f"the tenant tag; {login.name}.toml allows it"))
    source = (
        "a tag" if tags.route else "application_name" if route else "no tag or application_name"
    )
    who.append(("route", route or "none", source))
    who.append(("fingerprint", fingerprint.id, shorten(fingerprint.text, 60)))
    gets = [*who, *_outcome(statement, budget), *_waits(statement, rule)]
    _print([gets, list(_policy(rule, login))])
    notes = [*_tag_notes(policies, login, tags), *_notes(statement, rule, budget)]
    notes += _route_notes([login, tagged] if tagged else [login], route)
    if protect != "off" and rule.mode is not Mode.OFF:
        enforced = protect == "enforce" and rule.mode is Mode.ENFORCE
        notes += _giving_way(statement, budget, enforced)
    if notes:
        print("", *(printable(f"Note: {note}") for note in notes), sep="\n")
    return 0


def _cut(name: str) -> str:
    return os.fsencode(name)[:NAME_BYTES].decode("utf-8", "replace")


def _why_tenant(policies: Policies, login: Tenant, user: str, database: str) -> str:
    if not policies.tenants:
        return "no tenant files: give --policies"
    if login is policies.default:
        return f'no other [match] fits user "{user}" and database "{database}"'
    keys = (("user", login.users), ("database", login.databases))
    fits = " and ".join(f"{key} = {', '.join(names)}" for key, names in keys if names)
    return f"{login.name}.toml [match] {fits}"


def _outcome(statement: Statement, budget: Budget | None) -> Iterator[Row]:
    if budget is None:
        yield "budget", "none", "nothing limits this statement"
        return
    if isinstance(budget, Denial):
        yield "budget", "denied", budget.why
        return
    left = budget.left(0.0, 0.0)
    lock = budget.lock_left(max(left, 0.0))
    can_set = statement.set_local is not SetLocal.NEVER and budget.rule.set_local
    if left < inf:
        yield "budget", show(max(left, 0.0)), _traced(budget.source(0.0), budget.rule)
    elif can_set:
        yield "budget", "none", "only its lock waits are limited"
    else:
        yield "budget", "none", "nothing limits this statement"
    if lock == inf:
        yield "lock budget", "none", "no tag or policy asks for one"
    elif not can_set:
        yield "lock budget", "none", "it cannot be set"
    else:
        yield "lock budget", show(lock), _traced(budget.lock_source, budget.rule)


def _waits(statement: Statement, rule: Rule) -> Iterator[Row]:
    if (
        rule.mode is not Mode.ENFORCE
        or statement.always_starts()
        or statement.kind is Kind.REPLICATION
    ):
        return
    for slots in rule.slots:
        queue = "no limit on the queue" if slots.queue == inf else f"a queue of {slots.queue:.0f}"
        wait = "" if slots.queue_timeout == inf else f", for up to {show(slots.queue_timeout)}"
        where = f"{slots.tenant}.toml {slots.table or '[limits]'}"
        yield "slot", f"1 of {slots.concurrency}", f"{where}; {queue}{wait}"
    if rule.lock_attempts > 1:
        if is_undone_whole(statement):
            pause = f"[lock_retry]; the first pause is about {show(rule.lock_backoff)}"
            yield "lock retry", f"{rule.lock_attempts} attempts", pause
        else:
            yield "lock retry", "none", "only one DDL command that is undone whole is retried"


def _traced(source: str, rule: Rule) -> str:
    key = source.removeprefix("the policy's ")
    if key == source:
        less = source == "the deadline tag" and rule.margin
        return f"{source}, less the margin" if less else source
    return f"{key}, from {rule.origins[key]}" if key in rule.origins else f"the built-in {key}"


def _policy(rule: Rule, login: Tenant) -> Iterator[Row]:
    for key in ROUTE:
        if key == "concurrency" or (key == "deny" and rule.deny is None):
            continue
        share = key == "lock" and rule.lock_share < inf
        value = f"{rule.lock_share * 100:g}%" if share else show(getattr(rule, key))
        yield key, "true" if key == "deny" else value, rule.origins.get(key, "built in")
    for key, limit in asdict(login.limits).items():
        if show(limit) != "off" and key != "priority":
            yield key, show(limit), f"{login.name}.toml [limits]"


def _tag_notes(policies: Policies, login: Tenant, tags: Tags) -> Iterator[str]:
    if tags.problem:
        yield f"a tag is dropped: {tags.problem}"
    if tags.tenant not in (None, login.name) and not policies.tagged(login, tags.tenant):
        why = f"there is no {tags.tenant}.toml"
        if tags.tenant in policies.tenants:
            why = f"tenant_tags of {login.name}.toml does not allow it"
        yield f'the tenant tag "{tags.tenant}" is ignored: {why}.'


def _route_notes(tenants: list[Tenant], route: str) -> Iterator[str]:
    """For a route that was typed as the app has it, and not as its helper would send it."""
    sent = route if "=" in route or "~" in route else safe(route)  # or it is spelled already
    for tenant in tenants:
        table = tenant.route_table(sent)
        if table not in (None, tenant.route_table(route)):
            where = f'{tenant.name}.toml [routes."{table}"]'
            yield f"the app helpers write this route as {sent}, which gets {where}."


def _notes(statement: Statement, rule: Rule, budget: Budget | None) -> Iterator[str]:
    if rule.mode is Mode.OFF:
        yield "the mode is off, so the proxy only relays."
        return
    if rule.mode is Mode.OBSERVE:
        yield "the mode is observe, so nothing is stopped; what would have been is counted."
    if statement.kind is Kind.CLEANUP:
        yield "this is clean-up, which always goes through, whatever its tags."
    elif statement.kind is Kind.RELEASING:
        yield "this releases something, so it always starts, and only max limits it."
    elif statement.kind is Kind.REPLICATION:
        yield "replication commands are never timed."
    elif rule.default < inf and statement.kind is not Kind.DATA:
        yield "default spares this statement: it is for data statements, not DDL or maintenance."
    elif rule.default < inf and OptOuts({}).spares_default(statement):
        yield "default spares this statement: it sets statement_timeout to 0, or with SET LOCAL."
    if isinstance(budget, Denial):
        yield "it is denied: enforced, it gets 53000 and never runs."
    if budget is None or isinstance(budget, Denial):
        return
    left = budget.left(0.0, 0.0)
    if left < rule.floor or left <= 0:
        yield "the budget is spent or below floor: enforced, it gets 57014 and never runs."
    elif budget.lock_left(left) == inf:
        return
    elif not rule.set_local:
        yield "the lock budget cannot be set, since set_local is false."
    elif statement.set_local is SetLocal.NEVER:
        yield "the lock budget cannot be set: no SET LOCAL can go ahead of this statement."
    elif statement.set_local is SetLocal.IN_BLOCK:
        yield "the lock budget cannot be set in autocommit, only inside a transaction block."


def _giving_way(statement: Statement, budget: Budget | None, enforced: bool) -> Iterator[str]:
    """What DdlGuard.adjust decides, as far as that does not depend on the session."""
    if statement.kind is Kind.DATA or not statement.changes_schema or isinstance(budget, Denial):
        return
    if statement.set_local is SetLocal.NEVER or statement.stores_query:
        yield "protect leaves this DDL alone: it cannot safely limit its lock waits."
    elif budget is not None and budget.has_lock_budget():
        yield "protect leaves this DDL alone: it has a lock budget of its own."
    else:
        has = "has" if enforced else "only observes. Enforced, it has"
        waits = f"protect {has} this DDL give way: it waits {show(LOCK_WAIT)} for a lock"
        if is_undone_whole(statement):
            yield f"{waits}, and is tried again if it is the first work of its transaction."
        else:
            yield f"{waits} while others use its tables, and then gets 55P03."


def _print(blocks: list[list[Row]]) -> None:
    width = max(len(printable(row[1])) for block in blocks for row in block)
    print(
        "\n\n".join(
            "\n".join(
                f"{name:<21} {printable(value):<{width}}  {printable(origin)}"
                for name, value, origin in block
            )
            for block in blocks
        )
    )
