"""The FastAPI application that the sync and async routers are added to."""

from contextlib import asynccontextmanager

from anyio import to_thread
from fastapi import FastAPI, Response
from sqlalchemy import exc

from benchmarks.incidents.applications import faults


@asynccontextmanager
async def raise_thread_limit(app):
    to_thread.current_default_thread_limiter().total_tokens = 200
    yield


def create_app(*routers):
    app = FastAPI(lifespan=raise_thread_limit)
    for router in routers:
        app.include_router(router, prefix="/shops/{shop}")

    @app.middleware("http")
    async def handle_timeout(request, call_next):
        try:
            return await call_next(request)
        except exc.TimeoutError as error:
            faults.record_error(error)
            return Response(status_code=503)

    return app
