"""A server that is receiving an upload or rolling back is not given up on."""

import time

import pytest

from tests.e2e.helpers import assert_timed_out, deadline_in, timeout
from tests.faults.helpers import frozen
from tests.support.link import Link, SlowLink
from tests.support.postgres import VERSIONS, Postgres
from tests.support.proxy import Proxy
from tests.support.wait import wait_until
from tests.support.wire import SYNC, extended, query

RATE = 2 << 20
BIG = "x" * (3 * RATE)
LENGTH = "SELECT length($1::text)"
MAKE_TABLES = """DO $$ BEGIN FOR n IN 1..20000 LOOP
    EXECUTE format('CREATE TABLE t%s (n int)', n); END LOOP; END $$"""


@pytest.fixture(params=["disable", "require"], ids=["plain", "TLS"])
def uploader(request, server, servers, log_in, tmp_path):
    """A client whose proxy reaches the server at 2 MB a second."""
    (tmp_path / "default.toml").write_text('[budget]\ndefault = "1s"')
    link = servers.enter_context(SlowLink(server, upload=RATE))
    flags = ("--policies", tmp_path, "--give-up-after", "700ms")
    proxy = Proxy(link.url(sslmode=request.param), *flags, postgres=server)
    return log_in(servers.enter_context(proxy))


@pytest.fixture(scope="module")
def many_locks():
    with Postgres(VERSIONS[0], {"max_locks_per_transaction": 1024}) as postgres:
        yield postgres


def test_a_bind_on_a_slow_link_is_not_timed(uploader):
    assert uploader.extended(LENGTH, BIG).value == str(len(BIG))


def test_a_deadline_that_passes_as_a_bind_crosses_a_slow_link(uploader):
    assert_timed_out(uploader.extended(deadline_in(0.3) + LENGTH, BIG))
    assert uploader.value("SELECT 1") == "1"


def test_a_large_query_on_a_slow_link(uploader):
    assert_timed_out(uploader.query(f"SELECT pg_sleep(30), length('{BIG}')"))
    assert uploader.value("SELECT 1") == "1"


def test_a_deadline_that_passes_as_a_slow_client_uploads(server, start_proxy, log_in):
    client = log_in(start_proxy(server))
    flight = extended(deadline_in(0.5) + LENGTH, BIG) + SYNC
    for at in range(0, len(flight), RATE // 8):
        client.send(flight[at : at + RATE // 8])
        time.sleep(1 / 8)
    assert_timed_out(client.until())
    assert client.value("SELECT 1") == "1"


def test_a_timeout_whose_rollback_is_long(many_locks, start_proxy, log_in):
    client = log_in(start_proxy(many_locks, "--give-up-after", "200ms"))
    client.send(query("BEGIN") + query(MAKE_TABLES))
    assert not client.until(count=2, timeout=90).errors
    assert_timed_out(client.query(timeout("50ms") + "SELECT pg_sleep(30)"), "E")
    assert client.query("ROLLBACK").status == "I"


def test_an_idle_rollback_that_is_long(many_locks, start_proxy, log_in, tmp_path):
    (tmp_path / "default.toml").write_text('[budget]\nidle_in_transaction = "500ms"')
    proxy = start_proxy(many_locks, "--give-up-after", "200ms", "--policies", tmp_path)
    client = log_in(proxy)
    client.send(query("BEGIN") + query(MAKE_TABLES))
    assert not client.until(count=2, timeout=90).errors
    wait_until(lambda: proxy.metrics().total("pgdeadline_transactions_rolled_back_total"))
    assert_timed_out(client.query("SELECT 1"), "E")
    assert client.query("ROLLBACK").status == "I"
    assert client.value("SELECT to_regclass('t1') IS NULL") == "t"


def test_an_answer_that_a_stalled_proxy_has_yet_to_read(server, servers, start_proxy, log_in):
    link = servers.enter_context(Link(server, lose=1000))
    proxy = start_proxy(link, "--give-up-after", "1s")
    client = log_in(proxy)
    client.send(query(timeout("50ms") + "DO $$ BEGIN PERFORM pg_sleep(0.8); END $$"))
    wait_until(lambda: len(link.cancels) > 1)
    with frozen(proxy.pid):
        time.sleep(1.5)
    assert client.until().commands == ["DO"]
