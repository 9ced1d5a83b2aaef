"""No write is lost silently, and a cancelled block leaves no lock."""

import asyncio
import contextlib

import psycopg
import pytest

from poolwarden import TransactionError
from poolwarden.adapter_api.extension import maybe_await
from poolwarden.psycopg_pool import AsyncConnectionPool

pytestmark = pytest.mark.anyio
FAILING_STATEMENTS = ["SELECT 1 / 0", "SELECT pg_terminate_backend(pg_backend_pid())"]


async def run_transaction(drop_in, ending, *statements):
    pool = await drop_in.open_pool()
    async with contextlib.AsyncExitStack() as stack:
        conn = await stack.enter_async_context(drop_in.enter(pool.connection()))
        if ending in ("with", "transaction"):
            manager = conn if ending == "with" else conn.transaction()
            await stack.enter_async_context(drop_in.enter(manager))
        for statement in statements:
            with contextlib.suppress(psycopg.DataError, psycopg.OperationalError):
                await maybe_await(conn.execute(statement))
        if ending == "commit":
            await maybe_await(conn.commit())


@pytest.mark.parametrize("failing_statement", FAILING_STATEMENTS)
@pytest.mark.parametrize("ending", ["block", "with", "transaction", "commit"])
async def test_commit_raises_when_caught_error_discards_write(drop_in, ending, failing_statement):
    with pytest.raises(psycopg.Error) as caught:
        await run_transaction(drop_in, ending, "CREATE TABLE notes ()", failing_statement)
    assert isinstance(caught.value, TransactionError)
    is_lost = "terminate" in failing_statement
    assert isinstance(caught.value, psycopg.OperationalError if is_lost else psycopg.InternalError)


@pytest.mark.parametrize("failing_statement", FAILING_STATEMENTS)
@pytest.mark.parametrize("method", ["copy", "stream"])
async def test_commit_raises_when_caught_error_discards_lazy_first_write(
    drop_in, admin, method, failing_statement
):
    admin.execute("CREATE TABLE notes (id integer)")
    pool = await drop_in.open_pool()
    with pytest.raises(TransactionError):
        async with drop_in.enter(pool.connection()) as conn:
            if method == "copy":
                async with drop_in.enter(conn.cursor().copy("COPY notes FROM STDIN")) as copy:
                    await maybe_await(copy.write_row([1]))
            else:
                rows = conn.cursor().stream("INSERT INTO notes VALUES (1) RETURNING id")
                assert ([row async for row in rows] if drop_in.is_async else [*rows]) == [(1,)]
            with contextlib.suppress(psycopg.Error):
                await maybe_await(conn.execute(failing_statement))


@pytest.mark.parametrize("ending", ["block", "with", "transaction", "commit"])
async def test_commit_without_earlier_write_does_not_raise(drop_in, ending):
    await run_transaction(drop_in, ending, "SELECT 1", "SELECT 1 / 0")
    assert await drop_in.query_pool(drop_in.pools[0], "SELECT 1") == 1


@pytest.mark.parametrize("is_in_query", [False, True])
async def test_cancelled_block_has_rolled_back_when_it_exits(pg_url, admin, is_in_query):
    async with AsyncConnectionPool(pg_url, min_size=1) as pool:
        for _ in range(5):
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(None) as timeout, pool.connection() as conn:
                    await conn.execute("SELECT pg_advisory_xact_lock(1)")
                    timeout.reschedule(asyncio.get_running_loop().time() + 0.02)
                    await (
                        conn.execute("SELECT pg_sleep(60)") if is_in_query else asyncio.sleep(60)
                    )
            assert admin.execute("SELECT pg_try_advisory_xact_lock(1)").fetchone() == (True,)
