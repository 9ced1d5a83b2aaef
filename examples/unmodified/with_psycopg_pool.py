"""Flask and psycopg_pool."""

import os
from urllib.request import urlopen

from flask import Flask
from psycopg_pool import ConnectionPool

pool = ConnectionPool(os.environ["DATABASE_URL"], min_size=2, timeout=1, open=True)
app = Flask(__name__)


@app.get("/order")
def create_order():
    with pool.connection() as connection:
        connection.execute("INSERT INTO orders DEFAULT VALUES")
        urlopen(os.environ["PAYMENTS_URL"]).close()
    return "ordered"


@app.get("/pool")
def describe_pool():
    with pool.connection() as connection:
        connection.execute("SELECT 1")
    return type(pool).__module__
