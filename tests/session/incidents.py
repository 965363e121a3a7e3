"""Puts `protect` into each of its restraints, with rivals that stand for other sessions.

What it takes for evidence is tested in tests/protect. Here a restraint is simply begun, and from
then on the protector runs it and ends it by itself.
"""

from math import inf

from pgdeadline.policy.rule import Priority
from pgdeadline.protect.history import KNOWN_AFTER
from pgdeadline.protect.restraint import Kind, Restraint
from pgdeadline.protect.work import Run, Stage
from pgdeadline.sql.dialects import dialect
from pgdeadline.sql.fingerprint import fingerprint_of


class Incidents:
    def __init__(self, rig):
        self.rig, self.protector = rig, rig.context.protector
        self.rivals = self.protector.connect(*rig.session.account(), "rivals", "", rig.now)
        self.restraints = []  # all that have begun

    def tick(self):
        self.protector.tick(self.rig.now)
        self.restraints += [each for each, begins in self.protector.restraints.take_log() if begins]

    def overload(self, seconds, is_losing=False):
        """Urgent work has both slots for this long. `is_losing`: others are timing out."""
        overload, now = self.protector._overload, self.rig.now
        if overload.restraint is None:
            overload.restraint = Restraint(Kind.OVERLOAD, self.protector.enforces, "a test", now)
            overload._capacity.begin(2, False)
            overload._needed_at = now
            self.protector.restraints.begin(overload.restraint)
        for _ in range(3 * is_losing):
            overload.note_timeout(self._run(self._query("SELECT late()"), 1.0), now)
        for _ in range(3):
            run = self._run(self._query("SELECT urgent()"), inf)
            run.priority = Priority.HIGH
            run.notify = lambda run=run: self._begin(run, now + seconds)
            if self.protector.enforces:
                self.protector.ask(run, now)
            if run.stage is not Stage.WAITING:
                run.notify()

    def confine(self, sql, seconds, has_trial=True):
        """One copy may run, and a rival is that for this long. Another may be the trial."""
        query = self._known(sql)
        if query.trouble is None:
            self._copy(query, seconds)
            troubles, enforces = self.protector._troubles, self.protector.enforces
            troubles._restrain(query, Kind.QUERY, enforces, "a test", self.rig.now)
            if has_trial:
                self._copy(query, seconds)

    def stick(self, sql, seconds):
        """A rival is stuck on a row for this long. It is the trial, so other copies are stopped."""
        query = self._known(sql)
        if query.trouble is None:
            query.copies = {self._copy(query, seconds): None, **query.copies}
            query.succeeded_at = self.rig.now
            troubles, enforces = self.protector._troubles, self.protector.enforces
            troubles._stop_stuck(query, enforces, "a test", self.rig.now)
            self.rig.notify()

    def traffic(self, seconds=1.0):
        """Others have been using the table, and go on for so long."""

        def note():
            self.rivals.traffic.note(["t"], -2, self.rig.now)

        self.rivals.traffic._tables.clear()
        for number in range(4):
            self.rivals.traffic.note(["t"], -2, self.rig.now - 0.2 * (3 - number))
        for number in range(1, int(seconds / 0.2)):
            self.rig.after(0.2 * number, note)

    def check_all_is_given_back(self):
        """Once the session has been idle or gone for a few seconds."""
        protector, session = self.protector, self.rig.session
        overload, login, pauses = protector._overload, self.rivals.login, protector._pauses
        line = overload._line
        assert not (protector.restraints.active or protector.woken or protector._timed)
        assert not (line.in_use or line.waiting or line._active_logins or any(line._by_priority))
        assert not (overload._holders or line._lanes or protector.giving_way._observed)
        assert not (pauses._answers.waiting or pauses._commits.waiting)
        assert not (login.share.running or login.share.waiting or login.active_queries)
        for query in login.queries.values():
            assert not (query.copies or query.trouble or query.share.running or query.share.waiting)
        (pool,) = (each for each in login.pools.values() if each is not self.rivals.pool)
        assert pool.connections == (session.end() is None)
        assert pool.busy == session.is_inside()

    def _query(self, sql):
        fingerprint = fingerprint_of(sql.encode(), dialect("UTF8", True))
        return self.protector.query(self.rivals.login, fingerprint, "default", self.rig.now)

    def _known(self, sql):
        """It usually takes a millisecond, so that its short timeout is 50 ms."""
        query = self._query(sql)
        if query.trouble is None:
            query.history.begin(0.001, 1.0, self.rig.now)
            query.history.count = KNOWN_AFTER
        return query

    def _run(self, query, budget):
        run = Run(query, self.rivals.pool)
        run.budget, run.due, run.enforced = budget, self.rig.now + budget, self.protector.enforces
        return run

    def _copy(self, query, seconds):
        run = self._run(query, 60.0)
        if self.protector.short_timeout(query, False) < inf:
            run.short_timeout = seconds
        self._begin(run, self.rig.now + seconds)
        return run

    def _begin(self, run, until):
        def end():
            self.protector.end(run, False, self.rig.now)
            self.protector.release(run, self.rig.now)
            self.rig.notify()

        if run.stage in (Stage.NEW, Stage.ADMITTED):
            self.protector.begin(run, self.rig.now)
            self.rig.after(max(0.0, until - self.rig.now), end)
