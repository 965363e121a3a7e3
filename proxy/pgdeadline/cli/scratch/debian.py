"""Debian's packages without root: downloaded and verified by apt, unpacked into a folder."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pgdeadline.cli.scratch.system import ScratchError, clean_env, run

# Only JIT compilation loads these, and they are ten times the size of the server.
_JIT = ("libllvm", "libz3")
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"


class Apt:
    def __init__(self, state: Path) -> None:
        self._state = state
        self._options = [
            f"-oDir::State::Lists={state}/lists",
            f"-oDir::Cache={state}",
            "-oDebug::NoLocking=1",
        ]

    def _run(self, program: str, *arguments: str) -> str:
        env = clean_env() | {"LC_ALL": "C"}
        return run(program, *self._options, *arguments, cwd=self._state, env=env)

    def update(self) -> None:
        (self._state / "lists/partial").mkdir(parents=True)
        self._run("apt-get", "update")

    def default_postgres(self) -> int:
        found = re.search(r"postgresql-(\d+)", self._run("apt-cache", "depends", "postgresql"))
        if not found:
            raise ScratchError("apt knows no postgresql package")
        return int(found[1])

    def missing(self, *packages: str) -> list[str]:
        """What installing these packages would add to this machine, or upgrade."""
        plan = self._run("apt-get", "install", "--simulate", "--no-install-recommends", *packages)
        return re.findall(r"^Inst (\S+)", plan, re.MULTILINE)

    def extract(self, folder: Path, *packages: str) -> None:
        """Unpacks just these packages."""
        if packages:
            self._run("apt-get", "download", *packages)
        for archive in self._state.glob("*.deb"):
            run("dpkg-deb", "--extract", archive, folder)
            archive.unlink()

    def unpack(self, folder: Path, *packages: str) -> None:
        """Unpacks packages, and those of their libraries that this machine lacks."""
        libraries = [name for name in self.missing(*packages) if name.startswith("lib")]
        names = {name for name in packages if not name.startswith("lib")}
        names |= {name for name in libraries if not name.startswith(_JIT) and "perl" not in name}
        self.extract(folder, *sorted(names))

    def source(self, package: str, suite: str) -> list[Path]:
        """The archives of a source package of any Debian release, from this machine's mirror."""
        wanted = ("--format=$(REPO_URI)", "Origin: Debian", "Label: Debian")
        mirrors = self._run("apt-get", "indextargets", *wanted).split()
        if not mirrors:
            raise ScratchError("apt knows no Debian mirror")
        other = Apt(self._state / suite)
        sources = self._state / f"{suite}.list"
        sources.write_text(f"deb-src [signed-by={_KEYRING}] {mirrors[0]} {suite} main\n")
        other._options += [f"-oDir::Etc::SourceList={sources}", "-oDir::Etc::SourceParts=-"]
        other.update()
        other._run("apt-get", "source", "--download-only", package)
        return sorted(other._state.glob(f"{package}_*.tar.?z"))


@contextmanager
def apt() -> Iterator[Apt]:
    """Apt with package lists of its own: a fresh machine has none, and only root may fetch them."""
    with tempfile.TemporaryDirectory(prefix="pgdeadline-apt-") as state:
        private = Apt(Path(state))
        private.update()
        yield private
