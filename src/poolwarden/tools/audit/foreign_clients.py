"""Finds the database drivers that a project in another language depends on."""

import re
from pathlib import Path

from poolwarden.tools.audit.deployments.workload import Build
from poolwarden.tools.audit.source_tree import SourceTree

_DRIVERS = {
    "package.json": r'"dependencies"\s*:\s*\{[^{}]*?"(pg|pg-promise|postgres|mysql2?|mariadb'
    r'|@prisma/client)"',
    "go.mod": r"/(jackc/pgx|lib/pq|go-sql-driver/mysql)\b",
    "Cargo.toml": r"^(?:\[dependencies\.)?(sqlx|diesel|tokio-postgres|mysql_async)\b",
    "Gemfile": r"^[ \t]*gem [\"'](pg|mysql2|trilogy)[\"']",
    "composer.json": r'"(ext-pdo_(?:pgsql|mysql)|laravel/framework|doctrine/dbal)"',
}
"""For each file of dependencies, a pattern whose group is the driver."""


def find_foreign_driver(build: Build, tree: SourceTree) -> tuple[Path, str] | None:
    """A file beside the Dockerfile, or else in the build context, and the driver that it names."""
    for directory in dict.fromkeys((build.dockerfile.parent, build.context)):
        paths = [directory / name for name in _DRIVERS if (directory / name).is_file()]
        for path in paths:
            if match := re.search(_DRIVERS[path.name], tree.read_text(path), re.MULTILINE):
                return path, match[1]
        if paths:
            break
    return None
