import random

import pytest
from pglast.parser import scan

from pgdeadline.sql.dialects import dialect
from pgdeadline.sql.redact import redact

UTF8 = dialect("UTF8", True)
# Every secret is made of Z and 7, and nothing else holds either.
SECRETS = [
    "'Z'", "'Z''Z'", "E'Z\\'Z'", "e'Z\\\\'", "U&'Z\\0077'", "x'77'", "b'77'", "'Z'\n'Z'", "'Z\"Z'",
    "E'Z' -- Z\n 'Z\\'Z'", "$$Z'Z$$", "$q$Z$$Z$q$", "$é$Z$é$", "'Z/*Z'", "'Z--Z'", "7", "7.7", ".7",
    "7e7", "7.7e-7", "0x77", "0o77", "7_777", "7" * 200, "7." + "7" * 200, "0x" + "7" * 99,
    "'" + "Z" * 600 + "'",
]  # fmt: skip
COMMENTS = ["/* Z */", "/* Z /* Z */ 'Z */", "-- Z'Z\n"]
KEPT = ["SELECT", "a1", "é", '"a\'b"', '"a""b"', "$1", "a$b", ",", "(", ")", "=", "::", "-", ";"]


def texts():
    rng = random.Random(1)
    for _ in range(150):
        pieces = [rng.choice(rng.choice([SECRETS, COMMENTS, KEPT, KEPT])) for _ in range(8)]
        yield " , ".join(pieces)


def test_it_keeps_what_postgres_does_not_call_a_constant_or_comment():
    for text in texts():
        expected = [
            "?" if token.name.endswith("CONST") else text[token.start : token.end + 1]
            for token in scan(text)
            if not token.name.endswith("COMMENT")
        ]
        assert redact(text.encode(), UTF8).split() == expected, text


def test_no_cut_shows_part_of_a_literal():
    for text in [*(f"a={piece} b" for piece in SECRETS + COMMENTS), *list(texts())[:20]]:
        whole = text.encode()
        for cut in range(len(whole) + 1):
            assert not {"Z", "7"} & set(redact(whole[:cut], UTF8)), whole[:cut]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (b"/*route='a'*/ SELECT a,\n  f(1,'x')::int FROM t", "SELECT a, f(?,?)::int FROM t"),
        (b"a/**/b", "a b"),
        (b"x='a' AND y=-1.5", "x=? AND y=-?"),
        (b"t.c1 = N'x'", "t.c1 = N?"),
    ],
)
def test_it_reads_well(text, expected):
    assert redact(text, UTF8) == expected


@pytest.mark.parametrize("standard", [True, False])
@pytest.mark.parametrize("text", [rb"SELECT 'Z\' Z', 'Z'", rb"SELECT 'Z\', 'Z'"])
def test_it_stops_where_the_end_of_a_string_depends_on_a_setting(text, standard):
    assert redact(text, dialect("UTF8", standard)) == "SELECT ? ..."


def test_half_of_a_wide_character_is_not_a_backslash():
    text = "SELECT E'表', 'Z' AS 表".encode("cp932")
    assert redact(text, dialect("SJIS", True)) == "SELECT ?, ? AS 表"
