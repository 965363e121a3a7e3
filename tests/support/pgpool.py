"""The system's Pgpool-II, or Debian's unpacked into the cache, over a primary and its standby."""

import signal

from pgdeadline.cli.scratch.cluster import SUPERUSER
from pgdeadline.cli.scratch.system import as_server, free_port, hand_over
from tests.support.daemons import daemon
from tests.support.postgres import ROLES, Endpoint
from tests.support.process import Process

HBA = "host all trust_user 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n"


def program():
    return daemon("Pgpool", package="pgpool2")


class Pgpool(Process, Endpoint):
    """Sends every read that it may to `standby`, and the rest to `postgres`, its primary.

    Asks every role but `trust_user` for its password by SCRAM. No TLS on any leg. Serves
    `num_init_children` clients at a time, and more wait. Its log names the node of each command.
    """

    def __init__(self, standby, **settings):
        self.postgres, self.standby = standby.primary, standby
        self._settings = {
            "backend_clustering_mode": "streaming_replication",
            "listen_addresses": self.host,
            "pcp_listen_addresses": "",
            "num_init_children": 8,
            "enable_pool_hba": "on",
            "load_balance_mode": "on",
            "log_per_node_statement": "on",
            # Kept server connections would outlive a test, and hold on to its database.
            "connection_cache": "off",
            "failover_on_backend_error": "off",
            "sr_check_period": 0,
            "sr_check_user": SUPERUSER,
            "sr_check_password": self.postgres.password,
        }
        for node, server in enumerate([self.postgres, standby]):
            self._settings |= {
                f"backend_hostname{node}": server.host,
                f"backend_port{node}": server.port,
                f"backend_weight{node}": int(server is standby),
            }
        self._settings |= settings

    def _start(self):
        users = "".join(f"{user}:TEXT{self.postgres.password}\n" for user in [SUPERUSER, *ROLES])
        (self.folder / "pool_passwd").write_text(users)
        (self.folder / "pool_hba.conf").write_text(HBA)
        (self.folder / "pcp.conf").touch()
        paths = dict.fromkeys(["socket_dir", "pcp_socket_dir", "logdir"], self.folder)
        paths["pid_file_name"] = self.folder / "pgpool.pid"
        command = [program(), "--dont-detach", "--discard-status"]
        for flag, name in {"-f": "pgpool.conf", "-a": "pool_hba.conf", "-F": "pcp.conf"}.items():
            command += [flag, self.folder / name]
        for _ in range(3):  # Another process may take the port first.
            self.port = free_port()
            settings = self._settings | paths | {"port": self.port}
            (self.folder / "pgpool.conf").write_text(
                "".join(f"{key} = '{value}'\n" for key, value in settings.items())
            )
            hand_over(self.folder)
            self._spawn(command, **as_server())
            if self._wait_for(lambda: "successfully started" in self.log()):
                return
        raise AssertionError(f"Pgpool did not start:\n{self.log()}")

    def stop(self, how=signal.SIGINT, timeout=10):
        # SIGTERM waits for every client to leave, and SIGKILL would orphan its children.
        return super().stop(how, timeout)
