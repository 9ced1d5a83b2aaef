"""Uses of Django's private wrapper names. `test_private_names.py` fails if one is removed."""

from typing import Any, Final

_SETUP_METHODS: Final = ("_configure_connection", "_configure_role", "_configure_timezone")


class PrivateOverrides:
    """Routes two private methods of a pooled wrapper to methods with names of our own."""

    def _close(self) -> None:
        wrapper: Any = self
        if not wrapper.try_release_connection():
            super()._close()  # type: ignore[misc]

    def _set_autocommit(self, autocommit: bool) -> None:
        wrapper: Any = self
        if not wrapper.try_set_autocommit(autocommit):
            super()._set_autocommit(autocommit)  # type: ignore[misc]


def overrides_session_setup(wrapper: Any, stock_globals: dict[str, Any]) -> bool:
    """Return whether a subclass or a patch replaces how PostgreSQL's role or time zone is set."""
    for name in _SETUP_METHODS:
        if getattr(getattr(wrapper, name), "__globals__", None) is not stock_globals:
            return True
    return False


def configure_session(wrapper: Any) -> bool:
    """Set PostgreSQL's role and time zone, and return whether that ran any SQL."""
    return bool(wrapper._configure_connection(wrapper.connection))
