"""Records each checkout that waits as a span in OpenTelemetry, ddtrace and Sentry.

A library is used only if the application has imported it and has a span in progress. The span is
created after the wait, with its start time set back, so it never becomes the active span.
"""

import contextlib
import sys
import time
from typing import Any, Final

from poolwarden.callsites import trace_context
from poolwarden.connections.entry import PoolEntry
from poolwarden.core.lanes import Waiter
from poolwarden.snapshot import Diagnosis
from poolwarden.text import make_printable

SPAN_NAME: Final = "poolwarden.wait"
_LIBRARIES: Final = frozenset(["opentelemetry.trace", "ddtrace.trace", "sentry_sdk"])
_IGNORE_TRACER_ERRORS: Final = contextlib.suppress(Exception)  # they must not fail a checkout
_MAX_CHAIN_LENGTH: Final = 16


def record_wait(pool_name: str, waiter: Waiter[PoolEntry], error: BaseException | None) -> None:
    """Call in the borrower's context, when its wait has ended with a connection or `error`."""
    if sys.modules.keys().isdisjoint(_LIBRARIES):
        return
    with _IGNORE_TRACER_ERRORS:
        if error is not None:
            _register_sentry_processor()
        opentelemetry_parent = trace_context.get_opentelemetry_span()
        ddtrace_parent = trace_context.get_ddtrace_span()
        sentry_parent = trace_context.get_sentry_span()
        if not (opentelemetry_parent or ddtrace_parent or sentry_parent):
            return
        start_time = time.time() - (time.monotonic() - waiter.enqueued_at)
        attributes = {
            "db.client.connection.pool.name": pool_name,
            "poolwarden.lane": waiter.lane.name,
            "poolwarden.call_site": make_printable(str(waiter.site.origin)),
        }
        if error is not None:
            attributes["error.type"] = type(error).__name__
        if diagnosis := _find_diagnosis(error):
            attributes |= _build_diagnosis_attributes(diagnosis)
        if ddtrace_parent:
            _record_ddtrace_span(ddtrace_parent, start_time, attributes, error)
        # ddtrace can also be the OpenTelemetry provider, and then it has the span already.
        if opentelemetry_parent and not type(opentelemetry_parent).__module__.startswith("ddtrace"):
            _record_opentelemetry_span(start_time, attributes, error)
        if sentry_parent:
            _record_sentry_span(start_time, attributes, error)


def _build_diagnosis_attributes(diagnosis: Diagnosis) -> dict[str, str]:
    if not diagnosis.findings:
        return {}
    finding = diagnosis.findings[0]
    trace_ids = (holder.trace_id for holder in diagnosis.holders if holder.site == finding.site)
    attributes = {
        "poolwarden.cause": finding.cause,
        "poolwarden.variant": finding.variant,
        "poolwarden.holder.call_site": finding.site,
        "poolwarden.holder.request": finding.request,
        "poolwarden.holder.trace_id": next(filter(None, trace_ids), None),
    }
    return {name: value for name, value in attributes.items() if value}


def _record_opentelemetry_span(
    start_time: float, attributes: dict[str, str], error: BaseException | None
) -> None:
    trace = sys.modules["opentelemetry.trace"]
    tracer = trace.get_tracer("poolwarden")
    span = tracer.start_span(SPAN_NAME, attributes=attributes, start_time=int(start_time * 1e9))
    if error is not None:
        span.set_status(trace.StatusCode.ERROR, str(error))
    span.end()


def _record_ddtrace_span(
    parent: Any, start_time: float, attributes: dict[str, str], error: BaseException | None
) -> None:
    tracer = sys.modules["ddtrace.trace"].tracer
    pool_name = attributes["db.client.connection.pool.name"]
    span = tracer.start_span(SPAN_NAME, child_of=parent, resource=pool_name, activate=False)
    span.start_ns = int(start_time * 1e9)
    span.set_tags(attributes)
    if error is not None:
        span.error = 1
        span.set_tag("error.message", str(error))
    span.finish()


def _record_sentry_span(
    start_time: float, attributes: dict[str, str], error: BaseException | None
) -> None:
    span = sys.modules["sentry_sdk"].start_span(
        name=SPAN_NAME,
        attributes={**attributes, "sentry.op": "db.pool.wait"},
        active=False,
        start_timestamp=start_time,
    )
    if error is not None:
        span.status = "error"
    span.end()


def _register_sentry_processor() -> None:
    """Tags on Sentry's scope would also reach later, unrelated events. A processor's do not."""
    scope = sys.modules.get("sentry_sdk.scope")
    if scope and _annotate_sentry_event not in scope.global_event_processors:
        scope.add_global_event_processor(_annotate_sentry_event)


def _annotate_sentry_event(event: dict[str, Any], hint: dict[str, Any]) -> dict[str, Any]:
    _, error, _ = hint.get("exc_info") or (None, None, None)
    if diagnosis := _find_diagnosis(error):
        event.setdefault("tags", {}).update(_build_diagnosis_attributes(diagnosis))
        context = {"pool": diagnosis.pool, "lane": diagnosis.lane, "report": str(diagnosis)}
        event.setdefault("contexts", {})["poolwarden"] = context
    return event


def _find_diagnosis(error: BaseException | None) -> Diagnosis | None:
    """A framework or the application may have wrapped the pool's error."""
    for _ in range(_MAX_CHAIN_LENGTH):
        if error is None:
            break
        if isinstance(diagnosis := getattr(error, "diagnosis", None), Diagnosis):
            return diagnosis
        is_group = isinstance(error, BaseExceptionGroup)
        error = error.exceptions[0] if is_group else error.__cause__ or error.__context__  # type: ignore[attr-defined]
    return None
