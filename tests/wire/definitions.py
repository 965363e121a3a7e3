"""Every definition in `messages`, with a strategy for each of its fields."""

from hypothesis import settings
from hypothesis import strategies as st

from pgdeadline.wire import messages

QUICK = settings(derandomize=True, deadline=None, max_examples=60)


def _without_nul(data):
    return data.replace(b"\0", b"\1")


def _integers(bits, signed=False):
    low = -(1 << bits - 1) if signed else 0
    return st.integers(low, low + (1 << bits) - 1)


def _list(item):
    return st.lists(item, max_size=4)


def _records(**fields):
    return _list(st.fixed_dictionaries(fields))


data = st.binary(max_size=40)
# The sizes are around those at which a name is cut, and at which a string takes a second read.
_long = st.builds(bytes.ljust, data, st.sampled_from([62, 63, 64, 255, 256, 257, 600]))
string = (data | _long).map(_without_nul)
name = string.filter(bool)
value = st.none() | data
oid = _integers(32)
_formats = _list(st.integers(0, 1))
_target = {"kind": st.sampled_from([b"S", b"P"]), "name": string}
_copy = {"format": st.integers(0, 1), "column_formats": _formats}
_report = {
    "fields": _records(code=st.binary(min_size=1, max_size=1).map(_without_nul), value=string)
}

FIRST = {
    "StartupMessage": {"version": oid, "parameters": _records(name=name, value=string)},
    "SSLRequest": {},
    "GSSENCRequest": {},
    "CancelRequest": {"key": data},
}
_BOTH = {"CopyData": {"data": data}, "CopyDone": {}}
FRONTEND = _BOTH | {
    "PasswordMessage": {"password": string},
    "GSSResponse": {"data": data},
    "SASLInitialResponse": {"mechanism": string, "data": value},
    "SASLResponse": {"data": data},
    "Query": {"sql": string},
    "Parse": {"name": string, "sql": string, "parameter_types": _list(oid)},
    "Bind": {
        "portal": string,
        "statement": string,
        "parameter_formats": _formats,
        "parameters": _list(value),
        "result_formats": _formats,
    },
    "Describe": _target,
    "Execute": {"portal": string, "max_rows": _integers(32, signed=True)},
    "Close": _target,
    "Flush": {},
    "Sync": {},
    "FunctionCall": {
        "function": oid,
        "argument_formats": _formats,
        "arguments": _list(value),
        "result_format": st.integers(0, 1),
    },
    "CopyFail": {"reason": string},
    "Terminate": {},
}
BACKEND = _BOTH | {
    "Authentication": {"code": oid, "data": data},
    "AuthenticationOk": {},
    "AuthenticationKerberosV5": {},
    "AuthenticationCleartextPassword": {},
    "AuthenticationMD5Password": {"salt": st.binary(min_size=4, max_size=4)},
    "AuthenticationSCMCredential": {},
    "AuthenticationGSS": {},
    "AuthenticationGSSContinue": {"data": data},
    "AuthenticationSSPI": {},
    "AuthenticationSASL": {"mechanisms": _list(name)},
    "AuthenticationSASLContinue": {"data": data},
    "AuthenticationSASLFinal": {"data": data},
    "BackendKeyData": {"pid": oid, "secret": data},
    "NegotiateProtocolVersion": {"version": oid, "unknown_options": _list(string)},
    "ParseComplete": {},
    "BindComplete": {},
    "CloseComplete": {},
    "ParameterDescription": {"parameter_types": _list(oid)},
    "RowDescription": {
        "columns": _records(
            name=string,
            table=oid,
            attribute=_integers(16, signed=True),
            type=oid,
            size=_integers(16, signed=True),
            modifier=_integers(32, signed=True),
            format=st.integers(0, 1),
        )
    },
    "NoData": {},
    "DataRow": {"columns": _records(value=value)},
    "CommandComplete": {"tag": string},
    "EmptyQueryResponse": {},
    "PortalSuspended": {},
    "FunctionCallResponse": {"result": value},
    "CopyInResponse": _copy,
    "CopyOutResponse": _copy,
    "CopyBothResponse": _copy,
    "ErrorResponse": _report,
    "NoticeResponse": _report,
    "NotificationResponse": {"pid": oid, "channel": string, "payload": string},
    "ParameterStatus": {"name": string, "value": string},
    "ReadyForQuery": {"status": st.sampled_from([b"I", b"T", b"E"])},
}
ALL = FIRST | FRONTEND | BACKEND


def fields_of(definition):
    return st.fixed_dictionaries(ALL[definition])


def built(definition):
    return fields_of(definition).map(lambda fields: getattr(messages, definition).build(**fields))


def plain(parsed):
    """Without construct's own entries."""
    if isinstance(parsed, dict):
        return {key: plain(each) for key, each in parsed.items() if not key.startswith("_")}
    return [plain(each) for each in parsed] if isinstance(parsed, list) else parsed
