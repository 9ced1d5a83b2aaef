"""Transaction blocks, and the rule that no write is lost or kept in silence."""

import functools
from collections.abc import Awaitable, Callable
from types import TracebackType
from typing import Any, Final, get_args

from poolwarden.connections.checkout import Checkout
from poolwarden.connections.coroutines import Procedure, maybe_await, run_sync
from poolwarden.connections.driver_connection import Isolation, Status
from poolwarden.connections.flags import NEEDS_CLEANUP, OPENED_BLOCK, SHARED_SESSION_CHANGED
from poolwarden.errors import TransactionError
from poolwarden.proxies.base import ConnectionProxy
from poolwarden.proxies.rerouting import run_in_section
from poolwarden.proxies.shared_session import end_shared_transaction
from poolwarden.sql.effects import PINS_TRANSACTION

_ISOLATION_LEVELS: Final = get_args(Isolation.__value__)


def parse_isolation_level(name: str) -> Isolation:
    level: Any = name.lower().replace("_", " ") if isinstance(name, str) else None
    if level not in _ISOLATION_LEVELS:
        raise ValueError(f"isolation must be one of {', '.join(_ISOLATION_LEVELS)}; not {name!r}")
    return level  # type: ignore[no-any-return]


def _wrap_in_section[**P, T](
    *, attach: bool
) -> Callable[[Callable[P, Awaitable[T]]], Callable[P, Procedure[T]]]:
    """Keep the checkout, which is the last positional argument, from detaching during the call."""

    def decorate(function: Callable[P, Awaitable[T]]) -> Callable[P, Procedure[T]]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Procedure[T]:
            checkout: Any = args[-1]
            return run_in_section(checkout, lambda: function(*args, **kwargs), attach=attach)

        return call

    return decorate


async def run_timed(checkout: Checkout, call: Awaitable[None]) -> None:
    """Run one of the pool's own round trips, and record it like a call of the holder's."""
    started = checkout.record_call_start()
    try:
        await call
    except BaseException as error:
        checkout.record_call_error(started, error)
        raise
    else:
        checkout.record_call_end(started)
    finally:
        checkout.active_call_count -= 1


@_wrap_in_section(attach=True)
async def begin(sql: str, checkout: Checkout) -> None:
    checkout.transactional, checkout.had_error = True, False
    if checkout.statement is None:
        checkout.statement = sql
    await run_timed(checkout, checkout.connection.begin(sql))
    checkout.transaction_depth += 1


@_wrap_in_section(attach=False)
async def commit(checkout: Checkout) -> None:
    """End the outermost block, which raised nothing. If this raises, a rollback is still due."""
    checkout.transaction_depth = 0
    connection = checkout.connection
    if (
        checkout.had_error
        or checkout.aborted
        or connection.get_status() is not Status.IN_TRANSACTION
    ):
        if await checkout.cannot_commit():
            raise checkout.build_abort_error()
        if not connection.get_status():
            checkout.mark_dirty(NEEDS_CLEANUP)
            raise _build_ended_error()
    if checkout.dirty_flags & SHARED_SESSION_CHANGED:
        await run_timed(checkout, end_shared_transaction(checkout, commit=True, may_commit=True))
    await run_timed(checkout, connection.commit())


async def _replay_hook(checkout: Checkout) -> None:
    """Call before a savepoint, whose rollback would undo the hook's state.

    An async driver also needs it after BEGIN, since its `cursor()` or `stream()` cannot wait.
    """
    if checkout.hook_replay:
        await run_timed(checkout, checkout.hook_replay.apply(checkout))


async def _prepare_end(checkout: Checkout, *, commit: bool) -> None:
    if checkout.dirty_flags & SHARED_SESSION_CHANGED:
        await run_timed(checkout, end_shared_transaction(checkout, commit=commit))


async def _roll_back(checkout: Checkout) -> None:
    await _prepare_end(checkout, commit=False)
    await run_timed(checkout, checkout.connection.rollback())


@_wrap_in_section(attach=False)
async def commit_explicitly(checkout: Checkout) -> None:
    """`conn.commit()`."""
    _refuse_in_block(checkout, "commit()", "Leave the block to commit")
    connection, checkout.begun = checkout.connection, False
    if await checkout.cannot_commit():
        error = checkout.build_abort_error()
        checkout.aborted = checkout.lost_write = False
        if connection.has_uncommitted_work():
            await _roll_back(checkout)
        raise error
    if connection.get_status() or connection.guesses_status:
        await _prepare_end(checkout, commit=True)
        await run_timed(checkout, connection.commit())
    checkout.autocommitted = False


@_wrap_in_section(attach=False)
async def rollback_explicitly(checkout: Checkout) -> None:
    """`conn.rollback()`."""
    _refuse_in_block(checkout, "rollback()", "Raise an exception to roll back")
    checkout.begun = checkout.aborted = checkout.lost_write = False
    was_open = checkout.connection.get_status()
    if was_open or checkout.connection.guesses_status:
        await _roll_back(checkout)
    if checkout.autocommitted and not was_open:
        checkout.autocommitted = False
        raise TransactionError(
            "rollback() cannot undo the writes: acquire() is in autocommit, so any that succeeded "
            "are committed. Use pool.transaction()"
        )


def _refuse_in_block(checkout: Checkout, call: str, advice: str) -> None:
    if checkout.transaction_depth:
        raise TransactionError(f"{call} would end the transaction block early. {advice}")


def _build_ended_error() -> TransactionError:
    return TransactionError(
        "the transaction was ended inside its block, so the block was not atomic"
    )


class Block:
    """A transaction on a borrowed connection, or a savepoint if one is open."""

    def __init__(
        self, proxy: ConnectionProxy, *, isolation: str | None = None, read_only: bool = False
    ) -> None:
        self._proxy = proxy
        self._isolation = None if isolation is None else parse_isolation_level(isolation)
        self._read_only = read_only
        self._savepoint: str | None = None

    async def __aenter__(self) -> None:
        await self._begin(self._proxy._pw_require_checkout())

    @_wrap_in_section(attach=True)
    async def _begin(self, checkout: Checkout) -> None:
        checkout.mark_dirty(OPENED_BLOCK)
        if checkout.aborted:
            raise checkout.build_abort_error()
        if not checkout.connection.get_status():
            self._savepoint = None
            sql = checkout.dialect.build_begin(self._isolation, read_only=self._read_only)
            await begin(sql, checkout)
            if checkout.connection.is_async:
                await _replay_hook(checkout)
        elif self._isolation or self._read_only:
            raise TransactionError(
                "isolation and read_only apply to a whole transaction, and one is already open"
            )
        else:
            await _replay_hook(checkout)
            self._savepoint = f"poolwarden_{checkout.transaction_depth}"
            await self._run_on_savepoint(checkout, "SAVEPOINT")
            checkout.transaction_effects |= PINS_TRANSACTION
            checkout.transaction_depth += 1

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if kind is not None and self._proxy._pw_checkout is None:
            return
        await self._end(kind is None, self._proxy._pw_require_checkout())

    @_wrap_in_section(attach=False)
    async def _end(self, is_success: bool, checkout: Checkout) -> None:
        checkout.transaction_depth -= 1
        try:
            if is_success:
                await self._commit(checkout)
                return
        except Exception:
            await self._roll_back(checkout)
            raise
        await self._roll_back(checkout)

    def __enter__(self) -> None:
        run_sync(self.__aenter__())

    def __exit__(self, *outcome: Any) -> None:
        run_sync(self.__aexit__(*outcome))

    async def _commit(self, checkout: Checkout) -> None:
        if self._savepoint is None:
            await commit(checkout)
        elif await checkout.cannot_commit():
            raise checkout.build_abort_error()
        else:
            await self._run_on_savepoint(checkout, "RELEASE SAVEPOINT")

    async def _roll_back(self, checkout: Checkout) -> None:
        connection = checkout.connection
        if self._savepoint is None:
            checkout.aborted = checkout.lost_write = False
            # Even with nothing to undo, since a driver may have left autocommit for the block.
            if connection.get_status() not in (Status.BUSY, Status.LOST):
                await _roll_back(checkout)
        elif connection.has_uncommitted_work():
            await self._run_on_savepoint(checkout, "ROLLBACK TO SAVEPOINT")
            await self._run_on_savepoint(checkout, "RELEASE SAVEPOINT")

    async def _run_on_savepoint(self, checkout: Checkout, command: str) -> None:
        await run_timed(checkout, checkout.connection.run(f"{command} {self._savepoint}"))


class DriverBlock:
    """The driver's own `transaction()`, which would report an aborted transaction as committed."""

    def __init__(self, proxy: ConnectionProxy, create_block: Callable[[], Any]) -> None:
        self._proxy = proxy
        self._create_block = create_block  # called on entry, when the checkout has a connection
        self._block: Any = None
        self._is_outermost = False

    def __enter__(self) -> Any:
        return run_sync(self._begin("__enter__", self._proxy._pw_require_checkout()))

    async def __aenter__(self) -> Any:
        return await self._begin("__aenter__", self._proxy._pw_require_checkout())

    def __exit__(self, *outcome: Any) -> Any:
        if (checkout := self._proxy._pw_checkout) is None:
            return self._block.__exit__(*outcome)
        return run_sync(self._exit(self._block.__exit__, outcome, checkout))

    async def __aexit__(self, *outcome: Any) -> Any:
        if (checkout := self._proxy._pw_checkout) is None:
            return await self._block.__aexit__(*outcome)
        return await self._exit(self._block.__aexit__, outcome, checkout)

    # asyncpg's manual form.

    async def start(self) -> None:
        await self._begin("start", self._proxy._pw_require_checkout())

    async def commit(self) -> None:
        await self._end_manually(True, self._proxy._pw_require_checkout())

    async def rollback(self) -> None:
        await self._end_manually(False, self._proxy._pw_require_checkout())

    def _get_block(self, checkout: Checkout) -> Any:
        if self._block is None:
            dirty_flags = checkout.dirty_flags
            self._block = self._create_block()
            checkout.dirty_flags = dirty_flags | OPENED_BLOCK
        return self._block

    @_wrap_in_section(attach=True)
    async def _begin(self, method: str, checkout: Checkout) -> Any:
        is_open = checkout.transaction_depth or checkout.connection.has_uncommitted_work()
        self._is_outermost = not is_open
        if is_open:
            await _replay_hook(checkout)
        result = await maybe_await(getattr(self._get_block(checkout), method)())
        checkout.transactional = True
        checkout.transaction_depth += method != "start"
        if is_open or getattr(result, "savepoint_name", None):
            checkout.transaction_effects |= PINS_TRANSACTION
        else:
            checkout.driver_block = getattr(result, "_pw_raw", None)
        if checkout.connection.is_async:
            await _replay_hook(checkout)
        return result

    @_wrap_in_section(attach=False)
    async def _exit(self, exit_block: Any, outcome: tuple[Any, ...], checkout: Checkout) -> Any:
        checkout.transaction_depth -= 1
        if error := await self._check_end(checkout, commit=outcome[1] is None):
            await maybe_await(exit_block(type(error), error, None))
            raise error
        return await maybe_await(exit_block(*outcome))

    @_wrap_in_section(attach=False)
    async def _end_manually(self, commit: bool, checkout: Checkout) -> None:
        block = self._get_block(checkout)
        error = await self._check_end(checkout, commit=commit)
        await (block.commit() if commit and error is None else block.rollback())
        if error is not None:
            raise error

    async def _check_end(self, checkout: Checkout, *, commit: bool) -> Exception | None:
        """Return the error with which a commit must fail instead, if there is one."""
        error: Exception | None = None
        try:
            if commit and await checkout.would_lose_work():
                error = checkout.build_abort_error()
            elif commit and not checkout.connection.get_status():
                is_native = not checkout.context.factory.framework_managed
                error = _build_ended_error() if is_native else None
        except Exception as raised:  # a pipeline delivers a statement's error only now
            error = raised
        try:
            if self._is_outermost:
                checkout.aborted, checkout.driver_block = False, None
                await _prepare_end(checkout, commit=commit and error is None)
        except Exception as raised:
            error = error or (raised if commit else None)
        return error
