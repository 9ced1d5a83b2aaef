"""Django with authentication in middleware, for WSGI and ASGI."""

import sys

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.signals import got_request_exception
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.urls import include, path
from psycopg.conninfo import conninfo_to_dict

from benchmarks.incidents.applications import faults

address = conninfo_to_dict(faults.DATABASE_URL)
sizes = {"min_size": faults.POOL_SIZE, "max_size": faults.POOL_SIZE}
settings.configure(
    ALLOWED_HOSTS=["*"],
    ROOT_URLCONF=__name__,
    MIDDLEWARE=[f"{__name__}.create_authenticator"],
    DATABASES={
        "default": {
            "ENGINE": "poolwarden.django.postgresql",
            "NAME": address["dbname"],
            **{key.upper(): address[key] for key in ("user", "host", "port")},
            "OPTIONS": {"pool": sizes | {"timeout": faults.POOL_TIMEOUT}},
        }
    },
)
got_request_exception.connect(lambda **_: faults.record_error(sys.exception()), weak=False)


def execute(sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchall() if cursor.description else None


def create_authenticator(get_response):
    def authenticate(request):
        request.seconds = float(request.GET.get("seconds", 0))
        if request.path.startswith("/shops/") and not request.path.endswith("/thumbnail"):
            # In autocommit, only a session-level lock pins the checkout.
            execute(faults.AUTHENTICATE.replace("_xact", ""))
        return get_response(request)

    return authenticate


def items(request, shop):
    faults.list_items(execute)
    return HttpResponse()


def pay(request, shop):
    faults.call_gateway(request.seconds)
    return HttpResponse()


def chat(request, shop):
    is_asgi = hasattr(request, "scope")
    generate = faults.generate_tokens_async if is_asgi else faults.generate_tokens
    return StreamingHttpResponse(generate(request.seconds))


async def quote(request, shop):
    await faults.call_gateway_async(request.seconds)
    return HttpResponse()


def events(request, shop):
    execute("LISTEN orders")
    faults.call_gateway(request.seconds)
    return HttpResponse()


def audit(request, shop):
    faults.audit_log.warning("viewed for %s", request.seconds)
    return HttpResponse()


def export(request, shop):
    execute(faults.SELECT_EXPORT)
    return HttpResponse()


def report(request, shop):
    execute(f"SELECT pg_sleep({request.seconds})")
    return HttpResponse()


def catalog(request, shop):
    faults.load_each_item(execute, request.seconds)
    return HttpResponse()


def post(request, shop):
    with transaction.atomic():
        execute(f"INSERT INTO ledger VALUES ({request.seconds})")
    return HttpResponse()


def sell(request, shop):
    execute(faults.UPDATE_STOCK)
    return HttpResponse()


def thumbnail(request, shop):
    faults.render_thumbnail(request.seconds)
    return HttpResponse()


views = items, pay, chat, quote, events, audit, export, report, catalog, post, sell, thumbnail
urlpatterns = [path("shops/<shop>/", include([path(view.__name__, view) for view in views]))]
wsgi, asgi = get_wsgi_application(), get_asgi_application()
