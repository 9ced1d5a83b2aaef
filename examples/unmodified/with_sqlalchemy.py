"""Flask and SQLAlchemy."""

import os
from urllib.request import urlopen

from flask import Flask
from sqlalchemy import create_engine, make_url, text
from sqlalchemy.orm import Session

url = make_url(os.environ["DATABASE_URL"]).set(drivername="postgresql+psycopg")
engine = create_engine(url, pool_size=2, max_overflow=0, pool_timeout=1)
app = Flask(__name__)


@app.get("/order")
def create_order():
    with Session(engine) as session, session.begin():
        session.execute(text("INSERT INTO orders DEFAULT VALUES"))
        urlopen(os.environ["PAYMENTS_URL"]).close()
    return "ordered"


@app.get("/pool")
def describe_pool():
    with Session(engine) as session:
        session.execute(text("SELECT 1"))
    return type(engine.pool).__module__
