"""Real apps on real HTTP servers, through the proxy to Postgres."""

import os
import socket
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest

from tests.app.helpers import on_one_version, proxy_with
from tests.e2e.helpers import milliseconds
from tests.support.process import Process

pytestmark = on_one_version  # nothing on the HTTP side depends on it

SLEEP = "pg_sleep(30)"
GUNICORN = "gunicorn --threads 4 --graceful-timeout 1 --bind fd://{fd}"
UVICORN = "uvicorn --fd {fd}"
APPS = {
    "django-wsgi": f"{GUNICORN} django_app:wsgi",
    "django-asgi": f"{UVICORN} django_app:asgi",
    "fastapi": f"{UVICORN} fastapi_app:app",
    "flask": f"{GUNICORN} flask_app:app",
}


class Server(Process):
    def __init__(self, command, url):
        self.command, self.url = command, url

    def _start(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.address = listener.getsockname()
            self._spawn(
                [sys.executable, "-m", *self.command.format(fd=listener.fileno()).split()],
                cwd=Path(__file__).parent / "served",
                env={**os.environ, "DATABASE_URL": self.url, "HOME": str(self.folder)},
                pass_fds=[listener.fileno()],
            )

    def link(self, path):
        return "http://{}:{}{}".format(*self.address, path)

    def get(self, path, headers=None):
        return httpx.get(
            self.link(path), headers=headers, timeout=60, trust_env=False, verify=False
        )


@pytest.fixture(scope="module")
def apps(postgres, tmp_path_factory):
    with (
        proxy_with('[budget]\nlock = "90%"', postgres, tmp_path_factory) as proxy,
        ExitStack() as stack,
    ):
        yield {name: stack.enter_context(Server(APPS[name], proxy.url())) for name in APPS}


@pytest.fixture(params=APPS)
def server(request, apps):
    server = apps[request.param]
    assert server.get("/shop/orders/1").status_code == 200, server.log()
    return server


def test_slow_endpoint_gets_504_on_time_and_leaves_nothing(server, postgres, wait_until):
    late = []
    while len(late) < 5 or (len(late) < 20 and min(late) > 0.1):
        start = time.monotonic()
        response = server.get("/slow", {"grpc-timeout": "150m"})
        late.append(time.monotonic() - start - 0.15)
        assert response.status_code == 504, server.log()
        assert "pg_sleep" not in response.text
        assert "retry-after" not in response.headers
        wait_until(lambda: not postgres.running(SLEEP), timeout=5)
    print(f"typically late by {statistics.median(late) * 1000:.0f} ms")
    assert -0.01 < min(late) <= 0.1


def test_fast_endpoint_is_served_meanwhile(server, postgres, wait_until):
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(server.get, "/slow")
        (pid,) = wait_until(lambda: postgres.running(SLEEP))
        assert server.get("/shop/orders/1").status_code == 200
        assert not slow.done()
        postgres.sql("SELECT pg_cancel_backend(%s)", [pid])
        assert slow.result().status_code == 504


def test_lock_wait_gets_503(server, postgres):
    with postgres.connect() as holder:
        holder.execute("SELECT pg_advisory_lock(8)")
        for timeout in ("150m", "1S", "5S"):  # a busy machine can miss the gap before the deadline
            response = server.get("/locked", {"grpc-timeout": timeout})
            if response.status_code != 504:
                break
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")


def test_lost_connection_is_not_marked_for_retry(server, postgres, wait_until):
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(server.get, "/slow")
        (pid,) = wait_until(lambda: postgres.running(SLEEP))
        postgres.sql("SELECT pg_terminate_backend(%s, 5000)", [pid])
        assert slow.result().status_code == 500
        assert "retry-after" not in slow.result().headers


def test_postgres_sees_the_pattern_and_the_ids(server):
    trace = f"00-{'a' * 32}-{'b' * 16}-01"
    sql = server.get("/shop/orders/777", {"X-Request-Id": "r-1", "traceparent": trace}).text
    route = sql.partition("route='")[2].partition("'")[0]
    assert route.startswith("/shop/orders/") and "number" in route and "777" not in route
    assert "request_id='r-1'" in sql and trace in sql


def test_every_chunk_of_a_stream_has_the_deadline(server):
    limits = server.get("/stream").text.split()
    assert [0 < milliseconds(limit) <= 21_000 for limit in limits] == [True, True]


@pytest.mark.parametrize("name", ["django-wsgi", "django-asgi"])
def test_timeout_in_other_django_middleware(apps, name):
    assert apps[name].get("/slow-middleware", {"grpc-timeout": "50m"}).status_code == 504


@pytest.mark.parametrize(("first", "second"), [("fastapi", "django-wsgi"), ("flask", "fastapi")])
def test_a_deadline_crosses_two_services(apps, postgres, wait_until, first, second):
    def call(path, timeout):
        headers = {"grpc-timeout": timeout, "X-Request-Id": "r-2"}
        return apps[first].get(f"/call?url={apps[second].link(path)}", headers)

    assert "request_id='r-2'" in call("/shop/orders/1", "20S").text
    with ThreadPoolExecutor(1) as pool:
        start = time.monotonic()
        slow = pool.submit(call, "/slow", "1S")
        wait_until(lambda: postgres.running(SLEEP))
        assert slow.result().status_code == 504
    assert 0.99 < time.monotonic() - start < 10  # the second service would allow 20 s
    wait_until(lambda: not postgres.running(SLEEP), timeout=5)
    assert call("/shop/orders/1", "0m").status_code == 504


def test_hanging_up_ends_the_query(apps, postgres, wait_until):
    with socket.create_connection(apps["fastapi"].address) as caller:
        caller.sendall(b"POST /slow HTTP/1.1\r\nHost: x\r\nContent-Length: 3000000\r\n\r\n")
        caller.sendall(bytes(3_000_000))
        wait_until(lambda: postgres.running(f"{SLEEP}, 3000000"))
    wait_until(lambda: not postgres.running(SLEEP), timeout=10)
