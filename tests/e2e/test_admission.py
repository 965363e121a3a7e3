"""`[limits] concurrency` in a real proxy, which is one process or has two workers."""

import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import asyncpg
import pytest

from tests.e2e.helpers import SLEEP, assert_timed_out, milliseconds, seconds, takes, timeout
from tests.faults.helpers import wait_running
from tests.support import wire
from tests.support.postgres import VERSIONS
from tests.support.proxy import Proxy
from tests.support.wait import wait_until
from tests.support.wire import FLUSH, SYNC, bind, describe_statement, execute, parse, query

INSERT = "INSERT INTO t VALUES (1)"
STATEMENTS = "pgdeadline_statements_total"
ONE = "[limits]\nconcurrency = 1\n"
# Each is the tenant of the database with its name.
TENANTS = {
    "one": ONE,
    "short": ONE + "queue = 1\n",
    "impatient": ONE + 'queue_timeout = "300ms"\n',
    "full": ONE + "queue = 0\nconnections = 1\n",
    "observed": ONE + "queue = 0\n",
    "two": "[limits]\nconcurrency = 2\n",
    "growing": ONE,
}


def write_policy(folder, name, limits):
    top = 'mode = "observe"' if name == "observed" else 'tenant_tags = ["customer"]'
    (folder / f"{name}.toml").write_text(f'{top}\n[match]\ndatabase = "gate_{name}"\n{limits}')


@pytest.fixture(scope="module")
def server(shared_postgres):
    server = shared_postgres(VERSIONS[0])
    for name in TENANTS:
        server.sql(f"CREATE DATABASE gate_{name}")
    server.sql("CREATE TABLE t (n int, id serial)", database="gate_one")
    yield server
    for name in TENANTS:
        server.drop_database(f"gate_{name}")


@pytest.fixture(scope="module", params=[1, 2], ids="workers-{}".format)
def workers(request):
    return request.param


@pytest.fixture(scope="module")
def policies(tmp_path_factory, workers):
    folder = tmp_path_factory.mktemp("policies")
    for name, limits in TENANTS.items():
        write_policy(folder, name, limits)
    (folder / "customer.toml").write_text(ONE)
    return folder


@pytest.fixture(scope="module")
def gated(server, workers, policies):
    with Proxy(server, "--workers", workers, "--policies", policies) as proxy:
        yield proxy


@pytest.fixture(autouse=True)
def _no_slot_leaks(server, gated):
    server.sql("TRUNCATE t", database="gate_one")
    yield
    wait_for(gated, in_use=0, waiting=0)
    gated.check_log()


@pytest.fixture
def log_in(server, gated, _no_slot_leaks):
    clients = []

    def log_in(tenant="one", proxy=gated):
        login = ("postgres", server.password)
        clients.append(wire.connect(proxy.host, proxy.port, *login, database=f"gate_{tenant}"))
        return clients[-1]

    yield log_in
    for client in clients:
        client.close()


@pytest.fixture(params=["simple", "extended"])
def request_of(request):
    return query if request.param == "simple" else lambda sql: wire.extended(sql) + SYNC


def wait_for(proxy, **expected):
    def reached():
        gates = json.loads(proxy.get("/status")[1])["gates"].values()
        return expected == {key: sum(gate[key] for gate in gates) for key in expected}

    wait_until(reached)


def holding(client):
    client.run("BEGIN")
    return client


def written(server):
    return [n for (n,) in server.sql("SELECT n FROM t ORDER BY id", database="gate_one")]


def test_a_transaction_keeps_its_slot_and_the_queue_its_order(server, gated, log_in, request_of):
    holder, waiters = holding(log_in()), [log_in() for _ in range(3)]
    before = gated.metrics()
    for number, waiter in enumerate(waiters, 1):
        waiter.send(request_of(f"INSERT INTO t VALUES ({number})"))
        wait_for(gated, in_use=1, waiting=number)
    metrics = gated.metrics()
    assert metrics.total("pgdeadline_queue_waiting", tenant="one") == 3
    assert metrics.total("pgdeadline_connections", state="queued") == 3
    for name in ("pgdeadline_slots", "pgdeadline_slots_in_use"):
        assert metrics.total(name, tenant="one") == 1
    assert not holder.ask(request_of("INSERT INTO t VALUES (0)")).errors
    for clean_up in ("ROLLBACK", "RESET ALL", "DISCARD ALL"):
        assert not log_in().ask(request_of(clean_up)).errors
    assert holder.ask(request_of("COMMIT")).commands == ["COMMIT"]
    assert [waiter.until().commands for waiter in waiters] == [["INSERT 0 1"]] * 3
    assert written(server) == [0, 1, 2, 3]
    waits = "pgdeadline_queue_wait_seconds_count"
    assert gated.metrics().total(waits) - before.total(waits) == 3


def test_a_full_queue_sheds_and_leaves_other_tenants_alone(gated, log_in, request_of):
    holder, waiter, late = holding(log_in("short")), log_in("short"), log_in("short")
    before = gated.metrics().total(STATEMENTS, outcome="shed")
    waiter.send(request_of("SELECT 1"))
    wait_for(gated, waiting=1)
    replies = late.ask(request_of("SELECT 2"))
    assert (replies.sqlstates, replies.status) == (["53000"], "I")
    assert log_in().ask(request_of("SELECT 3")).value == "3"
    holder.run("ROLLBACK")
    assert waiter.until().value == "1"
    assert late.ask(request_of("SELECT 2")).value == "2"
    assert gated.metrics().total(STATEMENTS, outcome="shed") == before + 1


def test_queue_timeout(log_in, request_of):
    holding(log_in("impatient"))
    with takes(0.3):
        error = log_in("impatient").ask(request_of("SELECT 1")).error
    assert error["C"] == "53000" and "queue_timeout of 300ms" in error["D"]


def test_time_in_the_queue_is_charged(server, gated, log_in, request_of):
    holder, waiter = holding(log_in()), log_in()
    waiter.send(request_of(timeout("20s") + "SELECT in_force('statement_timeout') FOR SHARE"))
    wait_for(gated, waiting=1)
    with takes(0.19):
        assert_timed_out(log_in().ask(request_of(timeout("200ms") + INSERT)))
    holder.run("COMMIT")
    assert 0 < milliseconds(waiter.until().value) <= 19_810
    assert written(server) == []


def test_what_cannot_finish_is_shed_only_while_the_slots_are_taken(server, gated, log_in):
    client, holder, route = log_in(), log_in(), "/*route='slow'*/ "
    sleep = route + "SELECT pg_sleep({})"
    for _ in range(3):
        client.run(sleep.format(0.15))
    hurried = timeout("140ms") + sleep.format(0)
    holding(holder)
    replies = client.query(hurried)
    assert_timed_out(replies)
    assert "recent runs" in replies.error["D"]
    # Another query of that route is not judged by this one.
    assert "in the queue" in client.query(route + timeout("140ms") + INSERT).error["D"]
    assert written(server) == []
    holder.run("COMMIT")
    wait_for(gated, in_use=0)
    assert not client.query(hurried).errors


def test_a_run_of_timeouts_refuses_nothing_after_it(log_in):
    client = log_in("two")
    for _ in range(32):
        assert_timed_out(client.query(timeout("60ms") + SLEEP))
    assert client.value(timeout("50ms") + "SELECT 1") == "1"


def test_a_lasting_overload_still_finishes_work(log_in):
    def work(client):
        outcomes, until = [], time.monotonic() + 1
        while time.monotonic() < until:
            replies = client.query(timeout("250ms") + "SELECT pg_sleep(0.04) /*route='busy'*/")
            outcomes.append(tuple(replies.sqlstates))
        return outcomes

    clients = [log_in() for _ in range(16)]  # first come, first served would finish about six
    with ThreadPoolExecutor(len(clients)) as pool:
        outcomes = [outcome for each in pool.map(work, clients) for outcome in each]
    assert {()} < set(outcomes) <= {(), ("57014",), ("53000",)}
    assert outcomes.count(()) >= 10


def test_observe_mode_queues_nothing(log_in, request_of):
    holding(log_in("observed"))
    assert log_in("observed").ask(request_of("SELECT 1")).value == "1"


def test_a_cancel_counts_against_no_limit(server, log_in, request_of):
    client = log_in("full")
    client.send(request_of(SLEEP))
    wait_running(server, client.pid)
    client.cancel()
    assert client.until().sqlstates == ["57014"]


@pytest.mark.parametrize("how", ["cancel", "close", "reset"])
def test_a_queued_statement_leaves_with_its_client(server, gated, log_in, request_of, how):
    holder = holding(log_in())
    for waiter in (log_in(), log_in()):  # one on each worker
        waiter.send(request_of(INSERT))
        wait_for(gated, waiting=1)
        getattr(waiter, how)()
        if how == "cancel":
            replies = waiter.until()
            assert (replies.sqlstates, replies.status) == (["57014"], "I")
        wait_for(gated, in_use=1, waiting=0)
    holder.run("COMMIT")
    assert log_in().value("SELECT 1") == "1" and written(server) == []


def test_the_cancel_of_a_queued_statement_spares_the_next(gated, log_in):
    tag = "/*tenant='customer'*/ "
    log_in("two").run(tag + "BEGIN")
    waiter = log_in("two")
    # The second has a slot to go to, so it is running by the time a cancel could arrive.
    waiter.send(query(tag + "SELECT 1") + query("SELECT pg_sleep(0.3)"))
    wait_for(gated, waiting=1)
    waiter.cancel()
    assert waiter.until().sqlstates == ["57014"]
    assert waiter.until().commands == ["SELECT 1"]


def test_work_ahead_of_terminate_runs_if_a_slot_is_free(server, gated, log_in):
    for count in range(1, 4):
        client = log_in()
        client.send(query("/*tenant='customer'*/ " + INSERT) + wire.message("X"))
        client.close()
        wait_until(lambda n=count: len(written(server)) == n)
        wait_for(gated, in_use=0)


def test_work_ahead_of_terminate_does_not_wait_for_a_slot(server, gated, log_in):
    holder, client = holding(log_in()), log_in()
    before = gated.metrics().total("pgdeadline_connections", tenant="one")
    client.send(query(INSERT) + wire.message("X"))
    client.close()
    wait_until(lambda: gated.metrics().total("pgdeadline_connections", tenant="one") < before)
    holder.run("COMMIT")
    assert holder.value("SELECT count(*) FROM t") == "0"


def test_a_parse_alone_needs_no_slot(server, gated, log_in):
    holder, client = holding(log_in()), log_in()
    assert client.ask(parse(INSERT, "s") + describe_statement("s") + FLUSH, "n").kinds == "1tn"
    client.send(bind(statement="s") + execute() + SYNC)
    wait_for(gated, in_use=1, waiting=1)
    holder.run("COMMIT")
    assert client.until().commands == ["INSERT 0 1"]


def test_asyncpg_with_more_connections_than_slots(server, gated, log_in):
    async def work(number):
        connection = await asyncpg.connect(gated.url("postgres", "gate_one"), timeout=20)
        async with connection.transaction():
            await connection.execute("INSERT INTO t VALUES ($1)", number)
        echo = await connection.fetchval("SELECT $1::int /*timeout='20s'*/", number)
        await connection.close()
        return echo

    async def main():
        return await asyncio.wait_for(asyncio.gather(*map(work, range(6))), 30)

    assert asyncio.run(main()) == sorted(written(server)) == list(range(6))


def test_pgbench_prepared_never_has_more_than_its_slots(server, gated, tmp_path):
    script = tmp_path / "script.sql"
    # A second transaction inside Postgres would not get the lock, and divide by zero.
    script.write_text(f"BEGIN;\nSELECT 1 / pg_try_advisory_xact_lock(1)::int;\n{INSERT};\nEND;\n")
    flags = ("-n", "-M", "prepared", "-c", "6", "-t", "20", "-f", str(script))
    gated.run("pgbench", *flags, database="gate_one")
    assert len(written(server)) == 120


def test_a_tagged_tenant_waits_in_its_own_queue(gated, log_in, request_of):
    tag = "/*tenant='customer'*/ "
    holder, waiter = log_in("two"), log_in("two")
    holder.run(tag + "BEGIN")
    waiter.send(request_of(tag + "SELECT 1"))
    wait_for(gated, in_use=2, waiting=1)  # the holder has one of each tenant's
    assert gated.metrics().total("pgdeadline_queue_waiting", tenant="customer") == 1
    assert log_in("two").value("SELECT 2") == "2"
    holder.run("COMMIT")
    assert waiter.until().value == "1"


def test_a_reload_changes_concurrency(gated, policies, log_in):
    def reload(concurrency):
        limits = f'[limits]\nconcurrency = {concurrency}\n[budget]\nmax = "{concurrency}h"'
        write_policy(policies, "growing", limits)
        gated.process.send_signal(signal.SIGHUP)
        # A worker that has the new budget has the new limit. Clients go to each in turn.
        for probe in probes:
            wait_until(lambda p=probe: seconds(p.value(show)) == 3600 * concurrency)

    show = "SELECT in_force('statement_timeout') FOR SHARE /*timeout='9h'*/"
    probes = [log_in("growing"), log_in("growing")]
    reload(3)
    holders = [holding(log_in("growing")) for _ in range(3)]
    holders.pop().run("COMMIT")
    holders.pop().run("COMMIT")
    reload(2)
    holding(probes[0])
    probes[1].send(query("SELECT 1"))
    wait_for(gated, in_use=2, waiting=1)
    holders.pop().run("COMMIT")
    assert probes[1].until().value == "1"


def test_a_reload_sets_the_limits_of_queued_work_and_of_older_sessions(
    server, start_proxy, workers, tmp_path, log_in
):
    def reload(limits):
        loads = proxy.log().count("reloaded the policies")
        (tmp_path / "customer.toml").write_text(f"[limits]\n{limits}")
        proxy.process.send_signal(signal.SIGHUP)
        wait_until(lambda: proxy.log().count("reloaded the policies") > loads)

    write_policy(tmp_path, "one", "")
    (tmp_path / "customer.toml").write_text("limits.concurrency = 50")
    proxy = start_proxy(server, "--workers", workers, "--policies", tmp_path)
    clients = [holding(log_in(proxy=proxy)) for _ in range(7)]  # these keep the first policies
    tagged = query("/*tenant='customer'*/ SELECT 1")
    reload("concurrency = 2")
    for number, client in enumerate(clients[:5], 1):
        client.send(tagged)
        wait_for(proxy, concurrency=2, in_use=min(number, 2), waiting=max(0, number - 2))
    reload("concurrency = 3\nqueue = 1")
    assert clients[2].until().value == "1"
    assert "queue of 1 is full, at a concurrency of 3" in clients[4].until().error["D"]
    reload('concurrency = 3\nqueue_timeout = "1ms"')
    assert "queue_timeout of 1ms" in clients[3].until().error["D"]
    reload("concurrency = 3")
    clients[5].send(tagged)
    wait_for(proxy, in_use=3, waiting=1)
    reload("")
    assert clients[5].until().value == clients[6].ask(tagged).value == "1"
    assert json.loads(proxy.get("/status")[1])["gates"] == {}


def test_a_drain_answers_what_is_queued(server, start_proxy, workers, policies, log_in):
    proxy = start_proxy(server, "--workers", workers, "--policies", policies)
    holder, waiter = holding(log_in(proxy=proxy)), log_in(proxy=proxy)
    waiter.send(query(INSERT))
    wait_for(proxy, waiting=1)
    proxy.process.send_signal(signal.SIGTERM)
    wait_until(lambda: proxy.get("/readyz")[0] == 503)
    assert holder.query("COMMIT").commands == ["COMMIT"]
    replies = waiter.until_closed()
    assert replies.sqlstates == ["57P01"]
    assert len(replies.commands) == len(written(server))
    assert proxy.process.wait(20) == 0


def test_a_request_that_is_skipped_after_it_asked_for_a_slot_gives_it_back(
    server, start_proxy, workers, policies, log_in
):
    # A new proxy has yet to see a Flush answered, so it stops waiting for the Parse.
    flags = ("--workers", workers, "--policies", policies, "--give-up-after", "50ms")
    proxy = start_proxy(server, *flags)
    holder, client = holding(log_in(proxy=proxy)), log_in(proxy=proxy)
    holder.run("LOCK t")
    client.run("SET lock_timeout = '500ms'")
    replies = client.ask(parse("TABLE t", "s") + wire.extended("SELECT 1") + SYNC)
    assert (replies.sqlstates, replies.status) == (["55P03"], "I")
    holder.run("COMMIT")
    wait_for(proxy, in_use=0, waiting=0)
