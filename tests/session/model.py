"""A small Postgres on a fake clock, which shares no code with the product.

It knows transaction control, SET, SHOW, COPY FROM STDIN, the proxy's own SQL, and statements that
call one of these with `(id, ms)`. `$1` stands for the id. INSERT, ALTER and CREATE write their id.

    work      takes that long
    stubborn  also catches cancels and the timer
    stores    writes its id, even in a SELECT
    fail      then fails
    locked    first waits for the lock that someone else holds until `locked_until`
    drawn     draws from a sequence, which nothing undoes, and then waits for that lock
    solitary  refuses to run inside a transaction, as some commands of extensions do

With `saves`, each of those also reads both limits and sets them again for the session.

A request is known by its number: the count of spaces that end a Query, which survives the blanking
of comments, or the parameter of a Bind. The proxy's own SQL has none.
"""

import re
from contextlib import contextmanager
from dataclasses import dataclass
from math import inf

from tests.session import model_limits
from tests.support.wire import Message, command_complete, message, ready

CLIENT_PORT = 50_000
EPOCH = 1_800_000_000
FIRST_OID = 16384
TIMER, LOCK = "statement_timeout", "lock_timeout"
CALL = re.compile(r"(work|stores|stubborn|fail|locked|drawn|solitary)\((\d+), (\d+)")
SET = re.compile(r"SET (LOCAL )?(\w+)(?:=(\d+)| TO DEFAULT)")
CHARACTERISTICS = {"transaction_isolation": "read committed"}


class Given(int):
    """A limit that the proxy has set, which knows the session's own beneath it."""

    def __new__(cls, value, replaced):
        given = super().__new__(cls, value)
        given.own = own_of(replaced)
        return given


def own_of(value):
    return getattr(value, "own", value)


class Failure(Exception):
    """Its SQLSTATE, message, routine and context."""


TIMEOUT = ("57014", "canceling statement due to statement timeout", "ProcessInterrupts")
CANCELED = ("57014", "canceling statement due to user request", "ProcessInterrupts")
NO_LOCK = ("55P03", "canceling statement due to lock timeout", "ProcessInterrupts")


def report(kind, severity, code, text="", routine="model", context=""):
    context = context and f"W{context}\0"
    fields = f"S{severity}\0V{severity}\0C{code}\0M{text}\0{context}R{routine}\0\0"
    return message(kind, fields.encode())


def row(*values):
    columns = b"".join(
        b"\xff" * 4 if value is None else len(value).to_bytes(4) + value.encode()
        for value in values
    )
    return message("D", len(values).to_bytes(2) + columns)


def take_messages(buffer):
    """Removes the whole messages from a bytearray."""
    taken = []
    while len(buffer) >= 5 and len(buffer) >= (size := 1 + int.from_bytes(buffer[1:5])):
        taken.append(Message(chr(buffer[0]), bytes(buffer[5:size])))
        del buffer[:size]
    return taken


def bare(sql):
    return re.sub(r"/\*.*?\*/|pg_catalog\.", "", sql).strip()


def strings(body):
    """The first two of a message."""
    return [part.decode("latin-1") for part in [*body.split(b"\0", 2), b""][:2]]


def parameters(bind):
    portal, statement = strings(bind)
    return Message("D", bind[len(portal) + len(statement) + 4 : -2]).values


def number_of(text):
    return len(text) - len(text.rstrip(" "))


@dataclass
class Work:
    """A command that has run or is running, or the deferred work of a commit."""

    sql: str  # empty for a commit that the client did not spell out
    id: int  # 0 for a commit
    request: int
    started: float
    limits: dict  # statement_timeout and lock_timeout
    own: dict  # the session's values of those
    ended: float = inf
    lock_wait: float = 0.0
    had_effect: bool = False
    cancelled: bool = False


class Postgres:
    def __init__(
        self, own=0, own_lock=0, may_call=True, commit_time=0.0, standby_absent=False, pid=None,
        saves=False,
    ):  # fmt: skip
        self.saves, self.cancels_mending = saves, False
        self.pid = pid  # with none, the proxy cannot tell whether its key is the backend's own
        self.may_call, self.commit_time, self.standby_absent = may_call, commit_time, standby_absent
        self.now, self.wake_at, self.locked_until = 0.0, inf, 0.0
        self.pages, self.search_time = [None], 0.0  # on each, the function that saves a limit
        self.output = bytearray()  # flushed
        self.status, self.running = "I", None
        self.reset = self.closed = self.exited = False
        self.defaults = {TIMER: own, LOCK: own_lock}
        self.session, self.local = dict(self.defaults), {}
        self.statements, self.portals, self.writes = {}, {}, []
        self.is_reading, self.in_batch, self.timer_pending = True, False, False
        # What has happened.
        self.committed, self.history, self.texts = [], [], []
        self.transactions = []  # when each began and ended
        self.own_limit_fired = []  # when
        self.searches = []  # when, and of which page
        self._input, self._messages, self._buffer = bytearray(), [], b""
        self._savepoints, self._at_start = [], dict(self.session)
        self._request, self._timer_at, self._timer_is_own = 0, inf, False
        self._cancel = self._has_executed = False
        self._main = self._serve()

    def step(self, now, data=b""):
        self.now = now
        self._input += data
        self._messages += take_messages(self._input)
        self.wake_at = next(self._main, inf)

    def cancel(self, now):
        """Says what became of it. It is lost on a backend that is idle."""
        work = self.running
        self._cancel = work is not None
        self.step(now)
        return "idle" if work is None else "caught" if "stubborn" in work.sql else "hit"

    def hang_up(self, reset):
        self.closed, self.reset = True, reset

    def become(self, limits):
        """Another backend of a pooler."""
        self.session, self._at_start = dict(limits), dict(limits)

    def setting(self, name):
        return self.local.get(name, self.session[name])

    def set(self, name, value):
        self.local.pop(name, None)
        self.session[name] = value

    def give(self, name, value):
        """For the transaction."""
        self.local[name] = Given(value, self.setting(name) if name in self.session else 0)

    def reload(self, name, default):
        """For a session that has not set that limit, between its transactions."""
        self.defaults[name] = self.session[name] = self._at_start[name] = default

    def own_limits(self):
        """What the session's would be, had none of the proxy's leaked."""
        return {name: own_of(value) for name, value in self.session.items()}

    def _excuse_leaks(self):
        """Where the proxy can send nothing in between."""
        self.session = self.own_limits()
        self._at_start = {name: own_of(value) for name, value in self._at_start.items()}

    def _send(self, data, flush=False):
        self._buffer += data
        if flush:
            if self.reset and self._buffer:
                raise EOFError
            self.output += self._buffer
            self._buffer = b""

    def _read(self):
        while not self._messages:
            if self.closed:
                raise EOFError
            self.is_reading = True
            yield inf
        self.is_reading = False
        return self._messages.pop(0)

    def _serve(self):
        skipping = False
        try:
            while (request := (yield from self._read())).kind != "X":
                kind = request.kind
                skipping &= kind != "S"
                if skipping or kind in "dcf":
                    continue
                self.in_batch |= kind != "H"
                try:
                    yield from self._handle(kind, request.body)
                except Failure as failure:
                    self._abort()
                    self._send(report("E", "ERROR", *failure.args), flush=True)
                    skipping = kind not in "QS"
                if kind in "QS":
                    self.in_batch = False
                    self._send(ready(self.status), flush=True)
        except EOFError:
            pass
        self.exited = True
        self._end()

    def _handle(self, kind, body):
        first, second = strings(body)
        if kind == "H":
            self._send(b"", flush=True)
        elif kind == "C":
            (self.statements if first[0] == "S" else self.portals).pop(first[1:], None)
            self._send(message("3"))
        elif kind == "Q":
            self.texts.append(first)
            self._request = number_of(first) or self._request
            self.statements.pop("", None)
            self.portals.pop("", None)
            commands = [sql for sql in map(bare, first.split(";")) if sql]
            if self._has_executed and self.status == "I":  # it commits the batch, or on 18 does not
                self._excuse_leaks()
            self._has_executed |= len(commands) > 1
            for at, sql in enumerate(commands, 1):
                if at > 1 and commands[at - 2].startswith(("COMMIT", "ROLLBACK")):
                    self._excuse_leaks()
                self._start()
                tag = yield from self._execute(sql, first, simple=True)
                self._timer_at, self._has_executed = inf, True
                if at == len(commands) and self.status == "I":
                    yield from self._commit()
                self._send(tag)
            self._has_executed = False
        elif kind == "P":
            self.texts.append(second)
            if not first:
                self.statements.pop("", None)
            self._start()
            self._allow(bare(second))
            if first in self.statements:
                raise Failure("42P05")
            self.statements[first] = second
            self._send(message("1"))
        elif kind == "B":
            self._start()
            text = self._named(self.statements, second, "26000")
            if first and first in self.portals:
                raise Failure("42P03")
            is_own = "pg_catalog." in text
            if not parameters(body):  # a Query in the guise of extended messages
                self._request = number_of(text) or self._request
            for number, value in enumerate(parameters(body), 1):
                if value.isdigit() and not is_own:
                    self._request = int(value)
                quoted = f"'{value}'" if is_own else value
                text = re.sub(rf"\${number}\b", quoted, text)
            self.portals[first] = text
            self._send(message("2"))
        elif kind == "D":
            self._start()
            self._named(self.portals, first[1:], "34000")
            self._send(message("n"))
        elif kind == "E":
            self._start()
            text = self._named(self.portals, first, "34000")
            done = yield from self._execute(bare(text), text, simple=False)
            if "pg_rewrite" in text and body.endswith(b"\1"):  # its one row reaches the limit
                self._send(message("s"))
            else:
                self._send(done)
                self._timer_at = inf
        else:
            assert kind == "S", kind
            self._start()
            self._timer_at = inf
            if self.status == "I":
                yield from self._commit()

    def _named(self, names, name, code):
        if name not in names:
            raise Failure(code)
        self._allow(bare(names[name]))
        return names[name]

    def _start(self):
        if self.timer_pending:
            raise Failure(*TIMEOUT)
        limit = self.setting(TIMER)
        if not limit:
            self._timer_at = inf
        elif self._timer_at == inf:
            self._timer_at = self.now + limit / 1000
            self._timer_is_own = limit == own_of(self.session[TIMER])

    def _fire_timer(self):
        self._timer_at = inf
        if self._timer_is_own:
            self.own_limit_fired.append(self.now)

    def _allow(self, sql):
        if sql.startswith("pgdeadline"):
            raise Failure("42601")
        if self.status == "E" and not sql.startswith(("COMMIT", "ROLLBACK")):
            raise Failure("25P02")

    def _abort(self):
        self._timer_at, self.timer_pending = inf, False
        if self.status == "I":
            self._end()
        else:
            self.status = "E"
            _, session, local = (
                self._savepoints[-1] if self._savepoints else (0, self._at_start, {})
            )
            self.session, self.local = dict(session), dict(local)

    def _end(self):
        self.status, self._has_executed = "I", False
        self.session, self.local = dict(self._at_start), {}
        self.writes, self._savepoints, self.portals = [], [], {}
        if self.transactions and self.transactions[-1][1] == inf:
            self.transactions[-1][1] = self.now

    def _begin(self):
        if not self.transactions or self.transactions[-1][1] < inf:
            self.transactions.append([self.now, inf])

    def _commit(self, sql=""):
        """The timer is off for its deferred work."""
        if self.writes and (self.standby_absent or self.commit_time):
            self._timer_at = inf
            try:
                with self._running(sql, 0):
                    yield from self._sleep(inf if self.standby_absent else self.commit_time)
            except Failure:
                if not self.standby_absent:
                    self._end()
                    raise
                self._send(report("N", "WARNING", "01000", "", "SyncRepWaitForLSN"), flush=True)
        self.committed += self.writes
        self._at_start = dict(self.session)
        self._end()

    @contextmanager
    def _running(self, sql, id):
        limits = self.session | self.local
        work = self.running = Work(sql, id, self._request, self.now, limits, self.own_limits())
        self.history.append(work)
        try:
            yield work
        finally:
            work.ended, self.running = self.now, None

    def _sleep(self, seconds, stubborn=False):
        """Returns whether the timer fired just as it ended."""
        end = self.now + seconds
        photo_finish = abs(end - self._timer_at) < 1e-4 and not self._timer_is_own
        if photo_finish:
            self._timer_at = inf
        while self.now < end:
            yield from self._pause(end, stubborn)
        return photo_finish

    def _pause(self, until, stubborn=False):
        yield min(until, self._timer_at)
        cancel, self._cancel = self._cancel, False
        self.running.cancelled |= cancel
        timed_out = self._timer_at <= self.now
        if timed_out:
            self._fire_timer()
        if (cancel or timed_out) and not stubborn:
            raise Failure(*(CANCELED if cancel else TIMEOUT))

    def _lock(self, context):
        gives_up = self.now + (self.setting(LOCK) or inf) / 1000
        while self.now < self.locked_until:
            if gives_up <= self.now:
                if self.setting(LOCK) == own_of(self.session[LOCK]):
                    self.own_limit_fired.append(self.now)
                raise Failure(*NO_LOCK, context)
            try:
                yield from self._pause(min(self.locked_until, gives_up))
            finally:
                self.running.lock_wait = self.now - self.running.started

    def _execute(self, sql, text, simple):
        self._allow(sql)
        self._begin()
        word = sql.split()[0]
        had_executed, self._has_executed = self._has_executed, True
        if call := CALL.search(sql):
            if call[1] == "solitary" and (had_executed or self.status != "I"):
                raise Failure("25001", "", "PreventInTransactionBlock")
            return (yield from self._work(word, sql, call[1], int(call[2]), int(call[3])))
        if word == "COPY":
            yield from self._copy()
        elif "reset_val" in sql:
            rows = b"".join(row(*values) for values in model_limits.check(self, sql))
            self._send((message("T", b"\0\0") if simple else b"") + rows)
        elif word in ("SELECT", "SHOW"):
            is_search = "prosrc" in sql and "set_config(" not in sql
            values = (yield from self._search(sql)) if is_search else self._select(sql)
            self._send((message("T", b"\0\0") if simple else b"") + row(*values))
        elif word == "SET":
            local, name, value = SET.fullmatch(sql).groups()
            (self.give if local else self.set)(name, int(value or self.defaults[name]))
        elif word == "BEGIN":
            self.status = "T"
        elif word in ("SAVEPOINT", "RELEASE") or sql.startswith("ROLLBACK TO"):
            self._savepoint(word)
        else:
            assert word in ("COMMIT", "ROLLBACK"), sql
            if self.status == "I":
                if "CHAIN" in sql:
                    raise Failure("25P01")
                self._send(report("N", "WARNING", "25P01"), flush=True)
            if word == "COMMIT" and self.status != "E":
                # The proxy's COMMIT around a Query stands for an implicit one.
                yield from self._commit(sql if number_of(text) or not simple else "")
            else:
                word = "ROLLBACK"
                self._end()
            if "CHAIN" in sql:
                self.status = "T"
                self._begin()
        return command_complete(word)

    def _work(self, word, sql, function, id, ms):
        with self._running(sql, id) as work:
            work.had_effect = function != "locked"
            if function in ("locked", "drawn"):
                # CREATE TABLE AS waits for its new table's name, outside any row or function.
                yield from self._lock("a row" if function == "drawn" and word != "CREATE" else "")
            work.had_effect = True
            self.timer_pending = yield from self._sleep(ms / 1000, function == "stubborn")
        if function == "fail":
            raise Failure("22012")
        for name in (TIMER, LOCK) if self.saves else ():
            self.session[name] = self.local.pop(name, self.session[name])
        if word in ("INSERT", "ALTER", "CREATE") or function == "stores":
            self.writes.append(id)
        return command_complete(f"{word} 0 {id}")

    def _copy(self):
        self._send(message("G", bytes(3)), flush=True)
        while (kind := (yield from self._read()).kind) != "c":
            if kind not in "dHS":
                raise Failure("57014" if kind == "f" else "08P01")
            if kind == "d" and self._timer_at <= self.now:
                self._fire_timer()
                raise Failure(*TIMEOUT)

    def _savepoint(self, word):
        if self.status == "I":
            raise Failure("25P01")
        if word == "SAVEPOINT":
            self._savepoints.append((len(self.writes), dict(self.session), dict(self.local)))
        elif not self._savepoints:
            raise Failure("3B001")
        elif word == "RELEASE":
            self._savepoints.pop()
        else:
            count, session, local = self._savepoints[-1]
            del self.writes[count:]
            self.status, self.session, self.local = "T", dict(session), dict(local)

    def _search(self, sql):
        """For a function that saves a limit. Here a page has one oid."""
        page = int(re.search(r"oid>='?(\d+)", sql)[1])
        self.searches.append((self.now, page - FIRST_OID))
        if self.search_time:
            with self._running(sql, 0):
                yield from self._sleep(self.search_time)
        if self.pages is None:
            raise Failure("42501")
        is_last = page + 1 == FIRST_OID + len(self.pages)
        return [str(page), self.pages[page - FIRST_OID], None if is_last else str(page + 1)]

    def _select(self, sql):
        if sql.startswith("SHOW"):
            name = sql.split()[1]
            if name in self.session:
                return [model_limits.shown(self.setting(name))]
            return [CHARACTERISTICS.get(name, "off")]
        if "has_function_privilege" in sql:
            identity = [str(self.pid), "1", "2", str(CLIENT_PORT), "t"] if self.pid else []
            return ["t" if self.may_call else "f", *identity]
        if "pg_rewrite" in sql:
            return []
        if not self.may_call:
            raise Failure("42501")
        if self.cancels_mending and model_limits.MEND.search(sql):
            raise Failure(*CANCELED)
        return model_limits.select(self, sql)
