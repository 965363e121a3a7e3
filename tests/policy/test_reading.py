from math import inf

import pytest

from pgdeadline.policy.reading import BadPolicies, read_tenant
from pgdeadline.policy.rule import Mode
from pgdeadline.policy.tenant import LockRetry, TenantLimits, rule_for

FULL = """\
mode = "observe"
tenant_tags = ["customer-*"]
[match]
user = "shop_*"
database = ["shop", "shop_eu"]
[budget]
default = "2s"
max = "10s"
margin = "50ms"
floor = "5ms"
lock = "25%"
transaction = "15s"
idle_in_transaction = "5s"
set_local = false
tag_application_name = true
[routes."autocomplete"]
mode = "enforce"
max = "200ms"
lock = "50ms"
[limits]
connections = 200
idle_session = "10min"
max_lifetime = "off"
"""
SHOUTED = FULL.replace("[budget]", "[Budget]").replace('max = "10s"', 'MAX = " 10 S "')


def read(text):
    return read_tenant("shop", text if isinstance(text, bytes) else text.encode(), "shop.toml")


def problems(text):
    with pytest.raises(BadPolicies) as caught:
        read(text)
    return [str(problem) for problem in caught.value.problems]


@pytest.mark.parametrize(
    "text",
    [FULL, "\ufeff" + FULL.replace("\n", "\r\n"), FULL.replace("\n", "\r"), SHOUTED],
    ids=["clean", "windows", "cr", "case"],
)
def test_every_key(text):
    tenant = read(text)
    assert (tenant.users, tenant.databases) == (("shop_*",), ("shop", "shop_eu"))
    assert (tenant.tenant_tags, tenant.limits) == (
        ("customer-*",),
        TenantLimits(200, idle_session=600),
    )
    rule = rule_for(tenant, "", None)
    assert (rule.mode, rule.default, rule.max) == (Mode.OBSERVE, 2, 10)
    assert (rule.margin, rule.floor, rule.lock, rule.lock_share) == (0.05, 0.005, inf, 0.25)
    assert (rule.transaction, rule.idle_in_transaction) == (15, 5)
    assert (rule.set_local, rule.tag_application_name) == (False, True)
    rule = rule_for(tenant, "autocomplete", None)
    assert (rule.mode, rule.max, rule.lock, rule.lock_share) == (Mode.ENFORCE, 0.2, 0.05, inf)


def test_the_keys_of_slots_and_lock_retry():
    tenant = read('[limits]\nconcurrency = 8\nqueue = 0\nqueue_timeout = "3s"\n[lock_retry]')
    assert tenant.limits == TenantLimits(concurrency=8, queue=0, queue_timeout=3)
    assert (tenant.lock_retry, read("[limits]").lock_retry) == (LockRetry(5, 0.2), None)
    assert read('[lock_retry]\nattempts = 2\nbackoff = "1s"').lock_retry == LockRetry(2, 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('budget.defualt = "1s"', "[budget] defualt: unknown key: did you mean default?"),
        ("limits.queue = 5", "nothing queues without concurrency"),
        ('budget.lock_timeout = "1s"', "did you mean lock?"),
        ("[budgets]", "did you mean budget?"),
        ('max = "1s"', "move it under [budget]"),
        ('budget.mode = "off"', "move it to the top"),
        ("budget.max = 5000", "[budget] max: '5000' is a bare number"),
        ('budget.max = "0s"', 'write "off"'),
        ('budget.margin = "-1s"', "negative"),
        ('budget.max = ["1s"]', "takes one value"),
        ('budget = {max = "1s", MAX = "2s"}', "set twice"),
        ('budget = {default = "2s", max = "1s"}', "default (2s) is above max (1s)"),
        ('budget = {default = "2s", lock = "2s"}', "not below the budget"),
        ('budget.lock = "100%"', "below the budget"),
        ('budget = {default = "2s", floor = "3s"}', "floor (3s) is above default (2s)"),
        ('budget = {max = "2s", transaction = "1s"}', "max (2s) is above transaction (1s)"),
        ('budget.max = "1s"\nroutes.a.max = "off"', '[routes."a"] max: off loosens'),
        ('budget.transaction = "1s"\nroutes.a.transaction = "2s"', "2s loosens"),
        ('budget.max = "1s"\nroutes.a.default = "2s"', "is above max"),
        ('budget.floor = "1s"\nroutes.a.max = "5ms"', "floor (1s) is above max (5ms)"),
        ('routes.a.mode = "observe"', 'loosens the tenant\'s "enforce"'),
        ("[routes.shop.list]", '[routes."shop.list"]'),
        ('routes.max = "1s"', '[routes."NAME"]'),
        ("[[budget]]", "single [brackets]"),
        ("match.user = []", "fits no login"),
        ('match.user = "a, b"', "write a list"),
        (f'match.user = "{"x" * 64}"', "63 bytes"),
        ("limits.connections = 0", "above 0"),
        ("limits.connections = true", "whole number"),
        ('mode = "on"', '"observe"'),
        ("max = 1s", "line 1"),
        ('mode =\xa0"off"', "the line reads 'mode =\\xa0"),
        ('\nmode\xa0= "off"', "line 2 has U+00A0 (no-break space)"),
        ("mode = “off”", "line 1 has U+201C (left double quotation mark)"),
        ('mode = "off”', "line 1 has U+201D"),
        ('#\n\ufeffmode = "off"', "line 2 has U+FEFF"),
        ('[budget]\nm\u0430x = "1s"', "line 2 has U+0430 (cyrillic small letter a)"),
        ('# \u200b\n[budget]\n"max\u200b" = "1s"', "line 3 has U+200B"),
        ('[budget]\nmax = "1\u0455"', "line 2 has U+0455"),
        ('```toml\nmode = "off"\n```', "line 1 is a Markdown code fence"),
        ("mode = off # a — b", "Invalid value"),
        (b'\nmode\xa0= "off"', "line 2 has the byte 0xA0"),
        pytest.param("a = " + "[" * 5000, "not valid TOML", id="deep"),
        pytest.param("#" * 300_000, "larger than", id="big"),
        pytest.param("mode = 'off'".encode("utf-16"), "not UTF-8", id="utf-16"),
    ],
)
def test_a_problem_names_file_key_and_fix(text, expected):
    [problem] = problems(text)
    assert problem.startswith("shop.toml: ") and expected in problem


def test_all_problems_come_at_once():
    assert len(problems('mode = 1\nbudget = {max = 1, x = 2}\nlimits.connections = "a"')) == 4
