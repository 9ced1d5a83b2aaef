"""Decides what each pool of the program becomes: replaced, observed, or left alone."""

import functools
import logging
import sys
from collections.abc import Mapping
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import Any, Final

from poolwarden.launcher.import_hooks import register_hooks
from poolwarden.launcher.settings import Settings, decode_settings, override_options

# The release series whose internals the adapters and observers use, as in pyproject.toml.
SUPPORTED_SERIES: Final = {
    "aiosqlite": "0.22",
    "asyncmy": "0.3",
    "asyncpg": "0.32",
    "django": "6.1",
    "psycopg": "3.3",
    "psycopg_pool": "3.3",
    "pymysql": "1.2",
    "sqlalchemy": "2.1",
}
_SQLALCHEMY_DIALECTS: Final = ("postgresql", "mysql", "mariadb", "sqlite")
# For `--metrics auto`: an exporter is started once the program has a pool and imports its library.
_METRICS_MODULES: Final = {
    "prometheus": "prometheus_client",
    "opentelemetry": "opentelemetry.sdk.metrics",
}
_logger: Final = logging.getLogger("poolwarden")


class Activation:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._claims: dict[object, object] = {}

    def select_class(
        self, library: str, requested_class: type, is_stock: bool, args: Any, kwargs: Any
    ) -> type:
        """Return the class to instantiate. `is_stock` is false for a subclass of the library's."""
        if self._settings.is_observing:
            if self._is_supported(library):
                install = import_module(f"poolwarden.observers.{library}").install
                if self._claim(install):
                    install()
        elif is_stock and self._is_supported(library):
            return self._find_replacement(library, requested_class, args, kwargs) or requested_class
        return requested_class

    def enable_django(self) -> None:
        """Django's own pool is psycopg_pool's, so observing it needs nothing here."""
        from django.conf import settings

        if self._settings.is_observing:
            if not any(each.get("OPTIONS", {}).get("pool") for each in settings.DATABASES.values()):
                self._warn('Django has no OPTIONS["pool"], so there is no pool to observe')
            return
        if not self._is_supported("django"):
            return
        engines = [each.get("ENGINE") or "dummy" for each in settings.DATABASES.values()]
        if all(engine.endswith(("sqlite3", "spatialite", "dummy")) for engine in engines):
            return
        if not all("mysql" in engine for engine in engines) and find_spec("psycopg"):
            if not find_spec("psycopg_pool"):
                self._warn("Django is not pooled: pip install 'poolwarden[django]'")
                return
            if not self._is_supported("psycopg_pool"):
                return
        import_module("poolwarden.django.installation").enable_pooling()

    def prepare_pool(self, options: Mapping[str, Any]) -> Mapping[str, Any]:
        """Called for each new `BasePool`. Returns the options that it is to use."""
        import_module("poolwarden.watch").enable()
        if self._claim("metrics"):
            if (choice := self._settings.metrics) == "auto":
                register_hooks(
                    {
                        module: functools.partial(self._start_exporter, name)
                        for name, module in _METRICS_MODULES.items()
                    }
                )
            elif choice != "none":
                self._start_exporter(choice)
        return override_options(options, self._settings.options)

    def _start_exporter(self, name: str, library: object = None) -> None:
        module_name = f"poolwarden.telemetry.{name}"
        if library is not None and module_name in sys.modules:  # the program starts it itself
            return
        try:
            import_module(module_name).export()
        except Exception as error:
            self._warn(f"metrics are not exported to {name}: {error}")

    def _find_replacement(self, library: str, stock_class: Any, args: Any, kwargs: Any) -> Any:
        adapter = import_module(f"poolwarden.{library}")
        if library != "sqlalchemy":
            return getattr(adapter, stock_class.__name__)
        from poolwarden.adapter_api.extension import ASYNC_DRIVERS
        from poolwarden.sqlalchemy.settings import ConnectTarget

        # Without a dialect, the pool is not an engine's and may contain anything.
        dialect = kwargs.get("dialect")
        if dialect is None or not args or ConnectTarget.from_creator(args[0]).is_in_memory(dialect):
            return None
        if dialect.name not in _SQLALCHEMY_DIALECTS or (
            dialect.is_async and dialect.driver not in ASYNC_DRIVERS
        ):
            self._warn(f"{dialect.name}+{dialect.driver} is not supported, and keeps its own pool")
            return None
        if dialect.driver in SUPPORTED_SERIES and not self._is_supported(dialect.driver):
            return None
        return adapter.AsyncWardenPool if stock_class._is_asyncio else adapter.WardenPool

    def _is_supported(self, library: str) -> bool:
        if library == "psycopg_pool" and not self._is_supported("psycopg"):
            return False
        version, series = _read_version(library), SUPPORTED_SERIES[library]
        if not (is_supported := f"{version}.".startswith(f"{series}.")):
            self._warn(f"{library} {version} is left unchanged: the supported series is {series}")
        return is_supported

    def _warn(self, message: str) -> None:
        if self._claim(message):
            _logger.warning("poolwarden run: %s", message)

    def _claim(self, key: object) -> bool:
        """Return True for only the first call with `key`, from any thread."""
        token = object()
        return self._claims.setdefault(key, token) is token


@functools.cache
def _read_version(library: str) -> str:
    try:
        return metadata.version(library)
    except metadata.PackageNotFoundError:
        return "of an unknown version"


@functools.cache
def get_activation(settings_text: str) -> Activation:
    return Activation(decode_settings(settings_text))
