"""A server, apps with pools, and proxies with `protect` between them, on a fake clock.

The server shares its cores equally among all that compute. It has row locks, a disk and pauses.
"""

import heapq
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count
from math import inf
from random import Random

from pgdeadline.policy.rule import Priority
from pgdeadline.protect.protector import TICK, Protector
from pgdeadline.protect.work import Run, Stage
from pgdeadline.sql.fingerprint import Fingerprint

HOP = 0.0002  # from one reply to the app's next statement
POOL_WAIT = 1.0
FLUSH = 0.001


@dataclass(frozen=True)
class Sql:
    text: str
    cpu: float = 0.0002
    sleep: float = 0.0
    row: object = None  # which it locks until its transaction ends
    think: float = 0.0  # before the app sends the next


@dataclass
class Request:
    label: str
    statements: list
    arrived: float
    budget: float
    priority: Priority
    in_block: bool
    outcome: str = ""
    took: float = inf
    waited: float = 0.0  # in the proxy
    then: object = None
    rows: list = field(default_factory=list)


class Server:
    def __init__(self, world, cores, favours_short):
        self.world, self.cores, self.favours_short = world, cores, favours_short
        self.slowness = 1.0  # of its network or storage, whatever the load
        self.frozen_until = self.disk_until = 0.0
        self.crowding = 0.0  # the share of its speed that each statement beyond its cores costs
        self.head_start = 0.0  # seconds that the kernel gives one that wakes, ahead of the others
        self.luck = 0.0  # the share that the kernel lets run to their end, however many wait
        self.is_fair = True  # in Postgres, those that wait for a row may pass each other
        self.holders, self.waiters = {}, {}
        self._computing, self._ends = {}, []
        self._progress = self._at = 0.0

    def advance(self):
        now = self.world.now
        if self._computing:
            running = max(0.0, now - max(self._at, self.frozen_until))
            self._progress += running * self._speed()
        self._at = now

    def running(self):
        return len(self._computing)

    def next_end(self):
        while self._ends and self._ends[0][2] not in self._computing:
            heapq.heappop(self._ends)
        if not self._ends:
            return inf
        left = max(0.0, self._ends[0][0] - self._progress)
        return max(self._at, self.frozen_until) + left / self._speed()

    def _speed(self):
        extra = max(0, len(self._computing) - self.cores)
        return self.cores / (self.cores + extra) / (1 + self.crowding * extra)

    def steal(self, seconds):
        """Something else takes a core for so long."""
        if len(self._computing) >= self.cores:
            self._progress -= seconds / len(self._computing)

    def finish_next(self):
        self._computing.pop(heapq.heappop(self._ends)[2])()

    def compute(self, key, seconds, done):
        if self.favours_short and seconds < 0.001:  # as a kernel does for those that wake
            self.world.at(max(self.world.now, self.frozen_until) + seconds, done)
        elif (
            self.luck and self.running() > 4 * self.cores and self.world.random.random() < self.luck
        ):
            self.steal(seconds)
            self.world.at(self.world.now + seconds, done)
        else:
            ahead = min(self.head_start, seconds / 2) * (len(self._computing) >= self.cores)
            self.steal(ahead)
            seconds -= ahead
            self._computing[key] = done
            heapq.heappush(self._ends, (self._progress + seconds, next(self.world.order), key))

    def stop(self, key, row):
        self._computing.pop(key, None)
        self.waiters.get(row, {}).pop(key, None)

    def lock(self, key, row, granted):
        if row in self.holders:
            self.waiters.setdefault(row, {})[key] = granted
        else:
            self.holders[row] = key
            granted()

    def unlock(self, row):
        del self.holders[row]
        if waiting := self.waiters.get(row):
            key = next(iter(waiting)) if self.is_fair else self.world.random.choice(list(waiting))
            self.lock(key, row, waiting.pop(key))

    def flushed_at(self):
        return max(self.world.now, self.disk_until, self.frozen_until) + FLUSH


class Client:
    """One connection. It reports to its proxy's protector as a session does."""

    def __init__(self, app, protector):
        self.app, self.world, self.protector = app, app.world, protector
        self.link = protector.connect(app.user, "shop", app.name, "", self.world.now)

    def serve(self, request):
        self.request, self.left, self.opener = request, deque(request.statements), None
        self.wrote, self.ended = False, []
        self.link.enter(self.world.now)
        self._next()

    def _next(self):
        now, protector, request = self.world.now, self.protector, self.request
        self.sql = self.left.popleft()
        self.world.server.steal(self.world.overhead)
        fingerprint = Fingerprint(self.sql.text, self.sql.text)
        query = protector.query(self.link.login, fingerprint, "default", now)
        run = self.run = Run(query, self.link.pool)
        run.budget, run.due, run.priority = request.budget, now + request.budget, request.priority
        run.enforced, run.notify = protector.enforces, lambda: self._decide(run)
        run.is_like_worker = self.link.is_like_worker
        self._decide(run)

    def _decide(self, run):
        now, protector, query = self.world.now, self.protector, run.query
        asked, timed = run.stage is not Stage.NEW, run.budget < inf
        if run.stage is Stage.OVER:
            return
        if run.stage is Stage.RUNNING:
            return self._time(run)
        if run.stage is Stage.REFUSED:
            return self._end(run, "refused")
        if run.enforced and timed and protector.refuses(query, asked):
            protector.note_refused(query, now)
            return self._end(run, "refused")
        if not asked and run.enforced and self.opener is None and protector.may_hold(query, now):
            protector.ask(run, now)
            self.world.delayed[self.request.label] += run.stage is Stage.WAITING
            return self._decide(run)
        if run.stage is not Stage.WAITING:
            run.short_timeout = protector.short_timeout(query, asked) if timed else inf
            self._begin(run)

    def _begin(self, run):
        world, server, sql = self.world, self.world.server, self.sql
        run.opener, run.commits = self.opener, run.query.writes and not self.request.in_block
        self.opener, self.wrote = self.opener or run.query, self.wrote or run.query.writes
        self.request.waited += world.now - (run.asked_at or world.now)
        self.protector.begin(run, world.now)
        self._release()
        self.is_committing = False
        self._time(run)
        noise = world.random.lognormvariate(0, world.noise)

        def locked():
            self.request.rows += [] if sql.row is None else [sql.row]
            server.compute(run, sql.cpu * noise, computed)

        def computed():
            world.at(
                max(world.now + sql.sleep * noise * server.slowness, server.frozen_until), done
            )

        def done():
            if run.stage is Stage.RUNNING:
                self.is_committing = run.commits
                world.at(server.flushed_at() if run.commits else world.now, self._end, run, "ok")

        locked() if sql.row is None else server.lock(run, sql.row, locked)

    def _time(self, run):
        due = min(run.due, run.began + run.short_timeout) if run.enforced else run.due
        self.world.at(due, self._stop, run)

    def _stop(self, run):
        if run.stage is Stage.RUNNING and not self.is_committing:
            self.world.server.stop(run, self.sql.row)
            self._end(run, "timed out" if self.world.now >= run.due else "stopped")

    def _end(self, run, outcome):
        if run.stage is Stage.OVER:
            return
        world = self.world
        self.protector.end(run, outcome == "ok", world.now)
        self.ended.append(run)
        after = world.now + HOP + self.sql.think
        if outcome != "ok":
            self._finish(outcome)
        elif self.left:
            world.at(after, self._next)
        elif self.request.in_block and self.wrote:
            world.at(after, self._commit)
        else:
            world.at(after - HOP, self._finish, "ok")

    def _commit(self):
        def committed(began):
            self.protector.end_commit(began, True, self.world.now)
            self._finish("ok")

        self._release()
        self.protector.begin_commit(self.world.now)
        self.world.at(self.world.server.flushed_at(), committed, self.world.now)

    def _release(self):
        while self.ended:
            self.protector.release(self.ended.pop(), self.world.now)

    def _finish(self, outcome):
        self._release()
        for row in self.request.rows:
            self.world.server.unlock(row)
        self.link.leave(self.world.now)
        self.world.at(self.world.now + HOP, self.app.answered, self, self.request, outcome)


class App:
    """`kind` is `fixed`, `grows`, or `per request`."""

    def __init__(self, world, user, size, kind, name):
        self.world, self.user, self.size, self.kind, self.name = world, user, size, kind, name
        self.idle, self.waiting, self.open = deque(), deque(), 0
        self._moves = []
        while kind == "fixed" and self.open < size:
            self.idle.append(self._connect())

    def _connect(self):
        self.open += 1
        return Client(self, self.world.balance())

    def move_to(self, protector, share):
        """Some of its idle connections close, and open again through another replica."""
        self._moves += [protector] * round(share * self.size)

    def submit(self, request):
        self.world.requests.append(request)
        self.waiting.append(request)
        self._dispatch()

    def answered(self, client, request, outcome):
        request.outcome, request.took = outcome, self.world.now - request.arrived
        if self.kind == "per request":
            client.link.pool.close()
            self.open -= 1
        elif self._moves:
            client.link.pool.close()
            self.idle.append(Client(self, self._moves.pop()))
        else:
            self.idle.append(client)
        self._dispatch()
        if request.then:
            request.then()

    def _dispatch(self):
        while self.waiting and (self.idle or self.open < self.size):
            request = self.waiting.popleft()
            if self.world.now - request.arrived > POOL_WAIT:
                request.outcome = "no connection"
            else:
                (self.idle.popleft() if self.idle else self._connect()).serve(request)


class World:
    def __init__(
        self, seed, cores=2, replicas=1, budget=1.0, noise=0.1, enforces=True, favours_short=None
    ):
        self.random, self.order = Random(seed), count()
        self.now, self.budget, self.noise, self.enforces = 0.0, budget, noise, enforces
        self.server = Server(self, cores, seed % 2 if favours_short is None else favours_short)
        self.protectors, self.requests, self.log, self.delayed = [], [], [], Counter()
        self.overhead = 0.0  # of the app and the proxy for each statement, on the server's cores
        self._events, self._turn = [], count()
        for _ in range(replicas):
            self.add_replica()

    def add_replica(self):
        protector = Protector(self.enforces)
        self.protectors.append(protector)

        def tick():
            protector.tick(self.now)
            self.log += [(self.now, *entry) for entry in protector.restraints.take_log()]
            self.at(self.now + TICK, tick)

        self.at(self.now + self.random.uniform(0, TICK), tick)
        return protector

    def balance(self):
        return self.protectors[next(self._turn) % len(self.protectors)]

    def at(self, when, call, *arguments):
        if when < inf:
            heapq.heappush(self._events, (max(when, self.now), next(self.order), call, arguments))

    def app(self, size, kind="fixed", user="web", name=""):
        return App(self, user, size, kind, name)

    def request(self, label, made, budget=None, priority=Priority.NORMAL):
        """`made` is one statement in autocommit, or a list for a transaction."""
        in_block = isinstance(made, list)
        statements = made if in_block else [made]
        return Request(label, statements, self.now, budget or self.budget, priority, in_block)

    def offer(self, app, label, rate, make, start=0.0, end=inf, **options):
        """Poisson arrivals. `make` gives each request's SQL."""

        def arrive(is_first):
            if self.now < end:
                if not is_first:
                    app.submit(self.request(label, make(), **options))
                self.at(self.now + self.random.expovariate(rate), arrive, False)

        self.at(start, arrive, True)

    def workers(self, label, number, make, start=0.0, stagger=0.0, name="", **options):
        """Each has a connection of its own, and sends its next when the last is answered."""

        def loop(app):
            request = self.request(label, make(), **options)
            request.then = lambda: loop(app)
            app.submit(request)

        for each in range(number):
            self.at(start + each * stagger, lambda: loop(self.app(1, name=name)))

    def run(self, until):
        server = self.server
        while self.now < until:
            computed, timer = server.next_end(), self._events[0][0]
            self.now = max(self.now, min(computed, timer))
            server.advance()
            if computed <= timer:
                server.finish_next()
            else:
                _, _, call, arguments = heapq.heappop(self._events)
                call(*arguments)
            for protector in self.protectors:
                while protector.woken:
                    protector.woken.pop(0).notify()
        return self

    def of(self, label, start=0.0, end=inf):
        found = [each for each in self.requests if each.label == label]
        return [each for each in found if start <= each.arrived < end]

    def on_time(self, label, start, end, within=0.25):
        found = self.of(label, start, end)
        return sum(each.outcome == "ok" and each.took <= within for each in found) / len(found)

    def work_done(self, label, start, end, within=1.0):
        """As a share of the server's capacity."""
        done = [e for e in self.of(label, start, end) if e.outcome == "ok" and e.took <= within]
        cpu = sum(sql.cpu for each in done for sql in each.statements)
        return cpu / (end - start) / self.server.cores

    def work_ended(self, label, start, end):
        """The same by when it ends, as the benchmark scores it."""
        done = [e for e in self.of(label) if e.outcome == "ok" and e.took <= 1.0]
        done = [each for each in done if start <= each.arrived + each.took < end]
        cpu = sum(sql.cpu for each in done for sql in each.statements)
        return cpu / (end - start) / self.server.cores

    def outcomes(self):
        return Counter((each.label, each.outcome) for each in self.requests if each.outcome)

    def held_back(self):
        return {key: n for key, n in self.outcomes().items() if key[1] in ("refused", "stopped")}

    def story(self):
        return "\n".join(
            f"{at:6.2f} {each.kind.value} {each.query}: "
            f"{each.evidence if begins else 'LIFTED: ' + each.ended_because}"
            for at, each, begins in self.log[:40]
        )
