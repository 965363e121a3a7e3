"""The Express app of programs/express.cjs, over HTTP."""

import json
import re
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import pytest

from tests.compat.runtimes import PROGRAMS, node

SLEEP = "pg_sleep(30) AS express"
TRACE = f"00-{'a' * 32}-{'b' * 16}-01"


@contextmanager
def service(url, versions):
    program = node(PROGRAMS / "express.cjs", DATABASE_URL=url, **versions)
    with subprocess.Popen(**program, stdout=subprocess.PIPE) as app:
        try:
            yield int(app.stdout.readline())
        finally:
            app.terminate()


@pytest.fixture(scope="module")
def ask(proxy, scratch, versions):
    def ask(path, headers=None, body=None):
        with closing(HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
            connection.request("POST" if body else "GET", path, body, headers or {})
            response = connection.getresponse()
            response.body = response.read()
            return response

    with service(proxy.url(database=scratch), versions) as port:
        yield ask


def tags(response):
    return dict(re.findall(r"(\w+)='([^']*)'", json.loads(response.body)))


def assert_timeout(ask, headers, millis):
    before = time.time() * 1000
    deadline = int(tags(ask("/tags/1", headers))["deadline"])
    assert before - 2 <= deadline - millis <= time.time() * 1000


def test_a_slow_endpoint_gets_504_on_time_while_a_fast_one_is_served(ask, postgres):
    def slow():
        start = time.monotonic()
        assert ask("/slow").status == 504
        return time.monotonic() - start - 0.4

    late, served = [], 0
    with ThreadPoolExecutor(1) as threads:
        while len(late) < 3 or (len(late) < 10 and not (min(late) < 0.1 and served)):
            answer = threads.submit(slow)
            while not answer.done():
                was_running = postgres.running(SLEEP)
                assert json.loads(ask("/fast").body) == [{"one": 1}]
                served += bool(was_running and postgres.running(SLEEP))
                time.sleep(0.05)
            late.append(answer.result())
            assert not postgres.running(SLEEP)
    print(f"504 came a median of {statistics.median(late) * 1000:.0f} ms after the deadline")
    assert -0.01 < min(late) < 0.1
    assert served


@pytest.mark.parametrize(
    ("path", "status", "retry_after"),
    [
        ("/raise/57014", 504, None),
        ("/raise/55P03", 503, "1"),
        ("/raise/53000?wrapped=1", 503, "1"),
        ("/raise/08007", 500, None),
        ("/raise/23505", 500, None),
        ("/lost", 500, None),
    ],
)
def test_errors_become_answers(ask, path, status, retry_after):
    response = ask(path)
    assert (response.status, response.getheader("Retry-After")) == (status, retry_after)


@pytest.mark.parametrize(
    ("name", "value", "millis"),
    [
        ("grpc-timeout", "3S", 3000),
        ("grpc-timeout", "9S, 500m", 500),
        ("grpc-timeout", "0m", 0),
        ("grpc-timeout", "1H", 20_000),
        ("grpc-timeout", "3s", 20_000),
        ("x-envoy-expected-rq-timeout-ms", "1500", 1500),
        ("x-envoy-expected-rq-timeout-ms", "0", 20_000),
        ("X-Timeout", "1.5 S", 1500),
        ("X-Timeout", "-1s", 0),
        ("X-Timeout", "30", 20_000),
        ("X-Request-Start", "t=5", 20_000),
        ("X-Request-Start", "t=4000000000", 20_000),
    ],
)
def test_a_header_only_tightens_and_a_bad_one_is_ignored(ask, name, value, millis):
    assert_timeout(ask, {name: value}, millis)


@pytest.mark.parametrize("per_second", [1, 10**3, 10**6, 10**9])
def test_the_wait_in_front_of_the_app_counts(ask, per_second):
    start = int(time.time()) - 2
    seen = tags(ask("/tags/1", {"X-Request-Start": f"t={start * per_second}"}))
    assert int(seen["deadline"]) == pytest.approx((start + 20) * 1000, abs=1)


@pytest.mark.parametrize(
    ("path", "route"),
    [
        ("/tags/7", "/tags/=id"),
        ("/v1/shops/1/orders/1", "/v1/shops/=shop/orders/=id"),
        ("/V1/Shops/shops/orders/2", "/v1/shops/=shop/orders/=id"),
        ("/v1/shops/A%2Fb%20%C3%89/orders/2", "/v1/shops/=shop/orders/=id"),
    ],
)
def test_the_route_is_the_pattern(ask, path, route):
    assert tags(ask(path))["route"] == route


def test_ids_are_carried_past_a_body_parser(ask):
    headers = {"X-Request-Id": "a'*/", "traceparent": TRACE, "Content-Type": "application/json"}
    seen = tags(ask("/tags/1", headers, json.dumps(["x" * 90_000])))
    assert (seen["request_id"], seen["traceparent"]) == ("a~27~2A/", TRACE)
    assert tags(ask("/tags/1", {"traceparent": "bad"})).keys() == {"deadline", "route"}


def test_a_deadline_crosses_two_services_and_stops_the_second_ones_sql(
    ask, postgres, proxy, scratch, versions, wait_until
):
    request_id = f"relayed-{versions['PG']}"
    with service(proxy.url(database=scratch), versions) as second:
        start = time.monotonic()
        assert ask(f"/relay/{second}", {"X-Request-Id": request_id}).status == 504
        assert time.monotonic() - start > 0.99
        assert not postgres.running(SLEEP)
    wait_until(lambda: request_id in proxy.log())
    [stop] = [json.loads(line) for line in proxy.log().splitlines() if request_id in line]
    assert stop["route"] == "/patient"
    assert stop["budget_ms"] <= 700  # The first service spent 300 ms, and the second allows 20 s.


def test_a_caller_with_no_time_left_gets_504(ask):
    assert ask("/fast", {"grpc-timeout": "0m"}).status == 504


def test_the_middleware_takes_a_request_back_from_anothers_scope(ask):
    def time_left(seconds):
        seen = tags(ask("/paired", {"grpc-timeout": f"{seconds}S"}))
        return int(seen["deadline"]) / 1000 - time.time()

    with ThreadPoolExecutor(1) as threads:
        patient = threads.submit(time_left, 15)
        time.sleep(0.05)
        assert time_left(1) <= 1 < patient.result()
