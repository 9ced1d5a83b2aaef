"""The pools of the Python processes that a workload's command starts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

from poolwarden.tools.audit.clients import ServiceResult, create_client
from poolwarden.tools.audit.deployments.images import ImageIndex, has_plain_base
from poolwarden.tools.audit.deployments.workload import Build, Workload, get_image_name
from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import EXAMPLE_REMARK
from poolwarden.tools.audit.parsers.dockerfile import Image
from poolwarden.tools.audit.processes.commands import CommandResolver
from poolwarden.tools.audit.processes.groups import group_processes
from poolwarden.tools.audit.processes.invocation import Process
from poolwarden.tools.audit.processes.launchers import read_process
from poolwarden.tools.audit.python.modules import ModuleIndex
from poolwarden.tools.audit.python.pool_calls import NO_POOL
from poolwarden.tools.audit.python.pool_search import find_pool_modules
from poolwarden.tools.audit.python.pool_selection import rank_pool
from poolwarden.tools.audit.python.program import Program
from poolwarden.tools.audit.python.settings_module import find_settings_modules
from poolwarden.tools.audit.server_variables import find_target
from poolwarden.tools.audit.settings import (
    UNCERTAIN_POOL,
    Client,
    Overrides,
    PoolSettings,
    Setting,
    Target,
    Unknown,
)
from poolwarden.tools.audit.source_tree import SourceTree, count_common_parts, join_words
from poolwarden.tools.audit.targets import DEFAULT_PORTS

type _Groups = Sequence[Sequence[Process]]
"""Each alternative set of processes that run at the same time."""

_SERVER_FILE = r"gunicorn(?:[._-](?:conf|config|cfg|settings|prod\w*))*\.py|uwsgi\.ini"


class PythonServiceReader:
    def __init__(self, tree: SourceTree, images: ImageIndex, overrides: Overrides) -> None:
        self._tree = tree
        self._images = images
        self._overrides = overrides
        self.modules = ModuleIndex(tree)
        self.counted_modules: set[Path] = set()
        self.source_roots: set[Path] = set()
        """The directories that the services' code may come from."""

    @cached_property
    def pool_modules(self) -> list[Path]:
        return find_pool_modules(self.modules)

    def read_service(
        self, workload: Workload, build: Build | None, image: Image
    ) -> ServiceResult | None:
        is_node_stage = get_image_name(image.base_image) == "node"
        if is_node_stage and not image.installs_python:
            return None
        root = workload.source_directory or self._find_source_root(build, workload)
        files: dict[str, Path | Entry] = {**image.files, **workload.mounts}
        self.source_roots |= {build.context if build else root}
        self.source_roots |= {source for source in files.values() if isinstance(source, Path)}
        resolver = self._create_resolver(image, root, files)
        words = _build_command_line(workload, image)
        if not workload.command_uncertainty:
            resolver.resolve_command(words, workload.environment, None)
        processes = [
            read_process(command, resolver, self.modules, root)
            for command in resolver.commands
            if command.program != "java"
        ]
        is_replaced = _is_command_replaced(workload, resolver, processes)
        groups = group_processes(processes, is_replaced=is_replaced)
        self._record_processes(processes, groups)
        if not groups and resolver.is_idle:
            return ServiceResult([], is_identified=True)
        if not groups:
            is_python_image = build is None or build.dockerfile in self._images.python_dockerfiles
            has_no_code = not files and has_plain_base(image)
            if is_node_stage or (has_no_code and image.installs_python) or not is_python_image:
                return None
            if self._is_other_project(image, files):
                return None
            if words and not is_replaced and not workload.command_uncertainty:
                paths = [*self.pool_modules, *find_settings_modules(self.modules)]
                has_code = any(path.is_relative_to(root) for path in paths)
                return ServiceResult([], has_no_process=has_code and resolver.mentions_server)
            groups = [[self._read_unknown_process(workload, resolver, root)]]
        return self._create_result(workload, groups, resolver, root, files)

    def _create_resolver(
        self, image: Image, root: Path, files: dict[str, Path | Entry]
    ) -> CommandResolver:
        working_directory = PurePosixPath(image.working_directory)
        sources = (
            source / working_directory.relative_to(destination)
            for destination, source in reversed(files.items())
            if isinstance(source, Path) and working_directory.is_relative_to(destination)
        )
        directory = next(filter(Path.is_dir, sources), root)
        return CommandResolver(
            self._tree, directory, self._overrides.cpu_count, files, image.working_directory
        )

    def _record_processes(self, processes: Sequence[Process], groups: _Groups) -> None:
        """Mark their modules as accounted for, and report the servers that are in no group."""
        for program in filter(None, (process.program for process in processes)):
            self.counted_modules |= program.modules if program.entry_paths else set()
            if program.import_root:  # it does not run, so it needs no unknown
                self.counted_modules.add(program.import_root / "__init__.py")
        counted = [process for group in groups for process in group]
        for process in processes:
            if process.is_development and process.is_long_running and process not in counted:
                message = "a branch may run this development server, which was not counted"
                self._tree.diagnostics.add_unknown(message, process.workers.location)

    def _create_result(
        self,
        workload: Workload,
        groups: _Groups,
        resolver: CommandResolver,
        root: Path,
        files: Mapping[str, Path | Entry],
    ) -> ServiceResult:
        counted = [process for group in groups for process in group]
        clients = {id(p): self._read_clients(workload, p, files) for p in counted}
        alternatives = [
            [
                replace(c, process=p.label if group[1:] else "")
                for p in group
                for c in clients[id(p)]
            ]
            for group in groups
        ]
        is_development = any(process.is_development for process in counted)
        distinct = [list(clients) for clients in dict.fromkeys(map(tuple, alternatives)) if clients]
        commands = [
            (command.words[0].location, " ".join(word.text for word in command.words))
            for command in resolver.commands
        ]
        commands += [(p.workers.location, f"{p.library} -") for p in counted if p.library]
        unknowns = []
        for process in counted:
            is_unused = process.is_long_running and not clients[id(process)]
            is_unused &= bool(process.program and not process.program.has_static_imports())
            paths = self._select_image_modules(self.pool_modules, files) if is_unused else []
            if path := next((path for path in paths if path.is_relative_to(root)), None):
                subject = f"a process of {workload.name}" if distinct else workload.name
                message = f"{subject} was not counted: no import of {path} was found in it"
                location = process.workers.location if distinct else workload.location
                unknowns.append(Unknown(message, location))
        if distinct or not any(process.program for process in counted):
            return ServiceResult(distinct, True, True, is_development, commands, unknowns)
        workers = counted[0].workers if [p.is_server for p in counted] == [True] else None
        is_own = all(p.program.entry_paths and not p.is_web_server for p in counted if p.program)
        return ServiceResult(
            [], commands=commands, unknowns=unknowns, workers=workers, has_only_own_code=is_own
        )

    def _is_other_project(self, image: Image, files: Mapping[str, Path | Entry]) -> bool:
        """Whether `image` only adds configuration files to another project's application."""
        names = map(join_words, self._tree.directory_names)
        base_name = join_words(get_image_name(image.base_image))
        is_configuration = all(
            isinstance(source, Path) and source.suffix in (".conf", ".ini")
            for source in files.values()
        )
        is_own_base = has_plain_base(image) or any(name in base_name for name in names)
        return bool(files) and is_configuration and not (is_own_base or image.installs_python)

    def _select_image_modules(
        self, paths: list[Path], files: Mapping[str, Path | Entry]
    ) -> list[Path]:
        """Those that are copied or mounted. All of them, if the code is added in another way."""
        sources = [source for source in files.values() if isinstance(source, Path)]

        def is_included(path: Path) -> bool:
            return any(path.is_relative_to(s) or path.full_match(s) for s in sources)

        return (
            list(filter(is_included, paths)) if any(map(is_included, self.modules.paths)) else paths
        )

    def _find_source_root(self, build: Build | None, workload: Workload) -> Path:
        if build is None:
            path = Path(workload.location.path)
            return next(
                (d for d in self._tree.directories if path.is_relative_to(d)), Path(path.anchor)
            )
        # In a monorepo the context is the whole repository, and the Dockerfile is beside its code.
        directory = build.dockerfile.parent
        has_project = any((directory / name).is_file() for name in ("pyproject.toml", "manage.py"))
        return directory if has_project else build.context

    def _read_unknown_process(
        self, workload: Workload, resolver: CommandResolver, root: Path
    ) -> Process:
        word = resolver.last_unrecognized
        location = word.location if word else workload.location
        reason = workload.command_uncertainty or "no command that starts the application was found"
        if word:
            reason = resolver.describe_unrecognized()
        elif not workload.command_uncertainty:
            paths = [
                path
                for path in self._tree.match_files(_SERVER_FILE)
                if path in self._tree.explicit_files or not self._tree.is_development_file(path)
            ]
            if path := max(
                paths,
                key=lambda p: (p.suffix == ".py", count_common_parts(p, root), -len(str(p))),
                default=None,
            ):
                location = location._replace(path=str(path), line=0)
                program = "gunicorn" if path.suffix == ".py" else "uwsgi"
                words = [Entry("", text, location) for text in (program, "--config", str(path))]
                resolver.resolve_command(words, workload.environment, None)
                process = read_process(resolver.commands[-1], resolver, self.modules, root)
                if path in self._tree.explicit_files:
                    return process
                workers = replace(process.workers, uncertainty=f"{reason}, so {path.name} was read")
                return replace(process, workers=workers)
        program_code = Program(
            self.modules, root, [], workload.environment, self._overrides.cpu_count
        )
        return Process(
            Setting.create_unknown("workers", location, f"{reason}; give --workers"),
            Setting.create_unknown("threads", location, reason),
            program_code,
        )

    def _read_clients(
        self, workload: Workload, process: Process, files: Mapping[str, Path | Entry]
    ) -> list[Client]:
        program = process.program
        if program is None:
            return []

        def apply_concurrency(pool: PoolSettings) -> PoolSettings:
            if pool.library not in NO_POOL.values():
                return pool
            size = process.concurrency
            uncertainty = size.uncertainty
            if reason := pool.max_size.uncertainty:
                message = f"one connection for each concurrent request was counted, but {reason}"
                pool = replace(pool, unknown=Unknown(message, pool.max_size.location))
                uncertainty = uncertainty or UNCERTAIN_POOL
            remark = size.remark or "one connection for each"
            name = "threads" if size.name == "processes" else size.name
            size = replace(size, name=name, remark=remark, uncertainty=uncertainty)
            return replace(pool, max_size=size, origin=pool.max_size.location)

        pools = [
            max(map(apply_concurrency, options), key=rank_pool)
            for options in program.read_django_pools()
        ]
        candidates = self.pool_modules
        if not program.entry_paths or program.settings_path:
            candidates = self._select_image_modules(candidates, files)
        created = list(map(apply_concurrency, program.read_pools(candidates)))
        is_ambiguous = len(created) > 1 and not program.entry_paths
        if is_ambiguous or program.is_entry_missing:
            reason = "the entry module was not found, so only the code's largest pool was counted"
            created = [
                # No rule about time may rest on a pool that the service may not have.
                replace(p, max_size=replace(p.max_size, uncertainty=reason), timeout=None)
                for p in sorted(created, key=rank_pool, reverse=True)[:1]
            ]
        pools += created
        self.counted_modules |= program.modules
        if not pools and (pool := program.read_driver_use()):
            if pool.library == "sqlalchemy" and self.pool_modules and not process.is_web_server:
                message = f"{workload.name} imports sqlalchemy, but none of the project's engines"
                self._tree.diagnostics.add_unknown(message, pool.max_size.location)
            else:
                pools = [pool]
        target = find_target(workload.environment.list_variables(), workload.server_names)
        evidence = "its variables name a server" if target and target.addresses else ""
        if not set(workload.server_names).isdisjoint(workload.dependencies):
            evidence = evidence or "it depends on a server"
        if evidence and {pool.target.kind for pool in pools} == {"embedded"}:
            message = f"{workload.name} resolves to SQLite, but {evidence}"
            self._tree.diagnostics.add_unknown(message, pools[0].max_size.location)
        # When the code's URL is unresolved, the environment usually holds it.
        if target and target.addresses:
            pools = [replace(p, target=_complete_target(p.target, target, workload)) for p in pools]
        return [create_client(self._overrides, workload, pool, process.workers) for pool in pools]


def _build_command_line(workload: Workload, image: Image) -> list[Entry]:
    """A workload's own entrypoint discards the image's command."""
    words = list(image.entrypoint if workload.entrypoint is None else workload.entrypoint)
    if workload.command is not None or workload.entrypoint is None:
        words += image.command if workload.command is None else workload.command
    return words


def _is_command_replaced(
    workload: Workload, resolver: CommandResolver, processes: Sequence[Process]
) -> bool:
    """Whether something that was not read runs after `processes`."""
    # An image that no file deploys, and that starts no server, is given a command elsewhere.
    lacks_command = not (workload.command or workload.instances.is_resolved)
    only_prepares = {process.is_long_running for process in processes} == {False}
    return resolver.last_unrecognized is not None or (
        lacks_command and (only_prepares or resolver.expects_command)
    )


def _complete_target(own: Target, named: Target, workload: Workload) -> Target:
    """`named` replaces no host, or an example's host that is not in the deployment."""
    hosts = {host for host, _ in own.addresses}
    is_example = EXAMPLE_REMARK in own.uncertainty
    if hosts and not (is_example and hosts.isdisjoint(workload.server_names)):
        return own
    if own.kind in (None, named.kind):
        return named
    is_server = named.kind is None and named.addresses[0][0] in workload.server_names
    return replace(named, kind=own.kind) if is_server and own.kind in DEFAULT_PORTS else own
