"""The messages between the parent and a worker.

A message with a `call_id` is answered by a Reply with the same `call_id`.
"""

from collections import deque
from typing import Any, Final, NamedTuple

from pgdeadline.net.config import Address, Config, Upstream
from pgdeadline.net.upstream import Destination
from pgdeadline.observe.locks import Findings
from pgdeadline.observe.queries import QueryCounts
from pgdeadline.observe.sessions import SessionRow
from pgdeadline.observe.snapshot import RouteCounts, Snapshot
from pgdeadline.policy.bans import Selector
from pgdeadline.policy.gate import Verdict
from pgdeadline.policy.rule import Priority, Slots
from pgdeadline.policy.tenant import Tenant

# Clients go over a socket pair of their own, each with one of these bytes.
IN_TIME: Final = b"c"
LATE: Final = b"l"  # accepted during a drain

# By gate and kind of work: how long each run took, and when it ended.
RunTimes = dict[tuple[str, str], deque[tuple[float, float]]]


class Reply(NamedTuple):
    call_id: int
    value: Any


class Cancel(NamedTuple):
    """A client's cancel, on its way to the session that has the key. The reply is a Target."""

    call_id: int
    key: bytes


# From the parent.


class Start(NamedTuple):
    config: Config
    log_format: str
    log_level: str


class Policy(NamedTuple):
    """One of the set that the next Adopt completes."""

    tenant: Tenant


class Adopt(NamedTuple):
    call_id: int


class AdoptUpstream(NamedTuple):
    upstream: Upstream


class ReloadCertificates(NamedTuple):
    pass


class Report(NamedTuple):
    """Asks for each item of a snapshot's long lists, and then a Reported."""

    parts: frozenset[str]


class Stop(NamedTuple):
    """An operator's cancel. The reply is a Cancelled."""

    call_id: int
    selector: Selector
    until: float | None


class Behind(NamedTuple):
    """Asks which of these backends are the worker's. The reply has their rows."""

    call_id: int
    server: Address
    accounts: dict[int, tuple[str, str]]


class Found(NamedTuple):
    findings: Findings


class Decided(NamedTuple):
    number: int
    verdict: Verdict
    admitted_at: float
    slots: Slots | None  # the gate's limits, which an admitted ticket has no use for
    cell: int | None  # the slot is lent, and the worker keeps it after the ticket's Leave


class Drain(NamedTuple):
    pass


class Hurry(NamedTuple):
    pass


# From a worker.


class Alive(NamedTuple):
    draining: bool


class LoginEnded(NamedTuple):
    """A connection that was handed over has become a session, or has been closed."""


class Admit(NamedTuple):
    """Asks for a connection permit, which later messages name by this `call_id`.

    The reply is the index of the session's commit mark, or the reason for a refusal.
    """

    call_id: int
    user: str
    database: str


class Opened(NamedTuple):
    permit_id: int
    key: bytes
    destination: Destination


class Release(NamedTuple):
    permit_id: int


class Enter(NamedTuple):
    """Asks for a slot. A Decided follows at once, and more while they say WAITING."""

    number: int
    slots: Slots
    kind: str
    since: float
    due: float
    priority: Priority
    only_counts: bool


class Leave(NamedTuple):
    number: int
    ran: bool


class Return(NamedTuple):
    """Ends loans of slots, whether or not the parent has taken them back."""

    cells: list[int]


class Runs(NamedTuple):
    """Of work on lent slots."""

    times: RunTimes


class Counted(NamedTuple):
    counts: RouteCounts


class CountedQuery(NamedTuple):
    counts: QueryCounts


class ListedSession(NamedTuple):
    row: SessionRow


class Reported(NamedTuple):
    snapshot: Snapshot  # without its routes, queries and sessions


class MayWait(NamedTuple):
    """A statement may be waiting for a lock."""


Message = (
    Reply | Cancel | Start | Policy | Adopt | ReloadCertificates | Report | Drain | Hurry
    | AdoptUpstream | Stop | Behind | Found | CountedQuery | ListedSession | MayWait
    | Alive | LoginEnded | Admit | Opened | Release | Counted | Reported | Enter | Leave | Decided
    | Return | Runs
)  # fmt: skip
