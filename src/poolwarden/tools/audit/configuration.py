"""Reads a source tree into deployments."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from poolwarden.tools.audit.clients import create_client
from poolwarden.tools.audit.deployments.compose import is_compose_file, read_compose_stacks
from poolwarden.tools.audit.deployments.helm import VALUES_FILE, read_helm_stacks
from poolwarden.tools.audit.deployments.image_matching import ImageMatcher
from poolwarden.tools.audit.deployments.images import ImageIndex
from poolwarden.tools.audit.deployments.kustomize import FILE_NAMES
from poolwarden.tools.audit.deployments.manifests import (
    is_manifest_text,
    iter_unread_resources,
    list_unmatched_autoscalers,
    read_manifest_groups,
    read_manifest_stacks,
)
from poolwarden.tools.audit.deployments.procfile import read_procfile
from poolwarden.tools.audit.deployments.supervisor import read_supervisor_stacks
from poolwarden.tools.audit.deployments.workload import Stack, Workload
from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment, read_shell_variables
from poolwarden.tools.audit.omissions import COMMAND_FILE_KINDS, OmissionFinder
from poolwarden.tools.audit.parsers.dotenv import read_dotenv
from poolwarden.tools.audit.parsers.options_toml import read_toml_pools
from poolwarden.tools.audit.parsers.spring import (
    APPLICATION_FILE,
    SpringApplication,
    group_by_application,
)
from poolwarden.tools.audit.python.program import is_standalone_script
from poolwarden.tools.audit.python.settings_module import find_settings_modules
from poolwarden.tools.audit.servers import ServerReader
from poolwarden.tools.audit.services import ServiceReader
from poolwarden.tools.audit.settings import (
    COMMAND_LINE,
    UNLIMITED,
    Deployment,
    Location,
    Overrides,
    Service,
    Setting,
)
from poolwarden.tools.audit.source_tree import SourceTree
from poolwarden.tools.audit.stack_reader import Candidate, StackReader
from poolwarden.tools.audit.unread_formats import PLATFORM_FILES, iter_unread_formats
from poolwarden.tools.common.errors import InputError

_OPTIONS_TABLE = re.compile(r"^[ \t]*\[(?:tool\.)?poolwarden\b", re.MULTILINE)


def read_deployments(tree: SourceTree, overrides: Overrides) -> list[Deployment]:
    return _ConfigurationReader(tree, overrides).read_deployments()


def _add_separate_servers(candidates: Sequence[Candidate]) -> None:
    """A stack with no server gains the only one elsewhere that has its pools' host as a name."""
    others = [c for c in candidates if not (c.deployment.services or c.is_development)]
    for deployment in (c.deployment for c in candidates if not c.deployment.servers):
        targets = (client.pool.target for client in deployment.iter_clients())
        for host in sorted({host for target in targets for host, _ in target.addresses}):
            servers = [s for c in others for s in c.deployment.servers if host in s.hostnames]
            for server in servers if len(servers) == 1 else ():
                reason = "its server is in another deployment's file, and may have other clients"
                limit = server.max_connections.add_uncertainty(reason)
                deployment.servers.append(replace(server, max_connections=limit))


class _ConfigurationReader:
    def __init__(self, tree: SourceTree, overrides: Overrides) -> None:
        self._tree = tree
        self._diagnostics = tree.diagnostics
        self._options = overrides
        variables = {
            name: Entry(name, text, COMMAND_LINE, "", True) for name, text in overrides.variables
        }
        self._overrides = Environment(overrides=variables)
        self._unread = list(iter_unread_formats(tree))
        self._files = self._classify_files()
        self._stacks = self._read_stacks()
        self._images = ImageIndex(tree, (w for stack in self._stacks for w in stack.workloads))
        self._applications = self._read_applications(overrides.profiles)
        self._services = ServiceReader(tree, self._images, self._applications, overrides)
        self._servers = ServerReader(tree)
        matcher = ImageMatcher(tree, self._images, self._services.python.modules, self._stacks)
        self._reader = StackReader(tree, self._images, matcher, self._servers, self._services)

    def read_deployments(self) -> list[Deployment]:
        candidates = list(map(self._reader.read_stack, self._stacks))
        _add_separate_servers(candidates)
        self._add_undeployed_code(candidates)
        deployments = self._select_deployments(candidates)
        services = self._read_undeployed_services()
        servers = self._servers.read_server_files()
        pgbouncers = self._servers.read_pgbouncer_files(self._get_local_environment())
        deployments = deployments or [Deployment("")]
        for deployment in deployments:
            deployment.services += services
            deployment.pgbouncers += pgbouncers
            for server in servers:
                if Path(server.max_connections.location.path) in self._tree.explicit_files:
                    deployment.servers = [
                        replace(server, hostnames=other.hostnames)
                        if other.kind == server.kind
                        else other
                        for other in deployment.servers
                    ]
            deployment.servers += servers
            self._diagnostics.unknowns += deployment.unknowns
        self._report_uncounted_files()
        skipped_paths = self._find_skipped_paths(candidates, deployments)
        finder = OmissionFinder(self._tree, deployments, skipped_paths)
        self._diagnostics.unknowns += list(
            finder.iter_unknowns(self._services.python.counted_modules)
        )
        return deployments

    def _find_skipped_paths(
        self, candidates: Sequence[Candidate], deployments: Sequence[Deployment]
    ) -> set[Path]:
        """The files whose workloads are only in development stacks that are not audited."""
        names = {deployment.name for deployment in deployments}
        skipped_paths: set[Path] = set()
        other_paths: set[Path] = set()
        for stack, candidate in zip(self._stacks, candidates, strict=False):
            is_skipped = candidate.is_development and stack.name not in names
            paths = skipped_paths if is_skipped else other_paths
            paths.update(Path(workload.location.path) for workload in stack.workloads)
        return skipped_paths - other_paths

    def _classify_files(self) -> dict[str, list[Path]]:
        files: dict[str, list[Path]] = {"spring": [], "compose": [], "manifest": [], "helm": []}
        for path in self._tree.list_files("yaml", "properties"):
            is_yaml = ".properties" not in path.name.lower()
            if "templates" in path.parts and any(
                (p / "Chart.yaml").is_file() for p in path.parents
            ):
                continue
            text = self._tree.read_text(path) if is_yaml else ""
            if (
                "compose" in path.name
                and not text.strip()
                and path not in self._tree.explicit_files
            ):
                self._diagnostics.add_unknown("not audited: it is empty", Location(str(path)))
            elif path.name in FILE_NAMES or is_manifest_text(text):
                files["manifest"].append(path)
            elif APPLICATION_FILE.match(path.name):
                files["spring"].append(path)
            elif VALUES_FILE.fullmatch(path.name) or re.search(
                r"^replicaCount:", text, re.MULTILINE
            ):
                files["helm"].append(path)
            elif is_compose_file(path, text) and path.name not in PLATFORM_FILES:
                files["compose"].append(path)
            elif (
                path in self._tree.explicit_files
                or re.search(r"^spring[.:]", text, re.MULTILINE)
                or path.name == "hikari.properties"
            ):
                files["spring"].append(path)
        return files

    def _read_stacks(self) -> list[Stack]:
        tree, overrides = self._tree, self._overrides
        groups = read_manifest_groups(self._files["manifest"], tree)
        resources = [resource for group in groups for resource in group.resources]
        autoscalers = list_unmatched_autoscalers(resources)
        releases = list(read_helm_stacks(self._files["helm"], tree, overrides, autoscalers))
        names = {name for stack in releases for w in stack.workloads for name in w.hostnames}
        self._diagnostics.unknowns += iter_unread_resources(resources, names)
        stacks = [
            *read_compose_stacks(self._files["compose"], tree, overrides),
            *read_manifest_stacks(groups, overrides),
            *releases,
            *read_supervisor_stacks(tree, overrides),
        ]
        for path in tree.list_files("procfile"):
            with tree.isolate_errors(path):
                stacks.append(read_procfile(path, tree, overrides))
        return stacks

    def _read_applications(self, profiles: Sequence[str]) -> list[SpringApplication]:
        applications = []
        for paths in group_by_application(self._files["spring"], self._tree.explicit_files):
            with self._tree.isolate_errors(*paths):
                applications.append(SpringApplication(paths, self._diagnostics))
        imported = {path for application in applications for path in application.imported_paths}
        known_profiles = {"default"}.union(*(a.list_profiles() for a in applications))
        if unknown := [profile for profile in profiles if profile not in known_profiles]:
            raise InputError(f"no file mentions the profile {unknown[0]}")
        return [
            application
            for application in applications
            if not imported.issuperset(application.paths)
        ]

    def _add_undeployed_code(self, candidates: list[Candidate]) -> None:
        """Count Python code that no production stack runs, from its Dockerfile or by itself."""
        if any(c.has_python_client and not c.is_development for c in candidates):
            return
        workloads, contexts = [], set()
        for path in self._images.python_dockerfiles:
            builds = self._images.list_builds(path)
            has_code = any(p.parent == path.parent for p in self._services.python.modules.paths)
            context = path.parent if has_code else builds[0].context
            is_template = "templates" in path.parts or "{{" in str(path)
            if context not in contexts and not (
                is_template or self._tree.is_development_file(path)
            ):
                contexts.add(context)
                for build in builds:
                    name = build.target if len(builds) > 1 else context.resolve().name
                    workload = self._create_workload(name, Location(str(path)))
                    workloads.append(replace(workload, build=build))
        counted_modules = set(self._services.python.counted_modules)
        fallback = self._reader.read_stack(Stack("", workloads))
        names = {client.service for client in fallback.deployment.iter_clients()}
        paths = (workload.location.path for workload in workloads if workload.name in names)
        fallback.deployment.name = " + ".join(dict.fromkeys(paths))
        is_covered = any(c.has_python_client for c in candidates)
        has_command = any(c.workers.is_resolved for c in fallback.deployment.iter_clients())
        is_run = any(c.has_own_code for c in candidates)
        if (is_covered and fallback.is_development) or ((is_covered or is_run) and not has_command):
            self._services.python.counted_modules = counted_modules
            return
        # A Dockerfile shows no servers or task queues, so it only replaces what would mislead.
        for candidate in candidates:
            sizes = [client.pool.max_size.value for client in candidate.deployment.iter_clients()]
            if not candidate.has_development_name and UNLIMITED not in sizes:
                candidate.is_development = False
        modules = self._services.python.modules
        if not fallback.has_python_client and not is_covered and modules.paths:
            sources = [
                *find_settings_modules(modules),
                *self._services.python.pool_modules,
                *modules.paths,
            ]
            root = next(
                (d for d in self._tree.directories if sources[0].is_relative_to(d)),
                Path(sources[0].anchor),
            )
            workload = self._create_workload(
                sources[0].resolve().parent.name, Location(str(sources[0]))
            )
            fallback = self._reader.read_stack(
                Stack("", [replace(workload, source_directory=root)])
            )
        if not fallback.has_python_client:
            return
        # A stack of servers alone is where that code's database runs, unless an unread file says.
        hosts = [
            c
            for c in candidates
            if c.deployment.servers
            and not (c.is_development or c.has_own_code or c.has_development_stage or self._unread)
        ]
        for candidate in hosts:
            candidate.deployment.services += fallback.deployment.services
            candidate.deployment.commands += fallback.deployment.commands
            candidate.deployment.unknowns += fallback.deployment.unknowns
        if not hosts:
            candidates.append(fallback)

    def _select_deployments(self, candidates: Sequence[Candidate]) -> list[Deployment]:
        with_clients = [c for c in candidates if c.deployment.services]
        selected = [c for c in with_clients if not c.is_development] or with_clients
        if not any(c.has_python_client for c in selected):  # such as a file of tools
            selected = [c for c in with_clients if c.has_python_client or c in selected]
        selected = selected or [
            c for c in candidates if c.deployment.servers or c.deployment.pgbouncers
        ]
        names = {candidate.deployment.name for candidate in selected}
        if skipped := [c.deployment.name for c in with_clients if c.deployment.name not in names]:
            self._diagnostics.notes.append(
                f"Skipped as development or test setups: {', '.join(skipped)}."
            )
        if not all(candidate.is_development for candidate in selected):
            # Production may use a development script or module, but not a development stack.
            paths = set(
                map(str, filter(self._tree.is_development_file, self._tree.list_files("yaml")))
            )
            self._diagnostics.unknowns[:] = [
                u
                for u in self._diagnostics.unknowns
                if not (u.location and u.location.path in paths)
            ]
        elif selected and not self._unread:
            self._diagnostics.notes.append(
                "Every deployment that was read is for development or tests."
            )
        for candidate in candidates:  # its services may be missing because of these
            if not ((candidate.is_development and with_clients) or candidate.deployment.services):
                self._diagnostics.unknowns += candidate.deployment.unknowns
        deployments: list[Deployment] = []
        for deployment in (candidate.deployment for candidate in selected):
            # An overlay that changes no number repeats its base.
            same = next((d for d in deployments if replace(deployment, name=d.name) == d), None)
            if same is None:
                deployments.append(deployment)
            else:
                self._diagnostics.notes.append(f"{deployment.name} has the numbers of {same.name}.")
                same.commands += deployment.commands
                same.unknowns += deployment.unknowns
        return deployments

    def _read_undeployed_services(self) -> list[Service]:
        """The Spring applications that no workload runs, and the pools in TOML files."""
        services = []
        for application in self._applications:
            if application in self._services.deployed_applications:
                continue
            path = application.paths[0]
            workload = self._create_workload(application.name, Location(str(path)))
            workload = replace(workload, environment=self._get_local_environment())
            if alternatives := self._services.read_spring_service(application, workload):
                services.append(alternatives)
            elif path in self._tree.explicit_files:
                raise InputError(f"{path} has no data source or HikariCP settings")
        for path in self._tree.list_files("toml"):
            if (
                path in self._tree.explicit_files
                or path.stem == "poolwarden"
                or _OPTIONS_TABLE.search(self._tree.read_text(path))
            ):
                with self._tree.isolate_errors(path):
                    workload = self._create_workload(path.stem, Location(str(path)))
                    services.append(
                        [
                            [
                                create_client(self._options, workload, pool)
                                for pool in read_toml_pools(path)
                            ]
                        ]
                    )
        return services

    def _create_workload(self, name: str, location: Location) -> Workload:
        reason = "no deployment file gives a count; give --instances"
        environment = self._get_local_environment()
        if self._tree.directories:
            environment = replace(environment, missing_source="the deployment's environment")
        return Workload(
            name, location, Setting.create_unknown("instances", location, reason), None, environment
        )

    def _get_local_environment(self) -> Environment:
        """For code with no deployment file: the shell's variables, then those of .env files."""
        environment = self._overrides
        for path in self._tree.list_files("dotenv"):
            if path in self._tree.explicit_files or (
                path.name == ".env" and path.parent in self._tree.directories
            ):
                environment = environment.add_variables(
                    read_dotenv(path, self._tree).variables.values()
                )
        return environment.add_variables(read_shell_variables())

    def _report_uncounted_files(self) -> None:
        python = self._services.python
        dockerfiles = self._images.python_dockerfiles
        roots = python.source_roots | {self._images.create_build(p).context for p in dockerfiles}
        for path in python.pool_modules:
            if path in python.counted_modules or self._tree.is_development_file(path):
                continue
            if roots and roots.isdisjoint((path, *path.parents)) and not self._unread:
                self._diagnostics.notes.append(f"{path} was not counted: no image contains it.")
            elif roots and is_standalone_script(path, python.modules) and not self._is_run(path):
                self._diagnostics.notes.append(
                    f"{path} was not counted: no service runs this script."
                )
            else:
                message = "it may create a pool, but no service imports it, so it was not counted"
                self._diagnostics.add_unknown(message, Location(str(path)))
        self._diagnostics.unknowns += self._unread

    @cached_property
    def _command_text(self) -> str:
        paths = self._tree.list_files(*COMMAND_FILE_KINDS, "toml")
        return "\n".join(map(self._tree.read_text, paths))

    @cached_property
    def _has_static_imports(self) -> bool:
        python = self._services.python
        return all(map(python.modules.has_static_imports, python.counted_modules))

    def _is_run(self, script: Path) -> bool:
        """Whether a service's code, or a file that can hold a command, may run `script`."""
        modules, counted = self._services.python.modules, self._services.python.counted_modules
        name = script.parent.name if script.stem == "__main__" else script.stem
        return (
            not counted.isdisjoint(modules.search_text(name))
            or name in self._command_text
            or not ("__main__" in modules.get_text(script) or self._has_static_imports)
        )
