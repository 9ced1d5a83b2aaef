"""503 for a request that got no connection."""

import logging
from typing import Final

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from poolwarden.snapshot import Diagnosis

_logger: Final = logging.getLogger("poolwarden")


def handle_exhaustion(app: Starlette, *, retry_after: int = 1) -> None:
    """Answer 503 with `Retry-After`, in seconds, and log the diagnosis instead of showing it."""
    if isinstance(retry_after, bool) or not isinstance(retry_after, int) or retry_after < 0:
        raise ValueError(f"retry_after must be a whole number of seconds, not {retry_after!r}")
    if app.middleware_stack is not None:
        raise RuntimeError("call handle_exhaustion() before the application starts")
    # The error's class is the framework's or the driver's, so no one exception handler matches it.
    # The middleware is innermost, so the response passes through the application's own.
    app.user_middleware.append(Middleware(_ExhaustionMiddleware, retry_after))


class _ExhaustionMiddleware:
    def __init__(self, app: ASGIApp, retry_after: int) -> None:
        self._app = app
        self._headers = {"Retry-After": str(retry_after)}
        self._logged_diagnosis: Diagnosis | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        can_respond = scope["type"] == "http"

        async def track_send(message: Message) -> None:
            nonlocal can_respond
            can_respond = False
            await send(message)

        try:
            await self._app(scope, receive, track_send)
        except Exception as error:
            if not can_respond or (diagnosis := _find_diagnosis(error)) is None:
                raise
            if diagnosis is not self._logged_diagnosis:  # concurrent timeouts share one
                self._logged_diagnosis = diagnosis
                _logger.warning("pool %r: answering 503\n%s", diagnosis.pool, diagnosis)
            body = {"detail": "Service Unavailable"}
            await JSONResponse(body, 503, self._headers)(scope, receive, send)


def _find_diagnosis(error: BaseException) -> Diagnosis | None:
    if isinstance(error, BaseExceptionGroup):
        diagnoses = [_find_diagnosis(each) for each in error.exceptions]
        return diagnoses[0] if all(diagnoses) else None  # any other error must not be hidden
    diagnosis = getattr(error, "diagnosis", None)
    return diagnosis if isinstance(diagnosis, Diagnosis) else None
