"""Warns where a deadline does not reach the SQL, once for each cause."""

import logging
import sys
from contextlib import suppress
from functools import cache, partial
from typing import Any, Final

from pgdeadline.app.chores import in_chore
from pgdeadline.app.context import current_deadline
from pgdeadline.app.hooks import Method, patch
from pgdeadline.app.libraries import any_hooked, hook_imported
from pgdeadline.app.tags import tagged_by_hand

_WITHOUT_HOOK: Final = ("psycopg2", "pg8000")
# Where those drivers give out a connection: the module, its class if any, and the function.
_CONNECTS: Final = (
    ("psycopg2", None, "_connect"),
    ("psycopg2.pool", "SimpleConnectionPool", "getconn"),
    ("psycopg2.pool", "ThreadedConnectionPool", "getconn"),
    ("pg8000.core", "CoreConnection", "__init__"),
)
_used_directly: Final[set[str]] = set()
_log: Final = logging.getLogger("pgdeadline.app")


@cache  # holds only this package's own few messages
def warn_once(message: str) -> None:
    _log.warning(message)


def watch_drivers() -> None:
    """Notice when the app itself takes a connection from a driver without a hook."""
    for name, owner, function in _CONNECTS:
        if module := sys.modules.get(name):
            note = partial(_note_connection, name.partition(".")[0])
            with suppress(AttributeError):  # a warning is not worth failing the request for
                patch(getattr(module, owner) if owner else module, function, note)


def _note_connection(driver: str, original: Method, /, *args: Any, **kwargs: Any) -> Any:
    if current_deadline() is not None and not in_chore():  # the hooks connect in a chore
        _used_directly.add(driver)
    return original(*args, **kwargs)


def report_misses() -> None:
    """At the end of a block: say why its deadline may not have reached its SQL."""
    for module in hook_imported():
        warn_once(
            f"{module} was first imported inside a deadline, so any SQL that it sent there had "
            "none. Later ones hold. Import it when the app starts."
        )
    if tagged_by_hand.is_set():
        return
    for driver in _WITHOUT_HOOK:
        # Beside a hooked library an import proves nothing, since that library may have made it.
        if driver in _used_directly or (sys.modules.get(driver) and not any_hooked()):
            warn_once(
                f"{driver} has no hook, so where the app uses it directly, a deadline needs "
                "cursor.execute(tag(sql)). Nothing has called tag() yet."
            )
