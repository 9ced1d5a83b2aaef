"""The psycopg_pool drop-in, beside the stock pool with its check off and on."""

import psycopg_pool
from flask import Flask

import poolwarden.psycopg_pool
from benchmarks.speed.in_process import build_wsgi_requests
from benchmarks.speed.measure import (
    CHECKED,
    NO_SLOWER_THAN_STOCK,
    OURS,
    STOCK,
    Contender,
    Target,
    register_comparison,
)
from benchmarks.speed.rows.core.checkout import (
    build_async_manual_checkouts,
    build_async_scoped_checkouts,
    build_manual_checkouts,
    build_scoped_checkouts,
)
from benchmarks.speed.rows.core.select import build_selects
from benchmarks.speed.rows.core.transaction import build_async_writes, build_writes, register_write
from benchmarks.speed.workload import SELECT

CHECKOUT = Target("within 1.5x of stock", STOCK, 1 / 1.5)


def build_contenders(environment, work, name="ConnectionPool"):
    stock = getattr(psycopg_pool, name)
    for kind, label, pool_class, check in [
        (OURS, "poolwarden", getattr(poolwarden.psycopg_pool, name), None),
        (STOCK, "psycopg_pool", stock, None),
        (CHECKED, "psycopg_pool, check on", stock, stock.check_connection),
    ]:
        pool = environment.enter(pool_class(environment.url, min_size=1, check=check, open=False))
        environment.resolve(pool.wait())
        yield Contender(kind, label, work(pool))


@register_comparison("psycopg_pool drop-in: checkout, threads", CHECKOUT, has_latency_column=False)
def compare_checkout(environment):
    return build_contenders(environment, lambda pool: build_scoped_checkouts(pool.connection))


@register_comparison(
    "psycopg_pool drop-in: getconn and putconn, threads", CHECKOUT, has_latency_column=False
)
def compare_manual_checkout(environment):
    return build_contenders(
        environment, lambda pool: build_manual_checkouts(pool.getconn, pool.putconn)
    )


@register_comparison("psycopg_pool drop-in: checkout, asyncio", CHECKOUT, has_latency_column=False)
def compare_async_checkout(environment):
    return build_contenders(
        environment,
        lambda pool: build_async_scoped_checkouts(pool.connection),
        "AsyncConnectionPool",
    )


@register_comparison(
    "psycopg_pool drop-in: getconn and putconn, asyncio", CHECKOUT, has_latency_column=False
)
def compare_async_manual_checkout(environment):
    return build_contenders(
        environment,
        lambda pool: build_async_manual_checkouts(pool.getconn, pool.putconn),
        "AsyncConnectionPool",
    )


@register_comparison("psycopg_pool drop-in: select, threads", NO_SLOWER_THAN_STOCK)
def compare_select(environment):
    return build_contenders(environment, lambda pool: build_selects(pool.connection))


@register_comparison("psycopg_pool drop-in: select, asyncio", NO_SLOWER_THAN_STOCK)
def compare_async_select(environment):
    def build_work(pool):
        async def work(count):
            for _ in range(count):
                async with pool.connection() as conn:
                    await (await conn.execute(SELECT, [7])).fetchone()

        return work

    return build_contenders(environment, build_work, "AsyncConnectionPool")


@register_comparison("psycopg_pool drop-in: Flask request", NO_SLOWER_THAN_STOCK)
def compare_flask_request(environment):
    def build_requests(pool):
        app = Flask(__name__)

        @app.get("/accounts/<int:number>")
        def account(number):
            with pool.connection() as conn, conn.cursor() as cursor:
                return {"owner": cursor.execute(SELECT, [number]).fetchone()[1]}

        return build_wsgi_requests(app, "/accounts/7")

    return build_contenders(environment, build_requests)


@register_write("psycopg_pool drop-in: write transaction, threads", NO_SLOWER_THAN_STOCK)
def compare_write(environment):
    return build_contenders(environment, lambda pool: build_writes(pool.connection))


@register_write("psycopg_pool drop-in: write transaction, asyncio", NO_SLOWER_THAN_STOCK)
def compare_async_write(environment):
    return build_contenders(
        environment, lambda pool: build_async_writes(pool.connection), "AsyncConnectionPool"
    )
