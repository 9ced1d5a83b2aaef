import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from prometheus_client import CollectorRegistry

from poolwarden.telemetry import prometheus


def test_concurrent_export_calls_return_one_exporter():
    both_inside = threading.Barrier(2)

    class Registry(CollectorRegistry):
        def register(self, collector):
            with suppress(threading.BrokenBarrierError):
                both_inside.wait(0.3)
            super().register(collector)

    registry = Registry()
    with ThreadPoolExecutor() as threads:
        first, second = threads.map(lambda _: prometheus.export(registry=registry), range(2))
    with first:
        assert first is second
