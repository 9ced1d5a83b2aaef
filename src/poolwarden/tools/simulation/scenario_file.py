"""Reads a scenario from a TOML file."""

import dataclasses
from pathlib import Path
from typing import Any

from poolwarden.drivers.postgresql.grammar import GRAMMAR
from poolwarden.sql.effects import WRITES
from poolwarden.tools.common.errors import InputError
from poolwarden.tools.common.text import MEGABYTE, read_file
from poolwarden.tools.common.toml import (
    format_key_hint,
    parse_duration_value,
    parse_pool_config,
    parse_table,
    parse_toml,
    prefix_error_key,
)
from poolwarden.tools.simulation.scenario import Database, Scenario, Traffic

_DURATIONS = frozenset(
    {"duration", "stagger", "hold", "outside", "hold_after", "start", "busy", "quiet"}
    | {"connect_time", "round_trip", "idle_drop"}
)


def read_scenario(path: Path) -> Scenario:
    document = parse_toml(read_file(path, MEGABYTE), path)
    try:
        return _build_scenario({"name": path.stem, **document})
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def _build_scenario(document: dict[str, Any]) -> Scenario:
    values = _parse_fields(document, Scenario)
    pool, database = (parse_table(key, values.get(key, {})) for key in ("pool", "database"))
    with prefix_error_key("pool"):
        values["pool"] = parse_pool_config(pool)
    with prefix_error_key("database"):
        values["database"] = Database(**_parse_fields(database, Database))
    tables = values["traffic"] if isinstance(values["traffic"], list) else [values["traffic"]]
    traffic = []
    for number, table in enumerate(tables, 1):
        key_path = f"traffic[{number}]"
        named_table = {"name": f"traffic {number}", **parse_table(key_path, table)}
        if isinstance(statement := named_table.get("statement"), str):
            named_table.setdefault("writes_first", bool(GRAMMAR.classify(statement) & WRITES))
        with prefix_error_key(key_path):
            traffic.append(Traffic(**_parse_fields(named_table, Traffic)))
    values["traffic"] = tuple(traffic)
    return Scenario(**values)


def _parse_fields(table: dict[str, Any], dataclass_type: Any) -> dict[str, Any]:
    # `protected` comes only from --protections, so that any file can be run both ways.
    fields = {
        field.name: field
        for field in dataclasses.fields(dataclass_type)
        if field.name != "protected"
    }
    values = dict(table)
    for key, value in table.items():
        if key not in fields:
            raise ValueError(f"{key[:40]} is not a key here; {format_key_hint(key, fields)}")
        if key in _DURATIONS and isinstance(value, str):
            values[key] = parse_duration_value(key, value)
    for key, field in fields.items():
        if key not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise ValueError(f"{key} is missing")
    return values
