"""PostgreSQL's dialect and drivers."""
