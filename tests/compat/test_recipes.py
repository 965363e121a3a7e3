"""The JDBC recipe of docs/recipes.md, as printed. Those for Rails and pgx are in tests/recipes."""

from tests.compat.runtimes import PROGRAMS, java, jdbc_url, report
from tests.support.manual import filled_in


def test_the_jdbc_recipe_stops_work_and_keeps_the_statement_cache(proxy, scratch, tmp_path):
    program = filled_in(PROGRAMS / "Recipe.java", "java", tmp_path)
    seen = report(java(program, PROXY_URL=jdbc_url(proxy, scratch)))
    assert seen == {"fast": "[ok]", "cached": 1, "deadlines": 0, "slow": ["57014", "57014"]}
