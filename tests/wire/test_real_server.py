"""Postgres takes what the definitions build, and they rebuild what it sends byte for byte."""

import hashlib

import pytest
from scramp import ScramClient

from pgdeadline.wire import messages as m
from tests.support import wire
from tests.wire.definitions import plain

INT4, INT4PL = 23, 177


def read(client, definition):
    message = wire.message(*client.read())
    fields = definition.parse(message)
    assert definition.build(**plain(fields)) == message
    return fields


def expect(client, *definitions):
    return [read(client, definition) for definition in definitions]


def open_as(client, user, version=wire.V3_0, extra=()):
    pairs = [(b"user", user), (b"database", b"postgres"), *extra]
    parameters = [{"name": name, "value": value} for name, value in pairs]
    client.send(m.StartupMessage.build(version=version, parameters=parameters))


def welcome(client):
    read(client, m.AuthenticationOk)
    replies = client.until()
    reports = [m.ParameterStatus.parse(wire.message(*each)) for each in replies.of("S")]
    assert (b"integer_datetimes", b"on") in [(each.name, each.value) for each in reports]
    key = m.BackendKeyData.parse(wire.message(*replies.of("K")[0]))
    assert client.value("SELECT pg_backend_pid()") == str(key.pid)
    return key


@pytest.fixture
def fresh(postgres):
    with wire.Client(postgres.host, postgres.port) as client:
        yield client


@pytest.fixture
def client(fresh):
    return fresh.login("trust_user", database="postgres")


def test_a_cleartext_login(fresh, postgres):
    open_as(fresh, b"password_user")
    read(fresh, m.AuthenticationCleartextPassword)
    fresh.send(m.PasswordMessage.build(password=postgres.password.encode()))
    assert len(welcome(fresh).secret) == 4


def test_an_md5_login(fresh, postgres):
    open_as(fresh, b"md5_user")
    salt = read(fresh, m.AuthenticationMD5Password).salt
    stored = hashlib.md5(f"{postgres.password}md5_user".encode()).hexdigest()
    salted = hashlib.md5(stored.encode() + salt).hexdigest()
    fresh.send(m.PasswordMessage.build(password=f"md5{salted}".encode()))
    welcome(fresh)


def test_a_scram_login(fresh, postgres):
    open_as(fresh, b"scram_user")
    [mechanism] = read(fresh, m.AuthenticationSASL).mechanisms
    scram = ScramClient([mechanism.decode()], "-", postgres.password)
    first = scram.get_client_first().encode()
    fresh.send(m.SASLInitialResponse.build(mechanism=mechanism, data=first))
    scram.set_server_first(read(fresh, m.AuthenticationSASLContinue).data.decode())
    fresh.send(m.SASLResponse.build(data=scram.get_client_final().encode()))
    scram.set_server_final(read(fresh, m.AuthenticationSASLFinal).data.decode())
    welcome(fresh)


def test_negotiating_a_version(fresh, postgres):
    open_as(fresh, b"trust_user", wire.V3_2, [(b"_pq_.unheard_of", b"1")])
    version, secret = (wire.V3_2, 32) if postgres.major >= 18 else (wire.V3_0, 4)
    offer = read(fresh, m.NegotiateProtocolVersion)
    assert (offer.version, offer.unknown_options) == (version, [b"_pq_.unheard_of"])
    assert len(welcome(fresh).secret) == secret


def test_the_extended_protocol(client):
    sql = b"SELECT $1 AS n, NULL::varchar(7) FROM generate_series(1, 2)"
    client.send(
        m.Parse.build(name=b"s", sql=sql, parameter_types=[INT4])
        + m.Describe.build(kind=b"S", name=b"s")
        + m.Bind.build(portal=b"p", statement=b"s", parameters=[b"7"], result_formats=[1, 0])
        + m.Execute.build(portal=b"p", max_rows=1)
        + m.FLUSH
    )
    _, types, shape = expect(client, m.ParseComplete, m.ParameterDescription, m.RowDescription)
    _, row, _ = expect(client, m.BindComplete, m.DataRow, m.PortalSuspended)
    assert types.parameter_types == [INT4]
    assert [(each.name, each.type, each.size, each.modifier) for each in shape.columns] == [
        (b"n", INT4, 4, -1),
        (b"varchar", 1043, -1, 11),
    ]
    assert [each.value for each in row.columns] == [b"\0\0\0\7", None]
    client.send(m.Close.build(kind=b"P", name=b"p") + wire.extended("") + m.SYNC)
    expect(client, m.CloseComplete, m.ParseComplete, m.BindComplete, m.NoData, m.EmptyQueryResponse)
    assert read(client, m.ReadyForQuery).status == b"I"


def test_a_column_names_its_table(client):
    client.send(m.Query.build(sql=b"SELECT relname FROM pg_class LIMIT 0"))
    [column] = read(client, m.RowDescription).columns
    assert (column.table, column.attribute, column.format) == (1259, 2, 0)


def test_a_function_call(client):
    client.send(m.FunctionCall.build(function=INT4PL, arguments=[b"2", b"3"], result_format=1))
    assert read(client, m.FunctionCallResponse).result == b"\0\0\0\5"


def test_copy(client):
    client.run("CREATE TEMP TABLE t (a int, b int)")
    client.send(m.Query.build(sql=b"COPY t FROM STDIN; COPY t TO STDOUT; COPY t FROM STDIN BINARY"))
    assert plain(read(client, m.CopyInResponse)) == {"format": 0, "column_formats": [0, 0]}
    client.send(m.CopyData.build(data=b"1\t2\n") + m.CopyDone.build())
    done, _, line = expect(client, m.CommandComplete, m.CopyOutResponse, m.CopyData)
    assert (done.tag, line.data) == (b"COPY 1", b"1\t2\n")
    *_, binary = expect(client, m.CopyDone, m.CommandComplete, m.CopyInResponse)
    assert plain(binary) == {"format": 1, "column_formats": [1, 1]}
    client.send(m.CopyFail.build(reason=b"enough"))
    assert {"code": b"C", "value": b"57014"} in plain(read(client, m.ErrorResponse).fields)


def test_replication(fresh, postgres):
    fresh.login("postgres", postgres.password, replication="true")
    [(_, _, position, _)] = fresh.run("IDENTIFY_SYSTEM")
    fresh.send(m.Query.build(sql=f"START_REPLICATION {position}".encode()))
    assert read(fresh, m.CopyBothResponse).column_formats == []


def test_notices_and_notifications(client):
    client.send(m.Query.build(sql=b"COMMIT"))
    notice, *_ = expect(client, m.NoticeResponse, m.CommandComplete, m.ReadyForQuery)
    assert {"code": b"V", "value": b"WARNING"} in plain(notice.fields)
    client.send(m.Query.build(sql=b"LISTEN news; NOTIFY news, 'hello'"))
    *_, news = expect(client, m.CommandComplete, m.CommandComplete, m.NotificationResponse)
    assert plain(news) == {"pid": client.pid, "channel": b"news", "payload": b"hello"}
