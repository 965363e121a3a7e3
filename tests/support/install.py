"""Finds or installs the servers that the tests run, and says which they are."""

import sys

from pgdeadline.cli.scratch.system import ScratchError
from tests.support import haproxy, network, pgbouncer, pgpool, postgres, prometheus

if __name__ == "__main__":
    try:
        for version in postgres.VERSIONS:
            programs = postgres.programs(version)
            print(f"Postgres {programs.major}: {programs.folder}")
        print(f"PgBouncer: {pgbouncer.program()}")
        print(f"Pgpool: {pgpool.program()}")
        print(f"HAProxy: {haproxy.program()}")
        print(f"ip: {network.program('ip')}")
        for name in prometheus.PROGRAMS:
            print(f"{name}: {prometheus.program(name)}")
    except ScratchError as error:
        sys.exit(str(error))
