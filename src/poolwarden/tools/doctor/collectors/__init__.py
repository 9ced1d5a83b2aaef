"""Reads servers, PgBouncer and metrics endpoints into values."""
