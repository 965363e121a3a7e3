"""The limits that apply to one route of one tenant. Durations are seconds; `inf` is none."""

from dataclasses import dataclass, field
from enum import Enum
from math import inf


class Mode(Enum):
    """In order of strictness."""

    OFF = 0
    OBSERVE = 1
    ENFORCE = 2


@dataclass(frozen=True, slots=True)
class Slots:
    """One tenant's limit on what is inside Postgres at once."""

    tenant: str
    concurrency: int
    queue: float
    queue_timeout: float


@dataclass(frozen=True, slots=True)
class Rule:
    tenant: str = "default"
    mode: Mode = Mode.ENFORCE
    default: float = inf
    max: float = inf
    margin: float = 0.0
    floor: float = 0.001
    lock: float = inf
    lock_share: float = inf  # of the budget, where `lock` is not a duration
    transaction: float = inf
    idle_in_transaction: float = inf
    set_local: bool = True
    tag_application_name: bool = False
    slots: tuple[Slots, ...] = ()  # the tagged tenant's, then the login's
    lock_attempts: int = 1
    lock_backoff: float = 0.0
    named_route: bool = False  # the policy names it, so metrics never count it as `other`
    plain: bool = True  # it enforces, and has nothing to do for a statement without tags
    origins: dict[str, str] = field(default_factory=dict)  # the table that gave each key
