"""SQLAlchemy, Flask and FastAPI on poolwarden, beside QueuePool with pool_pre_ping off and on."""

from functools import partial
from typing import Annotated

import flask_sqlalchemy
from fastapi import Depends, FastAPI
from flask import Flask
from sqlalchemy import bindparam, create_engine, select, update
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

import poolwarden.fastapi
from benchmarks.speed.in_process import build_asgi_requests, build_wsgi_requests
from benchmarks.speed.measure import (
    CHECKED,
    NO_SLOWER_THAN_STOCK,
    OURS,
    STOCK,
    Contender,
    build_target,
    register_comparison,
)
from benchmarks.speed.rows.core.checkout import build_async_scoped_checkouts, build_scoped_checkouts
from benchmarks.speed.rows.core.transaction import register_write
from benchmarks.speed.rows.integrations.psycopg_pool_drop_in import CHECKOUT
from benchmarks.speed.workload import add_driver

POOLS = {
    OURS: ("poolwarden", {"plugins": ["poolwarden"]}),
    STOCK: ("QueuePool", {}),
    CHECKED: ("QueuePool, pre-ping on", {"pool_pre_ping": True}),
}


class Base(DeclarativeBase):
    pass


class Account(Base):
    __tablename__ = "accounts"
    id: Mapped[int] = mapped_column(primary_key=True)
    owner: Mapped[str]
    balance: Mapped[int]


ACCOUNTS = Account.__table__
BY_ID = select(ACCOUNTS).where(ACCOUNTS.c.id == bindparam("id"))
DEPOSIT = (
    update(ACCOUNTS).where(ACCOUNTS.c.id == bindparam("key")).values(balance=ACCOUNTS.c.balance + 1)
)
WARM_UP_COUNT = 60  # an engine opens its connections on demand
ASYNC_DRIVERS = ("asyncpg", "psycopg_async")


def open_engine(environment, driver, **options):
    create = create_async_engine if driver in ASYNC_DRIVERS else create_engine
    engine = create(add_driver(environment.url, driver), **options)
    environment.callback(lambda: environment.resolve(engine.dispose()))
    return engine


def build_contenders(environment, work, driver="psycopg"):
    for kind, (label, options) in POOLS.items():
        run_batch = work(open_engine(environment, driver, **options))
        environment.resolve(run_batch(WARM_UP_COUNT))
        yield Contender(kind, label, run_batch)


def build_core_selects(engine):
    def work(count):
        for _ in range(count):
            with engine.connect() as conn:
                conn.execute(BY_ID, {"id": 7}).one()

    return work


def build_async_core_selects(engine):
    async def work(count):
        for _ in range(count):
            async with engine.connect() as conn:
                (await conn.execute(BY_ID, {"id": 7})).one()

    return work


@register_comparison("SQLAlchemy: checkout, threads", CHECKOUT, has_latency_column=False)
def compare_checkout(environment):
    return build_contenders(environment, lambda engine: build_scoped_checkouts(engine.connect))


@register_comparison("SQLAlchemy: raw checkout, threads", CHECKOUT, has_latency_column=False)
def compare_raw_checkout(environment):
    return build_contenders(
        environment, lambda engine: build_scoped_checkouts(engine.raw_connection)
    )


@register_comparison("SQLAlchemy: checkout, asyncpg", CHECKOUT, has_latency_column=False)
def compare_async_checkout(environment):
    return build_contenders(
        environment, lambda engine: build_async_scoped_checkouts(engine.connect), "asyncpg"
    )


def build_orm_reads(engine):
    def work(count):
        for _ in range(count):
            with Session(engine) as session:
                session.get(Account, 7)

    return work


def build_async_orm_reads(engine):
    async def work(count):
        for _ in range(count):
            async with AsyncSession(engine) as session:
                await session.get(Account, 7)

    return work


def build_orm_writes(engine):
    def work(count):
        for key in range(count):
            with Session(engine) as session, session.begin():
                session.execute(DEPOSIT, {"key": key % 1000})

    return work


def build_async_orm_writes(engine):
    async def work(count):
        for key in range(count):
            async with AsyncSession(engine) as session, session.begin():
                await session.execute(DEPOSIT, {"key": key % 1000})

    return work


def register_driver_rows(label, driver, read_ratio):
    is_async = driver in ASYNC_DRIVERS
    for name, build_work in [
        ("read request", build_async_orm_reads if is_async else build_orm_reads),
        ("Core select", build_async_core_selects if is_async else build_core_selects),
    ]:
        register_comparison(
            f"SQLAlchemy: {name}, {label}",
            NO_SLOWER_THAN_STOCK,
            latency_targets=[build_target(read_ratio, STOCK)],
        )(partial(build_contenders, work=build_work, driver=driver))
    build_work = build_async_orm_writes if is_async else build_orm_writes
    register_write(f"SQLAlchemy: write transaction, {label}", NO_SLOWER_THAN_STOCK)(
        partial(build_contenders, work=build_work, driver=driver)
    )


register_driver_rows("psycopg", "psycopg", 2.2)
register_driver_rows("psycopg2", "psycopg2", 2.2)
register_driver_rows("async psycopg", "psycopg_async", 2.2)
register_driver_rows("asyncpg", "asyncpg", 2)


@register_comparison("Flask-SQLAlchemy: request", NO_SLOWER_THAN_STOCK)
def compare_flask_request(environment):
    def build_work(options):
        app = Flask(__name__)
        app.config.update(
            SQLALCHEMY_DATABASE_URI=environment.url, SQLALCHEMY_ENGINE_OPTIONS=options
        )
        db = flask_sqlalchemy.SQLAlchemy(app)
        with app.app_context():
            environment.callback(db.engine.dispose)

        @app.get("/accounts/<int:number>")
        def account(number):
            return {"owner": db.session.get(Account, number).owner}

        return build_wsgi_requests(app, "/accounts/7")

    return [Contender(kind, label, build_work(options)) for kind, (label, options) in POOLS.items()]


def create_fastapi_app(engine, get_session):
    """Ours has our dependency and the 503. The others have the usual one, which commits too."""
    app = FastAPI()
    if not hasattr(engine.pool, "warden"):
        return app, Depends(get_session, scope="function")
    poolwarden.fastapi.handle_exhaustion(app)
    return app, poolwarden.fastapi.session(engine)


@register_comparison("FastAPI: request with a Session", NO_SLOWER_THAN_STOCK)
def compare_fastapi_request(environment):
    def build_work(engine):
        def get_session():
            with Session(engine) as session, session.begin():
                yield session

        app, dependency = create_fastapi_app(engine, get_session)

        @app.get("/accounts/{number}")
        def account(number: int, db: Annotated[Session, dependency]):
            return {"owner": db.get(Account, number).owner}

        return build_asgi_requests(app, "/accounts/7")

    return build_contenders(environment, build_work)


@register_comparison("FastAPI: request with an AsyncSession", NO_SLOWER_THAN_STOCK)
def compare_async_fastapi_request(environment):
    def build_work(engine):
        async def get_session():
            async with AsyncSession(engine, expire_on_commit=False) as session:
                yield session
                await session.commit()

        app, dependency = create_fastapi_app(engine, get_session)

        @app.get("/accounts/{number}")
        async def account(number: int, db: Annotated[AsyncSession, dependency]):
            return {"owner": (await db.get(Account, number)).owner}

        return build_asgi_requests(app, "/accounts/7")

    return build_contenders(environment, build_work, "asyncpg")
