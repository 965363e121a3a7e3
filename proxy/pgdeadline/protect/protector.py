"""All of `protect` for one process. It does no I/O and reads no clock.

The caller reports connections and statements, calls `tick` every TICK seconds, and after each
call notifies and removes the runs in `woken`. Processes share nothing: each sees the same server
slow down, and holds back its own part of the cause.
"""

from math import inf
from typing import Final

from pgdeadline.protect.ddl import GivingWay
from pgdeadline.protect.overload import Overload
from pgdeadline.protect.pauses import Pauses
from pgdeadline.protect.pool import Pool
from pgdeadline.protect.restraint import Restraint, Restraints
from pgdeadline.protect.traffic import Traffic
from pgdeadline.protect.troubles import Troubles
from pgdeadline.protect.work import SLACK, Login, Query, Run, Stage
from pgdeadline.sql.fingerprint import Fingerprint

TICK: Final = 0.025
MAX_QUERIES: Final = 5000  # besides those that run. The half that was used last is kept
MAX_UNUSED_POOLS: Final = 1000
_LEARN_EVERY: Final = 0.2
_IN_USE_GAP: Final = 60.0
_TABLES_EVERY: Final = 0.05
_QUICK: Final = 0.05
_MIN_REST: Final = 0.01
_SHORT_REST: Final = 0.25  # of the time that a connection was busy
_MIN_OVERRUN: Final = 0.1  # a budget that was nearly spent on arrival proves nothing


class Connection:
    def __init__(self, number: int, login: Login, pool: Pool, traffic: Traffic) -> None:
        self.number: Final = number
        self.login: Final = login
        self.pool: Final = pool
        self.traffic: Final = traffic
        self.is_like_worker = False  # it came straight back from its last transaction
        self._entered_at, self._back_by = 0.0, -inf

    def enter(self, now: float) -> None:
        """It begins a statement or transaction, or a wait in the proxy."""
        is_new, is_back = self._back_by == -inf, now <= self._back_by
        self.pool.enter(not (is_new or is_back), now)
        self.is_like_worker, self._entered_at = is_back and not self.pool.is_overtaxed(now), now

    def leave(self, now: float) -> None:
        self._back_by = now + max(_MIN_REST, _SHORT_REST * (now - self._entered_at))
        self.pool.leave()

    def note_tables(self, query: Query, now: float) -> None:
        if now - query.tables_noted_at >= _TABLES_EVERY:
            query.tables_noted_at = now
            self.traffic.note(query.tables, self.number, now)


class Protector:
    def __init__(self, enforces: bool) -> None:
        self.enforces: Final = enforces
        self.restraints: Final = Restraints()
        self.woken: Final[list[Run]] = []
        self.giving_way: Final = GivingWay(self.restraints)
        self._pauses = Pauses()
        self._troubles = Troubles(self.restraints, self._pauses, self.woken)
        self._overload = Overload(self.restraints, self._pauses, self.woken, enforces)
        self._logins: dict[tuple[str, str], Login] = {}
        self._traffic: dict[str, Traffic] = {}  # by database
        self._pools: list[Pool] = []
        self._queries: dict[Query, None] = {}
        self._query_room = MAX_QUERIES
        self._timed: dict[Run, None] = {}  # only observed, so nothing ends them when they are due
        self._connections = 0
        self._ticked_at = self._learned_at = inf

    def connect(
        self, user: str, database: str, application: str, host: str, now: float
    ) -> Connection:
        """The caller tells it when it is busy, and its `pool` when it closes."""
        login = self._logins.get((user, database))
        if login is None:
            login = self._logins[user, database] = Login(user, database)
        pool = login.pools.get((application, host))
        if pool is None:
            pool = login.pools[application, host] = Pool(now)
            self._pools.append(pool)
        pool.open(now)
        self._connections += 1
        return Connection(
            self._connections, login, pool, self._traffic.setdefault(database, Traffic())
        )

    def query(self, login: Login, fingerprint: Fingerprint, tenant: str, now: float) -> Query:
        query = login.queries.get(fingerprint.id)
        if query is None:
            if not self._query_room:
                self._forget_queries()
            self._query_room -= 1
            query = login.queries[fingerprint.id] = Query(login, fingerprint)
            self._queries[query] = None
        if now - query.used_at > _IN_USE_GAP:
            query.in_use_since = now
        query.tenant, query.used_at = tenant, now
        return query

    # For a statement that has a budget. These two change nothing.

    def refuses(self, query: Query, has_asked: bool) -> Restraint | None:
        return self._troubles.refuses(query, has_asked)

    def short_timeout(self, query: Query, has_asked: bool) -> float:
        return self._troubles.short_timeout(query, has_asked)

    def note_refused(self, query: Query, now: float) -> None:
        self._troubles.note_refused(query, now)

    def is_overloaded(self) -> bool:
        return self._overload.restraint is not None

    def may_hold(self, query: Query, now: float) -> bool:
        """Whether it has to `ask`, if it is the first of its transaction."""
        return self._overload.may_hold(query, now)

    def ask(self, run: Run, now: float) -> None:
        """It becomes ADMITTED or REFUSED, now or when it is woken."""
        self._overload.ask(run, now)

    def begin(self, run: Run, now: float) -> None:
        history = run.query.history
        run.stage, run.began, run.served_before = Stage.RUNNING, now, run.pool.served
        slowdown = self._overload.slowdown() if self.is_overloaded() else 1.0
        run.is_quick = 0 < history.usual * slowdown < _QUICK
        if not run.enforced and run.budget < inf:
            self._timed[run] = None
        self._pauses.note_begun(run.is_quick, run.commits, now)
        self._troubles.note_begun(run, now)
        self._overload.note_begun(run, now)

    def end(self, run: Run, ok: bool, now: float) -> None:
        """Also for one that never began. Its slot may be kept for a moment, or until `release`."""
        if run.stage is Stage.RUNNING:
            self._pauses.note_ended(run.is_quick, run.commits, run.began, ok, now)
            is_timed = run.enforced or run in self._timed
            if not run.enforced:
                self._timed.pop(run, None)
            if ok:
                run.pool.served += 1
                self._learn(run, now)
            elif is_timed and run.due <= now + SLACK:
                self._note_overrun(run, now)
            self._troubles.note_ended(run, ok, now)
        self._overload.note_ended(run, now)
        run.stage = Stage.OVER

    def release(self, run: Run, now: float) -> None:
        """Its transaction is over, or has begun its next statement."""
        self._overload.release(run, now)

    def begin_commit(self, now: float) -> None:
        """Of a transaction that has written."""
        self._pauses.note_begun(True, True, now)

    def end_commit(self, began: float, ok: bool, now: float) -> None:
        self._pauses.note_ended(True, True, began, ok, now)

    def tick(self, now: float) -> None:
        seconds, self._ticked_at = now - self._ticked_at, now
        if seconds <= 0:
            self._learned_at = min(self._learned_at, now)
            return
        for run in [run for run in self._timed if run.due <= now]:
            del self._timed[run]
            self._note_overrun(run, now)
        self._pauses.tick(seconds)
        self._troubles.tick(self._overload.coming_slowdown(), now)
        self.giving_way.tick(self._overload.holders(), now)
        if not self._overload.is_calm():
            for pool in self._pools:
                pool.look(now)
        self._overload.tick(seconds, self._queries, now)
        if now - self._learned_at >= _LEARN_EVERY:
            if not self.restraints.active:
                for pool in self._pools:
                    pool.learn(now)
            self._learned_at = now
            self._forget_pools()

    def _learn(self, run: Run, now: float) -> None:
        query, history, took = run.query, run.query.history, now - run.began
        if query.stands_for_any:
            return
        self._overload.note_pace(run, now)
        if not history.count:
            history.begin(took, 1.0 if self._overload.is_calm() else self._overload.slowdown(), now)
        elif run.began >= self._pauses.running_since(now):
            # The quickest runs of a new query end first, so at first it always seems to slow down.
            is_young = run.began - history.began_at < took and not self.is_overloaded()
            if not is_young:
                self._overload.note_success(run, now)
            is_free = query.trouble is None and not run.has_overrun
            is_calm = is_free and (is_young or self._overload.is_calm())
            history.note(took, is_calm, self.is_overloaded(), now)
            if (is_free and not self.is_overloaded()) or not history.is_known():
                history.note_healthy(took)

    def _note_overrun(self, run: Run, now: float) -> None:
        ran, trouble = now - run.began, run.query.trouble
        # What it took in trouble is no excuse, or its limit would never fall again.
        usual = 0.0 if trouble is not None and trouble.is_proven else run.query.history.usual
        self._overload.note_timeout(run, now)
        if ran >= max(_MIN_OVERRUN, run.budget / 2, 1.5 * usual):
            run.has_overrun = True
            self._overload.note_overrun(run, now)
            if ran >= 3 * usual * self._overload.slowdown():  # or it is as slow as all the others
                self._troubles.note_overrun(run, self._overload.is_one_of_many(run.query), now)

    def _forget_queries(self) -> None:
        """Many at once, so that the sorting is rare."""
        unused = [
            query
            for query in self._queries
            if not (query.copies or query.share.is_active() or query.trouble)
        ]
        unused.sort(key=lambda query: -query.used_at)
        for query in unused[MAX_QUERIES // 2 :]:
            del self._queries[query], query.login.queries[query.fingerprint.id]
        self._query_room = MAX_QUERIES // 2

    def _forget_pools(self) -> None:
        """An app that connects for each request often has no connection, and is still there."""
        unused = [pool for pool in self._pools if not pool.connections]
        if len(unused) <= MAX_UNUSED_POOLS:
            return
        unused.sort(key=lambda pool: -pool.used_at)
        gone = set(unused[MAX_UNUSED_POOLS // 2 :])
        self._pools = [pool for pool in self._pools if pool not in gone]
        for login in self._logins.values():
            login.pools = {key: pool for key, pool in login.pools.items() if pool not in gone}
        self._logins = {key: login for key, login in self._logins.items() if login.pools}
        databases = {database for _, database in self._logins}
        self._traffic = {name: each for name, each in self._traffic.items() if name in databases}
