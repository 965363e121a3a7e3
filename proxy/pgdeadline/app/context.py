"""The current deadline, kept in a context variable."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar, Token
from dataclasses import dataclass
from typing import Final, TypeAlias

from pgdeadline.app.tracing import active_traceparent

# A framework knows its pattern only after routing, so a name may be asked for late.
Name: TypeAlias = str | Callable[[], str | None] | None

GRACE: Final = 0.25  # seconds that each step of a chore gets, however late the request is


@dataclass(frozen=True, slots=True)
class Scope:
    """What one `with` block and those around it ask for."""

    deadline: float | None = None
    routes: tuple[Name, ...] = ()  # innermost first
    request_id: str | None = None
    traceparent: Name = None
    is_chore: bool = False  # a driver's own work, such as connecting

    def route(self) -> str | None:
        for route in self.routes:
            if name := resolve(route):
                return name
        return None

    def trace(self) -> str | None:
        return resolve(self.traceparent) or active_traceparent()

    def due(self) -> float | None:
        """When work that starts now must end."""
        if self.is_chore and self.deadline is not None:
            return max(self.deadline, time.time() + GRACE)
        return self.deadline


_scope: Final[ContextVar[Scope | None]] = ContextVar("pgdeadline", default=None)


def resolve(name: Name) -> str | None:
    return name() if callable(name) else name


def current_scope() -> Scope | None:
    return _scope.get()


def current_deadline() -> float | None:
    """The deadline in force as Unix time in seconds, or None."""
    scope = _scope.get()
    return scope.deadline if scope else None


class Entries:
    """The scopes in force from one block, which several tasks and threads may be in at once."""

    def __init__(self) -> None:
        self._tokens: list[Token[Scope | None]] = []

    def enter(self, scope: Scope | None) -> None:
        self._tokens.append(_scope.set(scope))

    def leave(self) -> None:
        for token in self._tokens[::-1]:
            with suppress(ValueError, RuntimeError):  # another context's, unused or just used
                _scope.reset(token)
                self._tokens.remove(token)
                return
        raise RuntimeError("a deadline's block must end in the task or thread that entered it")


@contextmanager
def using(scope: Scope | None) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)
