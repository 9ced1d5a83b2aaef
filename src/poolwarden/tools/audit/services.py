"""The database clients that a workload runs: its pools, workers and instances."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.clients import ServiceResult, create_client
from poolwarden.tools.audit.deployments.image_matching import is_frontend, runs_support_program
from poolwarden.tools.audit.deployments.images import ImageIndex, has_plain_base
from poolwarden.tools.audit.deployments.workload import Build, Workload
from poolwarden.tools.audit.parsers.dockerfile import Image
from poolwarden.tools.audit.parsers.spring import SpringApplication
from poolwarden.tools.audit.parsers.spring_environment import (
    COMMAND_VARIABLE,
    has_data_source_variables,
)
from poolwarden.tools.audit.python_services import PythonServiceReader
from poolwarden.tools.audit.server_variables import find_target
from poolwarden.tools.audit.settings import (
    ASSUMED_IMAGE,
    Overrides,
    PoolSettings,
    Service,
    Setting,
    Target,
    Unknown,
)
from poolwarden.tools.audit.source_tree import SourceTree, get_file_kind


class ServiceReader:
    def __init__(
        self,
        tree: SourceTree,
        images: ImageIndex,
        applications: Sequence[SpringApplication],
        overrides: Overrides,
    ) -> None:
        self._tree = tree
        self._images = images
        self._applications = applications
        self._overrides = overrides
        self.python = PythonServiceReader(tree, images, overrides)
        self.deployed_applications: set[SpringApplication] = set()

    def read_service(self, workload: Workload) -> ServiceResult:
        if self._images.is_infrastructure(workload) or runs_support_program(workload):
            return ServiceResult([], is_identified=True)
        build = self._images.find_build(workload)
        words = [*(workload.entrypoint or ()), *(workload.command or ())]
        if application := self._find_application(workload, build):
            image = self._images.read_image(build) if build else None
            environment = workload.environment.add_defaults(image.variables if image else ())
            if words:
                text = " ".join(word.text for word in words)
                environment = environment.add_variables(
                    [replace(words[0], name=COMMAND_VARIABLE, text=text)]
                )
            return ServiceResult(
                self.read_spring_service(application, replace(workload, environment=environment))
            )
        if workload.origin != "unknown" and not workload.source_directory:
            build = build or self._images.find_default_build(workload)
        if build and workload.origin == "assumed":
            workload = self._mark_assumed_build(workload, build)
        image = (self._images.read_image(build) if build else None) or Image()
        # Compose uses such a service as a template, or for `compose run`.
        if workload.is_compose_service and _lacks_command(workload, image):
            return ServiceResult([], is_identified=True)
        workload = replace(workload, environment=workload.environment.add_defaults(image.variables))
        result = ServiceResult([])
        if workload.origin != "unknown" and self.python.modules.paths:
            result = self.python.read_service(workload, build, image) or result
        if result.is_identified:
            return result
        variables = workload.environment.list_variables()
        if workload.origin == "unknown":  # another project's image ignores a shared env_file
            variables = [
                v for v in variables if get_file_kind(Path(v.location.path).name) != "dotenv"
            ]
        target = find_target(variables, workload.server_names)
        if word := next((word for word in words if "alembic" in word.text.split()), None):
            size = Setting("connections", 1, word.location, "Alembic uses one")
            pool = PoolSettings("Alembic", size, target=target or Target())
            return ServiceResult([[create_client(self._overrides, workload, pool)]])
        # A frontend often shares the backend's variables.
        if target is None or result.unknowns or is_frontend(workload):
            return result
        reason = "the service names a database, but its pool settings were not found"
        if not result.commands or result.has_only_own_code:
            unknown = Unknown(f"{workload.name} was not counted: {reason}", workload.location)
            return ServiceResult([], unknowns=[unknown], commands=result.commands)
        name = "pool size" if result.workers else "pool size x workers"
        size = Setting.create_unknown(name, workload.location, reason)
        workers = result.workers or Setting.create_unknown("workers", workload.location, "")
        client = create_client(
            self._overrides, workload, PoolSettings("unknown", size, target=target), workers
        )
        return ServiceResult([[client]], True, True, commands=result.commands)

    def _mark_assumed_build(self, workload: Workload, build: Build) -> Workload:
        """Report the assumption, and mark the workload's rows as uncertain."""
        message = f"{workload.name}'s image was taken to be that of {build.dockerfile}"
        self._tree.diagnostics.add_unknown(message, workload.location)
        return replace(workload, instances=workload.instances.add_uncertainty(ASSUMED_IMAGE))

    def read_spring_service(self, application: SpringApplication, workload: Workload) -> Service:
        self.deployed_applications.add(application)
        with self._tree.isolate_errors(*application.paths or [Path(workload.location.path)]):
            alternatives = application.read_pools(workload.environment, self._overrides.profiles)
            return [
                [create_client(self._overrides, workload, pool) for pool in pools]
                for pools in alternatives
            ]
        return []

    def _find_application(
        self, workload: Workload, build: Build | None
    ) -> SpringApplication | None:
        if build and build.dockerfile in self._images.python_dockerfiles:
            return None
        names = {name.replace("-", "").lower() for name in (workload.name, workload.image_name)}
        directories = [build.dockerfile.parent, build.context] if build else []
        for is_match in (
            lambda a: (
                a.name.replace("-", "").lower() in names
                or a.directory.name.replace("-", "").lower() in names - {""}
            ),
            lambda a: a.directory in directories,
        ):
            if application := next(filter(is_match, self._applications), None):
                return application
        is_spring = any(v.name.startswith("SPRING_") for v in workload.environment.list_variables())
        is_candidate = not build and not self.python.modules.paths and workload.origin != "unknown"
        if is_spring or is_candidate:
            path = Path(workload.location.path)
            enclosing = [a for a in self._applications if path.is_relative_to(a.directory)]
            for candidates in (enclosing, self._applications):
                if len(candidates) == 1:
                    return candidates[0]
        if has_data_source_variables(workload.environment):
            return SpringApplication([], self._tree.diagnostics)
        return None


def _lacks_command(workload: Workload, image: Image) -> bool:
    """Whether the container only starts its base image's shell or interpreter."""
    has_words = any((workload.entrypoint, workload.command, image.entrypoint, image.command))
    return not has_words and has_plain_base(image)
