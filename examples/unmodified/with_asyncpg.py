"""FastAPI and asyncpg."""

import asyncio
import os
from contextlib import asynccontextmanager
from urllib.request import urlopen

import asyncpg
from fastapi import FastAPI
from fastapi.responses import PlainTextResponse


@asynccontextmanager
async def open_pool(app):
    async with asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=2, max_size=2) as pool:
        app.state.pool = pool
        yield


app = FastAPI(lifespan=open_pool, default_response_class=PlainTextResponse)


@app.get("/order")
async def create_order():
    async with app.state.pool.acquire(timeout=1) as connection, connection.transaction():
        await connection.execute("INSERT INTO orders DEFAULT VALUES")
        response = await asyncio.to_thread(urlopen, os.environ["PAYMENTS_URL"])
        response.close()
    return "ordered"


@app.get("/pool")
async def describe_pool():
    await app.state.pool.fetchval("SELECT 1")
    return type(app.state.pool).__module__
