"""Compose files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.deployments.workload import (
    Build,
    Stack,
    Workload,
    read_count,
    read_words,
)
from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment, read_shell_variables
from poolwarden.tools.audit.file_access import read_file
from poolwarden.tools.audit.parsers.dotenv import find_example, read_dotenv
from poolwarden.tools.audit.parsers.yaml_tree import (
    REPLACEMENT_PREFIX,
    Node,
    get_entry,
    get_flag,
    get_list,
    get_mapping,
    get_node,
    get_text,
    iter_entries,
    map_entries,
    merge_nodes,
    parse_yaml,
)
from poolwarden.tools.audit.settings import Location, Unknown
from poolwarden.tools.audit.source_tree import SourceTree, correct_case, normalize_path, split_words
from poolwarden.tools.common.errors import InputError

type _Services = dict[str, Node]

_BASE_FILE = re.compile(r"(?:docker-)?compose\.ya?ml")
_BASE_WORDS = {"base", "default", "common", "main"}
_OTHER_TOOL = re.compile(r"^\.do/|/\.|pipelines|gitlab-ci")
"""The paths of CI systems' and platforms' files, which also have `services` or `include`."""
_COMPOSE_WORD = re.compile(r"\b(?:image|build|extends|environment|deploy|command|compose)\b")
_MAX_DEPTH = 10


def is_compose_file(path: Path, text: str) -> bool:
    if "compose" in path.name and re.search(r"^[ \t]+(?:image|build)\s*:", text, re.MULTILINE):
        return True  # version 1 of the format has no `services` key
    if "compose" not in path.name and _OTHER_TOOL.search(f"{path.parent.name}/{path.name}"):
        return False
    return bool(
        re.search(
            r"^[\"']?(?:services[\"']?\s*:|include[\"']?\s*:(?![ \t]*\w))", text, re.MULTILINE
        )
        and _COMPOSE_WORD.search(f"{path.name} {text}")
    )


def read_compose_stacks(
    paths: Sequence[Path], tree: SourceTree, overrides: Environment
) -> Iterator[Stack]:
    """Each complete file is a stack, and so is each overlay on top of its directory's base file."""
    reader = _Reader(tree, overrides)
    files: dict[Path, _Services] = {}
    for path in sorted(paths, key=lambda path: not _BASE_FILE.fullmatch(path.name)):
        with tree.isolate_errors(path):
            files[path] = reader.load_services(path, 0)
    stacks: list[tuple[list[Path], Stack]] = []
    for path, services in files.items():
        if path in reader.referenced_paths and not _BASE_FILE.fullmatch(path.name):
            continue
        layers, unknowns = [path], []
        if not all(map(_has_image, services.values())) or (
            not _BASE_FILE.fullmatch(path.name)
            and ("override" in path.name or _is_partial(services) or _is_subset(path, files))
        ):
            if base := _find_base_file(path, files):
                layers.insert(0, base)
                unknowns += _check_sibling_overlays(path, base, files, tree)
            elif "override" in path.name:
                message = "this overlay's base file was not found, so their services were not added"
                unknowns.append(Unknown(message, Location(str(path))))
        layers[-1:-1] = _list_dependency_files(layers, files)
        merged: Node = {}
        for layer in layers:
            merged = _merge_services(merged, files[layer])
        with tree.isolate_errors(path):
            workloads = reader.read_workloads(get_mapping(merged), layers[0])
            name, is_development = " + ".join(map(str, layers)), tree.is_development_file(path)
            stack = Stack(name, workloads, is_development, unknowns=unknowns)
            stacks.append((layers, stack))
    # A base file may leave the choice of Dockerfile to its overlays.
    bases = {layers[0] for layers, stack in stacks if layers[1:] and _can_build(stack)}
    return (s for layers, s in stacks if layers[1:] or layers[0] not in bases or _can_build(s))


def _can_build(stack: Stack) -> bool:
    return all(w.build.dockerfile.is_file() for w in stack.workloads if w.build)


def _list_dependency_files(layers: Sequence[Path], files: Mapping[Path, _Services]) -> list[Path]:
    """For each `depends_on` that `layers` lack, the only other file beside them that defines it."""
    services = [item for layer in layers for item in files[layer].items()]
    names = {name for _, service in services for name in get_mapping(service, "depends_on")}
    found: dict[Path, None] = {}
    for name in sorted(names - dict(services).keys()):
        paths = [p for p in files if p.parent == layers[-1].parent and name in files[p]]
        found |= dict.fromkeys(paths if len(paths) == 1 else ())
    return list(found)


def _find_base_file(overlay: Path, files: Mapping[Path, _Services]) -> Path | None:
    candidates = [p for p in files if p != overlay and overlay.is_relative_to(p.parent)]
    names = {n for s in files[overlay].values() for n in get_mapping(s, "depends_on")}
    names |= files[overlay].keys()
    complete = [
        p
        for p in candidates
        if not _is_partial(files[p]) and (p.parent == overlay.parent or names & files[p].keys())
    ]
    bases = [p for p in complete if _BASE_FILE.fullmatch(p.name) or "base" in p.name]
    if not any(p.parent == overlay.parent for p in bases):
        # The only complete file beside it that has the services that it amends.
        amended = {name for name, service in files[overlay].items() if not _has_image(service)}
        nearby = [p for p in complete if p.parent == overlay.parent and amended <= files[p].keys()]
        bases = nearby if amended and len(nearby) == 1 else bases
    if bases or "override" not in overlay.name:
        return max(reversed(bases), key=lambda p: len(p.parts), default=None)
    # This base may be partial: an overlay can define a service that it depends on.
    siblings = [p for p in candidates if p.parent == overlay.parent and "override" not in p.name]
    bases = [p for p in siblings if split_words(p.name) & _BASE_WORDS] or siblings
    return bases[0] if len(bases) == 1 else None


def _check_sibling_overlays(
    overlay: Path, base: Path, files: Mapping[Path, _Services], tree: SourceTree
) -> list[Unknown]:
    """An unknown if `overlay` and another override file each add different services to `base`."""
    additions = {
        path: files[path].keys() - files[base].keys()
        for path in files
        if "override" in path.name
        and path.parent == overlay.parent
        and not tree.is_development_file(path)
    }
    own = additions.get(overlay)
    if own and any(other - own and own - other for other in additions.values()):
        message = "its override files were counted one at a time, but they may be combined"
        return [Unknown(message, Location(str(base)))]
    return []


def _has_image(service: Node) -> bool:
    """A `build` that only configures the cache amends another file's."""
    keys = get_mapping(service, "build").keys() - {"args", "cache_from", "cache_to", "platforms"}
    return bool(keys or get_node(service, "image"))


def _is_partial(services: _Services) -> bool:
    return any(
        not _has_image(service)
        or any(name not in services for name in get_mapping(service, "depends_on"))
        for service in services.values()
    )


def _is_subset(path: Path, files: Mapping[Path, _Services]) -> bool:
    """Whether the file redefines some of a base file's services, and connects them to nothing."""
    keys = {key for service in files[path].values() for key, v in get_mapping(service).items() if v}
    return keys.isdisjoint({"ports", "expose", "networks", "network_mode", "depends_on"}) and any(
        other.parent == path.parent
        and _BASE_FILE.fullmatch(other.name)
        and files[path].keys() < services.keys()
        for other, services in files.items()
    )


def _merge_services(base: Node, overlay: _Services) -> Node:
    merged = get_mapping(merge_nodes(base, overlay))
    for name, service in overlay.items():
        for key in ("env_file", "volumes"):  # Compose appends these lists
            if get_node(service, key) and REPLACEMENT_PREFIX + key not in get_mapping(service):
                items = [*get_list(base, name, key), *get_list(service, key)]
                merged[name] = get_mapping(merged[name]) | {key: items}
    return merged


class _Reader:
    def __init__(self, tree: SourceTree, overrides: Environment) -> None:
        self._tree = tree
        self._overrides = overrides
        self._scopes: dict[Path, Environment] = {}
        self._loaded: dict[Path, _Services] = {}
        self.referenced_paths: set[Path] = set()

    def load_services(self, path: Path, depth: int) -> _Services:
        """The file's services, after interpolation, `include` and `extends`."""
        if depth > _MAX_DEPTH:
            raise InputError(f"{path}: include or extends is circular")
        if path in self._loaded:
            return self._loaded[path]
        document = next(iter(parse_yaml(read_file(path), path)), None)
        services: _Services = {}
        for item in get_list(document, "include"):
            for entry in iter_entries(get_node(item, "path") or item):
                services = get_mapping(
                    _merge_services(services, self._load_reference(path, entry.text, depth))
                )
        is_version_1 = get_mapping(document).keys().isdisjoint(("services", "include"))
        own = {
            name: self._normalize_service(service, self._get_scope(path))
            for name, service in get_mapping(
                document, *(() if is_version_1 else ["services"])
            ).items()
        }

        def extend_service(name: str, chain_length: int) -> Node:
            service = own.get(name, {})
            parent = get_text(service, "extends", "service") or get_text(service, "extends")
            if not parent:
                return service
            if chain_length > _MAX_DEPTH:
                raise InputError(f"{path}: extends is circular")
            file = get_text(service, "extends", "file")
            if file and normalize_path(path.parent / file) != path:
                base = self._load_reference(path, file, depth).get(parent, {})
            else:
                base = extend_service(parent, chain_length + 1)
            return get_mapping(_merge_services({name: base}, {name: service}))[name]

        self._loaded[path] = services | {name: extend_service(name, 0) for name in own}
        return self._loaded[path]

    def read_workloads(self, services: _Services, project_file: Path) -> list[Workload]:
        awaited_names = {
            name
            for service in services.values()
            for name, dependency in get_mapping(service, "depends_on").items()
            if get_text(dependency, "condition") == "service_completed_successfully"
        }
        workloads = [
            self._read_workload(name, service, project_file)
            for name, service in services.items()
            if get_mapping(service).keys() & {"image", "build"}
            and get_text(service, "network_mode") != "none"
        ]
        builds = {w.image: w.build for w in workloads if w.image and w.build}
        aliases: dict[str, list[str]] = defaultdict(list)
        for link in iter_entries([get_list(service, "links") for service in services.values()]):
            name, *names = link.text.lower().split(":")
            aliases[name] += names
        return [
            replace(
                workload,
                build=workload.build or builds.get(workload.image),
                hostnames=(*workload.hostnames, *aliases[workload.name.lower()]),
                is_preparation=workload.name in awaited_names,
            )
            for workload in workloads
        ]

    def _read_workload(self, name: str, service: Node, project_file: Path) -> Workload:
        # An interpolated entry has its variable's location, which may be in `.env` or the shell.
        # These keys' values are often aliases, whose entries have their anchor's location.
        nodes = [n for k, n in get_mapping(service).items() if k not in ("logging", "environment")]
        locations = (entry.location for entry in iter_entries([*nodes, service]))
        location = next(
            (item for item in locations if item.path.endswith((".yml", ".yaml"))),
            Location(str(project_file)),
        )

        def resolve_path(entry: Entry) -> Path:
            # An overlay's paths are relative to the first file, and an included file's to itself.
            file = Path(entry.location.path)
            return normalize_path(
                (file if file in self.referenced_paths else project_file).parent / entry.text
            )

        environment = self._overrides
        for item in get_list(service, "env_file"):
            if entry := get_entry(item, "path") or get_entry(item):
                file = read_dotenv(resolve_path(entry), self._tree)
                if file.variables or get_flag(item, "required", default=True):
                    environment = environment.add_variables(file.variables.values())
                    environment = replace(
                        environment,
                        missing_source=environment.missing_source or file.missing_source,
                    )
        environment = environment.add_variables(iter_entries(get_node(service, "environment")))

        build = None
        build_node = get_node(service, "build")
        remote_context = re.fullmatch(r"(?:\w+://|git@).*", get_text(build_node, "context"))
        if build_node and not remote_context:
            source = get_entry(build_node) or get_entry(build_node, "context")
            context = correct_case(resolve_path(source)) if source else project_file.parent
            if source and not context.exists():  # the file may be an overlay of one further up
                paths = (normalize_path(d / source.text) for d in project_file.parents)
                context = next(filter(Path.is_dir, paths), context)
            file_name = get_text(build_node, "dockerfile") or "Dockerfile"
            if "/" in file_name:  # --project-directory may move the context to a parent directory
                directories = (context, *context.parents)
                context = next((d for d in directories if (d / file_name).is_file()), context)
            dockerfile = correct_case(normalize_path(context / file_name))
            arguments = tuple(iter_entries(get_node(build_node, "args")))
            build = Build(dockerfile, context, get_text(build_node, "target"), arguments)

        mounts: dict[str, Path | Entry] = {}
        for volume in get_list(service, "volumes"):
            source = get_entry(volume, "source") or get_entry(volume)
            parts = [*source.text.split(":"), get_text(volume, "target")] if source else []
            if source and parts[1] and parts[0].startswith("."):
                mounts[parts[1]] = resolve_path(replace(source, text=parts[0]))

        deploy = get_node(service, "deploy")
        instances = read_count(deploy, "replicas", 1, location)
        if scale := get_entry(service, "scale"):
            instances = scale.parse_count_or_unknown()
        if get_text(deploy, "mode") == "global":
            instances = instances.create_unknown(
                "replicas", location, "mode: global runs one on each node"
            )
        # Compose stops a container before it starts the replacement, unless the order is reversed.
        surge = Entry("surge", "0", location)
        if (order := get_entry(deploy, "update_config", "order")) and order.text == "start-first":
            surge = get_entry(deploy, "update_config", "parallelism") or replace(order, text="1")
            surge = replace(surge, text="100%") if surge.text == "0" else surge
        aliases = [
            e.text
            for network in get_mapping(service, "networks").values()
            for e in iter_entries([get_list(network, key) for key in ("aliases", "ipv4_address")])
        ]
        hostnames = [
            name,
            get_text(service, "container_name"),
            get_text(service, "hostname"),
            *aliases,
        ]
        profiles = tuple(entry.text for entry in iter_entries(get_node(service, "profiles")))
        if enabled := self._get_scope(project_file).get_variable("COMPOSE_PROFILES"):
            profiles = profiles if set(enabled.text.split(",")).isdisjoint(profiles) else ()
        return Workload(
            name,
            location,
            instances,
            surge,
            environment,
            remote_context[0] if remote_context else get_text(service, "image"),
            build,
            read_words(service, "entrypoint")
            or (() if "entrypoint" in get_mapping(service) else None),
            read_words(service, "command"),
            mounts=mounts,
            dependencies=(
                *get_mapping(service, "depends_on"),
                *(link.text.partition(":")[0] for link in iter_entries(get_node(service, "links"))),
            ),
            profiles=profiles,
            is_compose_service=True,
            hostnames=tuple(hostname.lower() for hostname in hostnames if hostname),
        )

    def _load_reference(self, path: Path, name: str, depth: int) -> _Services:
        name = self._get_scope(path).interpolate_entry(Entry("", name, Location(str(path)))).text
        target = normalize_path(path.parent / name)
        if not (target.is_file() or _BASE_FILE.fullmatch(path.name)):
            # In an overlay, the path is relative to the directory of its base file.
            bases = self._tree.match_files(_BASE_FILE.pattern)
            paths = (normalize_path(b.parent / name) for b in bases if b.parent in path.parents)
            target = next(filter(Path.is_file, paths), target)
        self.referenced_paths.add(target)
        return self.load_services(target, depth + 1)

    def _get_scope(self, path: Path) -> Environment:
        """The variables for interpolation: the shell's, and then those of the project's .env."""
        dotenv = path.parent / ".env"
        if dotenv not in self._scopes:
            scope = Environment()
            if dotenv.is_file() or find_example(dotenv):
                scope = read_dotenv(dotenv, self._tree)
            # An example selects the development variant, which is not what `${NAME:-prod}` deploys.
            variables = {
                name: entry
                for name, entry in scope.variables.items()
                if not (scope.missing_source and entry.text in ("dev", "development", "local"))
            }
            scope = replace(scope, variables=variables, overrides=self._overrides.overrides)
            self._scopes[dotenv] = scope.add_variables(
                [*read_shell_variables(), Entry("PWD", ".", Location(str(path)))]
            )
        return self._scopes[dotenv]

    def _normalize_service(self, node: Node, scope: Environment) -> Node:
        """Interpolate, and convert the lists that may also be mappings, so that overlays merge."""
        service = get_mapping(map_entries(scope.interpolate_entry, node))
        for key in ("entrypoint", "command"):
            # Each word keeps its own line and uncertainty, unless a variable holds several words.
            if (entry := get_entry(node, key)) and "$" in entry.text:
                words = list(map(scope.interpolate_entry, read_words(node, key) or ()))
                if len(words) == len(read_words(service, key) or ()):
                    service[key] = list[Node](words)
        for owner, key in ((service, "environment"), (get_mapping(service, "build"), "args")):
            variables: dict[str, Node] = {}
            for entry in iter_entries(owner.get(key)):
                name, separator, text = entry.name, entry.text, entry.text
                if isinstance(owner[key], list):
                    name, separator, text = entry.text.partition("=")
                # A name with no value passes the shell's variable through.
                if source := replace(entry, text=text) if separator else scope.get_variable(name):
                    variables[name] = replace(source, name=name, may_be_secret=True)
            owner[key] = variables
        if isinstance(service.get("depends_on"), list):
            service["depends_on"] = {e.text: e for e in iter_entries(service["depends_on"])}
        if context := get_entry(service, "build"):
            service["build"] = {"context": context}
        return service
