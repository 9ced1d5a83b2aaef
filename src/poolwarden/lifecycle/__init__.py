"""Opens, validates, resets and closes one connection."""
