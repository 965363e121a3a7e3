import random
from dataclasses import astuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgdeadline.sql.reader import dialect, read_in_full
from pgdeadline.sql.statement import Tags
from pgdeadline.sql.usual_tags import usual_tags
from tests.support.reading import read_statement

UTF8 = dialect("UTF8", True)
NEW_YEAR = 1767225600


def tags_of(sql, how=UTF8):
    text = sql.encode() if isinstance(sql, str) else sql
    statement = read_statement(text, how)
    assert statement == read_in_full(text, how)
    return statement.tags


@pytest.mark.parametrize(
    "sql",
    [
        "/*timeout='1s'*/ SELECT 1",
        "SELECT /* timeout=1s */ 1",
        "SELECT 1 /*timeout:1s*/;",
        "SELECT 1; /*TimeOut = '1000MS'*/\r\n",
        "SELECT 1 /* timeout: 1 s */",
        'SELECT 1 /*timeout="1s"*/',
        "SELECT 1 /** timeout=1s, **/",
        "SELECT 1 /*timeout='1+s'*/",
        "SELECT 1 /*timeout='1%%20s'*/",
        "SELECT 1 /*a=1 timeout=1s\n\tb='x y'*/",
        "SELECT 1 /*route= timeout=1s*/",
        "SELECT 1 /*a='it\\'s, timeout=5ms',timeout='1s'*/",
        "/*+ SeqScan(t) */ /*timeout=1s*/ SELECT 1 /* prose */",
        "/* job 12 of the report /*timeout='1s'*/ goes on */ SELECT 1",
        "/* a='b' /* prose */ timeout=1s */ SELECT 1",
        "/*" * 100 + "timeout=1s" + "*/" * 100 + "SELECT 1",
        "/*timeout=5s,timeout=1s*/ SELECT 1 /*timeout=2s*/",
        "DECLARE c CURSOR FOR /*timeout=1s*/ SELECT 1",
        "SELECT a$b$, $1, '\\' /*timeout=1s*/",
        "SELECT 1 +/*timeout=1s*/ 2",
        "-- it's\r/*timeout=1s*/",
        "/*timeout=1s*/",
    ],
)
def test_spellings_and_places(sql):
    assert tags_of(sql) == Tags(timeout=1)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT '/*timeout=1s*/'",
        'SELECT 1 AS "/*timeout=1s*/"',
        "SELECT $a$ $$ /*timeout=1s*/ $a$",
        "SELECT E'\\' /*timeout=1s*/'",
        "SELECT E'a' -- goes on\n '\\' /*timeout=1s*/'",
        "SELECT 1 -- /*timeout=1s*/",
        "SELECT 1 -- timeout=1s",
        "SELECT 1 /* the old timeout: 5ms was too low */",
        "SELECT 1 /* timeout: 5ms was too low */",
        "SELECT 1 /* note: timeout=5ms */",
        "SELECT 1 /*db_driver='psycopg2',my_timeout=1s*/",
        "SELECT 1 /*timeout=1s",
        "SELECT 1 /* " + "long prose: " * 1000 + "*/",
    ],
)
def test_what_is_not_a_tag(sql):
    assert tags_of(sql) is None


@pytest.mark.parametrize(
    ("comment", "tags"),
    [
        ("controller:orders,action:show", Tags(route="orders#show")),
        ("application:My Shop,controller:a/b,action:c,line:x.rb:1:in 'f'", Tags(route="a/b#c")),
        ("action='a',controller='c',route='r'", Tags(route="r")),
        ("route='%%5Epolls/%%24',db.port=5432", Tags(route="^polls/$")),
        ("route='GET+%2Fcaf%C3%A9%2B'", Tags(route="GET /café+")),
        ("route='it\\'s',tenant='o''k'", Tags(route="it's", tenant="o'k")),
        ("route=first route=second", Tags(route="first")),
        ("request_id=a+b=,traceparent='00-a-01'", Tags(request_id="a+b=", traceparent="00-a-01")),
        ("route='a%00%0A%1B%ED'", Tags(route="a" + "\ufffd" * 4)),
        (f"route={'x' * 900}", Tags(route="x" * 200)),
        ("timeout='0ms',lock_timeout=-1s", Tags(timeout=0, lock_timeout=-1)),
        ("timeout=-5ms,lock_timeout=0s", Tags(timeout=-0.005, lock_timeout=0)),
        (f"deadline={NEW_YEAR + 5},deadline={NEW_YEAR}000", Tags(deadline=NEW_YEAR)),
    ],
)
def test_values(comment, tags):
    assert tags_of(f"SELECT 1 /*{comment}*/") == tags


@pytest.mark.parametrize(
    "value",
    [
        "1767225600.5",
        "'1767225600500'",
        "1767225600500000.0",
        "1767225600500000000",
        "1.7672256005e+12",
        "2026-01-01T00:00:00.5Z",
        "'2026-01-01t00:00:00.500000000z'",
        "'2026-01-01T02:00:00.5+02:00'",
        "'2026-01-01T02%3A00%3A00.5%2B02%3A00'",
        "'2025-12-31+19%3A00%3A00.5-05%3A00'",
        "2026-01-01 00:00:00.5+00",
    ],
)
def test_deadlines(value):
    assert tags_of(f"/*deadline={value}*/ SELECT 1") == Tags(deadline=NEW_YEAR + 0.5)


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("timeout", "30", "bare number"),
        ("timeout", "", "not a duration"),
        ("lock_timeout", "off", "not a duration"),
        ("deadline", "Friday", "not a time"),
        ("deadline", "nan", "not a time"),
        ("deadline", "86400.5", "before 2001"),
        ("deadline", "500000000000", "before 2001"),
        ("deadline", "0001-01-01T00:00:00+05:00", "before 2001"),
        ("deadline", "9" * 25, "too large"),
        ("deadline", "2026-01-01T00:00:00", "no UTC offset"),
        ("deadline", "2026-02-30T00:00:00Z", "not a valid date"),
    ],
)
def test_a_bad_value_is_dropped_alone(key, value, cause):
    tags = tags_of(f"SELECT 1 /*{key}='{value}',route='r'*/")
    assert tags == Tags(route="r", problem=tags.problem)
    assert key in tags.problem
    assert cause in tags.problem


def test_an_overlong_comment_of_pairs_is_reported():
    tags = tags_of(f"/*timeout=1s,x='{'y' * 9000}'*/ /*route=r*/ SELECT 1")
    assert tags == Tags(route="r", problem=tags.problem)
    assert "8192 bytes" in tags.problem


@pytest.mark.parametrize(
    ("sql", "on_begin"),
    [
        ("{} BEGIN", True),
        ("START TRANSACTION READ ONLY; {}", True),
        ("BEGIN {}; SELECT 1", True),
        ("{}; BEGIN", True),
        ("SELECT 1; BEGIN; {}", True),
        ("BEGIN; {} SELECT 1", False),
        ("BEGIN; SELECT 1; {}", False),
        ("{} SELECT 1; BEGIN", False),
    ],
)
def test_timeouts_on_begin_are_the_transactions(sql, on_begin):
    assert tags_of(sql.format("/*timeout=2s,lock_timeout=1s*/")) == (
        Tags(transaction_timeout=2, transaction_lock_timeout=1)
        if on_begin
        else Tags(timeout=2, lock_timeout=1)
    )


@pytest.mark.parametrize(
    ("encoding", "codec", "route"),
    [
        ("LATIN1", "latin1", "café"),
        ("WIN1251", "cp1251", "заказ"),
        ("SJIS", "cp932", "表"),
        ("SHIFT_JIS_2004", "shift_jis_2004", "表"),
        ("BIG5", "big5", "功"),
    ],
)
def test_values_are_in_the_clients_encoding(encoding, codec, route):
    text = b"SELECT 1 /*route='%b',tenant='a\\'b'*/" % route.encode(codec)
    assert tags_of(text, dialect(encoding, True)) == Tags(route=route, tenant="a'b")


@settings(derandomize=True, deadline=None, max_examples=300)
@given(
    st.sampled_from([b"route", b"timeout", b"deadline", b"request_id"]),
    st.binary(min_size=1, max_size=300),
    st.sampled_from(["UTF8", "SJIS", "LATIN1", "GB18030", "EUC_TW"]),
)
def test_strings_are_always_printable(key, value, encoding):
    value = value.translate(None, b"'\\*")
    tags = tags_of(b"/*%b='x%b'*/" % (key, value), dialect(encoding, True))
    for field in astuple(tags or Tags()):
        assert not isinstance(field, str) or field.isprintable()


def test_the_quick_reader_of_our_own_comments_agrees_with_the_full_one():
    rng, quick = random.Random(1), 0
    keys = [*[b"deadline", b"route", b"request_id", b"traceparent", b"tenant"] * 5, b"Route", b"x"]
    values = [b"1767225600123", b"1767225600123456789", b"/a b", b"9f-1"] * 6
    values += [b"", b" a", b"a ", b"17", b"9" * 19, b"0" * 9 + b"1767225600123", b"a" * 201]
    values += [bytes([0x61, n, 0x62]) for n in (*b"%'+\\~*,=\"\n", 0x7F, 0x95)]
    for _ in range(5000):
        count, joint = rng.randint(1, 3), rng.choice([b",", b",", b",", b", ", b""])
        pairs = [b"%b='%b'" % (rng.choice(keys), rng.choice(values)) for _ in range(count)]
        comment = joint.join(pairs) + rng.choice([b""] * 9 + [b","])
        if (tags := usual_tags(comment)) is not None:
            quick += 1
            how = dialect(rng.choice(["UTF8", "SJIS", "SHIFT_JIS_2004"]), True)
            assert tags == read_in_full(b"/*%b*/ SELECT 1" % comment, how).tags, comment
    assert quick > 500
