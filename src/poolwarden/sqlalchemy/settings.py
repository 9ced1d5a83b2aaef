"""Translates the arguments of `create_engine` into pool options."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from poolwarden.adapter_api import operations
from poolwarden.config import Config
from poolwarden.sqlalchemy.internals import get_connect_arguments
from poolwarden.text import make_printable

UNLIMITED: Final = 100_000  # more than any server accepts
_MIN_TIMEOUT: Final = 0.001  # seconds, for `pool_timeout=0`
_IN_MEMORY: Final = re.compile(r"^(?:file:)?(?::memory:|$)|[?&]mode=memory\b")


@dataclass(frozen=True)
class ConnectTarget:
    """What `create_engine` connects to. A pool class can read it only from the creator."""

    has_custom_creator: bool = True
    arguments: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def from_creator(cls, creator: object) -> ConnectTarget:
        arguments = get_connect_arguments(creator)
        return cls() if arguments is None else cls(False, *arguments)

    def get_sqlite_path(self, dialect: object) -> str | None:
        is_sqlite = getattr(dialect, "name", None) == "sqlite"
        return str(self.arguments[0]) if is_sqlite and self.arguments else None

    def is_in_memory(self, dialect: object) -> bool:
        path = self.get_sqlite_path(dialect)
        return path is not None and bool(_IN_MEMORY.search(path))

    def get_pool_name(self, dialect: object) -> str:
        if path := self.get_sqlite_path(dialect):
            return make_printable(os.path.splitext(os.path.basename(path.partition("?")[0]))[0])
        names = (self.keywords.get(key) for key in ("dbname", "database", "db"))
        return make_printable(str(next(filter(None, names), "default")))


def is_mock(value: object) -> bool:
    """A test's mock has no socket to check, and would record the pool's own statements."""
    module = sys.modules.get("unittest.mock")
    return module is not None and isinstance(value, module.NonCallableMock)


def build_pool_options(
    target: ConnectTarget,
    pool_size: int,
    max_overflow: int,
    timeout: float | None,
    recycle: float,
    overrides: Mapping[str, Any],
) -> dict[str, Any]:
    """`overrides`, from `poolwarden={...}`, take precedence over SQLAlchemy's arguments."""
    if "password" in overrides:
        raise ValueError("password has no effect under SQLAlchemy; use its do_connect event")
    options = {
        **operations.DEFAULTS,
        # As in QueuePool, connections are opened on demand and then kept.
        "min_size": 0,
        "idle_timeout": None,
        "max_size": UNLIMITED if pool_size <= 0 or max_overflow < 0 else pool_size + max_overflow,
        "timeout": _MIN_TIMEOUT if timeout == 0 else timeout,
    }
    if recycle > 0:
        options["max_lifetime"] = min(recycle, 86400)
    if (driver_timeout := float(target.keywords.get("connect_timeout") or 0)) > 0:
        options["connect_timeout"] = max(driver_timeout, Config.connect_timeout or 0)
    return {**options, **overrides}
