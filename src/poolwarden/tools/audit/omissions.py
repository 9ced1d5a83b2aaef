"""Searches the files' text for commands, counts and connections that no row accounts for.

The searches are independent of the readers, so that a misread layout becomes an unknown.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from poolwarden.tools.audit.file_access import read_file
from poolwarden.tools.audit.python.pool_search import DRIVER_MODULES
from poolwarden.tools.audit.settings import (
    DEFAULT_REMARK,
    Deployment,
    Location,
    Setting,
    Unknown,
)
from poolwarden.tools.audit.source_tree import SUPERVISOR_PROGRAM, SourceTree
from poolwarden.tools.common.errors import InputError

_MAX_LINE_LENGTH = 1000
_WEB_SERVERS = ("gunicorn", "uvicorn", "hypercorn", "granian", "daphne", "uwsgi", "waitress-serve")
_LAUNCHER_PATTERNS = {
    **{name: rf"{name} +(?:-|[\w.]+:\w|[\w./]+(?:[aw]sgi|\.ini)\b)" for name in _WEB_SERVERS},
    **{
        f"celery {name}": rf"celery +(?:-.* )?(?<!-A )(?<!--app ){name}(?!\S)"
        for name in ("worker", "beat")
    },
    "celery flower": r"celery +(?:-A|--app).* flower(?!\S)",
    "rq": r"rq ?worker(?:-pool)? ",
    "dramatiq": r"rundramatiq|dramatiq +(?:-|\w+\.\w)",
    "huey": r"run_huey|huey_consumer",
    "qcluster": r"manage\.py qcluster",
    "taskiq": r"taskiq +worker",
    "arq": r"arq +\w+\.\w",
}
_LAUNCHERS = {name: re.compile(rf"(?<![\w.-])(?:{p})") for name, p in _LAUNCHER_PATTERNS.items()}
_COMMENT = re.compile(r'\s*(?:[#;]|""")')
_NOT_A_COMMAND = re.compile(r"\b(?:echo|install|add|pkill|pgrep|grep|chown|COPY|description)\b")
COMMAND_FILE_KINDS = ("procfile", "yaml", "dockerfile", "shell", "conf", "ini", "systemd")
_SUPERVISED_PYTHON = re.compile(r"\bpython[\d.]* |\.py\b")
_WORKER_COUNT = re.compile(r"^\s*(?:workers|processes) *[=:] *(?!1\s*$)\S")
_COUNT_WORD = re.compile(r"(?i)workers|concurrency|threads|processes|pool|replicas")
_AUTOSCALER_MAXIMUM = re.compile(r"^\s*maxReplica(?:s|Count): *(\d{1,9})\b")
_SERVER_LIMIT = re.compile(r"(?i)(?<![a-z_])max[_-]connections *(?:=|to) *'?(\d{1,9})\b")
_CONNECTION_CALL = re.compile(
    rf"\b(?:(?:{DRIVER_MODULES})"
    r"(?:\.\w*Connection)?\.connect|(?:Async)?Connection\.connect|Tortoise\.init|register_tortoise|SQLAlchemyJobStore|PooledDB"
    r"|Pooled\w+Database|MySQLConnectionPool|Postgres(?:Saver|Store)\.from_conn_string)\("
)
_CONNECT_IMPORT = re.compile(rf"from (?:{DRIVER_MODULES}) import [\w, ]{{0,200}}\bconnect\b")
_SCRIPT_PATH = re.compile(r"(?:^|/)(?:scripts?|bin|tools|commands)/|wait|entrypoint")
_SERVER_DRIVER = re.compile(r"(?i)psycopg|asyncpg|pg8000|mysqlclient|pymysql|aiomysql|asyncmy")


def find_launchers(command: str) -> set[str]:
    """The names of the servers and task queues that a command line starts."""
    text = re.sub(r"[\s\"',\[\]]+", " ", command[:_MAX_LINE_LENGTH]) + " "
    return {name for name, pattern in _LAUNCHERS.items() if pattern.search(text)}


class OmissionFinder:
    def __init__(
        self, tree: SourceTree, deployments: Sequence[Deployment], skipped_paths: Collection[Path]
    ) -> None:
        """`skipped_paths` are the files of the deployments that are for development."""
        self._tree = tree
        self._skipped_paths = skipped_paths
        self._deployments = deployments
        self._clients = [client for d in deployments for client in d.iter_clients()]
        self._texts: dict[Path, str] = {}
        self._command_paths = tree.list_files(*COMMAND_FILE_KINDS)

    def iter_unknowns(self, modules: Collection[Path]) -> Iterator[Unknown]:
        """`modules` are the Python files that the services import."""
        programs = list(self._check_supervisor_files())
        yield from programs
        if not self._clients:
            return
        if all(client.pool.target.kind == "embedded" for client in self._clients):
            yield from self._check_server_drivers()
            return
        reported_locations = {unknown.location for unknown in programs}
        yield from (u for u in self._check_commands() if u.location not in reported_locations)
        yield from self._check_worker_counts()
        yield from self._check_edited_files()
        yield from self._check_autoscalers()
        yield from self._check_server_limits()
        yield from self._check_connection_calls(modules)

    def _read_text(self, path: Path) -> str:
        """Empty for an unreadable file, which the reader of its format reports."""
        if path not in self._texts:
            self._texts[path] = ""
            with suppress(InputError):
                self._texts[path] = read_file(path)
        return self._texts[path]

    def _iter_lines(self, paths: Iterable[Path], *words: str) -> Iterator[tuple[Location, str]]:
        """The lines that contain any of `words`, except comments."""
        for path in paths:
            text = self._read_text(path)
            if not any(word in text for word in words):
                continue
            for number, line in enumerate(text.split("\n"), 1):
                if any(word in line for word in words) and not _COMMENT.match(line):
                    yield Location(str(path), number), line[:_MAX_LINE_LENGTH]

    def _is_development_file(self, path: Path) -> bool:
        return path in self._skipped_paths or self._tree.is_development_file(path)

    def _select_production_files(self, paths: Iterable[Path]) -> list[Path]:
        return [path for path in paths if not self._is_development_file(path)]

    def _check_commands(self) -> Iterator[Unknown]:
        commands = [command for d in self._deployments for command in d.commands]
        accounted = {name for _, text in commands for name in find_launchers(text)}
        followed_paths = {location.path for location, _ in commands}
        has_web_server = not accounted.isdisjoint(_WEB_SERVERS)
        words = [name.split()[0] for name in _LAUNCHERS]
        paths = sorted(self._command_paths, key=self._is_development_file)
        for location, line in self._iter_lines(paths, *words):
            # Development often replaces the web server, but uses production's task queues.
            is_alternative = (
                (has_web_server and (location.path in followed_paths or "CMD" in line))
                or "--reload" in line
                or self._is_development_file(Path(location.path))
            )
            for name in sorted(find_launchers(line) - accounted):
                if not _NOT_A_COMMAND.search(line) and not (
                    is_alternative and (name in _WEB_SERVERS or name == "celery flower")
                ):
                    accounted.add(name)
                    yield Unknown(f"this may start {name}, which no service counts", location)

    def _check_supervisor_files(self) -> Iterator[Unknown]:
        followed_paths = {location.path for d in self._deployments for location, _ in d.commands}
        paths = [
            path
            for path in self._select_production_files(self._tree.list_files("conf", "ini"))
            if str(path) not in followed_paths and SUPERVISOR_PROGRAM.search(self._read_text(path))
        ]
        for location, line in self._iter_lines(paths, "command"):
            if find_launchers(line) or _SUPERVISED_PYTHON.search(line):
                message = "this supervisord program was not counted; add its file as an argument"
                yield Unknown(message, location)

    def _check_worker_counts(self) -> Iterator[Unknown]:
        commands = [command for d in self._deployments for command in d.commands]
        defaults = {c.workers.location for c in self._clients if _is_certain_default(c.workers)}
        cited_paths = {s.location.path for client in self._clients for s in client.factors}
        for server in ("gunicorn", "uwsgi"):
            if not any(at in defaults and server in find_launchers(text) for at, text in commands):
                continue
            paths = [
                path
                for path in self._tree.list_files("python", "ini", "conf", "yaml")
                if server in path.name and str(path) not in cited_paths
            ]
            paths = self._select_production_files(paths)
            for location, line in self._iter_lines(paths, "workers", "processes"):
                if _WORKER_COUNT.match(line):
                    message = f"this sets {server}'s worker count, but the default was counted"
                    yield Unknown(message, location)
                    break

    def _check_edited_files(self) -> Iterator[Unknown]:
        names = {Path(s.location.path).name for client in self._clients for s in client.factors}
        paths = self._select_production_files(self._tree.list_files("dockerfile", "shell"))
        for location, line in self._iter_lines(paths, "sed -i"):
            if _COUNT_WORD.search(line) and (edited := sorted(n for n in names if n in line)):
                yield Unknown(f"this edits {edited[0]}, whose original count was used", location)

    def _check_autoscalers(self) -> Iterator[Unknown]:
        largest = max(client.instances.value for client in self._clients)
        paths = self._select_production_files(self._tree.list_files("yaml"))
        paths = [path for path in paths if "scaleTargetRef" in self._read_text(path)]
        for location, line in self._iter_lines(paths, "maxReplica"):
            match = _AUTOSCALER_MAXIMUM.match(line)
            if match and int(match[1]) > largest:
                message = f"this autoscaler allows {match[1]} instances, more than any service has"
                yield Unknown(message, location)

    def _check_server_limits(self) -> Iterator[Unknown]:
        limits = [server.max_connections for d in self._deployments for server in d.servers]
        if not any(map(_is_certain_default, limits)):
            return
        paths = self._select_production_files([*self._command_paths, *self._tree.list_files("sql")])
        for location, line in self._iter_lines(paths, "max_connections", "max-connections"):
            match = _SERVER_LIMIT.search(line)
            if match and all(int(match[1]) != limit.value for limit in limits):
                message = f"this sets max_connections to {match[1]}, but the default was counted"
                yield Unknown(message, location, affects_peak=False)
                return

    def _check_connection_calls(self, modules: Collection[Path]) -> Iterator[Unknown]:
        pools = (client.pool for client in self._clients)
        if not any(pool.max_size.is_resolved or "Django" in pool.library for pool in pools):
            return  # the rows already say that the driver is used without a known pool
        paths = [p for p in sorted(modules) if not _SCRIPT_PATH.search("/".join(p.parts[-2:]))]
        words = (".connect(", "ortoise", "JobStore", "Pool", "from_conn_string")
        calls: dict[str, list[Location]] = defaultdict(list)
        paths = self._select_production_files(paths)
        for location, line in self._iter_lines(paths, *words):
            if match := _CONNECTION_CALL.search(line):
                calls[match[0]].append(location)
        importers = [path for path in paths if _CONNECT_IMPORT.search(self._read_text(path))]
        for location, line in self._iter_lines(importers, "connect("):
            if re.search(r"(?<![\w.])(?<!def )connect\(", line):
                calls["connect("].append(location)
        for name, (first, *others) in calls.items():
            suffix = f", here and on {len(others)} more line(s)" if others else ""
            yield Unknown(f"{name}) opens connections that were not counted{suffix}", first)

    def _check_server_drivers(self) -> Iterator[Unknown]:
        paths = self._select_production_files(
            self._tree.list_files("requirements", "toml", "dockerfile")
        )
        for location, line in self._iter_lines(paths, "pg", "sql", "SQL", "asyncmy"):
            if match := _SERVER_DRIVER.search(line):
                message = f"only SQLite was counted, but the project depends on {match[0]}"
                yield Unknown(message, location)
                return


def _is_certain_default(setting: Setting) -> bool:
    return setting.remark == DEFAULT_REMARK and not setting.uncertainty
