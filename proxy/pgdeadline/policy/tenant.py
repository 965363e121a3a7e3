"""A tenant's policy, already checked, and how its tables add up to a rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any, Final

from pgdeadline.policy.globs import Globs
from pgdeadline.policy.rule import Mode, Rule, Slots

# `mode` and the keys of [budget] that a table gives, as Rule's fields. The key `lock` gives both
# `lock` and `lock_share`; switched off, they are both `inf`.
Table = Mapping[str, Any]

# A route or a tagged tenant is the client's own claim, so it can only tighten these.
CEILINGS: Final = ("max", "transaction", "idle_in_transaction")
_NO_GLOBS: Final = Globs(())
_NEED_A_LOOK: Final = ("default", "lock", *CEILINGS)


@dataclass(frozen=True, slots=True)
class TenantLimits:
    connections: int | None = None
    concurrency: int | None = None
    queue: int | None = None
    queue_timeout: float = inf
    idle_session: float = inf
    max_lifetime: float = inf


@dataclass(frozen=True, slots=True)
class LockRetry:
    attempts: int = 5
    backoff: float = 0.2


@dataclass(frozen=True, slots=True, eq=False)
class Tenant:
    name: str = "default"
    users: tuple[str, ...] = ()  # names and globs; empty if [match] does not give the key
    databases: tuple[str, ...] = ()
    tenant_tags: tuple[str, ...] = ()
    budget: Table = field(default_factory=dict)
    routes: Mapping[str, Table] = field(default_factory=dict)
    limits: TenantLimits = TenantLimits()
    lock_retry: LockRetry | None = None
    # Made with the tenant, so never on the event loop or again at a reload.
    _route_globs: Globs = field(init=False, repr=False)
    _tag_globs: Globs = field(init=False, repr=False)

    def __post_init__(self) -> None:
        routes = sorted(filter(is_glob, self.routes), key=lambda glob: glob.count("*") - len(glob))
        object.__setattr__(self, "_route_globs", Globs(routes) if routes else _NO_GLOBS)
        tags = self.tenant_tags
        object.__setattr__(self, "_tag_globs", Globs(tags) if tags else _NO_GLOBS)

    @property
    def mode(self) -> Mode:
        return Mode(self.budget.get("mode", Mode.ENFORCE))

    def route_table(self, route: str) -> str | None:
        """The exact name, else the glob with the most literal characters, else the first."""
        if route in self.routes:
            return route
        return self._route_globs.first(route)

    def allows_tag(self, tag: str) -> bool:
        return tag in self.tenant_tags or self._tag_globs.first(tag) is not None

    def slots(self) -> Slots | None:
        limits = self.limits
        if limits.concurrency is None:
            return None
        queue = inf if limits.queue is None else limits.queue
        return Slots(self.name, limits.concurrency, queue, limits.queue_timeout)


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def rule_for(login: Tenant, route: str, tagged: Tenant | None) -> Rule:
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    named = False
    for tenant in (login,) if tagged is None else (login, tagged):
        file = f"{tenant.name}.toml"
        _add(values, origins, {"mode": tenant.mode}, file if "mode" in tenant.budget else "")
        _add(values, origins, tenant.budget, f"{file} [budget]")
        if (table := tenant.route_table(route)) is not None:
            named |= table == route
            _add(values, origins, tenant.routes[table], f'{file} [routes."{table}"]')
        if tenant.lock_retry is not None:
            values["lock_attempts"] = tenant.lock_retry.attempts
            values["lock_backoff"] = tenant.lock_retry.backoff
        if (slots := tenant.slots()) is not None:
            values["slots"] = (slots, *values.get("slots", ()))
    plain = (
        values["mode"] is Mode.ENFORCE
        and "slots" not in values
        and "lock_attempts" not in values
        and all(values.get(key, inf) == inf for key in _NEED_A_LOOK)
        and not values.get("tag_application_name")
    )
    return Rule((tagged or login).name, **values, named_route=named, plain=plain, origins=origins)


def _add(values: dict[str, Any], origins: dict[str, str], table: Table, origin: str) -> None:
    for key, value in table.items():
        if key in values:
            if key == "mode" and value.value <= values[key].value:
                continue
            if key in CEILINGS and value >= values[key]:
                continue
        values[key] = value
        if origin:
            origins[key] = origin
        else:
            origins.pop(key, None)
