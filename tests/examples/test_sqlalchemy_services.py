"""The FastAPI and Flask examples, under real servers, through three incidents each."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.postgres import Postgres
from harness.web import EXAMPLES, Gunicorn, Uvicorn

SERVERS = {
    "fastapi-uvicorn": (Uvicorn, "fastapi", ""),
    "fastapi-gunicorn-preload": (Gunicorn, "fastapi", "--preload --worker-class asgi"),
    "flask-threads-preload": (Gunicorn, "flask", "--preload --threads 8"),
    "flask-gevent": (Gunicorn, "flask", "--worker-class gevent"),
    "flask-gevent-preload": (Gunicorn, "flask", "--preload --worker-class gevent"),
}


@pytest.fixture(scope="module")
def database():
    with Postgres() as server:
        yield server


@pytest.mark.parametrize(("kind", "example", "options"), SERVERS.values(), ids=SERVERS)
def test_service_survives_its_incidents_and_names_the_line(database, kind, example, options):
    url = database.url(database.create_database())
    source = (EXAMPLES / example / "app.py").read_text().splitlines()

    def find_line(text):
        return next(f"app.py:{n}" for n, each in enumerate(source, start=1) if text in each)

    # Detached leaks fail no request, so nothing collects them before leak_threshold.
    settings = {"DATABASE_URL": f"{url}?poolwarden_leak_threshold=3", "POOL_TIMEOUT": 1.5}
    # The threads end last: their requests are cut short with the server.
    with (
        ThreadPoolExecutor() as threads,
        kind("app:app", EXAMPLES / example, *options.split(), **settings) as server,
    ):
        assert server.post("/orders").json() == {"id": 1, "state": "open"}
        assert server.post("/orders/1/pay?seconds=0").json()["state"] == "paid"
        assert get_status_codes(server.send_concurrently(2, "GET", "/orders/1")) == {200}

        database.restart()
        assert get_status_codes(server.send_concurrently(2, "GET", "/orders/1")) == {200}

        # More leaks than the pool has connections.
        assert get_status_codes(server.post("/mistakes/leak") for _ in range(3)) == {200}
        server.wait_for_log(f"{find_line('never closed')} in leak() was dropped")

        [(since,)] = database.execute("SELECT now()")
        for order_id in (1, server.post("/orders").json()["id"]):
            threads.submit(server.post, f"/mistakes/pay/{order_id}?seconds=10")
        wait_for_open_transactions(database, 2, since)
        refused = server.get("/orders/1")
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "1")
        assert refused.json() == {"detail": "Service Unavailable"}
        log = server.wait_for_log("does something else")
        assert re.search(r"2 taken at \S*app.py:\d+ in find_order\(\).*in a transaction", log), log
        assert re.search(rf"now at +\S*{find_line('time.sleep')} in charge_card", log), log


def get_status_codes(responses):
    return {response.status_code for response in responses}


def wait_for_open_transactions(database, count, since):
    """Only those begun `since`, as a leaked one may still be open."""
    newer = (
        "SELECT pid FROM pg_stat_activity "
        "WHERE state = 'idle in transaction' AND backend_xid IS NOT NULL AND xact_start > %s"
    )
    deadline = time.monotonic() + 20
    while len(database.execute(newer, [since])) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)
