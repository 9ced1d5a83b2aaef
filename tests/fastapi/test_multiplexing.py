"""Requests that hold a connection while they wait do not exhaust the pool."""

import asyncio
from pathlib import Path
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from harness.waiting import await_until
from harness.web import Uvicorn
from tests.fastapi.test_dependencies import ALL_VARIANTS, Answer, Service, create_client


@pytest.mark.anyio
@pytest.mark.parametrize("variant", ALL_VARIANTS)
async def test_waiting_requests_exceed_pool_size(pg_url, variant):
    async with Service(pg_url, variant) as service:
        responses = asyncio.gather(*(service.post(wait=True) for _ in range(12)))
        await await_until(lambda: service.pool.snapshot().detached >= 10)
        assert (await service.post()).status_code == 200
        service.proceed.set()
        assert {response.status_code for response in await responses} == {200}
        assert service.pool.snapshot().detached == 0


@pytest.mark.anyio
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
async def test_plain_yield_dependency_does_not_deadlock(pg_url, driver):
    url = pg_url.replace("postgresql:", f"postgresql+{driver}:")
    engine, app = create_engine(url, plugins=["poolwarden"], pool_size=2, max_overflow=0), FastAPI()

    def get_db():
        with Session(engine) as db:
            yield db

    @app.get("/", response_model=Answer)
    def read(db: Annotated[Session, Depends(get_db)]):
        return {"value": db.scalar(text("SELECT 1"))}

    client = create_client(app, raises=True)
    responses = await asyncio.gather(*(client.get("/") for _ in range(80)))
    assert [response.json() for response in responses] == [{"value": 1}] * 80
    assert engine.pool.warden.snapshot().counters.detaches > 0
    engine.dispose()


def test_streams_that_hold_sessions_exceed_pool_size_under_uvicorn(pg_url):
    url = pg_url.replace("postgresql:", "postgresql+asyncpg:")
    directory = Path(__file__).parent
    with Uvicorn("streaming_app:app", directory, DATABASE_URL=url, STREAM_COUNT=50) as server:
        responses = server.send_concurrently(50, "GET", "/stream")
    assert [response.text for response in responses] == ["1,2"] * 50
