"""One loaded set of tenants: which a login belongs to, and the rule for each of its routes."""

import re
from collections import OrderedDict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from math import inf
from typing import Final

from pgdeadline.policy.globs import is_glob
from pgdeadline.policy.rule import Rule, Slots
from pgdeadline.policy.tenant import Tenant, rule_for

# Past either limit, a login's tenant drops the rule of its own that has been unused for longest.
MAX_CACHED_RULES: Final = 20_000
MAX_RULES_PER_TENANT: Final = 4_000
MIN_RULES_PER_TENANT: Final = 32  # it may keep these however many the others have
_WILDCARDS: Final = re.compile(r"(?s)\[.*\]|[*?]")


class Policies:
    """Never changed once made. A reload makes another."""

    def __init__(self, tenants: Iterable[Tenant] = (), timeout: float = inf) -> None:
        self.timeout = timeout  # the `default` of tenants that have none
        self.needs_monitor = False
        self.queries: set[str] = set()  # the fingerprints that any tenant names
        self.tenants: dict[str, Tenant] = {}
        self._by_user, self._by_database = _Index(), _Index()
        self._both_by_user, self._both_by_database = _Index(), _Index()
        self.slots: dict[str, Slots] = {}  # every `concurrency`, by its name
        self._rules: dict[str, OrderedDict[tuple[str, str | None, str], Rule]] = {}
        self._cached = 0
        for tenant in tenants:
            self.tenants[tenant.name] = tenant
            self.queries.update(tenant.queries)
            tables = [tenant.budget, *tenant.routes.values(), *tenant.queries.values()]
            self.needs_monitor |= any(each.get("idle_blocking", inf) < inf for each in tables)
            for slots in tenant.all_slots():
                self.slots[slots.name()] = slots
            both = tenant.users and tenant.databases
            (self._both_by_user if both else self._by_user).add(tenant.users, tenant)
            (self._both_by_database if both else self._by_database).add(tenant.databases, tenant)
        self.default = self.tenants.get("default") or Tenant()

    def for_login(self, user: str, database: str) -> Tenant:
        """The most keys win, then exact names before globs, then the file's name."""
        both = min(self._both_by_user.near(user), self._both_by_database.near(database), key=_size)
        for groups in (both, self._by_user.near(user) + self._by_database.near(database)):
            fitting = [
                tenant
                for group in groups
                for tenant in group
                if _fits(user, tenant.users) and _fits(database, tenant.databases)
            ]
            if fitting:
                return min(
                    fitting,
                    key=lambda t: (
                        -(user in t.users) - (database in t.databases),
                        t.name + ".toml",
                    ),
                )
        return self.default

    def tagged(self, login: Tenant, tag: str | None) -> Tenant | None:
        """The tenant that a tag adds, if the login may name it."""
        if tag is None or tag == login.name or not login.tenant_tags:
            return None
        tenant = self.tenants.get(tag)
        return tenant if tenant is not None and login.allows_tag(tag) else None

    def rule(self, login: Tenant, route: str, tag: str | None = None, query: str = "") -> Rule:
        rules = self._rules.get(login.name)
        if rules is None:
            rules = self._rules[login.name] = OrderedDict()
        query = query if query in self.queries else ""
        key = (route, tag, query)
        rule = rules.get(key)
        if rule is not None:
            rules.move_to_end(key)
            return rule
        full = self._cached >= MAX_CACHED_RULES
        if len(rules) >= (MIN_RULES_PER_TENANT if full else MAX_RULES_PER_TENANT):
            rules.popitem(last=False)
        else:
            self._cached += 1
        rule = rules[key] = rule_for(login, route, self.tagged(login, tag), query, self.timeout)
        return rule


class _Index:
    """Finds tenants by exact name, or by the piece of a glob's text that fewest others share."""

    def __init__(self) -> None:
        self._exact: dict[str, list[Tenant]] = {}
        self._pieces: dict[str, list[Tenant]] = {}
        self._lengths: set[int] = set()

    def add(self, patterns: tuple[str, ...], tenant: Tenant) -> None:
        for pattern in patterns:
            self._exact.setdefault(pattern, []).append(tenant)
            if is_glob(pattern):
                pieces = filter(None, _WILDCARDS.split(pattern))
                piece = min(pieces, key=self._crowding, default="")
                self._pieces.setdefault(piece, []).append(tenant)
                self._lengths.add(len(piece))

    def _crowding(self, piece: str) -> tuple[int, int]:
        return len(self._pieces.get(piece, ())), -len(piece)

    def near(self, name: str) -> list[list[Tenant]]:
        """Groups of candidates: every tenant that matches the name, and a few that do not."""
        pieces = {name[at : at + n] for n in self._lengths for at in range(len(name) - n + 1)}
        groups = [self._exact.get(name), *map(self._pieces.get, pieces)]
        return [group for group in groups if group]


def _size(groups: list[list[Tenant]]) -> int:
    return sum(map(len, groups))


def _fits(name: str, patterns: tuple[str, ...]) -> bool:
    if not patterns or name in patterns:
        return True
    return any(is_glob(pattern) and fnmatchcase(name, pattern) for pattern in patterns)
