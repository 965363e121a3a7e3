"""The ways to set a deadline. Each is a `with` block and a decorator."""

import inspect
import math
import time
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, Final, TypeVar, cast

from pgdeadline.app.context import Entries, Name, Scope, current_scope
from pgdeadline.app.libraries import hook_imported
from pgdeadline.app.misses import report_misses, watch_drivers
from pgdeadline.durations import parse_duration

Function = TypeVar("Function", bound=Callable[..., Any])

# The proxy reads times from 2001 to 5138. Earlier is simply expired, and later is never.
_EARLIEST: Final = 1e9
_NEVER: Final = 1e11


class Block:
    """Works out its scope anew each time that it is entered, or that its function is called."""

    def __init__(self, scope: Callable[[str | None], Scope | None]) -> None:
        self._scope = scope  # given the function's name, if there is one
        self._entries = Entries()

    def __enter__(self) -> None:
        scope = self._scope(None)
        hook_imported()
        watch_drivers()
        self._entries.enter(scope)

    def __exit__(self, *_: object) -> None:
        has_scope = current_scope() is not None
        self._entries.leave()
        if has_scope:
            report_misses()

    def __call__(self, function: Function) -> Function:
        named = function if hasattr(function, "__qualname__") else type(function)
        name = f"{named.__module__}.{named.__qualname__}"
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"{name} is a generator, whose body runs after the call has returned; "
                "set the deadline around the code that iterates it"
            )

        @wraps(function)
        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with _inside(self._scope(name)):
                return await function(*args, **kwargs)

        @wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            scope = self._scope(name)
            with _inside(scope):
                result = function(*args, **kwargs)
            # Another decorator may hide an async function behind a plain one.
            return _await_inside(scope, result) if inspect.iscoroutine(result) else result

        return cast(Function, call_async if inspect.iscoroutinefunction(function) else call)


def _inside(scope: Scope | None) -> Block:
    return Block(lambda _: scope)


async def _await_inside(scope: Scope | None, work: Awaitable[Any]) -> Any:
    with _inside(scope):
        return await work


def _clamp(number: float, low: float, high: float) -> float:
    # Clamping comes first, since an int may be too large for a float.
    number = float(min(max(number, low), high))
    if math.isnan(number):
        raise ValueError("a deadline or timeout must be a number of seconds, not NaN")
    return number


def _seconds(timeout: float | str) -> float:
    return parse_duration(timeout) if isinstance(timeout, str) else timeout


def _after(seconds: float) -> float:
    return time.time() + _clamp(seconds, -_NEVER, _NEVER)


def _within(
    outer: Scope | None, unix_time: float, route: Name, request_id: str | None, traceparent: Name
) -> Scope:
    outer = outer or Scope()
    deadline = _clamp(unix_time, _EARLIEST, outer.deadline or _NEVER)
    return Scope(
        deadline if deadline < _NEVER else None,
        (route, *outer.routes) if route else outer.routes,
        request_id or outer.request_id,
        traceparent or outer.traceparent,
    )


def deadline_at(
    unix_time: float, *, route: Name = None, request_id: str | None = None, traceparent: Name = None
) -> Block:
    """Give the block's SQL until `unix_time`, in seconds, unless an outer deadline is earlier.

    `math.inf` adds no deadline. A name that is not given is that of the outer block.
    `route` may be a function, which is asked at each statement.
    """
    return Block(lambda _: _within(current_scope(), unix_time, route, request_id, traceparent))


def deadline_after(
    seconds: float | str,
    *,
    route: Name = None,
    request_id: str | None = None,
    traceparent: Name = None,
) -> Block:
    """Like `deadline_at`, `seconds` or a duration such as "500ms" after the block is entered.

    Zero or less means expired.
    """
    timeout = _seconds(seconds)
    return Block(
        lambda _: _within(current_scope(), _after(timeout), route, request_id, traceparent)
    )


def job(
    timeout: float | str,
    *,
    route: Name = None,
    request_id: str | None = None,
    traceparent: Name = None,
) -> Block:
    """Give each run `timeout` of its own, and nothing of the request that started it.

    A decorated function's route is its module and name, unless `route` is given.
    """
    seconds = _seconds(timeout)
    if type(seconds) not in (int, float) or not seconds > 0:
        raise ValueError(
            f"job() takes seconds above 0 or a duration, as in @job('30s'), not {timeout!r}"
        )
    return Block(
        lambda name: _within(None, _after(seconds), route or name, request_id, traceparent)
    )


def no_deadline() -> Block:
    """Write no tags in this block: for clean-up, and for tasks that outlive their request."""
    return Block(lambda _: None)
