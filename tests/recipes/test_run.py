"""Rails and pgx under `pgdeadline run`, with the database named as their users name it."""

import subprocess
import sys
from urllib.parse import quote

import pytest
import trustme

from pgdeadline.cli.scratch.system import clean_env
from tests.recipes.install import PROGRAMS, go, ruby

WHO = """SELECT concat_ws(',', user, current_database(), ssl, pg_is_in_recovery(),
    current_setting('search_path')) FROM pg_stat_ssl WHERE pid = pg_backend_pid()"""
# Only the proxy reads the tag, so a statement that goes around it ends well.
SLOW = "SELECT pg_sleep(0.1) /*timeout=20ms*/"
URL = "postgres://scram_user:{password}@localhost:{port}/postgres"
VERIFY = "sslmode=verify-full&sslrootcert={ca}"
LOGIN = {"PGUSER": "scram_user", "PGDATABASE": "postgres"}
VARIABLES = LOGIN | {"PGHOST": "localhost", "PGPORT": "{port}"}
BOTH = {
    "plain": URL,
    "disable": f"{URL}?sslmode=disable",
    "require": f"{URL}?sslmode=require",
    "verify-full": f"{URL}?{VERIFY}",
    "channel binding": f"{URL}?{VERIFY}&channel_binding=require",
    "options": f"{URL}?options=-c%20search_path%3Dshop&connect_timeout=5",
    "password file": "postgres://scram_user@localhost:{port}/postgres",
    "socket": "postgres:///postgres?host={folder}&port={port}&user=trust_user",
    "host list": "postgres:///postgres?host=localhost,localhost&port={standby},{port}"
    "&user=scram_user&target_session_attrs=read-write",
    "PGSERVICE": {"PGSERVICE": "shop"},
    "variables": VARIABLES,
    "TLS variables": VARIABLES | {"PGSSLMODE": "verify-full", "PGSSLROOTCERT": "{ca}"},
    "URL and TLS variables": {
        "DATABASE_URL": URL,
        "PGSSLMODE": "verify-full",
        "PGSSLROOTCERT": "{ca}",
    },
    "socket variables": LOGIN
    | {"PGHOST": "{folder}", "PGPORT": "{port}", "PGPASSWORD": "{password}"},
}
PGX = {
    "own keys": f"{URL}?pool_max_conns=2&default_query_exec_mode=exec&search_path=shop",
    "keywords": "host=localhost port={port} user=scram_user dbname=postgres sslmode=verify-full"
    " sslrootcert={ca} pool_max_conns=2",
    "hosts": "postgres://scram_user@localhost:{standby},localhost:{port}/postgres"
    "?target_session_attrs=primary",
    "hosts without a password": {
        "DATABASE_URL": "postgres://trust_user@127.0.0.1:{standby},127.0.0.1:{port}/postgres"
        "?target_session_attrs=read-write"
    },
    "service in the URL": "postgres:///postgres?service=shop",
    "service file": "service=shop servicefile={home}/.pg_service.conf",
}
RAILS = {
    "own keys": f"{URL}?pool=2&prepared_statements=false&schema_search_path=shop&encoding=utf8",
    "socket as the host": "postgresql://trust_user@{quoted_folder}:{port}/postgres",
    "host in database.yml": {"DATABASE_URL": URL, "YML": "host: 127.0.0.1, port: {port}"},
    "url in database.yml": {"DATABASE_URL": URL, "YML": "url: <%= ENV['DATABASE_URL'].dump %>"},
    "only database.yml": {
        "PGDEADLINE_UPSTREAM": "postgres://localhost:{port}",
        "YML": "host: localhost, port: {port}, username: scram_user, database: template1",
    },
    "only database.yml, with a socket": {
        "PGDEADLINE_UPSTREAM": "host={folder} port={port}",
        "YML": "host: {folder}, port: {port}, username: trust_user, database: template1",
    },
    "only database.yml, with a socket URL": {
        "PGDEADLINE_UPSTREAM": "postgres://?host={folder}&port={port}",
        "YML": "host: {folder}, port: {port}, username: trust_user, database: template1",
    },
    "require in database.yml": {"DATABASE_URL": URL, "YML": "sslmode: require"},
    "verify-full in both": {
        "DATABASE_URL": f"{URL}?{VERIFY}",
        "YML": "sslmode: verify-full, sslrootcert: {ca}",
    },
}


@pytest.fixture(scope="module")
def commands(tmp_path_factory):
    program = tmp_path_factory.mktemp("pgx") / "connect"
    go("build", "-o", program, PROGRAMS / "connect.go")
    return {"pgx": [program], "rails": [*ruby(), PROGRAMS / "connect.rb"]}


@pytest.fixture
def directly_and_under_run(commands, postgres, standby, tmp_path, tmp_path_factory):
    def both(driver, given, ca=postgres.ca_file):
        facts = {
            "port": postgres.port,
            "standby": standby.port,
            "password": postgres.password,
            "folder": postgres.socket_dir,
            "quoted_folder": quote(postgres.socket_dir, safe="").replace("_", "%5F"),
            "ca": ca,
            "home": tmp_path,
        }
        given = {"DATABASE_URL": given} if isinstance(given, str) else given
        env = {name: text.format(**facts) for name, text in given.items()}
        env["DATABASE_YML"] = f"default_env: {{adapter: postgresql, {env.pop('YML', '')}}}"
        (tmp_path / ".pgpass").touch(0o600)
        (tmp_path / ".pgpass").write_text(
            "".join(f"localhost:{s.port}:*:*:{s.password}\n" for s in (postgres, standby))
        )
        service = f"[shop] host=localhost port={postgres.port} user=scram_user dbname=postgres"
        (tmp_path / ".pg_service.conf").write_text(service.replace(" ", "\n"))
        # pgx finds the home folder by the user's id.
        env |= {"HOME": str(tmp_path), "PGPASSFILE": str(tmp_path / ".pgpass")}
        env |= {"PGSERVICEFILE": str(tmp_path / ".pg_service.conf")}
        env["TMPDIR"] = str(tmp_path_factory.mktemp("a_b"))  # for the proxy's socket
        return [
            subprocess.run(
                [*prefix, *commands[driver], WHO, SLOW],
                env=clean_env() | env,
                capture_output=True,
                text=True,
                timeout=60,
            )
            for prefix in ([], [sys.executable, "-m", "pgdeadline", "run", "--"])
        ]

    return both


@pytest.mark.parametrize(
    ("driver", "given"),
    [
        pytest.param(driver, given, id=f"{driver}-{name}")
        for driver, own in (("pgx", PGX), ("rails", RAILS))
        for name, given in (BOTH | own).items()
    ],
)
def test_the_app_gets_the_same_session_through_the_proxy(directly_and_under_run, driver, given):
    direct, proxied = directly_and_under_run(driver, given)
    assert direct.returncode == 0 and "timeout" not in direct.stdout, direct.stderr
    assert "statement timeout" in proxied.stdout, proxied.stderr
    assert proxied.stdout.split("ERROR")[0].removesuffix("PG::QueryCanceled: ") == (
        direct.stdout.removesuffix("<nil>\n")
    )


@pytest.mark.parametrize(
    ("driver", "given"),
    [
        ("pgx", f"{URL}?{VERIFY}"),
        ("pgx", URL + "?sslmode=require&sslrootcert={ca}"),
        ("rails", f"{URL}?{VERIFY}"),
        ("rails", {"DATABASE_URL": URL, "YML": "sslmode: verify-full, sslrootcert: {ca}"}),
        ("rails", {"DATABASE_URL": f"{URL}?sslmode=require", "YML": "sslrootcert: {ca}"}),
    ],
)
def test_an_untrusted_server_is_still_refused(directly_and_under_run, tmp_path, driver, given):
    trustme.CA().cert_pem.write_to_path(tmp_path / "other.crt")
    for done in directly_and_under_run(driver, given, tmp_path / "other.crt"):
        assert (done.returncode, done.stdout) == (1, "") and "certificate" in done.stderr
