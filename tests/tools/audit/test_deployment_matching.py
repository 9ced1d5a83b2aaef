"""Which files form a deployment, and which of its containers run the repository's code."""

import pytest

CODE = {
    "Dockerfile": "FROM python\nCMD gunicorn -w 2 main:app",
    "main.py": """
        import os, poolwarden
        poolwarden.Pool(os.getenv("URL", "postgresql://db/x"), max_size=int(os.getenv("POOL", 5)))
    """,
}
COMPOSE = "services:\n  api: {build: ., ports: [80]}\n  db: {image: postgres}"
DJANGO_FILES = {
    "Dockerfile": "FROM python\nCMD gunicorn shop.wsgi",
    "shop/__init__.py": "",
    "shop/wsgi.py": "import django",
}


def create_manifest(name, image, command="", replicas=1, kind="Deployment"):
    return (
        f"apiVersion: apps/v1\nkind: {kind}\nmetadata:\n  name: {name}\nspec:\n"
        f"  replicas: {replicas}\n  template:\n    spec:\n      containers:\n"
        f"        - name: {name}\n          image: {image}\n          command: [{command}]\n"
    ).replace("          command: []\n", "")


@pytest.mark.parametrize(
    ("image", "worker_image"), [("<IMAGE_URL>", "a/b"), ("${IMAGE}", "a/b"), ("a/b:1", "a/b:2")]
)
def test_placeholder_or_shared_image_runs_repository_code(audit, image, worker_image):
    files = {
        "k8s/a.yaml": create_manifest("shop", image, replicas=4),
        "k8s/b.yaml": create_manifest("tasks", worker_image, "celery, -A, main, worker, -c3"),
    }
    assert audit(CODE | files).list_rows() == [("shop", 5, 2, 4), ("tasks", 5, 3, 1)]


def test_alembic_job_counts_one_connection(audit):
    files = {
        "k8s/a.yaml": create_manifest("api", "api"),
        "k8s/b.yaml": create_manifest("migrate", "api", "alembic, upgrade, head", kind="Job"),
    }
    assert audit(CODE | files).list_rows() == [("api", 5, 2, 1), ("migrate", 1, 1, 1)]


def test_sibling_trees_that_define_same_workload_are_separate_deployments(audit):
    files = {
        "cloud/tools/a.yaml": create_manifest("worker", "api", "rq, worker"),
        "cloud/services/api/a.yaml": create_manifest("api", "api", replicas=9),
        "onsite/api/a.yaml": create_manifest("api", "api", replicas=2),
        "onsite/db/a.yaml": create_manifest("db", "postgres"),
    }
    result = audit(CODE | files)
    assert result.list_rows("onsite") == [("api", 5, 2, 2)]
    assert sorted(result.list_rows("cloud")) == [("api", 5, 2, 9), ("worker", 5, 1, 1)]


def test_compose_file_that_only_redefines_services_is_an_overlay(audit):
    overlay = "services:\n  api: {image: 'api:full', scale: 3}"
    result = audit(CODE | {"compose.yml": COMPOSE, "compose.full.yml": overlay})
    assert list(result.deployments) == ["compose.yml", "compose.yml + compose.full.yml"]


def test_merged_service_is_located_at_its_own_keys(audit):
    compose = "x-base: &base\n  build: .\nservices:\n  api:\n    <<: *base\n    restart: always"
    assert audit(CODE | {"compose.yml": compose}).get_location("instances") == "compose.yml:6"


def test_script_named_like_procfile_is_not_parsed_as_one(audit):
    files = {"Procfile": "web: sh Procfile.sh", "Procfile.sh": "gunicorn -w 3 main:app"}
    result = audit(CODE | files)
    assert result.list_rows() == [("web", 5, 3, None)]
    assert "not audited" not in result.unknowns


def test_unmounted_pgbouncer_belongs_to_deployment_that_connects_to_it(audit):
    files = {
        "compose.yml": COMPOSE,
        "compose.prod.yml": "services:\n  app: {build: ., environment: [URL=postgres://gw:6432/x]}",
        "etc/pgbouncer.ini": "[databases]\nx = host=localhost\n[pgbouncer]\nlisten_port = 6432",
    }
    deployments = audit(CODE | files).deployments
    assert [len(deployment["pgbouncer_pools"]) for deployment in deployments.values()] == [0, 1]


def test_host_from_missing_secret_is_unknown(audit):
    files = {
        "compose.yml": "services:\n  api: {build: ., env_file: .env}",
        "shop/settings.py": "import os\nDATABASES = {'default': {"
        "'ENGINE': 'django.db.backends.postgresql', 'HOST': os.getenv('PGHOST')}}",
    }
    assert list(audit(DJANGO_FILES | files).servers) == ["unknown host"]


def test_missing_local_settings_are_read_from_deploy_directory(audit):
    databases = (
        "DATABASES = {'default': {'ENGINE': 'django.db.backends.postgresql', 'HOST': 'db', "
        "'OPTIONS': {'pool': {'max_size': %d}}}}\n"
    )
    files = {
        "compose.yml": COMPOSE,
        "shop/settings.py": databases % 4 + "from .local_settings import *",
        "deploy/local_settings.py": databases % 30,
    }
    result = audit(DJANGO_FILES | files)
    assert result.list_rows() == [("api", 30, 1, 1)]
    assert "deploy/local_settings.py was read in its place" in result.unknowns


def test_debug_directory_does_not_make_other_manifests_a_development_setup(audit):
    files = {
        "Procfile": "web: gunicorn main:app",
        "k8s/debug/a.yaml": create_manifest("shell", "busybox"),
        "k8s/api/a.yaml": create_manifest("api", "api", replicas=7),
    }
    assert audit(CODE | files).list_rows("k8s/api/a.yaml") == [("api", 5, 2, 7)]


STAGES = """
FROM python AS base
FROM base AS web
CMD gunicorn -w 4 main:app
FROM base AS worker
CMD celery -A main worker -c 6
FROM web AS dev
CMD uvicorn main:app --reload
"""


def test_each_production_stage_of_undeployed_dockerfile_is_a_service(audit):
    rows = audit(CODE | {"Dockerfile": STAGES}).list_rows()
    assert rows == [("web", 5, 4, None), ("worker", 5, 6, None)]


@pytest.mark.parametrize(("image", "expected_workers"), [("shop/api", 4), ("shop/api-worker", 6)])
def test_image_name_selects_dockerfile_stage(audit, image, expected_workers):
    files = {"Dockerfile": STAGES, "k8s/a.yaml": create_manifest("a", image)}
    assert audit(CODE | files).list_rows() == [("a", 5, expected_workers, 1)]


def test_build_context_is_directory_that_holds_copied_files(audit):
    files = {
        "backend/main.py": CODE["main.py"],
        "backend/settings/web.py": "workers = 9",
        "docker/Dockerfile": "FROM python\nCOPY backend/settings/web.py /g.py\n"
        "CMD gunicorn -c /g.py main:app",
        "docker/Dockerfile.a": "FROM python AS assets\nFROM nginx",
        "k8s/a.yaml": create_manifest("api", "api"),
    }
    assert audit(files).list_rows() == [("api", 5, 9, 1)]


@pytest.mark.parametrize("variable", ["DB_HOST=db", "DB_NAME=billing"])
def test_other_image_beside_named_build_is_unknown(audit, variable):
    compose = (
        "services:\n  api: {build: ., image: shop}\n  db: {image: postgres}\n"
        f"  worker: {{image: billing, environment: [{variable}]}}"
    )
    result = audit(CODE | {"compose.yml": compose})
    assert result.list_rows() == [("api", 5, 2, 1)]
    assert "worker was not counted" in result.unknowns


def test_service_that_imports_no_django_code_is_not_a_django_client(audit):
    files = {
        "compose.yml": "services:\n  api: {build: ., command: celery -A tasks worker -c 2}\n"
        "  web: {build: .}",
        "Dockerfile": "FROM python\nENV DJANGO_SETTINGS_MODULE=shop.settings\n"
        "CMD gunicorn shop.wsgi",
        "shop/settings.py": "DATABASES = {'default': {'ENGINE': 'postgresql'}}",
        "compute/tasks.py": "import celery",
    }
    assert audit(DJANGO_FILES | files).list_rows() == [("web", 1, 1, 1)]


def test_url_with_undecided_scheme_counts_against_deployed_server(audit):
    code = """
        import os, sqlalchemy
        scheme = "mysql" if os.environ["KIND"] == "mysql" else "postgresql"
        sqlalchemy.create_engine(sqlalchemy.URL.create(scheme, host=os.environ["HOST"]))
    """
    assert audit(CODE | {"compose.yml": COMPOSE, "main.py": code}).servers == {"db": (30, 97)}


def test_word_of_folded_command_keeps_its_own_line_and_certainty(audit):
    compose = """
        services:
          api:
            build: .
            command: >
              gunicorn main:app
              --bind ${ADDRESS}
              --workers 5
    """
    result = audit(CODE | {"compose.yml": compose})
    assert result.pools[0]["workers"]["certain"]
    assert result.get_location("workers") == "compose.yml:7"


def test_included_path_is_interpolated(audit):
    files = {"compose.yml": "include: ['compose.${SIZE:-small}.yml']", "compose.small.yml": COMPOSE}
    assert audit(CODE | files).unknowns == ""


def test_invalid_development_file_does_not_change_verdict(audit):
    files = {"compose.yml": COMPOSE, "compose.dev.yml": "services:\n\tapi: {image: x}"}
    assert audit(CODE | files).report["can_exhaust"] is False


def test_substitute_for_missing_settings_module_is_unknown(audit):
    files = {
        "shop/wsgi.py": "import django\nenviron.setdefault('DJANGO_SETTINGS_MODULE', 'generated')",
        "shop/settings.py": "DATABASES = {'default': {'ENGINE': 'postgresql'}}",
    }
    assert "shop/settings.py:None: the module that" in audit(DJANGO_FILES | files).unknowns


@pytest.mark.parametrize("image", ["team/orders-service", "team/orders_application"])
def test_image_matches_directory_despite_suffix(audit, image):
    files = {
        "orders/Dockerfile": CODE["Dockerfile"],
        "orders/main.py": CODE["main.py"],
        "billing/Dockerfile": "FROM python\nCMD gunicorn -w 9 main:app",
        "k8s/a.yaml": create_manifest("a", image),
    }
    assert audit(files).list_rows() == [("a", 5, 2, 1)]


def test_application_image_may_contain_name_of_proxy(audit):
    files = {"k8s/a.yaml": create_manifest("a", "team/fastapi-traefik", replicas=3)}
    assert audit(CODE | files).list_rows() == [("a", 5, 2, 3)]


def test_unidentified_image_with_missing_secret_is_unknown(audit):
    files = {
        "k8s/a.yaml": create_manifest("api", "api"),
        "k8s/b.yaml": create_manifest("reports", "team/reports")
        + "          envFrom: [{secretRef: {name: reports}}]",
    }
    assert "reports was not counted" in audit(CODE | files).unknowns


def test_undeployed_image_that_only_migrates_has_unknown_workers(audit):
    files = {
        "Dockerfile": 'FROM python\nENTRYPOINT ["sh", "entry.sh"]',
        "entry.sh": 'python main.py migrate\nexec "$@"',
    }
    assert audit(CODE | files).pools[0]["workers"]["value"] is None


def test_pools_counted_without_entry_module_are_uncertain(audit):
    files = {
        "Dockerfile": "FROM python\nCMD gunicorn --paste web.ini",
        "report.py": CODE["main.py"],
    }
    assert "the entry module was not found" in audit(CODE | files).unknowns


def test_image_matches_project_above_docker_directory(audit):
    files = {
        "auth/docker/app/Dockerfile": CODE["Dockerfile"],
        "auth/pyproject.toml": "",
        "auth/main.py": CODE["main.py"],
        "mail/docker/app/Dockerfile": CODE["Dockerfile"],
        "mail/pyproject.toml": "",
        "mail/main.py": "",
        "k8s/a.yaml": create_manifest("auth", "team/auth-app"),
        "k8s/b.yaml": create_manifest("mail", "team/mail-app"),
    }
    assert audit(files).list_rows() == [("auth", 5, 2, 1)]


def test_gunicorn_env_option_sets_variable(audit):
    files = {"Dockerfile": "FROM python\nCMD gunicorn --env POOL=12 main:app"}
    assert audit(CODE | files).list_rows()[0][1] == 12


def test_manifest_that_runs_development_server_is_audited(audit):
    manifest = create_manifest("api", "api", "uvicorn, 'main:app', --reload", replicas=4)
    result = audit(CODE | {"compose.yml": COMPOSE, "k8s/a.yaml": manifest})
    assert result.list_rows("k8s/a.yaml") == [("api", 5, 1, 4)]


def test_undeployed_image_that_prints_help_has_unknown_workers(audit):
    files = {"Dockerfile": "FROM python\nCMD python main.py --help"}
    assert audit(CODE | files).pools[0]["workers"]["value"] is None


def test_node_stage_of_python_dockerfile_is_not_a_client(audit):
    files = {
        "Dockerfile": f"FROM node AS ui\nCMD quasar serve\n{CODE['Dockerfile']}",
        "compose.yml": f"{COMPOSE}\n  ui: {{build: {{context: ., target: ui}}}}",
    }
    assert audit(CODE | files).list_rows() == [("api", 5, 2, 1)]
