"""The search for a function that saves a limit, on a fake clock."""

from itertools import pairwise

import pytest

from tests.session.model import TIMER
from tests.session.rig import Rig
from tests.support.wire import FLUSH, SYNC, bind, execute, parse

WRITE = "/*timeout='100ms'*/ INSERT INTO t SELECT work(1, 1)"
NEW = WRITE.replace(" t ", " t{} ")


def rig_with(pages, **options):
    rig = Rig(pid=7, **options)  # a pooler that numbers its clients
    rig.server.pages = pages
    rig.wait(1)
    return rig


def has_limit(rig, sql=WRITE):
    assert not rig.query(sql).errors
    return [work for work in rig.server.history if work.id][-1].limits[TIMER] > 0


def pages_read(rig):
    return [page for _, page in rig.server.searches]


@pytest.mark.parametrize("saver", [None, "patient"])
def test_a_statement_waits_for_one_page_and_has_no_limit_until_the_last(saver):
    rig = rig_with([None, None, saver])
    assert [has_limit(rig) for _ in range(5)] == [False] * 2 + [saver is None] * 3
    assert pages_read(rig) == [0, 1, 2]


def test_a_new_query_has_the_newest_functions_read():
    rig = rig_with([None, None])
    assert [has_limit(rig) for _ in range(2)] == [False, True]
    rig.server.pages[1] = "patient"
    rig.wait(0.2)
    assert has_limit(rig) and not has_limit(rig, NEW.format(1))
    assert pages_read(rig) == [0, 1, 1]


def test_new_queries_neither_speed_up_a_later_round_nor_keep_it_from_a_replaced_function():
    rig = rig_with([None] * 4)
    assert [has_limit(rig) for _ in range(4)][-1]
    rig.server.pages[1], rig.server.searches = "patient", []
    for number in range(220):
        assert has_limit(rig, NEW.format(number)) or rig.now > 11
        rig.wait(0.045)
    assert not has_limit(rig)
    assert all(b - a > 0.1 for (a, _), (b, _) in pairwise(rig.server.searches))


def test_a_function_that_is_dropped_does_not_hide_a_later_one():
    rig = rig_with(["patient", None, "calm"])
    assert not has_limit(rig)
    rig.server.pages[0] = None
    rig.wait(11)
    assert not any(has_limit(rig) for _ in range(5))
    assert pages_read(rig) == [0, 0, 1, 2]


@pytest.mark.parametrize("own", [0, 50])
def test_a_search_that_is_too_slow_does_not_fail_every_statement(own):
    rig = rig_with([None], own=own)
    rig.server.search_time = 0.2
    assert rig.query(WRITE).sqlstates == ["57014"]
    for _ in range(5):
        rig.wait(1)
        assert has_limit(rig)


def test_a_search_that_is_no_longer_allowed_fails_one_transaction():
    rig = rig_with([None])
    assert has_limit(rig)
    rig.server.pages = None
    for _ in range(3):
        rig.wait(11)
        for sql in ("BEGIN", WRITE, "COMMIT"):
            rig.query(sql)
    assert rig.replies.sqlstates == ["42501"]


def test_a_search_does_not_wait_for_a_flush_that_may_be_ignored():
    rig = rig_with([None], pooled=True, ignores_flush=True)
    assert has_limit(rig)
    rig.wait(11)
    rig.ask(parse(WRITE, "a") + SYNC)
    rig.ask(parse(WRITE, "b") + FLUSH, until="1")  # which the pooler answers from its cache
    assert rig.ask(bind(statement="b") + execute() + SYNC).kinds == "2CZ"


def test_nothing_is_searched_for_a_route_that_sets_no_limits():
    rig = rig_with(["patient"], routes={"plain": {"set_local": False}})
    assert not has_limit(rig)
    rig.wait(11)
    assert not has_limit(rig, "/*route='plain'," + WRITE[2:])
    assert pages_read(rig) == [0]
