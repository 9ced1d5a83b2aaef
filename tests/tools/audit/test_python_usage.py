"""Which of a program's pools and settings files are in use."""

import pytest

COMPOSE = """
services:
  api:
    build: .
    environment: {DATABASE_URL: "postgresql://u:${PASSWORD}@db/x", SETTINGS: /app/live.cfg}
  db: {image: postgres}
"""
ENGINES = """
import os
from fastapi import Depends, FastAPI
from sqlalchemy import NullPool, create_engine
URL = 'postgresql://db/x'
app = FastAPI()
engine = create_engine(URL)
"""
NULL_ENGINE = "other = create_engine(URL, poolclass=NullPool)\ndef use(): other.connect()\n"
WRAPPER = "class Store:\n  def __init__(self): self.engine = create_engine(URL)\n"
WSGI = "import os\nos.environ.setdefault('DJANGO_SETTINGS_MODULE', 'site1.settings')"
POSTGRES = "{'default': {'ENGINE': 'django.db.backends.postgresql', 'HOST': 'db'}}"
SQLITE = "DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3'}}"


@pytest.fixture
def audit_command(audit):
    def audit_files(command, files, build=""):
        dockerfile = f"FROM python\n{build}\nCMD {command}"
        return audit({"compose.yml": COMPOSE, "Dockerfile": dockerfile, **files})

    return audit_files


def list_sizes(result):
    return [(pool["pool_size"]["value"], pool["pool_size"]["certain"]) for pool in result.pools]


@pytest.mark.parametrize(
    ("code", "expected_sizes"),
    [
        (NULL_ENGINE + "@q.task\ndef job(): use()\n@app.get('/')\ndef f(): job.delay()", [15]),
        (NULL_ENGINE + "@app.get('/')\ndef f(): use()", [15, "unlimited"]),
        (NULL_ENGINE + "Session = Annotated[int, Depends(use)]", [15, "unlimited"]),
        (WRAPPER + "a = Store()\nb = Store()", [15, 15, 15]),
        (WRAPPER + "  def __new__(cls): ...\na = Store()\nb = Store()", [15, 15]),
    ],
)
def test_engines_in_use_are_counted(audit_command, code, expected_sizes):
    result = audit_command("uvicorn main:app", {"main.py": ENGINES + code})
    assert [size for size, _ in list_sizes(result)] == expected_sizes


def test_pool_behind_undecided_url_is_uncertain(audit_command):
    code = "import vault\nread_url = vault.get()\nif read_url:\n  create_engine(URL, pool_size=1)"
    result = audit_command("uvicorn main:app", {"main.py": ENGINES + code})
    assert list_sizes(result) == [(15, True), (11, False)]


@pytest.mark.parametrize(
    "settings",
    [
        "import os\nfrom urllib.parse import parse_qsl, urlparse\n"
        "u = urlparse(os.environ['DATABASE_URL'])\n"
        "DATABASES = {'default': {'ENGINE': 'django.db.backends.postgresql', "
        "'HOST': u.hostname, 'OPTIONS': dict(parse_qsl(u.query))}}",
        "from configurations import Configuration\nclass Live(Configuration):\n"
        f"  @property\n  def DATABASES(self): return {POSTGRES}",
    ],
)
def test_computed_databases_are_certain(audit_command, settings):
    files = {"site1/wsgi.py": WSGI, "site1/settings.py": settings}
    assert list_sizes(audit_command("gunicorn site1.wsgi", files)) == [(1, True)]


@pytest.mark.parametrize("build", ["", "RUN ln -s settings.py.docker site1/settings.py"])
def test_missing_settings_module_is_read_from_its_source(audit_command, build):
    files = {"site1/wsgi.py": WSGI, "site1/common.py": SQLITE}
    files["site1/settings.py.docker"] = f"DATABASES = {POSTGRES}"
    result = audit_command("gunicorn site1.wsgi", files, build)
    assert (list_sizes(result), list(result.servers)) == ([(1, True)], ["db"])
    assert ("is missing" in result.unknowns) == (not build)


def test_sqlite_in_substitute_settings_is_uncertain(audit_command):
    files = {"site1/wsgi.py": WSGI, "site1/common.py": SQLITE}
    result = audit_command("gunicorn site1.wsgi", files)
    assert (list_sizes(result), list(result.servers)) == ([(1, False)], ["db"])


@pytest.mark.parametrize(
    ("call", "expected_size"),
    [
        ("from_pyfile('live.cfg')", (13, True)),
        ("from_envvar('SETTINGS')", (13, True)),
        ("from_envvar('UNSET', silent=True)", (15, True)),
        ("from_pyfile('absent.cfg')", (15, False)),
    ],
)
def test_flask_configuration_file_is_read(audit, call, expected_size):
    main = "import flask, flask_sqlalchemy\napp = flask.Flask('a')\n"
    files = {
        "compose.yml": COMPOSE if "envvar" in call else COMPOSE.replace("live.cfg", "x"),
        "Dockerfile": "FROM python\nCMD gunicorn main:app",
        "main.py": f"{main}app.config.{call}\nflask_sqlalchemy.SQLAlchemy(app)",
        "live.cfg": "SQLALCHEMY_ENGINE_OPTIONS = {'pool_size': 3}",
    }
    assert list_sizes(audit(files)) == [expected_size]


def test_worker_count_comes_from_field_default(audit_command):
    code = """
import celery, pydantic, pydantic_settings
class Settings(pydantic_settings.BaseSettings):
    WORKER_CONCURRENCY: int = pydantic.Field(default=3)
app = celery.Celery()
app.conf.update(worker_concurrency=Settings().WORKER_CONCURRENCY)
"""
    workers = audit_command("celery -A main worker", {"main.py": ENGINES + code}).pools[0][
        "workers"
    ]
    assert (workers["value"], workers["certain"]) == (3, True)


def test_driver_is_cited_where_it_connects(audit_command):
    code = "import psycopg2\nfrom tortoise import Tortoise\n\nTortoise.init()"
    result = audit_command("uvicorn main:app", {"main.py": code})
    assert (result.pools[0]["library"], result.get_location("pool_size")) == (
        "tortoise",
        "main.py:4",
    )


def test_setting_is_read_through_proxy(audit_command):
    code = """
class Limits: size = 2
class Proxy:
    def __getattr__(self, name): return getattr(Limits(), name)
create_engine(URL, pool_size=Proxy().size)
"""
    result = audit_command("uvicorn main:app", {"main.py": ENGINES + code})
    assert list_sizes(result) == [(15, True), (12, True)]
