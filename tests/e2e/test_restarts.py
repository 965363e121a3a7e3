"""SIGTERM drains, and a new proxy takes over from an old one."""

import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psycopg
import pytest

from pgdeadline.cli.scratch.system import free_port
from tests.e2e.helpers import SLEEP, takes
from tests.faults.helpers import assert_unknown, refusal, wait_gone, wait_running
from tests.support import wire
from tests.support.postgres import VERSIONS
from tests.support.wait import wait_until
from tests.support.wire import query

both_shapes = pytest.mark.parametrize("workers", [1, 2])


@pytest.fixture
def server(shared_postgres):
    return shared_postgres(VERSIONS[0])


@pytest.fixture
def log_in(server, servers):
    return lambda proxy: servers.enter_context(
        wire.connect(proxy.host, proxy.port, "postgres", server.password)
    )


@pytest.fixture
def succeed(start_proxy):
    def start(old, *flags, upstream=None):
        listen = old.host if old.host.startswith("/") else f"{old.host}:{old.port}"
        metrics = f"127.0.0.1:{old.metrics_port}"
        new = start_proxy(
            upstream or old.upstream, "--listen", listen, "--metrics", metrics, *flags
        )
        new.metrics_port, new.postgres = old.metrics_port, old.postgres
        return new

    return start


def start_draining(proxy):
    proxy.process.terminate()
    wait_until(lambda: "draining" in proxy.log())


@both_shapes
def test_a_drain_lets_transactions_finish(server, start_proxy, log_in, workers):
    proxy = start_proxy(server, "--workers", workers)
    idle, open_, busy = (log_in(proxy) for _ in range(3))
    open_.run("BEGIN")
    busy.send(query(SLEEP))
    wait_running(server, busy.pid)
    start_draining(proxy)
    assert idle.until_closed().sqlstates == ["57P01"]
    assert (proxy.get("/readyz")[0], proxy.get("/healthz")[0]) == (503, 200)
    assert refusal(proxy, server.password)["C"] == "57P03"
    busy.cancel()
    assert busy.until_closed().sqlstates == ["57014", "57P01"]
    assert open_.value("SELECT 7") == "7"
    assert open_.query("COMMIT").commands == ["COMMIT"]
    assert open_.until_closed().sqlstates == ["57P01"]
    assert proxy.process.wait(10) == 0


@both_shapes
@pytest.mark.parametrize("hurried", [False, True])
def test_what_is_left_is_cancelled(server, start_proxy, log_in, workers, hurried):
    proxy = start_proxy(
        server, "--workers", workers, "--drain-timeout", "off" if hurried else "300ms"
    )
    client = log_in(proxy)
    client.send(query(SLEEP))
    wait_running(server, client.pid)
    with takes(0 if hurried else 0.3, 15):
        start_draining(proxy)
        if hurried:
            proxy.process.terminate()
        assert proxy.process.wait(15) == 0
    assert_unknown(client.until_closed())
    wait_gone(server, client.pid)


@pytest.mark.parametrize("unix", [False, True])
def test_a_new_proxy_takes_over_from_one_that_drains(
    server, start_proxy, succeed, log_in, tmp_path_factory, unix
):
    folder = tmp_path_factory.mktemp("s")
    old = start_proxy(server, "--listen", folder if unix else "127.0.0.1:0")
    client = log_in(old)
    client.send(query(SLEEP))
    wait_running(server, client.pid)
    start_draining(old)
    new = succeed(old, upstream=server.socket_url())
    wait_until(lambda: old.log().count("a newer proxy") == 2)
    assert all(new.get("/readyz")[0] == 200 for _ in range(10))
    client.cancel()
    assert client.until_closed().sqlstates == ["57014", "57P01"]
    assert old.process.wait(10) == 0
    with wire.Client(new.host, new.port) as late:
        late.send(wire.startup(user="postgres"))
        assert late.read().kind == "R"
    assert new.stop() == 0
    assert os.listdir(folder) == []


def test_the_old_proxy_carries_on_if_the_new_one_goes(
    server, start_proxy, succeed, log_in, tmp_path_factory
):
    old = start_proxy(server, "--listen", tmp_path_factory.mktemp("s"))
    assert succeed(old).stop() == 0
    assert log_in(old).value("SELECT 1") == "1"
    assert old.metrics().total("pgdeadline_connections") == 1


@both_shapes
def test_backing_out_an_upgrade_refuses_no_login(server, start_proxy, succeed, log_in, workers):
    old = start_proxy(server, "--workers", workers)
    new = succeed(old, "--workers", workers)
    wait_until(lambda: old.log().count("a newer proxy takes") == 2)
    assert "taking the new connections from an older proxy" in new.log()
    busy = log_in(new)
    busy.send(query(SLEEP))
    wait_running(server, busy.pid)
    start_draining(new)
    for _ in range(10):
        assert log_in(old).value("SELECT 1") == "1"
        assert old.get("/readyz")[0] == 200
    assert "taking connections again" in old.log() and "an older proxy takes" in new.log()
    busy.cancel()
    assert busy.until_closed().sqlstates == ["57014", "57P01"]
    assert new.process.wait(10) == 0


def test_two_that_drain_still_pass_on_cancels(server, start_proxy, succeed, log_in):
    old = start_proxy(server)
    first = log_in(old)
    new = succeed(old)
    wait_until(lambda: old.log().count("a newer proxy takes") == 2)
    second = log_in(new)
    for client in (first, second):
        client.send(query(SLEEP))
        wait_running(server, client.pid)
    new.process.terminate()
    start_draining(old)
    wait_until(lambda: "draining" in new.log())
    for client, proxy in ((second, new), (first, old)):
        assert refusal(old, server.password)["C"] == "57P03"
        client.cancel()
        assert client.until_closed().sqlstates == ["57014", "57P01"]
        assert proxy.process.wait(10) == 0


def test_another_proxy_cannot_take_an_address(server, start_proxy, log_in):
    old = start_proxy(server)
    for setting, upstream, listen in [
        ("listen", server.socket_url(), f"127.0.0.1:{old.port}"),
        ("metrics", server.url(), "127.0.0.1:0"),
    ]:
        flags = ["--upstream", upstream, "--listen", listen]
        flags += ["--metrics", f"127.0.0.1:{old.metrics_port}"]
        command = [sys.executable, "-m", "pgdeadline", "serve", *flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=30)
        assert result.returncode == 1
        assert f"{setting}: cannot listen" in result.stderr and "SIGTERM" in result.stderr
    assert log_in(old).value("SELECT 1") == "1"


def test_a_rolling_restart_interrupts_no_transaction(server, start_proxy, succeed):
    server.sql("CREATE TABLE restarts (n int)")
    first = proxy = start_proxy(server)
    commits, done = [], threading.Event()

    def work():
        while not done.is_set():
            with first.connect() as connection:  # a refused login fails the test
                for _ in range(20):
                    try:
                        connection.execute("BEGIN")
                    except psycopg.OperationalError:
                        break  # closed between transactions
                    connection.execute("INSERT INTO restarts SELECT 1 FROM pg_sleep(0.01)")
                    connection.execute("COMMIT")
                    commits.append(1)

    def let_some_commit():
        enough = len(commits) + 30
        wait_until(lambda: len(commits) > enough or any(each.done() for each in load))

    with ThreadPoolExecutor(4) as pool:
        load = [pool.submit(work) for _ in range(4)]
        try:
            for workers in (2, 2, 1):
                let_some_commit()
                old, proxy = proxy, succeed(proxy, "--workers", workers)
                old.process.terminate()
                assert old.process.wait(20) == 0
            let_some_commit()
        finally:
            done.set()
    for each in load:
        each.result()
    assert server.value("SELECT count(*) FROM restarts") == len(commits)
    server.sql("DROP TABLE restarts")


def test_pg_isready_follows_the_upstream(server, start_proxy):
    def probe(proxy):
        command = [server.program("pg_isready"), "-h", proxy.host, "-p", str(proxy.port), "-t20"]
        return subprocess.run(command, capture_output=True).returncode

    assert probe(start_proxy(server)) == 0
    port = free_port()
    proxy = start_proxy(f"postgresql://127.0.0.1:{port}?sslmode=disable")
    assert probe(proxy) == 1
    assert proxy.get("/readyz")[0] == 200
    with socket.create_server(("127.0.0.1", port)) as starting, ThreadPoolExecutor(1) as pool:
        starting.settimeout(20)
        status = pool.submit(probe, proxy)
        with starting.accept()[0] as backend:
            backend.recv(1000)
            backend.sendall(wire.error_response("57P03", "the database is starting up", "FATAL"))
            assert status.result() == 1
