"""The examples of deployment.md, rollout.md, settings.md and tls.md, with loopback addresses."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import httpx
import psycopg
import pytest
import yaml

from pgdeadline.cli.main import main
from pgdeadline.cli.scratch.system import clean_env, free_port
from pgdeadline.cli.settings import SETTINGS, load_settings, load_value
from tests.deploy import dockerfile
from tests.manual.helpers import ROOT, Started, block, shell
from tests.operate.helpers import query_of
from tests.support.tls import Pair
from tests.support.wait import wait_until

ENCRYPTED = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"
DJANGO_SETTINGS = """
import os, psycopg
login = psycopg.conninfo.conninfo_to_dict(os.environ["DATABASE_URL"])
DATABASES["default"] = {
    "ENGINE": "django.db.backends.postgresql", "NAME": login.pop("dbname"), "OPTIONS": login
}
"""
DJANGO_URLS = """
from django.db import connection
from django.http import HttpResponse

def run(request):
    with connection.cursor() as cursor:
        cursor.execute(request.GET["sql"])
        return HttpResponse(cursor.fetchone()[0])

urlpatterns.append(path("", run))
"""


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


def test_a_proxy_serves_with_the_settings_file(server, tmp_path):
    settings = block("settings.md", "connect_timeout")
    ours = f"127.0.0.1:{server.port}"
    (tmp_path / "pgdeadline.toml").write_text(settings.replace("db.example.com:5432", ours))
    command = "pgdeadline serve --config pgdeadline.toml --listen 127.0.0.1:0"
    with (
        Started(command, tmp_path, r"DATABASE_URL=.*:(\d+).*\n") as proxy,
        psycopg.connect(server.url("scram_user"), port=proxy.port) as client,
    ):
        assert client.execute(ENCRYPTED).fetchone() == (True,)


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


def test_run_puts_djangos_own_server_behind_the_proxy(server, tmp_path):
    assert shell("python -m django startproject shop .", tmp_path).returncode == 0
    for name, more in {"shop/settings.py": DJANGO_SETTINGS, "shop/urls.py": DJANGO_URLS}.items():
        (tmp_path / name).write_text((tmp_path / name).read_text() + more)
    command = f"{block('settings.md', 'runserver').splitlines()[0]} {free_port()}"
    env = {"DATABASE_URL": server.url(), "PYTHONUNBUFFERED": "1"}
    with Started(command, tmp_path, r"http://127.0.0.1:(\d+)/", **env) as app:

        def get(sql):
            url = f"http://127.0.0.1:{app.port}/"
            return httpx.get(url, params={"sql": sql}, timeout=20, trust_env=False)

        assert get("SELECT inet_server_port()").text == str(server.port)
        late = get("SELECT pg_sleep(5) /*timeout='10ms'*/")
        assert late.status_code == 500 and "pgdeadline: the budget of 10ms" in late.text
        assert app.stop() == 0, app.log()
        # The server is a child of the reloader, and must not outlive it.
        with pytest.raises(httpx.TransportError):
            wait_until(lambda: get("SELECT 1") is None)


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


def test_a_rollout_enforces_one_query_and_observes_the_rest(server, serve, tmp_path):
    enforced, observed = "SELECT pg_sleep(5)", "SELECT pg_sleep(0.1), 1 /*timeout='10ms'*/"
    policy = block("rollout.md", "[match]").replace('"shop"', '"scram_user"')
    policy += block("rollout.md", "[queries.").replace("3f9a1c07b2e4", query_of(enforced))
    (tmp_path / "tenants").mkdir()
    (tmp_path / "tenants/shop.toml").write_text(policy)
    ours = f"scram_user@127.0.0.1:{server.port}/postgres"
    proxy = serve(block("rollout.md", "pgdeadline serve").replace("shop@db.example.com/shop", ours))
    with proxy.connect("scram_user") as client:
        assert client.execute(observed).fetchone()[1] == 1
        with pytest.raises(psycopg.errors.QueryCanceled, match=r'budget of 50ms.*tenant "shop"'):
            client.execute(enforced)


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


def test_the_docker_commands_fit_the_dockerfile():
    build, run = map(shlex.split, block("deployment.md", "docker run").splitlines())
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert build == ["docker", "build", "--tag", run[-1], "."]
    assert run[-1] == f"pgdeadline:{version}"

    def given(flag):
        return [run[at + 1] for at, word in enumerate(run) if word == flag]

    env = dict(pair.split("=", 1) for pair in given("--env"))
    assert set(env) <= {each.variable for each in SETTINGS}
    listen = load_value("listen", {}, dockerfile.environment() | env)
    [port] = [each.rpartition(":")[2] for each in given("--publish")]
    assert (listen.host, listen.port) == ("0.0.0.0", int(port))
    assert port in dockerfile.stages()[-1]["EXPOSE"][0].split()
    assert given("--tmpfs") == ["/tmp"]  # for the token's file


def test_the_fleets_commented_lines_reach_every_pod():
    text = (ROOT / "configs/kubernetes/fleet.yaml").read_text()
    text = re.sub(r"(?m)^( +)# (?=- name|  )", r"\1", text)
    text, _, last = text.partition("# ---\n")
    pod = next(yaml.safe_load_all(text))["spec"]["template"]
    service = yaml.safe_load(re.sub(r"(?m)^# ", "", last))
    assert service["spec"]["selector"] == pod["metadata"]["labels"]
    assert f"--metrics {service['metadata']['name']}:9433" in text
    assert pod["spec"]["containers"][0]["env"][-1]["name"] == "PGDEADLINE_ADMIN_TOKEN"
