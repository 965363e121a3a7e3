"""The pgx recipe, as printed, with a real pgx 5."""

from pgdeadline.cli.scratch.system import clean_env
from tests.compat.runtimes import report
from tests.recipes.install import PROGRAMS, go
from tests.support.manual import filled_in
from tests.support.wait import wait_until

TABLES = "CREATE TABLE orders (); CREATE VIEW items AS SELECT 'a' AS name FROM pg_sleep(5)"


def test_the_recipe_stops_work_and_keeps_the_connection_the_cache_and_hints(
    postgres, start_proxy, database, tmp_path
):
    postgres.sql(TABLES, database=database)
    go("build", "-o", tmp_path / "recipe", filled_in(PROGRAMS / "recipe.go", "go", tmp_path))
    env = clean_env() | {"DATABASE_URL": start_proxy(postgres).url(database=database)}
    assert report({"args": [tmp_path / "recipe"], "env": env}) == {
        "cached": 1,
        "cached deadlines": 0,
        "slow": "57014",
        "too late": "57014",
        "batch": "57014",
        "hinted": "/*+ SeqScan(orders) */ SELECT current_query()",
        "constant tag": ["57014", "57014"],
        "orders": 50,
        "same backend": True,
        "no pool": "57014",
        "no tag": ["expired", True],
    }
    wait_until(lambda: not postgres.running("'no tag'"), timeout=5)
