"""The example files of 0.1.0, from its configs/ and its docs, mean what they meant to 0.1.0."""

import json
import re

import pytest

from pgdeadline.cli.check import check
from tests.released.meaning import EXAMPLES, installed, meaning

MEANT = json.loads((EXAMPLES / "meaning.json").read_text())


@pytest.fixture
def examples(tmp_path):
    return installed(tmp_path)


def test_they_pass_check_without_a_warning(examples, capsys):
    for folder in examples.glob("*/tenants"):
        file = folder.with_name("pgdeadline.toml")
        assert check({"policies": folder}, {}, str(file) if file.exists() else None) == 0
    said = capsys.readouterr().out
    assert said.count("valid tenant files") == 3 and "Warning" not in said


def test_all_that_they_lose_is_the_lock_budget_that_nobody_asked_for(examples):
    expected = {group: dict(facts) for group, facts in MEANT.items()}
    for facts in expected.values():
        for where in [where for where, rule in facts.items() if " lock_share=0.9 " in rule]:
            facts[where] = facts[where].replace(" lock_share=0.9 ", " ")
            budgets = f"{where} budgets/locks"
            facts[budgets] = re.sub(r"/\S+", "/inf", facts[budgets])
    assert meaning(examples) == expected


def test_the_upgrade_step_brings_that_back(examples):
    for file in examples.glob("*/tenants/*.toml"):
        text = file.read_text()
        if not re.search(r"(?m)^lock =", text):
            text += "" if "[budget]\n" in text else "[budget]\n"
            file.write_text(text.replace("[budget]\n", '[budget]\nlock = "90%"\n'))
    assert meaning(examples) == MEANT
