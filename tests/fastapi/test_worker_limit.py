import asyncio
import threading
from typing import Annotated, Any

import httpx2 as httpx
import pytest
from anyio import to_thread
from fastapi import FastAPI

from harness.waiting import await_until
from poolwarden import Pool
from poolwarden.fastapi import transaction


@pytest.mark.anyio
async def test_workers_that_wait_to_reattach_do_not_starve_pinned_holders(pg_url, admin):
    admin.execute("CREATE TABLE items (n int)")
    limiter = to_thread.current_default_thread_limiter()
    worker_count, limiter.total_tokens = limiter.total_tokens, 4
    app, resume = FastAPI(), threading.Event()
    with Pool(pg_url, max_size=2, timeout=20) as pool:

        @app.get("/", response_model=dict[str, int])  # serialized on a worker, before the commit
        def insert_row(conn: Annotated[Any, transaction(pool)]):
            resume.wait(30)
            conn.execute("INSERT INTO items VALUES (1)")
            return {"n": 1}

        transport = httpx.ASGITransport(app, raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://app") as client:
            responses = asyncio.gather(*(client.get("/") for _ in range(12)))
            await await_until(lambda: pool.snapshot().detached >= 10)
            resume.set()
            assert [response.status_code for response in await responses] == [200] * 12
    await await_until(lambda: limiter.total_tokens == 4)
    limiter.total_tokens = worker_count
