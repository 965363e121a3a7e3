import random
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgdeadline.sql.known import known_texts
from pgdeadline.sql.reader import StatementReader, dialect, read_in_full
from pgdeadline.sql.statement import SetLocal
from pgdeadline.sql.text_reader import read_text
from tests.support.reading import read_statement

UTF8 = dialect("UTF8", True)
DIALECTS = [UTF8, dialect("UTF8", False), dialect("SJIS", True), dialect("JOHAB", False)]
FIRST = b"""SELECT select Update with BEGIN start commit end rollback DO create explain set reset
    prepare deallocate reindex copy execute discard ;""".split()
PIECES = [
    *rb"""' " \ E' U&" $$ $1 $a$ a_b 1 ; ; ( ) , . :: - / * -- /* */ 'a;' "b_c" '/*timeout=1s*/'
    set_config( "set_config"( U&"set\005fconfig"( pg_settings update pg_advisory_unlock_all()
    'statement_timeout', statement_timeout local and chain to all prepared transaction atomic
    begin function or /*route=m*/""".split(),
    *[b" "] * 8,
    *[b"\n", b"\x95", b"\0", b""],
]
PAIRS = b"""deadline=# deadline='#' DEADLINE=# deadline='#x' xdeadline=# route='deadline=#,'
    deadline:1767225600500 request_id=# timeout=1s timeout=5 lock_timeout=1s route=r tenant=\x95\\
    prose / *""".split()
TIMES = [b"1767225600123", b"1767225600999", b"1767225601.25", b"0000000001", b"500000000000"]


def test_a_known_text_reads_as_the_full_reader_reads_it():
    rng = random.Random(1)

    def comment():
        pairs = rng.choice([b",", b" "]).join(rng.choices(PAIRS, k=rng.randint(0, 2)))
        return rng.choice([b"", b"/*%b*/" % pairs, b" /* %b */ " % pairs])

    short = 0
    for _ in range(12_000):
        body = b"".join(rng.choices(PIECES, k=rng.choice([0, 1, 2, 3, 8])))
        shape = comment() + rng.choice(FIRST) + rng.choice([b"", b" ", b" "]) + body + comment()
        how = rng.choice(DIALECTS)
        for digits in rng.sample(TIMES, 2):
            text = shape.replace(b"#", digits)
            known, comments = known_texts.find(text, how)
            short += known is not None and known.statement(comments, how) is not None
            assert read_text(text, how)[0] == read_in_full(text, how), text
    assert short > 1000


@settings(derandomize=True, deadline=None, max_examples=500)
@given(
    st.lists(st.sampled_from(FIRST + PIECES) | st.binary(max_size=4), max_size=30),
    st.sampled_from(DIALECTS),
)
def test_any_bytes_can_be_read(pieces, how):
    text = b" ".join(pieces)
    assert read_statement(text, how) == read_in_full(text, how)


def test_common_queries_share_one_statement():
    for tag in (b"", b"/*route='x',timeout='1s'*/"):
        one, two = (
            read_statement(b"SELECT a FROM t_u WHERE b = %d;" % n + tag, UTF8) for n in (1, 2)
        )
        assert one is two


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT current_setting('{}')",
        "SELECT \"set_config\"('{}', '0', false)",
        "SELECT 1; SELECT CURRENT_SETTING('{}')",
        "DO 'SET {} = 0'",
    ],
)
def test_a_value_that_changes_the_meaning_is_read_each_time(sql):
    harmless, watched = (
        read_statement(sql.format(name).encode(), UTF8)
        for name in ("work_mem", "statement_timeout")
    )
    assert harmless.set_local is not SetLocal.NEVER
    assert watched.set_local is SetLocal.NEVER


LARGE = [
    (b"SELECT '", b"a"),
    (b"SELECT '", b"'"),
    (b"SELECT E'", b"\\"),
    (b'SELECT "', b"_"),
    (b"SELECT ''", b"\n''"),
    (b"SELECT ''", b"--\n"),
    (b"SELECT ", b"$a"),
    (b"SELECT ", b"$a "),
    (b"SELECT $", b"a"),
    (b"SELECT $a$", b"$"),
    (b"SELECT $" + b"a" * 600 + b"$", b"$" + b"a" * 599),
    (b"SELECT ", b"1"),
    (b"SELECT ", b"\x95"),
    (b"SELECT ", b"set_config("),
    (b"INSERT INTO t VALUES ", b"(1,'a'),"),
    (b"CREATE ", b"("),
    (b"DO $$", b"reset "),
    (b"", b" "),
    (b"", b"a;"),
    (b"", b"/*"),
    (b"/*", b"*"),
    (b"", b"/**/"),
    (b"", b"/*timeout=x*/"),
    (b"", b"/*" + b"deadline=1," * 700 + b"*/"),
    (b"", b"/*" + b"a= " * 2600 + b"'*/"),
    (b"", b"/*" + b"a:b," * 2000 + b", '*/"),
    (b"", b"/*a=" + b" " * 8000 + b"'*/"),
]


@pytest.mark.parametrize(("opening", "unit"), LARGE, ids=range(len(LARGE)))
def test_large_texts_take_linear_time_in_many_steps(opening, unit):
    def steps(size):
        sliced = StatementReader(opening + unit * (size // len(unit)), UTF8)
        count = 1
        while sliced.step() is None:
            count += 1
        return count

    started = time.process_time()
    read_statement(opening + unit * (60_000 // len(unit)), UTF8)
    small, large = steps(100_000), steps(400_000)
    assert 4 <= large <= 5 * small
    assert time.process_time() - started < 20  # quadratic work would take minutes


def test_a_mention_anywhere_in_a_long_do_body_counts():
    for padding in range(32_700, 32_800):
        for words, expected in [
            (b"SET statement_timeout", SetLocal.NEVER),
            (b"current_setting('lock_timeout')", SetLocal.NEVER),
            (b"current_setting('work_mem')", SetLocal.IN_BLOCK),
        ]:
            text = b"DO $$" + b" " * padding + words + b"$$"
            assert read_statement(text, UTF8).set_local is expected
