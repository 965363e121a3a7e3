"""The active OpenTelemetry span. An app that has not imported OpenTelemetry has none."""

import sys


def active_traceparent() -> str | None:
    # Another thread may be halfway through importing it.
    current = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    span = current and current().get_span_context()
    if not span or not span.is_valid:
        return None
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}"


def is_sampled(traceparent: str | None) -> bool:
    """That is the lowest bit of the flags, which come last."""
    return traceparent is not None and traceparent.endswith(tuple("13579bdf"))
