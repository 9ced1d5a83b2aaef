"""The recipes that `make TARGET` runs."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.common.errors import InputError

_ASSIGNMENT = re.compile(r"^(?:export )?(\w+) *([:?]*)= *(.*)", re.MULTILINE)
_TARGET_ASSIGNMENT = re.compile(
    r"^([\w%/. -]++):[ \t]*+((?:export )?\w++ *+[:?]*+=.*)", re.MULTILINE
)
_RULE = re.compile(
    r"^([\w%/. -]++):(?!:?=)(?![^#\n]*=)([^#\n]*+).*\n((?:[\t#].*\n?|\n)*+)", re.MULTILINE
)
_REFERENCE = re.compile(r"\$(?:(\$)|[({](\w+)[)}])")
_MAX_FILES = 50
_INCLUDE = re.compile(r"^-?include +(.*)", re.MULTILINE)
_RECIPE_PREFIX = re.compile(r"^\t[@+-]*", re.MULTILINE)


def iter_recipes(
    makefile: Entry,
    arguments: Sequence[str],
    environment: Environment,
    read_file: Callable[[str], Entry | None],
) -> Iterator[Entry]:
    """The shell script of each target in `arguments`, after those of its prerequisites."""
    files = {makefile.location.path: makefile}

    def expand_include(match: re.Match[str]) -> str:
        sources = [
            s
            for s in map(read_file, match[1].split()[:_MAX_FILES])
            if s and s.location.path not in files
        ]
        files.update((source.location.path, source) for source in sources)
        if len(files) > _MAX_FILES:
            raise InputError(f"{makefile.location.path}: it includes over {_MAX_FILES} files")
        return "\n".join(_INCLUDE.sub(expand_include, source.text) for source in sources)

    def expand_text(text: str, variables: Mapping[str, str]) -> str:
        return _REFERENCE.sub(lambda m: "$" if m[1] else variables.get(m[2], f"${{{m[2]}}}"), text)

    def assign_variables(lines: str, inherited: Mapping[str, str]) -> dict[str, str]:
        variables = dict(inherited)
        for name, operator, text in _ASSIGNMENT.findall(lines):
            if not (operator == "?" and (environment.get_variable(name) or name in variables)):
                variables[name] = expand_text(text.partition("#")[0], variables)[:10_000]
        return variables | dict(text.partition("=")[::2] for text in arguments if "=" in text)

    full_text = _INCLUDE.sub(expand_include, makefile.text)
    target_assignments: dict[str, list[str]] = defaultdict(list)
    for names, line in _TARGET_ASSIGNMENT.findall(full_text):
        for name in names.split():
            target_assignments[name].append(line)
    rules = {
        name: (file, rule)
        for file in files.values()
        for rule in _RULE.finditer(file.text)
        for name in rule[1].split()
    }

    def iter_target_recipes(target: str, variables: Mapping[str, str]) -> Iterator[Entry]:
        if target not in rules:
            return
        file, rule = rules.pop(target)  # make runs each target once
        if lines := target_assignments[target]:
            variables = assign_variables("\n".join(lines), variables)
        for prerequisite in rule[2].split():
            yield from iter_target_recipes(prerequisite, variables)
        line = file.text.count("\n", 0, rule.start(3)) + 1
        script = expand_text(_RECIPE_PREFIX.sub("", rule[3]), variables)
        yield replace(file, text=script, location=file.location._replace(line=line))

    targets = [text for text in arguments if "=" not in text and not text.startswith("-")]
    global_variables = assign_variables(full_text, {})
    for target in targets or [name for name in rules if not name.startswith(".")][:1]:
        yield from iter_target_recipes(target, global_variables)
