"""Postgres's own programs work through the proxy as they do on a direct connection."""

import random
import re
import signal
import subprocess

import pytest

from tests.support.wait import wait_until

TAG = "/*route='tools',timeout='1min'*/"
tagged_and_not = pytest.mark.parametrize("tag", ["", TAG], ids=["untagged", "tagged"])

SCRIPT = r"""
\set VERBOSITY verbose
CREATE TABLE pets (id int PRIMARY KEY, name text) {tag};
INSERT INTO pets VALUES (1, 'Žofka'), (2, NULL) RETURNING * {tag};
INSERT INTO pets VALUES (1, 'twin') {tag};
SELECT 'é', missing FROM pets {tag};
SELEC 1 {tag};
\d pets
\dt
SELECT 1 AS a \; SELECT 2 AS b {tag};
SELECT name FROM pets {tag} \gdesc
BEGIN {tag};
UPDATE pets SET name = 'Rex' WHERE id = 2 {tag};
SAVEPOINT before {tag};
SELECT 1 / 0 {tag};
SELECT 'in a failed transaction' {tag};
ROLLBACK TO before {tag};
COMMIT {tag};
DO $$ BEGIN RAISE NOTICE 'hello'; END $$ {tag};
VACUUM pets {tag};
CREATE INDEX CONCURRENTLY ON pets (name) {tag};
COPY pets FROM STDIN {tag};
3	Tom
\.
COPY pets TO STDOUT {tag};
\set FETCH_COUNT 2
SELECT * FROM pets ORDER BY id {tag};
\unset FETCH_COUNT
SHOW statement_timeout;
DROP TABLE pets {tag};
"""

SCHEMA = """
CREATE TABLE authors (id serial PRIMARY KEY, name text NOT NULL);
CREATE TABLE books (id serial PRIMARY KEY, author int REFERENCES authors, blurb text, cover bytea);
INSERT INTO authors (name) SELECT 'Åuthor ' || n FROM generate_series(1, 100) n;
INSERT INTO books (author, blurb, cover)
    SELECT n % 100 + 1, E'/*timeout=0ms*/\\t\\n' || repeat(md5(n::text), 8), sha256(n::text::bytea)
    FROM generate_series(1, 5000) n;
CREATE INDEX ON books (author);
CREATE MATERIALIZED VIEW counts AS SELECT author, count(*) FROM books GROUP BY 1;
CREATE FUNCTION one() RETURNS int LANGUAGE sql AS $$ SELECT 1 /*timeout='0ms'*/ $$;
COMMENT ON TABLE books IS '/*deadline=1000000000*/';
SELECT lo_from_bytea(4242, convert_to(repeat('large ', 50000), 'UTF8'));
"""


def psql(server, database, script):
    done = server.run("psql", "--no-psqlrc", "--file=-", database=database, input=script)
    return done.stdout, done.stderr


def dump(server, database):
    text = server.run("pg_dump", database=database).stdout
    return re.sub(r"(?m)^\\(un)?restrict .*$", "", text)  # The key is random.


@tagged_and_not
def test_psql_prints_the_same(postgres, proxy, database, tag):
    script = SCRIPT.format(tag=tag)
    out, errors = psql(postgres, database, script)
    assert out.endswith("DROP TABLE\n")
    assert re.findall(r"ERROR:  (\w{5})", errors) == ["23505", "42703", "42601", "22012", "25P02"]
    assert psql(proxy, database, script) == (out, errors)


def test_psql_is_stopped_on_time_and_keeps_its_connection(proxy):
    out, errors = psql(
        proxy,
        "postgres",
        r"""
        \timing
        SELECT pg_backend_pid() AS before \gset
        SELECT pg_sleep(5) /*timeout='200ms'*/;
        \echo state :SQLSTATE
        SELECT pg_backend_pid() = :before AS same FROM pg_sleep(0.3) \gset
        \echo same :same
        """,
    )
    assert "state 57014\n" in out
    assert "same t\n" in out
    assert "canceling statement due to statement timeout" in errors
    assert "DETAIL:  pgdeadline:" in errors
    assert 190 <= float(re.findall(r"Time: ([\d.]+) ms", out)[1]) < 4000


@pytest.mark.parametrize("begin", ["", f"BEGIN {TAG};"], ids=["untagged", "tagged"])
def test_psql_large_objects(postgres, proxy, database, tmp_path, begin):
    content = random.Random(1).randbytes(300_000)
    (tmp_path / "in").write_bytes(content)
    script = f"""
        {begin}
        \\lo_import {tmp_path}/in
        \\lo_export :LASTOID {tmp_path}/out
        {begin and "COMMIT;"}
    """
    assert psql(proxy, database, script)[1] == ""
    assert (tmp_path / "out").read_bytes() == content
    stored = postgres.sql("SELECT lo_get(oid) FROM pg_largeobject_metadata", database=database)
    assert stored == [(content,)]


@tagged_and_not
def test_psql_copy_both_ways(postgres, proxy, database, tmp_path, tag):
    rows = "".join(f"{n},naïve {'x' * (n % 200)}\n" for n in range(20_000))
    (tmp_path / "in").write_text(rows)
    (tmp_path / "bad").write_text(f"{rows}not a number,x\n{rows}")
    script = f"""
        CREATE TABLE lines (n int, line text);
        \\copy lines FROM {tmp_path}/bad WITH (FORMAT csv) {tag}
        \\copy lines FROM {tmp_path}/in WITH (FORMAT csv) {tag}
        \\copy (SELECT * FROM lines ORDER BY n) TO {tmp_path}/out WITH (FORMAT csv) {tag}
        DROP TABLE lines;
    """
    printed = psql(proxy, database, script)
    assert (tmp_path / "out").read_text() == rows
    assert "line 20001" in printed[1]
    assert printed == psql(postgres, database, script)


@tagged_and_not
def test_ctrl_c_in_psql_cancels_its_query(postgres, proxy, database, tag):
    query = f"SELECT pg_sleep(50) AS {database} {tag}"
    command = [postgres.program("psql"), "--no-psqlrc", "--command", query]
    env = proxy.env(database=database)
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) as client:
        try:
            sleeping = (
                "SELECT 1 FROM pg_stat_activity WHERE datname = %s AND wait_event = 'PgSleep'"
            )
            wait_until(lambda: postgres.value(sleeping, [database]))
            client.send_signal(signal.SIGINT)
            errors = client.communicate(timeout=20)[1]
        finally:
            client.kill()
    assert "canceling statement due to user request" in errors
    assert "pgdeadline" not in errors
    assert postgres.running(query) == []


@tagged_and_not
@pytest.mark.parametrize("mode", ["simple", "extended", "prepared"])
def test_pgbench_stores_what_it_does_directly(postgres, proxy, database, tmp_path, mode, tag):
    pipeline = (r"\startpipeline", r"\endpipeline") if mode != "simple" else ("", "")
    script = tmp_path / "transfer.sql"
    script.write_text(rf"""
        \set id random(1, 10)
        \set delta random(-5000, 5000)
        SELECT balance FROM accounts WHERE id = :id {tag};
        BEGIN {tag};
        UPDATE accounts SET balance = balance + :delta WHERE id = :id {tag};
        INSERT INTO history VALUES (:id, :delta) {tag};
        END {tag};
        {pipeline[0]}
        INSERT INTO history VALUES (:id, 1) {tag};
        UPDATE accounts SET balance = balance + 1 WHERE id = :id {tag};
        {pipeline[1]}
    """)

    def stored_through(server):
        postgres.sql(
            "DROP TABLE IF EXISTS accounts, history; CREATE TABLE history (id int, delta int);"
            "CREATE TABLE accounts AS SELECT generate_series(1, 10) AS id, 0 AS balance",
            database=database,
        )
        # A thread each, since a thread's blocking Parse could wait for one of its own clients.
        options = ["-n", "-c4", "-j4", "-t25", "--random-seed=7", "-M", mode, "-f", script]
        assert "processed: 100/100" in server.run("pgbench", *options, database=database).stdout
        return postgres.sql("TABLE accounts UNION ALL TABLE history ORDER BY 1, 2", None, database)

    def counted():
        return proxy.metrics().total("pgdeadline_statements_total", route="tools", outcome="ok")

    before = counted()
    assert stored_through(proxy) == stored_through(postgres)
    assert counted() - before >= (500 if tag else 0)


def test_pgbench_loads_and_runs_its_own_tables(postgres, proxy, database):
    proxy.run("pgbench", "--initialize", database=database)
    assert "processed: 40/40" in proxy.run("pgbench", "-c2", "-t20", database=database).stdout
    assert postgres.sql(
        "SELECT count(*), sum(abalance) = (SELECT sum(delta) FROM pgbench_history)"
        " FROM pgbench_accounts",
        database=database,
    ) == [(100_000, True)]


@pytest.mark.parametrize(
    ("dumping", "restoring"),
    [
        (["--format=custom"], ["--single-transaction"]),
        (["--format=directory", "--jobs=3"], ["--jobs=3"]),
    ],
    ids=["serial", "parallel"],
)
def test_pg_dump_and_pg_restore(postgres, proxy, database, servers, tmp_path, dumping, restoring):
    postgres.sql(SCHEMA, database=database)
    original = dump(postgres, database)
    assert "Åuthor 100" in original
    assert dump(proxy, database) == original

    copy = postgres.create_database()
    servers.callback(postgres.drop_database, copy)
    archive = tmp_path / "archive"
    assert proxy.run("pg_dump", *dumping, "--file", archive, database=database).stderr == ""
    assert proxy.run("pg_restore", *restoring, "--dbname", copy, archive).stderr == ""
    assert dump(postgres, copy) == original
