"""The definitions, against themselves and against builders that share no code with them."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pgdeadline.wire import messages as m
from pgdeadline.wire.framing import ProtocolError
from pgdeadline.wire.layout import Message
from tests.support import wire
from tests.wire.definitions import ALL, QUICK, data, fields_of, plain


def test_every_definition_is_tested():
    assert {name for name, each in vars(m).items() if isinstance(each, Message)} == set(ALL)


@pytest.mark.parametrize("name", ALL)
@settings(QUICK, max_examples=20)
@given(st.data())
def test_a_round_trip_and_its_neighbours(name, source):
    definition, fields = getattr(m, name), source.draw(fields_of(name))
    message = definition.build(**fields)
    assert plain(definition.parse(message)) == fields
    for malformed in (message[:-1], message + b"\0", b"!" + message[1:]):
        with pytest.raises(ProtocolError):
            definition.parse(malformed)
    # Whatever else parses is read in full, and nothing fails in another way.
    garbage = wire.message(definition.kind, source.draw(data))
    with contextlib.suppress(ProtocolError):
        assert definition.build(**plain(definition.parse(garbage))) == garbage


def authentication(code, rest=b""):
    return wire.message("R", code.to_bytes(4) + rest)


REPORT = {b"S": b"ERROR", b"V": b"ERROR", b"C": b"57014", b"M": b"late"}
SAME = [
    (
        m.StartupMessage.build(version=wire.V3_2, parameters=[{"name": b"user", "value": b"app"}]),
        wire.startup(wire.V3_2, user="app"),
    ),
    (m.SSLRequest.build(), wire.SSL_REQUEST),
    (m.GSSENCRequest.build(), wire.GSSENC_REQUEST),
    (m.CancelRequest.build(key=b"\0\0\0\7" + b"k" * 32), wire.cancel_request(7, b"k" * 32)),
    (m.Query.build(sql=b"SELECT 1"), wire.query("SELECT 1")),
    (m.Parse.build(name=b"s", sql=b"x"), wire.parse("x", "s")),
    (m.Parse.build(name=b"", sql=b"x", parameter_types=[23, 0]), wire.parse("x", types=[23, 0])),
    (m.Bind.build(portal=b"p", statement=b"s"), wire.bind(statement="s", portal="p")),
    (
        m.Bind.build(
            portal=b"",
            statement=b"",
            parameter_formats=[1],
            parameters=[b"a", None, b""],
            result_formats=[1],
        ),
        wire.bind("a", None, "", binary=True),
    ),
    (m.Describe.build(kind=b"S", name=b"s"), wire.describe_statement("s")),
    (m.Describe.build(kind=b"P", name=b"p"), wire.describe_portal("p")),
    (m.Execute.build(portal=b"p"), wire.execute("p")),
    (m.Execute.build(portal=b"", max_rows=5), wire.execute(rows=5)),
    (m.Close.build(kind=b"S", name=b"s"), wire.close_statement("s")),
    (m.Close.build(kind=b"P", name=b"p"), wire.close_portal("p")),
    (m.FunctionCall.build(function=9, arguments=[b"1", None]), wire.function_call(9, "1", None)),
    (m.CopyData.build(data=b"1\n"), wire.copy_data("1\n")),
    (m.CopyFail.build(reason=b"no"), wire.copy_fail("no")),
    (m.CopyDone.build(), wire.COPY_DONE),
    (m.SYNC + m.FLUSH + m.TERMINATE, wire.SYNC + wire.FLUSH + wire.TERMINATE),
    (m.BIND_COMPLETE + m.NO_DATA, wire.message("2") + wire.message("n")),
    (m.READY[ord("T")], wire.ready("T")),
    (m.CommandComplete.build(tag=b"BEGIN"), wire.command_complete("BEGIN")),
    (
        m.ErrorResponse.build(fields=[{"code": k, "value": v} for k, v in REPORT.items()]),
        wire.error_response("57014", "late"),
    ),
    (m.AuthenticationOk.build(), wire.AUTHENTICATION_OK),
    # No server of the tests sends or asks for these.
    (m.AuthenticationKerberosV5.build(), authentication(2)),
    (m.AuthenticationSCMCredential.build(), authentication(6)),
    (m.AuthenticationGSS.build(), authentication(7)),
    (m.AuthenticationGSSContinue.build(data=b"token"), authentication(8, b"token")),
    (m.AuthenticationSSPI.build(), authentication(9)),
    (m.GSSResponse.build(data=b"token"), wire.message("p", b"token")),
]


@pytest.mark.parametrize(("ours", "theirs"), SAME, ids=range(len(SAME)))
def test_independent_builders_give_the_same_bytes(ours, theirs):
    assert ours == theirs


@pytest.mark.parametrize(
    ("definition", "body"),
    [
        (m.Query, b"no end"),
        (m.PasswordMessage, b"one\0two\0"),
        (m.DataRow, b"\0\1\xff\xff\xff\xfe"),
        (m.Sync, b"\0"),
        (m.AuthenticationOk, b"\0\0\0\3"),
    ],
)
def test_a_malformed_body_is_refused(definition, body):
    with pytest.raises(ProtocolError, match=f"type {definition.kind.decode()}"):
        definition.parse(wire.message(definition.kind, body))
