"""Finds the objects that running code can still reach, without running any application code."""

import contextlib
import functools
import gc
import inspect
import math
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator
from time import monotonic
from types import (
    AsyncGeneratorType,
    CodeType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    ModuleType,
)
from typing import Any, Final

from poolwarden.callsites.requests import iter_request_objects
from poolwarden.callsites.resolver import is_framework
from poolwarden.callsites.stacks import Stack, get_await_chain

_COLLECTIONS: Final = (list, tuple, dict, set, frozenset, deque)
_OPAQUE_TYPES: Final = (*_COLLECTIONS, type, ModuleType, FunctionType, FrameType)
_GENERATORS: Final = (GeneratorType, AsyncGeneratorType)
_EXIT_STACKS: Final = (contextlib.ExitStack, contextlib.AsyncExitStack)
_BLOCKS: Final = (*_GENERATORS, *_EXIT_STACKS, contextlib._GeneratorContextManagerBase)
_MAX_ITEMS: Final = 1000  # read from one object or collection
_HEAP_SCAN_TTL: Final = 10.0
_cache_by_type: Final[Callable[[Callable[[Any], bool]], Callable[[Any], bool]]] = (
    functools.lru_cache(1024)
)


def find_reachable_ids(stack: Stack) -> set[int]:
    """Return the IDs of the objects that `stack` can reach.

    Those are the application's local variables, what a framework holds for the request, their
    attributes, and the variables of suspended generators among them. Collections are not searched:
    a connection that is only in a list or a cache has been leaked.
    """
    pending = list(iter_request_objects(stack))
    for frame in stack:
        # A module's variables outlive the code that set them.
        if not is_framework(frame) and frame.f_code.co_name != "<module>":
            pending += frame.f_locals.values()
    found: set[int] = set()
    visited: set[int] = set()
    while pending:
        if id(value := pending.pop()) in visited:
            continue
        visited.add(id(value))
        found.add(_get_identity(value))
        if _is_block_type(type(value)):
            pending += _iter_block_objects(value)
        else:
            attributes = _list_attributes(value)
            found.update(map(_get_identity, attributes))
            pending += (each for each in attributes if _is_block_type(type(each)))
    return found


def find_collected_ids(code: CodeType, stack: Stack) -> set[int]:
    """Return the IDs of the items in collections that a running call of `code` has created."""
    if not (frames := [frame for frame in stack if frame.f_code is code]):
        return set()
    local_names = {*code.co_varnames, *code.co_cellvars} - {*inspect.getargs(code).args}
    return {
        _get_identity(item)
        for frame in frames
        for name, value in frame.f_locals.items()
        if name in local_names and type(value) in _COLLECTIONS and len(value) <= _MAX_ITEMS
        for item in gc.get_referents(value)
    }


def find_thread_local_ids() -> set[int]:
    """Return the IDs of the connections that Django stores for each thread."""
    handler = getattr(sys.modules.get("django.db"), "connections", None)
    if handler is None:
        return set()
    # A threading.local refers to a dictionary of each thread's dictionary of wrappers.
    objects: list[Any] = [object.__getattribute__(handler._connections, "_storage")]
    for _ in range(2):
        objects = [each for each in gc.get_referents(*objects) if type(each) is dict]
    wrappers = (wrapper for aliases in objects for wrapper in list(aliases.values()))
    return {id(getattr(wrapper, "__dict__", {}).get("connection")) for wrapper in wrappers}


class SuspendedBlocks:
    """Finds the context managers whose `with` block is in a generator that no stack refers to."""

    def __init__(self) -> None:
        self._exit_methods: set[object] = set()
        self._ids: set[int] = set()
        self._scanned_at = -math.inf

    def contains_any(self, managers: Collection[object], acquired_at: float) -> bool:
        """A search traverses the heap, so it is reused for checkouts acquired before it."""
        exit_methods = {
            method
            for manager in managers
            for name in ("__exit__", "__aexit__")
            if (method := getattr(type(manager), name, None))
        }
        now = monotonic()
        is_stale = self._scanned_at < max(acquired_at, now - _HEAP_SCAN_TTL)
        if exit_methods and (is_stale or exit_methods - self._exit_methods):
            self._exit_methods |= exit_methods
            # A frame inside `with manager:` has the exit method and `manager` on its value stack.
            referrers = gc.get_referrers(*self._exit_methods)
            suspended = [each for each in referrers if type(each) in (*_GENERATORS, CoroutineType)]
            self._ids = set(map(id, gc.get_referents(*suspended)))
            self._scanned_at = now
        return not self._ids.isdisjoint(map(id, managers))


def _iter_block_objects(block: Any) -> Iterator[object]:
    if isinstance(block, _GENERATORS):
        for frame in get_await_chain(block):
            yield from frame.f_locals.values()
    elif isinstance(block, _EXIT_STACKS):
        for _, callback in list(getattr(block, "_exit_callbacks", ())):
            yield getattr(getattr(callback, "__wrapped__", callback), "__self__", None)
    else:
        yield getattr(block, "gen", None)


def _get_identity(value: Any) -> int:
    """Return the ID of `value`, or of its connection proxy if it is a cursor proxy."""
    return id(getattr(value, "_pw_proxy", value) if _is_child_proxy_type(type(value)) else value)


@_cache_by_type
def _is_child_proxy_type(value_type: Any) -> bool:
    return any(base.__name__ == "ChildProxy" for base in value_type.__mro__)


@_cache_by_type
def _is_block_type(value_type: Any) -> bool:
    return issubclass(value_type, _BLOCKS)


def _list_attributes(value: object) -> list[object]:
    """Read attribute values through the garbage collector, which calls no descriptor."""
    if issubclass(type(value), _OPAQUE_TYPES):
        return []
    referents = gc.get_referents(value)[:_MAX_ITEMS]
    if len(referents) <= 2:  # its class, and its `__dict__` if that has been materialized
        for referent in referents.copy():
            if type(referent) is dict and len(referent) <= _MAX_ITEMS:
                referents += [item for key, item in list(referent.items()) if type(key) is str]
    return referents
