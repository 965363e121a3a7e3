"""The short path changes nothing but speed. A flight that comes in two reads never takes it."""

from collections import Counter
from random import Random

import pytest

from tests.session.model import EPOCH
from tests.session.rig import Rig
from tests.support.wire import SYNC, bind, describe_portal, execute, extended, parse, query

RULES = [{}, {"default": 0.2}, {"default": 0.2, "idle_in_transaction": 0.1}]
TAG = "/*timeout='200ms',route='r'*/ "
PREPARED = {
    "tagged": TAG + "SELECT * FROM work_$1_0",
    "untagged": "SELECT * FROM work_$1_0",
    "slow": TAG + "SELECT * FROM work_$1_300",
    "failing": TAG + "SELECT * FROM fail_$1_0",
    "writing": "INSERT INTO t SELECT work($1, 0)",
}
OTHERS = ["BEGIN", "BEGIN", "COMMIT", "COMMIT", "ROLLBACK", "SET statement_timeout=100"]
OTHERS += ["SET statement_timeout=0", "SHOW statement_timeout"]


def flight(random, now, id, in_block):
    if random.random() < 0.12:
        return query(random.choice(OTHERS))
    name = random.choices(list(PREPARED), [2, 20, 1, 1, 9] if in_block else [20, 5, 1, 1, 3])[0]
    sql = PREPARED[name].replace("$1", str(id))
    way = random.choices(range(5), [0.2 if in_block else 1, 1, 1, 1, 1])[0]
    if way == 0:
        deadline = EPOCH + now + random.choice([-1, 0.02, 0.25, 0.25, 5, 5])
        return query(f"/*deadline='{deadline:.3f}'*/ " + sql.removeprefix(TAG))
    if way == 1:
        return query(sql)
    if way == 2:
        return extended(PREPARED[name], str(id)) + SYNC
    return bind(str(id), statement=name) + describe_portal() * (way - 3) + execute() + SYNC


def play(seed, whole):
    random, rig = Random(seed), Rig(RULES[seed % len(RULES)])
    session, seen, taken = rig.session, [], Counter()
    for name, sql in PREPARED.items():
        rig.ask(parse(sql, name) + SYNC)
    for id in range(100, 250):
        data = flight(random, rig.now, id, rig.server.status != "I")
        for piece in [data] if whole else [data[:1], data[1:]]:
            rig.send(piece)
        run = session.runs[0] if session.runs else None
        short = run is not None and run.short
        if short:
            taken[chr(data[0]), run.budget is not None, run.in_block] += 1
        before = len(rig.replies) - (run is None)
        replies = rig.wait(30, lambda at=before: "Z" in [each.kind for each in rig.replies[at:]])
        # Only the general path remembers a timed statement that is over.
        taken["answered"] += short and run.budget is not None and session.last_timed is None
        replies += rig.wait(random.choices([0.0001, 0.03, 0.3], [30, 1, 1])[0])
        seen.append((data, replies, rig.now, session.idle_at, session.limits.applied))
    counts = {
        route: (each.outcomes, each.tagged, each.data.counts, each.budget_used.counts)
        for routes in session.context.tally.tenants.values()
        for route, each in routes.items()
    }
    work = [(each.id, each.limit, each.cancelled) for each in rig.server.history]
    return (seen, counts, work, rig.server.committed, rig.cancels, session.stops), +taken


def test_conversations_are_the_same_with_and_without_it():
    taken = Counter()
    for seed in range(24):
        (short, ways), (general, none) = play(seed, True), play(seed, False)
        assert not none
        for with_it, without in zip(short, general, strict=True):
            assert with_it == without, seed
        taken += ways
    both = (False, True)
    ways = {(kind, timed, in_block) for kind in "QB" for timed in both for in_block in both}
    assert set(taken) == ways | {"answered"}


@pytest.mark.parametrize("first", ["tagged", "failing"])
def test_our_kept_statement_is_closed_even_if_an_error_skips_the_close(first):
    rig = Rig()
    for name, sql in PREPARED.items():
        rig.ask(parse(sql, name) + SYNC)
    for _ in range(3):
        rig.ask(bind("1", statement="tagged") + execute() + SYNC)
    assert set(rig.server.statements) > set(PREPARED)
    write = extended(TAG + PREPARED["writing"], "2")
    rig.ask(bind("1", statement=first) + execute() + write + SYNC)
    rig.query("SHOW statement_timeout")
    assert "pgdeadline limits" not in rig.server.statements
