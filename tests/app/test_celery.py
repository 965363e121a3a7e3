"""A real prefork worker, through the proxy to Postgres, and eager tasks."""

import os
import signal
import sys
import time
from pathlib import Path

import pytest
from celery import Celery, Task
from celery.app import trace

from pgdeadline.app import celery as celery_hook
from pgdeadline.app import current_deadline, deadline_after, tag
from tests.app.helpers import on_one_version, sqlalchemy_url
from tests.support.process import Process
from tests.support.proxy import Proxy


class Worker(Process):
    def __init__(self, url):
        self.url = url

    def _start(self):
        for name in ("queue", "results"):
            (self.folder / name).mkdir()
        command = "celery -A celery_app worker --pool prefork -c 1 --soft-time-limit 300"
        self._spawn(
            [sys.executable, "-m", *command.split()],
            cwd=Path(__file__).parent / "served",
            env={**os.environ, "DATABASE_URL": self.url, "FOLDER": str(self.folder)},
            start_new_session=True,
        )
        self.app = Celery(
            broker="filesystem://", backend=f"file://{self.folder}/results", set_as_current=False
        )
        self.app.conf.broker_transport_options = {
            "data_folder_in": f"{self.folder}/queue",
            "data_folder_out": f"{self.folder}/queue",
            "control_folder": f"{self.folder}/control",
        }

    def stop(self):
        """With its child, and at once: a warm shutdown takes seconds."""
        if self.process is not None:
            os.killpg(self.pid, signal.SIGKILL)
            self.process.wait()

    def send(self, name, **options):
        """Gives a function that waits for the result."""
        with deadline_after(-1, route="/orders"):
            result = self.app.send_task(name, **options)
        return lambda: result.get(timeout=60, interval=0.02, propagate=False)


@pytest.fixture(scope="module")
def proxy(postgres):
    with Proxy(postgres) as proxy:
        yield proxy


@on_one_version
def test_worker(proxy, postgres, database, wait_until):
    postgres.sql("CREATE SEQUENCE failures", database=database)
    with Worker(sqlalchemy_url(proxy, "psycopg2", database)) as worker:
        cases = [
            ("plain", {}, 300),
            ("plain", {"time_limit": 50}, 49),
            ("limited", {}, 100),
            ("limited", {"soft_time_limit": 150}, 150),
        ]
        results = [worker.send(name, task_id=f"t{n}", **options) for name, options, n in cases]
        slow = worker.send("slow", soft_time_limit=0.2)
        for (name, _, seconds), result in zip(cases, results, strict=True):
            left, sql = result()
            assert seconds - 10 < left < seconds + 0.1
            assert f"route='{name}',request_id='t{seconds}'" in sql

        start = time.monotonic()
        error = slow()
        assert time.monotonic() - start < 15
        assert "SoftTimeLimit" in repr(error) or "statement timeout" in str(error)
        assert not postgres.running("pg_sleep(30)")
        # The handler's SQL runs, though the time is up.
        wait_until(lambda: postgres.value("SELECT is_called FROM failures", database=database))
        assert "has no deadline" not in worker.log()


@pytest.fixture
def eager():
    celery_hook.install()
    app = Celery(set_as_current=False)
    app.conf.update(task_always_eager=True, task_eager_propagates=True)
    return app


class OwnCall(Task):
    def __call__(self, *args, **kwargs):
        return super().__call__(*args, **kwargs)


@pytest.mark.parametrize("base", [Task, OwnCall])
def test_an_eager_task_has_its_own_budget(eager, base, caplog):
    @eager.task(name="report", base=base, shared=False)
    def report():
        deadline = current_deadline()
        return deadline and pytest.approx(deadline - time.time(), abs=4), tag("")

    with deadline_after(-1, route="/orders"):
        left, tags = report.delay().get()
        assert left is None and "route='report'" in tags
        eager.conf.task_time_limit = 200
        assert report.delay().get()[0] == 199
        eager.conf.task_soft_time_limit = 100
        assert report.delay().get()[0] == 100
        assert report.apply_async(soft_time_limit=50).get()[0] == 50
        assert "route='/orders'" in report()[1]  # a plain call is part of its caller
        assert current_deadline() < time.time()
    assert "has no deadline" not in caplog.text


def test_a_retry_starts_afresh(eager):
    eager.conf.task_eager_propagates = False
    deadlines = []

    @eager.task(soft_time_limit=30, autoretry_for=(KeyError,), max_retries=1, shared=False)
    def flaky():
        deadlines.append(current_deadline())
        raise KeyError

    flaky.delay()
    assert len(deadlines) == 2 and deadlines[0] < deadlines[1]


def test_a_hook_that_came_too_late_says_so(eager, caplog):
    @eager.task(name="missed", shared=False)
    def task():
        pass

    trace.build_tracer.__wrapped__(task.name, task, app=eager, eager=True)("id", (), {}, {})
    assert "Task 'missed' has no deadline" in caplog.text
