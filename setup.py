"""Compiles the data path with mypyc. If that fails in any way, the same source runs as it is."""

import os
import platform
import shutil
import subprocess
import sys
import tempfile
import tomllib
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Mark no class acyclic: mypyc corrupts the heap when it frees one at the end of a long chain.
MYPY = "mypy>=1.20,<2.6"
SOURCE = Path("proxy/pgdeadline")
_POLICY = ("bans", "budget", "gate", "policies", "rule", "tenant")
DATA_PATH = [
    *(
        path
        for part in ("protect", "protocol", "session", "sql")
        for path in sorted(SOURCE.glob(f"{part}/[a-z]*.py"))
    ),
    *(SOURCE / f"policy/{name}.py" for name in _POLICY),
    SOURCE / "durations.py",
    SOURCE / "wire/errors.py",
    SOURCE / "wire/framing.py",
    SOURCE / "wire/large.py",
    SOURCE / "wire/quick.py",
    SOURCE / "net/flow.py",
    SOURCE / "net/relay.py",
]

# Each runs in a process of its own, since native code can crash past any `except`.
COMPILE = """
import sys
from setuptools import setup
from mypyc.build import mypycify

options = ["--ignore-missing-imports", "--follow-imports=silent", "--config-file="]
modules = mypycify(
    [*options, *sys.argv[1:]], opt_level="2", debug_level="0", group_name="pgdeadline._compiled"
)
for module in modules:  # Python's own -Wall would more than double the time, for no reader
    module.extra_compile_args = [*module.extra_compile_args, "-Wno-all"]
setup(ext_modules=modules, script_args=["build_ext", "--inplace"])
"""
IMPORT = """
import importlib, sys

sys.path.insert(0, "")
sys.modules.update(mypy=None, mypyc=None, librt=None)  # only the build has these
for name in sys.argv[1:]:
    if importlib.import_module(name).__file__.endswith(".py"):
        sys.exit(f"{name} was not compiled")
"""


def module_name(path):
    return path.as_posix().partition(".")[0].replace("/", ".")


def needed_to_compile():
    """Not in pyproject.toml, since pip gives up if it cannot install what is listed there."""
    mypy_has_wheels = (
        sys.implementation.name == "cpython"
        and sys.version_info < (3, 15)
        and sys.platform in ("linux", "darwin")
        and platform.machine() in ("x86_64", "aarch64", "arm64")
        and sys.maxsize > 2**32
    )
    project = tomllib.loads(Path("pyproject.toml").read_text("utf-8-sig"))["project"]
    return [MYPY, *project["dependencies"]] if mypy_has_wheels else []  # the rest is for IMPORT


def compile_in(folder):
    """Each library by its module's name. All or none, since they are stubs for a shared one."""
    litter = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(SOURCE, folder / SOURCE.name, ignore=litter)
    paths = [path.relative_to(SOURCE.parent) for path in DATA_PATH]
    for problem, program, arguments in (
        ("it did not compile", COMPILE, paths),
        ("what was compiled cannot be imported", IMPORT, map(module_name, paths)),
    ):
        if status := subprocess.call([sys.executable, "-c", program, *arguments], cwd=folder):
            print(f"pgdeadline stays plain Python: {problem} (status {status})", file=sys.stderr)
            return {}
    libraries = sorted(folder.glob(f"{SOURCE.name}/**/*{EXTENSION_SUFFIXES[0]}"))
    return {module_name(path.relative_to(folder)): path for path in libraries}


class CopyCompiled(build_ext):
    def build_extension(self, extension):
        target = Path(self.get_ext_fullpath(extension.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(compiled[extension.name], target)


if os.environ.get("PGDEADLINE_PLAIN_PYTHON"):
    setup()
elif {"bdist_wheel", "build_ext"} & set(sys.argv):
    with tempfile.TemporaryDirectory() as scratch:
        compiled = compile_in(Path(scratch))
        extensions = [Extension(name, []) for name in compiled]
        setup(ext_modules=extensions, cmdclass={"build_ext": CopyCompiled})
else:
    # pip asks here what the build needs. An editable install also comes here and stays plain,
    # or edits would be hidden behind what was compiled.
    setup(setup_requires=needed_to_compile())
