"""Pins the names that programs, dashboards and scripts depend on. A release only adds to them."""

import dataclasses
import importlib
import inspect
import json
from importlib.metadata import entry_points
from pathlib import Path

import click
import pytest

from poolwarden import snapshot
from poolwarden.cli.main import COMMANDS, main
from poolwarden.config import Config
from poolwarden.telemetry.series import METRICS

RELEASED = json.loads(Path(__file__).with_name("public_names.json").read_text())
MODULES = [
    *("", ".sqlalchemy", ".psycopg_pool", ".asyncpg", ".fastapi", ".django", ".watch"),
    *(".telemetry.prometheus", ".telemetry.opentelemetry", ".telemetry.statsd"),
]


def list_parameters(function):
    try:
        parameters = inspect.signature(function, annotation_format=3).parameters.values()
    except ValueError:  # a built-in exception class
        return []
    return [
        parameter.name if parameter.kind is parameter.KEYWORD_ONLY else f"{index}:{parameter.name}"
        for index, parameter in enumerate(parameters)
    ]


def list_exports():
    for suffix in MODULES:
        module = importlib.import_module(f"poolwarden{suffix}")
        for name in getattr(module, "__all__", ["export"]):
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            functions = {path: value}
            if inspect.isclass(value):
                functions |= {
                    f"{path}.{member}": function
                    for member, function in inspect.getmembers(value)
                    if not member.startswith("_")
                    and getattr(getattr(function, "fget", function), "__module__", "").startswith(
                        "poolwarden"
                    )
                }
            for qualified_name, function in functions.items():
                yield qualified_name
                if callable(function):
                    yield from (f"{qualified_name}({each})" for each in list_parameters(function))


def list_options():
    return [
        f"{field.name}={field.default!r}"
        for field in dataclasses.fields(Config)
        if field.name != "lanes"
    ]


def list_flags():
    for name in COMMANDS:
        for parameter in main.get_command(click.Context(main), name).params:
            if isinstance(parameter, click.Option):
                yield from (f"{name} {flag}" for flag in parameter.opts + parameter.secondary_opts)


def list_json_keys():
    for name, value in vars(snapshot).items():
        if dataclasses.is_dataclass(value):
            yield from (f"{name}.{field.name}" for field in dataclasses.fields(value))
    yield from (f"cause {cause}" for cause in snapshot.Cause.__value__.__args__)


def list_metrics():
    return list(METRICS)


def list_entry_points():
    for entry_point in entry_points(name="poolwarden"):
        entry_point.load()
        yield f"{entry_point.group} {entry_point.value}"


LISTERS = [list_exports, list_options, list_flags, list_json_keys, list_metrics, list_entry_points]


@pytest.mark.parametrize("lister", LISTERS)
def test_every_released_name_still_exists(lister):
    expected = RELEASED[lister.__name__.removeprefix("list_")]
    assert expected
    assert set(expected) - set(lister()) == set()
