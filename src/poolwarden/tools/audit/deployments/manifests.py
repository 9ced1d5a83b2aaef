"""Groups Kubernetes manifests into the stacks that are deployed together."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from poolwarden.tools.audit.deployments.images import is_infrastructure_name
from poolwarden.tools.audit.deployments.kubernetes import (
    WORKLOAD_KINDS,
    Cluster,
    get_identity,
    get_location,
)
from poolwarden.tools.audit.deployments.kustomize import FILE_NAMES, Kustomizer
from poolwarden.tools.audit.deployments.workload import Stack
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.yaml_tree import Node, get_mapping, get_node, get_text
from poolwarden.tools.audit.settings import Unknown
from poolwarden.tools.audit.source_tree import (
    SourceTree,
    count_common_parts,
    is_development_name,
    split_words,
)

_STAGES = {"prod": "prod", "production": "prod", "staging": "staging", "stage": "staging"}
_STAGES |= {"qa": "qa", "uat": "uat"}


@dataclass
class ManifestGroup:
    paths: list[Path]
    resources: list[Node]
    stage: str

    def list_workloads(self) -> set[tuple[str, str]]:
        return {
            identity
            for identity in map(get_identity, self.resources)
            if identity[0] in WORKLOAD_KINDS
        }


def is_manifest_text(text: str) -> bool:
    return all(re.search(rf"^{key}\s*:", text, re.MULTILINE) for key in ("apiVersion", "kind"))


def read_manifest_stacks(
    groups: Sequence[ManifestGroup], overrides: Environment
) -> Iterator[Stack]:
    """Directories add up, unless they define the same workload or are for different stages."""
    directories: dict[Path, set[tuple[str, str]]] = defaultdict(set)
    for group in (group for group in groups if not group.stage):
        for parent in group.paths[0].parents:
            directories[parent] |= group.list_workloads()
    stacks: list[ManifestGroup] = []
    for group in sorted(
        groups,
        key=lambda g: (not g.list_workloads(), not g.stage, len(g.paths[0].parts)),
    ):
        workloads = group.list_workloads()
        compatible = [
            s
            for s in stacks
            if group.stage in ("", s.stage)
            and not workloads & s.list_workloads()
            and (group.stage or not _are_alternatives(group.paths[0], s.paths[0], directories))
        ]
        # A directory that redefines a stack's workloads is an alternative to that stack.
        is_alternative = not group.stage and len(compatible) < len(stacks)
        if is_alternative:
            compatible = [s for s in compatible if not s.stage]
        if not group.stage and compatible:
            distances = [-count_common_parts(s.paths[0], group.paths[0]) for s in compatible]
            compatible = [
                s for s, d in zip(compatible, distances, strict=True) if d == min(distances)
            ]
        for stack in compatible[:1] if group.stage else compatible:
            # The stack's own ConfigMaps take precedence over shared ones.
            stack.resources = [*group.resources, *stack.resources]
            stack.paths = [*stack.paths, *group.paths] if workloads else stack.paths
        if not compatible and not workloads:
            # A stage's autoscalers and ConfigMaps apply to the workloads that all stages share.
            stacks += [
                ManifestGroup(
                    [*group.paths, *s.paths], [*s.resources, *group.resources], group.stage
                )
                for s in stacks
                if not s.stage
            ]
        elif not compatible or (
            # A directory of debugging tools does not make the rest a development setup.
            workloads and not group.stage and all(s.stage == "development" for s in compatible)
        ):
            stacks.append(group)
    for stack in stacks:
        name = str(stack.paths[0])
        if len(stack.paths) > 1:
            directory = os.path.commonpath([path.absolute() for path in stack.paths])
            is_parent = all(path.parent == stack.paths[0].parent for path in stack.paths) or (
                os.path.relpath(directory) != "."
                and not any(
                    other.paths[0].absolute().is_relative_to(directory)
                    for other in stacks
                    if other is not stack
                )
            )
            name = (
                os.path.relpath(directory)
                if is_parent
                and (stack.stage != "development" or is_development_name(Path(directory).name))
                else f"{name} and {len(stack.paths) - 1} more"
            )
        yield Stack(
            name,
            list(Cluster(stack.resources, overrides).iter_workloads()),
            stack.stage == "development",
            is_cluster=True,
        )


def _are_alternatives(
    first: Path, second: Path, directories: Mapping[Path, set[tuple[str, str]]]
) -> bool:
    """Whether the files are under sibling directories that define the same workload."""
    length = count_common_parts(first, second) + 1
    workloads = [directories.get(Path(*path.parts[:length]), set()) for path in (first, second)]
    return not workloads[0].isdisjoint(workloads[1])


def read_manifest_groups(paths: Sequence[Path], tree: SourceTree) -> list[ManifestGroup]:
    def get_stage(path: Path) -> str:
        if tree.is_development_file(path):
            return "development"
        root = next((d for d in tree.directories if path.is_relative_to(d)), path.parent)
        return "".join(
            sorted({_STAGES.get(word, "") for word in split_words(str(path.relative_to(root)))})
        )

    kustomizer = Kustomizer(tree)
    built: dict[Path, list[Node]] = {}
    for path in paths:
        with tree.isolate_errors(path):
            if path.name not in FILE_NAMES:
                kustomizer.load_documents(path)
                built[path] = []
            elif all(get_text(d, "kind") != "Component" for d in kustomizer.load_documents(path)):
                built[path] = kustomizer.build_resources(path, [])
    groups: list[ManifestGroup] = []
    by_directory: dict[tuple[Path, str], ManifestGroup] = {}
    for path, resources in built.items():
        if path in kustomizer.referenced_paths:
            continue
        is_plain = path.name not in FILE_NAMES
        group = ManifestGroup(
            [path],
            list(kustomizer.load_documents(path)) if is_plain else resources,
            get_stage(path),
        )
        sibling = by_directory.setdefault((path.parent, group.stage), group) if is_plain else group
        if sibling is group or group.list_workloads() & sibling.list_workloads():
            groups.append(group)
        else:
            sibling.paths.append(path)
            sibling.resources += group.resources
    return groups


def list_unmatched_autoscalers(resources: Sequence[Node]) -> list[Node]:
    names = {name for kind, name in map(get_identity, resources) if kind in WORKLOAD_KINDS} | {""}
    return [resource for resource in resources if _get_scale_target(resource) not in names]


def _get_scale_target(resource: Node) -> str:
    return get_text(resource, "spec", "scaleTargetRef", "name")


def iter_unread_resources(
    resources: Sequence[Node], other_workload_names: Collection[str] = ()
) -> Iterator[Unknown]:
    for autoscaler in list_unmatched_autoscalers(resources):
        if (target := _get_scale_target(autoscaler)) not in other_workload_names:
            message = f"the autoscaler's target, {target[:60]}, was not found"
            yield Unknown(message, get_location(autoscaler))
    for resource in resources:
        kind = get_identity(resource)[0]
        is_other_kind = kind not in (*WORKLOAD_KINDS, "CustomResourceDefinition")
        is_other_kind &= not is_infrastructure_name(kind.lower())
        if is_other_kind and _has_container(get_node(resource, "spec")):
            message = f"audit does not read workloads of the kind {kind[:40]!r}"
            yield Unknown(message, get_location(resource))


def _has_container(node: Node | None) -> bool:
    """Whether `node` holds a list of containers, or an image with a command."""
    keys = get_mapping(node).keys()
    if "containers" in keys or ("image" in keys and not keys.isdisjoint(("args", "command"))):
        return True
    return any(map(_has_container, node if isinstance(node, list) else get_mapping(node).values()))
