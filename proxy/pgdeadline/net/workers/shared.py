"""Memory that a worker shares with its parent."""

import fcntl
import mmap
import os
import sys
import tempfile
from typing import BinaryIO, Final

MAX_LOANS: Final = 1024  # to one worker; its further transactions each ask the parent


def new_file(name: str, size: int) -> BinaryIO:
    """Raises OSError."""
    if sys.platform == "linux":
        fd = os.memfd_create(f"pgdeadline-{name}")  # a container may have nowhere to write
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, size)
    return open(fd, "rb")


class Cells:
    """A mark and a lock for each slot that is lent to one worker. Nothing here waits.

    The parent sets the mark while the loan stands, and the worker holds the lock while it uses the
    slot. The parent clears the mark before it tries the lock, and the worker reads the mark after
    each lock and unlock. So at least one of them sees what the other did, on any CPU.
    """

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._fd = file, file.fileno()
        self.marks = mmap.mmap(self._fd, MAX_LOANS)

    def lock(self, cell: int) -> bool:
        try:
            # Every other byte, or the kernel would merge neighbours and have to split them again.
            fcntl.lockf(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, cell * 2)
        except OSError:
            return False
        return True

    def unlock(self, cell: int) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, cell * 2)

    def close(self) -> None:
        self.marks.close()
        self._file.close()
