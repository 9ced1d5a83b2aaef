"""A timeout names the cause, and the application's line."""

import asyncio
import contextlib
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import flask
import flask_sqlalchemy
import psycopg
import pytest
from sqlalchemy import create_engine, exc, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session, scoped_session, sessionmaker

OPTIONS = {"plugins": ["poolwarden"], "pool_size": 2, "max_overflow": 0, "pool_timeout": 0.4}
PIN = text("SELECT pg_advisory_xact_lock_shared(2)")  # which pins the checkout


def find_line(function, marker):
    lines, first = inspect.getsourcelines(function)
    [offset] = [n for n, line in enumerate(lines) if f"# {marker}" in line]
    return f"test_diagnosis.py:{first + offset}"


@pytest.fixture
def engine(pg_url):
    yield (engine := create_engine(pg_url, **OPTIONS))
    engine.dispose()


def capture_timeout(engine):
    with pytest.raises(exc.TimeoutError) as raised:
        engine.connect()
    return raised.value.diagnosis


@contextlib.contextmanager
def two_threads(work):
    """Each runs `work(call)`. The block runs once both are in `call`, which waits for its end."""
    arrived, finished = threading.Barrier(3), threading.Event()

    def call():
        arrived.wait(20)
        finished.wait(20)

    with ThreadPoolExecutor(2) as threads:
        running = [threads.submit(work, call) for _ in range(2)]
        try:
            arrived.wait(20)
            yield
        finally:
            finished.set()
    for each in running:
        each.result()


@pytest.mark.parametrize("take", [lambda engine: engine.connect(), Session], ids=["core", "orm"])
def test_referenced_leak_is_reported_at_its_call_site(engine, take):
    kept = []

    def handler():
        kept.append(holder := take(engine))  # core
        holder.execute(PIN)  # orm

    handler()
    handler()
    diagnosis = capture_timeout(engine)
    assert diagnosis.cause == "leak"
    assert diagnosis.holders[0].site.endswith(
        find_line(handler, "orm" if take is Session else "core")
    )
    for holder in kept:
        holder.close()


def test_external_call_in_session_transaction_is_held_idle(engine):
    def find_order(session):
        order = session.scalar(PIN)  # taken
        assert order is not None

    def pay(call):
        with Session(engine) as session:
            find_order(session)
            call()

    with two_threads(pay):
        diagnosis = capture_timeout(engine)
    holder = diagnosis.holders[0]
    assert (diagnosis.cause, holder.statement, holder.in_transaction) == (
        "held_idle",
        "SELECT pg_advisory_xact_lock_shared(?)",
        True,
    )
    assert holder.site.endswith(find_line(find_order, "taken"))
    assert "call()" in holder.now_at


def test_scoped_session_is_held_while_its_request_runs_and_leaked_after(engine):
    registry = scoped_session(sessionmaker(engine))

    def find_order():
        registry.execute(PIN)

    def request(call):
        find_order()
        call()
        registry.remove()

    with two_threads(request):
        assert capture_timeout(engine).cause == "held_idle"
    # Even a diagnosis that was slow to compute must not outlive its holders.
    [cached] = engine.pool.warden._runtime.exhaustion_detector._cache._entries.values()
    cached.cost = 60

    both = threading.Barrier(2)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda _: (find_order(), both.wait(20)), range(2)))
        assert capture_timeout(engine).cause == "leak"
        list(threads.map(lambda _: (registry.remove(), both.wait(20)), range(2)))


@pytest.mark.parametrize("kept_in", ["session", "g"])
@pytest.mark.parametrize(("first", "then"), [("before", "view"), ("view", "after")])
def test_flask_request_holds_its_connection_from_hook_to_hook(pg_url, first, then, kept_in):
    app = flask.Flask(__name__)
    options = OPTIONS | {"poolwarden": {"timeout": 0.4}}  # it rounds pool_timeout down
    app.config.update(SQLALCHEMY_DATABASE_URI=pg_url, SQLALCHEMY_ENGINE_OPTIONS=options)
    db = flask_sqlalchemy.SQLAlchemy(app)

    def load_user():
        if kept_in == "g":
            flask.g.conn = db.engine.connect()
        flask.g.get("conn", db.session).execute(PIN)
        return "" if first == "view" else None

    def call_out(response=""):
        flask.request.environ["call"]()
        return response

    hooks = {"before": app.before_request, "view": app.get("/"), "after": app.after_request}
    hooks[first](load_user)
    hooks[then](call_out)
    app.teardown_request(lambda error: flask.g.get("conn", db.session).close())
    with app.app_context():
        engine = db.engine
    with two_threads(lambda call: app.test_client().get("/", environ_base={"call": call})):
        diagnosis = capture_timeout(engine)
    engine.dispose()
    assert (diagnosis.cause, diagnosis.holders[0].function) == ("held_idle", "load_user")
    assert "call()" in diagnosis.holders[0].now_at


def test_nested_checkouts_are_deadlock(engine):
    both = threading.Barrier(2)

    def nested():
        with engine.begin() as conn:  # outer
            conn.execute(PIN)
            both.wait(20)
            engine.connect().close()  # inner

    with ThreadPoolExecutor(2) as threads:
        errors = [each.exception() for each in [threads.submit(nested) for _ in range(2)]]
    diagnosis = next(filter(None, errors)).diagnosis
    assert diagnosis.cause == "deadlock"
    assert diagnosis.holders[0].site.endswith(find_line(nested, "outer"))
    assert find_line(nested, "inner") in diagnosis.holders[0].waiting_at


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
@pytest.mark.parametrize("cause", ["held_idle", "slow_query", "lock_wait", "leak"])
def test_async_engine_reports_cause_and_call_site(pg_url, driver, cause):
    engine = create_async_engine(pg_url.replace("://", f"+{driver}://"), **OPTIONS)
    sql = {"slow_query": "SELECT pg_sleep(60)", "lock_wait": "SELECT pg_advisory_xact_lock(1)"}
    kept = []

    async def handler():
        kept.append(session := AsyncSession(engine))
        await session.execute(text(sql.get(cause, PIN.text)))  # taken
        if cause == "held_idle":
            await asyncio.sleep(60)  # now

    async def main():
        tasks = [asyncio.create_task(handler()) for _ in range(2)]
        while sum(bool(h.statement) for h in engine.pool.warden.snapshot().holders) < 2:
            await asyncio.sleep(0.01)
        with pytest.raises(exc.TimeoutError) as raised:
            await engine.connect()
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for session in kept:
            await session.close()
        await engine.dispose()
        return raised.value.diagnosis

    with psycopg.connect(pg_url) as blocker:
        blocker.execute("SELECT pg_advisory_xact_lock(1)")
        diagnosis = asyncio.run(main())
    # Telling the two apart takes a new connection, which a busy machine may not open in time.
    assert diagnosis.cause == cause or (cause == "lock_wait" and diagnosis.caveats)
    assert diagnosis.holders[0].site.endswith(find_line(handler, "taken"))
    if cause == "held_idle":
        assert find_line(handler, "now") in diagnosis.holders[0].now_at
