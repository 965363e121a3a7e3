"""The examples of the README and commands.md, and the files and SQL of incidents.md, as printed.

Addresses and logins are replaced.
"""

import json
import re
import shlex

import psycopg
import pytest

from pgdeadline.cli import views
from pgdeadline.cli.main import main
from pgdeadline.sql.dialects import dialect
from pgdeadline.sql.fingerprint import fingerprint_of
from tests.manual.helpers import ROOT, blocks, path_with, shell
from tests.operate.commands import address_of
from tests.operate.helpers import TOKEN, Operated, query_of
from tests.support.postgres import VERSIONS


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


def test_the_statements_share_the_fingerprint_shown():
    [statements] = blocks("docs/incidents.md", "sql")
    found = [fingerprint_of(s.encode(), dialect("UTF8", True)) for s in statements.splitlines()]
    assert len({each.id for each in found}) == 1
    assert f"`{found[0].text}`" in (ROOT / "docs/incidents.md").read_text()


def test_the_policies_and_commands_work(server, servers, tmp_path):
    policy = "".join(blocks("docs/incidents.md", "toml"))
    policy = policy.replace("a211e8f914a3", query_of("SELECT 1"))
    proxy = Operated(server, tmp_path / "policies", policy, {}, "--monitor", server.url())
    servers.enter_context(proxy)
    with proxy.connect() as connection:
        connection.execute("SELECT pg_sleep(0.01)")
        with pytest.raises(psycopg.errors.InsufficientResources):
            connection.execute("SELECT 1")

    env = {"PGDEADLINE_METRICS": address_of(proxy), "PGDEADLINE_ADMIN_TOKEN": TOKEN}
    script = "".join(blocks("docs/commands.md", "sh")).replace("\\\n", "")
    script = re.sub(r"10\.0\.0\.\d+(:\d+)?", address_of(proxy), script)
    done = [shell(line, PATH=path_with("curl", "jq"), **env) for line in script.splitlines()]
    assert not any(each.returncode for each in done), done
    table, costliest, by_query, by_route, from_list, body = (each.stdout.strip() for each in done)
    assert costliest == query_of("SELECT pg_sleep(1)") and costliest in table
    assert "stopped 0, refuses new ones for 15min" in by_query and "stopped 0" in by_route
    assert "Refused for 15min more: --query a211e8f914a3" in from_list
    assert json.loads(body) == {"stopped": 0, "pipelined": 0}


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
