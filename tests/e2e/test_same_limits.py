"""A budget that has not run out changes no result, whatever the session does with its limits."""

import time

import pytest

from tests.e2e.differential import assert_same
from tests.e2e.helpers import LIMITS, SLEEP, assert_timed_out, takes, timeout
from tests.support.wire import (
    COPY_DONE,
    FLUSH,
    SYNC,
    bind,
    copy_data,
    execute,
    extended,
    parse,
    query,
)

SWALLOWING_TRIGGER = """
CREATE TABLE scratch (id int);
CREATE FUNCTION pg_temp.count_it() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    BEGIN UPDATE items SET name = name || '+' WHERE id = 1; EXCEPTION WHEN OTHERS THEN NULL; END;
    RETURN NEW;
END $$;
CREATE TRIGGER count_it AFTER INSERT ON scratch FOR EACH ROW EXECUTE FUNCTION pg_temp.count_it()
"""


def test_a_trigger_that_swallows_errors_does_not_lose_its_write(
    postgres, start_proxy, tmp_path, proxied, direct, observer, send
):
    (tmp_path / "default.toml").write_text('[budget]\ndefault = "300ms"')
    client, holder = proxied(start_proxy(postgres, "--policies", tmp_path)), direct()
    client.run(SWALLOWING_TRIGGER)
    holder.run("BEGIN; SELECT FROM items WHERE id = 1 FOR UPDATE")
    assert_timed_out(send(client, "INSERT INTO scratch VALUES (1)"))
    holder.run("COMMIT")
    assert observer.run("SELECT name, (SELECT count(*) FROM scratch) FROM items WHERE id = 1") == [
        ("one", "0")
    ]


READERS = [
    "SELECT setting FROM pg_settings WHERE name = '{}'",
    'SELECT setting FROM "pg_catalog"."pg_settings" WHERE name = \'{}\'',
    "SELECT setting FROM pg_show_all_settings() WHERE name = '{}'",
    "SELECT current_setting('{}')",
    "select Pg_Catalog.Current_Setting('{}'::text, true)",
    "SELECT current_setting(name) FROM (VALUES ('{}')) names(name)",
    "SHOW {}",
]


@pytest.mark.parametrize("begin", ["", "BEGIN"], ids=["autocommit", "block"])
@pytest.mark.parametrize("name", ["statement_timeout", "lock_timeout"])
def test_saving_and_restoring_a_limit_does_not_keep_the_budget(client, send, begin, name):
    tag = f"/*deadline={time.time() + 60},lock_timeout='9s'*/ "
    for reader in READERS:
        client.run(begin)
        send(client, tag + "SELECT 1")
        saved = send(client, tag + reader.format(name)).value
        send(client, f"{tag}SET {name} = '1h'")
        send(client, f"{tag}SET {name} = '{saved}'")
        client.run(begin and "COMMIT")
        assert (saved, client.value(f"SHOW {name}")) == ("0", "0"), reader


def test_every_way_to_read_a_limit_sees_the_sessions_own(same_anywhere):
    @same_anywhere
    def _(client, tag):
        for sql in [
            "SELECT 1; SHOW statement_timeout",
            "DO $$ BEGIN RAISE NOTICE '%', current_setting('statement_timeout'); END $$",
            "COPY (SELECT current_setting('statement_timeout')) TO STDOUT",
        ]:
            client.run(tag("SELECT 1"))
            client.run(tag(sql))
        client.extended(tag("SELECT current_setting($1)"), "statement_timeout")


@pytest.mark.parametrize("lock", ["", "/*lock_timeout='4s'*/"], ids=["budget", "lock-budget"])
def test_a_pipeline_right_after_a_select_under_a_stricter_lock_timeout(shop, proxy, lock):
    select, insert = lock + timeout("5s") + "SELECT 1", lock + timeout("3s") + "INSERT INTO items"

    def conversation(client, _):
        for key in range(10, 20):
            client.extended(select)
            client.ask(extended(select) + extended(f"{insert} VALUES ({key}, 'x')") + SYNC)

    assert_same(shop, proxy, conversation, None, lock_timeout="1s")


def test_short_budgets_of_a_pipeline_do_not_reach_its_long_one(client):
    flight = extended(timeout("100ms") + "SELECT 1") + extended(timeout("50ms") + "SELECT 1")
    flight += extended(timeout("5s") + "SELECT pg_sleep(0.2)") + SYNC
    client.extended(timeout("100ms") + "SELECT 1")
    assert client.ask(flight).commands == ["SELECT 1"] * 3


def test_a_limit_that_a_pipeline_lifted_for_itself_holds_again_after_it(proxied, send):
    client = proxied(statement_timeout="100")
    client.run("CREATE TEMP VIEW nap AS " + SLEEP + "::text")
    select = timeout("5s") + "SELECT 1"
    lift = parse("SET LOCAL statement_timeout = 0") + bind() + execute()
    client.ask(extended("BEGIN") + lift + extended(select) + extended("COMMIT") + SYNC)
    client.ask(lift + extended(select) + SYNC)
    with takes(0.099, 3):
        assert send(client, timeout("5s") + "SELECT * FROM nap").sqlstates == ["57014"]


def test_a_batch_behind_a_slow_statement_keeps_the_sessions_limit(postgres, start_proxy, proxied):
    client = proxied(start_proxy(postgres, "--give-up-after", "100ms"))
    client.run(timeout("1s") + "SELECT 1")
    client.run("SET statement_timeout = '4s'")
    batch = ["SELECT pg_sleep(0.4)", timeout("1s") + "SELECT 1", LIMITS]
    assert client.ask(b"".join(map(extended, batch)) + SYNC).rows[-1] == ("4s", "0")


def test_the_timeout_of_an_earlier_statement_does_not_time_a_late_sync(client):
    batch = [timeout("200ms") + "SELECT 1", "INSERT INTO slow_to_commit VALUES (0.4)"]
    client.ask(b"".join(map(extended, batch)) + FLUSH, "C", 2)
    assert client.ask(SYNC).kinds == "Z"


def test_copy_data_is_never_dropped_for_a_retry(client, shop):
    client.run("SET ROLE scram_user")
    client.run(timeout("5s") + "SELECT 1")
    shop.observer.run("REVOKE EXECUTE ON FUNCTION set_config FROM PUBLIC")
    try:
        start = query(timeout("5s") + "COPY items FROM STDIN") + copy_data("4\ta\n")
        replies = client.ask(start, "GE")
        replies += client.ask(copy_data("5\tb\n") + COPY_DONE)
    finally:
        shop.observer.run("GRANT EXECUTE ON FUNCTION set_config TO PUBLIC")
    assert (replies.sqlstates, shop.added()) == (["42501"], [])
