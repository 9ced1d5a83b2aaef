"""Reads the active span of each tracing library that the application has imported."""

import contextlib
import contextvars
import sys
from typing import Any


def get_opentelemetry_span() -> Any:
    module = sys.modules.get("opentelemetry.trace")
    span = module and module.get_current_span()
    return span if span and span.get_span_context().is_valid else None


def get_ddtrace_span() -> Any:
    tracer = getattr(sys.modules.get("ddtrace.trace"), "tracer", None)
    return tracer and tracer.current_span()


def get_sentry_span() -> Any:
    module = sys.modules.get("sentry_sdk")
    return module and module.get_current_span()


def get_trace_id(context: contextvars.Context) -> str | None:
    """Return the ID of the trace that is active in `context`, as 32 hexadecimal digits."""
    with contextlib.suppress(Exception):  # a tracer's failure must not replace the pool's error
        return context.copy().run(_get_current_trace_id)
    return None


def _get_current_trace_id() -> str | None:
    if span := get_ddtrace_span():
        return f"{span.trace_id:032x}"
    if span := get_opentelemetry_span():
        return f"{span.get_span_context().trace_id:032x}"
    if span := get_sentry_span():
        return f"{int(span.trace_id, 16):032x}"
    return None
