"""A driver's own work on a request's behalf: waiting for a connection, setting it up, BEGIN.

A chore must not keep the request waiting past its deadline. Yet it should succeed for a late
request where nothing holds it up, since its failure costs a connection. So it gets a grace.
"""

import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any

from pgdeadline.app.context import current_scope, using
from pgdeadline.app.errors import BUSY, TIMED_OUT, answer_for
from pgdeadline.app.hooks import Method


def chore() -> AbstractContextManager[None]:
    scope = current_scope()
    return using(scope and replace(scope, is_chore=True))


def in_chore() -> bool:
    scope = current_scope()
    return scope is not None and scope.is_chore


def untagged(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    """A hook for work that is not the request's, though it runs in the request's context."""
    with using(None):
        return original(*args, **kwargs)


async def untagged_async(original: Method, /, *args: Any, **kwargs: Any) -> Any:
    with using(None):
        return await original(*args, **kwargs)


def shows_life(error: Exception) -> bool:
    """Whether a health check that failed like this was only refused, on a sound connection."""
    return answer_for(error) in (TIMED_OUT, BUSY)


def patience(limit: float | None) -> float | None:
    """The seconds to wait for a connection: a pool's own `limit`, or less in a chore."""
    scope = current_scope()
    if scope is None or not scope.is_chore or (due := scope.due()) is None:
        return limit
    left = max(due - time.time(), 0.0)
    return left if limit is None else min(left, limit)


@contextmanager
def pool_wait(limit: float | None, gave_up: type[Exception]) -> Iterator[float | None]:
    """Gives `patience`. If that cut the wait short, the pool's error gets a timeout's code."""
    seconds = patience(limit)
    try:
        yield seconds
    except gave_up as error:
        if seconds != limit:
            vars(error)["sqlstate"] = "57014"
            error.add_note("pgdeadline: the deadline passed while waiting for a connection")
        raise
