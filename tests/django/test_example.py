"""examples/django, under real servers and Django's own commands."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psycopg
import pytest

from harness.postgres import Postgres
from harness.web import EXAMPLES, Gunicorn, Uvicorn

SHOP = EXAMPLES / "django"
SERVERS = {
    "uvicorn": (Uvicorn, "shop.asgi:application"),
    "gunicorn": (Gunicorn, "shop.wsgi", "--threads", "4"),
    "preload": (Gunicorn, "shop.wsgi", "--threads", "4", "--preload"),
    "gevent-preload": (Gunicorn, "shop.wsgi", "--config", SHOP / "gevent_preload.py"),
    "gevent": (Gunicorn, "shop.wsgi", "--worker-class", "gevent"),
}


def run_manage(url, *arguments, **environment):
    process = subprocess.run(
        [sys.executable, "-B", "manage.py", *arguments],
        cwd=SHOP,
        env=os.environ | {"DATABASE_URL": url} | environment,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout + process.stderr


def find_line(text):
    lines = (SHOP / "shop/views.py").read_text().splitlines()
    return f"shop/views.py:{next(n for n, line in enumerate(lines, 1) if text in line)}"


@pytest.fixture(scope="module")
def database():
    """A dedicated server, because a test restarts it."""
    with Postgres(max_connections=100) as server:
        server.shop = server.url(server.create_database("shop"))
        assert "Applying shop.0001_initial... OK" in run_manage(server.shop, "migrate")
        yield server


@pytest.fixture
def payments():
    """A payment service that responds only after `may_respond` is set."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            service.calls.release()
            service.may_respond.wait(60)
            self.send_response(204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as service:
        service.calls, service.may_respond = threading.Semaphore(0), threading.Event()
        service.url = f"http://127.0.0.1:{service.server_port}/charge"
        threading.Thread(target=service.serve_forever, args=[0.02]).start()
        yield service
        service.may_respond.set()
        service.shutdown()


@pytest.mark.parametrize("name", SERVERS)
def test_example_survives_leak_slow_call_and_restart(name, database, payments):
    server_class, app, *options = SERVERS[name]
    environment = {"DATABASE_URL": database.shop, "PAYMENT_URL": payments.url, "no_proxy": "*"}
    with server_class(app, SHOP, *options, **environment) as server:
        first, second = (server.post("/orders").json()["id"] for _ in range(2))

        for _ in range(4):  # twice the pool's size
            assert server.post(f"/orders/{first}/receipt").status_code == 202
        server.wait_for_log(f"{find_line('Order.objects.get(')} in send_receipt() was dropped")
        server.wait_for_log("django.db.connection.close()")
        assert {r.status_code for r in server.send_concurrently(6, "GET", f"/orders/{first}")} == {
            200
        }

        with ThreadPoolExecutor() as clients:
            paying = [clients.submit(server.post, f"/orders/{n}/pay") for n in (first, second)]
            assert all(payments.calls.acquire(timeout=20) for _ in paying)
            assert server.get(f"/orders/{first}").status_code == 500
            payments.may_respond.set()
        assert [request.result().status_code for request in paying] == [200, 200]
        report = server.wait_for_log("django.db.utils.OperationalError").rpartition("Error: ")[2]
        assert "held while the application does something else" in report
        assert f"{find_line('transaction.atomic()')} in pay()" in report
        assert f"{find_line('urlopen(')} in charge_card()" in report

        database.restart()
        responses = server.send_concurrently(6, "GET", f"/orders/{second}")
        assert [response.json()["state"] for response in responses] == ["paid"] * 6


def test_preloaded_workers_never_share_connection(database):
    with psycopg.connect(database.shop) as conn:
        cursor = conn.execute(
            "INSERT INTO shop_order (state) SELECT '' FROM generate_series(1, 80) RETURNING id"
        )
        numbers = [number for (number,) in cursor]
    options = "--preload", "--workers", "3", "--threads", "2"
    with (
        Gunicorn("shop.wsgi", SHOP, *options, DATABASE_URL=database.shop) as server,
        ThreadPoolExecutor(8) as clients,
    ):
        responses = clients.map(
            lambda number: server.get(f"/orders/{number}").json()["id"], numbers
        )
        assert list(responses) == numbers


def test_project_without_pool_options_migrates_without_output(database, tmp_path):
    (tmp_path / "plain.py").write_text(
        "from shop.settings import *\nDATABASES['default'] |= {'OPTIONS': {}, 'CONN_MAX_AGE': 60}"
    )
    url = database.url(database.create_database("plain"))
    assert run_manage(url, "migrate", "-v0", "--settings=plain", PYTHONPATH=str(tmp_path)) == ""
    assert database.execute("SELECT count(*) FROM shop_order", database="plain") == [(0,)]


def test_migrations_match_models_and_dumpdata_works(database):
    assert "No changes" in run_manage(database.shop, "makemigrations", "--check", "--dry-run")
    database.execute("INSERT INTO shop_order (state) VALUES ('dumped')", database="shop")
    assert '"state": "dumped"' in run_manage(database.shop, "dumpdata")


@pytest.mark.parametrize("uses_engine", [False, True], ids=["app", "engine"])
@pytest.mark.parametrize("start_method", [None, "fork", "forkserver"])
def test_test_runner_uses_and_drops_only_test_databases(
    database, start_method, uses_engine, tmp_path
):
    # A mirror, and a query at start-up, each leave a pool that the runner does not know about.
    (tmp_path / "mirror_settings.py").write_text(
        "import multiprocessing\n"
        "from django.test.runner import DiscoverRunner\n"
        "from shop.settings import *\n"
        f"if {uses_engine}:\n"
        "    INSTALLED_APPS.remove('poolwarden.django')\n"
        "    DATABASES['default']['ENGINE'] = 'poolwarden.django.postgresql'\n"
        "DATABASES['replica'] = DATABASES['default'] | {'TEST': {'MIRROR': 'default'}}\n"
        "TEST_RUNNER = 'mirror_settings.Runner'\n"
        "class Runner(DiscoverRunner):\n"
        "    def setup_databases(self, **options):\n"
        "        from django.db import connections\n"
        f"        multiprocessing.set_start_method({start_method!r}, force=True)\n"
        "        connections['default'].ensure_connection()\n"
        "        return super().setup_databases(**options)\n"
        "    def teardown_databases(self, *args, **options):\n"
        "        from django.db import connections\n"
        "        connections['replica'].ensure_connection()\n"
        "        connections['replica'].close()\n"
        "        super().teardown_databases(*args, **options)\n"
    )
    orders = "SELECT count(*) FROM shop_order"
    before = database.execute(orders, database="shop")
    parallel = ["--parallel", "2"] if start_method else []
    output = run_manage(
        database.shop,
        "test",
        "--noinput",
        "--settings=mirror_settings",
        *parallel,
        PYTHONPATH=str(tmp_path),
    )
    assert "Ran 2 tests" in output
    assert database.execute(orders, database="shop") == before
    assert not database.execute("SELECT datname FROM pg_database WHERE datname LIKE 'test%'")
