"""Gets a server program that Debian puts in /usr/sbin, or builds that of a later Debian."""

import functools
import os
import shutil
import tempfile
from pathlib import Path

from pgdeadline.cli.scratch.cache import cached, library_path, write_launchers
from pgdeadline.cli.scratch.debian import apt
from pgdeadline.cli.scratch.system import ScratchError, run

TOOLS = ("gcc", "make", "patch", "xz-utils")
C_LIBRARY = ("libc6", "libc6-dev", "libgcc-s1", "linux-libc-dev")


@functools.cache
def daemon(title, package=None):
    """The installed one, or else Debian's package unpacked into the cache."""
    name = title.lower()

    def unpack(folder):
        with apt() as packages:
            packages.unpack(folder, package or name)
        write_launchers(folder, [folder / "usr/sbin" / name])

    if found := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"):
        return found
    try:
        return str(cached(name, unpack) / "bin" / name)
    except ScratchError as error:
        raise ScratchError(f"install {title} and put it on PATH ({error})") from error


def build(folder, name, suite, libraries, *options):
    """Compiles a source package into `folder`, without root or an installed compiler.

    `libraries` are the packages to compile against, and `options` go to `configure`.
    """
    with apt() as packages, tempfile.TemporaryDirectory(prefix="pgdeadline-build-") as work:
        # Apart, because the tools must not load a C library other than the machine's own.
        tools, sysroot, source = (Path(work, part) for part in ("tools", "sysroot", "source"))
        packages.extract(tools, *packages.missing("--no-upgrade", *TOOLS))
        packages.extract(sysroot, *C_LIBRARY, *libraries)
        env = {"PATH": f"{tools}/usr/bin:/usr/bin:/bin", "LD_LIBRARY_PATH": library_path(tools)}
        source.mkdir()
        step = functools.partial(run, cwd=source, env=env)
        for archive in packages.source(name, suite):
            strip = int(".orig." in archive.name)
            step("tar", "--no-same-owner", f"--strip-components={strip}", "-xf", archive)
        patches = source / "debian/patches"
        for line in (patches / "series").read_text().splitlines():
            if patch := line.partition("#")[0].strip():
                step("patch", "-p1", "--input", patches / patch)
        step("./configure", f"CC=gcc --sysroot={sysroot}", *options)
        step("make", f"--jobs={os.cpu_count()}", name)
        shutil.copy(source / name, folder)
