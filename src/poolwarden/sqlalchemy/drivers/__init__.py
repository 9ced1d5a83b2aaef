"""Driver-specific parts of the SQLAlchemy integration."""
