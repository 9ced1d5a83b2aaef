"""A SQLAlchemy session for each request.

A sync session acquires its connection on a worker thread, and needs a worker thread again to
finish. So each request with a session takes a permit, of which there is one for each worker thread.
Then waiters cannot occupy every thread while a holder needs one.
"""

import contextlib
from collections.abc import AsyncIterator
from typing import Any, Final

import anyio
from anyio import CapacityLimiter, to_thread
from anyio.lowlevel import RunVar
from starlette.requests import HTTPConnection

from poolwarden.adapter_api.pools import get_runtime
from poolwarden.adapter_api.statistics import count_waiters
from poolwarden.fastapi.depends import declare_depends, get_limiter, run_on_spare_thread

_permits: Final[RunVar[CapacityLimiter]] = RunVar("session_permits")
_HAS_PERMIT: Final = "poolwarden.has_permit"  # a key of the ASGI scope


def session(source: Any) -> Any:
    """A dependency for a session, which commits before the response is sent.

    `source` is an engine or a `sessionmaker`, sync or async: `Annotated[Session, session(engine)]`.
    """
    from sqlalchemy import Engine, orm
    from sqlalchemy.ext.asyncio import AsyncEngine, async_sessionmaker

    if isinstance(source, Engine):
        dependency = _build_sync_dependency(orm.sessionmaker(source))
    elif isinstance(source, orm.sessionmaker):
        is_async = not issubclass(source.class_, orm.Session)  # `class_=AsyncSession`
        dependency = _build_async_dependency(source) if is_async else _build_sync_dependency(source)
    elif isinstance(source, AsyncEngine):
        dependency = _build_async_dependency(async_sessionmaker(source, expire_on_commit=False))
    elif isinstance(source, async_sessionmaker):
        dependency = _build_async_dependency(source)
    else:
        raise TypeError(f"expected an engine or a sessionmaker, not {type(source).__name__}")
    return declare_depends(source, dependency)


# A stream or a background task that reused a closed session would leak its connection.
_FINAL_CLOSE: Final[dict[str, Any]] = {"close_resets_only": False}


def _build_async_dependency(factory: Any) -> Any:
    async def dependency() -> AsyncIterator[Any]:
        session = factory(**_FINAL_CLOSE)
        try:
            yield session
            if session.in_transaction():
                await session.commit()
        finally:
            await session.close()

    return dependency


def _build_sync_dependency(factory: Any) -> Any:
    from poolwarden.sqlalchemy.sessions import has_kept_connection

    async def dependency(request: HTTPConnection) -> AsyncIterator[Any]:
        session, succeeded = factory(**_FINAL_CLOSE), False
        if (permits := await _acquire_permit(request.scope, session)) is not None:
            request.scope[_HAS_PERMIT] = True
        try:
            yield session
            succeeded = True
        finally:
            try:
                if session.in_transaction() or has_kept_connection(session):
                    await run_on_spare_thread(_end_session, session, succeeded)
                else:
                    session.close()
            finally:
                if permits is not None:
                    permits.release_on_behalf_of(session)
                    del request.scope[_HAS_PERMIT]  # middleware may run the request again

    return dependency


def _end_session(session: Any, succeeded: bool) -> None:
    with session:
        if succeeded and session.in_transaction():
            session.commit()


async def _acquire_permit(scope: Any, session: Any) -> CapacityLimiter | None:
    """Take one permit for each request. A WebSocket takes none, since it may last for hours."""
    if scope["type"] != "http" or _HAS_PERMIT in scope:
        return None
    permits = get_limiter(_permits, to_thread.current_default_thread_limiter().total_tokens)
    with contextlib.suppress(anyio.WouldBlock):
        permits.acquire_on_behalf_of_nowait(session)
        return permits
    warden: Any = getattr(getattr(session.bind, "pool", None), "warden", None)
    while True:
        with anyio.move_on_after(warden and warden.config.timeout):
            await permits.acquire_on_behalf_of(session)
            return permits
        if count_waiters(get_runtime(warden)):  # otherwise only threads are exhausted, so wait on
            await run_on_spare_thread(_raise_pool_timeout, warden)


def _raise_pool_timeout(warden: Any) -> None:
    """Have the pool count a timeout and raise its diagnosis, unless a connection is now free."""
    warden.release(warden.acquire(timeout=0))
