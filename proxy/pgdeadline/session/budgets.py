"""Gives each request its route, rule and budget, and follows the limits of its transaction."""

import re
from math import inf
from typing import Final

from pgdeadline.policy.bans import Selector
from pgdeadline.policy.budget import (
    Budget,
    Denial,
    Transaction,
    budget_for,
    can_be_stopped,
    cleanup_budget,
    inherited_budget,
)
from pgdeadline.policy.rule import Mode, Rule, tightened
from pgdeadline.policy.tenant import Tenant
from pgdeadline.protocol.login import Startup
from pgdeadline.protocol.parameters import Parameters
from pgdeadline.protocol.prepared import Prepared, PreparedNames
from pgdeadline.protocol.request import NO_STATEMENT, Request
from pgdeadline.protocol.server_state import ServerState
from pgdeadline.session import wording
from pgdeadline.session.context import Context
from pgdeadline.session.guard import Guard
from pgdeadline.session.job import Job
from pgdeadline.session.opt_out import OptOuts
from pgdeadline.session.queries import shared_sender
from pgdeadline.session.tally import Series
from pgdeadline.session.view import Origin
from pgdeadline.sql.statement import Kind, Statement, Tags

# A Bind this soon after a lone Parse is the same call of the driver, so they share a timeout.
_SAME_CALL: Final = 0.05
# A wait this short is our own overhead. Not charging it keeps a `timeout` the same at each run.
_FREE_WAIT: Final = 0.01
_MAX_APPLICATION_NAMES: Final = 1000  # a transaction that has had so many keeps its last
_UNSAFE_IN_NAME: Final = re.compile(r"[^A-Za-z0-9 _.:/#{}<>@=+-]")


class Budgets:
    def __init__(
        self,
        context: Context,
        startup: Startup,
        origin: Origin,
        state: ServerState,
        names: PreparedNames,
        parameters: Parameters,
        guard: Guard | None,
    ) -> None:
        self._guard = guard
        self._context = context
        self._state = state
        self._names = names
        self._parameters = parameters
        self._user, self._database = startup.user, startup.database
        self._origin = origin
        self._opt_out = OptOuts(startup.parameters)
        self._policies = context.policies
        self._tenant = self._policies.for_login(self._user, self._database)
        # For statements without a route of their own.
        self._route = parameters.application()
        self._rule = self._policies.rule(self._tenant, self._route)
        self._last_route, self._last_rule = self._route, self._rule  # to save most look-ups
        self._sender = shared_sender(self._user, self._database, self._route, origin.host)
        self._series: Series | None = None  # made on first use
        self._transaction: Transaction | None = None  # the latest, which may be over
        # Close and Sync have no route, so they go by the statement before them.
        self._last_only_observed = self._rule.mode is not Mode.ENFORCE
        # Of the open batch's last statement.
        self._batch_budget: Budget | None = None
        self._batch_route = ""
        # The last Parse or Bind that came without its Execute: how long it took, and when it ended.
        self._parsed: Prepared | None = None
        self._parse_took = self._parse_ended = 0.0

    def tenant(self) -> Tenant:
        return self._tenant

    def rule(self) -> Rule:
        """For a statement without tags."""
        return self._rule

    def transaction(self) -> Transaction | None:
        """The open one, unless no tag or policy has anything to say about it."""
        return self._transaction if self._state.in_transaction() else None

    def only_observes(self) -> bool:
        """Whether what is open now is left alone by its policy."""
        transaction = self.transaction()
        rule = self._rule if transaction is None else transaction.rule or self._rule
        return rule.mode is not Mode.ENFORCE

    def may_idle(self) -> bool:
        """Whether the session has opted out of `idle_in_transaction`."""
        return self._opt_out.spares_idle()

    def route_of(self, transaction: Transaction) -> str:
        return transaction.route or self._route

    def series_of(self, transaction: Transaction) -> Series:
        rule = transaction.rule or self._rule
        return self._context.tally.series(rule.tenant, self.route_of(transaction), rule.named_route)

    def is_reloaded(self) -> bool:
        return self._policies is not self._context.policies

    def adopt_policies(self) -> None:
        """Takes up a reload. Only between transactions; until then it can only tighten."""
        self._policies = self._context.policies
        self._tenant = self._policies.for_login(self._user, self._database)
        self.adopt_application_name()
        self._last_only_observed = self._rule.mode is not Mode.ENFORCE

    def adopt_application_name(self) -> None:
        self._route = self._parameters.application()
        self._rule = self._policies.rule(self._tenant, self._route)
        self._last_route, self._last_rule = self._route, self._rule
        self._sender = shared_sender(self._user, self._database, self._route, self._origin.host)
        self._series = None

    def plan(self, request: Request, since: float, has_queued: bool, now: float) -> Job:
        """Changes nothing. The request has waited on the proxy alone from `since`."""
        job = self._bare_job(request, now)
        statement = job.statement
        transaction = self.transaction()
        if statement is NO_STATEMENT:
            if request.synced and self._state.has_executed() and not self._state.in_block():
                self._time_implicit_commit(job, now)
            job.observe_only = job.budget is None and self._last_only_observed
        elif statement.tags is None and transaction is None and self._is_plain(statement):
            job.route = self._route
            job.series = self._series or self._first_series()
        else:
            if job.prepared is not None and job.prepared is self._parsed and since == now:
                since -= self._parse_took if now - self._parse_ended < _SAME_CALL else 0.0
            job.start_time = since if has_queued or now - since >= _FREE_WAIT else now
            self._apply_rules(job, transaction)
            if statement.always_starts():
                self._bound_cleanup(job, job.transaction, now)
        if self._context.bans.until:
            self._apply_bans(job, now)
        self._find_stats(job)
        if self._guard is not None:
            self._guard.adjust(job, job.rule or self._rule, now)
        return job

    def tighter(self, job: Job, started: float, now: float) -> Job | None:
        """A job that has been sent, under today's policies and bans. None if they leave it be."""
        if not can_be_stopped(job.statement):
            return None
        new = job.revised(None)
        self._apply_rules(new, job.transaction)
        self._apply_bans(new, now)
        left = inf if job.budget is None else job.budget.left(started, now)
        is_tighter = new.budget is not None and new.budget.left(started, now) < left - _FREE_WAIT
        return new if is_tighter else None

    def cancelled(self, job: Job, selector: Selector, now: float) -> Job | None:
        """The same for an operator's cancel."""
        if not can_be_stopped(job.statement) or not selector.fits(
            job.query, job.route, self._tenants_of(job), self._origin.id
        ):
            return None
        return job.revised(Denial(job.rule or self._rule, wording.BY_OPERATOR, now))

    def plan_in_aborted(
        self, request: Request, transaction: Transaction, is_block: bool, now: float
    ) -> Job:
        """For a transaction that the proxy has rolled back. Only a release can run, in a block."""
        job = self._bare_job(request, now)
        if job.statement is not NO_STATEMENT:
            job.route, job.series = self.route_of(transaction), self.series_of(transaction)
            job.transaction = transaction
            if is_block and job.statement.only_releases:
                self._bound_cleanup(job, transaction, now)
        self._find_stats(job)
        return job

    def note_sent(self, job: Job, now: float) -> None:
        self._last_only_observed = job.observe_only
        if job.request.executes or job.request.synced:
            spared = job.request.synced or job.statement.kind is Kind.RELEASING
            is_short = job.short_timeout < inf and job.budget is not None
            self._batch_budget = None if spared else job.full_budget if is_short else job.budget
            self._batch_route = job.route
        if not job.request.executes:
            return
        statement = job.statement
        self._parsed = None
        if not statement.ends_transaction:
            self._transaction = job.transaction
        elif statement.in_block_after and (self._state.in_block() or len(statement.commands) > 1):
            self.begin_chained(statement, now)
        else:  # outside a block, AND CHAIN is an error
            self._transaction = None

    def note_sync(self) -> None:
        self._batch_budget = None

    def note_finished(
        self, job: Job, started: float, succeeded: bool, was_failed: bool, now: float
    ) -> None:
        if job.request.executes:
            if succeeded:
                self._opt_out.follow(job.statement, was_failed)
        elif job.budget is not None and job.prepared is not None:
            self._parsed, self._parse_took, self._parse_ended = job.prepared, now - started, now

    def note_transaction_end(self, committed: bool) -> None:
        self._opt_out.end_transaction(committed)

    def keep_transaction(self, transaction: Transaction | None) -> None:
        """The block goes on, with these limits, though its statement was refused or has failed."""
        if transaction is not None:
            self._transaction = transaction

    def begin_chained(self, statement: Statement, now: float) -> None:
        """The statement ends one transaction and begins another."""
        self._transaction = None
        if statement.tags is not None or not self._rule.plain:
            transaction = self._transaction = self._tagged(Transaction(now), statement.tags, now)
            rule = self._rule_for(transaction, "")
            if rule.mode is not Mode.OFF:
                transaction.limit(rule)

    def _bare_job(self, request: Request, now: float) -> Job:
        job = Job(request)
        job.start_time = now
        prepared = job.prepared = self._names.find(request)
        job.resumes = self._names.has_begun(request)
        statement = request.statement if prepared is None else prepared.statement
        job.text = request.text or (b"" if prepared is None else prepared.text)
        job.statement = (
            self._names.with_prepared_tags(statement) if statement.executes else statement
        )
        fingerprint = request.fingerprint if prepared is None else prepared.fingerprint
        if fingerprint is not None:
            job.query = fingerprint.id
        return job

    def _find_stats(self, job: Job) -> None:
        series, prepared = job.series, job.prepared
        fingerprint = job.request.fingerprint  # a prepared statement's may lack its text
        if fingerprint is None and prepared is not None:
            fingerprint = prepared.fingerprint
        if series is not None and fingerprint is not None:
            is_data = job.statement.kind is Kind.DATA
            job.stats = self._context.tally.queries.find(series.tenant, fingerprint, is_data)
            job.sender = self._sender

    def _is_plain(self, statement: Statement) -> bool:
        may_give_way = (
            statement.changes_schema and self._guard is not None and self._guard.enforces()
        )
        return self._rule.plain and not (self.is_reloaded() or may_give_way)

    def _apply_bans(self, job: Job, now: float) -> None:
        """An operator's word holds in every mode."""
        if can_be_stopped(job.statement):
            tenants = self._tenants_of(job)
            until = self._context.bans.ends_at(job.query, job.route, tenants, self._origin.id)
            if now < until:
                job.budget = Denial(job.rule or self._rule, wording.banned(until - now), now)
                job.observe_only, job.observed_budget = False, None

    def _tenants_of(self, job: Job) -> tuple[str, str]:
        return self._tenant.name, (job.rule or self._rule).tenant

    def _apply_rules(self, job: Job, earlier: Transaction | None) -> None:
        statement = job.statement
        if earlier is None or (
            job.starts_by_ending_transaction() and not statement.always_starts()
        ):
            earlier = Transaction(job.start_time)
        transaction = job.transaction = self._tagged(earlier, statement.tags, job.start_time)
        job.route = self.route_of(transaction)
        rule = job.rule = self._rule_for(transaction, job.query)
        job.series = self._context.tally.series(rule.tenant, job.route, rule.named_route)
        if rule.mode is not Mode.OFF:
            transaction.limit(rule)
            budget = budget_for(
                statement, transaction, rule, self._opt_out.spares_default(statement)
            )
            if rule.mode is Mode.OBSERVE:
                job.observed_budget = budget
            else:
                job.budget = budget
                if rule.tag_application_name:
                    job.application_name = self._application_name(transaction)
                return
        if transaction.enforced():
            job.budget = inherited_budget(statement, transaction)
        job.observe_only = job.budget is None

    def _bound_cleanup(self, job: Job, transaction: Transaction | None, now: float) -> None:
        """Its time runs from when it is sent, so no wait on the proxy can use it up."""
        statement, request, state = job.statement, job.request, self._state
        ends_batch = request.synced and state.has_executed() and not state.in_block()
        commits = (request.executes and statement.commits) or (
            ends_batch and not statement.ends_transaction
        )
        if transaction is None or not (commits or statement.kind is Kind.RELEASING):
            return
        job.start_time = now
        budget = cleanup_budget(commits, transaction, now, self._context.cancel_grace)
        if not transaction.enforced():
            job.observed_budget = budget
        elif budget is not None:
            job.budget, job.observe_only = budget, False

    def _tagged(self, transaction: Transaction, tags: Tags | None, now: float) -> Transaction:
        """A tenant that the login may not name is ignored, so it displaces no earlier one."""
        if tags is None:
            return transaction.copy()
        new = transaction.tagged(tags, now, self._context.epoch)
        if self._policies.tagged(self._tenant, tags.tenant) is None:
            new.tenant = transaction.tenant
        return new

    def _rule_for(self, transaction: Transaction, query: str) -> Rule:
        route, tag = self.route_of(transaction), transaction.tenant
        if tag is not None or (self._policies.queries and query in self._policies.queries):
            rule = self._policies.rule(self._tenant, route, tag, query)
        else:
            if route != self._last_route:
                self._last_route, self._last_rule = route, self._policies.rule(self._tenant, route)
            rule = self._last_rule
        if not self.is_reloaded():
            return rule
        policies = self._context.policies
        login = policies.for_login(self._user, self._database)
        return tightened(rule, policies.rule(login, route, tag, query))

    def _first_series(self) -> Series:
        rule = self._rule
        series = self._context.tally.series(rule.tenant, self._route, rule.named_route)
        self._series = series
        return series

    def _time_implicit_commit(self, job: Job, now: float) -> None:
        """A Sync on its own commits the statements before it, so it is timed like them."""
        last = self._batch_budget
        if last is None:  # clean-up came last, or nothing limits them
            batch = self.transaction()
            if batch is not None and batch.enforced():
                job.route = self._batch_route
                job.budget = cleanup_budget(True, batch, now, self._context.cancel_grace)
            return
        transaction = Transaction(now)
        transaction.due = max(last.transaction.due, now + self._context.cancel_grace)
        transaction.due_source = last.transaction.due_source
        budget = Budget(last.rule, transaction)
        budget.timeout, budget.timeout_source = last.timeout, last.timeout_source
        job.route, job.budget = self._batch_route, budget

    def _application_name(self, transaction: Transaction) -> bytes:
        """The route and request id, in an alphabet that is safe in SQL."""
        if not (transaction.route or transaction.request_id):
            return b""
        if self._parameters.hidden_names() >= _MAX_APPLICATION_NAMES:
            return b""
        request = (transaction.request_id or "")[:40]
        route = self.route_of(transaction)[: 62 - len(request)]
        return _UNSAFE_IN_NAME.sub("_", f"{route} {request}".strip()).encode()
