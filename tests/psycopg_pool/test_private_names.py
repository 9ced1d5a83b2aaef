"""Fails when psycopg_pool removes a private name that `poolwarden.psycopg_pool.private` uses."""

import inspect
import re

import psycopg_pool
import pytest

from poolwarden.psycopg_pool import private

PRIVATE_NAMES = sorted(set(re.findall(r"[pP]ool\.(_[a-z]\w*)", inspect.getsource(private))))


@pytest.mark.parametrize(
    "pool_class", [psycopg_pool.ConnectionPool, psycopg_pool.AsyncConnectionPool]
)
def test_stock_pool_has_each_private_name(pool_class):
    pool = pool_class(open=False)
    assert "_check_open" in PRIVATE_NAMES
    assert [name for name in PRIVATE_NAMES if not hasattr(pool, name)] == []
