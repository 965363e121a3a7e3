"""Failures that end a command with one line instead of a traceback."""

import re
from collections.abc import Iterable
from difflib import get_close_matches

from pgdeadline.observe.logs import printable


class CommandError(Exception):
    """Names what is wrong and the fix. The status is 2 for bad usage or settings."""

    def __init__(self, message: str, status: int = 2) -> None:
        # A URL given in the wrong place would be quoted back, password and all.
        message = re.sub(r"(?s)(://[^:/\s]*:).*@", r"\1***@", message)
        message = re.sub(r"(?i)(password\s*=\s*)('[^']*'|[^\s&'\"]+)", r"\1***", message)
        super().__init__(printable(message))
        self.status = status


def closest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known word that `word` may be a misspelling of."""
    return next(iter(get_close_matches(word, list(known), 1, cutoff)), None)
