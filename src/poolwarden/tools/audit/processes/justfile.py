"""The recipes that `just RECIPE` runs."""

import re
import shlex
from collections.abc import Iterator, Sequence

from poolwarden.tools.audit.entries import Entry
from poolwarden.tools.audit.targets import UNRESOLVED
from poolwarden.tools.common.errors import InputError

_MAX_LENGTH = 200_000
_MAX_VALUE_LENGTH = 1000
_ASSIGNMENT = re.compile(r"^(export[ \t]++)?([\w-]++)[ \t]*+:=[ \t]*+(.*)", re.MULTILINE)
_STRING = re.compile(r"""(?:"([^"]*+)"|'([^']*+)')\s*+(?:#.*)?""")
_EXPORT_SETTING = re.compile(r"^set[ \t]++export\b(?![ \t]*+:=[ \t]*+false)", re.MULTILINE)
_RECIPE = re.compile(
    r"""^@?([\w-]++)((?:"[^"\n]*+"|'[^'\n]*+'|[^:\n])*+):(?!=)([^#\n]*+).*\n"""
    r"((?:[ \t].*\n?|\n)*+)",
    re.MULTILINE,
)
_PARAMETER = re.compile(r"""([*+]?)(\$?)([\w-]+)(?:=(?:"([^"]*)"|'([^']*)'|(\S+)))?""")
_INTERPOLATION = re.compile(r"\{\{ *+([^{}\n]*+)\}\}")
_LINE_PREFIX = re.compile(r"^[ \t]++(?:@-?|-@)?", re.MULTILINE)


def iter_just_recipes(justfile: Entry, arguments: Sequence[str]) -> Iterator[Entry]:
    """The shell script of the recipe that `arguments` names, after those of its dependencies."""
    if len(justfile.text) > _MAX_LENGTH:
        raise InputError(f"{justfile.location.path}: it has over {_MAX_LENGTH:,} characters")
    exports_all = bool(_EXPORT_SETTING.search(justfile.text))
    constants, exported_names = {}, []
    for keyword, name, expression in _ASSIGNMENT.findall(justfile.text):
        string = _STRING.fullmatch(expression)
        constants[name] = "".join(string.groups("")) if string else UNRESOLVED
        exported_names += [name] if keyword or exports_all else []
    recipes = {match[1]: match for match in _RECIPE.finditer(justfile.text)}

    def iter_scripts(name: str, values: Sequence[str]) -> Iterator[Entry]:
        if (recipe := recipes.pop(name, None)) is None:  # each recipe runs once
            return
        for dependency in recipe[3].split():
            yield from iter_scripts(dependency, ())
        variables, names = dict(constants), list(exported_names)
        for index, parameter in enumerate(_PARAMETER.findall(recipe[2])):
            prefix, sigil, key, *defaults, expression = parameter
            names += [key] if sigil or exports_all else []
            given = " ".join(values[index : None if prefix else index + 1])
            variables[key] = given or (UNRESOLVED if expression else "".join(defaults))
        text = _LINE_PREFIX.sub("", recipe[4])
        text = _INTERPOLATION.sub(
            lambda match: variables.get(match[1].strip(), UNRESOLVED)[:_MAX_VALUE_LENGTH], text
        )
        # The exports share the script's first line, which keeps its line numbers.
        exports = "".join(
            f"export {key}={shlex.quote(variables[key][:_MAX_VALUE_LENGTH])}; "
            for key in names
            if key.isidentifier()
        )
        text = exports + text
        location = justfile.location._replace(
            line=justfile.text.count("\n", 0, recipe.start(4)) + 1
        )
        yield Entry("", text, location, "just computes it" if UNRESOLVED in text else "")

    first, *remainder = arguments or [next(iter(recipes), "")]
    yield from iter_scripts(first, remainder)
