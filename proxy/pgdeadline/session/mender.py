"""Says when to look for a limit of ours that a function has saved, and what to send to mend it."""

from typing import Final

from pgdeadline.session import limit_sql
from pgdeadline.session.context import Backend
from pgdeadline.session.execution import Injection, Purpose, question
from pgdeadline.session.job import Job
from pgdeadline.session.leaks import Leaks, limits_set_by
from pgdeadline.session.limit_sql import NO_LIMITS, STATEMENT, Limits
from pgdeadline.session.opt_out import sets_timeout
from pgdeadline.session.placement import Method, Placement
from pgdeadline.sql.statement import Value

_POOLED_QUESTIONS: Final = 2  # one finds a leak and one mends it. Each may get another backend


class Mender:
    def __init__(self, backend: Backend, placement: Placement) -> None:
        self._backend = backend
        self._placement = placement
        self._leaks = Leaks()
        self._mend: Injection | None = None  # for a leak that has been found
        self._questions_left = _POOLED_QUESTIONS  # for the request that is waiting

    def plan(self, job: Job) -> Injection | None:
        """What has to be answered before this request is sent. Changes nothing."""
        backend = self._backend
        if backend.is_pooled():
            if self._wants_pooled_check(job) and self._placement.may_check(job):
                return question(backend.account.pooled_leaks.mend(), Purpose.MEND_POOLED)
        elif (self._mend is not None or self._wants_check(job)) and self._placement.may_check(job):
            return self._mend or question(limit_sql.show(backend.replication), Purpose.FIND_LEAK)
        return None

    def note_request_sent(self) -> None:
        self._questions_left = _POOLED_QUESTIONS

    def note_finished(self, job: Job, limits: Limits, own: Limits) -> bool:
        """Returns True when `own` is the first sign of a function that saves the limit."""
        stats, account = job.stats, self._backend.account
        pooled_leaks = account.pooled_leaks
        if limits == NO_LIMITS or stats is None:
            for which in limits_set_by(job):
                self._note_set(job, which)
        elif self._placement.method() is Method.SET_CONFIG and job.request.executes:
            if self._backend.is_pooled():
                is_tighter = limit_sql.is_tighter(STATEMENT, limits, own)
                if is_tighter and not self._leaks.has_changed(STATEMENT):
                    pooled_leaks.note_limit(limits[STATEMENT], own[STATEMENT], job.start_time)
                return pooled_leaks.proves_saver(own[STATEMENT]) and account.savers.note_leak()
            self._leaks.note_run(limits, own, stats)
        return False

    def note_transaction_end(self, committed: bool) -> None:
        self._leaks.note_transaction_end(committed)

    def note_changed(self, before: Limits, own: Limits) -> None:
        self._leaks.note_changed(before, own)

    def note_checked(self, shown: Limits | None) -> None:
        """Takes the session's values, or None if they could not be read."""
        if shown is None:
            self._leaks.forget()
        elif (own := self._leaks.check(shown)) != shown:
            self._mend = question(limit_sql.mend(own, shown), Purpose.MEND_LEAK)

    def note_mended(self) -> None:
        self._mend = None

    def note_mended_pooled(self, shown: int) -> None:
        is_news = self._backend.account.pooled_leaks.note_shown(shown)
        self._questions_left = self._questions_left - 1 if is_news else 0

    def _note_set(self, job: Job, which: int) -> None:
        self._leaks.note_set(which)
        self._mend = None
        statement = job.statement
        is_lasting = statement.timeout_set is Value.OTHER or not sets_timeout(statement)
        if which == STATEMENT and (is_lasting or statement.timeout_set_locally is Value.OTHER):
            self._backend.account.pooled_leaks.note_choice(job.text, not is_lasting)

    def _wants_check(self, job: Job) -> bool:
        """The row of our next SELECT would show a leak too, but there may be none."""
        leaks, savers = self._leaks, self._backend.account.savers
        if leaks.has_suspects() or not leaks.has_unchecked():
            return leaks.has_suspects()
        is_stale = self._placement.may_search() and savers.is_round_due(job.start_time)
        return is_stale or savers.has_any()

    def _wants_pooled_check(self, job: Job) -> bool:
        account = self._backend.account
        return (
            account.savers.has_any()
            and account.pooled_leaks.may_remain(job.start_time)
            and self._questions_left > 0
            and not self._backend.replication
            and not job.statement.always_starts()  # it would wait in the pooler's queue twice
        )
