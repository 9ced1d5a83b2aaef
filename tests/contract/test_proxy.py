import itertools

import pytest

from harness.waiting import await_until
from poolwarden import ConnectionReleased
from tests.contract.backends import only
from tests.contract.facade import Conn


async def test_proxy_is_instance_of_driver_connection(db, pool):
    async with pool.acquire() as conn:
        assert isinstance(conn.raw, db.backend.connection_type)
    async with pool.transaction() as conn:
        assert isinstance(conn.raw, db.backend.connection_type)


async def test_unwrap_returns_the_raw_connection_and_forces_a_reset(db, pool):
    async with pool.acquire() as conn:
        real = conn.raw.unwrap()
        assert real is not conn.raw
        assert issubclass(type(real), db.backend.connection_type)
        await Conn(real, db.backend).run("CREATE TEMPORARY TABLE unseen (n integer)")
    with pytest.raises(Exception, match="unseen"):
        await pool.query("SELECT * FROM unseen")
    with pytest.raises(ConnectionReleased):
        conn.raw.unwrap()


async def test_raw_connection_closed_by_its_borrower_is_replaced(db, pool):
    async with pool.acquire() as conn:
        await db.call(conn.raw.unwrap().close)
    await pool.use_all()


async def test_released_proxy_still_has_a_repr(pool):
    async with pool.acquire() as conn:
        pass
    assert "released" in repr(conn.raw).lower()


@only("cursors")
async def test_only_the_outermost_with_releases(db, pool):
    async with pool.acquire() as conn:
        async with db.enter(lambda: conn.raw):
            await conn.run("INSERT INTO items (id) VALUES (1)")
        assert pool.now.in_use == 1
        assert await conn.value("SELECT count(*) FROM items") == 1
    await await_until(lambda: pool.now.in_use == 0)


@only("cursors")
async def test_cursors_fetch_iterate_and_describe(db, pool):
    async with pool.acquire() as conn:
        cursor = await db.call(conn.raw.cursor)
        insert = db.backend.translate_placeholders("INSERT INTO items (id) VALUES (?)")
        await db.call(cursor.executemany, insert, [(n,) for n in range(5)])
        assert cursor.rowcount == 5
        await db.call(cursor.execute, "SELECT id FROM items ORDER BY id")
        assert cursor.description[0][0] == "id"
        assert tuple(await db.call(cursor.fetchone)) == (0,)
        cursor.arraysize = 2
        assert list(map(tuple, await db.call(cursor.fetchmany))) == [(1,), (2,)]
        assert list(map(tuple, await db.collect(cursor))) == [(3,), (4,)]


@only("cursors")
async def test_two_cursors_of_one_checkout_keep_their_own_rows(db, pool):
    async with pool.acquire() as conn:
        first = await conn.execute("SELECT 1")
        second = await conn.execute("SELECT 2")
        assert [(await db.call(cursor.fetchone))[0] for cursor in (first, second)] == [1, 2]


@only("cursors")
@pytest.mark.filterwarnings("ignore:DB-API extension")
async def test_cursors_connection_is_guarded_too(db, pool):
    async with pool.acquire() as conn:
        back = (await db.call(conn.raw.cursor)).connection
    with pytest.raises(ConnectionReleased):
        await Conn(back, db.backend).run("SELECT 1")


@only("threads", "cursors")
@pytest.mark.filterwarnings("ignore:pandas only supports SQLAlchemy")
def test_pandas_reads_through_the_proxy(db, pool):
    import pandas

    db.outside.run("INSERT INTO items VALUES (1, 'a'), (2, 'b')")
    with pool.raw.acquire() as conn:
        frame = pandas.read_sql_query("SELECT * FROM items ORDER BY id", conn)
    assert frame.to_dict("list") == {"id": [1, 2], "name": ["a", "b"]}


async def take(db, rows, count):
    """Leave a loop over `rows` early."""
    if db.backend.runtime == "threads":
        return await db.collect(itertools.islice(rows, count))
    rows = aiter(rows)
    return [await anext(rows) for _ in range(count)]


@only("cursors", "-aiosqlite")  # which reads ahead by itself
async def test_loop_that_ends_early_leaves_the_other_rows_to_be_fetched(db, pool):
    async with pool.acquire() as conn:
        cursor = await conn.execute("SELECT 1 UNION SELECT 2 UNION SELECT 3 ORDER BY 1")
        assert [n for (n,) in await take(db, cursor, 2)] == [1, 2]
        assert [n for (n,) in await db.call(cursor.fetchall)] == [3]


@only("postgres", "-psycopg2")
async def test_loop_over_pages_gets_every_row_but_fetches_none_after_the_release(db, pool):
    async def paged(conn):
        sql = "SELECT generate_series(1, 10)"
        if "cursors" not in db.backend.traits:
            return conn.raw.cursor(sql, prefetch=3)
        cursor = conn.raw.cursor(f"pages_{next(names)}")
        cursor.itersize = 3
        return await db.call(cursor.execute, sql)

    names = itertools.count()
    async with pool.transaction() as conn:
        assert [n for (n,) in await db.collect(await paged(conn))] == list(range(1, 11))
        rows = (iter if db.backend.runtime == "threads" else aiter)(await paged(conn))
        assert [n for (n,) in await take(db, rows, 4)] == [1, 2, 3, 4]
    with pytest.raises(ConnectionReleased):
        await db.collect(rows)
