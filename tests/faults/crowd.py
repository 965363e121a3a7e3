"""Hundreds of sessions whose statements only a cancel can stop."""

import resource
import time
from contextlib import contextmanager

from tests.e2e.helpers import deadline_in
from tests.support import wire
from tests.support.postgres import Postgres
from tests.support.wait import wait_until

CALL = "CALL nap()"  # CALL may commit, so it gets no timer in the server
NAP = "CREATE PROCEDURE nap() LANGUAGE sql AS 'SELECT pg_sleep(60)'"
STAYING, LEAVING = "trust_user", "md5_user"  # two tenants
FAR_SIDE = "127.0.0.2"  # the `source` of a SlowLink
_HBA = "host all all 127.0.0.0/8 trust\nlocal all all trust"
CALLING = "SELECT count(*) FROM pg_stat_activity WHERE state = 'active' AND query LIKE '%nap()'"
_SLEEPERS = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'"


@contextmanager
def roomy_server(version):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    settings = {"max_connections": 1100, "shared_preload_libraries": ""}
    try:
        with Postgres(version, settings, _HBA) as postgres:
            postgres.sql(NAP)
            yield postgres
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def two_tenants(folder):
    for user in (STAYING, LEAVING):
        (folder / f"{user}.toml").write_text(f'[match]\nuser = "{user}"\n')
    return "--policies", folder


def log_in_many(stack, proxy, count, user=STAYING):
    clients = []
    while len(clients) < count:
        size = min(50, count - len(clients))
        batch = [stack.enter_context(wire.Client(proxy.host, proxy.port)) for _ in range(size)]
        for client in batch:
            client.send(wire.startup(user=user, database="postgres"))
        for client in batch:
            assert not client.until().errors
        clients += batch
    return clients


def call(clients, deadline=None):
    """Returns the deadline, on the monotonic clock."""
    tag, due = (deadline_in(deadline), time.monotonic() + deadline) if deadline else ("", None)
    for client in clients:
        client.send(wire.query(tag + CALL))
    return due


def wait_for_sleepers(postgres, count, timeout=20):
    wait_until(lambda: postgres.value(_SLEEPERS) == count, timeout, f"{count} sleepers", 0.05)
