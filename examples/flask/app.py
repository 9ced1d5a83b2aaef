"""A shop on Flask-SQLAlchemy, with two mistakes to try.

DATABASE_URL=postgresql://app@db/shop gunicorn app:app --chdir examples/flask --threads 8
"""

import os
import time

from flask import Flask, request
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import exc, select
from sqlalchemy.orm import Mapped, mapped_column

app = Flask(__name__)
app.config["SQLALCHEMY_DATABASE_URI"] = os.environ["DATABASE_URL"]
app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {
    "plugins": ["poolwarden"],
    "pool_size": 2,  # small, so that it is easy to exhaust
    "max_overflow": 0,
    "pool_timeout": float(os.environ.get("POOL_TIMEOUT", 2)),
    "poolwarden": {"leak_threshold": 5},
}
db = SQLAlchemy(app)


class Order(db.Model):
    __tablename__ = "orders"
    id: Mapped[int] = mapped_column(primary_key=True)
    state: Mapped[str] = mapped_column(default="open")

    def view(self):
        return {"id": self.id, "state": self.state}


with app.app_context():
    db.create_all()  # under --preload, this uses the pool before the fork


@app.errorhandler(exc.TimeoutError)
def unavailable(error):
    app.logger.warning("%s", error)  # the cause, the call site and the fix
    return {"detail": "Service Unavailable"}, 503, {"Retry-After": "1"}


def find_order(order_id):
    return db.get_or_404(Order, order_id)


def charge_card():
    seconds = request.args.get("seconds", 3, type=float)
    time.sleep(min(seconds, 10))  # stands for a call to a payment provider


@app.post("/orders")
def create():
    db.session.add(order := Order())
    db.session.commit()
    return order.view()


@app.get("/orders/<int:order_id>")
def read(order_id):
    return find_order(order_id).view()


@app.post("/orders/<int:order_id>/pay")
def pay(order_id):
    order = find_order(order_id)
    charge_card()  # after only a read, other requests can use the connection meanwhile
    order.state = "paid"
    db.session.commit()
    return order.view()


@app.post("/mistakes/pay/<int:order_id>")
def pay_in_transaction(order_id):
    order = find_order(order_id)
    order.state = "charging"
    db.session.flush()  # an uncommitted write pins the connection: commit here instead
    charge_card()
    order.state = "paid"
    db.session.commit()
    return order.view()


@app.post("/mistakes/leak")
def leak():
    db.engine.connect().execute(select(Order))  # never closed
    return {}
