"""Which route a name means. An app's `/orders/:id` reaches the proxy as `/orders/=id`."""

import glob
import re
from collections.abc import Collection, Iterator
from typing import Final

from pgdeadline.alphabet import escaped, safe
from pgdeadline.policy.globs import Globs, is_glob

_NO_GLOBS: Final = Globs(())
# Of a glob: a wildcard that brackets make plain, any other class, or plain text.
_PIECE: Final = re.compile(r"(?s)\[(?P<quoted>[*?])\]|\[!?+.[^\]]*\]|(?P<text>[^*?\[]+)")


class RouteIndex:
    """Finds a route's table among the keys of a tenant's [routes]."""

    def __init__(self, keys: Collection[str]) -> None:
        # Each maps to a key. A key as it is written comes ahead of another key's respelling.
        self.names = {key: key for key in keys}
        self._globs = {key: key for key in keys if is_glob(key)}
        for key in keys:
            for name in spellings(key):
                self.names.setdefault(name, key)
            for pattern in _respelled_globs(key):
                self._globs.setdefault(pattern, key)
        longest_first = sorted(self._globs, key=lambda each: each.count("*") - len(each))
        self._matcher = Globs(longest_first) if longest_first else _NO_GLOBS

    def table(self, route: str) -> str | None:
        """The exact name, else the glob with the most literal characters, else the first."""
        if route in self.names:
            return self.names[route]
        pattern = self._matcher.first(route)
        return None if pattern is None else self._globs[pattern]


def spellings(name: str) -> tuple[str, ...]:
    """The routes that someone may mean by this name: itself, and what the helpers make of it."""
    return (name, *map(safe, _as_in_the_app(name)))


def doubt(key: str, keys: Collection[str]) -> str:
    """Why a key may miss the route that it was meant for. Empty if there is no reason."""
    for name in spellings(key)[1:]:
        for twin in (name, glob.escape(name)):
            if name != key and twin in keys:
                return f"{twin!a} names the same route, and only one table applies: merge the two"
    is_django = key.startswith("^") or ("<" in key and ">" in key)
    if is_django and key[0] not in "/*?[":
        return (
            "the Django middleware starts a route with / and the prefixes of its includes, "
            "and drops ^ and $: copy the route from the app's log or from pgdeadline top"
        )
    return ""


def _as_in_the_app(name: str) -> tuple[str, ...]:
    """Logs double each backslash, and single quotes in TOML or a shell keep both."""
    return (name, name.replace("\\\\", "\\")) if "\\\\" in name else (name,)


def _respelled_globs(key: str) -> Iterator[str]:
    if not is_glob(key):
        return
    for pattern in _as_in_the_app(key):
        respelled = _PIECE.sub(_respell, pattern)
        # Any other glob is in the helpers' alphabet already, and must match no more than it says.
        if respelled != pattern or "(?" in pattern:
            yield respelled
            # In a framework's pattern, a ? and brackets are part of the route.
            yield "*".join(glob.escape(escaped(part)) for part in pattern.split("*"))


def _respell(piece: re.Match[str]) -> str:
    text = piece["quoted"] or piece["text"]
    return escaped(text) if text else piece[0]
