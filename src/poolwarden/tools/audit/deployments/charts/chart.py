"""A chart's files and dependencies, and the values that each of them receives."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from poolwarden.tools.audit.deployments.charts.syntax import Template, parse_template
from poolwarden.tools.audit.deployments.charts.values import (
    Value,
    copy_value,
    format_value,
    get_marks,
    read_text,
    read_values,
)
from poolwarden.tools.audit.file_access import check_access
from poolwarden.tools.audit.settings import Location
from poolwarden.tools.audit.source_tree import SourceTree, normalize_path
from poolwarden.tools.common.errors import InputError

_MAX_CHARTS = 200
"""In one release, where an alias counts as another chart."""


@dataclass(frozen=True)
class Dependency:
    name: str
    key: str
    """The alias, or else the name."""
    location: Location
    fields: dict[str, Value]
    chart: Chart | None
    """None if it is remote or packaged."""

    def is_enabled(self, values: dict[str, Value], tags: dict[str, Value]) -> bool:
        for condition in format_value(self.fields.get("condition")).split(","):
            if isinstance(flag := find_value(values, condition.strip()), bool):
                return flag
        flags = [tags.get(format_value(tag)) for tag in _get_list(self.fields, "tags")]
        return True in flags or False not in flags


class Chart:
    def __init__(self, directory: Path, loader: ChartLoader) -> None:
        self.directory = directory
        self._loader = loader
        self.metadata = read_values(directory / "Chart.yaml")
        self.name = str(format_value(self.metadata.get("name")) or directory.resolve().name)
        self.is_library = self.metadata.get("type") == "library"

    @cached_property
    def defaults(self) -> dict[str, Value]:
        return self._read_optional_file("values.yaml")

    @cached_property
    def templates(self) -> dict[Path, Template]:
        tree, templates = self._loader.tree, {}
        check_access(directory := self.directory / "templates")
        for path in sorted(directory.rglob("*")):
            is_ignored = path.name.startswith(".") or path.name == "NOTES.txt"
            if path.is_file() and not is_ignored and not self._loader.is_excluded(path):
                with tree.isolate_errors(path):
                    templates[path] = parse_template(read_text(path), Location(str(path)))
        return templates

    @cached_property
    def dependencies(self) -> list[Dependency]:
        paths = sorted(self.directory.glob("charts/*/Chart.yaml"))
        local = {c.name: c for path in paths if (c := self._loader.load_chart(path.parent))}
        declarations = self.metadata | self._read_optional_file("requirements.yaml")
        items = [item for item in _get_list(declarations, "dependencies") if isinstance(item, dict)]
        names = {format_value(item.get("name")) for item in items}
        dependencies = []
        for item in (*items, *({"name": name} for name in local if name not in names)):
            name, alias, url = (format_value(item.get(k)) for k in ("name", "alias", "repository"))
            chart = local.get(name)
            if chart is None and url.startswith("file://"):
                chart = self._loader.load_chart(self.directory / url.removeprefix("file://"))
            location = next((m.location for m in get_marks(name)), Location(str(self.directory)))
            dependencies.append(Dependency(name, alias or name, location, item, chart))
        return dependencies

    def _read_optional_file(self, name: str) -> dict[str, Value]:
        return read_values(path) if (path := self.directory / name).is_file() else {}


class ChartLoader:
    def __init__(self, tree: SourceTree) -> None:
        self.tree = tree
        self._charts: dict[Path, Chart | None] = {}

    def load_chart(self, directory: Path) -> Chart | None:
        """None if `directory` has no valid Chart.yaml."""
        directory = normalize_path(directory)
        if directory not in self._charts:
            self._charts[directory] = None
            if (path := directory / "Chart.yaml").is_file():
                with self.tree.isolate_errors(path):
                    self._charts[directory] = Chart(directory, self)
        return self._charts[directory]

    def is_excluded(self, path: Path) -> bool:
        """Templates are read even in directories that the tree skips, such as `migrations`."""
        return any(map(self.tree.is_excluded, (path, *path.parents[:-1])))


@dataclass(frozen=True)
class Instance:
    """A chart with its values, in one release."""

    chart: Chart
    name: str
    values: dict[str, Value]
    subcharts: list[Instance]
    remote_dependencies: list[Dependency]

    def iter_instances(self) -> Iterator[Instance]:
        """Subcharts come first, so that a parent's definitions replace theirs."""
        for subchart in self.subcharts:
            yield from subchart.iter_instances()
        yield self


def create_instance(chart: Chart, overlay: dict[str, Value]) -> Instance:
    chart_count = 0
    tags = get_section(merge_values(chart.defaults, overlay), "tags")

    def create_child(chart: Chart, name: str, overlay: dict[str, Value]) -> Instance:
        nonlocal chart_count
        if (chart_count := chart_count + 1) > _MAX_CHARTS:
            raise InputError(f"it has over {_MAX_CHARTS} subcharts, or depends on itself")
        values = merge_values(chart.defaults, overlay)
        instance = Instance(chart, name, values, [], [])
        for dependency in chart.dependencies:
            section = get_section(values, dependency.key)
            shared = merge_values(get_section(section, "global"), get_section(values, "global"))
            section = values[dependency.key] = section | {"global": shared}
            child = dependency.chart and create_child(dependency.chart, dependency.key, section)
            if child:
                values[dependency.key] = child.values
            if not dependency.is_enabled(values, tags):
                continue
            if child:
                instance.subcharts.append(child)
            else:
                instance.remote_dependencies.append(dependency)
        return instance

    return create_child(chart, chart.name, overlay)


def merge_values(base: dict[str, Value], overlay: dict[str, Value]) -> dict[str, Value]:
    """A deep copy, since a template may modify it. A null in `overlay` deletes a key of `base`."""
    merged = {key: copy_value(value) for key, value in base.items() if key not in overlay}
    for key, value in overlay.items():
        if isinstance(value, dict):
            merged[key] = merge_values(get_section(base, key), value)
        elif value is not None or key not in base:
            merged[key] = copy_value(value)
    return merged


def find_value(values: Value, dotted_path: str) -> Value:
    for key in dotted_path.split("."):
        values = values.get(key) if isinstance(values, dict) else None
    return values


def get_section(values: dict[str, Value], key: str) -> dict[str, Value]:
    return section if isinstance(section := values.get(key), dict) else {}


def _get_list(values: dict[str, Value], key: str) -> list[Value]:
    return items if isinstance(items := values.get(key), list) else []
