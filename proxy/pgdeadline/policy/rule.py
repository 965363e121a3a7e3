"""The limits of one query on one route of one tenant. Durations are seconds; `inf` is none."""

from dataclasses import dataclass, field, replace
from enum import Enum
from math import inf
from typing import Final, Literal

NO_END: Final = 1 << 40  # as a count


class Mode(Enum):
    """In order of strictness."""

    OFF = 0
    OBSERVE = 1
    ENFORCE = 2


class Priority(Enum):
    HIGH = 0
    NORMAL = 1
    LOW = 2


@dataclass(frozen=True, slots=True)
class Slots:
    """The limit of a tenant, or of one of its routes or queries, on what is in Postgres at once."""

    tenant: str
    concurrency: int
    queue: float
    queue_timeout: float
    table: str = ""  # of the route or query, as its file has it
    for_statement: bool = False  # and not for the rest of its transaction

    def name(self) -> str:
        return f"{self.tenant}\0{self.table}" if self.table else self.tenant


@dataclass(frozen=True, slots=True)
class Rule:
    tenant: str = "default"
    mode: Mode = Mode.ENFORCE
    default: float = inf
    default_source: str = "the policy's default"
    max: float = inf
    margin: float = 0.0
    floor: float = 0.001
    lock: float = inf
    lock_share: float = inf  # of the budget, where `lock` is not a duration
    transaction: float = inf
    idle_in_transaction: float = inf
    idle_blocking: float = inf
    deny: str | None = None  # the reason to show, which may be empty
    priority: Priority = Priority.NORMAL
    set_local: bool | Literal["always"] = True
    tag_application_name: bool = False
    slots: tuple[Slots, ...] = ()  # the query's, the route's, the tagged tenant's, the login's
    lock_attempts: int = 1
    lock_backoff: float = 0.0
    lock_backoff_limit: float = 30.0
    named_route: bool = False  # the policy names it, so metrics never count it as `other`
    plain: bool = True  # it enforces, and has nothing to do for a statement without tags
    origins: dict[str, str] = field(default_factory=dict)  # the table that gave each key


def tightened(old: Rule, new: Rule) -> Rule:
    """For work that began before a reload, which may tighten its limits but loosens none."""
    if new.mode is not Mode.ENFORCE:
        return old
    if old.mode is not Mode.ENFORCE:
        return new
    return replace(
        old,
        default=min(old.default, new.default),
        default_source=(new if new.default < old.default else old).default_source,
        max=min(old.max, new.max),
        transaction=min(old.transaction, new.transaction),
        idle_in_transaction=min(old.idle_in_transaction, new.idle_in_transaction),
        idle_blocking=min(old.idle_blocking, new.idle_blocking),
        deny=new.deny,
        slots=new.slots,
        plain=old.plain and new.plain,
        origins=new.origins,
    )
