"""A request with what the policy gives it."""

from math import inf
from typing import Final

from pgdeadline.policy.budget import Budget, Transaction
from pgdeadline.policy.rule import Priority, Rule
from pgdeadline.protect.work import Query
from pgdeadline.protocol.prepared import Prepared
from pgdeadline.protocol.request import NO_STATEMENT, Request, RequestType
from pgdeadline.session.queries import QueryStats, Sender
from pgdeadline.session.tally import Series
from pgdeadline.sql.statement import Command, Kind, Statement

_NOBODY: Final = Sender("", "", "", "")


class Job:
    """Budgets fills one in. Nothing changes it after that.

    The defaults live on the class, so that making one costs next to nothing.
    """

    statement: Statement = NO_STATEMENT
    text: bytes = b""
    query: str = ""  # its fingerprint
    stats: QueryStats | None = None
    sender: Sender = _NOBODY
    is_revised: bool = False  # it got its budget while it was running
    was_untimed: bool = False  # and it was sent with none
    prepared: Prepared | None = None
    resumes: bool = False  # it asks for more rows of a portal that has begun to run
    start_time: float = 0.0  # when its `timeout` began, if nothing is ahead of it in the server
    route: str = ""
    rule: Rule | None = None  # None where no tag or policy has anything to say
    series: Series | None = None  # where it is counted
    transaction: Transaction | None = None  # with its own tags added
    budget: Budget | None = None
    observe_only: bool = False  # its policy's mode is `observe` or `off`
    observed_budget: Budget | None = None  # the one that it would have had
    application_name: bytes = b""  # for tag_application_name
    # Only under `protect`.
    protected: Query | None = None  # of a data statement
    ddl: Query | None = None
    gives_way: bool = False
    priority: Priority = Priority.NORMAL
    full_budget: Budget | None = None  # enforced or observed, before any short timeout
    short_timeout: float = inf

    def __init__(self, request: Request) -> None:
        self.request = request

    def revised(self, budget: Budget | None) -> "Job":
        new = Job(self.request)
        new.statement, new.text, new.prepared = self.statement, self.text, self.prepared
        new.query, new.stats, new.sender = self.query, self.stats, self.sender
        new.start_time, new.route, new.series = self.start_time, self.route, self.series
        new.rule, new.transaction = self.rule, self.transaction
        new.protected, new.full_budget = self.protected, self.full_budget
        new.budget, new.is_revised = budget, True
        new.was_untimed = self.was_untimed or self.budget is None
        return new

    def is_commit(self) -> bool:
        """An explicit COMMIT with nothing but clean-up beside it. Only its budget cancels one."""
        statement = self.statement
        return self.request.executes and statement.commits and statement.kind is Kind.CLEANUP

    def starts_by_ending_transaction(self) -> bool:
        first = self.statement.first_command()
        return first is Command.COMMIT or first is Command.ROLLBACK


NO_JOB: Final = Job(Request(RequestType.SYNC))  # for SQL of ours that no request is waiting for
