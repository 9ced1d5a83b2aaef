"""A diagnosis names the request that each holder serves, across threads and tasks."""

import asyncio
import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

import pytest
from anyio import to_thread
from fastapi import APIRouter, BackgroundTasks, Depends, FastAPI
from fastapi.responses import StreamingResponse
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import use_span
from sqlalchemy import create_engine, exc, text
from sqlalchemy.orm import Session
from starlette.applications import Starlette
from starlette.routing import Mount, Route

from harness.waiting import await_until, wait_until
from poolwarden import AsyncPool, PoolExhausted
from tests.detectors.helpers import PIN, expect_refusal, find_line


@pytest.fixture
def engine(pg_url):
    options = {"pool_size": 1, "max_overflow": 0, "poolwarden": {"timeout": 0.3}}
    engine = create_engine(pg_url, plugins=["poolwarden"], **options)
    engine.connect().close()
    yield engine
    engine.dispose()


class Gateway:
    """A slow service. Calls to it return when the test ends."""

    def __init__(self):
        self.called, self.finished = threading.Event(), threading.Event()

    def call(self):
        self.called.set()
        self.finished.wait(30)  # line: sync call

    async def call_async(self):
        self.called.set()
        await asyncio.to_thread(self.finished.wait, 30)  # line: async call


def get_diagnosis(engine):
    with pytest.raises(exc.TimeoutError) as caught:
        engine.connect()
    return caught.value.diagnosis


async def send_request(app, path, method="GET"):
    scope = {"type": "http", "method": method, "path": path, "headers": [], "query_string": b""}
    await app(scope, asyncio.Event().wait, asyncio.Queue().put)


async def diagnose_during(request, engine, gateway):
    task = asyncio.create_task(request)
    try:
        await await_until(lambda: gateway.called.is_set() or task.done())
        return await asyncio.to_thread(get_diagnosis, engine)
    finally:
        gateway.finished.set()
        await task


def create_app(engine, gateway):
    def get_session():
        with Session(engine) as session:
            yield session

    def authenticate(session: Annotated[Session, Depends(get_session)]):
        session.execute(text(PIN))

    def generate():
        yield b""
        gateway.call()

    async def generate_async():
        yield b""
        await gateway.call_async()

    def add_task(tasks: BackgroundTasks):
        tasks.add_task(gateway.call)

    router = APIRouter(dependencies=[Depends(authenticate)])
    router.get("/sync")(lambda: gateway.call())
    router.get("/async")(gateway.call_async)
    router.get("/stream")(lambda: StreamingResponse(generate()))
    router.get("/async-stream")(lambda: StreamingResponse(generate_async()))
    router.get("/background")(add_task)
    api, app = FastAPI(), FastAPI()
    api.include_router(router, prefix="/users/{user}")
    app.mount("/tenants/{tenant}", api)

    @app.middleware("http")
    async def pass_through(request, call_next):
        return await call_next(request)

    return app


@pytest.mark.parametrize(
    ("endpoint", "variant", "position"),
    [
        ("sync", None, "sync call"),
        ("async", None, "async call"),
        ("stream", "stream", "sync call"),
        ("async-stream", "stream", "async call"),
        ("background", "background_task", "sync call"),
    ],
)
async def test_dependency_session_reports_route_trace_and_position(
    anyio_backend, engine, endpoint, variant, position
):
    gateway = Gateway()
    request = send_request(
        create_app(engine, gateway), f"/tenants/hunter2/users/hunter2/{endpoint}"
    )
    span = TracerProvider().get_tracer("test").start_span("request")

    async def run_traced():
        with use_span(span):
            await request

    diagnosis = await diagnose_during(run_traced(), engine, gateway)
    [finding], [holder] = diagnosis.findings, diagnosis.holders
    assert (finding.cause, finding.variant, holder.function) == (
        "held_idle",
        variant,
        "authenticate",
    )
    assert finding.request == f"GET /tenants/{{tenant}}/users/{{user}}/{endpoint}"
    assert find_line(position) in holder.now_at
    assert holder.trace_id == f"{span.get_span_context().trace_id:032x}"
    assert f"serving  {finding.request}, trace {holder.trace_id}" in str(diagnosis)
    assert "hunter2" not in repr(diagnosis)


async def test_starlette_route_omits_nonstandard_method(anyio_backend, engine):
    gateway = Gateway()

    def show_order(request):
        with engine.connect() as conn:
            conn.execute(text(PIN))
            gateway.call()
        return StreamingResponse([])

    route = Route("/orders/{id:int}", show_order, methods=["HUNTER2"])
    app = Starlette(routes=[Mount("/v1", routes=[route])])
    diagnosis = await diagnose_during(send_request(app, "/v1/orders/7", "HUNTER2"), engine, gateway)
    assert diagnosis.findings[0].request == "HTTP /v1/orders/{id}"


async def test_leak_from_finished_request_reports_its_route(anyio_backend, engine):
    app, leaked = FastAPI(), []

    @app.post("/orders/{id}")
    def create_order():
        leaked.append(session := Session(engine))
        session.execute(text(PIN))

    app.get("/health")(lambda: engine.connect().close())
    await send_request(app, "/orders/7", "POST")
    with pytest.raises(exc.TimeoutError) as caught:
        await send_request(app, "/health")
    leaked.pop().close()
    finding = caught.value.diagnosis.findings[0]
    assert (finding.cause, finding.request) == ("leak", "POST /orders/{id}")


def test_session_in_unreachable_suspended_with_block_is_not_leak(engine):
    def provide_session():
        with Session(engine) as session:
            yield session

    def run_query(session):
        session.execute(text(PIN))

    fixtures = [provide_session()]  # a collection, which the search of variables does not open
    run_query(next(fixtures[0]))
    assert get_diagnosis(engine).cause == "held_idle"
    fixtures.pop().close()


def test_holder_awaiting_another_threads_checkout_is_deadlock(make_pool, pg_url):
    pool = make_pool(pg_url)
    with pool.acquire() as conn, ThreadPoolExecutor(1) as executor:
        conn.execute(PIN)
        error = executor.submit(expect_refusal, pool).result()
    assert error.diagnosis.cause == "deadlock"
    assert "in expect_refusal()" in error.diagnosis.holders[0].waiting_at


@pytest.mark.parametrize("driver", ["postgresql", "postgresql+psycopg2"])
def test_slow_commit_is_reported_instead_of_last_statement(
    make_pool, start, postgres, pg_database, admin, driver
):
    admin.execute("""CREATE TABLE ledger (id int);
        CREATE FUNCTION pause() RETURNS trigger LANGUAGE plpgsql
            AS 'BEGIN PERFORM pg_sleep(20); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER pause AFTER INSERT ON ledger INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION pause()""")
    pool = make_pool(postgres.url(pg_database, scheme=driver))

    def insert_row():
        with pool.transaction() as conn:
            conn.cursor().execute("INSERT INTO ledger VALUES (1)")

    start(insert_row)
    sleeping = "SELECT 1 FROM pg_stat_activity WHERE query ILIKE 'COMMIT%' AND state = 'active'"
    wait_until(lambda: admin.execute(sleeping).fetchall())
    error = expect_refusal(pool)
    assert error.diagnosis.findings[0].variant == "commit"
    assert "running  COMMIT" in str(error) and "EXPLAIN" not in str(error)


async def test_asyncpg_listener_is_told_to_use_its_own_connection(anyio_backend, postgres):
    async with AsyncPool(postgres.url(scheme="postgresql+asyncpg"), max_size=1) as pool:
        listening = asyncio.Event()

        async def subscribe():
            async with pool.acquire() as conn:
                await conn.add_listener("orders", print)
                listening.set()
                await asyncio.Event().wait()

        task = asyncio.create_task(subscribe())
        await listening.wait()
        with pytest.raises(PoolExhausted, match="LISTEN subscriber needs its own connection"):
            await pool.acquire(timeout=0.3)
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task


def test_statement_count_is_exact_and_resets_on_release(make_pool, start, pg_url):
    pool, may_run, has_run, may_release = make_pool(pg_url), *(threading.Event() for _ in range(3))

    def run_loop():
        with pool.acquire() as conn:
            conn.execute(PIN)
            may_run.wait(30)
            for _ in range(37):
                conn.execute("SELECT 1")
            has_run.set()
            may_release.wait(30)

    start(run_loop)
    wait_until(lambda: any(holder.statement for holder in pool.snapshot().holders))
    [waiter] = start(pool.query, "SELECT 1")
    [entry] = pool._runtime.state_machine.slots
    wait_until(lambda: type(entry.checkout.sql_time) is not float)
    may_run.set()
    assert has_run.wait(30)
    assert pool.diagnose().holders[0].statement_count == 37
    may_release.set()
    waiter.join(30)
    assert type(entry.checkout.sql_time) is float
    assert type(pool._runtime.state_machine.lanes["default"].sql_time) is float


def test_pinned_holders_are_explained_and_detached_ones_use_no_pool_time(
    make_pool, start, over, pg_url, admin
):
    admin.execute("CREATE TABLE stock (id int)")
    pool, idle = make_pool(pg_url, size=2), threading.Semaphore(0)

    def read_and_wait():
        with pool.acquire() as conn:
            conn.execute("SELECT 1")
            idle.release()
            over.wait()

    def write_and_wait():
        with pool.transaction() as conn:
            conn.execute("UPDATE stock SET id = 1")
            idle.release()
            over.wait()

    for function in (read_and_wait, write_and_wait, write_and_wait):
        start(function)
        assert idle.acquire(timeout=30)
    error = expect_refusal(pool)
    assert "pinned by an uncommitted UPDATE" in str(error) and "read_and_wait" not in str(error)
    holders = sorted((holder.function, holder.detached) for holder in pool.snapshot().holders)
    assert holders == [("read_and_wait", True), *[("write_and_wait", False)] * 2]


async def test_waiters_on_every_worker_thread_are_deadlock(anyio_backend, engine, monkeypatch):
    monkeypatch.setattr(to_thread.current_default_thread_limiter(), "total_tokens", 4)
    gateway = Gateway()
    gateway.finished.set()
    app = create_app(engine, gateway)
    requests = (send_request(app, "/tenants/1/users/1/sync") for _ in range(12))
    errors = list(filter(None, await asyncio.gather(*requests, return_exceptions=True)))
    assert ("deadlock", "thread_queue") in {
        (error.diagnosis.cause, error.diagnosis.findings[0].variant) for error in errors
    }
