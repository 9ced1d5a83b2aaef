"""Runs requests on mysqlclient, and prints the results. Reads the settings and SQL as JSON."""

import json
import sys

import django
from django.conf import settings
from django.db import connection, transaction
from MySQLdb.cursors import DictCursor

from tests.django.queries import fetch_value, simulate_request


def change_attributes(raw):
    raw.cursorclass = DictCursor
    raw.converter.clear()


database, requests = json.load(sys.stdin)
settings.configure(INSTALLED_APPS=["poolwarden.django"], DATABASES={"default": database})
django.setup()
assert connection.Database.__name__ == "MySQLdb"
results = []
for sql in requests:
    with simulate_request(), transaction.atomic():
        results.append(fetch_value(sql) if sql else change_attributes(connection.connection))
json.dump([results, connection.pool.snapshot().counters.opened], sys.stdout)
