"""A request reads, waits 300 ms for another service, and writes: 96 at a time on 4 connections.

A `build_*` function returns the request for one pool. A request is a coroutine function of a key
and of `pause`. On threads it blocks instead of suspending.
"""

import time
from functools import partial
from typing import Annotated

import psycopg_pool
from django.db import connections
from django.db.models import F
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import poolwarden.psycopg_pool
from benchmarks.speed import workload
from benchmarks.speed.django_project import OUR_ENGINE, STOCK_ENGINE, add_database, load_model
from benchmarks.speed.in_process import build_asgi_requests
from benchmarks.speed.measure import Check, register_measurement
from benchmarks.speed.rows.integrations.sqlalchemy_plugin import (
    ASYNC_DRIVERS,
    DEPOSIT,
    Account,
    create_fastapi_app,
    open_engine,
)
from benchmarks.speed.workload import ASYNCPG_SELECT, ASYNCPG_UPDATE, SELECT, UPDATE
from harness.runtimes import ASYNCIO, THREADS

CLIENT_COUNT, POOL_SIZE, PAUSE, MIN_RATIO = 96, 4, 0.3, 10
WINDOW = 1.4  # seconds


def build_psycopg_request(begin):
    async def request(key, pause):
        with begin() as conn:
            conn.execute(SELECT, [key]).fetchone()
            await pause()
            conn.execute(UPDATE, [key])

    return request


def build_async_psycopg_request(begin):
    async def request(key, pause):
        async with begin() as conn:
            await (await conn.execute(SELECT, [key])).fetchone()
            await pause()
            await conn.execute(UPDATE, [key])

    return request


def build_native_threads(environment, is_ours):
    if is_ours:
        return build_psycopg_request(workload.open_pool(environment, POOL_SIZE).transaction)
    return build_psycopg_request(workload.open_psycopg_pool(environment, POOL_SIZE).connection)


def build_native_asyncpg(environment, is_ours):
    open_pool = workload.open_async_pool if is_ours else workload.open_asyncpg_pool
    pool = open_pool(environment, POOL_SIZE)

    async def request(key, pause):
        async with pool.acquire() as conn, conn.transaction():
            await conn.fetchrow(ASYNCPG_SELECT, key)
            await pause()
            await conn.execute(ASYNCPG_UPDATE, key)

    return request


def build_drop_in(environment, is_ours, is_async=False):
    module = poolwarden.psycopg_pool if is_ours else psycopg_pool
    pool_class = module.AsyncConnectionPool if is_async else module.ConnectionPool
    pool = workload.open_psycopg_pool(environment, POOL_SIZE, kind=pool_class)
    return (build_async_psycopg_request if is_async else build_psycopg_request)(pool.connection)


def build_django(environment, is_ours):
    engine = OUR_ENGINE if is_ours else STOCK_ENGINE
    alias = add_database(environment, engine, {"min_size": POOL_SIZE, "max_size": POOL_SIZE})

    async def request(key, pause):
        accounts = load_model().objects.using(alias)
        try:
            accounts.get(pk=key)
            await pause()
            accounts.filter(pk=key).update(balance=F("balance") + 1)
        finally:
            connections[alias].close()  # as at the end of a request

    return request


def open_small_engine(environment, is_ours, driver):
    plugins = ["poolwarden"] if is_ours else []
    return open_engine(environment, driver, pool_size=POOL_SIZE, max_overflow=0, plugins=plugins)


def build_sqlalchemy(environment, is_ours, driver):
    engine = open_small_engine(environment, is_ours, driver)

    async def request(key, pause):
        with Session(engine) as session:
            session.get(Account, key)
            await pause()
            session.execute(DEPOSIT, {"key": key})
            session.commit()

    async def async_request(key, pause):
        async with AsyncSession(engine) as session:
            await session.get(Account, key)
            await pause()
            await session.execute(DEPOSIT, {"key": key})
            await session.commit()

    return async_request if driver in ASYNC_DRIVERS else request


def build_fastapi(environment, is_ours):
    engine, pauses = open_small_engine(environment, is_ours, "asyncpg"), {}

    async def get_session():
        async with AsyncSession(engine) as session, session.begin():
            yield session

    app, dependency = create_fastapi_app(engine, get_session)

    @app.get("/deposits/{key}")
    async def deposit(key: int, session: Annotated[AsyncSession, dependency]):
        await session.get(Account, key)
        await pauses[key]()
        await session.execute(DEPOSIT, {"key": key})

    async def request(key, pause):
        pauses[key] = pause
        await build_asgi_requests(app, f"/deposits/{key}")(1)

    return request


async def run_clients(runtime, request, window: float) -> tuple[float, int, list[Exception]]:
    """Return requests a second in `window`, the total completed, and the errors.

    Each client sends one request after another. After `window` there is no pause, so that the
    queued requests finish quickly.
    """
    completion_times, started_at = [], time.monotonic()
    deadline = started_at + window

    async def pause():
        if time.monotonic() < deadline:
            await runtime.sleep(PAUSE)

    async def run_client(key):
        while True:
            await request(key, pause)
            completion_times.append(now := time.monotonic())
            if now >= deadline:
                return

    errors = await runtime.gather(map(run_client, range(CLIENT_COUNT)))
    timely = [completed_at for completed_at in completion_times if completed_at < deadline]
    rate = len(timely) / (max(timely) - started_at) if timely else 0
    return rate, len(completion_times), [error for error in errors if error]


def measure_throughput(environment, runtime, build_request):
    def read_total_balance():
        return environment.servers.postgres.execute("SELECT sum(balance) FROM accounts")[0][0]

    def run(request, window):
        clients = run_clients(runtime, request, window)
        return THREADS.run(clients) if runtime is THREADS else environment.resolve(clients)

    def measure_pool(is_ours):
        request = build_request(environment, is_ours)
        run(request, 0)  # opens the connections and fills the caches
        balance_before = read_total_balance()
        rate, completed_count, errors = run(request, WINDOW)
        if (write_count := read_total_balance() - balance_before) != completed_count:
            errors.append(f"{write_count} writes for {completed_count} requests")
        return rate, errors

    (our_rate, errors), (stock_rate, stock_errors) = measure_pool(True), measure_pool(False)
    if stock_errors:
        raise RuntimeError(f"the stock pool failed, so there is no baseline: {stock_errors[0]!r}")
    measured = f"{our_rate / stock_rate:.1f}x ({our_rate:.0f}/s against {stock_rate:.1f}/s)"
    if errors:
        measured += f"; {len(errors)} errors, such as {str(errors[0]).splitlines()[0][:80]!r}"
    is_met = our_rate >= MIN_RATIO * stock_rate and not errors
    yield Check("poolwarden", f"{MIN_RATIO}x stock", measured, is_met)


for name, runtime, build_request in [
    ("SQLAlchemy, psycopg", THREADS, partial(build_sqlalchemy, driver="psycopg")),
    ("SQLAlchemy, asyncpg", ASYNCIO, partial(build_sqlalchemy, driver="asyncpg")),
    ("FastAPI", ASYNCIO, build_fastapi),
    ("Django", THREADS, build_django),
    ("psycopg_pool drop-in, threads", THREADS, build_drop_in),
    ("psycopg_pool drop-in, asyncio", ASYNCIO, partial(build_drop_in, is_async=True)),
    ("native, threads", THREADS, build_native_threads),
    ("native, asyncpg", ASYNCIO, build_native_asyncpg),
]:
    register_measurement(f"Read, 300 ms pause, write: {name}", has_latency_column=True)(
        partial(measure_throughput, runtime=runtime, build_request=build_request)
    )
