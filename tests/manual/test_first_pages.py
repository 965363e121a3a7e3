"""The examples of the README, protect.md, incidents.md and commands.md, as printed.

Addresses and logins are replaced, and Python does the work of jq and curl.
tests/operate/test_incident.py plays the incident itself.
"""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest

from pgdeadline.cli import views
from pgdeadline.cli.main import main
from pgdeadline.cli.scratch.system import clean_env
from pgdeadline.sql.dialects import dialect
from pgdeadline.sql.fingerprint import fingerprint_of
from tests.operate.commands import address_of
from tests.operate.helpers import TOKEN, Operated, query_of
from tests.support.postgres import VERSIONS

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


def shell(script, folder=None, **env):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return subprocess.run(
        ["sh", "-ec", f'pgdeadline() {{ python -m pgdeadline "$@"; }}\n{script}'],
        env=clean_env() | {"PATH": path} | env,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


@pytest.fixture
def server(shared_postgres):
    return shared_postgres(VERSIONS[0])


def test_the_readme_starts_a_proxy_and_a_tag_stops_a_query(server, start_proxy):
    (serve, url), (psql, *error) = (each.splitlines() for each in blocks("README.md", "console"))
    *flags, _ = shlex.split(serve.removeprefix("$ pgdeadline serve"))
    proxy = start_proxy(server, *flags, f"postgresql://trust_user@localhost:{server.port}/postgres")
    ours = f"postgresql://trust_user@127.0.0.1:{proxy.port}/postgres"
    assert f"DATABASE_URL={ours}\n" in proxy.output()
    command = psql.replace("$ psql", str(server.program("psql")))
    done = shell(command.replace(url.removeprefix("DATABASE_URL="), ours))
    assert done.stderr.splitlines() == error


def test_the_readme_runs_an_app(server, tmp_path):
    app = (
        "import os, psycopg\n"
        "psycopg.connect(os.environ['DATABASE_URL']).execute('SELECT pg_sleep(9)')"
    )
    (tmp_path / "app.py").write_text(app)
    done = shell(blocks("README.md", "sh")[1], tmp_path, DATABASE_URL=server.url())
    assert re.search("the budget of (1s|1000ms) from the timeout setting", done.stderr), done


def test_the_readme_s_role_settings_are_valid(server):
    with server.connect() as connection, connection.transaction(force_rollback=True):
        connection.execute(f"CREATE ROLE shop; {blocks('README.md', 'sql')[0]}")
        found = connection.execute("SELECT rolconfig FROM pg_roles WHERE rolname = 'shop'")
        assert len(found.fetchone()[0]) == 2


@pytest.mark.parametrize("page", ["docs/protect.md", "docs/incidents.md"])
def test_serve_takes_the_flags(page):
    [line] = [each for each in blocks(page, "sh") if each.startswith("pgdeadline serve")]
    assert main(["check", *shlex.split(line)[2:], "--upstream", "postgresql://localhost/shop"]) == 0


def test_the_statements_share_the_fingerprint_shown():
    [statements] = blocks("docs/incidents.md", "sql")
    found = [fingerprint_of(s.encode(), dialect("UTF8", True)) for s in statements.splitlines()]
    assert len({each.id for each in found}) == 1
    assert f"`{found[0].text}`" in (ROOT / "docs/incidents.md").read_text()


def test_the_policies_and_commands_work(server, servers, tmp_path, monkeypatch, capsys):
    policy = "".join(blocks("docs/incidents.md", "toml"))
    policy = policy.replace("a211e8f914a3", query_of("SELECT 1"))
    proxy = Operated(server, tmp_path / "policies", policy, {}, "--monitor", server.url())
    servers.enter_context(proxy)
    with proxy.connect() as connection:
        connection.execute("SELECT pg_sleep(0.01)")
        with pytest.raises(psycopg.errors.InsufficientResources):
            connection.execute("SELECT 1")

    monkeypatch.setenv("PGDEADLINE_METRICS", address_of(proxy))
    monkeypatch.setenv("PGDEADLINE_ADMIN_TOKEN", TOKEN)
    script = "".join(blocks("docs/commands.md", "sh"))
    script = re.sub(r"10\.0\.0\.\d+(:\d+)?", address_of(proxy), script)
    said = []
    for words in re.findall(r"(?m)^pgdeadline ([^|\n]+)", script):
        assert main(shlex.split(words)) == 0
        said.append(capsys.readouterr().out)
    table, rows, by_query, by_route, from_list = said
    costliest = json.loads(rows)[0]["query"]
    assert costliest == query_of("SELECT pg_sleep(1)") and costliest in table
    assert "stopped 0, refuses new ones for 15min" in by_query and "stopped 0" in by_route
    assert "Refused for 15min more: --query a211e8f914a3" in from_list
    status, body = proxy.post(re.search(r"(/cancel\?.*)'", script)[1])
    assert (status, json.loads(body)) == (200, {"stopped": 0, "pipelined": 0})


@pytest.mark.parametrize(
    ("subject", "row"),
    [
        ("queries", views.QueryRow),
        ("sessions", views.ReplicaSession),
        ("blockers", views.BlockerRow),
        ("protection", views.ProtectionRow),
    ],
)
def test_help_explains_every_json_field(capsys, subject, row):
    with pytest.raises(SystemExit):
        main(["show", subject, "--help"])
    legend = capsys.readouterr().out.partition("fields of --json")[2]
    names = ", ".join(re.findall(r"(?m)^  (\w+(?:, \w+)*)", legend)).split(", ")
    assert sorted(names) == sorted(row.__annotations__)
