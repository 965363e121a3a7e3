"""The examples of docs/tags.md, as printed."""

import re
from pathlib import Path

import psycopg
import pytest

from tests.e2e.helpers import milliseconds

PAGE = (Path(__file__).parents[2] / "docs/tags.md").read_text()
FIRST, SPELLINGS = re.findall(r"(?s)```sql\n(.*?)```", PAGE)
pytestmark = pytest.mark.parametrize("postgres", ["system"], indirect=True)


def test_the_first_example_is_stopped(proxy):
    with proxy.connect() as connection, pytest.raises(psycopg.errors.QueryCanceled):
        connection.execute(FIRST)


def test_the_spellings_mean_the_same(proxy, wait_until):
    comments = SPELLINGS.splitlines()
    with proxy.connect() as connection:
        for comment in comments:
            [limit] = connection.execute(
                f"{comment} SELECT in_force('statement_timeout')"
            ).fetchone()
            assert 1000 < milliseconds(limit) <= 1600
    wait_until(
        lambda: (
            proxy.metrics().total("pgdeadline_statements_total", route="orders/show")
            == len(comments)
        )
    )
