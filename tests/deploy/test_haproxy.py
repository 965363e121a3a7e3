"""Three replicas that share nothing, behind HAProxy with the shipped configuration."""

import itertools
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import psycopg
import pytest

from tests.support.haproxy import HAProxy
from tests.support.wait import wait_until


@pytest.fixture
def balancer(postgres, start_proxy, servers):
    return servers.enter_context(HAProxy([start_proxy(postgres) for _ in range(3)]))


def local_port(connection):
    with socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM) as copy:
        return copy.getsockname()[1]


def test_a_cancel_works_through_any_replica_and_hits_only_its_own(postgres, balancer, servers):
    pool = servers.enter_context(ThreadPoolExecutor(3))
    holder = servers.enter_context(postgres.connect())
    holder.execute("SELECT pg_advisory_lock(5)")
    # One session on each replica, so that least-connections has no favourite.
    client, *others = [balancer.connect() for _ in range(3)]
    waiting = [pool.submit(c.execute, "SELECT pg_advisory_lock_shared(5)") for c in others]
    wait_until(lambda: len(postgres.running("pg_advisory_lock_shared")) == 2)

    for count in range(1, 10):
        running = pool.submit(client.execute, "SELECT pg_sleep(29) /*timeout='1min'*/")
        wait_until(lambda: postgres.running("pg_sleep(29)"))
        client.cancel_safe(timeout=20)
        with pytest.raises(psycopg.errors.QueryCanceled, match="user request"):
            running.result(20)
        assert client.execute("SELECT 1").fetchone() == (1,)
        wait_until(lambda: len(balancer.closed()) >= count)  # noqa: B023
    assert {replica for _, replica in balancer.closed()} == {"a", "b", "c"}

    holder.execute("SELECT pg_advisory_unlock(5)")
    assert [each.result(20).rowcount for each in waiting] == [1, 1]
    for connection in (client, *others):
        connection.close()


def test_work_stops_when_a_client_leaves_the_balancer(postgres, balancer):
    client = balancer.connect()
    client.pgconn.send_query(b"SELECT pg_sleep(58)")
    wait_until(lambda: postgres.running("pg_sleep(58)"))
    with socket.fromfd(client.fileno(), socket.AF_INET, socket.SOCK_STREAM) as copy:
        copy.shutdown(socket.SHUT_RDWR)
    client.close()
    wait_until(lambda: not postgres.running("pg_sleep(58)"))


@dataclass
class Visit:
    """One connection of a writer."""

    port: int
    acknowledged: list = field(default_factory=list)
    unknown: int | None = None  # what it was writing when it broke


def write(balancer, database, ids, visits, stop):
    """Two rows for each id: in turn by one statement and by a transaction."""
    failed_logins = 0
    while not stop.is_set():
        try:
            client = balancer.connect(database=database)
        except psycopg.OperationalError:  # A dying process may still accept a connection.
            failed_logins += 1
            continue
        with client:
            visits.append(visit := Visit(local_port(client)))
            while not stop.is_set():
                n = next(ids)
                try:
                    if n % 2:
                        client.execute(f"INSERT INTO t VALUES ({n}), ({n}) /*timeout='1min'*/")
                    else:
                        client.execute("BEGIN /*timeout='1min'*/")
                        client.execute("INSERT INTO t VALUES (%s)", [n])
                        client.execute("INSERT INTO t VALUES (%s)", [n])
                        client.execute("COMMIT")
                except psycopg.OperationalError:
                    visit.unknown = n
                    break
                visit.acknowledged.append(n)
    return failed_logins


def test_a_killed_replica_loses_no_acknowledged_write_and_harms_no_other(
    postgres, database, balancer
):
    postgres.sql("CREATE TABLE t (n int)", database=database)
    ids, visits, stop = itertools.count(), [], threading.Event()

    def all_write_on(connections):
        wait_until(lambda: len(visits) >= connections or any(w.done() for w in writers))
        marks = [(visit, len(visit.acknowledged) + 30) for visit in visits]
        wait_until(lambda: all(v.unknown is not None or len(v.acknowledged) > n for v, n in marks))

    with ThreadPoolExecutor(6) as pool:
        writers = [pool.submit(write, balancer, database, ids, visits, stop) for _ in range(6)]
        try:
            all_write_on(6)
            balancer.replicas["b"].stop(signal.SIGKILL)
            all_write_on(8)
        finally:
            stop.set()
        failed_logins = sum(writer.result() for writer in writers)

    wait_until(lambda: len(balancer.closed()) == len(visits) + failed_logins)
    on_killed = {port for port, replica in balancer.closed() if replica == "b"}
    broken = {visit.port for visit in visits if visit.unknown is not None}
    assert len(broken) == 2 and broken <= on_killed
    assert len(on_killed - broken) == failed_logins

    with postgres.connect(database=database) as direct:
        stored = dict(direct.execute("SELECT n, count(*) FROM t GROUP BY n").fetchall())
    acknowledged = {n for visit in visits for n in visit.acknowledged}
    assert acknowledged <= stored.keys() <= acknowledged | {visit.unknown for visit in visits}
    assert set(stored.values()) == {2}, "a write ran twice, or by half"
    stuck = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND usename IS NOT NULL"
    wait_until(lambda: postgres.value(stuck, [database]) == 0)


def test_a_draining_replica_keeps_its_transaction_and_gets_no_new_client(balancer):
    leaving = balancer.replicas["a"]
    clients = [balancer.connect(autocommit=False) for _ in range(3)]
    for client in clients:
        client.execute("SELECT txid_current()")
    leaving.process.terminate()
    wait_until(lambda: "pgdeadline/a is DOWN" in balancer.output())
    for _ in range(3):
        balancer.connect().close()
    assert leaving.process.poll() is None
    for client in clients:
        client.commit()
        client.close()
    assert leaving.process.wait(20) == 0
    wait_until(lambda: len(balancer.closed()) == 6)
    assert [replica for _, replica in balancer.closed()].count("a") == 1
