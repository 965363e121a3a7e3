"""Reads a comment as our own helpers write it, which differs for each request, in one pass."""

from typing import Final

from pgdeadline.sql.statement import Tags
from pgdeadline.sql.tags import MAX_VALUE, unix_seconds

_SPACE: Final = 0x20
_QUOTE: Final = 0x27
_COMMA: Final = 0x2C
_ZERO: Final = 0x30
_MAX_DIGITS: Final = 19
# 1 for each byte that stands for itself in a value, whatever the encoding.
_IS_PLAIN: Final = bytes([0x20 <= n <= 0x7D and n not in b"%'*+\\" for n in range(256)])


def usual_tags(comment: bytes) -> Tags | None:
    """What a TagReader gives for `deadline='1767225600123',route='/cart'`. None takes one."""
    tags, at, end = Tags(), 0, len(comment)
    while True:
        start = at
        while at < end and comment[at] != _QUOTE:
            at += 1
        key, start = comment[start:at], at + 1
        at = start
        while at < end and _IS_PLAIN[comment[at]]:
            at += 1
        if at >= end or comment[at] != _QUOTE or not _note(tags, key, comment, start, at):
            return None
        if at + 1 == end:
            return tags
        if comment[at + 1] != _COMMA:
            return None
        at += 2


def _note(tags: Tags, key: bytes, comment: bytes, start: int, stop: int) -> bool:
    if key == b"deadline=" and tags.deadline is None:
        tags.deadline = _deadline(comment, start, stop) or None
        return tags.deadline is not None
    if not 0 < stop - start <= MAX_VALUE or comment[start] == _SPACE or comment[stop - 1] == _SPACE:
        return False
    name = comment[start:stop].decode("ascii")
    if key == b"route=":
        tags.route = tags.route or name
    elif key == b"request_id=":
        tags.request_id = tags.request_id or name
    elif key == b"traceparent=":
        tags.traceparent = tags.traceparent or name
    elif key == b"tenant=":
        tags.tenant = tags.tenant or name
    else:
        return False
    return True


def _deadline(comment: bytes, at: int, stop: int) -> float:
    """0 unless it is a time in digits."""
    if stop - at > _MAX_DIGITS:
        return 0.0
    number = 0
    while at < stop:
        digit = comment[at] - _ZERO
        if not 0 <= digit <= 9:
            return 0.0
        twice = number + number  # compiled, a large product would leave machine integers
        number = (twice << 2) + twice + digit
        at += 1
    return unix_seconds(float(number))
