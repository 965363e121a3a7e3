"""The rollout page, followed as printed."""

import json
import re
import shlex
import signal
import subprocess
import sys
import tomllib
from contextlib import contextmanager
from pathlib import Path

import pytest

from pgdeadline.cli.scratch.system import clean_env
from pgdeadline.durations import parse_duration
from tests.support.wait import wait_until

PAGE = (Path(__file__).parents[2] / "docs/rollout.md").read_text()
OBSERVE, _, BUDGET, LIMITS = re.findall(r"(?s)```toml\n(.*?)```", PAGE)
MIDDLEWARE = "pgdeadline.app.django.middleware.DeadlineMiddleware"
SLOW_COMMITS = """
    CREATE TABLE orders (seconds float);
    CREATE SEQUENCE n;
    GRANT USAGE ON n TO scram_user;
    GRANT INSERT ON orders TO scram_user;
    CREATE FUNCTION nap() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(NEW.seconds); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER nap AFTER INSERT ON orders INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION nap();
"""


@contextmanager
def django_app(url, middleware):
    command = [sys.executable, Path(__file__).with_name("rollout_app.py"), *middleware]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=clean_env() | {"DATABASE_URL": url}, **pipes) as app:

        def get(work, seconds):
            print(f"/shop/{work}?seconds={seconds}", file=app.stdin, flush=True)
            return int(app.stdout.readline())

        yield get


def logged(proxy, message):
    lines = map(json.loads, proxy.log().split("\n")[:-1])
    return [line for line in lines if line["message"] == message]


def run_printed(start, folder, env):
    """Runs the page's command that starts so."""
    [line] = re.findall(rf"(?m)^(?:\$ )?({start}.*)", PAGE)
    script = f'pgdeadline() {{ {shlex.quote(sys.executable)} -m pgdeadline "$@"; }}; {line}'
    done = subprocess.run(
        ["sh", "-c", script], cwd=folder, env=env, capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("middleware", [[], [MIDDLEWARE]], ids=["untagged", "middleware"])
def test_the_advice_stops_a_query_that_turns_slow(
    middleware, shared_postgres, start_proxy, tmp_path
):
    postgres = shared_postgres("system")
    database = postgres.create_database()
    postgres.sql(SLOW_COMMITS, database=database)
    file = tmp_path / "tenants/shop.toml"
    file.parent.mkdir()
    file.write_text(OBSERVE.replace('"shop"', '"scram_user"'))
    proxy = start_proxy(postgres, "--policies", file.parent)
    env = clean_env() | {"PGDEADLINE_METRICS": f"127.0.0.1:{proxy.metrics_port}"}

    @contextmanager
    def reloaded():
        before = len(logged(proxy, "reloaded the policies"))
        yield
        proxy.process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(logged(proxy, "reloaded the policies")) > before)

    def edit(old, new):
        with reloaded():
            file.write_text(file.read_text().replace(old, new))

    with django_app(proxy.url("scram_user", database), middleware) as get:
        assert {get(work, 0) for work in ("search", "order") for _ in range(200)} == {200}
        rare = ("report", "migrate", "order")
        assert [get(work, 0.3) for work in rare] == [200] * 3

        run_printed("pgdeadline advise", tmp_path, env)
        advice = (tmp_path / "advice.toml").read_text()
        print(advice)
        [search] = re.findall(r'\[queries\."(\w+)"\]\n# SELECT pg_sleep', advice)
        budgets = tomllib.loads(advice)["queries"]
        assert len(budgets) == 2 and "the peak 1," in advice
        # A busy machine gets longer budgets.
        slow = 0.1 + max(parse_duration(table["max"]) for table in budgets.values())
        with reloaded():
            run_printed("cat advice.toml >>", tmp_path, env)
        run_printed("pgdeadline check", tmp_path, env)
        run_printed("pgdeadline explain", tmp_path, env)

        assert get("search", slow) == 200
        [line] = wait_until(lambda: logged(proxy, "would have stopped a statement"))
        assert (line["query"], line["budget_source"]) == (search, "the policy's max")

        edit(f'"{search}"]\n', f'"{search}"]\nmode = "enforce"\n')
        assert get("search", 10) == (504 if middleware else 500)
        [line] = wait_until(lambda: logged(proxy, "stopped a statement"))
        assert (line["query"], line["sqlstate"]) == (search, "57014")

        if middleware:  # one route, while the tenant is still observed
            edit('"/shop/<work>"]\n', '"/shop/<work>"]\nmode = "enforce"\n')
            assert get("report", 10) == 504

        edit('mode = "observe"\n', f'mode = "enforce"\n{BUDGET}{LIMITS}')
        assert get("search", 10) == (504 if middleware else 500)
        assert [get(work, 0.3) for work in ("report", "migrate")] == [200] * 2
        assert get("order", slow) == 200
        if middleware:  # the route's max holds for a query with no table, well before the deadline
            assert get("report", 10) == 504


def test_advice_adds_replicas_up_and_names_one_that_is_down(shared_postgres, start_proxy):
    proxies = [start_proxy(shared_postgres("system")) for _ in range(2)]
    for proxy in proxies:
        with proxy.connect() as connection:
            for number in range(60):
                connection.execute(f"SELECT 'secret{number}'")
    down = proxies[0].metrics_port
    addresses = ",".join(f"127.0.0.1:{proxy.metrics_port}" for proxy in proxies)
    command = [sys.executable, "-m", "pgdeadline", "advise", "--tenant", "default"]

    def advise():
        return subprocess.run(
            [*command, "--metrics", addresses], env=clean_env(), capture_output=True, text=True
        )

    both = advise()
    assert len(tomllib.loads(both.stdout)["queries"]) == 1
    assert "120 statements" in both.stdout and "secret" not in both.stdout
    proxies[0].stop()
    one = advise()
    assert (one.returncode, tomllib.loads(one.stdout)) == (0, {})
    assert f"127.0.0.1:{down}" in one.stdout and f"127.0.0.1:{down}" in one.stderr
