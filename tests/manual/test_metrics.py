"""docs/metrics.md, as printed. tests/monitoring checks its names of metrics and alerts."""

import json
import re
import shutil
from pathlib import Path

import psycopg
import pytest

from pgdeadline.session.outcomes import OUTCOMES
from tests.support.prometheus import promtool
from tests.support.wait import wait_until

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/metrics.md").read_text()


def printed(language):
    return re.search(rf"(?s)```{language}\n(.*?)```", PAGE)[1]


def test_prometheus_takes_the_settings(tmp_path):
    shutil.copy(ROOT / "configs/prometheus/alerts.yml", tmp_path)
    (tmp_path / "prometheus.yml").write_text(printed("yaml"))
    assert "1 rule files found" in promtool("check", "config", tmp_path / "prometheus.yml")


def test_the_log_line_has_the_fields_shown(proxy):
    with proxy.connect() as connection, pytest.raises(psycopg.errors.QueryCanceled):
        connection.execute("select pg_sleep(5), 'x' /*timeout='50ms',request_id='r-manual'*/")
    line = json.loads(wait_until(lambda: re.search(r".*r-manual.*\n", proxy.log()))[0])
    shown = json.loads(printed("json"))
    assert list(line) == list(shown)
    for field in ("level", "message", "cause", "sqlstate", "statement"):
        assert line[field] == shown[field]


def test_every_outcome_is_named():
    assert set(OUTCOMES) <= set(re.findall(r"`(\w+)`", PAGE))
