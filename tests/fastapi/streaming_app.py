"""An application with the usual `yield` dependency, which holds its session through a stream."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import Depends, FastAPI
from fastapi.responses import StreamingResponse
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

engine = create_async_engine(
    os.environ["DATABASE_URL"], plugins=["poolwarden"], pool_size=2, max_overflow=0
)
barrier = asyncio.Barrier(int(os.environ["STREAM_COUNT"]))
app = FastAPI()


async def get_db() -> AsyncIterator[AsyncSession]:
    async with AsyncSession(engine) as db:
        yield db


@app.get("/stream")
async def stream(db: Annotated[AsyncSession, Depends(get_db)]):
    first = await db.scalar(text("SELECT 1"))

    async def generate_chunks():
        yield f"{first},"
        await barrier.wait()  # every stream holds its session at this point
        yield str(await db.scalar(text("SELECT 2")))

    return StreamingResponse(generate_chunks())
