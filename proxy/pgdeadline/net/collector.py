"""Runs Python's cycle collector so that its pauses do not grow with the heap.

Left to itself, it now and then walks every object. Here, what outlives a collection is frozen,
and is not walked again. Reference counts still free it, so a session must end up in no cycle.
"""

import asyncio
import gc
import logging
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Final

SPARE_BLOCKS: Final = 2_000_000  # of Python's allocator, for the caches that sessions share
BLOCKS_EACH: Final = 30  # more than one of `holdings` takes
# Seconds of CPU, so an idle process sleeps. To walk new objects takes less than to make them.
_COLLECT_EVERY: Final = 0.01
_COLLECTIONS_PER_AUDIT: Final = 1000

log = logging.getLogger("pgdeadline")


class Collector:
    """One for each process. `holdings` counts what clients keep here, such as prepared names."""

    def __init__(self, holdings: Callable[[], int]) -> None:
        self._holdings = holdings
        self._base = sys.getallocatedblocks()
        self._collections = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        # Python's own trigger counts objects made less objects freed, so it misses a turnover.
        gc.disable()
        gc.freeze()  # what the start made
        loop.add_signal_handler(signal.SIGVTALRM, self._collect)
        signal.setitimer(signal.ITIMER_VIRTUAL, _COLLECT_EVERY, _COLLECT_EVERY)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            loop.remove_signal_handler(signal.SIGVTALRM)
            gc.enable()

    def _collect(self) -> None:
        gc.collect()
        gc.freeze()
        self._collections += 1
        if self._collections % _COLLECTIONS_PER_AUDIT == 0:
            self.audit()

    def audit(self) -> None:
        """Only a walk of everything frees a frozen cycle, so it waits for signs of many."""
        excess = sys.getallocatedblocks() - 2 * self._base - SPARE_BLOCKS
        if excess > 0 and excess > BLOCKS_EACH * self._holdings():
            gc.unfreeze()
            freed = gc.collect()
            gc.freeze()
            self._base = sys.getallocatedblocks()
            log.info("searched all memory for garbage", extra={"fields": {"objects": freed}})
