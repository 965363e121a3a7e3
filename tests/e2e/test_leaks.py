"""A function that saves a limit and sets it again for the session does not keep our budget."""

import itertools

import pytest

from tests.e2e.helpers import LIMITS, SENDS, timeout
from tests.e2e.savers import ATOMIC, BECOMES_A_SAVER, NOT_YET_A_SAVER, PEEK
from tests.support.wait import wait_until
from tests.support.wire import SYNC, extended, function_call, query

TAG = "/*timeout='20s',lock_timeout='9s'*/ "
OWN = {"statement_timeout": "10min", "lock_timeout": "0"}
SET_CONFIG = 2078
_numbers = itertools.count()


def new_query():
    """A call whose fingerprint the shared proxy has never seen."""
    column = f"c{next(_numbers)}"
    return lambda really, name="'statement_' || 'timeout'": (
        f"SELECT unhurried({name}, 1 = {really:d}) AS {column}"
    )


@pytest.mark.parametrize("name", ["'statement_' || 'timeout'", "'lock_' || 'timeout'"])
def test_the_next_statement_has_the_sessions_own_limits(proxied, send, name):
    client, sql = proxied(**OWN), TAG + new_query()(True, name)
    for _ in range(2):
        assert not send(client, sql).errors
        assert send(client, LIMITS).rows == [tuple(OWN.values())]
    for each in ["BEGIN", sql, "SHOW search_path", timeout("5s") + "SELECT 1", "COMMIT"]:
        assert not send(client, each).errors
    assert send(client, LIMITS).rows == [tuple(OWN.values())]


def test_a_pipeline_is_mended_between_its_batches(client):
    client.send(extended(TAG + new_query()(True)) + SYNC + extended(LIMITS) + SYNC)
    assert not client.until().errors
    assert client.until().rows == [("0", "0")]


def test_a_query_that_seldom_leaks_never_costs_the_next_its_time(client, send):
    call = new_query()
    for really in (False, False, True):
        assert not send(client, timeout("300ms") + call(really)).errors
    assert not send(client, TAG + "SELECT pg_sleep(0.35)").errors
    for really in (False, False, True):
        send(client, TAG + call(really))
        assert client.run(LIMITS) == [("0", "0")]


def test_a_leak_is_mended_in_a_chained_transaction_and_again_after_its_rollback(client, send):
    for sql in ["BEGIN", TAG + new_query()(True), "COMMIT AND CHAIN", "SAVEPOINT a"]:
        assert not send(client, sql).errors
    for sql in ["ROLLBACK TO a", "ROLLBACK"]:
        assert send(client, LIMITS).rows == [("0", "0")]
        assert not send(client, sql).errors
    assert send(client, LIMITS).rows == [("0", "0")]


def test_a_check_takes_no_snapshot(client, send):
    for sql in [TAG + new_query()(True), "BEGIN", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE"]:
        assert not send(client, sql).errors
    assert send(client, LIMITS).rows == [("0", "0")]


def test_a_role_without_set_config_is_mended_too(postgres, database, start_proxy, log_in):
    postgres.sql(
        "REVOKE EXECUTE ON FUNCTION set_config FROM PUBLIC; CREATE FUNCTION again() RETURNS void"
        " LANGUAGE plpgsql AS $$BEGIN EXECUTE format("
        "'SET statement_timeout = %L', current_setting('statement_timeout')); END$$",
        database=database,
    )
    client = log_in(start_proxy(postgres), database=database, user="scram_user")
    client.run(TAG + "SELECT again()")
    assert client.value("SHOW statement_timeout") == "0"


def test_a_check_that_fails_leaves_the_session_its_limits(proxy, postgres, database, log_in):
    """Postgres 18 fails whichever statement follows a Query inside a batch."""
    client = log_in(proxy, database=database)
    client.run(PEEK + "; CREATE TABLE t (n int)")
    insert, count = TAG + f"INSERT INTO t SELECT 1 AS c{next(_numbers)}", "SELECT count(*) FROM t"
    client.ask(extended(insert) + query(TAG + count) + SYNC, count=2)
    client.ask(extended("SELECT 1") + SYNC)
    assert client.value(TAG + "SELECT peek()") != "0"


def test_a_rollback_proves_nothing(client):
    sql = TAG + new_query()(True)
    for end in ("ROLLBACK", "COMMIT"):
        for each in ("BEGIN", sql, end):
            client.run(each)
        assert client.run(LIMITS) == [("0", "0")]


@pytest.mark.parametrize(
    ("value", "choose"),
    [
        ("20s", query("SET statement_timeout = '20s'")),
        ("20s", query("SELECT set_config('statement_timeout', '20s', false)")),
        ("20s", function_call(SET_CONFIG, "statement_timeout", "20s", "false")),
        ("20001ms", query("SET statement_timeout = 20001")),
        ("20001ms", query("SELECT set_config('statement_timeout', '20001', false)")),
    ],
    ids=["set", "set_config", "function call", "set ours", "set_config ours"],
)
def test_the_client_may_choose_the_same_value(client, value, choose):
    for sql in [TAG + "SELECT 1", "BEGIN", TAG + new_query()(False)]:
        client.run(sql)
    client.ask(choose)
    for sql in ["COMMIT", TAG + "SELECT 1"]:
        client.run(sql)
    assert client.run(LIMITS) == [(value, "0")]


@pytest.mark.parametrize(
    ("lift", "end"),
    [
        ("SET LOCAL statement_timeout = 0", "COMMIT"),
        ("SELECT set_config('statement_timeout', '1h', true)", "COMMIT"),
        (timeout("5s") + "SELECT lift()", "COMMIT"),
        ("SET statement_timeout = 0", "ROLLBACK"),
        ("RESET statement_timeout", "ROLLBACK"),
        ("RESET ALL", "ROLLBACK"),
    ],
)
def test_a_limit_that_was_lifted_for_a_transaction_comes_back(client, lift, end):
    """Though it is the very value of a budget."""
    client.run("SET statement_timeout = '20s'")
    for sql in ["BEGIN", lift, TAG + new_query()(False), end, TAG + "SELECT 1"]:
        client.run(sql)
    assert client.run(LIMITS) == [("20s", "0")]


@pytest.mark.parametrize("name", ["lock_timeout", "idle_in_transaction_session_timeout"])
def test_setting_another_timeout_hides_no_leak(client, name):
    other = f"SET LOCAL {name} = '1min'"
    for sql in ["BEGIN", other, TAG + new_query()(True), other, "COMMIT"]:
        client.run(sql)
    assert client.run(LIMITS) == [("0", "0")]


@pytest.mark.parametrize(
    "between",
    [
        ["SAVEPOINT a", "SET statement_timeout = '9s'", "ROLLBACK TO a"],
        ["SET LOCAL statement_timeout = '9s'", timeout("20s") + "SELECT 1"],
        ["SET LOCAL statement_timeout = 0", timeout("20s") + "SELECT 1"],
    ],
    ids=["undone", "tighter", "lifted"],
)
def test_a_limit_that_ends_with_the_transaction_hides_no_leak(client, between):
    client.run("SET statement_timeout = '1min'")
    for sql in ["BEGIN", TAG + new_query()(True), *between, "COMMIT"]:
        client.run(sql)
    assert client.run(LIMITS) == [("1min", "0")]


def test_a_function_may_choose_another_value(client):
    client.run(TAG + f"SELECT tighten() AS c{next(_numbers)}")
    assert client.run(LIMITS) == [("7s", "3s")]


AFTER_A_RELOAD = [
    ["{}"],
    ["BEGIN", "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "{}", "COMMIT"],
    ["{same}{}"],
    ["/*timeout='1min',lock_timeout='30s'*/ {}"],
    ["BEGIN", "{same}SELECT 1", "{}", "COMMIT"],
    ["BEGIN", "/*timeout='5s',lock_timeout='10ms'*/ SELECT 1", "{}", "COMMIT"],
]


@pytest.mark.parametrize("limits", [("20s", "9s"), ("19876ms", "77ms")], ids=["round", "odd"])
def test_a_reload_of_the_server_may_bring_the_value_of_a_budget(proxied, direct, postgres, limits):
    same = "/*timeout='{}',lock_timeout='{}'*/ ".format(*limits)
    cases = [(proxied(), *each) for each in itertools.product(SENDS, AFTER_A_RELOAD)]
    admin, witness, logged = direct(), direct(), len(postgres.log())

    def reload(values):
        for name, value in zip(OWN, values, strict=True):
            setting = f"RESET {name}" if value == "0" else f"SET {name} = '{value}'"
            admin.run(f"ALTER SYSTEM {setting}")
        admin.run("SELECT pg_reload_conf()")
        wait_until(lambda: witness.run(LIMITS) == direct().run(LIMITS) == [values])

    for client, send, _ in cases:
        send(client, same + new_query()(False))
    try:
        reload(limits)
        for client, send, script in cases:
            for sql in [*script, "{}"]:
                replies = send(client, sql.format(LIMITS, same=same))
                assert not replies.errors and ("{}" not in sql or replies.rows == [limits]), script
    finally:
        reload(("0", "0"))
    assert [client.run(LIMITS) for client, *_ in cases] == [[("0", "0")]] * len(cases)
    assert "SET LOCAL" not in postgres.log()[logged:]


@pytest.mark.parametrize("other", ["1", "current_setting('work_mem')"])
def test_a_function_may_choose_the_same_round_value(proxy, postgres, database, other):
    postgres.sql(
        "CREATE FUNCTION init() RETURNS text LANGUAGE sql"
        " AS $$SELECT set_config('statement_timeout', '20s', false)$$;"
        f"CREATE FUNCTION other() RETURNS text LANGUAGE sql AS $$SELECT {other}$$",
        database=database,
    )
    with proxy.connect(database=database) as connection:
        for sql in [TAG + f"SELECT init() AS c{next(_numbers)}", TAG + "SELECT 1"]:
            connection.execute(sql)
        assert connection.execute("SHOW statement_timeout").fetchone() == ("20s",)


def test_a_query_whose_function_turns_into_a_saver_is_mended(postgres, database, proxy, log_in):
    postgres.sql(NOT_YET_A_SAVER, database=database)
    client, call = log_in(proxy, database=database), timeout("20s") + "SELECT patient(true)"
    for _ in range(2):
        client.run(call)
    postgres.sql(BECOMES_A_SAVER, database=database)
    assert client.value(call) != "0"
    assert client.value("SHOW statement_timeout") == "0"


def test_a_function_that_does_not_name_the_limit_is_mended(proxy, postgres, database):
    postgres.sql(ATOMIC.format("'statement_' || 'timeout'"), database=database)
    with proxy.connect(database=database) as connection:
        connection.execute(TAG + f"SELECT again() AS c{next(_numbers)}")
        assert connection.execute("SHOW statement_timeout").fetchone() == ("0",)


@pytest.mark.parametrize("between", ["SAVEPOINT a", "SET LOCAL lock_timeout = '1s'"])
def test_a_tag_that_spells_out_our_limit_hides_no_leak(client, between):
    tag = "/*timeout='8765ms',lock_timeout='9s'*/ "
    client.run(tag + new_query()(False))
    client.run("BEGIN")
    for sql in [new_query()(True), between, "COMMIT"]:
        client.run(tag + sql)
    assert client.run(LIMITS) == [("0", "0")]


def test_a_limit_that_is_set_and_later_lifted_for_the_transaction_is_kept(client):
    choose, lift = "SET statement_timeout = '1min'", "SET LOCAL statement_timeout = 0"
    for sql in ["BEGIN", choose, TAG + new_query()(True), lift, TAG + "SELECT 1", "COMMIT"]:
        client.run(sql)
    assert client.run(LIMITS) == [("1min", "0")]
