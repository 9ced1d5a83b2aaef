"""Hooks the constructors of the libraries' pools, as the program imports each library."""

import os

from poolwarden.launcher.import_hooks import register_hooks

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

BOOTSTRAP_DIRECTORY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bootstrap")
SETTINGS_VARIABLE = "_POOLWARDEN_RUN"  # JSON, from `settings.encode_settings`


def build_python_path(python_path: str) -> str:
    """Return `python_path` with the bootstrap directory first."""
    entries = python_path.split(os.pathsep) if python_path else []
    others = (entry for entry in entries if entry != BOOTSTRAP_DIRECTORY)
    return os.pathsep.join([BOOTSTRAP_DIRECTORY, *others])


def install_hooks() -> None:
    if not (settings_text := os.environ.get(SETTINGS_VARIABLE)):
        return

    def load_activation() -> Any:
        # Imported by name, because it imports this module and most of the package.
        module = __import__("poolwarden.launcher.activation", fromlist=["get_activation"])
        return module.get_activation(settings_text)

    def prepare_pool(options: Any) -> Any:
        return load_activation().prepare_pool(options)

    def hook_pools(library: str, *pool_classes: type) -> None:
        def create_instance(requested_class: type, /, *args: Any, **kwargs: Any) -> Any:
            is_stock = requested_class in pool_classes
            activation = load_activation()
            return object.__new__(
                activation.select_class(library, requested_class, is_stock, args, kwargs)
            )

        for pool_class in pool_classes:
            _replace_constructor(pool_class, create_instance)

    def hook_django(module: Any) -> None:
        stock_setup = module.setup

        def setup(*args: Any, **kwargs: Any) -> Any:
            load_activation().enable_django()
            return stock_setup(*args, **kwargs)

        module.setup = setup

    register_hooks(
        {
            "asyncpg.pool": lambda module: hook_pools("asyncpg", module.Pool),
            "django": hook_django,
            "opentelemetry.instrumentation.auto_instrumentation": _hook_opentelemetry,
            "poolwarden.base_pool": lambda module: module.add_options_hook(prepare_pool),
            "psycopg_pool": lambda module: hook_pools(
                "psycopg_pool", module.ConnectionPool, module.AsyncConnectionPool
            ),
            "sqlalchemy.pool.impl": lambda module: hook_pools(
                "sqlalchemy", module.QueuePool, module.AsyncAdaptedQueuePool
            ),
        }
    )


def _replace_constructor(pool_class: Any, create_instance: Any) -> None:
    """Unlike a replaced class, `__new__` applies to every name under which it was imported."""

    def create(*args: Any, **kwargs: Any) -> Any:
        return create_instance(*args, **kwargs)

    create.__wrapped__ = pool_class.__init__  # type: ignore[attr-defined]  # for inspect.signature
    pool_class.__new__ = staticmethod(create)


def _hook_opentelemetry(module: Any) -> None:
    """`opentelemetry-instrument` puts its own sitecustomize first, and that one runs no other."""
    execute = getattr(module, "execl", None)

    def execute_with_bootstrap(*arguments: Any) -> None:
        os.environ["PYTHONPATH"] = build_python_path(os.environ.get("PYTHONPATH", ""))
        execute(*arguments)  # type: ignore[misc]

    if execute is not None:
        module.execl = execute_with_bootstrap
