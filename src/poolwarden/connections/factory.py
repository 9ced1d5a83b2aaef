"""Where a pool's connections come from."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from poolwarden.connections.driver_connection import DriverConnection
from poolwarden.core.slots import CloseReason, ConnectFailure


@dataclass(frozen=True, kw_only=True)
class ConnectionFactory:
    """Opens a pool's connections, and states how its integration uses them."""

    name: str
    connect: Callable[[], Awaitable[DriverConnection]]
    classify_connect_error: Callable[[BaseException], ConnectFailure]
    # `connect` may run SQL that a reset would undo, so a dirty connection is replaced instead,
    # unless it `is_setup_replayable`.
    has_custom_setup: bool = False
    # A framework runs the transactions: connections keep its commit mode and the driver's rules.
    framework_managed: bool = False
    proxy_base: type[Any] | None = None  # the integration's subclass of FrameworkProxy
    after_reset: Callable[[Any], Awaitable[None]] | None = None  # given each dirty Checkout
    can_multiplex: bool = True  # False for an integration that cannot follow a detach
    # Gives the integration's own error for a reattachment that timed out.
    translate_error: Callable[[Any], BaseException] = lambda error: error
    # Called with a new checkout whose connection a detached one is about to take, and with whether
    # a BEGIN will test that connection. Returns a reason to close it instead, or None.
    validate_reattach: Callable[[Any, bool], Awaitable[CloseReason | None]] | None = None
    # Returns a function that awaits from synchronous code, if the caller's stack allows that.
    get_await_function: Callable[[], Callable[[Any], Any] | None] = lambda: None
    sized: bool = True  # False if max_size stands for the integration's "unlimited"
    leak_remedy: str | None = None  # for an integration that has no `with` block to recommend
    close: Callable[[], None] = lambda: None
