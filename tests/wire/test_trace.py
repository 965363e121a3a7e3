import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgdeadline.wire import messages as m
from pgdeadline.wire.trace import Tracer
from tests.support import wire
from tests.wire.definitions import BACKEND, FRONTEND, QUICK, built, data

SECRET = b"hunter2"
ROW = m.DataRow.build(columns=[{"value": SECRET}])
REPORT = [{"code": b"C", "value": b"23505"}] + [
    {"code": bytes([code]), "value": SECRET} for code in b"MDHWq"
]
COLUMN = {"name": SECRET} | dict.fromkeys(
    ["table", "attribute", "type", "size", "modifier", "format"], 0
)
FROM_CLIENT = {
    wire.query(SECRET): "Query (13 bytes)",
    wire.parse(SECRET, "s1"): 'Parse name="s1" (18 bytes)',
    wire.bind(SECRET, statement="s1"): 'Bind portal="" statement="s1" (26 bytes)',
    wire.describe_statement("s1"): 'Describe statement="s1"',
    wire.execute("p"): 'Execute portal="p"',
    wire.execute("p", 5): 'Execute portal="p" with a row limit',
    wire.close_portal("p"): 'Close portal="p"',
    wire.function_call(1, SECRET): "FunctionCall (26 bytes)",
    wire.copy_data(SECRET): "CopyData (12 bytes)",
    wire.copy_fail(SECRET): "CopyFail",
    wire.message("p", SECRET + b"\0"): "PasswordMessage",
    wire.message("P", SECRET): "Parse name=? (12 bytes)",
    wire.message("B", b"p\0" + SECRET): 'Bind portal="p" statement=? (14 bytes)',
    wire.message("!", SECRET): "Unknown type=0x21 (12 bytes)",
    wire.close_portal('é"\n\\\x1b'): r'Close portal="\xc3\xa9\"\n\\\x1b"',
    wire.close_portal("a" * 100): f'Close portal="{"a" * 63}"',
    wire.SYNC: "Sync",
}
FROM_SERVER = {
    m.RowDescription.build(columns=[COLUMN]): "RowDescription",
    ROW: "DataRow (18 bytes)",
    wire.command_complete("INSERT 0 1"): 'CommandComplete tag="INSERT 0 1"',
    wire.copy_data(SECRET): "CopyData (12 bytes)",
    m.ErrorResponse.build(fields=REPORT): "ErrorResponse code=23505",
    m.NoticeResponse.build(fields=REPORT): "NoticeResponse code=23505",
    wire.error_response("57014", SECRET.decode() * 1000): "ErrorResponse code=57014",
    wire.error_response(SECRET.decode(), ""): "ErrorResponse code=?",
    m.NotificationResponse.build(pid=1, channel=SECRET, payload=SECRET): "NotificationResponse",
    m.ParameterStatus.build(name=b"TimeZone", value=SECRET): 'ParameterStatus name="TimeZone"',
    m.FunctionCallResponse.build(result=SECRET): "FunctionCallResponse (16 bytes)",
    m.BackendKeyData.build(pid=1, secret=SECRET): "BackendKeyData",
    m.AuthenticationSASLContinue.build(data=SECRET): "Authentication",
    wire.ready("T"): "ReadyForQuery status=T",
    wire.ready(SECRET): "ReadyForQuery status=?",
}


def trace(frontend, stream, size):
    tracer = Tracer(frontend)
    pieces = (stream[at : at + size] for at in range(0, len(stream), size))
    return [line for piece in pieces for line in tracer.feed(piece)]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 7, 300, 1 << 20])
@pytest.mark.parametrize(("frontend", "cases"), [(True, FROM_CLIENT), (False, FROM_SERVER)])
def test_each_message_gets_its_line_and_no_secret_shows(frontend, cases, size):
    lines = trace(frontend, b"".join(cases), size)
    assert lines == list(cases.values())
    assert SECRET.decode() not in "".join(lines)


@pytest.mark.parametrize(("frontend", "names"), [(True, FRONTEND), (False, BACKEND)])
@settings(QUICK, max_examples=5)
@given(source=st.data())
def test_every_message_is_known_by_its_name(frontend, names, source):
    for name in names:
        [line] = Tracer(frontend).feed(source.draw(built(name)))
        shared = {b"p": "PasswordMessage", b"R": "Authentication"}
        assert line.split()[0] == shared.get(getattr(m, name).kind, name)


def test_runs_are_folded_within_one_feed():
    tracer = Tracer(frontend=False)
    assert tracer.feed(ROW * 3 + wire.copy_data("x") * 2 + ROW + ROW[:9]) == [
        "DataRow x3 (54 bytes)",
        "CopyData x2 (12 bytes)",
        "DataRow (18 bytes)",
    ]
    assert tracer.feed(ROW[9:] + ROW) == ["DataRow x2 (36 bytes)"]
    assert tracer.feed(b"") == []


def test_the_same_type_byte_from_a_client_is_not_folded():
    assert Tracer(frontend=True).feed(wire.describe_portal() * 2) == ['Describe portal=""'] * 2


def test_a_large_message_is_not_held():
    tracer, piece = Tracer(frontend=True), b"x" * (1 << 20)
    tracemalloc.start()
    try:
        lines = tracer.feed(b"Q" + (4 + 50 * len(piece)).to_bytes(4))
        for _ in range(50):
            lines += tracer.feed(piece)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert lines == [f"Query ({5 + 50 * len(piece)} bytes)"]
    assert peak < len(piece) / 4


@pytest.mark.parametrize("length", [0, 3, 1 << 30, 0xFFFFFFFF])
@pytest.mark.parametrize("size", [1, 1000])
def test_the_trace_ends_where_the_framing_does(length, size):
    stream = wire.SYNC + b"Q" + length.to_bytes(4) + wire.parse("", SECRET)
    assert trace(True, stream, size) == ["Sync", "Invalid message length; the trace ends"]


@settings(QUICK, max_examples=200)
@given(
    st.booleans(),
    st.lists(st.builds(wire.message, st.sampled_from("BCDENPSZd\0"), data) | data, max_size=6),
    st.integers(1, 50),
)
def test_garbage_gives_printable_lines(frontend, parts, size):
    for line in trace(frontend, b"".join(parts), size):
        assert line.isascii() and line.isprintable()
