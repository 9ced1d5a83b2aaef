"""Exporters of metrics: `prometheus`, `opentelemetry` and `statsd`, each with an `export()`.

They read the pools' counters, so they add nothing to a checkout.
"""
