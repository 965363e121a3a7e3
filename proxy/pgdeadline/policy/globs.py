"""Finds the first of many globs that fits a name, as `fnmatchcase` on each in turn would.

Globs run side by side as the bits of one integer (the shift-and algorithm). A lookup is then a few
operations for each character of the name, with no backtracking and nothing to compile.
"""

import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import reduce
from itertools import accumulate
from operator import or_, xor
from typing import Final

_BITS_PER_GROUP: Final = 8192
# A group runs only if the name has a piece, of one of these sizes, of the text of one of its globs.
_PIECE_SIZES: Final = (8, 3)
_ASCII: Final = 128
_TOKEN: Final = re.compile(r"(?s)\[!?+.[^\]]*\]|.")
_RANGE: Final = re.compile(r"(?s)(.)(?:-(.))?")


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


class Globs:
    def __init__(self, globs: Iterable[str]) -> None:
        tokens = {glob: _TOKEN.findall(glob) for glob in globs}
        groups = list(_grouped(tokens))
        self._groups = [_Group(group) for group in groups]
        # Sets of groups, a bit for each: those that always run, and those that a piece calls for.
        self._always = 1 if len(groups) == 1 else 0
        self._by_piece: dict[str, int] = {}
        if len(groups) > 1:
            self._index(groups)
        self._sizes = tuple({len(piece) for piece in self._by_piece})

    def first(self, name: str) -> str | None:
        wanted = self._always
        for size in self._sizes:
            wanted = reduce(or_, filter(None, map(self._by_piece.get, _pieces(name, size))), wanted)
        for number, group in enumerate(self._groups):
            if wanted >> number & 1 and (glob := group.first(name)) is not None:
                return glob
        return None

    def _index(self, groups: list[dict[str, list[str]]]) -> None:
        found = [(n, _literal_pieces(t)) for n, group in enumerate(groups) for t in group.values()]
        counts = Counter(piece for _, pieces in found for piece in pieces)
        for number, pieces in found:
            if pieces:
                rarest = min(pieces, key=counts.__getitem__)
                self._by_piece[rarest] = self._by_piece.get(rarest, 0) | 1 << number
            else:
                self._always |= 1 << number


class _Group:
    """Bit n of a glob's bits is set while the name so far fits its first n tokens, stars aside."""

    def __init__(self, globs: dict[str, list[str]]) -> None:
        self._starts = self._stars = self._ends = 0
        self._by_end: dict[int, str] = {}
        places: defaultdict[str, int] = defaultdict(int)
        self._shortest = min(len(tokens) - tokens.count("*") for tokens in globs.values())
        bit = 1
        for glob, tokens in globs.items():
            self._starts |= bit
            for token in tokens:
                if token == "*":
                    self._stars |= bit
                else:
                    bit <<= 1
                    places[token] |= bit
            self._ends |= bit
            self._by_end[bit.bit_length()] = glob
            bit <<= 1
        # Which bits a character may set changes only at the edges of the tokens' ranges.
        flips = defaultdict(int, {0: 0})
        for token, bits in places.items():
            for edge in _edges(token):
                flips[edge] ^= bits
        self._edges = sorted(flips)
        self._masks: list[int] = list(accumulate(map(flips.__getitem__, self._edges), xor))
        self._ascii = [self._mask(code) for code in range(_ASCII)]

    def first(self, name: str) -> str | None:
        if len(name) < self._shortest:
            return None
        state, stars, masks = self._starts, self._stars, self._ascii
        for code in map(ord, name):
            mask = masks[code] if code < _ASCII else self._mask(code)
            state = (state + state) & mask | state & stars
            if not state:
                return None
        fits = state & self._ends
        return self._by_end.get((fits & -fits).bit_length())

    def _mask(self, code: int) -> int:
        return self._masks[bisect_right(self._edges, code) - 1]


def _grouped(globs: dict[str, list[str]]) -> Iterator[dict[str, list[str]]]:
    group: dict[str, list[str]] = {}
    bits = 0
    for glob, tokens in globs.items():
        group[glob] = tokens
        bits += 1 + len(tokens) - tokens.count("*")
        if bits >= _BITS_PER_GROUP:
            yield group
            group, bits = {}, 0
    if group:
        yield group


def _edges(token: str) -> list[int]:
    """The code points at which the token starts, or stops, to fit."""
    if token == "?":
        return [0]
    if len(token) == 1:
        return [ord(token), ord(token) + 1]
    negated = token[1] == "!"
    edges, reached = [0] if negated else [], 0
    for low, high in sorted(_RANGE.findall(token[1 + negated : -1])):
        start, end = max(ord(low), reached), ord(high or low) + 1
        if start < end:
            edges += start, end
            reached = end
    return edges


def _pieces(text: str, size: int) -> list[str]:
    return [text[at : at + size] for at in range(len(text) - size + 1)]


def _literal_pieces(tokens: list[str]) -> list[str]:
    text = "".join(token if len(token) == 1 and token != "?" else "*" for token in tokens)
    runs = text.split("*")
    size = next((size for size in _PIECE_SIZES if size <= max(map(len, runs))), 0)
    return [piece for run in runs for piece in _pieces(run, size)] if size else []
