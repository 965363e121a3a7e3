"""Commit marks: a byte of shared memory for each session, set before a worker sends a COMMIT.

After a worker crashes, the parent reads them so as not to cancel a commit. A message would not
do, since it could be lost in the crash.
"""

import mmap
from typing import Final

MAX_MARKS: Final = 1 << 20  # pages that are never touched cost nothing


def marks_in(fd: int) -> mmap.mmap:
    return mmap.mmap(fd, MAX_MARKS)
