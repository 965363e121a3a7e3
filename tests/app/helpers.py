import inspect
import subprocess
import sys

import pytest

from tests.support.proxy import Proxy

on_one_version = pytest.mark.parametrize("postgres", ["system"], indirect=True)


def proxy_with(policy, postgres, tmp_path_factory):
    folder = tmp_path_factory.mktemp("policies")
    (folder / "default.toml").write_text(policy)
    return Proxy(postgres, "--policies", folder)


def sqlalchemy_url(server, driver, database="postgres"):
    return f"postgresql+{driver}://{server.url(database=database).partition('://')[2]}"


def run_script(code, *arguments):
    """The lines that it prints, in a process where nothing is hooked yet."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout.splitlines()


def accepted(function, **options):
    """The options that this version of a library has."""
    return {
        name: options[name] for name in inspect.signature(function).parameters if name in options
    }
