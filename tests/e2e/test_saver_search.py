"""The search for a function that saves a limit, behind a pooler that is not PgBouncer."""

import itertools

import pytest

from pgdeadline.protocol.own_sql import as_query
from pgdeadline.session.savers import FUNCTIONS_PER_PAGE, Savers
from tests.e2e.helpers import SLEEP, assert_timed_out, timeout
from tests.e2e.savers import ATOMIC, PEEK, SAVES_AND_RESTORES
from tests.support.fake_poolers import PgCat
from tests.support.wait import wait_until

_numbers = itertools.count()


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


def test_the_search_reads_a_body_that_is_stored_parsed(postgres, database, log_in):
    client, search = log_in(postgres, database=database), as_query(Savers().search(0))
    for name, found in [("'statement_timeout'", "again"), ("'work_mem'", None)]:
        client.run(ATOMIC.format(name))
        assert client.ask(search).rows[0][1] == found
