"""A connection with a notification listener is in use, although no variable refers to it."""

import gc

from harness.waiting import await_until
from tests.contract.backends import only
from tests.contract.fixtures import backend, db, outside

__all__ = ["backend", "db", "outside"]


async def assert_only_plain_checkout_is_reclaimed(pool):
    """The second checkout's reclamation shows that the leak detector has run."""
    await pool.take()
    await await_until(lambda: (gc.collect(), pool.now.counters.leaks)[1])
    assert (pool.now.counters.leaks, pool.now.in_use) == (1, 1)


@only("asyncpg")
async def test_asyncpg_listener_is_not_reclaimed(db):
    pool, payloads = db.pool(max_size=2), []
    await (await pool.take()).raw.add_listener("jobs", lambda *args: payloads.append(args[-1]))
    await assert_only_plain_checkout_is_reclaimed(pool)
    db.outside.run("NOTIFY jobs, 'job 1'")
    await await_until(lambda: payloads == ["job 1"])


@only("psycopg")
async def test_psycopg_notify_handler_is_not_reclaimed(db):
    pool = db.pool(max_size=2)
    (await pool.take()).raw.add_notify_handler(print)
    await assert_only_plain_checkout_is_reclaimed(pool)
