"""A shop on FastAPI and SQLAlchemy, with two mistakes to try.

DATABASE_URL=postgresql://app@db/shop uvicorn app:app --app-dir examples/fastapi
"""

import os
import time
from typing import Annotated

from fastapi import FastAPI, HTTPException
from pydantic import BaseModel
from sqlalchemy import create_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import poolwarden.fastapi

engine = create_engine(
    os.environ["DATABASE_URL"],
    plugins=["poolwarden"],
    pool_size=2,  # small, so that it is easy to exhaust
    max_overflow=0,
    pool_timeout=float(os.environ.get("POOL_TIMEOUT", 2)),
    poolwarden={"leak_threshold": 5},
)
Db = Annotated[Session, poolwarden.fastapi.session(engine)]

app = FastAPI()
poolwarden.fastapi.handle_exhaustion(app)


class Base(DeclarativeBase):
    pass


class Order(Base):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[str] = mapped_column(default="open")


class OrderView(BaseModel):
    id: int
    state: str


Base.metadata.create_all(engine)


def find_order(db: Session, order_id: int) -> Order:
    if (order := db.get(Order, order_id)) is None:
        raise HTTPException(404)
    return order


def charge_card(seconds: float) -> None:
    time.sleep(min(seconds, 10))  # stands for a call to a payment provider


@app.post("/orders", response_model=OrderView)
def create(db: Db):
    db.add(order := Order())
    db.flush()  # the response needs its id; the dependency commits
    return order


@app.get("/orders/{order_id}", response_model=OrderView)
def read(order_id: int, db: Db):
    return find_order(db, order_id)


@app.post("/orders/{order_id}/pay", response_model=OrderView)
def pay(order_id: int, db: Db, seconds: float = 3):
    order = find_order(db, order_id)
    charge_card(seconds)  # after only a read, other requests can use the connection meanwhile
    order.state = "paid"
    return order


@app.post("/mistakes/pay/{order_id}", response_model=OrderView)
def pay_in_transaction(order_id: int, db: Db, seconds: float = 3):
    order = find_order(db, order_id)
    order.state = "charging"
    db.flush()  # an uncommitted write pins the connection: commit here instead
    charge_card(seconds)
    order.state = "paid"
    return order


@app.post("/mistakes/leak")
def leak():
    Session(engine).get(Order, 1)  # never closed
