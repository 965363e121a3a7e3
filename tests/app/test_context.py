import asyncio
import math
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from pgdeadline.app import current_deadline, deadline_after, deadline_at, no_deadline, tag

T = 2_000_000_000


def test_blocks_only_tighten_and_restore_after_an_error():
    with deadline_at(T):
        for later in (T + 1, math.inf):
            with deadline_at(later):
                assert current_deadline() == T
        with pytest.raises(KeyError), deadline_at(T - 1):
            assert current_deadline() == T - 1
            raise KeyError
        with no_deadline():
            assert tag("x") == "x"
        assert current_deadline() == T
    assert current_deadline() is None


@pytest.mark.parametrize("block", [deadline_after, deadline_at])
def test_extreme_numbers(block):
    for never in (math.inf, 1e300, 10**400):
        with block(never):
            assert tag("x") == "x"
    for past in (0, -1, -math.inf, -(10**400)):
        with block(past):
            assert 1e9 <= current_deadline() <= time.time()
    with pytest.raises(ValueError, match="NaN"), block(math.nan):
        pass


def test_tasks_and_their_threads_keep_their_own_deadline():
    async def request(deadline):
        with deadline_at(deadline):
            await asyncio.sleep(0)
            return await asyncio.create_task(asyncio.to_thread(current_deadline))

    async def main():
        return await asyncio.gather(*(request(T + n) for n in range(20)))

    assert asyncio.run(main()) == [T + n for n in range(20)]


def test_tasks_may_share_a_block():
    block = deadline_at(T)

    async def request(outer):
        with deadline_at(outer):
            with block, block:
                await asyncio.sleep(0)
                assert current_deadline() == T
            return current_deadline()

    async def main():
        return await asyncio.gather(request(T + 1), request(T + 2))

    assert asyncio.run(main()) == [T + 1, T + 2]


def test_another_thread_sees_no_deadline():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with deadline_at(T):
            assert pool.submit(current_deadline).result() is None


@pytest.mark.parametrize("name", ["", "psycopg", "asyncpg", "sqlalchemy", "django.db"])
def test_a_hook_needs_only_its_own_framework(name):
    absent = {"psycopg", "psycopg2", "psycopg_pool", "asyncpg", "sqlalchemy", "django"}
    absent |= {"uvloop", "construct", "rich", "prometheus_client", "scramp"}
    absent -= {name.partition(".")[0]}
    module = f"pgdeadline.app.{name}".rstrip(".")
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {module} as m"
    if name not in ("", "sqlalchemy"):
        code += "; m.install()"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_deadline_after_takes_a_duration_as_jobs_and_the_middleware_do():
    before = time.time()
    with deadline_after("1500ms"):
        assert before + 1.5 <= current_deadline() <= time.time() + 1.5
    with pytest.raises(ValueError, match="unit"):
        deadline_after("30")
