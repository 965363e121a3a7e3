"""Fuzzes a target of targets.py with atheris. From the root of the repository:

    python3 -m venv /tmp/fuzz && /tmp/fuzz/bin/pip install atheris construct pglast
    PYTHONPATH=proxy /tmp/fuzz/bin/python -m tests.fuzz session -max_total_time=60

Where atheris has no wheel it needs clang and libclang-rt-dev to build. Further arguments go to
libFuzzer. It saves a failing input in the temporary folder; name that file to run it again.
"""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["pgdeadline"]):
    from tests.fuzz.targets import TARGETS, WORDS

if len(sys.argv) < 2 or sys.argv[1] not in TARGETS:
    sys.exit(f"{__doc__}\nThe targets are: {', '.join(TARGETS)}")
target, seeds = TARGETS[sys.argv[1]]
arguments = sys.argv[2:]
folder = Path(tempfile.mkdtemp(prefix="pgdeadline-fuzz-"))
if all(argument.startswith("-") for argument in arguments):
    (folder / "corpus").mkdir()
    for number, seed in enumerate(seeds):
        (folder / "corpus" / str(number)).write_bytes(seed)
    arguments.append(str(folder / "corpus"))
escaped = ("".join(f"\\x{byte:02x}" for byte in word) for word in WORDS)
(folder / "words").write_text("".join(f'"{word}"\n' for word in escaped))
flags = [f"-dict={folder}/words", f"-artifact_prefix={folder}/", "-max_len=600", "-timeout=10"]
atheris.Setup([sys.argv[0], *flags, *arguments], target)
atheris.Fuzz()
