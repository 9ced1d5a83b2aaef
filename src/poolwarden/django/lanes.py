"""Selects a lane for a view, a command or a block."""

from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextvars import ContextVar
from types import MappingProxyType
from typing import Any, Final

from django.http import FileResponse, StreamingHttpResponse

from poolwarden.adapter_api.operations import LaneBlock

# By database alias. A context variable follows an async view to the thread that runs its queries.
selected_lanes: Final[ContextVar[Mapping[str, str]]] = ContextVar(
    "lanes", default=MappingProxyType({})
)


class lane(LaneBlock[Mapping[str, str]]):  # in lower case, like Django's `atomic`
    """Selects a lane of the database `using`. It is a context manager and a decorator."""

    _selection_variable, _outer = selected_lanes, ContextVar("outer_lanes")

    def __init__(self, name: str, using: str = "default") -> None:
        super().__init__(name)
        self._using = using

    def __call__[F: Callable[..., Any]](self, function: F) -> F:
        wrapper: Any = super().__call__(function)
        # ATOMIC_REQUESTS checks out before the view is called, so the handler reads this.
        inner = getattr(function, "poolwarden_lanes", {})
        wrapper.poolwarden_lanes = {self._using: self._name, **inner}
        return wrapper  # type: ignore[no-any-return]

    def _build_selection(self) -> Mapping[str, str]:
        return {**selected_lanes.get(), self._using: self._name}

    def _wrap_result(self, result: Any) -> Any:
        """A streaming response runs its queries after the view has returned."""
        if isinstance(result, StreamingHttpResponse) and not isinstance(result, FileResponse):
            stream: Any = _iter_chunks_async if result.is_async else _iter_chunks
            result.streaming_content = stream(result.streaming_content, selected_lanes.get())
        return result


# The lane is set for one chunk at a time, because a client's disconnect abandons the generator.
def _iter_chunks(chunks: Iterator[bytes], lanes: Mapping[str, str]) -> Iterator[bytes]:
    while True:
        with selected_lanes.set(lanes):
            chunk, lanes = next(chunks, None), selected_lanes.get()
        if chunk is None:
            return
        yield chunk


async def _iter_chunks_async(
    chunks: AsyncIterator[bytes], lanes: Mapping[str, str]
) -> AsyncIterator[bytes]:
    while True:
        with selected_lanes.set(lanes):
            chunk, lanes = await anext(chunks, None), selected_lanes.get()
        if chunk is None:
            return
        yield chunk
