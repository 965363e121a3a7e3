import pytest


@pytest.fixture(scope="session")
def scratch(postgres):
    """The name of a database for drivers that keep to temporary tables."""
    name = postgres.create_database()
    yield name
    postgres.drop_database(name)
