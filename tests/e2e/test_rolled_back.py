"""A transaction idle past its deadline loses its locks, and never looks committed."""

import re
import time

import pytest

from tests.e2e.helpers import LIMITS, assert_timed_out, deadline_in, takes, timeout
from tests.support.wire import (
    COPY_DONE,
    FLUSH,
    SYNC,
    bind,
    close_portal,
    close_statement,
    copy_data,
    execute,
    extended,
    function_call,
    parse,
    query,
)

INSERT = "INSERT INTO items VALUES (10, 'ten')"
LATE = "INSERT INTO items VALUES (11, 'eleven')"
NEXT = "INSERT INTO items VALUES (12, 'twelve')"
CHARACTERISTICS = (
    "SHOW transaction_isolation; SHOW transaction_read_only; SHOW transaction_deferrable"
)


@pytest.fixture(autouse=True)
def _no_warning_in_the_server_log(postgres, shop):
    start = len(postgres.log())
    yield
    assert re.findall("WARNING:.*", postgres.log()[start:]) == []


@pytest.fixture
def expire(client, shop):
    """Runs SQL, then lets its transaction expire. The deadline comes last, so that a busy machine
    cannot make it pass early."""

    def expire(*setup):
        for sql in setup or [f"BEGIN; {INSERT}; SAVEPOINT a"]:
            client.query(sql)
        assert client.query(deadline_in(-1)).kinds == "IZ"
        shop.wait_for(client.pid, "state = 'idle'")

    return expire


@pytest.fixture
def carries_on(client, shop):
    """Checks that nothing was stored, and that the next transaction is an ordinary one."""

    def check():
        assert shop.added() == []
        assert client.query("BEGIN").kinds == "CZ"
        assert client.run(LIMITS) == [("0", "0")]
        assert client.query(f"{NEXT}; COMMIT").commands == ["INSERT 0 1", "COMMIT"]
        assert shop.added() == [12]

    return check


def test_locks_go_at_the_deadline_and_the_client_hears_nothing(client, send, observer, carries_on):
    client.run(f"BEGIN; {INSERT}; LOCK items; SELECT pg_advisory_xact_lock(1)")
    with takes(0.09):
        send(client, deadline_in(0.1))
        observer.run("SELECT pg_advisory_xact_lock(1), count(*) FROM items")
    assert client.is_silent(0.02)
    assert_timed_out(send(client, "COMMIT"))
    carries_on()


def test_a_timeout_on_begin_covers_idle_time(client, send, shop, carries_on):
    with takes(0.1):
        assert send(client, timeout("100ms") + "BEGIN").status == "T"
        shop.wait_for(client.pid, "state = 'idle'")
    replies = send(client, "COMMIT")
    assert_timed_out(replies)
    assert "rolled back" in replies.error["D"]
    carries_on()


def test_every_way_to_commit_fails_and_ends_the_transaction(client, send, expire, carries_on):
    for sql in ["COMMIT", "end work;", "PREPARE TRANSACTION 'late'", "COMMIT AND CHAIN"]:
        expire()
        replies = send(client, sql)
        assert_timed_out(replies)
        assert replies.commands == [], sql
    assert client.run("SELECT FROM pg_prepared_xacts WHERE gid = 'late'") == []
    carries_on()


@pytest.mark.parametrize(
    "between", [[LATE], ["ROLLBACK TO a"], [LATE, "ROLLBACK TO a", "RELEASE a"]], ids=len
)
def test_commit_fails_whatever_came_before(client, send, expire, carries_on, between):
    expire()
    for sql in between:
        send(client, sql)
    assert_timed_out(send(client, "COMMIT"))
    carries_on()


def test_a_transaction_that_had_failed_gets_no_quiet_rollback_tag(client, send, expire, carries_on):
    expire(f"BEGIN; {INSERT}; SAVEPOINT a", "SELECT 1 / 0")
    assert_timed_out(send(client, "COMMIT"))
    carries_on()


def test_rollback_gets_the_replies_of_a_direct_connection(client, direct, send, expire, carries_on):
    other = direct()
    for sql in ["ROLLBACK", "abort", "ROLLBACK AND NO CHAIN"]:
        expire()
        other.run("BEGIN")
        assert send(client, sql) == send(other, sql)
    carries_on()


def test_rollback_and_chain_starts_a_like_transaction_with_no_deadline(client, send, expire):
    expire("BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY DEFERRABLE")
    replies = send(client, "ROLLBACK AND CHAIN")
    assert (replies.commands, replies.status) == (["ROLLBACK"], "T")
    assert client.run(CHARACTERISTICS) == [("serializable",), ("on",), ("on",)]
    assert client.run(LIMITS) == [("0", "0")]
    assert send(client, "COMMIT").commands == ["COMMIT"]


def test_a_chained_transaction_is_a_real_one(client, send, expire, carries_on):
    expire()
    client.send(extended("ROLLBACK AND CHAIN") + extended(LATE) + SYNC)
    replies = client.until()
    assert (replies.commands, replies.status) == (["ROLLBACK", "INSERT 0 1"], "T")
    send(client, "ROLLBACK")
    carries_on()


def test_savepoint_clean_up_gets_the_replies_of_a_direct_connection(client, direct, send, expire):
    other = direct()
    other.run("BEGIN; SAVEPOINT a; SAVEPOINT b")
    expire("BEGIN; SAVEPOINT a; SAVEPOINT b")
    for sql in ["ROLLBACK TO b", 'RELEASE SAVEPOINT "b"', "ROLLBACK WORK TO a", "release a"]:
        assert_timed_out(send(client, "SELECT 1"), status="E")
        assert send(client, sql) == send(other, sql)
    assert_timed_out(send(client, "COMMIT"))


def test_nothing_else_runs(client, send, expire, observer, carries_on):
    settings, drawn = client.run("SHOW work_mem"), observer.value("SELECT nextval('tickets')")
    expire()
    for sql in [
        LATE,
        deadline_in(600) + LATE,
        "SELECT nextval('tickets')",
        "SET work_mem = '9MB'",
        "RESET ALL",
        "SHOW work_mem",
        "SAVEPOINT b",
        "BEGIN",
        "DISCARD ALL",
        "SELECT pg_advisory_unlock_all(), nextval('tickets')",
        "COMMIT PREPARED 'late'",
        "ROLLBACK PREPARED 'late'",
        "CALL insert_and_commit()",
        "not SQL at all",
    ]:
        assert_timed_out(send(client, sql), status="E")
    send(client, "ROLLBACK")
    assert client.run("SHOW work_mem") == settings
    assert observer.value("SELECT last_value FROM tickets") == drawn
    carries_on()


def test_no_prepared_statement_function_call_or_copy_runs(client, expire, carries_on):
    client.ask(parse(LATE, "late") + SYNC)
    function = int(client.value("SELECT 'run'::regproc::oid"))
    expire()
    for flight in [
        bind(statement="late") + execute() + SYNC,
        function_call(function, LATE),
        query("COPY items FROM STDIN") + copy_data("11\televen\n") + COPY_DONE,
        extended("INSERT INTO items VALUES (11, $1)", "x" * 3_000_000) + SYNC,
    ]:
        assert_timed_out(client.ask(flight), status="E")
    client.run("ROLLBACK")
    carries_on()


@pytest.mark.parametrize("name", ["", "end"], ids=["unnamed", "named"])
def test_a_commit_prepared_earlier_fails_as_a_bare_bind(client, shop, carries_on, name):
    client.run(f"BEGIN; {INSERT}")
    client.ask(extended(deadline_in(-1)) + parse("COMMIT", name) + SYNC)
    shop.wait_for(client.pid, "state = 'idle'")
    replies = client.ask(bind(statement=name) + execute() + SYNC)
    assert_timed_out(replies)
    assert replies.kinds == "2EZ"
    carries_on()


def test_close_and_the_parse_of_an_ending_reach_the_server(client, expire, shop):
    client.ask(parse("SELECT 1", "old") + SYNC)
    expire()
    replies = client.ask(close_statement("old") + close_portal("") + parse("COMMIT", "end") + SYNC)
    assert (replies.kinds, replies.status) == ("331Z", "T")
    assert_timed_out(client.ask(parse("SELECT 1", "new") + SYNC), status="E")
    replies = client.ask(parse("ROLLBACK", "undo") + SYNC)
    assert (replies.kinds, replies.status) == ("1Z", "E")
    assert client.ask(bind(statement="undo") + execute() + SYNC).status == "I"

    names = {name for (name,) in client.run("SELECT name FROM pg_prepared_statements")}
    assert names & {"old", "end", "new", "undo"} == {"end", "undo"}
    client.run(f"BEGIN; {NEXT}")
    assert client.ask(bind(statement="end") + execute() + SYNC).commands == ["COMMIT"]
    assert shop.added() == [12]


@pytest.mark.parametrize(
    ("sql", "commands", "fails", "status"),
    [
        ("ROLLBACK TO a; RELEASE a", ["ROLLBACK", "RELEASE"], False, "T"),
        ("RELEASE a; ROLLBACK", ["RELEASE", "ROLLBACK"], False, "I"),
        ("RELEASE a; COMMIT", ["RELEASE"], True, "I"),
        (f"ROLLBACK TO a; {LATE}", ["ROLLBACK"], True, "E"),
        (f"{LATE}; COMMIT", [], True, "E"),
        (f"COMMIT; {LATE}", [], True, "I"),
        ("ROLLBACK; RESET ALL", ["ROLLBACK", "RESET"], False, "I"),
        (f"ROLLBACK; BEGIN; {LATE}", ["ROLLBACK", "BEGIN", "INSERT 0 1"], False, "T"),
        ("ROLLBACK TO a;" * 15, ["ROLLBACK"] * 15, False, "T"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
@pytest.mark.parametrize("protocol", ["query", "pipeline"])
def test_several_commands(client, expire, carries_on, protocol, sql, commands, fails, status):
    expire()
    pipeline = b"".join(extended(part) for part in sql.split(";") if part) + SYNC
    replies = client.ask(query(sql) if protocol == "query" else pipeline)
    assert (replies.commands, replies.sqlstates) == (commands, ["57014"] * fails)
    assert replies.status == status
    if status != "I":
        client.run("ROLLBACK")
    carries_on()


def test_a_commit_cannot_hide_at_the_end_of_a_long_string(client, expire, carries_on):
    expire()
    replies = client.query("ROLLBACK TO a;" * 50 + "COMMIT")
    assert replies.sqlstates == ["57014"]
    assert "COMMIT" not in replies.commands
    client.run("ROLLBACK")
    carries_on()


def test_a_rollback_in_a_string_that_does_not_parse_ends_nothing(client, expire, carries_on):
    expire()
    replies = client.query("ROLLBACK; not SQL at all")
    assert (len(replies.errors), replies.status) == (1, "E")
    assert_timed_out(client.query("COMMIT"))
    carries_on()


def test_the_next_transaction_may_be_sent_ahead(client, expire, shop):
    expire()
    flight = b"".join(map(query, [LATE, "COMMIT", "BEGIN", NEXT, "COMMIT"]))
    replies = client.ask(flight, count=5)
    assert b"".join(ready.body for ready in replies.of("Z")) == b"EITTI"
    assert replies.sqlstates == ["57014", "57014"]
    assert shop.added() == [12]


def test_a_block_with_no_sync_yet_is_rolled_back_cleanly(client, shop, carries_on):
    client.run("BEGIN")
    client.ask(extended(INSERT) + extended(deadline_in(0.02)) + FLUSH, until="I")
    shop.wait_for(client.pid, "state = 'idle'")
    assert_timed_out(client.ask(extended("COMMIT") + SYNC))
    carries_on()


@pytest.mark.parametrize("then", ["sync", "fetch", "close", "insert", "query", "rollback"])
def test_an_idle_batch_in_autocommit_is_undone_and_says_so(client, shop, carries_on, then):
    cursor = parse(deadline_in(0.2) + "SELECT * FROM items") + bind() + execute(rows=1)
    client.ask(extended(INSERT) + cursor + FLUSH, until="s")
    shop.wait_for(client.pid, "state = 'idle' AND xact_start IS NULL")
    flight = {
        "sync": SYNC,
        "fetch": execute(rows=1) + FLUSH + SYNC,
        "close": close_portal() + SYNC,
        "insert": extended(LATE) + SYNC,
        "query": query(LATE),
        "rollback": query(f"ROLLBACK; {LATE}"),
    }[then]
    replies = client.ask(flight)
    assert_timed_out(replies)
    assert (replies.kinds, replies.status) == ("EZ", "I")
    carries_on()


def test_a_block_with_a_suspended_portal_is_rolled_back_cleanly(client, shop, carries_on):
    client.run("BEGIN")
    cursor = parse(deadline_in(0.2) + "SELECT * FROM items") + bind() + execute(rows=1)
    client.ask(extended(INSERT) + cursor + FLUSH, until="s")
    shop.wait_for(client.pid, "state = 'idle'")
    replies = client.ask(execute(rows=1) + SYNC)
    assert_timed_out(replies, "E")
    assert replies.kinds == "EZ"
    assert_timed_out(client.query("COMMIT"))
    carries_on()


def test_a_commit_within_the_grace_goes_through(start_proxy, postgres, proxied, shop):
    client = proxied(start_proxy(postgres, "--cancel-grace", "1min"))
    for insert, send in [(INSERT, client.query), (NEXT, client.extended)]:
        client.run(f"BEGIN; {insert}")
        send(deadline_in(0.01))
        time.sleep(0.1)
        assert send("COMMIT").commands == ["COMMIT"]
    assert shop.added() == [10, 12]
