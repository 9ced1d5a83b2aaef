"""SQLite's dialect and drivers."""
