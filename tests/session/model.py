"""A small Postgres on a fake clock, which shares no code with the product.

It knows transaction control, SET, SHOW, COPY FROM STDIN, the proxy's own SQL, and statements that
call `work(id, ms)`, `stubborn(id, ms)` (which catches cancels) or `fail(id, ms)`. An INSERT
writes its id and reports it as the row count. `$1` stands for the id. A view named
`work_id_ms` does the same without a call.
"""

import re
from dataclasses import dataclass
from math import inf

from tests.support.wire import Message, command_complete, message, ready

EPOCH = 1_800_000_000
TIMER, LOCK = "statement_timeout", "lock_timeout"
CALL = re.compile(r"(work|stubborn|fail)[(_](\d+)(?:, |_)(\d+)")
COLUMN = re.compile(
    r"CASE current_setting\('(\w+)'\) WHEN '(\w+)' THEN set_config\('\1','(\d+)',true\) "
    r"ELSE .*? END"
    r"|CASE WHEN nullif\(current_setting\('(\w+)'\),'0'\)::interval<='(\d+)ms' THEN NULL "
    r"ELSE set_config\('\4','(\d+)ms',true\) END"
    r"|current_setting\('(\w+)'\)|NULL"
)
UNITS = (("min", 60_000), ("s", 1000), ("ms", 1))
CHARACTERISTICS = {"transaction_isolation": "read committed"}


class Failure(Exception):
    """Its SQLSTATE, message and routine."""


TIMEOUT = ("57014", "canceling statement due to statement timeout", "ProcessInterrupts")
CANCELED = ("57014", "canceling statement due to user request", "ProcessInterrupts")


def report(kind, severity, code, text="", routine="model"):
    fields = f"S{severity}\0V{severity}\0C{code}\0M{text}\0R{routine}\0\0"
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


@dataclass
class Work:
    """A statement that has run, or is running."""

    sql: str  # with the tags of its whole Query
    id: int  # 0 for a commit
    started: float
    limit: int  # statement_timeout, and below it the session's own
    own: int
    deadline: float  # of its transaction
    unit: list  # the texts that its Sync unit has shown
    cancelled: bool = False


class Postgres:
    def __init__(self, own=0, may_call=True, commit_time=0.0, standby_absent=False):
        self.may_call, self.commit_time, self.standby_absent = may_call, commit_time, standby_absent
        self.now, self.wake_at = 0.0, inf
        self.output = bytearray()  # flushed
        self.committed, self.history, self.hit_by_late_timer = [], [], []
        self.running = None
        self.status, self.deadline, self.last_read = "I", inf, 0.0
        self.ever_failed = self.reset = self.closed = self.exited = False
        self.session, self.local = {TIMER: own, LOCK: 0}, {}
        self.statements, self.portals = {}, {}
        self._input, self._messages, self._buffer = bytearray(), [], b""
        self._writes, self._savepoints, self._at_start = [], [], dict(self.session)
        self._unit, self._timer_at = [], inf
        self._cancel = self._timer_pending = self._wrapped = False
        self._main = self._serve()

    def step(self, now, data=b""):
        self.now = now
        self._input += data
        self._messages += take_messages(self._input)
        self.wake_at = next(self._main, inf)

    def cancel(self, now):
        """It is lost on a backend that is idle."""
        self._cancel = self.running is not None
        self.step(now)

    def setting(self, name):
        return self.local.get(name, self.session[name])

    def _show(self, name):
        value = self.setting(name)
        unit, size = next(unit for unit in UNITS if value % unit[1] == 0)
        return f"{value // size}{unit}" if value else "0"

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
            yield inf
        self.last_read = self.now
        return self._messages.pop(0)

    def _serve(self):
        skipping = False
        try:
            while (request := (yield from self._read())).kind != "X":
                kind = request.kind
                skipping &= kind != "S"
                if skipping or kind in "dcf":
                    continue
                try:
                    yield from self._handle(kind, request.body)
                except Failure as failure:
                    self._abort()
                    self._send(report("E", "ERROR", *failure.args), flush=True)
                    skipping = kind not in "QS"
                if kind in "QS":
                    self._unit = []
                    self._send(ready(self.status), flush=True)
        except EOFError:
            pass
        self.exited, self.running = True, None

    def _handle(self, kind, body):
        first, second = (part.decode("latin-1") for part in [*body.split(b"\0"), b""][:2])
        if kind == "H":
            self._send(b"", flush=True)
        elif kind == "C":
            (self.statements if first[0] == "S" else self.portals).pop(first[1:], None)
            self._send(message("3"))
        elif kind == "Q":
            self.statements.pop("", None)
            self.portals.pop("", None)
            self._start(first)
            commands = [sql for sql in map(bare, first.split(";")) if sql]
            for at, sql in enumerate(commands, 1):
                self._start(first)
                tag = yield from self._execute(sql, first, simple=True)
                self._timer_at = inf
                if at == len(commands) and self.status == "I":
                    yield from self._commit()
                self._send(tag)
        elif kind == "P":
            if not first:
                self.statements.pop("", None)
            self._start(second)
            self._allow(bare(second))
            if first in self.statements:
                raise Failure("42P05")
            self.statements[first] = second
            self._send(message("1"))
        elif kind == "B":
            self._start(self.statements.get(second, ""))
            text = self._named(self.statements, second, "26000")
            if first and first in self.portals:
                raise Failure("42P03")
            parameters = Message("D", body[len(first) + len(second) + 4 : -2]).values
            for number, value in enumerate(parameters, 1):
                quoted = f"'{value}'" if "set_config" in text else value
                text = re.sub(rf"\${number}\b", quoted, text)
            self.portals[first] = text
            self._send(message("2"))
        elif kind == "D":
            self._start("")
            self._named(self.portals, first[1:], "34000")
            self._send(message("n"))
        elif kind == "E":
            self._start(self.portals.get(first, ""))
            text = self._named(self.portals, first, "34000")
            self._send((yield from self._execute(bare(text), text, simple=False)))
            self._timer_at = inf
        else:
            assert kind == "S", kind
            self._start("")
            self._timer_at = inf
            if self.status == "I":
                yield from self._commit()

    def _named(self, names, name, code):
        if name not in names:
            raise Failure(code)
        self._allow(bare(names[name]))
        return names[name]

    def _start(self, text):
        self._unit.append(text)
        if self._timer_pending:
            if len(self._unit) == 1 and not self._wrapped:
                self.hit_by_late_timer.append(text)
            raise Failure(*TIMEOUT)
        limit = self.setting(TIMER)
        if not limit:
            self._timer_at = inf
        elif self._timer_at == inf:
            self._timer_at = self.now + limit / 1000

    def _allow(self, sql):
        if sql.startswith("pgdeadline"):
            raise Failure("42601")
        if self.status == "E" and not sql.startswith(("COMMIT", "ROLLBACK")):
            raise Failure("25P02")

    def _abort(self):
        self._timer_at, self._timer_pending, self.running = inf, False, None
        if self.status == "I":
            self._end()
        else:
            self.status, self.ever_failed = "E", True
            _, session, local = (
                self._savepoints[-1] if self._savepoints else (0, self._at_start, {})
            )
            self.session, self.local = dict(session), dict(local)

    def _end(self):
        self.status, self.deadline, self.ever_failed = "I", inf, False
        self.session, self.local = dict(self._at_start), {}
        self._writes, self._savepoints, self.portals, self._wrapped = [], [], {}, False

    def _commit(self, explicit=""):
        """The timer is off, and only an explicit COMMIT, given by its text, has deferred work."""
        if self._writes and (self.standby_absent or (explicit and self.commit_time)):
            self.running = Work(explicit, 0, self.now, 0, 0, self.deadline, self._unit)
            self.history.append(self.running)
            self._timer_at = inf
            try:
                yield from self._sleep(inf if self.standby_absent else self.commit_time)
            except Failure:
                if not self.standby_absent:
                    self._end()
                    raise
                self._send(report("N", "WARNING", "01000", "", "SyncRepWaitForLSN"), flush=True)
            self.running = None
        self.committed += self._writes
        self._at_start = dict(self.session)
        self._end()

    def _sleep(self, seconds, stubborn=False):
        end = self.now + seconds
        photo_finish = abs(end - self._timer_at) < 1e-4 and TIMER in self.local
        if photo_finish:
            self._timer_at = inf
        while self.now < end:
            yield min(end, self._timer_at)
            cancel, self._cancel = self._cancel, False
            self.running.cancelled |= cancel
            if cancel or self._timer_at <= self.now:
                self._timer_at = inf
                if not stubborn:
                    raise Failure(*(CANCELED if cancel else TIMEOUT))
        return photo_finish

    def _execute(self, sql, text, simple):
        self._allow(sql)
        word = sql.split()[0]
        self._note_deadline(text)
        if call := CALL.search(sql):
            return (yield from self._work(word, text, call[1], int(call[2]), int(call[3])))
        if word == "COPY":
            yield from self._copy()
        elif word in ("SELECT", "SHOW"):
            values = self._select(sql)
            self._send((message("T", b"\0\0") if simple else b"") + row(*values))
        elif word == "SET":
            local, name, value = re.fullmatch(r"SET (LOCAL )?(\w+)=(\d+)", sql).groups()
            self.local.pop(name, None)
            (self.local if local else self.session)[name] = int(value)
        elif word == "BEGIN":
            self._wrapped |= self.status == "I" and "timeout" in bare(text).partition("BEGIN;")[2]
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
                yield from self._commit(explicit="" if self._wrapped else text)
            else:
                word = "ROLLBACK"
                self._end()
            self.status = "T" if "CHAIN" in sql else "I"
        if self.status == "T":
            self._note_deadline(text)  # AND CHAIN hands its tags on
        if self.status == "T" and (found := re.search(r"timeout='(\d+)ms'\*/ BEGIN", text)):
            self.deadline = min(self.deadline, self.now + int(found[1]) / 1000)
        return command_complete(word)

    def _note_deadline(self, text):
        if found := re.search(r"deadline='([\d.]+)'", text):
            self.deadline = min(self.deadline, float(found[1]) - EPOCH)

    def _work(self, word, text, function, id, ms):
        limits = self.setting(TIMER), self.session[TIMER]
        deadline = -inf if self.ever_failed else self.deadline  # a refused tag never gets here
        self.running = Work(text, id, self.now, *limits, deadline, self._unit)
        self.history.append(self.running)
        self._timer_pending = yield from self._sleep(ms / 1000, function == "stubborn")
        self.running = None
        if function == "fail":
            raise Failure("22012")
        if word == "INSERT":
            self._writes.append(id)
        return command_complete(f"{word} 0 {id}")

    def _copy(self):
        self._send(message("G", bytes(3)), flush=True)
        while (kind := (yield from self._read()).kind) != "c":
            if kind not in "dHS":
                raise Failure("57014" if kind == "f" else "08P01")
            if kind == "d" and self._timer_at <= self.now:
                raise Failure(*TIMEOUT)

    def _savepoint(self, word):
        if self.status == "I":
            raise Failure("25P01")
        if word == "SAVEPOINT":
            self._savepoints.append((len(self._writes), dict(self.session), dict(self.local)))
        elif not self._savepoints:
            raise Failure("3B001")
        elif word == "RELEASE":
            self._savepoints.pop()
        else:
            count, session, local = self._savepoints[-1]
            del self._writes[count:]
            self.status, self.session, self.local = "T", dict(session), dict(local)

    def _select(self, sql):
        if sql.startswith("SHOW"):
            name = sql.split()[1]
            return [self._show(name) if name in self.session else CHARACTERISTICS.get(name, "off")]
        if "has_function_privilege" in sql:
            return ["t" if self.may_call else "f"]
        if not self.may_call:
            raise Failure("42501")
        values = []
        for restored, ours, own, compared, bound, new, read in COLUMN.findall(sql):
            if restored and self._show(restored) == ours:
                self.local[restored] = int(own)
            elif compared and not 0 < self.setting(compared) <= int(bound):
                self.local[compared] = int(new)
            name = restored or compared or read
            values.append(self._show(name) if name else None)
        assert values, sql
        return values
