"""Each kind of statement, in each shape that drivers give it, in and out of transactions."""

import pytest

from tests.support.wire import (
    FLUSH,
    SYNC,
    bind,
    close_statement,
    describe_portal,
    describe_statement,
    execute,
    extended,
    parse,
)


def simple(client, sql):
    client.query(sql)


def unnamed(client, sql):
    client.extended(sql)


def prepared(client, sql):
    """psycopg 3, from a statement's sixth run."""
    client.ask(parse(sql, "s1") + SYNC)
    client.ask(bind(statement="s1") + describe_portal() + execute() + SYNC)
    client.ask(close_statement("s1") + SYNC)


def described_first(client, sql):
    """asyncpg and postgres.js."""
    client.ask(parse(sql) + describe_statement() + FLUSH, until="TnE")
    client.ask(bind() + execute() + SYNC)


SHAPES = [simple, unnamed, prepared, described_first]

STATEMENTS = {
    "select": "SELECT id, name, NULL AS nothing FROM items ORDER BY id",
    "select-for-update": "SELECT id FROM items ORDER BY id FOR UPDATE",
    "select-into": "SELECT 1 AS one INTO scratch",
    "insert": "INSERT INTO items VALUES (10, 'ten') RETURNING id;",
    "update": "UPDATE items SET name = upper(name)",
    "delete": "DELETE FROM items WHERE id = 2",
    "merge": "MERGE INTO items USING (VALUES (9)) v(id) ON items.id = v.id "
    "WHEN NOT MATCHED THEN INSERT VALUES (v.id, 'merged')",
    "with": "WITH gone AS (DELETE FROM items RETURNING id) SELECT count(*) FROM gone",
    "values": "(VALUES (1), (2))",
    "explain": "EXPLAIN (COSTS OFF) SELECT 1",
    "copy-to": "COPY (SELECT * FROM items ORDER BY id) TO STDOUT",
    "copy-to-fails-midway": "COPY (SELECT 1 / (3 - n) FROM generate_series(1, 5) n) TO STDOUT",
    "show": "SHOW work_mem",
    "set": "SET work_mem = '9MB'",
    "set-local": "SET LOCAL work_mem = '9MB'",
    "set-reported": "SELECT set_config('application_name', 'renamed', true)",
    "set-transaction": "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
    "set-constraints": "SET CONSTRAINTS ALL IMMEDIATE",
    "empty": "",
    "only-semicolons": " ; ; ",
    "ends-in-line-comment": "SELECT 1 -- timeout='1ms'",
    "notices": "SELECT noisy(n) FROM generate_series(1, 2) n",
    "syntax-error": "SELECT 1 FROM FROM items",
    "syntax-error-at-end": "SELECT 1 +",
    "unterminated-string": "SELECT 'never closed",
    "unterminated-comment": "SELECT 1 /* never closed",
    "unknown-column": "SELECT id,\n       nope FROM items",
    "position-after-non-ascii": "SELECT 'żółć 日本語 🐘', nope FROM items",
    "position-inside-function": "SELECT broken()",
    "invalid-utf8": b"SELECT '\xff\xfe'",
    "missing-parameter": "SELECT $1::int",
    "error-while-planning": "SELECT 1 / 0",
    "error-after-rows": "SELECT 1 / (3 - n) FROM generate_series(1, 5) n",
    "duplicate-key": "INSERT INTO items VALUES (1, 'again')",
    "error-at-commit": "INSERT INTO orders VALUES (404)",
    "raises-57014-itself": "DO $$ BEGIN RAISE 'mine' USING ERRCODE = '57014'; END $$",
    "raises-55P03-itself": "DO $$ BEGIN RAISE 'mine' USING ERRCODE = '55P03'; END $$",
    "create-table": "CREATE TABLE scratch (id int)",
    "vacuum": "VACUUM orders",
    "analyze": "ANALYZE orders",
    "cluster": "CLUSTER",
    "create-index-concurrently": "CREATE INDEX CONCURRENTLY scratch_index ON orders (item)",
    "reindex-concurrently": "REINDEX (CONCURRENTLY) TABLE orders",
    "reindex-schema": "REINDEX SCHEMA vacant",
    "drop-database": "DROP DATABASE IF EXISTS never_made",
    "drop-tablespace": "DROP TABLESPACE IF EXISTS never_made",
    "alter-system": "ALTER SYSTEM RESET geqo_seed",
    "commit-prepared": "COMMIT PREPARED 'never made'",
    "discard-all": "DISCARD ALL",
    "call-that-commits": "CALL insert_and_commit()",
    "do-that-commits": "DO $$ BEGIN INSERT INTO items VALUES (7, 'x'); COMMIT; PERFORM 1/0; END $$",
    "lock": "LOCK TABLE items",
    "declare": "DECLARE c CURSOR FOR SELECT 1",
    "savepoint": "SAVEPOINT a",
    "commit": "COMMIT",
    "rollback-and-chain": "ROLLBACK AND CHAIN",
    "notify": "NOTIFY nobody",
    "several": "INSERT INTO items VALUES (10, 'ten'); SELECT count(*) FROM items",
    "several-second-fails": "INSERT INTO items VALUES (10, 'ten'); SELECT 'é', nope; SELECT 3",
    "several-bad-syntax": "INSERT INTO items VALUES (10, 'ten'); SELEC 2",
    "several-with-commit": "INSERT INTO items VALUES (10, 'ten'); COMMIT; SELECT 1 / 0",
    "several-whole-block": "BEGIN; INSERT INTO items VALUES (10, 'ten'); COMMIT",
    "several-with-vacuum": "SELECT 1; VACUUM orders",
    "several-after-rollback": "ROLLBACK; INSERT INTO items VALUES (10, 'ten')",
    "several-set-isolation": "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; SELECT 1",
    "several-begin-isolation": "BEGIN ISOLATION LEVEL SERIALIZABLE; SELECT 1; COMMIT",
    "pool-reset": "SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL;",
}


@pytest.mark.parametrize("sql", STATEMENTS.values(), ids=STATEMENTS)
def test_a_statement_gets_the_replies_of_a_direct_connection(same, sql):
    @same
    def _(client, tag):
        # Without a tag the proxy only relays, so one shape for each protocol will do.
        for shape in SHAPES if tag("") else [simple, unnamed]:
            shape(client, tag(sql))
            client.look_from_outside()
            client.start_over()

            shape(client, tag("BEGIN"))
            shape(client, tag(sql))
            shape(client, tag("COMMIT"))
            client.look_from_outside()
            client.start_over()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_failed_transaction_refuses_work_and_can_be_left(same, shape):
    @same
    def _(client, tag):
        for way_out in ["ROLLBACK", "COMMIT", "ROLLBACK TO a", "ROLLBACK AND CHAIN", "END"]:
            for sql in ["BEGIN", "UPDATE items SET name = name || '!'", "SAVEPOINT a"]:
                shape(client, tag(sql))
            for sql in ["SELECT 1 / 0", "SELECT 1", "SELEC", "SET work_mem = '9MB'", "", way_out]:
                shape(client, tag(sql))
            shape(client, tag("SELECT count(*) FROM items"))
            shape(client, tag("COMMIT"))
            client.look_from_outside()


@pytest.mark.parametrize("shape", SHAPES)
def test_savepoints_and_chains_keep_their_meaning(same, shape):
    script = """BEGIN; INSERT INTO items VALUES (10, 'kept'); SAVEPOINT a;
        INSERT INTO items VALUES (11, 'undone'); ROLLBACK TO a; SAVEPOINT b;
        INSERT INTO items VALUES (12, 'kept'); RELEASE b; COMMIT AND CHAIN;
        SET TRANSACTION ISOLATION LEVEL SERIALIZABLE; INSERT INTO items VALUES (13, 'undone');
        BEGIN; RELEASE missing; ROLLBACK"""

    @same
    def _(client, tag):
        for sql in script.split(";"):
            shape(client, tag(sql))


@pytest.mark.parametrize("shape", SHAPES)
def test_a_transaction_can_still_choose_its_isolation_and_snapshot(same, shape, direct):
    exporter = direct()
    exporter.run("BEGIN ISOLATION LEVEL REPEATABLE READ")
    snapshot = exporter.value("SELECT pg_export_snapshot()")

    @same
    def _(client, tag):
        shape(client, tag("DECLARE held CURSOR WITH HOLD FOR SELECT 1"))
        shape(client, tag("BEGIN"))
        for sql in ["SHOW work_mem", "FETCH held", "NOTIFY x", "SET CONSTRAINTS ALL IMMEDIATE", ""]:
            shape(client, tag(sql))
        shape(client, tag("LOCK TABLE items IN ACCESS SHARE MODE"))
        shape(client, tag("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY"))
        shape(client, tag(f"SET TRANSACTION SNAPSHOT '{snapshot}'"))
        assert client.value(tag("SHOW transaction_isolation")) == "repeatable read"
        shape(client, tag("COMMIT"))


@pytest.mark.parametrize("shape", SHAPES)
def test_no_snapshot_is_taken_ahead_of_lock_table(same, shape, observer):
    @same
    def _(client, tag):
        shape(client, tag("BEGIN ISOLATION LEVEL REPEATABLE READ"))
        shape(client, tag("LOCK TABLE orders"))
        observer.run("INSERT INTO items VALUES (10, 'after the lock')")
        assert client.value(tag("SELECT count(*) FROM items")) == "4"
        shape(client, tag("COMMIT"))


@pytest.mark.parametrize("shape", SHAPES)
def test_sql_level_prepared_statements_keep_their_error_positions(same, shape):
    @same
    def _(client, tag):
        client.run(tag("CREATE TABLE scratch (id int, doomed int)"))
        shape(client, tag("PREPARE p(int) AS SELECT 'é', $1, doomed FROM scratch"))
        client.run(tag("ALTER TABLE scratch DROP doomed"))
        # The first position is in the prepared text, the others in the EXECUTE itself.
        for sql in [
            "EXECUTE p(1)",
            "EXECUTE p('one')",
            "EXECUTE p(nope)",
            "EXECUTE p(,",
            "EXPLAIN EXECUTE p(1)",
            "CREATE TABLE scratch_copy AS EXECUTE p(1)",
            "EXECUTE missing",
        ]:
            shape(client, tag(sql))
            shape(client, tag("BEGIN"))
            shape(client, tag(sql))
            shape(client, tag("ROLLBACK"))
        client.ask(bind("1", statement="p") + execute() + SYNC)


@pytest.mark.parametrize("shape", SHAPES)
def test_sql_level_cursors_work(same, shape):
    script = """BEGIN; DECLARE c SCROLL CURSOR FOR SELECT id FROM items ORDER BY id; FETCH 2 c;
        MOVE BACKWARD 1 c; FETCH ALL c; DECLARE held CURSOR WITH HOLD FOR SELECT 1; COMMIT;
        FETCH c; FETCH held; DECLARE other CURSOR WITH HOLD FOR SELECT 2;
        SELECT name, statement FROM pg_cursors ORDER BY name; CLOSE ALL"""

    @same
    def _(client, tag):
        for sql in script.split(";"):
            shape(client, tag(sql))


def test_create_database_works_in_both_protocols(same, postgres):
    quick = "STRATEGY FILE_COPY" if postgres.major >= 15 else ""

    @same
    def _(client, tag):
        create = tag(f"CREATE DATABASE scratch_database {quick}")
        assert client.query(create).commands == ["CREATE DATABASE"]
        # 42P04 comes only after the check for a transaction block.
        assert client.ask(extended(create) + SYNC).sqlstates == ["42P04"]
        assert client.extended(tag("DROP DATABASE scratch_database")).errors == []
