import psycopg
import pytest

from poolwarden import TransactionError
from tests.contract.backends import only

LONG_STREAM = "SELECT generate_series(1, 10000000)"


@only("psycopg", "asyncio")
@pytest.mark.parametrize("way", ["pool", "connection", "commit()", "SQL"])
async def test_transaction_aborted_by_leaving_a_stream_does_not_report_success(db, pool, way):
    async def work(conn):
        await conn.execute("INSERT INTO items (id) VALUES (1)")
        async for _ in conn.cursor().stream(LONG_STREAM):
            break

    with pytest.raises(TransactionError):
        async with pool.raw.transaction() if way == "pool" else pool.raw.acquire() as conn:
            if way == "pool":
                await work(conn)
            elif way == "connection":
                async with conn.transaction():
                    await work(conn)
            else:
                await conn.execute("BEGIN")
                await work(conn)
                await (conn.execute("COMMIT") if way == "SQL" else conn.commit())
    await pool.execute("INSERT INTO items (id) VALUES (2)")
    assert db.ids() == [2]


@only("psycopg", "threads")
def test_commit_does_not_wait_for_a_half_read_stream(db, pool):
    with pytest.raises(TransactionError, match="stream"), pool.raw.transaction() as conn:
        rows = conn.cursor().stream(LONG_STREAM)
        next(rows)
    assert pool.raw.query_one("SELECT 1") == (1,)


@only("psycopg", "threads")
def test_connection_whose_lock_an_exception_left_held_is_replaced(pool):
    class Interrupted(psycopg.Cursor):
        def execute(self, query):
            self.connection.lock.acquire()  # a signal handler may raise just inside `with lock`
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError), pool.raw.acquire() as conn:
        conn._pw_raw.cursor_factory = Interrupted
        conn.cursor().execute("SELECT 1")
    assert pool.raw.query_one("SELECT 1") == (1,)
    assert pool.closed == 1
