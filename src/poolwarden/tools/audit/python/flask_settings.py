"""The pools that Flask-SQLAlchemy creates from an application's configuration."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from poolwarden.tools.audit.python.call_sites import visit_mentions
from poolwarden.tools.audit.python.calls import FLASK_FILE_LOADERS
from poolwarden.tools.audit.python.data_files import select_file_names
from poolwarden.tools.audit.python.interpreter import Interpreter
from poolwarden.tools.audit.python.modules import is_under
from poolwarden.tools.audit.python.pool_calls import (
    Options,
    read_sqlalchemy_pool,
    select_target,
)
from poolwarden.tools.audit.python.values import (
    Call,
    Class,
    Dictionary,
    Import,
    Instance,
    Value,
    create_dictionary,
    create_unresolved,
    find_unmet_condition,
    format_value,
    get_reason,
    get_truth,
    is_error,
    iter_options,
    merge_values,
)
from poolwarden.tools.audit.settings import Location, PoolSettings
from poolwarden.tools.audit.source_tree import SourceTree
from poolwarden.tools.audit.targets import UNRESOLVED

_FILE_LOADER_CALLS = tuple(f".{name}(" for name in FLASK_FILE_LOADERS)
_OTHER_LOADER_CALLS = (".from_prefixed_env(", "config.from_file(")
_FILE_LOADER = re.compile("|".join(FLASK_FILE_LOADERS))
_FLASK_SETTING = re.compile(r"SQLALCHEMY_\w+")
_FLASK_SOURCE = re.compile("from_object")
_MYSQL_DEFAULTS = {"pool_size": 10, "pool_recycle": 7200}
"""What Flask-SQLAlchemy sets for MySQL before version 3."""
_DEPENDENCY_FILE = (
    r".*requirements.*\.(?:txt|in)|(?:base|common|prod\w*)\.txt|pipfile|pyproject\.toml"
    r"|(?:poetry|uv|pdm)\.lock"
)
_PINNED_VERSION = re.compile(
    r"""(?im)^[^#\n]{0,200}?(?<![\w-])flask[-_]sqlalchemy(?:"\nversion)?[ ="]{0,9}"""
    r'(?:(?:[=~^"]|~=) ?(\d)\.|(?:>=? ?[\d.]{1,9}, ?)?< ?(?:3[.0]{0,4}(?![.\d])|2\.))'
)


def _find_major_version(tree: SourceTree, module: Path) -> int | None:
    """Of Flask-SQLAlchemy, if the dependency files nearest to `module` pin one."""
    versions: dict[int, set[int]] = {}
    for path in tree.match_files(_DEPENDENCY_FILE):
        project = path.parent.parent if path.parent.name == "requirements" else path.parent
        if is_under(module, project) and "sqlalchemy" in (text := tree.read_text(path)).lower():
            pins = {int(major or 2) for major in _PINNED_VERSION.findall(text)}
            versions.setdefault(len(project.parts), set()).update(pins)
    nearest = versions[max(versions)] if versions else set()
    return nearest.pop() if len(nearest) == 1 else None


def _has_only_mysql_drivers(tree: SourceTree) -> bool:
    text = " ".join(map(tree.read_text, tree.match_files(_DEPENDENCY_FILE))).lower()
    return "mysql" in text and "psycopg" not in text


def _find_settings(
    interpreter: Interpreter, modules: Collection[Path]
) -> Mapping[str, list[Value]]:
    """The values of each `SQLALCHEMY_*` setting, without those of unselected classes."""
    paths = [p for p in interpreter.index.search_text(".from_object(") if p in modules]
    visit_mentions(interpreter, _FLASK_SOURCE, paths, modules)
    sources = [o.data for value in interpreter.configurations for o in iter_options(value)]
    for factory, default in interpreter.default_configurations:
        # A server calls the factory with no arguments, unless its command line gives some.
        index = interpreter.index
        count = index.count_text(f"{factory}(", modules)
        files = index.tree.list_files("dockerfile", "yaml", "procfile", "shell", "dotenv", "ini")
        has_arguments = any(re.search(rf"{factory}\([^)]", index.tree.read_text(p)) for p in files)
        sources += [None] if count > 1 or has_arguments else [o.data for o in iter_options(default)]
    classes = [data.cls if isinstance(data, Instance) else data for data in sources]
    selected = [cls for cls in classes if isinstance(cls, Class)]
    if not selected or not all(isinstance(data, Class | Import) for data in classes):
        return interpreter.assignments
    settings = {}
    for name, values in interpreter.assignments.items():
        members = [member for cls in selected if (member := cls.find_member(name))]
        others = [value for value in values if value not in interpreter.class_members]
        if members or others:
            settings[name] = [*members, *others]
    return settings


def _load_files(interpreter: Interpreter, modules: Collection[Path]) -> list[Path]:
    """Interpret the configuration files. Return the modules that load any other source."""
    index = interpreter.index
    paths = [path for path in index.search_text(*_FILE_LOADER_CALLS) if path in modules]
    visit_mentions(interpreter, _FILE_LOADER, paths, modules)
    unread = [path for path in index.search_text(*_OTHER_LOADER_CALLS) if path in modules]
    for path in paths:
        calls = [c for c in interpreter.configuration_loads if c.location.path == str(path)]
        files = [file for call in calls for file in _list_files(call, interpreter)]
        for file in filter(None, files):
            interpreter.load_module(file)
        if not calls or None in files:
            unread.append(path)
    return unread


def _list_files(call: Call, interpreter: Interpreter) -> list[Path | None]:
    """The files that `call` may load. None stands for one that is not in the repository."""
    name = call.get_argument(0, "filename", "variable_name")
    if name and call.name == "from_envvar":
        name = interpreter.libraries.get_variable(format_value(name), None, call.location)
        if is_error(name) and (silent := call.get_argument(1, "silent")) and get_truth(silent):
            return []
    return [
        _find_file(option.data, call, interpreter) if isinstance(option.data, str) else None
        for option in (select_file_names(name) if name else ())
    ] or [None]


def _find_file(name: str, call: Call, interpreter: Interpreter) -> Path | None:
    index, caller = interpreter.index, Path(call.location.path)
    if "instance_relative_config" in index.get_text(caller) and "/" not in name:
        name = f"instance/{name}"
    path = index.tree.find_file(name, caller)
    if path is None or name.startswith(("/etc/", "/run/")):
        return None
    is_replaced = call.name == "from_pyfile" and path.name in index.tree.mentioned_file_names
    directory = Path(name).parent.name
    if directory in ("", "..", UNRESOLVED) or (name.startswith("/") and name.count("/") == 2):
        is_match = is_under(caller, path.parent)  # the application's root, or the image's
    else:
        is_match = directory == path.parent.name
    return path if is_match and not is_replaced and index.parse_module(path) else None


def read_flask_pools(
    call: Call, interpreter: Interpreter, modules: Collection[Path], root: Path
) -> Iterator[PoolSettings]:
    paths = [
        p for p in interpreter.index.search_text("SQLALCHEMY_") if p in modules or is_under(p, root)
    ]
    paths = [p for p in paths if not interpreter.index.tree.is_development_file(p)]
    visit_mentions(interpreter, _FLASK_SETTING, paths, modules)
    unread_loaders = _load_files(interpreter, modules)
    assignments = _find_settings(interpreter, modules)
    options = create_dictionary({})
    sources = [*filter(None, [call.keywords.get("engine_options")])]
    if values := assignments.get("SQLALCHEMY_ENGINE_OPTIONS"):
        sources.append(merge_values(values))
    version = _find_major_version(interpreter.index.tree, Path(call.location.path))
    is_legacy = version is not None and version < 3
    for name in ("pool_size", "max_overflow", "pool_timeout", "pool_recycle"):
        is_overridden = any(isinstance(s.data, Dictionary) and name in s.data for s in sources)
        if is_overridden or (version and not is_legacy):
            continue
        if values := assignments.get(f"SQLALCHEMY_{name.upper()}"):
            message = f"SQLALCHEMY_{name.upper()} was counted, but Flask-SQLAlchemy 3 ignores it"
            if not is_legacy:
                interpreter.index.tree.diagnostics.add_unknown(message, values[0].location)
            options[name] = merge_values(values)
    for source in sources:
        interpreter.update_dictionary(options, source)
    for path in unread_loaders:
        reason = f"{path} loads Flask's configuration at run time"
        options.unresolved_keys = create_unresolved(reason, Location(str(path)))
    urls = assignments.get("SQLALCHEMY_DATABASE_URI")
    variable = interpreter.libraries.environment.get_variable("SQLALCHEMY_DATABASE_URI")
    if variable and urls and urls[1:]:  # several classes have defaults, and the deployment has this
        urls = [interpreter.libraries.get_variable(variable.name, None, call.location)]

    def read_pool(items: Dictionary, url: Value | None, location: Location) -> PoolSettings:
        if is_legacy:  # every bind has the same options
            items = create_dictionary(options)
            target = select_target(url)
            variables = interpreter.libraries.environment.list_variables()
            is_mysql = target.kind == "mysql" or (
                target.kind is None
                and (
                    any(v.text.startswith("mysql+") for v in variables)
                    or _has_only_mysql_drivers(interpreter.index.tree)
                )
            )
            for name, number in _MYSQL_DEFAULTS.items() if is_mysql else ():
                default = Value(number, location)
                given = iter_options(items.get_item(name, default))
                items[name] = merge_values(default if o.data is None else o for o in given)
        return read_sqlalchemy_pool(Options(items, location), url)

    yield read_pool(options, merge_values(urls) if urls else None, call.location)
    settings = assignments.get("SQLALCHEMY_BINDS")
    for bind in _iter_binds(settings[-1], interpreter) if settings else ():
        dictionaries = (o.data for o in iter_options(bind) if isinstance(o.data, Dictionary))
        own = next(dictionaries, Dictionary())
        yield read_pool(own, own.get("url", bind), bind.location)


def _iter_binds(setting: Value, interpreter: Interpreter) -> Iterator[Value]:
    """The binds of the largest option that the files' own values do not rule out."""

    def count_servers(binds: list[Value]) -> int:
        return sum(select_target(bind).kind != "embedded" for bind in binds)

    options = []
    for option in iter_options(setting):
        if not isinstance(binds := option.data, Dictionary):
            if get_reason(option):
                yield option
        elif binds and (cause := find_unmet_condition(binds.branches, interpreter.conditions)):
            message = f"these binds are defined conditionally, and were not counted: {cause}"
            interpreter.index.tree.diagnostics.add_unknown(message, option.location)
        else:
            options.append(list(binds.values()))
    if len(options) > 1 and any(map(count_servers, options)):
        message = "SQLALCHEMY_BINDS has several possible values, and one was counted"
        interpreter.index.tree.diagnostics.add_unknown(message, setting.location)
    yield from max(options, key=count_servers, default=[])
