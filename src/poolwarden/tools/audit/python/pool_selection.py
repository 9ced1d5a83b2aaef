"""Selects, from the recorded constructor calls, the pools that one process holds at once."""

import ast
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from poolwarden.tools.audit.environment import REPLACEABLE_REASON
from poolwarden.tools.audit.python.flask_settings import read_flask_pools
from poolwarden.tools.audit.python.interpreter import Interpreter
from poolwarden.tools.audit.python.lifetimes import (
    count_providers,
    find_attribute_target,
    find_global_target,
    find_module_target,
    find_subcommand,
    find_transient_use,
    is_plain_function,
    is_run_for_each_request,
    is_singleton,
    is_temporary_engine,
    list_uses,
)
from poolwarden.tools.audit.python.modules import FunctionNode, ModuleIndex
from poolwarden.tools.audit.python.pool_calls import (
    NO_POOL,
    is_pool_constructor,
    read_pool_call,
)
from poolwarden.tools.audit.python.pool_search import (
    list_unbound_extensions,
)
from poolwarden.tools.audit.python.request_paths import find_null_pool_usage
from poolwarden.tools.audit.python.values import (
    Call,
    Instance,
    find_unmet_condition,
    get_last_name,
    get_reason,
)
from poolwarden.tools.audit.settings import PoolSettings, Setting
from poolwarden.tools.audit.targets import UNRESOLVED, is_local

type _PoolCalls = dict[object, tuple[Call, PoolSettings]]

_URL_PARAMETERS = ("url", "dsn", "conninfo", "source")
_ENTRY_FUNCTIONS = ("create_app", "make_app", "main")
_ASGI_APPLICATIONS = ("FastAPI(", "Starlette(", "Litestar(", "Quart(", "Sanic(")
_URL_NAME = re.compile(r"(?i)(?:^|_)(?:url|uri|dsn|host)$")
_SUBCOMMAND = ast.Pass()
"""Stands for the condition that selects a subcommand."""
_CONFIGURATION_REASON = re.compile(
    rf"no file sets |{REPLACEABLE_REASON.pattern}|\.(?:config|settings)\b"
)


@dataclass(frozen=True)
class PoolSelector:
    interpreter: Interpreter
    root: Path
    modules: set[Path]
    entry_paths: Sequence[Path]
    arguments: Sequence[str]
    has_django_pools: bool
    is_task_worker: bool

    @property
    def _index(self) -> ModuleIndex:
        return self.interpreter.index

    def select_pools(self) -> list[PoolSettings]:
        pools: _PoolCalls = {}
        # Only one subcommand runs at a time, as does only one arm of a condition.
        subcommands: dict[str, int] = {}
        run_time_calls: set[Call] = set()
        replaced_calls = self._find_replaced_calls()
        for node, calls in list(self.interpreter.calls.items()):
            calls = [call for call in calls if is_pool_constructor(call.name)]
            if not calls:
                continue
            location = calls[0].location
            path = Path(location.path)
            if location in list_unbound_extensions(self._index, path):
                continue
            function = self._index.find_function(path, location.line)
            subcommand = ""
            if function and not any(call.is_import_time for call in calls):
                subcommand = find_subcommand(function, path, self._index, self.modules)
                if self._is_disabled(function):
                    continue
            if subcommand and self._is_other_subcommand(subcommand, path):
                continue
            if function and (reason := self._get_exclusion_reason(node, function, path)):
                self._index.tree.diagnostics.add_unknown(
                    f"this pool was not counted: {reason}", location
                )
                continue
            for call in calls:
                if call in replaced_calls:
                    continue
                if subcommand:
                    arm = _SUBCOMMAND, subcommands.setdefault(subcommand, len(subcommands))
                    call = replace(call, branches=(*call.branches, arm))
                for key, pool in self._read_call(node, call, function):
                    if key not in pools or rank_pool(pool) > rank_pool(pools[key][1]):
                        pools[key] = call, replace(pool, origin=call.location)
                    is_shared = function and is_singleton(node, function)
                    if not is_shared and _has_run_time_url(call, pool):
                        run_time_calls.add(call)
        if self.is_task_worker:
            pools = self._omit_factory_variants(pools)
        ranked = sorted(pools.values(), key=lambda pair: rank_pool(pair[1]), reverse=True)
        has_main_pool = self.has_django_pools or any(c not in run_time_calls for c, _ in ranked)
        selected: list[tuple[Call, PoolSettings]] = []
        for call, pool in ranked:
            if has_main_pool and call in run_time_calls:
                is_counted = any(
                    c.location == call.location and c not in run_time_calls for c, _ in ranked
                )
                url = call.get_argument(0, *_URL_PARAMETERS)
                is_repetition = is_counted and url and "the parameter" in get_reason(url)
                if pool.target.kind != "other" and not is_repetition:
                    message = "this pool was not counted: its URL is given at run time"
                    self._index.tree.diagnostics.add_unknown(message, call.location)
            elif not any(_are_exclusive(call, other) for other, _ in selected):
                selected.append((call, pool))
        selected.sort(key=lambda pair: (pair[0].location, pair[1].max_size.value))
        return self._omit_background_engines(list(self._iter_enabled_pools(selected)))

    def _omit_factory_variants(self, pools: _PoolCalls) -> _PoolCalls:
        """A factory that gives a worker a `NullPool` engine has its bounded ones for servers."""
        factories = {c.location for c, pool in pools.values() if pool.max_size.name == "NullPool"}
        selected: _PoolCalls = {}
        for key, (call, pool) in pools.items():
            is_variant = call.location in factories and pool.max_size.name != "NullPool"
            if is_variant and not call.is_import_time:
                message = "a worker's NullPool engine was counted, but not this call's other pools"
                self._index.tree.diagnostics.add_unknown(message, call.location)
            else:
                selected[key] = call, pool
        return selected

    def _iter_enabled_pools(self, pools: list[tuple[Call, PoolSettings]]) -> Iterator[PoolSettings]:
        """Beside an unconditional pool, one behind an optional URL is omitted or uncertain."""
        conditions = self.interpreter.conditions
        guards = [tuple(b for b in call.branches if _is_url_test(b[0])) for call, _ in pools]
        for guard, (call, pool) in zip(guards, pools, strict=True):
            if not guard or all(guards):
                yield pool
            elif cause := find_unmet_condition(guard, conditions):
                message = f"this pool is created conditionally, and was not counted: {cause}"
                self._index.tree.diagnostics.add_unknown(message, call.location)
            else:
                cause = get_reason(conditions[guard[-1][0]]) or "its URL may be unset"
                reason = f"the pool is created conditionally: {cause}"
                yield replace(pool, max_size=pool.max_size.add_uncertainty(reason))

    def _omit_background_engines(self, pools: list[PoolSettings]) -> list[PoolSettings]:
        """An ASGI application with a bounded pool may import a `NullPool` engine for its tasks."""
        bounded = [pool for pool in pools if pool.max_size.name != "NullPool"]
        is_worker = self.is_task_worker or "worker" in self.arguments
        if is_worker or not self.entry_paths or len(bounded) in (0, len(pools)):
            return pools
        if self.modules.isdisjoint(self._index.search_text(*_ASGI_APPLICATIONS)):
            return pools
        usage = find_null_pool_usage(self._index, self.modules)
        for pool in pools:
            if usage == "unknown" and pool not in bounded:
                message = "this pool was not counted: no request handler was found to use it"
                self._index.tree.diagnostics.add_unknown(message, pool.max_size.location)
        return pools if usage == "requests" else bounded

    def _find_replaced_calls(self) -> set[Call]:
        """All but the largest of the calls that assign the same attribute of one object.

        A function that is run without its caller repeats objects that an import has created.
        """
        groups: dict[object, list[Call]] = {}
        imported: dict[ast.Call | None, int] = {}
        for call in (call for calls in self.interpreter.calls.values() for call in calls):
            if call.is_import_time and (origin := getattr(call.receiver, "origin", None)):
                imported[origin] = id(call.receiver)
        for node, calls in self.interpreter.calls.items():
            for call in calls:
                if not call.receiver or not is_pool_constructor(call.name):
                    continue
                function = self._index.find_function(Path(call.location.path), call.location.line)
                if function and (attribute := find_attribute_target(node, function)):
                    owner = id(call.receiver)
                    if not call.is_import_time and isinstance(call.receiver, Instance):
                        owner = imported.get(call.receiver.origin, owner)
                    groups.setdefault((owner, attribute), []).append(call)

        def rank_call(call: Call) -> tuple[object, ...]:
            pool = read_pool_call(call)
            return *rank_pool(pool), bool(pool.target.addresses), call.is_import_time

        return {
            call
            for calls in groups.values()
            for call in sorted(calls, key=rank_call, reverse=True)[1:]
        }

    def _read_call(
        self, node: ast.Call, call: Call, function: FunctionNode | None
    ) -> Iterator[tuple[object, PoolSettings]]:
        """Each pool, with a key that is equal for the calls that yield one and the same pool."""
        is_flask = call.name.startswith("flask_sqlalchemy")
        if is_flask:
            pools = list(read_flask_pools(call, self.interpreter, self.modules, self.root))
        else:
            provider_count = count_providers(function, self._index, self.modules) if function else 0
            pools = [read_pool_call(call)] * max(provider_count, 1)
        for number, pool in enumerate(pools):
            url = call.get_argument(0, *_URL_PARAMETERS)
            if (function and (name := find_global_target(node, function))) or (
                not function
                and call.branches
                and (module := self._index.parse_module(Path(call.location.path)))
                and (name := find_module_target(node, module))
            ):
                yield (call.location.path, name, number), pool
            elif (
                function
                and pool.library == "SQLAlchemy"
                and not (is_flask or call.is_import_time)
                and is_run_for_each_request(function, self._index, self.modules)
            ):
                size = Setting("an engine for each request", 1, call.location)
                yield node, PoolSettings(NO_POOL["sqlalchemy"], size, target=pool.target)
            else:  # a cached factory is called many times with the same arguments
                if function and pool.library == "SQLAlchemy" and not is_flask:
                    pool = self._mark_transient_use(pool, function)
                origin = url and url.location
                is_per_instance = function and find_attribute_target(node, function)
                owner = getattr(call.receiver, "origin", None) if is_per_instance else None
                key = node, number, pool.max_size, pool.target, origin, call.repetition, owner
                yield key, pool

    def _mark_transient_use(self, pool: PoolSettings, function: FunctionNode) -> PoolSettings:
        if use := find_transient_use(function, self._index, self.modules):
            reason = f"{use} creates another engine each time that it runs"
            return replace(pool, max_size=replace(pool.max_size, uncertainty=reason))
        return pool

    def _is_disabled(self, function: FunctionNode) -> bool:
        """Whether each use of `function` is under a condition that the files make false."""
        name = function.name
        is_entry = name in _ENTRY_FUNCTIONS or any(name in word for word in self.arguments)
        if is_entry or function.decorator_list or name.startswith("__") or not self._disabled_nodes:
            return False
        modules = (
            self._index.parse_module(p) for p in self._index.search_text(name) if p in self.modules
        )
        uses = [node for module in modules if module for node in list_uses(module).get(name, ())]
        return bool(uses) and self._disabled_nodes.issuperset(uses)

    @cached_property
    def _disabled_nodes(self) -> set[ast.AST]:
        roots = self.interpreter.list_disabled_statements()
        return {node for root in roots for node in ast.walk(root)}

    def _get_exclusion_reason(self, node: ast.Call, function: FunctionNode, path: Path) -> str:
        """Why the pool that `node` creates holds no connections while the service runs, or ""."""
        if is_temporary_engine(node, function):
            return "it lives for only one function call"
        name = function.name
        is_library = (
            is_plain_function(function) and self.entry_paths and path not in self.entry_paths
        )
        if is_library and self._index.count_text(name, self.modules) == 1:
            return f"the service never refers to {name}()"
        return ""

    def _is_other_subcommand(self, name: str, path: Path) -> bool:
        """A command that no word names may still be the only one, which needs no name."""
        words = {word.replace("-", "_") for word in self.arguments}
        name = name.replace("-", "_")
        if (
            not words
            or UNRESOLVED in "".join(words)
            or not words.isdisjoint({name, name.removesuffix("_command")})
        ):
            return False
        text = self._index.get_text(path)
        return (path.parent.name == "commands" and "BaseCommand" in text) or text.count(
            ".command"
        ) > 1


def rank_pool(pool: PoolSettings) -> tuple[bool, float, bool]:
    """Orders alternatives by how many server connections they can open."""
    return pool.target.kind != "embedded", pool.max_size.value, not is_local(pool.target)


def _has_run_time_url(call: Call, pool: PoolSettings) -> bool:
    """Whether a function takes the URL from its data, such as a user's registered data source.

    An application sizes its own pool, or takes the URL from its configuration.
    """
    url = call.get_argument(0, *_URL_PARAMETERS)
    reason = get_reason(url) if url else ""
    if reason and call.is_in_loop and not pool.target.addresses:
        return True
    return (
        (bool(reason) or "creator" in call.keywords)
        and not (call.is_import_time or pool.target.addresses or pool.target.kind == "embedded")
        and not _CONFIGURATION_REASON.search(reason)
        and {"pool_size", "max_size", "maxsize"}.isdisjoint(call.keywords)
    )


def _is_url_test(node: ast.AST) -> bool:
    """Whether `node` branches on the presence of a URL or a host."""
    if not isinstance(node, ast.If | ast.IfExp):
        return False
    test = node.test
    match test:
        case ast.Compare(left=operand, comparators=[ast.Constant(value=None)]):
            test = operand
        case ast.UnaryOp(operand=operand) | ast.NamedExpr(target=operand):
            test = operand
    return bool(_URL_NAME.search(get_last_name(test)))


def _are_exclusive(first: Call, second: Call) -> bool:
    arms = dict(first.branches)
    return any(arms.get(node, arm) != arm for node, arm in second.branches)
