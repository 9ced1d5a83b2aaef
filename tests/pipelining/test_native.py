"""Round trips are merged, and no fault in a merged one changes what a transaction means."""

import asyncio
import contextlib

import pytest

from harness.waiting import await_until
from poolwarden import TransactionError
from tests.contract.backends import only

pytestmark = pytest.mark.anyio

INSERT = "INSERT INTO items (id) VALUES (1)"


class Abandon(Exception):
    pass


async def read_and_roll_back(pool, sql="SELECT 41 + 1"):
    with contextlib.suppress(Abandon):
        async with pool.transaction() as conn:
            value = await conn.value(sql)
            raise Abandon
    return value


async def write(pool, sql=INSERT):
    async with pool.transaction() as conn:
        await conn.run(sql)


@only("postgres")
async def test_read_that_rolls_back_takes_one_round_trip(backend, pool, gate):
    await read_and_roll_back(pool)
    await pool.query("SELECT 1")
    assert await gate.run_in_flights(read_and_roll_back(pool), 1) == 42
    # The reply to that ROLLBACK is still held. Only psycopg2 must wait for it.
    reply_counts = (1, 1) if "psycopg2" in backend.traits else (2,)
    assert await gate.run_in_flights(read_and_roll_back(pool), *reply_counts) == 42


@only("postgres")
async def test_one_statement_write_takes_two_round_trips(db, pool, gate):
    sql = "INSERT INTO items (id) SELECT count(*) FROM items"
    await write(pool, sql)
    await pool.query("SELECT 1")
    resets = pool.now.counters.resets
    await gate.run_in_flights(write(pool, sql), 1, 1)
    reply_counts = (1, 1, 1) if "psycopg2" in db.backend.traits else (2, 1)
    await gate.run_in_flights(write(pool, sql), *reply_counts)
    assert (db.ids(), pool.now.counters.resets) == ([0, 1, 2], resets + 2)


@only("postgres")
async def test_change_of_statement_timeout_travels_with_the_transaction(backend, pool, gate):
    async def read_timeout():
        async with pool.transaction(statement_timeout=77) as conn:
            return await conn.value("SELECT current_setting('statement_timeout')")

    await read_and_roll_back(pool, "SELECT current_setting('statement_timeout')")
    await pool.query("SELECT 1")
    reply_counts = (1, 1, 1) if "psycopg2" in backend.traits else (2, 1)
    assert await gate.run_in_flights(read_timeout(), *reply_counts) == "77s"
    gate.release_replies(keep_holding=False)
    assert await pool.value("SHOW statement_timeout") != "77s"


@only("postgres")
async def test_driver_block_is_pipelined_too(db, pool, gate):
    async def write_in_block():
        async with pool.acquire() as conn, conn.transaction():
            await conn.run("INSERT INTO items (id) SELECT count(*) FROM items")

    await write_in_block()
    await pool.query("SELECT 1")
    await gate.run_in_flights(write_in_block(), 1, 1)
    assert db.ids() == [0, 1]


@only("postgres")
async def test_pipeline_false_awaits_every_reply(db, gate):
    pool = db.pool(gate.route(db.url), max_size=1, pipeline=False)
    await read_and_roll_back(pool)
    assert await gate.run_in_flights(read_and_roll_back(pool), 1, 1, 1) == 42
    gate.release_replies(keep_holding=False)


@only("postgres")
@pytest.mark.parametrize(
    "sql", [INSERT, "SELECT * FROM items FOR UPDATE", "SELECT pg_advisory_xact_lock(1)::text"]
)
async def test_rollback_that_frees_a_lock_is_awaited(db, pool, gate, sql):
    async def lock_and_roll_back(conn):
        # With an option this is the pool's block. psycopg's own always awaits its rollback.
        async with db.enter(lambda: conn.raw.transaction(read_only=False)):
            await conn.run(sql)
            gate.is_holding = True
            raise Abandon

    async with pool.acquire() as conn:  # the reset at its release would wait in any case
        task = asyncio.ensure_future(lock_and_roll_back(conn))
        await await_until(lambda: gate.held_reply_count)
        await asyncio.sleep(0.03)
        assert not task.done()
        gate.release_replies(keep_holding=False)
        with pytest.raises(Abandon):
            await task


@only("postgres")
async def test_autocommitted_write_is_not_sent_before_the_reset_is_confirmed(db, pool, gate):
    await write(pool, "DELETE FROM items")
    await pool.query("SELECT 1")
    await gate.run_in_flights(write(pool, "DELETE FROM items"), 1, 1)
    task = asyncio.ensure_future(pool.execute("INSERT INTO items (id) VALUES (777)"))
    await await_until(lambda: gate.held_reply_count)
    await asyncio.sleep(0.03)
    assert b"(777)" not in gate.requests
    gate.release_replies(keep_holding=False)
    await task
    assert db.ids() == [777]


@only("postgres")
@pytest.mark.parametrize("sql", [INSERT, f"SELECT 1; {INSERT}"])
async def test_statement_does_not_run_if_begin_fails(db, pool, gate, sql):
    gate.substitution = b"BEGIN", b"BEGIX"
    with pytest.raises(Exception, match=r"(?i)BEGIX|closed|rolled back"):
        async with pool.transaction() as conn:
            for _ in range(2):  # nor does a later one, after the error was caught
                with contextlib.suppress(Exception):
                    await conn.execute(sql)
                    assert not db.ids()
            raise TransactionError("rolled back")
    assert gate.substitution is None
    assert db.ids() == []
    await pool.use_all()


@only("postgres")
@pytest.mark.parametrize("is_overlapped", [True, False])
async def test_failed_rollback_discards_the_connection(db, pool, gate, is_overlapped):
    await read_and_roll_back(pool)
    await pool.query("SELECT 1")
    gate.substitution = b"ROLLBACK", b"ROLLBACX"
    await gate.run_in_flights(read_and_roll_back(pool), 1)
    await await_until(lambda: gate.held_reply_count == 1)
    if is_overlapped and "psycopg2" not in db.backend.traits:
        task = asyncio.ensure_future(write(pool))
        await await_until(lambda: gate.held_reply_count == 2 or b"INSERT" in gate.requests)
        gate.release_replies(keep_holding=False)
        with pytest.raises(Exception, match="closed"):
            await task
        assert db.ids() == []
    else:
        gate.release_replies(keep_holding=False)
        await asyncio.sleep(0.05)
    await pool.execute("INSERT INTO items (id) VALUES (2)")
    assert (db.ids(), pool.closed) == ([2], 1)


@only("postgres")
async def test_connection_cut_at_each_byte_of_the_replies_loses_nothing_in_silence(db, pool, gate):
    acknowledged, failure_count = [], 0
    for limit in range(1, 150, 6):
        await pool.query("SELECT 1")
        gate.reply_byte_limit = limit
        try:
            assert await read_and_roll_back(pool, f"SELECT {limit}") == limit
            async with pool.transaction() as conn:
                await conn.run("INSERT INTO items (id) VALUES (?)", limit)
                await conn.run("INSERT INTO items (id) VALUES (?)", -limit)
            acknowledged.append(limit)
        except AssertionError:
            raise
        except Exception:
            failure_count += 1
        gate.reply_byte_limit = None
        with contextlib.suppress(Exception):  # the cut may have come after the last reply
            await pool.query("SELECT 1")
    ids = db.ids()
    assert failure_count > 10
    assert set(acknowledged) <= set(ids)
    assert sorted(-id for id in ids) == ids


@only("postgres")
async def test_replies_that_arrive_in_fragments_reach_their_own_callers(db, pool, gate):
    gate.is_fragmenting = True
    for number in range(2):
        assert await read_and_roll_back(pool, f"SELECT {number}") == number
        await write(pool, f"INSERT INTO items (id) VALUES ({number})")
        assert await pool.value("SELECT count(*) FROM items") == number + 1
    assert pool.closed == 0


@only("postgres", "asyncio")
@pytest.mark.parametrize("reply_count", [0, 1, 2])
@pytest.mark.parametrize("is_autocommit", [True, False])
async def test_cancelled_caller_leaves_no_reply_for_the_next(
    db, pool, gate, reply_count, is_autocommit
):
    await read_and_roll_back(pool)
    await pool.query("SELECT 1")
    await gate.run_in_flights(read_and_roll_back(pool), 1)
    task = asyncio.ensure_future(pool.query("SELECT 5") if is_autocommit else write(pool))
    for _ in range(10 * reply_count + 1):
        await asyncio.sleep(0.001 * reply_count)
    task.cancel()
    await asyncio.sleep(0.01)
    gate.release_replies(keep_holding=False)
    with pytest.raises(asyncio.CancelledError):
        await task
    assert await read_and_roll_back(pool, "SELECT 7") == 7
    assert await pool.value("SELECT count(*) FROM items") == 0


@only("postgres")
@pytest.mark.parametrize(
    "sql", ["SELEC 1", "SELECT missing FROM items", "SELECT 1 / 0", r"SELECT E'\xff'"]
)
async def test_first_statement_fails_as_it_does_without_pipelining(db, sql):
    async def describe_failure(pool):
        with pytest.raises(TransactionError):
            async with pool.transaction() as conn:
                with pytest.raises(Exception, match=r"syntax|exist|zero|encoding") as first:
                    await conn.run(sql)
                with pytest.raises(Exception, match="aborted") as second:
                    await conn.run(INSERT)
        return type(first.value), str(first.value), type(second.value), db.ids()

    expected = await describe_failure(db.pool(pipeline=False))
    assert await describe_failure(db.pool()) == expected


@only("postgres")
async def test_statements_of_a_block_share_one_transaction(pool):
    await read_and_roll_back(pool)
    async with pool.transaction(isolation="repeatable read", read_only=True) as conn:
        first = await conn.value("SELECT now()::text")
        assert await conn.value("SHOW transaction_isolation") == "repeatable read"
        assert await conn.value("SHOW transaction_read_only") == "on"
        assert await conn.value("SELECT now()::text") == first


@only("psycopg")
async def test_libpq_state_is_what_the_holder_expects(db, pool):
    await read_and_roll_back(pool)
    async with pool.acquire() as conn:
        assert conn.raw.info.transaction_status.name == "IDLE"
    await read_and_roll_back(pool)
    with contextlib.suppress(Abandon):
        async with pool.transaction() as conn:
            conn.raw.pgconn.exec_(INSERT.encode())
            raise Abandon
    assert db.ids() == []


@only("postgres")
async def test_long_run_of_requests_to_a_local_server_keeps_one_connection(db, monkeypatch):
    monkeypatch.setattr("poolwarden.core.state_machine._BUSY_GAP", 60)
    monkeypatch.setattr("poolwarden.core.state_machine._LOCAL_SQL_TIME", 60)
    pool = db.pool()
    for _ in range(110):
        await read_and_roll_back(pool)
    assert pool.now.total == 1


@only("postgres")
async def test_long_run_of_requests_opens_one_more_connection(db, relay, monkeypatch):
    monkeypatch.setattr("poolwarden.core.state_machine._BUSY_GAP", 60)
    relay.latency = 0.001
    pool = db.pool(relay.route(db.url))
    for _ in range(50):
        assert pool.now.total <= 1
        await read_and_roll_back(pool)
    await await_until(lambda: pool.now.idle == 2)
    for _ in range(60):
        await read_and_roll_back(pool)
    assert pool.now.total == 2


@only("postgres")
@pytest.mark.parametrize("size", [1, 2])
async def test_unawaited_reset_undoes_a_new_trigger(db, size):
    pool = db.pool(min_size=size, max_size=size)
    await pool.open()
    for _ in range(4):
        await write(pool, "DELETE FROM items")
    db.outside.run(
        "CREATE FUNCTION mark() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN "
        "PERFORM set_config('work_mem', '77MB', false), pg_advisory_lock(5); RETURN NULL; END$$; "
        "CREATE TRIGGER mark AFTER DELETE ON items EXECUTE FUNCTION mark()"
    )
    for _ in range(4):
        await write(pool, "DELETE FROM items")
        assert await read_and_roll_back(pool, "SHOW work_mem") != "77MB"
        assert await read_and_roll_back(pool, "SHOW statement_timeout") == "30s"
    assert pool.closed == 0


@only("postgres")
async def test_reset_works_without_plpgsql(db):
    db.outside.run("DROP EXTENSION plpgsql")
    pool = db.pool(max_size=1)
    for _ in range(3):
        await write(pool, "DELETE FROM items")
    assert (pool.closed, pool.now.counters.resets) == (0, 3)


@only("asyncpg")
async def test_interrupt_while_begin_is_deferred_does_not_disable_later_transactions(
    db, pool, monkeypatch
):
    def interrupt(*args, **kwargs):
        monkeypatch.undo()
        raise TimeoutError

    target = "poolwarden.drivers.postgresql.asyncpg_pipelining.AsyncpgPipeliner._install_filter"
    monkeypatch.setattr(target, interrupt)
    with pytest.raises(TimeoutError):
        await write(pool)
    await read_and_roll_back(pool, f"{INSERT} RETURNING id")
    assert db.ids() == []
