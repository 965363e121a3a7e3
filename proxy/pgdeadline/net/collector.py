"""Runs Python's cycle collector so that its pauses do not grow with the heap.

Left to itself, it now and then walks every object. Here, what outlives a collection is frozen,
and is not walked again. Reference counts still free it, so a session must end up in no cycle.
"""

import asyncio
import gc
import logging
import sys
from collections.abc import Callable
from typing import Final

SPARE_BLOCKS: Final = 2_000_000  # of Python's allocator, for the caches that sessions share
BLOCKS_EACH: Final = 30  # more than one of `holdings` takes
_COLLECT_EVERY: Final = 0.01  # to walk new objects takes less time than it took to make them
_COLLECTIONS_PER_AUDIT: Final = 1000

log = logging.getLogger("pgdeadline")


class Collector:
    """One for each process. `holdings` counts what clients keep here, such as prepared names."""

    def __init__(self, holdings: Callable[[], int]) -> None:
        self._holdings = holdings
        self._base = sys.getallocatedblocks()

    async def run(self) -> None:
        # Python's own trigger counts objects made less objects freed, so it misses a turnover.
        gc.disable()
        gc.freeze()  # what the start made
        try:
            while True:
                for _ in range(_COLLECTIONS_PER_AUDIT):
                    await asyncio.sleep(_COLLECT_EVERY)
                    gc.collect()
                    gc.freeze()
                self.audit()
        finally:
            gc.enable()

    def audit(self) -> None:
        """Only a walk of everything frees a frozen cycle, so it waits for signs of many."""
        excess = sys.getallocatedblocks() - 2 * self._base - SPARE_BLOCKS
        if excess > 0 and excess > BLOCKS_EACH * self._holdings():
            gc.unfreeze()
            freed = gc.collect()
            gc.freeze()
            self._base = sys.getallocatedblocks()
            log.info("searched all memory for garbage", extra={"fields": {"objects": freed}})
