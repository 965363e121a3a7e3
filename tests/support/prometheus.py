"""The system's Prometheus and promtool, or Debian's unpacked into the cache."""

import functools
import http.client
import json
import shutil
import subprocess
from contextlib import closing
from urllib.parse import urlencode

from pgdeadline.cli.scratch.cache import cached, write_launchers
from pgdeadline.cli.scratch.debian import apt
from pgdeadline.cli.scratch.system import ScratchError, clean_env, free_port
from tests.support.process import Process

PROGRAMS = ("prometheus", "promtool")


@functools.cache
def program(name):
    def unpack(folder):
        with apt() as packages:
            # Up to Debian 12, promtool is part of the prometheus package.
            packages.unpack(folder, "prometheus")
        if not (folder / "usr/bin/promtool").exists():
            with apt() as packages:
                packages.unpack(folder, "promtool")
        write_launchers(folder, [folder / "usr/bin" / each for each in PROGRAMS])

    if found := shutil.which(name):
        return found
    try:
        return str(cached("prometheus", unpack) / "bin" / name)
    except ScratchError as error:
        raise ScratchError(f"install {name} and put it on PATH ({error})") from error


def promtool(*arguments, stdin=""):
    """What promtool printed. Fails the test if it found a fault."""
    command = [program("promtool"), *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


class Prometheus(Process):
    """Listens on loopback and scrapes only `proxies`, twice a second."""

    def __init__(self, proxies, rules):
        targets = [f"127.0.0.1:{proxy.metrics_port}" for proxy in proxies]
        self._config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": [str(rules)],
            "scrape_configs": [
                {"job_name": "pgdeadline", "static_configs": [{"targets": targets}]}
            ],
        }

    def _start(self):
        config = self.folder / "prometheus.yml"
        config.write_text(json.dumps(self._config))
        for _ in range(3):  # Another process may take the port first.
            self.port = free_port()
            flags = [
                f"--config.file={config}",
                f"--storage.tsdb.path={self.folder}/data",
                f"--web.listen-address=127.0.0.1:{self.port}",
            ]
            self._spawn([program("prometheus"), *flags], env=clean_env())
            if self._wait_for(lambda: "ready to receive web requests" in self.log()):
                return
        raise AssertionError(f"Prometheus did not start:\n{self.log()}")

    def get(self, path, **parameters):
        with closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=20)) as web:
            web.request("GET", f"/api/v1/{path}?{urlencode(parameters)}")
            reply = json.load(web.getresponse())
        assert reply["status"] == "success", (parameters, reply)
        return reply["data"]

    def query(self, expression):
        """The labels and the value of each series, as of now."""
        found = self.get("query", query=expression)["result"]
        return [(series["metric"], float(series["value"][1])) for series in found]
