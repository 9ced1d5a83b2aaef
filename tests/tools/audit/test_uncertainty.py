"""Which numbers are certain, and what an uncertain one still shows."""

import pytest

COMPOSE = """
services:
  api: {build: .}
  db: {image: postgres}
"""
MAIN = "from sqlalchemy import create_engine\nengine = create_engine('postgresql://db/x', %s)\n"
FILES = {
    "compose.yml": COMPOSE,
    "Dockerfile": "FROM python\nCOPY . .\nCMD gunicorn main:app",
    "main.py": MAIN % "pool_size=30",
}


def list_certainties(result):
    return [s["certain"] for d in result.report["deployments"] for s in d["servers"]]


@pytest.mark.parametrize(
    ("expression", "expected_workers", "expected_verdict"),
    [
        ("os.cpu_count() * 2 + 1", 3, True),
        ("len(os.sched_getaffinity(0)) * 3", 3, True),
        ("os.cpu_count() + 1", 2, None),
        ("os.cpu_count()", None, None),
        ("os.cpu_count() // 2", None, None),
        ("80 // os.cpu_count()", None, None),
        ("min(os.cpu_count(), 2)", 2, None),
    ],
)
def test_cpu_dependent_workers_are_counted_for_one_cpu(
    audit, expression, expected_workers, expected_verdict
):
    result = audit(FILES | {"gunicorn.conf.py": f"import os\nworkers = {expression}"})
    assert result.pools[0]["workers"]["value"] == expected_workers
    assert result.report["can_exhaust"] is expected_verdict
    assert "give --cpus" in result.unknowns


@pytest.mark.parametrize(
    ("expression", "expected_workers"),
    [("$((2 * $(nproc) + 1))", 3), ("$(nproc)", None), ("$(($(nproc) / 2))", None)],
)
def test_nproc_is_counted_as_one_cpu(audit, expression, expected_workers):
    dockerfile = f"FROM python\nCOPY . .\nCMD gunicorn -w {expression} main:app"
    result = audit(FILES | {"Dockerfile": dockerfile})
    assert result.pools[0]["workers"]["value"] == expected_workers
    assert "give --cpus" in result.unknowns


@pytest.mark.parametrize(
    ("files", "expected_certainty"),
    [
        ({}, True),
        ({"fly.toml": ""}, False),
        ({"init.sql": "ALTER SYSTEM SET max_connections = 500"}, True),
        ({"compose.prod.yml": "services: [unclosed"}, False),
        ({"unused.py": MAIN % "pool_size=1"}, False),
    ],
)
def test_peak_is_uncertain_if_connections_may_be_missing(audit, files, expected_certainty):
    result = audit(FILES | files)
    assert bool(result.unknowns) == bool(files)
    assert list_certainties(result) == [expected_certainty]


def test_omission_in_one_deployment_leaves_other_peak_certain(audit):
    staging = COMPOSE.replace("{build: .}", "{build: ., scale: 2}")
    staging += "  auth: {image: keycloak, depends_on: [db]}"
    result = audit(FILES | {"staging/compose.yml": staging.replace("build: .", "build: ..")})
    assert list_certainties(result) == [True, False]


def test_size_from_example_module_is_uncertain(audit):
    files = {
        "main.py": "from config import DB_POOL_SIZE\n" + MAIN % "pool_size=DB_POOL_SIZE",
        "config.py.example": "DB_POOL_SIZE = 7",
    }
    size = audit(FILES | files).pools[0]["pool_size"]
    assert (size["value"], size["certain"]) == (17, False)


def test_singleton_provider_creates_its_pool(audit):
    main = """
        from dependency_injector import containers, providers
        from sqlalchemy import create_engine
        class Store:
            def __init__(self, url, size): self.engine = create_engine(url, pool_size=size)
        class Container(containers.DeclarativeContainer):
            store = providers.Singleton(Store, "postgresql://db/x", size=7)
    """
    result = audit(FILES | {"main.py": main})
    assert (result.servers, result.unknowns) == ({"db": (17, 97)}, "")


@pytest.mark.parametrize(
    ("variables", "expected_peak"),
    [("env_file: .env", 15), ("environment: [REPLICA=postgresql://db/y]", 30)],
)
def test_optional_flask_bind_counts_only_if_its_url_is_set(audit, variables, expected_peak):
    main = """
        import os
        from flask_sqlalchemy import SQLAlchemy
        SQLALCHEMY_DATABASE_URI = "postgresql://db/x"
        url = os.getenv("REPLICA", "")
        SQLALCHEMY_BINDS = {"replica": url} if url else {}
        db = SQLAlchemy(app)
    """
    compose = COMPOSE.replace("{build: .}", f"{{build: ., {variables}}}")
    result = audit(FILES | {"main.py": main, "compose.yml": compose})
    assert result.servers == {"db": (expected_peak, 97)}
    assert ("binds are defined conditionally" in result.unknowns) == (expected_peak == 15)


@pytest.mark.parametrize(
    ("name", "text", "is_reported"),
    [
        ("package.json", '{"dependencies": {"express": "5", "pg": "8"}}', True),
        (
            "package.json",
            '{"dependencies": {"react": "19"}, "devDependencies": {"pg": "8"}}',
            False,
        ),
        ("go.mod", "require github.com/jackc/pgx/v5 v5.7.0", True),
    ],
)
def test_driver_in_another_language_is_reported(audit, name, text, is_reported):
    files = {
        "compose.yml": COMPOSE + "  jobs: {build: jobs}",
        "jobs/Dockerfile": "FROM alpine\nCOPY . .\nCMD ./start",
        f"jobs/{name}": text,
    }
    result = audit(FILES | files)
    assert (f"jobs was not counted: jobs/{name} depends on" in result.unknowns) == is_reported


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("site.conf", "WSGIScriptAlias / /app/wsgi.py"),
        ("helm-values.yaml", "service:\n  env: [{name: GUNICORN_WORKERS, value: '2'}]"),
    ],
)
def test_unread_deployment_is_reported(audit, name, text):
    result = audit(FILES | {name: text})
    assert result.unknowns.startswith(name)


def test_overlay_that_only_scales_is_applied(audit):
    result = audit(FILES | {"compose.prod.yml": "services:\n  api: {scale: 3}"})
    assert result.list_rows("compose.yml + compose.prod.yml") == [("api", 40, 1, 3)]


def test_size_of_zero_for_one_cpu_is_not_unlimited(audit):
    result = audit(FILES | {"main.py": "import os\n" + MAIN % "pool_size=os.cpu_count() // 2"})
    assert result.report["can_exhaust"] is None


def test_server_bind_takes_precedence_over_embedded_binds(audit):
    main = """
        import vault
        from flask_sqlalchemy import SQLAlchemy
        SQLALCHEMY_DATABASE_URI = "postgresql://db/x"
        local = {"a": "sqlite://", "b": "sqlite://"}
        SQLALCHEMY_BINDS = local if vault.is_local() else {"a": "postgresql://db/y"}
        db = SQLAlchemy(app)
    """
    assert audit(FILES | {"main.py": main}).servers == {"db": (30, 97)}
