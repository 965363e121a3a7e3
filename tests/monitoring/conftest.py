"""Two replicas under a load with every kind of trouble, and a Prometheus that scrapes them."""

from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import psycopg
import pytest

from tests.support.postgres import VERSIONS
from tests.support.prometheus import Prometheus
from tests.support.proxy import Proxy
from tests.support.wait import wait_until

RULES = Path(__file__).parents[2] / "configs/prometheus/alerts.yml"
TENANTS = {
    "shop": '[match]\nuser = "scram_user"\n[budget]\ndefault = "30s"\n[limits]\nconcurrency = 4\n',
    "jobs": 'mode = "observe"\n[match]\nuser = "md5_user"\n[budget]\ndefault = "5ms"\n',
}


def load(shop, jobs):
    jobs.execute("SELECT pg_sleep(0.02) /*route='export'*/")
    shop.execute("SELECT 1")
    shop.execute("SELECT 1 /*route='cart',timeout='20s'*/")
    shop.execute("SELECT 1 /*route='cart',timeout='30'*/")
    for sql in (
        "SELECT 1 / 0 /*route='cart'*/",
        "SELECT pg_sleep(20) /*route='search',timeout='20ms'*/",
        "SELECT 1 /*route='search',timeout='0ms'*/",
    ):
        with pytest.raises((psycopg.errors.QueryCanceled, psycopg.errors.DivisionByZero)):
            shop.execute(sql)


@pytest.fixture(scope="module")
def monitored(shared_postgres, tmp_path_factory):
    """One version of Postgres is enough: it has no bearing on a query of Prometheus."""
    postgres = shared_postgres(VERSIONS[0])
    policies = tmp_path_factory.mktemp("policies")
    for name, text in TENANTS.items():
        (policies / f"{name}.toml").write_text(text)
    with ExitStack() as stack:
        proxies = [stack.enter_context(Proxy(postgres, "--policies", policies)) for _ in range(2)]
        prometheus = stack.enter_context(Prometheus(proxies, RULES))
        clients = [
            [stack.enter_context(proxy.connect(user)) for user in ("scram_user", "md5_user")]
            for proxy in proxies
        ]

        def scraped_often():
            for shop, jobs in clients:
                load(shop, jobs)
            series = 'pgdeadline_statements_total{route="search",outcome="timeout"}'
            return len(prometheus.query(f"changes({series}[1m]) >= 3")) == len(proxies)

        wait_until(scraped_often, 60)
        yield SimpleNamespace(proxies=proxies, prometheus=prometheus)
