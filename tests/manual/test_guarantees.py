"""docs/guarantees.md, as printed."""

import re
import shlex
import subprocess
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/guarantees.md").read_text()


def test_the_error_of_a_timeout(postgres, proxy):
    command, shown = re.search(r"(?s)```console\n\$ (.*?)\n(.*?)```", PAGE).groups()
    program, *arguments = shlex.split(command)
    done = subprocess.run(
        [postgres.program(program), "-X", *arguments],
        env=proxy.env(),
        capture_output=True,
        text=True,
        timeout=20,
        check=False,
    )
    assert done.stderr == shown
