"""A PgBouncer that tracks prepared statements, in front of a scratch Postgres."""

import functools
import re
import signal

from pgdeadline.cli.scratch.cache import cached
from pgdeadline.cli.scratch.cluster import SUPERUSER
from pgdeadline.cli.scratch.system import ScratchError, as_server, free_port, hand_over, run
from tests.support.daemons import build, daemon
from tests.support.postgres import ROLES, Endpoint
from tests.support.process import Process

OLDEST = (1, 24)


def version(path):
    return tuple(map(int, re.search(r"(\d+)\.(\d+)", run(path, "--version")).groups()))


def _build(folder):
    libraries = ("libevent-dev", "libssl-dev", "libssl3")
    # Naming libevent's flags spares pkg-config, and its static library spares a launcher.
    libevent = ("LIBEVENT_CFLAGS=-I.", "LIBEVENT_LIBS=-l:libevent.a")
    build(folder, "pgbouncer", "trixie", libraries, "--without-cares", *libevent)


@functools.cache
def program():
    """The system's or its distribution's if new enough, or else Debian 13's built from source."""
    try:
        if version(found := daemon("PgBouncer")) >= OLDEST:
            return found
        return str(cached("pgbouncer-trixie", _build) / "pgbouncer")
    except ScratchError as error:
        raise ScratchError(f"the tests need PgBouncer 1.24 or later: {error}") from error


class PgBouncer(Process, Endpoint):
    """Asks every role for its password by SCRAM, unless `auth_type="trust"`. No TLS on any leg."""

    def __init__(self, postgres, mode="session", pool_size=20, **settings):
        self.postgres = postgres
        self._settings = {
            "listen_addr": self.host,
            "unix_socket_dir": "",
            "auth_type": "scram-sha-256",
            "admin_users": SUPERUSER,
            "pool_mode": mode,
            "default_pool_size": pool_size,
            "max_client_conn": 500,
            "max_prepared_statements": 200,
            "server_tls_sslmode": "disable",
            "ignore_startup_parameters": "extra_float_digits",
        } | settings

    def _start(self):
        users, config = self.folder / "users.txt", self.folder / "pgbouncer.ini"
        users.write_text(
            "".join(f'"{u}" "{self.postgres.password}"\n' for u in [SUPERUSER, *ROLES])
        )
        for _ in range(3):  # Another process may take the port first.
            self.port = free_port()
            settings = self._settings | {"listen_port": self.port, "auth_file": users}
            config.write_text(
                f"[databases]\n* = host={self.postgres.host} port={self.postgres.port}\n"
                "[pgbouncer]\n" + "".join(f"{key} = {value}\n" for key, value in settings.items())
            )
            hand_over(self.folder)
            self._spawn([program(), config], **as_server())
            if self._wait_for(lambda: "process up" in self.log()):
                return
        raise AssertionError(f"PgBouncer did not start:\n{self.log()}")

    def stop(self, how=signal.SIGKILL, timeout=10):
        # Since 1.23 SIGTERM waits for every client to leave.
        return super().stop(how, timeout)


def knows_pgbouncer(proxy):
    """A first login can mislead it: one key in 1,000 looks real, and a Flush may be slow."""
    for _ in range(2):
        with proxy.connect() as connection:
            connection.execute("/*timeout='20s'*/ SELECT 1")
    return proxy
