"""Commands, counts and connections that no row accounts for are unknowns."""

from pathlib import Path

import pytest

COMPOSE = "services:\n  api: {build: .}\n  db: {image: postgres}\n"
APPLICATION = "from poolwarden import Pool\npool = Pool('postgresql://db/x')\n"
FILES = {
    "compose.yml": COMPOSE,
    "Dockerfile": "FROM python\nWORKDIR /app\nCOPY . .\nCMD gunicorn main:app",
    "main.py": APPLICATION,
}
AUTOSCALER = """
    apiVersion: autoscaling/v2
    kind: HorizontalPodAutoscaler
    spec:
      scaleTargetRef: {kind: Rollout, name: other}
      maxReplicas: 30
"""
DEPLOYMENT = """
    apiVersion: apps/v1
    kind: Deployment
    metadata: {name: api}
    spec: {template: {spec: {containers: [{name: api, image: "api:%s"}]}}}
"""


@pytest.mark.parametrize(
    ("files", "expected_unknown"),
    [
        ({"jobs.sh": "celery -A main worker"}, "jobs.sh:1: this may start celery worker"),
        ({"dev.sh": "python manage.py rqworker"}, "dev.sh:1: this may start rq"),
        ({"ws.service": "ExecStart=/bin/daphne main:app"}, "ws.service:1: this may start daphne"),
        ({"conf/gunicorn_prod.py": "workers = 9"}, "gunicorn_prod.py:1: this sets gunicorn's"),
        ({"hpa.yaml": AUTOSCALER}, "hpa.yaml:5: this autoscaler allows 30"),
        ({"init.sql": "ALTER SYSTEM SET max_connections TO 5;"}, "init.sql:1: this sets max_conn"),
        ({"main.py": APPLICATION + "psycopg.connect(url)"}, "main.py:3: psycopg.connect() opens"),
        (
            {
                "compose.yml": COMPOSE + "  jobs: {build: ., command: python j.py}",
                "j.py": "__import__(x)",
            },
            "compose.yml:4: jobs was not counted: no import of main.py",
        ),
        (
            {
                "main.py": "import sqlalchemy\nengine = sqlalchemy.create_engine('sqlite:///x')",
                "requirements.txt": "flask\npsycopg2",
            },
            "requirements.txt:2: only SQLite was counted",
        ),
    ],
)
def test_omission_makes_verdict_unknown(audit, files, expected_unknown):
    result = audit(FILES | files)
    assert expected_unknown in result.unknowns
    assert result.report["can_exhaust"] is None


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"jobs.sh": "# celery -A main worker\necho starting celery worker\npip install uvicorn -U"},
        {"run.sh": "uvicorn main:app --reload", "dev.sh": "daphne main:app"},
        {"flower.sh": "celery flower"},
        {"conf/gunicorn_prod.py": "workers = 1"},
        {"init.sql": "ALTER SYSTEM SET max_connections TO 100;"},
        {"unused.py": "psycopg.connect(url)"},
    ],
)
def test_irrelevant_text_is_not_an_omission(audit, files):
    assert audit(FILES | files).report["can_exhaust"] is False


def test_unreadable_searched_file_is_not_an_unknown(audit):
    Path("requirements.txt").write_text("flask", encoding="utf-16")
    Path("init.sql").write_bytes(b"\xff\xfe\xfd")
    assert audit(FILES).unknowns == ""


@pytest.mark.parametrize(
    ("tag", "is_assumed"), [("backup", True), ("latest", False), ("v2", False)]
)
def test_image_with_variant_tag_is_reported_as_assumed(audit, tag, is_assumed):
    files = {"Dockerfile": FILES["Dockerfile"], "main.py": APPLICATION, "k.yaml": DEPLOYMENT % tag}
    result = audit(files)
    assert ("image was taken to be" in result.unknowns) is is_assumed
    assert result.pools[0]["instances"]["certain"] is not is_assumed


@pytest.mark.parametrize(
    ("field", "expected_evidence"),
    [
        ("command: [python, load.py]", "it runs Python"),
        ("env: [{name: POSTGRES_USER, value: x}]", "it sets POSTGRES_USER"),
    ],
)
def test_unmatched_workload_that_may_connect_is_unknown(audit, field, expected_evidence):
    job = (DEPLOYMENT % "1").replace(": api", ": loader").replace('"api:1"', f"x/loader, {field}")
    files = {"Dockerfile": FILES["Dockerfile"], "main.py": APPLICATION}
    result = audit(files | {"api.yaml": DEPLOYMENT % "1", "loader.yaml": job})
    assert f"its image matches no Dockerfile, and {expected_evidence}" in result.unknowns


def test_overlay_without_base_file_is_unknown(audit):
    files = {name: text for name, text in FILES.items() if name != "compose.yml"}
    overlay = "services:\n  jobs: {build: ., scale: 2}"
    result = audit(files | {"eu.yml": COMPOSE, "us.yml": COMPOSE, "jobs.override.yml": overlay})
    assert "jobs.override.yml:None: this overlay's base file was not found" in result.unknowns


def test_image_named_like_directory_is_not_matched_to_database_dockerfile(audit):
    files = {f"shop/{name}": text for name, text in FILES.items()}
    files["shop/compose.yml"] = (
        "services:\n  api: {image: acme/shop}\n  db: {build: {dockerfile: Dockerfile.pg}}"
    )
    files["shop/Dockerfile.pg"] = "FROM postgres"
    result = audit(files)
    assert (list(result.deployments), result.servers) == (["shop/compose.yml"], {"db": (10, 97)})
