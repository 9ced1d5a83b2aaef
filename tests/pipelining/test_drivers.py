"""Each driver's own features behave the same while a reply is pending or BEGIN is deferred."""

import asyncio
import contextlib
import threading

import asyncpg
import psycopg
import psycopg2
import pytest

from harness.waiting import await_until
from poolwarden.drivers.postgresql import psycopg2_pipelining
from poolwarden.drivers.postgresql.psycopg_pipelining import PsycopgPipeliner
from tests.contract.backends import only
from tests.pipelining.test_native import INSERT, Abandon, read_and_roll_back

pytestmark = pytest.mark.anyio


async def hold_rollback_reply(pool, gate):
    await read_and_roll_back(pool)
    await pool.query("SELECT 1")
    await gate.run_in_flights(read_and_roll_back(pool), 1)
    await await_until(lambda: gate.held_reply_count == 1)


async def run_behind_pending_reply(gate, operation):
    task = asyncio.ensure_future(operation)
    await asyncio.wait([task], timeout=0.05)
    gate.release_replies(keep_holding=False)
    return await task


@only("psycopg")
async def test_stream_waits_for_pending_reply(db, pool, gate):
    await hold_rollback_reply(pool, gate)
    async with pool.acquire() as conn:
        rows = conn.raw.cursor().stream("SELECT 7")
        assert await run_behind_pending_reply(gate, db.collect(rows)) == [(7,)]


@only("psycopg")
async def test_server_side_cursor_waits_for_pending_reply(db, pool, gate):
    await hold_rollback_reply(pool, gate)
    async with pool.transaction() as conn, db.enter(conn.raw.cursor, "named") as cursor:
        await run_behind_pending_reply(gate, db.call(cursor.execute, "SELECT 7"))
        assert await db.call(cursor.fetchall) == [(7,)]


@only("psycopg", "threads")
async def test_server_side_cursor_subclass_waits_for_pending_reply(db, pool, gate):
    class CustomCursor(psycopg.ServerCursor):
        def execute(self, query):
            return super().execute(query)

    def read_rows(raw):
        raw.server_cursor_factory = CustomCursor
        with raw.cursor("named") as cursor:
            return cursor.execute("SELECT 7").fetchall()

    await hold_rollback_reply(pool, gate)
    async with pool.transaction() as conn:
        assert await run_behind_pending_reply(gate, db.call(read_rows, conn.raw)) == [(7,)]


@only("psycopg")
async def test_tpc_recover_behind_pending_reply_leaves_no_transaction(db, pool, gate):
    await hold_rollback_reply(pool, gate)
    async with pool.acquire() as conn:
        await db.call(conn.raw.set_autocommit, False)
        await run_behind_pending_reply(gate, db.call(conn.raw.tpc_recover))
        assert conn.raw.info.transaction_status.name == "IDLE"


@only("postgres", "asyncio")
async def test_statement_cancelled_behind_pending_reply_is_never_sent(db, pool, gate):
    await hold_rollback_reply(pool, gate)
    async with pool.acquire() as conn:
        task = asyncio.ensure_future(conn.execute(INSERT))
        await asyncio.sleep(0.01)
        task.cancel()
        await asyncio.sleep(0.01)
        gate.release_replies(keep_holding=False)
        with pytest.raises(asyncio.CancelledError):
            await task
    assert await pool.value("SELECT count(*) FROM items") == 0


@only("psycopg")
async def test_statement_that_libpq_refuses_keeps_the_connection(db, pool):
    values = range(65536)
    async with pool.acquire() as conn:
        with pytest.raises(Exception, match="65535"):
            async with conn.transaction():
                await conn.run(f"SELECT ARRAY[{','.join(['?'] * len(values))}]", *values)
        assert await conn.value("SELECT 7") == 7


@only("asyncpg")
async def test_begin_does_not_replace_unnamed_statement(db, pool):
    async with pool.acquire() as conn:
        statement = await conn.raw.prepare(INSERT, name="")
        with pytest.raises(asyncpg.InvalidSQLStatementNameError):  # as without pipelining
            async with conn.transaction():
                await statement.fetch()


class CallbackParameter:
    """Calls `callback` when psycopg2 interpolates it."""

    def __init__(self, callback):
        self._callback = callback

    def __conform__(self, protocol):
        return self

    def getquoted(self):
        self._callback()
        return b"1"


@only("psycopg2")
def test_statement_run_during_interpolation_is_in_the_transaction(db, pool):
    with contextlib.suppress(Abandon), pool.raw.transaction() as conn:
        parameter = CallbackParameter(lambda: conn.cursor().execute(INSERT))
        conn.cursor().execute("SELECT %s", [parameter])
        raise Abandon
    assert db.ids() == []


@only("psycopg2")
@pytest.mark.parametrize("method", ["execute", "executemany"])
def test_statement_of_second_thread_is_in_the_transaction(db, pool, monkeypatch, method):
    set_status = psycopg2_pipelining.set_connection_status

    def set_status_and_switch_threads(raw, status):
        set_status(raw, status)
        if thread.ident is None:
            thread.start()
            thread.join(0.1)

    with contextlib.suppress(Abandon), pool.raw.transaction() as conn:
        thread = threading.Thread(target=getattr(conn.cursor(), method), args=(INSERT, [()]))
        monkeypatch.setattr(
            psycopg2_pipelining, "set_connection_status", set_status_and_switch_threads
        )
        conn.cursor().execute("SELECT 1")
        thread.join()
        (cursor := conn.cursor()).execute("SELECT id FROM items")
        assert cursor.fetchall() == [(1,)]
        raise Abandon
    assert db.ids() == []


@only("psycopg2")
async def test_failed_rollback_is_noticed_by_statement_that_is_not_pipelined(db, pool, gate):
    gate.substitution = b"ROLLBACK", b"ROLLBACX"
    async with pool.acquire() as conn:
        with contextlib.suppress(Abandon):
            async with conn.transaction():
                await conn.run("SELECT 1")
                raise Abandon
        with pytest.raises(psycopg2.OperationalError, match="closed"):
            await conn.run(INSERT)
    assert (gate.substitution, db.ids()) == (None, [])


@only("postgres")
async def test_lost_connection_raises_the_same_error_as_without_pipelining(db):
    async def get_error_class(pool):
        with pytest.raises(Exception, match=r"(?i)terminat|closed") as raised:
            async with pool.transaction() as conn:
                await conn.run("SELECT pg_terminate_backend(pg_backend_pid())")
        return raised.type

    assert await get_error_class(db.pool()) is await get_error_class(db.pool(pipeline=False))


@only("psycopg")
@pytest.mark.parametrize("error_class", [TimeoutError, RuntimeError])
async def test_statement_interrupted_before_it_is_sent_is_not_cached_as_prepared(
    db, monkeypatch, error_class
):
    def raise_as_signal_handler(*args):
        raise error_class

    pool = db.pool(max_size=1)
    with monkeypatch.context() as patch, pytest.raises(error_class):
        patch.setattr(PsycopgPipeliner, "_exchange", raise_as_signal_handler)
        async with pool.transaction() as conn:
            await db.call(lambda: conn.raw.execute("SELECT 1", prepare=True))
    assert [await pool.value("SELECT 1") for _ in range(2)] == [1, 1]
