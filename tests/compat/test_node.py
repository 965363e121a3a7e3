"""node-postgres, pg-cursor and postgres.js. The scenarios are in programs/drivers.cjs."""

import pytest

from tests.compat.runtimes import PROGRAMS, node, report


@pytest.fixture(scope="session")
def seen(postgres, proxy, scratch):
    urls = {"DIRECT_URL": postgres.url(database=scratch), "PROXY_URL": proxy.url(database=scratch)}
    return report(node(PROGRAMS / "drivers.cjs", **urls))


@pytest.mark.parametrize("tag", ["untagged", "tagged"])
@pytest.mark.parametrize("driver", ["pg", "postgres.js", "postgres.js unprepared"])
def test_ordinary_work_is_as_on_a_direct_connection(seen, driver, tag):
    result = seen[f"ordinary {driver} {tag}"]
    assert "crashed" not in result
    assert result["proxied"] == result["direct"]


@pytest.mark.parametrize(
    "way",
    [
        "pg simple",
        "pg extended",
        "pg-cursor",
        "postgres.js",
        "postgres.js transaction",
        "postgres.js pipeline",
    ],
)
def test_a_budget_stops_the_statement_and_keeps_the_connection(seen, way):
    assert seen[f"budget {way}"] == {"error": "57014", "sameBackend": True}


def test_a_budget_frees_a_connection_whose_client_only_stopped_waiting(seen):
    assert seen["query_timeout"] == {"error": "Query read timeout", "sameBackend": True}


@pytest.mark.parametrize("between", ["", ", error caught"])
@pytest.mark.parametrize("driver", ["pg", "postgres.js"])
def test_an_idle_transaction_never_looks_committed(seen, driver, between):
    assert seen[f"idle {driver}{between}"] == {"commit": "57014", "stored": [2]}


def test_a_cursor_left_open_past_its_deadline_never_looks_finished(seen):
    assert seen["idle cursor"] == {"rows": 1, "error": "57014", "next": [{"n": 1}]}
