"""docs/policies.md, as printed."""

import re
import shlex
from pathlib import Path

import pytest

from pgdeadline.cli.main import main
from pgdeadline.policy.keys import ROUTE, TABLES, TOP

PAGE = (Path(__file__).parents[2] / "docs/policies.md").read_text()
SHOP, RETRY, DENY = re.findall(r"(?ms)^```toml\n(.*?)^```", PAGE)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pgdeadline.cli.main.set_up_logging", lambda *_: None)
    (tmp_path / "tenants").mkdir()

    def run(command, **files):
        for name, text in files.items():
            (tmp_path / f"tenants/{name}.toml").write_text(text)
        assert main(shlex.split(command)[1:]) == 0
        return capsys.readouterr().out

    return run


def test_check_and_explain(run):
    assert "1 valid tenant file." in run(re.search(r"`(pgdeadline check .*?)`", PAGE)[1], shop=SHOP)
    command, shown = re.search(r"(?s)```console\n\$ (.*?)\n(.*?)\.\.\.\n```", PAGE).groups()
    assert run(command).startswith(shown)


@pytest.mark.parametrize(
    ("policy", "sql", "expected"),
    [(RETRY, "ALTER TABLE t ADD c int", "10 attempts"), (DENY, "SELECT 1", "it is denied")],
)
def test_the_other_examples(run, policy, sql, expected):
    said = run(f"pgdeadline explain --policies tenants --user web '{sql}'", default=policy)
    assert expected in said


def test_every_key_is_named():
    keys = {*TOP, *ROUTE, *(key for table in TABLES.values() for key in table)}
    assert keys <= set(re.findall(r"(?m)(?:`|^)(\w+)(?:`| = )", PAGE))
