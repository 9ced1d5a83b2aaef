"""Which Compose services are counted, and which containers are not the repository's."""

import pytest

from tests.tools.audit.test_deployment_matching import CODE, create_manifest

DATABASE = "  db: {image: postgres}\n"
API_ROW = ("api", 5, 2, 1)


def create_project(*services, api="{build: .}"):
    lines = "".join(f"  {service}\n" for service in services)
    return CODE | {"compose.yml": f"services:\n{DATABASE}  api: {api}\n{lines}"}


@pytest.mark.parametrize(
    "service",
    [
        "sso: {image: 'ghcr.io/vendor/server:1', command: server}",
        "api-docs: {image: vendor/api}",
        "cache: {image: '${CACHE_IMAGE}', command: memcached -m 64}",
        "edge: {image: acme/edge, command: nginx, environment: [DB_HOST=db]}",
        "panel: {image: vendor/panel, env_file: shared.env}",
        "monitor: {image: vendor/monitor, environment: ['DATABASE_URL=sqlite:///x.db']}",
        "assets: {build: ., network_mode: none}",
    ],
)
def test_service_that_cannot_run_the_pool_has_no_row(audit, service):
    result = audit(create_project(service) | {"shared.env": "DB_HOST=db"})
    assert (result.list_rows(), result.report["can_exhaust"]) == ([API_ROW], False)


def test_file_of_vendor_images_is_not_a_deployment(audit):
    files = {"monitoring/compose.yml": "services:\n  apm-server: {image: vendor/apm-server}"}
    assert list(audit(create_project() | files).deployments) == ["compose.yml"]


def test_image_named_after_project_excludes_its_suffixed_sibling(audit):
    services = "  a: {image: acme/shop}\n  b: {image: acme/shop-search}"
    files = {"pyproject.toml": "name = 'shop'", "compose.yml": f"services:\n{DATABASE}{services}"}
    assert audit(CODE | files).list_rows() == [("a", 5, 2, 1)]


def test_application_image_named_after_database_is_not_a_server(audit):
    files = {"k8s/a.yaml": create_manifest("api", "acme/fastapi-postgres", replicas=3)}
    assert audit(CODE | files).list_rows() == [("api", 5, 2, 3)]


def test_service_without_any_command_has_no_row(audit):
    files = create_project("base: {build: .}", api="{build: ., command: 'gunicorn -w2 main:app'}")
    assert audit(files | {"Dockerfile": "FROM python:3"}).list_rows() == [API_ROW]


@pytest.mark.parametrize("service", ["api-dev: {build: .}", "b: {build: ., profiles: [debug]}"])
def test_development_variant_of_service_is_skipped(audit, service):
    result = audit(create_project(service))
    assert result.list_rows() == [API_ROW]
    assert any("named for development" in note for note in result.report["notes"])


@pytest.mark.parametrize(
    ("profile", "scale", "dotenv", "expected_verdict"),
    [
        ("batch", 2, "", False),
        ("batch", 9, "", None),
        ("batch", 9, "COMPOSE_PROFILES=web,batch", True),
        ("production", 9, "", True),
    ],
)
def test_optional_profile_cannot_decide_a_yes(audit, profile, scale, dotenv, expected_verdict):
    files = create_project(f"jobs: {{build: ., scale: {scale}, profiles: [{profile}]}}")
    result = audit(files | {".env": dotenv})
    assert result.list_rows() == [API_ROW, ("jobs", 5, 2, scale)]
    assert result.report["can_exhaust"] is expected_verdict


def test_service_that_must_exit_first_is_not_added(audit):
    api = "{build: ., depends_on: {migrate: {condition: service_completed_successfully}}}"
    assert audit(create_project("migrate: {build: .}", api=api)).list_rows() == [API_ROW]


def test_version_1_file_is_read(audit):
    compose = "api:\n  build: .\n  links: ['db:db']\ndb:\n  image: postgres"
    assert audit(CODE | {"docker-compose.yml": compose}).servers == {"db": (10, 97)}


@pytest.mark.parametrize(
    ("environment", "expected_size"),
    [("{A: b}", 9), ("!reset []", 5), ("!override {A: b}", 5), ("!override {POOL: 7}", 7)],
)
def test_tag_replaces_value_of_base_file(audit, environment, expected_size):
    files = create_project(api="{build: ., environment: {POOL: 9}}")
    files["compose.override.yml"] = f"services:\n  api:\n    environment: {environment}"
    assert audit(files).report["deployments"][-1]["pools"][0]["pool_size"]["value"] == expected_size


def test_base_file_without_dockerfile_is_audited_only_with_its_overlay(audit):
    files = create_project(api="{build: {context: .}}")
    files["Dockerfile.prod"] = files.pop("Dockerfile")
    files["compose.prod.yml"] = "services:\n  api: {build: {dockerfile: Dockerfile.prod}}"
    result = audit(files)
    assert (list(result.deployments), result.unknowns) == (["compose.yml + compose.prod.yml"], "")


def test_file_that_defines_dependency_is_added(audit):
    files = {
        "stack/app.yml": "services:\n  api: {build: .., depends_on: [db]}",
        "stack/storage.yml": f"services:\n{DATABASE}",
    }
    assert audit(CODE | files).servers == {"db": (10, 97)}


@pytest.mark.parametrize("keys", ["environment: [KC_ADDR=db]", "depends_on: [db]"])
def test_other_projects_client_is_an_unknown_without_a_row(audit, keys):
    result = audit(create_project(f"sso: {{image: vendor/sso, {keys}}}"))
    assert result.list_rows() == [API_ROW]
    assert "sso was not counted" in result.unknowns


def test_pool_with_unknown_host_counts_against_the_server_that_it_depends_on(audit):
    api = "{build: ., depends_on: [db], environment: ['URL=${URL}']}"
    servers = audit(create_project("sso-db: {image: postgres}", api=api)).servers
    assert servers == {"db": (10, 97), "sso-db": (0, 97)}


def test_development_value_of_example_does_not_replace_default(audit):
    files = create_project(api="{build: {context: ., target: '${STAGE:-production}'}}")
    files["Dockerfile"] = CODE["Dockerfile"].replace("python", "python AS production")
    files["Dockerfile"] += "\nFROM production AS local\nCMD gunicorn -w 9 main:app"
    assert audit(files | {".env.compose.example": "STAGE=local"}).list_rows() == [API_ROW]


def test_overlay_is_applied_to_complete_file_beside_it(audit):
    files = create_project() | {
        "deploy/site.yml": "services:\n  site: {build: ..}",
        "deploy/large.yml": "services:\n  site: {deploy: {replicas: 3}}",
    }
    assert audit(files).list_rows("deploy/site.yml + deploy/large.yml") == [("site", 5, 2, 3)]


def test_git_context_is_another_projects_image(audit):
    result = audit(create_project("scanner: {build: 'https://example.com/scanner.git#main'}"))
    assert (result.list_rows(), result.unknowns) == ([API_ROW], "")


def test_openshift_template_is_read_with_its_parameters(audit):
    workload = create_manifest("${NAME}", "api", replicas="${{COUNT}}").replace("\n", "\n  ")
    template = "apiVersion: v1\nkind: Template\nparameters: [{name: COUNT, value: '6'}, "
    template += f"{{name: NAME, value: api}}]\nobjects:\n- {workload}"
    result = audit(CODE | {"openshift/api.yaml": template})
    assert result.list_rows() == [("api", 5, 2, 6)]
    assert "COUNT is a parameter of the template" in result.unknowns


def test_missing_dockerfile_of_skipped_file_is_not_an_unknown(audit):
    files = {"compose.ci.yml": "services:\n  tests: {build: missing, ports: [80]}"}
    assert audit(create_project() | files).unknowns == ""


def test_example_file_stands_in_for_env_file_of_any_stage(audit):
    files = create_project(api="{build: ., env_file: .env.prod}") | {".env.example": "POOL=8"}
    size = audit(files).pools[0]["pool_size"]
    assert (size["value"], size["certain"]) == (8, False)


def test_reloading_compose_file_is_audited_beside_dockerfile(audit):
    files = create_project(api="{build: ., command: 'uvicorn main:app --reload'}")
    assert list(audit(files).deployments) == ["compose.yml", "Dockerfile"]


def test_pools_outside_image_are_not_counted_without_entry_module(audit):
    files = {
        "Dockerfile": "FROM vendor/python-server\nCOPY api /app",
        "api/main.py": CODE["main.py"],
    }
    assert len(audit(create_project() | files).pools) == 1


def test_remedy_for_mysql_does_not_name_pgbouncer(audit):
    compose = "services:\n  db: {image: mysql}\n"
    compose += "  api: {build: ., scale: 20, environment: ['URL=mysql://db/x']}"
    [finding] = audit(CODE | {"compose.yml": compose}).report["findings"][:1]
    assert finding["remedy"] == "Set max_size = 3, or raise max_connections."


@pytest.mark.parametrize(
    "service",
    [
        "jobs: {image: vendor/scheduler}",
        "setup: {image: alpine, command: sh /setup.sh}",
        "other: {image: b, command: 'gunicorn b.wsgi', environment: [DJANGO_SETTINGS_MODULE=b.c]}",
        "docs-site: {build: site}",
    ],
)
def test_other_project_is_not_matched_to_dockerfile(audit, service):
    files = {
        "jobs/Dockerfile": CODE["Dockerfile"],
        "setup.sh": "",
        "site/Dockerfile": 'FROM node\nENTRYPOINT ["render", "/app/flask"]',
    }
    assert audit(create_project(service) | files).list_rows() == [API_ROW]


def test_image_with_two_possible_dockerfiles_is_an_assumption(audit):
    files = create_project(api="{image: api}")
    files["prod.Dockerfile"] = "FROM python\nCMD gunicorn -w 6 main:app"
    assert "api's image was taken to be that of prod.Dockerfile" in audit(files).unknowns


@pytest.mark.parametrize(
    ("keys", "expected_usable"),
    [("command: postgres -N 500", 497), ("environment: [POSTGRES_PASSWORD=x]", 97)],
)
def test_derived_server_image_is_recognized(audit, keys, expected_usable):
    compose = f"services:\n  api: {{build: .}}\n  db: {{image: vendor/catalog, {keys}}}"
    assert audit(CODE | {"compose.yml": compose}).servers == {"db": (10, expected_usable)}


def test_other_programs_file_in_server_image_is_ignored(audit):
    files = {
        "compose.yml": "services:\n  api: {build: .}\n  db: {build: db}",
        "db/Dockerfile": "FROM postgres\nCOPY backup.conf server.conf /etc/",
        "db/backup.conf": "[global]\nretention=2",
        "db/server.conf": "max_connections = 43",
    }
    assert audit(CODE | files).servers == {"db": (10, 40)}


def test_overlay_in_subdirectory_is_applied_to_base_file(audit):
    files = create_project() | {
        "production/compose.yml": "services:\n  api: {deploy: {replicas: 4}}"
    }
    assert audit(files).list_rows("compose.yml + production/compose.yml") == [("api", 5, 2, 4)]


def test_overridden_image_command_is_not_an_omission(audit):
    files = create_project(api="{build: ., command: 'uvicorn main:app --workers 2'}")
    assert audit(files).report["can_exhaust"] is False


def test_stage_that_is_only_copied_from_is_not_a_service(audit):
    stages = "FROM python AS base\nCMD gunicorn -w 2 main:app\nFROM base AS assets\n"
    stages += "FROM base AS api\nCOPY --from=assets /static /static"
    assert [row[1:3] for row in audit(CODE | {"Dockerfile": stages}).list_rows()] == [(5, 2)]


def test_image_inherits_command_from_base_that_compose_builds(audit):
    files = create_project("jobs: {build: jobs}", api="{build: ., image: acme/base}")
    result = audit(files | {"jobs/Dockerfile": "FROM acme/base\nRUN pip install x"})
    assert [row[2] for row in result.list_rows()] == [2, 2]


@pytest.mark.parametrize("command", ["bash", "sleep infinity"])
def test_idle_container_is_neither_a_row_nor_an_unknown(audit, command):
    result = audit(create_project(f"shell: {{build: ., command: {command}, depends_on: [db]}}"))
    assert (result.list_rows(), result.unknowns) == ([API_ROW], "")


def test_script_that_dockerfile_writes_is_followed(audit):
    dockerfile = "FROM python\nCOPY <<EOF /start.sh\ngunicorn -w 2 main:app\nEOF\nCMD /start.sh"
    assert audit(create_project() | {"Dockerfile": dockerfile}).list_rows() == [API_ROW]


def test_images_match_dockerfiles_by_project_and_label(audit):
    files = {
        "users/pyproject.toml": "",
        "users/main.py": CODE["main.py"],
        "users/docker/backend.dockerfile": CODE["Dockerfile"],
        "users/docker/worker.dockerfile": "FROM python\nCMD celery -A main worker -c 3",
        "k8s/a.yaml": create_manifest("a", "users"),
        "k8s/b.yaml": create_manifest("b", "users-worker"),
    }
    assert audit(files).list_rows() == [("a", 5, 2, 1), ("b", 5, 3, 1)]


def test_dockerfile_beside_compose_file_outranks_other_projects_tag(audit):
    files = {f"old/shop/{name}": text for name, text in CODE.items()} | {
        "old/shop/compose.yml": "services:\n  api: {image: shop}",
        "new/compose.yml": "services:\n  api: {image: shop, build: .}",
        "new/Dockerfile": "FROM python\nCMD gunicorn -w 9 main:app",
    }
    assert audit(files).list_rows("old/shop/compose.yml") == [API_ROW]


def test_typed_list_and_external_secret_are_read(audit):
    workload = create_manifest("api", "api") + "          envFrom: [{secretRef: {name: keys}}]"
    files = {
        "k8s/a.yaml": "apiVersion: v1\nkind: DeploymentList\nitems:\n- "
        + workload.replace("\n", "\n  "),
        "k8s/b.yaml": "apiVersion: v1\nkind: ExternalSecret\nmetadata: {name: keys}\n"
        "spec: {data: [{secretKey: TOKEN}]}",
    }
    result = audit(CODE | files)
    assert (result.list_rows(), result.pools[0]["pool_size"]["certain"]) == ([API_ROW], True)


def test_file_that_only_runs_tests_is_skipped(audit):
    checks = "services:\n  a: {build: ., command: python -m pytest, ports: [1]}\n"
    checks += "  b: {build: ., command: python main.py}"
    assert list(audit(create_project() | {"checks.yml": checks}).deployments) == ["compose.yml"]


def test_imported_connect_function_is_an_unknown(audit):
    code = "from psycopg import connect\nconnect()\nimport poolwarden\npoolwarden.Pool('')"
    result = audit(create_project() | {"main.py": code})
    assert "main.py:2: connect() opens connections" in result.unknowns


def test_toml_key_with_too_many_parts_is_refused(audit):
    result = audit(create_project() | {"poolwarden.toml": "a." * 20_000 + "b = 1"})
    assert "a key has over 100 parts" in result.unknowns


@pytest.mark.parametrize(("files", "expected_usable"), [({}, 97), ({"infra/main.tf": ""}, None)])
def test_local_server_is_not_used_beside_unread_deployment(audit, files, expected_usable):
    result = audit(CODE | {"compose.yml": f"services:\n{DATABASE}"} | files)
    assert result.servers == {"db": (20, expected_usable)}


def test_include_of_containers_directory_is_not_resolved_on_this_machine(audit):
    files = {
        "compose.yml": "services:\n  db: {build: db}\n"
        "  api: {build: ., environment: ['URL=mysql://db/x']}",
        "db/Dockerfile": "FROM mysql\nCOPY my.cnf /etc/my.cnf",
        "db/my.cnf": "[mysqld]\nmax_connections=40\n!includedir /etc/mysql/conf.d/",
    }
    result = audit(CODE | files)
    assert (result.servers, result.unknowns) == ({"db": (10, 40)}, "")


def test_built_image_that_runs_postgres_is_a_server(audit):
    compose = "services:\n  api: {build: .}\n  db: {build: db, command: postgres -N 53}"
    files = {"compose.yml": compose, "db/Dockerfile": "FROM vendor/catalog"}
    assert audit(CODE | files).servers == {"db": (10, 50)}


def test_server_of_development_profile_is_not_productions(audit):
    compose = "services:\n  api: {build: ., profiles: [production]}\n"
    compose += "  db: {image: postgres, profiles: [dev]}"
    assert audit(CODE | {"compose.yml": compose}).servers == {"db": (10, None)}


@pytest.mark.parametrize(("text", "expected_workers"), [("%(%k + 1)", 9), ("%(%k * 2)", 16)])
def test_uwsgi_expression_uses_cpu_count(audit, text, expected_workers):
    files = create_project(api="{build: ., command: uwsgi web.ini}")
    files["web.ini"] = f"[uwsgi]\nmodule = main:app\nprocesses = {text}"
    assert audit(files, cpu_count=8).list_rows() == [("api", 5, expected_workers, 1)]
