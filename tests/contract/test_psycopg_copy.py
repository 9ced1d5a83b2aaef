import psycopg
import pytest

from poolwarden import ConnectionReleased
from tests.contract.backends import only

pytestmark = pytest.mark.anyio

NUMBERS = "COPY (SELECT {} FROM generate_series(1, 20000) n) TO STDOUT {}"


@only("psycopg")
@pytest.mark.parametrize("options", ["", "(FORMAT BINARY)"])
async def test_copy_yields_every_row_and_leaves_the_connection_usable(db, pool, options):
    async with pool.acquire() as conn:
        cursor = conn.raw.cursor()
        async with db.enter(cursor.copy, NUMBERS.format("n", options)) as copy:
            copy.set_types(["int4"])
            assert await db.collect(copy.rows()) == [(n,) for n in range(1, 20001)]
        assert (cursor.rowcount, await conn.value("SELECT 1")) == (20000, 1)
    assert pool.closed == 0


@only("psycopg")
async def test_error_in_the_middle_of_a_copy_is_raised(db, pool):
    async with pool.acquire() as conn:
        with pytest.raises(psycopg.errors.DivisionByZero):
            async with db.enter(conn.raw.cursor().copy, NUMBERS.format("1 / (n - 9)", "")) as copy:
                await db.collect(copy.rows())
        assert await conn.value("SELECT 1") == 1


@only("psycopg", "threads")
async def test_copy_iterator_stops_working_after_the_release(pool):
    with pool.raw.acquire() as conn:
        block = conn.cursor().copy(NUMBERS.format("n", ""))
        rows = block.__enter__().rows()
        assert [next(rows), next(rows)] == [("1",), ("2",)]
    with pytest.raises(ConnectionReleased):
        next(rows)


@only("psycopg")
async def test_template_with_a_large_parameter_is_still_classified(db, pool):
    document = "x" * 5000
    async with pool.acquire() as conn:
        await db.call(conn.raw.execute, t"SELECT set_config('app.note', {document}, false)")
        assert await conn.value("SHOW app.note") == document
    assert await pool.value("SHOW app.note") == ""
