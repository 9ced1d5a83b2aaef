"""The application that `"poolwarden.django"` in `INSTALLED_APPS` loads."""

from typing import Any

from django.apps import AppConfig

from poolwarden.django.installation import enable_pooling


class PoolwardenConfig(AppConfig):
    name = "poolwarden.django"
    label = "poolwarden"
    verbose_name = "poolwarden"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # `ready()` is too late: importing a model creates the default database's wrapper.
        enable_pooling()
