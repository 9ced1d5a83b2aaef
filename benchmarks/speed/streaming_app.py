"""A FastAPI application whose `yield` dependency keeps its session until a stream ends.

`PLUGINS` is "poolwarden", or empty for the stock pool. Nothing else differs.
"""

import asyncio
import os
from typing import Annotated

from fastapi import Depends, FastAPI
from fastapi.responses import StreamingResponse
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

engine = create_async_engine(
    os.environ["DATABASE_URL"],
    plugins=os.environ["PLUGINS"].split(),
    pool_size=10,
    max_overflow=0,
    pool_timeout=3,
)
app = FastAPI()


async def get_session():
    async with AsyncSession(engine) as session:
        yield session


async def get_owner(session: Annotated[AsyncSession, Depends(get_session)]) -> str:
    return await session.scalar(text("SELECT owner FROM accounts WHERE id = 7"))


@app.get("/quick")
async def read_owner(owner: Annotated[str, Depends(get_owner)]):
    return {"owner": owner}


@app.get("/stream/{seconds}")
async def stream_owner(seconds: int, owner: Annotated[str, Depends(get_owner)]):
    async def generate_lines():
        for _ in range(seconds):
            await asyncio.sleep(1)
            yield f"{owner}\n"

    return StreamingResponse(generate_lines())
