"""The tests of the app helpers once more, on the oldest libraries that they allow."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.app.oldest import folder, pins
from tests.support.postgres import VERSIONS

CHECK_AND_RUN = """
import importlib.metadata, sys, pytest
from packaging.version import Version
for name, version in {pins}.items():
    assert Version(importlib.metadata.version(name)) == Version(version), name
sys.exit(pytest.main(sys.argv[1:]))
"""


@pytest.mark.timeout(300)
def test_the_helpers_work_with_the_oldest_libraries():
    files = [f"tests/app/test_{name}.py" for name in ("hooks", "waits", "celery")]
    # Tracers are left out: they take long to load, and have oldest versions of their own.
    options = ["-q", "-pno:cacheprovider", "-k", "not opentelemetry and not trace"]
    paths = [str(folder()), *filter(None, [os.environ.get("PYTHONPATH")])]
    done = subprocess.run(
        [sys.executable, "-c", CHECK_AND_RUN.format(pins=pins()), *options, *files],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(paths), "TEST_POSTGRES": VERSIONS[0]},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
