"""Most faults are the same on every version of Postgres, so they run on one."""

import itertools

import pytest

from tests.support import wire
from tests.support.postgres import VERSIONS, Postgres
from tests.support.proxy import Proxy

_tables = itertools.count(1)


@pytest.fixture(scope="session")
def server(shared_postgres):
    return shared_postgres(VERSIONS[0])


@pytest.fixture(scope="session")
def front(server):
    """A proxy in front of `server`. It is slow to give up, as the machine may be busy."""
    with Proxy(server, "--give-up-after", "5s") as proxy:
        yield proxy


@pytest.fixture(scope="session")
def own_server():
    """For tests that restart it. Its synchronous standby never comes."""
    with Postgres(VERSIONS[0], {"synchronous_commit": "local"}) as postgres:
        postgres.sql("ALTER SYSTEM SET synchronous_standby_names = 'absent'")
        postgres.stop()
        postgres.start()
        yield postgres


@pytest.fixture
def log_in(servers):
    def connect(endpoint, **parameters):
        password = endpoint.postgres.password
        client = wire.connect(endpoint.host, endpoint.port, "postgres", password, **parameters)
        return servers.enter_context(client)

    return connect


@pytest.fixture
def table(server):
    name = f"faults_{next(_tables)}"
    server.sql(f"CREATE TABLE {name} (n int)")
    yield name
    server.sql(f"DROP TABLE {name}")
