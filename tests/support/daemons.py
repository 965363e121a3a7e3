"""Finds a server program that Debian puts in /usr/sbin."""

import functools
import os
import shutil

from pgdeadline.cli.scratch.cache import cached, write_launchers
from pgdeadline.cli.scratch.debian import apt
from pgdeadline.cli.scratch.system import ScratchError


@functools.cache
def daemon(title):
    """The installed one, or else Debian's package unpacked into the cache."""
    name = title.lower()

    def unpack(folder):
        with apt() as packages:
            packages.unpack(folder, name)
        write_launchers(folder, [folder / "usr/sbin" / name])

    if found := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin"):
        return found
    try:
        return str(cached(name, unpack) / "bin" / name)
    except ScratchError as error:
        raise ScratchError(f"install {title} and put it on PATH ({error})") from error
