"""The JDBC recipe of docs/recipes.md, in programs/Recipe.java."""

from tests.compat.runtimes import PROGRAMS, java, jdbc_url, report


def test_the_jdbc_recipe_stops_work_and_keeps_the_statement_cache(proxy, scratch):
    seen = report(java(PROGRAMS / "Recipe.java", PROXY_URL=jdbc_url(proxy, scratch)))
    assert seen == {"fast": "[ok]", "cached": 1, "deadlines": 0, "slow": ["57014", "57014"]}
