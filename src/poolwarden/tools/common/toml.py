"""Parses TOML and pool options. An invalid value raises a ValueError that starts with its key."""

import dataclasses
import re
import tomllib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from poolwarden.config import Config, Lane
from poolwarden.text import parse_duration
from poolwarden.tools.common.errors import InputError
from poolwarden.tools.common.text import find_paste_artifact

type Table = dict[str, Any]

_SWITCHES = ("shed", "multiplex", "pipeline", "pooler")
_DURATIONS = ("timeout", "max_lifetime", "keepalive", "leak_threshold", "max_hold")
_NOT_OPTIONS = ("url", "password")
_MAX_KEY_PARTS = 100  # `tomllib` takes quadratic time and memory for a dotted key
_KEY_PART = r"""(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+"""
_LONG_KEY = re.compile(rf"(?m)(?:^|[{{,])[ \t\[]*+(?:{_KEY_PART}){{{_MAX_KEY_PARTS}}}")


def parse_toml(text: str, path: Path) -> Table:
    if _LONG_KEY.search(text):
        raise InputError(f"{path}: a key has over {_MAX_KEY_PARTS} parts")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line = "".join(text.split("\n")[getattr(error, "lineno", 0) - 1 :][:1])
        artifact = find_paste_artifact(line)
        problem = str(error)[:200] + (f": {artifact}" if artifact else "")
        raise InputError(f"{path}: not valid TOML: {problem}") from None


@contextmanager
def prefix_error_key(key: str) -> Iterator[None]:
    """Prefix `key` to the key that starts an error's message."""
    try:
        yield
    except (ValueError, OverflowError) as error:
        raise ValueError(f"{key}.{error}") from None


def parse_table(key: str, value: object) -> Table:
    if not isinstance(value, dict):
        raise ValueError(f"{key} must be a table, not {type(value).__name__}")
    return value


def parse_duration_value(key: str, text: str) -> float:
    try:
        return parse_duration(text)
    except ValueError as error:
        raise ValueError(f"{key}: {error}") from None


def format_key_hint(key: str, known: Collection[str]) -> str:
    matches = get_close_matches(key[:40].lower(), known, 1)
    return f"is it {matches[0]}?" if matches else f"the keys are {', '.join(known)}"


def list_option_names(kind: type[Config | Lane]) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if field.init]


def parse_pool_config(table: Table) -> Config:
    try:
        return Config(**_parse_options(table, Config))
    except ValueError as error:
        # Config's messages name Python types, which TOML spells differently.
        message = str(error).replace("a timedelta or None", 'text such as "3s" or false')
        raise ValueError(re.sub(r"None(?= turns)|NoneType", "false", message)) from None


def _parse_options(table: Table, kind: type[Config | Lane]) -> Table:
    names = list_option_names(kind)
    options: Table = {}
    for name, value in table.items():
        if name in _NOT_OPTIONS:
            continue
        if name not in names:
            raise ValueError(f"{name[:40]} is not an option; {format_key_hint(name, names)}")
        if name == "lanes":
            value = {key: _parse_lane(key, lane) for key, lane in parse_table(name, value).items()}
        elif name in _SWITCHES:
            value = False if value == "off" else value
        elif value is False or value == "off":  # TOML has no null
            value = None
        elif name.endswith(_DURATIONS) and isinstance(value, str):
            value = parse_duration_value(name, value)
        options[name] = value
    return options


def _parse_lane(name: str, value: object) -> Lane:
    key = f"lanes.{name[:40]}"
    table = parse_table(key, value)
    with prefix_error_key(key):
        return Lane(**_parse_options(table, Lane))
