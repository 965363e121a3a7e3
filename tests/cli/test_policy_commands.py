import os
import re
from pathlib import Path

import pytest

from pgdeadline.cli.check import check
from pgdeadline.cli.main import main

ROOT = Path(__file__).parents[2]
CONFIG = str(ROOT / "configs/pgdeadline.toml")


@pytest.fixture
def command(capsys, monkeypatch):
    for name in [name for name in os.environ if name.startswith(("PG", "DATABASE_URL"))]:
        monkeypatch.delenv(name)
    monkeypatch.setattr("pgdeadline.cli.main.set_up_logging", lambda *_: None)

    def run(*arguments, status=0):
        assert main([str(each) for each in arguments]) == status
        return re.sub(" +", " ", "".join(capsys.readouterr()))

    return run


def test_the_shipped_configs_pass(command):
    assert "6 valid tenant files" in command("check", "--config", CONFIG)
    assert "valid." in command("check", "--config", CONFIG, "--upstream", "postgres://127.0.0.1")


def test_the_example_in_the_docs_passes(command, tmp_path):
    example = re.search(r"(?s)```toml\n(.*?)```", (ROOT / "docs/policies.md").read_text())[1]
    (tmp_path / "shop.toml").write_text(example)
    (tmp_path / "jobs.toml.txt").touch()
    said = command("check", "--policies", tmp_path)
    assert "1 valid tenant file." in said and "Ignored jobs.toml.txt" in said


@pytest.mark.parametrize(
    ("mode", "sql", "expected"),
    [
        ("enforce", "ALTER TABLE t ADD c int", "waits 160ms for a lock, and is tried again"),
        ("observe", "ALTER TABLE t ADD c int", "protect only observes"),
        ("enforce", "ALTER TABLE t ADD c int; ALTER TABLE u ADD c int", "and then gets 55P03"),
        ("enforce", "ALTER TABLE t ADD c int /*lock_timeout='3s'*/", "a lock budget of its own"),
        ("enforce", "SELECT 1", None),
        ("off", "ALTER TABLE t ADD c int", None),
    ],
)
def test_explain_says_what_protect_does_to_ddl(command, mode, sql, expected):
    said = command("explain", "--user", "web", f"--protect={mode}", sql)
    assert expected in said if expected else "protect" not in said


def test_check_reports_settings_and_every_file(command, tmp_path):
    (tmp_path / "a.toml").write_text("budget.max = 5000")
    (tmp_path / "b.toml").write_text('"\\u001b[2J" = 1')
    said = command("check", "--policies", tmp_path, "--connect-timeout", "5000", status=2)
    setting, first, second = said.splitlines()
    assert "connect_timeout" in setting and "a.toml: [budget] max" in first
    assert "b.toml" in second and second.isprintable()


def test_policies_are_checked_in_a_shell_that_names_the_replicas(tmp_path, capsys):
    (tmp_path / "a.toml").write_text('budget.max = "5s"')
    flags, environ = {"policies": tmp_path}, {"PGDEADLINE_METRICS": "10.0.0.11,10.0.0.12"}
    assert check(flags, environ, None) == 0
    assert check(flags | {"upstream": "postgres://127.0.0.1:1"}, environ, None) == 2
    assert "only show, cancel, top and advise take a list" in capsys.readouterr().err


def test_serve_refuses_a_missing_folder(command, tmp_path):
    flags = "--upstream", "postgres://127.0.0.1:1", "--listen", "127.0.0.1:0", "--metrics", "off"
    assert "No such file" in command("serve", *flags, "--policies", tmp_path / "no", status=2)


@pytest.mark.parametrize(
    ("user", "sql", "expected"),
    [
        ("web", "SELECT 1", "budget 2s default, from interactive.toml [budget]"),
        ("web", "SELECT 1", "lock budget 500ms lock, from interactive.toml [budget]"),
        ("web_eu", "SELECT 1 /*timeout=1h*/", "budget 10s max, from"),
        ("web", "SELECT 1 /*timeout=1s*/", "budget 1s the timeout tag"),
        ("web", "SELECT 1 /*route=autocomplete*/", '200ms max, from interactive.toml [routes."au'),
        ("web", "SELECT 1 /*route='admin/x'*/", "budget 8s"),
        ("web", "SELECT 1 /*timeout=1ms*/", "never runs"),
        ("web", "SELECT 1 /*timeout=30*/", "bare number"),
        ("web", "SELECT 1 /*tenant=jobs*/", "ignored: tenant_tags of interactive.toml"),
        ("web", "COMMIT /*timeout=0ms*/", "clean-up"),
        ("web", "CREATE TABLE t ()", "default spares"),
        ("web", "CALL p()", "cannot be set in autocommit"),
        ("jobs", "SELECT 1", "budget 30s"),
        ("reports", "SELECT 1 /*route=dashboards*/", "budget 15s"),
        ("migrations", "ALTER TABLE t ADD c int", "lock budget 2s"),
        ("migrations", "CREATE INDEX CONCURRENTLY ON t (c)", "lock budget cannot be set"),
        ("migrations", "CREATE INDEX CONCURRENTLY ON t (c)", "nothing limits this statement"),
        ("migrations", "ALTER TABLE t ADD c int", "only its lock waits are limited"),
        ("al", "SELECT 1", "nothing is stopped"),
    ],
)
def test_explain(command, user, sql, expected):
    assert expected in command("explain", "--config", CONFIG, "--user", user, sql)


@pytest.mark.parametrize(
    ("typed", "shown"), [('"always"', "always"), ('" ALWAYS"', "always"), ("false", "false")]
)
def test_explain_shows_set_local(command, tmp_path, typed, shown):
    (tmp_path / "default.toml").write_text(f"budget.set_local = {typed}")
    assert "1 valid tenant file." in command("check", "--policies", tmp_path)
    said = command("explain", "--policies", tmp_path, "--user", "web", "SELECT 1")
    assert f"set_local {shown} default.toml [budget]" in said


def test_top_and_advise_need_metrics_but_no_upstream(command):
    assert "metrics is off" in command("top", "--metrics", "off", status=2)
    assert "at most 100" in command("advise", "--tenant", "a", "--percentile", "101", status=2)


def test_check_warns_of_files_that_load_but_look_wrong(command, tmp_path):
    (tmp_path / "empty.toml").write_text("\ufeff\n")
    (tmp_path / "hidden.toml").write_text('[match]\nuser = "shop\u200b"\n[routes."a\u2013b"]')
    (tmp_path / "fine.toml").write_text('# a\xa0b\nmatch.user = ["café", "магазин", "店"]')
    output = command("check", "--policies", tmp_path)
    assert "3 valid" in output and "empty.toml: is empty" in output and "fine.toml" not in output
    assert "line 2 has U+200B" in output and "line 3 has U+2013 (en dash)" in output


@pytest.mark.parametrize(
    ("line", "status", "expected"),
    [
        ('upstream\xa0= "postgres://a:secret@db"', 2, "line 2 has U+00A0 (no-break space)"),
        ('"workers\u200b" = 2', 2, "line 2 has U+200B"),
        ('log_level = "inf\u043e"', 2, "line 2 has U+043E"),
        ('upstream = "postgres://a:secret\u2013@db/shop\u200b"', 0, "line 2 has U+200B"),
        ("", 0, "has no settings"),
    ],
)
def test_check_names_what_is_odd_in_the_settings(command, tmp_path, line, status, expected):
    (file := tmp_path / "settings").write_text(f"\n{line}\n")
    output = command("check", "--config", file, "--policies", tmp_path, status=status)
    assert expected in output and "secret" not in output


@pytest.mark.parametrize(
    ("key", "route", "expected"),
    [
        ("/a/:id", "/a/=id", 'budget 1s max, from default.toml [routes."/a/:id"]'),
        ("/a/:id", "/a/:id", 'budget 1s max, from default.toml [routes."/a/:id"]'),
        ("/a/=id", "/a/:id", 'write this route as /a/=id, which gets default.toml [routes."/a/=id'),
    ],
)
def test_explain_knows_both_spellings_of_a_route(command, tmp_path, key, route, expected):
    (tmp_path / "default.toml").write_text(f'routes."{key}".max = "1s"\nroutes."*".max = "2s"')
    said = command("explain", "--policies", tmp_path, "--user", "al", f"/*route='{route}'*/ SELECT")
    assert expected in said and ("Note" in said) == ("=" in key)
