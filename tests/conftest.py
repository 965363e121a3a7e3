"""Real servers for tests. Whatever uses `postgres` runs on the system's Postgres and on 18,
or on the versions in TEST_POSTGRES, such as "14 17".

Shared by all tests of a process, so leave them as you found them:
    postgres   .sql(query, parameters, database=) and .value(...) as the superuser,
               .running(text) -> PIDs, .log(), .major, .password, .program("psql"), .ca_file,
               .socket_dir, .socket_url(), .create_database()
    proxy      `pgdeadline serve` in front of it: .pid, .log(), .metrics().total(name, **labels).
               A traceback in its log fails the test.
For one test:
    database                                       the name of an empty database
    start_postgres(settings={}, hba="", files={})  another cluster, also with .stop() and .start()
    start_proxy(upstream, *flags, env={})          upstream is a URL, a Postgres or a PgBouncer
    pgbouncer(mode="session", pool_size=20, upstream=postgres, **settings)
    start_standby(primary=postgres, settings={})   a streaming copy: .catch_up(), .promote()
    pgpool(standby=a new one, **settings)          reads go to .standby, the rest to .postgres
    wait_until(condition, timeout=20)              also in tests.support.wait

Every server has .host, .port, .url(user, database, **parameters), .connect(user, database) for
psycopg 3 in autocommit, .env(user, database) and .run("psql", *arguments, database=).

The roles are `postgres` (the default: superuser, SCRAM) and `scram_user`, `md5_user`,
`password_user` and `trust_user`, who may create databases and tables. All have `postgres.password`.
"""

import functools
import os
from contextlib import ExitStack

import pytest
from hypothesis.internal.conjecture import providers

from pgdeadline.cli.scratch.system import clean_env
from tests.support import wait
from tests.support.pgbouncer import PgBouncer
from tests.support.pgpool import Pgpool
from tests.support.postgres import VERSIONS, Postgres, Standby
from tests.support.proxy import Proxy


def pytest_configure():
    # Hypothesis also draws literals from the modules loaded so far, which would undo the seeds.
    providers._get_local_constants = providers.Constants
    # Drivers read PGHOST, PGSSLMODE and the like, which describe the developer's own database.
    for name in os.environ.keys() - clean_env().keys():
        del os.environ[name]


@pytest.fixture(scope="session")
def shared_postgres():
    """Version -> its server, kept up however often pytest switches between versions."""
    with ExitStack() as stack:
        start = functools.cache(lambda version: stack.enter_context(Postgres(version)))
        # A test that is content with the system's follows TEST_POSTGRES too.
        yield lambda version: start(VERSIONS[0] if version == "system" else version)


@pytest.fixture(scope="session", params=VERSIONS, ids="pg-{}".format)
def postgres(request, shared_postgres):
    return shared_postgres(request.param)


@pytest.fixture(scope="session")
def proxy(postgres, tmp_path_factory):
    """Under the default, what it adds to a statement would depend on the tests that ran before."""
    folder = tmp_path_factory.mktemp("always")
    (folder / "default.toml").write_text('[budget]\nset_local = "always"\n')
    with Proxy(postgres, "--policies", folder) as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def _blame_tracebacks_on_their_test(request):
    proxy = request.getfixturevalue("proxy") if "proxy" in request.fixturenames else None
    yield
    if isinstance(proxy, Proxy):
        proxy.check_log()


@pytest.fixture
def database(postgres):
    name = postgres.create_database()
    yield name
    postgres.drop_database(name)


@pytest.fixture
def servers():
    """What a test started, stopped in reverse order."""
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_postgres(postgres, servers):
    def start(settings=None, hba="", files=None):
        return servers.enter_context(Postgres(postgres.version, settings, hba, files))

    return start


@pytest.fixture
def start_proxy(request, servers):
    """Needs no Postgres, so that a test with a fake upstream runs once."""

    def start(upstream, *flags, env=None):
        postgres = None
        if "postgres" in request.fixturenames:
            postgres = request.getfixturevalue("postgres")
        return servers.enter_context(Proxy(upstream, *flags, env=env, postgres=postgres))

    return start


@pytest.fixture
def pgbouncer(postgres, servers):
    def start(mode="session", pool_size=20, upstream=postgres, **settings):
        return servers.enter_context(PgBouncer(upstream, mode, pool_size, **settings))

    return start


@pytest.fixture
def start_standby(postgres, servers):
    def start(primary=postgres, settings=None):
        return servers.enter_context(Standby(primary, settings))

    return start


@pytest.fixture
def pgpool(start_standby, servers):
    def start(standby=None, **settings):
        return servers.enter_context(Pgpool(standby or start_standby(), **settings))

    return start


@pytest.fixture(scope="session")
def wait_until():
    return wait.wait_until
