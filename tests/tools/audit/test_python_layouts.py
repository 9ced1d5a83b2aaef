"""Common layouts of settings, engines and imports, each with the pools that it creates."""

from textwrap import dedent

import pytest

COMPOSE = """
services:
  api:
    build: .
    command: {command}
    environment:
      DATABASE_URL: postgresql://u:p@db/x
      DB_HOST: db
      DB_POOL: "7"
      STAGE: production
      EMPTY: ""
      REPLICAS: postgresql://db/a, postgresql://db/b
    {extra}
  db: {{image: postgres}}
  other: {{image: postgres}}
"""
PRELUDE = "import os\nfrom sqlalchemy import create_engine\nURL = os.environ['DATABASE_URL']\n"
DJANGO_PRELUDE = """
import os, environ, dj_database_url
env = environ.Env()
DATABASES = {'default': env.db()}
"""
WSGI = "import os\nos.environ.setdefault('DJANGO_SETTINGS_MODULE', 'project.settings')"
ENGINE_MODULE = PRELUDE + "engine = create_engine(URL)\ndef build(): pass"
MISSING_ENV_FILE = "env_file: missing.env"


@pytest.fixture
def audit_code(audit):
    def audit_main(code, files=(), command="uvicorn main:app", extra=""):
        compose = COMPOSE.format(command=command, extra=extra)
        base = {"compose.yml": compose, "Dockerfile": "FROM python", "main.py": dedent(code)}
        return audit(base | dict(files))

    return audit_main


@pytest.fixture
def audit_django(audit_code):
    def audit_settings(code, extra=""):
        files = {"project/wsgi.py": WSGI, "project/settings.py": DJANGO_PRELUDE + dedent(code)}
        return audit_code("", files, "gunicorn project.wsgi", extra)

    return audit_settings


def assert_certain_pools(result, expected_sizes):
    pools = [(p["pool_size"]["value"], p["server"]) for p in result.pools]
    assert (pools, result.unknowns) == ([(size, "db") for size in expected_sizes], "")


@pytest.mark.parametrize(
    "code",
    [
        "Granian(target='app.store:build')",
        "ROUTERS = ['app.store']",
        "config.include('app.store.build')",
        "importlib.import_module(f'app.{name}')",
        "importlib.import_module('app.' + name)",
        "import_module(f'{package}.store')",
    ],
)
def test_string_imports_module(audit_code, code):
    files = {"app/__init__.py": "", "app/store.py": ENGINE_MODULE}
    assert_certain_pools(audit_code(code, files), [15])


@pytest.mark.parametrize(
    "code",
    [
        "logging.getLogger('app.store')",
        "celery.send_task('app.store.build')",
        "ROUTES = {'app.store.build': 1}",
        "KEY = 'app.store.timeout'",
    ],
)
def test_label_does_not_import_module(audit_code, code):
    result = audit_code(ENGINE_MODULE + "\n" + code, {"app/store.py": ENGINE_MODULE})
    assert len(result.pools) == 1


def test_unbound_flask_extension_is_no_pool(audit_code):
    extension = "from flask_sqlalchemy import SQLAlchemy\ndb = SQLAlchemy()\n"
    configuration = "class Config:\n SQLALCHEMY_DATABASE_URI = 'postgresql://db/x'"
    code = "from models import db\napp.config.from_object('config.Config')\ndb.init_app(app)"
    files = {"models.py": extension, "config.py": extension + configuration, "old.py": extension}
    assert_certain_pools(audit_code(code, files), [15])


ADD_ALIAS = "\n DATABASES[f'replica_{i}'] = dj_database_url.parse(url)"
REPLICA_LISTS = [
    "env.list('{}', default=[])",
    "[u.strip() for u in os.getenv('{}', '').split(',') if u.strip()]",
    "filter(None, os.environ.get('{}', '').split(','))",
    "sorted(u for u in os.getenv('{}', '').split(',') if u)",
]


@pytest.mark.parametrize("expression", REPLICA_LISTS)
@pytest.mark.parametrize(("variable", "alias_count"), [("UNSET", 1), ("EMPTY", 1), ("REPLICAS", 3)])
def test_loop_adds_one_alias_for_each_url(audit_django, expression, variable, alias_count):
    code = f"for i, url in enumerate({expression.format(variable)}, start=1):{ADD_ALIAS}"
    assert_certain_pools(audit_django(code), [1] * alias_count)


@pytest.mark.parametrize("expression", [*REPLICA_LISTS, "discover()"])
def test_undecided_loop_is_one_unknown(audit_django, expression):
    code = f"for i, url in enumerate({expression.format('UNSET')}):{ADD_ALIAS}"
    result = audit_django(code, MISSING_ENV_FILE)
    assert len(result.pools) == 1
    assert result.unknowns.count("the alias replica_* ") == 1
    assert "\ufffd" not in str(result.report)


def test_list_from_undecided_while_loop_is_one_unknown(audit_django):
    code = """
        urls = []
        while has_more():
            urls.append(os.getenv('NEXT'))
        for i, url in enumerate(urls if os.getenv('NEXT') else env.list('UNSET', default=[])):
            DATABASES[f'replica_{i}'] = dj_database_url.parse(url)
    """
    result = audit_django(code, MISSING_ENV_FILE)
    assert (len(result.pools), result.unknowns.count("the alias replica_")) == (1, 1)


def test_conditional_alias_names_innermost_variable(audit_django):
    code = "if os.getenv('OUTER'):\n if os.getenv('INNER'):\n  DATABASES['b'] = env.db()"
    assert "not counted: INNER may be set" in audit_django(code, MISSING_ENV_FILE).unknowns


@pytest.mark.parametrize("target", ["DATABASES = {'default': %s}", "DATABASES['default'] = %s"])
def test_host_comes_from_default_branch(audit_django, target):
    assignment = target % "{'ENGINE': 'django.db.backends.postgresql', 'HOST': 'other'}"
    result = audit_django(f"if os.getenv('ENV') == 'LOCAL':\n {assignment}", MISSING_ENV_FILE)
    assert [pool["server"] for pool in result.pools] == ["db"]


@pytest.mark.parametrize(
    ("code", "expected_text"),
    [
        ("app = Celery(backend='db+postgresql://db/x')", "Celery's database backend"),
        ("backend = 'db+' + URL", "Celery's database backend"),
        ("store = PGVector(connection=URL)", "PGVector() opens"),
    ],
)
def test_library_engine_is_unknown(audit_code, code, expected_text):
    assert expected_text in audit_code(f"{ENGINE_MODULE}\n{code}").unknowns


ENGINE_LAYOUTS = {
    "reexported_driver": ("from buildpg import asyncpg\nasyncpg.create_pool(URL, max_size=3)", [3]),
    "guarded_initialization": (
        """
        class Manager:
            def init(self, url, size=5):
                self.engine = create_engine(url, pool_size=size)
        manager = Manager()
        def start(): manager.init(URL, 9)
        def run_task():
            if manager.engine is None: manager.init(URL)
        """,
        [19],
    ),
    "global_assigned_twice": (
        """
        engine = None
        def init():
            global engine
            engine = create_engine(URL)
        def get_engine():
            global engine
            if engine is None:
                engine = create_engine(URL)
            return engine
        """,
        [15],
    ),
    "constructor_arguments": (
        """
        class Backend:
            def __init__(self, url, size=1): self.url, self.size = url, size
            def startup(self): self.engine = create_engine(self.url, pool_size=self.size)
        def build(): return Backend(URL, 8)
        """,
        [18],
    ),
    "two_providers": (
        """
        def make(): return create_engine(URL)
        writer = providers.Singleton(make)
        reader = providers.Singleton(make)
        """,
        [15, 15],
    ),
    "filtered_options": (
        """
        options = {'pool_size': 3, 'max_overflow': None}
        create_engine(URL, **{k: v for k, v in options.items() if v is not None})
        """,
        [13],
    ),
    "partial": (
        """
        from functools import partial
        make = partial(create_engine, pool_size=2, max_overflow=1)
        engine = make(URL)
        """,
        [3],
    ),
    "model_dump": (
        """
        from pydantic import BaseModel
        class Pool(BaseModel):
            pool_size: int = 4
            max_overflow: int = 2
        create_engine(URL, **Pool().model_dump())
        """,
        [6],
    ),
    "asdict": (
        """
        from dataclasses import asdict, dataclass
        @dataclass
        class Pool:
            pool_size: int = 4
        create_engine(URL, **asdict(Pool()))
        """,
        [14],
    ),
    "annotated_field": (
        """
        from typing import Annotated
        from pydantic import Field
        from pydantic_settings import BaseSettings
        class Settings(BaseSettings):
            size: Annotated[int, Field(alias='DB_POOL')] = 1
        create_engine(URL, pool_size=Settings().size)
        """,
        [17],
    ),
    "getattr_default": (
        "class Settings: pass\ncreate_engine(URL, pool_size=getattr(Settings(), 'SIZE', 3))",
        [13],
    ),
    "hasattr": (
        "class S: a = 1\ncreate_engine(URL, pool_size=2 if hasattr(S, 'a') else 50)",
        [12],
    ),
    "super_init": (
        """
        class Base:
            def __init__(self, size): self.size = size
        class Settings(Base):
            def __init__(self): super().__init__(6)
        create_engine(URL, pool_size=Settings().size)
        """,
        [16],
    ),
    "namespace": (
        "from types import SimpleNamespace as N\ncreate_engine(URL, pool_size=N(size=2).size)",
        [12],
    ),
    "chained_comparison": (
        "n = int(os.getenv('DB_POOL'))\ncreate_engine(URL, pool_size=n if 0 < n <= 50 else 50)",
        [17],
    ),
    "sliced_url": ("create_engine('postgresql+psycopg' + URL[len('postgresql'):])", [15]),
    "url_set": (
        """
        from sqlalchemy.engine import make_url
        create_engine(make_url(URL).set(drivername='postgresql+psycopg'))
        """,
        [15],
    ),
    "regular_expression": (
        "import re\ncreate_engine(re.sub(r'^postgres:', 'postgresql:', URL), pool_size=1)",
        [11],
    ),
    "lambda_helper": (
        "get = lambda k, d: int(os.getenv(k, d))\ncreate_engine(URL, pool_size=get('DB_POOL', 1))",
        [17],
    ),
    "engine_dictionary": (
        "engines = {n: create_engine(URL, pool_size=s) for n, s in zip('ab'.split('b'), (1, 2))}",
        [11, 12],
    ),
    "class_attribute": (
        """
        class Settings: size = 1
        if os.getenv('STAGE') == 'production': Settings.size = 9
        create_engine(URL, pool_size=Settings.size)
        """,
        [19],
    ),
}


@pytest.mark.parametrize("name", ENGINE_LAYOUTS)
def test_engine_layout_is_resolved(audit_code, name):
    code, expected_sizes = ENGINE_LAYOUTS[name]
    assert_certain_pools(audit_code(PRELUDE + dedent(code)), expected_sizes)


DJANGO_LAYOUTS = {
    "urlparse": (
        """
        from urllib.parse import urlparse
        url = urlparse(os.environ['DATABASE_URL'])
        DATABASES = {'default': {
            'ENGINE': 'django.db.backends.postgresql', 'HOST': url.hostname, 'NAME': url.path[1:],
            'PORT': url.port or 5432}}
        """,
        [1],
    ),
    "test_argument": (
        """
        import sys
        if 'test' not in sys.argv and 'pytest' not in sys.modules:
            DATABASES['default']['OPTIONS'] = {'pool': {'max_size': 6}}
        """,
        [6],
    ),
    "strtobool": (
        """
        from distutils.util import strtobool
        if strtobool(os.getenv('USE_POOL', 'false')):
            DATABASES['default']['OPTIONS'] = {'pool': True}
        """,
        [1],
    ),
    "all_variables": (
        "if all([os.getenv('DB_HOST'), os.getenv('UNSET')]): DATABASES['b'] = env.db()",
        [1],
    ),
    "deleted_alias": ("DATABASES['b'] = env.db()\ndel DATABASES['b']", [1]),
    "environment_scan": (
        """
        for key, url in os.environ.items():
            if key.startswith('REPLICA_URL_'):
                DATABASES[key.lower()] = dj_database_url.parse(url)
        """,
        [1],
    ),
    "numbered_variables": (
        """
        for i in range(1, 4):
            if not (url := os.getenv(f'REPLICA_{i}')):
                continue
            DATABASES[f'replica_{i}'] = dj_database_url.parse(url)
        """,
        [1],
    ),
    "unset_url": (
        "DATABASES['b'] = dj_database_url.config('UNSET')\nDATABASES['default'].update({})",
        [1],
    ),
}


@pytest.mark.parametrize("name", DJANGO_LAYOUTS)
def test_django_layout_is_resolved(audit_django, name):
    code, expected_sizes = DJANGO_LAYOUTS[name]
    assert_certain_pools(audit_django(code), expected_sizes)
