"""Everything psycopg offers works through the proxy, and is guarded."""

import psycopg
import pytest
from psycopg import sql
from psycopg.rows import dict_row
from psycopg.types.string import TextLoader

from poolwarden import ConnectionReleased
from tests.contract.backends import only

pytestmark = only("psycopg")

TENANT = "SELECT coalesce(current_setting('app.tenant', true), '')"
SET_TENANT = "SELECT set_config('app.tenant', 'acme', false)"


async def test_server_side_cursor_fetches_in_batches(db, pool):
    async with pool.transaction() as conn, db.enter(conn.raw.cursor, "big") as cursor:
        await db.call(cursor.execute, "SELECT generate_series(1, 500)")
        assert await conn.run("SELECT name FROM pg_cursors WHERE name <> ''") == [("big",)]
        assert await db.call(cursor.fetchmany, 2) == [(1,), (2,)]
        await db.call(cursor.scroll, 8)
        assert len(await db.collect(cursor)) == 490


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_held_server_side_cursor_ends_with_the_checkout(db, pool):
    async with pool.acquire() as conn:
        cursor = conn.raw.cursor("kept", withhold=True)
        await db.call(cursor.execute, "SELECT 1")
    assert await pool.query("SELECT name FROM pg_cursors WHERE is_holdable") == []
    with pytest.raises(ConnectionReleased):
        await db.call(cursor.fetchone)


async def test_copy_works_both_ways(db, pool):
    async with pool.acquire() as conn:
        cursor = conn.raw.cursor()
        async with db.enter(cursor.copy, "COPY items FROM STDIN") as copy:
            await db.call(copy.write_row, (1, "a"))
            await db.call(copy.write_row, (2, "b"))
        async with db.enter(cursor.copy, "COPY items TO STDOUT") as copy:
            assert await db.collect(copy.rows()) == [("1", "a"), ("2", "b")]
    assert db.ids() == [1, 2]


async def test_copy_that_fails_leaves_the_pool_usable(db, pool):
    with pytest.raises(ZeroDivisionError):
        async with pool.acquire() as conn:
            cursor = conn.raw.cursor()
            async with db.enter(cursor.copy, "COPY items FROM STDIN") as copy:
                await db.call(copy.write_row, (1, "a"))
                raise ZeroDivisionError
    assert await pool.query("SELECT * FROM items") == []


async def test_pipeline_works(db, pool):
    async with pool.acquire() as conn, db.enter(conn.raw.pipeline) as pipeline:
        for n in range(3):
            await db.call(conn.raw.execute, "INSERT INTO items (id) VALUES (%s)", [n])
        await db.call(pipeline.sync)
        assert db.ids() == [0, 1, 2]
    assert await pool.value("SELECT count(*) FROM items") == 3


async def test_stream_works_and_a_half_read_one_does_not_reach_the_next_borrower(db, pool):
    step = next if db.backend.runtime == "threads" else anext
    async with pool.acquire() as conn:
        cursor = conn.raw.cursor()
        assert await db.collect(cursor.stream("SELECT generate_series(1, 2)")) == [(1,), (2,)]
        rows = cursor.stream("SELECT generate_series(1, 100000)")
        assert await db.call(step, rows) == (1,)
    assert await pool.value("SELECT 'mine'") == "mine"
    with pytest.raises(ConnectionReleased):
        await db.call(step, rows)


@pytest.mark.parametrize("kind", ["transaction", "pipeline", "copy"])
async def test_block_made_during_a_checkout_cannot_be_entered_after_it(db, pool, kind):
    async with pool.acquire() as conn:
        if kind == "copy":
            block = conn.raw.cursor().copy("COPY items FROM STDIN")
        else:
            block = getattr(conn.raw, kind)()
    with pytest.raises(ConnectionReleased):
        async with db.enter(lambda: block):
            pass


async def test_psycopgs_rollback_exception_leaves_a_savepoint(db, pool):
    async with pool.transaction() as conn:
        await conn.run("INSERT INTO items (id) VALUES (1)")
        async with conn.transaction() as savepoint:
            await conn.run("INSERT INTO items (id) VALUES (2)")
            raise psycopg.Rollback(savepoint)
    assert db.ids() == [1]


@pytest.mark.parametrize(
    "statement",
    [SET_TENANT.encode(), sql.SQL("SET {} = 'acme'").format(sql.Identifier("app.tenant"))],
    ids=["bytes", "composed"],
)
async def test_change_in_any_form_of_statement_is_undone(db, pool, statement):
    async with pool.acquire() as conn:
        await db.call(conn.raw.execute, query=statement)
    assert await pool.value(TENANT) == ""


async def test_template_strings_and_named_parameters_work(db, pool):
    word = "it's"
    assert await db.call(pool.raw.query_one, t"SELECT {word}::text") == (word,)
    assert await db.call(pool.raw.query_one, "SELECT %(word)s::text", {"word": word}) == (word,)


@pytest.mark.parametrize("way", ["executemany", "stream", "copy", "pgconn"])
async def test_change_by_any_driver_method_is_undone(db, pool, way):
    async with pool.acquire() as conn:
        cursor = conn.raw.cursor()
        if way == "executemany":
            await db.call(cursor.executemany, SET_TENANT, [()])
        elif way == "stream":
            await db.collect(cursor.stream(SET_TENANT))
        elif way == "copy":
            async with db.enter(cursor.copy, f"COPY ({SET_TENANT}) TO STDOUT") as copy:
                await db.collect(copy)
        else:
            conn.raw.pgconn.exec_(SET_TENANT.encode())
    assert await pool.value(TENANT) == ""


async def test_row_factories_work_and_end_with_the_checkout(db, pool):
    async with pool.acquire() as conn:
        cursor = await db.call(conn.raw.cursor(row_factory=dict_row).execute, "SELECT 1 AS n")
        assert await db.call(cursor.fetchone) == {"n": 1}
        conn.raw.row_factory = dict_row
        cursor = await db.call(conn.raw.execute, "SELECT 2 AS n")
        assert await db.call(cursor.fetchone) == {"n": 2}
    assert await db.call(pool.raw.query_one, "SELECT 3 AS n") == (3,)
    async with pool.acquire() as conn:
        assert await conn.value("SELECT 4 AS n") == 4


async def test_cursors_own_settings_end_with_the_checkout(db, pool):
    async with pool.acquire() as conn:
        cursor = await db.call(conn.raw.execute, "SELECT 1 AS n")
        cursor.row_factory = dict_row
        cursor.adapters.register_loader("int4", TextLoader)
    async with pool.acquire() as conn:
        cursor = await db.call(conn.raw.execute, "SELECT 2 AS n")
        assert await db.call(cursor.fetchone) == (2,)
    assert await db.call(pool.raw.query_one, "SELECT 3 AS n") == (3,)


async def test_driver_attributes_end_with_the_checkout(db, pool):
    def attributes(conn):
        names = ["autocommit", "read_only", "isolation_level", "prepare_threshold"]
        return [getattr(conn.raw, name) for name in names]

    async with pool.acquire() as conn:
        before = attributes(conn)
        await db.call(conn.raw.set_autocommit, False)
        await db.call(conn.raw.set_read_only, True)
        await db.call(conn.raw.set_isolation_level, psycopg.IsolationLevel.SERIALIZABLE)
        conn.raw.prepare_threshold = None
    async with pool.acquire() as conn:
        assert attributes(conn) == before


async def test_adapters_work_and_end_with_the_checkout(pool):
    async with pool.acquire() as conn:
        conn.raw.adapters.register_loader("int4", TextLoader)
        assert await conn.value("SELECT 1") == "1"
    assert await pool.value("SELECT 1") == 1
    async with pool.acquire() as conn:
        assert await conn.value("SELECT 1") == 1


async def test_on_connect_driver_state_survives_a_reset(db):
    def set_up(conn):
        conn.row_factory = dict_row
        conn.adapters.register_loader("int4", TextLoader)

    pool = db.pool(max_size=1, on_connect=set_up)
    for _ in range(2):
        assert await db.call(pool.raw.query_one, "SELECT 1 AS n") == {"n": "1"}
        async with pool.acquire() as conn:
            conn.raw.row_factory = psycopg.rows.tuple_row
            await conn.run("SET work_mem = '77MB'")


async def test_notice_handler_receives_only_its_own_borrower(pool):
    heard = []
    async with pool.acquire() as conn:
        conn.raw.add_notice_handler(lambda notice: heard.append(notice.message_primary))
        await conn.run("DO $$ BEGIN RAISE NOTICE 'mine'; END $$")
    await pool.execute("DO $$ BEGIN RAISE NOTICE 'theirs'; END $$")
    assert heard == ["mine"]


async def test_notifications_reach_the_listener_and_not_the_next_borrower(db, pool):
    async with pool.acquire() as conn:
        await conn.run("LISTEN news")
        db.outside.run("NOTIFY news, 'first'")
        (heard,) = await db.collect(conn.raw.notifies(timeout=5, stop_after=1))
        assert heard.payload == "first"
        await conn.run("NOTIFY news, 'unread'")
    async with pool.acquire() as conn:
        assert await db.collect(conn.raw.notifies(timeout=0.01)) == []


async def test_composed_sql_and_client_cursors_accept_the_proxy(db, pool):
    threads = db.backend.runtime == "threads"
    async with pool.acquire() as conn:
        assert sql.Literal("it's").as_string(conn.raw) == "'it''s'"
        cursor = (psycopg.ClientCursor if threads else psycopg.AsyncClientCursor)(conn.raw)
        await db.call(cursor.execute, "SET app.tenant = %s", ["acme"])
    assert await pool.value(TENANT) == ""
    with pytest.raises(ConnectionReleased):
        await db.call(cursor.execute, "SELECT 1")


async def test_pgvector_accepts_the_proxy(db, pool):
    from pgvector import Vector
    from pgvector.psycopg import register_vector, register_vector_async

    # Debian has no pgvector extension. Its client needs only a type of that name and text form.
    db.outside.run("CREATE TYPE vector AS ENUM ('[1,2]')")
    async with pool.acquire() as conn:
        threads = db.backend.runtime == "threads"
        await db.call(register_vector if threads else register_vector_async, conn.raw)
        value = await conn.value("SELECT '[1,2]'::vector")
    assert (value.to_list() if isinstance(value, Vector) else list(value)) == [1, 2]


async def test_each_result_can_be_read_from_a_cursor_that_has_no_name(db, pool):
    async with pool.acquire() as conn:
        results = (await db.call(conn.raw.execute, "SELECT 1; SELECT 2")).results()
        assert len(await db.collect(results)) == 2


async def test_borrower_cannot_replace_an_attribute_that_on_connect_stored(db):
    pool = db.pool(max_size=1, on_connect=lambda conn: setattr(conn, "tenant", "nobody"))
    async with pool.acquire() as conn:
        conn.raw.tenant = "acme"
        assert conn.raw.tenant == "acme"
    async with pool.acquire() as conn:
        assert conn.raw.tenant == "nobody"
