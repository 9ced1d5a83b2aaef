"""`run_transaction`: repeats a transaction that the server rolled back because of a conflict."""

import inspect
import random
from collections.abc import Callable
from typing import Any, Final

from poolwarden.config import check_count
from poolwarden.connections.coroutines import maybe_await
from poolwarden.runtime.base import PoolRuntime
from poolwarden.runtime.checkout import Transaction
from poolwarden.sql.redaction import get_error_code

# After each of these, no part of the transaction has been or can be committed.
_CONFLICT_CODES: Final = (
    "40001",  # PostgreSQL: serialization_failure
    "40P01",  # PostgreSQL: deadlock_detected
    1213,  # MySQL: ER_LOCK_DEADLOCK
    1020,  # MariaDB: ER_CHECKREAD, under innodb_snapshot_isolation
    "SQLITE_BUSY_SNAPSHOT",
)
_FIRST_DELAY: Final = 0.01  # seconds; it doubles with each retry
_MAX_DELAY: Final = 1.0
_random: Final = random.SystemRandom()  # forked workers must not share a sequence of delays


async def run_with_retries(
    runtime: PoolRuntime, transaction: Transaction, function: Callable[[Any], Any], retries: int
) -> Any:
    check_count("retries", retries, 0)
    if not callable(function):
        raise TypeError(f"function must be a callable, not {type(function).__name__}")
    delay = _FIRST_DELAY
    while True:
        proxy = await transaction._begin()
        checkout = proxy._pw_checkout
        try:
            try:
                result = await _call_function(function, proxy, checkout.connection.is_async)
            except BaseException as error:
                # An error from another connection says nothing about this transaction, and the
                # raw connection may have committed part of it.
                is_own_error = proxy._pw_checkout is checkout and checkout.had_error
                can_retry = is_own_error and checkout.unwrapped_proxy is None
                await transaction._end(error)
                raise
            can_retry = proxy._pw_checkout is checkout and checkout.unwrapped_proxy is None
            await transaction._end(None)
            return result
        except Exception as error:
            if not (retries and can_retry and get_error_code(error) in _CONFLICT_CODES):
                raise
        await runtime.sleep(_random.uniform(delay / 2, delay))
        retries, delay = retries - 1, min(delay * 2, _MAX_DELAY)


async def _call_function(function: Callable[[Any], Any], proxy: Any, is_async: bool) -> Any:
    result = function(proxy)
    if inspect.isgenerator(result) or inspect.isasyncgen(result):
        raise TypeError("function returned a generator, which would run after the commit")
    if not is_async and inspect.iscoroutine(result):
        result.close()
        raise TypeError("function returned a coroutine, which needs AsyncPool")
    return await maybe_await(result)
