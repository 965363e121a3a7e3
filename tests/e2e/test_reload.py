"""Policies that change under a running proxy, and the limit on connections."""

import os
import signal
from contextlib import suppress

import psycopg
import pytest

from tests.e2e.helpers import seconds
from tests.support.wait import wait_until


def budget(connection):
    sql = "SELECT in_force('statement_timeout') FOR SHARE"
    return seconds(connection.execute(sql).fetchone()[0])


def total(proxy, name):
    return proxy.metrics().total(f"pgdeadline_{name}")


def hang_up(proxy, file, text):
    loads = proxy.log().count("reloaded the policies")
    file.write_text(text)
    os.kill(proxy.pid, signal.SIGHUP)
    wait_until(lambda: proxy.log().count("reloaded the policies") > loads)


def test_a_reload_reaches_the_next_transaction_and_bad_files_do_not(
    postgres, start_proxy, tmp_path
):
    file = tmp_path / "default.toml"
    file.write_text('budget.default = "11s"')
    proxy = start_proxy(postgres, "--policies", tmp_path)
    with proxy.connect() as connection:
        with connection.transaction():
            hang_up(proxy, file, 'budget.default = "22s"')
            assert budget(connection) == 11
        assert budget(connection) == 22
        for text, cause in (("budget.default = 5", "bare number"), ("", "emptied")):
            file.write_text(text)
            wait_until(lambda cause=cause: cause in proxy.log())
            assert budget(connection) == 22
        assert total(proxy, "policies_stale") == 1
        hang_up(proxy, file, 'budget.default = "33s"')
        assert budget(connection) == 33
        assert total(proxy, "policies_stale") == 0


def test_a_config_map_swap_reaches_an_idle_session(postgres, start_proxy, tmp_path):
    for version, text in (("..1", "# no limits"), ("..2", 'limits.idle_session = "10ms"')):
        (tmp_path / version).mkdir()
        (tmp_path / version / "default.toml").write_text(text)
    (tmp_path / "..data").symlink_to("..1")
    (tmp_path / "default.toml").symlink_to("..data/default.toml")
    proxy = start_proxy(postgres, "--policies", tmp_path)
    with proxy.connect() as connection:
        find = "SELECT count(*) FROM pg_stat_activity WHERE pid = %s"
        pid = connection.info.backend_pid
        assert postgres.value(find, [pid]) == 1
        (tmp_path / "..data_tmp").symlink_to("..2")
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")
        wait_until(lambda: postgres.value(find, [pid]) == 0)
        with pytest.raises(psycopg.OperationalError):
            budget(connection)


def test_connections(postgres, start_proxy, tmp_path):
    proxy = start_proxy(postgres, "--policies", tmp_path)
    file, policy = tmp_path / "a.toml", 'match.user = "postgres"\nlimits.connections = 2\n'

    def admitted():
        with suppress(psycopg.OperationalError), proxy.connect():
            return True
        return False

    with proxy.connect() as first, proxy.connect() as second:
        hang_up(proxy, file, policy)
        with pytest.raises(psycopg.OperationalError, match='too many connections for tenant "a"'):
            proxy.connect()
        with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
            psycopg.connect(proxy.url(), password="wrong")
        proxy.connect("scram_user").close()
        hang_up(proxy, file, policy + 'mode = "observe"')
        assert admitted()
        hang_up(proxy, file, policy)
        assert not admitted()
        second.close()
        wait_until(admitted)
        assert budget(first) == 0


def test_an_empty_file_at_start_loads_and_is_named_once(postgres, start_proxy, tmp_path):
    (tmp_path / "shop.toml").touch()
    proxy = start_proxy(postgres, "--policies", tmp_path)
    wait_until(lambda: "shop.toml: is empty" in proxy.log())
    hang_up(proxy, tmp_path / "other.toml", "# no limits")
    assert proxy.log().count("is empty") == 1
