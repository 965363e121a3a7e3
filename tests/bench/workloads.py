"""What the benchmark runs. A new row here is a new row in its report."""

from dataclasses import dataclass

TAGS = " /*route='bench',timeout='5s'*/"
SELECT = r"""\set aid random(1, 100000 * :scale)
SELECT abalance FROM pgbench_accounts WHERE aid = :aid{tags};
"""


@dataclass(frozen=True)
class Workload:
    """A pgbench script. Every leg gets the same text, tags included."""

    name: str
    script: str
    mode: str
    clients: int = 8
    queries: int = 1  # In one run of the script.
    route: str = "pgbench"  # Where the proxy must count them: without a tag, application_name.


WORKLOADS = [
    Workload("select simple untagged", SELECT.format(tags=""), "simple"),
    Workload("select prepared untagged", SELECT.format(tags=""), "prepared"),
    Workload("select simple tagged", SELECT.format(tags=TAGS), "simple", route="bench"),
    Workload("select prepared tagged", SELECT.format(tags=TAGS), "prepared", route="bench"),
]
