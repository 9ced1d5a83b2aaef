"""Resolves a container's command to its processes and their worker counts."""
