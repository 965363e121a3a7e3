"""Runs the part that is named, or every part with its defaults."""

import argparse
import sys

from pgdeadline.cli.scratch.system import ScratchError
from tests.bench import (
    failover,
    fairness,
    incidents,
    latency,
    memory,
    overload,
    real_app,
    speed,
    storm,
)

# A part has `add_options(parser)` and `main(options)`.
PARTS = {
    "speed": speed,
    "app": real_app,
    "latency": latency,
    "memory": memory,
    "fairness": fairness,
    "storm": storm,
    "failover": failover,
    "overload": overload,
    "incidents": incidents,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parts = parser.add_subparsers(dest="part")
    for name, part in PARTS.items():
        own = parts.add_parser(name, help=part.__doc__.splitlines()[0], description=part.__doc__)
        own.add_argument("--postgres", default="system", help="a major version, such as 18")
        part.add_options(own)
    options = parser.parse_args()
    for each in [options] if options.part else [parser.parse_args([name]) for name in PARTS]:
        PARTS[each.part].main(each)


if __name__ == "__main__":
    try:
        main()
    except ScratchError as error:
        sys.exit(str(error))
