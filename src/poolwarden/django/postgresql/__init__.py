"""The pooled PostgreSQL backend. As an ENGINE, Django imports its `base`."""
