"""One client that writes numbers in random ways, and notes what it was told of each."""

import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass, field

from tests.support.tls import TlsClient
from tests.support.wire import SYNC, Client, bind, close_statement, execute, extended, parse, query

# No key, so that a statement that ran twice shows.
SCHEMA = """
CREATE TABLE writes (number bigint);
GRANT ALL ON writes TO PUBLIC;
CREATE PROCEDURE write(number bigint, seconds float8) LANGUAGE plpgsql
    AS $$ BEGIN INSERT INTO writes VALUES (number); PERFORM pg_sleep(seconds); END $$;
"""
USER = "trust_user"
INSERT = "INSERT INTO writes SELECT {} FROM pg_sleep({})"
CALL = "CALL write({}, {})"  # in autocommit it has the proxy's timer alone
FOREVER = 3600
PREPARED_BUDGET = 0.005

ACKNOWLEDGED, FAILED, UNKNOWN = "acknowledged", "failed", "unknown"


@dataclass
class Transaction:
    shape: str
    numbers: list = field(default_factory=list)
    told: str = FAILED  # until something is sent that could commit it


@dataclass
class Batch:
    """What one ReadyForQuery answers."""

    data: bytes
    timed: bool
    commits: Transaction | None = None


class Left(Exception):
    """The client has dropped its connection on purpose."""


class Writer:
    def __init__(self, server, seed, first_number, tls=False):
        self.server, self.tls = server, tls
        self.random = random.Random(seed)
        self.numbers = itertools.count(first_number)
        self.client = None
        self.written = 0  # with a budget
        self.transactions = []
        self.events = Counter()
        self.violations = []

    def write(self, count):
        shapes = [self.autocommit, self.timer_only, self.batch, self.pipeline, self.block]
        shapes += [self.runaway, self.orphan]
        while self.written < count and len(self.violations) < 10:
            self.play(self.random.choices(shapes, [35, 8, 15, 20, 20, 1, 0.3])[0])

    def stand_by(self, done):
        while not done.wait(0.002) and len(self.violations) < 10:
            self.play(lambda: self.exchange([self.neighbour("bystander")], undisturbed=True))

    def play(self, shape):
        try:
            if self.client is None:
                self.log_in()
            shape()
        except Left:
            self.client = None
        except (EOFError, OSError) as error:
            self.violations.append(f"a connection hung or was lost: {error!r} {vars(error)}")
            self.close()

    def log_in(self):
        server = self.server
        self.client = TlsClient(server) if self.tls else Client(server.host, server.port)
        self.client.login(USER, database="postgres")
        sql = f"/*timeout='{PREPARED_BUDGET}s'*/ " + INSERT.format("$1::bigint", "$2::float8")
        # The Parse has that budget too.
        flight = close_statement("write") + parse(sql, "write") + SYNC
        while errors := self.client.ask(flight).sqlstates:
            assert errors == ["57014"], errors

    def close(self):
        if self.client is not None:
            self.client.close()
        self.client = None

    def autocommit(self):
        self.exchange([self.single("autocommit", INSERT)])

    def timer_only(self):
        self.exchange([self.single("timer only", CALL)])

    def batch(self):
        self.exchange([self.several("batch")])

    def pipeline(self):
        makers = [
            lambda: self.single("pipeline", INSERT),
            lambda: self.single("timer only", CALL),
            lambda: self.several("pipeline"),
            self.neighbour,
        ]
        chosen = self.random.choices(makers, [6, 1, 2, 4], k=self.random.randint(2, 8))
        self.exchange([make() for make in chosen])

    def block(self):
        """Either one budget spans it, or each write has its own timeout or none."""
        transaction, count = self.begin("block"), self.random.randint(1, 4)
        budget, spanned = self.budget() + 0.003, self.random.random() < 0.5
        begin = (self.tag(budget * (count + 1)) if spanned else "") + "BEGIN"
        (replies,) = self.exchange([Batch(self.either(begin), spanned)], undisturbed=True)
        for _ in range(count):
            if replies.errors:
                break
            tagged = not spanned and self.random.random() < 0.7
            self.written += spanned or tagged
            sql = self.random.choice([INSERT, CALL]).format(
                self.number(transaction), self.near(budget)
            )
            data = self.either((f"/*timeout='{budget:.4f}s'*/ " if tagged else "") + sql)
            (replies,) = self.exchange([Batch(data, spanned or tagged)])
        if spanned and self.random.random() < 0.05:
            self.events["pauses before COMMIT"] += 1
            time.sleep(self.random.uniform(0.03, 0.09))  # about when the proxy rolls back
        if replies.status == "I":
            return
        commit = Batch(self.either("COMMIT"), spanned, None if replies.errors else transaction)
        (ended,) = self.exchange([commit])
        if ended.status != "I":  # a cancel can stop a COMMIT before it starts
            self.exchange([Batch(query("ROLLBACK"), False)], undisturbed=True)
        elif not ended.errors and ended.commands != ["ROLLBACK" if replies.errors else "COMMIT"]:
            self.violations.append(f"COMMIT got {ended} after {replies}")

    def runaway(self):
        self.exchange([self.single("runaway", self.random.choice([INSERT, CALL]), FOREVER)])

    def orphan(self):
        """Only the client's leaving can end it."""
        sql = INSERT.format(self.number(self.begin("orphan")), FOREVER)
        self.client.send(self.either(self.random.choice(["", self.tag(FOREVER)]) + sql))
        self.leave()

    def single(self, shape, template, seconds=None):
        transaction, budget = self.begin(shape), self.budget()
        number = self.number(transaction)
        self.written += 1
        if template == INSERT and self.random.random() < 0.25:
            run_time = str(seconds or self.near(PREPARED_BUDGET))
            data = bind(str(number), run_time, statement="write") + execute() + SYNC
        else:
            sql = template.format(number, seconds or self.near(budget))
            data = self.either(self.tag(budget) + sql)
        return Batch(data, True, transaction)

    def several(self, shape):
        """One implicit transaction under one deadline."""
        transaction, budget, count = self.begin(shape), self.budget(), self.random.randint(2, 5)
        self.written += count
        texts = [INSERT.format(self.number(transaction), self.near(budget)) for _ in range(count)]
        texts[0] = self.tag(budget * count * 0.85, "deadline") + texts[0]
        if self.random.random() < 0.3:
            return Batch(query(";".join(texts)), True, transaction)
        return Batch(b"".join(map(extended, texts)) + SYNC, True, transaction)

    def neighbour(self, shape="neighbour"):
        transaction = self.begin(shape)
        sql = INSERT.format(self.number(transaction), self.near(self.budget()))
        return Batch(self.either(sql), False, transaction)

    def begin(self, shape):
        self.transactions.append(Transaction(shape))
        return self.transactions[-1]

    def number(self, transaction):
        transaction.numbers.append(next(self.numbers))
        return transaction.numbers[-1]

    def budget(self):
        return self.random.uniform(0.003, 0.010)

    def near(self, budget):
        """A run time. Postgres rounds a sleep up, and has other work to do besides."""
        return round(max(0, budget * self.random.uniform(0.5, 1.1) - 0.001), 4)

    def tag(self, budget, key=None):
        if (key or self.random.choice(["deadline", "timeout"])) == "deadline":
            return f"/*deadline='{time.time() + budget:.6f}'*/ "
        return f"/*timeout='{budget:.4f}s'*/ "

    def either(self, sql):
        return query(sql) if self.random.random() < 0.5 else extended(sql) + SYNC

    def leave(self):
        time.sleep(self.random.uniform(0, 0.01))
        self.events["disconnects"] += 1
        self.random.choice([self.client.close, self.client.reset])()
        raise Left

    def exchange(self, batches, undisturbed=False):
        """Sends the batches in one write. Unless `undisturbed`, the client may cancel or leave."""
        for batch in batches:
            if batch.commits:
                batch.commits.told = UNKNOWN
        self.client.send(b"".join(batch.data for batch in batches))
        luck = 1 if undisturbed else self.random.random()
        if luck < 0.007:
            self.leave()
        if cancelled := luck < 0.025:
            time.sleep(self.random.uniform(0, 0.008))
            self.events["client cancels"] += 1
            self.client.cancel()
        answers = [self.client.until() for _ in batches]
        for batch, replies in zip(batches, answers, strict=True):
            if batch.commits:
                batch.commits.told = FAILED if replies.errors else ACKNOWLEDGED
            if replies.notices or replies.sqlstates not in ([], ["57014"], ["55P03"]):
                self.violations.append(f"{batch.data} got {replies}")
            elif replies.errors and not (batch.timed or cancelled):
                self.violations.append(f"the untimed {batch.data} was stopped: {replies}")
            self.events.update(f"errors {code}" for code in replies.sqlstates)
        return answers
