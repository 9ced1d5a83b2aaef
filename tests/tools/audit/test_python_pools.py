"""Pool sizes in Python source."""

from pathlib import Path
from textwrap import dedent

import pytest

COMPOSE = """
services:
  api:
    build: .
    environment: {POOL: "33", APP_DB__SIZE: "34", DATABASE_URL: "postgresql://u:hunter2@db/x"}
  db: {image: postgres}
"""
DOCKERFILE = "FROM python\nCMD uvicorn main:app"
IMPORTS = (
    "import os, asyncpg, poolwarden, psycopg_pool, sqlalchemy as sa\nURL = 'postgresql://db/x'\n"
)


@pytest.fixture
def audit_code(audit):
    def audit_main(code, **modules):
        files = {f"{name}.py": text for name, text in modules.items()}
        main = IMPORTS + dedent(code).lstrip("\n")
        return audit({"compose.yml": COMPOSE, "Dockerfile": DOCKERFILE, "main.py": main, **files})

    return audit_main


@pytest.mark.parametrize(
    ("code", "expected_sizes"),
    [
        ("sa.create_engine(URL)", [15]),
        ("sa.create_engine(URL, pool_size=20, max_overflow=0)", [20]),
        ("sa.create_engine(URL, pool_size=0)", ["unlimited"]),
        ("sa.create_engine(URL, max_overflow=-1)", ["unlimited"]),
        ("sa.create_engine(URL, poolclass=sa.pool.NullPool)", ["unlimited"]),
        ("sa.create_engine(URL + '?plugin=poolwarden&poolwarden_max_size=7')", [7]),
        ("from sqlalchemy.ext.asyncio import create_async_engine as e\ne(URL, pool_size=2)", [12]),
        ("o = {'pool_size': 1}\no.update(max_overflow=2)\nsa.create_engine(URL, **o)", [3]),
        ("sa.create_engine(URL, **({'pool_size': 1} | dict(max_overflow=2 * 3)))", [7]),
        ("from databases import Database\nDatabase(URL, max_size=8)", [8]),
        ("psycopg_pool.ConnectionPool(URL)", [4]),
        ("psycopg_pool.AsyncConnectionPool(URL, min_size=9)", [9]),
        ("psycopg_pool.NullConnectionPool(URL, max_size=0)", ["unlimited"]),
        ("poolwarden.Pool[int](URL)", [10]),
        (
            "from poolwarden.psycopg_pool import ConnectionPool\nConnectionPool(URL, max_size=6)",
            [6],
        ),
        ("async def start():\n  return await asyncpg.create_pool(URL, max_size=25)", [25]),
        ("from psycopg2 import pool\npool.ThreadedConnectionPool(1, 12, URL)", [12]),
        ("poolwarden.Pool(URL, max_size=int(os.environ['POOL']))", [33]),
        ("poolwarden.Pool(URL, max_size=int(os.getenv('POOL', 5)))", [33]),
        ("poolwarden.Pool(URL, max_size=int(os.getenv('UNSET') or 6))", [6]),
        ("poolwarden.Pool(URL, max_size=50 if 'UNSET' in os.environ else 2)", [2]),
        ("import environ\npoolwarden.Pool(URL, max_size=environ.Env().int('POOL', 1))", [33]),
        ("import environ\npoolwarden.Pool(URL, max_size=environ.Env(N=(int, 8))('N'))", [8]),
        (
            "from decouple import config\npoolwarden.Pool(URL, max_size=config('N', 3, cast=int))",
            [3],
        ),
        ("def f(n=1):\n  return poolwarden.Pool(URL, max_size=n)\na = f(3)\nb = f(n=4)", [3, 4]),
        ("def f():\n  return poolwarden.Pool(URL)\na = f()\nb = f()", [10, 10]),
        ("@cache\ndef f():\n  return poolwarden.Pool(URL)\na = f()\nb = f()", [10]),
        ("for n in range(5):\n  try: poolwarden.Pool(URL); break\n  except: pass", [10]),
        ("for n in (2, 3):\n  poolwarden.Pool(URL, max_size=n)", [2, 3]),
        ("for n in range(3):\n  poolwarden.Pool(URL)", [10, 10, 10]),
        ("pools = [poolwarden.Pool(URL) for _ in range(2)]", [10, 10]),
        ("if f():\n  poolwarden.Pool(URL, max_size=2)\nelse:\n  poolwarden.Pool(URL)", [10]),
        ("if os.getenv('UNSET'):\n  poolwarden.Pool(URL, max_size=99)\npoolwarden.Pool(URL)", [10]),
        ("import multiprocessing\nmultiprocessing.Pool(50)\npoolwarden.Pool(URL)", [10]),
    ],
)
def test_constructor_call_gives_pool_size(audit_code, code, expected_sizes):
    result = audit_code(code)
    assert [row[1] for row in result.list_rows()] == expected_sizes
    assert result.unknowns == ""


def test_size_from_environment_cites_deployment_file(audit_code):
    result = audit_code("poolwarden.Pool(URL, max_size=int(os.getenv('POOL', 5)))")
    assert result.get_location("pool_size") == "compose.yml:4"
    assert "hunter2" not in str(result.report)


@pytest.mark.parametrize(
    ("settings", "expression", "expected_size"),
    [
        ("class S(BaseSettings):\n  pool: int = 5", "S().pool", 33),
        ("class S(BaseSettings):\n  other: int = Field(default=5)", "S().other", 5),
        ("class S(BaseSettings):\n  n: int = Field(5, alias='POOL')", "S().n", 33),
        ("class S(BaseSettings, env_prefix='x_'):\n  pool: int = 5", "S().pool", 5),
        (
            "class D(BaseModel):\n  size: int = 1\nclass S(BaseSettings):\n  db: D = D()\n"
            "  model_config = dict(env_prefix='APP_', env_nested_delimiter='__')",
            "S().db.size",
            34,
        ),
        (
            "class S(BaseSettings):\n  pool: int\n  @property\n  def n(self): return self.pool + 1",
            "S().n",
            34,
        ),
    ],
)
def test_pydantic_field_reads_environment(audit_code, settings, expression, expected_size):
    imports = "from pydantic import BaseModel, Field\nfrom pydantic_settings import BaseSettings\n"
    code = f"from config import S\npoolwarden.Pool(URL, max_size={expression})"
    assert audit_code(code, config=imports + settings).list_rows()[0][1] == expected_size


def test_argument_is_traced_to_caller_in_another_module(audit_code):
    database = """
        from sqlalchemy import create_engine
        class Database:
            def __init__(self, url, **options):
                self.engine = create_engine(url, max_overflow=0, **options)
    """
    code = "from database import Database\ndef create_app():\n  Database(URL, pool_size=41)"
    result = audit_code(code, database=database)
    assert (result.servers, result.get_location("pool_size")) == ({"db": (41, 97)}, "main.py:5")


@pytest.mark.parametrize(
    "code",
    [
        "poolwarden.Pool(URL, max_size=load_size())",
        "poolwarden.Pool(URL, **load_options())",
        "sa.create_engine(URL, pool=create_pool_object())",
        "import flask_sqlalchemy\nflask_sqlalchemy.SQLAlchemy()\napp.config.from_envvar('X')",
        "sa.create_engine('sqlite://')",
        "poolwarden.Pool(URL, max_size=int(os.environ['UNSET']))",
        "poolwarden.Pool(URL, max_size=os.cpu_count())",
        "poolwarden.Pool(URL, max_size=10 ** 400)",
        "for tenant in load_tenants():\n  poolwarden.Pool(URL)",
        "pools = {t: poolwarden.Pool(URL) for t in load_tenants()}",
        "def f(n): return f(n)\npoolwarden.Pool(URL, max_size=f(1))",
        "import psycopg\npsycopg.connect(URL)",
        "def f():\n  engine = sa.create_engine(URL)\n  engine.connect()",
    ],
)
def test_unresolved_size_prevents_a_passing_verdict(audit_code, code):
    result = audit_code(code)
    assert result.report["can_exhaust"] is None
    assert "main.py" in result.unknowns


def test_source_is_never_executed(audit_code):
    audit_code("open('marker', 'w').close()\npoolwarden.Pool(URL, max_size=open('marker', 'w'))")
    assert not Path("marker").exists()


def test_pool_counts_only_for_services_that_import_it(audit):
    compose = """
        services:
          api: {build: ., command: "uvicorn shop.api:app"}
          jobs: {build: ., command: "python -m shop.jobs"}
    """
    files = {"compose.yml": compose, "Dockerfile": "FROM python", "shop/__init__.py": ""}
    files |= {"shop/api.py": "from . import small", "shop/jobs.py": "from shop.large import pool"}
    for name, size in (("small", 2), ("large", 30), ("unused", 500)):
        files[f"shop/{name}.py"] = f"from poolwarden import Pool\npool = Pool(url, max_size={size})"
    result = audit(files)
    assert result.list_rows() == [("api", 2, 1, 1), ("jobs", 30, 1, 1)]
    assert "shop/unused.py" in result.unknowns


def test_flask_sqlalchemy_reads_engine_options_and_binds(audit_code):
    config = """
        class Config:
            SQLALCHEMY_DATABASE_URI = "postgresql://db/x"
            SQLALCHEMY_ENGINE_OPTIONS = {"pool_size": 30}
            SQLALCHEMY_BINDS = {"reports": "postgresql://replica/x"}
    """
    result = audit_code(
        "from flask_sqlalchemy import SQLAlchemy\ndb = SQLAlchemy(app)", config=config
    )
    assert result.servers == {"db": (40, 97), "replica": (15, None)}


def test_budget_caps_python_pool(audit):
    code = "from poolwarden import Pool\nPool('postgresql://db/x', max_size=20, budget=60)"
    result = audit({"app.py": code}, instances=30, workers=2, max_connections=100)
    assert (result.servers, result.rules) == ({"db": (60, 97)}, ["budget_too_small"])


POSTGRESQL = "'ENGINE': 'django.db.backends.postgresql', 'HOST': 'db'"
POOLWARDEN = "'ENGINE': 'poolwarden.django.postgresql', 'HOST': 'db'"


@pytest.fixture
def audit_django(audit):
    def audit_settings(settings, command="gunicorn shop.wsgi --threads 8", files=()):
        wsgi = "import os\nos.environ.setdefault('DJANGO_SETTINGS_MODULE', 'shop.settings')"
        project = {"shop/__init__.py": "", "shop/wsgi.py": wsgi, "shop/settings.py": settings}
        dockerfile = f"FROM python\nCMD {command}"
        return audit({"compose.yml": COMPOSE, "Dockerfile": dockerfile, **project, **dict(files)})

    return audit_settings


@pytest.mark.parametrize(
    ("database", "expected_size"),
    [
        (POSTGRESQL, 8),
        (f"{POSTGRESQL}, 'OPTIONS': {{'pool': True}}", 4),
        (f"{POSTGRESQL}, 'OPTIONS': {{'pool': False}}", 8),
        (f"{POSTGRESQL}, 'OPTIONS': {{'pool': {{'max_size': 20}}}}", 20),
        (f"{POOLWARDEN}, 'OPTIONS': {{'pool': {{'max_size': 20}}}}", 20),
        (POOLWARDEN, 100),
        ("**dj_database_url.config()", 8),
    ],
)
def test_django_alias_gives_pool_size(audit_django, database, expected_size):
    result = audit_django(f"import dj_database_url\nDATABASES = {{'default': {{{database}}}}}")
    assert (result.servers["db"][0], result.unknowns) == (expected_size, "")


@pytest.mark.parametrize(
    ("command", "expected_peak", "expected_rules"),
    [
        ("gunicorn shop.wsgi -w 3", 3, []),
        ("gunicorn shop.wsgi -k gevent", 1000, ["oversubscribed"]),
        ("gunicorn shop.wsgi -k uvicorn.workers.UvicornWorker", "unlimited", ["unbounded_pool"]),
        ("uvicorn shop.wsgi:app --limit-concurrency 50", 50, []),
        ("celery -A shop.wsgi worker -P threads -c 40", 40, []),
    ],
)
def test_django_without_pool_opens_one_connection_per_request(
    audit_django, command, expected_peak, expected_rules
):
    result = audit_django(f"DATABASES = {{'default': {{{POSTGRESQL}}}}}", command)
    assert (result.servers["db"][0], result.rules) == (expected_peak, expected_rules)


def test_django_settings_variable_selects_module_that_extends_base(audit_django):
    base = "import environ\nDATABASES = {'default': environ.Env().db()}"
    production = """
        import copy
        from .settings import *
        DATABASES["default"].setdefault("OPTIONS", {})["pool"] = {"max_size": 25}
        DATABASES["replica"] = copy.deepcopy(DATABASES["default"])
        DATABASES["replica"]["HOST"] = "replica"
        DATABASES["replica"]["OPTIONS"]["pool"]["max_size"] = 5
    """
    command = "DJANGO_SETTINGS_MODULE=shop.live gunicorn shop.wsgi"
    result = audit_django(base, command, {"shop/live.py": production})
    assert result.servers == {"db": (25, 97), "replica": (5, None)}


def test_django_pool_outside_options_is_reported(audit_django):
    result = audit_django(f"DATABASES = {{'default': {{{POSTGRESQL}, 'pool': True}}}}")
    assert result.rules == ["ignored_setting"]


def test_sqlite_default_does_not_hide_url_from_missing_env_file(audit):
    code = "import os, sqlalchemy\nsqlalchemy.create_engine(os.getenv('URL', 'sqlite://'))"
    files = {"Dockerfile": DOCKERFILE, "main.py": code}
    closed = audit(files | {"compose.yml": "services: {api: {build: .}}"})
    opened = audit({"compose.yml": "services: {api: {build: ., env_file: .env}}"})
    assert [r.pools[0]["server"] for r in (closed, opened)] == ["in-process", "unknown host"]


def test_settings_with_gunicorn_file_report_cpu_dependent_workers(audit):
    files = {
        "settings.py": f"DATABASES = {{'a': {{{POSTGRESQL}, 'OPTIONS': {{'pool': True}}}}}}",
        "gunicorn.conf.py": "import os\nworkers = 2 * os.cpu_count() + 1",
    }
    result = audit(files, *files)
    assert result.list_rows()[0][1:3] == (4, 3)
    assert "conf.py:2: workers was counted as 3, but it depends on the CPU count" in result.unknowns
    assert audit(files, *files, cpu_count=4).list_rows()[0][1:3] == (4, 9)


def test_pool_in_unreferenced_function_is_listed_but_not_counted(audit_code):
    database = """
        import poolwarden
        def open_main(): return poolwarden.Pool("postgresql://db/x", max_size=3)
        def open_for_scripts(): return poolwarden.Pool("postgresql://db/x", max_size=50)
    """
    result = audit_code("from database import open_main", database=database)
    assert result.servers == {"db": (3, 97)}
    assert "never refers to open_for_scripts()" in result.unknowns


def test_flask_engine_options_include_later_assignment(audit_code):
    code = """
        import flask, flask_sqlalchemy
        app = flask.Flask(__name__)
        app.config["SQLALCHEMY_ENGINE_OPTIONS"] = {"max_overflow": 0}
        app.config["SQLALCHEMY_ENGINE_OPTIONS"]["pool_size"] = 44
        flask_sqlalchemy.SQLAlchemy(app)
    """
    assert audit_code(code).servers == {"db": (44, 97)}


def test_conditional_django_alias_is_counted_but_uncertain(audit_django):
    settings = """
        import environ
        env = environ.Env()
        DATABASES = {"default": env.db()}
        if has_replica():
            DATABASES["replica"] = env.db_url_config("postgresql://replica/x")
    """
    result = audit_django(settings)
    assert result.servers == {"db": (8, 97), "replica": (8, None)}
    assert "the alias replica is defined conditionally" in result.unknowns
