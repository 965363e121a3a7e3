"""Runs a Session between a client and the model, as the relay would, on a fake clock.

It ticks only when `wake_at` says so. Its attributes set the weather, and may change at any time.
"""

import heapq
from dataclasses import dataclass
from itertools import count
from math import inf
from random import Random

from pgdeadline.policy.bans import Selector
from pgdeadline.policy.gate import Ticket, Verdict
from pgdeadline.policy.policies import Policies
from pgdeadline.policy.tenant import Tenant, TenantLimits
from pgdeadline.protect.protector import TICK, Protector
from pgdeadline.protocol.login import Login, Startup
from pgdeadline.session.context import Context, UpstreamTraits
from pgdeadline.session.ending import End
from pgdeadline.session.outcomes import OK
from pgdeadline.session.queries import QUICK_RUNS, Sender
from pgdeadline.session.session import Session
from pgdeadline.sql.dialects import dialect
from pgdeadline.sql.fingerprint import fingerprint_of
from tests.session.incidents import Incidents
from tests.session.model import CLIENT_PORT, EPOCH, Postgres, take_messages
from tests.session.pooler import Pooler
from tests.support import wire


@dataclass
class Cancel:
    left: float
    landed: float = inf
    answered: float = inf
    fate: str = ""  # hit, caught, idle, queued or lost


class Rig:
    def __init__(
        self, rule=None, pooled=False, routes=None, limits=None, lock_retry=None,
        ignores_flush=False, gives_key=True, give_up_after=1.0, protect=None, own_port=CLIENT_PORT,
        unequal=(), **server,
    ):  # fmt: skip
        self.latency = 0.0002  # each way, between the proxy and the server
        self.chunk = None  # both streams reach the session in pieces of this size
        self.cancel_connect = 0.001
        self.cancel_travel = 0.001
        self.cancel_lag = 0.0  # from a pooler's answer to a cancel until Postgres has it
        self.cancels_to_lose = 0
        self.cancels_answered = True
        self.queue_delay = 0.0  # before the pooler gives a transaction its backend

        self.now = 0.0
        self.server = Postgres(**server)
        self.pooler = None
        if pooled:
            self.pooler = Pooler(self.server, lambda: self.queue_delay, ignores_flush, unequal)
        self.upstream = self.pooler or self.server
        login = Login(Startup.read(wire.startup(user="app")), False, True)
        if gives_key:
            login.key = (2**30 if pooled else 4242).to_bytes(4) + b"1234"
        self.context = Context(give_up_after=give_up_after, epoch=EPOCH, random=Random(0).random)
        self.protects = protect == "enforce"
        self.context.protector = Protector(self.protects) if protect else None
        self.woken = self.context.protector.woken if protect else []
        self.has_quick_queries = False
        self.rules = []  # each with when it was loaded
        self._load(rule, routes, limits, lock_retry)
        self.traits = UpstreamTraits()
        self.session = Session(self.context, login, self.traits, own_port=own_port)
        self.session.on_slot_decided(lambda: self.report(self.session.tick))
        self.gates, self.rivals = self.context.gates, []
        self.incidents = Incidents(self) if protect else None
        self._protected_at = 0.0
        # What has happened.
        self.to_server = bytearray()
        self.sent = []  # the client's messages, each with when its last byte came
        self.replies = wire.Replies()  # all that the client has got
        self.reply_times = []
        self.partial = bytearray()
        self.heard = []  # when bytes came from the server
        self.cancels = []
        self.operator_cancels = []  # when, and for which query
        self.rollbacks = []  # of idle transactions: when, and after how many replies
        self.left_at = self.ended_at = inf
        self.watchers = []  # called before the clock moves, with the time that it moves to
        self._events, self._order = [], count()
        self._arrival = {"server": 0.0, "proxy": 0.0}
        self._cancelling = self._server_closed = False
        self._seen, self._sending = 0, bytearray()

    def reload(self, rule=None, routes=None, limits=None, lock_retry=None):
        self._load(rule, routes, limits, lock_retry)
        self.report(self.session.tick)

    def _load(self, rule, routes, limits, lock_retry):
        limits = limits or TenantLimits()
        tenant = Tenant(
            budget=rule or {}, routes=routes or {}, limits=limits, lock_retry=lock_retry
        )
        self.context.policies = Policies([tenant])
        self.context.gates.adopt(self.context.policies.slots, self.now)
        self.rule = self.context.policies.rule(tenant, "")
        self.rules.append((self.now, self.rule))

    def make_quick(self, sql):
        """As if other sessions had run it many times, each in a millisecond."""
        self.has_quick_queries = True
        fingerprint = fingerprint_of(sql.encode(), dialect("UTF8", True))
        stats = self.context.tally.queries.find(self.rule.tenant, fingerprint, True)
        for _ in range(QUICK_RUNS):
            stats.note_call(OK, Sender("app", "app", "", ""), "")
            stats.note_run(0.001)
        return stats

    def send(self, data):
        self._sending += data
        self.sent += [(self.now, each) for each in take_messages(self._sending)]
        for piece in self._pieces(data):
            self.report(self.session.client_data, piece)

    def close(self):
        self.left_at = self.now
        self.report(self.session.client_closed)

    def operator_cancel(self, query):
        self.operator_cancels.append((self.now, query))
        result = self.session.oversight.cancel(Selector(query=query), self.now)
        self.report(self.session.tick)
        return result

    def rival(self, holds, patience=inf):
        """Another session of the tenant asks for a slot, and keeps it for `holds` seconds."""
        ticket = Ticket(self.rule.slots[0], "rival", self.now, self.now + patience)

        def leave():
            self.gates.leave(ticket, self.now)
            self.notify()

        def decided():
            if ticket.verdict is Verdict.ADMITTED:
                self.after(holds, leave)

        ticket.notify = decided
        self.rivals.append(ticket)
        self.gates.enter(ticket, self.now)
        decided()
        self.notify()
        return ticket

    def slots_held(self):
        """By the session, going by the gate's own count."""
        in_use = sum(gate.in_use for gate in self.gates.tenants.values())
        return in_use - sum(ticket.verdict is Verdict.ADMITTED for ticket in self.rivals)

    def notify(self):
        while self.gates.decided or self.woken:
            if notify := (self.gates.decided or self.woken).pop(0).notify:
                notify()

    def report(self, event, *arguments):
        event(*arguments, self.now)
        woken = self.session.needs_attention()
        self._act()
        assert woken or not (self.gates.decided or self.woken), (
            "nobody is told that a slot is theirs"
        )
        self.notify()

    def _act(self):
        session = self.session
        if self.ended_at < inf:
            return
        if data := b"".join(session.take_for_server() or []):
            self.to_server += data
            self._carry("server", lambda: self._step(data))
        self.partial += b"".join(session.take_for_client() or [])
        self.replies += take_messages(self.partial)
        self.reply_times += [self.now] * (len(self.replies) - len(self.reply_times))
        if self.context.tally.transactions_rolled_back > len(self.rollbacks):
            self.rollbacks.append((self.now, len(self.replies)))
        if not session.needs_attention():
            return
        session.take_log()
        if session.end() is not None:
            self.ended_at = self.now
            self._carry("server", self._hang_up)
        elif session.wants_cancel() and not self._cancelling:
            self._cancelling = True
            self.after(self.cancel_connect, self._cancel_leaves)

    def wait(self, seconds, until=lambda: False):
        """Lets time pass, and returns the replies that are new."""
        end = self.now + seconds
        for _ in range(200_000):
            tick = self.session.wake_at() if self.session.end() is None else inf
            event = self._events[0][0] if self._events else inf
            protect = self._protects_at()
            at = max(self.now, min(tick, event, self.upstream.wake_at, protect))
            if until():
                break
            for watcher in self.watchers:
                watcher(min(at, end))
            self.now = min(at, end)
            if at > end:
                break
            if self.upstream.wake_at <= at:
                self._step()
            elif event <= at:
                heapq.heappop(self._events)[2]()
            elif protect <= at:
                self._protected_at = at
                self.incidents.tick()
                self.notify()
            else:
                self.report(self.session.tick)
        else:
            raise AssertionError("the session spins")
        new, self._seen = self.replies[self._seen :], len(self.replies)
        return wire.Replies(new)

    def ask(self, data, until="Z", patience=30):
        """Sends, and waits for a reply of one of these kinds or for the end."""
        before = len(self.replies)
        self.send(data)
        return self.wait(
            patience,
            lambda: self.session.end() or any(each.kind in until for each in self.replies[before:]),
        )

    def query(self, sql):
        return self.ask(wire.query(sql))

    def _protects_at(self):
        """The ticks of an idle protector are left out, to save time."""
        protector = self.context.protector
        if protector is None:
            return inf
        is_needed = protector.restraints.active or self.server.running
        return self._protected_at + (TICK if is_needed else 1.0)

    def _pieces(self, data):
        size = self.chunk or len(data) or 1
        return [data[at : at + size] for at in range(0, len(data), size)]

    def after(self, delay, action):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action))

    def _carry(self, to, action):
        at = self._arrival[to] = max(self._arrival[to], self.now + self.latency)
        heapq.heappush(self._events, (at, next(self._order), action))

    def _step(self, data=b""):
        server = self.upstream
        server.step(self.now, data)
        for piece in self._pieces(bytes(server.output)):
            self._carry("proxy", lambda piece=piece: self.report(self.session.server_data, piece))
        self.heard += [self._arrival["proxy"]] * bool(server.output)
        server.output.clear()
        if server.exited and not self._server_closed:
            self._server_closed = True
            self._carry("proxy", lambda: self.report(self.session.server_closed))

    def _hang_up(self):
        self.upstream.hang_up(reset=self.session.end() is not End.CLOSE)
        self._step()
        if self.session.end() is End.RESET_AND_CANCEL:
            for delay in (0, 0.05, 0.3):
                self.after(self.cancel_travel + delay, self._interrupt)

    def _interrupt(self):
        fate = self.upstream.cancel(self.now)
        self._step()
        return fate

    def _cancel_leaves(self):
        if self.session.cancel_leaves(self.now):
            self.cancels.append(Cancel(self.now))
            self.after(self.cancel_travel, self._cancel_arrives)
        else:
            self._cancel_ends()

    def _cancel_arrives(self):
        cancel = self.cancels[-1]

        def land():
            cancel.landed, cancel.fate = self.now, self._interrupt()

        if self.cancels_to_lose:
            cancel.landed, cancel.fate = self.now, "lost"
        elif self.cancel_lag:
            self.after(self.cancel_lag, land)
        else:
            land()
        self.cancels_to_lose = max(0, self.cancels_to_lose - 1)
        if self.cancels_answered:
            cancel.answered = self.now + self.latency
            self.after(self.latency, self._cancel_ends)

    def _cancel_ends(self):
        self._cancelling = False
        self.report(self.session.cancel_ended)
