"""The workloads among a set of Kubernetes resources."""

import base64
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.deployments.workload import (
    Workload,
    read_count,
    read_variable_list,
    read_words,
)
from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.yaml_tree import (
    Node,
    get_entry,
    get_list,
    get_mapping,
    get_node,
    get_text,
    iter_entries,
    map_entries,
)
from poolwarden.tools.audit.settings import Location, Setting
from poolwarden.tools.audit.targets import UNRESOLVED

ROLLING_KINDS = ("Deployment", "DeploymentConfig", "Rollout")
WORKLOAD_KINDS = (*ROLLING_KINDS, "StatefulSet", "DaemonSet", "ReplicaSet", "Job", "CronJob", "Pod")
DEFAULT_SURGE = "25%"
SCALER_KEYS = {"HorizontalPodAutoscaler": "maxReplicas", "ScaledObject": "maxReplicaCount"}
_KEDA_MAX_REPLICAS = 100
_MAX_PARAMETER_LENGTH = 1000
_IDLE_HOOKS = {"pre-install", "post-delete", "test", "test-success", "test-failure"}
"""Helm runs these hooks when the release has no pods, or only for `helm test`."""
_UNRENDERED_SOURCE = "a part of a template that was not rendered"
_PARAMETER = re.compile(r"\$\{\{?(\w+)\}\}?")
_REFERENCE = re.compile(r"\$\((\w+)\)")


def get_identity(resource: Node) -> tuple[str, str]:
    prefix = get_text(resource, "metadata", "generateName").rstrip("-")
    return get_text(resource, "kind"), get_text(resource, "metadata", "name") or prefix


def list_items(document: Node) -> list[Node]:
    """The resources in a List or an OpenShift Template, or else the document itself."""
    if get_text(document, "kind") != "Template":
        is_list = get_text(document, "kind").endswith("List")
        return get_list(document, "items") if is_list else [document]
    parameters = Environment().add_variables(
        replace(entry, uncertainty=f"{entry.name} is a parameter of the template")
        for entry in read_variable_list(get_node(document, "parameters"))
    )

    def fill_parameters(entry: Entry) -> Entry:
        def expand_reference(match: re.Match[str]) -> str:
            parameter = parameters.get_variable(match[1])
            return parameter.text[:_MAX_PARAMETER_LENGTH] if parameter else match[1].lower()

        match = _PARAMETER.fullmatch(entry.text)
        if match and (parameter := parameters.get_variable(match[1])):
            return replace(parameter, name=entry.name)
        return replace(entry, text=_PARAMETER.sub(expand_reference, entry.text))

    return [map_entries(fill_parameters, item) for item in get_list(document, "objects")]


def get_location(resource: Node) -> Location:
    return next((entry.location for entry in iter_entries(resource)), Location(""))


def read_surge(strategy: Node | None, location: Location, default: str = DEFAULT_SURGE) -> Entry:
    if get_text(strategy, "type") == "Recreate":
        return Entry("maxSurge", "0", location)
    if get_node(strategy, "blueGreen") is not None:
        return Entry("blueGreen", "100%", location)
    entries = (
        get_entry(strategy, key, "maxSurge") for key in ("rollingUpdate", "rollingParams", "canary")
    )
    return next(filter(None, entries), Entry("maxSurge", default, location))


class Cluster:
    def __init__(self, resources: Sequence[Node], overrides: Environment) -> None:
        self._overrides = overrides
        self._by_kind: dict[str, list[Node]] = {}
        for resource in resources:
            self._by_kind.setdefault(get_text(resource, "kind"), []).append(resource)
        self._by_identity = {get_identity(resource): resource for resource in resources}

    def iter_workloads(self) -> Iterator[Workload]:
        for kind in WORKLOAD_KINDS:
            for resource in self._by_kind.get(kind, ()):
                hooks = get_text(resource, "metadata", "annotations", "helm.sh/hook")
                if not _IDLE_HOOKS.issuperset(map(str.strip, hooks.split(","))):
                    yield from self._iter_containers(resource)
        for resource in self._by_kind.get("Cluster", ()):
            if "cnpg.io" in get_text(resource, "apiVersion"):
                yield _read_cloudnative_pg(resource)

    def _iter_containers(self, resource: Node) -> Iterator[Workload]:
        (kind, name), location = get_identity(resource), get_location(resource)
        spec = get_node(resource, "spec", "jobTemplate", "spec") or get_node(resource, "spec")
        template = resource if kind == "Pod" else get_node(spec, "template")
        instances = self._read_instances(resource, spec)
        surge = Entry("maxSurge", "0", location)
        if kind in ROLLING_KINDS and instances.value:
            default = (
                "1" if get_text(resource, "apiVersion") == "extensions/v1beta1" else DEFAULT_SURGE
            )
            surge = read_surge(get_node(spec, "strategy"), location, default)
        labels = {k: get_text(v) for k, v in get_mapping(template, "metadata", "labels").items()}
        hostnames = [
            get_identity(service)[1]
            for service in self._by_kind.get("Service", ())
            if (selector := get_mapping(service, "spec", "selector"))
            and all(labels.get(key) == get_text(value) for key, value in selector.items())
        ]
        containers = get_list(template, "spec", "containers")
        for container in containers:
            environment = self._read_environment(container)
            entrypoint, command = (
                words and tuple(_expand_references(word, environment) for word in words)
                for words in (read_words(container, "command"), read_words(container, "args"))
            )
            container_name = get_text(container, "name")
            is_main = len(containers) == 1 or container_name == name
            yield Workload(
                name if is_main else f"{name}/{container_name}",
                location,
                instances,
                surge,
                environment,
                get_text(container, "image"),
                entrypoint=entrypoint,
                command=command,
                mounts=self._read_mounts(container, get_list(template, "spec", "volumes")),
                hostnames=tuple(dict.fromkeys([*hostnames, name])),
            )

    def _read_instances(self, resource: Node, spec: Node | None) -> Setting:
        kind, location = get_identity(resource)[0], get_location(resource)
        instances = read_count(spec, "parallelism" if "Job" in kind else "replicas", 1, location)
        if kind == "DaemonSet":
            reason = "a DaemonSet runs on each node"
            instances = Setting.create_unknown("replicas", location, reason)
        elif "Job" in kind and (completions := get_entry(spec, "completions")):
            limit = completions.parse_count_or_unknown()
            instances = limit if limit.is_resolved and limit.value < instances.value else instances
        instances = self._find_autoscaler_maximum(resource, instances) or instances
        # A template's condition may decide whether the resource exists.
        if (entry := get_entry(resource, "kind")) and not instances.uncertainty:
            return replace(instances, uncertainty=entry.uncertainty)
        return instances

    def _find_autoscaler_maximum(self, resource: Node, replicas: Setting) -> Setting | None:
        kind, name = get_identity(resource)
        maxima = []
        for scaler_kind, key in SCALER_KEYS.items():
            for scaler in self._by_kind.get(scaler_kind, ()):
                target = get_node(scaler, "spec", "scaleTargetRef")
                location = get_location(scaler)
                is_target = get_text(target, "name") == name and get_text(target, "kind") in (
                    kind,
                    "",
                )
                is_sibling = target is None and location.path == get_location(resource).path
                # `replicas: 0` turns an HPA off, unless it scales from zero as KEDA does.
                is_off = (
                    key == "maxReplicas"
                    and not replicas.value
                    and get_text(scaler, "spec", "minReplicas") != "0"
                )
                if not is_off and (is_target or (is_sibling and kind in ROLLING_KINDS)):
                    maxima.append(
                        read_count(get_node(scaler, "spec"), key, _KEDA_MAX_REPLICAS, location)
                    )
        return max(maxima, key=lambda setting: setting.value, default=None)

    def _read_data(self, kind: str, name: str) -> dict[str, Entry] | None:
        if (resource := self._by_identity.get((kind, name))) is None:
            return self._read_external_secret(name) if kind == "Secret" else None
        data = {entry.name: entry for entry in read_variable_list(get_node(resource, "data"))}
        if kind == "Secret":
            for key, entry in data.items():
                reason = entry.uncertainty or f"{key} is not valid base64"
                data[key] = replace(entry, text=UNRESOLVED, uncertainty=reason)
                with suppress(ValueError):
                    text = base64.b64decode(entry.text).decode()
                    reason = (
                        f"a template computes {key}" if UNRESOLVED in text else entry.uncertainty
                    )
                    data[key] = replace(entry, text=text, uncertainty=reason)
        return data | {
            entry.name: entry for entry in read_variable_list(get_node(resource, "stringData"))
        }

    def _read_external_secret(self, name: str) -> dict[str, Entry] | None:
        """The unresolved variables of the ExternalSecret that creates `name`, if it lists them."""
        for resource in self._by_kind.get("ExternalSecret", ()):
            spec = get_mapping(resource, "spec")
            is_listed = "dataFrom" not in spec and not get_node(spec, "target", "template")
            if is_listed and name == (
                get_text(spec, "target", "name") or get_identity(resource)[1]
            ):
                keys = (get_entry(item, "secretKey") for item in get_list(spec, "data"))
                return {
                    k.text: Entry(k.text, UNRESOLVED, k.location, f"{k.text} is an external secret")
                    for k in filter(None, keys)
                }
        return None

    def _read_environment(self, container: Node) -> Environment:
        environment = self._overrides
        for source in get_list(container, "envFrom"):
            for kind, key in (("ConfigMap", "configMapRef"), ("Secret", "secretRef")):
                if not (name := get_text(source, key, "name")):
                    continue
                if (data := self._read_data(kind, name)) is None:
                    environment = replace(environment, missing_source=_describe_missing(kind, name))
                elif UNRESOLVED in data:
                    environment = replace(environment, missing_source=_UNRENDERED_SOURCE)
                prefix = get_text(source, "prefix")
                environment = environment.add_variables(
                    replace(e, name=prefix + e.name) for e in (data or {}).values()
                )
        variables = dict(environment.variables)  # `add_variables` would copy it for each item
        environment = replace(environment, variables=variables)
        for item in get_list(container, "env"):
            name = get_text(item, "name")
            if UNRESOLVED in name:
                environment = replace(environment, missing_source=_UNRENDERED_SOURCE)
                continue
            variable = Entry(
                name, UNRESOLVED, get_location(item), f"{name} is set at run time", True
            )
            for kind, key in (("ConfigMap", "configMapKeyRef"), ("Secret", "secretKeyRef")):
                if reference := get_node(item, "valueFrom", key):
                    owner = get_text(reference, "name")
                    missing = replace(
                        variable, uncertainty=f"{name} is in {_describe_missing(kind, owner)}"
                    )
                    variable = (self._read_data(kind, owner) or {}).get(
                        get_text(reference, "key"), missing
                    )
            for literal in read_variable_list([item]):
                variable = _expand_references(literal, environment)
            variables[name] = replace(variable, name=name)
        return environment

    def _read_mounts(self, container: Node, volumes: Sequence[Node]) -> dict[str, Path | Entry]:
        config_maps = {get_text(v, "name"): get_text(v, "configMap", "name") for v in volumes}
        mounts: dict[str, Path | Entry] = {}
        for mount in get_list(container, "volumeMounts"):
            data = self._read_data("ConfigMap", config_maps.get(get_text(mount, "name"), "")) or {}
            path, key = get_text(mount, "mountPath"), get_text(mount, "subPath")
            if key in data:
                mounts[path] = data[key]
            else:
                mounts |= {f"{path.rstrip('/')}/{name}": entry for name, entry in data.items()}
        return mounts


def _describe_missing(kind: str, name: str) -> str:
    return _UNRENDERED_SOURCE if UNRESOLVED in name else f"the {kind} {name}, which is missing"


def _expand_references(entry: Entry, environment: Environment) -> Entry:
    """Expand `$(NAME)`. Kubernetes leaves a reference to an undefined variable unchanged."""
    for name in _REFERENCE.findall(entry.text):
        if variable := environment.get_variable(name):
            text = entry.text.replace(f"$({name})", variable.text)[:10_000]
            location = variable.location if text == variable.text else entry.location
            entry = Entry(
                entry.name, text, location, entry.uncertainty or variable.uncertainty, True
            )
    return entry


def _read_cloudnative_pg(resource: Node) -> Workload:
    name, location = get_identity(resource)[1], get_location(resource)
    parameters = read_variable_list(get_node(resource, "spec", "postgresql", "parameters"))
    return Workload(
        name,
        location,
        Setting("instances", 1, location),
        None,
        image="postgres",
        command=tuple(replace(entry, text=f"--{entry.name}={entry.text}") for entry in parameters),
        hostnames=(f"{name}-rw",),
    )
