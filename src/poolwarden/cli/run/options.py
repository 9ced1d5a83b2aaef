"""Reads pool options from a TOML file and from `POOLWARDEN_*` variables."""

import json
import sys
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Final

from poolwarden.config import Config
from poolwarden.tools.common.errors import InputError
from poolwarden.tools.common.text import MEGABYTE, read_file
from poolwarden.tools.common.toml import (
    Table,
    list_option_names,
    parse_pool_config,
    parse_table,
    parse_toml,
)

_PREFIX: Final = "POOLWARDEN_"
_TABLE_PATHS: Final = (("poolwarden",), ("tool", "poolwarden"), ("pool",))
_PROGRAM_SETTINGS: Final = ("url", "password")


def read_options(
    path: Path | None, environment: Mapping[str, str]
) -> tuple[dict[str, Any], list[str]]:
    """Return the validated options, and a notice for each setting that has no effect."""
    table = _read_table(path) if path else {}
    notices = [f"{path}: {key} is ignored" for key in _PROGRAM_SETTINGS if key in table]
    table = {key: value for key, value in table.items() if key not in _PROGRAM_SETTINGS}
    _parse_options(table, str(path))
    names = [name for name in list_option_names(Config) if name not in _PROGRAM_SETTINGS]
    variables = {f"{_PREFIX}{name.upper()}": name for name in names}
    for variable, text in sorted(environment.items()):
        if variable in variables and text.strip():
            name = variables[variable]
            table[name] = text if name == "name" else _parse_text(text)
            _parse_options({name: table[name]}, variable)
        elif variable.startswith(_PREFIX) and variable not in variables:
            # Not an error: Kubernetes defines POOLWARDEN_PORT for a service of that name.
            suffix = variable.removeprefix(_PREFIX).lower()
            for match in get_close_matches(suffix[:40], names, 1, cutoff=0.8):
                notices.append(f"{variable} is ignored; is it {_PREFIX}{match.upper()}?")
    return _parse_options(table, "the pool options"), notices


def _read_table(path: Path) -> Table:
    document = parse_toml(read_file(path, MEGABYTE), path)
    tables = {}
    try:
        for keys in _TABLE_PATHS:
            parent = document.get(keys[0]) if len(keys) > 1 else document
            if isinstance(parent, dict) and keys[-1] in parent:
                tables[".".join(keys)] = parse_table(".".join(keys), parent[keys[-1]])
        stray_keys = [key for key in document if key in list_option_names(Config)]
        if "pools" in document:
            raise ValueError("the options apply to every pool, so [pools.NAME] is not supported")
        if len(tables) > 1 or (tables and stray_keys):
            locations = ", ".join([*(f"[{name}]" for name in tables), *stray_keys])
            raise ValueError(f"put the options in one table, not in {locations}")
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None
    return next(iter(tables.values()), document)


def _parse_text(text: str) -> object:
    word = text.strip().lower()
    try:
        return False if word in ("none", "off") else json.loads(word)
    except ValueError, RecursionError:
        return word


def _parse_options(table: Table, source: str) -> dict[str, Any]:
    """Validate `table`, with sizes that the program sets left unconstrained."""
    try:
        config = parse_pool_config({"min_size": 0, "max_size": sys.maxsize, **table})
    except (ValueError, OverflowError) as error:
        raise InputError(f"{source}: {error}") from None
    return {
        name: dict(config.lanes) if name == "lanes" else getattr(config, name) for name in table
    }
