"""A budget never loosens a limit of the session, and never outlives its statement."""

import pytest

from tests.e2e.helpers import LIMITS, SLEEP, milliseconds, takes, timeout
from tests.support.wait import wait_until
from tests.support.wire import SYNC, extended, function_call, query

LOOSE = "/*timeout='1min',lock_timeout='54s'*/ "
STRICT = [("7s", "3s")]
OWN = [("10min", "5min")]
CURRENT_SETTING, SET_CONFIG = 2077, 2078  # fixed OIDs of built-in functions


def set_both(template, limits=STRICT):
    names = ["statement_timeout", "lock_timeout"]
    return [template.format(*pair) for pair in zip(names, limits[0], strict=True)]


def assert_strict_limits_hold(client, send):
    assert send(client, LOOSE + LIMITS).rows == STRICT
    client.run("BEGIN")
    assert send(client, LOOSE + LIMITS).rows == STRICT
    assert send(client, LIMITS).rows == STRICT
    client.run("COMMIT")


def test_a_roles_limits_stay_in_force(proxied, shop, send):
    role = f"ALTER ROLE md5_user IN DATABASE {shop.name} "
    try:
        for sql in set_both(role + "SET {} = '{}'"):
            shop.observer.run(sql)
        assert_strict_limits_hold(proxied(user="md5_user"), send)
    finally:
        shop.observer.run(role + "RESET ALL")


@pytest.mark.parametrize(
    "startup",
    [
        {"options": "-c statement_timeout=7s --lock-timeout=3000"},
        {"statement_timeout": "7000", "lock_timeout": "3s"},
    ],
    ids=["options", "keys"],
)
def test_limits_from_the_startup_packet_stay_in_force(proxied, send, startup):
    assert_strict_limits_hold(proxied(**startup), send)


SETTERS = {
    "set": "SET {} = '{}'",
    "quoted-set": "set session \"{}\" to '{}'",
    "set_config": "SELECT set_config('{}', '{}', false)",
    "function": "SELECT tighten()",
    "do": "DO $$ BEGIN SET {} = '{}'; END $$",
    "several": "SELECT 1; SET {} = '{}'; SELECT 2",
}


@pytest.mark.parametrize("setter", SETTERS.values(), ids=SETTERS)
@pytest.mark.parametrize("tag", ["", LOOSE], ids=["untagged", "tagged"])
def test_limits_set_during_the_session_stay_in_force(client, send, setter, tag):
    for block in [False, True]:
        client.run("RESET ALL; BEGIN" if block else "RESET ALL")
        send(client, LOOSE + "SELECT 1")
        for sql in set_both(setter):
            assert (
                client.query(tag + sql) if "; S" in sql else send(client, tag + sql)
            ).errors == []
        assert send(client, LOOSE + LIMITS).rows == STRICT
        assert send(client, LIMITS).rows == STRICT
        client.run("COMMIT")
        assert send(client, LIMITS).rows == STRICT


def test_limits_set_by_a_function_call_message_stay_in_force(client, send):
    send(client, LOOSE + "SELECT 1")
    client.ask(function_call(SET_CONFIG, "statement_timeout", "7s", "false"))
    client.ask(function_call(SET_CONFIG, "lock_timeout", "3s", "false"))
    assert_strict_limits_hold(client, send)


def test_limits_set_earlier_in_the_same_batch_stay_in_force(client):
    flight = b"".join(map(extended, set_both("SET {} = '{}'")))
    replies = client.ask(extended(LOOSE + "") + flight + extended(LOOSE + LIMITS) + SYNC)
    assert replies.rows == STRICT


@pytest.mark.parametrize("setter", ["SET LOCAL {} = '{}'", "SELECT set_config('{}', '{}', true)"])
def test_local_limits_stay_in_force_until_their_transaction_ends(client, send, setter):
    client.run("BEGIN")
    send(client, LOOSE + "SELECT 1")
    for sql in set_both(setter):
        send(client, LOOSE + sql)
    assert send(client, LOOSE + LIMITS).rows == STRICT
    send(client, timeout("2s") + "SELECT 1")
    assert send(client, LIMITS).rows == STRICT
    client.run("COMMIT")
    assert send(client, LIMITS).rows == [("0", "0")]
    assert 50_000 < milliseconds(send(client, LOOSE + LIMITS).rows[0][0]) <= 60_001


@pytest.mark.parametrize("undo", ["ROLLBACK", "ROLLBACK TO a", "RESET ALL"])
def test_limits_that_come_back_stay_in_force(proxied, send, undo):
    client = proxied(statement_timeout="7s", lock_timeout="3s")
    client.run("BEGIN; SAVEPOINT a; SET statement_timeout = 0; SET lock_timeout = 0")
    assert milliseconds(send(client, LOOSE + LIMITS).rows[0][0]) > 50_000
    send(client, undo)
    assert send(client, LOOSE + LIMITS).rows == STRICT


def test_limits_from_a_configuration_reload_stay_in_force(client, send, direct):
    admin, witness = direct(), direct()
    send(client, LOOSE + "SELECT 1")
    try:
        for sql in [*set_both("ALTER SYSTEM SET {} = '{}'"), "SELECT pg_reload_conf()"]:
            admin.run(sql)
        # A new session shows that the postmaster has finished signalling the old ones.
        wait_until(lambda: witness.run(LIMITS) == STRICT and direct().run(LIMITS) == STRICT)
        assert_strict_limits_hold(client, send)
    finally:
        for sql in [*set_both("ALTER SYSTEM RESET {}"), "SELECT pg_reload_conf()"]:
            admin.run(sql)
        wait_until(lambda: witness.run(LIMITS) == [("0", "0")])


def test_a_stricter_limit_of_the_session_fires_and_is_not_blamed_on_the_budget(proxied, send):
    client = proxied(statement_timeout="200")
    with takes(0.19):
        error = send(client, LOOSE + SLEEP).error
    assert (error["C"], error.get("D")) == ("57014", None)


def test_a_budget_tightens_a_looser_limit(proxied, send):
    client = proxied(statement_timeout="10min", lock_timeout="5min")
    statement, lock = map(milliseconds, send(client, LOOSE + LIMITS).rows[0])
    assert 0 < lock < statement <= 60_001


BRIEF = timeout("50ms")
ENDINGS = {
    "success": [BRIEF + "SELECT 1"],
    "error": [BRIEF + "SELECT 1 / 0"],
    "timeout": [BRIEF + SLEEP],
    "success-in-block": ["BEGIN", BRIEF + "SELECT 1"],
    "commit": ["BEGIN", BRIEF + "SELECT 1", "COMMIT"],
    "chain": ["BEGIN", BRIEF + "SELECT 1", "COMMIT AND CHAIN"],
    "rollback": ["BEGIN", BRIEF + "SELECT 1", "ROLLBACK"],
    "rollback-to": ["BEGIN", "SAVEPOINT a", BRIEF + "SELECT 1 / 0", "ROLLBACK TO a"],
    "release": ["BEGIN", "SAVEPOINT a", BRIEF + "SELECT 1", "RELEASE a"],
    # The savepoint could capture the budget, and bring it back.
    "savepoint-after": [
        "BEGIN",
        timeout("2s") + "SELECT 1",
        "SAVEPOINT a",
        "SELECT 1",
        "ROLLBACK TO a",
    ],
}


@pytest.mark.parametrize("script", ENDINGS.values(), ids=ENDINGS)
def test_a_budget_ends_with_its_statement(client, send, script):
    for sql in set_both("SET {} = '{}'", OWN):
        client.run(sql)
    for sql in script:
        replies = send(client, sql)
    if replies.status == "E":  # a busy machine may use up the budget
        client.run("ROLLBACK")
    assert send(client, "SHOW statement_timeout").value == "10min"
    assert send(client, LIMITS + ", pg_sleep(0.06)").rows == [(*OWN[0], "")]


@pytest.mark.parametrize("begin", ["", "BEGIN"], ids=["autocommit", "block"])
@pytest.mark.parametrize("last", [extended(LIMITS) + SYNC, query(LIMITS)], ids=["execute", "query"])
def test_a_budget_does_not_reach_later_statements_of_its_batch(proxied, begin, last):
    client = proxied(statement_timeout="10min", lock_timeout="5min")
    client.run(begin)
    assert client.ask(extended(LOOSE + "DELETE FROM orders") + last).rows == OWN


def test_a_short_budget_does_not_shrink_the_next(client, send):
    client.run("BEGIN")
    send(client, timeout("2s") + "SELECT 1")
    statement, lock = map(milliseconds, send(client, LOOSE + LIMITS).rows[0])
    assert statement > lock > 45_000


def test_a_short_budget_does_not_shrink_the_next_of_its_batch(client):
    flight = extended(timeout("2s") + "DELETE FROM orders") + extended(LOOSE + LIMITS) + SYNC
    statement, lock = map(milliseconds, client.ask(flight).rows[0])
    assert statement > lock > 45_000


def test_a_budget_ends_with_a_query_that_leaves_a_block_open(proxied, send):
    client = proxied(statement_timeout="10min", lock_timeout="5min")
    assert client.query(LOOSE + "SELECT 1; BEGIN; SELECT 2").status == "T"
    assert send(client, LIMITS).rows == OWN


def test_a_budget_does_not_reach_a_function_call(proxied):
    client = proxied(statement_timeout="10min")
    client.run("BEGIN")
    client.run(LOOSE + "SELECT 1")
    replies = client.ask(function_call(CURRENT_SETTING, "statement_timeout"))
    assert replies.of("V")[0].body.endswith(b"10min")
