"""The path of a guard for a checkout that is detached, or that has been."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Final, NamedTuple

from poolwarden.connections.checkout import DETACHED, MOVED, Checkout
from poolwarden.connections.coroutines import run_sync
from poolwarden.connections.driver_connection import MemberKind

_ENDS_TRANSACTION: Final = (MemberKind.COMMITS, MemberKind.ROLLS_BACK)
# On an asynchronous connection, a plain method of any other kind returns an awaitable.
_RETURNS_AT_ONCE: Final = (
    MemberKind.LOCAL,
    MemberKind.ATTRIBUTE,
    MemberKind.IDENTIFIES,
    MemberKind.NEEDS_CONNECTION,
    MemberKind.SUBSCRIBES,
    MemberKind.INVALIDATES,
    MemberKind.UNKNOWN,
)


class Member(NamedTuple):
    name: str
    kind: MemberKind
    guard: Callable[..., Any]  # its usual guard, without the test of `binding`
    use_stand_in: Callable[..., Any] | None  # the same member, of a detached connection's stand-in


class _Stopped(NamedTuple):
    """Carries the end of an iteration out of a coroutine, which cannot raise `StopIteration`."""

    error: StopIteration


def reroute(owner: Any, checkout: Checkout, member: Member, args: Any, kwargs: Any) -> Any:
    """Use a member that is not a coroutine function. `owner` is the proxy that has it."""
    if not checkout.connection.is_async:
        result = run_sync(reroute_async(owner, checkout, member, args, kwargs, is_awaited=False))
        if type(result) is _Stopped:
            raise result.error
        return result
    if member.kind not in _RETURNS_AT_ONCE and member.kind is not MemberKind.EXECUTES_LAZILY:
        if checkout.binding != MOVED:
            return reroute_async(owner, checkout, member, args, kwargs, is_awaited=True)
    # Nothing else runs on the event loop until this returns, so the binding cannot change.
    elif checkout.binding != MOVED:
        if member.kind is MemberKind.EXECUTES_LAZILY:  # its result reattaches when it is used
            detached: Any = checkout.connection
            if owner is not owner._pw_proxy:
                detached.unbound_children.append(owner._pw_raw)
            return member.guard(owner, *args, **kwargs)
        if _is_served_by_stand_in(owner, checkout, member):
            return _use_stand_in(owner, checkout, member, args, kwargs)
        checkout.context.multiplexer.attach_without_await(checkout)
    if _must_rebind(owner, member):
        _set_child(owner, checkout.connection.rebind_child(owner._pw_raw))
    return member.guard(owner, *args, **kwargs)


async def reroute_async(
    owner: Any, checkout: Checkout, member: Member, args: Any, kwargs: Any, *, is_awaited: bool
) -> Any:
    multiplexer = checkout.context.multiplexer
    checkout.section_count += 1
    try:
        await multiplexer.wait_for_binding(checkout)
        if checkout.binding == DETACHED and _is_served_by_stand_in(owner, checkout, member):
            result = _use_stand_in(owner, checkout, member, args, kwargs)
        else:
            if owner is owner._pw_proxy or _must_rebind(owner, member):
                await multiplexer.attach(checkout)
            if _must_rebind(owner, member):
                child = checkout.connection.rebind_child(owner._pw_raw)
                _set_child(owner, await child if inspect.iscoroutine(child) else child)
            result = member.guard(owner, *args, **kwargs)
        if is_awaited:
            result = await result
    except StopIteration as error:
        return _Stopped(error)
    finally:
        checkout.section_count -= 1
    if member.kind not in _RETURNS_AT_ONCE:
        await multiplexer.detach_if_always(checkout)
    return result


async def run_in_section[T](
    checkout: Checkout, procedure: Callable[[], Awaitable[T]], *, attach: bool = False
) -> T:
    """Run `procedure`, during which `checkout.connection` does not change."""
    checkout.section_count += 1
    try:
        if checkout.binding:
            multiplexer = checkout.context.multiplexer
            await (multiplexer.attach if attach else multiplexer.wait_for_binding)(checkout)
        return await procedure()
    finally:
        checkout.section_count -= 1


def _is_served_by_stand_in(owner: Any, checkout: Checkout, member: Member) -> bool:
    detached: Any = checkout.connection
    is_connection = owner is owner._pw_proxy
    return is_connection and member.use_stand_in is not None and member.name in detached.local_names


def _use_stand_in(owner: Any, checkout: Checkout, member: Member, args: Any, kwargs: Any) -> Any:
    if member.kind in _ENDS_TRANSACTION:
        checkout.begun, checkout.transaction_effects = False, 0
    assert member.use_stand_in is not None
    return member.use_stand_in(owner, *args, **kwargs)


def _must_rebind(owner: Any, member: Member) -> bool:
    """Return whether `owner` is a child proxy whose `member` uses the connection."""
    proxy = owner._pw_proxy
    if owner is proxy or member.kind in _ENDS_TRANSACTION:
        return False
    return bool(proxy._pw_connection_class.needs_connection(owner._pw_raw, member.name))


def _set_child(owner: Any, child: Any) -> None:
    if child is not owner._pw_raw:
        owner._pw_raw = child
