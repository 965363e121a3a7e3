"""Tags the SQL of every PostgreSQL alias of a Django project."""

from importlib.util import find_spec
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper

from pgdeadline.app.hooks import Method, patch, untagged
from pgdeadline.app.tags import tag


def install() -> None:
    """Hook all connections, of any thread, open or yet to be made. Safe to call again."""
    # Django would keep a connection whose time zone or role it had failed to set.
    patch(BaseDatabaseWrapper, "connect", untagged)
    patch(BaseDatabaseWrapper, "close_if_health_check_failed", untagged)
    patch(BaseDatabaseWrapper, "close_if_unusable_or_obsolete", untagged)
    if find_spec("psycopg"):  # which Django then prefers to psycopg2
        from pgdeadline.app import psycopg

        psycopg.install()
    else:
        # These run inside all execute_wrappers, so tracers see the SQL first.
        patch(CursorWrapper, "_execute", _execute)
        patch(CursorWrapper, "_executemany", _execute)


def _execute(original: Method, cursor: Any, sql: Any, *args: Any) -> Any:
    return original(cursor, tag(sql) if cursor.db.vendor == "postgresql" else sql, *args)
