import asyncio
import contextlib
import threading
from typing import Annotated, Any

import httpx2 as httpx
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI, HTTPException
from fastapi.middleware.cors import CORSMiddleware
from pydantic import BaseModel
from sqlalchemy import create_engine, exc, text
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from sqlalchemy.orm import Session, sessionmaker
from starlette.applications import Starlette
from starlette.routing import Route

from harness.waiting import await_until
from poolwarden import AsyncPool, Lane, Pool, PoolError
from poolwarden.fastapi import connection, handle_exhaustion, session, transaction
from poolwarden.fastapi.depends import run_on_spare_thread

pytestmark = pytest.mark.anyio

VARIANTS = ["connection", "transaction", "session"]
ALL_VARIANTS = VARIANTS + [f"async {variant}" for variant in VARIANTS]
COMMITTING = [variant for variant in ALL_VARIANTS if "connection" not in variant]


class Answer(BaseModel):
    value: int


class Service:
    """Its endpoint runs the SQL that it is sent, through one of the dependencies."""

    def __init__(self, url, variant, size=2, timeout=30):
        self.is_async, kind = variant.startswith("async"), variant.split()[-1]
        if kind == "session":
            create = create_async_engine if self.is_async else create_engine
            sizes = {"pool_size": size, "max_overflow": 0, "pool_timeout": timeout}
            self.engine = create(url, plugins=["poolwarden"], **sizes)
            self.pool, dependency, as_sql = self.engine.pool.warden, session(self.engine), text
        else:
            self.pool = (AsyncPool if self.is_async else Pool)(url, max_size=size, timeout=timeout)
            dependency, as_sql = (
                {"connection": connection, "transaction": transaction}[kind](self.pool),
                str,
            )
        self.proceed, self.app = threading.Event(), FastAPI()
        handle_exhaustion(self.app, retry_after=3)

        def finish(fail):
            if fail:
                raise HTTPException(409)
            return {"value": 1}

        def blocking(
            db: Annotated[Any, dependency], sql: str, wait: bool = False, fail: bool = False
        ):
            db.execute(as_sql(sql))
            if wait:
                self.proceed.wait(30)
            return finish(fail)

        async def awaiting(
            db: Annotated[Any, dependency], sql: str, wait: bool = False, fail: bool = False
        ):
            await db.execute(as_sql(sql))
            while wait and not self.proceed.is_set():
                await asyncio.sleep(0.01)
            return finish(fail)

        self.app.post("/", response_model=Answer)(awaiting if self.is_async else blocking)

    async def post(self, sql="SELECT 1", **params):
        return await create_client(self.app).post("/", params={"sql": sql, **params})

    async def __aenter__(self):
        return self

    async def __aexit__(self, *outcome):
        self.proceed.set()
        await self.pool.close() if self.is_async else self.pool.close()


def create_client(app, *, raises=False):
    transport = httpx.ASGITransport(app, raise_app_exceptions=raises)
    return httpx.AsyncClient(transport=transport, base_url="http://127.0.0.1")


@pytest.mark.parametrize("variant", VARIANTS)
async def test_more_requests_than_worker_threads_all_succeed(pg_url, variant):
    async with Service(pg_url, variant) as service:
        responses = await asyncio.gather(*(service.post() for _ in range(300)))
        assert {response.status_code for response in responses} == {200}
        assert service.pool.snapshot().in_use == 0


async def test_plain_yield_dependency_is_diagnosed_as_deadlock(pg_url):
    engine = create_engine(
        pg_url,
        plugins=["poolwarden"],
        pool_size=2,
        max_overflow=0,
        pool_timeout=1,
        poolwarden={"multiplex": False},
    )
    app = FastAPI()

    def get_db():
        with Session(engine) as db:
            yield db

    @app.get("/", response_model=Answer)
    def read(db: Annotated[Session, Depends(get_db)]):
        return {"value": db.scalar(text("SELECT 1"))}

    client = create_client(app, raises=True)
    await client.get("/")
    spare = threading.Barrier(60)  # these stay alive and idle, and must not hide the deadlock
    await asyncio.gather(*(run_on_spare_thread(spare.wait, 20) for _ in range(60)))
    outcomes = await asyncio.gather(*(client.get("/") for _ in range(80)), return_exceptions=True)
    engine.dispose()
    diagnoses = [each.diagnosis for each in outcomes if isinstance(each, exc.TimeoutError)]
    causes = [diagnosis.cause for diagnosis in diagnoses]
    assert causes.count("deadlock") > len(causes) / 2
    diagnosis = diagnoses[causes.index("deadlock")]
    assert "poolwarden.fastapi" in str(diagnosis)
    assert diagnosis.holders[0].function == "read"


@pytest.mark.parametrize("variant", COMMITTING)
async def test_response_status_matches_commit_outcome(pg_url, admin, variant):
    admin.execute("CREATE TABLE orders (id int UNIQUE DEFERRABLE INITIALLY DEFERRED)")
    async with Service(pg_url, variant) as service:
        assert (await service.post("INSERT INTO orders VALUES (1)")).status_code == 200
        # Only the commit finds this one wrong.
        assert (await service.post("INSERT INTO orders VALUES (1)")).status_code == 500
        assert (await service.post("INSERT INTO orders VALUES (2)", fail=True)).status_code == 409
        assert service.pool.snapshot().in_use == 0
    assert admin.execute("SELECT * FROM orders").fetchall() == [(1,)]


@pytest.mark.parametrize("variant", ALL_VARIANTS)
async def test_exhaustion_is_a_503_and_the_log_names_the_endpoint(pg_url, variant, caplog):
    async with Service(pg_url, variant, size=1, timeout=0.4) as service:
        await retry_until_served(service)
        holder = asyncio.create_task(service.post(wait=True))
        await await_until(lambda: any(h.statement for h in service.pool.snapshot().holders))
        response = await service.post()
        service.proceed.set()
        assert (await holder).status_code == 200
    assert (response.status_code, response.headers["Retry-After"]) == (503, "3")
    assert response.json() == {"detail": "Service Unavailable"}
    [report] = [r.getMessage() for r in caplog.records if "answering 503" in r.getMessage()][-1:]
    name = "awaiting" if service.is_async else "blocking"
    assert "does something else" in report
    for label in ("taken at", "now at"):
        [line] = [line for line in report.splitlines() if label in line]
        assert "test_dependencies.py:" in line
        assert f"{name}()" in line


async def retry_until_served(service):
    """A busy machine may take longer than a short timeout to connect."""
    while (await service.post()).status_code != 200:
        pass


@pytest.mark.parametrize(("variant", "count"), [("transaction", 300), ("session", 130)])
async def test_request_waiting_for_a_thread_gets_503(pg_url, variant, count):
    async with Service(pg_url, variant, size=1, timeout=0.3) as service:
        await retry_until_served(service)
        holder = asyncio.create_task(service.post(wait=True))
        await await_until(lambda: service.pool.snapshot().in_use)
        before = sum(service.pool.snapshot().counters.timeouts.values())
        responses = await asyncio.gather(*(service.post() for _ in range(count)))
        assert {response.status_code for response in responses} == {503}
        assert sum(service.pool.snapshot().counters.timeouts.values()) - before == count
        service.proceed.set()
        await holder


@pytest.mark.parametrize("variant", ALL_VARIANTS)
async def test_cancelled_requests_lose_no_capacity(pg_url, variant):
    async with Service(pg_url, variant) as service:
        await service.post()
        requests = [asyncio.create_task(service.post("SELECT pg_sleep(0.02)")) for _ in range(12)]
        for request in requests:
            await asyncio.sleep(0.004)
            request.cancel()
        await asyncio.wait(requests)
        await await_until(
            lambda: not service.pool.snapshot().in_use + service.pool.snapshot().waiting
        )
        assert (await service.post()).status_code == 200


async def test_request_takes_one_connection_however_often_it_is_declared(pg_url):
    app = FastAPI()
    with Pool(pg_url, max_size=2, lanes={"api": Lane(statement_timeout=7)}) as pool:

        def user(conn: Annotated[Any, transaction(pool.lane("api"), read_only=True)]):
            return conn

        @app.get("/same")
        def same(
            conn: Annotated[Any, transaction(pool.lane("api"), read_only=True)],
            other: Annotated[Any, Depends(user)],
        ):
            settings = (
                "current_setting('statement_timeout'), current_setting('transaction_read_only')"
            )
            return [conn is other, *conn.execute(f"SELECT {settings}").fetchone()]

        @app.get("/different")
        def different(conn: Annotated[Any, connection(pool)], other: Annotated[Any, Depends(user)]):
            pass

        assert (await create_client(app).get("/same")).json() == [True, "7s", "on"]
        with pytest.raises(PoolError, match="two different dependencies"):
            await create_client(app, raises=True).get("/different")
        assert pool.snapshot().in_use == 0


async def test_session_acquires_in_its_engines_lane(pg_url):
    lanes = {"batch": Lane(statement_timeout=7)}
    engine = create_engine(pg_url, plugins=["poolwarden"], poolwarden={"lanes": lanes})
    app, batch = FastAPI(), engine.execution_options(poolwarden_lane="batch")

    @app.get("/")
    def read(db: Annotated[Session, session(batch)]):
        return db.scalar(text("SHOW statement_timeout"))

    assert (await create_client(app).get("/")).json() == "7s"
    engine.dispose()


async def test_session_cannot_take_connection_after_its_request(pg_url):
    app, engine = FastAPI(), create_engine(pg_url, plugins=["poolwarden"])

    @app.get("/")
    def late(db: Annotated[Session, session(sessionmaker(engine))], tasks: BackgroundTasks):
        tasks.add_task(db.execute, text("SELECT 1"))

    with pytest.raises(exc.InvalidRequestError, match="permanently closed"):
        await create_client(app, raises=True).get("/")


async def test_async_sessionmaker_and_override_work(pg_url):
    app, engine = FastAPI(), create_async_engine(pg_url, plugins=["poolwarden"])
    dependency = session(async_sessionmaker(engine))

    @app.get("/")
    async def read(db: Annotated[Any, dependency]):
        return db if isinstance(db, str) else await db.scalar(text("SELECT 1"))

    assert (await create_client(app).get("/")).json() == 1
    app.dependency_overrides[dependency.dependency] = lambda: "stand-in"
    assert (await create_client(app).get("/")).json() == "stand-in"
    await engine.dispose()


def test_bad_declaration_is_refused_at_once():
    pool = Pool("sqlite:///:memory:")
    with pytest.raises(TypeError, match="expected a Pool"):
        connection("sqlite:///:memory:")
    with pytest.raises(TypeError, match="expected an engine"):
        session(pool)
    with pytest.raises(ValueError, match="isolation"):
        transaction(pool, isolation="serial")
    with pytest.raises(ValueError, match="timeout"):
        connection(pool, timeout=-1)
    with pytest.raises(ValueError, match="retry_after"):
        handle_exhaustion(FastAPI(), retry_after="1\r\nX: y")


async def test_starlette_answers_503_through_its_middleware_and_hides_no_other_error(pg_url):
    async def raise_refusal(request):
        async with asyncio.TaskGroup() as group:
            group.create_task(pool.query("SELECT 1"))

    async def raise_error(request):
        raise TimeoutError("another service's")

    app = Starlette(routes=[Route("/refused", raise_refusal), Route("/broken", raise_error)])
    app.add_middleware(CORSMiddleware, allow_origins=["*"])
    handle_exhaustion(app)
    async with AsyncPool(pg_url, max_size=1, max_waiting=0) as pool, pool.acquire():
        response = await create_client(app).get("/refused", headers={"Origin": "http://127.0.0.1"})
    assert (response.status_code, response.headers["Access-Control-Allow-Origin"]) == (503, "*")
    assert (await create_client(app).get("/broken")).status_code == 500


@pytest.mark.parametrize("variant", ALL_VARIANTS)
async def test_middleware_can_run_a_request_again(pg_url, admin, variant):
    admin.execute("CREATE TABLE orders (id int)")

    def create_twice(app):
        async def ignore(message):
            pass

        async def run(scope, receive, send):
            await app(scope, receive, ignore)
            await app(scope, receive, send)

        return run

    async with Service(pg_url, variant, size=1) as service:
        service.app.add_middleware(create_twice)
        assert (await service.post("INSERT INTO orders VALUES (1)")).status_code == 200
    assert admin.execute("SELECT count(*) FROM orders").fetchone() == (2,)


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2", "psycopg_async", "asyncpg"])
async def test_commit_of_aborted_session_raises_database_error(pg_url, admin, driver):
    admin.execute("CREATE TABLE orders (id int)")
    url = pg_url.replace("postgresql", f"postgresql+{driver}", 1)
    is_async = "async" in driver
    engine = (create_async_engine if is_async else create_engine)(url, plugins=["poolwarden"])
    app = FastAPI()

    def work(db, in_savepoint):
        db.execute(text("INSERT INTO orders VALUES (1)"))
        block = db.begin_nested() if in_savepoint else contextlib.nullcontext()
        with contextlib.suppress(exc.DBAPIError), block:
            db.execute(text("SELECT 1 / 0"))

    @app.post("/")
    async def order(db: Annotated[Any, session(engine)], in_savepoint: bool = False):
        await (
            db.run_sync(work, in_savepoint)
            if is_async
            else asyncio.to_thread(work, db, in_savepoint)
        )

    client = create_client(app, raises=True)
    with pytest.raises(exc.InternalError, match="was caught"):
        await client.post("/")
    assert (await client.post("/?in_savepoint=true")).status_code == 200
    assert admin.execute("SELECT count(*) FROM orders").fetchone() == (1,)
    await engine.dispose() if is_async else engine.dispose()


@pytest.mark.parametrize("variant", ["session", "async session"])
async def test_session_lock_is_released_with_the_request(pg_url, admin, variant):
    async with Service(pg_url, variant) as service:
        assert (await service.post("SELECT pg_advisory_lock(7)")).status_code == 200
        assert admin.execute("SELECT pg_try_advisory_xact_lock(7)").fetchone() == (True,)
        assert service.pool.snapshot().in_use == 0
