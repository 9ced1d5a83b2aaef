"""Tracks whether this thread is between `request_started` and `request_finished`.

Requests and workers both call `close_old_connections()`, but only a worker may keep its session.
The receivers give the same result whether they run before or after Django's own.
"""

import threading

from django.core import signals


class _ThreadState(threading.local):
    is_in_request = False
    request_count = 0  # requests that have started on this thread


thread_state = _ThreadState()


def _handle_request_started(**kwargs: object) -> None:
    thread_state.is_in_request = True
    thread_state.request_count += 1


def _handle_request_finished(**kwargs: object) -> None:
    thread_state.is_in_request = False


signals.request_started.connect(_handle_request_started)
signals.request_finished.connect(_handle_request_finished)
