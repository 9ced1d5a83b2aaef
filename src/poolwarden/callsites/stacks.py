"""Reads the stacks of threads, greenlets and tasks. Only a diagnosis does, and it keeps none."""

import gc
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Final

from poolwarden.callsites import bytecode
from poolwarden.callsites.resolver import (
    CallSite,
    format_location,
    get_function_name,
    get_module,
    get_package,
    is_framework,
    is_installed,
    is_runner,
)
from poolwarden.text import make_printable

type Stack = list[FrameType]  # innermost first

# These wrap a coroutine or an async generator, and expose it only to the garbage collector.
_AWAITABLE_WRAPPERS: Final = {
    "coroutine_wrapper",
    "async_generator_asend",
    "async_generator_athrow",
}


class Stacks:
    """The stacks at one instant, by owner: a thread ID, a greenlet or a task."""

    def __init__(self, get_current_owner: Callable[[], object]) -> None:
        # The pool's innermost frames refer to this object, so keeping them would create a cycle.
        self._threads = {
            thread_id: _skip_pool_frames(frame)
            for thread_id, frame in sys._current_frames().items()
        }
        try:
            self._current_owner = get_current_owner()
        except RuntimeError:  # a thread with no event loop is examining an asyncio pool
            self._current_owner = None

    def get_stack(self, owner: Any) -> Stack:
        """Return the stack of `owner`, which is empty if it has finished."""
        if owner is not None and owner == self._current_owner:
            return walk_stack(_skip_pool_frames(sys._getframe(1)))
        if isinstance(owner, int):
            return walk_stack(self._threads.get(owner))
        if hasattr(owner, "gr_frame"):
            is_running = owner and owner.gr_frame is None
            return walk_stack(self._get_thread_frame(owner) if is_running else owner.gr_frame)
        if not hasattr(owner, "get_coro"):
            return []
        stack = get_await_chain(coroutine := owner.get_coro())
        if stack and getattr(coroutine, "cr_running", False):  # its frames are on a thread's stack
            thread_stacks = map(walk_stack, self._threads.values())
            return next((other for other in thread_stacks if stack[-1] in other), stack)
        return stack

    @property
    def threads(self) -> list[int]:
        return list(self._threads)

    def _get_thread_frame(self, greenlet: Any) -> FrameType | None:
        """gevent's hub records its thread. A greenlet with no hub above it is the main one."""
        while greenlet is not None and not hasattr(greenlet, "thread_ident"):
            greenlet = greenlet.parent
        main_thread = next(reversed(self._threads))
        return self._threads.get(main_thread if greenlet is None else greenlet.thread_ident)


def walk_stack(frame: FrameType | None) -> Stack:
    stack = []
    while frame is not None:
        stack.append(frame)
        frame = frame.f_back
    return stack


def _skip_pool_frames(innermost: FrameType | None) -> FrameType | None:
    """Return the innermost frame that is neither the pool's nor one that the pool has called."""
    frame = result = innermost
    while frame is not None and is_framework(frame) and not is_runner(frame):
        if get_package(frame) == "poolwarden":
            result = frame.f_back
        frame = frame.f_back
    return result


def get_await_chain(awaitable: Any) -> Stack:
    """Return the frames of a suspended coroutine or generator, and of everything that it awaits."""
    stack: Stack = []
    while awaitable is not None:
        if type(awaitable).__name__ in _AWAITABLE_WRAPPERS:
            awaitable = next(iter(gc.get_referents(awaitable)), None)
        kind = next((k for k in ("cr", "gi", "ag") if hasattr(awaitable, f"{k}_frame")), None)
        if kind is None or (frame := getattr(awaitable, f"{kind}_frame")) is None:
            break
        stack.append(frame)
        awaitable = getattr(awaitable, "gi_yieldfrom" if kind == "gi" else f"{kind}_await", None)
    return stack[::-1]


def has_finished(owner: Any) -> bool:
    """Return whether a task or a greenlet has finished. For a thread ID, return False."""
    return bool(owner.done() if hasattr(owner, "get_coro") else getattr(owner, "dead", False))


def list_awaiters(future: object) -> tuple[object, ...]:
    """Return the tasks that await `future`: directly, or through a gather or a task group."""
    # `asyncio.capture_call_graph` reads this attribute too, but also builds every stack.
    return tuple(getattr(future, "_asyncio_awaited_by", None) or ())


def awaits_tasks(stack: Stack) -> bool:
    """Return whether a task may be waiting for its child tasks, rather than for its own call."""
    if not stack or not is_framework(stack[0]):
        return bool(stack)
    module, function = get_module(stack[0]), stack[0].f_code.co_name
    return module in ("asyncio.tasks", "asyncio.taskgroups") and function != "sleep"


def count_open_blocks(site: CallSite, stack: Stack) -> int:
    """Return how many frames of `stack` are inside the `with` block that `site` opens."""
    origin = site.origin
    return sum(
        frame.f_code is origin.code
        and bytecode.is_inside_block(origin.code, origin.offset, frame.f_lasti)
        for frame in stack
    )


def is_application(frame: FrameType, site: CallSite | None = None) -> bool:
    """An installed package counts as the application if it contains `site`."""
    if is_framework(frame):
        return False
    return not is_installed(frame) or bool(site and get_package(frame) == site.origin.package)


def format_frame(frame: FrameType) -> str:
    # The frame of a suspended Cython coroutine may have no line number.
    location = format_location(frame.f_code, frame.f_lineno or frame.f_code.co_firstlineno)
    return make_printable(f"{location} in {get_function_name(frame.f_code)}()")


def format_application_frames(stack: Stack, site: CallSite) -> list[str]:
    return [format_frame(frame) for frame in stack if is_application(frame, site)]


def format_callers(stack: Stack, site: CallSite) -> list[str]:
    """Format the frames above those that the checkout recorded, if those are still running."""
    outermost = site.frames[-1].code
    depth = next((n for n, frame in enumerate(stack) if frame.f_code is outermost), len(stack))
    return format_application_frames(stack[depth + 1 :], site)


def format_unrecorded_caller(stack: Stack, site: CallSite) -> str | None:
    """Format the caller of the innermost line, if the checkout was made by code that has returned.

    After a shared dependency, that caller is the endpoint, which no other line of a report names.
    """
    recorded = {location.code for location in site.frames}
    frames = [frame for frame in stack if is_application(frame, site)]
    is_unrecorded = len(frames) > 1 and not any(frame.f_code in recorded for frame in frames)
    return format_frame(frames[1]) if is_unrecorded else None


def format_position(stack: Stack, site: CallSite | None = None) -> str | None:
    """Format the application's innermost line, and the library function that it has called."""
    for depth, frame in enumerate(stack):
        if is_application(frame, site):
            callee = stack[depth - 1] if depth else None
            if callee is None or get_package(callee) == "poolwarden":
                return format_frame(frame)
            call = make_printable(f"{get_package(callee)}.{callee.f_code.co_qualname}")
            return f"{format_frame(frame)} -> {call}"
    return None
