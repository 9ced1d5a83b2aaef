"""Pairs Helm values files with their charts, and reads each pair as a stack."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.deployments.charts import conventions
from poolwarden.tools.audit.deployments.charts.chart import (
    Chart,
    ChartLoader,
    Instance,
    create_instance,
    merge_values,
)
from poolwarden.tools.audit.deployments.charts.renderer import Release
from poolwarden.tools.audit.deployments.charts.values import (
    UNRESOLVED_TOKEN,
    convert_to_node,
    read_values,
)
from poolwarden.tools.audit.deployments.images import is_infrastructure_name
from poolwarden.tools.audit.deployments.kubernetes import Cluster
from poolwarden.tools.audit.deployments.manifests import iter_unread_resources
from poolwarden.tools.audit.deployments.workload import Stack, Workload
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.yaml_tree import Node
from poolwarden.tools.audit.settings import Location, Unknown
from poolwarden.tools.audit.source_tree import SourceTree, count_common_parts, split_words
from poolwarden.tools.audit.targets import get_server_kind
from poolwarden.tools.common.errors import InputError

VALUES_FILE = re.compile(r"(?:.*[._-])?values(?:[._-].*)?\.ya?ml")
_VALUES_TEMPLATE = r".*values.*\.ya?ml\.(?:gotmpl|j2|tpl|tftpl)"
_VALUES_DIRECTORY = re.compile(r"(?:.*[._-])?values|envs?|environments?|overrides")
_MIN_SHARED_KEYS = 0.6
"""The fraction of a values file's top-level keys that a chart in another directory must have."""


def read_helm_stacks(
    paths: Sequence[Path], tree: SourceTree, overrides: Environment, autoscalers: Sequence[Node]
) -> Iterator[Stack]:
    """One stack for each values file, applied on top of its chart's values.yaml.

    `autoscalers` are applied beside the charts, and may scale their workloads.
    """
    loader = ChartLoader(tree)
    directories = (path.parent for path in tree.match_files(r"Chart\.yaml"))
    charts = list(filter(None, map(loader.load_chart, directories)))
    subcharts: set[Chart | None] = set()
    for parent in charts:
        if not tree.is_development_file(parent.directory):
            with tree.isolate_errors(parent.directory):
                subcharts |= {dependency.chart for dependency in parent.dependencies} - {parent}
    charts = [chart for chart in charts if not (chart in subcharts or chart.is_library)]
    # A chart needs no values file, and a file in a directory of values may have any name.
    bare_paths = [c.directory / "Chart.yaml" for c in charts if not _has_values_file(c)]
    other_paths = [
        path
        for path in tree.list_files("yaml")
        if charts
        and path.name != "Chart.yaml"
        and "templates" not in path.parts
        and any(map(_VALUES_DIRECTORY.fullmatch, path.parts[-3:-1]))
    ]
    for path in dict.fromkeys((*paths, *bare_paths, *other_paths)):
        with tree.isolate_errors(path):
            chart = next(filter(None, map(loader.load_chart, path.parents[:4])), None)
            is_dependency = chart and (chart in subcharts or chart.is_library)
            if is_dependency and path not in tree.explicit_files:
                continue
            if path not in paths and path not in bare_paths:
                if chart := _match_chart(path, [chart] if chart else charts):
                    yield _read_stack(path, chart, tree, overrides, autoscalers)
            else:
                yield _read_stack(
                    path, chart or _match_chart(path, charts), tree, overrides, autoscalers
                )


def _has_values_file(chart: Chart) -> bool:
    return any(VALUES_FILE.fullmatch(path.name) for path in chart.directory.glob("*values*"))


def _match_chart(path: Path, charts: Sequence[Chart]) -> Chart | None:
    """Of the charts with the top-level keys of `path`, the one that it names, or the nearest."""
    keys: set[str] = set()
    ranks = {}
    label = f"{path.parent.name} {path.stem}".lower()
    with suppress(InputError):  # the reader of the invalid file reports it
        keys |= read_values(path).keys()
    for chart in charts:
        with suppress(InputError):
            shared_count = len(keys & chart.defaults.keys())
            is_named = split_words(chart.name) <= split_words(label)
            # Most charts have the keys of `helm create`, and so do the values of a cache or proxy.
            is_foreign = is_infrastructure_name(label) and not is_named
            if shared_count > _MIN_SHARED_KEYS * len(keys) and not is_foreign:
                ranks[chart] = is_named, shared_count, count_common_parts(path, chart.directory)
    return max(ranks, key=ranks.__getitem__, default=None)


def _read_stack(
    path: Path,
    chart: Chart | None,
    tree: SourceTree,
    overrides: Environment,
    autoscalers: Sequence[Node],
) -> Stack:
    directory = chart.directory if chart else path.parent
    base = directory / "values.yaml"
    layers = [base, path] if base != path and base.is_file() else [path]
    stack = Stack(" + ".join(map(str, layers)), [], tree.is_development_file(path))
    overlay = {} if path in (base, directory / "Chart.yaml") else read_values(path)
    if templates := [
        template
        for template in tree.match_files(_VALUES_TEMPLATE)
        if template.is_relative_to(directory.parent) and not tree.is_development_file(template)
    ]:
        template = max(templates, key=lambda candidate: directory.name in candidate.name)
        overrides = replace(overrides, missing_source=f"{template}, which is a template")
    if chart and (chart.templates or chart.dependencies):
        return _render_stack(stack, create_instance(chart, overlay), overrides, autoscalers)
    defaults = read_values(base) if base.is_file() else {}
    values = convert_to_node(merge_values(defaults, overlay), Location(str(path)))
    components = list(conventions.iter_components(values, directory.resolve().name, overrides))
    if not components and conventions.mentions_python_server(values):
        message = "these values' chart was not found, so its workloads were not counted"
        stack = replace(stack, unknowns=[Unknown(message, Location(str(path)))])
    return replace(stack, workloads=[*components, *conventions.iter_databases(values)])


def _render_stack(
    stack: Stack, root: Instance, overrides: Environment, autoscalers: Sequence[Node]
) -> Stack:
    release = Release(root)
    cluster = Cluster([*release.resources, *autoscalers], overrides)
    workloads = list(cluster.iter_workloads())
    texts = (v.text for workload in workloads for v in workload.environment.list_variables())
    references = {word for text in texts for word in re.split(r"[^\w-]+", text)}
    # If a variable has a server's rendered hostname, the release's real name does not matter.
    servers = (w for w in workloads if get_server_kind(w.image_name))
    has_exact_hosts = any(references.intersection(server.hostnames) for server in servers)
    workloads = [_remove_release_name(w, release.name, has_exact_hosts) for w in workloads]
    unknowns = [*release.unknowns, *iter_unread_resources(release.resources)]
    for instance in root.iter_instances():
        for dependency in instance.remote_dependencies:
            name, key, location = str(dependency.name), str(dependency.key), dependency.location
            values = convert_to_node(instance.values[key], location)
            if name in conventions.DATABASE_CHARTS:
                workloads.append(conventions.read_database(values, name, key, location))
            elif conventions.has_application(values, name):
                environment = replace(overrides, missing_source=f"the templates of {name}")
                workloads += conventions.iter_components(values, key, environment)
                message = f"the chart {name} is remote, so workloads under {key} may be missing"
                unknowns.append(Unknown(message, location))
    return replace(stack, workloads=workloads, is_cluster=True, unknowns=unknowns)


def _remove_release_name(workload: Workload, release_name: str, has_exact_hosts: bool) -> Workload:
    """Without `has_exact_hosts`, a hostname matches with any release's name as its prefix."""
    prefix = re.compile(rf"^(?:(?:{re.escape(release_name)}|{UNRESOLVED_TOKEN.pattern})(?:-|$))+")
    name, separator, container = workload.name.partition("/")
    name, container = (prefix.sub("", text) or release_name for text in (name, container))
    name = UNRESOLVED_TOKEN.sub("", f"{name}/{container}" if separator else name).strip("-")
    hostnames: list[str] = []
    for hostname in workload.hostnames:
        suffix = prefix.sub("", hostname) or release_name
        is_exact = has_exact_hosts or hostname == suffix
        hostnames += suffix, hostname if is_exact else f"*-{suffix}"
    return replace(workload, name=name, hostnames=tuple(hostnames))
