"""A real worker, with the test as its parent."""

import asyncio
import time

from pgdeadline.net.config import Address, Config, Host, Upstream
from pgdeadline.net.workers import messages as m
from pgdeadline.net.workers.child import Child
from pgdeadline.net.workers.loans import Lender
from pgdeadline.policy.gate import Gates


def test_a_worker_that_is_asked_for_reports_to_the_last_exits_cleanly(capfd):
    async def play():
        def receive(child, message):
            if isinstance(message, m.Reported):
                child.channel.send(m.Drain())

        child = Child(receive, Lender(Gates()))
        await child.connect()
        config = Config(Upstream((Host(Address("127.0.0.1", 1)),)))
        child.channel.send(m.Start(config, "json", "warning"))
        await child.channel.ask(0, m.Adopt(0))
        while not child.channel.closed.is_set():
            child.channel.send(m.Report(frozenset()))
            await asyncio.to_thread(time.sleep, 0.0001)  # asyncio's sleep takes a millisecond
        child.cells.close()
        return await child.reap()

    assert (asyncio.run(play()), capfd.readouterr().err) == (0, "")
