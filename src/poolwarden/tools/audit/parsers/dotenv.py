""".env files."""

import io
import re
from dataclasses import replace
from pathlib import Path

from dotenv.parser import parse_stream

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import EXAMPLE_REMARK, Environment
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.source_tree import SourceTree, is_production_name, normalize_path

_CIPHERTEXT = re.compile(r"U2FsdGVkX1|\$ANSIBLE_VAULT|-----BEGIN (?:AGE|PGP)")
_EXAMPLE_WORDS = ("example", "sample", "template", "dist", "default")


def read_dotenv(path: Path, tree: SourceTree) -> Environment:
    """If `path` is missing, its example file is read instead, and every value is uncertain."""
    path = normalize_path(path)
    if path.is_file():
        return _read_variables(path, tree)
    source = f"{path}, which is missing"
    if (example := find_example(path)) is None:
        return Environment(missing_source=source)
    variables = {
        name: replace(entry, uncertainty=f"{name}{EXAMPLE_REMARK}{source}")
        for name, entry in _read_variables(example, tree).variables.items()
    }
    return Environment(variables, source)


def find_example(path: Path) -> Path | None:
    names = (
        name
        for word in _EXAMPLE_WORDS
        for name in (
            *(
                f"{base}{mark}{word}"
                for base in (path.name, path.name.lstrip("."))
                for mark in ".-_"
            ),
            f"{word}{path.name}",
            f".{word}{path.name}",
            f"{path.stem}.{word}{path.suffix}",
        )
    )
    example = next(filter(Path.is_file, (path.parent / name for name in names)), None)
    if example is None and path.name != ".env" and ".env" in path.name:  # one may serve every stage
        return find_example(path.with_name(".env"))
    if example or path.name != ".env":
        return example
    patterns = (pattern for word in _EXAMPLE_WORDS for pattern in (f"*.{word}", f"{word}.*"))
    variants = sorted(p for pattern in patterns for p in path.parent.glob(f".env.{pattern}"))
    variants = [p for p in variants if is_production_name(p.name)] or variants
    return variants[0] if len(variants) == 1 else None


def _read_variables(path: Path, tree: SourceTree) -> Environment:
    if _CIPHERTEXT.match(text := tree.read_text(path)):
        return Environment(missing_source=f"{path}, which is encrypted")
    variables: dict[str, Entry] = {}
    environment = Environment(variables)
    for binding in parse_stream(io.StringIO(text)):
        original = binding.original.string
        # A binding's text starts with the blank lines before it.
        blank_line_count = original[: len(original) - len(original.lstrip())].count("\n")
        location = Location(str(path), binding.original.line + blank_line_count)
        if binding.error:
            tree.diagnostics.add_unknown("the line is not NAME=value, so it was skipped", location)
        elif binding.key and binding.value is not None:
            entry = Entry(binding.key, binding.value, location, may_be_secret=True)
            is_literal = original.partition("=")[2].lstrip().startswith("'")
            variables[entry.name] = entry if is_literal else environment.interpolate_entry(entry)
    return environment
