"""Parses the playground's query string, which accepts the spellings of `poolwarden simulate`."""

import math
import re
from typing import Final, NamedTuple
from urllib.parse import parse_qsl

import click

from poolwarden.text import parse_duration
from poolwarden.tools.common.toml import format_key_hint
from poolwarden.tools.simulation.presets import PRESETS
from poolwarden.tools.web.controls import (
    SLIDERS,
    SPEEDS,
    Settings,
    get_default_settings,
    get_default_speed,
)

_KEYS: Final = ("preset", "protections", "speed", *SLIDERS, "writes_first")
_SIMULATE_ONLY_KEYS: Final = ("arrivals", "csv", "distribution", "duration", "json", "seed")
_KEY_ALIASES: Final = {"protected": "protections", "scenario": "preset"}
_MAX_QUOTED_LENGTH: Final = 40


class ParsedQuery(NamedTuple):
    settings: Settings
    speed: float
    warnings: list[str]  # one for each parameter that was ignored or adjusted


class _Parameter(NamedTuple):
    value: str
    source: str  # as typed, for warnings


def parse_query(query: str) -> ParsedQuery:
    warnings: list[str] = []
    parameters = _split_query(query, warnings)
    preset = PRESETS["normal"]
    if parameter := parameters.pop("preset", None):
        name = _normalize_preset_name(parameter.value)
        if name not in PRESETS:
            warnings.append(f"Ignored {parameter.source}: the presets are {', '.join(PRESETS)}.")
        preset = PRESETS.get(name, preset)
    settings, speed = get_default_settings(preset), get_default_speed(preset)
    for key, parameter in parameters.items():
        try:
            if key == "protections":
                settings["protected"] = _parse_switch(parameter.value)
            elif key == "writes_first":  # a flag of `simulate`, so it needs no value
                settings[key] = _parse_switch(parameter.value or "on")
            elif key == "speed":
                speed = _parse_speed(parameter.value)
            else:
                settings[key] = _parse_slider_value(key, parameter, warnings)
        except ValueError as error:
            warnings.append(f"Ignored {parameter.source}: {error}.")
    if settings["min_size"] > settings["max_size"]:
        settings["min_size"] = settings["max_size"]
        if parameter := parameters.get("min_size"):
            warnings.append(f"Lowered {parameter.source} to max_size, {settings['max_size']}.")
    return ParsedQuery(settings, speed, warnings)


def _split_query(query: str, warnings: list[str]) -> dict[str, _Parameter]:
    """Return the last parameter for each known key."""
    parameters: dict[str, _Parameter] = {}
    for raw_key, value in parse_qsl(query.replace("?", "&"), keep_blank_values=True):
        source = (f"{raw_key}={value}" if value else raw_key)[:_MAX_QUOTED_LENGTH]
        key = raw_key.strip(" -").lower().replace("-", "_")
        key = _KEY_ALIASES.get(key, key)
        if not value and _normalize_preset_name(raw_key) in PRESETS:
            key, value = "preset", raw_key
        if key not in _KEYS:
            warnings.append(f"Ignored {source}: {_explain_unknown_key(key)}")
            continue
        if (previous := parameters.get(key)) and previous.source != source:
            warnings.append(f"Ignored {previous.source}: {source} overrides it.")
        parameters[key] = _Parameter(value.strip(), source)
    return parameters


def _explain_unknown_key(key: str) -> str:
    if key in _SIMULATE_ONLY_KEYS:
        return "only poolwarden simulate has this option."
    return f"no such setting; {format_key_hint(key, _KEYS)}.".replace("?.", "?")


def _normalize_preset_name(name: str) -> str:
    return re.sub(r"[ _]", "-", name.strip().lower())


def _parse_switch(text: str) -> bool:
    try:
        if text:
            return bool(click.BOOL(text))
    except click.BadParameter:
        pass
    raise ValueError("expected on or off")


def _parse_speed(text: str) -> float:
    speed = _parse_number(text.rstrip("xX\N{MULTIPLICATION SIGN}"))
    if speed not in SPEEDS:
        raise ValueError(f"the speeds are {', '.join(map(str, SPEEDS))}")
    return speed


def _parse_number(text: str) -> float:
    try:
        if math.isfinite(number := float(text)):
            return number
    except ValueError:
        pass
    raise ValueError("expected a number")


def _parse_slider_value(key: str, parameter: _Parameter, warnings: list[str]) -> int:
    """Return the slider position nearest to the value, with a warning if the two differ."""
    slider, text = SLIDERS[key], parameter.value
    if slider.unit in ("s", "ms"):
        number = parse_duration(text, slider.unit) * (1000 if slider.unit == "ms" else 1)
    else:
        number = _parse_number(text.removesuffix(slider.unit))
    if slider.unit == "%" and not text.endswith("%") and number <= 1:
        number *= 100  # a probability, as for --leak; a larger number is a percentage
        if text == "1":
            warnings.append(f"Read {parameter.source} as 100%. For 1%, write {key}=0.01.")
    clamped = min(max(number, slider.minimum), slider.maximum)
    position = round(clamped / slider.step) * slider.step
    if not math.isclose(position, number):
        unit = f" {slider.unit}" if slider.unit.isalpha() else slider.unit
        warnings.append(
            f"Changed {parameter.source} to {position}{unit}: the slider goes from "
            f"{slider.minimum} to {slider.maximum}{unit}, in steps of {slider.step}."
        )
    return position
