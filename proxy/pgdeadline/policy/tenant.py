"""A tenant's policy, already checked, and how its tables add up to a rule."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any, Final

from pgdeadline.policy.globs import Globs
from pgdeadline.policy.routes import RouteIndex
from pgdeadline.policy.rule import Mode, Priority, Rule, Slots

# `mode` and the keys of [budget] that a table gives, as Rule's fields. The key `lock` gives both
# `lock` and `lock_share`; switched off, they are both `inf`.
Table = Mapping[str, Any]

# A route or a tagged tenant is the client's own claim, so it can only tighten these.
CEILINGS: Final = ("max", "transaction", "idle_in_transaction", "idle_blocking")
_TIMEOUT_SETTING: Final = "the timeout setting"  # the origin of a `default` that no file gives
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
    priority: Priority | None = None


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
    queries: Mapping[str, Table] = field(default_factory=dict)  # by fingerprint
    # Made with the tenant, so never on the event loop or again at a reload.
    route_index: RouteIndex = field(init=False, repr=False)
    _tag_globs: Globs = field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "route_index", RouteIndex(self.routes))
        tags = self.tenant_tags
        object.__setattr__(self, "_tag_globs", Globs(tags) if tags else _NO_GLOBS)

    @property
    def mode(self) -> Mode:
        return Mode(self.budget.get("mode", Mode.ENFORCE))

    def route_table(self, route: str) -> str | None:
        return self.route_index.table(route)

    def allows_tag(self, tag: str) -> bool:
        return tag in self.tenant_tags or self._tag_globs.first(tag) is not None

    def slots(self) -> Slots | None:
        return self._slots(self.limits.concurrency, "", False)

    def route_slots(self, name: str) -> Slots | None:
        return self._slots(self.routes[name].get("concurrency"), f'[routes."{name}"]', False)

    def query_slots(self, query: str) -> Slots | None:
        return self._slots(self.queries[query].get("concurrency"), f'[queries."{query}"]', True)

    def all_slots(self) -> list[Slots]:
        every = [self.slots()]
        every += [self.route_slots(name) for name in self.routes]
        every += [self.query_slots(query) for query in self.queries]
        return [slots for slots in every if slots is not None]

    def _slots(self, concurrency: int | None, table: str, for_statement: bool) -> Slots | None:
        if concurrency is None:
            return None
        limits = self.limits
        queue = inf if limits.queue is None else limits.queue
        return Slots(self.name, concurrency, queue, limits.queue_timeout, table, for_statement)


def is_looser(key: str, value: Any, than: Any) -> bool:
    """For the keys that have an order."""
    if key == "mode" or key == "priority":
        return bool(value.value < than.value)
    if key == "margin" or key == "floor":
        return bool(value < than)
    if key == "set_local":
        order = [False, True, "always"]
        return order.index(value) < order.index(than)
    if key == "deny":
        return value is None and than is not None
    return isinstance(value, float) and bool(value > than)


def rule_for(
    login: Tenant, route: str, tagged: Tenant | None, query: str = "", timeout: float = inf
) -> Rule:
    values: dict[str, Any] = {"set_local": True}  # so that a query cannot loosen that
    origins: dict[str, str] = {}
    slots: list[Slots | None] = []  # the widest first
    named = False
    tenants = [login] if tagged is None else [login, tagged]
    if timeout < inf:
        _add(values, origins, {"default": timeout}, _TIMEOUT_SETTING, False)
    for tenant in tenants:
        file = f"{tenant.name}.toml"
        _add(values, origins, {"mode": tenant.mode}, file if "mode" in tenant.budget else "", False)
        _add(values, origins, tenant.budget, f"{file} [budget]", False)
        if tenant.limits.priority is not None:
            _add(values, origins, {"priority": tenant.limits.priority}, f"{file} [limits]", False)
        slots.append(tenant.slots())
        if (table := tenant.route_table(route)) is not None:
            named |= route in tenant.route_index.names
            _add(values, origins, tenant.routes[table], f'{file} [routes."{table}"]', False)
            slots.append(tenant.route_slots(table))
        if tenant.lock_retry is not None:
            values["lock_attempts"] = tenant.lock_retry.attempts
            origins["lock_attempts"] = f"{file} [lock_retry]"
            values["lock_backoff"] = tenant.lock_retry.backoff
    for tenant in tenants:
        if query in tenant.queries:
            origin = f'{tenant.name}.toml [queries."{query}"]'
            _add(values, origins, tenant.queries[query], origin, True)
            slots.append(tenant.query_slots(query))
    taken = tuple([each for each in reversed(slots) if each is not None])
    plain = (
        values["mode"] is Mode.ENFORCE
        and not (taken or login.queries)
        and "lock_attempts" not in values
        and all(values.get(key, inf) == inf for key in _NEED_A_LOOK)
        and values.get("deny") is None
        and not values.get("tag_application_name")
    )
    if origins.get("default") == _TIMEOUT_SETTING:
        values["default_source"] = _TIMEOUT_SETTING
    name = (tagged or login).name
    return Rule(name, **values, slots=taken, named_route=named, plain=plain, origins=origins)


def _add(
    values: dict[str, Any], origins: dict[str, str], table: Table, origin: str, tightens: bool
) -> None:
    """Unless all of it only `tightens`, a table may loosen what is no ceiling."""
    keeps_lock = tightens and "lock" in table and not _is_tighter_lock(table, values)
    for key, value in table.items():
        if key == "concurrency" or (keeps_lock and (key == "lock" or key == "lock_share")):
            continue
        if key in values and key != "lock" and key != "lock_share":
            is_ceiling = tightens or key == "mode" or key == "deny" or key in CEILINGS
            if is_ceiling and (value == values[key] or is_looser(key, value, values[key])):
                continue
        values[key] = value
        if origin:
            origins[key] = origin
        else:
            origins.pop(key, None)


def _is_tighter_lock(table: Table, values: Table) -> bool:
    """A share and a duration cannot be compared, so neither replaces the other."""
    return all(table[key] <= values.get(key, inf) for key in ("lock", "lock_share"))
