"""Healthy work that looks alarming: nothing may be refused, stopped or confined."""

import asyncio
import os
import signal
import time
from functools import partial

import asyncpg
import psycopg

from tests.protect.live import PACED, READ, USER, WARM_UP
from tests.protect.migrations import migrate, migrated
from tests.support.wait import wait_until

FLAGS = ("--protect", "--timeout", "30s")


def cold_start(app):
    app.set_pace(0.6)
    app.workers("cold", 10, PACED, pool=app.pool(10))
    app.goes_on("cold", 10)
    app.set_pace(0.002)
    app.goes_on("cold", 30)
    app.assert_left_alone()


def deploy_with_new_queries(app):
    async def new_release():
        options = {"min_size": 8, "max_size": 8, "statement_cache_size": 0}
        async with asyncpg.create_pool(app.url(), **options) as pool:
            queries = [f"SELECT pg_sleep($1), v AS v{n} FROM items LIMIT 1" for n in range(4)]
            await asyncio.gather(*(pool.fetch(sql, 0.4) for sql in queries * 4))

    app.traffic()
    time.sleep(WARM_UP)
    asyncio.run(new_release())
    app.assert_left_alone()


def nightly_batch(app):
    pool = app.pool(12)
    app.traffic(pool=pool)
    time.sleep(WARM_UP)
    update = "UPDATE orders SET v = v + 1 WHERE id = {n}"
    app.workers("batch", 6, update, "SELECT pg_sleep(0.6)", pause=0.01, pool=pool)
    app.goes_on("batch", 6)
    app.assert_left_alone()


def long_report(app):
    app.traffic()
    app.workers("report", 4, "SELECT pg_sleep(2), count(*) FROM orders", pause=0.5)
    app.goes_on("report", 1)
    app.assert_left_alone()


def batch_that_takes_the_whole_pool(app):
    pool, jobs = app.pool(12), []
    app.traffic(pool=pool)
    time.sleep(WARM_UP)
    for _ in range(12):
        jobs.append(app.start(app.request, "batch", pool, "SELECT pg_sleep(1.5) FROM pace"))
        wait_until(lambda: len(jobs) > 1 or app.server.running("pg_sleep(1.5) FROM pace"))
        time.sleep(0.08)  # from the first one's start, or a long stall would make a flood of them
    assert [job.result() for job in jobs] == [None] * 12, app.restraints()
    app.assert_left_alone()


def batch_that_shares_a_fingerprint(app):
    pool = app.pool(12)
    app.workers("small", 3, "SELECT pg_sleep(0.003)", pause=0.03, pool=pool)
    time.sleep(WARM_UP)
    app.workers("large", 10, "SELECT pg_sleep(1.2)", pool=pool)
    app.goes_on("large", 1)
    app.stop()
    assert not app.errors()


def test_slow_and_new_work_is_left_alone(protected, pooler, play):
    scenes = [cold_start, deploy_with_new_queries, nightly_batch, long_report]
    batches = [batch_that_takes_the_whole_pool, batch_that_shares_a_fingerprint]
    play({protected(*FLAGS): scenes + batches, protected(*FLAGS, upstream=pooler): scenes})


def second_connection_in_a_transaction(app):
    def audit():
        with psycopg.connect(app.url(), autocommit=True) as second:
            second.execute("SELECT pg_sleep(0.3)")

    write = "UPDATE orders SET v = 1 WHERE id = {n}"
    app.workers("outer", 6, "BEGIN", write, audit, "COMMIT", pause=0.3)
    app.goes_on("outer", 18)
    app.assert_left_alone()


def workers_take_turns(lock, app):
    """The lock has always been free, until one job takes long. Other keys stay free."""
    app.workers("same key", 6, "BEGIN", lock.format(1), "COMMIT", pause=0.2)
    app.workers("other key", 1, "BEGIN", lock.format(2), "COMMIT")
    time.sleep(WARM_UP)
    app.request("long job", app.connect(), "BEGIN", lock.format(1), 1.0, "COMMIT")
    app.goes_on("same key", 6)
    app.assert_left_alone()


def long_polls(app):
    app.traffic()
    app.set_pace(1)
    for _ in range(10):  # on a busy machine, to connect all first would make a pool with spares
        app.workers("poll", 1, PACED, pause=0.01)
    app.goes_on("poll", 20)
    app.assert_left_alone()


def test_work_that_blocks_on_purpose_is_left_alone(protected, pooler, play):
    scenes = [
        second_connection_in_a_transaction,
        partial(workers_take_turns, "SELECT pg_advisory_xact_lock({})"),
        partial(workers_take_turns, "SELECT * FROM items WHERE id = {} FOR UPDATE"),
        long_polls,
    ]
    play({protected(*FLAGS): scenes, protected(*FLAGS, upstream=pooler): scenes})


# A deferred trigger runs in the commit, so it stands in for a disk that does not answer.
SLOW_DISK = """
    CREATE TABLE disk AS SELECT now() AS back_at;
    CREATE FUNCTION flush() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep_until(back_at) FROM disk; RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER flush AFTER UPDATE ON orders INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION flush()"""


def disk_then_server_pauses(app):
    app.outsider.execute(SLOW_DISK)
    app.traffic()
    app.workers("write", 8, "UPDATE orders SET v = v + 1 WHERE id = {n}")
    app.workers("commit", 4, "BEGIN", "UPDATE orders SET v = 0 WHERE id = 50 + {n}", "COMMIT")
    time.sleep(WARM_UP)

    app.outsider.execute("UPDATE disk SET back_at = now() + '600ms'")
    time.sleep(0.6)
    app.goes_on("write", 24)

    backends = "SELECT pid FROM pg_stat_activity WHERE datname = %s AND usename = %s"
    pids = [pid for (pid,) in app.server.sql(backends, [app.database, USER])]
    try:
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(0.6)
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
    app.goes_on("write", 24)
    app.assert_left_alone()


def dump_and_restore(folder, app):
    run = partial(app.proxy.run, user=USER, database=app.database)
    with app.holding("LOCK orders"):
        dump = app.start(run, "pg_dump", "--format=directory", "--jobs=3", "--file", folder)
        app.wait_for_lock_wait()
        time.sleep(1.2)
    dump.result()
    for how in ("--jobs=3", "--single-transaction"):
        app.outsider.execute("DELETE FROM items")
        run("pg_restore", "--clean", "--schema=public", how, "--dbname", app.database, folder)
        assert app.outsider.execute(READ).fetchall() == [(0,)]
    app.assert_left_alone()


def migration_behind_a_reader(tool, folder, app):
    app.traffic("health check", "SELECT 1")
    with app.holding("SELECT FROM items"):
        migration = app.start(migrate, tool, app, folder)
        app.wait_for_lock_wait()
        time.sleep(1.2)
    assert migration.result().returncode == 0, migration.result().stderr
    assert migrated(app) == {"orders", "items"}
    app.assert_left_alone()


def test_pauses_and_tools_on_a_quiet_database_are_left_alone(protected, play, tmp_path):
    """The tools wait for longer than their timeout. A pause is the whole server's, so it has a
    proxy to itself."""
    tools = [
        partial(dump_and_restore, tmp_path / "dump"),
        partial(migration_behind_a_reader, "django", tmp_path),
        partial(migration_behind_a_reader, "alembic", tmp_path),
    ]
    play(
        {
            protected("--protect", "--timeout", "1s"): tools,
            protected(*FLAGS): [disk_then_server_pauses],
        }
    )
