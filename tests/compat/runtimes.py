"""Runs Node and Java programs with their Postgres drivers.

    subprocess.run(**node(program, DATABASE_URL=url))     also for Popen
    report(java(program, ...))                            what it printed, read as JSON

Node programs `require` what package.json lists, or programs/orms/package.json, which takes longer.
`python -m tests.compat.runtimes` installs it all.
"""

import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pgdeadline.cli.scratch.cache import cached
from pgdeadline.cli.scratch.debian import apt
from pgdeadline.cli.scratch.system import ScratchError, clean_env, run

MANIFEST = Path(__file__).with_name("package.json")
PROGRAMS = Path(__file__).with_name("programs")
ORMS = PROGRAMS / "orms"
JAR = "usr/share/java/postgresql.jar"
PACKAGES = {"node": "nodejs", "npm": "npm", "javac": "default-jdk-headless"}


def install_runtimes():
    missing = [package for program, package in PACKAGES.items() if not shutil.which(program)]
    if not missing:
        return
    if os.geteuid() or not shutil.which("apt-get"):
        raise ScratchError(
            "the compatibility tests need Node, npm and a JDK on PATH. On Debian:"
            f" sudo apt-get install {' '.join(missing)}"
        )
    env = os.environ | {"DEBIAN_FRONTEND": "noninteractive"}
    run("apt-get", "update", env=env)
    run("apt-get", "install", "--yes", "--no-install-recommends", *missing, env=env)


def _installed(files, finish=lambda folder: None):
    def install(folder):
        for file in files:
            shutil.copy(file, folder)
        flags = ["--no-package-lock", "--ignore-scripts", "--no-audit", "--no-fund"]
        # The peers are only those of Prisma's user interface, or listed anyway.
        run("npm", "install", *flags, "--legacy-peer-deps", cwd=folder)
        finish(folder)

    digest = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]
    return cached(f"npm-{digest}", install) / "node_modules"


@functools.cache
def node_modules():
    return _installed([MANIFEST])


@functools.cache
def orm_modules():
    def generate_prisma_client(folder):
        # Prisma would download its engine for migrations, which `generate` never runs, and call
        # home for news. The client's own query compiler is WebAssembly, and comes with the package.
        offline = {"PRISMA_SCHEMA_ENGINE_BINARY": shutil.which("false"), "CHECKPOINT_DISABLE": "1"}
        prisma = folder / "node_modules/prisma/build/index.js"
        run("node", prisma, "generate", "--no-hints", cwd=folder, env=clean_env() | offline)

    return _installed([ORMS / "package.json", ORMS / "schema.prisma"], generate_prisma_client)


@functools.cache
def jdbc_jar():
    def unpack(folder):
        with apt() as packages:
            packages.unpack(folder, "libpostgresql-jdbc-java")

    installed = Path("/", JAR)
    return installed if installed.exists() else cached("jdbc", unpack) / JAR


def node(program, *arguments, **env):
    """Popen arguments for a CommonJS program."""
    return {
        "args": ["node", program, *arguments],
        "env": clean_env() | {"NODE_PATH": str(node_modules())} | env,
    }


def java(program, *arguments, **env):
    """Popen arguments for a program of one source file."""
    quick_start = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]
    return {
        "args": ["java", *quick_start, "-cp", jdbc_jar(), program, *arguments],
        "env": clean_env() | env,
    }


def jdbc_url(server, database):
    login = f"user=postgres&password={server.postgres.password}"
    return f"jdbc:postgresql://{server.host}:{server.port}/{database}?{login}"


def report(popen):
    done = subprocess.run(**popen, capture_output=True, text=True, timeout=90)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(done.stdout)


if __name__ == "__main__":
    try:
        install_runtimes()
        with ThreadPoolExecutor() as threads:
            orms = threads.submit(orm_modules)
            print(f"Node packages: {node_modules()}")
            print(f"JDBC driver: {jdbc_jar()}")
            print(f"ORMs: {orms.result()}")
    except ScratchError as error:
        sys.exit(str(error))
