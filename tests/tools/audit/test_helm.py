"""Workloads from Helm charts and values files."""

from pathlib import Path

import pytest

CODE = {
    "Dockerfile": "FROM python\nCMD gunicorn -w 2 main:app",
    "main.py": """
        import os, poolwarden
        poolwarden.Pool(os.getenv("URL", "postgresql://db/x"), max_size=int(os.getenv("POOL", 5)))
    """,
}


def create_manifest(name, image, command="", replicas=1, kind="Deployment"):
    return (
        f"apiVersion: apps/v1\nkind: {kind}\nmetadata:\n  name: {name}\nspec:\n"
        f"  replicas: {replicas}\n  template:\n    spec:\n      containers:\n"
        f"        - name: {name}\n          image: {image}\n          command: [{command}]\n"
    ).replace("          command: []\n", "")


HELPERS = """
    {{- define "shop.fullname" -}}
    {{- if contains .Chart.Name .Release.Name }}{{ .Release.Name | trunc 63 }}
    {{- else }}{{ printf "%s-%s" .Release.Name .Chart.Name }}{{ end }}
    {{- end }}
    {{- define "shop.env" -}}
    - name: URL
      value: "postgresql://{{ .Release.Name }}-{{ .Values.host | default "db" }}/x"
    {{- end }}
"""
API = create_manifest("api", "shop/api", replicas="{{ .Values.replicas }}")
AUTOSCALER = """
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
spec:
  scaleTargetRef: {name: %s}
  maxReplicas: %s
"""


def create_chart(values, metadata="", directory="chart", **templates):
    chart_name = Path(directory).name.replace("chart", "shop")
    return CODE | {
        f"{directory}/Chart.yaml": f"name: {chart_name}\n{metadata}",
        f"{directory}/values.yaml": values,
        f"{directory}/templates/_helpers.tpl": HELPERS,
        **{f"{directory}/templates/{name}.yaml": text for name, text in templates.items()},
    }


def test_range_renders_each_enabled_workload_with_its_values_lines(audit):
    values = """
        workers:
          export:
            replicas: 3
            processes: 4
          idle: {replicas: 0, processes: 2}
          skipped: {disabled: true}
    """
    command = "celery, -A, main, worker, -c, {{ $worker.processes | quote }}"
    name = '{{ include "shop.fullname" $ }}-{{ $name }}'
    template = (
        "{{- range $name, $worker := .Values.workers }}{{ if not .disabled }}\n---\n"
        + create_manifest(name, "shop/api", command, "{{ $worker.replicas | int }}")
        + "{{ end }}{{ end }}"
    )
    result = audit(create_chart(values, workers=template))
    assert result.list_rows() == [("export", 5, 4, 3), ("idle", 5, 2, 0)]
    assert result.get_location("instances") == "chart/values.yaml:3"
    assert result.get_location("workers") == "chart/values.yaml:4"


@pytest.mark.parametrize(
    ("data", "expected_location"),
    [
        ("data:\n  POOL: {{ .Values.env.POOL | toString | b64enc | quote }}", "values.yaml:3"),
        ("stringData:\n  {{- toYaml .Values.env | nindent 2 }}", "values.yaml:3"),
        ("stringData: {{ toJson .Values.env }}", "values.yaml:3"),
        ("stringData:\n{{ tpl (toYaml .Values.indirect) . | indent 2 }}", "values.yaml:3"),
        ("stringData:\n  POOL: '{{ .Values.other | default 12 }}'", "templates/secret.yaml:4"),
        ('stringData:\n{{ .Files.Get "pool.txt" | indent 2 }}', "pool.txt:2"),
    ],
)
def test_secret_gives_variable_with_its_source_line(audit, data, expected_location):
    files = create_chart(
        "replicas: 2\nenv:\n  POOL: 12\n  A: 1\nindirect: {POOL: '{{ .Values.env.POOL }}'}",
        api=API + "          envFrom: [{secretRef: {name: {{ .Release.Name }}-env}}]",
        secret=f"kind: Secret\nmetadata: {{name: {{{{ .Release.Name }}}}-env}}\n{data}",
    )
    result = audit(files | {"chart/pool.txt": "A: b\nPOOL: '12'"})
    assert result.list_rows() == [("api", 12, 2, 2)]
    assert result.get_location("pool_size") == f"chart/{expected_location}"


@pytest.mark.parametrize(("replicas", "expected_instances"), [(2, 12), (0, 0)])
def test_autoscaler_finds_target_named_by_missing_helper(audit, replicas, expected_instances):
    web, jobs = '{{ include "web.name" . }}-api', '{{ include "jobs.name" . }}-api'
    files = create_chart(
        "limit: 12",
        hpa=AUTOSCALER % (web, "{{ .Values.limit }}"),
        jobs=create_manifest(jobs, "api"),
        web=create_manifest(web, "api", replicas=replicas),
    )
    assert [row[3] for row in audit(files).list_rows()] == [1, expected_instances]


@pytest.mark.parametrize(
    "condition",
    [
        'include "common.enabled" .',
        "not (futureFunction 1)",
        '.Capabilities.APIVersions.Has "keda.sh/v1alpha1"',
        'eq .Release.Namespace "prod"',
    ],
)
def test_unresolved_condition_keeps_workload_as_uncertain(audit, condition):
    result = audit(create_chart("replicas: 3", api=f"{{{{ if {condition} }}}}\n{API}{{{{ end }}}}"))
    assert result.list_rows() == [("api", 5, 2, 3)]
    assert not result.pools[0]["instances"]["certain"]
    assert "template condition" in result.unknowns


@pytest.mark.parametrize(("key", "is_certain"), [("env", False), ("resources", True)])
def test_missing_helper_affects_only_its_own_key(audit, key, is_certain):
    template = API + f'          {key}:\n          {{{{- include "common.x" . | nindent 10 }}}}'
    result = audit(create_chart("replicas: 3", api=template))
    assert result.list_rows() == [("api", 5, 2, 3)]
    assert result.pools[0]["pool_size"]["certain"] is is_certain


@pytest.mark.parametrize(
    ("template", "expected_message"),
    [
        ('{{ include "common.deployment" . }}', "a part was not rendered"),
        ("{{ if .Values.x }}", "the if has no end"),
        ("kind: Deployment\nspec: [", "output is not valid YAML"),
        ('{{ define "a" }}{{ include "a" . }}{{ end }}{{ include "a" . }}', "40 levels"),
    ],
)
def test_unrendered_template_is_unknown_and_rest_is_counted(audit, template, expected_message):
    result = audit(create_chart("replicas: 3", api=API, broken=template))
    assert result.list_rows() == [("api", 5, 2, 3)]
    assert "chart/templates/broken.yaml" in result.unknowns
    assert expected_message in result.unknowns


def test_local_subchart_receives_alias_values_condition_and_globals(audit):
    dependencies = """dependencies:
- {name: service, alias: web}
- {name: service, alias: admin, condition: admin.enabled}
- {name: service, alias: jobs, condition: jobs.enabled}"""
    template = create_manifest("{{ .Chart.Name }}", "shop/api", replicas="{{ .Values.replicas }}")
    template += "          env: [{name: POOL, value: {{ .Values.global.pool | quote }}}]"
    files = create_chart("replicas: 2\nenabled: true", directory="chart/charts/service", a=template)
    values = "global: {pool: 9}\nweb: {replicas: 6}\nadmin: {enabled: false}"
    result = audit(files | create_chart(values, dependencies))
    assert list(result.deployments) == ["chart/values.yaml"]
    assert sorted(result.list_rows()) == [("jobs", 9, 2, 2), ("web", 9, 2, 6)]


@pytest.mark.parametrize(("alias", "key"), [("", "postgresql"), ("alias: store", "store")])
def test_remote_database_is_found_by_release_hostname(audit, alias, key):
    files = create_chart(
        f"replicas: 4\nhost: {key}\n{key}: {{primary: {{configuration: max_connections = 50}}}}",
        f"dependencies: [{{name: redis}}, {{name: postgresql, {alias}}}]",
        api=API + '          env: {{ include "shop.env" . | nindent 12 }}',
    )
    result = audit(files)
    assert (result.servers, result.unknowns) == ({key: (50, 47)}, "")


def test_own_database_matches_host_with_another_release_name(audit):
    files = create_chart(
        "replicas: 4\ntracing: {replicas: 2}",
        "dependencies: [{name: tracing}]",
        api=API + "          env: [{name: URL, value: 'postgresql://blue-db/x'}]",
        db=create_manifest("{{ .Release.Name }}-db", "postgres"),
    )
    result = audit(files)
    assert (result.list_rows(), result.servers) == ([("api", 5, 2, 4)], {"db": (50, 97)})


def test_rendered_host_matches_only_its_own_database(audit):
    files = create_chart(
        "replicas: 4\nhost: events-db",
        api=API + '          env: {{ include "shop.env" . | nindent 12 }}',
        db=create_manifest("{{ .Release.Name }}-db", "postgres"),
        events=create_manifest("{{ .Release.Name }}-events-db", "postgres"),
    )
    assert audit(files).servers == {"db": (0, 97), "events-db": (50, 97)}


@pytest.mark.parametrize("argument", ["chart/prod", "chart/prod/values.yaml"])
def test_chart_above_named_path_is_rendered(audit, argument):
    files = create_chart("replicas: 2", api=API) | {"chart/prod/values.yaml": "replicas: 7"}
    assert audit(files, argument, "main.py", "Dockerfile").list_rows() == [("api", 5, 2, 7)]


def test_values_of_another_program_are_not_applied_to_chart(audit):
    files = create_chart("replicas: 2", api=API) | {"deploy/redis/values.yaml": "replicas: 7"}
    assert not any(name.startswith("chart/values.yaml +") for name in audit(files).deployments)


def test_values_template_makes_unset_variable_uncertain(audit):
    result = audit(create_chart("replicas: 2", api=API) | {"values.yaml.gotmpl": "a: {{ .b }}"})
    assert "POOL may be set by values.yaml.gotmpl" in result.unknowns


@pytest.mark.parametrize(
    ("fields", "expected_instances"),
    [("parallelism: 4", 4), ("parallelism: 4\n  completions: 2", 2)],
)
def test_job_instances_are_limited_by_completions(audit, fields, expected_instances):
    job = create_manifest("api", "shop/api", kind="Job").replace("replicas: 1", fields)
    assert audit(CODE | {"job.yaml": job}).list_rows() == [("api", 5, 2, expected_instances)]


def test_remote_chart_that_runs_application_is_counted_and_unknown(audit):
    values = "app:\n  image: {name: shop/api}\n  web: {command: [gunicorn, -w3, 'main:a']}"
    result = audit(create_chart(values, "dependencies: [{name: generic, alias: app}]"))
    assert result.list_rows() == [("web", 5, 3, None)]
    assert "chart/Chart.yaml:2: the chart generic is remote" in result.unknowns


@pytest.mark.parametrize("path", ["chart/values/prod.yaml", "deploy/prod-values.yaml"])
def test_values_file_in_another_directory_is_applied_to_chart(audit, path):
    result = audit(create_chart("replicas: 2", api=API) | {path: "replicas: 7"})
    assert result.list_rows(f"chart/values.yaml + {path}") == [("api", 5, 2, 7)]


@pytest.mark.parametrize(
    ("hooks", "is_counted"),
    [
        ("pre-install,pre-upgrade", True),
        ("post-install", True),
        ("pre-install", False),
        ("test", False),
    ],
)
def test_hook_counts_only_if_it_runs_beside_release(audit, hooks, is_counted):
    job = create_manifest("seed", "shop/api", kind="Job", replicas=5).replace(
        "  name: seed\nspec",
        f"  generateName: seed-\n  annotations: {{helm.sh/hook: '{hooks}'}}\nspec",
    )
    rows = audit(create_chart("replicas: 2", api=API, job=job)).list_rows()
    assert rows[1:] == ([("seed", 5, 2, 1)] if is_counted else [])


def test_helm_values_give_components_overlays_and_subchart(audit):
    values = """
        replicaCount: 2
        autoscaling: {enabled: false, maxReplicas: 10}
        env: {POOL: 8, URL: "postgresql://shop-postgresql/x"}
        worker:
          replicas: 3
          command: [celery, -A, main, worker, -c, "4"]
        postgresql:
          enabled: true
          primary:
            extendedConfiguration: |
              max_connections = 300
    """
    files = {"chart/Chart.yaml": "name: shop", "chart/values.yaml": values}
    result = audit(CODE | files | {"chart/values-prod.yaml": "autoscaling: {enabled: true}"})
    assert result.list_rows("chart/values.yaml") == [("chart", 8, 2, 2), ("worker", 8, 4, 3)]
    assert result.list_rows()[0] == ("chart", 8, 2, 10)
    assert result.servers == {"postgresql": (8 * 2 * 13 + 8 * 4 * 4, 297)}
