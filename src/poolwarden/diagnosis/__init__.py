"""Pure functions from evidence to a cause and its message."""
