"""HikariCP's effective settings among Spring's properties."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches

from poolwarden.tools.audit.entries import MAX_POOLS, Entry, find_session_timeout
from poolwarden.tools.audit.environment import Environment
from poolwarden.tools.audit.parsers.spring_files import canonicalize_name
from poolwarden.tools.audit.settings import (
    UNLIMITED,
    Diagnostics,
    Location,
    PoolSettings,
    Setting,
)
from poolwarden.tools.audit.targets import UNRESOLVED, parse_target
from poolwarden.tools.common.errors import InputError

_OPTIONS = (
    "maximum-pool-size",
    "minimum-idle",
    "connection-timeout",
    "idle-timeout",
    "max-lifetime",
    "keepalive-time",
    "leak-detection-threshold",
)
_OPTION_KEYS = {canonicalize_name(option): option for option in _OPTIONS}
_IDENTIFYING_KEYS = {*_OPTION_KEYS, "jdbcurl", "url"}
# The remaining setters of HikariConfig and HikariDataSource.
_OTHER_OPTIONS = re.compile(
    "allowpoolsuspension|autocommit|catalog|connectioninitsql|connectiontestquery|credentials.*"
    "|datasource.*|driverclassname|exceptionoverride.*|healthcheck.*|initializationfail.*"
    "|isolateinternalqueries|jdbcurl|logintimeout|logwriter|metric.*|password|poolname|readonly"
    "|registermbeans|scheduledexecutor|schema|threadfactory|transactionisolation|username"
    "|validationtimeout"
)
_BOOT = "spring.datasource"
# dynamic-datasource-spring-boot-starter has shared options, and two spellings of its own.
_DYNAMIC = f"{_BOOT}.dynamic"
_DYNAMIC_ALIASES = {"maximumpoolsize": "maxpoolsize", "minimumidle": "minidle"}
_NESTED_SUFFIX = re.compile(r"\.(?:hikari|configuration)$")
# Thread pools and HTTP clients have options of the same names.
_DATA_SOURCE = re.compile(r"datasource|hikari|database|jdbc|\bdb\b")
_NOT_HIKARI = re.compile(r"datasourceproperties|tomcat|dbcp|oracleucp|druid|c3p0|flyway|liquibase")
_OTHER_POOL_SIZES = ("maxactive", "maxtotal", "maxpoolsize")
_PLACEHOLDER = re.compile(r"\$\{([^${}:]*)(?::([^{}]*))?\}")


def is_pool_key(key: str) -> bool:
    return ".hikari." in key or key.rpartition(".")[2] in _IDENTIFYING_KEYS


def read_hikari_pools(
    properties: Mapping[str, Entry],
    pool_keys: Sequence[str],
    environment: Environment,
    diagnostics: Diagnostics,
) -> list[PoolSettings]:
    """`pool_keys` are the keys of `properties` that `is_pool_key` accepts."""
    entries = {key: properties[key] for key in pool_keys}
    data_sources: dict[str, Entry] = {}
    for key, entry in entries.items():
        if problem := _describe_ignored_key(key, entry, properties):
            diagnostics.ignored_settings.append((entry.location, *problem))
            data_sources.setdefault(key.rpartition(".hikari.")[0] or _BOOT, entry)
        elif (prefix := _get_data_source(key, entry)) is not None:
            data_sources.setdefault(prefix, entry)
    if any(prefix.startswith(f"{_DYNAMIC}.") for prefix in data_sources):
        data_sources.pop(_DYNAMIC, None)
    # A top-level YAML anchor that data sources copy their options from is not a data source.
    copied = {entry.location for key, entry in entries.items() if key.count(".") > 1}
    data_sources = {
        prefix: entry
        for prefix, entry in data_sources.items()
        if "." in prefix or entry.location not in copied or f"{prefix}.url" in properties
    }
    if len(data_sources) > MAX_POOLS:
        location = next(iter(data_sources.values())).location
        raise InputError(f"{location}: over {MAX_POOLS:,} pools")
    return [
        _DataSource(properties, environment, prefix, entry, diagnostics).read_settings()
        for prefix, entry in data_sources.items()
    ]


def _get_data_source(key: str, entry: Entry) -> str | None:
    """The prefix of the data source that `key` configures."""
    prefix, _, option = key.rpartition(".")
    if prefix == f"{_BOOT}.hikari" or key == f"{_BOOT}.url":
        return _BOOT
    if not prefix:
        # A bare hikari.properties. The other option names are too common to identify it.
        return "" if option in ("maximumpoolsize", "jdbcurl", "leakdetectionthreshold") else None
    if option not in _IDENTIFYING_KEYS or _NOT_HIKARI.search(prefix):
        return None
    if option == "url":
        is_pool = "jdbc:" in entry.text or ("datasource" in prefix and "://" not in entry.text)
    else:
        is_pool = option == "jdbcurl" or bool(_DATA_SOURCE.search(prefix))
    return _NESTED_SUFFIX.sub("", prefix) if is_pool else None


def _describe_ignored_key(
    key: str, entry: Entry, properties: Mapping[str, Entry]
) -> tuple[str, str] | None:
    """The summary and the remedy, if `key` looks like a pool setting but has no effect."""
    prefix, _, option = key.rpartition(".")
    if prefix.endswith(".hikari") and not prefix.startswith(_DYNAMIC):
        if option in _OPTION_KEYS or _OTHER_OPTIONS.fullmatch(option):
            return None
        matches = get_close_matches(option[:60], _OPTION_KEYS, 1)
        remedy = f"Rename it to {_OPTION_KEYS[matches[0]]}." if matches else "Remove it."
        return f"{entry.name} is not a HikariCP setting, so it has no effect.", remedy
    if option not in _OPTION_KEYS or f"{prefix}.jdbcurl" in properties:
        return None
    if prefix == _BOOT or get_close_matches(prefix[:60], [f"{_BOOT}.hikari"], 1, 0.94):
        remedy = f"Rename it to {_BOOT}.hikari.{_OPTION_KEYS[option]}."
        return f"Spring ignores {entry.name}, so the pool keeps its default.", remedy
    return None


class _DataSource:
    def __init__(
        self,
        properties: Mapping[str, Entry],
        environment: Environment,
        prefix: str,
        first_entry: Entry,
        diagnostics: Diagnostics,
    ) -> None:
        self._properties = properties
        self._environment = environment
        self._diagnostics = diagnostics
        self._location = Location(first_entry.location.path)
        self._prefix = f"{prefix}." if prefix else ""
        self._is_dynamic = prefix.startswith(_DYNAMIC)
        self._option_prefixes = [f"{self._prefix}hikari.", f"{self._prefix}configuration."]
        if self._is_dynamic:
            self._option_prefixes.append(f"{_DYNAMIC}.hikari.")
        elif prefix != _BOOT or f"{_BOOT}.jdbcurl" in properties:
            self._option_prefixes.append(self._prefix)
        written = first_entry.name.rpartition(".")[0]
        self._display_prefix = f"{written}." if written and prefix else ""
        if prefix == _BOOT and f"{_BOOT}.jdbcurl" not in properties:
            self._display_prefix = f"{_BOOT}.hikari."

    def read_settings(self) -> PoolSettings:
        url = self._get_text([*self._option_prefixes, self._prefix], "jdbcurl", "url")
        target = parse_target(_PLACEHOLDER.sub(UNRESOLVED, url))
        pool_type = self._get_text([self._prefix], "type")
        if "." in pool_type and "hikari" not in pool_type.lower():
            return PoolSettings(
                pool_type.rpartition(".")[2], self._read_other_size(), target=target
            )

        size = self._read_count("maximum-pool-size", 1) or self._get_default(
            "maximum-pool-size", 10
        )
        min_size = self._read_count("minimum-idle", 0)
        if min_size is None or min_size.value > size.value:
            min_size = min_size or self._get_default("minimum-idle", 0)
            min_size = replace(min_size, value=size.value, remark="it follows the pool's size")

        # HikariCP replaces out-of-range values, and only logs a warning.
        lifetime = self._read_duration("max-lifetime", 1800)
        if lifetime.value < 30:
            lifetime = replace(lifetime, value=1800, remark="HikariCP ignores one under 30 s")
        idle_timeout = self._read_duration("idle-timeout", 600)
        if idle_timeout.value < 10:
            remark = "HikariCP ignores one under 10 s"
            idle_timeout = replace(idle_timeout, value=600, remark=remark)
        keepalive = self._read_duration("keepalive-time", UNLIMITED)
        if keepalive.remark:
            remark = "unset: off in older HikariCP, 2 min in the latest"
            keepalive = replace(keepalive, remark=remark)
        elif keepalive.value != UNLIMITED and not 30 <= keepalive.value < lifetime.value:
            remark = "HikariCP ignores one under 30 s or not below max-lifetime"
            keepalive = replace(keepalive, value=UNLIMITED, remark=remark)
        leak_threshold = self._read_duration("leak-detection-threshold", UNLIMITED)
        if leak_threshold.value != UNLIMITED and not 2 <= leak_threshold.value <= lifetime.value:
            remark = "HikariCP ignores one under 2 s or over max-lifetime"
            leak_threshold = replace(leak_threshold, value=UNLIMITED, remark=remark)

        keys = ("connectioninitsql", "datasourceproperties.options")
        session_text = " ".join([url, *(self._get_text(self._option_prefixes, k) for k in keys)])
        return PoolSettings(
            "HikariCP",
            size,
            min_size,
            self._read_duration("connection-timeout", 30),
            idle_timeout,
            lifetime,
            keepalive,
            leak_threshold,
            find_session_timeout("statement_timeout", session_text, self._location),
            find_session_timeout(
                "idle_in_transaction_session_timeout", session_text, self._location
            ),
            format_duration=_format_milliseconds,
            min_keepalive=30,
            target=target,
        )

    def _read_other_size(self) -> Setting:
        prefixes = [f"{self._prefix}{name}." for name in ("tomcat", "dbcp2", "druid", "oracleucp")]
        if entry := self._find_entry(prefixes, *_OTHER_POOL_SIZES):
            return replace(entry, text=self._resolve_text(entry.text)).parse_count_or_unknown(1)
        return Setting.create_unknown("pool size", self._location, "the pool is not HikariCP")

    def _get_default(self, option: str, value: float) -> Setting:
        if not self._prefix:
            option = re.sub("-(.)", lambda letter: letter[1].upper(), option)
        return Setting.create_default(self._display_prefix + option, value, self._location)

    def _find_entry(self, prefixes: Sequence[str], *keys: str) -> Entry | None:
        entries = (self._properties.get(prefix + key) for prefix in prefixes for key in keys)
        return next(filter(None, entries), None)

    def _get_text(self, prefixes: Sequence[str], *keys: str) -> str:
        entry = self._find_entry(prefixes, *keys)
        return self._resolve_text(entry.text) if entry else ""

    def _get_option(self, option: str) -> Entry | None:
        key = canonicalize_name(option)
        alias = _DYNAMIC_ALIASES.get(key, key) if self._is_dynamic else key
        entry = self._find_entry(self._option_prefixes, key, alias)
        if entry is None:
            return None
        text = self._resolve_text(entry.text).strip()
        if reference := _PLACEHOLDER.fullmatch(entry.text.strip()):
            if variable := self._get_variable(reference[1]):
                entry = replace(variable, name=entry.name)
            else:
                entry = replace(entry, uncertainty=self._environment.get_uncertainty(reference[1]))
        if unset := _PLACEHOLDER.search(text):
            problem = f"has no value: set {unset[1]} in the environment, or give a default"
            raise entry.create_error(problem)
        if re.search(r"\s#", text):
            problem = "is not a number: in .properties, a comment needs a line of its own"
            raise entry.create_error(problem)
        may_be_secret = entry.may_be_secret or text != entry.text.strip()
        text = re.sub(r"(?<=\d)_(?=\d)", "", text)
        return replace(entry, text=text, may_be_secret=may_be_secret) if text else None

    def _read_count(self, option: str, minimum: int) -> Setting | None:
        entry = self._get_option(option)
        return entry.parse_count(minimum) if entry else None

    def _read_duration(self, option: str, default: float) -> Setting:
        entry = self._get_option(option)
        if entry is None or UNRESOLVED in entry.text:
            return self._get_default(option, default)
        setting = entry.parse_duration("ms")
        if not entry.text.isdigit():
            self._diagnostics.notes.append(
                f"{entry.location}: HikariCP takes {option} as whole milliseconds, with no unit."
            )
        return setting

    def _get_variable(self, name: str) -> Entry | None:
        get_variable = self._environment.get_variable
        return get_variable(name) or get_variable(re.sub(r"[.-]", "_", name).upper())

    def _resolve_text(self, text: str) -> str:
        """Fill `${NAME:default}` from the environment, then other properties, then the default."""

        def resolve_placeholder(match: re.Match[str]) -> str:
            name, default = match[1], match[2]
            if entry := self._get_variable(name) or self._properties.get(canonicalize_name(name)):
                return entry.text[:2000]
            return match[0] if default is None else default

        for _ in range(10):
            text = _PLACEHOLDER.sub(resolve_placeholder, text[:2000])
        return text


def _format_milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.0f}"
