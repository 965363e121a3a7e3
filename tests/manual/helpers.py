"""Reads the manual's code blocks, and runs their commands in a shell."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from pgdeadline.cli.scratch.cache import cached, write_launchers
from pgdeadline.cli.scratch.debian import apt
from pgdeadline.cli.scratch.system import clean_env
from tests.support.process import Process

ROOT = Path(__file__).parents[2]


def blocks(page, language=r"\w+"):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


def block(page, word):
    """The one code block of a page in docs/ that has this word, with continued lines joined."""
    (found,) = [each for each in blocks(f"docs/{page}") if word in each]
    return found.replace("\\\n", "")


def path_with(*tools):
    """Our Python's commands, and each tool: the installed one, or else Debian's."""

    def folder_of(name):
        def unpack(folder):
            with apt() as packages:
                packages.unpack(folder, name)
            write_launchers(folder, [folder / "usr/bin" / name])

        return cached(name, unpack) / "bin"

    unpacked = [folder_of(name) for name in tools if not shutil.which(name)]
    return ":".join(map(str, [Path(sys.executable).parent, *unpacked, os.environ["PATH"]]))


def _environment(env):
    return clean_env() | {"PATH": path_with(), "no_proxy": "127.0.0.1"} | env


def shell(script, folder=None, **env):
    return subprocess.run(
        ["sh", "-ec", script],
        env=_environment(env),
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
    )


class Started(Process):
    """A command that starts a server, and prints `announcement` with the port as its group."""

    def __init__(self, command, folder, announcement, **env):
        self._command, self._cwd, self._announcement, self._env = command, folder, announcement, env

    def _start(self):
        command = ["sh", "-c", f"exec env {self._command}"]
        self._spawn(command, cwd=self._cwd, env=_environment(self._env))
        found = self._wait_for(lambda: re.search(self._announcement, self.output()))
        assert found, self.log()
        self.port = int(found[1])
