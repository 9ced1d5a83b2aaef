"""The Django project of every Django row. Settings are global, so rows add database aliases."""

import functools
import itertools

import django
from django.conf import settings
from django.db import connections, models
from django.http import JsonResponse
from django.urls import path
from psycopg.conninfo import conninfo_to_dict

from benchmarks.speed.environment import Environment

OUR_ENGINE, STOCK_ENGINE = "poolwarden.django.postgresql", "django.db.backends.postgresql"
_CONNECTION_KEYS = {"NAME": "dbname", "USER": "user", "HOST": "host", "PORT": "port"}
_alias_numbers = itertools.count()


@functools.cache
def load_model():
    settings.configure(DATABASES={"default": {}}, ALLOWED_HOSTS=["*"], ROOT_URLCONF=__name__)
    django.setup()

    class Account(models.Model):
        owner = models.TextField()
        balance = models.BigIntegerField()

        class Meta:
            app_label, db_table = "bank", "accounts"

    return Account


def add_database(environment: Environment, engine: str, pool: dict | None, **overrides) -> str:
    """Return a new alias, whose pool closes with `environment`."""
    load_model()
    parameters, alias = conninfo_to_dict(environment.url), f"db_{next(_alias_numbers)}"
    database = {name: parameters[key] for name, key in _CONNECTION_KEYS.items()}
    database |= {"ENGINE": engine, "OPTIONS": {"pool": pool} if pool else {}, **overrides}
    connections.settings[alias] = connections.configure_settings({"default": database})["default"]
    environment.callback(connections.settings.pop, alias)
    environment.callback(connections[alias].close_pool)
    return alias


def get_account(request, alias, number):
    return JsonResponse({"owner": load_model().objects.using(alias).get(pk=number).owner})


urlpatterns = [path("<alias>/accounts/<int:number>", get_account)]
