"""A function saves the limit that the session had at that moment, however often it changes."""

import itertools

import pytest

from tests.e2e.helpers import LIMITS
from tests.e2e.savers import PEEK_AT_BOTH
from tests.support.pgbouncer import PgBouncer, knows_pgbouncer
from tests.support.wire import FLUSH, SYNC, extended

SAVER = """
CREATE FUNCTION save() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('SET statement_timeout = %L', current_setting('statement_timeout'));
  EXECUTE format('SET lock_timeout = %L', current_setting('lock_timeout'));
END $$;
CREATE FUNCTION change(value text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('SET LOCAL statement_timeout = %L', value);
  EXECUTE format('SET LOCAL lock_timeout = %L', value);
END $$"""
TAG = "/*timeout='20s',lock_timeout='9s'*/ "
SAVE, READ = TAG + "SELECT save()", TAG + "SELECT 1"
OTHER = "/*timeout='10s',lock_timeout='9s'*/ SELECT save()"
LONGER = "/*timeout='21s',lock_timeout='10s'*/ SELECT 1"
LIFT, LIFT_HERE = "SET {} = 0", "SET LOCAL {} = 0"
CALL_LIFT, CALL_TIGHTEN = "SELECT change('0')", "SELECT change('25s')"
SCRIPTS = [
    *[
        ["BEGIN", first, "SET LOCAL {} = '25s'", second, "SET LOCAL {} = '1h'", third, "COMMIT"]
        for first, second, third in itertools.product([SAVE, READ], repeat=3)
    ],
    ["BEGIN", "SAVEPOINT a", LIFT_HERE, READ, "ROLLBACK TO a", SAVE, "COMMIT"],
    ["BEGIN", SAVE, "SAVEPOINT a", LIFT, READ, "ROLLBACK TO a", "COMMIT"],
    [SAVE, "BEGIN", READ, "SAVEPOINT a", LIFT, READ, "ROLLBACK TO a", "COMMIT"],
    [SAVE, "BEGIN", READ, LIFT, READ, "SELECT 1 / 0", "COMMIT"],
    [SAVE, "BEGIN", "RESET {}", READ, "SELECT 1 / 0", "COMMIT"],
    ["BEGIN", *[LIFT_HERE, READ] * 20, "SET LOCAL {} = '25s'", SAVE, "COMMIT"],
    ["BEGIN", *[LIFT_HERE, READ, "SET LOCAL {} = '25s'", READ] * 10, LIFT_HERE, SAVE, "COMMIT"],
    *[
        ["BEGIN", first, change, second, "COMMIT"]
        for first, second in [(SAVE, READ), (READ, SAVE)]
        for change in (CALL_LIFT, CALL_TIGHTEN)
    ],
    ["BEGIN", "SAVEPOINT a", TAG + CALL_TIGHTEN, OTHER, "ROLLBACK TO a", SAVE, "COMMIT"],
    ["BEGIN", READ, TAG + CALL_LIFT, "SAVEPOINT a", SAVE, "COMMIT"],
    *[
        [SAVE, "BEGIN", change, *last, "COMMIT"]
        for change in (CALL_LIFT, CALL_TIGHTEN)
        for last in ([READ], [SAVE], [READ, "SELECT 1 / 0"])
    ],
]


@pytest.mark.parametrize("way", ["direct", "pooled", "without set_config"])
def test_the_session_is_left_with_the_limits_of_a_direct_connection(
    postgres, proxy, database, servers, start_proxy, log_in, send, way
):
    postgres.sql(SAVER, database=database)
    if way == "without set_config":
        postgres.sql("REVOKE EXECUTE ON FUNCTION set_config FROM PUBLIC", database=database)
    if way == "pooled":
        proxy = knows_pgbouncer(start_proxy(servers.enter_context(PgBouncer(postgres, "session"))))

    def play(client, script):
        client.run("SET statement_timeout = '30s'; SET lock_timeout = '40s'")
        return [send(client, sql).sqlstates for sql in script], client.run(LIMITS)

    ours, direct = [log_in(to, database=database, user="scram_user") for to in (proxy, postgres)]
    both = itertools.product(["statement_timeout", "lock_timeout"], SCRIPTS)
    for script in dict.fromkeys(tuple(sql.format(name) for sql in steps) for name, steps in both):
        assert play(ours, script) == play(direct, script), script


@pytest.mark.parametrize(
    "script",
    [
        ["BEGIN", [TAG + CALL_LIFT, OTHER], "COMMIT"],
        [[TAG + CALL_LIFT, OTHER]],
        [
            "SET lock_timeout = '1h'",
            "BEGIN",
            SAVE,
            ["SET LOCAL lock_timeout = 0", LONGER, SAVE],
            "COMMIT",
        ],
        [
            *[READ, "SET statement_timeout = '25s'", READ, "SET statement_timeout = 0"],
            *["BEGIN", "SAVEPOINT a", ["RELEASE b", READ], "ROLLBACK TO a", SAVE, "COMMIT"],
        ],
    ],
    ids=["in a block", "in autocommit", "two unanswered", "skipped"],
)
def test_a_pipeline_goes_by_the_limits_that_the_server_had(
    postgres, database, start_proxy, log_in, script
):
    postgres.sql(SAVER, database=database)

    def play(client):
        client.run("SET statement_timeout = '5s'; SET lock_timeout = '5s'")
        client.run(READ)
        for step in script:
            batch = step if isinstance(step, list) else [step]
            client.ask(b"".join(map(extended, batch)) + SYNC)
        return client.run(LIMITS)

    proxy, direct = start_proxy(postgres), play(log_in(postgres, database=database))
    for _ in range(2):  # the second time, it has seen that Flush is answered
        client = log_in(proxy, database=database)
        assert play(client) == direct
        client.send(extended(READ) + FLUSH)
        client.until("C")


PIPELINES = [
    # First, while the proxy has yet to see that Flush is answered.
    [*[READ, LONGER] * 15, LONGER.replace("SELECT 1", "SELECT change('1h')"), SAVE],
    ["BEGIN", SAVE, TAG + CALL_TIGHTEN, "COMMIT"],
    ["BEGIN", TAG + "SELECT change('1h')", OTHER, "COMMIT"],
    [TAG + "SELECT change('1h')", OTHER],
    [SAVE, TAG + CALL_TIGHTEN, OTHER.replace("save()", "1"), "SELECT 1"],
    ["BEGIN", "SET lock_timeout = '15s'", *[READ, LONGER] * 15, OTHER, "COMMIT"],
    ["BEGIN", "SET lock_timeout = '1h'", SAVE, *[LONGER, READ] * 15, "COMMIT"],
    # More own limits than there are values close to the budget.
    [
        "BEGIN",
        *[sql for own in range(100, 140) for sql in (f"SELECT change('{own}s')", READ)],
        *["SELECT change('1h')", SAVE, "COMMIT"],
    ],
]


@pytest.mark.parametrize("pooled", [False, True], ids=["direct", "pooled"])
def test_one_function_in_a_pipeline_changes_a_limit_and_another_saves_it(
    postgres, database, servers, start_proxy, log_in, pooled
):
    def play(to, pipeline):
        with log_in(to, database=database) as client:
            client.run("SET statement_timeout = '30s'; SET lock_timeout = '40s'")
            client.run(READ)
            replies = client.ask(b"".join(map(extended, pipeline)) + SYNC)
            return replies.sqlstates, client.run(LIMITS)

    postgres.sql(SAVER, database=database)
    server = servers.enter_context(PgBouncer(postgres, "session")) if pooled else postgres
    proxy = knows_pgbouncer(start_proxy(server)) if pooled else start_proxy(server)
    for pipeline in PIPELINES:
        assert play(proxy, pipeline) == play(postgres, pipeline), pipeline


def test_savepoints_do_not_lengthen_a_budget(proxy, database, log_in):
    client, seen = log_in(proxy, database=database), set()
    for sql in [PEEK_AT_BOTH, TAG + "SELECT peek()", "BEGIN"]:
        client.run(sql)
    client.run("SET LOCAL statement_timeout = '1h'; SAVEPOINT a")
    for _ in range(5):
        seen.add(client.value(TAG + "SELECT peek()").split()[1])
        client.run("ROLLBACK TO a")
    assert seen == {"9001ms"}


def test_an_error_names_the_budget_that_was_asked_for(postgres, proxy, database, log_in):
    holder, client = [log_in(to, database=database) for to in (postgres, proxy)]
    holder.run("SELECT pg_advisory_lock(1)")
    tag = "/*timeout='20s',lock_timeout='50ms'*/ "
    for sql in ["BEGIN", tag + "SELECT 1", "SET LOCAL lock_timeout = '1h'", tag + "SELECT 1"]:
        client.run(sql)
    client.run("SAVEPOINT a")
    (error,) = client.query(tag + "SELECT pg_advisory_lock(1)").errors
    assert "the lock budget of 50ms " in error["D"]
