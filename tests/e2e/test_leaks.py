"""A function that saves a limit and sets it again for the session does not keep our budget."""

import itertools

import pytest

from pgdeadline.protocol.own_sql import as_query
from pgdeadline.session.savers import FUNCTIONS_PER_PAGE, Savers
from tests.e2e.helpers import LIMITS, SLEEP, assert_timed_out, timeout
from tests.support.fake_poolers import PgCat
from tests.support.pgbouncer import PgBouncer
from tests.support.wait import wait_until
from tests.support.wire import SYNC, bind, execute, extended, function_call, query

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


def test_a_reload_of_the_server_may_bring_the_same_value(client, direct):
    admin, witness = direct(), direct()
    for sql in [TAG + "SELECT 1", TAG + new_query()(False)]:
        client.run(sql)
    try:
        admin.run("ALTER SYSTEM SET statement_timeout = '20s'")
        admin.run("SELECT pg_reload_conf()")
        wait_until(lambda: witness.run(LIMITS) == direct().run(LIMITS) == [("20s", "0")])
        assert client.run(LIMITS) == [("20s", "0")]
    finally:
        admin.run("ALTER SYSTEM RESET statement_timeout")
        admin.run("SELECT pg_reload_conf()")
        wait_until(lambda: witness.run(LIMITS) == [("0", "0")])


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


PEEK = "CREATE FUNCTION peek() RETURNS text RETURN current_setting('statement_timeout')"
SAVES_AND_RESTORES = """
CREATE FUNCTION patient(really bool) RETURNS text LANGUAGE plpgsql AS $$
DECLARE saved text := current_setting('statement_timeout');
BEGIN
  IF really THEN
    SET statement_timeout = 0;
    PERFORM set_config('statement_timeout', saved, false);
  END IF;
  RETURN saved;
END $$"""
NOT_YET_A_SAVER = "CREATE FUNCTION patient(really bool) RETURNS text RETURN ''"
BECOMES_A_SAVER = SAVES_AND_RESTORES.replace("CREATE", "CREATE OR REPLACE")


@pytest.fixture
def searched(postgres, servers, start_proxy):
    """A proxy in front of a pooler whose backends it cannot mend."""
    return start_proxy(servers.enter_context(PgCat(postgres)))


def test_a_function_that_names_the_limit_never_finds_ours(
    postgres, database, searched, log_in, send
):
    postgres.sql(SAVES_AND_RESTORES, database=database)
    client = log_in(searched, database=database)
    for begin, end in [("", ""), ("BEGIN", "COMMIT")]:
        for really in (0, 0, 1):
            client.run(begin)
            assert send(client, timeout("20s") + f"SELECT patient(1 = {really})").value == "0"
            client.run(end)
            assert client.value("SHOW statement_timeout") == "0"
    assert_timed_out(client.query(timeout("100ms") + SLEEP))
    assert searched.log().count("patient") == 1


def test_the_proxy_notices_when_such_a_function_comes_and_goes(
    postgres, database, searched, log_in
):
    def sees_a_limit():
        return client.value(timeout("20s") + f"SELECT peek() AS c{next(_numbers)}") != "0"

    postgres.sql(PEEK, database=database)
    client = log_in(searched, database=database)
    assert sees_a_limit()
    postgres.sql(SAVES_AND_RESTORES, database=database)
    wait_until(lambda: not sees_a_limit())
    postgres.sql("DROP FUNCTION patient", database=database)
    wait_until(sees_a_limit)


def test_such_a_function_is_found_behind_pages_of_others(
    postgres, database, searched, log_in, send
):
    postgres.sql(
        f"DO $$BEGIN FOR n IN 1..{2 * FUNCTIONS_PER_PAGE} LOOP"
        " EXECUTE 'CREATE FUNCTION f' || n || '() RETURNS int RETURN 1'; END LOOP; END$$",
        database=database,
    )
    postgres.sql(SAVES_AND_RESTORES, database=database)
    client = log_in(searched, database=database)
    assert {send(client, timeout("20s") + "SELECT patient(true)").value for _ in range(4)} == {"0"}
    wait_until(lambda: "patient" in searched.log())


def test_a_role_that_may_not_read_the_functions_keeps_its_transaction(
    postgres, database, searched, log_in
):
    postgres.sql("REVOKE SELECT ON pg_catalog.pg_proc FROM PUBLIC", database=database)
    client = log_in(searched, database=database, user="scram_user")
    for sql in ["BEGIN", timeout("20s") + "SELECT 1", "COMMIT"]:
        assert not client.query(sql).errors


READ = "saved := current_setting('statement_timeout');"
SAVERS = [
    READ + "PERFORM helper('statement_timeout', saved);",
    READ + "SET statement_timeout = 0; RETURN saved;",
    READ + "EXECUTE 'SET\n\"statement_timeout\" TO ' || quote_literal(saved);",
    "SHOW statement_timeout INTO saved; PERFORM set_config('statement_timeout', saved, false);",
    "what := 'statement_timeout'; EXECUTE format('SET %I = %L', what, current_setting(what));",
    "UPDATE pg_settings SET setting = setting WHERE name = 'statement_timeout';",
    "saved := current_setting(what); PERFORM set_config(what, saved, false);",
    "EXECUTE format('SET %I = %L', what, current_setting(what));",
]
HARMLESS = [
    "saved := current_setting(what); PERFORM set_config(what, saved, true);",
    "EXECUTE format('UPDATE t SET %I = %L', what, current_setting(what));",
    READ + "RETURN saved;",
    READ + "SET LOCAL statement_timeout = 0; PERFORM set_config('statement_timeout', saved, true);",
    "PERFORM set_config('statement_timeout', '5s', true); RETURN current_setting('app.tenant');",
    "SET statement_timeout = 0; SELECT name INTO saved FROM tv_shows;",
    "SELECT setting INTO saved FROM pg_settings WHERE name = 'statement_timeout';",
]


def test_the_search_tells_savers_from_functions_that_only_look_like_them(
    postgres, database, log_in
):
    client, search = log_in(postgres, database=database), as_query(Savers().search(0))
    for body in SAVERS + HARMLESS:
        client.run(
            "CREATE OR REPLACE FUNCTION f() RETURNS text LANGUAGE plpgsql"
            f" AS $$DECLARE saved text; what text; BEGIN {body} END$$"
        )
        assert client.ask(search).rows[0][1] == ("f" if body in SAVERS else None), body


ATOMIC = """CREATE OR REPLACE FUNCTION again() RETURNS text
BEGIN ATOMIC SELECT set_config({0}, current_setting({0}), false); END"""


def test_the_search_reads_a_body_that_is_stored_parsed(postgres, database, log_in):
    client, search = log_in(postgres, database=database), as_query(Savers().search(0))
    for name, found in [("'statement_timeout'", "again"), ("'work_mem'", None)]:
        client.run(ATOMIC.format(name))
        assert client.ask(search).rows[0][1] == found


def test_a_query_whose_function_turns_into_a_saver_is_mended(postgres, database, proxy, log_in):
    postgres.sql(NOT_YET_A_SAVER, database=database)
    client, call = log_in(proxy, database=database), timeout("20s") + "SELECT patient(true)"
    for _ in range(2):
        client.run(call)
    postgres.sql(BECOMES_A_SAVER, database=database)
    assert client.value(call) != "0"
    assert client.value("SHOW statement_timeout") == "0"


@pytest.fixture
def pooled_app(postgres, database, servers, start_proxy, log_in):
    """A client of a proxy, whose pooler has two backends, and two that go past the proxy."""
    postgres.sql(NOT_YET_A_SAVER, database=database)
    pooler = servers.enter_context(PgBouncer(postgres, "transaction", 2))
    proxy = start_proxy(pooler)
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
    return pooler, log_in(start_proxy(pooler), database=database)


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


def test_a_function_that_does_not_name_the_limit_is_mended(proxy, postgres, database):
    postgres.sql(ATOMIC.format("'statement_' || 'timeout'"), database=database)
    with proxy.connect(database=database) as connection:
        connection.execute(TAG + f"SELECT again() AS c{next(_numbers)}")
        assert connection.execute("SHOW statement_timeout").fetchone() == ("0",)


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
def test_a_limit_that_is_set_between_two_equal_budgets_is_kept(
    request, proxy, database, log_in, pooled, before, chosen
):
    client = (
        request.getfixturevalue("session_pooled")[1] if pooled else log_in(proxy, database=database)
    )
    leak_a_budget(client)
    client.run(f"SET statement_timeout = '{before}'")
    for sql in ["BEGIN", TAG + "SELECT 1", f"SET statement_timeout = '{chosen}'"]:
        client.run(sql)
    assert client.value(TAG + "SELECT patient(true)").endswith("ms")
    client.run("COMMIT")
    assert client.value("SHOW statement_timeout") == chosen


@pytest.mark.parametrize("between", ["SAVEPOINT a", "SET LOCAL lock_timeout = '1s'"])
def test_a_tag_that_spells_out_our_limit_hides_no_leak(client, between):
    tag = "/*timeout='8765ms',lock_timeout='9s'*/ "
    client.run(tag + new_query()(False))
    client.run("BEGIN")
    for sql in [new_query()(True), between, "COMMIT"]:
        client.run(tag + sql)
    assert client.run(LIMITS) == [("0", "0")]


def test_a_string_that_ends_its_block_leaves_a_poolers_backend_its_own_limit(session_pooled):
    _, client = session_pooled
    leak_a_budget(client)
    for sql in ["SET statement_timeout = '1min'", "BEGIN", TAG + "SELECT patient(true); COMMIT"]:
        client.run(sql)
    assert client.value("SHOW statement_timeout") == "1min"


def test_a_limit_that_is_set_and_later_lifted_for_the_transaction_is_kept(client):
    choose, lift = "SET statement_timeout = '1min'", "SET LOCAL statement_timeout = 0"
    for sql in ["BEGIN", choose, TAG + new_query()(True), lift, TAG + "SELECT 1", "COMMIT"]:
        client.run(sql)
    assert client.run(LIMITS) == [("1min", "0")]
