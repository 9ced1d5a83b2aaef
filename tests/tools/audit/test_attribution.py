"""Each number and unknown is attributed to the setting, file or workload that causes it."""

import pytest

from poolwarden.tools.audit.report import run_audit
from poolwarden.tools.audit.settings import Overrides

DOCKERFILE = "FROM python\nWORKDIR /app\nCOPY . .\nCMD gunicorn main:app --threads 2"
COMPOSE = "services:\n  api: {build: .}\n  db: {image: postgres}\n"
APPLICATION = "from poolwarden import Pool\npool = Pool('postgresql://db/x', max_size=10)\n"
FILES = {"Dockerfile": DOCKERFILE, "main.py": APPLICATION}
SETTINGS = """
    import ast, json, os, decouple, environ, vault
    SECRET_KEY = "x"
    DATABASES = {
        "default": {"ENGINE": "django.db.backends.postgresql", "HOST": "db", "OPTIONS": %s}
    }
"""
SUPERVISOR = "[program:web]\ncommand=/srv/venv/bin/gunicorn -w 4 main:app\n"
POD = """
    apiVersion: v1
    kind: Pod
    metadata: {name: %s}
    spec: {containers: [{name: main, image: "%s"}]}
"""


def audit_django(audit, expression, options_text):
    files = {
        "Dockerfile": DOCKERFILE,
        "compose.yml": COMPOSE,
        "main.py": "import os\nos.environ.setdefault('DJANGO_SETTINGS_MODULE', 'settings')",
        "settings.py": SETTINGS % expression,
    }
    return audit(files, variables=(("OPTIONS", options_text),))


@pytest.mark.parametrize(
    "expression",
    [
        "json.loads(os.getenv('OPTIONS') or '{}')",
        "ast.literal_eval(os.environ['OPTIONS'])",
        "environ.Env().json('OPTIONS', {})",
        "decouple.config('OPTIONS', cast=json.loads)",
    ],
)
def test_pool_is_decoded_from_variable(audit, expression):
    result = audit_django(audit, expression, '{"pool": {"min_size": 60, "max_size": 160}}')
    assert result.list_rows() == [("api", 160, 1, 1)]
    assert result.report["can_exhaust"] is True


@pytest.mark.parametrize(
    ("expression", "expected_reason"),
    [
        ("vault.read()", "it comes from vault.read()"),
        ("json.loads(os.environ['OPTIONS'])", "json.loads() cannot decode its text"),
    ],
)
def test_unresolved_options_are_not_attributed_to_threads(audit, expression, expected_reason):
    result = audit_django(audit, expression, "{pool")
    assert result.list_rows() == [("api", 2, 1, 1)]
    assert result.unknowns == (
        "settings.py:4: one connection for each concurrent request was counted, "
        f"but OPTIONS may enable a pool: {expected_reason}"
    )
    assert result.report["can_exhaust"] is None


def test_unused_supervisor_program_is_unknown(audit):
    result = audit(FILES | {"compose.yml": COMPOSE, "deploy/web.conf": SUPERVISOR})
    assert "deploy/web.conf:2: this supervisord program was not counted" in result.unknowns


@pytest.mark.parametrize("path", ["deploy/web.conf", "deploy/web.ini"])
def test_named_supervisor_file_is_counted(audit, path):
    result = audit({"main.py": APPLICATION, path: SUPERVISOR}, ".", path, instances=3)
    assert result.list_rows() == [("web", 10, 4, 3)]
    assert result.get_location("workers") == f"{path}:2"
    assert "supervisord program" not in result.unknowns


@pytest.mark.parametrize(
    ("overlap_percent", "expected_citation"),
    [
        (None, "Procfile:1: deploy overlap is 1 (25% assumed, rounded up)"),
        (50, "command line: --overlap is 2 (50%, rounded up)"),
    ],
)
def test_overlap_cites_flag_only_when_given(audit, tmp_path, overlap_percent, expected_citation):
    audit({"main.py": APPLICATION, "Procfile": "web: gunicorn main:app"})
    overrides = Overrides(instances=4, overlap_percent=overlap_percent)
    report = run_audit([tmp_path.relative_to(tmp_path)], overrides)
    (client,) = report.topologies[0].deployment.iter_clients()
    assert client.surge.cite_count() == expected_citation


@pytest.mark.parametrize(
    ("image", "is_counted", "is_unknown"),
    [
        ("registry.k8s.io/e2e-test-images/agnhost:2", False, False),
        ("other/greeter:2", False, True),
        ("acme/greeter:2", False, True),
        ("other/backend:2", False, True),
        ("acme/shop:2", True, False),
    ],
)
def test_pod_with_third_party_image_is_not_counted(audit, image, is_counted, is_unknown):
    files = {f"shop/{name}": text for name, text in FILES.items()}
    files["k8s/shop.yaml"] = POD % ("shop", "acme/shop:1")
    files["k8s/demo.yaml"] = POD % ("demo-app", image)
    files["other/Dockerfile"] = "FROM node"
    result = audit(files)
    assert ("demo-app" in [row[0] for row in result.list_rows()]) is is_counted
    assert ("demo-app" in result.unknowns) is is_unknown


def test_override_files_are_added_to_default_file(audit):
    files = FILES | {
        "default.yml": "services:\n  api: {build: ., depends_on: [db]}",
        "proxy.yml": "services:\n  proxy: {image: traefik}",
        "db.override.yml": "services:\n  db: {image: postgres}",
        "jobs.override.yml": "services:\n  jobs: {build: ., scale: 2}",
    }
    result = audit(files)
    expected_rows = [("api", 10, 1, 1), ("jobs", 10, 1, 2)]
    assert result.list_rows("default.yml + db.override.yml + jobs.override.yml") == expected_rows
    assert "default.yml:None: its override files were counted one at a time" in result.unknowns


@pytest.mark.parametrize(
    ("path", "text", "expected_format"),
    [
        ("manifest.yml", "applications:\n- {name: api, instances: 9}", "Cloud Foundry"),
        ("aws/cdk.json", "{}", "AWS CDK"),
        ("infra/main.tf", 'resource "aws_ecs_service" "api" {}', "Terraform"),
        ("api.service", "[Service]\nExecStart=/bin/gunicorn -w 9 main:app", "systemd"),
        ("stack.yaml", "Resources:\n  Api:\n    Type: AWS::ECS::Service", "CloudFormation"),
        ("fly.toml", "app = 'api'", "fly.toml"),
        ("copilot/api/manifest.yml", "type: Backend Service", "AWS Copilot"),
        ("deploy/api.yml.j2", "kind: Deployment", "Jinja manifests"),
        ("deploy/crontab", "*/5 * * * * python jobs.py", "crontab"),
        ("manifest.yml", "name: plugin", None),
        ("infra/dev/main.tf", "", None),
    ],
)
def test_unread_deployment_format_is_unknown(audit, path, text, expected_format):
    result = audit(FILES | {"compose.yml": COMPOSE, path: text})
    expected = f"{path}:None: audit does not read this deployment format ({expected_format})"
    assert result.unknowns == (expected if expected_format else "")


def test_finding_adds_workers_of_each_program_in_service(audit):
    files = FILES | {
        "compose.yml": COMPOSE,
        "Dockerfile": DOCKERFILE + " -w 8 & celery -A main worker -c 3 --pool prefork",
    }
    (finding,) = (f for f in audit(files).report["findings"] if f["rule"] == "oversubscribed")
    assert "1 instance x 11 workers can open 110 connections" in str(finding)


@pytest.mark.parametrize(
    ("command", "expected_workers"),
    [
        ("python -m gunicorn.app.wsgiapp -c conf.py main:app", 3),
        ("python main.py -c conf.py", 1),
        ("python -m main -c conf.py", 1),
    ],
)
def test_program_option_is_not_read_as_inline_code(audit, command, expected_workers):
    files = {"main.py": APPLICATION, "conf.py": "workers = 3", "Procfile": f"web: {command}"}
    result = audit(files, instances=1)
    assert result.list_rows() == [("web", 10, expected_workers, 1)]
    assert result.report["deployments"][0]["name"] == "Procfile"


def test_wrapper_named_like_constructor_counts_once_for_each_caller(audit):
    source = """
        import sqlalchemy
        def create_engine(url):
            return sqlalchemy.create_engine(url)
        def configure(registry):
            registry.engine = create_engine(registry.url)
    """
    result = audit(FILES | {"compose.yml": COMPOSE, "main.py": source})
    assert result.list_rows() == [("api", 15, 1, 1)]


@pytest.mark.parametrize(
    ("subject", "expected_size"), [("'small'", 2), ("'tiny'", 2), ("'x'", 5), ("read()", 30)]
)
def test_match_statement_selects_case(audit, subject, expected_size):
    source = f"""
        from poolwarden import Pool
        match {subject}:
            case "large": size = 30
            case "small" | "tiny": size = 2
            case _: size = 5
        pool = Pool("postgresql://db/x", max_size=size)
    """
    result = audit(FILES | {"compose.yml": COMPOSE, "main.py": source})
    assert result.list_rows() == [("api", expected_size, 1, 1)]


def test_legacy_flask_setting_passed_as_engine_option_is_not_unknown(audit):
    source = """
        from flask_sqlalchemy import SQLAlchemy
        SQLALCHEMY_DATABASE_URI = "postgresql://db/x"
        SQLALCHEMY_POOL_SIZE = 40
        db = SQLAlchemy(engine_options={"pool_size": SQLALCHEMY_POOL_SIZE})
    """
    result = audit(FILES | {"compose.yml": COMPOSE, "main.py": source})
    assert (result.list_rows(), result.unknowns) == ([("api", 50, 1, 1)], "")


def test_production_image_does_not_use_development_stage(audit):
    stages = "FROM python AS run\nCMD gunicorn -w 4 main:app\nFROM run AS dev\nCMD flask run"
    files = {
        "main.py": APPLICATION,
        "Dockerfile": stages,
        "compose.yml": "services:\n  api: {image: shop}\n  db: {image: postgres}",
        "compose.dev.yml": "services:\n  api: {image: shop, build: {context: ., target: dev}}",
    }
    assert audit(files).list_rows("compose.yml") == [("api", 10, 4, 1)]


def test_dockerfile_path_is_resolved_from_project_directory(audit):
    compose = COMPOSE.replace("build: .", "build: {context: ., dockerfile: ops/Dockerfile}")
    files = {"main.py": APPLICATION, "ops/Dockerfile": DOCKERFILE, "ops/compose.yml": compose}
    result = audit(files)
    assert (result.list_rows(), result.unknowns) == ([("api", 10, 1, 1)], "")


@pytest.mark.parametrize(("autostart", "is_unknown"), [("true", False), ("%(ENV_WEB)s", True)])
def test_conditional_supervisor_program_is_unknown(audit, autostart, is_unknown):
    files = {"main.py": APPLICATION, "web.conf": f"{SUPERVISOR}autostart={autostart}"}
    result = audit(files, ".", "web.conf")
    assert ("web.conf:3: this program was counted" in result.unknowns) is is_unknown
