"""Numbered writes with budgets near their run time, with disconnects and cancels, through the
proxy to a scratch Postgres: directly, with TLS on both legs, over a slow link, and by PgBouncer.

It fails unless every acknowledged write is stored once, none that failed is stored, no transaction
is stored in part, nothing untimed is stopped, no backend outlives its client, and the proxy's
memory is flat. The seed fixes the random choices; the races differ from run to run.
"""

import argparse
import sys

from pgdeadline.cli.scratch.system import ScratchError
from tests.soak.soak import SETUPS, soak
from tests.soak.writer import ACKNOWLEDGED, FAILED, UNKNOWN


def positive(text):
    if int(text) < 1:
        raise ValueError
    return int(text)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument(
        "--writes",
        type=positive,
        default=100_000,
        help="that have a budget; a quarter as many unless direct",
    )
    parser.add_argument("--clients", type=positive, default=16)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--postgres", default="system", help="a major version, such as 18")
    parser.add_argument("--setup", choices=SETUPS, nargs="+", default=SETUPS)
    options = parser.parse_args()
    return max([run(setup, options) for setup in options.setup])


def run(setup, options):
    writes = options.writes if setup == "direct" else options.writes // 4
    result = soak(options.postgres, writes, options.clients, options.seed, setup)
    print(
        f"\n{setup}, Postgres {result.major}, seed {options.seed}: {result.timed_writes:,} writes"
        f" with a budget, {result.writes.total():,} in all, in {result.seconds:.0f} s\n"
    )
    outcomes = (ACKNOWLEDGED, FAILED, UNKNOWN)
    print(" " * 12 + "".join(f"{told:>14}" for told in outcomes))
    for shape in sorted({shape for shape, _ in result.writes}):
        print(f"{shape:12}" + "".join(f"{result.writes[shape, told]:14,}" for told in outcomes))
    print("\n" + ", ".join(f"{name}: {count:,}" for name, count in sorted(result.events.items())))
    print("The proxy's memory, by quarter:", ", ".join(f"{mb:.1f}" for mb in result.memory), "MB")
    print(f"Violations: {len(result.violations)}", *result.violations[:20], sep="\n")
    return 1 if result.violations else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ScratchError as error:
        sys.exit(str(error))
