"""The system's HAProxy, or Debian's unpacked into the cache, with the shipped configuration."""

import functools
import os
import shutil
from pathlib import Path

from pgdeadline.cli.scratch.cache import cached, write_launchers
from pgdeadline.cli.scratch.debian import apt
from pgdeadline.cli.scratch.system import ScratchError, clean_env, free_port
from tests.support.postgres import Endpoint
from tests.support.process import Process

CONFIG = Path(__file__).parents[2] / "configs/haproxy/haproxy.cfg"


@functools.cache
def program():
    def unpack(folder):
        with apt() as packages:
            packages.unpack(folder, "haproxy")
        write_launchers(folder, [folder / "usr/sbin/haproxy"])

    if found := shutil.which("haproxy", path=f"{os.environ['PATH']}:/usr/sbin"):
        return found
    try:
        return str(cached("haproxy", unpack) / "bin/haproxy")
    except ScratchError as error:
        raise ScratchError(f"install HAProxy and put it on PATH ({error})") from error
