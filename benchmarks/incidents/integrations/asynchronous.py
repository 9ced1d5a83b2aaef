"""The application of `threaded`, on asyncio."""

import asyncio

from benchmarks.incidents.plan import PIN


def requests(integration, arguments, over):
    block, take, sql, kept = integration.block, integration.take, integration.sql, []

    async def browse(given: integration.Given, request_id: int):
        seconds, in_sql = arguments[request_id]
        async with block(given) as db:
            await db.execute(sql(f"SELECT pg_sleep({seconds * in_sql})"))
            await asyncio.sleep(seconds * (not in_sql))

    async def remember(request_id: int):
        db = await take()  # line: remember
        await db.execute(sql(PIN))
        kept.append(db)

    async def fail(request_id: int):
        db = await take()  # line: fail
        await db.execute(sql(PIN))
        await db.execute(sql("SELECT 1 / 0"))
        await integration.release(db)

    async def report(given: integration.Given, request_id: int):
        async with block(given) as db:  # line: report
            await db.execute(sql(f"SELECT pg_sleep({arguments[request_id][0]})"))

    async def pay(given: integration.Given, request_id: int):
        async with block(given) as db:  # line: pay
            await db.execute(sql(PIN))
            await charge_card(*arguments[request_id])

    async def ship(request_id: int):
        db = await take()  # line: ship
        await db.execute(sql(PIN))
        await charge_card(*arguments[request_id])
        await integration.release(db)

    async def charge_card(seconds):
        await asyncio.sleep(seconds)  # line: charge_card

    async def restock(given: integration.Given, request_id: int):
        update, seconds = arguments[request_id]
        async with integration.transaction(given) as db:  # line: restock
            await db.execute(sql(update))
            await charge_card(seconds)

    async def sell(given: integration.Given, request_id: int):
        async with block(given) as db:  # line: sell
            await db.execute(sql(*arguments[request_id]))

    async def transfer(given: integration.Given, request_id: int):
        async with block(given) as db:  # line: transfer
            await db.execute(sql(PIN))
            await asyncio.sleep(*arguments[request_id])
            await audit()

    async def refund(request_id: int):
        db = await take()  # line: refund
        await db.execute(sql(PIN))
        try:
            await asyncio.sleep(*arguments[request_id])
            await audit()
        finally:
            await integration.release(db)

    async def gather(given: integration.Given, request_id: int):
        async with block(given) as db:  # line: gather
            await db.execute(sql(PIN))
            await asyncio.sleep(*arguments[request_id])
            await asyncio.gather(audit(), audit())

    async def task_group(given: integration.Given, request_id: int):
        async with block(given) as db, asyncio.TaskGroup() as group:  # line: task_group
            await db.execute(sql(PIN))
            await asyncio.sleep(*arguments[request_id])
            group.create_task(audit())

    async def audit():
        async with integration.another() as db:  # line: audit
            await db.execute(sql("SELECT 'audit'"))

    views = browse, remember, fail, report, pay, ship, restock, sell, transfer, refund
    return {view.__name__: view for view in (*views, gather, task_group)}
