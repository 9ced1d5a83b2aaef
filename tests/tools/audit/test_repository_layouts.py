"""Whole repositories: each case changes a few files of one small deployment."""

import pytest

ENGINE = "from sqlalchemy import create_engine\nengine = create_engine('postgresql://db/x')\n"
SETTINGS = "DATABASES = {'default': {'ENGINE': 'django.db.backends.postgresql', 'HOST': 'db'}}\n"
SQLITE = "DATABASES = {'default': {'ENGINE': 'django.db.backends.sqlite3'}}\n"
DEPLOYMENT = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: api}
spec: {template: {spec: {containers: [{name: api, image: IMAGE}]}}}
"""
FACTORY = """
import os
from sqlalchemy import NullPool, create_engine
def make_engine(poolclass=None): return create_engine('postgresql://db/x', poolclass=poolclass)
"""


def create_compose(service="build: .", server="{image: postgres}", others=""):
    return f"services:\n  api: {{{service}}}\n  db: {server}\n  {others}"


def create_dockerfile(command="uvicorn main:app", steps="COPY . ."):
    return f"FROM python\nWORKDIR /app\n{steps}\nCMD {command}"


def create_wsgi(module):
    return f"import os\nos.environ.setdefault('DJANGO_SETTINGS_MODULE', '{module}')\n"


BASE = {"compose.yml": create_compose(), "Dockerfile": create_dockerfile(), "main.py": ENGINE}
DJANGO = {
    "main.py": None,
    "Dockerfile": create_dockerfile("gunicorn shop.wsgi"),
    "shop/__init__.py": "",
    "shop/wsgi.py": create_wsgi("shop.settings"),
    "shop/settings.py": SETTINGS,
}


@pytest.fixture
def audit_changes(audit):
    """None removes one of the base files."""
    return lambda changes: audit({k: v for k, v in (BASE | changes).items() if v is not None})


CERTAIN_CASES = {
    "virtual environment in the project's directory": (
        {"pyvenv.cfg": "", "lib/pool.py": ENGINE},
        [("api", 15, 1, 1)],
    ),
    "build path in another case": (
        {
            "compose.yml": create_compose("build: ./back"),
            "Dockerfile": None,
            "main.py": None,
            "Back/dockerfile": create_dockerfile(),
            "Back/main.py": ENGINE,
        },
        [("api", 15, 1, 1)],
    ),
    "Compose file with another name": (
        {"compose.yml": None, "stack.yml": create_compose(others="base: {build: ./base}")}
        | {"base/Dockerfile": "FROM python", "base/main.py": "import psycopg\npsycopg.x"},
        [("api", 15, 1, 1)],
    ),
    "target-specific make variable": (
        {
            "Dockerfile": create_dockerfile("make serve"),
            "Makefile": "serve: COUNT:=3\nserve: build\n\tuvicorn main:app --workers=${COUNT}\n",
        },
        [("api", 15, 3, 1)],
    ),
    "reloading by variable": (
        {"compose.yml": None}
        | {
            "compose.prod.yml": create_compose(
                "build: ., environment: [UVICORN_RELOAD=1], env_file: x"
            )
        },
        [("api", 15, 1, 1)],
    ),
    "two directories copied to one destination": (
        {
            "Dockerfile": create_dockerfile(
                "uwsgi --ini /etc/web.ini", "COPY . .\nCOPY a /etc/\nCOPY b /etc/"
            ),
            "a/web.ini": "[uwsgi]\nmodule = main\nfor-glob = /etc/d/*\ninclude = %(_)\nendfor =",
            "a/d/count.ini": "[uwsgi]\nprocesses = 3",
            "b/motd": "",
        },
        [("api", 15, 3, 1)],
    ),
    "lazy package": (
        {
            "main.py": "from models import engine",
            "models/__init__.py": "import lazy_loader\nx = lazy_loader.attach_stub(__name__, 1)",
            "models/base.py": ENGINE,
        },
        [("api", 15, 1, 1)],
    ),
    "pool behind an unset variable": (
        {"main.py": ENGINE + FACTORY + "if os.getenv('REPLICA'): other = make_engine()"},
        [("api", 15, 1, 1)],
    ),
    "project outside every image": (
        {
            "compose.yml": create_compose("build: api"),
            "Dockerfile": None,
            "api/Dockerfile": create_dockerfile(),
            "api/main.py": ENGINE,
        },
        [("api", 15, 1, 1)],
    ),
    "worker with static imports and no pool": (
        {"compose.yml": create_compose(others="jobs: {build: ., command: celery -A jobs worker}")}
        | {"jobs.py": "import celery"},
        [("api", 15, 1, 1)],
    ),
    "command under nice and su": (
        {"Dockerfile": create_dockerfile("nice -n 5 su - app -c 'uvicorn main:app --workers 2'")},
        [("api", 15, 2, 1)],
    ),
    "script that no file runs": (
        {"reset.py": ENGINE + "if __name__ == '__main__': engine.connect()"},
        [("api", 15, 1, 1)],
    ),
    "backend that extends a pool's": (
        DJANGO
        | {
            "shop/settings.py": "DATABASES = {'default': {'ENGINE': 'shop.postgres', "
            "'HOST': 'db', 'OPTIONS': {'MAX_CONNS': 8}}}"
        },
        [("api", 8, 1, 1)],
    ),
    "COPY above the context": (
        DJANGO
        | {"Dockerfile": create_dockerfile("./run.sh", "COPY ../../start.sh run.sh")}
        | {"start.sh": "gunicorn shop.wsgi -w 2"},
        [("api", 1, 2, 1)],
    ),
    "__init__.py beside the entry module": ({"__init__.py": ENGINE}, [("api", 15, 1, 1)]),
    "example for production": (
        {
            "compose.yml": create_compose(
                "build: ., env_file: $PWD/.env, command: daphne main:app"
            ),
            ".env.dev.template": "",
            ".env.prod.template": "URL=postgresql://db/x",
            "main.py": "import os\n" + ENGINE.replace("'postgresql://db/x'", "os.environ['URL']"),
        },
        [("api", 15, 1, 1)],
    ),
    "Daphne from code": (
        DJANGO
        | {"Dockerfile": create_dockerfile("python run.py")}
        | {"run.py": "import shop.wsgi\nfrom daphne.server import Server\nServer().run()"},
        [("api", "unlimited", 1, 1)],
    ),
    "split settings": (
        DJANGO
        | {
            "shop/settings.py": "from split_settings.tools import include\n"
            "include('a.py', 'z/*.py')"
        }
        | {"shop/a.py": SQLITE, "shop/z/database.py": SETTINGS},
        [("api", 1, 1, 1)],
    ),
    "formatted settings module": (
        DJANGO | {"shop/wsgi.py": create_wsgi("shop.%s' % 'settings")},
        [("api", 1, 1, 1)],
    ),
    "alias behind a false operand": (
        DJANGO
        | {
            "shop/settings.py": SETTINGS + "if f() and False: DATABASES['b'] = DATABASES['default']"
        },
        [("api", 1, 1, 1)],
    ),
    "engine from a static method for each request": (
        {
            "main.py": FACTORY
            + "class Store:\n  @staticmethod\n  def get_engine(): return create_engine(URL)\n"
            "def get_session(): return Store.get_engine()\ndef f(s=Depends(get_session)): ...\n"
            "URL = 'postgresql://db/x'\nif os.getenv('X'): make_engine()"
        },
        [("api", "unlimited", 1, 1)],
    ),
    "engine in a middleware": (
        {
            "main.py": "from fastapi_sqlalchemy import DBSessionMiddleware as M\n"
            "app.add_middleware(M, db_url='postgresql://db/x', engine_args={'pool_size': 2})"
        },
        [("api", 12, 1, 1)],
    ),
    "own worker class": (
        DJANGO
        | {"Dockerfile": create_dockerfile("gunicorn shop.wsgi -k shop.serving.Worker")}
        | {"shop/serving.py": "class Worker(UvicornWorker): ..."},
        [("api", "unlimited", 1, 1)],
    ),
    "included makefile and Pipfile script": (
        {
            "Dockerfile": create_dockerfile("make start"),
            "Makefile": "include make/run.mk",
            "make/run.mk": "start:\n\tpipenv run web",
            "Pipfile": "[scripts]\nweb = 'uvicorn main:app --workers 5'",
        },
        [("api", 15, 5, 1)],
    ),
    "another project's Celery image": (
        {"compose.yml": create_compose(others="jobs: {image: x, command: celery -A other worker}")},
        [("api", 15, 1, 1)],
    ),
    "factory's default configuration": (
        {
            "Dockerfile": create_dockerfile("gunicorn 'main:create_app()'"),
            "main.py": "from flask_sqlalchemy import SQLAlchemy\n"
            "class A: SQLALCHEMY_DATABASE_URI = 'postgresql://db/x'\n"
            "class B(A): SQLALCHEMY_ENGINE_OPTIONS = {'pool_size': 50}\n"
            "def create_app(config=A):\n  app.config.from_object(config)\n  SQLAlchemy(app)",
        },
        [("api", 15, 1, 1)],
    ),
    "image that another service builds": (
        {
            "compose.yml": create_compose(
                "image: x", others="b: {image: x, build: {target: dev}, command: sleep inf}"
            ),
            "Dockerfile": "FROM python AS dev\nCMD gunicorn main:app -w 2\n"
            "FROM dev\nCMD daphne main:app",
        },
        [("api", 15, 2, 1)],
    ),
    "link's alias": (
        {
            "compose.yml": create_compose("build: ., links: ['db:store']"),
            "main.py": ENGINE.replace("//db", "//store"),
        },
        [("api", 15, 1, 1)],
    ),
    "empty entrypoint": (
        {
            "compose.yml": create_compose("build: ., entrypoint: '', command: daphne main:app"),
            "Dockerfile": "FROM python\nENTRYPOINT daphne other:app",
        },
        [("api", 15, 1, 1)],
    ),
    "files sourced by a pattern": (
        {
            "Dockerfile": create_dockerfile("./run.sh"),
            "run.sh": "for f in /app/d/*.conf; do . $f; done\nuvicorn main:app --workers ${N:-4}",
            "d/count.conf": "N=2",
        },
        [("api", 15, 2, 1)],
    ),
    "example of the file that the code loads": (
        {
            ".env.example": "URL=postgresql://db/x",
            "main.py": "import os, dotenv\ndotenv.load_dotenv()\n"
            + ENGINE.replace("'postgresql://db/x'", "os.environ['URL']"),
        },
        [("api", 15, 1, 1)],
    ),
    "proxy with certbot": (
        {"compose.yml": create_compose(others="edge: {build: {dockerfile: Dockerfile.edge}}")}
        | {"Dockerfile.edge": "FROM nginx\nRUN apt install python3-certbot-nginx"},
        [("api", 15, 1, 1)],
    ),
    "CI file with services": (
        {".gitlab-ci.yml": "services: []\nimage: x\ninclude:\n- component: a/b"},
        [("api", 15, 1, 1)],
    ),
    "another product named app": (
        {"board/compose.yml": "services: {app: {image: kanboard/kanboard}}"},
        [("api", 15, 1, 1)],
    ),
    "alias that defaults to a copy": (
        DJANGO
        | {
            "shop/settings.py": SETTINGS + "if f(): DATABASES['b'] = DATABASES['default']\n"
            "if 'b' not in DATABASES: DATABASES['b'] = DATABASES['default']"
        },
        [("api", 1, 1, 1)] * 2,
    ),
    "loop over the aliases of two branches": (
        DJANGO
        | {
            "shop/settings.py": f"import os\nenv = os.environ.copy()\nif f(): {SETTINGS}"
            f"else: {SETTINGS}for d in DATABASES.values():\n"
            "  d.setdefault('OPTIONS', {}).update(pool={'max_size': env.get('N', 3)})"
        },
        [("api", 3, 1, 1)],
    ),
    "host from another configuration library": (
        {
            "compose.yml": create_compose("build: ., environment: [DB_HOST=db]"),
            "main.py": ENGINE.replace("'postgresql://db/x'", "f'postgresql://{get_host()}/x'"),
        },
        [("api", 15, 1, 1)],
    ),
    "package that is passed to a loader": (
        {
            "main.py": "from bot import extensions\nload_extensions(extensions)",
            "bot/extensions/__init__.py": "",
            "bot/extensions/store.py": ENGINE,
        },
        [("api", 15, 1, 1)],
    ),
    "factory that the command names": (
        {
            "Dockerfile": create_dockerfile("gunicorn 'main:make_engine()'"),
            "main.py": FACTORY + "if os.getenv('DEV'): make_engine()",
        },
        [("api", 15, 1, 1)],
    ),
    "make variables in their scopes": (
        {
            "Dockerfile": create_dockerfile("make run"),
            "Makefile": "W = 4\ninclude a.mk\nfirst: W = 1\nfirst:\n\techo",
            "a.mk": "W ?= 2\nrun: first\n\tgunicorn main:app -w $(W)",
        },
        [("api", 15, 4, 1)],
    ),
    "arguments of a Pipfile script": (
        {"Dockerfile": create_dockerfile("pipenv run web -w 4")}
        | {"Pipfile": "[scripts]\nweb = 'gunicorn main:app'"},
        [("api", 15, 4, 1)],
    ),
    "latest of three merged directories": (
        {
            "Dockerfile": create_dockerfile("./go.sh", "COPY a ./\nCOPY b ./\nCOPY c ./"),
            "a/go.sh": "gunicorn main:app -w 2",
            "b/go.sh": "gunicorn main:app -w 4",
            "c/motd": "",
        },
        [("api", 15, 4, 1)],
    ),
    "Celery under watchfiles, with --include": (
        {
            "Dockerfile": create_dockerfile(
                "watchfiles celery.main --args '-A jobs worker -c 3 -I main'"
            ),
            "jobs.py": "",
        },
        [("api", 15, 3, 1)],
    ),
    "one variable in two conditions": (
        {"main.py": ENGINE.replace("engine =", "if f(): engine =") * 2},
        [("api", 15, 1, 1)],
    ),
    "static address": (
        {
            "compose.yml": create_compose(
                server="{image: postgres, networks: {a: {ipv4_address: 10.0.0.2}}}"
            ),
            "main.py": ENGINE.replace("//db", "//10.0.0.2"),
        },
        [("api", 15, 1, 1)],
    ),
    "subclass of runserver": (
        DJANGO
        | {
            "compose.yml": None,
            "compose.prod.yml": create_compose(),
            "Dockerfile": create_dockerfile("python manage.py go"),
            "manage.py": create_wsgi("shop.settings"),
            "shop/management/commands/go.py": "from a.commands.runserver import Command",
        },
        [("api", "unlimited", 1, 1)],
    ),
    "uWSGI's end-if": (
        {"Dockerfile": create_dockerfile("uwsgi a.ini --module main")}
        | {"a.ini": "[uwsgi]\nif-env = X\nthreads = 2\nend-if =\nprocesses = 7"},
        [("api", 15, 7, 1)],
    ),
    "uvicorn.Server": (
        {
            "compose.yml": create_compose("build: ., env_file: x"),
            "Dockerfile": create_dockerfile("python main.py"),
            "main.py": ENGINE + "import uvicorn\nuvicorn.Config('main:app', workers=4)",
        },
        [("api", 15, 1, 1)],
    ),
    "Python copied into a Node.js stage": (
        {
            "Dockerfile": "FROM python AS build\nRUN uv sync\nFROM node\n"
            "COPY --from=build /venv /venv\nCMD daphne main:app"
        },
        [("api", 15, 1, 1)],
    ),
    "Flask's URL from a variable, beside several classes": (
        {
            "compose.yml": create_compose(
                "build: ., environment: [SQLALCHEMY_DATABASE_URI=postgresql://db/x]"
            ),
            "main.py": "from flask_sqlalchemy import SQLAlchemy\nSQLAlchemy(app)\n"
            "class A: SQLALCHEMY_DATABASE_URI = None\n"
            "class B: SQLALCHEMY_DATABASE_URI = 'postgresql://dummy/x'",
        },
        [("api", 15, 1, 1)],
    ),
    "lazy import": (
        {"main.py": "lazy import os\n" + ENGINE},
        [("api", 15, 1, 1)],
    ),
    "linter": (
        {"compose.yml": create_compose(others="lint: {build: ., command: ruff check}")},
        [("api", 15, 1, 1)],
    ),
    "application object, in place of the image's command": (
        {
            "compose.yml": create_compose("build: ., command: python main.py, env_file: x"),
            "main.py": ENGINE + "import fastapi, uvicorn\nuvicorn.run(fastapi.FastAPI())",
        },
        [("api", 15, 1, 1)],
    ),
    "management command with a hyphen": (
        DJANGO
        | {
            "Dockerfile": create_dockerfile("python manage.py send-mail"),
            "manage.py": create_wsgi("shop.settings"),
            "shop/management/commands/send-mail.py": "class VideoServer(Model): ...",
        },
        [("api", 1, 1, 1)],
    ),
    "limit in a skipped deployment": (
        {
            "compose.prod.yml": create_compose("build: ., ports: [80]"),
            "compose.yml": create_compose(
                "build: ., command: uvicorn main:app --reload",
                "{image: postgres, command: -c max_connections=500}",
            ),
        },
        [("api", 15, 1, 1)],
    ),
    "documentation server": (
        {"compose.yml": create_compose(others="manual: {build: ., command: mkdocs serve}")},
        [("api", 15, 1, 1)],
    ),
    "circular wildcard import": (
        DJANGO
        | {
            "shop/settings.py": f"HOST = 'db'\nfrom shop.part import *\nX = HOST\n{SETTINGS}",
            "shop/part.py": "from shop.settings import HOST",
        },
        [("api", 1, 1, 1)],
    ),
    "settings default in the package": (
        DJANGO
        | {"shop/__init__.py": create_wsgi("shop.settings"), "shop/wsgi.py": create_wsgi("x")},
        [("api", 1, 1, 1)],
    ),
}


@pytest.mark.parametrize(("changes", "expected_rows"), CERTAIN_CASES.values(), ids=CERTAIN_CASES)
def test_layout_is_read_with_no_unknowns(audit_changes, changes, expected_rows):
    result = audit_changes(changes)
    assert (result.list_rows(), result.unknowns) == (expected_rows, "")


UNCERTAIN_CASES = {
    "empty option": (
        {"Dockerfile": create_dockerfile("uvicorn main:app --workers=$COUNT")},
        [("api", 15, None, 1)],
        "no file gives the option's value",
    ),
    "process from a context": (
        {
            "Dockerfile": create_dockerfile("python main.py"),
            "main.py": ENGINE + "MP_CONTEXT.Process(target=print)",
        },
        [("api", 15, 1, 1)],
        "main.py may start processes",
    ),
    "SQLite beside a server": (
        DJANGO
        | {"shop/settings.py": SQLITE, "compose.yml": create_compose("build: ., depends_on: [db]")},
        [("api", 1, 1, 1)],
        "api resolves to SQLite, but it depends on a server",
    ),
    "driver in the Dockerfile": (
        DJANGO
        | {"shop/settings.py": SQLITE}
        | {"Dockerfile": create_dockerfile("gunicorn shop.wsgi", "RUN pip install psycopg")},
        [("api", 1, 1, 1)],
        "the project depends on psycopg",
    ),
    "example of an imported module": (
        DJANGO
        | {"shop/settings.py": "from shop.secret_settings import DATABASES"}
        | {"shop/secret_settings.py.default": SETTINGS},
        [("api", 1, 1, 1)],
        "the module shop.secret_settings is missing, so this file was read",
    ),
    "replaceable external host": (
        {
            "compose.yml": create_compose("build: ., env_file: x"),
            "main.py": "import os\n"
            + ENGINE.replace("'postgresql://db/x'", "os.getenv('URL', 'postgresql://far/x')"),
        },
        [("api", 15, 1, 1)],
        "the settings that name far are uncertain: URL may be set by x",
    ),
    "image that tunes its limit": (
        {"compose.yml": create_compose(server="{image: timescale/timescaledb}")},
        [("api", 15, 1, 1)],
        "max_connections was counted as 100, but the image lowers it",
    ),
    "library's client": (
        {"main.py": ENGINE + "broker = PostgresqlBroker(dsn=URL)"},
        [("api", 15, 1, 1)],
        "PostgresqlBroker() opens connections",
    ),
    "example of an optional module": (
        DJANGO
        | {"shop/settings.py": SQLITE + "from .local_settings import *"}
        | {"shop/local_settings.py.example": SETTINGS},
        [("api", 1, 1, 1)],
        "the module .local_settings is missing",
    ),
    "script that never reaches its server": (
        {"Dockerfile": create_dockerfile("./run.sh"), "run.sh": "exit\nuvicorn main:app"},
        [],
        "api was not counted: no command that starts the application was found",
    ),
    "cron in app.json": (
        {"app.json": '{"cron": [{"command": "python main.py"}]}'},
        [("api", 15, 1, 1)],
        "(cron jobs in app.json)",
    ),
    "old Celery setting under a namespace": (
        {
            "Dockerfile": create_dockerfile("celery -A main worker"),
            "main.py": ENGINE + "CELERYD_CONCURRENCY = 2\napp.config_from_object(x, namespace='C')",
        },
        [("api", 15, 2, 1)],
        "ignore CELERYD_CONCURRENCY",
    ),
    "worker with only SQL constructs": (
        {"compose.yml": create_compose(others="jobs: {build: ., command: celery -A jobs worker}")}
        | {"jobs.py": "from sqlalchemy import select\nselect()"},
        [("api", 15, 1, 1)],
        "jobs imports sqlalchemy, but none of the project's engines",
    ),
    "discarded engine": (
        {"main.py": FACTORY + "def list_rows():\n  with make_engine().connect(): ..."},
        [("api", 15, 1, 1)],
        "main.py:5 creates another engine each time",
    ),
    "CloudFormation in JSON": (
        {"app.template.json": '{\n"Type" : "AWS::ECS::Service"}'},
        [("api", 15, 1, 1)],
        "(CloudFormation)",
    ),
    "encrypted env_file": (
        {"compose.yml": create_compose("build: ., env_file: a.env"), "a.env": "U2FsdGVkX1abc"},
        [("api", 15, 1, 1)],
        "may be set by a.env, which is encrypted",
    ),
    "build hook in a Procfile": (
        {"compose.yml": None, "Procfile": "web: daphne main:app\npostcompile: python main.py"},
        [("web", 15, 1, None)],
        "a Procfile has no count",
    ),
    "pool that is off by default": (
        DJANGO
        | {
            "compose.yml": create_compose("build: ., env_file: x, command: daphne shop.wsgi"),
            "shop/settings.py": SETTINGS + "import os\nif os.getenv('AGE', '9') == '0' and 1:\n"
            "  DATABASES['default']['OPTIONS'] = {'pool': {'max_size': 8}}",
        },
        [("api", "unlimited", 1, 1)],
        "OPTIONS may enable a pool: AGE may be set by x",
    ),
    "App Platform": (
        {".do/app.yaml": "services:\n- name: api\n  run_command: x\n  image: y"},
        [("api", 15, 1, 1)],
        "(DigitalOcean App Platform)",
    ),
    "script that a service starts": (
        {"main.py": ENGINE + "Popen(['python', 'scripts/sync.py'])", "scripts/sync.py": ENGINE},
        [("api", 15, 1, 1)],
        "scripts/sync.py:None: it may create a pool",
    ),
    "worker that imports its jobs by name": (
        {"compose.yml": create_compose(others="jobs: {build: ., command: python jobs.py}")}
        | {"jobs.py": "import rq\nrq.Worker().work()"},
        [("api", 15, 1, 1)],
        "jobs was not counted",
    ),
    "custom resource with a container": (
        {"a.yml": "apiVersion: a/v1\nkind: App\nspec: {parts: [{image: x, args: [run]}]}"},
        [("api", 15, 1, 1)],
        "workloads of the kind 'App'",
    ),
    "replaceable worker class": (
        DJANGO
        | {
            "compose.yml": create_compose("build: ., env_file: x"),
            "gunicorn.conf.py": "import os\nworkers = 1\nworker_class = os.getenv('KIND', 'sync')",
        },
        [("api", 1, 1, 1)],
        "threads was counted as 1, but KIND may be set by x",
    ),
    "engine that is only inspected": (
        {"main.py": ENGINE + "def list_tables():\n  e = create_engine(x)\n  i = inspect(e)"},
        [("api", 15, 1, 1)],
        "it lives for only one function call",
    ),
    "count that the build edits": (
        {"Dockerfile": create_dockerfile(steps="COPY . .\nRUN sed -i s/x/pool_size=9/ main.py")},
        [("api", 15, 1, 1)],
        "Dockerfile:4: this edits main.py",
    ),
    "crontab in cron.d": (
        {"cron.d/shop": "0 * * * * root python main.py"},
        [("api", 15, 1, 1)],
        "(crontab)",
    ),
    "ambiguous entry module": (
        {"main.py": None, "src/routes/a/main.py": ENGINE, "src/routes/b/main.py": ""},
        [("api", 15, 1, 1)],
        "the entry module was not found",
    ),
    "service that imports no pool": (
        {
            "compose.yml": create_compose("build: ., command: 'uvicorn web:app'"),
            "Dockerfile": "FROM python\nCOPY . .",
            "web.py": "",
        },
        [],
        "main.py:None: it may create a pool, but no service imports it",
    ),
    "worker's engine factory": (
        {
            "Dockerfile": create_dockerfile("celery -A main worker -c 2"),
            "main.py": FACTORY
            + "def run_task(): make_engine(NullPool)\ndef serve(): make_engine()",
        },
        [("api", 1, 2, 1)],
        "but not this call's other pools",
    ),
    "script with a shared variable": (
        {
            "compose.yml": create_compose("build: ., environment: [DATABASE_URL=postgres://db/x]"),
            "Dockerfile": create_dockerfile("python main.py"),
            "main.py": "print()",
        },
        [],
        "api was not counted: the service names a database",
    ),
    "image name without separators": (
        {
            "compose.yml": None,
            "Dockerfile": None,
            "main.py": None,
            "k8s.yml": DEPLOYMENT.replace("IMAGE", "acme/userservice"),
            "user-service/Dockerfile": create_dockerfile("uvicorn main:app --workers 2"),
            "user-service/main.py": ENGINE,
            "cart/Dockerfile": create_dockerfile(),
        },
        [("api", 15, 2, 1)],
        "The connection limit of db was not checked",
    ),
    "autoscaler beside a chart": (
        {
            "compose.yml": None,
            "chart/Chart.yaml": "name: shop",
            "chart/templates/api.yaml": DEPLOYMENT.replace("IMAGE", "api"),
            "hpa.yaml": "apiVersion: autoscaling/v2\nkind: HorizontalPodAutoscaler\n"
            "spec: {scaleTargetRef: {name: api}, maxReplicas: 9}",
        },
        [("api", 15, 1, 9)],
        "The connection limit of db was not checked",
    ),
}


@pytest.mark.parametrize(
    ("changes", "expected_rows", "expected_unknown"), UNCERTAIN_CASES.values(), ids=UNCERTAIN_CASES
)
def test_layout_is_read_with_its_unknown(audit_changes, changes, expected_rows, expected_unknown):
    result = audit_changes(changes)
    assert result.list_rows() == expected_rows
    assert expected_unknown in result.unknowns


def test_row_without_a_pool_cites_its_settings(audit_changes):
    pool = audit_changes(DJANGO).pools[0]
    assert (pool["file"], pool["line"]) == ("shop/settings.py", 1)


def test_host_of_a_driver_call_is_resolved(audit_changes):
    code = "import psycopg\nHOST = 'db'\ndef query(): psycopg.connect(host=HOST)"
    assert "host" not in audit_changes({"main.py": code}).unknowns


def test_add_on_supplies_the_database_url(audit_changes):
    code = "import os\n" + ENGINE.replace(
        "'postgresql://db/x'", "os.getenv('DATABASE_URL', 'postgresql://db/x')"
    )
    files = {"Procfile": "web: uvicorn main:app", "app.json": '{"addons": ["heroku-postgresql"]}'}
    result = audit_changes(files | {"compose.yml": None, "main.py": code})
    assert result.pools[0]["server"] == "unknown host"


def test_image_with_no_command_runs_its_gunicorn_file(audit_changes):
    files = {"compose.yml": None, "Dockerfile": "FROM python", "gunicorn_cfg.py": "workers = 3"}
    assert audit_changes(files).pools[0]["workers"]["value"] == 3


def test_uwsgi_arithmetic_uses_the_cpu_count(audit):
    files = {"Dockerfile": create_dockerfile("uwsgi a.ini --module main")}
    result = audit(BASE | files | {"a.ini": "[uwsgi]\nprocesses = %(%k * 2 + 1)"}, cpu_count=4)
    assert result.list_rows() == [("api", 15, 9, 1)]


@pytest.mark.parametrize(
    ("server", "expected_slots"),
    [
        ("{image: 'mariadb:10.3.22'}", 100),
        ("{image: 'mariadb:10.11'}", 151),
        ("{image: postgres, environment: [LIMIT=500], volumes: ['./a.sh:/init/a.sh']}", 497),
    ],
)
def test_image_and_its_scripts_set_the_limit(audit_changes, server, expected_slots):
    script = "psql -c \"ALTER SYSTEM SET max_connections = '$LIMIT'\""
    result = audit_changes({"compose.yml": create_compose(server=server), "a.sh": script})
    assert result.servers["db"][1] == expected_slots


MALFORMED_CASES = {
    "settings that include each other": DJANGO
    | {
        f"shop/{name}.py": SETTINGS + "from split_settings.tools import include\ninclude('*.py')"
        for name in ("settings", *(f"part{index}" for index in range(20)))
    },
    "uWSGI files that include each other": {"Dockerfile": create_dockerfile("uwsgi 0.ini")}
    | {
        f"{index}.ini": "[uwsgi]\nfor-glob = /app/*.ini\nini = %(_)\nendfor ="
        for index in range(20)
    },
    "null character in a pattern": {
        "compose.yml": create_compose('build: ., environment: {P: "a\\0b"}'),
        "Dockerfile": create_dockerfile("for f in $P/*.sh; do :; done; daphne main:app"),
    },
}


@pytest.mark.parametrize("changes", MALFORMED_CASES.values(), ids=MALFORMED_CASES)
def test_malformed_layout_is_still_audited(audit_changes, changes):
    assert len(audit_changes(changes).pools) == 1


def test_remedy_suits_the_server_when_the_engine_is_unknown(audit_changes):
    files = {
        "compose.yml": create_compose("build: ., command: daphne shop.wsgi", "{image: mysql}"),
        "shop/settings.py": "DATABASES = {'default': {'ENGINE': get_engine(), 'HOST': 'db'}}",
    }
    [finding] = audit_changes(DJANGO | files).report["findings"]
    assert "PgBouncer" not in finding["remedy"]


ENGINE_SERVICE = {"Dockerfile": create_dockerfile("gunicorn -w 2 main:app"), "main.py": ENGINE}


def test_overlay_includes_file_relative_to_base_file(audit):
    files = {
        "compose.yml": create_compose(),
        "extra/compose.big.yml": "include: [extra/cache.yml]\nservices:\n  api: {scale: 2}",
        "extra/cache.yml": "services:\n  cache: {image: redis}",
    }
    result = audit(ENGINE_SERVICE | files)
    assert result.list_rows("compose.yml + extra/compose.big.yml") == [("api", 15, 2, 2)]
    assert result.unknowns == ""


@pytest.mark.parametrize(
    ("image", "expected_limit"), [("acme/shop_postgres:1", 147), ("bitnami/postgresql", 97)]
)
def test_project_database_image_is_matched_to_its_dockerfile(audit, image, expected_limit):
    files = ENGINE_SERVICE | {
        "compose.yml": create_compose(server=f"{{image: '{image}'}}"),
        "pg/Dockerfile": 'FROM postgres\nCMD ["postgres", "-c", "max_connections=150"]',
    }
    result = audit({f"shop/{name}": text for name, text in files.items()}, "shop")
    assert result.servers == {"db": (30, expected_limit)}


@pytest.mark.parametrize(
    ("name", "expected_limit"), [("compose.data.yml", 97), ("compose.test.yml", None)]
)
def test_server_in_separate_compose_file_is_matched_by_host(audit, name, expected_limit):
    files = {
        "app/compose.yml": "services:\n  api: {build: ..}",
        f"data/{name}": "services:\n  db: {image: postgres}",
    }
    result = audit(ENGINE_SERVICE | files)
    assert (result.servers, result.report["can_exhaust"]) == ({"db": (30, expected_limit)}, None)


def test_debian_gunicorn_name_is_recognized(audit):
    dockerfile = ENGINE_SERVICE["Dockerfile"].replace("gunicorn", "gunicorn3")
    assert audit(ENGINE_SERVICE | {"Dockerfile": dockerfile}).pools[0]["workers"]["value"] == 2


def test_release_directory_selects_its_own_dockerfile(audit):
    files = {
        "main.py": ENGINE,
        "client/Dockerfile": "FROM python\nCMD python client.py",
        "docker/release/build/Dockerfile": ENGINE_SERVICE["Dockerfile"],
        "docker/release/compose.yml": "services:\n  web: {image: web}\n  db: {image: postgres}",
    }
    assert audit(files).list_rows() == [("web", 15, 2, 1)]


@pytest.mark.parametrize(
    ("url", "is_uncertain"), [("{secret}:{secret}@pg/x", False), ("u:{secret}@{host}/x", True)]
)
def test_uncertain_credentials_leave_host_certain(audit, url, is_uncertain):
    main = f"""
        import os, sqlalchemy
        secret, host = os.getenv("SECRET"), os.getenv("HOST", "pg")
        engine = sqlalchemy.create_engine(f"postgresql://{url}")
    """
    unknowns = audit(ENGINE_SERVICE | {"main.py": main}).unknowns
    assert ("name pg are uncertain: HOST may be set" in unknowns) == is_uncertain
    assert "SECRET" not in unknowns


@pytest.mark.parametrize(
    ("command", "expected_workers"),
    [
        ("multi start a b -c:a 4 -c:b 3", 7),
        ("multi start a b c -c 2 -c:a,b 5", 12),
        ("multi start 4 -c 2 -c:1-3 5", 17),
        ("multi start a b -P threads -c:a 50 -c:b 50", 2),
        ("multi start a b --autoscale=9,1 -c:a 2", 18),
        ("multi stopwait a b -c 9; celery -A main worker -c 3", 3),
    ],
)
def test_celery_multi_sums_its_nodes(audit, command, expected_workers):
    result = audit(ENGINE_SERVICE | {"Dockerfile": f"FROM python\nCMD celery -A main {command}"})
    assert [workers for _, _, workers, _ in result.list_rows()] == [expected_workers]


def test_default_host_that_names_no_service_counts_against_dependency(audit):
    files = {
        "compose.yml": """
            services:
              api: {build: ., env_file: .env, depends_on: [pg]}
              pg: {image: postgres}
        """,
        "main.py": """
            import os, sqlalchemy
            engine = sqlalchemy.create_engine(os.getenv("URL", "postgresql://db/x"))
        """,
    }
    result = audit(ENGINE_SERVICE | files)
    assert result.servers == {"pg": (30, 97)}
    assert "host of api is unknown" in result.unknowns


@pytest.mark.parametrize(
    ("script", "is_reported"), [("./manage.py send", True), ("certbot", False)]
)
def test_systemd_unit_is_followed_into_its_script(audit, script, is_reported):
    files = {"job.service": "[Service]\nExecStart=%h/app/job.sh", "job.sh": script}
    assert ("(systemd)" in audit(ENGINE_SERVICE | files).unknowns) == is_reported
