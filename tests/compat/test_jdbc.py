"""Debian's JDBC driver. The scenarios are in programs/Jdbc.java."""

import pytest

from tests.compat.runtimes import PROGRAMS, java, jdbc_url, report

OPTIONS = [
    "prepareThreshold=5",
    "prepareThreshold=1&reWriteBatchedInserts=true",
    "autosave=always",
    "preferQueryMode=simple",
]


@pytest.fixture(scope="session")
def seen(postgres, proxy, scratch):
    direct = jdbc_url(postgres, scratch) + "&sslmode=disable"
    urls = {"DIRECT_URL": direct, "PROXY_URL": jdbc_url(proxy, scratch)}
    return report(java(PROGRAMS / "Jdbc.java", *OPTIONS, **urls))


@pytest.mark.parametrize("tag", ["untagged", "tagged"])
@pytest.mark.parametrize("options", OPTIONS)
def test_ordinary_work_is_as_on_a_direct_connection(seen, options, tag):
    assert not seen[f"{options} direct"].startswith("crashed")
    assert seen[f"{options} {tag}"] == seen[f"{options} direct"]


@pytest.mark.parametrize("options", OPTIONS)
def test_a_budget_stops_the_statement_and_keeps_the_connection(seen, options):
    assert seen[f"{options} budget"] == "[57014, 57014, [2]]"


@pytest.mark.parametrize("between", ["", ", error caught"])
@pytest.mark.parametrize("options", OPTIONS)
def test_an_idle_transaction_never_looks_committed(seen, options, between):
    assert seen[f"{options} idle{between}"] == "[57014, [2]]"


def test_the_drivers_own_timeout_cancels_through_the_proxy(seen):
    assert seen["setQueryTimeout"] == "[57014, [1]]"
