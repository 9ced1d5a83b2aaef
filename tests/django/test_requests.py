"""Reports name the view, through Django's real WSGI and ASGI handlers."""

import asyncio
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2 as httpx
import pytest
from asgiref.sync import sync_to_async
from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.wsgi import WSGIHandler
from django.db import OperationalError, connection
from django.http import HttpResponse, StreamingHttpResponse
from django.test import override_settings
from django.urls import path
from django.views import View
from django.views.decorators.cache import never_cache
from django.views.generic import RedirectView

from poolwarden import Lane
from poolwarden.django import lane

holding, go_on = threading.Event(), threading.Event()


def run_query(sql="SELECT 1"):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone()[0]


def pin_checkout():
    run_query("SELECT pg_advisory_lock_shared(2)")


def call_out():
    holding.set()
    go_on.wait(60)  # calling out
    return HttpResponse()


@never_cache
def plain(request):
    pin_checkout()  # plain asks
    return call_out()


async def awaiting(request):
    await sync_to_async(pin_checkout)()  # awaiting asks
    asyncio.get_running_loop().call_soon(holding.set)
    await asyncio.to_thread(go_on.wait, 60)  # awaiting calls out
    return HttpResponse()


class Orders(View):
    def get(self, request):
        pin_checkout()  # Orders asks
        return call_out()


class Generic(RedirectView):
    def get_redirect_url(self):
        pin_checkout()
        call_out()


def slow(request):
    holding.set()
    return HttpResponse(run_query("SELECT pg_advisory_xact_lock(1)"))


@lane("batch")
def export(request):
    return HttpResponse(run_query("SHOW statement_timeout"))


@lane("batch")
async def export_async(request):
    return HttpResponse(await sync_to_async(run_query)("SHOW statement_timeout"))


@lane("batch")
def stream(request):
    return StreamingHttpResponse(map(run_query, ["SELECT ''", "SHOW statement_timeout"]))


@lane("batch")
async def stream_async(request):
    async def rows():
        yield ""
        yield await sync_to_async(run_query)("SHOW statement_timeout")

    return StreamingHttpResponse(rows())


def querying_middleware(get_response):
    def middleware(request):
        run_query()
        return get_response(request)

    return middleware


urlpatterns = [
    *(path(view.__name__, view) for view in (plain, awaiting, slow, export, export_async)),
    *(path(view.__name__, view) for view in (stream, stream_async)),
    *(path(view.__name__, view.as_view()) for view in (Orders, Generic)),
    path("timeout", lambda request: HttpResponse(run_query("SHOW statement_timeout"))),
]
MIDDLEWARE = [f"{__name__}.querying_middleware"]


def find_line(text):
    source = inspect.getsource(inspect.getmodule(find_line)).splitlines()
    return f"test_requests.py:{next(n for n, line in enumerate(source, 1) if text in line)}"


def wsgi(url):
    with httpx.Client(transport=httpx.WSGITransport(WSGIHandler())) as client:
        return client.get(f"http://shop/{url}")


def asgi(url):
    async def get():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(ASGIHandler())) as client:
            return await client.get(f"http://shop/{url}")

    return asyncio.run(get())


@pytest.fixture(params=[wsgi, asgi])
def get(request, django_set_up):
    holding.clear()
    go_on.clear()
    with override_settings(ROOT_URLCONF=__name__):
        yield request.param


def diagnosis_during(get, url, configure, finish=go_on.set, **settings):
    pool = configure(OPTIONS={"pool": {"max_size": 1, "timeout": 20}}, **settings).pool
    with ThreadPoolExecutor(1) as thread:
        response = thread.submit(get, url)
        try:
            assert holding.wait(20), response.result(0)
            while not pool.snapshot().in_use:
                assert not response.done()
            pool.timeout = 0.4
            with pytest.raises(OperationalError) as caught:
                run_query()
        finally:
            finish()
        response.result()
    after = pool.snapshot()
    assert (after.in_use, after.counters.leaks) == (0, 0)
    return caught.value.diagnosis


@pytest.mark.parametrize(
    ("url", "taken_at", "now_at"),
    [
        ("plain", "# plain asks", "# calling out"),
        ("awaiting", "# awaiting asks", "# awaiting calls out"),
        ("Orders", "# Orders asks", "# calling out"),
        ("Generic", "class Generic", "# calling out"),
    ],
)
def test_report_names_the_view_and_where_it_is_now(get, configure, url, taken_at, now_at):
    diagnosis = diagnosis_during(get, url, configure)
    [holder] = diagnosis.holders
    assert diagnosis.cause == "held_idle"
    assert holder.site.endswith(find_line(taken_at))
    assert holder.function.startswith(url)
    assert holder.request == f"GET /{url}"
    assert find_line(now_at) in holder.now_at


def test_view_is_named_under_atomic_requests(get, configure):
    diagnosis = diagnosis_during(get, "plain", configure, ATOMIC_REQUESTS=True)
    [holder] = diagnosis.holders
    assert (diagnosis.cause, holder.function) == ("held_idle", "plain")
    assert holder.in_transaction
    assert find_line("# calling out") in holder.now_at


@pytest.mark.parametrize(
    ("get", "url"), [(wsgi, "plain"), (asgi, "plain"), (asgi, "awaiting")], indirect=["get"]
)
def test_view_is_named_when_middleware_asked_first(get, configure, url):
    with override_settings(MIDDLEWARE=MIDDLEWARE):
        diagnosis = diagnosis_during(get, url, configure)
    [holder] = diagnosis.holders
    assert (diagnosis.cause, holder.function) == ("held_idle", url)
    assert find_line("# calling out" if url == "plain" else "# awaiting calls out") in holder.now_at


def test_view_that_waits_for_a_lock_is_named(get, configure, admin):
    admin.execute("SELECT pg_advisory_lock(1)")
    diagnosis = diagnosis_during(get, "slow", configure, finish=admin.close)
    assert (diagnosis.cause, diagnosis.holders[0].function) == ("lock_wait", "slow")


@pytest.mark.parametrize("middleware", [[], MIDDLEWARE])
@pytest.mark.parametrize(
    ("url", "atomic"), [("export", False), ("export", True), ("export_async", False)]
)
def test_view_runs_in_its_lane_and_the_next_does_not(get, configure, url, atomic, middleware):
    options = {"pool": {"max_size": 1, "lanes": {"batch": Lane(statement_timeout=9)}}}
    configure(OPTIONS=options, ATOMIC_REQUESTS=atomic)
    with override_settings(MIDDLEWARE=middleware):
        assert (get(url).text, get("timeout").text) == ("9s", "0")


@pytest.mark.parametrize(
    ("get", "url"), [(wsgi, "stream"), (asgi, "stream_async")], indirect=["get"]
)
def test_streamed_response_stays_in_its_views_lane(get, configure, url):
    configure(OPTIONS={"pool": {"max_size": 1, "lanes": {"batch": Lane(statement_timeout=9)}}})
    assert (get(url).text, get("timeout").text) == ("9s", "0")
