import re

import psycopg.sql
import psycopg2.sql
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pgdeadline.app import deadline_at, tag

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
