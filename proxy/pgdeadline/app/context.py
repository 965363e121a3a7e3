"""The current deadline, kept in a context variable."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Final, TypeAlias

# A framework knows its pattern only after routing, so a route may be asked for late.
Route: TypeAlias = str | Callable[[], str | None] | None

# The proxy reads times from 2001 to 5138. Earlier is simply expired, and later is never.
_EARLIEST: Final = 1e9
_NEVER: Final = 1e11


@dataclass(frozen=True, slots=True)
class Scope:
    """What one `with` block and those around it ask for."""

    deadline: float | None = None
    routes: tuple[Route, ...] = ()  # innermost first
    request_id: str | None = None
    traceparent: str | None = None

    def route(self) -> str | None:
        for route in self.routes:
            if name := route() if callable(route) else route:
                return name
        return None


_scope: Final[ContextVar[Scope | None]] = ContextVar("pgdeadline", default=None)


def current_scope() -> Scope | None:
    return _scope.get()


def current_deadline() -> float | None:
    """The deadline in force as Unix time in seconds, or None."""
    scope = _scope.get()
    return scope.deadline if scope else None


@contextmanager
def _using(scope: Scope | None) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def _clamp(number: float, low: float, high: float) -> float:
    # Clamping comes first, since an int may be too large for a float.
    number = float(min(max(number, low), high))
    if math.isnan(number):
        raise ValueError("a deadline or timeout must be a number of seconds, not NaN")
    return number


@contextmanager
def deadline_at(
    unix_time: float,
    *,
    route: Route = None,
    request_id: str | None = None,
    traceparent: str | None = None,
) -> Iterator[None]:
    """Give the block's SQL until `unix_time`, in seconds, unless an outer deadline is earlier.

    `math.inf` adds no deadline. A name that is not given is that of the outer block.
    """
    outer = _scope.get() or Scope()
    deadline = _clamp(unix_time, _EARLIEST, outer.deadline or _NEVER)
    scope = Scope(
        deadline if deadline < _NEVER else None,
        (route, *outer.routes) if route else outer.routes,
        request_id or outer.request_id,
        traceparent or outer.traceparent,
    )
    with _using(scope):
        yield


@contextmanager
def deadline_after(
    seconds: float,
    *,
    route: Route = None,
    request_id: str | None = None,
    traceparent: str | None = None,
) -> Iterator[None]:
    """Like `deadline_at`, `seconds` after the block is entered. Zero or less means expired."""
    deadline = time.time() + _clamp(seconds, -_NEVER, _NEVER)
    with deadline_at(deadline, route=route, request_id=request_id, traceparent=traceparent):
        yield


def no_deadline() -> AbstractContextManager[None]:
    """Write no tags in this block: for clean-up, and for tasks that outlive their request."""
    return _using(None)
