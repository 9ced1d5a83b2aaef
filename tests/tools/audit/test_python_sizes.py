"""A size that the code passes is read or marked uncertain, and never replaced by a default."""

import pytest

COMPOSE = """
services:
  api:
    build: .
    environment: {DATABASE_URL: "postgresql://u:${PASSWORD}@db/x"}
  db: {image: postgres}
"""
IMPORTS = "import os, vault\nfrom sqlalchemy import create_engine\nURL = 'postgresql://db/x'\n"
FACTORY = "def create(url, pool_size=5): return create_engine(url, pool_size=pool_size)\n"
STORE = "class Store:\n  def open(self): self.engine = create_engine(URL)\n"
FLASK = "from flask_sqlalchemy import SQLAlchemy\ndb = SQLAlchemy(app)\n"
SETTINGS = "DATABASES = {'default': {'ENGINE': 'django.db.backends.postgresql', 'HOST': 'db'}}"
WSGI = "import os\nos.environ.setdefault('DJANGO_SETTINGS_MODULE', 'site1.settings')"


@pytest.fixture
def audit_command(audit):
    def audit_files(command, files):
        return audit({"compose.yml": COMPOSE, "Dockerfile": f"FROM python\nCMD {command}", **files})

    return audit_files


def list_counts(result, factor="pool_size"):
    return [(pool[factor]["value"], pool[factor]["certain"]) for pool in result.pools]


@pytest.mark.parametrize(
    ("code", "expected_sizes"),
    [
        (
            "url, o = os.environ['DATABASE_URL'], {}\n"
            "if not url.startswith('sqlite'): o.update(max_overflow=2)\ncreate_engine(url, **o)",
            [(7, True)],
        ),
        (
            "o = {} if 'sqlite' in vault.get() else {'max_overflow': 2}\ncreate_engine(URL, **o)",
            [(7, True)],
        ),
        (FACTORY + "create(*(URL, 30))", [(40, True)]),
        (FACTORY + "create(URL, *vault.get())", [(15, False)]),
        (FACTORY + "vault.register(create, URL, pool_size=30)", [(15, False)]),
        ("create_engine(URL, **{f'pool_{vault.get()}': 30})", [(15, False)]),
        (
            "from typing import TypedDict\nclass O(TypedDict): pool_size: int\n"
            "create_engine(URL, **O(pool_size=30))",
            [(40, True)],
        ),
        ("class O: ...\ncreate_engine(URL, **O())", [(15, False)]),
        (
            "def merge(a, b):\n  for k, v in b.items():\n"
            "    if isinstance(v, dict): merge(a[k], v)\n    else: a[k] = v\n"
            "o = {'db': {}}\nmerge(o, {'db': {'pool_size': 30}})\ncreate_engine(URL, **o['db'])",
            [(15, False)],
        ),
        (
            "from psycopg_pool import ConnectionPool\nclass P(ConnectionPool):\n"
            "  def __init__(self, url): super().__init__(url, max_size=30)\npool = P(URL)",
            [(4, False)],
        ),
        (
            STORE + "class A:\n  def __init__(self): self.a, self.b = Store(), Store()\n"
            "def start(store): store.open()\ndef main():\n  x = A()\n  start(x.a)\n  start(x.b)",
            [(15, True), (15, True)],
        ),
        (
            STORE + "class A:\n  instance = None\n  def __init__(self): self.a = Store()\n"
            "def get():\n  if not A.instance: A.instance = A()\n  return A.instance\n"
            "def start(store): store.open()\ndef main(): start(get().a)\nmain()",
            [(15, True)],
        ),
    ],
)
def test_passed_size_is_read_or_uncertain(audit_command, code, expected_sizes):
    result = audit_command("uvicorn main:app", {"main.py": IMPORTS + code})
    assert list_counts(result) == expected_sizes


@pytest.mark.parametrize(
    ("name", "requirement", "setting", "expected_size"),
    [
        ("requirements.txt", "Flask-SQLAlchemy==2.5.1", "", 20),
        ("requirements/base.txt", "flask_sqlalchemy>=2.4,<3.0", "", 20),
        ("poetry.lock", 'name = "flask-sqlalchemy"\nversion = "2.5.1"', "", 20),
        ("requirements.txt", "Flask-SQLAlchemy~=2.5", "SQLALCHEMY_POOL_SIZE = 7", 17),
        ("requirements.txt", "Flask-SQLAlchemy==3.1.1", "SQLALCHEMY_POOL_SIZE = 7", 15),
        ("requirements.txt", "Flask-SQLAlchemy>=2.5", "", 15),
        ("other/requirements.txt", "Flask-SQLAlchemy==2.5.1", "", 15),
    ],
)
def test_flask_sqlalchemy_version_selects_defaults(
    audit_command, name, requirement, setting, expected_size
):
    code = f"{FLASK}SQLALCHEMY_DATABASE_URI = 'mysql://db/x'\n{setting}"
    result = audit_command("gunicorn main:app", {"main.py": code, name: requirement})
    assert list_counts(result) == [(expected_size, True)]
    assert "ignores it" not in result.unknowns


@pytest.mark.parametrize(("reload", "expected_workers"), [(True, 1), (False, 3)])
def test_reload_in_uvicorn_run_uses_one_worker(audit_command, reload, expected_workers):
    code = f"create_engine(URL)\nimport uvicorn\nuvicorn.run('main:a', workers=3, reload={reload})"
    result = audit_command("python main.py", {"main.py": IMPORTS + code})
    assert list_counts(result, "workers") == [(expected_workers, True)]


def test_yarl_url_names_server(audit_command):
    code = "import yarl\ncreate_engine(str(yarl.URL.build(scheme='mysql', host='far', path='/x')))"
    result = audit_command("uvicorn main:app", {"main.py": IMPORTS + code})
    assert result.pools[0]["server"].startswith("far")


@pytest.mark.parametrize(("views", "expected_count"), [("", 1), ("import report", 2)])
def test_django_service_excludes_standalone_script(audit_command, views, expected_count):
    script = IMPORTS + "engine = create_engine(URL)\nif __name__ == '__main__': engine.connect()"
    files = {"site1/wsgi.py": WSGI, "site1/settings.py": SETTINGS, "site1/views.py": views}
    result = audit_command("gunicorn site1.wsgi", {**files, "report.py": script})
    assert len(result.pools) == expected_count


def test_imported_constant_names_settings_module(audit_command):
    files = {
        "site1/wsgi.py": "from site1.names import NAME\n"
        + WSGI.replace("'site1.settings'", "NAME"),
        "site1/names.py": "NAME = 'site1.nested.live'",
        "site1/settings.py": SETTINGS.replace("'db'", "'other'"),
        "site1/nested/live.py": SETTINGS,
    }
    assert audit_command("gunicorn site1.wsgi", files).pools[0]["server"] == "db"


@pytest.mark.parametrize(
    ("options", "is_certain"),
    [("include = /x/y.ini\nprocesses = 2", True), ("processes = 2\ninclude = /x/y.ini", False)],
)
def test_uwsgi_option_after_unreadable_include_is_certain(audit_command, options, is_certain):
    files = {"main.py": IMPORTS + "create_engine(URL)", "u.ini": f"[uwsgi]\nmodule=main\n{options}"}
    assert list_counts(audit_command("uwsgi u.ini", files), "workers") == [(2, is_certain)]


def test_gunicorn_with_reload_takes_precedence_over_development_server(audit):
    compose = "services:\n  api: {{build: ., command: '{}'}}\n  db: {{image: postgres}}"
    files = {
        "compose.yml": compose.format("gunicorn site1.wsgi --reload"),
        "compose.other.yml": compose.format("python manage.py runserver"),
        "Dockerfile": "FROM python",
    }
    result = audit(
        {**files, "manage.py": WSGI, "site1/wsgi.py": WSGI, "site1/settings.py": SETTINGS}
    )
    assert list(result.deployments) == ["compose.yml"]
