"""Messages that take a while to upload get their own budget, and no other."""

import time

import pytest

from tests.e2e.helpers import LIMITS, deadline_in, milliseconds, timeout
from tests.support.wire import FLUSH, SYNC, bind, execute, extended, parse, query

BIG = "x" * (3 << 20)
LENGTH = "SELECT length($1::text)"


@pytest.mark.parametrize("pause", [0, 0.1])
def test_a_streamed_bind_does_not_inherit_the_last_transactions_deadline(client, pause):
    client.run(deadline_in(0.3) + "SELECT 1")
    time.sleep(0.4)
    client.send(parse(deadline_in(60) + LENGTH) + bind(BIG))
    time.sleep(pause)
    assert client.ask(execute() + SYNC).value == str(len(BIG))


def test_a_streamed_bind_gets_its_limit_with_its_execute(client):
    replies = client.extended(f"{timeout('20s')}{LIMITS}, length($1::text)", BIG)
    assert 0 < milliseconds(replies.rows[0][0]) <= 20_001


def test_a_slow_upload_is_not_timed(client):
    flight = extended(timeout("200ms") + LENGTH, BIG) + SYNC
    for at in range(0, len(flight), 1 << 19):
        client.send(flight[at : at + (1 << 19)])
        time.sleep(0.25)
    assert client.until().value == str(len(BIG))


def test_a_cursor_on_a_streamed_bind_is_not_timed_while_its_client_thinks(client):
    sql = f"{timeout('400ms')}{LENGTH} FROM generate_series(1, 9)"
    client.ask(parse(sql) + bind(BIG) + execute(rows=1) + FLUSH, "s")
    for _ in range(2):
        time.sleep(0.25)
        assert client.ask(execute(rows=1) + FLUSH, "sE").kinds == "Ds"
    assert client.ask(SYNC).kinds == "Z"


def test_a_streamed_bind_may_follow_a_change_of_encoding(client):
    flight = query("SET client_encoding = 'SJIS'") + extended(timeout("9s") + LENGTH, BIG) + SYNC
    assert client.ask(flight, count=2).value == str(len(BIG))


def test_a_long_query_is_not_idle_in_a_transaction_while_the_server_reads_it(proxied):
    client, size = proxied(idle_in_transaction_session_timeout="20ms"), 60 << 20
    assert client.value(f"{timeout('60s')}SELECT length('{'x' * size}')") == str(size)
