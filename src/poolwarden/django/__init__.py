"""The Django integration: add `"poolwarden.django"` to `INSTALLED_APPS`."""

from poolwarden.django.lanes import lane

__all__ = ["lane"]
