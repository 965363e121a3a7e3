import re

import psycopg.sql
import psycopg2.sql
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from opentelemetry.sdk.trace import TracerProvider

from pgdeadline.app import deadline_at, no_deadline, tag
from pgdeadline.app.headers import Request

T = 2_000_000_000
COMMENT = "/*deadline='2000000000000'*/ "


def tagged(route):
    with deadline_at(T, route=route):
        return tag("")


def test_each_kind_of_sql():
    with deadline_at(T):
        assert tag("x") == COMMENT + "x"
        assert tag(b"\xff") == COMMENT.encode() + b"\xff"
        assert tag(psycopg.sql.Identifier("x")).as_string() == COMMENT + '"x"'
        assert tag(psycopg2.sql.SQL("x")).as_string(None) == COMMENT + "x"
        with pytest.raises(TypeError, match="not int"):
            tag(1)


def test_names_are_inherited_and_a_route_is_asked_for_late():
    routed = {}
    with (
        deadline_at(T, route="outer", request_id="r1", traceparent="00-ab"),
        deadline_at(T, route=lambda: routed.get("route")),
    ):
        assert "route='outer',request_id='r1',traceparent='00-ab'" in tag("")
        routed["route"] = "/orders/{id}"
        assert "route='/orders/{id}'" in tag("")
    assert "route='orders/<int=pk>/'" in tagged("orders/<int:pk>/")


@settings(derandomize=True, deadline=None, database=None)
@given(st.text(min_size=1), st.text(min_size=1))
@example("*/ DROP TABLE t; /* -- %s ? :id $1 '\"\\\0\ud800", "x")
@example("a:b", "a=b")
@example("%", "~25")
@example("x" * 300 + "a", "x" * 300 + "b")
def test_any_route_is_harmless_and_distinct(one, other):
    value = re.fullmatch(r"/\*deadline='\d+',route='(.{1,200})'\*/ ", tagged(one))[1]
    assert value.isascii() and value.isprintable()
    assert not re.search(r"""[%?:'"\\*$;+]|--""", value)
    assert (tagged(one) == tagged(other)) == (one == other)


@pytest.mark.parametrize(
    "marked",
    [
        "/*+ SeqScan(t) */@ SELECT 1",
        "\r\n\t/*+\r\n Rows(a b *10) Set(x 'é/2') **/@SELECT 1 /* other */",
        "EXPLAIN (ANALYZE, COSTS off) /*+ SeqScan(t) */@ SELECT 1",
        "select /*+SeqScan(t)*/@ 1",
        "/*NO LOAD BALANCE*/@ SELECT 1",
        "/*no load balance*/@ SELECT 1",
        "@SELECT '/*+ data */'",
        "@SELECT $$ /*+ data */ $$",
        "@-- /*+ prose */\nSELECT 1",
        "@/* prose */ SELECT 1",
        "@/*+ nested /* comment */ */ SELECT 1",
        "@/*+ never closed",
    ],
)
def test_tags_go_behind_a_comment_that_must_be_first(marked):
    sql, expected = marked.replace("@", ""), marked.replace("@", COMMENT)
    with deadline_at(T):
        assert tag(sql) == expected
        assert tag(sql.encode()) == expected.encode()
        for module in (psycopg.sql, psycopg2.sql):
            assert tag(module.SQL(sql[:3]) + module.SQL(sql[3:])).as_string(None) == expected


def test_a_hint_may_be_composed_of_names():
    query = psycopg.sql.SQL("/*+ SeqScan({}) */ SELECT 1").format(psycopg.sql.Identifier("t"))
    with deadline_at(T):
        assert tag(query).as_string() == f'/*+ SeqScan("t") */{COMMENT} SELECT 1'


def test_the_active_span_beats_the_header_but_not_an_argument():
    header = f"00-{'a' * 32}-{'b' * 16}-01"
    with Request(T, None, header).block(None):
        assert header in tag("")
        with TracerProvider().get_tracer("t").start_as_current_span("s") as span:
            ids = span.get_span_context()
            assert f"traceparent='00-{ids.trace_id:032x}-{ids.span_id:016x}-0" in tag("")
            with deadline_at(T, traceparent="mine"):
                assert "traceparent='mine'" in tag("")
            with no_deadline():
                assert tag("") == ""
