"""clients/node with knex, Drizzle, Prisma and OpenTelemetry. See programs/orms/orms.cjs."""

import json

import pytest

from tests.compat.runtimes import ORMS, node, orm_modules, report

SCHEMA = """
CREATE TABLE items (id int PRIMARY KEY);
CREATE VIEW echo AS SELECT id, current_query() AS text FROM generate_series(1, 2) id;
CREATE VIEW slow AS SELECT 1 AS id FROM pg_sleep(30);
"""
pytestmark = pytest.mark.parametrize("postgres", ["system"], indirect=True)
each_orm = pytest.mark.parametrize("orm", ["knex", "drizzle", "prisma"])


@pytest.fixture(scope="module")
def seen(postgres, proxy):
    name = postgres.create_database()
    try:
        postgres.sql(SCHEMA, database=name)
        env = {"PROXY_URL": proxy.url(database=name), "NODE_PATH": str(orm_modules())}
        yield report(node(ORMS / "orms.cjs", **env))
    finally:
        postgres.drop_database(name)


@each_orm
def test_a_lazy_query_carries_its_deadline(seen, orm):
    deadlines = seen[orm]["deadlines"]
    assert len(deadlines) == 11
    assert deadlines == {way: [1] for way in deadlines}


@each_orm
def test_no_query_gets_a_deadline_that_is_not_its_own(seen, orm):
    assert seen[orm]["crowd"] == [[1], [], [3], [], [5]]
    assert seen[orm]["noDeadline"] == []
    assert seen[orm]["job"]


@each_orm
def test_a_timeout_is_a_504_and_costs_the_pool_nothing(seen, orm):
    late = dict.fromkeys(["query", "raw", "transaction", "late commit", "late begin"], 504)
    assert seen["statuses"][orm] == late | {"busy": 503, "mistake": 500, "afterwards": 200}
    assert seen["statuses"]["stored"] == []


def test_prisma_joins_only_the_queries_of_one_request(seen):
    assert seen["statuses"]["batch"] == 504
    assert seen["prismaBatches"] == {
        "spent first": ["rejected", "fulfilled"],
        "spent last": ["fulfilled", "rejected"],
        "one request is still joined": True,
        "unlike queries": [[1], [2]],
        "transactions": [[1], [2]],
        "interactive transactions": [[1], [2]],
        "a list of two scopes": [1],
    }


def test_a_returned_query_is_neither_started_nor_changed(seen):
    assert seen["staysLazy"] == {"knex": [1], "drizzle": [1], "shared": [[1], []], "stored": []}


def test_prepared_statements_are_stopped(seen):
    assert seen["namedStatements"] == ["57014", "57014"]


def test_a_hint_of_knex_stays_the_first_comment(seen):
    assert seen["hint"].startswith("select /*+ SeqScan(echo) *//*deadline='4000000000001'*/ ")


@pytest.mark.parametrize("way", ["knex's afterCreate", "Drizzle's replicas", "Prisma and its pool"])
def test_other_ways_to_set_it_up_work(seen, way):
    assert seen["setUps"][way] == {"result": [1], "warnings": []}


@pytest.mark.parametrize("orm", ["Prisma", "Drizzle"])
def test_a_hook_on_the_pool_alone_works_and_says_what_it_lacks(seen, orm):
    outcome = seen["setUps"][f"only {orm}'s pool"]
    assert outcome["result"] == [1]
    [warning] = outcome["warnings"]
    assert "call instrument() on" in warning
    assert orm in warning
    assert len(seen["warnings"]) == 2


def test_a_hook_that_cannot_work_says_so(seen):
    causes = ["client: 'pg'", "node-postgres", "adapter-pg", "cannot work with Prisma 7.", "before"]
    for message, cause in zip(seen["setUps"]["refusals"], causes, strict=True):
        assert cause in message


def test_each_query_carries_the_trace_of_its_own_caller(seen):
    traces = seen["traces"]
    spans = [*traces["crowd"], traces["request"]]
    assert len({span["active"] for span in spans}) == 13
    assert [span["sent"] for span in spans] == [span["active"] for span in spans]
    assert traces["given"]["sent"] == "given"
    assert traces["switched off"]["sent"] is None


def test_tags_stay_out_of_the_names_of_spans(seen):
    assert seen["traces"]["names"] == ["pg.query:SELECT", "pg.query:BEGIN"]
    assert seen["traces"]["late"] == ["57014", "57014"]


def test_the_proxy_logs_the_trace_that_the_service_started(seen, proxy, wait_until):
    trace_id = seen["traces"]["stopped"]["active"].split("-")[1]
    wait_until(lambda: trace_id in proxy.log())
    [line] = [line for line in proxy.log().splitlines() if trace_id in line]
    assert json.loads(line)["trace_id"] == trace_id
