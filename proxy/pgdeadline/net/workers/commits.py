"""A byte for each session of a worker, in memory that its parent can read after a crash.

The worker sets it before it sends a COMMIT. A message could die with the worker.
"""

import mmap
import os
import sys
import tempfile
from typing import Final

MAX_MARKS: Final = 1 << 20  # pages that are never touched cost nothing


def new_file() -> int:
    """Raises OSError."""
    if sys.platform == "linux":
        fd = os.memfd_create("pgdeadline-commits")  # a container may have nowhere to write
    else:
        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    os.ftruncate(fd, MAX_MARKS)
    return fd


def marks_in(fd: int) -> mmap.mmap:
    return mmap.mmap(fd, MAX_MARKS)
