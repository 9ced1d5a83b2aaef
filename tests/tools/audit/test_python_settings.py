"""How Python settings are evaluated, and which pools a service holds."""

from pathlib import Path
from textwrap import dedent

import pytest

from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.python.program import Program, find_pool_modules
from poolwarden.tools.audit.settings import Diagnostics
from poolwarden.tools.audit.source_tree import SourceTree

COMPOSE = """
services:
  api:
    build: .
    command: {command}
    environment: {{POOL: "33", STAGE: production, PRIMARY: db, DYNACONF_DB__OVERFLOW: "2"}}
    {extra}
  db: {{image: postgres}}
  other: {{image: postgres}}
"""
IMPORTS = "import os, sqlalchemy as sa\nURL = 'postgresql://db/x'\n"
ENGINE = "\nsa.create_engine(URL, pool_size=size, max_overflow=0)"
MISSING_ENV_FILE = "env_file: missing.env"
DJANGO = "DB = {'ENGINE': 'django.db.backends.postgresql', 'HOST': 'db'}\n"
WSGI = "import os\nos.environ.setdefault('DJANGO_SETTINGS_MODULE', 'project.settings')"


@pytest.fixture
def audit_code(audit):
    def audit_main(code, files=(), command="uvicorn main:app", extra=""):
        compose = COMPOSE.format(command=command, extra=extra)
        base = {"compose.yml": compose, "Dockerfile": "FROM python"}
        return audit(base | {"main.py": IMPORTS + dedent(code)} | dict(files))

    return audit_main


@pytest.fixture
def audit_django(audit_code):
    def audit_settings(code, extra=""):
        files = {"project/wsgi.py": WSGI, "project/settings.py": IMPORTS + DJANGO + dedent(code)}
        return audit_code("", files, "gunicorn project.wsgi", extra)

    return audit_settings


def list_sizes(result):
    sizes = (pool["pool_size"] for pool in result.pools)
    return [size["value"] if size["certain"] else f"{size['value']}?" for size in sizes]


@pytest.mark.parametrize(
    ("code", "expected_size"),
    [
        ("try:\n size = int(os.getenv('POOL'))\nexcept ValueError:\n size = 99", 33),
        ("try:\n size = int(os.environ['UNSET'])\nexcept KeyError:\n size = 7", 7),
        ("try:\n size = int(os.getenv('STAGE'))\nexcept ValueError:\n size = 7", 7),
        ("try:\n size = unknown()\nexcept ValueError:\n size = 7", "7?"),
        ("size = 3 if unknown() else None\nif size is None:\n size = 2", 3),
        ("o = {}\nif unknown():\n o['k'] = 1\nsize = 2 if 'k' in o else 9", 9),
        ("o = {}\no[unknown()] = 1\nsize = 9 if 'k' in o else 2", 9),
        ("size = {'a': 2, 'b': 9}.get('a' if unknown() else 'b')", 9),
        ("class F:\n def __call__(self):\n  return 8\nsize = F()()", 8),
        ("size = 6 if isinstance(os.getenv('POOL'), str) else 50", 6),
        ("class C:\n size = 4\nc = C()\nsetattr(c, unknown(), 9)\nsize = c.size", "4?"),
        ("sizes = [1]\nsizes.append(5)\nsizes.extend([8])\nsize = max(sizes)", 8),
        ("s = []\nif unknown():\n s.append('k')\nsize = 9 if 'k' in s else 2", 9),
        ("size = int(''.join(['1', '2']))", 12),
        ("size = int('%(a)s0' % {'a': 4})", 40),
        ("size = int(f'{1 if unknown() else 2}{3 if unknown() else 4}')", 24),
    ],
)
def test_expression_gives_pool_size(audit_code, code, expected_size):
    assert list_sizes(audit_code(code + ENGINE)) == [expected_size]


def test_undecided_branch_is_not_reported_as_an_error(audit_code):
    code = "size = None\nif 'k' in unknown():\n size = unknown()\nsize = int(size)"
    unknowns = audit_code(code + ENGINE).unknowns
    assert "it comes from unknown()" in unknowns
    assert "raises an error" not in unknowns


YAML_SIZE = "yaml.safe_load(open('conf/app.yaml'))['db']['size']"
PARSER = "p = configparser.ConfigParser()\np.read('conf/app.ini')\n"
DYNACONF = "s = dynaconf.Dynaconf(settings_files=['conf/app.toml'])\n"
DATA_FILES = {
    "conf/app.yaml": "db:\n  size: 21",
    "conf/app.toml": "[db]\nsize = 22",
    "conf/app.json": '{"size": 23}',
    "conf/app.ini": "[db]\nsize = 24",
    "conf/stages.toml": "[default]\nsize = 1\n[production]\nsize = 25",
    "conf/cycle.yaml": "&a [*a, *a]",
}


@pytest.mark.parametrize(
    ("code", "expected_size"),
    [
        (f"size = {YAML_SIZE}", 21),
        (
            "with open(os.path.join(os.path.dirname(__file__), 'conf', 'app.toml'), 'rb') as f:\n"
            " size = tomllib.load(f)['db']['size']",
            22,
        ),
        ("size = json.loads((Path(__file__).parent / 'conf/app.json').read_text())['size']", 23),
        (PARSER + "size = p.getint('db', 'size')", 24),
        (PARSER + "size = int(p['db']['size'])", 24),
        (PARSER + "size = p.getint('db', 'absent', fallback=4)", 4),
        (DYNACONF + "size = s.DB.size", 22),
        (DYNACONF + "size = s.db.overflow", 2),
        (DYNACONF + "size = s.get('absent', 5)", 5),
        (
            "size = dynaconf.Dynaconf(settings_files=['stages.toml'], environments=True,"
            " env_switcher='STAGE').SIZE",
            25,
        ),
        ("size = yaml.safe_load(open('absent.yaml')).get('size', 3)", "None?"),
        ("size = yaml.safe_load(open('cycle.yaml'))[0]", "None?"),
    ],
)
def test_data_file_gives_pool_size(audit_code, code, expected_size):
    imports = "import configparser, dynaconf, json, tomllib, yaml\nfrom pathlib import Path\n"
    assert list_sizes(audit_code(imports + code + ENGINE, DATA_FILES)) == [expected_size]


def test_mounted_data_file_is_uncertain(audit_code):
    extra = "volumes: ['/etc/app.yaml:/conf/app.yaml']"
    result = audit_code(f"import yaml\nsize = {YAML_SIZE}{ENGINE}", DATA_FILES, extra=extra)
    assert list_sizes(result) == ["21?"]
    assert result.get_location("pool_size") == "conf/app.yaml:2"


@pytest.mark.parametrize(
    "member",
    [
        """
        @field_validator("uri", mode="before")
        @classmethod
        def assemble(cls, v, info):
            if isinstance(v, str):
                return v
            return PostgresDsn.build(scheme="postgresql", host=info.data.get("primary"))
        """,
        """
        @validator("uri", pre=True)
        def assemble(cls, v, values):
            return v or f"postgresql://{values['primary']}/x"
        """,
        """
        @model_validator(mode="after")
        def assemble(self):
            if not self.uri:
                self.uri = f"postgresql://{self.primary}/x"
            return self
        """,
        "\n        uri: str = Field(default_factory=lambda: URL)",
        "\n        uri: str = Field(URL, validation_alias=AliasChoices('A', 'B'))",
    ],
)
@pytest.mark.parametrize("instance", ["Settings()", "Settings.model_validate({})"])
def test_pydantic_settings_assemble_url(audit_code, member, instance):
    code = f"""
    from pydantic import AliasChoices, BaseSettings, Field, PostgresDsn
    class Settings(BaseSettings):
        primary: str = "other"
        uri: str | None = None{member}
    sa.create_engine(str({instance}.uri))
    """
    assert audit_code(code).servers == {"db": (15, 97), "other": (0, 97)}


@pytest.mark.parametrize(
    ("selection", "expected_size"),
    [
        ("{'production': Production, 'large': Large}[os.getenv('STAGE', 'large')]", 13),
        ("'config.Production'", 13),
        ("unknown()", 60),
    ],
)
def test_flask_uses_selected_configuration_class(audit_code, selection, expected_size):
    config = """
    class Production:
        SQLALCHEMY_ENGINE_OPTIONS = {"pool_size": 3}
    class Large:
        SQLALCHEMY_ENGINE_OPTIONS = {"pool_size": 50}
    """
    code = f"""
    import flask, flask_sqlalchemy
    from config import Large, Production
    app = flask.Flask(__name__)
    app.config.from_object({selection})
    flask_sqlalchemy.SQLAlchemy(app)
    """
    assert list_sizes(audit_code(code, {"config.py": config})) == [expected_size]


@pytest.mark.parametrize(
    ("code", "expected_sizes"),
    [
        ("DATABASES = {'default': DB}\nif os.getenv('R'):\n DATABASES['r'] = dict(DB)", [1]),
        (
            "DATABASES = {'default': DB}\nif unknown():\n DATABASES = {'default': DB, 'r': DB}",
            [1, "1?"],
        ),
        (
            "DATABASES = {}\ntry:\n if 'default' not in DATABASES:\n"
            "  DATABASES.update({'default': DB})\nexcept NameError:\n DATABASES = {}",
            [1],
        ),
    ],
)
def test_django_aliases_follow_branches(audit_django, code, expected_sizes):
    assert list_sizes(audit_django(code)) == expected_sizes


def test_alias_that_only_a_missing_file_can_enable_is_an_unknown(audit_django):
    code = "DATABASES = {'default': DB}\nif os.getenv('R'):\n DATABASES['r'] = dict(DB)"
    result = audit_django(code, MISSING_ENV_FILE)
    assert len(result.pools) == 1
    assert "was not counted: R may be set by missing.env" in result.unknowns


def test_pool_that_only_a_missing_file_can_size_is_not_counted(audit_django):
    code = """
    size = int(os.environ['SIZE']) if 'SIZE' in os.environ else None
    if size is not None:
        DB['OPTIONS'] = {'pool': {'min_size': 1, 'max_size': size}}
    DATABASES = {'default': DB}
    """
    result = audit_django(code, MISSING_ENV_FILE)
    assert result.pools[0]["library"] == "Django, no pool"
    assert "OPTIONS may enable a pool: SIZE may be set by missing.env" in result.unknowns


def test_configure_call_is_read_only_for_its_own_script(audit_code):
    call = "settings.configure(\n DATABASES={'default': DB})"
    files = {"smoke.py": f"from django.conf import settings\n{DJANGO}{call}"}
    assert "smoke.py" not in audit_code("import django\nsize = 3" + ENGINE, files).unknowns
    result = audit_code("", files, "python smoke.py")
    assert [pool["library"] for pool in result.pools] == ["Django, no pool"]


@pytest.mark.parametrize(
    "command", ["python tests/manage.py runserver", "gunicorn --chdir tests project.wsgi"]
)
def test_code_in_skipped_directory_is_read_when_a_service_runs_it(audit_code, command):
    files = {
        "tests/manage.py": WSGI,
        "tests/project/wsgi.py": WSGI,
        "tests/project/settings.py": DJANGO + "DATABASES = {'default': DB}",
    }
    result = audit_code("", files, command)
    assert [pool["library"] for pool in result.pools] == ["Django, no pool"]


@pytest.mark.parametrize(
    ("code", "expected_unknown"),
    [
        ("def query(source):\n return sa.create_engine(source.url)\nquery", "given at run time"),
        ("for url in unknown():\n sa.create_engine(url, pool_size=9)", "given at run time"),
        (
            "async def probe():\n e = sa.ext.asyncio.create_async_engine(URL, pool_size=9)\n"
            " async with e.connect(): pass\n await e.dispose()",
            "only one function call",
        ),
        (
            "def seed():\n e = sa.create_engine(URL)\n with Session(e): pass",
            "only one function call",
        ),
    ],
)
def test_secondary_engine_is_an_unknown(audit_code, code, expected_unknown):
    result = audit_code(f"size = 3{ENGINE}\n{code}")
    assert list_sizes(result) == [3]
    assert expected_unknown in result.unknowns


def test_global_engine_with_unresolved_url_is_counted(audit_code):
    code = f"size = 3{ENGINE}\ndef init(url):\n global e\n e = sa.create_engine(url)"
    assert list_sizes(audit_code(code)) == [3, 15]


def test_database_settings_are_evaluated_after_expensive_settings(audit_django):
    code = """
    def spin():
        for a in range(100):
            for b in range(100):
                pass
    def get_databases():
        return {'default': DB}
    spin(), spin()
    DATABASES = get_databases()
    """
    assert list_sizes(audit_django(code)) == [1]


def test_timeout_that_a_missing_file_may_change_is_checked(audit_code):
    code = "sa.create_engine(URL, pool_timeout=int(os.getenv('TIMEOUT', '60')))"
    assert audit_code(code, extra=MISSING_ENV_FILE).rules == ["long_checkout_timeout"]


def test_rebound_global_holds_one_pool(audit_code):
    code = "def init(n):\n global e\n e = sa.create_engine(URL, pool_size=n)\ninit(1)\ninit(2)"
    assert list_sizes(audit_code(code)) == [12]


def test_argument_is_traced_through_several_callers(audit_code):
    code = """
    def make(size): return sa.create_engine(URL, pool_size=size)
    def wrap(size): return make(size)
    def open_session(size): return wrap(size)
    def start(): open_session(7)
    """
    assert list_sizes(audit_code(code)) == [17]


@pytest.mark.parametrize(("decorator", "expected_size"), [("", "unlimited"), ("@cache", 15)])
def test_engine_for_each_request_is_unbounded(audit_code, decorator, expected_size):
    code = f"""
    {decorator}
    def get_engine(): return sa.create_engine(URL)
    def get_session(): yield Session(get_engine())
    def handle(session=Depends(get_session)): pass
    """
    assert list_sizes(audit_code(code)) == [expected_size]


SUBCOMMANDS = """
def connect(): return sa.create_engine(URL, pool_size=20)
@cli.command()
def purge_rows(): connect()
@cli.command("serve")
def run_server(): return sa.create_engine(URL, pool_size=1)
"""


def test_pools_of_different_subcommands_do_not_add_up(audit_code):
    assert list_sizes(audit_code(SUBCOMMANDS, command="python main.py purge-rows")) == [30]


@pytest.mark.parametrize(("word", "expected_size"), [("serve", 11), ("purge-rows", 30)])
def test_arguments_select_subcommand(tmp_path, word, expected_size):
    (script := tmp_path / "main.py").write_text(IMPORTS + SUBCOMMANDS)
    index = ModuleIndex(SourceTree([tmp_path], Diagnostics(), []))
    program = Program(index, Path(tmp_path), [script], Environment(), None)
    program.arguments = ["main.py", word]
    pools = program.read_pools(find_pool_modules(index))
    assert [pool.max_size.value for pool in pools] == [expected_size]
