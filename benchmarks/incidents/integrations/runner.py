"""The incident runner, with an integration between the application and the pool."""

import functools
import logging
import threading
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

from benchmarks.incidents import induce
from benchmarks.incidents.integrations import asynchronous, threaded
from benchmarks.incidents.integrations.adapters import DEFINITION, FIRST_QUERY, INTEGRATIONS
from benchmarks.incidents.runner import IncidentRunner

_SUBSTITUTES = {"export": "report"}  # no integration has the native pool's `query`


def silence_logs():
    logging.getLogger().addHandler(logging.NullHandler())


def run(name, incident, url):
    """None if the integration cannot have this incident."""
    kind = INTEGRATIONS[name]
    if incident.cause in kind.excluded_causes:
        return None
    if not kind.has_async and incident.variant in ("gather", "task_group"):
        incident = replace(incident, variant="transfer")
    return induce.run(incident, url, functools.partial(IntegrationRunner, kind))


class IntegrationRunner(IncidentRunner):
    def __init__(self, kind, incident, url):
        super().__init__(incident if kind.has_async else replace(incident, runtime="threads"), url)
        self.incident, self._arguments, self._numbers = incident, {}, count()
        self._module = threaded if self.is_threaded else asynchronous
        names = "name", "min_size", "max_size", "timeout", "multiplex"
        self._integration = kind(
            self, url, {name: getattr(self.pool.config, name) for name in names}
        )
        self.pool, self.shop = self._integration.pool, SimpleNamespace(over=threading.Event())
        self._views = self._module.requests(self._integration, self._arguments, self.shop.over)
        self._integration.serve(self._views)

    def find_line(self, name):
        name = _SUBSTITUTES.get(name, name)
        file, _, number = super().find_line(name).partition(":")
        rule = None if name == "charge_card" else self._integration.get_call_site_rule(name)
        if rule == DEFINITION:
            return f"{file}:{self._views[name].__code__.co_firstlineno}"
        return f"{file}:{int(number) + (rule == FIRST_QUERY)}"

    def record_error(self, error):
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if not hasattr(error, "diagnosis"):
            self.errors.append(error)
        elif not self.refusal.done():
            self.refusal.set_result(error)

    async def close(self):
        self._arguments.clear()  # Django opens a new pool for the waiters, who must not carry on
        await super().close()
        self._integration.close()

    async def _request(self, request, args):
        self._arguments[request_id := next(self._numbers)] = args
        try:
            await self._integration.send(_SUBSTITUTES.get(request, request), request_id)
        except Exception as error:
            self.record_error(error)
