"""A budget stops its statement on time, and the connection lives on."""

import time
from datetime import datetime, timedelta, timezone

import pytest

from tests.e2e.helpers import (
    LIMITS,
    SLEEP,
    assert_timed_out,
    deadline_in,
    milliseconds,
    takes,
    timeout,
)
from tests.support.wire import (
    COPY_DONE,
    FLUSH,
    SYNC,
    bind,
    close_statement,
    copy_data,
    describe_statement,
    execute,
    extended,
    parse,
    query,
)

SOON = timeout("50ms")
INSERT = "INSERT INTO items VALUES (10, 'ten')"
SLOW_INSERT = "INSERT INTO items SELECT 11, pg_sleep(30)::text"


def test_a_timeout_stops_the_statement_and_undoes_its_work(client, send, shop):
    with takes(0.049):
        assert_timed_out(send(client, SOON + SLOW_INSERT))
    assert shop.added() == []
    assert send(client, "SELECT 1").value == "1"


def test_a_deadline_stops_the_statement(client, send):
    with takes(0.14):
        assert_timed_out(send(client, SLEEP + deadline_in(0.15)))


def test_a_timeout_fails_its_transaction(client, send, shop):
    client.run("BEGIN; " + INSERT)
    assert_timed_out(send(client, SOON + SLEEP), status="E")
    assert send(client, "SELECT 1").sqlstates == ["25P02"]
    assert send(client, "COMMIT").commands == ["ROLLBACK"]
    assert shop.added() == []


def test_the_detail_names_the_budget_its_source_the_tenant_and_the_route(client, send):
    detail = send(client, "/*timeout='70ms',route='checkout'*/" + SLEEP).error["D"]
    for word in ["70ms", "timeout", "default", "checkout"]:
        assert word in detail.replace(" ms", "ms")
    assert "deadline" in send(client, deadline_in(0.05) + SLEEP).error["D"][len("pgdeadline") :]


@pytest.mark.parametrize("in_block", [False, True], ids=["autocommit", "block"])
def test_the_budget_is_set_in_the_server(client, send, in_block):
    if in_block:
        client.run("BEGIN")
    for tag in [timeout("20s"), deadline_in(20)]:
        statement, lock = map(milliseconds, send(client, tag + LIMITS).rows[0])
        assert 15_000 < statement <= 20_001
        assert lock == 0
    assert send(client, "/*timeout='9s',lock_timeout='2s'*/" + LIMITS).rows[0][1] == "2001ms"


def test_a_budget_beyond_the_servers_range_does_not_fail_the_statement(client, send):
    assert send(client, "/*timeout='400d',lock_timeout='400d'*/ SELECT 1").value == "1"


def test_each_spelling_of_a_tag_gives_its_budget(client, send):
    at = time.time() + 20
    rfc3339 = datetime.fromtimestamp(at, timezone(timedelta(hours=2))).isoformat()
    for sql in [
        f"/* timeout=20s */ {LIMITS}",
        f"{LIMITS}; /*action:show,timeout:20s*/",
        LIMITS.replace(",", "/*TIMEOUT='20%20S'*/,"),
        f"/*dddbs='shop'*/ {LIMITS} /*db_driver='it\\'s' timeout='20000ms'*/",
        f"/*deadline={at}*/ {LIMITS}",
        f"/*deadline='{int(at * 1e6)}'*/ {LIMITS}",
        f"/*deadline='{int(at * 1e9)}'*/ {LIMITS}",
        f"/*deadline='{rfc3339}'*/ {LIMITS}",
        f"/*deadline='{rfc3339.replace(':', '%%3A').replace('+', '%%2B')}'*/ {LIMITS}",
        f"{deadline_in(90)} {LIMITS} {deadline_in(20)} {timeout('1h')}",
    ]:
        assert 10_000 < milliseconds(send(client, sql).rows[0][0]) <= 20_001, sql


def test_a_tag_at_the_end_of_megabytes_of_sql_is_found(client, send):
    sql = f"SELECT pg_sleep(30), length('{'x' * 3_000_000}') {SOON}"
    assert_timed_out(send(client, sql))


def test_a_statement_with_a_huge_parameter_has_its_budget(client):
    assert_timed_out(client.extended(SOON + "SELECT pg_sleep(30), length($1)", "x" * 3_000_000))


def test_a_tag_after_an_sjis_backslash_byte_is_found(proxied):
    client = proxied(client_encoding="SJIS")
    assert_timed_out(client.query(f"{SLEEP}, E'表' {SOON}".encode("sjis")))


def test_sql_on_a_replication_connection_is_timed(proxied):
    assert_timed_out(proxied(replication="database").query(SOON + SLEEP))


def test_a_client_that_stops_waiting_finds_its_connection_usable(client, shop):
    client.send(query(timeout("300ms") + SLEEP))
    shop.wait_for_sleep(client.pid)
    shop.wait_for(client.pid, "state = 'idle'", seconds=5)
    client.send(query("SELECT 1"))
    assert_timed_out(client.until())
    assert client.until().value == "1"


def test_the_statements_of_one_query_share_its_budget(client):
    assert_timed_out(client.query(timeout("200ms") + "SELECT pg_sleep(0.12);" * 20))


def test_the_detail_warns_when_part_of_a_query_may_have_committed(client, shop):
    replies = client.query(f"{timeout('300ms')} BEGIN; {INSERT}; COMMIT; {SLEEP}")
    assert_timed_out(replies)
    assert "commit" in replies.error["D"].lower()
    assert shop.added() == [10]


@pytest.mark.parametrize("sync", [b"", SYNC], ids=["one-sync", "a-sync-each"])
def test_each_execute_of_a_pipeline_has_its_own_timeout(client, sync):
    texts = ["SELECT pg_sleep(0.1)"] * 5 + ["DO 'BEGIN PERFORM pg_sleep(0.1); END'"]
    flight = b"".join(extended(timeout("400ms") + sql) + sync for sql in texts) + SYNC
    replies = client.ask(flight, count=7 if sync else 1)
    assert (replies.errors, len(replies.commands)) == ([], 6)


def test_a_timeout_in_a_batch_undoes_the_batch_and_spares_the_next(client, shop):
    first = extended(INSERT) + extended(SOON + SLEEP) + extended("SELECT 1") + SYNC
    client.send(first + extended("INSERT INTO items SELECT 12, pg_sleep(0.2)::text") + SYNC)
    replies = client.until()
    assert_timed_out(replies)
    assert replies.commands == ["INSERT 0 1"]
    assert client.until().commands == ["INSERT 0 1"]
    assert shop.added() == [12]


def test_a_prepared_statement_keeps_its_timeout_and_starts_it_afresh(client):
    client.ask(parse(timeout("200ms") + "SELECT pg_sleep($1)", "s") + SYNC)
    for _ in range(2):
        with takes(0.19):
            assert_timed_out(client.ask(bind("30", statement="s") + execute() + SYNC))
        assert client.ask(bind("0", statement="s") + execute() + SYNC).errors == []


def test_a_reused_name_does_not_inherit_tags(client):
    for forget in [close_statement("s") + SYNC, query("DEALLOCATE s"), query("DISCARD ALL")]:
        client.ask(parse(timeout("20s") + LIMITS, "s") + SYNC)
        client.ask(forget)
        client.run("PREPARE s AS " + LIMITS)
        assert client.ask(bind(statement="s") + execute() + SYNC).rows == [("0", "0")]
        client.run("DEALLOCATE s")


def test_a_refused_duplicate_parse_does_not_replace_the_tags(client):
    client.ask(parse(SOON + SLEEP, "s") + SYNC)
    assert client.ask(parse("SELECT 1", "s") + SYNC).sqlstates == ["42P05"]
    assert_timed_out(client.ask(bind(statement="s") + execute() + SYNC))


def test_sql_level_prepare_keeps_its_tags(client, send):
    assert send(client, f"PREPARE Nap AS {SLEEP} {timeout('200ms')}").errors == []
    assert_timed_out(send(client, "EXECUTE nap"))
    assert_timed_out(client.ask(bind(statement="nap") + execute() + SYNC))


def test_sql_level_execute_of_a_parsed_statement_keeps_its_tags(client):
    client.ask(parse(timeout("200ms") + SLEEP, "nap") + SYNC)
    assert_timed_out(client.query("EXECUTE nap"))


@pytest.mark.parametrize("sql", ["DO $$ BEGIN PERFORM pg_sleep(30); END $$", "CALL nap()"])
def test_the_proxys_own_timer_stops_do_and_call(client, send, sql):
    with takes(0.049):
        replies = send(client, SOON + sql)
    assert_timed_out(replies)
    assert "commit" in replies.error["D"].lower()
    assert send(client, "SELECT pg_sleep(0.1)").errors == []  # no cancel is left over


@pytest.mark.parametrize(
    "sql", ["VACUUM orders", "CREATE INDEX CONCURRENTLY scratch_index ON orders (item)"]
)
def test_the_proxys_own_timer_stops_maintenance(client, send, direct, sql):
    direct().run("BEGIN; LOCK orders")
    with takes(0.049):
        assert_timed_out(send(client, SOON + sql))


@pytest.mark.parametrize("end", [describe_statement() + FLUSH, SYNC], ids=["flush", "sync"])
def test_a_parse_sent_alone_is_stopped_while_it_waits_for_a_lock(client, direct, end):
    direct().run("BEGIN; LOCK items")
    with takes(0.049):
        replies = client.ask(parse(SOON + "SELECT * FROM items") + end, until="E")
    replies += client.ask(b"" if end == SYNC else SYNC)
    assert_timed_out(replies)
    assert client.value("SELECT 1") == "1"


def test_work_that_catches_the_first_cancel_is_still_stopped(client, send):
    assert_timed_out(send(client, SOON + "SELECT stubborn()"))


@pytest.mark.parametrize(
    "sql", ["SELECT * FROM items", "ALTER TABLE items ALTER name DROP DEFAULT"]
)
@pytest.mark.parametrize(
    "tag", ["/*lock_timeout='50ms'*/", "/*timeout='20s',lock_timeout='50ms'*/"]
)
def test_a_lock_budget_ends_a_lock_wait(client, direct, sql, tag):
    direct().run("BEGIN; LOCK items")
    for status in "IE":
        for send in [client.query, client.extended]:
            if status == "E":
                client.run("ROLLBACK; BEGIN")
            with takes(0.045):
                replies = send(tag + sql)
            assert (replies.sqlstates, replies.status) == (["55P03"], status)
            assert replies.error["D"].startswith("pgdeadline:")


def test_a_lock_wait_gets_the_whole_budget_unless_a_lock_budget_is_asked_for(client, direct):
    direct().run("BEGIN; UPDATE items SET name = 'held'")
    with takes(0.49):
        assert_timed_out(client.extended(timeout("500ms") + "DELETE FROM items"))


def test_nowait_is_not_blamed_on_a_budget(client, send, direct):
    direct().run("BEGIN; LOCK items IN EXCLUSIVE MODE")
    client.run("BEGIN")
    error = send(client, timeout("20s") + "LOCK items NOWAIT").error
    assert (error["C"], error.get("D")) == ("55P03", None)


@pytest.mark.parametrize("table", ["items", "missing"])
def test_no_timer_is_left_after_copy(client, table):
    copy = extended(f"{timeout('300ms')} COPY {table} FROM STDIN") + SYNC
    flight = copy + copy_data("10\tten\n") + COPY_DONE + SYNC
    replies = client.ask(flight, count=1 if table == "items" else 2)
    assert replies.sqlstates == ([] if table == "items" else ["42P01"])
    assert client.query("SELECT pg_sleep(0.4)").kinds == "TDCZ"


@pytest.mark.parametrize(
    "style", [(query, b""), (lambda sql: extended(sql) + SYNC, SYNC)], ids="QE"
)
def test_copy_from_a_stalled_client_is_stopped(client, shop, style):
    start, end = style
    client.ask(start(timeout("200ms") + "COPY items FROM STDIN") + copy_data("10\tx\n"), until="G")
    replies = client.until("E", timeout=5)
    replies += client.ask(copy_data("11\tx\n") + COPY_DONE + end)
    assert_timed_out(replies)
    assert shop.added() == []
    assert client.query("SELECT 1").kinds == "TDCZ"


@pytest.mark.parametrize("revoked", ["before-login", "while-connected"])
def test_budgets_work_without_the_right_to_call_set_config(proxied, shop, send, revoked):
    def revoke():
        shop.observer.run("REVOKE EXECUTE ON FUNCTION set_config FROM PUBLIC")

    try:
        if revoked == "before-login":
            revoke()
        client = proxied(user="scram_user")
        assert send(client, timeout("20s") + "SELECT 1").value == "1"
        revoke()
        assert send(client, timeout("20s") + INSERT).commands == ["INSERT 0 1"]
        assert shop.added() == [10]
        with takes(0.049):
            assert_timed_out(send(client, SOON + SLEEP))
        client.run("BEGIN")
        assert send(client, timeout("20s") + "SELECT 1").value == "1"
        assert_timed_out(send(client, SOON + SLEEP), status="E")
    finally:
        shop.observer.run("GRANT EXECUTE ON FUNCTION set_config TO PUBLIC")


@pytest.mark.parametrize("in_block", [False, True], ids=["autocommit", "block"])
def test_a_budget_that_ends_with_its_statement_never_hits_the_next(client, send, in_block):
    for step in range(30):
        if in_block:
            client.run("BEGIN")
        replies = send(client, f"{timeout('5ms')} SELECT pg_sleep({0.003 + step / 15_000})")
        assert replies.sqlstates in ([], ["57014"])
        assert client.query("COMMIT" if in_block else "SELECT 1").errors == []


@pytest.mark.parametrize(
    "sql", ["INSERT INTO slow_to_commit VALUES (30)", f"DECLARE c CURSOR WITH HOLD FOR {SLEEP}"]
)
def test_slow_work_in_an_implicit_commit_is_stopped(client, send, sql):
    assert_timed_out(send(client, SOON + sql))


def test_a_wait_for_a_safe_snapshot_is_stopped(client, send, direct):
    direct().run(f"BEGIN ISOLATION LEVEL SERIALIZABLE; {INSERT}")
    client.run("BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY DEFERRABLE")
    assert_timed_out(send(client, SOON + "SELECT 1"), status="E")


def test_a_later_step_of_a_suspended_portal_is_stopped(client):
    sql = timeout("300ms") + "SELECT pg_sleep(n) FROM unnest(ARRAY[0, 30]) n"
    client.ask(parse(sql) + bind(portal="c") + execute("c", rows=1) + FLUSH, until="s")
    replies = client.ask(execute("c", rows=1) + FLUSH, until="E")
    replies += client.ask(SYNC)
    assert_timed_out(replies)


def test_deadlines_do_not_crowd_out_pg_stat_statements(client, postgres):
    count = "SELECT count(*) FROM pg_stat_statements WHERE query ~ 'set_config|SET LOCAL'"
    postgres.sql("SELECT pg_stat_statements_reset()")
    for step in range(100):
        for sql in ["SELECT 1", "BEGIN", "LOCK orders", "SELECT 1", "COMMIT"]:
            client.run(deadline_in(20 + step / 100) + sql)
    assert 0 < postgres.value(count) < 20
