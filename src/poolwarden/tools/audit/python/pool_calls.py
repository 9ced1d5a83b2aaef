"""The pool that each library's constructor call creates."""

import re
from dataclasses import replace
from urllib.parse import parse_qsl

from poolwarden.config import Config
from poolwarden.tools.audit.entries import find_session_timeout
from poolwarden.tools.audit.parsers.options_toml import DURATION_OPTIONS
from poolwarden.tools.audit.python.values import (
    MISSING,
    Call,
    Dictionary,
    External,
    Value,
    convert_to_count,
    create_dictionary,
    create_unresolved,
    format_value,
    get_reason,
    get_truth,
    iter_options,
    list_strings,
    merge_values,
)
from poolwarden.tools.audit.settings import (
    UNLIMITED,
    Location,
    PoolSettings,
    ServerKind,
    Setting,
    Target,
)
from poolwarden.tools.audit.targets import (
    UNRESOLVED,
    add_host_uncertainty,
    create_target,
    is_local,
    parse_target,
)

CONSTRUCTOR_NAME = re.compile(
    r"create_(?:async_)?engine|(?:async_)?engine_from_config|SQLAlchemy|create_pool|Database"
    r"|(?:Async)?Pool|(?:Async)?(?:Null|Threaded|Simple)?ConnectionPool"
)
_CONSTRUCTOR = re.compile(
    r"(sqlalchemy|sqlmodel|flask_sqlalchemy|psycopg_pool|psycopg2|asyncpg|aiopg|aiomysql|asyncmy"
    rf"|databases|poolwarden)\.(?:\w+\.)*(?:{CONSTRUCTOR_NAME.pattern})"
)


def is_pool_constructor(name: str) -> bool:
    return bool(_CONSTRUCTOR.fullmatch(name))


def read_pool_call(call: Call) -> PoolSettings:
    library = call.name.partition(".")[0]
    options = Options(call.keywords, call.location)
    if "psycopg_pool" in call.name:
        target = read_target(
            call.get_argument(0, "conninfo"), options.get_nested("kwargs"), "postgresql"
        )
        pool = read_psycopg_pool(options, target, is_null_pool="Null" in call.name)
        if library == "poolwarden":
            pool = add_budget(pool, options)
    elif library == "poolwarden":
        target = read_target(call.get_argument(0, "source"), options, None)
        if "asyncpg" in call.name:
            target = read_target(call.get_argument(0, "dsn"), options, "postgresql")
        pool = _read_poolwarden_pool(options, target)
    elif "engine" in call.name:
        pool = read_sqlalchemy_pool(options, call.get_argument(0, "url"))
        if "from_config" in call.name and "poolclass" not in call.keywords:
            reason = "engine_from_config reads it from a configuration file"
            pool = replace(pool, max_size=replace(pool.max_size, uncertainty=reason))
    elif library == "psycopg2":
        unknown = Setting.create_unknown("maxconn", call.location, "it is not given")
        pool = PoolSettings(
            "psycopg2",
            convert_to_count("maxconn", call.get_argument(1, "maxconn"), unknown),
            convert_to_count("minconn", call.get_argument(0, "minconn"), unknown),
            target=read_target(call.get_argument(2, "dsn"), options, "postgresql"),
        )
    elif library == "databases":  # it passes its options to asyncpg or aiomysql
        target = read_target(call.get_argument(0, "url"), options, None)
        pool = PoolSettings(library, options.get_count("max_size", 10), target=target)
    elif library == "asyncpg":
        pool = PoolSettings(
            "asyncpg",
            options.get_count("max_size", 10),
            options.get_count("min_size", 10),
            target=read_target(call.get_argument(0, "dsn"), options, "postgresql"),
        )
    else:
        kind: ServerKind = "postgresql" if library == "aiopg" else "mysql"
        pool = PoolSettings(
            library,
            options.get_count("maxsize", 10, unlimited_below=1),
            options.get_count("minsize", 1),
            target=read_target(call.get_argument(0, "dsn"), options, kind),
        )
    if call.is_in_loop:
        reason = "the pool is created in a loop, and one was counted"
        pool = replace(pool, max_size=replace(pool.max_size, uncertainty=reason))
    return add_session_timeouts(pool, [*call.arguments, Value(call.keywords, call.location)])


class Options:
    """Keyword arguments, or a dictionary of them, read as settings."""

    def __init__(self, items: Dictionary, location: Location) -> None:
        self.items = items
        self.location = location

    def get_value(self, name: str) -> Value:
        value = self.items.get_item(name, Value(MISSING, self.location))
        for key in map(str, self.items):
            parts = key.split(UNRESOLVED)
            if parts[1:] and name.startswith(parts[0]) and name.endswith(parts[-1]):
                return merge_values([value, create_unresolved("a key is computed", self.location)])
        return value

    def get_nested(self, name: str) -> Options:
        """A dictionary in which each key has the values of all of the value's options."""
        value = self.get_value(name)
        dictionaries = [o.data for o in iter_options(value) if isinstance(o.data, Dictionary)]
        nested, missing = Dictionary(), Value(MISSING, value.location)
        for dictionary in dictionaries:
            nested.unresolved_keys = nested.unresolved_keys or dictionary.unresolved_keys
            for key in dictionary:
                nested[key] = merge_values(other.get(key, missing) for other in dictionaries)
        if get_reason(value):
            nested.unresolved_keys = next(o for o in iter_options(value) if get_reason(o))
        return Options(nested, value.location)

    def get_count(self, name: str, default: float, unlimited_below: int | None = None) -> Setting:
        default_setting = Setting.create_default(name, default, self.location)
        value = self.get_value(name)
        return convert_to_count(name, value, default_setting, unlimited_below=unlimited_below)

    def get_duration(self, name: str, default: float) -> Setting | None:
        """None if no file gives a value, so that no rule about time rests on a guess."""
        value = self.get_value(name)
        if value.data is MISSING:
            return Setting.create_default(name, default, self.location)
        numbers = [o for o in iter_options(value) if isinstance(o.data, int | float)]
        if len(numbers) == 1 and (reason := get_reason(value)) and 0 < numbers[0].data < 1e9:
            remark = f"but {reason}"
            return Setting(name, numbers[0].data, numbers[0].location, remark, reason)
        if value.data is None or (isinstance(value.data, int | float) and value.data < 0):
            return Setting(name, UNLIMITED, value.location)
        is_number = isinstance(value.data, int | float) and value.data < 1e9
        return Setting(name, value.data, value.location) if is_number else None

    def get_text(self, *names: str) -> str:
        value = next((self.items[name] for name in names if name in self.items), None)
        if value is None or get_truth(value) is False:
            return ""
        return format_value(value)


def read_sqlalchemy_pool(options: Options, url: Value | None) -> PoolSettings:
    target = read_target(url, options.get_nested("connect_args"), None)
    pool_classes = [
        option.data.name if isinstance(option.data, External) else ""
        for option in iter_options(options.items.get("poolclass", Value(None, options.location)))
    ]
    is_null_pool = [name.endswith("NullPool") for name in pool_classes]
    if any(is_null_pool):  # NullPool takes no sizes, so their absence belongs to its branch
        options = Options(create_dictionary(options.items), options.location)
        for name in options.items.keys() & {"pool_size", "max_overflow"}:
            given = [o for o in iter_options(options.items[name]) if o.data is not MISSING]
            options.items[name] = merge_values(given or [options.items[name]])
    size = options.get_count("pool_size", 5, unlimited_below=1)
    overflow = options.get_count("max_overflow", 10, unlimited_below=0)
    cited = overflow if size.location == options.location and size.remark else size
    max_size = Setting(
        "pool_size + max_overflow",
        size.value + overflow.value,
        cited.location,
        " + ".join(
            part.format_count()
            + (" by default" if part.remark == "the default" else "")
            + (
                f" at {part.location}"
                if part.location not in (cited.location, options.location)
                else ""
            )
            for part in (size, overflow)
        ),
        size.uncertainty or overflow.uncertainty,
        size.is_resolved or (overflow.is_resolved and overflow.value > 0),
    )
    if all(is_null_pool):
        return PoolSettings(
            NO_POOL["sqlalchemy"], Setting("NullPool", 1, options.location), target=target
        )
    if any(is_null_pool):
        max_size = replace(max_size, uncertainty="poolclass may be NullPool, which has no limit")
    elif "pool" in options.items:
        max_size = Setting.create_unknown("pool", options.location, "it is a pool object")
    elif all(name.endswith("StaticPool") for name in pool_classes):
        max_size = Setting("StaticPool", 1, options.location)
    pool = PoolSettings(
        "SQLAlchemy",
        max_size,
        min_size=Setting("pool_size", 0, options.location),
        timeout=options.get_duration("pool_timeout", 30),
        max_lifetime=options.get_duration("pool_recycle", UNLIMITED),
        validates_on_checkout=get_truth(options.get_value("pool_pre_ping")) is not False,
        target=target,
    )
    # With poolwarden's plugin, its options override those that SQLAlchemy's stand for.
    own_options = options.get_nested("poolwarden")
    own_options.items.unresolved_keys = None
    for key, text in parse_qsl(format_value(url).partition("?")[2]):
        if url and key.startswith("poolwarden_"):
            own_options.items.setdefault(key.removeprefix("poolwarden_"), Value(text, url.location))
    if "max_size" in own_options.items:
        pool = replace(pool, max_size=own_options.get_count("max_size", Config.max_size))
    if "timeout" in own_options.items:
        pool = replace(pool, timeout=own_options.get_duration("timeout", UNLIMITED))
    if "plugin=poolwarden" in format_value(url) or "poolwarden" in options.items:
        pool = replace(pool, max_lifetime=None)  # its keepalive prevents idle disconnects
    return add_budget(pool, own_options)


NO_POOL = {"sqlalchemy": "SQLAlchemy, no pool", "django": "Django, no pool"}
"""The library names of clients that open one connection for each concurrent request."""


def read_psycopg_pool(
    options: Options, target: Target, *, is_null_pool: bool = False
) -> PoolSettings:
    min_size = options.get_count("min_size", 0 if is_null_pool else 4)
    default = replace(min_size, name="max_size", remark="it follows min_size")
    if is_null_pool:
        default = Setting.create_default("max_size", UNLIMITED, options.location)
    max_size = convert_to_count(
        "max_size",
        options.get_value("max_size"),
        default,
        unlimited_below=1 if is_null_pool else None,
    )
    return PoolSettings(
        "psycopg_pool",
        max_size,
        min_size,
        options.get_duration("timeout", 30),
        options.get_duration("max_idle", 600),
        options.get_duration("max_lifetime", 3600),
        validates_on_checkout="check" in options.items,
        target=target,
    )


def add_budget(pool: PoolSettings, options: Options) -> PoolSettings:
    if "budget" not in options.items or get_truth(options.get_value("budget")) is False:
        return pool
    budget = options.get_count("budget", UNLIMITED)
    if budget.is_resolved and budget.value != UNLIMITED:
        return replace(pool, budget=budget, name=options.get_text("name") or None)
    return pool


def add_session_timeouts(pool: PoolSettings, values: list[Value]) -> PoolSettings:
    text, location = " ".join(_format_tree(value, 0) for value in values), pool.max_size.location
    return replace(
        pool,
        statement_timeout=pool.statement_timeout
        or find_session_timeout("statement_timeout", text, location),
        idle_in_transaction_timeout=pool.idle_in_transaction_timeout
        or find_session_timeout("idle_in_transaction_session_timeout", text, location),
    )


def select_target(url: Value | None) -> Target:
    """Among a URL's possible values, a server takes precedence over an embedded database."""
    target = max(
        map(parse_target, list_strings(url)),
        key=lambda t: (
            t.kind in ("postgresql", "mysql"),
            not is_local(t),
            bool(t.addresses),
            t.kind is not None,
        ),
        default=Target(),
    )
    # When the real URL may come from outside the files, no part of a local default applies.
    reason = get_reason(url) if url else ""
    return Target() if reason and is_local(target) else replace(target, uncertainty=reason)


def read_target(url: Value | None, options: Options, kind: ServerKind | None) -> Target:
    target = select_target(url)
    if not target.addresses and (host := options.get_text("host")):
        kind = target.kind if target.kind in ("postgresql", "mysql") else kind
        database = options.get_text("database", "dbname", "db")
        target = create_target(kind, host, options.get_text("port"), database)
        return add_host_uncertainty(target, get_reason(options.items["host"]))
    return replace(target, kind=target.kind or kind)


def _read_poolwarden_pool(options: Options, target: Target) -> PoolSettings:
    pool = PoolSettings(
        "poolwarden",
        options.get_count("max_size", Config.max_size),
        options.get_count("min_size", Config.min_size),
        target=target,
    )
    durations = {
        name: options.get_duration(name, getattr(Config, name)) for name in DURATION_OPTIONS
    }
    return add_budget(replace(pool, **durations), options)  # type: ignore[arg-type]


def _format_tree(value: Value, depth: int) -> str:
    parts = list_strings(value)
    for option in iter_options(value):
        if isinstance(option.data, Dictionary) and depth < 3:
            parts += [f"{key}={_format_tree(item, depth + 1)}" for key, item in option.data.items()]
    return " ".join(parts)
