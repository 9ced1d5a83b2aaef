"""poolwarden's own options, in TOML or as a `Config`."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from poolwarden.config import Config
from poolwarden.tools.audit.entries import MAX_POOLS
from poolwarden.tools.audit.file_access import read_file
from poolwarden.tools.audit.settings import UNLIMITED, Location, PoolSettings, Setting
from poolwarden.tools.audit.targets import parse_target
from poolwarden.tools.common.errors import InputError
from poolwarden.tools.common.toml import Table, list_option_names, parse_pool_config, parse_toml

DURATION_OPTIONS = (
    "timeout",
    "idle_timeout",
    "max_lifetime",
    "keepalive",
    "leak_threshold",
    "statement_timeout",
    "idle_in_transaction_timeout",
)
_MAX_COUNT = 999_999_999


def read_toml_pools(path: Path) -> list[PoolSettings]:
    text = read_file(path)
    lines = _index_lines(text)
    pools: list[PoolSettings] = []
    for prefix, table in _iter_pool_tables(parse_toml(text, path)):
        if len(pools) == MAX_POOLS:
            raise InputError(f"{path}: over {MAX_POOLS:,} pools")

        def get_location(key: str, prefix: str = prefix) -> Location:
            line = lines.get(f"{prefix}.{key}".lstrip(".")) or lines.get(prefix, 0)
            return Location(str(path), line)

        try:
            pools.append(_read_pool(table, get_location))
        except (ValueError, TypeError, OverflowError) as error:
            raise InputError(f"{path}{f' [{prefix}]' if prefix else ''}: {error}") from None
    if not pools:
        raise InputError(f"{path} has no pool options, at the top or under [poolwarden] or [pool]")
    return pools


def _index_lines(text: str) -> dict[str, int]:
    """The line of each table and key by dotted name. tomllib does not report positions."""
    lines, table = {}, ""
    for number, line in enumerate(text.split("\n"), 1):
        if match := re.match(r"\s*+(?:\[([^\]]++)\]|([^=#]++)=)", line):
            name = re.sub(r"[\s\"']", "", match[1] or match[2])
            table = name if match[1] else table
            lines[name if match[1] or not table else f"{table}.{name}"] = number
    return lines


def _iter_pool_tables(document: Table) -> Iterator[tuple[str, Table]]:
    """Each pool's table of options, with its dotted name."""
    tool = document.get("tool")
    candidates = {name: document.get(name) for name in ("poolwarden", "pool", "pools")}
    candidates["tool.poolwarden"] = tool.get("poolwarden") if isinstance(tool, dict) else None
    tables = {name: table for name, table in candidates.items() if isinstance(table, dict)}
    if not tables and document.keys() & {*list_option_names(Config)} - {"name", "password"}:
        yield "", document
    for name, table in tables.items():
        if table and "lanes" not in table and all(isinstance(v, dict) for v in table.values()):
            yield from ((f"{name}.{key}", pool) for key, pool in table.items())
        elif table:
            yield name, table


def _read_pool(table: Table, get_location: Callable[[str], Location]) -> PoolSettings:
    for name in ("max_size", "min_size", "budget"):
        if isinstance(count := table.get(name), int) and count > _MAX_COUNT:
            raise ValueError(f"{name} must be at most {_MAX_COUNT:,}")
    config = parse_pool_config(table)

    def get_setting(name: str) -> Setting:
        value = getattr(config, name)
        create_setting = Setting if name in table else Setting.create_default
        return create_setting(name, UNLIMITED if value is None else value, get_location(name))

    durations: dict[str, Any] = {name: get_setting(name) for name in DURATION_OPTIONS}
    return PoolSettings(
        "poolwarden",
        get_setting("max_size"),
        get_setting("min_size"),
        **durations,
        lane_timeouts=tuple(
            Setting(f"lanes.{name}.timeout", UNLIMITED, get_location(f"lanes.{name}.timeout"))
            for name, lane in config.lanes.items()
            if lane.timeout is None
        ),
        target=parse_target(str(table.get("url", ""))),
        budget=get_setting("budget") if config.budget else None,
        name=config.name,
    )
