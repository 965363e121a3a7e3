"""`pgdeadline cancel`: stops statements on every replica, and may keep new ones out."""

import sys
from dataclasses import asdict
from typing import Any
from urllib.parse import urlencode

from pgdeadline.cli.admin_client import AdminClient
from pgdeadline.cli.aim import aim_in, as_flags
from pgdeadline.cli.errors import CommandError, closest
from pgdeadline.cli.listing import span
from pgdeadline.cli.status_client import stuck_workers
from pgdeadline.net.config import Address
from pgdeadline.observe.logs import printable
from pgdeadline.observe.snapshot import Snapshot
from pgdeadline.policy.bans import Selector
from pgdeadline.policy.routes import spellings


def cancel(names: list[Address], token: str | None, aim: Selector, seconds: float | None) -> int:
    arguments = {key: v for key, v in (asdict(aim) | {"for": seconds}).items() if v is not None}
    path = f"/cancel?{urlencode(arguments, errors='replace')}"
    answers = AdminClient(names, token).ask("POST", path, ("stopped", "pipelined"))
    for address, answer in answers.each.items():
        print(f"{address}: {_outcome(answer, seconds)}", flush=True)
    answered = AdminClient(list(answers.each), token)
    statuses = _statuses(answered, "")
    stuck = stuck_workers(statuses)
    if seconds == 0:
        notes = _still_refused(statuses)
    elif stuck or any(answer["stopped"] or answer["pipelined"] for answer in answers.each.values()):
        notes = []
    else:
        notes = _why_nothing(answered, aim)
    if any(answer["pipelined"] for answer in answers.each.values()):
        notes.append("A pipelined one is stopped only once a cancel cannot hit another statement.")
    if seconds:
        notes.append("To lift the refusal, run the same command with --for 0s.")
    for note in notes:
        print(printable(note), flush=True)
    for address, why in answers.silent.items():
        print(f"pgdeadline: {address} did not confirm it: {why}", file=sys.stderr)
    for who in stuck:
        print(f"pgdeadline: {who}: its statements may run on until it does", file=sys.stderr)
    return 1 if answers.silent or stuck else 0


def _outcome(answer: dict[str, int], seconds: float | None) -> str:
    if seconds == 0:
        return "no longer refuses them"
    words = [f"stopped {answer['stopped']:,}"]
    if answer["pipelined"]:
        words.append(f"{answer['pipelined']:,} pipelined and not stopped yet")
    if seconds:
        words.append(f"refuses new ones for {span(seconds)}")
    return ", ".join(words)


def _still_refused(statuses: dict[Address, Any]) -> list[str]:
    """Only the very same flags lift a refusal, so one that overlaps may be left."""
    left = {aim_in(ban): ban["left"] for each in statuses.values() for ban in each["bans"]}
    return [f"Still refused for {span(time)} more: {as_flags(aim)}" for aim, time in left.items()]


def _why_nothing(client: AdminClient, aim: Selector) -> list[str]:
    notes = ["Nothing that fits was running."]
    for kind, name, key, part in (
        ("query", aim.query, "queries", "queries"),
        ("route", aim.route, "routes", ""),
        ("tenant", aim.tenant, "routes", ""),
        ("session", aim.session, "sessions", "sessions"),
    ):
        if name and (statuses := _statuses(client, part)):
            known = {row[kind] for each in statuses.values() for row in each[key]}
            if known.isdisjoint(spellings(name) if kind == "route" else [name]):
                meant = closest(name, known, 0.7) or closest(name.lower(), known, 0.7)
                fix = (
                    f"did you mean {meant}?"
                    if meant
                    else f"see pgdeadline show {part or 'queries'}"
                )
                notes.append(f'No {kind} "{name}" is known: {fix}')
    return notes


def _statuses(client: AdminClient, part: str) -> dict[Address, Any]:
    """Empty without an answer. The cancel is done by now, and this only explains it."""
    try:
        return client.ask("GET", f"/status?with={part}", Snapshot.__required_keys__).each
    except CommandError:
        return {}
