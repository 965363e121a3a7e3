"""A read that has always been quick runs under the proxy's timer alone, on real servers."""

import pytest

from pgdeadline.session.queries import QUICK_RUNS
from tests.e2e.helpers import (
    assert_timed_out,
    milliseconds,
    prepared,
    seconds,
    simple,
    takes,
    timeout,
    unnamed,
)
from tests.support import wire

READ = "SELECT setting_now() AS c{}, pg_sleep({})"
SHOWS = """CREATE OR REPLACE FUNCTION setting_now() RETURNS text LANGUAGE sql
    AS $$SELECT current_setting('statement_timeout')$$"""


def connect(server, database):
    password = server.postgres.password
    return wire.connect(server.host, server.port, "postgres", password, database=database)


def last_limit(client, send, column):
    for _ in range(QUICK_RUNS + 1):
        replies = send(client, timeout("20s") + READ.format(column, 0))
    return replies.rows[0][0]


@pytest.mark.parametrize("send", [simple, unnamed, prepared])
@pytest.mark.parametrize("over", ["url", "socket_url"])
def test_it_is_stopped_all_the_same_and_then_has_its_limit(
    postgres, start_proxy, database, send, over
):
    postgres.sql(SHOWS, database=database)
    with connect(start_proxy(getattr(postgres, over)()), database) as client:
        # A busy machine can make one run slow, and that query then rightly keeps its limit.
        column = next(each for each in range(5) if last_limit(client, send, each) == "0")
        with takes(0.2):
            assert_timed_out(send(client, timeout("200ms") + READ.format(column, 30)))
        assert not postgres.running(f"AS c{column}, pg_sleep")
        assert seconds(last_limit(client, send, column)) == 20


def test_always_and_poolers_keep_the_limit(
    postgres, start_proxy, pgbouncer, pgpool, database, tmp_path
):
    (tmp_path / "default.toml").write_text('[budget]\nset_local = " Always "\n')
    postgres.sql(SHOWS, database=database)
    pool = pgpool()
    pool.standby.catch_up()
    for upstream, *flags in [(postgres, "--policies", tmp_path), (pgbouncer(),), (pool,)]:
        with connect(start_proxy(upstream, *flags), database) as client:
            assert 19_000 < milliseconds(last_limit(client, simple, 0)) <= 20_001, upstream
