"""clients/node with node-postgres. The scenarios are in programs/client.cjs."""

import json
import shutil
import subprocess

import pytest

from pgdeadline.app import deadline_at, tag
from pgdeadline.cli.scratch.system import run
from tests.compat.runtimes import PROGRAMS, node, node_modules, report

ROUTES = ["/a/:id", "*/ ' /* -- --- \\ %s ? $1 ;\n\0", "é😀~", "x" * 200, "x" * 201, "😀" * 150]


@pytest.fixture(scope="session")
def seen(postgres, proxy, scratch):
    urls = {"DIRECT_URL": postgres.url(database=scratch), "PROXY_URL": proxy.url(database=scratch)}
    return report(node(PROGRAMS / "client.cjs", ROUTES=json.dumps(ROUTES), **urls))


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
    causes = ["milliseconds", "milliseconds", "made with new"]
    for message, cause in zip(seen["refusals"], causes, strict=True):
        assert cause in message


def test_it_installs_by_path_and_its_types_compile(tmp_path):
    (tmp_path / "package.json").write_text("{}")
    client = PROGRAMS.parents[2] / "clients" / "node"
    run("npm", "install", "--offline", "--install-links", "--no-audit", client, cwd=tmp_path)
    for name in ["@types", "express", "pg"]:
        (tmp_path / "node_modules" / name).symlink_to(node_modules() / name)
    shutil.copy(PROGRAMS / "typed.mts", tmp_path)
    flags = ["--strict", "--module", "nodenext", "--skipDefaultLibCheck", "--types", "node"]
    tsc = node(node_modules() / "typescript/bin/tsc", *flags, "--lib", "esnext", "typed.mts")
    done = subprocess.run(**tsc, cwd=tmp_path, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stdout
    imported, required = report(node(tmp_path / "typed.mjs"))
    assert imported == required == "/*deadline='4000000000000',route='r'*/ a"
