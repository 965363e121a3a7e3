"""The limits that apply to one route of one tenant. Durations are seconds; `inf` is none."""

from dataclasses import dataclass
from math import inf


@dataclass(frozen=True, slots=True)
class Rule:
    tenant: str = "default"
    default: float = inf
    max: float = inf
    margin: float = 0.0
    floor: float = 0.001
    lock: float = inf
    lock_share: float = 0.9  # of the budget, where `lock` is not a duration
    transaction: float = inf
    idle_in_transaction: float = inf
    set_local: bool = True
    plain: bool = True  # it limits nothing that has no tag
