"""Any order of messages, replies, timers, cancels and closes keeps the promises.

For a longer search, with fresh seeds: MACHINE_EXAMPLES=5000 pytest tests/session/test_machine.py
"""

import os
import re
from itertools import count
from math import inf

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from pgdeadline.policy.rule import Mode
from pgdeadline.policy.tenant import TenantLimits
from pgdeadline.session.waiting import Reason
from tests.session.ledger import Ledger
from tests.session.model import CALL, EPOCH, Postgres, take_messages
from tests.session.rig import Rig
from tests.support import wire
from tests.support.wire import FLUSH, SYNC

one_of = st.sampled_from
SLACK = 0.2  # cancel_grace, and a few round trips at the worst latency
RULES = [
    *[{}, {"set_local": False}, {"idle_in_transaction": 0.3}] * 2,
    *[{"default": 0.1}, {"max": 0.1}, {"transaction": 0.4}, {"mode": Mode.OBSERVE, "max": 0.1}],
]
LIMITS = [
    *[None] * 3,
    TenantLimits(concurrency=1),
    TenantLimits(concurrency=1, queue=1, queue_timeout=0.2),
    TenantLimits(concurrency=2, queue=0),
]
TAGS = one_of(["", "", "", 50, 50, 100, 60_000, 0, 0.15, 0.4, -1.0])  # timeouts and deadlines
WORK = st.builds(
    str.format,
    one_of(
        ["INSERT INTO t SELECT work($1, {})"] * 5
        + ["SELECT work($1, {})", "CALL work($1, {})", "SELECT fail($1, {})"]
        + ["INSERT INTO t SELECT stubborn($1, {})"]
    ),
    one_of([0, 0, 20, 50, 100, 230, 3000]),
)
CONTROL = one_of(
    ["BEGIN", "BEGIN", "COMMIT", "COMMIT", "ROLLBACK", "SAVEPOINT s", "ROLLBACK TO s", "RELEASE s",
     "COMMIT AND CHAIN", "ROLLBACK AND CHAIN", "SET statement_timeout=70"]
)  # fmt: skip
ENDINGS = one_of([SYNC, SYNC, SYNC, FLUSH, b""])
PAUSES = one_of([0, 0, 0.0003, 0.01, 0.051, 0.11, 0.5, 4])
WEATHER = st.builds(
    dict,
    latency=one_of([0.0002, 0.004, 0.015]),
    chunk=st.none() | st.integers(1, 40),
    cancel_connect=one_of([0.001, 0.1]),
    cancel_travel=one_of([0.001, 0.3]),
    cancels_to_lose=st.integers(0, 2),
    cancels_answered=one_of([True, True, True, False]),
)
connected = precondition(lambda self: not self.left)


def timeout_of(sql):
    found = re.search(r"timeout='(\d+)ms'", sql)
    return int(found[1]) / 1000 if found else inf


def is_clean_up(work):
    """A COMMIT in a Query that also does other work is timed with the rest."""
    return not re.search(r"INSERT|SELECT|CALL|BEGIN|SAVEPOINT", work.sql)


class Conversation(RuleBasedStateMachine):
    rig = None

    @initialize(
        policy=one_of(RULES),
        limits=one_of(LIMITS),
        pooled=st.booleans(),
        weather=WEATHER,
        own=one_of([0, 0, 70, 5000]),
        may_call=one_of([True, True, False]),
        commit_time=one_of([0, 0.3]),
    )
    def connect(self, policy, limits, pooled, weather, **server):
        self.rig, self.options = Rig(policy, pooled, limits=limits, **server), server
        self.limits = limits
        self.rig.wait(1)  # a real clock never reads 0
        self.observing = "mode" in policy
        self.all_timed = bool(policy.keys() & {"default", "max", "transaction"})
        self.change_weather(weather)
        self.rig.watchers.append(self.on_time)
        self.rig.watchers.append(self.slots_add_up)
        self.sent = self.unsent = b""
        self.ids, self.expired = count(1), set()
        self.left, self.left_at, self.last_busy = False, inf, 0.0

    def tagged(self, tag, sql):
        if sql == "ROLLBACK AND CHAIN":
            return sql  # the proxy may answer it, and then the model never sees the tag
        if isinstance(tag, float):
            # The slash keeps the proxy from blanking it on a BEGIN, where the model reads it.
            return f"/*deadline='{EPOCH + self.rig.now + tag:.4f}',route='a/b'*/ {sql}"
        return sql if tag == "" else f"/*timeout='{tag}ms'*/ {sql}"

    def number(self, tag=""):
        id = next(self.ids)
        if tag != "" and tag <= 0 and not self.observing:
            self.expired.add(id)
        return str(id)

    def send(self, data, pause=0, keep=0):
        """The last `keep` bytes wait for the next flight."""
        self.sent += data
        data = self.unsent + data
        cut = max(0, len(data) - keep)
        self.unsent = data[cut:]
        self.rig.send(data[:cut])
        self.rig.wait(pause)

    def settle(self):
        self.send(SYNC)
        for _ in range(200):
            if self.rig.session.end() or not Ledger(self.sent, self.rig.replies).owed:
                return
            self.rig.wait(2)
        raise AssertionError(f"the session hangs after {self.rig.replies}")

    @connected
    @rule(tag=TAGS, commands=st.lists(WORK | CONTROL, min_size=1, max_size=3), pause=PAUSES)
    def query(self, tag, commands, pause):
        sql = "; ".join(each.replace("$1", self.number(tag)) for each in commands)
        self.send(wire.query(self.tagged(tag, sql)), pause)

    @connected
    @rule(tag=TAGS, sql=WORK | CONTROL, end=ENDINGS, pause=PAUSES, keep=one_of([0, 0, 0, 3, 8, 30]))
    def extended(self, tag, sql, end, pause, keep):
        self.send(wire.extended(self.tagged(tag, sql), self.number(tag)) + end, pause, keep)

    @connected
    @rule(tag=TAGS, sql=WORK, pause=PAUSES)
    def begin_and_write(self, tag, sql, pause):
        self.send(wire.query(self.tagged(tag, "BEGIN")), 0.01)
        self.send(wire.query(sql.replace("$1", self.number())), pause)

    @connected
    @rule(tag=TAGS, sql=WORK, name=one_of(["a", "b"]), end=ENDINGS, pause=PAUSES)
    def prepare(self, tag, sql, name, end, pause):
        self.send(wire.parse(self.tagged(tag, sql), name) + end, pause)

    @connected
    @rule(names=st.lists(one_of(["a", "b"]), min_size=1, max_size=3), end=ENDINGS, pause=PAUSES)
    def run_prepared(self, names, end, pause):
        runs = [wire.bind(self.number(), statement=name) + wire.execute() for name in names]
        self.send(b"".join(runs) + end, pause)

    @connected
    @rule(tag=TAGS, sql=WORK | CONTROL, between=ENDINGS, end=ENDINGS, pause=PAUSES)
    def parse_then_run(self, tag, sql, between, end, pause):
        self.send(wire.parse(self.tagged(tag, sql)) + between, pause)
        # If the Parse was skipped, this binds an older statement, which has other tags.
        self.send(wire.bind(self.number()) + wire.execute() + end, pause)

    @connected
    @rule(tag=TAGS, sql=WORK | CONTROL, pause=PAUSES)
    def bind_then_run(self, tag, sql, pause):
        bound = wire.parse(self.tagged(tag, sql)) + wire.bind(self.number(tag))
        self.send(bound + FLUSH, pause)
        self.send(wire.execute() + SYNC)

    @connected
    @rule(
        first=one_of(["ROLLBACK", "ROLLBACK; BEGIN"]),
        takes=one_of([20, 50, 60, 110]),
        simple=st.tuples(st.booleans(), st.booleans()),
        then=one_of(["INSERT INTO t SELECT work($1, 500)"] * 2 + ["COMMIT"]),
    )
    def near_miss_and_neighbour(self, first, takes, simple, then):
        """Chance alone seldom puts an untimed statement behind one that ends near its limit."""
        self.settle()
        self.query("", first.split("; "), 0.1)
        timed = f"INSERT INTO t SELECT work($1, {takes})"
        for tag, sql, as_query in zip((50, ""), (timed, then), simple, strict=True):
            if as_query:
                self.query(tag, [sql], 0)
            else:
                self.extended(tag, sql, SYNC, 0, 0)

    @connected
    @rule(data=one_of([SYNC, FLUSH, wire.close_statement("a"), wire.close_portal()]), pause=PAUSES)
    def lone_message(self, data, pause):
        self.send(data, pause)

    @connected
    @rule(tag=TAGS, simple=st.booleans(), stall=PAUSES)
    def copy(self, tag, simple, stall):
        self.settle()
        sql = self.tagged(tag, "COPY t FROM STDIN")
        self.send(wire.query(sql) if simple else wire.extended(sql, "0") + SYNC, stall)
        self.send(wire.copy_data("1\n") + wire.COPY_DONE + (b"" if simple else SYNC))
        self.send(wire.close_statement() + SYNC)  # a later Bind must not start a COPY unawares

    @precondition(lambda self: self.limits)
    @rule(
        holds=st.lists(one_of([0.02, 0.1, 1]), min_size=1, max_size=3), patience=one_of([0.1, inf])
    )
    def compete(self, holds, patience):
        for each in holds:
            self.rig.rival(each, patience)

    @precondition(lambda self: self.limits and not self.left)
    @rule(tag=TAGS, sql=WORK, simple=st.booleans(), how=one_of(["stay", "cancel", "leave"]))
    def queue_up(self, tag, sql, simple, how):
        self.compete([0.1] * self.limits.concurrency, inf)
        if simple:
            self.query(tag, [sql], 0.01)
        else:
            self.extended(tag, sql, SYNC, 0.01, 0)
        session = self.rig.session
        if how == "stay" or session.end() or session.hold_reason() is not Reason.SLOT:
            return
        ran, waiting = len(self.rig.server.history), self.rig.gates.tenants["default"].waiting
        if how == "leave":
            self.leave(simple, False)
            self.rig.wait(2)
        else:
            before = waiting()
            self.rig.report(session.client_cancelled)
            assert waiting() < before or session.hold_reason() is Reason.SLOT
        assert len(self.rig.server.history) == ran, "it left the queue, yet ran"

    @rule(weather=WEATHER)
    def change_weather(self, weather):
        vars(self.rig).update(weather)

    @rule(pause=PAUSES)
    def wait(self, pause):
        self.rig.wait(pause)

    @precondition(lambda self: not self.left and len(self.sent) > 300)
    @rule(terminate=st.booleans(), busy=st.booleans())
    def leave(self, terminate, busy):
        if busy:
            self.settle()
            self.query("", ["INSERT INTO t SELECT work($1, 3000)"], 0.01)
        if terminate:
            self.send(wire.TERMINATE)
        self.left, self.left_at = True, self.rig.now
        self.rig.close()

    def slots_add_up(self, now):
        rig, session, work = self.rig, self.rig.session, self.rig.server.running
        if not self.limits:
            return
        held = rig.slots_held()
        assert held in (0, 1)
        for gate in rig.gates.tenants.values():
            assert gate.in_use <= self.limits.concurrency
            assert not gate.waiting() or gate.in_use == self.limits.concurrency
        if self.observing or session.end() is not None:
            assert not held
        elif work is not None and work.id:
            assert held, f"runs without a slot: {work}"
        elif self.sent.endswith(SYNC) and not (
            self.unsent
            or session.is_active()
            or session.is_in_transaction()
            or session.is_holding()
        ):
            assert not held, "an idle session keeps its slot"

    def on_time(self, now):
        rig, server, work = self.rig, self.rig.server, self.rig.server.running
        if self.observing:
            assert not rig.cancels
            return
        if rig.session.end() is not None:
            if work is not None and work.id and "stubborn" not in work.sql:
                assert now <= rig.ended_at + 1, f"an orphan runs on: {work}"
            return
        context = rig.context
        bound = 4 * context.give_up_after + SLACK
        assert now <= self.left_at + context.goodbye_grace + bound, "an orphan runs on"
        if work is None and server.status != "I":
            idle_since = max(server.last_read, self.last_busy)
            due = min(server.deadline, idle_since + self.rig.rule.idle_in_transaction)
            copying = self.rig.replies[-1:] and self.rig.replies[-1].kind == "G"
            assert copying or now <= max(due, idle_since) + bound, "an idle transaction stays"
        elif work is not None:
            self.last_busy = now
            rule = rig.rule
            limit = min(timeout_of(work.sql), rule.max, rule.transaction)
            due = max(work.started, min(work.started + limit, server.deadline))
            assert now <= due + bound or "BEGIN" in work.sql or is_clean_up(work), (
                f"overdue: {work}"
            )

    @invariant()
    def limits_and_cancels_are_well_aimed(self):
        assert not any(map(CALL.search, self.rig.server.hit_by_late_timer))
        assert "COMMIT" not in self.rig.server.hit_by_late_timer
        for work in self.rig.server.history:
            timed = not self.observing and (
                self.all_timed or "/*" in work.sql or work.deadline < inf
            )
            assert work.id not in self.expired, f"refused, yet run: {work}"
            assert not work.own or 0 < work.limit <= work.own, f"loosened: {work}"
            assert timed or work.limit == work.own, f"a limit outlived its statement: {work}"
            if work.cancelled:
                assert not is_clean_up(work), f"a COMMIT was cancelled: {work}"
                tight = work.deadline < inf or re.search(r"deadline=|'\d{1,3}ms", str(work.unit))
                tight = tight or self.all_timed
                assert self.left or self.rig.session.end() or (timed and tight), f"misaimed: {work}"

    def teardown(self):
        rig = self.rig
        if rig is None:
            return
        if not self.left:
            self.settle()
        rig.wait(10)
        self.limits_and_cancels_are_well_aimed()
        if rig.session.end() is not None or rig.server.status == "I":
            assert not rig.slots_held(), "a slot has leaked"
        ledger, server = Ledger(self.sent, rig.replies), rig.server
        ran = [work.id for work in server.history if work.id]
        assert len(ran) == len(set(ran)), "a statement ran twice"
        assert set(ledger.committed) <= set(server.committed), "an acknowledged write is lost"
        assert not set(ledger.undone) & set(server.committed), "an undone write is stored"
        if rig.session.end() is not None:
            assert server.exited
            assert self.left or rig.replies[-1].fields["C"] in ("08007", "25P03")
            return
        assert not rig.partial
        assert ledger.committed == server.committed
        direct = Postgres(**self.options)
        direct.step(0.0, self.sent)
        while direct.wake_at < inf:
            direct.step(direct.wake_at)
        expected = wire.Replies(take_messages(direct.output))
        rolled_back = rig.context.tally.transactions_rolled_back
        assert not (self.observing and rolled_back)
        if not rolled_back and not {"57014", "53000"} & {
            *rig.replies.sqlstates,
            *expected.sqlstates,
        }:
            assert rig.replies == expected


TestConversation = Conversation.TestCase
TestConversation.settings = settings(
    max_examples=int(os.environ.get("MACHINE_EXAMPLES", 400)),
    derandomize="MACHINE_EXAMPLES" not in os.environ,
    stateful_step_count=20,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
