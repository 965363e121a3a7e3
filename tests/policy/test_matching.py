import asyncio
import random
from fnmatch import fnmatchcase

import pytest

from pgdeadline.net.connections import Connections, TooManyConnections
from pgdeadline.policy import globs
from pgdeadline.policy.policies import MAX_CACHED_RULES, Policies
from pgdeadline.policy.tenant import Tenant, TenantLimits


def best_of_all(tenants, user, database):
    def fits(name, patterns):
        return not patterns or any(fnmatchcase(name, each) for each in patterns)

    def rank(t):
        exact = (user in t.users) + (database in t.databases)
        return -bool(t.users) - bool(t.databases), -exact, t.name + ".toml"

    fitting = [t for t in tenants if fits(user, t.users) and fits(database, t.databases)]
    fitting = [t for t in fitting if t.users or t.databases]
    return min(fitting, key=rank).name if fitting else "default"


def test_the_index_agrees_with_trying_every_file():
    dice = random.Random(1)

    def word(parts):
        return "".join(dice.choices(parts, k=dice.randint(1, 4)))

    def patterns():
        parts = [*"aabb_*?", "[ab]", "[!a]"]
        return tuple(word(parts) for _ in range(dice.randint(0, 2)))

    for _ in range(200):
        tenants = [Tenant(f"t{n}", patterns(), patterns()) for n in range(12)]
        policies = Policies(tenants)
        for _ in range(20):
            login = word("ab_"), word("ab_")
            assert policies.for_login(*login).name == best_of_all(tenants, *login)


def test_connection_permits_follow_their_logins_to_a_new_tenant():
    async def play():
        connections = Connections()
        permits = [await connections.admit("al", "shop") for _ in range(120)]
        limited = Policies([Tenant("shop", ("al",), limits=TenantLimits(120))])
        recount = asyncio.create_task(connections.recount(limited))
        await asyncio.sleep(0)
        with pytest.raises(TooManyConnections):
            await connections.admit("al", "shop")
        await recount
        connections.release(permits[0])
        connections.release(permits[0])
        assert (await connections.admit("al", "shop")).tenant == "shop"
        with pytest.raises(TooManyConnections):
            await connections.admit("al", "shop")

    asyncio.run(play())


@pytest.mark.parametrize("bits_per_group", [12, 8192])
def test_routes_match_as_if_every_glob_were_tried(monkeypatch, bits_per_group):
    monkeypatch.setattr(globs, "_BITS_PER_GROUP", bits_per_group)
    monkeypatch.setattr(globs, "_PIECE_SIZES", (4, 2))
    dice = random.Random(2)
    parts = [*"aabé***?[]!", "aba", "[ab]", "[!a]", "[a-é]", "[]a]", "[a-]", "[b-a]", "[a-ba]"]
    for _ in range(300):
        routes = {"".join(dice.choices(parts, k=dice.randint(1, 5))): {} for _ in range(15)}
        tenant = Tenant(routes=routes)
        for _ in range(30):
            route = "".join(dice.choices([*"aaabbé[]!-\n字", "aba"], k=dice.randint(0, 6)))
            fitting = [glob for glob in routes if fnmatchcase(route, glob)]
            best = max(fitting, key=lambda glob: len(glob) - glob.count("*"), default=None)
            assert tenant.route_table(route) == (route if route in routes else best)


def test_a_flood_of_routes_evicts_no_rule_that_is_in_use_or_another_tenants():
    loud, quiet = Tenant("loud"), Tenant("quiet")
    policies = Policies([loud, quiet])
    theirs, in_use, unused = (policies.rule(*e) for e in ((quiet, "a"), (loud, "a"), (loud, "b")))
    for number in range(MAX_CACHED_RULES + 1):
        policies.rule(loud, str(number))
        if number % 1000 == 0:
            assert policies.rule(loud, "a") is in_use
    assert policies.rule(quiet, "a") is theirs
    assert policies.rule(loud, "b") is not unused
