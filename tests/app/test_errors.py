import asyncpg
import psycopg
import pytest
from psycopg import errors
from sqlalchemy.exc import OperationalError

from pgdeadline.app.errors import BUSY, TIMED_OUT, UNKNOWN, answer_for


@pytest.mark.parametrize(
    ("code", "answer"),
    [("57014", TIMED_OUT), ("55P03", BUSY), ("53000", BUSY), ("08007", UNKNOWN), ("23505", None)],
)
def test_codes_through_wrappers(code, answer):
    for error in (errors.lookup(code)(), asyncpg.PostgresError.new({"C": code, "M": "no"})):
        wrapped = OperationalError("SELECT 1", (), error)
        for outer in (error, wrapped, ExceptionGroup("", [ExceptionGroup("", [wrapped])])):
            assert answer_for(outer) is answer


@pytest.mark.parametrize(
    ("other", "answer"),
    [
        (errors.QueryCanceled(), TIMED_OUT),
        (errors.TransactionResolutionUnknown(), UNKNOWN),
        (psycopg.OperationalError("connection lost"), None),
        (KeyError(), None),
    ],
)
def test_group_gets_its_most_cautious_answer(other, answer):
    assert answer_for(ExceptionGroup("", [errors.LockNotAvailable(), other])) is answer


def test_no_retry_next_to_a_lost_connection():
    lost, busy = psycopg.OperationalError(), errors.LockNotAvailable()
    lost.__cause__ = errors.LockNotAvailable()
    busy.__context__ = lost
    assert answer_for(lost) is None
    assert answer_for(busy).retry_after is None


def test_circle_of_causes():
    error = KeyError()
    error.__cause__ = error
    assert answer_for(error) is None
