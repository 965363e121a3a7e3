"""A route may be named as the app has it, or as the helpers spell it for the proxy."""

import glob
import json
import random

import pytest

from pgdeadline.alphabet import safe
from pgdeadline.app import deadline_after, tag
from pgdeadline.policy.bans import Selector
from pgdeadline.policy.reading import BadPolicies, read_tenant, warnings_for
from pgdeadline.policy.tenant import Tenant, rule_for
from pgdeadline.sql.reader import dialect, read_in_full

PATTERNS = [
    "/slow/<int:ms>/",  # Django
    r"/years/(?P<year>[0-9]{4})/(?P<slug>[\w-]+)\.html",
    "/admin/(?P<url>.*)",
    "/städte/<str:name>/",
    "/users/<string(length=2):code>/@<name>",  # Flask
    "/<any(a, 'b'):page>",
    "/files/{name:path}",  # FastAPI
    "/v1/{book}:publish",
    "/shops/:shop/orders/:id",  # Express
    "/users/:id?",
    "/files/*path",
    "/book{.:format}",
    r"/^\/commits\/(\w+)$/",
    "/a,/b--c",
    "/long" + "/<int:part>" * 30,
]


def arriving(route):
    """The route that the proxy reads in what the helper writes."""
    with deadline_after(1, route=route):
        return read_in_full(tag("SELECT 1").encode(), dialect("UTF8", True)).tags.route


def load(*keys):
    data = "".join(f'[routes.{key}]\nmax = "1s"\n' for key in keys).encode()
    tenant = read_tenant("shop", data, "shop.toml")
    return tenant, [str(each) for each in warnings_for(tenant, data, "shop.toml")]


def table_for(route, *keys):
    return Tenant(routes={key: {} for key in keys}).route_table(arriving(route))


@pytest.mark.parametrize("pattern", PATTERNS)
def test_either_spelling_names_the_route(pattern):
    route = arriving(pattern)
    assert route != pattern
    as_logged = repr(pattern)  # with its quotes, whichever they are
    for key in (json.dumps(pattern), as_logged, json.dumps(route)):
        tenant, warnings = load('"*"', '"/*"', key)
        rule = rule_for(tenant, route, None)
        assert tenant.route_table(route) == list(tenant.routes)[-1]
        assert (rule.max, rule.named_route, warnings) == (1, True, [])
    for name in (pattern, as_logged[1:-1], route):
        assert Selector(route=name).fits("", route, ("", ""), "")
        assert not Selector(route=name).fits("", route + "x", ("", ""), "")


@pytest.mark.parametrize("pattern", PATTERNS[:-1])
def test_either_spelling_starts_a_glob(pattern):
    for key in (f"{pattern}/*", f"{glob.escape(pattern)}/*", f"{glob.escape(safe(pattern))}/*"):
        assert table_for(f"{pattern}/more", "*", key) == key
        assert table_for("/other/more", "*", key) == "*"


def test_wildcards_work_beside_the_apps_spelling():
    assert table_for("/v2/:id", "/v[12]/:i?") and table_for("/a/<int:pk>/", "*<int:*")
    assert not table_for("/v3/:id", "/v[12]/:i?")
    assert table_for("/a/:id/b", "/a/*", "/a/:id/*", "/a/=*") == "/a/:id/*"


def test_what_matched_as_written_still_does():
    tenant = Tenant(routes={"/a/:id": {}, "/a/=id": {}, "/b/:id/*": {}, "/b/=id/*": {}})
    for key in tenant.routes:
        assert tenant.route_table(key.replace("*", "x")) == key
    assert not table_for("/[ab]/x", "/[ab]/*") and not table_for("/é", "/?")
    assert Tenant(routes={"/a/=id": {}}).route_table("/a/:id") is None


def test_the_proxy_spells_as_the_helper_does():
    dice = random.Random(3)
    for _ in range(300):
        name = "/" + "".join(dice.choices("ab/:=~-*?[]\\'%+é😀\n", k=dice.choice([3, 60, 250])))
        assert arriving(name) == safe(name)
        assert table_for(name, "*", name) == name


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (['"/a/:id"', '"/a/=id"'], "'/a/=id' names the same route"),
        (['"/a/[0-9]+"', '"/a/[[]0-9]~2B"'], "names the same route"),  # as advise writes it
        (['"slow/<int:ms>/"'], "starts a route with /"),
        (["'^slow/$'"], "drops ^ and $"),
    ],
)
def test_a_route_that_may_miss_gets_a_warning(keys, cause):
    [warning] = load(*keys)[1]
    assert cause in warning


@pytest.mark.parametrize(
    ("key", "fix"), [(r'"/a/(\d+)"', "'single quotes'"), ("/a/:id", '[routes."NAME"]')]
)
def test_a_pattern_that_is_not_toml_gets_its_fix(key, fix):
    with pytest.raises(BadPolicies) as caught:
        load(key)
    assert fix in str(caught.value)
