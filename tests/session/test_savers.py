"""The search for a function that saves a limit, on a fake clock."""

from itertools import cycle, pairwise

import pytest

from pgdeadline.protocol.login import Login, Startup
from pgdeadline.protocol.request import Request, RequestType
from pgdeadline.protocol.server_state import ServerState
from pgdeadline.session.context import Backend, UpstreamTraits
from pgdeadline.session.job import Job
from pgdeadline.session.mender import Mender
from pgdeadline.session.placement import Placement
from pgdeadline.session.pooled_leaks import MAX_LEAKED
from pgdeadline.sql.statement import Kind, SetLocal, Statement
from tests.session.model import TIMER
from tests.session.rig import Rig
from tests.support.wire import FLUSH, SYNC, bind, execute, parse, startup

WRITE = "/*timeout='100ms'*/ INSERT INTO t SELECT work(1, 1)"
NEW = WRITE.replace(" t ", " t{} ")


def rig_with(pages, **options):
    rig = Rig(pid=4242, **options)
    rig.server.pages = pages
    rig.wait(1)
    return rig


def has_limit(rig, sql=WRITE):
    assert not rig.query(sql).errors
    return [work for work in rig.server.history if work.id][-1].limits[TIMER] > 0


def pages_read(rig):
    return [page for _, page in rig.server.searches]


@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("saver", [None, "patient"])
def test_a_statement_waits_for_one_page_and_has_no_limit_until_the_last(saver, pooled):
    rig = rig_with([None, None, saver], pooled=pooled)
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


def test_a_session_that_sets_no_more_limits_is_checked_for_a_leak_all_the_same():
    def checks():
        return sum(text.startswith("SHOW") for text in rig.server.texts)

    rig = rig_with([None])
    for sql in (WRITE, WRITE, "SELECT work(1, 1)"):
        rig.query(sql)
    before = checks()
    rig.wait(11)
    for _ in range(3):
        rig.query("SELECT work(1, 1)")
    assert checks() == before + 1


def test_a_request_gets_its_turn_though_each_of_a_poolers_backends_has_another_leak():
    """There are more of them than are remembered, and the pooler hands them out in turn."""
    login = Login(Startup.read(startup(user="app")), False, True)
    login.key = (2**30).to_bytes(4) + b"1234"
    backend, limits = Backend(login, UpstreamTraits(), 1), range(1001, 1011 + 10 * MAX_LEAKED, 10)
    backend.account.savers.note_leak()
    for limit in limits:
        backend.account.pooled_leaks.note_limit(limit, 0, 0.0)
    mender, job = (
        Mender(backend, Placement(ServerState(), backend)),
        Job(Request(RequestType.QUERY)),
    )
    job.statement = Statement(Kind.DATA, SetLocal.ANYWHERE)
    shown = cycle(limits)
    for _ in range(2):
        questions = 0
        while mender.plan(job) is not None and questions < 1000:
            mender.note_mended_pooled(next(shown))
            questions += 1
        assert questions == 2
        mender.note_request_sent()
