"""The demo's parts. Every figure and diagnosis comes from the pool, or is labelled as simulated."""

import contextlib
import inspect
import logging
import signal
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Final, NamedTuple

from poolwarden.cli.demo import environment, shop
from poolwarden.cli.demo.display import Display
from poolwarden.cli.demo.load import LoadResult, run_load
from poolwarden.config import Config
from poolwarden.tools.simulation import world
from poolwarden.tools.simulation.scenario import Scenario, Traffic

_POOL_SIZE: Final = 4
_MAX_POOL_SIZE: Final = 20


class _IdleHolder(NamedTuple):
    """A fault that multiplexing absorbs unless its holder is pinned."""

    label: str
    reading_handler: str
    writing_handler: str
    fix: str
    traffic: Traffic  # the reading handler's load, and its model for the simulator


_LEAK: Final = _IdleHolder(
    "leak",
    "view_invoice",
    "bill_order",
    "a `with` block",
    Traffic(rate=60, hold=0.001, leak=0.1, arrivals="even", distribution="constant"),
)
_EXTERNAL_CALL: Final = _IdleHolder(
    "external call",
    "quote_order",
    "ship_order",
    "the call after the block",
    Traffic(rate=40, hold=0.001, outside=0.3, arrivals="even", distribution="constant"),
)


def run_demo(url: str | None, parts: Sequence[str], duration: float, holder: str) -> None:
    with (
        _configure_process(),
        environment.create_database(url) as database,
        environment.serve_carrier() as port,
    ):
        demo = _Demo(database, port, duration, holder)
        demo.display.print_text(
            f"A shop on {database.description}. Checkouts time out after {environment.TIMEOUT} s."
        )
        for part in parts:
            getattr(demo, f"show_{part}")()
        if demo.results:
            demo.display.print_summary(demo.results)


class _Demo:
    def __init__(
        self, database: environment.Database, carrier_port: int, duration: float, holder: str
    ) -> None:
        self.display = Display()
        self.results: list[tuple[str, LoadResult]] = []
        self._database = database
        self._carrier_port = carrier_port
        self._duration = duration
        self._holder = holder
        self._sql = database.build_statements()
        self._shop_class = _load_shop_class()

    def show_healthy(self) -> None:
        title = "Healthy traffic: 200 requests a second, 20 ms each, max_size=10"
        self.display.print_heading(title)
        self._run_load("healthy", "track_order", rate=200, size=10)

    def show_leak(self) -> None:
        self.display.print_heading("A leak: one request in ten raises before it releases")
        self._show_idle_holder(_LEAK)

    def show_slow_query(self) -> None:
        self.display.print_heading("A slow query: a report that lacks an index")
        self._sql = self._database.build_slow_statements()
        self._print_handler("run_report")
        self._run_load("slow query", "run_report", rate=20)
        self._print_change("the index")
        self.display.print_code([self._sql.add_index])
        self._database.run_statements(self._sql.add_index)
        self._run_load("  fixed", "run_report", rate=20)

    def show_undersized(self) -> None:
        self.display.print_heading("A small pool: 200 requests a second, 20 ms each, max_size=2")
        self._print_handler("track_order")
        timeouts = self._run_load("small pool", "track_order", rate=200, size=2).timeouts
        recommended_size = timeouts[0].diagnosis.recommended_size if timeouts else None
        size = min(recommended_size or _MAX_POOL_SIZE, _MAX_POOL_SIZE)
        self._print_change(f"max_size={size}")
        self._run_load("  fixed", "track_order", rate=200, size=size)

    def show_held_idle(self) -> None:
        self.display.print_heading("An external call inside a transaction")
        self._show_idle_holder(_EXTERNAL_CALL)

    def _show_idle_holder(self, fault: _IdleHolder) -> None:
        rate, handler = round(fault.traffic.rate), fault.reading_handler
        if self._database.is_sqlite or self._holder != "writes":
            self._print_handler(handler)
        if self._holder != "writes":
            self._show_multiplexing(fault)
        if self._holder == "reads":
            return
        if self._database.is_sqlite:
            self._print_step("On SQLite every holder is pinned, as one that has written would be:")
            self._run_load(fault.label, handler, rate=rate)
        else:
            handler = fault.writing_handler
            self._print_step("A holder that writes first is pinned to its connection:")
            self._print_handler(handler)
            self._run_load(f"{fault.label}, writes", handler, rate=rate)
        self._print_change(fault.fix)
        self._print_handler(f"{handler}_fixed")
        self._run_load("  fixed", f"{handler}_fixed", rate=rate)

    def _show_multiplexing(self, fault: _IdleHolder) -> None:
        step = "The holder has only read, so the pool detaches it when another request waits"
        if self._database.is_sqlite:
            self._print_step(f"{step}. Give a PostgreSQL URL to run this; here it is simulated:")
            self._simulate_load(fault.traffic)
            return
        self._print_step(f"{step}:")
        rate = round(fault.traffic.rate)
        result = self._run_load(f"{fault.label}, reads", fault.reading_handler, rate=rate)
        if result.unreleased_count:
            text = f"{result.unreleased_count:,} never released, which leak_threshold still reports"
            self.display.print_text(text, "yellow", indent=2)

    def _simulate_load(self, traffic: Traffic) -> None:
        pool = Config(max_size=_POOL_SIZE, timeout=environment.TIMEOUT)
        # The run outlasts the traffic, so that every request ends.
        scenario = Scenario(traffic=(traffic,), pool=pool, duration=self._duration + 2)
        total = world.run_scenario(scenario.replace_fields(busy=self._duration)).to_dict()
        text = "simulated: {served:,} of {requests:,} served, {refused:,} timed out; "
        text += "{detaches:,} detached"
        self.display.print_text(
            text.format(**total), "red" if total["refused"] else "green", indent=2
        )

    def _run_load(
        self, label: str, handler: str, *, rate: int, size: int = _POOL_SIZE
    ) -> LoadResult:
        # The sleep in `track_order` represents a statement in progress, which cannot be detached.
        pool = self._database.create_pool(size, multiplex=handler != "track_order")
        app = self._shop_class(pool, self._sql, self._carrier_port)
        with self.display.open_live_view() as show_progress:
            result = run_load(app, getattr(app, handler), rate, self._duration, show_progress)
        self.results.append((label, result))
        self.display.print_result(result)
        if result.timeouts:
            self.display.print_error(result.timeouts[0])
        return result

    def _print_step(self, text: str) -> None:
        self.display.print_text(text, "bold", indent=2)

    def _print_change(self, change: str) -> None:
        self._print_step(f"The same load, with {change}:")

    def _print_handler(self, handler: str) -> None:
        (_, *body), first_line = inspect.getsourcelines(getattr(shop.Shop, handler))
        lines = enumerate(body, first_line + 1)
        self.display.print_code([f"shop.py:{n} {line.rstrip()[7:]}" for n, line in lines])


def _load_shop_class() -> type[shop.Shop]:
    """Load `shop` again outside the package, so that the pool treats it as application code."""
    module = sys.modules["poolwarden_demo_shop"] = types.ModuleType("poolwarden_demo_shop")
    exec(compile(inspect.getsource(shop), "shop.py", "exec"), vars(module))
    shop_class: type[shop.Shop] = module.Shop
    return shop_class


@contextlib.contextmanager
def _configure_process() -> Iterator[None]:
    """Suppress the pool's log, and make SIGTERM clean up as SIGINT does."""
    logger, null_handler = logging.getLogger("poolwarden"), logging.NullHandler()
    logger.addHandler(null_handler)
    previous_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
        logger.removeHandler(null_handler)
