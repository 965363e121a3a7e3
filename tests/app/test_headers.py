import pytest

from pgdeadline.app.headers import HeaderReader

NOW = 1_800_000_000.0
ENVOY = "x-envoy-expected-rq-timeout-ms"
START = "x-request-start"


def left(headers, **options):
    return HeaderReader(timeout="2s", **options).read(headers.get, NOW).deadline - NOW


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"grpc-timeout": "250m"}, 0.25),
        ({"grpc-timeout": "1S"}, 1),
        ({"grpc-timeout": "1M"}, 2),
        ({"grpc-timeout": "0n"}, 0),
        ({"grpc-timeout": "1S, 500000u"}, 0.5),
        ({ENVOY: " 300 ", "grpc-timeout": "1S"}, 0.3),
        ({ENVOY: "0"}, 2),
        ({ENVOY: "-5"}, 2),
        ({"x-limit": "1.5 S"}, 1.5),
        ({"x-limit": "1h"}, 2),
        ({"x-limit": "1"}, 2),
        ({START: "t=1799999999.500"}, 1.5),
        ({START: "1799999999500"}, 1.5),
        ({START: "t=1799999999500000 D=12"}, 1.5),
        ({START: "t=1799999999.5", "grpc-timeout": "1S"}, 0.5),
        ({START: "t=1799999990"}, 0),
        ({START: "t=1800000005"}, 2),
        ({START: "t=1799990000"}, 2),
    ],
)
def test_headers_only_tighten(headers, seconds):
    assert left(headers, header="X-Limit") == pytest.approx(seconds, abs=1e-5)


@pytest.mark.parametrize("name", ["grpc-timeout", ENVOY, START, "x-limit-ms"])
@pytest.mark.parametrize("value", ["", ",", "nan", "inf", "soon", "t=", "\u0661", "9" * 5000])
def test_bad_header_is_ignored(name, value):
    assert left({name: value}, header="X-Limit-Ms") == 2


def test_header_name_can_give_the_unit():
    assert left({"x-limit-ms": "500"}, header="X-Limit-Ms") == 0.5


def test_request_start_can_be_switched_off():
    assert left({START: "t=1799999999"}, request_start=False) == 2


def test_ids():
    reader = HeaderReader(timeout=1, request_id_header="CF-Ray")
    request = reader.read({"cf-ray": "abc", "traceparent": "junk"}.get, NOW)
    assert (request.request_id, request.traceparent) == ("abc", None)


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf"), None, True, "2"])
def test_bad_timeout_is_refused(timeout):
    with pytest.raises(ValueError, match=r"timeout must|add a unit"):
        HeaderReader(timeout=timeout)
