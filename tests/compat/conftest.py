import pytest


@pytest.fixture(scope="module", params=["newest", "oldest"])
def versions(request):
    """The variables that name a Node program's pg and Express."""
    suffix = "-oldest" if request.param == "oldest" else ""
    return {"PG": f"pg{suffix}", "EXPRESS": f"express{suffix}"}


@pytest.fixture(scope="session")
def scratch(postgres):
    """The name of a database for drivers that keep to temporary tables."""
    name = postgres.create_database()
    yield name
    postgres.drop_database(name)
