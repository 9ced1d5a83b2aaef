"""FastAPI with `def` endpoints and a SQLAlchemy session from a `yield` dependency."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, BackgroundTasks, Depends
from fastapi.responses import StreamingResponse
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from benchmarks.incidents.applications import faults
from benchmarks.incidents.applications.fastapi_common import create_app

engine = create_engine(faults.DATABASE_URL, **faults.ENGINE_OPTIONS)


def get_session():
    with Session(engine) as session:
        yield session


Database = Annotated[Session, Depends(get_session)]


def authenticate(db: Database):
    return db.execute(text(faults.AUTHENTICATE)).one()


private, public = APIRouter(dependencies=[Depends(authenticate)]), APIRouter()


def write_audit_row():
    with Session(engine) as session:
        session.execute(text("SELECT 1"))


@private.get("/items")
def list_items(db: Database):
    faults.list_items(lambda sql: db.execute(text(sql)))


@private.get("/pay")
def pay(seconds: float):
    faults.call_gateway(seconds)


@private.get("/chat")
def chat(seconds: float):
    return StreamingResponse(faults.generate_tokens(seconds))


@private.get("/invite")
def invite(tasks: BackgroundTasks, seconds: float):
    tasks.add_task(faults.call_gateway, seconds)


@private.get("/events")
def subscribe(db: Database, seconds: float):
    db.execute(text("LISTEN orders"))
    faults.call_gateway(seconds)


@private.get("/audit")
def audit(seconds: float):
    faults.audit_log.warning("viewed for %s", seconds)


@private.get("/export")
def export(db: Database):
    db.execute(text(faults.SELECT_EXPORT)).all()


@private.get("/report")
def report(db: Database, seconds: float):
    db.execute(text(f"SELECT pg_sleep({seconds})"))


@private.get("/catalog")
def catalog(db: Database, seconds: float):
    faults.load_each_item(lambda sql: db.execute(text(sql)), seconds)


@private.get("/post")
def post(db: Database, seconds: float):
    db.execute(text(f"INSERT INTO ledger VALUES ({seconds})"))
    db.commit()


@private.get("/sell")
def sell(db: Database):
    db.execute(text(faults.UPDATE_STOCK))


@private.get("/refund")
def refund():
    faults.call_gateway(0.2)
    write_audit_row()


@private.get("/append")
def append(db: Database):
    faults.append_under_lock(lambda sql: db.execute(text(sql)), write_audit_row)


@public.get("/thumbnail")
def thumbnail(seconds: float):
    faults.render_thumbnail(seconds)


@public.get("/tool")
async def call_tool(db: Database):
    db.execute(text(faults.AUTHENTICATE))
    await asyncio.sleep(0.05)


@public.get("/webhook")
def receive_webhook():
    faults.leaked_sessions.append(session := Session(engine))
    session.execute(text(faults.AUTHENTICATE))


app = create_app(private, public)
