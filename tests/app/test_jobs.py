import asyncio
import functools
import math
import time

import pytest

from pgdeadline.app import current_deadline, deadline_after, job, no_deadline, tag


def left():
    return current_deadline() - time.time()


def test_a_job_has_nothing_of_the_request_that_started_it():
    @job("30s")
    def work():
        return left(), tag("")

    @job(30, route="mail")
    async def work_async():
        await asyncio.sleep(0)
        return left(), tag("")

    async def request():
        with deadline_after(-1, route="/orders", request_id="r1"):
            started = [asyncio.to_thread(work), asyncio.create_task(work_async())]
            results = [work(), *await asyncio.gather(*started)]
            assert left() < 0
        return results

    results = asyncio.run(request())
    assert all(20 < seconds <= 30 and "r1" not in tags for seconds, tags in results)
    assert ".<locals>.work'" in results[0][1] and "route='mail'" in results[2][1]


def test_each_run_starts_afresh_and_inner_blocks_tighten(monkeypatch):
    work = job(30)(current_deadline)
    for now in (2e9, 2e9 + 100):
        monkeypatch.setattr(time, "time", lambda now=now: now)
        assert work() == now + 30
    with deadline_after(1), job(30), deadline_after(60):
        assert left() == 30
    with deadline_after(1), job(math.inf):
        assert current_deadline() is None


@pytest.mark.parametrize("block", [job, deadline_after])
def test_a_decorator_reaches_into_an_async_function_even_a_hidden_one(block):
    async def work():
        await asyncio.sleep(0)
        return left()

    async def main():
        forms = (work, functools.partial(work), lambda: work())
        return await asyncio.gather(*(block(30)(form)() for form in forms * 2))

    assert all(20 < seconds <= 30 for seconds in asyncio.run(main()))


def test_no_deadline_decorates_an_async_function():
    @no_deadline()
    async def work():
        return current_deadline()

    with deadline_after(1):
        assert asyncio.run(work()) is None


def test_mistakes_are_named():
    def rows():
        yield

    with pytest.raises(TypeError, match="rows is a generator"):
        job(1)(rows)
    for bad in (rows, 0, -1, math.nan, None, True):
        with pytest.raises(ValueError, match=r"as in @job\('30s'\)"):
            job(bad)
    with pytest.raises(ValueError, match="add a unit"):
        job("30")
