"""The system's PgBouncer, or Debian's unpacked into the cache, in front of a scratch Postgres."""

import signal

from pgdeadline.cli.scratch.cluster import SUPERUSER
from pgdeadline.cli.scratch.system import as_server, free_port, hand_over
from tests.support.daemons import daemon
from tests.support.postgres import ROLES, Endpoint
from tests.support.process import Process


def program():
    return daemon("PgBouncer")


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
