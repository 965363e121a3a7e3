"""What `pgdeadline cancel` is aimed at, and what its `--for` keeps out."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Final

from pgdeadline.policy.routes import spellings

MAX_BANS: Final = 100
MAX_SECONDS: Final = 30 * 86_400
_spellings: Final = lru_cache(2 * MAX_BANS)(spellings)  # each statement is tried against each ban


@dataclass(frozen=True, slots=True)
class Selector:
    """All that is given has to fit. An empty route is that of statements without one."""

    query: str | None = None
    route: str | None = None
    tenant: str | None = None
    session: str | None = None

    def fits(self, query: str, route: str, tenants: tuple[str, str], session: str) -> bool:
        """`tenants` are the login's and the tagged one."""
        return (
            (self.query is None or self.query == query)
            and (self.route is None or route in _spellings(self.route))
            and (self.tenant is None or self.tenant == tenants[0] or self.tenant == tenants[1])
            and (self.session is None or self.session == session)
        )


class Bans:
    def __init__(self) -> None:
        self.until: dict[Selector, float] = {}

    def set(self, selector: Selector, until: float, now: float) -> None:
        """A time that is past lifts it. Raises ValueError."""
        self.forget_past(now)
        if until <= now:
            self.until.pop(selector, None)
        elif selector in self.until or len(self.until) < MAX_BANS:
            self.until[selector] = until
        else:
            raise ValueError(f"{MAX_BANS} refusals are in force: lift one, or use a policy's deny")

    def forget_past(self, now: float) -> None:
        self.until = {selector: until for selector, until in self.until.items() if now < until}

    def ends_at(self, query: str, route: str, tenants: tuple[str, str], session: str) -> float:
        """When the last that fits ends, or 0."""
        latest = 0.0
        for selector, until in self.until.items():
            if until > latest and selector.fits(query, route, tenants, session):
                latest = until
        return latest
