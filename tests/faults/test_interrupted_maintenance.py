"""An exception from a signal handler, at the points where it could cost the pool a slot."""

import asyncio

import pytest

from harness.waiting import await_until
from poolwarden.lifecycle import dispatch, reset
from tests.contract.backends import only

pytestmark = pytest.mark.anyio


class Interrupt(BaseException):
    pass


def raise_once(monkeypatch, owner, name, error):
    """Make the next call of `owner.name` raise `error`. Return a list that then has an item."""
    calls, original = [], getattr(owner, name)

    def interrupt(*args):
        calls.append(args)
        monkeypatch.setattr(owner, name, original)
        raise error

    monkeypatch.setattr(owner, name, interrupt)
    return calls


async def cancel_holder(pool, sql="SELECT 1"):
    """Leave the connection to a background reset."""

    async def hold():
        async with pool.transaction() as conn:
            await conn.run(sql)
            asyncio.current_task().cancel()
            await asyncio.sleep(20)

    await asyncio.wait([asyncio.create_task(hold())])


@only("asyncio", "postgres")
@pytest.mark.parametrize("error", [Interrupt, TimeoutError])
@pytest.mark.parametrize(("owner", "name"), [(dispatch, "start_task"), (reset, "complete_task")])
async def test_slot_of_interrupted_task_is_replaced(db, monkeypatch, owner, name, error):
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)
    pool = db.pool(max_size=1, timeout=20)
    await pool.value("SELECT 1")
    calls = raise_once(monkeypatch, owner, name, error)
    await cancel_holder(pool)
    assert await pool.value("SELECT 2") == 2
    assert calls


@only("asyncio", "postgres")
async def test_waiter_whose_cancellation_was_interrupted_gets_no_slot(db, monkeypatch):
    pool = db.pool(max_size=1, timeout=20)
    async with pool.acquire():
        waiter = asyncio.create_task(pool.value("SELECT 1"))
        await await_until(lambda: pool.now.waiting)
        calls = raise_once(monkeypatch, pool.raw._runtime.state_machine, "cancel", TimeoutError)
        waiter.cancel()
        with pytest.raises(TimeoutError):
            await waiter
        assert calls
    assert await pool.value("SELECT 2") == 2
    assert pool.now.counters.leaks == 0


@only("asyncio", "sqlite")
async def test_interrupted_reset_releases_write_lock(db, monkeypatch):
    pool = db.pool(max_size=1, timeout=20)
    await pool.value("SELECT 1")
    calls = raise_once(monkeypatch, dispatch, "start_task", TimeoutError)
    await cancel_holder(pool, "INSERT INTO items (id) VALUES (1)")
    await pool.execute("INSERT INTO items (id) VALUES (2)")
    assert (len(calls), db.ids()) == (1, [2])
