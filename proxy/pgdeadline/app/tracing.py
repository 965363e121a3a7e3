"""The active OpenTelemetry span. An app that has not imported OpenTelemetry has none."""

import sys
from typing import Any


def _span() -> Any:
    # Another thread may be halfway through importing it.
    current = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    span = current and current().get_span_context()
    return span if span and span.is_valid else None


def active_traceparent() -> str | None:
    span = _span()
    if span is None:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"


def is_sampled() -> bool:
    span = _span()
    return bool(span and span.trace_flags.sampled)
