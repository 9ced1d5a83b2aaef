"""Flask-SQLAlchemy, with authentication in a blueprint's `before_request` hook."""

from flask import Blueprint, Flask, Response, request, stream_with_context
from flask_sqlalchemy import SQLAlchemy
from sqlalchemy import exc, text
from sqlalchemy.orm import Session

from benchmarks.incidents.applications import faults

app = Flask(__name__)
app.config.update(
    SQLALCHEMY_DATABASE_URI=faults.DATABASE_URL, SQLALCHEMY_ENGINE_OPTIONS=faults.ENGINE_OPTIONS
)
db = SQLAlchemy(app)
private, public = Blueprint("private", __name__), Blueprint("public", __name__)


def execute(sql):
    return db.session.execute(text(sql))


def get_seconds():
    return float(request.args["seconds"])


def write_audit_row():
    with db.engine.connect() as conn:
        conn.execute(text("SELECT 1"))


@private.before_request
def authenticate():
    execute(faults.AUTHENTICATE)


@app.errorhandler(exc.TimeoutError)
def handle_timeout(error):
    faults.record_error(error)
    return "", 503


@private.get("/items")
def list_items(shop):
    faults.list_items(execute)
    return ""


@private.get("/pay")
def pay(shop):
    faults.call_gateway(get_seconds())
    return ""


@private.get("/chat")
def chat(shop):
    def generate_reply():
        try:
            authenticate()  # Flask has removed the view's session by now
        except exc.TimeoutError as error:
            faults.record_error(error)
        else:
            yield from faults.generate_tokens(get_seconds())

    return Response(stream_with_context(generate_reply()))


@private.get("/events")
def subscribe(shop):
    execute("LISTEN orders")
    faults.call_gateway(get_seconds())
    return ""


@private.get("/audit")
def audit(shop):
    faults.audit_log.warning("viewed for %s", get_seconds())
    return ""


@private.get("/export")
def export(shop):
    execute(faults.SELECT_EXPORT).all()
    return ""


@private.get("/report")
def report(shop):
    execute(f"SELECT pg_sleep({get_seconds()})")
    return ""


@private.get("/catalog")
def catalog(shop):
    faults.load_each_item(execute, get_seconds())
    return ""


@private.get("/post")
def post(shop):
    execute(f"INSERT INTO ledger VALUES ({get_seconds()})")
    db.session.commit()
    return ""


@private.get("/sell")
def sell(shop):
    execute(faults.UPDATE_STOCK)
    return ""


@private.get("/refund")
def refund(shop):
    faults.call_gateway(0.2)
    write_audit_row()
    return ""


@private.get("/append")
def append(shop):
    faults.append_under_lock(execute, write_audit_row)
    return ""


@public.get("/thumbnail")
def thumbnail(shop):
    faults.render_thumbnail(get_seconds())
    return ""


@public.get("/webhook")
def receive_webhook(shop):
    faults.leaked_sessions.append(session := Session(db.engine))
    session.execute(text(faults.AUTHENTICATE))
    return ""


for blueprint in (private, public):
    app.register_blueprint(blueprint, url_prefix="/shops/<shop>")
