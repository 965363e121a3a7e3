"""The proxy's timers, on an event loop whose clock has another origin than `time.monotonic`."""

import asyncio

from tests.net.test_collector import serving
from tests.support.wire import Client


class OwnClock(asyncio.SelectorEventLoop):
    """uvloop reads libuv's clock, which is Python's only on some systems."""

    def time(self):
        return super().time() - 1000


def test_the_proxys_own_timer_stops_a_statement(postgres):
    async def scenario():
        async with serving(postgres) as (_, address):
            with Client(address.host, address.port) as client:
                await asyncio.to_thread(client.login, "postgres", postgres.password)
                sql = "/*timeout='100ms'*/ DO 'BEGIN PERFORM pg_sleep(3); END'"
                return await asyncio.to_thread(client.query, sql)

    with asyncio.Runner(loop_factory=OwnClock) as runner:
        assert runner.run(scenario()).sqlstates == ["57014"]
