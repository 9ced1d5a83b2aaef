"""Django, with its own pool."""

import os
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen

from django.conf import settings
from django.core.wsgi import get_wsgi_application
from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path

url = urlsplit(os.environ["DATABASE_URL"])
settings.configure(
    ALLOWED_HOSTS=["127.0.0.1", "localhost"],
    ROOT_URLCONF=__name__,
    DATABASES={
        "default": {
            "ENGINE": "django.db.backends.postgresql",
            "NAME": url.path[1:],
            "USER": url.username,
            "PASSWORD": unquote(url.password or ""),
            "HOST": url.hostname,
            "PORT": url.port or "",
            "OPTIONS": {"pool": {"min_size": 2, "timeout": 1}},
        }
    },
    LOGGING={
        "version": 1,
        "disable_existing_loggers": False,
        "handlers": {"console": {"class": "logging.StreamHandler"}},
        "root": {"handlers": ["console"]},
    },
)


def create_order(request):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("INSERT INTO orders DEFAULT VALUES")
        urlopen(os.environ["PAYMENTS_URL"]).close()
    return HttpResponse("ordered")


def describe_pool(request):
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")
    return HttpResponse(type(connection.pool).__module__)


urlpatterns = [path("order", create_order), path("pool", describe_pool)]
app = get_wsgi_application()
