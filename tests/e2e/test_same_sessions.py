"""Encodings, large and fragmented messages, and the protocol's rarer parts are unchanged."""

import time

import pytest

from tests.support.wire import (
    COPY_DONE,
    SYNC,
    V3_2,
    copy_data,
    extended,
    function_call,
    query,
)

EXPIRED = "/*timeout='0ms'*/"
INT4PL, INT4DIV = 177, 154  # fixed OIDs of built-in functions
MEGABYTES = "0123456789abcdef" * 200_000


def test_function_calls_are_relayed(same_anywhere):
    @same_anywhere
    def _(client, tag):
        client.extended(tag("SELECT 1"))
        assert client.ask(function_call(INT4PL, "2", "3")).of("V")[0].body.endswith(b"5")
        flight = query(tag("SELECT 1")) + function_call(INT4PL, "2", "3") + query(tag("SELECT 2"))
        client.ask(flight, count=3)
        client.ask(extended(tag("DELETE FROM items")) + function_call(INT4PL, "2", "3"))
        client.look_from_outside()
        client.ask(function_call(INT4DIV, "1", "0"))
        client.ask(function_call(0))


def test_notifications_arrive_during_and_between_statements(same, observer):
    @same
    def _(client, tag):
        client.run(tag("LISTEN news"))
        client.extended(tag("SELECT pg_notify('news', 'own')"))
        client.query(tag("SELECT pg_notify('news', 'own again')"))
        observer.run("NOTIFY news, 'while idle'")
        assert client.read().body.endswith(b"while idle\0")
        client.run(tag("BEGIN"))
        client.run(tag("NOTIFY news, 'at commit'"))
        client.extended(tag("COMMIT"))


def test_multi_megabyte_parameters_rows_and_sql(same):
    @same
    def _(client, tag):
        assert client.extended(tag("SELECT $1::text"), MEGABYTES).value == MEGABYTES
        client.query(tag(f"INSERT INTO items VALUES (10, '{MEGABYTES}')"))
        client.run(tag("BEGIN"))
        client.extended(tag(f"SELECT length($x${MEGABYTES}$x$)"))
        client.run(tag("COMMIT"))
        client.query(tag(f"SELECT '{MEGABYTES}', nope"))


def test_multi_megabyte_errors_and_notices(same):
    @same
    def _(client, tag):
        client.run("SET log_min_messages = fatal")
        client.query(tag("SELECT noisy(repeat('n', 2000000))"))
        client.query(tag("SELECT 'é', '" + "x" * 2_000_000 + "'::int"))
        client.run("RESET log_min_messages")
        client.query(tag("SELECT 1 / 0"))


def test_many_small_rows(same):
    @same
    def _(client, tag):
        assert len(client.extended(tag("SELECT generate_series(1, 10000)"))) == 10005


def test_text_that_only_looks_like_a_tag_is_left_alone(same):
    @same
    def _(client, tag):
        for sql in [
            f"SELECT 'it''s {EXPIRED.replace(chr(39), '')}'",
            "SELECT E'\\' /*timeout=0ms*/'",
            "SELECT E'a'\n'\\' /*timeout=0ms*/'",
            f"SELECT $a$ $$ {EXPIRED} $a$",
            'SELECT 1 AS "/*timeout=0ms*/"',
            f"SELECT 1 -- {EXPIRED}\n",
            "SELECT 1 /* the old timeout: 0ms was too low */",
            "SELECT 1 /*statement_timeout='0ms',action='show'*/",
        ]:
            assert len(client.query(tag(sql)).rows) == 1
            assert len(client.extended(tag(sql)).rows) == 1


@pytest.mark.parametrize("at_login", [True, False], ids=["at-login", "by-set"])
def test_a_backslash_byte_inside_an_sjis_character_escapes_nothing(same, at_login):
    def conversation(client, tag):
        if not at_login:
            client.run(tag("SET client_encoding = 'SJIS'"))
        # The second byte of 表 is 0x5C.
        rows = client.query(tag("SELECT E'表', '/*timeout=0ms*/'".encode("sjis"))).rows
        assert rows[0][1] == "/*timeout=0ms*/"
        client.query(tag("SELECT '表示ソ', nope".encode("sjis")))
        client.query(tag("SELECT 表".encode("sjis")))

    same(conversation, **({"client_encoding": "SJIS"} if at_login else {}))


def test_backslashes_escape_when_standard_conforming_strings_is_off(same):
    @same
    def _(client, tag):
        escaped = query(tag("SELECT 'a\\' /*timeout=0ms*/'"))
        # The second is sent before the server has reported the change.
        replies = client.ask(query("SET standard_conforming_strings = off") + escaped, count=2)
        assert replies.value == "a' /*timeout=0ms*/"
        assert "P" in client.ask(escaped).notices[0]  # a warning with a position
        client.run(tag("RESET standard_conforming_strings"))
        assert client.query(tag("SELECT 'a\\', '/*timeout=0ms*/'")).errors == []


def test_a_replication_connection_runs_sql_and_its_own_commands(same):
    def conversation(client, tag):
        assert client.value(tag("SELECT count(*) FROM items")) == "3"
        client.query(tag("INSERT INTO items VALUES (10, 'ten')"))
        client.query(tag("SELECT nope"))
        client.query("SHOW wal_level")
        client.query("READ_REPLICATION_SLOT missing")
        for sql in ["BEGIN", "DELETE FROM items WHERE id = 1", "SELECT 1", "COMMIT"]:
            client.run(tag(sql))
        assert client.extended(tag("SELECT 1")).sqlstates == ["08P01"]

    same(conversation, replication="database")


def test_a_newer_protocol_and_unknown_options_are_negotiated_by_the_server(same):
    def conversation(client, tag):
        assert client.greeting[0].kind == "v"
        client.extended(tag("SELECT 1"))

    same(conversation, version=V3_2, **{"_pq_.unheard_of": "on"})


@pytest.mark.parametrize("chunk", [1, 7])
def test_messages_may_be_split_at_any_byte(same, chunk):
    @same
    def _(client, tag):
        client.chunk = chunk
        flight = extended(tag("SELECT $1::text"), "é") + SYNC + query(tag("SELECT 'é', nope"))
        flight += query(tag("COPY items FROM STDIN")) + copy_data("10\tten\n") + COPY_DONE
        client.ask(flight + function_call(INT4PL, "2", "3"), count=4)


def test_a_fatal_error_is_relayed_before_the_close(direct, proxied, tag):
    def last_words(client):
        client.send(query(tag("SELECT pg_terminate_backend(pg_backend_pid()), pg_sleep(5)")))
        return client.until_closed()

    expected = last_words(direct())
    assert expected.sqlstates == ["57P01"]
    assert last_words(proxied()) == expected


def test_a_client_may_pause_inside_a_batch(same):
    @same
    def _(client, tag):
        flight = extended(tag("INSERT INTO items VALUES (10, 'ten')"))
        for part in [flight[:-10], flight[-10:]]:  # an Execute is 10 bytes
            client.send(part)
            time.sleep(0.02)
        client.ask(SYNC)
