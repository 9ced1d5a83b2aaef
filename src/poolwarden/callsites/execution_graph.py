"""Links the threads and tasks that work for one another, so that a request can be followed.

A *child* is a task or a thread whose result its *parent* awaits: a task in a task group, a function
in a thread pool, or a coroutine under asgiref's `async_to_sync`.
"""

import contextvars
import functools
import gc
import sys
import threading
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import takewhile
from types import FrameType
from typing import TYPE_CHECKING, Any, Final

from poolwarden.callsites import stacks
from poolwarden.callsites.resolver import get_module, get_package
from poolwarden.callsites.stacks import Stack

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

_EXECUTORS: Final = ("concurrent.futures.thread", "asgiref.current_thread_executor")
_LOOP_RUNNERS: Final = ("asyncio.base_events", "asyncio.runners")
# A call to any of these may be waiting for a child.
_DISPATCHER_PACKAGES: Final = ("asgiref", "django", "fastapi", "starlette")
_DISPATCHER_FUNCTIONS: Final = ("TaskGroup.__aexit__", "run_sync", "to_thread")
# The local variable that holds the future, by function.
_AWAITED_FUTURES: Final = {"Future.result": "self", "AsyncToSync.__call__": "call_result"}
_RESULT_FUTURES: Final = {"WorkerThread._run_job": "future", "AsyncToSync.main_wrap": "call_result"}
_MAX_DEPTH: Final = 32


class ExecutionGraph:
    """The threads and tasks at one instant. It refers to frames, so it must not be kept."""

    def __init__(
        self, get_current_owner: Callable[[], object], list_tasks: Callable[[], Iterable[object]]
    ) -> None:
        self._stacks = stacks.Stacks(get_current_owner)
        self._list_tasks = list_tasks
        self._stack_by_owner: dict[object, Stack] = {}

    def get_stack(self, owner: object) -> Stack:
        if owner not in self._stack_by_owner:
            self._stack_by_owner[owner] = self._stacks.get_stack(owner)
        return self._stack_by_owner[owner]

    def join_stacks(self, chain: Iterable[object]) -> Stack:
        return [frame for owner in chain for frame in self.get_stack(owner)]

    @property
    def threads(self) -> list[int]:
        return self._stacks.threads

    @functools.cached_property
    def tasks(self) -> list[object]:
        """The tasks of every running event loop."""
        running = (task for loop in self.loop_threads for task in get_asyncio().all_tasks(loop))
        return list({*running, *self._list_tasks()})

    @functools.cached_property
    def loop_threads(self) -> dict[AbstractEventLoop, int]:
        """The thread of each running loop. uvloop has no frame, but its `Runner` has."""
        if (asyncio := get_asyncio()) is None:
            return {}
        found = {}
        for thread_id in self.threads:
            for frame in self.get_stack(thread_id):
                if get_module(frame) in _LOOP_RUNNERS:
                    runner = frame.f_locals.get("self")
                    loop = getattr(runner, "_loop", runner)
                    if isinstance(loop, asyncio.AbstractEventLoop):
                        found[loop] = thread_id
        if current_loop := asyncio._get_running_loop():
            found[current_loop] = threading.get_ident()
        return found

    def trace_chain(self, owner: object, preferred: Container[object] = ()) -> list[object]:
        """Return `owner` with the descendants that it waits for and its ancestors, innermost first.

        Of several children, one that leads to an owner in `preferred` is followed.
        """
        chain = self._descend([owner], preferred)[::-1]
        while len(chain) < _MAX_DEPTH:
            parents = (each for each in self._list_parents(chain[-1]) if each not in chain)
            if (parent := next(parents, None)) is None:
                break
            chain.append(parent)
        return chain

    def find_required_loop(self, chain: Sequence[Any]) -> object:
        """Return the event loop without which the innermost owner of `chain` cannot continue."""
        if not chain or (isinstance(chain[0], int) and not self._may_await_child(chain[0])):
            return None
        return next((owner.get_loop() for owner in chain if hasattr(owner, "get_loop")), None)

    def is_worker_thread(self, owner: object) -> bool:
        """Return whether `owner` is a thread that runs jobs for many callers."""
        modules = (*_EXECUTORS, "anyio._backends._asyncio")
        stack = self.get_stack(owner) if isinstance(owner, int) else ()
        return any(get_module(frame) in modules for frame in stack)

    def list_served_tasks(self, owner: object) -> list[object]:
        """Return the tasks of the Django ASGI request to which asgiref dedicates thread `owner`."""
        if (module := sys.modules.get("asgiref.sync")) is None or not isinstance(owner, int):
            return []
        executors = module.SyncToAsync.context_to_thread_executor
        for reference in executors.keyrefs():
            executor = (key := reference()) and executors.get(key)
            if any(thread.ident == owner for thread in list(getattr(executor, "_threads", ()))):
                variable = module.SyncToAsync.thread_sensitive_context
                tasks: list[Any] = self.tasks
                return [task for task in tasks if task.get_context().get(variable) is key]
        return []

    def get_context(self, owner: Any) -> contextvars.Context | None:
        """Return the context variables of `owner`. The main thread's are readable only by it."""
        if hasattr(owner, "get_context"):
            return owner.get_context()  # type: ignore[no-any-return]
        if owner == threading.get_ident():
            return contextvars.copy_context()
        for frame in self.get_stack(owner):
            if frame.f_code.co_qualname == "WorkerThread._run_job":
                return frame.f_locals.get("context")
            if frame.f_code.co_qualname == "Thread._bootstrap_inner":
                return getattr(frame.f_locals.get("self"), "_context", None)
        try:
            return getattr(owner, "gr_context", None)
        except ValueError:  # the greenlet is running on another thread
            return None

    def _descend(self, path: list[object], preferred: Container[object]) -> list[object]:
        owner = path[-1]
        if owner in preferred or len(path) >= _MAX_DEPTH or not self._may_await_child(owner):
            return path
        children = [child for child in self._children.get(owner, ()) if child not in path]

        def rank_path(candidate: list[object]) -> tuple[bool, bool, int]:
            frames = self.join_stacks(candidate[len(path) :])
            has_application_code = any(map(stacks.is_application, frames))
            return candidate[-1] in preferred, has_application_code, len(frames)

        paths = (self._descend([*path, child], preferred) for child in children)
        return max(paths, key=rank_path, default=path)

    def _may_await_child(self, owner: object) -> bool:
        """A task group's children are linked to a parent that may be busy with its own call."""
        stack = self.get_stack(owner)
        callees = list(takewhile(lambda frame: not stacks.is_application(frame), stack))
        if isinstance(owner, int):
            # Under `async_to_sync`, a waiting thread also runs jobs for the task that it waits for.
            waiting = takewhile(lambda frame: _get_result_future(frame) is None, callees)
            return any(frame.f_code.co_qualname in _AWAITED_FUTURES for frame in waiting)
        return not callees or stacks.awaits_tasks(callees) or any(map(_is_dispatcher, callees))

    def _list_parents(self, owner: object) -> list[object]:
        parents = list(stacks.list_awaiters(owner))
        if isinstance(owner, int) or self._blocked_threads:
            for future in filter(None, map(_get_result_future, self.get_stack(owner))):
                parents += _iter_awaiting_tasks(future)
                parents += self._blocked_threads.get(id(future), ())
        return parents

    @functools.cached_property
    def _children(self) -> dict[object, list[object]]:
        children = defaultdict(list)
        for owner in (*self.threads, *self.tasks):
            for parent in self._list_parents(owner):
                children[parent].append(owner)
        return children

    @functools.cached_property
    def _blocked_threads(self) -> dict[int, list[int]]:
        """The threads that wait for each `concurrent.futures.Future`, by the future's ID."""
        found = defaultdict(list)
        for thread_id in self.threads:
            for frame in self.get_stack(thread_id):
                name = _AWAITED_FUTURES.get(frame.f_code.co_qualname)
                if name and (future := frame.f_locals.get(name)) is not None:
                    found[id(future)].append(thread_id)
                    break
        return found


def get_asyncio() -> Any:
    """Return `asyncio`, or None if the program has not imported it, and so has no event loop.

    The module is slow to import, and a threaded program does not need it.
    """
    module = sys.modules.get("asyncio")
    # Another thread may be importing it. `all_tasks` is bound after the loop and future names.
    return module if hasattr(module, "all_tasks") else None


def _is_dispatcher(frame: FrameType) -> bool:
    if (package := get_package(frame)) in _DISPATCHER_PACKAGES:
        return True
    is_library = package in ("anyio", "asyncio")
    return is_library and frame.f_code.co_qualname in _DISPATCHER_FUNCTIONS


def _get_result_future(frame: FrameType) -> Any:
    """Return the future that `frame` completes when the call that it has made returns."""
    function = frame.f_code.co_qualname
    if function == "_WorkItem.run" and get_module(frame) in _EXECUTORS:
        return getattr(frame.f_locals.get("self"), "future", None)
    return frame.f_locals.get(name) if (name := _RESULT_FUTURES.get(function)) else None


def _iter_awaiting_tasks(future: Any) -> Iterator[object]:
    yield from stacks.list_awaiters(future)
    if (asyncio := get_asyncio()) is None:
        return
    # `run_in_executor` copies the result to an asyncio future, in a callback that closes over it.
    for callback in list(getattr(future, "_done_callbacks", ())):
        for value in gc.get_referents(*getattr(callback, "__closure__", None) or ()):
            if issubclass(type(value), asyncio.Future):
                yield from stacks.list_awaiters(value)
