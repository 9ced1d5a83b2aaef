"""The connections that Django's `DATABASES` setting opens."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from poolwarden.tools.audit.python.libraries import URL_KEY
from poolwarden.tools.audit.python.pool_calls import (
    NO_POOL,
    Options,
    add_budget,
    add_session_timeouts,
    read_psycopg_pool,
    read_sqlalchemy_pool,
    select_target,
)
from poolwarden.tools.audit.python.values import (
    MISSING,
    Dictionary,
    Value,
    create_dictionary,
    find_unmet_condition,
    get_reason,
    get_truth,
    iter_options,
    list_strings,
    merge_values,
)
from poolwarden.tools.audit.settings import Diagnostics, PoolSettings, Setting, Target
from poolwarden.tools.audit.targets import (
    UNRESOLVED,
    add_host_uncertainty,
    create_target,
    get_server_kind,
)

_STOCK_POOL_OPTIONS = frozenset(
    {"min_size", "max_size", "timeout", "max_waiting", "max_lifetime", "max_idle", "name", "check"}
    | {"reconnect_timeout", "reconnect_failed", "num_workers", "configure", "reset"}
    | {"connection_class", "close_returns"}
)
_OTHER_ENGINE = re.compile(
    "oracle|mssql|sql_server|djongo|mongo|clickhouse|snowflake|cassandra|spanner|firebird|ldap"
)
_UNSIZED_MAX_SIZE = 100
"""The limit of poolwarden's backend when the settings give no pool size."""


def read_databases(
    databases: Value, conditions: Mapping[ast.AST, Value], diagnostics: Diagnostics
) -> list[list[PoolSettings]]:
    """For each alias, the pools that it may have, depending on the branches taken."""
    versions = [
        o.data if isinstance(o.data, Dictionary) else create_dictionary({"default": o})
        for o in iter_options(databases)
    ]
    for unresolved in filter(None, (version.unresolved_keys for version in versions)):
        message = f"DATABASES may have more aliases: {get_reason(unresolved)}"
        diagnostics.add_unknown(message, unresolved.location)
    missing = Value(MISSING, databases.location)
    alternatives: list[list[PoolSettings]] = []
    for alias in dict.fromkeys(alias for version in versions for alias in version):
        options = [o for version in versions for o in iter_options(version.get(alias, missing))]
        options.sort(key=lambda option: bool(_find_unmet_condition(option, conditions)))
        pools = [
            pool for option in options for pool in _iter_pools(option, conditions, diagnostics)
        ]
        name = str(alias).replace(UNRESOLVED, "*")
        if alias != "default":
            pools = [replace(pool, alias=name) for pool in pools]
        if pools and alias != "default" and any(o.data is MISSING for o in options):
            if all(pool.target.kind in ("embedded", "other") for pool in pools):
                continue
            reason = f"the alias {name} is defined conditionally"
            causes = [
                _find_unmet_condition(o, conditions) for o in options if o.data is not MISSING
            ]
            if all(causes) or (name != str(alias) and alternatives):
                cause = causes[0] or "a loop adds an unknown number of them"
                message = f"{reason}, and was not counted: {cause}"
                diagnostics.add_unknown(message, pools[0].max_size.location)
                continue
            pools = [replace(p, max_size=replace(p.max_size, uncertainty=reason)) for p in pools]
        alternatives.append(pools)
    return list(filter(None, alternatives))


def _find_unmet_condition(database: Value, conditions: Mapping[ast.AST, Value]) -> str:
    """Why `database` may be defined although the files' own values rule it out, or ""."""
    return find_unmet_condition(getattr(database.data, "branches", ()), conditions)


def _iter_pools(
    database: Value, conditions: Mapping[ast.AST, Value], diagnostics: Diagnostics
) -> Iterator[PoolSettings]:
    for option in iter_options(database):
        if isinstance(option.data, Dictionary):
            if option.data or option.data.unresolved_keys:
                pool = _read_database(
                    Options(option.data, option.location), conditions, diagnostics
                )
                yield add_session_timeouts(pool, [option])
        elif reason := get_reason(option):
            yield PoolSettings(
                "Django", Setting.create_unknown("DATABASES", option.location, reason)
            )


def _read_database(
    database: Options, conditions: Mapping[ast.AST, Value], diagnostics: Diagnostics
) -> PoolSettings:
    engine = " ".join(list_strings(database.get_value("ENGINE")))
    target = _read_target(database, engine)
    driver_options = database.get_nested("OPTIONS")
    for owner, key in ((database, "pool"), (database, "POOL"), (driver_options, "POOL")):
        if key in owner.items and (engine.startswith(("django.", "poolwarden.")) or not engine):
            summary = f"Django does not read the key {key!r} here, so no pool is configured."
            location = owner.items[key].location
            diagnostics.ignored_settings.append((location, summary, "Move it to OPTIONS['pool']."))

    # A project's own backend may extend one of these, which its options then show.
    names = list_strings(database.get_value("ENGINE"))
    is_custom = not all(name.startswith("django.") for name in names)
    doubt = "ENGINE has several possible values" if names[1:] else ""
    if "dj_db_conn_pool" in engine or (is_custom and "POOL_OPTIONS" in database.items):
        options = database.get_nested("POOL_OPTIONS")
        items = create_dictionary({key.lower(): value for key, value in options.items.items()})
        items.setdefault("pool_size", Value(10, options.location))
        pool = read_sqlalchemy_pool(Options(items, options.location), None)
        size = pool.max_size.add_uncertainty(doubt)
        return PoolSettings("django-db-connection-pool", size, target=target)
    if "geventpool" in engine or (is_custom and "MAX_CONNS" in driver_options.items):
        size = driver_options.get_count("MAX_CONNS", 4).add_uncertainty(doubt)
        return PoolSettings("django-db-geventpool", size, target=target)
    pool_value, options = driver_options.get_value("pool"), driver_options.get_nested("pool")
    absent = (o for o in iter_options(database.get_value("OPTIONS")) if o.data is MISSING)
    pool_value = merge_values([pool_value, *absent])
    is_pooled = any(get_truth(o) for o in iter_options(pool_value))
    if "poolwarden" in engine:
        pool = read_psycopg_pool(options, target)
        if pool_value.data is not True and _STOCK_POOL_OPTIONS.isdisjoint(options.items):
            max_size = Setting.create_default("max_size", _UNSIZED_MAX_SIZE, database.location)
            pool = PoolSettings(
                "", replace(max_size, uncertainty=get_reason(pool_value)), target=target
            )
        # Its keepalive prevents idle disconnects.
        return add_budget(replace(pool, library="Django, poolwarden", max_lifetime=None), options)
    if is_pooled:
        pool = replace(read_psycopg_pool(options, target), library="Django, psycopg_pool")
        causes = [
            _find_unmet_condition(o, conditions) for o in iter_options(pool_value) if get_truth(o)
        ]
        if get_truth(pool_value) is None and (all(causes) or not pool.max_size.is_resolved):
            reason = f"OPTIONS may enable a pool: {causes[0] or pool.max_size.uncertainty}"
            size = Setting("DATABASES", 1, pool.max_size.location, uncertainty=reason)
            return PoolSettings(NO_POOL["django"], size, target=target)
        if get_truth(pool_value) is None and not pool.max_size.uncertainty:
            size = replace(pool.max_size, uncertainty="the pool is enabled conditionally")
            pool = replace(pool, max_size=size)
        has_health_checks = get_truth(database.get_value("CONN_HEALTH_CHECKS")) is not False
        return replace(pool, validates_on_checkout=has_health_checks)
    size = Setting("DATABASES", 1, database.location)
    if reason := get_reason(pool_value):
        size = replace(size, uncertainty=f"OPTIONS may enable a pool: {reason}")
    return PoolSettings(NO_POOL["django"], size, target=target)


def _read_target(database: Options, engine: str) -> Target:
    url = database.items.get(URL_KEY)
    kind = get_server_kind(engine)
    target = select_target(url)
    if url and not database.get_text("HOST"):
        return target
    if kind is None and not get_reason(database.get_value("ENGINE")):
        if "sqlite" in engine or "spatialite" in engine or "dummy" in engine:
            return Target("embedded")
        if _OTHER_ENGINE.search(engine):
            return Target("other")
    kind = kind or (target.kind if target.kind in ("postgresql", "mysql") else None)
    target = create_target(
        kind, *(database.get_text(key) for key in ("HOST", "PORT", "NAME", "USER"))
    )
    host = database.get_value("HOST")
    if list_strings(host)[1:] and not get_reason(host):
        return replace(target, uncertainty="HOST has several possible values")
    return add_host_uncertainty(target, get_reason(host))
