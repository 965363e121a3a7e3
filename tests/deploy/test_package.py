"""One quick way through the package. `make package-check` tries them all, and compiles."""

import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import Distribution

from pgdeadline.cli.scratch.system import clean_env
from tests.deploy.dockerfile import ROOT, context


def test_a_plain_wheel_from_the_sdist_holds_the_whole_program(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
    shutil.copytree(ROOT / "proxy", source / "proxy", ignore=litter)
    for name in {*context(), "MANIFEST.in"} - {"proxy"}:
        shutil.copy(ROOT / name, source)
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, source]
    subprocess.run(build, env=clean_env() | {"PGDEADLINE_PLAIN_PYTHON": "1"}, check=True)

    (built,) = tmp_path.glob("*-py3-none-any.whl")
    with zipfile.ZipFile(built) as wheel:
        wheel.extractall(site)

    def files(folder):
        return {path.relative_to(folder) for path in folder.glob("pgdeadline/**/*")}

    assert files(site) == files(source / "proxy")
    package = Distribution.at(next(site.glob("*.dist-info")))
    (script,) = package.entry_points.select(group="console_scripts")
    assert script.name == "pgdeadline"
    program = (
        f"import {script.module} as cli; print(cli.__file__); cli.{script.attr}(['--version'])"
    )
    output = subprocess.check_output([sys.executable, "-c", program], cwd=site, text=True)
    assert output.splitlines() == [
        str(site / "pgdeadline/cli/main.py"),
        f"pgdeadline {package.version} (plain Python)",
    ]
