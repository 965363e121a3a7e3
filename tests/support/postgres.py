"""A scratch Postgres with TLS and a role for each way to log in, and a standby of it."""

import functools
import itertools
import os
import subprocess
from urllib.parse import quote, urlencode

import psycopg
import trustme
from psycopg import sql

from pgdeadline.cli.scratch.cluster import SUPERUSER, Cluster
from pgdeadline.cli.scratch.programs import NEWEST, find_or_install
from pgdeadline.cli.scratch.system import as_server, clean_env, hand_over, run
from tests.support.wait import wait_until

# Not a name that starts with PG: those are taken out of the tests' environment.
VERSIONS = tuple(os.environ.get("TEST_POSTGRES", "").split()) or ("system", str(NEWEST))
ROLES = {
    "scram_user": "scram-sha-256",
    "md5_user": "md5",
    "password_user": "password",
    "trust_user": "trust",
}
HBA = "".join(
    f"local {database} {user} {method}\nhost {database} {user} 127.0.0.1/32 {method}\n"
    for user, method in {**ROLES, "all": "scram-sha-256"}.items()
    for database in ("all", "replication")
)
SETTINGS = {
    "ssl": "on",
    "ssl_cert_file": "{folder}/server.crt",
    "ssl_key_file": "{folder}/server.key",
    "shared_preload_libraries": "pg_stat_statements",
    "max_connections": 200,
    "max_prepared_transactions": 10,
}
# A statement that reads a limit itself is shown the session's own. This one sees the budget.
IN_FORCE = """CREATE FUNCTION pg_catalog.in_force(name text) RETURNS text
    LANGUAGE plpgsql STABLE AS 'BEGIN RETURN current_setting(name); END'"""


@functools.cache
def programs(version):
    """Postgres's programs for "system" or a major version."""
    return find_or_install(None if version == "system" else int(version))


class Endpoint:
    """Something that clients log in to: Postgres, or a proxy or pooler in front of `postgres`."""

    host = "127.0.0.1"

    def url(self, user=SUPERUSER, database="postgres", password=None, **parameters):
        if password is None:
            password = self.postgres.password if self.postgres else ""
        login = f"{quote(user, safe='')}:{quote(password, safe='')}"
        host = f"[{self.host}]" if ":" in self.host else quote(self.host, safe="")
        query = f"?{urlencode(parameters, quote_via=quote)}" if parameters else ""
        return f"postgresql://{login}@{host}:{self.port}/{quote(database, safe='')}{query}"

    def connect(self, user=SUPERUSER, database="postgres", autocommit=True, **options):
        """A psycopg 3 connection."""
        return psycopg.connect(self.url(user, database), autocommit=autocommit, **options)

    def env(self, user=SUPERUSER, database="postgres"):
        """An environment that aims libpq's programs here."""
        return clean_env() | {
            "PGHOST": self.host,
            "PGPORT": str(self.port),
            "PGUSER": user,
            "PGPASSWORD": self.postgres.password,
            "PGDATABASE": database,
            "LC_ALL": "C",
            "PGCLIENTENCODING": "UTF8",
        }

    def run(self, program, *arguments, user=SUPERUSER, database="postgres", check=True, **options):
        """Runs psql, pgbench, pg_dump... of the server's version against this endpoint."""
        done = subprocess.run(
            [self.postgres.program(program), *map(str, arguments)],
            **{"env": self.env(user, database), "text": True, "timeout": 90} | options,
            capture_output=True,
        )
        assert not (check and done.returncode), f"{program} failed: {done.stderr}"
        return done


class Postgres(Cluster, Endpoint):
    """`hba` lines go ahead of the usual ones. Every role has the same `password`."""

    def __init__(self, version="system", settings=None, hba="", files=None):
        self.postgres = self
        self.version = version
        self.ca = trustme.CA()
        certificate = self.ca.issue_cert("localhost", "127.0.0.1", "::1")
        tls = {
            "ca.crt": self.ca.cert_pem.bytes().decode(),
            "server.crt": certificate.cert_chain_pems[0].bytes().decode(),
            "server.key": certificate.private_key_pem.bytes().decode(),
        }
        # First of all, so that no rule of a test can lock `sql` out.
        hba = f"local all {SUPERUSER} scram-sha-256\n{hba}\n{HBA}"
        super().__init__(programs(version), SETTINGS | (settings or {}), hba, tls | (files or {}))
        self.major = self.programs.major
        self._databases = itertools.count(1)

    def __enter__(self):
        super().__enter__()
        self.socket_dir = str(self.folder)
        self.ca_file = str(self.folder / "ca.crt")
        self._populate()
        return self

    def _populate(self):
        with self._admin("postgres") as admin:
            for role, method in ROLES.items():
                encryption = "md5" if method == "md5" else "scram-sha-256"
                admin.execute(f"SET password_encryption = '{encryption}'")
                admin.execute(f"CREATE ROLE {role} LOGIN CREATEDB PASSWORD '{self.password}'")
        for database in ("postgres", "template1"):
            self.sql("GRANT ALL ON SCHEMA public TO PUBLIC", database=database)
            self.sql(IN_FORCE, database=database)
        self.sql("CREATE EXTENSION pg_stat_statements")

    def _admin(self, database):
        # A test may ask for a standby that never comes.
        options = "-c synchronous_commit=local"
        url = self.socket_url(database=database)
        return psycopg.connect(url, autocommit=True, options=options)

    def socket_url(self, *arguments, **options):
        """`url`, by the Unix socket."""
        folder = quote(self.socket_dir, safe="")
        return self.url(*arguments, **options).replace(f"@{self.host}:", f"@{folder}:", 1)

    def program(self, name):
        return self.programs[name]

    def sql(self, query, parameters=None, database="postgres"):
        """Runs SQL as the superuser, on a connection of its own, and returns any rows."""
        with self._admin(database) as admin:
            cursor = admin.execute(query, parameters)
            return cursor.fetchall() if cursor.description else []

    def value(self, query, parameters=None, database="postgres"):
        """The first column of the first row, or None."""
        rows = self.sql(query, parameters, database)
        return rows[0][0] if rows else None

    def running(self, text):
        """The PIDs of the backends now running a statement that contains `text`."""
        rows = self.sql(
            "SELECT pid FROM pg_stat_activity"
            " WHERE state = 'active' AND pid <> pg_backend_pid() AND strpos(query, %s) > 0",
            [text],
        )
        return [pid for (pid,) in rows]

    def create_database(self, options=""):
        name = f"test_{next(self._databases)}"
        self.sql(f"CREATE DATABASE {name} {options}")
        return name

    def drop_database(self, name):
        self.sql(sql.SQL("DROP DATABASE IF EXISTS {} (FORCE)").format(sql.Identifier(name)))


class Standby(Postgres):
    """Streams from a running `primary`, and has its settings, roles and certificate."""

    def __init__(self, primary, settings=None):
        super().__init__(primary.version)
        self.primary, self.password, self.ca = primary, primary.password, primary.ca
        self._settings = primary._settings | {"primary_conninfo": primary.url()} | (settings or {})
        self._files = primary._files
        self._databases = primary._databases

    def _create_data(self):
        run(
            self.program("pg_basebackup"),
            f"--dbname={self.primary.socket_url()}",
            f"--pgdata={self.folder}/data",
            *("--checkpoint=fast", "--no-sync"),
            **as_server(),
        )
        (self.folder / "data/standby.signal").touch()
        hand_over(self.folder / "data")

    def _populate(self):
        """It all came with the copy."""

    def catch_up(self):
        """Waits until whatever the primary has committed shows here."""
        # A commit record of its own, because the primary sends only what it has flushed.
        self.primary.sql("SELECT pg_logical_emit_message(true, 'catch_up', '')")
        position = self.primary.value("SELECT pg_current_wal_flush_lsn()")
        replayed = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn"
        wait_until(lambda: self.value(replayed, [position]), what="the standby to catch up")

    def promote(self):
        """Returns once it takes writes. The old primary is left as it is."""
        assert self.value("SELECT pg_promote()"), self.log()
