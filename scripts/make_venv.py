"""Creates a virtual environment with pip, also where Debian's Python comes without ensurepip."""

import importlib.util
import subprocess
import sys
import tempfile
import venv
from pathlib import Path


def main(folder: Path) -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 - this runs before pip can check
        sys.exit("pgdeadline needs Python 3.11 or later. Name one: make PYTHON=python3.11 ...")
    ensurepip = importlib.util.find_spec("ensurepip")
    if ensurepip and ensurepip.origin:  # Without an origin it is an empty folder.
        venv.create(folder, symlinks=True, with_pip=True)
        return

    sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "proxy"))
    from pgdeadline.cli.scratch.debian import apt
    from pgdeadline.cli.scratch.system import ScratchError

    venv.create(folder, symlinks=True)
    with tempfile.TemporaryDirectory() as unpacked:
        try:
            with apt() as packages:
                packages.unpack(Path(unpacked), "python3-pip-whl")
        except ScratchError as error:
            sys.exit(f"This Python has no pip to give a virtual environment: {error}")
        wheel = next(Path(unpacked).glob("**/pip-*.whl"))
        install = [folder / "bin/python", wheel / "pip", "install", "--quiet", "--no-index", wheel]
        subprocess.run(install, check=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
