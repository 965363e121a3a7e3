"""Compiles the data path with mypyc. Without a C compiler the same source runs as plain Python."""

import os
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("proxy/pgdeadline")
DATA_PATH = [
    *(
        path
        for part in ("protocol", "session", "sql")
        for path in sorted(SOURCE.glob(f"{part}/[a-z]*.py"))
    ),
    *(SOURCE / f"policy/{name}.py" for name in ("budget", "gate", "policies", "rule", "tenant")),
    SOURCE / "wire/framing.py",
    SOURCE / "wire/large.py",
    SOURCE / "wire/quick.py",
    SOURCE / "net/flow.py",
    SOURCE / "net/relay.py",
]


class AllOrNothing(build_ext):
    """Each compiled module is a stub for one shared library, and useless without it."""

    def run(self):
        try:
            super().run()
        except Exception as error:
            print(f"pgdeadline stays plain Python: {error}", file=sys.stderr)
            for extension in self.extensions:
                Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)


# An editable install stays plain, or edits would be hidden behind what was compiled.
if os.environ.get("PGDEADLINE_PLAIN_PYTHON") or not {"bdist_wheel", "build_ext"} & set(sys.argv):
    setup()
else:
    from mypyc.build import mypycify

    options = ["--ignore-missing-imports", "--follow-imports=silent", "--config-file="]
    modules = mypycify([*options, *map(str, DATA_PATH)], opt_level="2", debug_level="0",
                       group_name="pgdeadline._compiled")  # fmt: skip
    setup(ext_modules=modules, cmdclass={"build_ext": AllOrNothing})
