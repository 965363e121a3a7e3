"""Who gets room, and when."""

import asyncio

from pgdeadline.net.memory import MAX_WAIT, PROGRESS, STALL, Claim, Memory


def test_room_is_given_in_turn():
    async def scenario():
        memory = Memory(100)
        first, second, third = claims = [Claim(size, int, int) for size in (60, 60, 10)]
        for claim in claims:
            memory.ask(claim)
        assert [claim.granted for claim in claims] == [True, False, False]
        assert not memory.take(Claim(50, int, int))
        memory.release(first)
        assert (second.granted, third.granted, memory.used()) == (True, True, 70)

    asyncio.run(scenario())


def test_a_stall_expires_only_while_others_wait_and_so_does_a_long_wait():
    async def scenario():
        now = 0.0
        memory = Memory(100, lambda: now)
        stalled, moving = Claim(50, int, int), Claim(50, lambda: int(now) * PROGRESS, int)
        waiter = Claim(100, int, int)
        memory.ask(stalled)
        memory.ask(moving)
        now += STALL
        memory.review()
        assert not stalled.expired
        memory.ask(waiter)
        memory.review()
        assert (stalled.expired, moving.expired, waiter.expired) == (True, False, False)
        now += MAX_WAIT
        memory.review()
        assert (moving.expired, waiter.expired) == (False, True)

    asyncio.run(scenario())
