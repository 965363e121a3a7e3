"""How long a statement may take. Instants are on the caller's monotonic clock."""

from math import inf

from pgdeadline.policy.rule import Mode, Rule
from pgdeadline.sql.statement import Kind, Statement, Tags


class Transaction:
    """What earlier statements have said about the transaction that they belong to."""

    def __init__(self, began: float) -> None:
        self.began = began
        self.deadline = inf  # the earliest `deadline` tag
        self.unix_deadline = inf  # as it was written, so that a repeat of it changes nothing
        self.timeout_at = inf  # when BEGIN's `timeout` runs out
        self.lock_timeout: float | None = None
        self.route: str | None = None
        self.tenant: str | None = None
        self.request_id: str | None = None
        self.traceparent: str | None = None
        self.due = inf  # the earliest of all its limits
        self.due_source = ""
        self.policy_due = inf  # by the policy's `transaction` alone
        self.idle_limit = inf
        self.blocking_limit = inf  # on idling while it blocks another
        self.rule: Rule | None = None  # of its last enforced statement, or else of its last one

    def copy(self) -> "Transaction":
        new = Transaction(self.began)
        new.rule, new.lock_timeout = self.rule, self.lock_timeout
        new.deadline, new.timeout_at = self.deadline, self.timeout_at
        new.due, new.due_source, new.idle_limit = self.due, self.due_source, self.idle_limit
        new.policy_due, new.route, new.tenant = self.policy_due, self.route, self.tenant
        new.request_id, new.traceparent = self.request_id, self.traceparent
        new.blocking_limit, new.unix_deadline = self.blocking_limit, self.unix_deadline
        return new

    def tagged(self, tags: Tags, now: float, epoch: float) -> "Transaction":
        """A copy with a statement's tags, which count only once the statement is let through."""
        new = self.copy()
        if tags.deadline is not None and tags.deadline < new.unix_deadline:
            new.deadline = min(new.deadline, tags.deadline - epoch)
            new.unix_deadline = tags.deadline
        if tags.transaction_timeout is not None:
            new.timeout_at = min(new.timeout_at, now + tags.transaction_timeout)
        if tags.transaction_lock_timeout is not None:
            new.lock_timeout = tags.transaction_lock_timeout
        new.route = tags.route or self.route
        new.tenant = tags.tenant or self.tenant
        new.request_id = tags.request_id or self.request_id
        new.traceparent = tags.traceparent or self.traceparent
        return new

    def enforced(self) -> bool:
        return self.rule is not None and self.rule.mode is Mode.ENFORCE

    def limit(self, rule: Rule) -> None:
        """Applies a rule's limits to `due`. Once enforced, `due` can only get earlier."""
        if self.enforced():
            if rule.mode is not Mode.ENFORCE:
                return
        elif rule.mode is Mode.ENFORCE:
            # What was only observed must not be enforced.
            self.due = self.policy_due = self.idle_limit = self.blocking_limit = inf
        self.rule = rule
        if self.deadline - rule.margin < self.due:
            self.due, self.due_source = self.deadline - rule.margin, "the deadline tag"
        if self.timeout_at < self.due:
            self.due, self.due_source = self.timeout_at, "the timeout tag on BEGIN"
        self.policy_due = min(self.policy_due, self.began + rule.transaction)
        if self.policy_due < self.due:
            self.due, self.due_source = self.policy_due, "the policy's transaction"
        if rule.idle_in_transaction < self.idle_limit:
            self.idle_limit = rule.idle_in_transaction
        if rule.idle_blocking < self.blocking_limit:
            self.blocking_limit = rule.idle_blocking


class Budget:
    """A statement's limits: a timeout from its start time, and its transaction's deadline."""

    __slots__ = ("lock", "lock_source", "rule", "timeout", "timeout_source", "transaction")

    def __init__(self, rule: Rule, transaction: Transaction) -> None:
        self.rule = rule
        self.transaction = transaction
        self.timeout = inf
        self.timeout_source = ""
        self.lock = inf  # if inf, the rule's `lock_share` applies
        self.lock_source = "the policy's lock"

    def left(self, start: float, now: float) -> float:
        timeout, deadline = self.timeout - (now - start), self.transaction.due - now
        return timeout if timeout < deadline else deadline

    def has_lock_budget(self) -> bool:
        return self.lock < inf or self.rule.lock_share < inf

    def lock_left(self, left: float) -> float:
        share = self.rule.lock_share
        return self.lock if self.lock < inf or share == inf else left * share

    def source(self, start: float) -> str:
        return self.timeout_source if self._by_timeout(start) else self.transaction.due_source

    def whole(self, start: float) -> float:
        """The time that its source allowed: for a deadline, to the whole transaction."""
        transaction = self.transaction
        return (
            self.timeout if self._by_timeout(start) else max(0, transaction.due - transaction.began)
        )

    def _by_timeout(self, start: float) -> bool:
        return start + self.timeout < self.transaction.due


class CleanupBudget(Budget):
    """It has no deadline and no lock budget, so its statement always starts."""

    __slots__ = ()

    def has_lock_budget(self) -> bool:
        return False

    def lock_left(self, left: float) -> float:
        return inf


class GivingWayBudget(Budget):
    """Nobody asked for its lock budget, so its retries must end with the session's own limits."""

    __slots__ = ()


class Denial(Budget):
    """It has run out already, so its statement is refused or stopped like any that is overdue."""

    __slots__ = ("why",)

    def __init__(self, rule: Rule, why: str, now: float) -> None:
        super().__init__(rule, Transaction(now))
        self.timeout = -1.0  # below any floor
        self.why = why


def can_be_stopped(statement: Statement) -> bool:
    return not statement.always_starts() and statement.kind is not Kind.REPLICATION


def cleanup_budget(
    commits: bool, transaction: Transaction, now: float, at_least: float
) -> Budget | None:
    """For what is never refused, yet can run any code: a commit, or a Kind.RELEASING statement."""
    rule = transaction.rule
    if rule is None:
        return None
    timeout, source = rule.max, "the policy's max"
    if commits and transaction.policy_due - now < timeout:
        timeout, source = transaction.policy_due - now, "the rest of the policy's transaction"
    if timeout == inf:
        return None
    budget = CleanupBudget(rule, Transaction(now))
    budget.timeout, budget.timeout_source = max(timeout, max(at_least, rule.floor)), source
    return budget


def inherited_budget(statement: Statement, transaction: Transaction) -> Budget | None:
    """For a route that is not enforced, in a transaction that is: its deadline still holds."""
    rule = transaction.rule
    if rule is None or transaction.due == inf or not can_be_stopped(statement):
        return None
    return Budget(rule, transaction)


def budget_for(
    statement: Statement, transaction: Transaction, rule: Rule, opted_out: bool
) -> Budget | None:
    """None if nothing limits it. `opted_out`: the session's own timeout replaces `default`."""
    kind, tags = statement.kind, statement.tags
    if not can_be_stopped(statement):
        return None
    if rule.deny is not None:
        why = f"it is denied by {rule.origins['deny']}"
        return Denial(rule, f"{why}: {rule.deny}" if rule.deny else why, transaction.began)
    budget = Budget(rule, transaction)
    if tags is not None and tags.timeout is not None:
        budget.timeout, budget.timeout_source = tags.timeout, "the timeout tag"
    elif (
        transaction.deadline == transaction.timeout_at == inf
        and kind is Kind.DATA
        and not opted_out
    ):
        budget.timeout, budget.timeout_source = rule.default, rule.default_source
    if rule.max < budget.timeout:
        budget.timeout, budget.timeout_source = rule.max, "the policy's max"
    lock = transaction.lock_timeout
    if tags is not None and tags.lock_timeout is not None:
        lock = tags.lock_timeout
    if lock is None:
        budget.lock = rule.lock
    else:
        budget.lock, budget.lock_source = lock, "the lock_timeout tag"
    return None if budget.timeout == transaction.due == budget.lock == inf else budget
