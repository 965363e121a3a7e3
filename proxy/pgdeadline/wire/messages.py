"""Every message of protocols 3.0 and 3.2, under Postgres's own names.

construct costs microseconds a message, so whatever is only relayed never comes through here, and
the data path uses `quick`.
"""

from typing import Final

from construct import (
    Bytes,
    Const,
    Default,
    GreedyBytes,
    GreedyRange,
    Int8ub,
    Int16sb,
    Int16ub,
    Int32sb,
    Int32ub,
    NoneOf,
    PrefixedArray,
    Struct,
)

from pgdeadline.wire.layout import Message, String, Value, counted

CANCEL_REQUEST_CODE: Final = 80877102
SSL_REQUEST_CODE: Final = 80877103
GSSENC_REQUEST_CODE: Final = 80877104

AUTHENTICATION_OK: Final = 0
AUTHENTICATION_KERBEROS_V5: Final = 2
AUTHENTICATION_CLEARTEXT: Final = 3
AUTHENTICATION_MD5: Final = 5
AUTHENTICATION_SCM_CREDENTIAL: Final = 6
AUTHENTICATION_GSS: Final = 7
AUTHENTICATION_GSS_CONTINUE: Final = 8
AUTHENTICATION_SSPI: Final = 9
AUTHENTICATION_SASL: Final = 10
AUTHENTICATION_SASL_CONTINUE: Final = 11
AUTHENTICATION_SASL_FINAL: Final = 12

_Name = NoneOf(String, [b""])  # in a list that an empty one ends
_End = Const(b"\0")
_Oid = Int32ub
_Format = Int16ub  # 0 is text, 1 is binary

# The first packet of a connection.

StartupMessage = Message(
    b"",
    "version" / Int32ub,
    "parameters" / GreedyRange(Struct("name" / _Name, "value" / String)),
    _End,
)
SSLRequest = Message(b"", Const(SSL_REQUEST_CODE, Int32ub))
GSSENCRequest = Message(b"", Const(GSSENC_REQUEST_CODE, Int32ub))
# `key` is the whole body of a BackendKeyData: the process id and the secret.
CancelRequest = Message(b"", Const(CANCEL_REQUEST_CODE, Int32ub), "key" / GreedyBytes)

# From the client, to log in. Only the server's request tells these apart.

PasswordMessage = Message(b"p", "password" / String)
GSSResponse = Message(b"p", "data" / GreedyBytes)
SASLInitialResponse = Message(b"p", "mechanism" / String, "data" / Value)
SASLResponse = Message(b"p", "data" / GreedyBytes)

# From the client.

Query = Message(b"Q", "sql" / String)
Parse = Message(b"P", "name" / String, "sql" / String, "parameter_types" / counted(_Oid))
Bind = Message(
    b"B",
    "portal" / String,
    "statement" / String,
    "parameter_formats" / counted(_Format),
    "parameters" / counted(Value),
    "result_formats" / counted(_Format),
)
Describe = Message(b"D", "kind" / Bytes(1), "name" / String)  # S for a statement, P for a portal
Execute = Message(b"E", "portal" / String, "max_rows" / Default(Int32sb, 0))
Close = Message(b"C", "kind" / Bytes(1), "name" / String)
Flush = Message(b"H")
Sync = Message(b"S")
FunctionCall = Message(
    b"F",
    "function" / _Oid,
    "argument_formats" / counted(_Format),
    "arguments" / counted(Value),
    "result_format" / Default(_Format, 0),
)
CopyFail = Message(b"f", "reason" / String)
Terminate = Message(b"X")

# Both ways.

CopyData = Message(b"d", "data" / GreedyBytes)
CopyDone = Message(b"c")

# From the server, to log in.

Authentication = Message(b"R", "code" / Int32ub, "data" / GreedyBytes)  # any of the following
AuthenticationOk = Message(b"R", Const(AUTHENTICATION_OK, Int32ub))
AuthenticationKerberosV5 = Message(b"R", Const(AUTHENTICATION_KERBEROS_V5, Int32ub))
AuthenticationCleartextPassword = Message(b"R", Const(AUTHENTICATION_CLEARTEXT, Int32ub))
AuthenticationMD5Password = Message(b"R", Const(AUTHENTICATION_MD5, Int32ub), "salt" / Bytes(4))
AuthenticationSCMCredential = Message(b"R", Const(AUTHENTICATION_SCM_CREDENTIAL, Int32ub))
AuthenticationGSS = Message(b"R", Const(AUTHENTICATION_GSS, Int32ub))
AuthenticationGSSContinue = Message(
    b"R", Const(AUTHENTICATION_GSS_CONTINUE, Int32ub), "data" / GreedyBytes
)
AuthenticationSSPI = Message(b"R", Const(AUTHENTICATION_SSPI, Int32ub))
AuthenticationSASL = Message(
    b"R", Const(AUTHENTICATION_SASL, Int32ub), "mechanisms" / GreedyRange(_Name), _End
)
AuthenticationSASLContinue = Message(
    b"R", Const(AUTHENTICATION_SASL_CONTINUE, Int32ub), "data" / GreedyBytes
)
AuthenticationSASLFinal = Message(
    b"R", Const(AUTHENTICATION_SASL_FINAL, Int32ub), "data" / GreedyBytes
)
# The secret is 4 bytes in protocol 3.0, and up to 256 in 3.2.
BackendKeyData = Message(b"K", "pid" / Int32ub, "secret" / GreedyBytes)
NegotiateProtocolVersion = Message(
    b"v", "version" / Int32ub, "unknown_options" / Default(PrefixedArray(Int32ub, String), ())
)

# From the server.

_Column = Struct(
    "name" / String,
    "table" / _Oid,
    "attribute" / Int16sb,
    "type" / _Oid,
    "size" / Int16sb,
    "modifier" / Int32sb,
    "format" / _Format,
)
_COPY: Final = ("format" / Int8ub, "column_formats" / counted(_Format))
_FIELDS: Final = (
    "fields" / GreedyRange(Struct("code" / NoneOf(Bytes(1), [b"\0"]), "value" / String)),
    _End,
)

ParseComplete = Message(b"1")
BindComplete = Message(b"2")
CloseComplete = Message(b"3")
ParameterDescription = Message(b"t", "parameter_types" / counted(_Oid))
RowDescription = Message(b"T", "columns" / counted(_Column))
NoData = Message(b"n")
DataRow = Message(b"D", "columns" / counted(Struct("value" / Value)))
CommandComplete = Message(b"C", "tag" / String)
EmptyQueryResponse = Message(b"I")
PortalSuspended = Message(b"s")
FunctionCallResponse = Message(b"V", "result" / Value)
CopyInResponse = Message(b"G", *_COPY)
CopyOutResponse = Message(b"H", *_COPY)
CopyBothResponse = Message(b"W", *_COPY)
ErrorResponse = Message(b"E", *_FIELDS)
NoticeResponse = Message(b"N", *_FIELDS)
NotificationResponse = Message(b"A", "pid" / Int32ub, "channel" / String, "payload" / String)
ParameterStatus = Message(b"S", "name" / String, "value" / String)
ReadyForQuery = Message(b"Z", "status" / Bytes(1))

SYNC: Final = Sync.build()
FLUSH: Final = Flush.build()
TERMINATE: Final = Terminate.build()
BIND_COMPLETE: Final = BindComplete.build()
NO_DATA: Final = NoData.build()
READY: Final = {status: ReadyForQuery.build(status=bytes([status])) for status in b"ITE"}
