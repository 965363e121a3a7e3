"""`run` with apps that ask for TLS in their code, and with apps that do not."""

import json
import re
import subprocess
import sys

import pytest
import trustme

from pgdeadline.cli.scratch.system import clean_env
from tests.support.postgres import VERSIONS

PRELUDE = """
import asyncio, os, sys, psycopg
URL = os.environ["DATABASE_URL"]
ASK = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()"

def legs(**options):
    with psycopg.connect(URL, **options) as connection:
        print(connection.pgconn.ssl_in_use, connection.execute(ASK).fetchone()[0])
"""
DRIVERS = """
import asyncpg, psycopg2

async def legs_of_asyncpg(**options):
    connection = await asyncpg.connect(URL, **options)
    try:
        await connection.execute("SELECT pg_sleep(60)", timeout=0.05)
    except TimeoutError:
        ours = connection._transport.get_extra_info("ssl_object") is not None
        print(ours, await connection.fetchval(ASK, timeout=20))

legs()
asyncio.run(legs_of_asyncpg())
legs(sslmode="require")
asyncio.run(legs_of_asyncpg(ssl="require"))
print(psycopg2.connect(URL, sslmode="require").info.ssl_in_use, os.listdir(os.environ["TMPDIR"]))
"""


@pytest.fixture(scope="module")
def postgres(shared_postgres):
    return shared_postgres(VERSIONS[-1])


@pytest.fixture
def run(tmp_path):
    def run(url, script, **env):
        """What the script printed, what the proxy logged, and all of standard error."""
        done = subprocess.run(
            [sys.executable, "-m", "pgdeadline", "run", sys.executable, "-c", PRELUDE + script],
            env=clean_env()
            | {"DATABASE_URL": url, "TMPDIR": str(tmp_path), "HOME": str(tmp_path)}
            | env,
            capture_output=True,
            text=True,
            timeout=60,
        )
        # The script shares the stream, and may be in the middle of a line.
        logged = [json.loads(line) for line in re.findall(r'{"time".*', done.stderr)]
        return done.stdout.splitlines(), logged, done.stderr

    return run


@pytest.mark.parametrize("sslmode", [None, "disable", "allow", "require"])
def test_only_an_app_that_asks_gets_tls_and_it_gets_it_all_the_way(postgres, run, sslmode):
    printed, _, errors = run(postgres.url(**{"sslmode": sslmode} if sslmode else {}), DRIVERS)
    unasked = f"{sslmode == 'require'} {sslmode in (None, 'require')}"
    assert printed == [unasked, unasked, "True True", "True True", "True []"], errors
    assert "the command" not in errors and "handshake" not in errors


def test_django_with_sslmode_in_its_options(postgres, run):
    script = """
from django.conf import settings
from django.db import connection
parts = psycopg.conninfo.conninfo_to_dict(URL)
database = {key.upper().removeprefix("DB"): value for key, value in parts.items()}
database |= {"ENGINE": "django.db.backends.postgresql", "OPTIONS": {"sslmode": "require"}}
settings.configure(DATABASES={"default": database})
print(connection.cursor().execute(ASK).fetchone()[0], connection.connection.pgconn.ssl_in_use)
"""
    printed, _, errors = run(postgres.url(sslmode="disable"), script)
    assert printed == ["True True"], errors


def test_an_app_that_verifies_is_refused_and_told_the_fix(postgres, run):
    script = f"legs(sslmode='verify-ca', sslrootcert={postgres.ca_file!r})"
    printed, (handshake, ending), errors = run(postgres.url(), script)
    assert not printed and "certificate verify failed" in errors
    assert "sslmode=verify-full&sslrootcert=FILE in DATABASE_URL" in handshake["fix"]
    assert "the command reached the proxy but never logged in" in ending.values()
    assert "made no connection" not in errors


@pytest.mark.parametrize("where", ["URL", "variable", "variables with the host"])
def test_a_root_certificate_in_the_code_is_not_passed_over(postgres, run, tmp_path, where):
    trustme.CA().cert_pem.write_to_path(stranger := tmp_path / "stranger")
    url, env = postgres.url(), {"PGSSLMODE": "require"}
    if where == "URL":
        url, env = postgres.url(sslmode="require"), {}
    elif where != "variable":
        env |= {"PGHOST": postgres.host, "PGPORT": str(postgres.port)}
    printed, _, errors = run(url, f"legs(); legs(sslrootcert={str(stranger)!r})", **env)
    assert printed == ["True True"] and "certificate verify failed" in errors


def test_require_in_the_code_beside_variables_that_verify(postgres, run):
    env = {"PGSSLMODE": "verify-full", "PGSSLROOTCERT": postgres.ca_file}
    script = f"legs(sslmode='require'); URL = {postgres.url()!r}; legs()"
    printed, _, errors = run(postgres.url(), script, **env)
    assert printed == ["True True"] * 2, errors


@pytest.mark.parametrize("more", [{}, {"require_auth": "scram-sha-256"}])
def test_channel_binding_is_done_for_the_app(postgres, run, more):
    url = postgres.url("scram_user", sslmode="require", channel_binding="require", **more)
    printed, _, errors = run(url, "legs(); legs(user='md5_user')")
    assert printed == ["True True"] and "refused a connection" in errors, errors


def test_no_verify_passes_over_the_default_root_certificate(postgres, run, tmp_path):
    (tmp_path / ".postgresql").mkdir()
    trustme.CA().cert_pem.write_to_path(tmp_path / ".postgresql/root.crt")
    printed, _, errors = run(postgres.url(sslmode="no-verify"), "legs()")
    assert printed == ["False True"], errors


def test_a_failed_handshake_with_postgres_is_not_made_up_for_in_plain(postgres, run, tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "stranger")
    url = postgres.url(sslrootcert=str(tmp_path / "stranger"))
    printed, _, errors = run(url, "legs(); legs(sslmode='prefer'); legs(sslmode='require')")
    assert printed == ["False False"] * 2
    assert "the client asked for TLS" in errors and "certificate not accepted" in errors


def test_a_certificate_that_is_not_accepted_names_the_fixes(postgres, run):
    printed, _, errors = run(postgres.url(sslmode="verify-full", sslrootcert="system"), "legs()")
    assert not printed and "sslrootcert=FILE" in errors and "sslmode=no-verify" in errors


def test_an_app_that_goes_around_the_proxy_is_reported(postgres, run):
    printed, [ending], errors = run(postgres.url(), f"URL = {postgres.url()!r}; legs()")
    assert len(printed) == 1 and "made no connection through the proxy" in errors
    assert "DATABASE_URL" in ending["fix"]
