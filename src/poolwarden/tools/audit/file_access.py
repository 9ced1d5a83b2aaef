"""Confines an audit's reads, so that a repository cannot name a file elsewhere on the machine.

The report quotes names, hosts and invalid values, and CI systems publish it.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

from poolwarden.tools.common import text
from poolwarden.tools.common.errors import InputError


class _Scope(NamedTuple):
    prefixes: tuple[str, ...]
    """The real path of each readable directory, with a trailing separator."""
    trusted_files: set[str]
    """The real paths of the named files that are in no repository, and of their includes."""


_scope: ContextVar[_Scope | None] = ContextVar("audit_scope", default=None)


@contextmanager
def confine_reads(paths: Sequence[Path]) -> Iterator[None]:
    """Allow the Git repository of each of `paths`, or else the directory that is or holds it."""
    prefixes, trusted_files = [], set()
    for path in paths:
        is_directory = os.path.isdir(path)
        directory = Path(os.path.realpath(path if is_directory else path.parent))
        candidates = (directory, *directory.parents)
        repository = next((d for d in candidates if os.path.exists(d / ".git")), None)
        prefixes.append(os.path.join(repository or directory, ""))
        if not (is_directory or repository):
            trusted_files.add(os.path.realpath(path))
    token = _scope.set(_Scope(tuple(prefixes), trusted_files))
    try:
        yield
    finally:
        _scope.reset(token)


def allow_include(source: Path, included: Path) -> None:
    """A server's installed configuration, such as /etc/my.cnf, may include any file."""
    if (scope := _scope.get()) and os.path.realpath(source) in scope.trusted_files:
        scope.trusted_files.add(os.path.realpath(included))


def check_access(path: Path) -> None:
    if (scope := _scope.get()) is None:
        return
    try:
        real_path = os.path.realpath(path)
    except ValueError:
        raise InputError(f"{path} is not a valid file name") from None
    if real_path in scope.trusted_files:
        return
    # Git's own files can hold a CI system's token.
    name = f"{real_path}{os.sep}"
    if not any(
        name.startswith(prefix) and ".git" not in name[len(prefix) :].split(os.sep)
        for prefix in scope.prefixes
    ):
        raise InputError(f"{path} is outside the audited paths; add its directory as an argument")


def can_access(path: Path) -> bool:
    with suppress(InputError):
        check_access(path)
        return True
    return False


def read_file(path: Path) -> str:
    check_access(path)
    return text.read_file(path)
