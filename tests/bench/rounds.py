"""Legs take turns within each round, and a ratio compares runs of one round, so that a machine
whose speed drifts favours none of them.
"""

import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from pgdeadline.cli.scratch.cluster import SUPERUSER
from tests.bench.common import positive
from tests.bench.workloads import select
from tests.support import wire
from tests.support.proxy import Proxy


def add_round_options(parser, seconds=2):
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--seconds", type=positive, default=seconds, help="of each run")


@contextmanager
def proxy_for(upstream, *flags, budget=None):
    """`budget` is a line for the [budget] of every login's policy."""
    with tempfile.TemporaryDirectory() as folder:
        if budget:
            Path(folder, "default.toml").write_text(f"[budget]\n{budget}\n")
            flags = (*flags, "--policies", folder)
        with Proxy(upstream.url(sslmode="disable"), *flags, postgres=upstream.postgres) as proxy:
            yield proxy


def raw_client(server):
    password = server.postgres.password
    return wire.connect(server.host, server.port, SUPERUSER, password, database="postgres")


def play_rounds(legs, options):
    """A leg is a server and a workload. Returns leg -> its run in each round."""
    runs = {leg: [] for leg in legs}
    for server in dict.fromkeys(server for server, _ in runs):
        select().run(server, 1)  # warms it up
    for number in range(options.rounds):
        print(f"round {number + 1} of {options.rounds}", file=sys.stderr)
        for server, workload in reversed(runs) if number % 2 else runs:
            runs[server, workload].append(workload.run(server, options.seconds))
    return runs


def ratios(runs, base):
    return [run.per_second / other.per_second for run, other in zip(runs, base, strict=True)]


def middle(runs, field):
    return median(getattr(run, field) for run in runs)


def spread(values):
    return f"{min(values):.2f}-{max(values):.2f}"


def verdict(met):
    return "met" if met else "MISSED"


def duration(seconds):
    return f"{seconds * 1e6:.1f} us" if abs(seconds) < 0.001 else f"{seconds * 1e3:,.1f} ms"
