"""The system's HAProxy, or Debian's unpacked into the cache, with the shipped configuration."""

import re
from pathlib import Path

from pgdeadline.cli.scratch.system import clean_env, free_port
from tests.support.daemons import daemon
from tests.support.postgres import Endpoint
from tests.support.process import Process

CONFIG = Path(__file__).parents[2] / "configs/haproxy/haproxy.cfg"


def program():
    return daemon("HAProxy")


class HAProxy(Process, Endpoint):
    """In front of three proxies on loopback. Only the configuration's addresses are changed."""

    def __init__(self, proxies):
        self.postgres = proxies[0].postgres
        self.replicas = dict(zip("abc", proxies, strict=True))

    def _start(self):
        config = self.folder / "haproxy.cfg"
        for _ in range(3):  # Another process may take the port first.
            self.port = free_port()
            text = CONFIG.read_text()
            text = re.sub(r"bind \S+", f"bind {self.host}:{self.port} ", text)
            text = re.sub(r"(?m)^ +server (\w+) \S+ port \d+", self._server, text)
            assert set(re.findall(r"(\S+):\d+ ", text)) == {self.host}
            config.write_text(text.replace("maxconn 4000", "maxconn 200"))
            # As a master it says when it has started; its worker ends with it.
            self._spawn([program(), "-W", "-db", "-dR", "-f", config], env=clean_env())
            if self._wait_for(lambda: "Loading success" in self.log()):
                return
        raise AssertionError(f"HAProxy did not start:\n{self.log()}")

    def _server(self, line):
        proxy = self.replicas[line[1]]
        return f"server {line[1]} {proxy.host}:{proxy.port} port {proxy.metrics_port}"

    def closed(self):
        """The client's port and the replica of each connection that has ended, in order."""
        found = re.findall(r"client=\S+:(\d+) replica=(\S+) ", self.output())
        return [(int(port), replica) for port, replica in found]
