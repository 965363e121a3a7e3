import pglast
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgdeadline.sql.reader import dialect, read_in_full
from pgdeadline.sql.statement import Command, Kind, SetLocal, Value
from tests.support.reading import read_statement

UTF8 = dialect("UTF8", True)

# One text a line. All but the last group are valid SQL.
CLASSES = {
    (Kind.DATA, SetLocal.ANYWHERE): """
        SELECT 1
        (SELECT 1) UNION (SELECT 2)
        INSERT INTO t VALUES (';')
        UPDATE t SET statement_timeout = 5
        DELETE FROM t
        MERGE INTO t USING s ON true WHEN MATCHED THEN DELETE
        WITH a AS (SELECT 1) TABLE a
        VALUES (1)
        TABLE t
        EXPLAIN ANALYZE SELECT 1
        COPY t TO STDOUT
        EXECUTE p(1)
        FETCH ALL FROM c
        MOVE c
        SELECT current_setting('app.user'), a_setting FROM user_settings
        SELECT set_config('app.user', $1, true)
        SELECT pg_advisory_lock(1)
        SELECT pg_advisory_unlock(id), name FROM t
        SELECT pg_advisory_unlock(1), (SELECT slow())
        SELECT pg_advisory_unlock(1) AND slow()
        SELECT pg_advisory_unlock(1) IS DISTINCT FROM true, slow()
        SELECT pg_advisory_unlock(1) INTO t
        SELECT pg_advisory_unlock(id) FROM t FOR UPDATE
        SELECT pg_advisory_unlock(id) FROM t UNION SELECT slow()
        SELECT mine.pg_advisory_unlock(1)
        SELECT * FROM pg_advisory_unlock(1), t
        SELECT * FROM t WHERE pg_advisory_unlock(1)
        WITH a AS (DELETE FROM t) SELECT pg_advisory_unlock(1)
        SELECT pg_cancel_backend(pid), slow() FROM pg_stat_activity
        SELECT pid FROM pg_stat_activity
        SELECT pg_advisory_unlock(1), pg_sleep(5)
        BEGIN; SET LOCAL work_mem = '1GB'; SELECT 1; COMMIT
        CALL p(); SHOW work_mem
        DECLARE c CURSOR FOR SELECT 1; FETCH c
        SELECT 1; PREPARE p AS SELECT 1
        SELECT 1; NOTIFY c""",
    (Kind.DATA, SetLocal.IN_BLOCK): """
        CALL p()
        CALL p();;
        DO $$ BEGIN COMMIT; END $$
        SELECT now() = statement_timestamp()
        DO /*lock_timeout=1s*/ 'BEGIN END'
        DECLARE c CURSOR FOR SELECT 1""",
    (Kind.DATA, SetLocal.NEVER): """
        SELECT current_setting('statement_timeout')
        SELECT setting FROM pg_settings WHERE name = 'lock_timeout' FOR UPDATE
        DO $$ BEGIN PERFORM current_setting('lock_timeout'); END $$
        SELECT current_setting($1)
        SELECT 1; SHOW ALL
        SELECT set_config('statement_timeout', '5s', false)
        SELECT 1, 2, pg_catalog."set_config"('Lock_Timeout'::text, '5s', true)
        SELECT set_config($1, $2, true)
        SELECT set_config('lock' || '_timeout', '0', true)
        SELECT set_config(E'lock\\x5ftimeout', '0', true)
        SELECT set_config('a.b', set_config('lock_timeout', '1s', true), true)
        UPDATE pg_settings SET setting = '0' WHERE name = $1
        WITH a AS (SELECT 1) UPDATE ONLY pg_catalog.pg_settings SET setting = '0'
        DO $$ BEGIN SET LOCAL Statement_Timeout = 0; END $$
        DO 'BEGIN RESET ALL; END'
        SET lock_timeout = '1s'; SELECT 1
        SELECT 1; RESET ALL
        SAVEPOINT a; SELECT 1
        SELECT 1; RELEASE a
        ROLLBACK TO a; SELECT 1
        SELECT 1; VACUUM
        SELECT 1; DISCARD ALL
        COPY t FROM STDIN (FREEZE)""",
    (Kind.UTILITY, SetLocal.ANYWHERE): """
        CREATE TABLE database (system int)
        CREATE INDEX ON t (a)
        PREPARE p AS SELECT 1
        PREPARE transaction AS SELECT 1
        CREATE INDEX "concurrently" ON t (a)
        CREATE TABLE t AS SELECT 1
        ALTER TABLE t SET TABLESPACE s
        DROP TABLE t
        TRUNCATE t
        GRANT ALL ON DATABASE d TO r
        REVOKE r FROM s
        COMMENT ON DATABASE d IS 'x'
        SECURITY LABEL ON TABLE t IS 'x'
        REASSIGN OWNED BY a TO b
        IMPORT FOREIGN SCHEMA a FROM SERVER s INTO b
        REFRESH MATERIALIZED VIEW CONCURRENTLY v
        CREATE RULE r AS ON INSERT TO t DO (NOTIFY a; SELECT 1;)
        CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; END
        CREATE OR REPLACE PROCEDURE p() BEGIN ATOMIC SELECT 1 AS end; SELECT 1 case; END
        CREATE PROCEDURE p() BEGIN ATOMIC END
        CREATE VIEW v AS SELECT begin atomic FROM t
        BEGIN; ALTER TABLE t ADD a int; COMMIT
        LOCK t; ANALYZE t""",
    (Kind.UTILITY, SetLocal.IN_BLOCK): """
        LOCK TABLE t
        ANALYZE t
        ANALYSE
        REINDEX TABLE t
        REINDEX (VERBOSE) INDEX i
        CLUSTER t
        SET CONSTRAINTS ALL IMMEDIATE""",
    (Kind.UTILITY, SetLocal.NEVER): """
        BEGIN
        START TRANSACTION ISOLATION LEVEL SERIALIZABLE, READ ONLY
        SAVEPOINT prepared
        SHOW statement_timeout
        LISTEN c
        NOTIFY c
        CHECKPOINT
        LOAD 'x'
        VACUUM ANALYZE t
        CREATE UNIQUE INDEX CONCURRENTLY ON t (a)
        DROP INDEX CONCURRENTLY i
        ALTER TABLE t DETACH PARTITION p CONCURRENTLY
        REINDEX TABLE CONCURRENTLY t
        REINDEX (VERBOSE, CONCURRENTLY) TABLE t
        REINDEX SCHEMA s
        REINDEX (VERBOSE) DATABASE d
        REINDEX SYSTEM d
        CREATE DATABASE d
        ALTER DATABASE d SET TABLESPACE s
        DROP TABLESPACE s
        ALTER SUBSCRIPTION s REFRESH PUBLICATION
        ALTER SYSTEM SET work_mem = '1MB'
        ALTER ROLE r SET statement_timeout FROM CURRENT
        CREATE FUNCTION f() RETURNS int SET lock_timeout FROM CURRENT RETURN 1
        BEGIN; SET work_mem = '1MB'; COMMIT""",
    (Kind.CLEANUP, SetLocal.NEVER): """
        COMMIT
        END WORK
        ROLLBACK AND CHAIN
        ABORT
        ROLLBACK WORK TO SAVEPOINT a
        RELEASE a
        PREPARE TRANSACTION 'x'
        COMMIT PREPARED 'x'
        ROLLBACK PREPARED 'x'
        SET work_mem = '1MB'
        SET constraints.mine = 1
        SET TRANSACTION SNAPSHOT 'x'
        RESET ALL
        DISCARD ALL
        CLOSE c
        DEALLOCATE p
        ; /* nothing */ ; -- at all
        SELECT pg_advisory_unlock(-1, $2::int4)
        SELECT pg_catalog.pg_advisory_unlock_shared('12'::bigint) AS "was held"
        SELECT pg_advisory_unlock(CAST($1 AS BIGINT)) AS a, pg_advisory_unlock(2) b
        SELECT pg_advisory_unlock_all(); CLOSE ALL; UNLISTEN *; RESET ALL;""",
    (Kind.RELEASING, SetLocal.NEVER): """
        SELECT pg_advisory_unlock(id) FROM t
        SELECT pg_advisory_unlock(slow())
        SELECT pg_advisory_unlock_all() FROM t
        SELECT pg_advisory_unlock(3, hashtext('job')) AS t0a1b
        SELECT pg_advisory_unlock(('x' || substr(md5($1), 1, 16))::bit(64)::bigint) AS unlocked
        SELECT "pg_catalog"."pg_advisory_unlock"(1)::text, 1
        SELECT CASE WHEN pg_advisory_unlock(1) THEN 1 ELSE 0 END
        SELECT * FROM pg_advisory_unlock($1) AS result
        SELECT pg_cancel_backend($1);
        SELECT count(pg_terminate_backend(pid, 100)) FROM pg_stat_activity WHERE datname = 'a'
        SELECT a.pid, query, pg_cancel_backend(a.pid) FROM pg_stat_activity a WHERE pid IN (1, 2)
        ROLLBACK; SELECT pg_advisory_unlock(hashtext('job'))""",
    (Kind.REPLICATION, SetLocal.NEVER): """
        IDENTIFY_SYSTEM
        START_REPLICATION SLOT s LOGICAL 0/0 ("a" '1')
        BASE_BACKUP (LABEL 'x')""",
}
CASES = [
    (line.strip(), *expected)
    for expected, lines in CLASSES.items()
    for line in lines.strip().splitlines()
]


def read(sql):
    statement = read_statement(sql.encode(), UTF8)
    assert statement == read_in_full(sql.encode(), UTF8)
    return statement


@pytest.mark.parametrize(("sql", "kind", "set_local"), CASES)
def test_kind_and_set_local(sql, kind, set_local):
    for spelling in (sql, sql.lower(), f"/* a */\r\n{sql}\n;"):
        statement = read(spelling)
        assert (statement.kind, statement.set_local) == (kind, set_local)


@pytest.mark.parametrize("sql", ["FROBNICATE", "SELECT 'a", "SELECT 1 /*", "SELECT $$", "\ufeffx"])
def test_doubt_means_never(sql):
    assert read(sql).set_local is SetLocal.NEVER


FIELDS = {
    "in_block_after": {
        True: ["BEGIN", "COMMIT AND CHAIN", "ABORT WORK AND CHAIN", "COMMIT; BEGIN; SELECT 1"],
        False: ["END", "COMMIT AND NO CHAIN", "BEGIN; ROLLBACK", "PREPARE TRANSACTION 'x'"],
        None: ["", "SELECT 1", "ROLLBACK TO a", "COMMIT PREPARED 'x'"],
    },
    "ends_transaction": {
        True: ["COMMIT AND CHAIN", "ROLLBACK; BEGIN"],
        False: ["BEGIN", "ROLLBACK TO a", "ROLLBACK PREPARED 'x'"],
    },
    "commits": {
        True: ["END", "COMMIT PREPARED 'x'", "PREPARE TRANSACTION 'x'", "COMMIT; BEGIN"],
        False: ["ROLLBACK", "ROLLBACK PREPARED 'x'", "CALL p()"],
    },
    "commits_midway": {
        True: ["CALL p()", "DO ''", "DROP INDEX CONCURRENTLY i", "COMMIT; SELECT 1"],
        False: ["COMMIT;", "SELECT 1; SELECT 2", "REFRESH MATERIALIZED VIEW CONCURRENTLY v"],
    },
    "takes_snapshot": {
        True: ["SELECT 1; BEGIN", "DROP TABLE t", "DECLARE c CURSOR FOR SELECT 1"],
        False: ["", "BEGIN; SELECT 1", "LOCK t", "FETCH c", "RESET x; SELECT 1", "SHOW x"],
    },
    "copy_in": {
        True: ["COPY t (a) FROM stdin", "SELECT 1; COPY BINARY t FROM STDOUT"],
        False: ["COPY (SELECT * FROM stdin) TO STDOUT", "COPY t FROM 'stdin'", "SELECT FROM stdin"],
    },
    "changes_dialect": {
        True: [
            "SET NAMES 'SJIS'",
            "SET LOCAL standard_conforming_strings TO off",
            'RESET "Client_Encoding"',
            "RESET ALL",
            "DISCARD ALL",
            "SELECT set_config('client_encoding', $1, false)",
            "DO $$ BEGIN SET client_encoding = 'GBK'; END $$",
        ],
        False: ["SHOW client_encoding", "ALTER ROLE r SET client_encoding = 'GBK'", "SET a = 1"],
    },
    "timeout_set": {
        Value.ZERO: [
            *(
                f"SET statement_timeout = {zero}"
                for zero in ("0", "'0'", "'0 ms'", "-0", "0.0", "'0x0'", '"0s"', "'100us'", "$$0$$")
            ),
            'SET SESSION "STATEMENT_TIMEOUT" TO 0',
            "RESET ALL; SET statement_timeout = 0; SET lock_timeout = 5",
            "SELECT pg_catalog.set_config('statement_timeout', '0'::text, 'f')",
        ],
        Value.DEFAULT: [
            "SET statement_timeout TO DEFAULT",
            "SET statement_timeout = 0; RESET statement_timeout",
            "RESET ALL",
            "DISCARD ALL",
        ],
        Value.OTHER: [
            "SET statement_timeout = 1",
            "SELECT set_config('statement_timeout', coalesce($1, '0'), false)",
        ],
        None: [
            "SET LOCAL statement_timeout = 0",
            "SET lock_timeout = 0",
            "SET statement_timeout.mine = 0",
            "ALTER ROLE r SET statement_timeout = 0",
            "PREPARE p AS SELECT set_config('statement_timeout', '0', false)",
        ],
    },
    "limit_choices": {
        ((1, Value.OTHER),): [
            "SET /* why */ lock_timeout = 999",
            "SET lock_timeout = 999; RESET lock_timeout",
            "SELECT set_config('lock_timeout'::text, '999', 'f')",
            "SELECT set_config('lock_timeout', $1, $2)",
            "SELECT set_config('lock_timeout', '9', false), set_config('lock_timeout', '1', true)",
            "CREATE TABLE t AS SELECT set_config('lock_timeout', '999', false)",
            f"SELECT {'1,' * 9000} set_config('lock_timeout', '999', false)",
            "DO $$BEGIN SET lock_timeout TO 999; END$$",
        ],
        ((0, Value.ZERO),): ["SET statement_timeout = 0"],
        ((0, Value.OTHER), (1, Value.OTHER)): [
            "SELECT set_config($1, $2, false)",
            "SELECT set_config((SELECT name FROM t), f(1, true), $1)",
        ],
        ((0, Value.DEFAULT), (1, Value.DEFAULT)): ["RESET ALL", "DISCARD ALL"],
        (): [
            "SHOW lock_timeout",
            "SET LOCAL lock_timeout = 999",
            "SELECT set_config($1, f($2, 1), true), set_config('role', 'a', false)",
            "SELECT current_setting('lock_timeout'), set_config('lock_timeout', '2s', true)",
            "CREATE FUNCTION f() RETURNS text RETURN set_config('lock_timeout', '1', false)",
            "ALTER ROLE r SET lock_timeout = 999",
        ],
    },
    "timeout_set_locally": {
        Value.ZERO: [
            "SET LOCAL statement_timeout = 0",
            "SELECT set_config('statement_timeout','0',true)",
        ],
        Value.OTHER: ["SET LOCAL statement_timeout = '1s'"],
        Value.DEFAULT: ["SET LOCAL statement_timeout TO DEFAULT"],
        None: ["SET LOCAL statement_timeout = 0; SET statement_timeout = 5"],
    },
    "prepares": {
        (b"p",): ["PREPARE P (int) AS SELECT $1"],
        (b'A"b',): ['PREPARE "A""b" AS SELECT 1', 'PREPARE U&"\\0041""\\+000062" AS SELECT 1'],
        (("É" * 31).encode(),): [f"PREPARE {'É' * 400} AS SELECT 1"],
        (): ["PREPARE TRANSACTION 'x'"],
    },
    "executes": {
        (b"p",): [
            "EXECUTE P(1)",
            "EXPLAIN EXECUTE p",
            "EXPLAIN (ANALYZE, FORMAT JSON) EXECUTE p",
            "CREATE TEMP TABLE t (a) AS EXECUTE p",
            "EXPLAIN ANALYZE CREATE TABLE t AS EXECUTE p",
        ],
        (): [
            "GRANT EXECUTE ON FUNCTION f TO r",
            "CREATE TRIGGER g AFTER INSERT ON t WHEN (true) EXECUTE FUNCTION f()",
            "CREATE TABLE t AS SELECT 1 AS execute FROM s",
        ],
        (b"p",) * 1000: ["EXECUTE p;" * 1500],
    },
    "deallocates": {
        (b"",): ["DEALLOCATE ALL", "DEALLOCATE PREPARE ALL", "DISCARD ALL"],
        (b"all",): ['DEALLOCATE "all"'],
        (b"prepare", b"p"): ["DEALLOCATE prepare; DEALLOCATE PREPARE p"],
        (): ["DISCARD PLANS"],
    },
}


@pytest.mark.parametrize("field", FIELDS)
def test_field(field):
    for expected, texts in FIELDS[field].items():
        for sql in texts:
            assert getattr(read(sql), field) == expected, sql


PARSED_COMMANDS = {
    "BEGIN": Command.BEGIN,
    "START": Command.BEGIN,
    "COMMIT": Command.COMMIT,
    "PREPARE": Command.COMMIT,
    "ROLLBACK": Command.ROLLBACK,
    "SAVEPOINT": Command.SAVEPOINT,
    "RELEASE": Command.RELEASE,
    "ROLLBACK_TO": Command.ROLLBACK_TO,
}
DATA_NODES = "Select Insert Update Delete Merge Explain Copy Execute Fetch Call Do DeclareCursor"
CLEANUP_NODES = "VariableSet Discard ClosePortal Deallocate Unlisten"


def parsed(node):
    """The command and kind, by Postgres's own parser."""
    name = type(node).__name__.removesuffix("Stmt")
    if name == "Transaction":
        command = PARSED_COMMANDS.get(node.kind.name.removeprefix("TRANS_STMT_"), Command.OTHER)
        opens = command in (Command.BEGIN, Command.SAVEPOINT)
        return command, Kind.UTILITY if opens else Kind.CLEANUP
    if name in DATA_NODES.split():
        return Command.OTHER, Kind.DATA
    return Command.OTHER, Kind.CLEANUP if name in CLEANUP_NODES.split() else Kind.UTILITY


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    st.lists(
        st.sampled_from(
            [
                sql
                for sql, kind, _ in CASES
                if kind not in (Kind.REPLICATION, Kind.RELEASING) and "unlock" not in sql
            ]
        ),
        max_size=20,
    ),
    st.sampled_from(["\n;", "\n;;", "\n/*;'*/;--;'\n"]),
)
def test_commands_and_kind_agree_with_postgress_parser(texts, separator):
    sql = separator.join(texts)
    expected = [parsed(raw.stmt) for raw in pglast.parse_sql(sql)]
    statement = read(sql)
    assert statement.commands == tuple(command for command, _ in expected[:16])
    assert statement.kind is max(
        (kind for _, kind in expected), key=lambda kind: kind.value, default=Kind.CLEANUP
    )
