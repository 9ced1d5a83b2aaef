"""Exposes this application's pools to `poolwarden watch` and `poolwarden doctor`."""

from poolwarden.watch.agent import enable

__all__ = ["enable"]
