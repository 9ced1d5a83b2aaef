"""Spring's files, grouped into applications and layered by profile, import and environment."""

import re
from collections import ChainMap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.hikari import is_pool_key, read_hikari_pools
from poolwarden.tools.audit.parsers.spring_environment import bind_environment
from poolwarden.tools.audit.parsers.spring_files import Document, canonicalize_name, read_documents
from poolwarden.tools.audit.settings import Diagnostics, PoolSettings
from poolwarden.tools.audit.source_tree import normalize_path
from poolwarden.tools.common.errors import InputError

APPLICATION_FILE = re.compile(r"(application|bootstrap)(?:-([^.]+))?\.", re.IGNORECASE)
_PROFILE_NAME = re.compile(r"[^\s!&|,()]+")
_MAX_IMPORTS = 100


@dataclass(frozen=True)
class _Layer:
    path: Path
    file_profile: str
    condition: str
    properties: Document
    pool_keys: tuple[str, ...]

    def is_active(self, profiles: Collection[str]) -> bool:
        if self.file_profile and self.file_profile not in profiles:
            return False
        return not self.condition or _evaluate_condition(self.condition, profiles, self.path)


class SpringApplication:
    def __init__(self, paths: Sequence[Path], diagnostics: Diagnostics) -> None:
        """With no `paths`, the application is configured by its environment alone."""
        self.paths = list(paths)
        self.imported_paths: set[Path] = set()
        self._diagnostics = diagnostics
        self._layers = [
            layer for path in paths for layer in self._read_layers(path, _get_file_profile(path))
        ]
        self.directory = _get_module_directory(paths[0]) if paths else Path()
        names = _list_values("spring.application.name", self._layers)
        is_named_file = paths and not APPLICATION_FILE.match(paths[0].name)
        fallback = paths[0].stem if is_named_file else self.directory.resolve().name
        self.name = names[0] if names else fallback

    def list_profiles(self) -> set[str]:
        conditions = (_PROFILE_NAME.findall(layer.condition) for layer in self._layers)
        return set().union(*self._list_profile_choices(), *conditions)

    def read_pools(
        self, environment: Environment, profiles: Sequence[str]
    ) -> list[list[PoolSettings]]:
        """The pools of each profile that has any, or of `profiles` if it is not empty."""
        variable = environment.get_variable("SPRING_PROFILES_ACTIVE")
        if variable and not profiles and not variable.uncertainty:
            profiles = _PROFILE_NAME.findall(variable.text)
        alternatives = []
        for selected in [tuple(profiles)] if profiles else self._list_profile_choices():
            active = self._expand_groups(selected)
            layers = [layer for layer in self._layers if layer.is_active(active)]
            layers.sort(key=lambda x: active.index(x.file_profile) if x.file_profile else -1)
            keys = [key for layer in layers for key in layer.pool_keys]
            overrides = bind_environment(environment, keys)
            properties = ChainMap(overrides, *(layer.properties for layer in reversed(layers)))
            keys += filter(is_pool_key, overrides)
            if pools := read_hikari_pools(properties, keys, environment, self._diagnostics):
                alternatives.append([replace(pool, profile=",".join(selected)) for pool in pools])
        return alternatives

    def _read_layers(self, path: Path, file_profile: str, condition: str = "") -> Iterator[_Layer]:
        for document in read_documents(path):
            entry = document.get("spring.config.activate.onprofile") or document.get(
                "spring.profiles"
            )
            own_condition = entry.text.strip() if entry else ""
            if len(own_condition) > 200:
                raise InputError(f"{path}: a profile expression is over 200 characters")
            combined = own_condition or condition
            if own_condition and condition:
                combined = f"({condition})&({own_condition})"
            yield _Layer(
                path, file_profile, combined, document, tuple(filter(is_pool_key, document))
            )
            # An imported document overrides the one that imports it.
            for imported in self._find_imports(document, path):
                yield from self._read_layers(imported, file_profile, combined)

    def _find_imports(self, document: Document, path: Path) -> Iterator[Path]:
        entry = document.get("spring.config.import")
        for source in filter(None, map(str.strip, entry.text.split(","))) if entry else ():
            assert entry is not None
            name = re.sub(r"^(?:optional:)?(?:classpath:/?|file:)?|\[\.\w+\]$", "", source)
            candidates = [path.parent / name, _get_module_directory(path) / name]
            imported = next((normalize_path(p) for p in candidates if p.is_file()), None)
            if imported is None:
                label = re.sub(r"(?<=\w:).*@", "", source)[:80]
                message = f"spring.config.import names {label}, which could not be read"
                self._diagnostics.add_unknown(message, entry.location)
            elif imported not in self.imported_paths and imported not in self.paths:
                if len(self.imported_paths) == _MAX_IMPORTS:
                    raise InputError(f"{entry.location}: over {_MAX_IMPORTS} imports")
                self.imported_paths.add(imported)
                yield imported

    def _list_profile_choices(self) -> list[tuple[str, ...]]:
        """The files' own active profiles, and then each profile or group alone."""
        choices = [tuple(_list_values("spring.profiles.active", self._layers)) or ("default",)]
        for layer in self._layers:
            own = (layer.file_profile,) if layer.file_profile else ()
            for alternative in re.split(r"[,|]", re.sub(r"!\s*[^\s&|,()]+", "", layer.condition)):
                choices.append((*own, *_PROFILE_NAME.findall(alternative)))
            choices += [
                (entry.name.rpartition(".")[2],)
                for key, entry in layer.properties.items()
                if key.startswith("spring.profiles.group.")
            ]
        return [choice for choice in dict.fromkeys(choices) if choice]

    def _expand_groups(self, selected: Sequence[str]) -> list[str]:
        active = [*_list_values("spring.profiles.include", self._layers), *selected]
        for profile in active:
            key = f"spring.profiles.group.{canonicalize_name(profile)}"
            active += [member for member in _list_values(key, self._layers) if member not in active]
        return active


def group_by_application(paths: Sequence[Path], explicit: Collection[Path]) -> list[list[Path]]:
    """Group the application*.* files of each module, in ascending order of precedence."""
    groups: dict[Path, list[Path]] = {}
    for path in sorted(paths, key=lambda p: (p.parent.name == "config", ".properties" in p.name)):
        key = _get_module_directory(path) if APPLICATION_FILE.match(path.name) else path
        groups.setdefault(key.resolve(), []).append(path)
    bases = [files for files in groups.values() if not all(map(_get_file_profile, files))]
    if len(bases) == 1:
        # A profile's file is often kept apart from its base. It joins a base that was named with
        # it, unless its own directory looks like a sibling service's.
        for key, files in list(groups.items()):
            is_sibling = key.parent == _get_module_directory(bases[0][0]).resolve().parent
            if files is not bases[0] and files[0] in explicit and not is_sibling:
                bases[0] += groups.pop(key)
    return list(groups.values())


def _get_module_directory(path: Path) -> Path:
    """Spring also loads `config/` and the classpath root, so they belong to their parent."""
    directory = path.parent.parent if path.parent.name == "config" else path.parent
    is_classpath = directory.parts[-3:] == ("src", "main", "resources")
    return directory.parents[2] if is_classpath else directory


def _get_file_profile(path: Path) -> str:
    match = APPLICATION_FILE.match(path.name)
    return (match and match[2]) or ""


def _list_values(key: str, layers: Sequence[_Layer]) -> list[str]:
    """The names that an unconditional document lists under `key`."""
    for layer in reversed(layers):
        if key in layer.properties and not layer.file_profile and not layer.condition:
            # `${PROFILE:dev}` counts as its default. Every other profile is audited anyway.
            text = re.sub(r"\$\{[^:}]*:?|\}", "", layer.properties[key].text[:1000])
            return _PROFILE_NAME.findall(text)
    return []


def _evaluate_condition(expression: str, profiles: Collection[str], path: Path) -> bool:
    """Evaluate a profile expression, such as `prod & (eu | !cloud)`, by term rewriting."""
    text = _PROFILE_NAME.sub(lambda name: "T" if name[0] in profiles else "F", expression)
    text = re.sub(r"\s", "", text).replace(",", "|")
    rules = {"!T": "F", "!F": "T", "(T)": "T", "(F)": "F"}
    rules |= {f"{a}&{b}": "T" if a == b == "T" else "F" for a in "TF" for b in "TF"}
    rules |= {f"{a}|{b}": "F" if a == b == "F" else "T" for a in "TF" for b in "TF"}
    while rule := next((rule for rule in rules if rule in text), None):
        text = text.replace(rule, rules[rule])
    if text not in ("T", "F"):
        raise InputError(f"{path}: cannot parse the profile expression {expression!r}")
    return text == "T"
