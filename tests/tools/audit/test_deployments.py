"""Instances, environments and servers from deployment files."""

import os
from pathlib import Path

import pytest

CODE = {
    "Dockerfile": "FROM python\nCMD gunicorn -w 2 main:app",
    "main.py": """
        import os, poolwarden
        poolwarden.Pool(os.getenv("URL", "postgresql://db/x"), max_size=int(os.getenv("POOL", 5)))
    """,
}
DEPLOYMENT = """
apiVersion: apps/v1
kind: Deployment
metadata: {name: api}
spec:
  replicas: 4
  %s
  template:
    spec:
      containers:
        - name: api
          image: shop/api:1
          %s
"""


def create_resource(kind, name, body):
    return f"---\napiVersion: v1\nkind: {kind}\nmetadata: {{name: {name}}}\n{body}\n"


@pytest.mark.parametrize(
    ("service", "expected_row", "expected_surge"),
    [
        ("", (5, 2, 1), 0),
        ("deploy: {replicas: 3}", (5, 2, 3), 0),
        ("scale: '${COPIES:-9}'", (5, 2, 4), 0),
        ("deploy: {replicas: 3, update_config: {order: start-first}}", (5, 2, 3), 1),
        ("environment: [POOL=8]", (8, 2, 1), 0),
        ("environment: [POOL]", (6, 2, 1), 0),
        ("env_file: a.env", (7, 2, 1), 0),
        ("env_file: [{path: a.env}], environment: {POOL: 9}", (9, 2, 1), 0),
        ("command: sh -c 'gunicorn -w $$W main:app', environment: {W: 3}", (5, 3, 1), 0),
        ("extends: {file: common.yml, service: base}", (11, 2, 1), 0),
    ],
)
def test_compose_service_gives_row(audit, service, expected_row, expected_surge):
    files = {
        "compose.yml": f"services:\n  db: {{image: postgres}}\n  api: {{build: ., {service}}}",
        ".env": "COPIES=4\nPOOL=6",
        "a.env": "\n\nexport POOL='7' # per worker",
        "common.yml": "services:\n  base: {environment: {POOL: 11}}",
    }
    result = audit(CODE | files)
    assert (result.list_rows(), result.unknowns) == ([("api", *expected_row)], "")
    assert result.pools[0]["surge"]["value"] == expected_surge
    assert list(result.deployments) == ["compose.yml"]


def test_compose_overlays_are_alternatives_and_development_is_skipped(audit):
    files = {
        "compose.yml": "services:\n  api: {build: .}\n  db: {image: postgres}",
        "compose.prod.yml": "services:\n  api: {deploy: {replicas: 12}}",
        "compose.dev.yml": "services:\n  api: {deploy: {replicas: 99}}",
    }
    result = audit(CODE | files)
    peaks = {name: d["servers"][0]["peak"] for name, d in result.deployments.items()}
    assert peaks == {"compose.yml": 10, "compose.yml + compose.prod.yml": 120}
    assert result.rules == ["oversubscribed"]
    assert "compose.dev.yml" in result.report["notes"][0]


def test_example_env_file_is_counted_but_uncertain(audit):
    compose = "services:\n  api: {build: ., env_file: .env}\n  db: {image: postgres}"
    result = audit(CODE | {"compose.yml": compose, ".env.example": "\nPOOL=30"})
    assert (result.list_rows()[0][1], result.report["can_exhaust"]) == (30, None)
    assert ".env.example:1: max_size was counted as 30" in result.unknowns
    assert audit({}, variables=(("POOL", "60"),)).rules == ["oversubscribed"]


@pytest.mark.parametrize(
    ("server", "expected_usable"),
    [
        ("image: 'postgres:18'", 97),
        ("image: postgres, environment: {POSTGRES_MAX_CONNECTIONS: 500}", 97),
        ("image: bitnami/postgresql, environment: {POSTGRESQL_MAX_CONNECTIONS: 500}", 497),
        ("image: postgis/postgis, command: postgres -c max_connections=200", 197),
        ("image: postgres, command: [-c, 'max_connections=${N:-300}']", 297),
        ("image: postgres, command: postgres -N 50", 47),
        ("image: postgres, volumes: ['./pg.conf:/etc/postgresql/postgresql.conf']", 37),
        ("image: mysql", 151),
        ("image: mariadb, command: --max-connections=60", 60),
        ("image: mysql, volumes: ['./conf:/etc/mysql/conf.d:ro']", 70),
    ],
)
def test_server_container_gives_limit(audit, server, expected_usable):
    scheme = "postgresql" if "postg" in server else "mysql"
    api = f"{{build: ., environment: {{URL: '{scheme}://db/x'}}}}"
    files = {"pg.conf": "max_connections = 40", "conf/a.cnf": "[mysqld]\nmax_connections = 70"}
    result = audit(CODE | files | {"compose.yml": f"services:\n  api: {api}\n  db: {{{server}}}"})
    assert result.servers == {"db": (10, expected_usable)}


def test_pgbouncer_container_takes_clients_off_the_server(audit):
    compose = """
        services:
          api: {build: ., scale: 20, environment: {URL: "postgresql://pooler/x"}}
          pooler:
            image: edoburu/pgbouncer
            environment: {DB_HOST: db, DB_NAME: x, POOL_MODE: transaction, MAX_CLIENT_CONN: 150}
          db: {image: postgres}
    """
    result = audit(CODE | {"compose.yml": compose})
    assert result.servers == {"db": (20, 97)}
    assert [f["remedy"] for f in result.report["findings"]] == [
        "Set max_client_conn = 200 or more."
    ]


@pytest.mark.parametrize("evidence", ["environment: {DB_HOST: db}", "depends_on: [db]"])
def test_service_in_another_language_is_unknown(audit, evidence):
    compose = f"services:\n  auth: {{image: acme/auth, {evidence}}}\n  db: {{image: postgres}}"
    result = audit({"compose.yml": compose})
    assert (result.list_rows(), result.report["can_exhaust"]) == ([], None)
    assert "auth was not counted" in result.unknowns


@pytest.mark.parametrize(
    ("spec", "other", "expected_instances", "expected_surge"),
    [
        ("", "", 4, 1),
        ("strategy: {type: Recreate}", "", 4, 0),
        ("strategy: {rollingUpdate: {maxSurge: 3}}", "", 4, 3),
        ("strategy: {rollingUpdate: {maxSurge: 60%}}", "", 4, 3),
        ("", ("HorizontalPodAutoscaler", "maxReplicas: 30, scaleTargetRef: {name: api}"), 30, 8),
        ("", ("HorizontalPodAutoscaler", "maxReplicas: 30, scaleTargetRef: {name: other}"), 4, 1),
        ("", ("HorizontalPodAutoscaler", "maxReplicas: 30"), 30, 8),
        ("", ("ScaledObject", "scaleTargetRef: {name: api}"), 100, 25),
    ],
)
def test_kubernetes_counts_autoscaler_maximum_and_surge(
    audit, spec, other, expected_instances, expected_surge
):
    scaler = create_resource(other[0], "scaler", f"spec: {{{other[1]}}}") if other else ""
    (pool,) = audit(CODE | {"k8s/api.yaml": DEPLOYMENT % (spec, "") + scaler}).pools
    assert (pool["instances"]["value"], pool["surge"]["value"]) == (
        expected_instances,
        expected_surge,
    )
    assert pool["peak"] == 5 * 2 * (expected_instances + expected_surge)


@pytest.mark.parametrize(
    ("container", "expected_size", "is_certain"),
    [
        ("env: [{name: POOL, value: '8'}]", 8, True),
        ("envFrom: [{configMapRef: {name: settings}}]", 9, True),
        ("envFrom: [{secretRef: {name: encoded}}]", 12, True),
        ("env: [{name: POOL, valueFrom: {configMapKeyRef: {name: settings, key: POOL}}}]", 9, True),
        ("env: [{name: A, value: '3'}, {name: POOL, value: $(A)}]", 3, True),
        ("envFrom: [{secretRef: {name: absent}}]", 5, False),
        ("env: [{name: POOL, valueFrom: {secretKeyRef: {name: absent, key: x}}}]", None, False),
    ],
)
def test_kubernetes_environment_reaches_code(audit, container, expected_size, is_certain):
    config = create_resource("ConfigMap", "settings", "data: {POOL: '9'}")
    config += create_resource("Secret", "encoded", "data: {POOL: MTI=}")
    files = {"k8s/api/api.yaml": DEPLOYMENT % ("", container), "k8s/config.yaml": config}
    size = audit(CODE | files).pools[0]["pool_size"]
    assert (size["value"], size["certain"]) == (expected_size, is_certain)


def test_kubernetes_service_name_finds_server(audit):
    template = "{metadata: {labels: {app: pg}}, spec: {containers: [{image: postgres}]}}"
    server = create_resource("StatefulSet", "pg", f"spec: {{template: {template}}}")
    server += create_resource("Service", "primary", "spec: {selector: {app: pg}}")
    url = "env: [{name: URL, value: 'postgresql://primary.shop.svc.cluster.local/x'}]"
    result = audit(CODE | {"k8s/api.yaml": DEPLOYMENT % ("", url), "k8s/db/db.yaml": server})
    assert (result.servers, result.report["can_exhaust"]) == ({"primary": (50, 97)}, False)


def test_kustomize_overlays_patch_base_and_are_not_added(audit):
    files = {
        "base/api.yaml": DEPLOYMENT % ("", "envFrom: [{configMapRef: {name: settings}}]"),
        "base/kustomization.yaml": """
            resources: [api.yaml]
            configMapGenerator: [{name: settings, literals: [POOL=6]}]
        """,
        "prod/kustomization.yaml": """
            resources: [../base]
            replicas: [{name: api, count: 20}]
            configMapGenerator: [{name: settings, behavior: merge, literals: [POOL=7]}]
        """,
        "staging/kustomization.yaml": """
            resources: [../base]
            patches:
              - target: {kind: Deployment}
                patch: |
                  - {op: replace, path: /spec/replicas, value: 2}
        """,
    }
    result = audit(CODE | files)
    assert [result.list_rows(name) for name in result.deployments] == [
        [("api", 7, 2, 20)],
        [("api", 6, 2, 2)],
    ]


def test_procfile_takes_instances_from_formation(audit):
    procfile = "release: python main.py\nweb: gunicorn -w 3 main:app\njobs: python main.py"
    app = '{"formation": {"web": {"quantity": 4}}, "env": {"POOL": {"value": "6"}}}'
    result = audit(CODE | {"Procfile": procfile, "app.json": app})
    assert result.list_rows() == [("web", 6, 3, 4), ("jobs", 6, 1, None)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("docker-compose.prod.yml", "services:\n\tapi: {image: x}"),
        ("k8s/a.yaml", "apiVersion: v1\nkind: {{ kind }}"),
        ("compose.prod.yml", ""),
        ("k8s/b.yaml", (DEPLOYMENT % ("", "")).replace("Deployment", "Service")),
        ("k8s/kustomization.yaml", "resources: [.]"),
        ("application.yml", "a\0:\0"),
        ("Procfile", "not a process"),
        ("my.cnf", "[mysqld]\nmax_connections = many"),
        ("pgbouncer.ini", "[pgbouncer]\nhunter2"),
        ("helper.py", "import poolwarden\npoolwarden.Pool(hunter2"),
        ("helper.py", "import poolwarden\npoolwarden.Pool(x" + ".a" * 900 + ")"),
    ],
    ids=lambda value: value[-24:],
)
def test_unreadable_file_is_unknown_and_rest_is_audited(audit, name, text):
    compose = "services:\n  api: {build: ., scale: 20}\n  db: {image: postgres}"
    main = {"main.py": CODE["main.py"] + "    import helper"}
    result = audit(CODE | main | {"compose.yml": compose, name: text})
    assert result.rules == ["oversubscribed"]
    assert name in result.unknowns
    assert "hunter2" not in str(result.report)


def test_special_files_and_dependencies_are_skipped(audit):
    os.mkfifo("fifo.yml")
    Path("loop").symlink_to(".")
    unused = "import poolwarden\npoolwarden.Pool(url)"
    files = {"venv/pyvenv.cfg": "", "venv/a.py": unused, "tests/a.py": unused}
    result = audit(CODE | files, instances=1, max_connections=100, variables=(("POOL", "5"),))
    assert [row[1:] for row in result.list_rows()] == [(5, 2, 1)]
    assert "a.py" not in result.unknowns


def test_windows_line_endings_and_byte_order_mark_change_nothing(audit):
    files = CODE | {
        "compose.yml": "services:\n  api:\n    build: .\n    env_file: .env\n",
        "Dockerfile": "FROM python\nCMD sh \\\n  start.sh\n",
        "start.sh": "W=3\ngunicorn main:app \\\n  -w $W\n",
        ".env": "POOL=7\n",
    }
    expected = audit(files)
    assert expected.list_rows() == [("api", 7, 3, 1)]
    for path in map(Path, files):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert audit({}).report == expected.report


def test_frontend_image_is_not_matched_to_python_dockerfile(audit):
    files = {f"server/{name}": text for name, text in CODE.items()}
    files |= {"client/Dockerfile": "FROM node", "k8s/api.yaml": DEPLOYMENT % ("", "")}
    files["k8s/vue.yaml"] = files["k8s/api.yaml"].replace("api", "vue-app")
    result = audit(files)
    assert result.list_rows() == [("api", 5, 2, 4)]
    assert "api's image was taken to be that of server/Dockerfile" in result.unknowns


def test_deployment_under_docs_is_noted_and_can_be_named(audit):
    files = CODE | {"docs/compose.yml": "services:\n  web: {image: acme/shop, scale: 7}"}
    assert "under docs were skipped" in audit(files).report["notes"][0]
    assert audit({}, ".", "docs/compose.yml").list_rows() == [("web", 5, 2, 7)]


def test_autoscaler_of_one_stage_applies_to_shared_workload(audit):
    spec = "spec: {maxReplicas: 50, scaleTargetRef: {name: api}}"
    scaler = create_resource("HorizontalPodAutoscaler", "api", spec)
    result = audit(CODE | {"k8s/api.yaml": DEPLOYMENT % ("", ""), "k8s/prod/hpa.yaml": scaler})
    assert [result.list_rows(name)[0][3] for name in result.deployments] == [4, 50]


@pytest.mark.parametrize(
    ("name", "text", "expected_instances"),
    [
        (
            "k8s/a.yaml",
            (DEPLOYMENT % ("", ""))
            .replace("api\n", "c\n")
            .replace(" api", " orders")
            .replace("/api", "/orders"),
            4,
        ),
        ("orders/values.yaml", "replicaCount: 6\nimage: {repository: acme/orders}", 6),
        ("orders/values.yaml", "image: {repository: acme/orders}", None),
    ],
    ids=["manifest", "values", "values without replicas"],
)
def test_only_unidentified_image_is_assumed_to_be_own(audit, name, text, expected_instances):
    result = audit(CODE | {name: text})
    assert result.list_rows() == [("orders", 5, 2, expected_instances)]
    assert "image was taken to be that of Dockerfile" in result.unknowns


def test_production_file_with_reload_flag_is_not_skipped(audit):
    compose = "services:\n  api: {build: ., scale: 9, command: 'gunicorn --reload main:app'}"
    result = audit(CODE | {"compose.prod.yml": compose, "Procfile": "web: gunicorn main:app"})
    assert result.list_rows("compose.prod.yml") == [("api", 5, 1, 9)]
