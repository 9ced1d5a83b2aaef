"""A bounded pool of daemon threads for maintenance tasks.

`concurrent.futures.ThreadPoolExecutor` does not fit: the interpreter joins its threads at exit,
so one hung connection attempt would block the exit, and its idle threads never end.

`threading` and `queue` are looked up at each use, so that gevent may patch them after the import.
"""

import contextvars
import queue
import threading
import time
from _thread import RLock
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Final

_IDLE_TIMEOUT: Final = 5.0  # seconds after which an unused thread ends

type _Task = tuple[Hashable, Callable[[], object]]
type _Inbox = queue.SimpleQueue[_Task | None]


class Executor:
    """Limits each kind of task separately, so that hung tasks cannot starve another kind."""

    def __init__(self, thread_name: str) -> None:
        self._thread_name = thread_name
        self._lock = RLock()  # guards the fields below, and is never held across a blocking call
        self._running_counts: Counter[Hashable] = Counter()
        self._idle_inboxes: list[_Inbox] = []
        self._threads: set[threading.Thread] = set()
        self._is_shut_down = False

    def submit(self, function: Callable[[], object], kind: Hashable, limit: int) -> None:
        """Start `function` now. Raise RuntimeError at `limit`, or if no thread can start."""
        with self._lock:
            if self._running_counts[kind] >= limit:
                raise RuntimeError(f"{limit} earlier {kind} tasks have not finished")
            self._running_counts[kind] += 1
            inbox = self._idle_inboxes.pop() if self._idle_inboxes else None
        try:
            (inbox or self._start_worker()).put((kind, function))
        except RuntimeError:
            with self._lock:
                self._running_counts[kind] -= 1
            raise

    def shut_down(self) -> None:
        """End each thread as soon as it is idle. A later task still runs, on a new thread."""
        with self._lock:
            self._is_shut_down = True
            inboxes, self._idle_inboxes = self._idle_inboxes, []
        for inbox in inboxes:
            inbox.put(None)

    def join(self, deadline: float) -> None:
        with self._lock:
            threads = self._threads - {threading.current_thread()}
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _start_worker(self) -> _Inbox:
        inbox: _Inbox = queue.SimpleQueue()
        thread = threading.Thread(
            target=self._run_worker, args=(inbox,), name=self._thread_name, daemon=True
        )
        thread.start()
        with self._lock:
            self._threads = {thread, *(other for other in self._threads if other.is_alive())}
        return inbox

    def _run_worker(self, inbox: _Inbox) -> None:
        while self._run_next_task(inbox):
            pass

    def _run_next_task(self, inbox: _Inbox) -> bool:
        """Return whether the thread should continue."""
        try:
            task = inbox.get(timeout=_IDLE_TIMEOUT)
        except queue.Empty:
            with self._lock:
                if inbox not in self._idle_inboxes:
                    return True  # `submit` has chosen this thread, and its task is about to arrive
                self._idle_inboxes.remove(inbox)
            return False
        if task is None:
            return False
        kind, function = task
        try:
            contextvars.Context().run(function)  # on_connect may set context variables
        finally:
            with self._lock:
                self._running_counts[kind] -= 1
        with self._lock:
            if not self._is_shut_down:
                self._idle_inboxes.append(inbox)
            return not self._is_shut_down
