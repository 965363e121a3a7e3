"""What each key of a policy does on the wire."""

import time

import pytest

from tests.e2e.differential import assert_same
from tests.e2e.helpers import (
    LIMITS,
    SLEEP,
    assert_timed_out,
    deadline_in,
    milliseconds,
    takes,
    timeout,
)
from tests.e2e.tenants import proxy_with_tenants, rehearse
from tests.e2e.test_same_random import flights, play
from tests.support import wire

LONGEST_NAME = "n" * 60  # 63 bytes with `as_`
TENANTS = {
    "shop": """
        tenant_tags = ["customer-*"]
        [budget]
        default = "20s"
        max = "50s"
        [routes.report]
        default = "40s"
        [routes."orders#*"]
        max = "10s"
    """,
    "hasty": '[budget]\ndefault = "50ms"',
    "capped": 'tenant_tags = ["customer-*"]\n[budget]\nmax = "50ms"\n[routes.r]\nfloor = "2ms"',
    "cautious": '[budget]\nmargin = "30s"\nfloor = "5s"',
    "share": '[budget]\ndefault = "20s"\nlock = "25%"',
    "lock": '[budget]\nlock = "50ms"',
    "patient": '[budget]\ndefault = "20s"\nlock = "off"',
    "brief": 'tenant_tags = ["customer-*"]\n[budget]\ntransaction = "400ms"',
    "busy": '[budget]\nidle_in_transaction = "200ms"',
    "pinned": '[budget]\ndefault = "20s"\nset_local = false',
    "named": "[budget]\ntag_application_name = true",
    "idle": '[limits]\nidle_session = "300ms"',
    "mortal": '[limits]\nmax_lifetime = "400ms"',
    "all": """
        [budget]
        default = "5min"
        max = "8min"
        transaction = "20min"
        idle_in_transaction = "10min"
        tag_application_name = true
    """,
    LONGEST_NAME: "",
}
UNMATCHED = {
    "default": "",
    "by_database": '[match]\ndatabase = "postgres"',
    "customer-big": '[budget]\ndefault = "45s"\nmax = "1h"\ntransaction = "2h"',
    "customer-small": '[budget]\nmax = "5s"',
}


@pytest.fixture(scope="module")
def proxy(postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policies")
    with proxy_with_tenants(postgres, postgres, folder, TENANTS, UNMATCHED) as proxy:
        yield proxy


@pytest.fixture
def tenant(proxied):
    return lambda name, **login: proxied(user=f"as_{name}", **login)


def limits(client, tag="", send=wire.Client.query):
    """The server's statement and lock timeouts, to the nearest second."""
    return tuple(round(milliseconds(each) / 1000) for each in send(client, tag + LIMITS).rows[0])


def budget(client, tag=""):
    return limits(client, tag)[0]


def whose(client):
    return client.query(timeout("0ms") + "SELECT 1").error["D"].split('"')[1]


def test_the_login_is_read_as_postgres_reads_it(proxy, postgres, shop, proxied):
    def log_in(*pairs):
        body = b"".join(each.encode() + b"\0" for each in pairs)
        with wire.Client(proxy.host, proxy.port) as client:
            client.send(wire.message("", wire.V3_0.to_bytes(4) + body + b"\0"))
            return whose(client.authenticate("", postgres.password))

    assert whose(proxied()) == "default"
    assert whose(proxied(user=f"as_{LONGEST_NAME}_and_more")) == LONGEST_NAME
    assert log_in("user", "as_lock", "user", "as_shop", "database", shop.name) == "shop"
    assert log_in("user", "postgres") == "by_database"
    assert log_in("database", shop.name, "user", "postgres", "database", "") == "by_database"


def test_the_default_stops_a_statement_without_tags(tenant, send):
    client = tenant("hasty")
    with takes(0.05):
        replies = send(client, SLEEP)
    assert_timed_out(replies)
    assert "50ms from the policy's default" in replies.error["D"]
    assert 'tenant "hasty"' in replies.error["D"]


def test_a_tag_replaces_the_default_up_to_max(tenant, send):
    client = tenant("shop")
    assert limits(client, "", send) == (20, 0)
    assert limits(client, timeout("30s"), send) == (30, 0)
    assert limits(client, timeout("1h"), send) == (50, 0)
    assert limits(client, deadline_in(3600), send) == (50, 0)


SLOW_DDL = "ALTER TABLE items ADD CHECK (id > 1 OR pg_sleep({})::text = '')"


def test_the_default_exempts_ddl_and_max_does_not(tenant, send):
    exempt, capped = tenant("hasty"), tenant("capped")
    exempt.run("BEGIN")
    assert send(exempt, SLOW_DDL.format(0.1)).commands == ["ALTER TABLE"]
    exempt.run("ROLLBACK")
    assert_timed_out(send(capped, SLOW_DDL.format(30)))


def test_the_default_exempts_pg_dump(proxy, shop, direct):
    holder = direct()
    holder.run("BEGIN; LOCK items")
    holder.send(wire.query("SELECT pg_sleep(0.8); COMMIT"))
    dump = proxy.run("pg_dump", "--username=as_hasty", "--table=items", database=shop.name)
    assert "3\tthree" in dump.stdout


@pytest.mark.parametrize(
    "login", [{"options": "-c statement_timeout=0"}, {"statement_timeout": "0"}]
)
def test_a_startup_option_of_zero_leaves_only_max(tenant, login):
    client = tenant("shop", **login)
    assert budget(client) == 50
    client.run("SET statement_timeout = '1h'")
    assert budget(client) == 20
    client.run("RESET statement_timeout")
    assert budget(client) == 50


ZERO = "SET statement_timeout = 0"


@pytest.mark.parametrize(
    ("statements", "expected"),
    [
        ([ZERO], 50),
        ([ZERO, "RESET statement_timeout"], 20),
        ([ZERO, "RESET ALL"], 20),
        ([ZERO, "DISCARD ALL"], 20),
        (["BEGIN", ZERO, "COMMIT"], 50),
        (["BEGIN", ZERO, "ROLLBACK"], 20),
        (["BEGIN", ZERO, "ROLLBACK AND CHAIN"], 20),
        (["BEGIN", ZERO, "SELECT nope", "COMMIT"], 20),
        ([f"BEGIN; {ZERO}; ROLLBACK"], 20),
        (["BEGIN", f"ROLLBACK; {ZERO}"], 50),
        (["BEGIN", "SET LOCAL statement_timeout = 0"], 50),
        (["BEGIN", "SET LOCAL statement_timeout = 0", "COMMIT"], 20),
    ],
)
def test_the_default_exempts_a_session_while_its_own_timeout_is_zero(tenant, statements, expected):
    client = tenant("shop")
    flight = b"".join(map(wire.query, [*statements, LIMITS]))
    last = client.ask(flight, count=len(statements) + 1).of("D")[-1]
    assert round(milliseconds(last.values[0]) / 1000) == expected


def test_margin_comes_off_a_deadline_and_floor_refuses(tenant, shop, send):
    client = tenant("cautious")
    assert budget(client, deadline_in(50)) in (19, 20)
    assert budget(client, timeout("10s")) == 10
    for tag in (deadline_in(34), timeout("4s")):
        replies = send(client, tag + "INSERT INTO items VALUES (4, 'four')")
        assert_timed_out(replies)
        assert "below the floor" in replies.error["D"]
    assert shop.added() == []


def test_lock_is_a_share_a_duration_or_off(tenant, direct, send):
    assert limits(tenant("share"), "", send) == (20, 5)
    assert limits(tenant("share"), "/*lock_timeout='7s'*/", send) == (20, 7)
    assert limits(tenant("patient"), "", send) == (20, 0)
    direct().run("BEGIN; LOCK items")
    replies = send(tenant("lock"), "SELECT run('TABLE items')")
    assert (replies.sqlstates, replies.status) == (["55P03"], "I")
    assert "the policy's lock" in replies.error["D"]


@pytest.mark.parametrize("tag", ["", "/*timeout='1h',tenant='customer-big'*/"])
def test_transaction_bounds_the_whole_block(tenant, tag):
    client = tenant("brief")
    with takes(0.4):
        client.run(tag + "BEGIN")
        replies = client.query(tag + SLEEP)
    assert_timed_out(replies, "E")
    assert "the policy's transaction" in replies.error["D"]


@pytest.mark.parametrize("name", ["brief", "busy"])
def test_an_idle_transaction_is_rolled_back(tenant, shop, name):
    client = tenant(name)
    client.run("BEGIN; SET LOCAL idle_in_transaction_session_timeout = '1h'")
    client.run("INSERT INTO items VALUES (4, 'four')")
    shop.wait_for(client.pid, "state = 'idle'")
    assert_timed_out(client.query("COMMIT"))
    assert (shop.added(), client.value("SELECT 1")) == ([], "1")


def test_without_set_local_the_proxy_alone_keeps_time(tenant, send):
    client = tenant("pinned")
    assert limits(client, "", send) == (0, 0)
    assert_timed_out(send(client, timeout("50ms") + SLEEP))


def test_application_name_shows_the_route_to_the_server_alone(tenant, shop, send):
    client = tenant("named", application_name="app")
    name = f"SELECT application_name FROM pg_stat_get_activity({client.pid})"
    steps = [
        ("BEGIN", "app"),
        ("/*route='cart',request_id='r%271'*/ SELECT 1", "cart r_1"),
        ("SAVEPOINT s", "cart r_1"),
        ("/*route='pay'*/ SELECT 1", "pay r_1"),
        ("ROLLBACK TO s", "cart r_1"),
        ("SELECT 1", "pay r_1"),
        ("COMMIT", "app"),
        ("/*route='cart'*/ SELECT 1", "app"),
    ]
    for sql, shown in steps:
        replies = send(client, sql)
        assert (replies.errors, replies.of("S"), shop.observer.value(name)) == ([], [], shown), sql
    assert send(client, "SET application_name = 'own'").of("S")[0].body.endswith(b"own\0")


def test_routes_come_from_a_tag_an_action_or_application_name(tenant):
    client = tenant("shop")
    assert budget(client, "/*route='report'*/") == 40
    assert budget(client, "/*controller='orders',action='show'*/") == 10
    assert budget(client, "/*controller='orders',action='show',route='report'*/") == 40
    assert budget(client, "/*route='unknown'*/") == 20
    client.run("SET application_name = 'orders#index'")
    assert (budget(client), budget(client, "/*route='report'*/")) == (10, 40)
    assert budget(tenant("shop", application_name="report")) == 40


def test_a_route_holds_for_its_transaction(tenant, proxy):
    client = tenant("shop")
    client.run("/*route='orders#held'*/ BEGIN")
    assert budget(client) == 10
    client.run("COMMIT")
    assert budget(client) == 20
    assert proxy.metrics().total("pgdeadline_statements_total", route="orders#held") == 3


def test_a_tenant_tag_counts_only_where_it_is_allowed(tenant):
    client = tenant("shop")
    assert budget(client, "/*tenant='customer-big'*/") == 45
    assert budget(client, "/*tenant='customer-big',timeout='30min'*/") == 50
    assert budget(client, "/*tenant='hasty'*/") == 20
    assert budget(tenant("share"), "/*tenant='customer-small'*/") == 20
    client.run("/*tenant='customer-small'*/ BEGIN")
    assert (budget(client), budget(client, "/*tenant='patient'*/"), budget(client)) == (5, 5, 5)
    client.run("COMMIT")
    assert budget(client) == 20


def test_nothing_that_a_client_says_lifts_max(tenant, send):
    client = tenant("capped", options="-c statement_timeout=0", application_name="r")
    tags = "/*timeout='1h',route='report',tenant='customer-big'*/"
    for sql in (SLEEP, tags + SLEEP, deadline_in(3600) + SLEEP, "CALL nap()"):
        assert_timed_out(send(client, sql))
    assert_timed_out(client.query(f"{ZERO}; {SLEEP}"))
    client.run(f"BEGIN; {ZERO}")
    assert_timed_out(send(client, SLEEP), "E")


@pytest.mark.parametrize("name", ["idle", "mortal"])
def test_a_session_is_closed_only_between_transactions(tenant, shop, name):
    client = tenant(name)
    client.run("BEGIN; INSERT INTO items VALUES (4, 'four')")
    time.sleep(0.5)
    assert client.query("COMMIT").commands == ["COMMIT"]
    error = client.until_closed().error
    assert (error["V"], error["C"], shop.added()) == ("FATAL", "57P01", [4])
    shop.wait_for_exit(client.pid)


@pytest.mark.parametrize("seed", range(100, 104))
def test_a_policy_that_never_runs_out_is_invisible(shop, proxy, direct, seed):
    def reroute(flight):
        """Leaves a mix of no tags and routes, in texts of the same length."""
        flight = flight.replace(b"/*timeout='10min'*/", b"/* just some text*/")
        return flight.replace(b"/*timeout='5min'*/", b"/*route='search'*/")

    script = rehearse(direct, map(reroute, flights(seed, 100)))

    def conversation(client, _):
        for flight in script:
            play(client, flight)
        client.query("ROLLBACK")

    assert_same(shop, proxy, conversation, None, user="as_all")


@pytest.mark.parametrize("failure", ["SELECT 1 / 0", timeout("0ms") + "SELECT 1"])
def test_an_opt_out_ends_with_the_batch_that_failed(tenant, failure):
    client = tenant("shop")
    client.ask(wire.extended(ZERO) + wire.extended(failure) + wire.FLUSH, "E")
    client.ask(wire.SYNC)
    assert budget(client) == 20
