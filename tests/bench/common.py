"""What the parts of the benchmark share."""

import os
import platform

from pgdeadline.cli.scratch.system import run
from tests.support import pgbouncer

CORES = len(os.sched_getaffinity(0))
SETTINGS = {"ssl": "off", "shared_preload_libraries": "", "shared_buffers": "128MB"}


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def machine(postgres):
    return (
        f"Postgres {postgres.major}, {run(pgbouncer.program(), '--version').splitlines()[0]},"
        f" Python {platform.python_version()}, {CORES} {platform.machine()} cores."
    )


def print_table(headings, rows):
    """As Markdown, whatever the terminal's width."""
    print()
    for row in (headings, ["---"] * len(headings), *rows):
        print(f"| {' | '.join(map(str, row))} |")
    print()
