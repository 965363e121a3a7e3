"""From the bytes of a tenant file to a Tenant, or to everything that is wrong with it."""

import codecs
import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from itertools import islice
from math import inf
from typing import Any, Final

from pgdeadline.policy import characters
from pgdeadline.policy.keys import ROUTE, TABLES, TOP, Keys, Share, show
from pgdeadline.policy.routes import doubt
from pgdeadline.policy.rule import Mode, Priority, Rule
from pgdeadline.policy.tenant import CEILINGS, LockRetry, Table, Tenant, TenantLimits, is_looser

MAX_FILE_BYTES: Final = 256 << 10
MAX_ROUTES: Final = 2000  # and as many queries
MAX_PROBLEMS: Final = 100  # of one file
_MAX_SHOWN: Final = 200  # characters of a key
_FINGERPRINT: Final = re.compile(r"[0-9a-f]{12}")

# The first may not be above the second.
_ORDER: Final = (("default", "max"), ("max", "transaction"), ("floor", "default"), ("floor", "max"))


@dataclass(frozen=True, slots=True)
class Problem:
    file: str
    key: str  # empty for the file as a whole
    text: str  # the cause and the fix

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.file, self.key[:_MAX_SHOWN], self.text)))


class BadPolicies(Exception):
    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(str(problems[0]))
        self.problems = problems


def read_tenant(name: str, data: bytes, file: str) -> Tenant:
    """Raises BadPolicies, with problems that name `file`."""
    text, document = _document(data, file)
    reader = _Reader(file, text)
    tenant = reader.tenant(name, document)
    if reader.problems:
        raise BadPolicies(reader.problems)
    return tenant


def is_empty(data: bytes) -> bool:
    return not data.removeprefix(codecs.BOM_UTF8).strip()


def warnings_for(tenant: Tenant, data: bytes, file: str) -> tuple[Problem, ...]:
    """What is likely a mistake in a file that has loaded."""
    if is_empty(data):
        cause = "is empty, so it sets no limits: write it again, put a comment in it, or remove it"
        return (Problem(file, "", cause),)
    found = (
        Problem(file, key, f"{name[:_MAX_SHOWN]!a} may never match, since {cause}")
        for key, name, cause in _doubts(tenant, data)
        if cause
    )
    return tuple(islice(found, MAX_PROBLEMS))


def _doubts(tenant: Tenant, data: bytes) -> Iterator[tuple[str, str, str]]:
    """Each is a key, a name in it, and a cause that may be empty."""
    for route in tenant.routes:
        yield "[routes]", route, doubt(route, tenant.routes)
    if data.isascii():
        return
    text = characters.decode(data)
    lists: dict[str, Iterable[str]] = {
        "[match] user": tenant.users,
        "[match] database": tenant.databases,
        "tenant_tags": tenant.tenant_tags,
        "[routes]": tenant.routes,
    }
    for key, names in lists.items():
        for name in names:
            yield key, name, characters.in_name(name, text)


def _document(data: bytes, file: str) -> tuple[str, dict[str, Any]]:
    try:
        if len(data) <= MAX_FILE_BYTES:
            text = characters.decode(data)
            return text, tomllib.loads(text)
        cause = f"larger than {MAX_FILE_BYTES >> 10} kB: use globs for routes and names"
    except UnicodeDecodeError as error:
        cause = characters.not_utf8(error)
    except (ValueError, RecursionError) as error:
        line = text.split("\n")[characters.error_position(error, text)[0] - 1].strip(" \t\r")
        fix = 'write each key and [table] once, as key = "value"'
        if str(error).startswith("Unescaped"):
            fix = "put a name with a backslash in 'single quotes'"
        elif line.startswith("[routes.") and line[8:9] not in "\"'":
            fix = 'write each route once, and in quotes: [routes."NAME"]'
        why = characters.in_syntax(error, text) or f"{error}: {fix}"
        cause = f"not valid TOML: {why}; the line reads {line[:_MAX_SHOWN]!a}"
    raise BadPolicies([Problem(file, "", cause)])


class _Reader:
    def __init__(self, file: str, text: str) -> None:
        self.file = file
        self.text = text
        self.problems: list[Problem] = []

    def tenant(self, name: str, document: dict[str, Any]) -> Tenant:
        titles = dict.fromkeys((*TABLES, "routes", "queries"), _as_table)
        top = self._table("", document, {**TOP, **titles})
        tables = {
            title: self._table(f"[{title}]", top.get(title, {}), keys)
            for title, keys in TABLES.items()
        }
        budget = tables["budget"] | ({"mode": top["mode"]} if "mode" in top else {})
        self._check_order("[budget]", budget, {})
        limits = tables["limits"]
        routes = dict(self._routes(top.get("routes", {}), budget))
        widest = {"mode": Mode.ENFORCE, "priority": limits.get("priority", Priority.NORMAL)}
        queries = self._queries(top.get("queries", {}), widest | budget, routes.values())
        if not any(
            each.get("concurrency") for each in (limits, *routes.values(), *queries.values())
        ):
            for key in ("queue", "queue_timeout"):
                if limits.get(key) not in (None, inf):
                    self._say(f"[limits] {key}", "nothing queues without concurrency: add that key")
        return Tenant(
            name,
            tables["match"].get("user", ()),
            tables["match"].get("database", ()),
            top.get("tenant_tags", ()),
            budget,
            routes,
            TenantLimits(**limits),
            LockRetry(**tables["lock_retry"]) if "lock_retry" in top else None,
            queries,
        )

    def _routes(self, given: dict[str, Any], budget: Table) -> Iterator[tuple[str, Table]]:
        if len(given) > MAX_ROUTES:
            self._say("[routes]", f"more than {MAX_ROUTES} routes: use globs")
            return
        for route, table in given.items():
            where = f'[routes."{route}"]'
            if not isinstance(table, dict):
                self._say(f"[routes] {route}", 'keys go under a route\'s name: [routes."NAME"]')
            elif inner := [key for key, value in table.items() if isinstance(value, dict)]:
                self._say(
                    f"[routes.{route}.{inner[0]}]",
                    f"a route holds no tables: put its keys under {where}, "
                    f'or quote a name with a dot: [routes."{route}.{inner[0]}"]',
                )
            else:
                values = self._table(where, table, ROUTE)
                self._check_tighter(where, values, budget)
                self._check_order(where, values, budget)
                yield route, values

    def _queries(
        self, given: dict[str, Any], budget: Table, routes: Collection[Table]
    ) -> dict[str, Table]:
        if len(given) > MAX_ROUTES:
            self._say("[queries]", f"more than {MAX_ROUTES} queries: limit the tenant or a route")
            return {}
        queries: dict[str, Table] = {}
        for written, table in given.items():
            query, where = written.strip().lower(), f'[queries."{written}"]'
            if not isinstance(table, dict):
                self._say(f"[queries] {written}", 'keys go under a fingerprint: [queries."ID"]')
            elif not _FINGERPRINT.fullmatch(query):
                odd = characters.in_word(written, self.text)
                fix = "write the 12 hex digits that pgdeadline show queries or explain gives"
                self._say(where, f"is not a fingerprint: {fix}{odd and '; '}{odd}")
            elif query in queries:
                self._say(where, "is set twice: keep one")
            else:
                values = queries[query] = self._table(where, table, ROUTE)
                self._check_no_looser(where, values, budget, routes)
                self._check_order(where, values, budget)
        return queries

    def _check_no_looser(
        self, where: str, query: Table, budget: Table, routes: Collection[Table]
    ) -> None:
        """A key that would tighten nothing anywhere is a mistake."""
        budget = {"set_local": True, **budget}
        for key, value in query.items():
            if key not in budget or key.startswith("lock"):
                continue
            others = [budget[key], *(route[key] for route in routes if key in route)]
            if all(is_looser(key, value, other) for other in others):
                self._say(
                    f"{where} {key}",
                    f"{show(value)} loosens the tenant's {show(budget[key])}, and a query can only "
                    "tighten: loosen the tenant's, or give the query a route that does",
                )

    def _table(self, where: str, given: dict[str, Any], keys: Keys) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for written, value in given.items():
            key = written.strip().lower().replace("-", "_")
            try:
                if key not in keys:
                    raise ValueError(_unknown(key, keys))
                if key in values:
                    raise ValueError("is set twice: keep one")
                values[key] = keys[key](value)
            except ValueError as error:
                odd = "" if key in keys else characters.in_word(written, self.text)
                if not odd and key in keys and isinstance(value, str):
                    is_name = key in ("user", "database", "tenant_tags")
                    odd = (characters.in_name if is_name else characters.in_word)(value, self.text)
                self._say(f"{where} {written}".lstrip(), f"{error}; {odd}" if odd else str(error))
        if isinstance(lock := values.get("lock"), Share):
            values.update(lock=inf, lock_share=float(lock))
        elif lock is not None:
            values["lock_share"] = inf
        return values

    def _check_tighter(self, where: str, route: Table, budget: Table) -> None:
        for key in CEILINGS:
            if route.get(key, 0) > budget.get(key, inf):
                self._say(
                    f"{where} {key}",
                    f"{show(route[key])} loosens the tenant's {show(budget[key])}, and any client "
                    f"can claim a route: lower it, or raise {key} in [budget]",
                )
        mode = budget.get("mode", Mode.ENFORCE)
        if route.get("mode", mode).value < mode.value:
            self._say(
                f"{where} mode",
                f'"{show(route["mode"])}" loosens the tenant\'s "{show(mode)}", and any client can '
                "claim a route: give the tenant the looser mode, and its routes the stricter",
            )

    def _check_order(self, where: str, own: Table, inherited: Table) -> None:
        """A route may cut below what it inherits, unless `floor` would then refuse everything."""
        values = {"floor": Rule().floor, **inherited, **own}
        for low, high in _ORDER:
            blamed = low if low in own else high if low == "floor" and high in own else None
            if blamed and values.get(high, inf) < values[low] < inf:
                self._say(
                    f"{where} {blamed}",
                    f"{low} ({show(values[low])}) is above {high} ({show(values[high])}): "
                    f"lower {low}, or raise {high}",
                )
        key = min(("default", "max", "transaction"), key=lambda key: values.get(key, inf))
        if values.get(key, inf) <= own.get("lock", inf) < inf:
            self._say(
                f"{where} lock",
                f"lock ({show(own['lock'])}) is not below the budget ({key} is "
                f'{show(values[key])}): lower it, or write a share such as "25%"',
            )

    def _say(self, key: str, text: str) -> None:
        if len(self.problems) < MAX_PROBLEMS:
            self.problems.append(Problem(self.file, key, text))


def _as_table(value: object) -> object:
    if not isinstance(value, dict):
        raise ValueError("is a table: write its name in single [brackets], with its keys below")
    return value


def _unknown(key: str, keys: Keys) -> str:
    if key in TOP:
        return "unknown key here: move it to the top of the file, above every [table]"
    if key == "deny":
        return 'unknown key here: move it under [queries."ID"] or [routes."NAME"], or [routes."*"]'
    for title, others in TABLES.items():
        if key in others:
            return f"unknown key here: move it under [{title}]"
    usual = {"statement_timeout": "default", "timeout": "default", "dbname": "database"}
    meant = usual.get(key, key[:_MAX_SHOWN].removesuffix("_timeout"))
    if close := get_close_matches(meant, list(keys), 1):
        return f"unknown key: did you mean {close[0]}?"
    return f"unknown key: use one of {', '.join(keys)}"
