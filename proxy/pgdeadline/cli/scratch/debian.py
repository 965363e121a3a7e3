"""Debian's packages without root: downloaded and verified by apt, unpacked into a folder."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pgdeadline.cli.scratch.system import ScratchError, clean_env, run

# Only JIT compilation loads these, and they are ten times the size of the server.
_JIT = ("libllvm", "libz3")


class Apt:
    def __init__(self, state: Path) -> None:
        self._state = state

    def _run(self, program: str, *arguments: str) -> str:
        options = [f"-oDir::State::Lists={self._state}/lists", f"-oDir::Cache={self._state}"]
        env = clean_env() | {"LC_ALL": "C"}
        return run(program, *options, "-oDebug::NoLocking=1", *arguments, cwd=self._state, env=env)

    def update(self) -> None:
        (self._state / "lists/partial").mkdir(parents=True)
        self._run("apt-get", "update")

    def default_postgres(self) -> int:
        found = re.search(r"postgresql-(\d+)", self._run("apt-cache", "depends", "postgresql"))
        if not found:
            raise ScratchError("apt knows no postgresql package")
        return int(found[1])

    def unpack(self, folder: Path, *packages: str) -> None:
        """Unpacks packages, and those of their libraries that this machine lacks."""
        plan = self._run("apt-get", "install", "--simulate", "--no-install-recommends", *packages)
        libraries = re.findall(r"^Inst (lib\S+)", plan, re.MULTILINE)
        names = {name for name in packages if not name.startswith("lib")}
        names |= {name for name in libraries if not name.startswith(_JIT) and "perl" not in name}
        if names:
            self._run("apt-get", "download", *sorted(names))
        for archive in self._state.glob("*.deb"):
            run("dpkg-deb", "--extract", archive, folder)


@contextmanager
def apt() -> Iterator[Apt]:
    """Apt with package lists of its own: a fresh machine has none, and only root may fetch them."""
    with tempfile.TemporaryDirectory(prefix="pgdeadline-apt-") as state:
        private = Apt(Path(state))
        private.update()
        yield private
