"""Celery tasks on a thread pool, with a scoped session and authentication in their base class."""

import os

from celery import Celery, Task
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from benchmarks.incidents.applications import faults
from benchmarks.incidents.applications.servers import configure_broker

engine = create_engine(faults.DATABASE_URL, **faults.ENGINE_OPTIONS)
session = scoped_session(sessionmaker(engine))


def execute(sql):
    return session.execute(text(sql))


def write_audit_row():
    with engine.connect() as conn:
        conn.execute(text("SELECT 1"))


class ShopTask(Task):
    is_public = False

    def before_start(self, task_id, args, kwargs):
        if not self.is_public:
            execute(faults.AUTHENTICATE)

    def on_failure(self, error, task_id, args, kwargs, info):
        faults.record_error(error)

    def after_return(self, status, result, task_id, args, kwargs, info):
        session.remove()
        (faults.STATE_DIRECTORY / task_id).touch()


app = Celery(task_cls=ShopTask)
configure_broker(app, os.environ["QUEUE_DATABASE_URL"])


@app.task(name="shop.items")
def list_items(shop, seconds):
    for _ in range(20 if seconds else 1):  # under load, longer than fetching a message
        faults.list_items(execute)


@app.task(name="shop.pay")
def pay(shop, seconds):
    faults.call_gateway(seconds)


@app.task(name="shop.audit")
def audit(shop, seconds):
    faults.audit_log.warning("viewed for %s", seconds)


@app.task(name="shop.export")
def export(shop, seconds):
    execute(faults.SELECT_EXPORT).all()


@app.task(name="shop.report")
def report(shop, seconds):
    execute(f"SELECT pg_sleep({seconds})")


@app.task(name="shop.catalog")
def catalog(shop, seconds):
    faults.load_each_item(execute, seconds)


@app.task(name="shop.post")
def post(shop, seconds):
    execute(f"INSERT INTO ledger VALUES ({seconds})")
    session.commit()


@app.task(name="shop.sell")
def sell(shop, seconds):
    execute(faults.UPDATE_STOCK)


@app.task(name="shop.refund")
def refund(shop, seconds):
    faults.call_gateway(0.2)
    write_audit_row()


@app.task(name="shop.append")
def append(shop, seconds):
    faults.append_under_lock(execute, write_audit_row)


@app.task(name="shop.thumbnail", is_public=True)
def thumbnail(shop, seconds):
    faults.render_thumbnail(seconds)


@app.task(name="shop.webhook", is_public=True)
def receive_webhook(shop, seconds):
    faults.leaked_sessions.append(leaked := Session(engine))
    leaked.execute(text(faults.AUTHENTICATE))
