import pytest

from tests.support.postgres import Standby


@pytest.fixture(scope="module")
def postgres(shared_postgres):
    """One version is enough: these tests are about the drivers."""
    return shared_postgres("system")


@pytest.fixture(scope="module")
def standby(postgres):
    with Standby(postgres) as standby:
        yield standby
