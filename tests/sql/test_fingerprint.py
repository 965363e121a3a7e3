"""Which texts share a fingerprint, what its text shows, and that all ways to it agree."""

import hashlib
import random
import sys

import pytest

from pgdeadline.sql import fingerprint as module
from pgdeadline.sql.fingerprint import MAX_SHOWN, FingerprintReader, fingerprint_of
from pgdeadline.sql.known import MAX_CACHE, MAX_KNOWN_TEXT, known_texts
from pgdeadline.sql.lexer import Lexer
from pgdeadline.sql.reader import dialect
from pgdeadline.sql.shape import MAX_TOKENS
from pgdeadline.sql.text_reader import read_text

UTF8 = dialect("UTF8", True)
DIALECTS = [UTF8, dialect("UTF8", False), dialect("SJIS", True), dialect("SJIS", False)]


def of(sql):
    return fingerprint_of(sql.encode(), UTF8)


@pytest.fixture(autouse=True)
def empty_cache():
    known_texts.clear()


def known_fingerprint(text, dialect):
    known, _ = known_texts.find(text, dialect)
    return known and known.fingerprint


def token_by_token(text, dialect):
    """The shape, with no cache and no skimming."""
    lexer = Lexer(text, dialect, lambda comment: None)
    feeder = module._Feeder(lexer)
    for token in filter(None, lexer.tokens()):
        feeder.feed(token)
    feeder.shape.end_command()
    return feeder.shape.tokens


def id_of(tokens):
    shape = "".join(f"{token}\0" for token in tokens)
    return hashlib.sha256(shape.encode(errors="replace")).hexdigest()[:12]


def steps(text):
    reader, count = FingerprintReader(text, UTF8), 1
    while reader.step() is None:
        count += 1
    return count


# Users have these ids in their files. If this test fails, mend the code and leave the table.
PINNED = [
    ("1f427baa9d15", "SELECT 1", "select $0"),
    ("8cbaa977691b", "BEGIN; COMMIT;", "begin ; commit"),
    ("434476a25cbc", 'SELECT "T".a FROM "T" WHERE b=-1', 'select "T . a from "T where b = $0'),
    ("eece525afff0", "SELECT a - 1, a <= +2, a #- $1", "select a - $0 , a < = $0 , a #- $0"),
    ("cf2370de64e0", "SELECT a IS NOT NULL, NULL, a::int", "select a is not null , $0 , a :: int"),
    ("a74f493e1e69", "SELECT a IN (1, b, 2, b)", "select a in ( $0 , b )"),
    ("e8172f00122f", "SELECT (a, b) IN ((1, 2), (3, 4))", "select ( a , b ) in ( ( $0 ) )"),
    ("15d2ca7fed67", "SELECT ARRAY[1, 2], ARRAY[a, 1, 2]", "select $0 , array [ a , $0 ]"),
    ("aaf3e3eff2c2", "SELECT DATE 'x', CAST(1 AS text), 'x'::uuid", "select $0 , $0 , $0"),
    ("c2515ce340e0", "INSERT INTO t VALUES (1, DEFAULT), (2, 3)", "insert into t values ( $0 )"),
    ("59dd5ebb00bf", "VALUES (1, now()), (2, now())", "values ( $0 , now ( ) )"),
    ("3a4e5110b490", "ROLLBACK TO SAVEPOINT s1", "rollback to savepoint $0"),
    ("7a8fd5b0e8c1", "FETCH FORWARD 10 FROM c", "fetch forward $0 from $0"),
    ("bd9e06dfadaa", "EXECUTE p(1, 'a')", "execute $0 ( $0 , $0 )"),
    ("c1455a9bffbc", "ALTER TABLE t ADD a int NOT NULL", "alter table t add a int not null"),
    ("6506305debc7", "DO $$ BEGIN END $$", "do $0"),
    ("bf303379dd5c", 'SELECT Größe FROM "表"', 'select größe from "表'),
]


@pytest.mark.parametrize(("id", "sql", "shape"), PINNED)
def test_ids_never_change(id, sql, shape):
    assert of(sql).id == id == id_of(shape.split())


VALUES = r"""$1 | $22::int | 0 | -1 | + 1.5e-3 | - -.5 | 0x1F | 1_000 | NULL | true | False | ''
    | 'a''b' | E'\'' | U&'\0041' | B'01' | x'ff' | N'a' | $$'$$ | $a$ $$ $a$ | '2030'::timestamptz
    | '1'::timestamp(3) with time zone | 1::double precision | '{}'::"s"."T"[] | 1::numeric(9, 2)
    | 'a'::character varying(9)::text | DATE '2030-01-01' | TIMESTAMP WITH TIME ZONE 'now'
    | INTERVAL '1' DAY TO SECOND | CAST($1::text AS "public"."Role") | -CAST(1 AS numeric(9, 2))
    | ARRAY[] | ARRAY[1, -2] | ARRAY['a', NULL]::text[] | ARRAY[[1], [2]] | array[ARRAY[1]]"""
VALUES = [*(value.strip() for value in VALUES.split("|")), "9" * 300, "'a'\n'b'"]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT {0}",
        "SELECT a - {0}, f({0}, {0}) FROM t WHERE a = {0} AND b < {0} LIMIT {0} OFFSET {0}",
        "SELECT CASE WHEN {0} THEN {0} ELSE {0} END, a BETWEEN {0} AND {0}, NOT {0}",
        "SELECT a IS DISTINCT FROM {0}, a AT TIME ZONE {0}, a #- {0}, a[{0}]",
        "SELECT a IN ({0}, {0}), a = ANY({0})",
        "INSERT INTO t VALUES ({0}, f({0})), ({0}, f($1)) RETURNING id",
    ],
)
def test_every_value_equals_a_parameter(sql):
    expected = of(sql.format("$1"))
    for value in VALUES:
        assert of(sql.format(value)).id == expected.id, value


# Each line is one query, and no two lines are the same query.
FAMILIES = """
SELECT a FROM t1 | select A/* x /* y */ */from\tT1 ; | ;SELECT a FROM t1;; -- z
SELECT a FROM t2
SELECT a FROM "T1"
SELECT a FROM t1; SELECT 1 | SELECT a FROM t1;;SELECT 2;
SELECT a - 1 | SELECT a-1 | SELECT a - -1
SELECT a + 1 | SELECT a+$1
SELECT t.limit - 1
SELECT t.limit + 1
SELECT f() - 1
SELECT f() + 1
SELECT -a
SELECT a
SELECT a::int
SELECT a::text
SELECT t.null
SELECT t.true
SELECT a IS NULL
SELECT a IS NOT NULL
SELECT a IS TRUE
SELECT a IS FALSE
SELECT a IS NOT TRUE
SELECT a # 1 | SELECT a # -1
SELECT a #- '{b}'
SELECT a ? 'b'
SELECT f(1)
SELECT f(1, 2)
SELECT a IN (1) | SELECT a in(1,2,3) | SELECT a IN ($1, 'b', NULL)
SELECT a NOT IN (1, 2)
SELECT a IN (1, b) | SELECT a IN (1, 2, b, 3)
SELECT a IN (1, c)
SELECT a IN (lower('a')) | SELECT a IN (lower('a'), lower('b'))
SELECT a IN (SELECT b, c, c)
SELECT a IN (SELECT b, c)
SELECT a IN (ROW(1, 2)) | SELECT a IN (ROW(1, 2), ROW(3, 4))
VALUES (1, 2) | VALUES (1, 2), (DEFAULT, 4), (NULL, 'a')
VALUES (1, 2), ((SELECT f()), 2) | VALUES (1, 2), ((SELECT f()), 2), (3, 4)
SELECT FROM (VALUES (1)) v, (SELECT) w | SELECT FROM (VALUES (1), (2)) v, (SELECT) w
INSERT INTO t VALUES (1) ON CONFLICT DO NOTHING | INSERT INTO t VALUES(1),(2)ON CONFLICT DO NOTHING
INSERT INTO t VALUES (1)
UPDATE t SET a = DEFAULT
UPDATE t SET a = NULL | UPDATE t SET a = 1
SAVEPOINT a | SAVEPOINT "s1_x2"
RELEASE a | RELEASE b
ROLLBACK TO a | ROLLBACK TO b
ROLLBACK WORK TO SAVEPOINT a | ROLLBACK WORK TO SAVEPOINT b
ROLLBACK WORK
ROLLBACK AND CHAIN
DECLARE a CURSOR FOR TABLE t1 | DECLARE "b" CURSOR FOR TABLE t1
DECLARE a CURSOR FOR TABLE t2
FETCH 5 FROM a | FETCH -1 FROM b
MOVE ABSOLUTE 5 IN a | MOVE ABSOLUTE -5 IN b
CLOSE a | CLOSE "all"
CLOSE ALL
DELETE FROM t WHERE CURRENT OF a | DELETE FROM t WHERE CURRENT OF b
PREPARE a AS SELECT 1 | PREPARE b AS SELECT $1
PREPARE TRANSACTION 'a' | PREPARE TRANSACTION 'b'
EXECUTE a | EXECUTE b
EXPLAIN (ANALYZE) EXECUTE a | EXPLAIN (ANALYZE) EXECUTE b
CREATE TABLE t AS EXECUTE a | CREATE TABLE t AS EXECUTE b
DEALLOCATE a | DEALLOCATE _pg3_1
DEALLOCATE ALL
CREATE TABLE t (a int NULL)
CREATE TABLE t (a int NOT NULL)
CREATE TABLE t (a int DEFAULT NULL) | CREATE TABLE t (a int DEFAULT -1)
"""


def test_what_is_the_same_query_and_what_is_not():
    seen = {}
    for line in FAMILIES.strip().splitlines():
        ids = {of(sql).id for sql in line.split(" | ")}
        assert len(ids) == 1, line
        assert seen.setdefault(ids.pop(), line) == line


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        *[(each, "表A1ソ") for each in ("SJIS", "EUC_JP", "GB18030", "SHIFT_JIS_2004")],
        ("BIG5", "功A" * 200),
        ("LATIN1", "É" * 300),
        ("KOI8R", "Ёж"),
    ],
    ids=range(7),
)
def test_the_encoding_does_not_matter(encoding, name):
    sql = f"""SELECT {name}, "{name}", U&"\\0E01" FROM t WHERE a = E'{name}' /* {name} */"""
    other = dialect(encoding, True)
    found = fingerprint_of(sql.encode(other.codec), other)
    assert (found.id, found.text) == (of(sql).id, of(sql).text)


@pytest.mark.parametrize(
    ("sql", "text"),
    [
        ("/*a*/ Select  A,b\nFROM Shown WHERE c=-1; --x", "Select A,b FROM Shown WHERE c=?"),
        ("SELECT 'a' , f('b') FROM s WHERE c IN (1, 2)", "SELECT ? , f(?) FROM s WHERE c IN (...)"),
        ("INSERT INTO shown VALUES (1, 2), (3, 4)", "INSERT INTO shown VALUES (...)"),
        ("ALTER ROLE shown PASSWORD 'secret'", "ALTER ROLE shown PASSWORD ?"),
        ('ALTER USER shown PASSWORD "secret"', "ALTER USER shown PASSWORD ?"),
        ("DO LANGUAGE shown $a$ secret $a$", "DO LANGUAGE shown ?"),
        ("SELECT shown, 'O'Brien', 'secret'", "SELECT shown, ? ..."),
        ("SELECT shown IN (1, 2, 'a') secret '", "SELECT shown IN (...) ..."),
        ("""SELECT shown, "a = 'secret' AND "b" = "c""", "SELECT shown, ..."),
        ('SELECT "a\x1b[2J\n\u202e" FROM shown', 'SELECT "a?[2J??" FROM shown'),
    ],
)
def test_the_text(sql, text):
    assert of(sql).text == text


def test_a_text_that_is_cut_anywhere_shows_no_literal():
    whole = (
        rb"""SELECT "a", 'Z''Z', E'Z\'Z', $t$Z$$Z$t$, 77.7e+77, 0x7Z, /* Z /* Z */ Z */ -- Z
        a IN ('Z', 7), U&'Z', 'Z'
        'Z', """
        + b"7" * 200
    )
    for cut in range(len(whole) + 1):
        assert not {"Z", "7"} & set(fingerprint_of(whole[:cut], UTF8).text), whole[:cut]


@pytest.mark.parametrize("name", ["column", "表表"])
def test_a_long_text_loses_columns_and_keeps_its_conditions(name):
    columns = ", ".join(f'"t"."{name}{n}"' for n in range(1600))
    for sql, end in [
        (f"SELECT {columns} FROM t WHERE a = 1", ", ... FROM t WHERE a = ?"),
        (f"INSERT INTO t ({columns}) VALUES (1)", ", ...) VALUES (...)"),
        (f"SELECT f({columns}) FROM t WHERE g({columns})", "..."),
    ]:
        text = of(sql).text
        assert MAX_SHOWN - 50 < len(text.encode()) <= MAX_SHOWN
        assert text.endswith(end)


SCRAPS = [
    *rb"""' ' '' " " \ \\ \' $ $$ $a$ /* */ -- - + # . , , ( ) [ ] ; :: e E b u&""".split(),
    *b"a t1 1e 0x 1e- 1. & x n _ of current explain execute".split(),
    *b"select values array null is default cast( as date interval int savepoint in row".split(),
    *[b" ", b" ", b" ", b"\n", b"\x95", b"\x95\\", b" IN (", b" IN ", b"VALUES ("],
]
FILLINGS = [
    [b"1", b"23", b"4.5", b"$1", b"$23", b"9" * 70, b"1234567890123"],
    [b"''", b"'a'", b"'\"'", b"'a''b'", rb"'\\'", rb"'\n'", b"'--'", b"'/*'", b"'*/'", b"'$$\n'"],
    [rb"'\''", rb"'\'", b"'\x95\\'", b"'\x95\\\\'", b"'a'", b"'\x95'"],
    [b"/**/", b"/*'*/", b'/*"*/', b"/*\n*/", b"/*/*/", b"/*$$*/", b"/***/", b"/* * /* */"],
    [b"--", b"--'", b'--"\n', b"--/*\r", b"-- a\n", b"---\n"],
    [b" IN (1)", b" IN (1, -2,$3)", b" IN ('a', ')')", b" in ($1)", b" IN (1,)", b" IN ()"],
]


def template(rng, size):
    return [
        rng.choice(FILLINGS) if rng.random() < 0.3 else [rng.choice(SCRAPS)] for _ in range(size)
    ]


def fill(rng, parts):
    return b"".join(map(rng.choice, parts))


@pytest.mark.parametrize("seed", range(4))
def test_the_cache_agrees_with_the_lexer(seed):
    rng, hits = random.Random(seed), 0
    for _ in range(2500):
        parts = template(rng, rng.randint(1, 8))
        for _ in range(4):
            text, chosen = fill(rng, parts), rng.choice(DIALECTS)
            hits += known_fingerprint(text, chosen) is not None
            found = read_text(text, chosen)[1] or fingerprint_of(text, chosen)
            assert found.id == id_of(token_by_token(text, chosen)), text
    assert hits > 1000


@pytest.mark.parametrize("seed", range(4))
def test_skimming_agrees_with_the_lexer(seed):
    rng = random.Random(seed)
    values = [each.encode() for each in VALUES] + FILLINGS[0] * 9 + FILLINGS[1] * 9
    for _ in range(500):
        odd = template(rng, rng.randint(0, 3))
        items = [
            [values],
            [[b"("], values, [b", "], values, [b")"]],
            [[b"("], values, [b",f("], values, [b"))"]],
            [[b"("], *odd, [b")"]],
            odd,
            [[b"f("], FILLINGS[0], [b","], FILLINGS[1], *odd, [b")"]],
        ]
        items = rng.sample(items, rng.randint(1, 3))
        text = rng.choice([b"VALUES ", b"a IN (", b"ARRAY[", b"VALUES (1),"])
        text += b",".join(fill(rng, rng.choice(items)) for _ in range(20)) + rng.choice([b")", b""])
        chosen = rng.choice(DIALECTS)
        assert fingerprint_of(text, chosen).id == id_of(token_by_token(text, chosen)), text


@pytest.mark.parametrize(
    "sql",
    [
        """SELECT "t"."a1" FROM "t" WHERE "b" = 'x{0}' AND c > -{0}.5 /*deadline='{0}'*/""",
        r"/* {0} */ UPDATE t SET a = E'\\{0}''', b = '{0}'::uuid WHERE id IN ({1}) LIMIT $1",
        "-- name: {0}\nSELECT /** {0} **/ {0} -- it's {0}",
    ],
)
def test_a_query_is_known_again_with_other_values(sql):
    _, first = read_text(sql.format(1, "1").encode(), UTF8)
    assert known_fingerprint(sql.format(234, "2, -3, 4").encode(), UTF8) is first


@pytest.mark.parametrize(
    "row", ["(1, 'a', NULL, '2030'::date)", r"($1::NUMERIC(9, 2), now(), E'\\')"]
)
def test_repeated_rows_are_skimmed(row):
    sql = "INSERT INTO t VALUES {} RETURNING id"
    long = sql.format(", ".join([row] * 20_000))
    assert of(long).id == of(sql.format(row)).id
    assert 10 < steps(long.encode()) < 200  # to lex every token takes over 700


@pytest.mark.parametrize(
    ("opening", "unit"),
    [
        *[(b"", unit) for unit in (b" ", b"(", b"/**/", b"a;", b";", b"1", b"'", b"- ", b"\x95")],
        *[(b"a IN (", unit) for unit in (b"1,", b"a,", b"(1,'", b"1,a IN (", b"1," + b" " * 9000)],
        *[(b"VALUES ", unit) for unit in (b"(a),", b"(((((a))))),", b"(a/**/),", b"(1),(")],
        (b"1", b"::a"),
    ],
    ids=range(19),
)
def test_any_text_takes_linear_work_in_many_steps(opening, unit):
    small, large = (steps(opening + unit * (size // len(unit))) for size in (50_000, 200_000))
    assert 3 <= large <= 5 * small + 5


def test_only_the_start_of_a_huge_shape_counts():
    start = "SELECT a" + ",a" * (MAX_TOKENS // 2 - 3)
    assert of(f"{start} FROM t1").id != of(f"{start} FROM t2").id
    assert of(f"{start},a,a FROM t1").id == of(f"{start},a,a FROM t2").id


def test_queries_that_start_alike_are_all_known_and_kept_apart():
    rng = random.Random(1)
    pieces = [" a", " ab", " b1", " = 1", " = 'x'", " IN (1, 2)", " IN (c)", " /*c*/", ", $1"]
    texts = [
        ("SELECT alike" + "".join(rng.choices(pieces, k=rng.randint(0, 5)))) for _ in range(500)
    ]
    for text in texts:
        read_text(text.encode(), UTF8)
    for text in texts:
        other = text.replace("= 1", "= 23.5").replace("'x'", "'it''s'").replace("1, 2", "3")
        assert known_fingerprint(other.encode(), UTF8) == of(text), text


def test_distinct_queries_do_not_grow_the_cache():
    padding, held = " " * (MAX_KNOWN_TEXT - 100), []
    for n in range(4 * MAX_CACHE // MAX_KNOWN_TEXT):
        text = f"SELECT{padding}a{n}".encode()
        read_text(text, UTF8)
        held.append(text)
    known = [text for text in held if known_fingerprint(text, UTF8)]
    assert 0 < sum(map(sys.getsizeof, known)) < MAX_CACHE


@pytest.mark.parametrize(
    ("sql", "is_read"),
    [
        ("""SELECT "update", 'delete' FROM t /* insert */;""", True),
        ("(WITH a AS (TABLE t) SELECT 1 FROM a) UNION VALUES (1)", True),
        ("WITH a AS (DELETE FROM t RETURNING 1) SELECT 1", False),
        ("SELECT 1 FROM t FOR NO KEY UPDATE", False),
        ("SELECT 1 FROM t FOR SHARE", False),
        ("SELECT 1 INTO t", False),
        ("SELECT 1; SELECT 2", False),
        ("EXECUTE any_name", False),
        ("", False),
    ],
)
def test_which_queries_are_reads(sql, is_read):
    assert of(sql).is_read is is_read
