"""Timers that need not be exact fire together, as waking up costs more than most of them do."""

import asyncio
from typing import Final

BEAT: Final = 0.025


def until_next(period: float) -> float:
    """The delay for a timer that repeats. `period` is a multiple of BEAT."""
    now, each = round(asyncio.get_running_loop().time() * 1000), round(period * 1000)
    return (each - now % each) / 1000
