"""Pool and PgBouncer sizes, for `poolwarden size`."""
