"""The Spring properties that a process's environment overrides."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.spring_files import Document, canonicalize_name, flatten_node
from poolwarden.tools.audit.parsers.yaml_tree import parse_yaml

_SYSTEM_PROPERTY = re.compile(r"(?:^|\s)(?:-D|--)([\w.-]+)=(\S*)")
_OPTION_VARIABLES = ("JAVA_TOOL_OPTIONS", "JDK_JAVA_OPTIONS", "JAVA_OPTS")
COMMAND_VARIABLE = "container command"
"""The pseudo-variable that holds the container's arguments."""


def has_data_source_variables(environment: Environment) -> bool:
    return any(key.startswith("spring.datasource.") for key in bind_environment(environment, ()))


def bind_environment(environment: Environment, pool_keys: Iterable[str]) -> Document:
    """In Spring's order of precedence: variables, system properties, JSON, then arguments."""
    # An underscore can stand for a dot or for a dash, so the prefixes in use decide which.
    prefixes = {"spring.datasource", *(key.rpartition(".")[0] for key in pool_keys)}
    prefixes |= {f"{prefix}.hikari" for prefix in prefixes if not prefix.endswith("hikari")}
    by_letters = {prefix.replace(".", ""): prefix for prefix in prefixes if prefix}
    overrides: Document = {}
    for variable in environment.list_variables():
        words = re.split(r"[._]", variable.name.lower().replace("-", ""))[:20]
        for index in range(len(words) - 1, 0, -1):
            if prefix := by_letters.get("".join(words[:index])):
                overrides[f"{prefix}.{''.join(words[index:])}"] = variable
                break
    for name in (*_OPTION_VARIABLES, "SPRING_APPLICATION_JSON", COMMAND_VARIABLE):
        if (source := environment.get_variable(name)) is None:
            continue
        if name == "SPRING_APPLICATION_JSON":
            documents = parse_yaml(source.text, Path(source.location.path))
            pairs = [(e.name, e.text) for node in documents for e in flatten_node(node).values()]
        else:
            pairs = _SYSTEM_PROPERTY.findall(source.text)
        for key, text in pairs:
            overrides[canonicalize_name(key)] = replace(source, name=key, text=text)
    return overrides
