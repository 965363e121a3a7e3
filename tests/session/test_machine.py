"""Any order of messages, replies, timers, locks, reloads, restraints and closes keeps the promises.

This file makes up conversations, and promises.py judges each when it is over.
For a longer search, with fresh seeds: MACHINE_EXAMPLES=5000 pytest tests/session/test_machine.py
"""

import os
from functools import wraps
from itertools import count, cycle, dropwhile
from math import inf, isinf

import pytest
from hypothesis import HealthCheck, settings, stateful
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition

from pgdeadline.policy.rule import Mode
from pgdeadline.policy.tenant import LockRetry, TenantLimits
from pgdeadline.protect.overload import MAX_DELAY
from pgdeadline.protect.protector import TICK
from pgdeadline.session.waiting import Reason
from tests.session import promises
from tests.session.allowances import query_of
from tests.session.ledger import Ledger
from tests.session.model import EPOCH, strings
from tests.session.rig import Rig
from tests.support import wire
from tests.support.wire import FLUSH, SYNC

one_of = st.sampled_from
BUDGETS = [
    *[{}, {"set_local": False}, {"idle_in_transaction": 0.3}, {"lock": 0.04}] * 2,
    *[{"default": 0.1}, {"max": 0.1}, {"transaction": 0.4}, {"max": 1.0, "lock_share": 0.25}],
    *[{"mode": Mode.OBSERVE, "max": 0.1, "lock": 0.04}, {"mode": Mode.OFF}],
]
LIMITS = [
    *[None] * 4,
    TenantLimits(concurrency=1),
    TenantLimits(concurrency=1, queue=1, queue_timeout=0.2),
    TenantLimits(concurrency=2, queue=0),
]
POLICIES = st.builds(
    dict,
    rule=one_of(BUDGETS),
    limits=one_of(LIMITS),
    lock_retry=one_of([None, LockRetry(attempts=3, backoff=0.05)]),
)
# An int is a timeout, a float a deadline from now, and a str is written as it is.
LOCK_TAGS = ["lock_timeout='20ms'", "lock_timeout='80ms',timeout='300ms'"]
TAGS = one_of(["", "", "", "", 50, 50, 100, 60_000, 0, 0.15, 0.4, -1.0, *LOCK_TAGS])
LOCKERS = [
    *["ALTER TABLE t ADD locked($1, {})"] * 3,
    "INSERT INTO t SELECT locked($1, {})",
    "ALTER TABLE t ADD drawn($1, {})",
    "CREATE TABLE u AS SELECT drawn($1, {})",
    "ALTER EXTENSION solitary($1, {})",
]
OTHERS = [
    *["INSERT INTO t SELECT work($1, {})"] * 8,
    *["SELECT work($1, {})"] * 2,
    *["SELECT work($1, {})", "CALL work($1, {})", "SELECT fail($1, {})"],
    "INSERT INTO t SELECT stubborn($1, {})",
]
QUICK_ONES = ["INSERT INTO t SELECT work(1, 1)", "SELECT work(1, 1)"]
DURATIONS = [0, 0, 20, 51, 101, 230, 3000]  # the server gets 51 ms for a budget of 50
WORK = one_of([sql.format(ms) for sql in OTHERS + LOCKERS[2:] for ms in DURATIONS])
LOCKING = one_of([sql.format(ms) for sql in LOCKERS for ms in (0, 50)])
CONTROL = one_of(
    ["BEGIN", "BEGIN", "COMMIT", "COMMIT", "ROLLBACK", "SAVEPOINT s", "ROLLBACK TO s", "RELEASE s",
     "COMMIT AND CHAIN", "ROLLBACK AND CHAIN", "SET statement_timeout=70", "SET lock_timeout=30"]
)  # fmt: skip
ENDINGS = one_of([SYNC, SYNC, SYNC, FLUSH, b""])
PAUSES = one_of([0, 0, 0.0003, 0.01, 0.051, 0.11, 0.5, 4])
CALM = {
    "latency": 0.0002,
    "chunk": None,
    "cancel_connect": 0.001,
    "cancel_travel": 0.001,
    "cancel_lag": 0.0,
    "cancels_to_lose": 0,
    "cancels_answered": True,
    "queue_delay": 0.0,
}
WEATHER = st.just(CALM) | st.builds(
    dict,
    latency=one_of([0.0002, 0.004, 0.015]),
    chunk=st.none() | st.integers(1, 40),
    cancel_connect=one_of([0.001, 0.1]),
    cancel_travel=one_of([0.001, 0.3]),
    cancel_lag=one_of([0.0, 0.0, 0.01, 0.09]),
    cancels_to_lose=st.integers(0, 2),
    cancels_answered=one_of([True, True, True, False]),
    queue_delay=one_of([0.0, 0.03, 0.03, 0.2, 1.5]),
)
UPSTREAMS = [
    {},
    {},
    {},
    {"pid": 4242},  # known to be direct, so its queries start out as quick ones
    {"pid": 4242},
    {"pooled": True},
    {"pooled": True, "pid": 7},
    {"pooled": True, "ignores_flush": True, "pid": 7},
]
connected = precondition(lambda self: self.rig.left_at == inf)
protected = precondition(lambda self: self.rig.incidents and self.rig.left_at == inf)
INCIDENTS = one_of(["overload", "losing", "confined", "trial", "row", "traffic"])
LASTS = one_of([0.005, 0.04, 0.3, 1.5])


def rule(**strategies):
    """It also notes the step, so that the conversation can be had again."""

    def decorate(method):
        @wraps(method)
        def step(self, *arguments, **keywords):
            if keywords:  # from Hypothesis, and not from another step
                self.steps.append((method, keywords))
            method(self, *arguments, **keywords)

        return stateful.rule(**strategies)(step)

    return decorate


class Conversation(RuleBasedStateMachine):
    rig = None

    @initialize(
        policy=POLICIES,
        upstream=one_of(UPSTREAMS),
        weather=WEATHER,
        own=one_of([0, 0, 70, 5000]),
        own_lock=one_of([0, 0, 30, 5000]),
        may_call=one_of([True, True, True, False]),
        commit_time=one_of([0, 0, 0.02, 0.3]),
        saves=one_of([False, False, True]),
        protect=one_of([None, None, "enforce", "enforce", "observe"]),
        storm=st.lists(st.tuples(INCIDENTS, LASTS), max_size=3),
    )
    def connect(self, policy, upstream, weather, protect, storm=(), **server):
        is_mendable = server.get("may_call", True) and not upstream.get("ignores_flush")
        if upstream.get("pooled") and not is_mendable:
            server["saves"] = False  # test_savers.py has those
        self.rig = Rig(**policy, **upstream, **server, protect=protect)
        for sql in QUICK_ONES if upstream.get("pid") == 4242 else []:
            self.rig.make_quick(sql)
        self.start, self.steps = (
            dict(policy=policy, upstream=upstream, weather=weather, **server),
            [],
        )
        self.weathers, self.client_cancels, self.slots_held = [], [], {}
        self.change_weather(weather)
        self.rig.wait(1)  # a real clock never reads 0
        self.rig.watchers += [self.slots_add_up, self.delay_is_short]
        self.unsent, self.numbers = b"", count(1)
        self.names, self.texts, self.storm = {}, {}, cycle(storm)

    def text(self, tag, sql):
        if incident := next(self.storm, None):  # so that every kind of request meets restraints
            self.begin_incident(sql, *incident)
        if isinstance(tag, float):
            tag = f"deadline='{EPOCH + self.rig.now + tag:.4f}'"
        elif isinstance(tag, int):
            tag = f"timeout='{tag}ms'"
        return (f"/*{tag}*/ {sql}" if tag else sql) + " " * next(self.numbers)

    def number(self):
        return str(next(self.numbers))

    def send(self, data, pause=0, keep=0):
        """The last `keep` bytes wait for the next flight."""
        data = self.unsent + data
        cut = max(0, len(data) - keep)
        self.unsent = data[cut:]
        self.rig.send(data[:cut])
        self.rig.wait(pause)

    def catch_up(self):
        """Ends the batch, and waits for every answer."""
        rig = self.rig
        self.send(SYNC)
        for _ in range(1000):
            if rig.session.end() or not Ledger(rig).owed:
                return
            rig.wait(2, lambda: not (rig.session.is_active() or rig.session.is_holding()))
        raise AssertionError(f"the session hangs after {rig.replies}")

    def run(self, tag, sql, simple, pause):
        if simple:
            self.query(tag, [sql], pause)
        else:
            self.extended(tag, sql, SYNC, pause, 0)

    @connected
    @rule(tag=TAGS, commands=st.lists(WORK | CONTROL, min_size=1, max_size=3), pause=PAUSES)
    def query(self, tag, commands, pause):
        sql = "; ".join(each.replace("$1", self.number()) for each in commands)
        self.send(wire.query(self.text(tag, sql)), pause)

    @connected
    @rule(tag=TAGS, sql=WORK | CONTROL, end=ENDINGS, pause=PAUSES, keep=one_of([0, 0, 0, 3, 8, 30]))
    def extended(self, tag, sql, end, pause, keep):
        self.send(wire.extended(self.text(tag, sql), self.number()) + end, pause, keep)

    @connected
    @rule(tag=TAGS, sql=WORK, pause=PAUSES)
    def begin_and_write(self, tag, sql, pause):
        self.query(tag, ["BEGIN"], 0.01)
        self.query("", [sql], pause)

    @connected
    @rule(tag=TAGS, sql=WORK, name=one_of("ab"), run=st.booleans(), end=ENDINGS, pause=PAUSES)
    def prepare(self, tag, sql, name, run, end, pause):
        if self.rig.pooler:  # which hangs up on a name that is used twice
            self.names[name] = name = name + self.number()
        else:
            self.names[name] = name
        if (tag, sql) not in self.texts or isinstance(tag, float):
            self.texts[tag, sql] = self.text(tag, sql)
        runs = wire.bind(self.number(), statement=name) + wire.execute() if run else b""
        self.send(wire.parse(self.texts[tag, sql], name) + runs + end, pause)

    @precondition(lambda self: self.rig.left_at == inf and self.names)
    @rule(names=st.lists(one_of("ab"), min_size=1, max_size=3), end=ENDINGS, pause=PAUSES)
    def run_prepared(self, names, end, pause):
        names = [self.names.get(name, name) for name in names]
        if self.rig.pooler:  # which would run even a statement whose Parse failed
            parsed = [each for each in Ledger(self.rig).entries if each.replies.kinds == "1"]
            known = {strings(each.message.body)[0] for each in parsed}
            names = [name for name in names if name in known]
        runs = [wire.bind(self.number(), statement=name) + wire.execute() for name in names]
        self.send(b"".join(runs) + end, pause)

    @connected
    @rule(tag=TAGS, sql=WORK | CONTROL, between=ENDINGS, end=ENDINGS, pause=PAUSES)
    def parse_then_run(self, tag, sql, between, end, pause):
        if self.rig.pooler and between == SYNC:  # the unnamed statement would stay behind
            between = FLUSH
        self.send(wire.parse(self.text(tag, sql)) + between, pause)
        # If the Parse was skipped, this binds an older statement, which has other tags.
        self.send(wire.bind(self.number()) + wire.execute() + end, pause)

    @connected
    @rule(tag=TAGS, sql=WORK | CONTROL, pause=PAUSES)
    def bind_then_run(self, tag, sql, pause):
        self.send(wire.parse(self.text(tag, sql)) + wire.bind(self.number()) + FLUSH, pause)
        self.send(wire.execute() + SYNC)

    @connected
    @rule(
        first=one_of(["ROLLBACK", "ROLLBACK; BEGIN"]),
        takes=one_of([20, 51, 60, 110]),
        simple=st.tuples(st.booleans(), st.booleans()),
        then=one_of(["INSERT INTO t SELECT work($1, 500)"] * 2 + ["COMMIT"]),
    )
    def near_miss_and_neighbour(self, first, takes, simple, then):
        """Chance alone seldom puts an untimed statement behind one that ends near its limit."""
        self.catch_up()
        self.query("", first.split("; "), 0.1)
        self.run(50, f"INSERT INTO t SELECT work($1, {takes})", simple[0], 0)
        self.run("", then, simple[1], 0)

    @connected
    @rule(
        first=one_of([["ROLLBACK"], ["ROLLBACK", "BEGIN"]]),
        tag=one_of(["", 100, *LOCK_TAGS, *LOCK_TAGS]),
        sql=LOCKING,
        held=one_of([0.03, 0.1, 0.25, 2]),
        shape=one_of(["query", "extended", "prepared", "parsed"]),
        end=ENDINGS,
        pause=PAUSES,
    )
    def meet_a_lock(self, first, tag, sql, held, shape, end, pause):
        """As the first statement of its transaction, where it may be tried again."""
        self.catch_up()
        for each in first:
            self.query("", [each], 0.04)
        self.hold_lock(held)
        if shape == "query":
            self.query(tag, [sql], pause)
        elif shape == "extended":
            self.extended(tag, sql, end, pause, 0)
        elif shape == "prepared":
            self.prepare(tag, sql, "a", True, end, pause)
        else:
            self.parse_then_run(tag, sql, FLUSH, end, pause)

    @rule(seconds=one_of([0.03, 0.25, 2]))
    def hold_lock(self, seconds):
        server = self.rig.server
        server.locked_until = max(server.locked_until, self.rig.now + seconds)

    @connected
    @rule(what=one_of(["sync", "flush", "statement", "portal"]), pause=PAUSES)
    def lone_message(self, what, pause):
        if what == "statement":
            self.send(wire.close_statement(self.names.pop("a", "a")), pause)
        else:
            self.send({"sync": SYNC, "flush": FLUSH, "portal": wire.close_portal()}[what], pause)

    @connected
    @rule(tag=TAGS, simple=st.booleans(), stall=PAUSES)
    def copy(self, tag, simple, stall):
        self.catch_up()
        self.run(tag, "COPY t FROM STDIN", simple, stall)
        self.send(wire.copy_data("1\n") + wire.COPY_DONE + (b"" if simple else SYNC))
        self.send(wire.close_statement() + SYNC)  # a later Bind must not start a COPY unawares

    @precondition(lambda self: self.rig.rule.slots)
    @rule(
        holds=st.lists(one_of([0.02, 0.1, 1]), min_size=1, max_size=3), patience=one_of([0.1, inf])
    )
    def compete(self, holds, patience):
        for each in holds:
            self.rig.rival(each, patience)

    @precondition(lambda self: self.rig.rule.slots and self.rig.left_at == inf)
    @rule(tag=TAGS, sql=WORK, simple=st.booleans(), how=one_of(["stay", "cancel", "leave"]))
    def queue_up(self, tag, sql, simple, how):
        rig, session = self.rig, self.rig.session
        self.compete([0.1] * rig.rule.slots[0].concurrency, inf)
        self.run(tag, sql, simple, 0.01)
        if how == "stay" or session.end() or session.hold_reason() is not Reason.SLOT:
            return
        ran, waiting = len(rig.server.history), rig.gates.tenants["default"].waiting
        if how == "leave":
            self.leave(simple, False)
            rig.wait(2)
        else:
            before = waiting()
            self.client_cancels.append(rig.now)
            rig.report(session.client_cancelled)
            assert waiting() < before or session.hold_reason() is Reason.SLOT
        assert len(rig.server.history) == ran, "it left the queue, yet ran"

    @protected
    @rule(what=INCIDENTS, sql=WORK, lasts=LASTS)
    def restrain(self, what, sql, lasts):
        """What runs, if anything does."""
        work = self.rig.server.running
        self.begin_incident(work.sql if work and work.id else sql, what, lasts)

    def begin_incident(self, sql, what, lasts):
        incidents = self.rig.incidents
        if incidents is None:
            return
        if what in ("overload", "losing"):
            incidents.overload(lasts, what == "losing")
        elif what in ("confined", "trial"):
            incidents.confine(sql, lasts, what == "confined")
        elif what == "row":
            incidents.stick(sql, lasts)
        else:
            incidents.traffic()

    @protected
    @rule(
        first=one_of([[], [], ["ROLLBACK"], ["ROLLBACK", "BEGIN"]]),
        what=INCIDENTS,
        lasts=LASTS,
        tag=TAGS | one_of([300, 60_000]),
        sql=WORK,
        end=st.none() | ENDINGS,
        is_running=st.booleans(),
        pause=PAUSES,
    )
    def meet_a_restraint(self, first, what, lasts, tag, sql, end, is_running, pause):
        for each in first:
            self.query("", [each], 0.04)
        if not is_running:
            self.restrain(what, sql, lasts)
        if end is None:
            self.query(tag, [sql], pause)
        else:
            self.extended(tag, sql, end, pause, 0)
        if is_running:
            self.restrain(what, sql, lasts)

    @rule(policy=POLICIES, pause=PAUSES)
    def reload(self, policy, pause):
        self.rig.wait(1e-5)  # so that the order of events shows in their times
        self.rig.reload(**policy)
        self.rig.wait(pause + 1e-5)

    @connected
    @rule(sql=WORK, pause=PAUSES)
    def operator_cancels(self, sql, pause):
        """What runs, if anything does."""
        running = self.rig.session.oversight.view().query
        self.rig.wait(1e-5)
        self.rig.operator_cancel(query_of(sql) if running is None else running.fingerprint.id)
        self.rig.wait(pause + 1e-5)

    @precondition(lambda self: self.rig.server.may_call and len(self.rig.sent) > 15)
    @rule(may_call=st.just(False))
    def revoke_set_config(self, may_call):
        if not (self.rig.pooler and self.rig.server.saves):
            self.rig.server.may_call = may_call

    @rule(weather=WEATHER)
    def change_weather(self, weather):
        if self.rig.server.pid == 4242:  # Postgres signals the backend before it answers a cancel
            weather = weather | {"cancel_lag": 0.0}
        vars(self.rig).update(weather)
        self.weathers.append((self.rig.now, weather))

    @rule(pause=PAUSES)
    def wait(self, pause):
        self.rig.wait(pause)

    @precondition(lambda self: self.rig.left_at == inf and len(self.rig.sent) > 20)
    @rule(terminate=st.booleans(), busy=st.booleans())
    def leave(self, terminate, busy):
        if busy:
            self.catch_up()
            self.query("", ["INSERT INTO t SELECT work($1, 3000)"], 0.01)
        if terminate:
            self.send(wire.TERMINATE)
        self.rig.close()

    def slots_add_up(self, until):
        rig, session, work = self.rig, self.rig.session, self.rig.server.running
        if until == rig.now or not rig.gates.tenants:
            return
        held = rig.slots_held()
        assert held in (0, 1)
        # Lifting a limit lets its queue through, and those keep their slots if it comes back.
        limits = [rule.slots[0].concurrency if rule.slots else inf for _, rule in rig.rules]
        for gate in rig.gates.tenants.values():
            assert gate.in_use <= max(dropwhile(isinf, limits))
            assert not gate.waiting() or gate.in_use >= gate.concurrency
        if session.end() is not None:
            assert not held
        elif work is not None and work.id:
            self.slots_held.setdefault(work.id, set()).add(bool(held))
        elif rig.replies[-1:] == [("Z", b"I")] and rig.sent[-1][1].kind == "S":
            assert not held or session.is_active() or session.is_holding(), "idle, with a slot"

    def delay_is_short(self, until):
        """Of work without a budget, by an overload."""
        rig = self.rig
        run = rig.session._guard and rig.session._guard._asked
        if run and run.budget == inf and rig.session.hold_reason() is Reason.OVERLOAD:
            assert until <= run.asked_at + MAX_DELAY + 2 * TICK or rig.session.end()

    def finish(self):
        if self.rig.left_at == inf:
            self.catch_up()
        self.rig.wait(10)
        self.rig.wait(600, lambda: self.rig.server.running is None)

    def compare_with_unprotected(self):
        """Both sides get the same bytes, unless it enforces a restraint or meets DDL."""
        rig = self.rig
        has_ddl = any(b"ALTER" in each.body or b"CREATE" in each.body for _, each in rig.sent)
        if rig.protects and (has_ddl or rig.incidents.restraints):
            return
        other = Conversation()
        other.connect(**self.start, protect=None)
        for method, keywords in self.steps:
            method(other, **keywords)
        other.finish()
        assert rig.to_server == other.rig.to_server
        assert (rig.replies, rig.reply_times) == (other.rig.replies, other.rig.reply_times)

    def teardown(self):
        rig = self.rig
        if rig is None:
            return
        self.finish()
        if rig.incidents:
            self.compare_with_unprotected()
            rig.wait(5)
            rig.incidents.check_all_is_given_back()
        if rig.session.end() is not None or rig.server.status == "I":
            assert not rig.slots_held(), "a slot has leaked"
            tally = rig.context.tally
            assert not any(load.inside for load in tally.loads.values())
            assert not any(stats.running for stats in tally.queries.entries())
        promises.check(rig, self.weathers, self.client_cancels, self.slots_held)


@pytest.mark.parametrize("sql", ["COMMIT", "COMMIT AND CHAIN"])
def test_a_commit_that_is_cancelled_in_its_own_execute_ends_the_block(sql):
    """Chance seldom gets this far."""
    talk = Conversation()
    talk.connect({"rule": {"max": 0.1}}, {}, CALM, None, commit_time=0.3)
    talk.begin_and_write("", "INSERT INTO t SELECT work($1, 0)", 0.01)
    talk.bind_then_run("", sql, 0.01)
    talk.teardown()
    assert (talk.rig.replies.sqlstates, talk.rig.replies.status) == (["57014"], "I")


TestConversation = pytest.mark.timeout(0 if "MACHINE_EXAMPLES" in os.environ else 120)(
    Conversation.TestCase
)
TestConversation.settings = settings(
    max_examples=int(os.environ.get("MACHINE_EXAMPLES", 700)),
    derandomize="MACHINE_EXAMPLES" not in os.environ,
    stateful_step_count=20,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
