"""One total bounds the large statements that a process holds, and it gives the memory back."""

import re
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.e2e.helpers import timeout
from tests.support.wait import wait_until
from tests.support.wire import SYNC, extended, query

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
MB = 1 << 20
SIDECAR = Path(__file__).parents[2] / "configs/kubernetes/sidecar.yaml"


def resident(proxy, field="VmRSS"):
    return (
        int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{proxy.pid}/status").read_text())[1]) << 10
    )


def padded(size):
    return b"SELECT 7 /*" + b"x" * size + b"*/"


def announce(client, size):
    """Sends the start of a large Query, and returns the rest."""
    data = memoryview(query(padded(size)))
    client.send(data[:1000])
    assert client.is_silent(0.1)
    return data[1000:]


@pytest.fixture
def own_proxy(start_proxy, postgres):
    return lambda *flags: start_proxy(postgres.url(sslmode="disable"), *flags)


def test_idle_sessions_give_the_memory_back(own_proxy, proxied):
    proxy = own_proxy()
    clients, before = [proxied(proxy) for _ in range(10)], resident(proxy)
    sql = timeout("1min").encode() + padded(50 * MB)
    for n, client in enumerate(clients):
        assert client.ask(query(sql) if n % 2 else extended(sql) + SYNC).value == "7"
    wait_until(lambda: resident(proxy) - before < 10 * MB, 5)


def test_four_large_statements_fit_the_shipped_limit(own_proxy, proxied):
    proxy, data = own_proxy(), query(padded(100 * MB))
    cap = int(re.search(r"limits: \{ memory: (\d+)Mi", SIDECAR.read_text())[1]) * MB
    clients, before = [proxied(proxy) for _ in range(4)], resident(proxy)
    resource.prlimit(proxy.pid, resource.RLIMIT_DATA, (cap, cap))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda client: client.ask(data).value, clients)) == ["7"] * 4
    assert resident(proxy, "VmHWM") - before < 256 * MB


def test_a_stalled_upload_gives_way_and_small_requests_do_not_wait(own_proxy, proxied):
    proxy = own_proxy("--text-memory", "128MB")
    stalled, waiter, small = [proxied(proxy) for _ in range(3)]
    rest = announce(stalled, 127 * MB)
    rest_of_waiter = announce(waiter, 2 * MB)
    assert small.value(padded(MB // 2)) == "7"
    assert waiter.ask(rest_of_waiter).value == "7"
    assert stalled.ask(rest).sqlstates == ["53000"]
    assert stalled.value("SELECT 1") == "1"


def test_a_close_is_noticed_with_room_and_without(own_proxy, proxied, shop):
    proxy = own_proxy("--text-memory", "128MB")
    holder, waiter, last = [proxied(proxy) for _ in range(3)]
    announce(holder, 127 * MB)
    announce(waiter, 127 * MB)
    for client in (waiter, holder):
        client.close()
        shop.wait_for_exit(client.pid)
    assert last.value(padded(2 * MB)) == "7"


def test_a_large_error_is_held_once_and_passes_whole(own_proxy, proxied):
    proxy = own_proxy()
    client, before = proxied(proxy), resident(proxy)
    assert client.query(f"SELECT repeat('x', {40 * MB})::int").error["M"].count("x") >= 40 * MB
    assert resident(proxy, "VmHWM") - before < 60 * MB
    wait_until(lambda: resident(proxy) - before < 10 * MB, 5)


def test_what_is_drained_for_slow_clients_has_a_total(own_proxy, proxied):
    proxy = own_proxy()
    clients, before = [proxied(proxy) for _ in range(8)], resident(proxy)
    for client in clients:
        client.send(query(f"{timeout('2s')}SELECT repeat('x', {30 * MB}), generate_series(1, 9)"))
    wait_until(lambda: proxy.metrics().total("pgdeadline_statements_total") == 8, 20)
    assert resident(proxy, "VmHWM") - before < 100 * MB
