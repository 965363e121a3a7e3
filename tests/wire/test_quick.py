"""The hand-written codecs agree with the definitions."""

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pgdeadline.wire import errors, framing, quick
from pgdeadline.wire import messages as m
from pgdeadline.wire.framing import HEADER, ProtocolError
from pgdeadline.wire.quick import NAME_BYTES
from tests.support import wire
from tests.wire.definitions import QUICK, built, data, oid, string

DECODERS = [
    ("Query", quick.query_text, lambda f: f.sql),
    ("Parse", quick.parse_name, lambda f: cut(f.name)),
    ("Parse", quick.parse_text, lambda f: f.sql),
    ("Bind", quick.bind_names, lambda f: (cut(f.portal), cut(f.statement))),
    ("Execute", quick.execute_portal, lambda f: cut(f.portal)),
    ("Execute", quick.has_row_limit, lambda f: f.max_rows > 0),
    ("Describe", quick.target, lambda f: (f.kind == b"S", cut(f.name))),
    ("Close", quick.target, lambda f: (f.kind == b"S", cut(f.name))),
    ("CommandComplete", quick.command_tag, lambda f: f.tag),
    ("ReadyForQuery", quick.ready_status, lambda f: f.status[0]),
]
LENIENT = [decode for _, decode, _ in DECODERS if decode is not quick.ready_status]
# Mostly bytes that mean something in a count, a length or a string.
bodies = st.lists(st.sampled_from(b"\0\0\0\1\2\xffS"), max_size=12).map(bytes)


def cut(name):
    return name[:NAME_BYTES]


def amid(decode, message, before=b"S\0\1", after=b"S\1\1\1\1\0"):
    return decode(before + message + after, len(before), len(before) + len(message))


@pytest.mark.parametrize(("name", "decode", "expected"), DECODERS)
@QUICK
@given(source=st.data(), before=data, after=data)
def test_a_decoder_anywhere_in_a_buffer(name, decode, expected, source, before, after):
    message = source.draw(built(name))
    assert amid(decode, message, before, after) == expected(getattr(m, name).parse(message))


@QUICK
@given(built("Bind"), built("Parse"), st.integers(0, 8))
def test_names_are_read_from_the_start_of_a_message(bind, parse, extra):
    fields = m.Bind.parse(bind)
    arrived = bind[: HEADER + len(fields.portal) + 1 + len(cut(fields.statement)) + extra]
    assert quick.bind_names(arrived, 0, len(bind)) == (cut(fields.portal), cut(fields.statement))
    name = cut(m.Parse.parse(parse).name)
    assert quick.parse_name(parse[: HEADER + len(name) + extra], 0, len(parse)) == name


@settings(QUICK, max_examples=300)
@given(bodies)
def test_a_malformed_body_raises_nothing_and_the_next_message_is_not_read(body):
    message = wire.message("?", body)
    for decode in LENIENT:
        assert amid(decode, message) == decode(message, 0, len(message))
        for arrived in range(HEADER, len(message)):
            decode(message[:arrived], 0, len(message))


@pytest.mark.parametrize(
    ("decode", "body", "expected"),
    [
        (quick.query_text, b"SELECT 1", b"SELECT 1"),
        (quick.query_text, b"one\0two\0", b"one"),
        (quick.parse_name, b"name", b"name"),
        (quick.parse_text, b"name", b""),
        (quick.parse_text, b"name\0SELECT", b"SELECT"),
        (quick.bind_names, b"p", (b"p", b"")),
        (quick.bind_names, b"p\0s", (b"p", b"s")),
        (quick.has_row_limit, b"p\0\0\0\1", False),
        (quick.target, b"", (False, b"")),
        (quick.target, b"Ss", (True, b"s")),
    ],
)
def test_a_string_ends_at_its_first_nul_or_with_the_message(decode, body, expected):
    assert amid(decode, wire.message("?", body)) == expected


@pytest.mark.parametrize(("rows", "limited"), [(0, False), (-1, False), (1, True), (1 << 24, True)])
def test_only_a_positive_count_limits_rows(rows, limited):
    assert amid(quick.has_row_limit, wire.execute("p", rows)) is limited


@pytest.mark.parametrize("body", [b"", b"X", b"i", b"II", b"I\0"])
def test_a_bad_transaction_status_raises(body):
    with pytest.raises(ProtocolError):
        amid(quick.ready_status, wire.message("Z", body), after=b"I")


@settings(QUICK, max_examples=300)
@given(built("DataRow"), st.integers(0, 30), st.integers(0, 2), st.just(b"") | bodies)
@example(wire.message("D", b"\0\1\xff\xff\xff\xfe"), 0, 0, b"")
@example(wire.message("D"), 0, 0, b"")
def test_row_values_takes_and_refuses_the_same_rows(row, at, dropped, added):
    body = row[HEADER:]
    for message in (row, wire.message("D", body[:at] + added + body[at + dropped :])):
        try:
            columns = m.DataRow.parse(message).columns
        except ProtocolError:
            with pytest.raises(ProtocolError):
                quick.row_values(message)
        else:
            assert quick.row_values(message) == [column.value for column in columns]


@QUICK
@given(oid, data)
def test_a_key(pid, secret):
    key = quick.backend_key(m.BackendKeyData.build(pid=pid, secret=secret))
    assert (quick.backend_pid(key), key[4:]) == (pid, secret)


def test_no_key_has_pid_zero():
    assert quick.backend_pid(b"") == 0


@QUICK
@given(string, string, st.lists(data, max_size=4))
def test_encoders(one, other, values):
    assert quick.query(one) == m.Query.build(sql=one)
    assert quick.parse(one, other) == m.Parse.build(name=one, sql=other)
    bind = m.Bind.build(portal=one, statement=other, parameters=values)
    assert quick.bind(one, other, tuple(values)) == bind
    assert quick.copy_data(b"".join(values)) == m.CopyData.build(data=b"".join(values))


@QUICK
@given(built("ErrorResponse"))
def test_error_fields(message):
    fields = {field.code: field.value for field in m.ErrorResponse.parse(message).fields}
    assert errors.read_fields(message) == fields
    listed = [{"code": code, "value": value} for code, value in fields.items()]
    assert errors.write_fields(fields) == m.ErrorResponse.build(fields=listed)
    assert errors.write_fields(fields, notice=True) == m.NoticeResponse.build(fields=listed)


@QUICK
@given(string, oid)
def test_framing(body, number):
    message = m.CopyData.build(data=body)
    assert framing.frame(b"d", body) == message
    assert framing.length_at(message, 1) == len(message) - 1
    assert framing.length_at(m.BackendKeyData.build(pid=number, secret=body), HEADER) == number
