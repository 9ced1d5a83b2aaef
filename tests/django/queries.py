"""Helpers that run SQL and simulated requests through Django."""

import contextlib

from django.core import signals
from django.db import connection

PID = "SELECT pg_backend_pid()"


def fetch_value(sql, params=None, *, wrapper=connection):
    with wrapper.cursor() as cursor:
        cursor.execute(sql, params)
        return cursor.fetchone()[0] if cursor.description else None


@contextlib.contextmanager
def simulate_request():
    signals.request_started.send(None)
    try:
        yield
    finally:
        signals.request_finished.send(None)
