"""The two session settings that change how Postgres splits a text into tokens."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Final

# One character whose last byte may look like ASCII, in the encodings that only clients can use.
# No such byte is below "0", so quotes, `$`, `*`, `/` and `-` always mean what they seem to.
# A four-byte GB18030 character reads as two pairs.
_PAIR: Final = rb"[\x80-\xff][\x30-\xff]"
_SJIS_PAIR: Final = rb"[\x80-\xa0\xe0-\xff][\x30-\xff]"
_WIDE: Final = {
    "SJIS": _SJIS_PAIR,
    "SHIFT_JIS_2004": _SJIS_PAIR,
    "BIG5": _PAIR,
    "GBK": _PAIR,
    "UHC": _PAIR,
    "GB18030": _PAIR,
    "JOHAB": rb"\x8f[\xa1-\xfe]{2}|" + _PAIR,
}
_CODECS: Final = {
    "SJIS": "cp932",
    "BIG5": "cp950",
    "KOI8R": "koi8_r",
    "KOI8U": "koi8_u",
    **{f"WIN{page}": f"cp{page}" for page in (866, 874, *range(1250, 1259))},
    **{f"LATIN{number}": f"latin{number}" for number in range(1, 11)},
    **{f"ISO_8859_{part}": f"iso8859_{part}" for part in range(5, 9)},
    **{name: name.lower() for name in ("SHIFT_JIS_2004", "GBK", "UHC", "GB18030", "JOHAB")},
    **{name: name.lower() for name in ("EUC_JP", "EUC_JIS_2004", "EUC_CN", "EUC_KR")},
}


@dataclass(frozen=True, slots=True, eq=False)
class Dialect:
    """Get one from `dialect`. Each pattern consumes whole characters, and 32 kB at most."""

    codec: str
    standard_conforming_strings: bool
    wide: re.Pattern[bytes] | None  # one character that may end in an ASCII byte, as group 1
    word: re.Pattern[bytes]
    dollar_tag: re.Pattern[bytes]
    escaped_string: re.Pattern[bytes]

    def decode(self, text: bytes) -> str:
        decoded = text.decode(self.codec, "replace")
        # Python alone reads this encoding's backslash as a yen sign.
        return decoded.replace("\xa5", "\\") if self.codec == "shift_jis_2004" else decoded


@lru_cache(maxsize=128)
def dialect(client_encoding: str, standard_conforming_strings: bool) -> Dialect:
    """The dialect for these values, named as ParameterStatus reports them."""
    wide = _WIDE.get(client_encoding)

    def run_of(ascii_bytes: bytes, other: bytes = b"") -> re.Pattern[bytes]:
        if wide is None:
            return re.compile(rb"(?:[%b\x80-\xff]{1,128}+%b){0,256}" % (ascii_bytes, other))
        return re.compile(rb"(?:[%b]{1,128}+|%b|[\x80-\xff]%b){0,256}" % (ascii_bytes, wide, other))

    escape = rb"|''|\\." if wide is None else rb"|''|\\(?:%b|.)" % wide
    return Dialect(
        codec=_CODECS.get(client_encoding, "utf-8"),
        standard_conforming_strings=standard_conforming_strings,
        wide=None if wide is None else re.compile(b"(%b)" % wide),
        word=run_of(rb"\w$"),
        dollar_tag=run_of(rb"\w"),
        escaped_string=run_of(rb"\x00-&(-\[\]-\x7f", escape + rb"|\\\n"),
    )
