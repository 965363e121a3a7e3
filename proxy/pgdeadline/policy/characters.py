"""Names the characters in a TOML file that its author cannot see, or takes for others."""

import io
import re
import unicodedata
from typing import Final

_FOREIGN: Final = re.compile(r"[^\t\r\n -~]")
_POSITION: Final = re.compile(r"\(at line (\d+), column (\d+)\)$")
_DASHES_AND_QUOTES: Final = ("Pd", "Pi", "Pf")
_BLANK_OR_ALIKE: Final = re.compile("VARIATION SELECTOR|FILLER|JOINER|BLANK|MINUS SIGN|ASTERISK")


def decode(data: bytes) -> str:
    """With any kind of line ending. Raises UnicodeDecodeError."""
    return io.StringIO(data.decode("utf-8-sig"), newline=None).read()


def in_word(word: str, text: str) -> str:
    """For a key or value of `text` that has to be ASCII. Empty if it is."""
    found = _FOREIGN.search(word)
    return _describe(found[0], _line_of(word, found[0], text)) if found else ""


def in_name(name: str, text: str) -> str:
    """For a name in `text`, which may be in any script. Empty if nothing in it misleads."""
    character = _misleading(name)
    return character and _describe(character, _line_of(name, character, text))


def error_position(error: Exception, text: str) -> tuple[int, int]:
    """The line and column of a TOML error, from 1. Without any, it is at the end."""
    if found := _POSITION.search(str(error)):
        return int(found[1]), int(found[2])
    return text.rstrip("\r\n").count("\n") + 1, len(text)


def in_syntax(error: Exception, text: str) -> str:
    """For a TOML error. Empty if no such character is at it, or before it on its line."""
    number, column = error_position(error, text)
    line = text.split("\n")[number - 1]
    if line.lstrip().startswith("```"):
        return f"line {number} is a Markdown code fence: delete it, and the one that closes it"
    found = _FOREIGN.match(line, column - 1)
    character = found[0] if found else _misleading(line[:column])
    return character and _describe(character, number)


def not_utf8(error: UnicodeDecodeError) -> str:
    line, byte = error.object.count(b"\n", 0, error.start) + 1, error.object[error.start]
    return f"not UTF-8: save it with that encoding (line {line} has the byte 0x{byte:02X})"


def _misleading(name: str) -> str:
    for found in _FOREIGN.finditer(name):
        character, title = found[0], unicodedata.name(found[0], "")
        beside = name[max(0, found.start() - 1) : found.end() + 1]
        if (
            not character.isprintable()
            or unicodedata.category(character) in _DASHES_AND_QUOTES
            or unicodedata.normalize("NFKC", character).isascii()
            or _BLANK_OR_ALIKE.search(title)
            or (title.startswith(("CYRILLIC", "GREEK")) and re.search("[A-Za-z]", beside))
        ):
            return character
    return ""


def _line_of(piece: str, character: str, text: str) -> int:
    """0 if the file spells the character as an escape."""
    at = text.find(piece)
    at = text.find(character) if at < 0 else at + piece.index(character)
    return 0 if at < 0 else text.count("\n", 0, at) + 1


def _describe(character: str, line: int) -> str:
    title = unicodedata.name(character, "a control character").lower()
    where = f"line {line}" if line else "it"
    return f"{where} has U+{ord(character):04X} ({title}): delete it, or type the plain character"
