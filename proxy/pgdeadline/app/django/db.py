"""Tags the SQL of every PostgreSQL alias of a Django project."""

from functools import cache
from typing import Any

from pgdeadline.app.chores import chore, shows_life
from pgdeadline.app.context import Scope, current_scope, using
from pgdeadline.app.django import copies
from pgdeadline.app.hooks import Method, patch
from pgdeadline.app.libraries import fitting, note_hooked
from pgdeadline.app.tags import with_tags


def install() -> None:
    """Hook all connections, of any thread, open or yet to be made. Safe to call again."""
    with fitting("django"):
        from django.db.backends.base.base import BaseDatabaseWrapper
        from django.db.backends.utils import CursorWrapper

        patch(BaseDatabaseWrapper, "connect", _connect)
        patch(BaseDatabaseWrapper, "close_if_health_check_failed", _check_before_use)
        patch(BaseDatabaseWrapper, "close_if_unusable_or_obsolete", _check_between_requests)
        if _uses_psycopg3():
            from pgdeadline.app import psycopg

            psycopg.install()
        else:
            # These run inside all execute_wrappers, so tracers see the SQL first.
            patch(CursorWrapper, "_execute", _execute)
            patch(CursorWrapper, "_executemany", _execute)
            patch(CursorWrapper, "callproc", _callproc)
            copies.install()
    note_hooked("django.db")


@cache
def _uses_psycopg3() -> bool:
    """As Django decides: a psycopg that finds no libpq is installed, yet cannot be imported."""
    try:
        import psycopg  # noqa: F401
    except ImportError:
        return False
    return True


def _execute(original: Method, cursor: Any, sql: Any, *args: Any) -> Any:
    return original(cursor, with_tags(sql) if cursor.db.vendor == "postgresql" else sql, *args)


def _callproc(original: Method, cursor: Any, procname: Any, *args: Any, **kwargs: Any) -> Any:
    """psycopg2 pastes the name into `SELECT * FROM name(...)`, so the tags can go with it."""
    name = with_tags(procname) if cursor.db.vendor == "postgresql" else procname
    return original(cursor, name, *args, **kwargs)


def _connect(original: Method, db: Any) -> None:
    if db.vendor != "postgresql":
        original(db)
        return
    if not _uses_psycopg3():  # Django runs this one on the driver's own cursor
        patch(type(db.ops), "set_time_zone_sql", lambda sql, ops: with_tags(sql(ops)))
    try:
        with chore():
            original(db)
    except BaseException:
        db.close()  # Django would keep a connection whose time zone or role it had failed to set
        raise


def _check_before_use(original: Method, db: Any) -> None:
    if db.vendor == "postgresql":
        patch(type(db), "is_usable", _is_usable)
    original(db)


def _check_between_requests(original: Method, db: Any) -> None:
    """After a 504, Django checks the connection. Waiting for a slot would hold up the worker."""
    # A deadline that has passed leaves the check only a chore's grace.
    # Without autocommit the check begins a transaction, which would keep the deadline.
    with using(Scope(deadline=0.0) if db.autocommit else None):
        _check_before_use(original, db)


def _is_usable(original: Method, db: Any) -> Any:
    """Django's check takes any error for a broken connection, a refusal too."""
    if current_scope() is None or db.connection is None:
        return original(db)
    try:
        with chore(), db.connection.cursor() as cursor:
            cursor.execute(with_tags("SELECT 1"))
    except db.Database.Error as error:
        return db.autocommit and shows_life(error)  # or else its transaction has failed
    return True
