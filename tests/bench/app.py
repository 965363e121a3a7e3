"""An app with a connection pool and open-loop arrivals.

It shares the cores with the server, so it speaks the protocol itself and logs in by trust.
"""

import asyncio
import random
import time
from collections import deque
from dataclasses import dataclass

from tests.support import wire

USER = "trust_user"
POOL = 250
DEADLINE = 0.25
RAMP = 0.5
PATIENCE = 60
WARM_UP = "/*timeout='5s'*/ SELECT count(*) FROM generate_series(1,1)"
READY = wire.ready()
SHED, TIMED_OUT, POOLER_GAVE_UP = b"\0C53000\0", b"\0C57014\0", b"query_wait_timeout"


@dataclass
class Tally:
    on_time: int = 0
    shed: int = 0  # Refused with 53000, or lost with its connection.
    late: int = 0  # Timed out, wherever it was, or answered after its deadline.
    dropped: int = 0  # Connections.

    @property
    def offered(self):
        return self.on_time + self.shed + self.late


class Connection(asyncio.Protocol):
    def __init__(self, app):
        self.app = app
        self.logged_in = asyncio.get_running_loop().create_future()
        self.request = None
        self.received = b""

    def connection_made(self, transport):
        self.transport = transport
        transport.write(wire.startup(user=USER, database=self.app.database))

    def data_received(self, data):
        self.received += data
        if not self.received.endswith(READY) or POOLER_GAVE_UP in self.received:
            return
        reply, self.received = self.received, b""
        if self.request is None:
            self.logged_in.set_result(None)
        else:
            (due, tally), self.request = self.request, None
            if SHED in reply:
                tally.shed += 1
            elif TIMED_OUT in reply:
                tally.late += 1
            elif b"SERROR\0" in reply or b"SELECT 1\0" not in reply:
                self.app.problems.append(reply)
            elif time.time() > due:
                tally.late += 1
            else:
                tally.on_time += 1
        self.app.idle.append(self)
        self.app.dispatch()

    def connection_lost(self, _):
        if not self.logged_in.done():
            self.logged_in.set_exception(ConnectionError(f"login failed: {self.received}"))
        elif not self.app.closed:
            if self.request is None:
                self.app.idle.remove(self)
            else:
                self.request[1].shed += 1
            self.app.reopen()


class App:
    """`statement(due, now)` gives the SQL of a request, at the moment that it is sent."""

    def __init__(self, server, statement, database="postgres"):
        self.server, self.statement, self.database = server, statement, database
        self.idle, self.waiting, self.problems = [], deque(), []
        self.opening = set()
        self.tally = Tally()
        self.closed = False

    async def __aenter__(self):
        async with asyncio.timeout(PATIENCE):
            for _ in range(POOL):
                await self.open()
            # A backend's first query fills its caches.
            for connection in list(self.idle):
                self.idle.remove(connection)
                connection.request = (0, Tally())
                connection.transport.write(wire.query(WARM_UP))
                while connection not in self.idle:
                    await asyncio.sleep(0.001)
        return self

    async def __aexit__(self, *_):
        self.closed = True
        for connection in self.idle:
            connection.transport.write(wire.message("X"))
            connection.transport.close()

    async def open(self):
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: Connection(self), self.server.host, self.server.port
        )
        await connection.logged_in

    def reopen(self):
        def done(task):
            self.opening.remove(task)
            if not task.cancelled() and task.exception():
                self.problems.append(task.exception())

        self.tally.dropped += 1
        task = asyncio.create_task(self.open())
        self.opening.add(task)
        task.add_done_callback(done)

    def dispatch(self):
        while self.idle and self.waiting:
            due, tally = request = self.waiting.popleft()
            now = time.time()
            if due - now < 0.001:
                tally.late += 1
            else:
                connection = self.idle.pop()
                connection.request = request
                connection.transport.write(wire.query(self.statement(due, now)))

    async def offer(self, per_second, seconds, seed):
        """Poisson arrivals. Returns once every request is answered, so the server is idle.

        Load also runs before and after the counted seconds, so that no counted request gains from
        an empty server or a draining queue. Dropped connections count throughout.
        """
        self.tally, uncounted = Tally(), Tally()
        arrivals, start, at = random.Random(seed), time.time(), 0.0
        while (at := at + arrivals.expovariate(per_second)) < RAMP + seconds + DEADLINE:
            if (early := start + at - time.time()) > 0:
                await asyncio.sleep(max(early, 0.001))  # uvloop spins on anything shorter.
            tally = self.tally if RAMP <= at < RAMP + seconds else uncounted
            self.waiting.append((start + at + DEADLINE, tally))
            self.dispatch()
        async with asyncio.timeout(PATIENCE):
            while len(self.idle) < POOL and not self.problems:
                await asyncio.sleep(0.02)
        if self.problems:
            raise RuntimeError(f"a request or login failed: {self.problems[0]!r}")
        return self.tally
