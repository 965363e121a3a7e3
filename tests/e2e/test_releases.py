"""Whatever releases something runs: past its deadline, with no slot, or after an idle rollback."""

import pytest

from tests.e2e.helpers import SLEEP, assert_timed_out, deadline_in, takes
from tests.e2e.tenants import proxy_with_tenants
from tests.support.wire import FLUSH, SYNC, bind, execute, extended, parse, query

TENANTS = {
    "single": '[limits]\nconcurrency = 1\nqueue_timeout = "300ms"',
    "capped": '[budget]\nmax = "200ms"\ndefault = "20ms"',
}
LOCK = "SELECT pg_advisory_lock(3, hashtext('job'))"
UNLOCK = "SELECT pg_advisory_unlock(3, hashtext('job'))"
SLOW_UNLOCK = "SELECT pg_advisory_unlock(1) FROM pg_sleep(30)"
HELD = "SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'"
INSERT = "INSERT INTO items VALUES (10, 'ten')"


@pytest.fixture(scope="module")
def proxy(postgres, tmp_path_factory):
    with proxy_with_tenants(postgres, postgres, tmp_path_factory.mktemp("t"), TENANTS) as proxy:
        yield proxy


@pytest.fixture
def rolled_back(proxied, shop):
    def rolled_back(setup=LOCK, **login):
        client = proxied(**login)
        client.run(setup)
        client.run(f"BEGIN; {INSERT}")
        client.query(deadline_in(-1))
        shop.wait_for(client.pid, "state = 'idle'")
        return client

    return rolled_back


def test_an_unlock_runs_after_its_deadline(client, send):
    client.run(LOCK)
    assert send(client, deadline_in(-1) + UNLOCK).value == "t"


def test_an_unlock_needs_no_slot_but_other_work_beside_it_does(proxied, send):
    client, holder = proxied(user="as_single"), proxied(user="as_single")
    client.run(LOCK)
    holder.run("BEGIN; SELECT 1")
    assert send(client, f"{UNLOCK}, noisy(1)").sqlstates == ["53000"]
    assert send(client, f"WITH i AS ({INSERT}) {UNLOCK}").sqlstates == ["53000"]
    assert send(client, UNLOCK).value == "t"


@pytest.mark.parametrize(
    ("sql", "code"),
    [
        ("SELECT pg_cancel_backend({});", "57014"),
        ("SELECT pg_cancel_backend(pid) FROM pg_stat_activity WHERE pid = {}", "57014"),
        ("SELECT pid, pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid = {}", "57P01"),
    ],
)
def test_a_signal_does_not_queue_behind_its_target(proxied, send, shop, sql, code):
    slow, other = proxied(user="as_single"), proxied(user="as_single")
    slow.send(query(f"INSERT INTO items SELECT 10 FROM ({SLEEP}) s"))
    shop.wait_for_sleep(slow.pid)
    assert send(other, sql.format(slow.pid)).rows[0][-1] == "t"
    assert slow.until("E").sqlstates == [code]
    assert shop.added() == []


def test_only_max_bounds_it(proxied, send):
    client = proxied(user="as_capped")
    with takes(0.19):
        replies = send(client, deadline_in(-1) + SLOW_UNLOCK)
    assert_timed_out(replies)
    assert "the policy's max" in replies.error["D"]


def test_an_unlock_runs_after_an_idle_rollback(rolled_back, send, shop, observer):
    client = rolled_back()
    replies = send(client, UNLOCK)
    assert (replies.value, replies.commands, replies.status) == ("t", ["SELECT 1"], "T")
    assert observer.value(HELD) == "0"
    assert_timed_out(send(client, INSERT), status="E")
    replies = send(client, UNLOCK)
    assert (replies.value, len(replies.notices), replies.status) == ("f", 1, "E")
    assert_timed_out(send(client, "COMMIT"))
    assert shop.added() == []
    assert send(client, INSERT).status == "I"
    assert shop.added() == [10]


@pytest.mark.parametrize(
    ("sql", "code"),
    [
        (f"SELECT pg_advisory_unlock(length(run($${INSERT}$$)::text))", "25006"),
        ("SELECT pg_advisory_unlock(nope())", "42883"),
        ("SELECT pg_advisory_unlock(1 / 0)", "22012"),
        (SLOW_UNLOCK, "57014"),
    ],
)
def test_its_key_cannot_write_or_run_on_there(rolled_back, send, shop, sql, code):
    client = rolled_back(deadline_in(5) + LOCK, user="as_capped")
    replies = send(client, sql)
    assert (replies.sqlstates, replies.status) == ([code], "E")
    assert send(client, UNLOCK).value == "t"
    assert_timed_out(send(client, "COMMIT"))
    assert shop.added() == []


def test_an_unlock_there_may_come_in_pieces_and_share_a_batch(rolled_back, shop):
    client = rolled_back()
    client.ask(parse(UNLOCK) + FLUSH, until="1")
    client.ask(bind() + FLUSH, until="2")
    assert client.ask(execute() + FLUSH, until="C").value == "t"
    replies = client.ask(extended(UNLOCK) + extended("ROLLBACK") + extended(INSERT) + SYNC)
    assert (replies.commands, replies.status) == (["SELECT 1", "ROLLBACK", "INSERT 0 1"], "I")
    assert shop.added() == [10]


def test_deallocate_and_a_pools_reset_act_as_in_any_undone_transaction(rolled_back, send, observer):
    client = rolled_back(f"{LOCK}; PREPARE p AS SELECT 1; SET work_mem = '9MB'")
    assert send(client, "DEALLOCATE p").commands == ["DEALLOCATE"]
    assert send(client, "UNLISTEN *").commands == ["UNLISTEN"]
    client.run("SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL;")
    assert observer.value(HELD) == "0"
    assert_timed_out(send(client, "COMMIT"))
    assert client.query("EXECUTE p").sqlstates == ["26000"]
    assert client.value("SHOW work_mem") == "9MB"


def test_an_unlock_that_fails_there_before_its_execute_draws_no_warning(rolled_back):
    client = rolled_back()
    replies = client.ask(extended("SELECT pg_advisory_unlock($1::int8)", "x") + SYNC)
    assert (replies.kinds, replies.sqlstates, replies.status) == ("1EZ", ["22P02"], "E")
    assert client.query("ROLLBACK").kinds == "CZ"
