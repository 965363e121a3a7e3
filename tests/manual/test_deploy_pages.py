"""The examples of deployment.md, tls.md and settings.md, with loopback for their addresses."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
import yaml

from pgdeadline.cli.main import main
from pgdeadline.cli.scratch.system import clean_env, free_port
from pgdeadline.cli.settings import load_settings, load_value
from tests.support.tls import Pair

ROOT = Path(__file__).parents[2]
ENCRYPTED = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"


def block(page, word):
    """The page's one code block that has this word, with continued lines joined."""
    blocks = re.findall(r"(?ms)^```\w+\n(.*?)^```", (ROOT / "docs" / page).read_text())
    (found,) = [each for each in blocks if word in each]
    return found.replace("\\\n", "")


@pytest.fixture
def server(shared_postgres, tmp_path, monkeypatch):
    """Also enters a folder that has its authority as ca.pem."""
    server = shared_postgres("system")
    server.ca.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.chdir(tmp_path)
    return server


@pytest.fixture
def serve(server, start_proxy):
    def serve(command):
        program, verb, *flags = shlex.split(command)
        assert (program, verb) == ("pgdeadline", "serve")
        return start_proxy(server, *flags)

    return serve


def test_serve_prints_the_url_for_the_app(server, serve):
    command, printed = block("settings.md", "$ pgdeadline serve").splitlines()
    proxy = serve(command[2:].replace("db.example.com", f"127.0.0.1:{server.port}"))
    assert proxy.output().strip() == printed.replace("6433", str(proxy.port))


def test_the_settings_file(server, tmp_path):
    (tmp_path / "pgdeadline.toml").write_text(block("settings.md", "connect_timeout"))
    config = load_settings({}, {}, "pgdeadline.toml").config
    assert (config.metrics, config.connect_timeout) == (None, 2)
    assert config.upstream.sslrootcert == str(tmp_path / "ca.pem")


def test_each_form_of_the_upstream(tmp_path):
    table = (ROOT / "docs/settings.md").read_text().split("| Form |")[1].split("\n\n")[0]
    services = tmp_path / "services"
    services.write_text("[shop]\nhost=db.example.com\n")
    hosts = [
        load_settings({"upstream": text}, {"PGSERVICEFILE": str(services)}).config.upstream.hosts
        for text in re.findall(r"`(postgresql:[^`]+|\w+=[^`]+)`", table)
    ]
    del hosts[3]  # the local server, whose folder depends on the machine
    names = [",".join(host.address.host for host in each) for each in hosts]
    assert names == ["db.example.com", "::1", "/run/postgresql", "a,b", *["db.example.com"] * 2]


def test_run_gives_psql_the_new_url(server):
    command = shlex.split(block("settings.md", "psql").splitlines()[1], comments=True)
    env = clean_env() | {"DATABASE_URL": server.url()}
    env["PATH"] = f"{Path(server.program('psql')).parent}:{env['PATH']}"
    sql = "SELECT pg_sleep(5) /*timeout='10ms'*/"
    done = subprocess.run(
        [sys.executable, "-m", *command], env=env, input=sql, capture_output=True, text=True
    )
    assert "DETAIL:  pgdeadline:" in done.stderr


def test_tls_on_both_sides(server, serve, tmp_path):
    pair = Pair(tmp_path)
    command = block("tls.md", "--tls-cert").replace("0.0.0.0:6433", "127.0.0.1:0")
    proxy = serve(command.replace("db.example.com", f"127.0.0.1:{server.port}"))
    with proxy.connect("scram_user", sslmode="verify-full", sslrootcert=pair.ca) as client:
        assert client.execute(ENCRYPTED).fetchone() == (True,)
    with pytest.raises(psycopg.OperationalError, match="TLS"):
        proxy.connect("scram_user", sslmode="disable")


def test_failover_passes_over_a_dead_host(server, serve):
    command = block("deployment.md", "target_session_attrs")
    for printed, ours in {
        "shop:secret": f"scram_user:{server.password}",
        "db1.example.com": f"127.0.0.1:{free_port()}",
        "db2.example.com/shop": f"127.0.0.1:{server.port}/postgres",
    }.items():
        command = command.replace(printed, ours)
    with serve(command).connect("scram_user") as client:
        assert client.execute("SELECT inet_server_port()").fetchone() == (server.port,)


def test_the_container_gets_valid_settings_and_time_to_drain(monkeypatch, capsys):
    command = block("deployment.md", "docker run")
    env = dict(re.findall(r"--env (\w+)=(\S+)", command))
    folder, mounted = re.search(r'--volume "\$PWD/(.+?):(.+?):ro"', command).groups()
    assert env["PGDEADLINE_POLICIES"] == mounted
    monkeypatch.setenv("PGDEADLINE_UPSTREAM", env["PGDEADLINE_UPSTREAM"])
    assert main(["check", "--policies", str(ROOT / folder)]) == 0, capsys.readouterr().err
    patience = int(re.search(r"--stop-timeout (\d+)", command)[1])
    assert patience >= load_value("drain_timeout", {}, env) + 10


def test_the_fleets_commented_lines_reach_every_pod():
    text = (ROOT / "configs/kubernetes/fleet.yaml").read_text()
    text = re.sub(r"(?m)^( +)# (?=- name|  )", r"\1", text)
    text, _, last = text.partition("# ---\n")
    pod = next(yaml.safe_load_all(text))["spec"]["template"]
    service = yaml.safe_load(re.sub(r"(?m)^# ", "", last))
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert f"--metrics {service['metadata']['name']}:9433" in text
    assert pod["spec"]["containers"][0]["env"][-1]["name"] == "PGDEADLINE_ADMIN_TOKEN"
