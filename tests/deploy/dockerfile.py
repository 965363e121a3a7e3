"""Reads the Dockerfile, so that its own commands can be run without a container engine."""

import json
import shlex
from pathlib import Path

ROOT = Path(__file__).parents[2]
PREFIX = "/opt/pgdeadline"


def stages():
    """For each stage, instruction -> the arguments of each use."""
    found = []
    for line in (ROOT / "Dockerfile").read_text().replace("\\\n", " ").splitlines():
        if line and not line.startswith("#"):
            instruction, arguments = line.split(None, 1)
            if instruction == "FROM":
                found.append({})
            found[-1].setdefault(instruction, []).append(arguments)
    return found


def environment():
    return dict(pair.split("=", 1) for line in stages()[-1]["ENV"] for pair in shlex.split(line))


def start_command():
    image = stages()[-1]
    return json.loads(image["ENTRYPOINT"][0]) + json.loads(image["CMD"][0])


def health_command():
    return json.loads(stages()[-1]["HEALTHCHECK"][0].partition("CMD")[2])


def context():
    """What .dockerignore lets through."""
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    return [line[1:] for line in lines if line.startswith("!")]
