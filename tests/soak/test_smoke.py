from collections import Counter

import pytest

from tests.soak.soak import SETUPS, soak, untruths
from tests.soak.writer import ACKNOWLEDGED, FAILED, UNKNOWN, Transaction


@pytest.mark.parametrize("setup", SETUPS)
def test_a_short_soak_keeps_the_promises(setup):
    writes = 200 if setup == "slow-link" else 1000
    result = soak("system", writes, clients=6, seed=1, setup=setup)
    assert result.violations == []
    assert {told for _, told in result.writes} >= {ACKNOWLEDGED, FAILED}


@pytest.mark.parametrize(
    ("told", "rows"),
    [(ACKNOWLEDGED, []), (ACKNOWLEDGED, [1, 1, 2, 2]), (FAILED, [1, 2]), (UNKNOWN, [1])],
    ids=["lost", "twice", "failed-but-stored", "in-part"],
)
def test_the_audit_notices(told, rows):
    assert list(untruths([Transaction("block", [1, 2], told)], Counter(rows)))
