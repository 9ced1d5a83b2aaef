"""The logic behind each command, with no terminal code."""
