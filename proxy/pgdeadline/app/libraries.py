"""The libraries that have a hook: which versions it fits, and whether it is in place yet."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Final

OLDEST: Final = {
    "asyncpg": "0.29",
    "celery": "5.3",
    "django": "4.2",
    "psycopg": "3.1.8",
    "psycopg_pool": "3.1",
    "sqlalchemy": "2.0",
}

# The modules whose hooks every deadline needs. Ours has the same name under pgdeadline.app.
_DATABASE: Final = ("django.db", "sqlalchemy", "psycopg", "asyncpg")
_settled: Final[set[str]] = set()  # hooked, or reported as not fitting
_log: Final = logging.getLogger("pgdeadline.app")


class UnsupportedVersion(RuntimeError):
    """The installed version of a library is not one that its hook can work with."""


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


@contextmanager
def fitting(library: str) -> Iterator[None]:
    """For code that reaches into `library`: says which version is wrong, and what to do."""
    version = str(getattr(import_module(library), "__version__", "of no known version"))
    found = f"{library} {version}"
    if _numbers(version) < _numbers(OLDEST[library]):
        raise UnsupportedVersion(
            f"pgdeadline needs {library} {OLDEST[library]} or later, and found {found}"
        )
    try:
        yield
    except (AttributeError, ImportError) as error:
        raise UnsupportedVersion(
            f"pgdeadline cannot hook {found} ({error}); "
            f"upgrade pgdeadline, or go back to an earlier {library}"
        ) from error


def needs(owner: object, *names: str) -> None:
    """Fail now, inside `fitting`, for what a hook would otherwise miss at its first query."""
    for name in names:
        getattr(owner, name)


def note_hooked(module: str) -> None:
    _settled.add(module)


@contextmanager
def logging_misfit(module: str) -> Iterator[None]:
    """For a hook that nobody asked for by name: the app may use tag(), or another database."""
    try:
        yield
    except UnsupportedVersion as error:
        _log.error("Deadlines may not reach the SQL of %s: %s", module, error)


def hook_imported() -> list[str]:
    """Hook the database libraries that the app has imported, and name those hooked just now."""
    hooked = []
    for module in _DATABASE:
        if module not in _settled and sys.modules.get(module):
            with logging_misfit(module):
                import_module(f"pgdeadline.app.{module}").install()
                hooked.append(module)
            _settled.add(module)
    return hooked


def any_hooked() -> bool:
    return bool(_settled)
