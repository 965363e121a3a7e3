"""A deadline holds though nobody called install(), or else something says why not."""

import tomllib
from pathlib import Path

import psycopg
import pytest

from pgdeadline.app import psycopg as psycopg_hook
from pgdeadline.app.libraries import OLDEST, UnsupportedVersion
from tests.app.helpers import on_one_version, run_script, sqlalchemy_url
from tests.app.oldest import PINS

UNHOOKED = """
import asyncio, logging, sys
import django, sqlalchemy
from django.conf import settings
from django.db import connection
from pgdeadline.app import deadline_after

logging.basicConfig(stream=sys.stdout, format="%(message)s")
url = sqlalchemy.make_url(sys.argv[1])
settings.configure(
    MIDDLEWARE=["pgdeadline.app.django.middleware.DeadlineMiddleware"],
    DATABASES={"default": dict(ENGINE="django.db.backends.postgresql", NAME=url.database,
        USER=url.username, PASSWORD=url.password, HOST=url.host, PORT=url.port)},
)
django.setup()
SQL = "SELECT current_query()"
opened = sqlalchemy.create_engine(url).connect()
other = sqlalchemy.create_engine("sqlite://").connect()
with deadline_after(30):
    print(connection.cursor().execute(SQL).fetchone()[0])
    print(opened.exec_driver_sql(SQL).scalar())
    print(other.exec_driver_sql("SELECT 'sqlite'").scalar())
    import asyncpg

async def main():
    driver = await asyncpg.connect(sys.argv[1].replace("+psycopg2", ""))
    with deadline_after(17.3):
        print(await driver.fetchval(SQL))

asyncio.run(main())
"""


@on_one_version
def test_a_deadline_hooks_what_the_app_has_imported(postgres):
    django, alchemy, other, warning, late = run_script(
        UNHOOKED, sqlalchemy_url(postgres, "psycopg2")
    )
    assert [sql.count("/*deadline=") for sql in (django, alchemy, late)] == [1, 1, 1]
    assert other == "sqlite"
    assert warning.startswith("asyncpg was first imported inside a deadline")


TOO_OLD = """
import asyncpg, logging, sys
from pgdeadline.app import deadline_after, tag, wsgi

logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(message)s")
asyncpg.__version__ = "0.28.0"
wsgi.DeadlineMiddleware(None, timeout=1)
print("started")
with deadline_after(1):
    print(tag("")[:10])
"""


def test_a_hook_that_nobody_asked_for_reports_a_misfit_once_at_start():
    error, *rest = run_script(TOO_OLD)
    assert error.startswith("ERROR") and "needs asyncpg 0.29 or later" in error
    assert rest == ["started", "/*deadline"]


NO_HOOK = """
import logging, psycopg2, sys
from pgdeadline.app import deadline_after, tag

logging.basicConfig(stream=sys.stdout, format="%(message)s")
for _ in range(2):
    with deadline_after(1):
        eval(sys.argv[1])
"""


def test_a_driver_without_a_hook_is_reported_unless_the_app_tags_by_hand():
    (warning,) = run_script(NO_HOOK, "None")
    assert warning.startswith("psycopg2 has no hook")
    assert run_script(NO_HOOK, "tag('')") == []


BESIDE_A_HOOK = """
import logging, pg8000, psycopg2.pool, sqlalchemy, sys
from psycopg2 import connect
from pgdeadline.app import deadline_after

logging.basicConfig(stream=sys.stdout, format="%(message)s")
url = sqlalchemy.make_url(sys.argv[1])
pool = psycopg2.pool.ThreadedConnectionPool(1, 1, sys.argv[1])
with deadline_after(30):
    for driver in ("psycopg2", "pg8000"):
        engine = sqlalchemy.create_engine(url.set(drivername=f"postgresql+{driver}"))
        engine.connect().exec_driver_sql("SELECT 1")
connect(sys.argv[1])
with deadline_after(30):
    pass
print("quiet")
with deadline_after(30):
    eval(sys.argv[2])
    pg8000.connect(url.username, url.host, url.database, url.port, url.password)
"""


@on_one_version
@pytest.mark.parametrize("use", ["connect(sys.argv[1])", "pool.getconn()"])
def test_beside_a_hook_only_direct_use_of_a_driver_is_reported(proxy, use):
    lines = run_script(BESIDE_A_HOOK, proxy.url(), use)
    assert [line.partition(" has no hook")[0] for line in lines] == ["quiet", "psycopg2", "pg8000"]


def test_install_refuses_a_version_that_it_does_not_fit(monkeypatch):
    monkeypatch.setattr(psycopg, "__version__", "3.0.18")
    with pytest.raises(UnsupportedVersion, match=r"3\.1\.8 or later, and found psycopg 3\.0\.18"):
        psycopg_hook.install()
    monkeypatch.setattr(psycopg, "__version__", "4.0.0.dev1")
    monkeypatch.delattr(psycopg.Cursor.__base__, "_maybe_prepare_gen")
    with pytest.raises(UnsupportedVersion, match=r"cannot hook psycopg 4.*_maybe_prepare_gen"):
        psycopg_hook.install()


def test_the_oldest_versions_are_those_that_are_offered_and_tested():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for library, version in OLDEST.items():
        name = library.replace("_", "-")
        assert f"{name}>={version}" in project["optional-dependencies"][name]
        assert PINS[name] == version
