"""Recognises a SELECT that does nothing but release advisory locks or signal backends.

Its keys, FROM and WHERE may be anything. Its select list may hold no other work.
"""

import re
from typing import Final

_FUNCTIONS: Final = frozenset(
    b"pg_advisory_unlock pg_advisory_unlock_shared pg_advisory_unlock_all"
    b" pg_cancel_backend pg_terminate_backend".split()
)
_OTHER_WORK: Final = frozenset(b"union intersect except into for".split())
_FIRST_CALL_WITHIN: Final = 24  # tokens, after which an ordinary query can be skimmed
_MAX_OUTLINE: Final = 256
_WORD: Final = re.compile(rb"\w+")

# In an outline each token ends in a space, a call with its arguments is `! `, and a constant `0 `.
_PARTS: Final = {
    b"call": rb"(?:pg_catalog \. )?! ",
    b"constant": rb"(?:0|true|false|null) ",
    b"name": rb"(?!from )\w+ ",
}
_RESULT: Final = (
    rb"%(call)b|%(constant)b|(?:count|bool_and|bool_or) \( %(call)b\) |cast \( %(call)bas \w+ \) "
    rb"|case when %(call)bthen %(constant)belse %(constant)bend " % _PARTS
)
_COLUMN: Final = rb"(?:%(name)b\. )?(?:%(name)b|\* )" % _PARTS
_ALIAS: Final = rb"(?::: \w+ )?(?:(?:as )?%(name)b)?" % _PARTS
_ITEM: Final = rb"(?:%b)%b" % (_RESULT, _ALIAS)
_ITEM_OR_COLUMN: Final = rb"(?:%b|(?!%b)%b)%b" % (_RESULT, _PARTS[b"constant"], _COLUMN, _ALIAS)
_SHAPES: Final = re.compile(
    rb"%b(?:, %b)*(?:(?:from|where) .*)?" % (_ITEM, _ITEM)
    # Columns beside the call are only a report of whom it reached, if they come from these views.
    + rb"|%b(?:, %b)*" % (_ITEM_OR_COLUMN, _ITEM_OR_COLUMN)
    + rb"from (?:pg_catalog \. )?(?:pg_stat_activity|pg_locks) .*"
    + rb"|\* from %(call)b(?:(?:as )?%(name)b)?" % _PARTS
)


class ReleaseReader:
    """Takes the tokens that follow SELECT, for as long as `is_possible`."""

    def __init__(self) -> None:
        self._outline: list[bytes] = []
        self._possible = True
        self._has_call = False
        self._previous = b""
        self._depth = 0
        self._call_depth = -1  # outside the call whose arguments are being passed over

    def is_possible(self) -> bool:
        return self._possible

    def only_releases(self) -> bool:
        if not (self._possible and self._has_call):
            return False
        outline = b" ".join(self._outline) + b" "
        in_list = outline.startswith(b"* from ") or b"!" in outline.partition(b" from ")[0]
        return in_list and _SHAPES.fullmatch(outline) is not None

    def feed(self, token: bytes) -> None:
        outline = self._outline
        if self._call_depth >= 0:
            if token == b")" and self._depth - 1 == self._call_depth:
                self._call_depth = -1
        elif token == b"(" and self._previous in _FUNCTIONS and len(outline) < _MAX_OUTLINE:
            outline[-1], self._has_call, self._call_depth = b"!", True, self._depth
        elif self._depth == 0 and token in _OTHER_WORK:
            self._possible = False
        elif len(outline) < _MAX_OUTLINE:
            outline.append(_outlined(token))
            self._possible = self._has_call or (
                len(outline) < _FIRST_CALL_WITHIN and (token != b"from" or outline[0] == b"*")
            )
        else:
            self._possible = b"from" in outline  # a select list must be seen whole
        self._depth += (token == b"(") - (token == b")")
        self._previous = token.removeprefix(b'"')


def _outlined(token: bytes) -> bytes:
    if token[:1] in b"'$0123456789":
        return b"0"
    if token == b'"pg_catalog' or token == b'"pg_stat_activity' or token == b'"pg_locks':
        return token[1:]
    if token[:1] == b'"' or token[:1] >= b"\x80":
        return b"name"
    return token if token in b"(),.*::" or _WORD.fullmatch(token) else b"?"
