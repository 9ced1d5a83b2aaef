"""The faults, in random order. Each lasts `duration` seconds at most, and is then undone."""

import threading
from collections import Counter
from random import Random

from harness.postgres import Postgres
from harness.relay import Relay

CLIENTS = "FROM pg_stat_activity WHERE backend_type = 'client backend' AND pid <> pg_backend_pid()"


class FaultInjector:
    def __init__(self, server: Postgres, relay: Relay, seed: int, stop: threading.Event) -> None:
        self.fault_counts: Counter[str] = Counter()
        self._server, self._relay, self._stop = server, relay, stop
        self._random = Random(seed)

    def run(self, max_duration: float) -> None:
        faults = [self.kill, self.cancel, self.restart, self.crash]
        faults += [self.stall, self.silent_drop, self.drop]
        while True:
            for fault in self._random.sample(faults, len(faults)):
                if self._stop.wait(self._random.uniform(0.1, 0.6) * max_duration):
                    return
                fault(self._random.uniform(0, max_duration))
                self.fault_counts[fault.__name__.replace("_", " ")] += 1

    def kill(self, duration: float) -> None:
        self._signal_backends("pg_terminate_backend", duration)

    def cancel(self, duration: float) -> None:
        self._signal_backends("pg_cancel_backend", duration)

    def restart(self, duration: float) -> None:
        self._server.stop()
        self._stop.wait(duration / 2)
        self._server.start()

    def crash(self, _: float) -> None:
        self._server.kill()
        self._server.start()

    def stall(self, duration: float) -> None:
        self._relay.stall()
        self._stop.wait(duration)
        self._relay.resume()

    def silent_drop(self, duration: float) -> None:
        self._relay.stall_existing()
        self._stop.wait(duration)
        self._relay.resume()

    def drop(self, _: float) -> None:
        self._relay.drop()

    def _signal_backends(self, function: str, duration: float) -> None:
        with self._server.connect() as conn:
            for _ in range(1 + int(duration * 10)):
                conn.execute(f"SELECT {function}(pid) {CLIENTS} AND random() < 0.2")
                self._stop.wait(0.05)
