"""The Rails recipe, as printed, in a real Rails app."""

import json
import re
import subprocess
from contextlib import contextmanager
from urllib.parse import urlencode

import pytest

from pgdeadline.cli.scratch.system import clean_env
from tests.recipes.install import PROGRAMS, ruby
from tests.support.manual import printed
from tests.support.proxy import Proxy

POLICY = """
[routes."orders#sql"]
lock = "50ms"
[routes."api#find"]
deny = true
[routes.SleepJob]
max = "300ms"
"""
SLOW = "SELECT 1 FROM pg_sleep(5)"  # the recipe allows 2 s
TIMED_OUT = [504, None]


@contextmanager
def rails(folder, url, tag_format):
    """Each part of the recipe becomes the file that it names, or goes into that file's class."""
    app = (PROGRAMS / "app.rb").read_text()
    for name, code in re.findall(r"(?ms)^# (\S+\.rb)\n(.*?)(?=^# \S+\.rb$|\Z)", *printed("ruby")):
        if f"# RECIPE {name}" in app:
            app = app.replace(f"# RECIPE {name}", code)
        else:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(code)
    (folder / "app.rb").write_text(app)
    env = clean_env() | {"DATABASE_URL": url, "RAILS_ENV": "production", "FORMAT": tag_format}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*ruby(), "app.rb"], cwd=folder, env=env, **pipes) as process:

        def get(path, **parameters):
            print(f"{path}?{urlencode(parameters)}", file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield get


@pytest.fixture(scope="module")
def shop(postgres, tmp_path_factory):
    """A proxy with POLICY. Its `database` has one order."""
    database, tenants = postgres.create_database(), tmp_path_factory.mktemp("tenants")
    postgres.sql(
        "CREATE TABLE orders (id int PRIMARY KEY); INSERT INTO orders VALUES (1)", None, database
    )
    (tenants / "default.toml").write_text(POLICY)
    with Proxy(postgres, "--policies", tenants) as proxy:
        proxy.database = database
        yield proxy
    postgres.drop_database(database)


@pytest.fixture(scope="module")
def get(shop, tmp_path_factory):
    url = shop.url(database=shop.database)
    with rails(tmp_path_factory.mktemp("rails"), url, "sqlcommenter") as get:
        yield get


@pytest.mark.parametrize("sql", [SLOW, f"{SLOW};", f"{SLOW} -- why"])
def test_a_slow_query_is_stopped_and_the_connection_lives(get, sql):
    backend = get("/orders/sql", sql="SELECT pg_backend_pid()")
    assert get("/orders/sql", sql=sql) == TIMED_OUT
    assert backend[0] == 200 and get("/orders/sql", sql="SELECT pg_backend_pid()") == backend


@pytest.mark.parametrize(
    ("path", "parameters"),
    [
        ("/orders/find", {"slow_login": 1}),
        ("/orders/view", {}),
        ("/orders/async", {}),
        ("/api/sql", {"sql": SLOW}),
    ],
    ids=["an earlier callback", "a view", "load_async", "another base class"],
)
def test_the_deadline_reaches(get, path, parameters):
    assert get(path, **parameters) == TIMED_OUT


def test_a_transaction_is_undone(get):
    assert get("/orders/write") == TIMED_OUT
    assert get("/orders/sql", sql="SELECT id FROM orders") == [200, [[1]]]


def test_a_job_has_its_routes_budget_and_not_the_requests(get):
    assert get("/orders/job", seconds=0) == [200, ["done"]]
    assert get("/orders/job", seconds=5) == [200, ["stopped"]]


def test_a_refusal_and_a_lock_wait_are_503(get, shop):
    assert get("/api/find", id=1) == [503, None]
    with shop.postgres.connect(database=shop.database, autocommit=False) as holder:
        holder.execute("LOCK orders")
        assert get("/orders/sql", sql="SELECT * FROM orders") == [503, None]


def test_a_hint_stays_the_first_comment(get):
    hinted = "/*+ SeqScan(orders) */ SELECT current_query()"
    [[written]], [built] = get("/orders/sql", sql=hinted)[1], get("/orders/hinted")[1]
    assert written.startswith(hinted) and built.startswith("SELECT /*+ SeqScan(orders) */")
    assert "deadline=" in written and "deadline=" in built


def test_deadlines_leave_no_prepared_statements(get):
    assert [get("/orders/find", id=1) for _ in range(20)] == [[200, [1]]] * 20
    assert get("/orders/sql", sql="SELECT count(*) FROM pg_prepared_statements") == [200, [[0]]]


def test_the_older_format_and_a_first_request_that_is_too_late_to_connect(shop, tmp_path):
    with rails(tmp_path, shop.url(database=shop.database), "legacy") as get:
        assert get("/orders/late", id=1) == TIMED_OUT
        assert get("/orders/sql", sql="SHOW intervalstyle") == [200, [["iso_8601"]]]  # Rails's own
        assert get("/orders/sql", sql=SLOW) == TIMED_OUT
        assert get("/api/find", id=1) == [503, None]
