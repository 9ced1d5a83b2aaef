"""Writes log records from a separate thread, so that no handler can block the pool.

`logging.handlers.QueueListener` does not fit: its thread runs while idle, its `stop` waits for a
hung handler without a timeout, and it bypasses the logger's filters and propagation.
"""

import contextlib
import logging
import sys
import threading
from _thread import RLock
from collections import deque
from typing import Any, Final

logger: Final = logging.getLogger("poolwarden")
_MAX_RECORDS: Final = 1000  # beyond this, the oldest record is dropped


class LogQueue:
    def __init__(self, pool: str) -> None:
        self._pool_name = pool
        self._records: deque[tuple[int, str, Any, dict[str, object]]] = deque(maxlen=_MAX_RECORDS)
        self._lock = RLock()
        self._writer: threading.Thread | None = None  # None while `_records` is empty

    def log(self, level: int, message: str, *, exc_info: bool = False, **extra: object) -> None:
        if not logger.isEnabledFor(level):
            return
        with self._lock:
            self._records.append((level, message, exc_info and sys.exception(), extra))
            if self._writer is not None:
                return
            name = f"poolwarden {self._pool_name} log"
            writer = self._writer = threading.Thread(
                target=self._write_records, name=name, daemon=True
            )
        try:
            writer.start()
        except RuntimeError:  # the process is out of threads, or is exiting
            self._write_records()

    @property
    def is_written(self) -> bool:
        return self._writer is None

    def _write_records(self) -> None:
        while True:
            with self._lock:
                if not self._records:
                    self._writer = None
                    return
                level, message, error, extra = self._records.popleft()
            extra["pool"] = self._pool_name
            with contextlib.suppress(Exception):
                logger.log(
                    level, "pool %r: %s", self._pool_name, message, exc_info=error, extra=extra
                )
