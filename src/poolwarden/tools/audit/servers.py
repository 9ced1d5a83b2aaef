"""The database servers and PgBouncers that containers and configuration files describe."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.deployments.images import is_database_name, is_infrastructure_name
from poolwarden.tools.audit.deployments.workload import Workload, get_image_name
from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers import mysql, pgbouncer, postgresql
from poolwarden.tools.audit.parsers.dockerfile import Image
from poolwarden.tools.audit.parsers.ini import Section, read_source
from poolwarden.tools.audit.settings import PgBouncerSettings, ServerSettings
from poolwarden.tools.audit.source_tree import SourceTree, split_words
from poolwarden.tools.audit.targets import get_server_kind, parse_target
from poolwarden.tools.common.text import MEGABYTE

_IMAGE_KINDS = {
    "pgbouncer": re.compile(r"(?:.*-)?pgbouncer"),
    "postgresql": re.compile(
        r"(?:.*-)?(?:postgres(?:ql)?|postgis|pgvector|pgvecto-rs|pgautoupgrade|timescaledb(?:-ha)?|paradedb)(?:-\d.*|-alpine)?"
    ),
    "mysql": re.compile(r"(?:mysql|mariadb|percona)(?:-server|-\d.*)?"),
}
_OPTION = re.compile(r"(?:^|\s)(?:-c\s*|--)['\"]?([\w-]+)(?:=|\s+(?=\d))['\"]?([^\s'\"]+)")
_INIT_SETTING = re.compile(
    r"(?i)ALTER\s+SYSTEM\s+SET\s+(max_connections)\s*(?:=|TO)\s*'?([${}\w:-]+)"
)
_FLAG_VARIABLES = (
    "POSTGRES_INITDB_ARGS",
    "POSTGRESQL_EXTRA_FLAGS",
    "MYSQL_EXTRA_FLAGS",
    "MARIADB_EXTRA_FLAGS",
)
_SERVER_COMMAND = re.compile(
    r"^$|^-|(?:^|/|exec |-c )postgres(?:$|\s)|mysqld\b|mariadbd|entrypoint|run\.sh"
)
_CONTAINER_INCLUDE = re.compile(r"^!includedir[ \t]+/etc/.*", re.MULTILINE)
_MAX_MOUNTED_FILES = 100


class ServerReader:
    def __init__(self, tree: SourceTree) -> None:
        self._tree = tree
        self._diagnostics = tree.diagnostics
        self._used_paths: set[Path] = set()

    def read_container(
        self, workload: Workload, image: Image | None
    ) -> ServerSettings | PgBouncerSettings | None:
        """None if the workload is neither a database server nor PgBouncer."""
        name = get_image_name(image.base_image) if image else workload.image_name
        kinds = (kind for kind, pattern in _IMAGE_KINDS.items() if pattern.fullmatch(name))
        # An application may be named after its stack, as `fastapi-postgres` is.
        is_client = not is_infrastructure_name(name) and not is_database_name(workload.name)
        kind = None if is_client else next(kinds, None)
        files = {**(image.files if image else {}), **workload.mounts}
        words = [
            *(workload.entrypoint or ()),
            *(workload.command or (image.command if image else ())),
        ]
        command_text = " ".join(word.text for word in words)
        if kind is None and any(path.endswith("pgbouncer.ini") for path in files):
            kind = "pgbouncer"
        elif kind is None and not (image and image.installs_python):
            kind = _find_derived_kind(workload, name, command_text)
        # A job may use a server's image only for its client programs.
        if kind is None or (kind != "pgbouncer" and not _SERVER_COMMAND.search(command_text)):
            return None
        environment = workload.environment.add_defaults(image.variables if image else ())
        if kind == "pgbouncer":
            settings = self._read_pgbouncer(workload, files, environment)
            return replace(settings, hostnames=workload.hostnames, instances=workload.instances)

        entries: dict[str, Entry] = {}
        is_mysql = kind == "mysql"
        sources = list(self._iter_sources(files, ".cnf" if is_mysql else ".conf"))
        if is_mysql:  # those directories are the container's, and their files are in `sources`
            sources = [replace(s, text=_CONTAINER_INCLUDE.sub("", s.text)) for s in sources]
        else:  # the image's other programs have INI files with that suffix
            sources = [s for s in sources if not re.search(r"^\[.*\]\s*$", s.text, re.MULTILINE)]
        for source in sources:
            read_entries = (
                mysql.read_mysql_entries if is_mysql else postgresql.read_postgresql_entries
            )
            entries |= read_entries(source, self._diagnostics)
        for script in () if is_mysql else self._iter_sources(files, ".sql", ".sh"):
            for match in _INIT_SETTING.finditer(script.text):
                line = script.location.line + script.text.count("\n", 0, match.start())
                entry = Entry("max_connections", match[2], script.location._replace(line=line))
                entries["max_connections"] = environment.interpolate_entry(entry)
        for variable in environment.list_variables():
            # Bitnami's and Red Hat's images read these variables. The official images do not.
            is_mapped = (
                re.search(r"bitnami|sclorg|rhel|centos", workload.image) or not workload.surge
            )
            if is_mapped and re.fullmatch(
                r"(?:POSTGRES(?:QL)?|MYSQL|MARIADB)_MAX_CONNECTIONS", variable.name
            ):
                entries["max_connections"] = variable
        if re.search(r"\bmariadb:10\.[0-4]\b", image.base_image if image else workload.image):
            packaged = Entry("max_connections in the image's my.cnf", "100", workload.location)
            entries.setdefault("max_connections", packaged)
        is_tuned = name.startswith("timescaledb") and not environment.get_variable("NO_TS_TUNE")
        if is_tuned and (maximum := environment.get_variable("TS_TUNE_MAX_CONNS")):
            entries.setdefault("max_connections", maximum)
        flags = filter(None, map(environment.get_variable, _FLAG_VARIABLES))
        entries |= {entry.name: entry for entry in _iter_options([*flags, *words])}
        build = mysql.build_mysql if is_mysql else postgresql.build_postgresql
        server = build(entries, workload.location, has_file=bool(sources))
        reason = "the image lowers it on a host with up to 6 GB of memory" if is_tuned else ""
        if "config_file" in entries:
            reason = "" if sources else "the config_file was not found"
        if reason and "max_connections" not in entries:
            limit = replace(server.max_connections, uncertainty=reason)
            server = replace(server, max_connections=limit)
        return replace(server, hostnames=workload.hostnames)

    def read_server_files(self) -> list[ServerSettings]:
        """For each kind of server, the files that no container mounts."""
        servers = []
        for kind, pattern, read_files in (
            ("conf", r"(?im)^[ \t]*max_connections\b", postgresql.read_postgresql_files),
            ("mysql", rf"(?im)^[ \t]*\[(?:{mysql.SERVER_GROUP})\]", mysql.read_mysql_files),
        ):
            groups: dict[Path | None, list[Path]] = {}
            for path in sorted(self._tree.list_files(kind), key=lambda path: len(path.parts)):
                if path in self._tree.explicit_files:
                    groups.setdefault(None, []).append(path)
                elif self._is_unused(path) and (
                    path.name.startswith("postgresql.")
                    or (path.exists() and re.search(pattern, self._tree.read_text(path)))
                ):
                    # A fragment in conf.d belongs to the file in the directory above.
                    is_fragment = path.parent.name.endswith(".d") and path.parent.parent in groups
                    if not is_fragment:
                        groups.setdefault(path.parent, []).append(path)
            candidates = []
            for paths in [groups[None]] if None in groups else groups.values():
                with self._tree.isolate_errors(*paths):
                    candidates.append(read_files(paths, self._diagnostics))
            if candidates:
                servers.append(min(candidates, key=lambda server: server.max_connections.value))
            if len(candidates) > 1:
                message = "several files give a server's limit, and this one, the lowest, was used"
                self._diagnostics.add_unknown(message, servers[-1].max_connections.location)
        return servers

    def read_pgbouncer_files(self, environment: Environment) -> list[PgBouncerSettings]:
        pgbouncers = []
        for path in self._tree.list_files("ini"):
            if path in self._tree.explicit_files or (
                self._is_unused(path)
                and (
                    path.stem == "pgbouncer" or "[pgbouncer]" in self._tree.read_text(path).lower()
                )
            ):
                with self._tree.isolate_errors(path):
                    pgbouncers.append(
                        pgbouncer.read_pgbouncer(read_source(path), environment, self._diagnostics)
                    )
        return pgbouncers

    def _is_unused(self, path: Path) -> bool:
        return path not in self._used_paths and not self._tree.is_development_file(path)

    def _iter_sources(self, files: Mapping[str, Path | Entry], *suffixes: str) -> Iterator[Entry]:
        for destination, source in files.items():
            if isinstance(source, Path) and source.is_dir():
                paths = sorted(path for suffix in suffixes for path in source.glob(f"*{suffix}"))
            elif not destination.endswith(suffixes):
                continue
            elif isinstance(source, Entry):
                yield source
                continue
            else:
                paths = [source]
            for path in paths[:_MAX_MOUNTED_FILES]:
                is_data_dump = (
                    path.suffix == ".sql" and path.is_file() and path.stat().st_size > MEGABYTE
                )
                if not is_data_dump and not re.search(r"hba|ident", path.name):
                    self._used_paths.add(path)
                    with self._tree.isolate_errors(path):
                        yield read_source(path)

    def _read_pgbouncer(
        self, workload: Workload, files: Mapping[str, Path | Entry], environment: Environment
    ) -> PgBouncerSettings:
        for source in self._iter_sources(files, ".ini"):
            if "[pgbouncer]" in source.text.lower():
                return pgbouncer.read_pgbouncer(source, environment, self._diagnostics)
        # The common images generate pgbouncer.ini from variables named like its settings.
        variables = {
            v.name.lower().removeprefix("pgbouncer_"): v for v in environment.list_variables()
        }
        main = [
            replace(entry, name=name)
            for name, entry in variables.items()
            if name in pgbouncer.DEFAULTS
        ]
        default_port = "5432" if "edoburu" in workload.image else "6432"
        port = variables.get("port", Entry("", default_port, workload.location))
        main.insert(0, replace(port, name="listen_port"))

        def get_text(*names: str) -> str:
            return next((variables[name].text for name in names if name in variables), "")

        target = parse_target(get_text("database_url"))
        host = get_text("db_host", "postgresql_host", "databases_host") or ",".join(
            h for h, _ in target.addresses
        )
        name = (
            get_text("db_name", "database", "postgresql_database", "databases_dbname")
            or target.database
            or "*"
        )
        database = Entry(name, f"host={host}", workload.location)
        sections = [Section("pgbouncer", main), Section("databases", [database])]
        return pgbouncer.build_pgbouncer(
            sections, workload.location, environment, self._diagnostics
        )


def _find_derived_kind(workload: Workload, image_name: str, command_text: str) -> str | None:
    """The kind of an image that is derived from a server's, by its command or its variables."""
    for kind, program, variable in (
        ("postgresql", "postgres", "POSTGRES_PASSWORD"),
        ("mysql", "mysqld", "MYSQL_ROOT_PASSWORD"),
    ):
        is_named = not {"db", "database", program}.isdisjoint(split_words(workload.name))
        has_password = workload.environment.get_variable(variable)
        is_foreign = workload.origin == "unknown" or get_server_kind(image_name) == kind
        is_configured = has_password and is_foreign and not workload.dependencies
        if command_text.partition(" ")[0] == program or (is_named and is_configured):
            return kind
    return None


def _iter_options(words: Sequence[Entry]) -> Iterator[Entry]:
    """Settings from `-c name=value`, `--name=value` and PostgreSQL's `-N count`."""
    for previous, word in zip([None, *words], words, strict=False):
        is_flag = previous and re.fullmatch(r"-[\w-]+", previous.text)
        text = f"{previous.text} {word.text}" if previous and is_flag else word.text
        for name, value in _OPTION.findall(
            re.sub(r"(?:^|\s)-N\s*(?=\d)", " --max_connections=", text)
        ):
            yield replace(word, name=mysql.normalize_option_name(name), text=value)
