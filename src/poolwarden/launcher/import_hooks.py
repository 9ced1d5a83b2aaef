"""Calls a function after a module is imported, without importing that module."""

import sys
from importlib.util import find_spec

TYPE_CHECKING = False  # `typing` would add to the start-up of every process
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

    type Hook = Callable[[Any], object]


class _HookedLoader:
    def __init__(self, loader: Any, hook: Hook) -> None:
        self._loader, self._hook = loader, hook

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        if module.__spec__.loader is self:
            module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._hook(module)


class _HookFinder:
    def __init__(self, hooks: dict[str, Hook]) -> None:
        self._hooks = hooks
        self._pending_names: set[str] = set()

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in self._hooks or name in self._pending_names:
            return None
        self._pending_names.add(name)
        try:
            spec: Any = find_spec(name)  # through the other finders, an APM agent's included
        finally:
            self._pending_names.discard(name)
        if spec is not None and spec.loader is not None:
            spec.loader = _HookedLoader(spec.loader, self._hooks[name])
        return spec  # type: ignore[no-any-return]


def register_hooks(hooks: dict[str, Hook]) -> None:
    """Call `hooks[name](module)` after each import of `name`, and now if it is imported."""
    sys.meta_path.insert(0, _HookFinder(hooks))
    for name, hook in hooks.items():
        if name in sys.modules:
            hook(sys.modules[name])
