"""Renders a release into Kubernetes resources whose scalars cite their source lines."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import islice, pairwise
from pathlib import Path

from poolwarden.tools.audit.deployments.charts.chart import Instance
from poolwarden.tools.audit.deployments.charts.functions import call_function
from poolwarden.tools.audit.deployments.charts.interpreter import Interpreter
from poolwarden.tools.audit.deployments.charts.syntax import Statement
from poolwarden.tools.audit.deployments.charts.values import (
    UNRESOLVED_TOKEN,
    Assumed,
    SourceMap,
    Text,
    Value,
    format_yaml,
    is_unresolved,
    read_text,
)
from poolwarden.tools.audit.deployments.kubernetes import SCALER_KEYS, WORKLOAD_KINDS, list_items
from poolwarden.tools.audit.parsers.yaml_tree import MAX_DOCUMENTS, Node, parse_yaml
from poolwarden.tools.audit.settings import Location, Unknown
from poolwarden.tools.audit.source_tree import normalize_path
from poolwarden.tools.audit.targets import UNRESOLVED
from poolwarden.tools.common.errors import InputError

_KUBERNETES_VERSION = {"Major": "1", "Minor": "35", "Version": "v1.35.0", "GitVersion": "v1.35.0"}
_BUILT_IN_API = re.compile(r"(?:\w+/|\w+(?:\.authorization)?\.k8s\.io/)?v\d(\w*)(?:/\w+)?")
_COUNTED_KIND = re.compile(rf"(?m)^[ \t]*kind:\W*(?:{'|'.join((*WORKLOAD_KINDS, *SCALER_KEYS))})\b")
_UNRESOLVED_REASON = "it depends on a helper, function or value that is not in the chart's files"
_CONDITION_REASON = "it is under a template condition that the files do not decide"
_MAX_FILES = 1000
_MAX_PATTERNS = 100
# What an unresolved line becomes, by the key above it. Under any other key it is dropped.
_FRAGMENTS = {
    **dict.fromkeys(("command:", "args:"), f"- {UNRESOLVED}"),
    **dict.fromkeys(("data:", "stringData:"), f"{UNRESOLVED}: {UNRESOLVED}"),
    "env:": f"- name: {UNRESOLVED}",
    "envFrom:": f"- configMapRef: {{name: {UNRESOLVED}}}",
}


class Release:
    """An upgrade of `root`, in a release that has the chart's name."""

    def __init__(self, root: Instance) -> None:
        self.name = root.name
        self.resources: list[Node] = []
        self.unknowns: list[Unknown] = []
        instances = list(root.iter_instances())
        definitions: dict[str, list[Statement]] = {}
        for instance in instances:
            # Of two definitions with one name, Helm uses the one in the first file.
            for path, template in reversed(instance.chart.templates.items()):
                definitions |= template.definitions
                definitions[_get_template_name(instance, path)] = template.body
        interpreter = Interpreter(definitions)
        for instance in reversed(instances):
            context = self._create_context(instance)
            for path, template in instance.chart.templates.items():
                if path.name.startswith("_") or instance.chart.is_library:
                    continue
                name, base = _get_template_name(instance, path), f"{instance.name}/templates"
                context["Template"] = {"Name": name, "BasePath": base}
                try:
                    self._add_output(interpreter.render_template(template.body, context), path)
                except (InputError, RecursionError) as error:
                    reason = error if isinstance(error, InputError) else "it is nested too deeply"
                    self._add_unknown(f"the template was not rendered: {reason}", path)

    def _add_unknown(self, message: str, path: Path) -> None:
        self.unknowns.append(Unknown(message, Location(str(path))))

    def _create_context(self, instance: Instance) -> dict[str, Value]:
        metadata = {key[:1].upper() + key[1:]: v for key, v in instance.chart.metadata.items()}
        return {
            "Values": instance.values,
            "Chart": {"Version": "", "AppVersion": "", **metadata, "Name": instance.name},
            "Release": {
                "Name": Assumed(self.name),
                "Namespace": Assumed("default"),
                "Service": "Helm",
                "Revision": 1,
                "IsInstall": False,
                "IsUpgrade": True,
            },
            "Capabilities": {
                "KubeVersion": _KUBERNETES_VERSION.copy(),
                "APIVersions": {"Has": _has_api},
            },
            "Files": _create_files(instance.chart.directory),
            "Subcharts": {child.name: self._create_context(child) for child in instance.subcharts},
        }

    def _add_output(self, output: Text, path: Path) -> None:
        source_map = SourceMap(output, Location(str(path)))
        lines = output.split("\n")
        starts = [0, *(index for index, line in enumerate(lines) if line.startswith("---"))]
        if len(starts) > MAX_DOCUMENTS:
            raise InputError(f"it has over {MAX_DOCUMENTS} documents")
        for start, end in pairwise([*starts, len(lines)]):
            document = lines[start:end]
            parent_keys = set(_replace_fragments(document))
            text = "\n".join(document)
            # Helm separates documents even if trimming joined the next line to the `---`.
            text = text.removeprefix("---")
            is_counted = _COUNTED_KIND.search(text)
            if "" in parent_keys or (is_counted and {"containers:", "template:"} & parent_keys):
                self._add_unknown(f"a part was not rendered: {_UNRESOLVED_REASON}", path)
            try:
                for node in parse_yaml(text, path):
                    self.resources += list_items(_locate_node(node, source_map, start))
            except InputError:
                if is_counted:  # a reference to a ConfigMap or Secret reports its absence
                    self._add_unknown("the template's output is not valid YAML", path)


def _get_template_name(instance: Instance, path: Path) -> str:
    return f"{instance.name}/{path.relative_to(instance.chart.directory).as_posix()}"


def _has_api(name: str) -> Value:
    """A current cluster has the stable built-in APIs. Any other depends on what is installed."""
    match = _BUILT_IN_API.fullmatch(name)
    return not match[1] if match else UNRESOLVED


def _create_files(directory: Path) -> dict[str, Value]:
    @cache
    def read_file(name: str) -> str:
        path = normalize_path(directory / name)
        with suppress(InputError, OSError, ValueError):
            if path.resolve().is_relative_to(directory.resolve()) and path.is_file():
                return read_text(path)
        return ""

    @cache
    def find_files(pattern: str) -> Value:
        if find_files.cache_info().currsize >= _MAX_PATTERNS:
            raise InputError(f"it calls .Files.Glob with over {_MAX_PATTERNS} patterns")
        paths = islice(directory.rglob("*"), _MAX_FILES)
        names = [path.relative_to(directory) for path in paths if path.is_file()]
        pattern = re.sub(r"\*\*(?=[^/])", "**/*", pattern[:200])
        return _FileSet({n.as_posix(): read_file(str(n)) for n in names if n.full_match(pattern)})

    return {
        "Get": read_file,
        "Lines": lambda name: read_file(name).splitlines(),
        "Glob": find_files,
    }


class _FileSet(dict[str, Value]):
    """The result of `.Files.Glob`. Its methods are not among the keys that `range` visits."""

    def get(self, key: str, default: Value = None, /) -> Value:
        if key not in ("AsConfig", "AsSecrets"):
            return super().get(key, default)
        return format_yaml(
            {
                Path(name).name: text if key == "AsConfig" else call_function("b64enc", [text])
                for name, text in self.items()
            }
        )


def _replace_fragments(lines: list[str]) -> Iterator[str]:
    """Make each wholly unresolved line valid YAML, and yield its parent key, or "" for none."""
    parents: list[tuple[int, str]] = []
    for index, line in enumerate(lines):
        content = line.lstrip(" -")
        indentation = len(line) - len(line.lstrip(" "))
        if not content.strip() or content.startswith("#"):
            continue
        is_fragment = is_unresolved(line)
        # The items of a list may be at the indentation of its key.
        is_item = is_fragment or line[indentation] == "-"
        while parents and (
            parents[-1][0] > indentation
            or (parents[-1][0] == indentation and not (is_item and parents[-1][1] in _FRAGMENTS))
        ):
            parents.pop()
        key = parents[-1][1] if parents else ""
        if key.endswith(("|", "|-", ">", ">-")):
            continue
        if is_fragment:
            lines[index] = " " * indentation + _FRAGMENTS.get(key, "")
            yield key
        else:
            parents.append((len(line) - len(content), content.rstrip()))


def _locate_node(node: Node, source_map: SourceMap, first_index: int) -> Node:
    if isinstance(node, list):
        return [_locate_node(child, source_map, first_index) for child in node]
    if isinstance(node, dict):
        return {key: _locate_node(child, source_map, first_index) for key, child in node.items()}
    mark = source_map.find_mark(first_index + node.location.line - 1, node.text)
    uncertainty = _CONDITION_REASON if mark.is_uncertain else ""
    return replace(
        node,
        text=node.text if node.name == "name" else UNRESOLVED_TOKEN.sub(UNRESOLVED, node.text),
        location=mark.location,
        uncertainty=_UNRESOLVED_REASON if UNRESOLVED in node.text else uncertainty,
    )
