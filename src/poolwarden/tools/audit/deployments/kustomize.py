"""Builds a kustomization's resources: bases, generators, patches and replica counts."""

import re
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.deployments.kubernetes import get_identity, list_items
from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.file_access import read_file
from poolwarden.tools.audit.parsers.dotenv import read_dotenv
from poolwarden.tools.audit.parsers.ini import read_source
from poolwarden.tools.audit.parsers.yaml_tree import (
    Node,
    get_entry,
    get_list,
    get_mapping,
    get_node,
    get_text,
    iter_entries,
    merge_nodes,
    parse_yaml,
)
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.source_tree import SourceTree, normalize_path
from poolwarden.tools.common.errors import InputError

FILE_NAMES = ("kustomization.yaml", "kustomization.yml")
_MAX_DEPTH = 20


class Kustomizer:
    def __init__(self, tree: SourceTree) -> None:
        self._tree = tree
        self._documents: dict[Path, list[Node]] = {}
        self.referenced_paths: set[Path] = set()

    def load_documents(self, path: Path) -> list[Node]:
        if path not in self._documents:
            documents = parse_yaml(read_file(path), path)
            self._documents[path] = [item for d in documents for item in list_items(d)]
        return self._documents[path]

    def build_resources(self, path: Path, resources: list[Node], depth: int = 0) -> list[Node]:
        """`resources` are those that a component is applied to."""
        if depth > _MAX_DEPTH:
            raise InputError(f"{path}: the kustomization includes itself")
        document = next(iter(self.load_documents(path)), None)
        resources = list(resources)
        for key in ("bases", "resources", "components"):
            for entry in iter_entries(get_node(document, key)):
                target = self._resolve_path(path, entry)
                if target and target.name not in FILE_NAMES:
                    resources += self.load_documents(target)
                elif target and key == "components":
                    resources = self.build_resources(target, resources, depth + 1)
                elif target:
                    resources += self.build_resources(target, [], depth + 1)
        for kind, key in (("ConfigMap", "configMapGenerator"), ("Secret", "secretGenerator")):
            for generator in get_list(document, key):
                resources = self._generate_resource(kind, generator, path, resources)
        for key in ("patchesStrategicMerge", "patches", "patchesJson6902"):
            for item in get_list(document, key):
                for patch in self._load_patch(path, item):
                    resources = [
                        _apply_patch(resource, patch)
                        if _is_target(resource, get_node(item, "target"), patch)
                        else resource
                        for resource in resources
                    ]
        for item in get_list(document, "replicas"):
            if count := get_entry(item, "count"):
                override: Node = {"spec": {"replicas": replace(count, name="replicas")}}
                resources = [
                    merge_nodes(r, override) if get_identity(r)[1] == get_text(item, "name") else r
                    for r in resources
                ]
        return resources

    def _resolve_path(self, path: Path, entry: Entry) -> Path | None:
        target = normalize_path(path.parent / entry.text)
        found = next(filter(Path.is_file, (target, *(target / name for name in FILE_NAMES))), None)
        if found:
            self.referenced_paths.add(found)
        else:
            self._tree.diagnostics.add_unknown("the resource is remote or missing", entry.location)
        return found

    def _load_patch(self, path: Path, item: Node) -> list[Node]:
        source = get_entry(item, "patch") or get_entry(item, "path") or get_entry(item)
        if source and "\n" in source.text:
            # The blank lines give the inline patch its line numbers in the kustomization.
            return parse_yaml("\n" * (source.location.line - 1) + source.text, path)
        target = source and self._resolve_path(path, source)
        return self.load_documents(target) if target else []

    def _generate_resource(
        self, kind: str, generator: Node, path: Path, resources: list[Node]
    ) -> list[Node]:
        data: dict[str, Node] = {}
        for entry in iter_entries([*get_list(generator, "envs"), *get_list(generator, "env")]):
            file = read_dotenv(path.parent / entry.text, self._tree)
            if file.missing_source and not file.variables:
                return resources  # each reference to the resource is then reported as missing
            data |= file.variables
        for entry in iter_entries(get_node(generator, "literals")):
            name, _, text = entry.text.partition("=")
            data[name] = replace(entry, text=text.strip("\"'"))
        for entry in iter_entries(get_node(generator, "files")):
            name, _, file_name = entry.text.rpartition("=")
            if (source := normalize_path(path.parent / file_name)).is_file():
                data[name or source.name] = read_source(source)
        identity = kind, get_text(generator, "name")
        location = Location(str(path))
        generated: Node = {
            "kind": Entry("kind", kind, location),
            "metadata": {"name": Entry("name", identity[1], location)},
            "stringData": data,
        }
        existing = next((r for r in resources if get_identity(r) == identity), None)
        if get_text(generator, "behavior") == "merge":
            generated = merge_nodes(existing, generated)
        return [*(resource for resource in resources if resource is not existing), generated]


def _is_target(resource: Node, selector: Node | None, patch: Node) -> bool:
    if selector is None:
        return get_identity(resource) == get_identity(patch)
    patterns = (
        re.escape(get_text(selector, key)).replace(r"\.\*", ".*") for key in ("kind", "name")
    )
    return all(
        re.fullmatch(p or ".*", text)
        for p, text in zip(patterns, get_identity(resource), strict=True)
    )


def _apply_patch(resource: Node, patch: Node) -> Node:
    if isinstance(patch, dict):
        body: Node = {key: value for key, value in patch.items() if key not in ("kind", "metadata")}
        return (
            {}
            if get_text(patch, "$patch") == "delete"
            else merge_nodes(resource, body, merge_named_items=True)
        )
    for operation in get_list(patch):
        keys = [
            key.replace("~1", "/").replace("~0", "~")
            for key in get_text(operation, "path").split("/")[1:]
        ]
        if keys and get_text(operation, "op") in ("add", "replace", "remove"):
            resource = _set_path(
                resource, keys, get_node(operation, "value"), get_text(operation, "op")
            )
    return resource


def _set_path(node: Node | None, keys: list[str], value: Node | None, operation: str) -> Node:
    """A copy of `node` after one JSON Patch operation."""
    key, *rest = keys
    if isinstance(node, list):
        index = int(key) if re.fullmatch(r"\d{1,6}", key) else len(node)
        if rest:
            value = _set_path(node[index] if index < len(node) else None, rest, value, operation)
        end = index if operation == "add" and not rest else index + 1
        return [*node[:index], *([] if value is None else [value]), *node[end:]]
    mapping = dict(get_mapping(node))
    if rest:
        mapping[key] = _set_path(mapping.get(key), rest, value, operation)
    elif value is None:
        mapping.pop(key, None)
    else:
        mapping[key] = replace(value, name=key) if isinstance(value, Entry) else value
    return mapping
