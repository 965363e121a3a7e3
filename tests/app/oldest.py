"""The oldest libraries that the app helpers allow, in a folder to put ahead on PYTHONPATH.

`python -m tests.app.oldest` installs them.
"""

import hashlib
import sys

from pgdeadline.cli.scratch.cache import cached
from pgdeadline.cli.scratch.system import ScratchError, run

PINS = {
    "asyncpg": "0.29",
    "celery": "5.3",
    "django": "4.2",
    "psycopg": "3.1.8",
    "psycopg-pool": "3.1",
    "sqlalchemy": "2.0",
}
# A later Python gets the oldest that were built for it.
LATER = {
    (3, 12): {"psycopg": "3.1.12"},
    (3, 13): {"psycopg": "3.2.3", "asyncpg": "0.30", "sqlalchemy": "2.0.31"},
    (3, 14): {"psycopg": "3.2.10", "asyncpg": "0.31", "sqlalchemy": "2.0.41"},
}


def pins():
    chosen = dict(PINS)
    for python, versions in LATER.items():
        if sys.version_info >= python:
            chosen |= versions
    return chosen | {"psycopg-binary": chosen["psycopg"]}


def folder():
    wanted = [f"{name}=={version}" for name, version in pins().items()]

    def install(target):
        # What they depend on is in the virtual environment. asyncpg 0.29 needs one more.
        flags = ["--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", "--target", target]
        run(sys.executable, "-m", "pip", "install", *flags, *wanted, "async-timeout")

    digest = hashlib.sha256(repr([sys.version_info[:2], wanted]).encode()).hexdigest()[:12]
    return cached(f"pip-{digest}", install)


if __name__ == "__main__":
    try:
        print(f"Oldest Python libraries: {folder()}")
    except ScratchError as error:
        sys.exit(str(error))
