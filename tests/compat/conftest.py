import pytest

from tests.support.postgres import VERSIONS


def pytest_collection_modifyitems(items):
    """The oldest Node packages run against one version of Postgres, which saves time."""

    def is_spare(item):
        params = item.callspec.params if hasattr(item, "callspec") else {}
        return params.get("versions") == "oldest" and params["postgres"] != VERSIONS[0]

    items[:] = [item for item in items if not is_spare(item)]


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
