"""The private names that PyMySQL and asyncmy share, for intercepting commands."""

from typing import Any


def set_command_hook(raw: Any, hook: Any) -> None:
    """Route each command of `raw` through `hook`, or stop doing so if it is None."""
    vars(raw).pop("_execute_command", None)
    if hook is not None:
        raw._execute_command = hook


def send_command(raw: Any, command: int, payload: Any) -> Any:
    """Send a command, bypassing any hook."""
    return type(raw)._execute_command(raw, command, payload)


def expect_response(raw: Any) -> None:
    raw._next_seq_id = 1
