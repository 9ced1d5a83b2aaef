"""The pooled MySQL backend, which `installation` selects."""
