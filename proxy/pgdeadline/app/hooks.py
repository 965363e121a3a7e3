"""What the driver hooks share: patching, and tags for statements that a driver caches."""

import bisect
import re
import threading
import time
from collections.abc import Callable
from functools import wraps
from typing import Any, Final, TypeAlias
from weakref import WeakKeyDictionary

from pgdeadline.app.context import current_scope
from pgdeadline.app.tags import write
from pgdeadline.app.tracing import is_sampled

Method: TypeAlias = Callable[..., Any]

# The only timeouts that a cached statement may carry, in ms, and how late they may make it.
_ROUND_TIMEOUTS: Final = (
    *(100, 200, 250, 300, 400, 500, 750, 800, 1000, 1500, 2000, 2500, 3000, 4000, 5000),
    *(8000, 10_000, 15_000, 20_000, 25_000, 30_000, 45_000, 60_000, 120_000, 300_000),
)
_SLACK: Final = 50

# A false match costs only a repeated comment.
_MAY_BEGIN: Final = re.compile(r"\b(?:begin|start|chain)\b", re.IGNORECASE)

_patching: Final = threading.Lock()

# Connection -> the comment that the proxy has seen in its open transaction.
announced: Final[WeakKeyDictionary[Any, str]] = WeakKeyDictionary()
_SPAN: Final = re.compile(r"-[0-9a-f]{16}(?=-[0-9a-f]{2}'\*/ $)")


def is_announced(connection: Any, tags: str) -> bool:
    """A tracer may open a span for each statement, which is not worth a round trip."""
    return _SPAN.sub("", announced.get(connection, "")) == _SPAN.sub("", tags)


def may_begin(sql: str) -> bool:
    return _MAY_BEGIN.search(sql) is not None


def reusable_comment() -> str | None:
    """Tags that a cached statement may keep, or None if only the exact ones will do."""
    scope = current_scope()
    if scope is None:
        return ""
    if is_sampled(scope.trace()):
        return None
    if (due := scope.due()) is None:
        return write(route=scope.route())
    left = (due - time.time()) * 1000
    index = bisect.bisect_left(_ROUND_TIMEOUTS, left)
    if index == len(_ROUND_TIMEOUTS) or _ROUND_TIMEOUTS[index] - left > _SLACK:
        return None
    return write(timeout=f"{_ROUND_TIMEOUTS[index]}ms", route=scope.route())


def _is_patched(owner: object, name: str) -> bool:
    # wraps() copies the mark, so it shows through a tracer's later wrapper too.
    return hasattr(getattr(owner, name), "_pgdeadline")


def patch(owner: object, name: str, hook: Method) -> None:
    """Make `owner.name(...)` call `hook(original, ...)`, once however often this is called."""
    if _is_patched(owner, name):  # the usual case, which some hooks meet at each query
        return
    with _patching:
        if _is_patched(owner, name):
            return
        original = getattr(owner, name)

        @wraps(original)
        def hooked(*args: Any, **kwargs: Any) -> Any:
            return hook(original, *args, **kwargs)

        vars(hooked)["_pgdeadline"] = True
        setattr(owner, name, hooked)
