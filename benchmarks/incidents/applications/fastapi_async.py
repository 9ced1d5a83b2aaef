"""FastAPI with `async def` endpoints and an `AsyncSession` on asyncpg."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, BackgroundTasks, Depends, WebSocket
from fastapi.responses import StreamingResponse
from sqlalchemy import text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

from benchmarks.incidents.applications import faults
from benchmarks.incidents.applications.fastapi_common import create_app

url = faults.DATABASE_URL.replace("postgresql", "postgresql+asyncpg", 1)
engine = create_async_engine(url, **faults.ENGINE_OPTIONS)


async def get_session():
    async with AsyncSession(engine) as session:
        yield session


Database = Annotated[AsyncSession, Depends(get_session)]


async def authenticate(db: Database):
    return (await db.execute(text(faults.AUTHENTICATE))).one()


private, public = APIRouter(dependencies=[Depends(authenticate)]), APIRouter()


async def write_audit_row():
    async with AsyncSession(engine) as session:
        await session.execute(text("SELECT 1"))


@private.get("/items")
async def list_items(db: Database):
    for _ in range(3):
        await db.execute(text(faults.SELECT_ITEM))


@private.get("/pay")
async def pay(seconds: float):
    await faults.call_gateway_async(seconds)


@private.get("/chat")
async def chat(seconds: float):
    return StreamingResponse(faults.generate_tokens_async(seconds))


@private.get("/invite")
async def invite(tasks: BackgroundTasks, seconds: float):
    tasks.add_task(faults.call_gateway_async, seconds)


@private.websocket("/socket")
async def serve_socket(socket: WebSocket, seconds: float):
    await socket.accept()
    await faults.call_gateway_async(seconds)
    await socket.close()


@private.get("/events")
async def subscribe(db: Database, seconds: float):
    await db.execute(text("LISTEN orders"))
    await faults.call_gateway_async(seconds)


@private.get("/audit")
async def audit():
    faults.audit_log.warning("viewed for %s", 0.2)


@private.get("/export")
async def export(db: Database):
    (await db.execute(text(faults.SELECT_EXPORT))).all()


@private.get("/report")
async def report(db: Database, seconds: float):
    await db.execute(text(f"SELECT pg_sleep({seconds})"))


@private.get("/catalog")
async def catalog(db: Database, seconds: float):
    for _ in faults.iter_ticks(seconds):
        await db.execute(text(faults.SELECT_ITEM))


@private.get("/post")
async def post(db: Database, seconds: float):
    await db.execute(text(f"INSERT INTO ledger VALUES ({seconds})"))
    await db.commit()


@private.get("/sell")
async def sell(db: Database):
    await db.execute(text(faults.UPDATE_STOCK))


@private.get("/refund")
async def refund():
    await asyncio.sleep(0.2)
    await asyncio.gather(write_audit_row(), write_audit_row())


@private.get("/append")
async def append(db: Database):
    await db.execute(text(faults.LOCK_ACCOUNT))
    await asyncio.sleep(0.2)
    await write_audit_row()


@public.get("/thumbnail")
async def thumbnail():
    faults.render_thumbnail(0.15)


@public.get("/webhook")
async def receive_webhook():
    faults.leaked_sessions.append(session := AsyncSession(engine))
    await session.execute(text(faults.AUTHENTICATE))


app = create_app(private, public)
