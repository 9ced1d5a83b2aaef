"""The Django backend, beside Django's own pool with CONN_HEALTH_CHECKS off and on."""

import inspect
from types import SimpleNamespace

from celery import Celery
from celery.fixups.django import DjangoWorkerFixup
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.base import BaseHandler
from django.core.handlers.wsgi import WSGIHandler
from django.db import connections, models, transaction

from benchmarks.speed.django_project import OUR_ENGINE, STOCK_ENGINE, add_database, load_model
from benchmarks.speed.in_process import build_asgi_requests, build_wsgi_requests
from benchmarks.speed.measure import (
    BARE,
    CHECKED,
    NO_SLOWER_THAN_STOCK,
    OURS,
    REFERENCE,
    STOCK,
    Contender,
    build_target,
    register_comparison,
)
from benchmarks.speed.rows.core.transaction import register_write
from benchmarks.speed.rows.integrations.psycopg_pool_drop_in import CHECKOUT
from poolwarden.django.wrapper import PooledWrapper

AS_CHEAP_AS_BARE = build_target(0.9, BARE)
BACKENDS = {
    OURS: ("poolwarden", OUR_ENGINE, {}),
    STOCK: ("Django's pool", STOCK_ENGINE, {}),
    CHECKED: ("Django's pool, checks on", STOCK_ENGINE, {"CONN_HEALTH_CHECKS": True}),
}


def build_contenders(environment, work):
    for kind, (label, engine, overrides) in BACKENDS.items():
        alias = add_database(environment, engine, {"min_size": 1}, **overrides)
        yield Contender(kind, label, work(connections[alias], load_model()))


def create_handler(kind, connection):
    """Our backend wraps three methods of every handler, and the stock pool must not pay for it."""
    if not isinstance(connection, PooledWrapper):
        names = "get_response", "get_response_async", "resolve_request"
        kind = type("Stock", (kind,), {n: inspect.unwrap(getattr(BaseHandler, n)) for n in names})
    return kind()


@register_comparison("Django: checkout", CHECKOUT, has_latency_column=False)
def compare_checkout(environment):
    def build_work(connection, model):
        def work(n):
            for _ in range(n):
                connection.ensure_connection()
                connection.close()

        return work

    return build_contenders(environment, build_work)


@register_comparison("Django: ORM select on a connection already held", NO_SLOWER_THAN_STOCK)
def compare_held_select(environment):
    def build_work(connection, model):
        def work(n):
            for _ in range(n):
                model.objects.using(connection.alias).get(pk=7)
            connection.close()

        return work

    return build_contenders(environment, build_work)


@register_comparison("Django: checkout and atomic ORM select", NO_SLOWER_THAN_STOCK)
def compare_atomic_select(environment):
    def build_work(connection, model):
        def work(n):
            for _ in range(n):
                with transaction.atomic(connection.alias):
                    model.objects.using(connection.alias).get(pk=7)
                connection.close()

        return work

    return build_contenders(environment, build_work)


@register_comparison("Django: read request, WSGI", NO_SLOWER_THAN_STOCK)
def compare_wsgi_request(environment):
    def build_work(connection, model):
        return build_wsgi_requests(
            create_handler(WSGIHandler, connection), f"/{connection.alias}/accounts/7"
        )

    return build_contenders(environment, build_work)


@register_comparison("Django: read request, ASGI", NO_SLOWER_THAN_STOCK)
def compare_asgi_request(environment):
    def build_work(connection, model):
        return build_asgi_requests(
            create_handler(ASGIHandler, connection), f"/{connection.alias}/accounts/7"
        )

    return build_contenders(environment, build_work)


@register_write("Django: write transaction", NO_SLOWER_THAN_STOCK)
def compare_write(environment):
    def build_work(connection, model):
        accounts = model.objects.using(connection.alias)

        def work(count):
            for key in range(count):
                with transaction.atomic(connection.alias):
                    accounts.filter(pk=key % 1000).update(balance=models.F("balance") + 1)
                connection.close()

        return work

    return build_contenders(environment, build_work)


def build_task_contenders(environment, clean_up):
    """`clean_up(connection)` runs after each task."""

    def build_work(engine, pool):
        alias = add_database(environment, engine, pool)

        def work(count):
            for _ in range(count):
                load_model().objects.using(alias).get(pk=7)
                clean_up(connections[alias])

        return work

    yield Contender(OURS, "poolwarden", build_work(OUR_ENGINE, {"min_size": 1}))
    yield Contender(BARE, "Django with no pool", build_work(STOCK_ENGINE, None))
    yield Contender(REFERENCE, "Django's pool", build_work(STOCK_ENGINE, {"min_size": 1}))


@register_comparison("Django: a task in Celery's prefork worker", AS_CHEAP_AS_BARE, round_count=18)
def compare_celery_task(environment):
    def clean_up(connection):
        """Run Celery's own cleanup, on this contender's connection only."""
        fixup._db = SimpleNamespace(connections=SimpleNamespace(all=lambda **_: [connection]))
        fixup.close_database()

    load_model()  # configures Django
    fixup = DjangoWorkerFixup(Celery(set_as_current=False))
    fixup.worker = SimpleNamespace(pool_cls="prefork")
    return build_task_contenders(environment, clean_up)


@register_comparison("Django: a short-lived pool for each task", AS_CHEAP_AS_BARE, round_count=18)
def compare_short_lived_pool(environment):
    def clean_up(connection):
        connection.close()
        connection.close_pool()

    return build_task_contenders(environment, clean_up)
