"""`make package-check`: each way to install the last commit gives a working `pgdeadline demo`.

Compiling is slow, so it is done only three times: a wheel and the manual's install on the first
Python, and the Dockerfile on the last.
"""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psycopg
import pytest

from pgdeadline.cli.scratch.system import as_server, clean_env, free_port, hand_over
from tests.deploy import dockerfile
from tests.manual.helpers import block
from tests.support.postgres import Postgres
from tests.support.process import Process

PLAIN = {"PGDEADLINE_PLAIN_PYTHON": "1"}
NO_COMPILER = {"CC": "false"}


def run(*command, env=None, **popen):
    ours = clean_env()
    ours.pop("PYTHONPATH", None)  # it could hide the installed package behind the source
    popen = {"cwd": "/", "env": ours | (env or {})} | popen.pop("who", {}) | popen
    done = subprocess.run(command, capture_output=True, text=True, **popen)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout.strip()


def check_demo(label, venv, build, **popen):
    version = run(venv / "bin/pgdeadline", "--version", **popen)
    assert version.endswith(f"({build})"), f"{label}: {version}"
    assert any(venv.glob("lib/*/*/pgdeadline/**/*.so")) == (build == "compiled"), label
    output = run(venv / "bin/pgdeadline", "demo", **popen)
    assert "57014" in output and "55P03" in output, output
    print(f"ok  {run(venv / 'bin/python', '--version', **popen)}, {label}: {version}", flush=True)


def check_installs(python, sdist, clone, folder, compile_wheel):
    venv = folder / "venv"
    run(python, clone / "scripts/make_venv.py", venv)
    # A wheel that pip kept from one way would be installed in the next.
    pip = ("nice", venv / "bin/python", "-m", "pip", "--no-cache-dir")
    run(*pip, "wheel", "--no-deps", "-w", folder, sdist, env=None if compile_wheel else PLAIN)
    (wheel,) = folder.glob("*.whl")
    for label, source, env, build in (
        ("wheel", wheel, None, "compiled" if compile_wheel else "plain Python"),
        ("sdist without a C compiler", sdist, NO_COMPILER, "plain Python"),
        ("git", f"git+{clone.as_uri()}", PLAIN, "plain Python"),
    ):
        run(*pip, "install", source, env=env)
        check_demo(label, venv, build)
        run(*pip, "uninstall", "--yes", "pgdeadline")


def executable(python):
    return run(python, "-c", "import sys; print(sys.executable)")


def path_with_python(python, name, folder):
    """A PATH on which `name` is this Python."""
    (folder / "bin").mkdir(parents=True)
    (folder / "bin" / name).symlink_to(executable(python))
    return f"{folder}/bin:/usr/bin:/bin"


def check_manual(python, clone, folder):
    """The install of docs/deployment.md as printed, with a folder for /opt/pgdeadline."""
    source, venv = shutil.copytree(clone, folder / "src"), folder / "opt"
    script = block("deployment.md", "-m venv").replace(dockerfile.PREFIX, str(venv))
    path = path_with_python(python, "python3", folder)
    output = run("nice", "sh", "-ec", script, env={"PATH": path}, cwd=source)
    assert output.endswith("(compiled)"), output
    shutil.rmtree(source)
    check_demo("the manual's install", venv, "compiled")


class Container(Process):
    def __init__(self, who):
        self._who = who

    def _start(self):
        self._spawn(dockerfile.start_command(), **self._who)
        started = self._wait_for(lambda: re.search(r"DATABASE_URL=.*:(\d+)", self.output()))
        assert started, self.log()
        self.port = int(started[1])


def check_dockerfile(python, clone, folder):
    """Its commands with a folder for /opt/pgdeadline, on loopback, and never as root."""
    source, venv = folder / "src", folder / "opt"
    shutil.copytree(
        clone, source, ignore=lambda at, names: set(names) - set(dockerfile.context())
        if Path(at) == clone else (),
    )  # fmt: skip
    path = path_with_python(python, "python", folder)
    for each in [folder, source, *source.glob("proxy/**/")]:
        hand_over(each)
    for_pip = {k: v for k, v in os.environ.items() if k.startswith("PIP_")}
    builder = as_server() | {"env": for_pip | {"PATH": path, "HOME": str(folder)}, "cwd": source}
    for command in dockerfile.stages()[0]["RUN"]:
        run("nice", "sh", "-c", command.replace(dockerfile.PREFIX, str(venv)), who=builder)
    shutil.rmtree(source)

    env = dockerfile.environment()
    env["PATH"] = env["PATH"].replace(dockerfile.PREFIX, str(venv)).replace("$PATH", path)
    env["HOME"] = "/nonexistent"
    check_demo("Dockerfile", venv, "compiled", who=as_server() | {"env": env})
    with Postgres() as postgres:
        env |= {
            "PGDEADLINE_UPSTREAM": f"postgresql://127.0.0.1:{postgres.port}",
            "PGDEADLINE_LISTEN": "127.0.0.1:0",
            "PGDEADLINE_METRICS": f"127.0.0.1:{free_port()}",
        }
        who = as_server() | {"env": env}
        with Container(who) as container:
            run(*dockerfile.health_command(), who=who)
            with (
                psycopg.connect(postgres.url(), port=container.port) as client,
                pytest.raises(psycopg.errors.QueryCanceled),
            ):
                client.execute("SELECT pg_sleep(30) /*timeout='100ms'*/")
            assert container.stop() == 0, container.log()
            assert subprocess.run(
                dockerfile.health_command(), capture_output=True, **who
            ).returncode
    print("ok  Dockerfile: starts, is healthy, stops a query, exits with 0", flush=True)


def main(pythons):
    last = executable(pythons[-1])
    if subprocess.run(["test", "-x", last], **as_server()).returncode:
        sys.exit(
            f"The Dockerfile's commands do not run as root, and others cannot start {last}."
            " Name one that they can last: make package-check PYTHONS=/usr/bin/python3"
        )
    with tempfile.TemporaryDirectory(prefix="pgdeadline-package-", dir="/tmp") as name:
        folder = Path(name)
        folder.chmod(0o755)
        clone = folder / "clone"
        run("git", "clone", dockerfile.ROOT, clone)
        run(sys.executable, "-m", "build", "--sdist", "--outdir", folder, clone)
        (sdist,) = folder.glob("*.tar.gz")
        for number, python in enumerate(pythons):
            check_installs(python, sdist, clone, folder / str(number), compile_wheel=number == 0)
        check_manual(pythons[0], clone, folder / "manual")
        check_dockerfile(pythons[-1], clone, folder / "image")


if __name__ == "__main__":
    main(sys.argv[1:])
