"""Several workers behave as one proxy, also when one of them is killed or stuck."""

import json
import os
import signal
import ssl
from pathlib import Path

import pytest

from tests.e2e.helpers import SLEEP, seconds
from tests.faults.helpers import frozen, refusal, wait_gone, wait_running
from tests.support import wire
from tests.support.fake_server import FakeServer
from tests.support.postgres import VERSIONS
from tests.support.tls import Pair, TlsClient
from tests.support.wait import wait_until
from tests.support.wire import query

STATEMENTS = "pgdeadline_statements_total"


@pytest.fixture
def server(shared_postgres):
    return shared_postgres(VERSIONS[0])


@pytest.fixture
def log_in(server, servers):
    return lambda proxy: servers.enter_context(
        wire.connect(proxy.host, proxy.port, "postgres", server.password)
    )


def sockets(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


def has_ended(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


def answers(client):
    client.send(query("SELECT 1"))
    return not client.is_silent(0.5)


def test_one_worker_is_one_process(server, start_proxy):
    assert start_proxy(server).workers() == []


@pytest.mark.parametrize("unix", [False, True])
def test_workers_share_clients_and_metrics(server, start_proxy, log_in, tmp_path_factory, unix):
    listen = tmp_path_factory.mktemp("s") if unix else "127.0.0.1:0"
    proxy = start_proxy(server, "--workers", 2, "--listen", listen)
    before = [sockets(pid) for pid in proxy.workers()]
    clients = [log_in(proxy) for _ in range(6)]
    wait_until(lambda: [sockets(pid) - 6 for pid in proxy.workers()] == before)
    for number in range(300):  # neither worker sees 200 routes
        clients[number % 2].run(f"SELECT 1 /*route='r{number}'*/")
    metrics = proxy.metrics()
    assert metrics.total(STATEMENTS, outcome="ok") == 300
    assert metrics.total(STATEMENTS, route="other") == 100
    assert metrics.total("pgdeadline_connections") == 6
    assert metrics.total("process_open_fds") > sum(map(sockets, proxy.workers()))
    for client in clients[:2]:
        client.send(query(SLEEP))
        wait_running(server, client.pid)
    running = json.loads(proxy.get("/status")[1])["running"]
    assert {each["backend_pid"] for each in running} == {client.pid for client in clients[:2]}


def test_a_cancel_reaches_its_session_from_any_worker(server, start_proxy, log_in):
    proxy = start_proxy(server, "--workers", 3)
    client = log_in(proxy)  # cancels go to the two workers that have nothing to do
    for _ in range(4):
        client.send(query(SLEEP))
        wait_running(server, client.pid)
        client.cancel()
        assert client.until().sqlstates == ["57014"]
    assert proxy.metrics().total(STATEMENTS, outcome="client_cancel") == 4


def test_a_killed_worker_takes_only_its_own(server, start_proxy, log_in, tmp_path):
    policy = tmp_path / "default.toml"
    policy.write_text('[limits]\nconnections = 2\n[budget]\ndefault = "70s"')
    proxy = start_proxy(server, "--workers", 2, "--policies", tmp_path)
    clients = [log_in(proxy), log_in(proxy)]
    assert refusal(proxy, server.password)["C"] == "53300"
    policy.write_text('[limits]\nconnections = 2\n[budget]\ndefault = "2h"\nmargin = "1ms"')
    proxy.process.send_signal(signal.SIGHUP)
    show = "SELECT in_force('statement_timeout') FOR SHARE"
    for client in clients:
        wait_until(lambda c=client: seconds(c.value(show)) == 7200)
    policy.write_text("broken")
    proxy.process.send_signal(signal.SIGHUP)
    wait_until(lambda: proxy.metrics().total("pgdeadline_policies_stale"))

    victim, survivor = proxy.workers()
    with frozen(victim):
        kept, lost = sorted(clients, key=answers, reverse=True)
    for client in clients:
        client.until()
    kept.run("BEGIN")
    lost.send(query(SLEEP))
    wait_running(server, lost.pid)
    before = proxy.metrics()
    assert before.total("pgdeadline_policy_loads_total") == 2
    os.kill(victim, signal.SIGKILL)
    wait_gone(server, lost.pid)
    after = proxy.metrics()
    for name in (STATEMENTS, "process_cpu_seconds_total"):
        assert after.total(name) >= before.total(name) > 0
    assert after.total("pgdeadline_connections") == 1
    assert kept.query("COMMIT").commands == ["COMMIT"]

    wait_until(lambda: len(set(proxy.workers()) - {victim}) == 2)
    with frozen(survivor):
        # A scrape does not hang on it, and by its end new clients go round it.
        assert proxy.metrics().total(STATEMENTS) >= after.total(STATEMENTS)
        newcomer = log_in(proxy)
        newcomer.run("SELECT 1")  # its first budget also pays for a question of the proxy's
        assert seconds(newcomer.value("SELECT in_force('statement_timeout') FOR SHARE")) == 7200
        assert refusal(proxy, server.password)["C"] == "53300"


def test_no_worker_outlives_its_parent(server, start_proxy, log_in):
    proxy = start_proxy(server, "--workers", 2)
    workers, client = proxy.workers(), log_in(proxy)
    client.send(query(SLEEP))
    wait_running(server, client.pid)
    proxy.stop(signal.SIGKILL)
    wait_until(lambda: all(map(has_ended, workers)))
    wait_gone(server, client.pid)


def test_every_worker_reloads_its_certificate(server, start_proxy, servers, tmp_path):
    proxy = start_proxy(server, "--workers", 2, *Pair(tmp_path).flags)
    expected = ssl.PEM_cert_to_DER_cert(Pair(tmp_path).cert.read_text())
    proxy.process.send_signal(signal.SIGHUP)
    wait_until(lambda: proxy.log().count("reloaded the certificate") == 2)
    clients = [servers.enter_context(TlsClient(proxy)) for _ in range(2)]
    assert {client.socket.getpeercert(binary_form=True) for client in clients} == {expected}


def test_a_worker_drains_by_itself_and_is_replaced(server, start_proxy, log_in):
    proxy = start_proxy(server, "--workers", 2)
    workers, client = proxy.workers(), log_in(proxy)
    client.run("BEGIN")
    for pid in workers:
        os.kill(pid, signal.SIGTERM)
    wait_until(lambda: set(proxy.workers()) - set(workers))
    assert log_in(proxy).value("SELECT 1") == "1"
    assert client.query("COMMIT").commands == ["COMMIT"]
    assert client.until_closed().sqlstates == ["57P01"]
    wait_until(lambda: len(set(proxy.workers()) - set(workers)) == 2)


def test_a_killed_workers_slots_and_connection_permits_are_freed(
    server, start_proxy, log_in, tmp_path
):
    (tmp_path / "default.toml").write_text("[limits]\nconcurrency = 1")
    proxy = start_proxy(server, "--workers", 2, "--policies", tmp_path)
    holder, waiter = log_in(proxy), log_in(proxy)
    holder.run("BEGIN")
    waiter.send(query("SELECT 1"))
    wait_until(lambda: proxy.metrics().total("pgdeadline_queue_waiting") == 1)
    workers = proxy.workers()
    for pid in workers:
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: len(set(proxy.workers()) - set(workers)) == 2)
    assert log_in(proxy).value("SELECT 1") == "1"
    wait_until(lambda: proxy.metrics().total("pgdeadline_slots_in_use") == 0)
    assert proxy.metrics().total("pgdeadline_queue_waiting") == 0


def test_a_slot_is_used_again_without_the_parent_and_taken_back_without_its_worker(
    server, start_proxy, log_in, tmp_path
):
    (tmp_path / "default.toml").write_text("[limits]\nconcurrency = 1\nqueue = 0")
    proxy = start_proxy(server, "--workers", 2, "--policies", tmp_path)
    first, second = log_in(proxy), log_in(proxy)
    first.run("SELECT 1")
    with frozen(proxy.pid):
        for _ in range(50):
            first.run("SELECT 1")
        first.run("BEGIN")
    assert proxy.metrics().total("pgdeadline_slots_in_use") == 1
    first.run("COMMIT")
    wait_until(lambda: proxy.metrics().total("pgdeadline_slots_in_use") == 0)

    def uses_a_loan(pid):
        return f" WRITE {pid} " in Path("/proc/locks").read_text()

    first.run("BEGIN")
    (owner,) = filter(uses_a_loan, proxy.workers())
    first.run("COMMIT")
    wait_until(lambda: not uses_a_loan(owner))
    with frozen(owner):
        second.run("SELECT 1")
        second.run("BEGIN")
    assert first.query("SELECT 1").sqlstates == ["53000"]


@pytest.mark.parametrize("commit", [query("COMMIT"), wire.extended("COMMIT") + wire.SYNC])
def test_a_killed_workers_commit_is_never_cancelled(start_proxy, servers, commit):
    upstream = servers.enter_context(FakeServer())
    proxy = start_proxy(f"postgresql://127.0.0.1:{upstream.port}", "--workers", 2)
    for pid, request in ((1, commit), (2, query(SLEEP))):
        client = servers.enter_context(wire.Client(proxy.host, proxy.port))
        client.send(wire.startup(user="postgres"))
        backend = upstream.accept()
        backend.welcome(pid)
        client.until()
        client.send(request)
        backend.until("QS")
    for pid in proxy.workers():
        os.kill(pid, signal.SIGKILL)
    assert [upstream.next_cancel()[0] for _ in range(3)] == [2, 2, 2]
    wait_until(lambda: proxy.log().count("a worker ended") == 2)
    wait_until(lambda: proxy.metrics().total("pgdeadline_cancels_sent_total") >= 3)
    assert proxy.metrics().total("pgdeadline_cancels_sent_total") == 3
