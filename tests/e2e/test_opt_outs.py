"""A tool's own timeouts are honoured, and the example policies are safe for such tools."""

import time
from pathlib import Path

import pytest

from tests.e2e.helpers import SLEEP, assert_timed_out, takes
from tests.e2e.tenants import proxy_with_tenants

SHIPPED = Path(__file__).parents[2] / "configs" / "tenants"
TENANTS = {
    "brief": '[budget]\ndefault = "60ms"\nmax = "500ms"',
    "idle": '[budget]\nidle_in_transaction = "100ms"',
    "bounded": '[budget]\nidle_in_transaction = "50ms"\ntransaction = "400ms"',
}
IDLE = "idle_in_transaction_session_timeout"
LONGER = "SET LOCAL statement_timeout = '15min'"
NAP = "SELECT pg_sleep(0.15)"


@pytest.fixture(scope="module")
def proxy(postgres, tmp_path_factory):
    with proxy_with_tenants(postgres, postgres, tmp_path_factory.mktemp("t"), TENANTS) as proxy:
        yield proxy


@pytest.mark.parametrize(
    ("steps", "spared"),
    [
        ([LONGER], True),
        (["SELECT set_config('statement_timeout', '15min', true)"], True),
        ([LONGER, "SAVEPOINT a", "ROLLBACK TO a"], True),
        (["SAVEPOINT a", LONGER, "RELEASE a", "SAVEPOINT b", "ROLLBACK TO b"], True),
        (["SAVEPOINT a", LONGER, "ROLLBACK TO a"], False),
        (["SAVEPOINT a", "SAVEPOINT b", LONGER, "RELEASE b", "ROLLBACK TO a"], False),
        ([LONGER, "COMMIT AND CHAIN"], False),
        ([LONGER, "COMMIT"], False),
        ([LONGER, "SET LOCAL statement_timeout TO DEFAULT"], False),
        (["SET statement_timeout = '15min'"], False),
    ],
)
def test_set_local_replaces_default(proxied, send, steps, spared):
    client = proxied(user="as_brief")
    for sql in ["BEGIN", *steps]:
        assert send(client, sql).errors == []
    assert send(client, NAP).sqlstates == ([] if spared else ["57014"])


def test_max_still_holds(proxied, send):
    client = proxied(user="as_brief")
    client.run(f"BEGIN; {LONGER}")
    with takes(0.49):
        assert_timed_out(send(client, SLEEP), status="E")


@pytest.mark.parametrize(
    ("login", "steps", "spared"),
    [
        ({}, [f"SET {IDLE} = 0", "BEGIN"], True),
        ({}, ["BEGIN", f"SET LOCAL {IDLE} = 0"], True),
        ({}, [f"SELECT set_config('{IDLE}', '0', false)", "BEGIN"], True),
        ({IDLE: "0"}, ["BEGIN"], True),
        ({"options": f"-c {IDLE}=0"}, [f"SET {IDLE} = '1h'", "RESET ALL", "BEGIN"], True),
        ({}, [f"SET {IDLE} = 0", f"RESET {IDLE}", "BEGIN"], False),
        ({}, ["BEGIN", f"SET {IDLE} = 0", "ROLLBACK", "BEGIN"], False),
        ({}, ["BEGIN", f"SET LOCAL {IDLE} = '1h'"], False),
    ],
)
def test_a_session_may_opt_out_of_idle_in_transaction(proxied, send, login, steps, spared):
    client = proxied(user="as_idle", **login)
    for sql in steps:
        assert send(client, sql).errors == []
    time.sleep(0.2)
    assert send(client, "COMMIT").sqlstates == ([] if spared else ["57014"])


def test_transaction_still_holds(proxied, send, shop):
    client = proxied(user="as_bounded", **{IDLE: "0"})
    with takes(0.39):
        send(client, "BEGIN")
        shop.wait_for(client.pid, "state = 'idle'")
    assert "the policy's transaction" in send(client, "COMMIT").error["D"]


@pytest.fixture
def shipped(postgres, start_proxy, shop, tmp_path):
    """The example policies, with minutes cut to what a test can wait for."""
    folder = tmp_path / "tenants"
    folder.mkdir()
    for name in ("default.toml", "migrations.toml", "backups.toml"):
        (folder / name).write_text((SHIPPED / name).read_text().replace('min"', '00ms"'))
    for role in ("migrations", "backup"):
        postgres.sql(f"CREATE ROLE {role} SUPERUSER LOGIN PASSWORD '{postgres.password}'")
    yield start_proxy(postgres, "--policies", folder)
    shop.end_sessions()
    postgres.sql("DROP ROLE migrations, backup")


def test_flyway_keeps_its_lock_while_its_other_connection_works(shipped, proxied, send):
    holder, worker, rival = (proxied(shipped, user="migrations") for _ in range(3))
    lock = "SELECT pg_try_advisory_xact_lock(77431708279161)"
    send(holder, "BEGIN")
    assert send(holder, lock).value == "t"
    for sql in [
        "BEGIN",
        "ALTER TABLE items ALTER name DROP DEFAULT",
        "SELECT pg_sleep(0.7)",
        "END",
    ]:
        assert send(worker, sql).errors == []
    assert send(rival, lock).value == "f"
    assert send(holder, "COMMIT").commands == ["COMMIT"]
    assert send(rival, lock).value == "t"


@pytest.mark.parametrize("user", ["backup", "migrations", "postgres"])
def test_a_parallel_dump_keeps_its_snapshot(shipped, shop, tmp_path, user):
    """Row security makes one table slow to read, so the leader idles past the policy's limit."""
    shop.observer.run(
        "CREATE TABLE scratch AS SELECT 1 AS n; ALTER TABLE scratch ENABLE ROW LEVEL SECURITY;"
        "CREATE POLICY slow ON scratch USING (pg_sleep(0.8) IS NOT NULL)"
    )
    options = ["-Fd", "-j", "8", "--role=pg_read_all_data", "--enable-row-security"]
    with takes(0.8, 30):
        done = shipped.run(
            "pg_dump", *options, "-f", tmp_path / "dump", user=user, database=shop.name
        )
    assert done.stderr == ""
    assert shipped.metrics().total("pgdeadline_transactions_rolled_back_total") == 0
