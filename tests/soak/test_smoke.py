from collections import Counter

import pytest

from tests.soak.soak import soak, untruths
from tests.soak.writer import ACKNOWLEDGED, FAILED, UNKNOWN, Transaction


def test_a_short_soak_keeps_the_promises():
    result = soak("system", writes=1000, clients=6, seed=1)
    assert result.violations == []
    assert {told for _, told in result.writes} >= {ACKNOWLEDGED, FAILED}


@pytest.mark.parametrize(
    ("told", "rows"),
    [(ACKNOWLEDGED, []), (ACKNOWLEDGED, [1, 1, 2, 2]), (FAILED, [1, 2]), (UNKNOWN, [1])],
    ids=["lost", "twice", "failed-but-stored", "in-part"],
)
def test_the_audit_notices(told, rows):
    assert list(untruths([Transaction("block", [1, 2], told)], Counter(rows)))
