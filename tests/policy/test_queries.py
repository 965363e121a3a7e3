"""`[queries."ID"]` can only tighten, and what it shares with a route."""

import pytest

from pgdeadline.policy.policies import Policies
from pgdeadline.policy.reading import BadPolicies, read_tenant
from pgdeadline.policy.rule import Mode, Priority

ID = "3f9a1c07b2e4"
QUERY = f'[queries."{ID}"]\n'


def rule(text, route="", query=ID):
    tenant = read_tenant("shop", text.encode(), "shop.toml")
    return Policies([tenant]).rule(tenant, route, None, query)


def test_it_tightens_each_route_only_where_that_is_looser():
    text = f'[budget]\ndefault = "1s"\n[routes.slow]\ndefault = "1min"\n{QUERY}default = "5s"'
    assert [rule(text, route).default for route in ("", "slow")] == [1, 5]
    assert rule(text, "slow", "0" * 12).default == 60


def test_it_lifts_no_denial_lock_budget_or_low_priority():
    route = '[routes.a]\ndeny = true\nlock = "25%"\npriority = "low"\n'
    found = rule(f'{route}{QUERY}deny = false\nlock = "1h"\npriority = "normal"', "a")
    assert (found.deny, found.lock_share, found.priority) == ("", 0.25, Priority.LOW)


def test_it_sets_limits_in_the_server_no_less_often():
    route = '[routes.a]\nset_local = "always"\n[routes.b]\nset_local = false\n'
    text = f"{route}{QUERY}set_local = true"
    assert [rule(text, each).set_local for each in ("a", "b", "")] == ["always", True, True]
    with pytest.raises(BadPolicies, match="a query can only tighten"):
        rule(f"{QUERY}set_local = false")


def test_it_is_read_as_people_type_it():
    text = f'\ufeffmode = "observe"\r\n[Queries." {ID.upper()} "]\r\n'
    text += 'Deny = "On"\r\nMODE = "Enforce"\r\n'
    assert (rule(text).deny, rule(text).mode) == ("", Mode.ENFORCE)


def test_the_narrowest_slot_comes_first():
    text = f"[limits]\nconcurrency = 9\n[routes.a]\nconcurrency = 3\n{QUERY}concurrency = 1"
    assert [slots.concurrency for slots in rule(text, "a").slots] == [1, 3, 9]
    assert rule(f"[limits]\nqueue = 0\n{QUERY}concurrency = 1").slots[0].queue == 0


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (f'[budget]\nmax = "1s"\n{QUERY}max = "2s"', "can only tighten"),
        (f'[budget]\ndefault = "1s"\n{QUERY}default = "off"', "can only tighten"),
        (f'{QUERY}mode = "observe"', "can only tighten"),
        (f'{QUERY}priority = "high"', "can only tighten"),
        ('[queries."SELECT 1"]\ndeny = true', "12 hex digits"),
        (f'{QUERY}deny = true\n[queries."{ID.upper()}"]\ndeny = false', "set twice"),
        ("[queries]\ndeny = true", "keys go under a fingerprint"),
        (f"{QUERY}deny = 3", "a reason"),
        (f'{QUERY}priority = "urgent"', '"high", "normal" or "low"'),
        ("[budget]\ndeny = true", 'under [queries."ID"]'),
    ],
)
def test_a_mistake_is_named(text, words):
    with pytest.raises(BadPolicies) as bad:
        rule(text)
    assert words in str(bad.value)
