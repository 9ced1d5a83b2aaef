"""Reads the values of a chart whose templates are remote, by their conventional key names."""

import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.deployments.images import is_infrastructure_name
from poolwarden.tools.audit.deployments.kubernetes import get_location, read_surge
from poolwarden.tools.audit.deployments.workload import (
    Workload,
    get_image_name,
    read_count,
    read_variable_list,
    read_words,
)
from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.yaml_tree import (
    Node,
    get_entry,
    get_flag,
    get_list,
    get_mapping,
    get_node,
    get_text,
    iter_entries,
)
from poolwarden.tools.audit.settings import Location, Setting
from poolwarden.tools.audit.source_tree import split_words

_REPLICA_KEYS = ("replicaCount", "replicas")
_AUTOSCALER_KEYS = ("autoscaling", "hpa", "autoscaler", "horizontalPodAutoscaler", "keda")
_VARIABLE_KEYS = (
    "config",
    "configMap",
    "environment",
    "env",
    "envs",
    "envVars",
    "extraEnv",
    "extraEnvs",
    "extraEnvVars",
)
DATABASE_CHARTS = {
    "postgresql": "postgres",
    "postgres": "postgres",
    "mysql": "mysql",
    "mariadb": "mysql",
}
_PYTHON_COMMAND = re.compile(r"python|manage\.py|gunicorn|uvicorn|uwsgi|celery")
_PYTHON_SERVER = re.compile(r"(?i)django|gunicorn|uvicorn|uwsgi|celery[ _]")
_BACKGROUND_COMPONENT = re.compile(r"worker|celery|beat|scheduler|cron|consumer|flower|job", re.I)


def iter_components(values: Node, name: str, environment: Environment) -> Iterator[Workload]:
    environment = environment.add_variables(_read_variables(get_node(values, "global")))
    return _iter_components(values, name, environment, "", 0)


def iter_databases(values: Node) -> Iterator[Workload]:
    """The database subcharts that `values` enable, when the list of dependencies is remote."""
    for key in DATABASE_CHARTS:
        section = get_mapping(values, key)
        is_subchart = bool(section.keys() & {"primary", "image", "persistence", "auth"})
        if get_flag(section, "enabled", default=is_subchart):
            yield read_database(section, key, key, get_location(section))


def read_database(values: Node, chart_name: str, key: str, location: Location) -> Workload:
    """Bitnami's chart `chart_name`, under the alias `key`. Its Service is `RELEASE-key`."""
    image = DATABASE_CHARTS[chart_name]
    primary = get_node(values, "primary") or get_node(values, "master") or values
    mounts: dict[str, Path | Entry] = {
        f"/{name}.{'conf' if image == 'postgres' else 'cnf'}": entry
        for name in ("configuration", "extendedConfiguration")
        if (entry := get_entry(primary, name))
    }
    variables = _read_variables(primary)
    # Releases before 11 of the PostgreSQL chart have these keys.
    for keys in (("postgresqlMaxConnections",), ("postgresqlExtendedConf", "maxConnections")):
        if limit := get_entry(values, *keys):
            variables.append(replace(limit, name="POSTGRESQL_MAX_CONNECTIONS"))
    pattern = get_text(values, "fullnameOverride") or f"*{get_text(values, 'nameOverride') or key}"
    return Workload(
        key,
        location,
        Setting("instances", 1, location),
        None,
        Environment().add_variables(variables),
        image,
        command=read_words(primary, "extraFlags"),
        mounts=mounts,
        hostnames=(key, *(pattern + suffix for suffix in ("", "-primary", "-hl", "-headless"))),
    )


def has_application(values: Node, chart_name: str) -> bool:
    """Whether `values` give a remote chart a Python command, or an image that is not its own."""
    if is_infrastructure_name(chart_name):
        return False
    if isinstance(values, list):
        return any(has_application(item, chart_name) for item in values)
    name = get_image_name(_get_image(values))
    if (
        name
        and not is_infrastructure_name(name)
        and split_words(name).isdisjoint(split_words(chart_name))
    ):
        return True
    return any(
        any(_PYTHON_COMMAND.search(entry.text) for entry in iter_entries(child))
        if re.search(r"(?i)command|args", key)
        else has_application(child, chart_name)
        for key, child in get_mapping(values).items()
    )


def mentions_python_server(values: Node) -> bool:
    return any(_PYTHON_SERVER.search(f"{e.name} {e.text}") for e in iter_entries(values))


def _get_image(node: Node) -> str:
    return (
        get_text(node, "image", "repository")
        or get_text(node, "image", "name")
        or get_text(node, "image")
    )


def _read_variables(node: Node | None) -> list[Entry]:
    variables = []
    for key in _VARIABLE_KEYS:
        variables += read_variable_list(get_node(node, key))
        for group in get_mapping(node, key).values():  # such as env.normal and env.secret
            variables += [entry for entry in read_variable_list(group) if entry.name.isupper()]
    return variables


def _iter_components(
    node: Node, name: str, environment: Environment, image: str, depth: int
) -> Iterator[Workload]:
    if not isinstance(node, dict) or not get_flag(node, "enabled", default=True):
        return
    if "apiVersion" in node and "kind" in node:  # an extra manifest, such as a custom resource
        return
    environment = environment.add_variables(_read_variables(node))
    image = _get_image(node) or image
    location = get_location(node)
    instances = _read_instances(node, location)
    entrypoint, command = read_words(node, "command"), read_words(node, "args")
    is_only_component = (
        depth == 0
        and image
        and not any(e.name in _REPLICA_KEYS for e in iter_entries(node))
        and not any(get_list(child, "command") for child in node.values())
    )
    if instances is None and (is_only_component or (image and entrypoint and depth <= 1)):
        instances = Setting.create_unknown("replicas", location, "the values do not give it")
    if instances:
        is_background = depth and not (entrypoint or command) and _BACKGROUND_COMPONENT.search(name)
        strategy = (
            get_node(node, "strategy")
            or get_node(node, "updateStrategy")
            or get_node(node, "deploymentStrategy")
        )
        yield (
            Workload(
                name,
                instances.location,
                instances,
                read_surge(strategy, instances.location),
                environment,
                image,
                entrypoint=entrypoint or None,
                command=command or None,
                hostnames=(name.lower(), f"*-{name.lower()}"),
                command_uncertainty="the command is in the chart's templates"
                if is_background
                else "",
            )
        )
    for key, child in node.items():
        is_dependency = re.search(
            r"redis|rabbit|elastic|memcache|minio|kafka|nginx|mongo|valkey|pgbouncer", key.lower()
        )
        if depth < 3 and key not in (*DATABASE_CHARTS, *_AUTOSCALER_KEYS) and not is_dependency:
            child_name = name if key in ("deployment", "controller") else key
            # A frontend does not receive the application's variables.
            inherited = replace(environment, variables={}) if "front" in key else environment
            yield from _iter_components(child, child_name, inherited, image, depth + 1)


def _read_instances(node: Node, location: Location) -> Setting | None:
    for key in _AUTOSCALER_KEYS:
        maximum = get_entry(node, key, "maxReplicas") or get_entry(node, key, "maxReplicaCount")
        if maximum and get_flag(node, key, "enabled", default=True):
            return maximum.parse_count_or_unknown()
        if get_flag(node, key, "enabled"):
            return Setting.create_unknown("maxReplicas", location, f"{key} does not give it")
    key = next((key for key in _REPLICA_KEYS if get_entry(node, key)), "")
    return read_count(node, key, 1, location) if key else None
