"""One line on standard error for each log record, as text or JSON.

Log to `logging.getLogger("pgdeadline")`, with details in `extra={"fields": {...}}`.
"""

import json
import logging
import math
import re
from datetime import UTC, datetime
from typing import Final

from pgdeadline.observe.stderr import StderrHandler

FORMATS: Final = ("text", "json")
LEVELS: Final = ("debug", "info", "warning", "error")

_PLAIN_WORD: Final = re.compile(r"[\w.:/@+\[\]-]+")


def set_up_logging(log_format: str, level: str) -> None:
    handler = StderrHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    # On the root logger, so that the event loop's own complaints take the same form.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("pgdeadline").setLevel(level.upper())


def printable(text: str) -> str:
    """Escape whatever could start a new line or act as a terminal control code."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class _Formatter(logging.Formatter):
    def fields(self, record: logging.LogRecord) -> dict[str, object]:
        fields: dict[str, object] = dict(getattr(record, "fields", {}))
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return fields

    def time(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC)
        return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class TextFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        words = [self.time(record), record.levelname, record.getMessage()]
        for name, value in self.fields(record).items():
            if value is None:
                continue
            text = str(value)
            if not _PLAIN_WORD.fullmatch(text):
                text = json.dumps(text, ensure_ascii=False)
            words.append(f"{name}={text}")
        return printable(" ".join(words))


class JsonFormatter(_Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line: dict[str, object] = {
            "time": self.time(record),
            "level": record.levelname.lower(),
            "message": record.getMessage(),
        }
        for name, value in self.fields(record).items():
            # JSON has no infinity, which is how a limit that is off is held.
            endless = isinstance(value, float) and not math.isfinite(value)
            line.setdefault(name, None if endless else value)
        return json.dumps(line, default=str)
