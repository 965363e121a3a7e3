"""One loaded set of tenants: which a login belongs to, and the rule for each of its routes."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Final

from pgdeadline.policy.rule import Rule
from pgdeadline.policy.tenant import Tenant, is_glob, rule_for

MAX_CACHED_RULES: Final = 20_000  # past this the cache starts afresh
_WILDCARDS: Final = re.compile(r"[*?\[\]]")


class Policies:
    """Never changed once made. A reload makes another."""

    def __init__(self, tenants: Iterable[Tenant] = ()) -> None:
        self.tenants = {tenant.name: tenant for tenant in tenants}
        self.default = self.tenants.get("default") or Tenant()
        self._by_user, self._by_database = _Index(), _Index()
        self._both_by_user, self._both_by_database = _Index(), _Index()
        self._rules: dict[tuple[str, str, str | None], Rule] = {}
        for tenant in self.tenants.values():
            both = tenant.users and tenant.databases
            (self._both_by_user if both else self._by_user).add(tenant.users, tenant)
            (self._both_by_database if both else self._by_database).add(tenant.databases, tenant)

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
        return self.tenants.get(tag) if _fits(tag, login.tenant_tags) else None

    def rule(self, login: Tenant, route: str, tag: str | None = None) -> Rule:
        key = (login.name, route, tag)
        rule = self._rules.get(key)
        if rule is None:
            if len(self._rules) >= MAX_CACHED_RULES:
                self._rules.clear()
            rule = self._rules[key] = rule_for(login, route, self.tagged(login, tag))
        return rule


class _Index:
    """Tenants by an exact name, or by the literal start or end of a glob."""

    def __init__(self) -> None:
        self._exact: dict[str, list[Tenant]] = {}
        self._starts: dict[str, list[Tenant]] = {}
        self._ends: dict[str, list[Tenant]] = {}

    def add(self, patterns: tuple[str, ...], tenant: Tenant) -> None:
        for pattern in patterns:
            literals = _WILDCARDS.split(pattern)
            if not is_glob(pattern):
                self._exact.setdefault(pattern, []).append(tenant)
            elif len(literals[-1]) > len(literals[0]):
                self._ends.setdefault(literals[-1], []).append(tenant)
            else:
                self._starts.setdefault(literals[0], []).append(tenant)

    def near(self, name: str) -> list[list[Tenant]]:
        """Groups that hold every tenant that fits, and few others."""
        groups = [self._exact.get(name)]
        for cut in range(len(name) + 1):
            groups += (self._starts.get(name[:cut]), self._ends.get(name[cut:]))
        return [group for group in groups if group]


def _size(groups: list[list[Tenant]]) -> int:
    return sum(map(len, groups))


def _fits(name: str, patterns: tuple[str, ...]) -> bool:
    if not patterns or name in patterns:
        return True
    return any(is_glob(pattern) and fnmatchcase(name, pattern) for pattern in patterns)
