"""The same interface over an `AsyncPool`. SQLAlchemy calls it from a greenlet, which can await."""

import sys
from typing import Any

from sqlalchemy.pool import AsyncAdaptedQueuePool
from sqlalchemy.util.concurrency import await_, in_greenlet

from poolwarden.adapter_api.extension import ASYNC_DRIVERS, Procedure, maybe_await
from poolwarden.adapter_api.on_demand_pools import AsyncOnDemandPool
from poolwarden.adapter_api.pools import get_async_runtime
from poolwarden.sqlalchemy.internals import ASYNC_ENTER_QUALNAME
from poolwarden.sqlalchemy.pools import WardenPool


class AsyncWardenPool(WardenPool, AsyncAdaptedQueuePool):
    """`WardenPool` for `create_async_engine`."""

    _sqla_logger_namespace = "sqlalchemy.pool.impl.AsyncAdaptedQueuePool"
    _get_runtime = staticmethod(get_async_runtime)

    def _create_warden(self, factory: Any, options: dict[str, Any]) -> Any:
        if (driver := getattr(self._dialect, "driver", None)) not in (None, *ASYNC_DRIVERS):
            raise ValueError(
                f"poolwarden cannot serve the async driver {driver}: use {', '.join(ASYNC_DRIVERS)}"
            )
        return AsyncOnDemandPool(factory, **options)

    def _run_procedure[T](self, procedure: Procedure[T]) -> T:
        async def box_result() -> list[T]:
            return [await procedure]

        # SQLAlchemy retains the last awaited result, which would keep a dropped checkout alive.
        # So replace the previous result with None, and pass the new one in a list.
        await_(maybe_await(None))
        return await_(box_result()).pop()

    def _can_wait(self) -> bool:
        return in_greenlet()  # false in a finalizer, for instance

    def _find_caller(self, frame: Any) -> Any:
        if (root := frame.f_back) is None or root.f_back is not None:
            return frame
        # This greenlet runs only `engine.connect`. The caller is in its parent's stack.
        if (parent := sys.modules["greenlet"].getcurrent().parent) is None:
            return frame
        start_frame = parent.gr_frame.f_back or root
        enter_frame = start_frame.f_back or start_frame
        if enter_frame.f_code.co_qualname != ASYNC_ENTER_QUALNAME:
            return start_frame
        return enter_frame.f_back or enter_frame
