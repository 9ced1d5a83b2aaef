"""Everything asyncpg offers works through the proxy, and is guarded."""

import asyncio
import io

import asyncpg
import pytest

from poolwarden import AsyncPool, ConnectionReleased, TransactionError
from tests.contract.backends import only

pytestmark = only("asyncpg")

TENANT = "SELECT coalesce(current_setting('app.tenant', true), '')"
SET_TENANT = "SELECT set_config('app.tenant', 'acme', false)"


async def test_rows_are_records_and_every_fetch_works(pool):
    assert isinstance(await pool.raw.query_one("SELECT 1 AS n"), asyncpg.Record)
    async with pool.raw.acquire() as conn:
        assert await conn.execute("INSERT INTO items (id) VALUES ($1)", 1) == "INSERT 0 1"
        await conn.executemany("INSERT INTO items (id) VALUES ($1)", [(2,), (3,)])
        assert await conn.fetchval("SELECT count(*), max(id) + 1 FROM items", column=1) == 4
        assert (await conn.fetchrow("SELECT min(id) AS low FROM items"))["low"] == 1
        assert await conn.fetchmany("SELECT $1::integer", [(1,), (2,)]) == [(1,), (2,)]


async def test_callable_source_works(db):
    async with AsyncPool(lambda: asyncpg.connect(db.url)) as pool:
        assert await pool.query_one("SELECT $1::integer", [1]) == (1,)


async def test_server_side_cursors_work(pool):
    async with pool.raw.transaction() as conn:
        rows = conn.cursor("SELECT generate_series(1, 120)", prefetch=50)
        assert len([row async for row in rows]) == 120
        cursor = await conn.cursor("SELECT generate_series(1, 9)")
        await cursor.forward(3)
        assert await cursor.fetch(2) == [(4,), (5,)]
    with pytest.raises(ConnectionReleased):
        await cursor.fetchrow()


async def test_prepared_statement_works_and_ends_with_the_checkout(pool):
    async with pool.raw.acquire() as conn:
        statement = await conn.prepare("SELECT $1::integer + 1")
        assert await statement.fetchval(1) == 2
    with pytest.raises(ConnectionReleased):
        await statement.fetchval(1)


async def test_transaction_made_during_a_checkout_cannot_start_after_it(pool):
    async with pool.raw.acquire() as conn:
        transaction = conn.transaction()
    with pytest.raises(ConnectionReleased):
        await transaction.start()


async def test_unfinished_driver_transaction_does_not_nest_the_next_borrowers(db, pool):
    with pytest.raises(TransactionError):
        async with pool.raw.acquire() as conn:
            await conn.transaction().start()
    async with pool.raw.acquire() as conn, conn.transaction():
        await conn.execute("INSERT INTO items (id) VALUES (1)")
    assert db.ids() == [1]


async def test_copy_works_both_ways(pool):
    output = io.BytesIO()
    async with pool.raw.acquire() as conn:
        await conn.copy_records_to_table("items", records=[(1, "a"), (2, "b")])
        await conn.copy_from_table("items", output=output, format="csv")
    assert output.getvalue() == b"1,a\n2,b\n"


@pytest.mark.parametrize(
    "send",
    [
        lambda conn: conn.fetchval(query=SET_TENANT),
        lambda conn: conn.executemany(SET_TENANT, [()]),
        lambda conn: conn.copy_from_query(SET_TENANT, output=io.BytesIO()),
    ],
    ids=["keyword", "executemany", "copy"],
)
async def test_change_by_any_driver_method_is_undone(pool, send):
    async with pool.raw.acquire() as conn:
        await send(conn)
    assert await pool.value(TENANT) == ""


async def test_change_by_a_prepared_statement_is_undone(pool):
    async with pool.raw.acquire() as conn:
        await (await conn.prepare(SET_TENANT)).fetch()
    assert await pool.value(TENANT) == ""


def register_upper_case_json(conn):
    return conn.set_type_codec("json", schema="pg_catalog", encoder=str, decoder=str.upper)


async def test_codec_works_and_ends_with_the_checkout(pool):
    async with pool.raw.acquire() as conn:
        await register_upper_case_json(conn)
        assert await conn.fetchval("SELECT 'true'::json") == "TRUE"
    assert await pool.value("SELECT 'true'::json") == "true"


async def test_codec_from_on_connect_survives_a_reset(db):
    pool = db.pool(max_size=1, on_connect=register_upper_case_json)
    async with pool.raw.acquire() as conn:
        await conn.execute("SET work_mem = '77MB'")
    assert await pool.value("SELECT 'true'::json") == "TRUE"


async def test_listener_receives_its_channel_until_the_checkout_ends(db, pool):
    first, second = asyncio.Queue(), asyncio.Queue()
    for heard, payload in [(first, "one"), (second, "two")]:
        async with pool.raw.acquire() as conn:
            await conn.add_listener(
                "news", lambda *notice, heard=heard: heard.put_nowait(notice[3])
            )
            db.outside.run(f"NOTIFY news, '{payload}'")
            assert await asyncio.wait_for(heard.get(), 5) == payload
    assert first.empty()
    assert await pool.query("SELECT pg_listening_channels()") == []


async def test_query_logger_sees_only_its_own_borrower(pool):
    seen = []
    async with pool.raw.acquire() as conn:
        conn.add_query_logger(lambda record: seen.append(record.query))
        await conn.fetch("SELECT 'mine'")
    await pool.query("SELECT 'theirs'")
    await asyncio.sleep(0)
    assert "SELECT 'mine'" in seen
    assert "SELECT 'theirs'" not in seen


async def test_drivers_own_timeout_leaves_the_pool_usable(pool):
    with pytest.raises(TimeoutError):
        async with pool.raw.acquire() as conn:
            await conn.execute("SELECT pg_sleep(30)", timeout=0.05)
    await pool.use_all()


async def test_call_made_during_a_checkout_cannot_be_awaited_after_it(db, pool):
    async with pool.raw.acquire() as conn:
        late = conn.execute("INSERT INTO items (id) VALUES (1)")
    with pytest.raises(ConnectionReleased):
        await late
    assert db.ids() == []
