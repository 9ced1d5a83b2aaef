"""Subclasses, other threads and notifications meet a pending reply as they would no reply."""

import asyncio
import contextlib
import threading

import psycopg
import psycopg2
import psycopg2.extras
import pytest

from harness.waiting import await_until, wait_until
from poolwarden import Pool
from poolwarden.drivers.postgresql import psycopg2_pipelining
from tests.contract.backends import only
from tests.pipelining.test_drivers import hold_rollback_reply, run_behind_pending_reply
from tests.pipelining.test_native import INSERT, Abandon

pytestmark = pytest.mark.anyio


class StreamingCursor(psycopg.Cursor):
    def stream(self, query):
        yield from super().stream(query)

    def iter_rows(self, query):
        yield from self.stream(query)


class AsyncStreamingCursor(psycopg.AsyncCursor):
    def stream(self, query):
        return super().stream(query)

    async def iter_rows(self, query):
        async for row in self.stream(query):
            yield row


async def roll_back_read(db, conn, before_rollback=None):
    with contextlib.suppress(Abandon):
        # With an option this is the pool's block. psycopg's own awaits its rollback.
        async with db.enter(lambda: conn.raw.transaction(isolation="read committed")):
            await conn.run("SELECT 1")
            if before_rollback:
                before_rollback()
            raise Abandon


@only("psycopg")
@pytest.mark.parametrize("method", ["stream", "iter_rows"])
async def test_stream_of_cursor_subclass_waits_for_pending_reply(db, pool, gate, method):
    await hold_rollback_reply(pool, gate)
    async with pool.acquire() as conn:
        is_async = db.backend.runtime == "asyncio"
        conn.raw.cursor_factory = AsyncStreamingCursor if is_async else StreamingCursor
        rows = db.call(getattr(conn.raw.cursor(), method), "SELECT 7")

        async def collect_rows():
            return await db.collect(await rows)

        assert await run_behind_pending_reply(gate, collect_rows()) == [(7,)]


@only("postgres", "-asyncpg")
async def test_notification_among_pending_replies_is_delivered(db):
    async def listen(conn):
        await conn.run("LISTEN orders")

    def notify():
        db.outside.run("NOTIFY orders, 'paid'")  # the server sends it as the transaction ends

    async with db.pool(on_connect=db.hook(listen)).acquire() as conn:
        await roll_back_read(db, conn, notify)
        if "psycopg2" in db.backend.traits:
            notifications = conn.raw.notifies
        else:
            notifications = await db.collect(conn.raw.notifies(timeout=5, stop_after=1))
        assert [notification.payload for notification in notifications] == ["paid"]


def create_dict_cursor(raw):
    return raw.cursor(cursor_factory=psycopg2.extras.RealDictCursor)


PSYCOPG2_CALLS = {
    "execute": lambda raw: create_dict_cursor(raw).execute("SELECT 1"),
    "callproc": lambda raw: create_dict_cursor(raw).callproc("now"),
    "executemany": lambda raw: raw.cursor(
        cursor_factory=psycopg2.extras.NamedTupleCursor
    ).executemany("SELECT 1", [()]),
    "poll": lambda raw: raw.poll(),
    "reset": lambda raw: raw.reset(),
    "set_client_encoding": lambda raw: raw.set_client_encoding("LATIN1"),
    "set_session": lambda raw: raw.set_session(readonly=True),
    "tpc_recover": lambda raw: raw.tpc_recover(),
}


@only("psycopg2")
@pytest.mark.parametrize("name", PSYCOPG2_CALLS)
async def test_psycopg2_call_does_not_discard_a_failed_rollback(db, pool, gate, name):
    gate.substitution = b"ROLLBACK", b"ROLLBACX"
    async with pool.acquire() as conn:
        await roll_back_read(db, conn)
        with pytest.raises(psycopg2.OperationalError, match=r"^the connection was closed"):
            PSYCOPG2_CALLS[name](conn.raw)


@only("psycopg2")
async def test_threads_behind_one_pending_reply_get_their_own_results(db, pool, gate):
    def read_value(cursor, value):
        cursor.execute("SELECT %s", [value])
        results[value] = cursor.fetchone()[0]

    results = {}
    async with pool.acquire() as conn:
        await roll_back_read(db, conn, lambda: setattr(gate, "is_holding", True))
        for value in range(4):
            arguments = conn.raw.cursor(), value
            threading.Thread(target=read_value, args=arguments, daemon=True).start()
        await await_until(lambda: conn.raw._pw_checkout.active_call_count == 4)
        await asyncio.sleep(0.01)
        gate.release_replies(keep_holding=False)
        await await_until(lambda: len(results) == 4)
    assert results == {value: value for value in range(4)}


@only("psycopg2")
def test_statement_of_second_thread_during_rollback_is_not_autocommitted(db, pool, monkeypatch):
    set_status = psycopg2_pipelining.set_connection_status

    def switch_threads_and_set_status(raw, status):
        monkeypatch.undo()
        thread.start()
        thread.join(0.1)
        set_status(raw, status)

    with pool.raw.acquire() as conn:
        conn.autocommit = False
        thread = threading.Thread(target=conn.cursor().execute, args=(INSERT,))
        conn.cursor().execute("SELECT 1")
        monkeypatch.setattr(
            psycopg2_pipelining, "set_connection_status", switch_threads_and_set_status
        )
        conn.rollback()
        thread.join()
        conn.rollback()
    assert db.ids() == []


def test_close_does_not_free_a_connection_whose_checkout_reads_a_reply(pg_url):
    def poll_during_close(timeout):
        closer.start()
        closer.join(0.1)
        closed_flags.append(entry.connection.raw.closed)
        return False

    pool, closed_flags = Pool(pg_url, max_size=1), []
    closer = threading.Thread(target=pool.close, args=(0,))
    with contextlib.suppress(Abandon), pool.transaction() as conn:
        conn.execute("SELECT 1")
        raise Abandon
    [entry] = pool._runtime.state_machine.slots
    pipeliner = entry.connection._pipeliner
    pipeliner._poll = lambda timeout: closer.ident is None and poll_during_close(timeout)
    pool.acquire().close()
    closer.join()
    assert closed_flags == [False]
    wait_until(lambda: entry.connection.raw.closed)
