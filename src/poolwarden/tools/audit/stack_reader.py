"""Reads one stack's workloads into the servers and services of a deployment."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from poolwarden.tools.audit.clients import ServiceResult
from poolwarden.tools.audit.deployments.image_matching import (
    ImageMatcher,
    has_python_command,
    is_frontend,
)
from poolwarden.tools.audit.deployments.images import ImageIndex
from poolwarden.tools.audit.deployments.workload import Stack, Workload
from poolwarden.tools.audit.foreign_clients import find_foreign_driver
from poolwarden.tools.audit.omissions import find_launchers
from poolwarden.tools.audit.servers import ServerReader
from poolwarden.tools.audit.services import ServiceReader
from poolwarden.tools.audit.settings import Deployment, PgBouncerSettings, Unknown
from poolwarden.tools.audit.source_tree import (
    SourceTree,
    is_development_name,
    is_production_name,
    split_words,
)

_CREDENTIAL_VARIABLE = re.compile(r"(?:POSTGRES(?:QL)?|PG|MYSQL|MARIADB|DB)_?(?:USER|PASS)\w*")

type _Result = tuple[Workload, ServiceResult]


@dataclass
class Candidate:
    """A deployment, which is audited unless it is for development and there is another."""

    deployment: Deployment
    is_development: bool
    has_python_client: bool = False
    has_development_name: bool = False
    has_own_code: bool = False
    has_development_stage: bool = False


@dataclass(frozen=True)
class StackReader:
    tree: SourceTree
    images: ImageIndex
    matcher: ImageMatcher
    servers: ServerReader
    services: ServiceReader

    def read_stack(self, stack: Stack) -> Candidate:
        deployment = Deployment(stack.name, unknowns=list(stack.unknowns))
        with self.tree.diagnostics.redirect_unknowns(deployment.unknowns):
            workloads = [
                w for w in self._iter_workloads(stack) if not self._add_server(deployment, w)
            ]
            results = list(self._iter_results(stack, workloads, deployment))
        _add_services(deployment, results)
        return Candidate(
            deployment,
            stack.is_development or self._runs_development_commands(stack, results),
            has_python_client=any(r.is_python and r.alternatives for _, r in results),
            has_development_name=stack.is_development,
            has_development_stage=any(map(_has_development_stage, workloads)),
            has_own_code=any(
                r.commands or r.has_no_process or (w.build and not w.build.dockerfile.is_file())
                for w, r in results
            ),
        )

    def _iter_results(
        self, stack: Stack, workloads: Sequence[Workload], deployment: Deployment
    ) -> Iterator[_Result]:
        names = tuple(name for server in deployment.servers for name in server.hostnames)
        names += tuple(name for pgbouncer in deployment.pgbouncers for name in pgbouncer.hostnames)
        for workload in self._iter_deployed(stack, workloads):
            with self.tree.isolate_errors(Path(workload.location.path)):
                yield workload, self._read_service(stack, replace(workload, server_names=names))

    def _runs_development_commands(self, stack: Stack, results: Sequence[_Result]) -> bool:
        """Whether it runs a development server, or a test runner and no server or task queue."""
        words = (word for workload in stack.workloads for word in workload.command or ())
        texts = (text for _, result in results for _, text in result.commands)
        if any("pytest" in w.text.split() for w in words) and not any(map(find_launchers, texts)):
            return True
        # In a cluster, a development server still serves real traffic.
        return not (stack.is_cluster or is_production_name(stack.name)) and any(
            result.is_development
            and result.alternatives
            and Path(workload.location.path) not in self.tree.explicit_files
            for workload, result in results
        )

    def _iter_workloads(self, stack: Stack) -> Iterator[Workload]:
        """Beside a production profile, development stages and their profiles' servers are off."""
        has_production = any(is_production_name(" ".join(w.profiles)) for w in stack.workloads)
        for workload in self.matcher.iter_workloads(stack):
            is_development = _has_development_stage(workload) or (
                _has_development_profiles(workload) and workload.origin == "unknown"
            )
            if not (has_production and is_development):
                yield workload

    def _add_server(self, deployment: Deployment, workload: Workload) -> bool:
        """Return False if the workload is neither a database server nor PgBouncer."""
        with self.tree.isolate_errors(Path(workload.location.path)):
            build = self.images.find_build(workload)
            image = self.images.read_image(build) if build else None
            server = self.servers.read_container(workload, image)
            if isinstance(server, PgBouncerSettings):
                deployment.pgbouncers.append(server)
            elif server:
                deployment.servers.append(server)
            else:
                return False
        return True

    def _iter_deployed(self, stack: Stack, workloads: Sequence[Workload]) -> Iterator[Workload]:
        """The workloads that run beside the application in production."""
        production_code = {
            self._get_code(w)
            for w in workloads
            if not (_is_development_service(w) or w.is_preparation)
        }
        for workload in workloads:
            if workload.is_preparation:
                reason = "other services start only after it has exited"
            elif (
                stack.can_name_builds
                and _is_development_service(workload)
                and self._get_code(workload) in production_code
            ):
                reason = "it is named for development or tests"
            else:
                yield workload
                continue
            if workload.origin != "unknown" and not stack.is_development:
                self.tree.diagnostics.notes.append(f"{workload.name} was not counted: {reason}.")

    def _get_code(self, workload: Workload) -> object:
        """Equal for the workloads that run the same code, in any stage or variant."""
        if build := self.images.find_build(workload):
            words = split_words(build.dockerfile.name)
            return build.context, frozenset(filter(_is_stage_neutral, words))
        return workload.image_name

    def _read_service(self, stack: Stack, workload: Workload) -> ServiceResult:
        result = self.services.read_service(workload)
        if result.alternatives or result.is_identified or result.unknowns:
            return result
        message = ""
        if not set(workload.server_names).isdisjoint(workload.dependencies):
            message = "it depends on a database, but no pool settings were found for it"
        elif driver := self._find_foreign_driver(workload):
            message = f"{driver[0]} depends on {driver[1]}, whose pools audit does not read"
        elif result.has_no_process:
            message = "no command that starts the application was found"
        elif workload.origin == "unknown" and not (stack.can_name_builds or is_frontend(workload)):
            evidence = self._find_evidence(workload)
            message = evidence and f"its image matches no Dockerfile, and {evidence}"
        unknown = Unknown(f"{workload.name} was not counted: {message}", workload.location)
        return replace(result, unknowns=[unknown]) if message else result

    def _find_foreign_driver(self, workload: Workload) -> tuple[Path, str] | None:
        build = self.images.find_build(workload)
        return find_foreign_driver(build, self.tree) if build else None

    def _find_evidence(self, workload: Workload) -> str:
        """Why a workload whose code was not found may connect to a database, or ""."""
        if source := workload.environment.missing_source:
            return f"a database may be named in {source}"
        for variable in workload.environment.list_variables():
            if _CREDENTIAL_VARIABLE.fullmatch(variable.name):
                return f"it sets {variable.name}"
        if has_python_command(workload):
            return "it runs Python"
        is_application = self.matcher.is_named_like_application(workload)
        return "it is named like an application" if is_application else ""


def _add_services(deployment: Deployment, results: Sequence[_Result]) -> None:
    # A profile is optional only beside an application that always runs.
    has_default = any(r.is_python and r.alternatives and not w.profiles for w, r in results)
    for workload, result in results:
        deployment.commands += result.commands
        deployment.unknowns += result.unknowns
        is_required = not has_default or is_production_name(" ".join(workload.profiles))
        if alternatives := [
            [replace(client, profiles=()) if is_required else client for client in clients]
            for clients in result.alternatives
        ]:
            deployment.services.append(alternatives)


def _is_stage_neutral(word: str) -> bool:
    return not (is_development_name(word) or is_production_name(word))


def _has_development_stage(workload: Workload) -> bool:
    return workload.build is not None and is_development_name(workload.build.target)


def _has_development_profiles(workload: Workload) -> bool:
    return bool(workload.profiles) and all(map(is_development_name, workload.profiles))


def _is_development_service(workload: Workload) -> bool:
    name = workload.name.replace("local", "")  # in a service's name, `local` may be a queue
    return is_development_name(name) or _has_development_profiles(workload)
