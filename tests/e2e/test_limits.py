"""Input past a limit is refused at once, and what has no limit streams."""

import struct
from pathlib import Path

import pytest

from pgdeadline.protocol.client_reader import MAX_TEXT
from pgdeadline.protocol.login import MAX_LOGIN_MESSAGE
from pgdeadline.protocol.prepared import MAX_NAMES
from pgdeadline.wire.startup import MAX_STARTUP
from tests.e2e.helpers import LIMITS, SLEEP, assert_timed_out, milliseconds, timeout
from tests.soak.memory import megabytes
from tests.support.proxy import Proxy
from tests.support.wire import (
    COPY_DONE,
    SYNC,
    Client,
    bind,
    close_statement,
    copy_data,
    execute,
    extended,
    parse,
    query,
    startup,
)

MB = 1 << 20
LARGE = 128 * MB
FLAT = 24  # MB that a proxy may gain while LARGE bytes go through
TAG = timeout("1min")
TAGS = pytest.mark.parametrize("tag", ["", TAG], ids=["untagged", "tagged"])
BOTH_PROTOCOLS = pytest.mark.parametrize(
    "flight", [query, lambda sql: extended(sql) + SYNC], ids=["simple", "extended"]
)


@pytest.fixture(scope="module")
def postgres(shared_postgres):
    """These limits are the proxy's own, so one version will do."""
    return shared_postgres("system")


@pytest.fixture(scope="module")
def proxy(postgres):
    with Proxy(postgres.url(sslmode="disable"), postgres=postgres) as proxy:
        yield proxy


@pytest.fixture
def growth(proxy):
    """Tells how far the proxy's memory has risen, at its highest, since the test began."""
    Path(f"/proc/{proxy.pid}/clear_refs").write_text("5")  # resets the high-water mark
    before = megabytes(proxy)
    return lambda: megabytes(proxy, peak=True) - before


def test_a_startup_packet_may_be_as_long_as_postgres_allows(proxy):
    def packet(size):
        padding = size - len(startup(user="trust_user", database="postgres", options=""))
        return startup(user="trust_user", database="postgres", options=" " * padding)

    with Client(proxy.host, proxy.port) as client:
        client.send(packet(MAX_STARTUP + 4))
        assert client.authenticate("trust_user", None).value("SELECT 1") == "1"
    with Client(proxy.host, proxy.port) as client:
        client.send(packet(MAX_STARTUP + 5)[:8])
        error = client.until_closed().error
        assert error["C"] == "08P01"
        assert str(MAX_STARTUP) in error["M"]


def test_a_long_message_before_login_is_refused_from_its_header(proxy):
    with Client(proxy.host, proxy.port) as client:
        client.ask(startup(user="password_user", database="postgres"), until="R")
        client.send(b"p" + struct.pack("!i", MAX_LOGIN_MESSAGE))
        error = client.until_closed().error
        assert error["C"] == "08P01"
        assert "limit" in error["M"]


def test_input_sent_ahead_of_a_login_is_not_hoarded(fake_proxy, fake_server):
    with Client(fake_proxy.host, fake_proxy.port) as client:
        client.send(startup(user="app"))
        backend = fake_server.accept()
        assert client.flood(query("x" * 60_000), LARGE) < LARGE // 2
        assert backend.is_silent(0)


@BOTH_PROTOCOLS
def test_a_statement_of_64_mb_keeps_the_budget_at_its_end(client, flight):
    sql = f"{LIMITS}, length($${'x' * 64 * MB}$$) {TAG}"
    ((budget, _, length),) = client.ask(flight(sql)).rows
    assert 0 < milliseconds(budget) <= 60_001
    assert int(length) == 64 * MB


@BOTH_PROTOCOLS
@pytest.mark.parametrize("in_block", [False, True], ids=["autocommit", "block"])
def test_a_statement_past_the_limit_is_refused_and_not_held(client, shop, growth, flight, in_block):
    if in_block:
        client.run("BEGIN; INSERT INTO items VALUES (10, 'ten')")
    data = memoryview(flight(f"INSERT INTO items VALUES (11, '{'x' * MAX_TEXT}') {TAG}"))
    error = client.ask(data[:1000], until="E").error
    assert error["C"] == "54000"
    assert f"{MAX_TEXT // MB} MB" in error["M"]
    rest = client.ask(data[1000:])
    assert (rest.kinds, rest.status) == ("Z", "E" if in_block else "I")
    if in_block:
        assert client.query("COMMIT").commands == ["ROLLBACK"]
    assert client.value(TAG + "SELECT 1") == "1"
    assert shop.added() == []
    assert growth() < FLAT


def test_past_the_limit_on_prepared_statements_the_earlier_ones_keep_their_budgets(client):
    sleeper = timeout("300ms") + SLEEP
    assert client.ask(parse(sleeper, "first") + SYNC).kinds == "1Z"
    others = b"".join(parse("", f"s{n}") for n in range(MAX_NAMES - 1))
    assert not client.ask(others + SYNC).errors

    for one_more in (parse("SELECT 1", "more") + SYNC, query("PREPARE more AS SELECT 1")):
        error = client.ask(one_more).error
        assert error["C"] == "54000"
        assert str(MAX_NAMES) in error["M"]
    assert client.extended("SELECT 1").value == "1"
    assert_timed_out(client.ask(bind(statement="first") + execute() + SYNC))
    room = close_statement("s0") + close_statement("")  # the unnamed one counts too
    assert client.ask(room + parse("SELECT 1", "more") + SYNC).kinds == "331Z"


def test_texts_that_are_prepared_and_closed_leave_nothing_behind(client, proxy):
    def text(n):
        # Only some have a budget, because a timed Parse costs a round trip.
        budget = "" if n % 10 else f",timeout='{60_000 + n}ms'"
        return f"/*route='r{n}'{budget}*/ SELECT {n}"

    def prepare_and_close(numbers):
        flight = b"".join(parse(text(n), f"s{n}") + close_statement(f"s{n}") for n in numbers)
        assert client.ask(flight + SYNC).kinds == "13" * len(numbers) + "Z"

    for first in range(0, 100_000, 1000):
        prepare_and_close(range(first, first + 1000))
        if first == 10_000:
            warm = megabytes(proxy)
    assert megabytes(proxy) - warm < 4


@TAGS
def test_a_large_row_streams(client, growth, tag):
    client.send(query(f"{tag}SELECT repeat(repeat('x', {MB}), {LARGE // MB})"))
    (row,) = client.until().of("D")
    assert row.body.count(b"x") == LARGE
    assert growth() < FLAT


@TAGS
def test_a_large_parameter_streams(client, growth, tag):
    assert client.extended(f"{tag}SELECT octet_length($1::text)", b"x" * LARGE).value == str(LARGE)
    assert growth() < FLAT


@TAGS
def test_one_large_message_of_copy_data_streams(client, growth, tag):
    client.run("CREATE TEMP TABLE lines (line text)")
    client.ask(query(f"{tag}COPY lines FROM STDIN WHERE line LIKE 'last'"), until="G")
    data = (b"x" * (MB - 1) + b"\n") * (LARGE // MB) + b"last\n"
    assert client.ask(copy_data(data) + COPY_DONE).commands == ["COPY 1"]
    assert growth() < FLAT
