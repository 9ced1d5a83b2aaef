"""An application with every fault, on asyncio. A comment names each expected call site."""

import asyncio
from contextlib import asynccontextmanager

from benchmarks.incidents.plan import PIN
from poolwarden import AsyncRepository


class Shop:
    def __init__(self, pool, helper):
        self.pool = pool
        self.kept = []
        self.block = {
            "none": pool.transaction,
            "function": self.acquiring,
            "contextmanager": self.session,
            "class": lambda: UnitOfWork(pool),
            "nested": self.audited_session,
            "repository": AsyncRepository(pool).acquire,
        }[helper]
        self.take = {"none": pool.acquire, "nested": self.connect_as_tenant}.get(
            helper, self.connect
        )

    def acquiring(self):
        return self.pool.acquire()

    async def connect(self):
        return await self.pool.acquire()

    async def connect_as_tenant(self):
        conn = await self.connect()
        await conn.execute("SELECT 'tenant'")
        return conn

    @asynccontextmanager
    async def session(self):
        async with self.pool.transaction() as conn:
            yield conn

    @asynccontextmanager
    async def audited_session(self):
        async with self.session() as conn:
            yield conn

    async def browse(self, seconds, in_sql):
        async with self.block() as conn:
            await conn.execute(f"SELECT pg_sleep({seconds * in_sql})")
            await asyncio.sleep(seconds * (not in_sql))

    async def remember(self):
        conn = await self.take()  # line: remember
        await conn.execute(PIN)
        self.kept.append(conn)

    async def fail(self):
        conn = await self.take()  # line: fail
        await conn.execute(PIN)
        await conn.execute("SELECT 1 / 0")
        await self.pool.release(conn)

    async def report(self, seconds):
        async with self.block() as conn:  # line: report
            await conn.execute(f"SELECT pg_sleep({seconds})")

    async def export(self, seconds):
        await self.pool.query(f"SELECT pg_sleep({seconds})")  # line: export

    async def pay(self, seconds):
        async with self.block() as conn:  # line: pay
            await conn.execute(PIN)
            await self.charge_card(seconds)

    async def ship(self, seconds):
        conn = await self.take()  # line: ship
        try:
            await conn.execute(PIN)
            await self.charge_card(seconds)
        finally:
            await self.pool.release(conn)

    async def charge_card(self, seconds):
        await asyncio.sleep(seconds)  # line: charge_card

    async def restock(self, sql, seconds):
        async with self.pool.transaction() as conn:  # line: restock
            await conn.execute(sql)
            await self.charge_card(seconds)

    async def sell(self, sql):
        async with self.block() as conn:  # line: sell
            await conn.execute(sql)

    async def transfer(self, seconds):
        async with self.block() as conn:  # line: transfer
            await conn.execute(PIN)
            await asyncio.sleep(seconds)
            await self.audit()

    async def refund(self, seconds):
        conn = await self.take()  # line: refund
        try:
            await conn.execute(PIN)
            await asyncio.sleep(seconds)
            await self.audit()
        finally:
            await self.pool.release(conn)

    async def gather(self, seconds):
        async with self.block() as conn:  # line: gather
            await conn.execute(PIN)
            await asyncio.sleep(seconds)
            await asyncio.gather(self.audit(), self.audit())

    async def task_group(self, seconds):
        async with self.block() as conn, asyncio.TaskGroup() as group:  # line: task_group
            await conn.execute(PIN)
            await asyncio.sleep(seconds)
            group.create_task(self.audit())

    async def audit(self):
        await self.pool.query("SELECT 'audit'")  # line: audit


class UnitOfWork:
    def __init__(self, pool):
        self.pool = pool

    async def __aenter__(self):
        self.conn = await self.pool.acquire()
        return self.conn

    async def __aexit__(self, *outcome):
        await self.pool.release(self.conn)
