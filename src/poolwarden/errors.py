"""The pool's own errors. SQL errors stay the driver's."""

from typing import Any

from poolwarden.snapshot import Diagnosis


class PoolError(Exception):
    """Base of every error that the pool itself raises."""


class DiagnosedError(PoolError):
    """A checkout failed, and `diagnosis` says why."""

    early = False  # refused ahead of its timeout, by max_waiting or shedding

    def __init__(self, message: str, diagnosis: Diagnosis) -> None:
        super().__init__(message)
        self.diagnosis = diagnosis

    def __reduce__(self) -> tuple[Any, ...]:
        # Task queues and multiprocessing pickle the errors of their workers.
        return type(self), (str(self), self.diagnosis), self.__dict__


class PoolExhausted(DiagnosedError, TimeoutError):
    """No connection became available in time, or the request was refused early."""


class ConnectFailed(DiagnosedError):
    """The pool has no connection and cannot open one."""


class PoolClosed(PoolError):
    """The pool was closed."""


class ConnectionReleased(PoolError):
    """A connection, or something made from it, was used after its return."""


class TransactionError(PoolError):
    """Continuing would lose a write, or keep one, without the caller knowing."""


class SessionStatementError(PoolError):
    """A statement needs its session to last, and the pool would reset it at once."""
