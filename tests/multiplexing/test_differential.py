"""Random programs give the same results, errors and tables whether or not they are detached."""

import asyncio
import random

import pytest

from tests.contract.backends import only

pytestmark = pytest.mark.anyio

PROGRAM_COUNT = 25
READS = ["SELECT count(*) FROM items", "SELECT id, name FROM items ORDER BY id", "SELECT 1"]
STATEMENTS = [
    *READS * 4,
    "INSERT INTO items (id) VALUES ({n})",
    "UPDATE items SET name = 'n{n}' WHERE id >= {n}",
    "DELETE FROM items WHERE id = {n}",
    "SELECT 1 / ({n} - {n}) FROM items",
    "SELECT id FROM items ORDER BY id FOR UPDATE",
    "SET work_mem = '{n}MB'",
    "SET LOCAL work_mem = '{n}MB'",
    "SHOW work_mem",
    "SHOW transaction_isolation",
    "SHOW transaction_read_only",
    "SHOW statement_timeout",
    "CREATE TEMP TABLE scratch AS SELECT {n} AS n",
    "SELECT * FROM scratch",
    "SELECT pg_try_advisory_lock({n})",
    "SELECT pg_advisory_unlock({n})",
    "SAVEPOINT a",
    "ROLLBACK TO a",
    *["BEGIN", "BEGIN READ ONLY", "BEGIN ISOLATION LEVEL REPEATABLE READ", "COMMIT", "ROLLBACK"],
]


class AbortBlock(Exception):
    pass


def generate_steps(generator, depth=0):
    steps = []
    for _ in range(generator.randint(1, 7)):
        draw = generator.random()
        if draw < 0.15 and depth < 2:
            steps.append(("block", generate_steps(generator, depth + 1), generator.random() < 0.3))
        elif draw < 0.22:
            steps.append((generator.choice(["commit", "rollback"]),))
        else:
            steps.append(("sql", generator.choice(STATEMENTS).format(n=generator.randint(1, 5))))
    return steps


async def run_steps(db, conn, steps, log):
    for kind, *arguments in steps:
        try:
            if kind == "sql":
                log.append(await conn.run(arguments[0]))
            elif kind == "block":
                async with conn.transaction():
                    await run_steps(db, conn, arguments[0], log)
                    if arguments[1]:
                        raise AbortBlock
            else:
                await db.call(getattr(conn.raw, kind))
        except Exception as error:
            log.append((type(error).__name__, str(error)))


async def run_program(db, pool, seed):
    generator, log = random.Random(seed), []
    db.outside.run("DELETE FROM items; INSERT INTO items VALUES (1), (2)")
    options = generator.choice([{}, {}, {"statement_timeout": 17}])
    if generator.random() < 0.5:
        checkout = pool.acquire(**options)
    else:
        checkout = pool.transaction(read_only=generator.random() < 0.2, **options)
    try:
        async with checkout as conn:
            await run_steps(db, conn, generate_steps(generator), log)
    except Exception as error:
        log.append((type(error).__name__, str(error)))
    return log, db.outside.run("SELECT * FROM items ORDER BY id")


@only("postgres")
async def test_always_detaching_changes_no_result(db):
    kept = db.pool(max_size=3, multiplex=False)
    moved = await db.pool(min_size=3, max_size=3, multiplex="always").open()

    async def contend_for_connections():
        """Another borrower takes the connection that was just left, and marks its session."""
        while not is_done:
            async with moved.acquire() as conn:
                await conn.run("SET work_mem = '99MB'")
                await asyncio.sleep(0.001)

    is_done, disturber = False, asyncio.ensure_future(contend_for_connections())
    try:
        for seed in range(PROGRAM_COUNT):
            assert await run_program(db, moved, seed) == await run_program(db, kept, seed), seed
    finally:
        is_done = True
        await disturber
    assert moved.now.counters.detaches > PROGRAM_COUNT
    assert kept.now.counters.detaches == 0
