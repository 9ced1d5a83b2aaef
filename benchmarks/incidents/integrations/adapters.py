"""How the application borrows under each integration, and how a request reaches it."""

import asyncio
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Annotated, Any
from wsgiref.util import setup_testing_defaults

import fastapi
import flask
import flask_sqlalchemy
import sqlalchemy
from django.conf import settings
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.core.signals import got_request_exception
from django.db import connection, connections, transaction
from django.http import HttpResponse
from django.urls import clear_url_caches, path
from psycopg.conninfo import conninfo_to_dict
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

import poolwarden.fastapi
from harness.django_setup import set_up_django
from poolwarden import AsyncPool, Pool
from poolwarden.psycopg_pool import AsyncConnectionPool, ConnectionPool

# The line that a report must give as the call site.
OPENING, FIRST_QUERY, DEFINITION = "opening", "first query", "definition"


class Integration:
    """A subclass sets `pool`, the native pool underneath, and `another`, `take` and `release`."""

    has_async = True
    excluded_causes = ()
    call_site_rule = manual_call_site_rule = OPENING
    Given = Any
    sql = str

    def __init__(self, runner, url, options):
        self.runner, self.is_async = runner, not runner.is_threaded
        self.uses_asyncpg = runner.incident.runtime == "asyncpg"
        self.set_up(url, options)

    def block(self, given):
        return self.another()

    transaction = block

    def get_call_site_rule(self, request):
        is_manual = request in ("remember", "fail", "ship", "refund", "audit")
        return self.manual_call_site_rule if is_manual else self.call_site_rule

    def serve(self, views):
        self.views = views

    async def send(self, name, request_id):
        view = self.views[name]
        await self.runner.call(view, *[None] * is_given(view), request_id)

    def with_driver(self, url):
        return url.replace("postgresql", "postgresql+asyncpg", 1) if self.uses_asyncpg else url

    def close(self):
        pass


def is_given(view):
    return "given" in view.__code__.co_varnames


class Native(Integration):
    def set_up(self, url, options):
        self.pool = pool = (AsyncPool if self.is_async else Pool)(self.with_driver(url), **options)
        self.another, self.take, self.release = pool.transaction, pool.acquire, pool.release


class PsycopgPool(Integration):
    def set_up(self, url, options):
        pool = (AsyncConnectionPool if self.is_async else ConnectionPool)(url, **options)
        self.another, self.take, self.release = pool.connection, pool.getconn, pool.putconn
        self.pool = pool._warden


class Core(Integration):
    sql = staticmethod(sqlalchemy.text)

    def set_up(self, url, options):
        create = create_async_engine if self.is_async else sqlalchemy.create_engine
        self.use(create(self.with_driver(url), **engine_options(**options)))

    def use(self, engine):
        self.engine, self.pool = engine, engine.pool.warden
        self.another, self.take = engine.begin, engine.connect

    def release(self, db):
        return db.close()


def engine_options(max_size, **own):
    """Flask-SQLAlchemy would round a `pool_timeout` down, so the timeout is among our own."""
    return {"plugins": ["poolwarden"], "poolwarden": own, "pool_size": max_size, "max_overflow": 0}


class Orm(Core):
    call_site_rule = manual_call_site_rule = FIRST_QUERY

    def use(self, engine):
        super().use(engine)
        self.another = functools.partial(AsyncSession if self.is_async else Session, engine)
        self.take = (lambda: asyncio.sleep(0, self.another())) if self.is_async else self.another


class Flask(Orm):
    has_async = False

    def set_up(self, url, options):
        self.app = app = flask.Flask(__name__)
        app.config.update(
            SQLALCHEMY_DATABASE_URI=url,
            SQLALCHEMY_ENGINE_OPTIONS=engine_options(**options),
            PROPAGATE_EXCEPTIONS=True,
        )
        db = flask_sqlalchemy.SQLAlchemy(app)
        self.block = self.transaction = lambda given: nullcontext(db.session)
        with app.app_context():
            self.use(db.engine)

    def serve(self, views):
        for name, view in views.items():
            given = {"given": None} if is_given(view) else {}
            self.app.get(f"/{name}/<int:request_id>", defaults=given)(add_response(view, ""))

    async def send(self, name, request_id):
        await self.runner.call(wsgi_get, self.app, f"/{name}/{request_id}")


class FastAPI:
    block = transaction = staticmethod(nullcontext)

    def serve(self, views):
        self.app = fastapi.FastAPI()
        for name, view in views.items():
            self.app.get(f"/{name}/{{request_id}}")(view)

    async def send(self, name, request_id):
        await asgi_get(self.app, f"/{name}/{request_id}")


class FastAPISession(FastAPI, Orm):
    @property
    def Given(self):
        return Annotated[Any, poolwarden.fastapi.session(self.engine)]


class FastAPITransaction(FastAPI, Native):
    call_site_rule = DEFINITION

    @property
    def Given(self):
        return Annotated[Any, poolwarden.fastapi.transaction(self.pool)]


urlpatterns = []


class Django(Integration):
    """Its views are sync. An incident for asyncio reaches them through ASGI."""

    has_async = False
    excluded_causes = ("deadlock",)  # a thread has one connection

    def set_up(self, url, options):
        set_up_django()
        target = conninfo_to_dict(url)
        address = {"NAME": "dbname", "USER": "user", "HOST": "host", "PORT": "port"}
        database = {name: target[key] for name, key in address.items()}
        database |= {"ENGINE": "poolwarden.django.postgresql", "OPTIONS": {"pool": options}}
        connections.settings.update(connections.configure_settings({"default": database}))
        self.pool = connections.create_connection("default").pool._warden
        self.another = self.take = lambda: connection.cursor()
        self._workers = []
        got_request_exception.connect(self._note_error)

    @contextmanager
    def transaction(self, given):
        with transaction.atomic(), connection.cursor() as cursor:
            yield cursor

    def release(self, db):
        connection.close()

    def serve(self, views):
        self.views = views
        settings.ROOT_URLCONF = __name__
        urlpatterns[:] = [
            path(f"{name}/<int:request_id>", add_response(view, HttpResponse))
            for name, view in views.items()
        ]
        clear_url_caches()
        self.handler = WSGIHandler() if self.runner.incident.runtime == "threads" else ASGIHandler()

    async def send(self, name, request_id):
        if not is_given(view := self.views[name]):  # a job, on a thread that lives on
            self._workers.append(worker := ThreadPoolExecutor(1))
            await asyncio.wrap_future(worker.submit(view, request_id))
        elif isinstance(self.handler, WSGIHandler):
            await self.runner.call(wsgi_get, self.handler, f"/{name}/{request_id}")
        else:
            await asgi_get(self.handler, f"/{name}/{request_id}")

    def _note_error(self, **_):
        self.runner.refusal.get_loop().call_soon_threadsafe(
            self.runner.record_error, sys.exception()
        )

    def close(self):
        got_request_exception.disconnect(self._note_error)
        for worker in self._workers:
            worker.shutdown()
        connections.create_connection("default").close_pool()


def add_response(view, answer):
    @functools.wraps(view)
    def wrapper(*args, **kwargs):
        view(*args, **kwargs)
        return answer() if answer else answer

    return wrapper


def wsgi_get(app, path):
    setup_testing_defaults(environ := {"PATH_INFO": path})
    app(environ, lambda status, headers: None).close()


async def asgi_get(app, path):
    scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": []}
    inbox = asyncio.Queue()
    inbox.put_nowait({"type": "http.request"})
    await app(scope, inbox.get, asyncio.Queue().put)


INTEGRATIONS = {
    "native": Native,
    "psycopg_pool": PsycopgPool,
    "sqlalchemy-core": Core,
    "sqlalchemy-orm": Orm,
    "flask-sqlalchemy": Flask,
    "fastapi-session": FastAPISession,
    "fastapi-transaction": FastAPITransaction,
    "django": Django,
}
