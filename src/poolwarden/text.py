"""Parses and formats text for people: durations, counts and untrusted strings."""

import re

_SECONDS = {
    "us": 1e-6,
    "µs": 1e-6,
    "ms": 1e-3,
    "s": 1,
    "sec": 1,
    "m": 60,
    "min": 60,
    "h": 3600,
    "d": 86400,
}
_DURATION = re.compile(r"(\d{1,15}(?:\.\d{0,15})?|\.\d{1,15}) *([a-zµ]*)")


def parse_duration(text: str, bare_unit: str | None = None) -> float:
    """Seconds in `20ms`, `3s` or `5min`. A number alone, other than 0, needs a `bare_unit`."""
    match = _DURATION.fullmatch(text.strip().lower())
    if match:
        number, unit = float(match[1]), match[2] or bare_unit
        if unit in _SECONDS:
            return round(number * _SECONDS[unit], 9)
        if unit is None:
            if number == 0:
                return 0.0
            raise ValueError(f"{text!r} needs a unit: write {match[1]}ms or {match[1]}s")
    raise ValueError(f"{text[:40]!r} is not a duration such as 20ms, 3s or 5min")


def format_duration(seconds: float) -> str:
    """Three significant figures, in the unit a person would choose."""
    for limit, unit in ((0.9995, "ms"), (599.5, "s"), (7200, "min"), (172800, "h")):
        if seconds < limit:
            return f"{seconds / _SECONDS[unit]:.3g} {unit}" if seconds else "0 s"
    return f"{seconds / _SECONDS['d']:,.0f} d"


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def make_printable(text: str) -> str:
    """The text with nothing that a terminal or a log reader would act on."""
    return "".join(c if c.isprintable() else "\N{REPLACEMENT CHARACTER}" for c in text)


def redact_passwords(text: str) -> str:
    """The text without the passwords of any URL or `key=value` string in it."""
    text = re.sub(r"(://[^:/\s]*:)\S*@", r"\1***@", text)
    return re.sub(r"(?i)((?:password|passwd|pwd)\s*=\s*)(?:'(?:[^'\\]|\\.)*'?|\S+)", r"\1***", text)
