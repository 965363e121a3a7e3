"""A pooler's backend does not keep a budget that a function has saved."""

import re
import time

import pytest

from tests.e2e.helpers import LIMITS, simple, timeout, unnamed
from tests.e2e.savers import (
    ATOMIC,
    BECOMES_A_SAVER,
    NOT_YET_A_SAVER,
    PEEK,
    PEEK_AT_BOTH,
    SAVES_AND_RESTORES,
)
from tests.support.fake_poolers import PgCat, PgDog, Supavisor
from tests.support.pgbouncer import PgBouncer, knows_pgbouncer
from tests.support.wait import wait_until
from tests.support.wire import SYNC, bind, execute, extended, query

TAG = "/*timeout='20s',lock_timeout='9s'*/ "


@pytest.fixture
def pooled_app(postgres, database, servers, start_proxy, log_in):
    """A client of a proxy, whose pooler has two backends, and two that go past the proxy."""
    postgres.sql(NOT_YET_A_SAVER, database=database)
    pooler = servers.enter_context(PgBouncer(postgres, "transaction", 2))
    proxy = knows_pgbouncer(start_proxy(pooler))
    return [log_in(each, database=database) for each in (proxy, pooler, pooler)]


def on_both_backends(first, second, sql):
    for client in (first, second):
        client.run("BEGIN")
    values = [client.value(sql) for client in (first, second)]
    for client in (first, second):
        client.run("COMMIT")
    return sorted(values)


@pytest.mark.parametrize("name", ["'statement_' || 'timeout'", "'lock_' || 'timeout'"])
@pytest.mark.parametrize("script", [["{}"], ["BEGIN", "{}", "SELECT 1", "COMMIT"]], ids=len)
def test_no_other_client_of_pgbouncer_ever_sees_a_leak(
    postgres, database, pooled_app, send, name, script
):
    client, *witnesses = pooled_app
    postgres.sql(ATOMIC.format(name), database=database)
    show = "SELECT current_setting('statement_timeout') || current_setting('lock_timeout')"
    for _ in range(2):  # a lone Query goes another way once a block has been seen
        for sql in script:
            replies = send(client, sql.format(TAG + "SELECT again()"))
            assert not replies.errors and (sql != "{}" or replies.value != "0")
        assert on_both_backends(*witnesses, show) == ["00", "00"]
        client.run("BEGIN")
        client.run("COMMIT")


def test_a_client_that_waits_for_pgbouncers_only_backend_gets_it_mended(
    postgres, database, servers, start_proxy, log_in, send
):
    postgres.sql(SAVES_AND_RESTORES, database=database)
    pooler = servers.enter_context(PgBouncer(postgres, "transaction", 1))
    client = log_in(start_proxy(pooler), database=database)
    waiter = log_in(pooler, database=database)
    for sql in ("BEGIN", timeout("20s") + "SELECT patient(true)"):
        send(client, sql)
    waiter.send(query("SHOW statement_timeout"))
    assert send(client, "COMMIT").commands == ["COMMIT"]
    assert waiter.until().value == "0"


def test_the_unnamed_statement_outlasts_the_mending(session_pooled):
    _, client = session_pooled
    client.ask(extended(TAG + "SELECT 7") + SYNC)
    assert client.ask(bind() + execute() + SYNC).value == "7"


@pytest.mark.parametrize(
    "choose",
    ["SET statement_timeout = '{}'", "SELECT set_config('statement_timeout', '{}', false)"],
)
def test_a_client_of_a_pooler_may_choose_the_value_of_a_budget(pooled_app, choose):
    client, *_ = pooled_app
    client.run(PEEK)
    ours = client.value(timeout("20s") + "SELECT peek()")
    assert ours.endswith("ms") and not ours.endswith("0ms")
    client.run(choose.format(ours))
    client.run(timeout("30s") + "SELECT 1")
    client.run(BECOMES_A_SAVER)
    for budget in ("30s", "20s", "10s"):
        client.run(timeout(budget) + "SELECT patient(true)")
    assert client.value("SHOW statement_timeout") == ours


def leak_a_budget(client):
    client.run(SAVES_AND_RESTORES)
    assert client.value(timeout("20s") + "SELECT patient(true)").endswith("ms")


CHOOSE = """CREATE FUNCTION choose(value text) RETURNS text
RETURN set_config('statement_timeout', value, false)"""


@pytest.fixture
def session_pooled(postgres, database, servers, start_proxy, log_in):
    postgres.sql(CHOOSE, database=database)
    pooler = servers.enter_context(PgBouncer(postgres, "session", 2))
    return pooler, log_in(knows_pgbouncer(start_proxy(pooler)), database=database)


def test_a_poolers_backend_gets_back_a_limit_that_was_set_unseen(session_pooled, send):
    _, client = session_pooled
    leak_a_budget(client)
    for own in ("1min", "1h", "0"):
        client.run(f"SELECT choose('{own}')")
        for _ in range(2):
            assert not send(client, timeout("20s") + "SELECT patient(true)").errors
            assert client.value("SHOW statement_timeout") == own


def test_a_copy_leaves_pgbouncers_backend_no_leak(pooled_app, send):
    client, *witnesses = pooled_app
    client.run(BECOMES_A_SAVER)
    for script in (["{}"], ["BEGIN", "{}", "COMMIT"], ["{}"]):
        for sql in script:
            assert not send(
                client, sql.format(TAG + "COPY (SELECT patient(true)) TO STDOUT")
            ).errors
        assert on_both_backends(*witnesses, "SHOW statement_timeout") == ["0", "0"]


def test_a_function_behind_a_pooler_may_choose_the_value_of_a_budget(session_pooled):
    _, client = session_pooled
    leak_a_budget(client)
    client.run("SELECT choose('20s')")
    assert client.value("SHOW statement_timeout") == "20s"


def test_clean_up_joins_a_poolers_queue_only_once(session_pooled, log_in):
    pooler, client = session_pooled
    leak_a_budget(client)
    console = log_in(pooler, database="pgbouncer")

    def queries():
        return int(dict(console.run("SHOW TOTALS"))["total_query_count"])

    before = queries()
    for sql in ["SELECT pg_advisory_unlock_all()", "UNLISTEN *", "ROLLBACK"]:
        client.run(sql)
    assert queries() - before == 3


@pytest.mark.parametrize("own", ["0", "1min"])
def test_a_poolers_backend_gets_back_the_limit_that_its_client_has_set(
    postgres, database, session_pooled, own
):
    _, client = session_pooled
    postgres.sql(ATOMIC.format("'statement_' || 'timeout'"), database=database)
    client.run(f"SET statement_timeout TO '{own}'")
    for _ in range(2):
        for sql in ("BEGIN", timeout("20s") + "SELECT again()", "COMMIT"):
            client.run(sql)
    assert client.value("SHOW statement_timeout") == own


@pytest.mark.parametrize(
    ("own", "change"),
    [("0", "SET LOCAL statement_timeout = '1min'"), ("1min", timeout("5s") + "SELECT lift()")],
    ids=["tightened", "lifted"],
)
def test_a_poolers_backend_never_gets_the_limit_of_an_earlier_transaction(
    session_pooled, own, change
):
    _, client = session_pooled
    client.run(SAVES_AND_RESTORES)
    client.run(
        "CREATE FUNCTION lift() RETURNS text RETURN set_config('statement_timeout', '0', true)"
    )
    client.run(f"SELECT choose('{own}')")
    for sql in [TAG + "SELECT 1", "BEGIN", change, TAG + "SELECT 1", "COMMIT"]:
        client.run(sql)
    assert client.value(timeout("20s") + "SELECT patient(true)").endswith("ms")
    assert client.value("SHOW statement_timeout") == own


def test_a_poolers_backend_is_mended_before_the_proxy_has_asked_about_set_config(session_pooled):
    _, client = session_pooled
    client.run(SAVES_AND_RESTORES)
    client.run("BEGIN")
    assert client.value(TAG + "SET LOCAL work_mem = '8MB'; SELECT patient(true)").endswith("ms")
    client.run("COMMIT")
    assert client.run(LIMITS) == [("0", "0")]


@pytest.mark.parametrize(("before", "chosen"), [("0", "1min"), ("1min", "0")])
@pytest.mark.parametrize("pooled", [False, True])
@pytest.mark.parametrize("name", ["statement_timeout", "lock_timeout"])
def test_a_limit_that_is_set_between_two_equal_budgets_is_kept(
    request, proxy, database, log_in, name, pooled, before, chosen
):
    client = (
        request.getfixturevalue("session_pooled")[1] if pooled else log_in(proxy, database=database)
    )
    leak_a_budget(client)
    client.run(BECOMES_A_SAVER.replace("statement_timeout", name))
    client.run(f"SET {name} = '{before}'")
    for sql in ["BEGIN", TAG + "SELECT 1", f"SET {name} = '{chosen}'"]:
        client.run(sql)
    assert client.value(TAG + "SELECT patient(true)").endswith("ms")
    client.run("COMMIT")
    assert client.value(f"SHOW {name}") == chosen


def test_a_string_that_ends_its_block_leaves_a_poolers_backend_its_own_limit(session_pooled):
    _, client = session_pooled
    leak_a_budget(client)
    for sql in ["SET statement_timeout = '1min'", "BEGIN", TAG + "SELECT patient(true); COMMIT"]:
        client.run(sql)
    assert client.value("SHOW statement_timeout") == "1min"


@pytest.mark.parametrize("name", ["'statement_' || 'timeout'", "'lock_' || 'timeout'"])
def test_unequal_backends_get_both_budgets_and_keep_their_own_limits(
    postgres, database, servers, start_proxy, log_in, send, name
):
    postgres.sql(ATOMIC.format(name), database=database)
    postgres.sql(PEEK_AT_BOTH, database=database)
    pooler = servers.enter_context(PgBouncer(postgres, "transaction", 2, server_round_robin=1))
    witnesses = [log_in(pooler, database=database) for _ in range(2)]
    for witness, own in zip(witnesses, ["1min", "1h"], strict=True):
        witness.run(f"BEGIN; SET statement_timeout = '{own}'; SET lock_timeout = '{own}'")
    for witness in witnesses:
        witness.run("COMMIT")
    client = log_in(knows_pgbouncer(start_proxy(pooler)), database=database)
    call = TAG + "SELECT pg_backend_pid(), peek(), again()"
    for _ in range(2):  # a lone Query goes another way once a block has been seen
        rows = [send(client, call).rows[0] for _ in range(8)][-5:]
        assert len({pid for pid, _, _ in rows}) == 2
        assert all(re.fullmatch(r"(200|199)\d\dms (900|899)\dms", both) for _, both, _ in rows)
        assert on_both_backends(*witnesses, "SELECT peek()") == ["1h 1h", "1min 1min"]
        client.run("BEGIN")
        client.run("COMMIT")


@pytest.mark.parametrize("name", ["'statement_' || 'timeout'", "'lock_' || 'timeout'"])
@pytest.mark.parametrize("kind", [PgCat, PgDog, Supavisor])
def test_a_leak_that_the_search_misses_is_mended_when_it_is_next_seen(
    postgres, database, servers, start_proxy, log_in, send, kind, name
):
    postgres.sql(ATOMIC.format(name), database=database)
    postgres.sql(PEEK_AT_BOTH, database=database)
    pooler = servers.enter_context(kind(postgres))
    proxy = start_proxy(pooler)
    client = log_in(proxy, database=database)
    for _ in range(4):  # until it knows that this is no PgBouncer
        send(client, TAG + "SELECT 1")
    assert send(client, TAG + "SELECT again()").value.endswith("ms")

    def is_mended():
        assert not send(client, TAG + "SELECT 1").errors
        return send(client, "SELECT peek()").value == "0 0"

    wait_until(is_mended)
    assert pooler.harm == []
    has_limit = send(client, TAG + "SELECT peek()").value.split()[0] != "0"
    assert has_limit == ("lock" in name)
    if not has_limit:
        wait_until(lambda: "a function saves statement_timeout" in proxy.log())


@pytest.mark.parametrize("limit", ["75ms", "77ms"])
def test_a_databases_new_limit_may_be_that_of_a_budget(
    postgres, database, servers, start_proxy, log_in, send, limit
):
    proxy = start_proxy(servers.enter_context(PgDog(postgres)))
    send(log_in(proxy, database=database), f"/*timeout='20s',lock_timeout='{limit}'*/ SELECT 1")
    postgres.sql(f"ALTER DATABASE {database} SET lock_timeout = '{limit}'")
    client = log_in(proxy, database=database)
    for _ in range(3):
        assert send(client, TAG + "SELECT 1").value == "1"
    assert client.value("SHOW lock_timeout") == limit


@pytest.mark.parametrize("is_default", [True, False])
def test_a_backend_of_pgbouncer_keeps_its_own_limit_that_equals_a_budget(
    postgres, database, servers, start_proxy, log_in, send, is_default
):
    pooler = servers.enter_context(PgBouncer(postgres, "transaction", 2, server_round_robin=1))
    client = log_in(knows_pgbouncer(start_proxy(pooler)), database=database)
    first, second = [log_in(pooler, database=database) for _ in range(2)]
    first.run("BEGIN")
    if is_default:
        postgres.sql(f"ALTER DATABASE {database} SET lock_timeout = 77")
    second.run("BEGIN" if is_default else "BEGIN; SET lock_timeout = 77")
    first.run("COMMIT")
    client.run(TAG + "SELECT 1")  # on the backend that has no limit
    second.run("COMMIT")
    assert on_both_backends(first, second, "SHOW lock_timeout") == ["0", "77ms"]
    for _ in range(0 if is_default else 3):  # a value that was SET is known once it has been met
        send(client, TAG + "SELECT 1")
    for _ in range(4):
        assert send(client, "/*timeout='20s',lock_timeout='77ms'*/ SELECT 1").value == "1"
    assert on_both_backends(first, second, "SHOW lock_timeout") == ["0", "77ms"]


@pytest.fixture
def numbered(postgres, database, servers, start_proxy, log_in):
    """A client of a pooler that is known at once not to be PgBouncer."""
    postgres.sql(ATOMIC.format("'lock_' || 'timeout'"), database=database)
    proxy = start_proxy(servers.enter_context(PgDog(postgres)))
    return log_in(proxy, database=database, user="scram_user")


@pytest.mark.parametrize(
    "before",
    [
        "SET default_transaction_read_only = on",
        "SELECT current_setting('lock_timeout'), set_config('lock_timeout', '2s', true)",
        "RESET lock_timeout",
        "SET lock_timeout = 0",
    ],
)
@pytest.mark.parametrize("send", [simple, unnamed])
def test_what_chooses_no_limit_keeps_no_leak_from_being_reset(numbered, send, before):
    def is_mended():
        send(numbered, "/*timeout='20s',lock_timeout='15s'*/ SELECT 1")
        return numbered.value("SHOW lock_timeout") == "0"

    assert not send(numbered, before).errors
    assert send(numbered, TAG + "SELECT again()").value == "9001ms"
    wait_until(is_mended)


@pytest.mark.parametrize(
    "choose",
    [
        "DO $$BEGIN SET lock_timeout TO 999; END$$",
        "SELECT set_config('lock_timeout', '999', false)",
        "SELECT set_config('lock_' || 'timeout', '999', 'f')",
    ],
)
@pytest.mark.parametrize("send", [simple, unnamed])
def test_a_client_of_another_pooler_may_choose_the_value_of_a_budget(numbered, send, choose):
    for sql in ["/*timeout='20s',lock_timeout='999ms'*/ SELECT 1", choose]:
        assert not send(numbered, sql).errors
    for _ in range(3):
        time.sleep(0.11)  # a check may be due again
        send(numbered, TAG + "SELECT 1")
    assert numbered.value("SHOW lock_timeout") == "999ms"
