"""The folder that holds downloaded programs, where no other user can plant one."""

import fcntl
import os
import shlex
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from pgdeadline.cli.scratch.system import ScratchError


def cache_folder() -> Path:
    # Root's home is closed to the user that runs the server.
    root = os.geteuid() == 0
    base = Path("/var/cache" if root else os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    try:
        return claim(base.expanduser() / "pgdeadline")
    except (OSError, RuntimeError):  # No home, or a read-only one.
        return claim(Path(tempfile.gettempdir(), f"pgdeadline-cache-{os.geteuid()}"))


def claim(folder: Path) -> Path:
    """Creates a folder, or checks that the one there is ours alone."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    folder = folder.parent.resolve() / folder.name
    folder.mkdir(mode=0o755, exist_ok=True)
    for path in [folder, *folder.parents]:
        info = path.lstat()
        if path == folder:
            safe = info.st_uid == os.geteuid() and stat.S_ISDIR(info.st_mode)
            safe = safe and not info.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        else:  # In a sticky folder such as /tmp, others cannot replace what is ours.
            shared = info.st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH
            safe = info.st_uid in (0, os.geteuid()) and not shared
        if not safe:
            raise ScratchError(
                f"will not keep programs in {folder}: another user could change {path}"
            )
    folder.chmod(0o755)
    return folder


def cached(name: str, build: Callable[[Path], None]) -> Path:
    """The cache's folder `name`, which `build` fills once, however many processes ask."""
    folder = cache_folder() / name
    complete = folder / ".complete"
    with open(folder.with_name(f"{name}.lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            umask = os.umask(0o022)  # The server's user reads it; nobody else writes.
            try:
                folder.mkdir()
                build(folder)
                complete.touch()
            finally:
                os.umask(umask)
                if not complete.exists():
                    shutil.rmtree(folder, ignore_errors=True)
    return folder


def library_path(folder: Path) -> str:
    """The LD_LIBRARY_PATH for the packages unpacked into a folder."""
    # The wheel's programs find its libpq unaided, but modules such as the WAL receiver do not.
    paths = [*folder.glob("postgresql-*/lib"), *folder.glob("**/lib/*-linux-gnu*")]
    return ":".join(map(str, paths))


def write_launchers(folder: Path, programs: Iterable[Path]) -> None:
    """Fills `folder/bin` with scripts that run programs with the libraries unpacked beside them."""
    libraries = library_path(folder)
    prefix = f"export LD_LIBRARY_PATH={shlex.quote(libraries)}\n" if libraries else ""
    (folder / "bin").mkdir(exist_ok=True)
    for program in programs:
        launcher = folder / "bin" / program.name
        launcher.write_text(f'#!/bin/sh\n{prefix}exec {shlex.quote(str(program))} "$@"\n')
        launcher.chmod(0o755)
