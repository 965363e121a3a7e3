"""clients/node with node-postgres. The scenarios are in programs/client.cjs."""

import json
import shutil
import subprocess

import pytest

from pgdeadline.app import deadline_at, tag
from pgdeadline.cli.scratch.system import run
from tests.compat.runtimes import PROGRAMS, node, node_modules, report

CLIENT = PROGRAMS.parents[2] / "clients" / "node"
ROUTES = ["/a/:id", "*/ ' /* -- --- \\ %s ? $1 ;\n\0", "é😀~", "x" * 200, "x" * 201, "😀" * 150]
TEXT = "current_query() AS text"
HINTS = [  # @ is where the tags belong
    f"/*+ SeqScan(t) */@ SELECT {TEXT}",
    f"\r\n\t/*+\n SeqScan(t)\n*/@SELECT {TEXT}",
    f"(SELECT /*+ SeqScan(t) */@ {TEXT})",
    f"/*NO LOAD BALANCE*/@ SELECT {TEXT}",
    f"@SELECT {TEXT}, '/*+ a string */'",
    f"@-- /*+ no hint */\nSELECT {TEXT}",
    f"@/*+ /* nested */ */ SELECT {TEXT}",
    f"@/*+ /*/ nested */ */ SELECT {TEXT}",
]


@pytest.fixture(scope="module")
def seen(postgres, proxy, scratch, versions):
    urls = {"DIRECT_URL": postgres.url(database=scratch), "PROXY_URL": proxy.url(database=scratch)}
    texts = {"ROUTES": json.dumps(ROUTES), "HINTS": json.dumps(HINTS).replace("@", "")}
    return report(node(PROGRAMS / "client.cjs", **texts, **urls, **versions))


@pytest.mark.parametrize("style", ["", " callback"])
@pytest.mark.parametrize("call", ["pool.query", "pool.connect"])
def test_queued_callers_each_keep_their_own_deadline(seen, call, style):
    assert seen[call + style] == [[1], [], [3], [], [5]]


@pytest.mark.parametrize(
    "form",
    [
        "text",
        "frozen config",
        "config with getters",
        "callback in the config",
        "reused Query",
        "cursor",
    ],
)
def test_each_run_carries_only_the_deadline_of_its_caller(seen, form):
    assert seen[form] == [[1], [2], []]


def test_a_named_statement_is_prepared_once_and_without_a_deadline(seen):
    assert seen["named"] == [{"statement": "SELECT 1"}]


def test_a_named_statement_keeps_its_deadline_in_autocommit(seen):
    stopped = ["spent", "first", "again", "by name", "callback", "Query", "its own timeout"]
    fine = ["in time", "without a deadline", "a table", "no transaction block", "rollback"]
    expected = dict.fromkeys(stopped, "57014") | dict.fromkeys(fine, "ok")
    assert seen["named in autocommit"] == expected | {"no table": "42P01", "rows": [[1], [2], [3]]}


def test_a_spent_request_does_not_fail_others_that_share_its_named_statement(seen):
    assert seen["named in a pipeline"] == ["57014", "ok", "57014", "ok"]


def test_a_hint_stays_the_first_comment(seen):
    tagged = [text.replace("@", "/*deadline='4000000000001'*/ ") for text in HINTS]
    assert seen["hints"] == [text for text in tagged for _ in ["text", "config", "cursor"]]


def test_a_job_has_a_budget_of_its_own(seen):
    job = seen["jobs"]
    assert (job["self"], job["argument"], job["length"], job["nap"]) == ("queue", 7, 1, "57014")
    assert 0 < job["left"] <= 9000
    assert ",route='report'*/" in job["text"]


def test_headers_carry_the_time_left_and_only_an_id_that_can_be_sent(seen):
    assert seen["headers"] == {
        "none": [{}, {}, {}],
        "left": [{"grpc-timeout": left} for left in ["250m", "0m", "0m", "99999999m"]],
        "ids": [{"grpc-timeout": "5m", "x-request-id": "a 1"}, *[{"grpc-timeout": "5m"}] * 3],
    }


def test_the_oldest_versions_tested_are_the_oldest_allowed():
    def manifest(folder):
        return json.loads((folder / "package.json").read_text())

    for name, allowed in manifest(CLIENT)["peerDependencies"].items():
        assert allowed == ">=" + manifest(node_modules() / f"{name}-oldest")["version"]
    oldest = node_modules() / "pg-oldest"
    pool = manifest(oldest / "node_modules/pg-pool")
    assert manifest(oldest)["dependencies"]["pg-pool"] == "^" + pool["version"]


def test_event_listeners_never_get_some_requests_deadline(seen):
    assert seen["events"] == [""]


def test_the_deadline_stops_work_through_the_proxy(seen):
    stopped = dict.fromkeys(["text", "cursor", "named"], "57014")
    assert seen["stopped"] == stopped | {"rollback": "ok", "after": "ok"}


def test_without_the_proxy_tags_do_no_harm(seen):
    assert seen["direct"] == [{"a": "?"}]


def test_deadlines_nest_and_only_tighten(seen):
    assert seen["nested"] == [[5], [2], [], [5]]
    assert seen["untagged"] == "SELECT 1"


def test_tags_are_written_as_in_python(seen):
    for route, text in zip(ROUTES, seen["routes"], strict=True):
        with deadline_at(4e9, route=route):
            assert text == tag("SELECT 1")


def test_bad_arguments_are_refused_with_the_cause(seen):
    causes = ["milliseconds", "milliseconds", "made with new", "made with new"]
    causes += ["must be a function", "milliseconds", "must be a function"]
    for message, cause in zip(seen["refusals"], causes, strict=True):
        assert cause in message


def test_it_installs_by_path_and_its_types_compile(tmp_path):
    (tmp_path / "package.json").write_text("{}")
    run("npm", "install", "--offline", "--install-links", "--no-audit", CLIENT, cwd=tmp_path)
    for name in ["@types", "express", "pg"]:
        (tmp_path / "node_modules" / name).symlink_to(node_modules() / name)
    shutil.copy(PROGRAMS / "typed.mts", tmp_path)
    flags = ["--strict", "--module", "nodenext", "--skipDefaultLibCheck", "--types", "node"]
    tsc = node(node_modules() / "typescript/bin/tsc", *flags, "--lib", "esnext", "typed.mts")
    done = subprocess.run(**tsc, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stdout
    imported, required = report(node(tmp_path / "typed.mjs"))
    assert imported == required == "/*deadline='4000000000000',route='r'*/ a"
