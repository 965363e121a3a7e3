"""A route as the app's log has it, in a policy and in `cancel`, against a real proxy."""

from pgdeadline.app import deadline_after, tag
from tests.operate.commands import Operator


def test_a_route_from_the_apps_log_is_limited_and_cancelled(operated, log_in):
    proxy = operated('[routes."/slow/<int:ms>/"]\nmax = "50ms"')
    operator, client = Operator(proxy), log_in(proxy)

    def request(route, seconds=0):
        with deadline_after(60, route=route):
            return client.query(tag(f"SELECT pg_sleep({seconds})")).sqlstates

    assert request("/slow/<int:ms>/", 10) == ["57014"]
    assert request("/orders/:id") == []
    assert "is known" not in operator("cancel", "--route", "/orders/:id", "--for", "1m").stdout
    assert (request("/orders/:id"), request("/orders")) == (["53000"], [])
