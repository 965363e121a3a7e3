import pytest

from pgdeadline.sql.calls import is_plain_select


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT abalance FROM accounts WHERE aid = 1 /*timeout='1s'*/",
        "/*route='a'*/ select count(*) from t where (a = 1 and b in (1, 2))",
    ],
)
def test_a_select_without_calls_is_plain(sql):
    assert is_plain_select(sql.encode())


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT tighten()",
        "SELECT mine.count(1)",
        'SELECT "count"(1)',
        "SELECT tighten /* and */ (1)",
        "SELECT tighten -- and\n(1)",
        "SELECT 1+tighten\n(1)",
        "UPDATE t SET a = 1",
        "WITH x AS (DELETE FROM t) SELECT 1",
    ],
)
def test_anything_that_can_run_code_is_not(sql):
    assert not is_plain_select(sql.encode())
