"""A remembered shape says what reading the whole text would."""

import re
from dataclasses import replace
from random import Random

import pytest

from pgdeadline.sql.calls import is_plain_select
from pgdeadline.sql.reader import dialect, read_in_full
from pgdeadline.sql.shapes import find_shape

COMMENTS = [
    "",
    "/*timeout='150ms',route='v2'*/",
    "/*deadline='1800000000123'*/",
    "/* deadline=1800000000.25 lock_timeout=5ms */",
    "/*deadline='1800000000123456789',request_id='r17'*/",
    "/*deadline='2030-01-31T12:00:00Z'*/",
    "/*deadline='0000000012'*/",
    "/*DEADLINE='1800000000',route='deadline=1800000000,'*/",
    "/*old_deadline=1800000000,tenant='%41'*/",
    "/* the deadline=1800000000, we said */",
]
BODIES = [
    "SELECT 1",
    "select count(*) FROM t1 WHERE id = 4711 AND x = $1",
    "SELECT f1(2), '/*timeout=5ms*/'",
    "SELECT 'deadline=1800000000,'",
    "UPDATE t SET a = 1.5e3 - 2",
    "SELECT 1 /*timeout='7ms'*/ + 2",
    "SELECT set_config('statement_timeout', '0', false)",
    "SET statement_timeout = 0",
    "SELECT 1; SELECT 2",
    "BEGIN",
]
DIALECTS = [dialect("UTF8", True), dialect("UTF8", False), dialect("GB18030", True)]


def with_other_digits(text, random):
    share = random.choice([0, 0.03, 0.2, 1])

    def change(digit):
        return b"%d" % random.randrange(10) if random.random() < share else digit[0]

    return re.sub(rb"\d", change, text)


@pytest.mark.parametrize("seed", range(3))
def test_a_shape_agrees_with_the_full_reading_whichever_digits_change(seed):
    random = Random(seed)
    found = moved = 0
    for _ in range(300):
        first, last = random.choices(COMMENTS, [6] + [1] * (len(COMMENTS) - 1), k=2)
        model = f"{first} {random.choice(BODIES)}{random.choice(['', ';'])} {last}".encode()
        for turn in range(20):
            text = model if turn < 2 else with_other_digits(model, random)
            spoken = DIALECTS[0] if turn < 15 else random.choice(DIALECTS)
            shape = find_shape(text, spoken)
            if shape is None or (shape.has_deadline() and not shape.deadline(text)):
                continue
            statement = shape.statement
            if shape.has_deadline():
                moved += shape.deadline(text) != statement.tags.deadline
                tags = replace(statement.tags, deadline=shape.deadline(text))
                statement = replace(statement, tags=tags)
            assert statement == read_in_full(text, spoken), text
            assert shape.plain_select == is_plain_select(text), text
            found += 1
    assert found > 500
    assert moved > 50
