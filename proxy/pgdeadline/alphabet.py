"""How the Python and Node helpers spell a name in a tag, and so how the metrics show it."""

import re
import zlib
from typing import Final

_MAX_VALUE: Final = 200  # the proxy cuts names there
_UNSAFE: Final = re.compile(r"[^A-Za-z0-9_./{}<>()\[\]^|# :-]|(?<=-)-")


def _escape(match: re.Match[str]) -> str:
    return "".join(f"~{byte:02X}" for byte in match[0].encode(errors="surrogatepass"))


def escaped(text: str) -> str:
    return _UNSAFE.sub(_escape, text).replace(":", "=")


def safe(value: str) -> str:
    """`value` with nothing that a driver or Postgres reads. Different values stay different."""
    text = escaped(value[: _MAX_VALUE + 1])
    if len(text) > _MAX_VALUE:
        checksum = zlib.crc32(value.encode(errors="surrogatepass"))
        return f"{text[: _MAX_VALUE - 10]}~~{checksum:08X}"
    return text
