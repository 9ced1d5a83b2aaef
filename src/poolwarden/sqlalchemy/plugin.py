"""`?plugin=poolwarden`."""

import json
from typing import Any, Final

from sqlalchemy.engine import URL, CreateEnginePlugin
from sqlalchemy.pool import AsyncAdaptedQueuePool, QueuePool

from poolwarden.sqlalchemy.async_pools import AsyncWardenPool
from poolwarden.sqlalchemy.pools import WardenPool

_PREFIX: Final = "poolwarden_"
_REPLACEMENTS: Final = {QueuePool: WardenPool, AsyncAdaptedQueuePool: AsyncWardenPool}
_KEYWORDS: Final = ("always", "auto")  # values of `multiplex` and `reset`


class Plugin(CreateEnginePlugin):
    """Replaces a queue pool. Any other pool class is a deliberate choice, and stays."""

    def __init__(self, url: URL, kwargs: dict[str, Any]) -> None:
        super().__init__(url, kwargs)
        options = _parse_url_options(url) | dict(kwargs.pop("poolwarden", None) or {})
        if kwargs.get("pool") is not None:
            return
        dialect: Any = url.get_dialect(_is_async=kwargs.get("_is_async", False))
        requested_class = kwargs.get("poolclass") or dialect.get_pool_class(url)
        if issubclass(
            pool_class := _REPLACEMENTS.get(requested_class, requested_class), WardenPool
        ):
            kwargs.update(poolclass=pool_class, poolwarden=options)

    def update_url(self, url: URL) -> URL:
        return url.difference_update_query([key for key in url.query if key.startswith(_PREFIX)])


def _parse_url_options(url: URL) -> dict[str, Any]:
    options = {}
    for key, texts in url.normalized_query.items():
        if key.startswith(_PREFIX):
            if len(texts) > 1:
                raise ValueError(f"the URL gives {key} more than once")
            option = key.removeprefix(_PREFIX)
            options[option] = texts[0] if option == "name" else _parse_value(key, texts[0])
    return options


def _parse_value(key: str, text: str) -> object:
    if text in _KEYWORDS:
        return text
    try:
        return None if text.lower() == "none" else json.loads(text.lower())
    except ValueError:
        raise ValueError(f"{key} in the URL must be a number, true, false or none") from None
